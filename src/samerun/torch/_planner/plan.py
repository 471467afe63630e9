"""`plan_memory`, and the plan that it returns."""

from __future__ import annotations

import contextlib
import ctypes
import math
import numbers
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from samerun._errors import check_callable, check_choice, check_int, counted, show
from samerun._storage.paths import local_path
from samerun._storage.sizes import parse_size, show_size
from samerun.torch._agreement import differences
from samerun.torch._checks import refuse_in_worker
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.init import init
from samerun.torch._dealing import share_of_host
from samerun.torch._planner import bandwidths as rates
from samerun.torch._planner import building, search
from samerun.torch._planner.costs import Choice, Costs, Machine
from samerun.torch._planner.profile import Profile, Profiler, Workload
from samerun.torch._planner.recompute import Recomputed
from samerun.torch._state.training_state import capture_generators, restore_generators
from samerun.torch._tensors import digests
from samerun.torch._tensors.shards import local

_CALL, _BUILD = "plan_memory()", "plan.build()"
_M_MMAP_THRESHOLD, _TRIMMED_BYTES = -3, 64 << 10


def plan_memory(
    make_model: Callable[[], Module],
    *,
    make_optimizer: Callable[[Iterable[Parameter]], Optimizer],
    loss_fn: Callable[[Any, Any], object],
    batch: object,
    memory: str | int,
    ranks: int | None = None,
    micro_batches: int | None = None,
    rounding: Literal["nearest", "stochastic"] = "nearest",
    reserve: str | int = 0,
    host_memory: str | int | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    bandwidths: Mapping[str, str | float] | None = None,
) -> Plan:
    """Return the fastest way to train in `memory`, among those that keep the bits.

    Print the plan to see where the memory goes. `plan.peak_bytes` is the prediction for the fullest
    rank, with a margin. `plan.build()` makes the model, for `Run(..., plan=plan)`. Every rank calls
    this, and gets rank 0's plan. It allocates no weights and moves no random generator.

    Args:
        make_model: Returns a new model on the CPU, not sharded.
        make_optimizer: Gets the model's parameters, and returns an optimizer like the run's.
        loss_fn: Gets the model and a micro-batch, and returns what `Run.backward` takes.
        batch: The largest micro-batch.
        memory: One device's, like "24GB", or in bytes. On a CPU, it is what a rank may add to what
            its process holds already.
        ranks: By default this job's. Any other number plans ahead.
        micro_batches: How many make up a step, on all ranks together. By default 4 for each rank.
        rounding: As for `Run`.
        reserve: The part of `memory` for what else a rank holds, such as a teacher in `extras`.
        host_memory: What a rank may keep in its host's memory, besides `memory`. By default its
            share of half the host's with a GPU, and nothing on a CPU.
        offload_folder: For mapped files, on a fast local disk. By default TMPDIR, or /var/tmp.
        bandwidths: Those of another machine, in place of measured ones, like {"network": "25GB"}.

    Raises:
        ValueError: No plan fits. It gives the memory, ranks or micro-batch with which one would.
    """
    refuse_in_worker(_CALL)
    if isinstance(make_model, Module):
        raise TypeError("make_model is a model. Pass a function that makes it, like lambda: Net().")
    check_callable("make_model", make_model)
    check_callable("make_optimizer", make_optimizer)
    check_callable("loss_fn", loss_fn)
    check_choice("rounding", rounding, ("nearest", "stochastic"))
    budget, given = _bytes("memory", memory, minimum=1), rates.checked(bandwidths)
    folder = offload_folder or os.environ.get("TMPDIR") or "/var/tmp"
    folder = local_path(folder, "offload_folder").expanduser().absolute()
    device, comm = init(), Communicator.of_all_ranks(own_group=False)
    ranks = comm.size if ranks is None else check_int("ranks", ranks, minimum=1)
    if micro_batches is not None:
        micro_batches = check_int("micro_batches", micro_batches, minimum=1)
    in_host = 0 if device.type == "cpu" else share_of_host(comm, _CALL) // 2
    if host_memory is not None:
        in_host = _bytes("host_memory", host_memory, minimum=0)
    known = rates.measure(comm, device, folder) | given
    speeds, widens = rates.Bandwidths(**known), rounding == "stochastic"
    reserve = _bytes("reserve", reserve, minimum=0)
    machine = Machine(device.type, ranks, micro_batches, reserve, in_host, speeds, widens)

    def choose() -> tuple[Profile, Machine, Choice, int]:
        work = Workload(make_model, make_optimizer, loss_fn, batch, rounding, device, folder)
        profiler = Profiler(work)
        if (choice := search.fastest(profiler.profile, machine, budget)) is None:
            raise search.nothing_fits(profiler, machine, budget, batch)
        return profiler.profile, machine, choice, budget

    return Plan(make_model, Basis(folder, *comm.on_first(_CALL, choose)))


def _bytes(name: str, size: object, *, minimum: int) -> int:
    number = parse_size(name, size) if isinstance(size, str) else size
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and minimum <= number < math.inf):  # type: ignore[operator]
        raise ValueError(f"{name}={show(size)} is not a size. Pass text like '24GB', or bytes.")
    return int(number)  # type: ignore[call-overload, no-any-return]


