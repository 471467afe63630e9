"""Which rank of how many this process is.

Launchers nest, and a process inherits the variables of every launcher around it. So launchers are
checked from the innermost outwards, and the first whose variables are set decides. If only some of
a launcher's variables are set, detection raises: guessing "rank 0 of 1" would have every process
train on all the data.

Detection reads the environment and modules that are already loaded. It imports no framework,
starts no backend and talks to no other process.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from samerun._compat import jax, ray
from samerun._errors import check_int, show


@dataclass(frozen=True)
class World:
    """One rank's place among the processes that share the data.

    >>> World(rank=1, world_size=4)
    World(rank=1, world_size=4)
    """

    rank: int
    world_size: int

    def __post_init__(self) -> None:
        rank = check_int("rank", self.rank, minimum=0)
        world_size = check_int("world_size", self.world_size, minimum=1)
        if rank >= world_size:
            raise ValueError(
                f"rank={rank} does not exist in a world of world_size={world_size}. "
                f"Ranks count from 0: pass a rank of at most {world_size - 1}."
            )
        object.__setattr__(self, "rank", rank)
        object.__setattr__(self, "world_size", world_size)

    @staticmethod
    def detect() -> World:
        """Return this process's place in its job, or rank 0 of 1 if nothing launched it.

        The first of these that knows the process decides: an initialised `torch.distributed`
        group, an initialised JAX group, Ray Train, `RANK` and `WORLD_SIZE` (torchrun), Horovod,
        Open MPI, PMI, `TF_CONFIG`, a Slurm step, SageMaker. Half-set, malformed or contradictory
        variables are a `ValueError` that names them.

        Every process counts as a data-parallel rank. Where several share one copy of the model,
        pass the loader `samerun.torch.world(mesh["dp"])` instead.
        """
        dist = sys.modules.get("torch.distributed")
        if dist is not None and dist.is_available() and dist.is_initialized():
            return World(dist.get_rank(), dist.get_world_size())
        in_jax = jax.process_index_and_count()
        return World(*in_jax) if in_jax else placement().world


Launcher = Literal[
    "Ray Train", "RANK", "Horovod", "Open MPI", "PMI", "TF_CONFIG", "Slurm", "SageMaker"
]


class Placement(NamedTuple):
    """What a launcher says about this process. The local fields count ranks on this host."""

    launcher: Launcher | None
    world: World
    local_rank: int | None = None
    local_size: int | None = None


_ALONE = Placement(None, World(rank=0, world_size=1), local_rank=0, local_size=1)
_OF_TORCHRUN = "TORCHELASTIC_RUN_ID"

# Each launcher's variables for the rank, the world size, the local rank and the local size.
_VARIABLES: dict[Launcher, tuple[str, ...]] = {
    "RANK": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "Horovod": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "PMI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "TF_CONFIG": ("TF_CONFIG",),
    "SageMaker": ("SM_CURRENT_HOST", "SM_HOSTS"),
}

# Variables that do not give a rank in the job, but show that the process has peers.
_LOCAL_PAIRS = [names[2:] for names in _VARIABLES.values() if len(names) == 4]
_PROCESS_RANKS = [rank for rank, _ in _LOCAL_PAIRS] + ["PMIX_RANK"]
_HOST_RANKS = ["NODE_RANK", "GROUP_RANK"]
_LOCAL_SIZES = [size for _, size in _LOCAL_PAIRS]


def placement() -> Placement:
    """Return what the innermost launcher says, whether or not a group exists yet."""
    if (train := ray.train_context()) is not None:
        world = World(train.get_world_rank(), train.get_world_size())
        return Placement("Ray Train", world, train.get_local_rank(), train.get_local_world_size())
    found = _rank_variables() or _mpi() or _tf_config() or _slurm() or _sagemaker() or _ALONE
    # torchrun numbers its ranks afresh, so an outer launcher's variables cannot contradict it.
    if not (found.launcher == "RANK" and _OF_TORCHRUN in os.environ):
        _check_for_uncounted_peers(found)
    return found


def _check_for_uncounted_peers(found: Placement) -> None:
    """Refuse variables that imply more processes than `found` has."""
    size, names = found.world.world_size, []
    for name in (*_PROCESS_RANKS, *_HOST_RANKS, *_LOCAL_SIZES):
        # Scripts and images set LOCAL_RANK=-1 to say "not distributed".
        if os.environ.get(name, "-1") == "-1":
            continue
        value = _number(name) or 0
        at_least = value if name in _LOCAL_SIZES else value + 1
        # Local rank 0 is refused too: it must not train alone while its peers raise.
        if at_least > size or (found is _ALONE and name in _PROCESS_RANKS):
            names.append(name)
    if not names:
        return
    counted = "nothing says of how many. Set RANK and WORLD_SIZE too"
    if found.launcher:
        counted = f"{_describe(found)} counts too few. Set RANK and WORLD_SIZE for all of them"
    raise ValueError(
        f"By {_quote(*names)}, this process is one of several, but {counted}, "
        f"or unset {' and '.join(names)}."
    )


def _rank_variables() -> Placement | None:
    """Read RANK and WORLD_SIZE, which torchrun sets, and so do many job scripts."""
    if "RANK" not in os.environ and "WORLD_SIZE" not in os.environ:
        return None
    outer = None if _OF_TORCHRUN in os.environ else _outer_launcher()
    if outer and "RANK" not in os.environ and _number("WORLD_SIZE") == outer.world.world_size:
        return outer
    own = _from_variables("RANK")
    if own is None or outer is None or outer.launcher is None:
        return own
    if own.world == outer.world:
        if outer.launcher in ("TF_CONFIG", "SageMaker"):  # They know nothing of local ranks.
            return own
        return outer if own.local_rank is None else outer._replace(local_rank=own.local_rank)
    # A larger world means that each of the outer launcher's processes has started several ranks.
    if own.world.world_size <= outer.world.world_size:
        raise ValueError(
            f"{_quote('RANK', 'WORLD_SIZE')} contradict {_describe(outer)}, which started this "
            f"process as rank {outer.world.rank} of {outer.world.world_size}. Variables exported "
            "before the launcher runs are the same in every process. Unset RANK and WORLD_SIZE, "
            "or for separate runs pass the loader world=."
        )
    return own


def _outer_launcher() -> Placement | None:
    """Return what a launcher that does not set RANK says, if one started this process."""
    for reader in (_mpi, _tf_config, _slurm, _sagemaker):
        # Errors are ignored, because RANK and WORLD_SIZE are how users override such variables.
        with contextlib.suppress(ValueError):
            if found := reader():
                return found
    return None


def _describe(found: Placement) -> str:
    assert found.launcher is not None
    return f"{found.launcher} ({_quote(*_VARIABLES[found.launcher][:2])})"


def _mpi() -> Placement | None:
    # `srun --mpi=pmi2` repeats its own numbers as PMI's, even in an interactive shell.
    from_srun = (
        "SLURM_STEP_ID" in os.environ
        and "MPI_LOCALRANKID" not in os.environ
        and os.environ.get("PMI_RANK") == os.environ.get("SLURM_PROCID")
        and os.environ.get("PMI_SIZE") == os.environ.get("SLURM_STEP_NUM_TASKS")
    )
    found = _from_variables("Horovod") or _from_variables("Open MPI")
    return found if found or from_srun else _from_variables("PMI")


def _tf_config() -> Placement | None:
    config = _json("TF_CONFIG") if os.environ.get("TF_CONFIG") else {}
    if config == {}:
        return None
    try:
        world = _tf_world(config.get("cluster") or {}, config.get("task") or {})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            f"{_quote('TF_CONFIG')} does not name one task of its cluster. Set it like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
            ", with the type chief, worker or evaluator, or unset it to run alone."
        ) from None
    if world is None:
        raise ValueError(
            f"{_quote('TF_CONFIG')} makes this process a parameter server, which has no share of "
            "the data. Build the loader on the chief and the workers only, or pass it world=."
        )
    # Hosted services set TF_CONFIG for any job. With no cluster in it, it starts no ranks.
    return Placement("TF_CONFIG", world) if config.get("cluster") else None


def _tf_world(cluster: dict[str, Any], task: dict[str, Any]) -> World | None:
    """Number the chief, then the workers, as TensorFlow does. A parameter server has no rank."""
    if not cluster:
        return World(int(task.get("index", 0)), 1)
    if not all(isinstance(tasks, list | dict) for tasks in cluster.values()):
        raise TypeError(cluster)
    role, index = task["type"], int(task["index"])
    if role == "ps":
        return None
    # An evaluator reads data of its own, and may be left out of the cluster.
    if role == "evaluator":
        return World(index, len(cluster.get(role, ())) or 1)
    trainers = [
        (name, number)
        for name in ("chief", "master", "worker")
        for number in range(len(cluster.get(name, ())))
    ]
    return World(trainers.index((role, index)), len(trainers))


# Slurm keeps the highest step ids for the batch script, salloc's shell and other non-tasks.
_RESERVED_STEP_IDS = 0xFFFFFFF0
_SHELLS = frozenset({"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh"})


def _slurm() -> Placement | None:
    """Read a Slurm step. A batch script or a shell is one process, whatever SLURM_NTASKS says."""
    step_id = _number("SLURM_STEP_ID", minimum=-16)
    if step_id is None:
        if name := next(filter(_number, ("SLURM_PROCID", "SLURM_LOCALID")), None):
            raise ValueError(
                f"{_quote(name)} belongs to a task that srun started, but SLURM_STEP_ID "
                "is not set. Pass on all of Slurm's variables, or set RANK and WORLD_SIZE."
            )
        return None
    if not 0 <= step_id < _RESERVED_STEP_IDS:
        return _ALONE
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    task = _from_variables("Slurm", "SLURM_PROCID", size, "SLURM_LOCALID")
    if task is None:
        raise ValueError(
            f"{_quote('SLURM_STEP_ID')} is set, but SLURM_PROCID and SLURM_NTASKS are not. "
            "Pass on all of Slurm's variables, or unset SLURM_STEP_ID to run alone."
        )
    if "SLURM_PTY_PORT" in os.environ and task.world.rank == 0 and _typed_at_a_prompt(task.world):
        return _ALONE
    if _number("SLURM_STEP_NUM_NODES") == 1:
        return task._replace(local_size=task.world.world_size)
    return task


def _typed_at_a_prompt(world: World) -> bool:
    """Tell a command typed into `srun --pty bash` from a task whose peers run the same program.

    Both have the same variables, which later steps inherit. Only the typed command has an
    interactive shell between this process and the process that Slurm started.
    """
    if world.world_size == 1:
        return True
    pid, task_pid = os.getpid(), _number("SLURM_TASK_PID")
    with contextlib.suppress(OSError):
        while task_pid and pid > 0:
            program, *arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            is_shell = os.path.basename(os.fsdecode(program)).lstrip("-") in _SHELLS
            if is_shell and all(word.startswith(b"-") for word in arguments if word):
                return True
            if pid == task_pid:
                return False
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    raise ValueError(
        f"{_quote('SLURM_PTY_PORT', 'SLURM_STEP_ID')} leave it open whether this process is rank 0 "
        f"of {world.world_size} or was started alone from an interactive shell. Unset "
        "SLURM_PTY_PORT if srun started it, or SLURM_STEP_ID to run alone."
    )


def _sagemaker() -> Placement | None:
    if not _both_set("SM_CURRENT_HOST", "SM_HOSTS"):
        return None
    hosts, current = _json("SM_HOSTS"), os.environ["SM_CURRENT_HOST"]
    if not isinstance(hosts, list) or hosts.count(current) != 1:
        raise ValueError(
            f"{_quote('SM_CURRENT_HOST', 'SM_HOSTS')} do not agree. "
            "SM_HOSTS must be a JSON list that holds the current host once."
        )
    # With no launcher inside it, SageMaker runs the script once on each host.
    return Placement("SageMaker", World(hosts.index(current), len(hosts)), 0, 1)


def _from_variables(launcher: Launcher, *names: str) -> Placement | None:
    """Read the launcher's `_VARIABLES`, or `names` in their place. The local ones may be unset."""
    names = names or _VARIABLES[launcher]
    if not _both_set(*names[:2]):
        return None
    rank, size = _number(names[0]) or 0, _number(names[1]) or 0
    local_rank, local_size = [*map(_number, names[2:]), None][:2]
    if rank >= size:
        raise ValueError(
            f"{_quote(*names[:2])} contradict each other. "
            f"Ranks count from 0: set {names[0]} below {names[1]}."
        )
    on_this_host = size if local_size is None else local_size
    if (local_rank or 0) >= on_this_host or on_this_host > size:
        raise ValueError(
            f"{_quote(*names)} contradict each other. A local rank must be below the number of "
            "ranks on its host, and that cannot exceed the world size. Correct or unset them."
        )
    return Placement(launcher, World(rank, size), local_rank, local_size)


def _both_set(first: str, second: str) -> bool:
    """Return whether both variables are set. Raise if only one is."""
    if (first in os.environ) == (second in os.environ):
        return first in os.environ
    present, absent = (first, second) if first in os.environ else (second, first)
    raise ValueError(
        f"{_quote(present)} is set, but {absent} is not, so this process cannot tell its share of "
        f"the data. Set {absent} too, or unset {present} to run alone."
    )


def _number(name: str, *, minimum: int = 0) -> int | None:
    if name not in os.environ:
        return None
    with contextlib.suppress(ValueError):
        if (number := int(os.environ[name])) >= minimum:
            return number
    raise ValueError(f"{_quote(name)} is not a whole number, 0 or more. Correct or unset it.")


def _json(name: str) -> Any:
    try:
        return json.loads(os.environ[name])
    except ValueError as error:
        raise ValueError(f"{_quote(name)} is not JSON ({error}). Correct or unset it.") from None


def _quote(*names: str) -> str:
    """Return "A=1 and B=2" for a message, leaving out the variables that are unset."""
    values = {name: os.environ[name] for name in names if name in os.environ}
    return " and ".join(
        f"{name}={value if value.isdigit() else show(value)}" for name, value in values.items()
    )
