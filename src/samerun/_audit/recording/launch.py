"""One launch of an audit: the plan that tells ranks where the user's function is, and the ranks.

Each rank is a new interpreter. Forks would share a hash seed and generator states, and so hide a
loader that is not reproducible. The ranks' time is bounded, and no process is left behind.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from types import ModuleType

import cloudpickle

from samerun._audit.trace import LaunchTrace, read_trace
from samerun._errors import show

INSIDE = "SAMERUN_INSIDE_AUDIT"
_LAUNCHER_PREFIXES = (
    *("SLURM_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL", "HOROVOD_", "TORCHELASTIC_", "MASTER_"),
    *("TF_CONFIG", "SM_HOSTS", "SM_CURRENT_HOST", "JAX_COORDINATOR_"),
)
_RANK_VARIABLES = (
    *("NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "ROLE_NAME"),
    *("WORKER", "NUM_WORKERS"),  # WebDataset prefers these two to torch's worker info.
)
_START_S = 180  # for the ranks to join their process group
_EXIT_S = 5
_DUMP_S = 0.5  # for a process to write its stack
_LOG_BYTES = 2000


@dataclass(frozen=True)
class Target:
    """The user's function: by its file and name, or pickled if it cannot be imported."""

    name: str
    key: str | None
    file: Path | None = None
    pickled: bytes = b""
    search_path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.file.name}:{self.name}" if self.file else self.name

    def load(self, workers: int) -> tuple[Callable[[], object], ModuleType | None]:
        """In a rank, return a call that makes the loader, and the user's module."""
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        if self.file is None:
            return _with_workers(pickle.loads(self.pickled), workers), None
        sys.argv[:] = [str(self.file)]
        module = _imported(self.file)
        function: object = module
        for name in self.name.split("."):
            function = getattr(function, name, None)
        if not callable(function):
            raise LookupError(f"{self.file} has no function named {self.name!r}.")
        return _with_workers(function, workers), module


@dataclass(frozen=True)
class AuditPlan:
    targets: tuple[Target, ...]
    """Recorded one after another, in the same processes."""
    ranks: int
    workers: int
    max_steps: int | None
    timeout_s: float


def target_of(function: object, key: str | None) -> Target:
    if isinstance(function, str):
        file, _, name = function.rpartition(":")
        if not file or not name:
            raise ValueError(f"{function!r} names no function. Write it as FILE.py:FUNCTION.")
        if not os.path.isfile(file):
            problem = "is not a file" if os.path.exists(file) else "does not exist"
            raise ValueError(f"{file!r} {problem}. Name the function as FILE.py:FUNCTION.")
        return Target(name, key, Path(file).absolute())
    if not callable(function):
        raise TypeError(
            f"function={show(function)} is neither a function nor 'FILE.py:FUNCTION'. Pass the "
            "function that makes the loader, not the loader."
        )
    name, path = getattr(function, "__name__", type(function).__name__), tuple(sys.path)
    module = inspect.getmodule(function)
    if module is None or module.__name__ == "__main__" or not getattr(module, "__file__", None):
        return Target(name, key, None, cloudpickle.dumps(function), path)
    # Importing the file again gives each launch its own module, with no generator state in common.
    if getattr(module, name, None) is function:
        return Target(name, key, Path(str(module.__file__)).absolute(), search_path=path)
    return Target(name, key, None, _pickled_by_value(function), path)


def _pickled_by_value(function: object) -> bytes:
    """Pickle a closure and its module's globals by value: a rank may fail to import the module."""
    module = inspect.getmodule(getattr(function, "func", function))
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return bytes(cloudpickle.dumps(function))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _imported(file: Path) -> ModuleType:
    """Import a file under its own name, so that workers can import it too."""
    root, names = file.parent, [file.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    sys.path[:0] = dict.fromkeys(map(str, (file.parent, root)))
    name = ".".join(names)
    if len(names) > 1:
        return importlib.import_module(name.removesuffix(".__init__"))
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file):
        name = f"audited_{name}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _with_workers(function: Callable[..., object], workers: int) -> Callable[[], object]:
    signature = inspect.signature(function)
    for call in functools.partial(function, workers=workers), functools.partial(function, workers):
        with contextlib.suppress(TypeError):
            signature.bind(*call.args, **call.keywords)
            return call
    raise TypeError(
        f"The function takes {signature}, but the audit calls it with the number of loader "
        "workers alone. Give it one argument, `workers`."
    )


def launch(plan: AuditPlan) -> list[LaunchTrace]:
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
def _started(count: int, folder: Path) -> Iterator[list[Popen[bytes]]]:
    # A shell leads the process group of the ranks and workers, and kills it when its stdin closes:
    # that is, even if this process is killed.
    leader = Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=PIPE, process_group=0)
    ranks: list[Popen[bytes]] = []
    command = [sys.executable, "-m", "samerun._audit.recording.rank", str(folder)]
    group, variables = leader.pid, _environment(count)
    with leader:
        try:
            for rank in map(str, range(count)):
                own = {**variables, "RANK": rank, "LOCAL_RANK": rank}
                with (folder / f"log-{rank}").open("wb") as log:
                    process = Popen(
                        command, env=own, stdin=DEVNULL, stdout=log, stderr=log, process_group=group
                    )
                ranks.append(process)
            yield ranks
        finally:
            os.killpg(group, signal.SIGKILL)
            for process in ranks:
                process.kill()
                process.wait()


def _wait(ranks: list[Popen[bytes]], folder: Path, timeout_s: float) -> str | None:
    """Return None once all ranks are done, or a message about the first failure or timeout."""
    deadline, are_ready = time.monotonic() + _START_S, False
    while True:
        codes = [process.poll() for process in ranks]
        busy = [rank for rank in range(len(ranks)) if not (folder / f"done-{rank}").exists()]
        if not busy:
            deadline = time.monotonic() + _EXIT_S  # for the user's exit handlers
            for process in ranks:
                with contextlib.suppress(TimeoutExpired):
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


def _stack(process: Popen[bytes], path: Path) -> str:
    """Return the stack of a DataLoader worker that is fetching a batch, or else the rank's."""
    pids = [process.pid]
    with contextlib.suppress(OSError):  # Only Linux lists a process's children.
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
