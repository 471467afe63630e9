"""What the reducers in `_gradients` and FSDP2 hold on a rank, at each event of a step's passes.

This mirrors their allocations, so a change there needs one here. The `planner` benchmark shows it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from samerun.torch._planner.blocks import ROOT
from samerun.torch._planner.trace import Segment

KINDS = "gradients", "gathered weights", "buckets and sums"


class Group(NamedTuple):
    """Parameters whose gradients are sent together: a unit, or a bucket."""

    names: Sequence[str]
    weights: int  # The bytes of all of them, whole.
    gradients: int  # Those of the trained ones.


class Buffers:
    def __init__(
        self,
        sizes: Mapping[str, int],
        units: Mapping[str, Group],
        buckets: Sequence[Group],
        gathered: Collection[str],
        ranks: int,
        is_cpu: bool,
    ) -> None:
        """`sizes` are those of whole gradients. A single rank has a bucket for each."""
        self._sizes, self._units, self._ranks = sizes, units, ranks
        self._kept = {ROOT, *gathered}
        self._copies = 2 if is_cpu else 1  # Gloo gathers into a buffer of its own first.
        self._groups = dict[object, Group]([*units.items(), *enumerate(buckets)])
        self._key_of = {name: key for key, group in self._groups.items() for name in group.names}
        self._arrived: Counter[object] = Counter()  # The bytes that wait, by group.
        self._sums: dict[object, int] = {}
        self._unsharded: dict[str, int] = {}
        self._gathering = self._in_flight = 0
        self._prefetched: str | None = None
        self._order: list[str] = []  # The units whose backward is to come.
        self.held: list[list[tuple[int, int, int]]] = []
        """For each pass, the bytes of the `KINDS` at each segment's event and at its peak."""
        self.traffic: list[list[int]] = []
        """For each pass: the bytes sent, the collectives, and the parameters in FSDP2's hooks."""

    def follow(self, segments: Sequence[Segment]) -> None:
        """Add a pass."""
        held: list[tuple[int, int, int]] = []
        self.traffic.append([0, 0, 0])
        for segment in segments:
            at_event = self._take(segment.event, segment.name)
            held += [at_event or self._now(), self._now()]
        for key in list(self._arrived):
            self._send(key)
        self._unsharded = {unit: n for unit, n in self._unsharded.items() if unit in self._kept}
        self._gathering, self._order = 0, []
        self.held.append([*held[:-1], max(held[-1], self._now(), key=sum)])

    def _now(self, extra: int = 0) -> tuple[int, int, int]:
        gradients = self._arrived.total() + sum(self._sums.values())
        return gradients, sum(self._unsharded.values()) + self._gathering + extra, self._in_flight

    def _take(self, event: str, name: str) -> tuple[int, int, int] | None:
        """Apply an event. Return what is held during it, if that is more than after it."""
        if event == "gradient":
            key = self._key_of[name]
            self._arrived[key] += self._sizes[name]
            if key not in self._units and self._arrived[key] >= self._groups[key].gradients:
                self._send(key)
        elif name in self._units and event != "start":
            self.traffic[-1][2] += len(self._units[name].names) // 2
            if event in ("forward", "backward"):
                return self._gather(name, is_backward=event == "backward")
            if name not in self._kept:
                self._unsharded.pop(name, None)
            if event == "after forward":
                self._order.append(name)
                self._gathering *= name != ROOT
            elif name in self._arrived:
                self._send(name)
        return None

    def _gather(self, unit: str, *, is_backward: bool) -> tuple[int, int, int]:
        """In a forward pass, the buffer stays until the next. A backward pass fills it ahead."""
        moments = [self._now()]
        if unit not in self._unsharded:
            size = self._units[unit].weights
            if unit != self._prefetched:
                moments.append(self._now(self._copies * size))
            self._unsharded[unit] = self._gathering = size
            self._count_transfer(size)
            moments.append(self._now())
        if is_backward:
            self._gathering, self._prefetched = 0, None
            while unit in self._order and self._order.pop() != unit:
                pass
            if self._order and self._order[-1] not in self._unsharded:
                self._prefetched = self._order[-1]
                self._gathering = self._units[self._prefetched].weights
                moments.append(self._now((self._copies - 1) * self._gathering))
        return max(moments, key=sum)

    def _send(self, key: object) -> None:
        size = self._groups[key].gradients
        del self._arrived[key]
        self._count_transfer(size)
        if key in self._units:
            self._sums[key], self._in_flight = size // self._ranks, 2 * size
        elif self._ranks == 1 or self.held:  # A bucket's sum is made when its first round is back.
            self._sums[key] = size

    def _count_transfer(self, size: int) -> None:
        self.traffic[-1][0] += size
        self.traffic[-1][1] += 1
