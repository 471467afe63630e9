"""How many devices each open segment gets. This is pure, and changes only the speed.

Segments get one device each, earliest virtual end first, since the tuner waits for them in that
order. Devices that are left widen a segment if it then ends sooner by more than the change costs: a
running trial must save, exit and start again. By the same rule, one that is slower wide goes back.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Until a wide trial has been timed, each doubling of the ranks is taken to add both to a step.
_EXCHANGE_SHARE = 0.05
_EXCHANGE_S = 0.004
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

    def step_s(self, work: Work, widths: range) -> dict[int, float]:
        """Return a step's time at each width: as measured, or else as other trials suggest.

        A step is the busiest rank's share of the micro-batches, plus an exchange for each doubling
        of the ranks. The exchange is learned from the nearest width that has been measured.
        """
        alone, typical_s = self.steps_s[1], statistics.median(self.steps_s[1].values())

        def computing(ranks: int) -> float:
            return math.ceil(work.most_ranks / ranks) / work.most_ranks

        exchanges = {
            ranks: statistics.median(
                (wide_s / alone.get(trial, typical_s) - computing(ranks)) / math.log2(ranks)
                for trial, wide_s in times.items()
            )
            for ranks, times in self.steps_s.items()
            if ranks > 1
        } or {2: _EXCHANGE_SHARE + _EXCHANGE_S / typical_s}

        def share(ranks: int) -> float:
            near = min(exchanges, key=lambda known: abs(math.log(known / ranks)))
            return computing(ranks) + max(exchanges[near], 0) * math.log2(ranks)

        own = {n: times[work.trial] for n, times in self.steps_s.items() if work.trial in times}
        alone_s = own[min(own)] / share(min(own)) if own else typical_s
        return {ranks: own.get(ranks, alone_s * share(ranks)) for ranks in widths}


def place(works: Sequence[Work], free: Mapping[str, int], speeds: Speeds) -> dict[int, Placement]:
    """Return the trials to start or to resize. `works` are in virtual order, `free` is by host."""
    free, placed = dict(free), {}
    for work in works:
        if not work.ranks and any(free.values()):
            host = max(free, key=free.__getitem__)
            free[host] -= 1
            placed[work.trial] = Placement(host, 1)
    if 1 not in speeds.steps_s:
        return placed
    start_s = statistics.median(speeds.starts_s)
    for work in works:
        host, ranks = placed.get(work.trial, (work.host, work.ranks))
        most = min(ranks + free.get(host, 0), work.most_ranks)
        if not ranks or most < max(ranks, 2):
            continue
        step_s = speeds.step_s(work, range(1, most + 1))
        best = min(step_s, key=step_s.__getitem__)
        gain_s = work.steps_left * (step_s[ranks] - step_s[best])
        if gain_s > start_s * (_LEAST_GAIN + bool(work.ranks)):
            # The devices of a trial that narrows are free only once it has stopped.
            free[host] = free.get(host, 0) - max(best - ranks, 0)
            placed[work.trial] = Placement(host, best)
    return placed
