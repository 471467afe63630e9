"""Runs the open segments on real devices. Nothing that happens here reaches the tuner but results.

A failed attempt is repeated on one rank. Only a failure that keeps coming back there, with no new
checkpoint in between, counts as the trial's own. The table `_ATTEMPTS` says how often.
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
from samerun._run_folder.metric import MetricRecord
from samerun._sweep.attempt import Attempt, record_of
from samerun._sweep.log import DecisionLog, trial_folder, trial_log
from samerun._sweep.options import Options
from samerun._sweep.results import Fault, Kind, paused_result
from samerun._sweep.state import Result, Segment, Trial
from samerun._sweep.widths import Speeds, Work, place
from samerun._trial import Grant, Progress

_ATTEMPTS = {Kind.MACHINE: 5, Kind.ENGINE: 5, Kind.PARAMETERS: 2, Kind.SETUP: 2}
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
    faults: collections.Counter[Kind] = dataclasses.field(default_factory=collections.Counter)
    wide_fault: Fault | None = None
    """How an attempt on several ranks has failed. The segment then stays on one."""
    checkpoint: int = -1
    not_before: float = 0.0


class Runner:
    def __init__(
        self, log: DecisionLog, options: Options, engine: SharedEngine[Any], devices: list[Device]
    ) -> None:
        self._log, self._options, self._engine, self._free = log, options, engine, list(devices)
        self.tasks: dict[Segment, Task] = {}
        self._speeds, self._may_widen, self._look_at = Speeds(), True, 0.0
        self._losses = {device.host: 0 for device in devices}
        self._typical = Progress()  # the latest report, for trials that have made none
        self._said, self._conditions = set[str](), set[str]()
        self._compare_conditions(record_of(trial_folder(log.folder, 0), options.metric))

    def result_of(self, segment: Segment) -> Result | None:
        """Return the segment's result once, if it has come."""
        return self.tasks.pop(segment).result if self._task(segment).result else None

    def collect(self) -> None:
        """Take note of the attempts' progress and of their ends."""
        is_due = time.monotonic() > self._look_at
        for task in self.tasks.values():
            if (attempt := task.attempt) and (is_due or attempt.handle.has_ended):
                has_ended = attempt.handle.has_ended
                self._look(task, attempt)
                if has_ended:
                    self._end(task, attempt)
        if is_due:
            self._look_at = time.monotonic() + _LOOK_EVERY_S

    def schedule(self) -> None:
        """Give the free devices to the open segments."""
        now, tasks = time.monotonic(), map(self._task, self._log.state.open)
        ready = {t.trial.number: t for t in tasks if not t.result and t.not_before <= now}
        lost = {host for host, count in self._losses.items() if count >= _LOSSES_OF_A_HOST}
        hosts = self._losses.keys() - lost or lost
        free = collections.Counter(device.host for device in self._free if device.host in hosts)
        works = [self._work(task) for task in ready.values()]
        for number, (host, ranks) in place(works, free, self._speeds).items():
            task = ready[number]
            on_host = [device for device in self._free if device.host == host]
            for device in on_host[: max(ranks - len(task.devices), 0)]:
                self._free.remove(device)
                task.devices.append(device)
            if task.attempt:
                task.next_ranks = ranks
                task.attempt.handle.stop()
            else:
                self._start(task)

    def save_and_stop(self) -> None:
        handles = [task.attempt.handle for task in self.tasks.values() if task.attempt]
        for handle in handles:
            handle.stop()
        while not all(handle.has_ended for handle in handles):
            time.sleep(POLL_S)

    def _task(self, segment: Segment) -> Task:
        if segment not in self.tasks:
            options, trial = self._options, self._log.state.trials[segment.trial]
            folder, most = trial_folder(self._log.folder, trial.number), options.max_steps
            key = xxhash.xxh32_hexdigest(ascii([self._log.origin.id, trial.params]).encode())
            mirror = f"trial-{folder.name}-{key}"
            silence = most and most + max(most, _LEAST_SILENCE)
            grant = Grant(str(folder), mirror, options.metric, options.rungs[segment.rung], silence)
            result = trial.last if trial.last and trial.last.has_ended else None
            result = result or paused_result(record_of(folder, options.metric), grant.steps)
            self.tasks[segment] = Task(trial, grant, result)
        return self.tasks[segment]

    def _work(self, task: Task) -> Work:
        number, may_widen = task.trial.number, self._may_widen and not task.wide_fault
        if attempt := task.attempt:
            progress = attempt.progress
            is_steady = may_widen and progress.step_s and not task.next_ranks
            most = progress.micro_batches if is_steady else 0
            return Work(number, progress.steps_left, len(task.devices), task.devices[0].host, most)
        steps = task.grant.steps or self._typical.steps + self._typical.steps_left
        done = task.trial.last.steps if task.trial.last else 0
        most = self._typical.micro_batches if may_widen else 0
        return Work(number, steps - done, most_ranks=most)

    def _start(self, task: Task) -> None:
        folder, trial = Path(task.grant.folder), task.trial
        if trial.last and not CheckpointDirectory(folder).steps():
            # It was out of the running until the sweep got more trials. Its steps repeat exactly.
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        command, log = self._options.command_for(trial.params), self._log_of(task)
        task.attempt = Attempt(self._engine, command, task.grant, task.devices, log)

    def _look(self, task: Task, attempt: Attempt) -> None:
        was_timed = attempt.start_s is not None
        for warning in attempt.look():
            self._say_once(f"trial {task.trial.number} warns: {warning}")
        if attempt.start_s is not None:
            self._typical = progress = attempt.progress
            self._speeds.starts_s += [] if was_timed else [attempt.start_s]
            self._speeds.steps_s.setdefault(attempt.ranks, {})[task.trial.number] = progress.step_s

    def _end(self, task: Task, attempt: Attempt) -> None:
        outcome, record = attempt.outcome()
        self._compare_conditions(record)
        task.attempt, host = None, task.devices[0].host
        has_stopped = attempt.handle.poll() and not attempt.handle.failure
        kept, task.next_ranks = task.next_ranks if has_stopped else 0, 0
        is_lost = not kept and isinstance(outcome, Fault) and outcome.kind is Kind.ENGINE
        self._losses[host] = self._losses[host] + 1 if is_lost else 0
        self._free += task.devices[kept:]
        del task.devices[kept:]
        if kept:
            self._start(task)
        elif isinstance(outcome, Fault):
            self._after_fault(task, outcome, attempt.ranks)
        else:
            task.result = outcome
            if task.wide_fault and task.wide_fault.kind not in (Kind.MACHINE, Kind.ENGINE):
                self._stop_widening(f"it fails on several: {task.wide_fault.cause}")

    def _after_fault(self, task: Task, fault: Fault, ranks: int) -> None:
        folder, number, (kind, cause) = Path(task.grant.folder), task.trial.number, fault
        if ranks > 1:
            task.wide_fault = fault
            if kind in (Kind.WIDTH, Kind.WRONG_VALUE):
                self._stop_widening(cause)
            if kind is Kind.WRONG_VALUE:
                shutil.rmtree(folder)
            return
        if (checkpoint := max(CheckpointDirectory(folder).steps(), default=-1)) > task.checkpoint:
            task.checkpoint, task.faults = checkpoint, collections.Counter()
        task.faults[kind] += 1
        if task.faults[kind] < _ATTEMPTS.get(kind, 1):
            if kind in (Kind.MACHINE, Kind.ENGINE):
                notify(f"trial {number} starts again, after this: {cause}.")
            task.not_before = time.monotonic() + 2 ** (task.faults[kind] - 1) - 1
            return
        cause, log = cause.removesuffix("."), self._log_of(task)
        if kind is Kind.UNFIT or (kind is Kind.REFUSAL and number == 0 and not task.trial.last):
            raise SweepError(
                f"Trial {number} shows that the script cannot be swept: {cause}.",
                log,
                is_unfit=True,
            )
        if kind in (Kind.SETUP, Kind.ENGINE):
            raise SweepError(
                f"Trial {number} has failed, and not for its parameters: {cause}. Mend that, and "
                "run the same command again.",
                log,
                is_unfit=False,
            )
        if kind is Kind.MACHINE:
            notify(
                f"trial {number} counts as failed, since this has ended {task.faults[kind]} "
                f"attempts in a row: {cause}. Another machine may give another sweep."
            )
        task.result = Result(task.trial.last.steps if task.trial.last else 0, math.nan, True, cause)

    def _stop_widening(self, cause: str) -> None:
        if self._may_widen:
            self._may_widen = False
            notify(f"the script will run on one device at a time, because {cause}.")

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
        if (pattern := re.sub(r"[-+.\de]*\d", "", message)) not in self._said:
            self._said.add(pattern)
            notify(message)

    def _log_of(self, task: Task) -> Path:
        return trial_log(self._log.folder, task.trial.number)
