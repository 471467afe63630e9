"""How long a sweep takes. The state, the tuner and the widths are the product's own.

`Repeatable` plays `_sweep/runner.py` on a simulated clock. Like it, it knows only the times that it
has measured so far, and it stops and restarts a trial to change its width. Nothing fails here.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from samerun._sweep import tuners
from samerun._sweep.state import Result, State
from samerun._sweep.widths import Speeds, Work, place

_DEVICES_A_HOST = 8
_STEPS_TO_TIME = 2  # A trial first reports its speed after these.


class Script(NamedTuple):
    loss: Callable
    """Of the parameters and the steps."""
    step_s: Callable
    """Of the parameters and the ranks."""
    micro_batches: int
    start_s: float
    """For each start or resize, with its checkpoint and exit."""


@dataclasses.dataclass
class _Task:
    trial: int
    steps_left: int
    """As of its latest start."""
    host: str = ""
    devices: int = 0
    ranks: int = 0
    next_ranks: int = 0
    first_step_at: float = 0.0
    step_s: float = 0.0
    steps_to_take: int = 0
    """In this attempt, which stops early if its width is to change."""
    is_timed: bool = False

    @property
    def next_event_at(self):
        steps = self.steps_to_take if self.is_timed else min(self.steps_to_take, _STEPS_TO_TIME)
        return self.first_step_at + steps * self.step_s


class Repeatable:
    def __init__(self, options, script, devices):
        self.state, self._script = State(options), script
        self.widths = collections.Counter()
        """The starts so far, by their number of ranks."""
        self._free = collections.Counter(str(n // _DEVICES_A_HOST) for n in range(devices))
        self._tasks, self._speeds, self._now = {}, Speeds(), 0.0

    def run(self):
        """Return the sweep's time in seconds."""
        state = self.state
        while True:
            while decision := tuners.ask(state):
                state.issue(decision)
            if not state.open:
                return self._now
            if self._task(state.open[0]).steps_left:
                self._schedule()
                self._wait()
            else:
                del self._tasks[state.open[0]]
                state.tell(_result(state, state.open[0], self._script))

    def _task(self, segment):
        if segment not in self._tasks:
            self._tasks[segment] = _Task(segment.trial, _length(self.state, segment))
        return self._tasks[segment]

    def _schedule(self):
        ready = {task.trial: task for task in map(self._task, self.state.open) if task.steps_left}
        works = [self._work(task) for task in ready.values()]
        for number, (host, ranks) in place(works, self._free, self._speeds).items():
            task = ready[number]
            self._free[host] -= max(ranks - task.devices, 0)
            task.host, task.devices = host, max(ranks, task.devices)
            if task.ranks:
                task.next_ranks, task.steps_to_take = ranks, self._steps_taken(task) + 1
            else:
                self._start(task)

    def _steps_taken(self, task):
        taken = int((self._now - task.first_step_at) / task.step_s + 1e-9) if task.ranks else 0
        return max(min(taken, task.steps_to_take - 1), 0)

    def _work(self, task):
        is_steady = not task.ranks or (task.is_timed and not task.next_ranks)
        most = self._script.micro_batches if is_steady else 0
        left = task.steps_left - self._steps_taken(task)
        return Work(task.trial, left, task.devices, task.host, most)

    def _start(self, task):
        task.ranks, task.steps_to_take, task.is_timed = task.devices, task.steps_left, False
        task.first_step_at = self._now + self._script.start_s
        task.step_s = self._script.step_s(self.state.trials[task.trial].params, task.ranks)
        self.widths[task.ranks] += 1

    def _wait(self):
        running = (task for task in self._tasks.values() if task.ranks)
        task = min(running, key=lambda task: task.next_event_at)
        self._now = task.next_event_at
        if not task.is_timed and task.steps_to_take > _STEPS_TO_TIME:
            task.is_timed = True
            self._speeds.starts_s.append(self._script.start_s)
            self._speeds.steps_s.setdefault(task.ranks, {})[task.trial] = task.step_s
            return
        task.steps_left -= task.steps_to_take
        kept = task.next_ranks if task.steps_left else 0
        self._free[task.host] += task.devices - kept
        task.devices, task.ranks, task.next_ranks = kept, 0, 0
        if kept:
            self._start(task)


def ordinary_s(options, script):
    """Return the time of the same tuner with a device for each worker, told results as they come.

    A trial that is promoted as soon as it reports keeps its process, and pays for no start.
    """
    state, running, now, just_told = State(options), [], 0.0, None
    while True:
        while decision := tuners.ask(state):
            state.issue(decision)
            segment = next(each for each in state.open if each.trial == decision.trial)
            seconds = _length(state, segment) * script.step_s(decision.params, 1)
            seconds += 0 if decision.trial == just_told else script.start_s
            heapq.heappush(running, (now + seconds, segment))
        if not running:
            return now
        now, segment = heapq.heappop(running)
        state.open.sort(key=lambda each: each != segment)  # `tell` takes the first.
        state.tell(_result(state, segment, script))
        just_told = segment.trial


def _length(state, segment):
    last = state.trials[segment.trial].last
    return state.options.rungs[segment.rung] - (last.steps if last else 0)


def _result(state, segment, script):
    steps = state.options.rungs[segment.rung]
    return Result(steps, script.loss(state.trials[segment.trial].params, steps))


def share_of_step(micro_batches, ranks):
    """Return the share of a step's micro-batches that the busiest rank computes."""
    return math.ceil(micro_batches / ranks) / micro_batches
