"""Runs the open segments on real devices. Nothing that happens here reaches the tuner but results.

A failed attempt is repeated on one rank. Only a failure that keeps coming back there, with no new
checkpoint in between, counts as the trial's own.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
import shutil
import time
from pathlib import Path
from typing import Any

import xxhash

from samerun._launch.devices import SharedEngine
from samerun._launch.job import POLL_S, Device
from samerun._notices import notify
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.metric import MetricRecord, read_metric
from samerun._sweep.attempt import Attempt, earlier_result
from samerun._sweep.log import DecisionLog, trial_folder, trial_log
from samerun._sweep.options import Options
from samerun._sweep.results import Fault, Kind
from samerun._sweep.state import Result, Segment, Trial
from samerun._sweep.widths import Speeds, Work, place
from samerun._trial import Grant, Progress

_MISHAPS = Kind.MACHINE, Kind.ENGINE
_ATTEMPTS, _ATTEMPTS_AFTER_MISHAPS = 2, 5
_LOSSES_OF_A_HOST = 2  # in a row, after which it gets no more trials
_LOOK_EVERY_S = 0.25
_LEAST_SILENCE = 1000  # steps past --max-steps, for a script that has never logged the metric


class SweepError(ValueError):
    """The sweep cannot go on. `log` is the output of the trial that shows why."""

    def __init__(self, message: str, log: Path, *, is_unfit: bool) -> None:
        super().__init__(f"{message} Its log is {log}.")
        self.log = log
        self.is_unfit = is_unfit
        """Whether the script or the options must change, so that no trial so far is of use."""


@dataclasses.dataclass
class Task:
    """The real work of an open segment."""

    trial: Trial
    grant: Grant
    result: Result | None = None
    attempt: Attempt | None = None
    devices: list[Device] = dataclasses.field(default_factory=list)
    next_ranks: int = 0
    """While the attempt stops in order to change its width: the new one."""
    wide_fault: Fault | None = None
    """How an attempt on several ranks has failed. The segment then stays on one."""
    faults: collections.Counter[tuple[Kind, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    """How many attempts have failed, by the fault's kind and the newest checkpoint at the time."""
    not_before: float = 0.0

    def newest_checkpoint(self) -> int:
        return max(CheckpointDirectory(Path(self.grant.folder)).steps(), default=0)


