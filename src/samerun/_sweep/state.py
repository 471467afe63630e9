"""A sweep's trials so far, and its virtual clock. Nothing here reads a file or the time.

The tuner imagines `--parallel` workers. A *segment* is one trial from one rung to the next, and it
lasts as long as it has steps. Results are told in the order in which their segments end on that
clock, whenever they really arrive. So every decision sees the same results on any devices.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from typing import NamedTuple

from samerun._sweep.options import ETA, Options
from samerun._sweep.space import Params


class Decision(NamedTuple):
    """Train a trial up to a rung. A new trial has the next number."""

    trial: int
    rung: int
    params: Params


class Segment(NamedTuple):
    """A decision that awaits its result. Segments sort by virtual end, then by order of issue."""

    end: int
    decision: int
    trial: int
    rung: int


class Result(NamedTuple):
    steps: int
    value: float
    """NaN if the trial has failed."""
    has_ended: bool = False
    """Whether the script has run to its end, so that this is its result at all higher rungs too."""
    error: str = ""
    """Why the trial has failed, if it has."""


@dataclasses.dataclass
class Trial:
    number: int
    params: Params
    rung: int
    """The highest that it has been granted."""
    results: dict[int, Result] = dataclasses.field(default_factory=dict)
    """By rung, lowest first."""

    @property
    def is_open(self) -> bool:
        return self.rung not in self.results

    @property
    def last(self) -> Result | None:
        return next(reversed(self.results.values()), None)


class State:
    def __init__(self, options: Options) -> None:
        self.options, self.top = options, len(options.rungs) - 1
        self.trials: list[Trial] = []
        self.budgets = [options.trials]
        """The numbers of trials that the sweep has been given, one after the other."""
        self.open: list[Segment] = []
        """In virtual order. The next result to be told is the first one's."""
        self.decisions = 0
        self.earlier_winners: list[int] = []
        self._now = 0
        self._tried = set[tuple[str, ...]]()
        self._ranked: list[list[tuple[float, int]]] = [[] for _ in options.rungs]

    def issue(self, decision: Decision) -> None:
        if decision.trial == len(self.trials):
            self.trials.append(Trial(decision.trial, decision.params, decision.rung))
            self._tried.add(tuple(decision.params.values()))
            start = 0
        else:
            start = self.options.rungs[self.trials[decision.trial].rung] or 0
            self.trials[decision.trial].rung = decision.rung
        end = self._now + (self.options.rungs[decision.rung] or 1) - start
        bisect.insort(self.open, Segment(end, self.decisions, decision.trial, decision.rung))
        self.decisions += 1

    def tell(self, result: Result) -> None:
        """Take the result of the first open segment."""
        self._now, _, number, rung = self.open.pop(0)
        self.trials[number].results[rung] = result
        bisect.insort(self._ranked[rung], (self.loss(result), number))

    def extend(self, trials: int) -> None:
        """Give a finished sweep more trials."""
        self.budgets.append(trials)
        self.earlier_winners += [self.best.number] if self.best else []

    @property
    def may_start_trial(self) -> bool:
        return len(self.trials) < min(self.budgets[-1], self.options.space.size or math.inf)

    def has_tried(self, params: Params) -> bool:
        return tuple(params.values()) in self._tried

    def loss(self, result: Result) -> float:
        """Return a value such that lower is better. It is infinite unless the value is finite."""
        if not math.isfinite(result.value):
            return math.inf
        return -result.value if self.options.maximize else result.value

    def ranked(self, rung: int) -> list[tuple[float, int]]:
        """Return the loss and the trial of each result at a rung, best first."""
        return self._ranked[rung]

    def waiting(self, rung: int, among: int | None = None) -> list[Trial]:
        """Return the trials that wait at a rung with a finite value, of its `among` best."""
        ranked = (
            self.trials[number] for loss, number in self._ranked[rung][:among] if loss < math.inf
        )
        return [trial for trial in ranked if trial.rung == rung]

    def ranking(self) -> list[Trial]:
        """Return the trials, best first: those that got furthest, and among them by value."""

        def key(trial: Trial) -> tuple[bool, int, float]:
            if trial.last is None or self.loss(trial.last) == math.inf:
                return True, 0, 0
            rung = self.top if trial.last.has_ended else max(trial.results)
            return False, -rung, self.loss(trial.last)

        return sorted(self.trials, key=key)

    @property
    def best(self) -> Trial | None:
        for trial in self.ranking()[:1]:
            if trial.last and math.isfinite(trial.last.value):
                return trial
        return None

    def status(self, trial: Trial) -> str:
        if trial.is_open or trial.last is None:
            return "open"
        if not math.isfinite(trial.last.value):
            return "failed" if trial.last.error else "diverged"
        return "finished" if trial.last.has_ended or trial.rung == self.top else "paused"

    def needs_checkpoint(self, budget: int) -> set[int]:
        """Return the trials that run, win, or may yet be promoted in a sweep of `budget` trials."""
        needed = {segment.trial for segment in self.open} | set(self.earlier_winners)
        needed |= {self.best.number} if self.best else set()
        if not self.open and budget == self.budgets[-1]:
            return needed
        # Until the last rung has a value, all that are ahead of a trial may yet diverge.
        has_finisher = bool(self.waiting(self.top, among=1))
        to_come = budget - len(self.trials)  # at most, at the rung in hand
        for rung in range(self.top):
            to_come += sum(segment.rung == rung for segment in self.open)
            places = (len(self._ranked[rung]) + to_come) // ETA  # A trial's can only get worse.
            hopeful = self.waiting(rung, among=places if has_finisher else None)
            needed |= {trial.number for trial in hopeful}
            to_come += len(hopeful)
        return needed
