"""The function of each Ray Train worker: keeps one rank, and relays its output and its end.

Ray calls it off the main thread, where no signal handler can be set. In a child, `Run` can take
SIGTERM as it does anywhere else.
"""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import subprocess
import tempfile
import time
from typing import IO, Any, NamedTuple

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from samerun._launch.job import Job
from samerun._launch.supervise.attempt import STOPPED, Exit
from samerun._launch.supervise.rank_process import Keeper, Place

_POLL_S = 0.1
_LONGEST_LINE = 1 << 16


class Orders(NamedTuple):
    """What every worker of an attempt is told."""

    job: Job
    folder: str
    variables: dict[str, str]
    restarts: int
    board: Any


class RankFailedError(RuntimeError):
    """Makes Ray Train end the other workers. The board has the cause."""


class _SharedGpus(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True


class NoGroup(BackendConfig):  # type: ignore[misc]
    """Leaves the group to the script. As under torchrun, a rank sees all its node's GPUs."""

    backend_cls = _SharedGpus


def work(orders: Orders) -> None:
    place = _place(orders)
    script = os.path.join(orders.folder, orders.job.script)
    if os.path.isdir(orders.folder) and os.path.isfile(script):
        end = _keep(orders, place)
    else:
        report = (
            f"The host {socket.gethostname()} does not have {script!r} or {orders.folder!r}. "
            "Launch from a folder that all nodes share, at the same path."
        )
        end = Exit(time.time(), place.rank, 1, report)
        ray.get(orders.board.post.remote(place.rank, [], end, False))
    if end.code not in (0, STOPPED):
        raise RankFailedError


def _place(orders: Orders) -> Place:
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    local_size = context.get_local_world_size()
    host = "127.0.0.1" if local_size == world_size else ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        mine = host, probe.getsockname()[1]
    while (first := ray.get(orders.board.meet.remote(rank, mine))) is None:
        time.sleep(_POLL_S)
    return Place(
        rank=rank,
        world_size=world_size,
        local_rank=context.get_local_rank(),
        local_world_size=local_size,
        node_rank=context.get_node_rank(),
        master_addr=first[0],
        master_port=first[1],
        torchelastic_restart_count=orders.restarts,
    )


def _keep(orders: Orders, place: Place) -> Exit:
    job, variables = orders.job, {**os.environ, **orders.variables}
    # Ray can be set to ignore SIGCHLD, and a killed rank would then seem to have finished.
    # Python's own function for this refuses to run off the main thread.
    ctypes.CDLL(None).signal(signal.SIGCHLD, None)
    with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        command = (job.script, *job.arguments)
        keeper = Keeper(
            command,
            place,
            variables,
            scratch,
            hang_timeout_s=job.hang_timeout_s,
            folder=orders.folder,
            output=subprocess.PIPE,
        )
        assert keeper.process.stdout is not None
        assert keeper.process.stderr is not None
        streams = {1: _Lines(keeper.process.stdout), 2: _Lines(keeper.process.stderr)}
        has_ended = is_busy = others_wait = False
        while not has_ended:
            time.sleep(0 if is_busy else _POLL_S)
            has_ended = keeper.poll(others_wait=others_wait)
            output = [(n, data) for n, lines in streams.items() if (data := lines.read(has_ended))]
            is_busy = bool(output)
            news = place.rank, output, keeper.exit, keeper.is_kept_waiting()
            must_stop, others_wait = ray.get(orders.board.post.remote(*news))
            if must_stop:
                keeper.stop(job.stop_timeout_s)
    assert keeper.exit is not None
    return keeper.exit


class _Lines:
    """Reads a pipe without waiting, in whole lines, so that ranks do not cut into each other's."""

    def __init__(self, pipe: IO[bytes]) -> None:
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
