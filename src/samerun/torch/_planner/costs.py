"""The memory and the time of one way to train, on the fullest rank.

Memory is the most of three moments: the peak of a pass, the optimizer's update, and loading a
checkpoint. In a pass, it is the traced activations plus the `buffers`. Time is a rough model,
good only for comparing plans.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samerun.torch._gradients.buckets import fill_buckets
from samerun.torch._planner.bandwidths import Bandwidths
from samerun.torch._planner.buffers import KINDS, Buffers, Group
from samerun.torch._planner.profile import Profile
from samerun.torch._planner.trace import Segment
from samerun.torch._state.offload import SMALL_BYTES, part_bytes
from samerun.torch._state.zero1 import owners_of
from samerun.torch._tensors.gathering import BATCH_BYTES

Sharding = Literal["replicated", "ZeRO-1", "FSDP2"]
SHARES = 16
"""Optimizer state is offloaded in so many equal shares."""
MARGIN = "margin"

# What a process takes besides its tensors (docs/reference/training/planner.md has the method).
_CPU_MARGIN, _CPU_MARGIN_SHARE, _HEAP_MARGIN_SHARE = 128_000_000, 0.03, 2.5
_GLOO_MARGIN = 80_000_000  # Its threads' stacks, which a limit on the address space counts.
_GPU_MARGIN, _GPU_MARGIN_SHARE = 2 << 30, 0.05
# Python's time for an operator, for a parameter in one of FSDP2's hooks, and for a collective.
_OPERATOR_S, _SHARDED_PARAMETER_S, _COLLECTIVE_S = 5e-6, 1e-4, 1e-3

_Bytes = NDArray[np.int64]


class Machine(NamedTuple):
    device_type: str
    ranks: int
    micro_batches: int | None  # Of a step.
    reserve: int
    host_memory: int
    bandwidths: Bandwidths
    widens: bool  # Whether stochastic rounding steps float32 copies.

    @property
    def passes(self) -> int:
        """Those of a rank in a step."""
        return -(-self.micro_batches // self.ranks) if self.micro_batches else 4


class Choice(NamedTuple):
    sharding: Sharding
    recomputed: tuple[str, ...] = ()
    gathered: tuple[str, ...] = ()  # The units that stay gathered through a step's passes.
    offloaded: int = 0  # Of `SHARES`.
    trims_heap: bool = False  # Whether a CPU's freed tensors go back to the operating system.
    saves_in_background: bool = False


class Costs:
    """Prices the choices of one sharding. Sizes in `self` are one rank's, by parameter."""

    def __init__(self, profile: Profile, machine: Machine, sharding: Sharding) -> None:
        self._profile, self._machine, self._sharding = profile, machine, sharding
        parameters, ranks = profile.parameters, machine.ranks
        self.units = profile.passes.units if sharding == "FSDP2" else {}
        sharded = {name for names in self.units.values() for name in names}
        shares = dict.fromkeys(parameters, 1.0)
        for name in sharded:
            rows = max(1, parameters[name].shape[0])
            shares[name] = -(-rows // ranks) / rows
        self._own = {name: round(p.nbytes * shares[name]) for name, p in parameters.items()}
        # A gathered parameter is padded to a whole number of shards.
        self._whole = {n: size * (ranks if n in sharded else 1) for n, size in self._own.items()}
        self._trained = [name for name, p in parameters.items() if p.is_trained]
        self._plain = [name for name in self._trained if name not in sharded]
        self._units = {unit: self._group(names) for unit, names in self.units.items()}
        groups: Iterable[Iterable[int]] = ([index] for index in range(len(self._plain)))
        if ranks > 1:
            groups = fill_buckets(self._shapes(self._plain), ranks, small=0)
        self._buckets = [self._group([self._plain[index] for index in each]) for each in groups]
        self._weights = self._total(parameters) + profile.buffer_bytes
        self._stepped = self._stepped_by_fullest_rank()
        state = {n: [round(s * shares[n]) for s in parameters[n].state] for n in self._stepped}
        sizes = [size for each in state.values() for size in each]
        self._state, self.movable = sum(sizes), sum(s for s in sizes if s >= SMALL_BYTES)
        self._largest_state = max(map(sum, state.values()), default=0)
        self._activations = functools.cache(self._count_activations)
        self._held = functools.cache(self._follow_step)
        self._updating = functools.cache(self._count_update)

    def _total(self, names: Iterable[str]) -> int:
        return sum(self._own[name] for name in names)

    def _group(self, names: list[str]) -> Group:
        trained = (name for name in names if self._profile.parameters[name].is_trained)
        return Group(names, *(sum(map(self._whole.__getitem__, each)) for each in (names, trained)))

    def _stepped_by_fullest_rank(self) -> list[str]:
        names = self._trained
        if self._sharding != "ZeRO-1":
            return names
        owners = owners_of(self._shapes(names), self._machine.ranks)
        by_rank: dict[int, list[str]] = {}
        for name, owner in zip(names, owners, strict=True):
            by_rank.setdefault(owner, []).append(name)
        return max(by_rank.values(), key=self._total)

    def _shapes(self, names: list[str]) -> list[torch.Tensor]:
        found = (self._profile.parameters[name] for name in names)
        return [torch.empty(p.shape, dtype=p.dtype, device="meta").requires_grad_() for p in found]

    def places(self, choice: Choice) -> tuple[int, int, int]:
        """Return the bytes of movable state on the device, in host memory and in files."""
        away = self.movable * choice.offloaded // SHARES
        in_host = min(away, self._machine.host_memory)
        return self.movable - away, in_host, away - in_host

    @property
    def checkpoint_bytes(self) -> int:
        return self._weights + self._state

    def parts(self, choice: Choice) -> dict[str, int]:
        """Return where the memory goes at the fullest moment. The sum is the peak."""
        is_cpu = self._machine.device_type == "cpu"
        state = self._state - self.movable + self.places(choice)[0]
        always = {"weights": self._weights, "optimizer state": state}
        buckets = 2 * self._total(self._plain) if self._machine.ranks > 1 else 0
        always["buckets and sums"] = buckets + (BATCH_BYTES if self.units and is_cpu else 0)
        activations, held = self._activations(choice.recomputed)[0], self._held(choice.gathered)[0]
        number, at = divmod(int((activations + held.sum(2)).argmax()), len(activations))
        in_pass = dict(zip(KINDS, held[number, at].tolist(), strict=True))
        in_pass["activations"] = int(activations[at])
        # A checkpoint's tensors are read whole, and each is in memory twice for a moment.
        loading = {"loading a checkpoint": self._weights + 2 * max(self._whole.values())}
        moments = [in_pass, self._updating(choice.offloaded > 0), *([loading] if is_cpu else [])]
        parts = dict(always)
        for name, size in max(moments, key=lambda moment: sum(moment.values())).items():
            parts[name] = parts.get(name, 0) + size
        churned = sum(parts.values()) - sum(always.values())
        if choice.saves_in_background and is_cpu:
            parts["a checkpoint's copy"] = self.checkpoint_bytes
        total, parts["reserve"] = sum(parts.values()), self._machine.reserve
        if not is_cpu:
            return parts | {MARGIN: _GPU_MARGIN + int(_GPU_MARGIN_SHARE * total)}
        holes = 0 if choice.trims_heap else _HEAP_MARGIN_SHARE * churned
        fixed = _CPU_MARGIN + (_GLOO_MARGIN if self._machine.ranks > 1 else 0)
        return parts | {MARGIN: fixed + int(_CPU_MARGIN_SHARE * total + holes)}

    def peak(self, choice: Choice) -> int:
        return sum(self.parts(choice).values())

    def activation_bytes(self, choice: Choice) -> int:
        return int(self._activations(choice.recomputed)[0].max())

    def _count_activations(self, recomputed: tuple[str, ...]) -> tuple[_Bytes, _Bytes]:
        """Return the bytes at each segment's event and at its peak, and a pass's `_work`."""
        passes, chosen = self._profile.passes, set(recomputed)
        pairs = zip(passes.stored, passes.recomputed, strict=True)
        segments = [again if again.block in chosen else stored for stored, again in pairs]
        # If a segment was taken for another block's, no mix may come out below the second trace.
        least = _levels(passes.recomputed) if chosen else 0
        return np.maximum(_levels(segments), least), _work(segments)

    def _count_update(self, is_offloaded: bool) -> dict[str, int]:
        """Return what the optimizer's step, or clipping before it, holds."""
        sizes = [self._own[name] for name in self._stepped]
        largest, stepped = max(sizes, default=0), sum(sizes)
        trained = [self._whole[name] for name in self._trained]
        # An optimizer makes a few temporaries for one parameter at a time, or one for all at once.
        for_one = min(self._profile.step.rise, 4 * max(trained))
        for_all = (self._profile.step.rise - for_one) / sum(trained)
        if self._machine.device_type != "cpu":
            for_all = max(for_all, 1.0)  # As foreach, the default there, which no trace takes.
        working = for_one * largest / max(trained) + for_all * stepped
        if is_offloaded:
            part = min(part_bytes(self._machine.device_type), stepped)
            working += max(self._largest_state, part * self._state / stepped)
        if self._machine.widens:
            working += 4 * stepped
        gathering = max(trained) if self.units and max(trained) > BATCH_BYTES else 0
        gradients = self._total(self._trained)
        return {"gradients": gradients, "the update": int(max(working, gathering))}

    def _follow_step(self, gathered: tuple[str, ...]) -> tuple[_Bytes, _Bytes]:
        """Return `Buffers.held` and `Buffers.traffic`. From the third pass on, all are alike."""
        machine = self._machine
        is_cpu = machine.device_type == "cpu"
        buffers = Buffers(self._whole, self._units, self._buckets, gathered, machine.ranks, is_cpu)
        for _ in range(min(machine.passes, 3)):
            buffers.follow(self._profile.passes.stored)
        return np.array(buffers.held), np.array(buffers.traffic)

    def seconds(self, choice: Choice) -> float:
        machine, rates = self._machine, self._machine.bandwidths
        page_s = 1 / rates.pages if choice.trims_heap else 0
        per_work = np.array([1 / rates.compute, 1 / rates.memory, page_s, _OPERATOR_S])
        share = self._total(self._stepped) / self._group(self._trained).weights
        work = machine.passes * self._activations(choice.recomputed)[1]
        seconds = (work + share * _work([self._profile.step])) @ per_work
        _, in_host, in_files = self.places(choice)
        seconds += 2 * (in_host + in_files) / rates.host * (machine.device_type != "cpu")
        seconds += in_files / rates.disk + choice.offloaded * _OPERATOR_S
        if machine.ranks == 1:
            return float(seconds)
        by_pass = self._held(choice.gathered)[1]
        sent, collectives, hooked = by_pass.sum(0) + (machine.passes - len(by_pass)) * by_pass[-1]
        sent += self._total(self._plain) * (2 if self._sharding == "ZeRO-1" else 1)
        seconds += sent * ((1 - 1 / machine.ranks) / rates.network + 4 / rates.memory)
        seconds += sent * page_s * (2.5 if self.units else 0.25)
        # The optimizer's operators on DTensors.
        hooked += 4 * (len(self._trained) - len(self._plain))
        return float(seconds + collectives * _COLLECTIVE_S + hooked * _SHARDED_PARAMETER_S)


def _levels(segments: list[Segment]) -> _Bytes:
    rises, changes = np.array([(each.rise, each.change) for each in segments]).T
    starts = changes.cumsum() - changes
    return np.stack([starts, starts + rises], 1).ravel()


def _work(segments: list[Segment]) -> _Bytes:
    work = [(each.flops, each.moved, each.allocated, each.operators) for each in segments]
    total: _Bytes = np.array(work, dtype=np.float64).sum(0)
    return total
