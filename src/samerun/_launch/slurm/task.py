"""The program of each srun task: keeps one rank, and writes down how it ended if that was badly.

It exits 0 after a stop. Any other code makes srun kill the other tasks, which may still be saving.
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
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from samerun._launch.supervise.attempt import STOPPED, Exit
from samerun._launch.supervise.rank_process import Keeper, Place
from samerun._storage.hosts import look_again

_PORTS = range(20000, 29000)
_ADDRESS_WAIT_S = 60.0


def _place(address: str, ranks_per_node: int, restarts: int) -> Place:
    # Every attempt is a new step, so a port that was taken costs one restart.
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    return Place(
        rank=int(os.environ["SLURM_PROCID"]),
        world_size=int(os.environ["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(os.environ["SLURM_LOCALID"]),
        local_world_size=ranks_per_node,
        node_rank=int(os.environ["SLURM_NODEID"]),
        master_addr=address,
        master_port=_PORTS[zlib.crc32(step.encode()) % len(_PORTS)],
        torchelastic_restart_count=restarts,
    )


def _address_of_rank_0(records: str, default: str, is_stopping: Callable[[], bool]) -> str:
    """Since Slurm 26.05 tasks follow the network's topology, so rank 0 may be on any node."""
    path = Path(records, "address")
    look_again(records)
    if not os.path.isdir(records):  # The nodes do not share it.
        return default
    if os.environ["SLURM_PROCID"] == "0":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]]
            shown = subprocess.run(command, capture_output=True, errors="replace", timeout=30)
            default = found[1] if (found := re.search(r"NodeAddr=(\S+)", shown.stdout)) else default
        with contextlib.suppress(OSError):
            Path(records, "address.part").write_text(default)
            os.replace(Path(records, "address.part"), path)
        return default
    deadline = time.monotonic() + _ADDRESS_WAIT_S
    while time.monotonic() < deadline and not is_stopping():
        look_again(path)
        with contextlib.suppress(OSError):
            return path.read_text()
        time.sleep(0.1)
    return default


def _publish(end: Exit, records: str) -> None:
    look_again(records)  # Another node makes it anew for each attempt.
    path = os.path.join(records, str(end.rank))
    with open(path, "w") as file:
        json.dump(end, file)
    os.replace(path, f"{path}.json")


class _Waits:
    """Tells all ranks, through the shared folder, that one is kept waiting. It is rarely read."""

    def __init__(self, records: str, rank: int, hang_timeout_s: float) -> None:
        self._mine = Path(records, f"{rank}.waits")
        self._interval_s = hang_timeout_s / 10 or float("inf")
        self._read_at = time.monotonic()
        self._is_waiting = False

    def exchange(self, is_waiting: bool) -> bool:
        """Say whether this rank is kept waiting, and return whether any was just seen to be."""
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


def _main() -> int:
    records, address, ranks_per_node, restarts, stop_s, hang_s, *command = sys.argv[1:]
    requests: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: requests.append(number))
    if int(os.environ["SLURM_STEP_NUM_TASKS"]) > int(ranks_per_node):
        address = _address_of_rank_0(records, address, lambda: bool(requests))
    place = _place(address, int(ranks_per_node), int(restarts))
    with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        keeper = Keeper(command, place, os.environ, scratch, hang_timeout_s=float(hang_s))
        waits = _Waits(records, place.rank, float(hang_s))
        has_ended = is_published = False
        while not has_ended:
            time.sleep(0.05)
            if requests:
                keeper.stop(float(stop_s))
            has_ended = keeper.poll(others_wait=waits.exchange(keeper.is_kept_waiting()))
            # At once: a peer that fails in turn may exit first, and srun then kills this task.
            if keeper.exit and keeper.exit.code and not is_published:
                _publish(keeper.exit, records)
                is_published = True
    assert keeper.exit is not None
    return 0 if keeper.exit.code in (0, STOPPED) else 1


if __name__ == "__main__":
    sys.exit(_main())
