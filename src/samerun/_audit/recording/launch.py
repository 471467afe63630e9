"""Start the ranks of one launch, bound their time, and leave no process behind.

Each rank is a new interpreter. Forks would share a hash seed and generator states, and so hide a
loader that is not reproducible.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from samerun._audit.recording.plan import AuditPlan
from samerun._audit.trace import LaunchTrace, read_trace

INSIDE = "SAMERUN_INSIDE_AUDIT"
_LAUNCHER_PREFIXES = (
    *("SLURM_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL", "HOROVOD_", "TORCHELASTIC_", "MASTER_"),
    *("TF_CONFIG", "SM_HOSTS", "SM_CURRENT_HOST", "JAX_COORDINATOR_"),
)
_RANK_VARIABLES = (
    *("NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "ROLE_NAME"),
    *("WORKER", "NUM_WORKERS"),  # WebDataset believes these before it asks torch.
)
_START_S = 180  # for the ranks to join their process group
_EXIT_S = 5
_DUMP_S = 0.5  # for a process to write its stack
_LOG_BYTES = 2000


def launch(plan: AuditPlan) -> list[LaunchTrace]:
    """Run a plan, and return what was recorded of each of its targets."""
    with tempfile.TemporaryDirectory(prefix="samerun-audit-") as name:
        folder = Path(name)
        (folder / "plan").write_bytes(pickle.dumps(plan))
        with _started(plan.ranks, folder) as ranks:
            failure = _wait(ranks, folder, plan.timeout_s)
        return [
            read_trace([folder / f"trace-{number}-{rank}" for rank in range(plan.ranks)], failure)
            for number in range(len(plan.targets))
        ]


def _environment(ranks: int) -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LAUNCHER_PREFIXES) and name not in _RANK_VARIABLES
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "OMP_NUM_THREADS": "1",
        **kept,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "PYTHONUNBUFFERED": "1",
        INSIDE: "1",
    }


@contextlib.contextmanager
def _started(count: int, folder: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    # A shell leads the process group of the ranks and workers, and kills it when its stdin closes:
    # that is, even if this process is killed.
    group_leader = subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    )
    ranks: list[subprocess.Popen[bytes]] = []
    command = [sys.executable, "-m", "samerun._audit.recording.rank", str(folder)]
    start = functools.partial(subprocess.Popen, command, process_group=group_leader.pid)
    variables = _environment(count)
    with group_leader:
        try:
            for rank in map(str, range(count)):
                own = {**variables, "RANK": rank, "LOCAL_RANK": rank}
                with (folder / f"log-{rank}").open("wb") as log:
                    ranks.append(start(env=own, stdin=subprocess.DEVNULL, stdout=log, stderr=log))
            yield ranks
        finally:
            os.killpg(group_leader.pid, signal.SIGKILL)
            for process in ranks:
                process.kill()
                process.wait()


def _wait(ranks: list[subprocess.Popen[bytes]], folder: Path, timeout_s: float) -> str | None:
    """Return None once all ranks are done, or else why they will not be."""
    deadline, are_ready = time.monotonic() + _START_S, False
    while True:
        codes = [process.poll() for process in ranks]
        busy = [rank for rank in range(len(ranks)) if not (folder / f"done-{rank}").exists()]
        if not busy:
            deadline = time.monotonic() + _EXIT_S  # for the user's exit handlers
            for process in ranks:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
            return None
        for rank in busy:
            if codes[rank] is not None and not (folder / f"error-{rank}").exists():
                log = (folder / f"log-{rank}").read_bytes()[-_LOG_BYTES:].decode(errors="replace")
                return f"Rank {rank} of {len(ranks)} ended with exit code {codes[rank]}.\n{log}"
        if errors := sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns):
            rank = int(errors[0].name.removeprefix("error-"))
            return f"Rank {rank} of {len(ranks)} failed:\n{errors[0].read_text()}"
        if not are_ready and len(list(folder.glob("ready-*"))) == len(ranks):
            deadline, are_ready = time.monotonic() + timeout_s, True
        if time.monotonic() > deadline:
            if not are_ready:
                return f"The ranks had not joined their process group after {_START_S} s."
            return (
                f"Rank {busy[0]} of {len(ranks)} timed out after {timeout_s:g} s. If the loader is "
                f"only slow, raise the timeout. It was waiting here, innermost call first:\n"
                f"{_stack(ranks[busy[0]], folder / f'stack-{busy[0]}')}"
            )
        time.sleep(0.02)


def _stack(process: subprocess.Popen[bytes], path: Path) -> str:
    """Return where a rank waits, or where its torch worker does, if one is inside a batch."""
    pids = [process.pid]
    with contextlib.suppress(OSError):  # Only Linux lists them.
        pids += map(int, Path(f"/proc/{pids[0]}/task/{pids[0]}/children").read_text().split())
    stacks = []
    for pid in pids:  # One at a time, since forked workers write to the rank's file.
        start = path.stat().st_size
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
        time.sleep(_DUMP_S)
        stacks.append(path.read_bytes()[start:].decode(errors="replace"))
    stack = next((each for each in stacks if " in fetch_batch" in each), stacks[0])
    here = Path(__file__).parent
    ours = (str(here), str(here.parents[1] / "_compat"), "<frozen ")
    lines = stack.splitlines()[1:]
    return "\n".join(line for line in lines if not any(each in line for each in ours))
