"""How many devices each open segment gets. This is pure, and changes only the speed.

Segments get one device each, earliest virtual end first. Devices that are left widen a segment if
it then ends sooner by more than the change costs: a running trial must save, exit and start again.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_EFFICIENCY = 0.9  # expected of each doubling of the ranks, until it has been measured
_LEAST_GAIN = 0.2  # as a share of the time to start


class Work(NamedTuple):
    """An open segment that has no result yet."""

    trial: int
    steps_left: int
    ranks: int = 0
    """0 if it waits for a device."""
    host: str = ""
    most_ranks: int = 1
    """Its micro-batches in a step, or 0 if it must keep its width, or start on one device."""


class Placement(NamedTuple):
    host: str
    ranks: int


@dataclasses.dataclass
class Speeds:
    """What has been measured of this sweep's trials."""

    starts_s: list[float] = dataclasses.field(default_factory=list)
    """For each start, the time until the first step was done."""
    steps_s: dict[int, dict[int, float]] = dataclasses.field(default_factory=dict)
    """The time of a step, by the number of ranks and then by trial."""

    def step_s(self, work: Work, ranks: int) -> float:
        """Estimate a step's time, from the nearest width that has been measured."""
        near = min(self.steps_s, key=lambda known: abs(math.log(known / ranks)))
        times = self.steps_s[near]
        known_s = times.get(work.trial) or statistics.fmean(times.values())
        return known_s * _cost(work.most_ranks, ranks) / _cost(work.most_ranks, near)


def place(works: Sequence[Work], free: Mapping[str, int], speeds: Speeds) -> dict[int, Placement]:
    """Return the trials to start or to widen. `works` are in virtual order, `free` is by host."""
    free, placed = dict(free), {}
    for work in works:
        if not work.ranks and any(free.values()):
            host = max(free, key=free.__getitem__)
            free[host] -= 1
            placed[work.trial] = Placement(host, 1)
    if not speeds.steps_s or not any(free.values()):
        return placed
    start_s = statistics.median(speeds.starts_s)
    for work in works:
        host, ranks = placed.get(work.trial, (work.host, work.ranks))
        if not ranks or work.most_ranks <= ranks:
            continue
        widths = range(ranks, min(ranks + free[host], work.most_ranks) + 1)
        times = {width: work.steps_left * speeds.step_s(work, width) for width in widths}
        wider = min(widths, key=times.__getitem__)
        if times[ranks] - times[wider] > start_s * (_LEAST_GAIN + bool(work.ranks)):
            free[host] -= wider - ranks
            placed[work.trial] = Placement(host, wider)
    return placed


def _cost(micro_batches: int, ranks: int) -> float:
    return float(math.ceil(micro_batches / ranks) / _EFFICIENCY ** math.log2(ranks))