class Basis:
    """All that a plan is made from."""

    def __init__(
        self, folder: Path, profile: Profile, machine: Machine, choice: Choice, memory: int
    ) -> None:
        self.folder, self.profile, self.machine = folder, profile, machine
        self.choice, self.memory = choice, memory
        self.costs = Costs(profile, machine, choice.sharding)


class Built(NamedTuple):
    basis: Basis
    mesh: DeviceMesh | None
    digest: str | None  # Of a sharded model's shards, until a run has it.


BUILT: weakref.WeakKeyDictionary[Module, Built] = weakref.WeakKeyDictionary()


def shards_digest(model: Module) -> str:
    return digests.of_tensors([local(parameter).detach() for parameter in model.parameters()])


def basis_of(plan: Plan) -> Basis:
    return plan._basis  # noqa: SLF001


class Plan:
    """What `plan_memory` returns."""

    def __init__(self, make_model: Callable[[], Module], basis: Basis) -> None:
        self._make_model, self._basis = make_model, basis

    @property
    def peak_bytes(self) -> int:
        """The most memory that the fullest rank will take, with the margin."""
        return self._basis.costs.peak(self._basis.choice)

    def build(self) -> Module:
        """Return `make_model()` on this rank's device, with the plan applied. All ranks call it."""
        basis, choice = self._basis, self._basis.choice
        device, comm = init(), Communicator.of_all_ranks(own_group=False)
        if comm.size != basis.machine.ranks:
            raise ValueError(
                f"The plan is for {counted(basis.machine.ranks, 'rank')}, but this job has "
                f"{comm.size}. To train, call plan_memory without ranks=."
            )
        if choice.trims_heap and hasattr(libc := ctypes.CDLL(None), "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, _TRIMMED_BYTES)
        if basis.costs.places(choice)[2] or basis.costs.units:
            _warn_if_in_memory(basis.folder)
        mesh, made = None, list[Module]()
        if basis.costs.units:
            mesh = init_device_mesh(device.type, (comm.size,), mesh_dim_names=("dp",))
            # A run starts from rank 0's weights, so each rank must take its shards from those.
            states = comm.on_first(_BUILD, lambda: capture_generators(device))
            restore_generators(states, device)
        comm.on_all(_BUILD, lambda: made.append(self._make(device, mesh)))
        BUILT[made[0]] = Built(basis, mesh, None if mesh is None else shards_digest(made[0]))
        return made[0]

    def _make(self, device: torch.device, mesh: DeviceMesh | None) -> Module:
        basis, choice = self._basis, self._basis.choice
        with contextlib.nullcontext() if mesh is None else building.InFiles(basis.folder):
            model = building.checked_model(self._make_model)
        planned = {name: (p.shape, p.dtype) for name, p in basis.profile.parameters.items()}
        made = {name: (tuple(p.shape), p.dtype) for name, p in model.named_parameters()}
        if other := differences(planned, made, "in the plan", "now"):
            raise ValueError(f"make_model has made another model: {other}. Call {_CALL} again.")
        for block in map(model.get_submodule, choice.recomputed):
            block.forward = Recomputed(block)
        if mesh is None:
            return model.to(device)
        building.shard(model, basis.costs.units, choice.gathered, mesh, device)
        return model

    def __repr__(self) -> str:
        basis, choice, machine = self._basis, self._basis.choice, self._basis.machine
        costs, units = basis.costs, len(basis.costs.units.keys() - {""})
        _, in_host, in_files = costs.places(choice)
        lines = [
            f"{choice.sharding} on {counted(machine.ranks, 'rank')}: "
            f"{show_size(self.peak_bytes)} of {show_size(basis.memory)} on the fullest",
            *(f"  {name:<22}{show_size(n):>10}" for name, n in costs.parts(choice).items() if n),
        ]
        if units:
            lines.append(f"{len(choice.gathered)} of {counted(units, 'unit')} stay gathered.")
        if blocks := choice.recomputed:
            names = ", ".join(map(repr, blocks[:3])) + ", ..." * (len(blocks) > 3)
            lines.append(f"It recomputes {counted(len(blocks), 'block')}: {names}")
        if in_host:
            lines.append(f"Offloaded optimizer state: {show_size(in_host)} in host memory.")
        if in_files:
            lines.append(f"Offloaded optimizer state: {show_size(in_files)} in {basis.folder}.")
        if not choice.saves_in_background:
            lines.append("Training waits for each checkpoint, so that it needs no copy.")
        if choice.trims_heap:
            lines.append("Freed tensors go back to the operating system, which costs time.")
        if machine.device_type == "cpu":
            lines.append("On a CPU, this is on top of what the process holds already.")
        if basis.profile.is_real:
            lines.append("The model depends on its data, so this holds for batches like `batch`.")
        return "\n".join(lines + search.limits_of(basis.profile, machine))


def _warn_if_in_memory(folder: Path) -> None:
    with contextlib.suppress(OSError):
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
        kinds = {Path(place): kind for place, kind in mounts}
        places = (folder.resolve(), *folder.resolve().parents)
        if next((kinds[place] for place in places if place in kinds), None) == "tmpfs":
            warnings.warn(
                f"The plan keeps tensors in {folder}, which is itself in memory (tmpfs), and does "
                "not count them. Pass plan_memory an offload_folder= on a disk.",
                stacklevel=4,
            )
