"""The program of each srun task: runs one rank, and records any exit other than with code 0.

    python -m samerun._launch.slurm.task RECORDS ADDRESS RANKS_PER_NODE RESTARTS STOP_S HANG_S ...

RECORDS is a folder that all nodes share, made anew for each attempt. The script comes last.
A task exits 0 after a stop: any other code makes srun kill its peers, which may still be saving.

With `--followed SHARES` first, any input asks the rank to stop, the end of input kills it, and an
exit with code 0 is recorded too. SHARES gives each node's ranks their GPUs, or null for a core, as
in {"n1": ["0", "3"], "n2": ["1"]}. It replaces RANKS_PER_NODE.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from samerun._launch.supervise.rank_process import ClusterRank, RankVariables
from samerun._network import port_of
from samerun._storage.atomic import replacing
from samerun._storage.network_fs import revalidate

_ADDRESS_WAIT_S = 60.0


def address_of_rank_0(records: str, default: str, is_stopping: Callable[[], bool]) -> str:
    """Have rank 0 tell the others its node's address. `default` is that of the job's first node.

    Since Slurm 26.05 tasks follow the network's topology, so rank 0 may be on any node.
    """
    path = Path(records, "address")
    revalidate(records)
    if not os.path.isdir(records):  # The nodes do not share the folder.
        return default
    if os.environ["SLURM_PROCID"] == "0":
        address = default
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]]
            shown = subprocess.run(command, capture_output=True, errors="replace", timeout=30)
            if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
                address = found[1]
        with contextlib.suppress(OSError), replacing(path, durable=False) as draft:
            draft.write_text(address)
        return address
    deadline = time.monotonic() + _ADDRESS_WAIT_S
    while time.monotonic() < deadline and not is_stopping():
        revalidate(path)
        with contextlib.suppress(OSError):
            return path.read_text()
        time.sleep(0.1)
    return default


class _WaitMarks:
    """Marks a rank that waits for its peers with a file. Tasks poll ten times per hang timeout."""

    def __init__(self, records: str, rank: int, hang_timeout_s: float) -> None:
        self._mine = Path(records, f"{rank}.waits")
        self._interval_s = hang_timeout_s / 10 or float("inf")
        self._read_at = time.monotonic()
        self._is_waiting = False

    def exchange(self, is_waiting: bool) -> bool:
        """Publish whether this rank waits. Return True if this call polled and found a mark."""
        with contextlib.suppress(OSError):
            if is_waiting and not self._is_waiting:
                self._mine.touch()
            elif self._is_waiting and not is_waiting:
                self._mine.unlink()
            self._is_waiting = is_waiting
            if time.monotonic() - self._read_at > self._interval_s:
                self._read_at = time.monotonic()
                return any(self._mine.parent.glob("*.waits"))
        return False


def _follow_stdin(requests: list[int]) -> None:
    while os.read(0, 1):
        requests.append(signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGKILL)  # The rank dies with this process.


def _main() -> int:
    requests: list[int] = []
    share: list[str] = []
    if is_followed := sys.argv[1] == "--followed":
        share = json.loads(sys.argv[2])[os.environ["SLURMD_NODENAME"]]
        del sys.argv[1:3]
        if all(share):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share)
        threading.Thread(target=_follow_stdin, args=(requests,), daemon=True).start()
    records, address, per_node, restarts, stop_s, hang_s, *command = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda number, _: requests.append(number))
    names = "PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID"
    number, size, local_rank, node = (int(os.environ[f"SLURM_{name}"]) for name in names)
    local_size = len(share) or int(per_node)
    if size > local_size:
        address = address_of_rank_0(records, address, lambda: bool(requests))
    # Every attempt is a new step, so a port that was taken costs one restart.
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    port = port_of(step)
    own = RankVariables(number, size, local_rank, local_size, node, address, port, int(restarts))
    with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        rank = ClusterRank(command, own, os.environ, scratch, hang_timeout_s=float(hang_s))
        waits, is_published = _WaitMarks(records, own.rank, float(hang_s)), False
        while not rank.has_ended:
            time.sleep(0.05)
            if requests:
                rank.send(signal.SIGTERM, float(stop_s))
            rank.poll(others_wait=waits.exchange(rank.watch.is_kept_waiting()))
            # Record it at once: a peer may fail in turn and exit first, and srun then kills us.
            if rank.exit and (rank.exit.code or is_followed) and not is_published:
                revalidate(records)  # Another node makes the folder anew for each attempt.
                with replacing(Path(records, f"{own.rank}.json"), durable=False) as draft:
                    draft.write_text(json.dumps(rank.exit))
                is_published = True
    return 1 if rank.exit and rank.exit.is_failure else 0


if __name__ == "__main__":
    sys.exit(_main())
