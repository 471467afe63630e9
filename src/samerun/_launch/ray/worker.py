"""The function of each Ray Train worker: runs one rank, and relays its output and its exit.

Ray calls it off the main thread, where no signal handler can be set. So the script runs in a child
process, where `Run` can take SIGTERM as it does anywhere else.
"""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import subprocess
import tempfile
import time
from typing import IO, NamedTuple

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from samerun._launch.job import Job
from samerun._launch.supervise.rank_process import ClusterRank, Exit, RankVariables

Address = tuple[str, int]
Output = list[tuple[int, bytes]]
"""Pieces of output, each with the number of its stream: 1 for stdout, 2 for stderr."""

_POLL_S = 0.1
_LONGEST_LINE = 1 << 16


class Board:
    """The actor, on the launcher's node, through which it and an attempt's workers talk."""

    def __init__(self) -> None:
        self._hosts: dict[int, Address] = {}
        self._output: Output = []
        self._exits: dict[int, Exit] = {}
        self._waits: dict[int, bool] = {}
        self._stop = False

    def exchange_address(self, rank: int, address: Address) -> Address | None:
        """Note a rank's host and a free port there. Return those of rank 0, once it has come."""
        self._hosts[rank] = address
        return self._hosts.get(0)

    def post(self, rank: int, output: Output, end: Exit | None, waits: bool) -> tuple[bool, bool]:
        """Take a worker's news. Return whether to stop, and whether any rank is kept waiting."""
        self._waits[rank] = waits
        self._output += output
        if end is not None:
            self._exits[end.rank] = end
        return self._stop, any(self._waits.values())

    def read(self, stop: bool) -> tuple[Output, list[Exit], bool]:
        """Set whether to stop. Return new output, all exits, and whether workers have started."""
        self._stop = stop
        output, self._output = self._output, []
        return output, list(self._exits.values()), bool(self._hosts)


class WorkOrder(NamedTuple):
    """What every worker of an attempt is told."""

    job: Job
    """Its variables are only those to add to the worker's own."""
    cwd: str
    restarts: int
    board: ray.actor.ActorHandle


class _SharedGpus(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True


class NoGroup(BackendConfig):  # type: ignore[misc]
    """Leaves the process group to the script. A rank sees all its node's GPUs, as in torchrun."""

    backend_cls = _SharedGpus


def work(order: WorkOrder) -> None:
    own = _rank_variables(order)
    script = os.path.join(order.cwd, order.job.command[0])
    if os.path.isdir(order.cwd) and os.path.isfile(script):
        end = _run_rank(order, own)
    else:
        report = (
            f"The host {socket.gethostname()} does not have {script!r} or {order.cwd!r}. "
            "Launch from a folder that all nodes share, at the same path."
        )
        end = Exit(time.time(), own.rank, 1, report)
        ray.get(order.board.post.remote(own.rank, [], end, False))
    if end.is_failure:
        # This makes Ray Train end the other workers. The board has the cause.
        raise RuntimeError(f"Rank {own.rank} has failed.")


def _rank_variables(order: WorkOrder) -> RankVariables:
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    local_size = context.get_local_world_size()
    host = "127.0.0.1" if local_size == world_size else ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        mine = host, probe.getsockname()[1]
    while (first := ray.get(order.board.exchange_address.remote(rank, mine))) is None:
        time.sleep(_POLL_S)
    local_rank, node = context.get_local_rank(), context.get_node_rank()
    host, port = first
    return RankVariables(rank, world_size, local_rank, local_size, node, host, port, order.restarts)


def _run_rank(order: WorkOrder, own: RankVariables) -> Exit:
    # Ray can be set to ignore SIGCHLD, and a killed rank would then seem to have finished.
    # Python's own function for this refuses to run off the main thread.
    ctypes.CDLL(None).signal(signal.SIGCHLD, None)
    with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        rank = ClusterRank(
            order.job.command,
            own,
            {**os.environ, **order.job.variables},
            scratch,
            hang_timeout_s=order.job.hang_timeout_s,
            cwd=order.cwd,
            output=subprocess.PIPE,
        )
        try:
            return _relay(rank, order)
        finally:
            rank.send(signal.SIGKILL, 0)  # It still runs if the launcher has ended the board.


def _relay(rank: ClusterRank, order: WorkOrder) -> Exit:
    """Until the rank ends, post its news to the board, and act on the answers."""
    streams = {1: _LineReader(rank.process.stdout), 2: _LineReader(rank.process.stderr)}
    others_wait = False
    while True:
        end = rank.poll(others_wait=others_wait)
        pieces = [(number, lines.read(rank.has_ended)) for number, lines in streams.items()]
        output = [(number, data) for number, data in pieces if data]
        news = rank.number, output, rank.exit, rank.watch.is_kept_waiting()
        must_stop, others_wait = ray.get(order.board.post.remote(*news))
        if end:
            return end
        if must_stop:
            rank.send(signal.SIGTERM, order.job.stop_timeout_s)
        if not output:
            time.sleep(_POLL_S)


class _LineReader:
    """Reads a pipe without waiting, in whole lines, so that ranks do not cut into each other's."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        self._pipe, self._rest = pipe, b""
        os.set_blocking(pipe.fileno(), False)

    def read(self, is_last: bool) -> bytes:
        new = self._pipe.read(1 << 22) or b""
        data = self._rest + new
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if is_last or not new or len(data) - cut > _LONGEST_LINE:
            cut = len(data)
        self._rest = data[cut:]
        return data[:cut]