class Runner:
    def __init__(
        self, log: DecisionLog, options: Options, engine: SharedEngine[Any], devices: list[Device]
    ) -> None:
        self.tasks: dict[Segment, Task] = {}
        self._log, self._options, self._engine = log, options, engine
        self._free = list(devices)
        self._losses = {device.host: 0 for device in devices}
        self._speeds, self._may_widen = Speeds(), True
        self._typical = Progress()  # the latest report, for trials that have made none
        self._look_at = 0.0
        self._said, self._conditions = set[str](), set[str]()
        self._compare_conditions(read_metric(trial_folder(log.folder, 0), options.metric))

    def result_of(self, segment: Segment) -> Result | None:
        """Return the segment's result once, if it has come."""
        return self.tasks.pop(segment).result if self._task(segment).result else None

    def collect(self) -> None:
        """Take note of the attempts' progress and of their ends."""
        if is_due := time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
        for task in self.tasks.values():
            if task.attempt and task.attempt.handle.has_ended:
                self._end(task, task.attempt)
            elif task.attempt and is_due:
                self._look(task, task.attempt)

    def schedule(self) -> None:
        """Give the free devices to the open segments."""
        now, tasks = time.monotonic(), map(self._task, self._log.state.open)
        ready = {t.trial.number: t for t in tasks if not t.result and t.not_before <= now}
        sound = {host for host, count in self._losses.items() if count < _LOSSES_OF_A_HOST}
        free = collections.Counter(d.host for d in self._free if d.host in sound or not sound)
        works = [self._work(task) for task in ready.values()]
        for number, (host, ranks) in place(works, free, self._speeds).items():
            task = ready[number]
            while len(task.devices) < ranks:
                device = next(device for device in self._free if device.host == host)
                self._free.remove(device)
                task.devices.append(device)
            if task.attempt:
                task.next_ranks = ranks
                task.attempt.stop()
            else:
                self._start(task)

    def save_and_stop(self) -> None:
        attempts = [task.attempt for task in self.tasks.values() if task.attempt]
        for attempt in attempts:
            attempt.stop()
        while not all(attempt.handle.has_ended for attempt in attempts):
            time.sleep(POLL_S)

    def _task(self, segment: Segment) -> Task:
        """Return a segment's task. A new one has its result already if no step is needed."""
        if segment in self.tasks:
            return self.tasks[segment]
        options, trial = self._options, self._log.state.trials[segment.trial]
        folder, most = trial_folder(self._log.folder, trial.number), options.max_steps
        key = xxhash.xxh32_hexdigest(ascii([self._log.origin.id, trial.params]).encode())
        grant = Grant(
            folder=str(folder),
            mirror_subfolder=f"trial-{folder.name}-{key}",
            metric=options.metric,
            steps=options.rungs[segment.rung],
            silence_limit=most + max(most, _LEAST_SILENCE) if most else None,
        )
        task = self.tasks[segment] = Task(trial, grant)
        if trial.last and trial.last.has_ended:
            task.result = trial.last
        elif trial.last and not task.newest_checkpoint():
            # It was out of the running until the sweep got more trials. Its steps repeat exactly.
            shutil.rmtree(folder, ignore_errors=True)
        else:
            task.result = earlier_result(grant)
        return task

    def _work(self, task: Task) -> Work:
        number, may_widen = task.trial.number, self._may_widen and not task.wide_fault
        if attempt := task.attempt:
            progress = attempt.progress
            is_steady = may_widen and progress.step_s and not task.next_ranks
            most = progress.most_ranks if is_steady else 0
            return Work(number, progress.steps_left, len(task.devices), task.devices[0].host, most)
        steps = task.grant.steps or self._typical.steps + self._typical.steps_left
        done = task.trial.last.steps if task.trial.last else 0
        return Work(number, steps - done, most_ranks=self._typical.most_ranks if may_widen else 0)

    def _start(self, task: Task) -> None:
        command = self._options.command_for(task.trial.params)
        log = trial_log(self._log.folder, task.trial.number)
        task.attempt = Attempt(self._engine, command, task.grant, task.devices, log)

    def _look(self, task: Task, attempt: Attempt) -> None:
        was_timed = attempt.start_s is not None
        for warning in attempt.look():
            self._say_once(f"trial {task.trial.number} warns: {warning}")
        if attempt.start_s is not None:
            if not was_timed:
                self._speeds.starts_s.append(attempt.start_s)
            self._typical = progress = attempt.progress
            self._speeds.steps_s.setdefault(attempt.ranks, {})[task.trial.number] = progress.step_s

    def _end(self, task: Task, attempt: Attempt) -> None:
        self._look(task, attempt)
        record = read_metric(Path(task.grant.folder), task.grant.metric)
        self._compare_conditions(record)
        outcome, host = attempt.outcome(record), task.devices[0].host
        kept = task.next_ranks if isinstance(outcome, Fault) else 0
        self._free += task.devices[kept:]
        task.attempt, task.devices, task.next_ranks = None, task.devices[:kept], 0
        if kept:
            self._start(task)
        elif isinstance(outcome, Fault):
            self._losses[host] = self._losses[host] + 1 if outcome.kind is Kind.ENGINE else 0
            self._after_fault(task, attempt, outcome)
        else:
            task.result, self._losses[host] = outcome, 0
            if task.wide_fault and task.wide_fault.kind not in _MISHAPS:
                self._stop_widening(f"it fails on several: {task.wide_fault.cause}")

    def _after_fault(self, task: Task, attempt: Attempt, fault: Fault) -> None:
        """Have the segment start again, or give it a bad result, or stop the sweep."""
        number, kind, cause = task.trial.number, fault.kind, fault.cause.removesuffix(".")
        log = trial_log(self._log.folder, number)
        if attempt.ranks > 1:
            task.wide_fault = fault
            if kind is Kind.WIDTH:
                self._stop_widening(cause)
            return
        is_first = number == 0 and not attempt.is_behind_earlier_ones
        if kind is Kind.UNFIT or (kind is Kind.REFUSAL and is_first):
            message = f"Trial {number} shows that the script cannot be swept: {cause}."
            raise SweepError(message, log, is_unfit=True)
        key = kind, task.newest_checkpoint()
        task.faults[key] += 1
        count = task.faults[key]
        if count < (_ATTEMPTS_AFTER_MISHAPS if kind in _MISHAPS else _ATTEMPTS):
            if kind in _MISHAPS:
                notify(f"trial {number} starts again, after this: {cause}.")
            task.not_before = time.monotonic() + 2 ** (count - 1) - 1
            return
        if kind in (Kind.SETUP, Kind.ENGINE) or attempt.is_behind_earlier_ones:
            message = (
                f"Trial {number} has failed, and not for its parameters: {cause}. Mend that, and "
                "run the same command again."
            )
            raise SweepError(message, log, is_unfit=False)
        if kind is Kind.MACHINE:
            notify(
                f"trial {number} counts as failed, since this has ended {count} attempts in a "
                f"row: {cause}. Another machine may give another sweep."
            )
        steps = task.trial.last.steps if task.trial.last else 0
        task.result = Result(steps, math.nan, has_ended=True, error=cause)

    def _stop_widening(self, cause: str) -> None:
        if self._may_widen:
            self._may_widen = False
            notify(f"the script will run on one device at a time, because {cause.rstrip('.')}.")

    def _compare_conditions(self, record: MetricRecord) -> None:
        for event in record.events:
            if conditions := event.fields.get("conditions"):
                self._conditions.add(f"{conditions.get('device')}, torch {conditions.get('torch')}")
        if len(self._conditions) > 1:
            self._say_once(
                f"trials have run on {' and on '.join(sorted(self._conditions))}, so their values "
                "depend on where they ran. Use one kind of device and one PyTorch build."
            )

    def _say_once(self, message: str) -> None:
        """Messages that differ only in their numbers count as one."""
        if (pattern := re.sub(r"[-+.\de]*\d", "", message)) not in self._said:
            self._said.add(pattern)
            notify(message)
