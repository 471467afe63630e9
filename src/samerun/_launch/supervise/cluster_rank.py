"""A rank whose parent is a Slurm task or a Ray worker.

Slurm and Ray each start one process per rank. That process runs the script as its child, so that
the script has a main thread and a `__main__` of its own, and someone is left to say how it ended.
"""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samerun._launch import environment
from samerun._launch.policy import STOPPED
from samerun._launch.supervise.exits import Exit
from samerun._launch.supervise.hangs import HeartbeatsSeen
from samerun._launch.supervise.rank_process import RankProcess, rank_command

_OUTER_VARIABLES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_")


class RankVariables(NamedTuple):
    """Where a rank stands in its attempt. Each field sets the variable of that name."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    master_addr: str
    master_port: int
    torchelastic_restart_count: int


class ClusterRank(RankProcess):
    """Starts one rank, which dies with the thread that started it."""

    def __init__(
        self,
        command: Sequence[str],
        own: RankVariables,
        inherited: Mapping[str, str],
        scratch_folder: str,
        *,
        hang_timeout_s: float,
        cwd: str | None = None,
        output: int | None = None,
    ) -> None:
        error_file = os.path.join(scratch_folder, "error.json")
        variables = {k: v for k, v in inherited.items() if not k.startswith(_OUTER_VARIABLES)}
        variables |= environment.thread_count(inherited) | {"TORCHELASTIC_ERROR_FILE": error_file}
        variables |= {name.upper(): str(value) for name, value in own._asdict().items()}
        process = subprocess.Popen(
            rank_command(command),
            env=variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        super().__init__(own.rank, process, error_file, hang_timeout_s, HeartbeatsSeen())

    def _unrecorded_exit(self, code: int, last_seen: float) -> Exit:
        # Before `Run` has its handler, SIGTERM simply ends the rank. Nothing is lost by that.
        if code == -signal.SIGTERM and signal.SIGTERM in self.sent:
            code = STOPPED
        # A rank that is killed here has missed its deadline to save, which is its own failure.
        return super()._unrecorded_exit(code, last_seen)._replace(was_signalled=False)
