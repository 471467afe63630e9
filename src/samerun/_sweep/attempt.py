"""One start of a trial's script, through the launcher: its progress, its output and its outcome."""

from __future__ import annotations

import collections
import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samerun import _trial
from samerun._errors import counted
from samerun._journal import FILE_NAME
from samerun._launch import environment
from samerun._launch.devices import SharedEngine
from samerun._launch.job import Device, Job
from samerun._notices import Wait
from samerun._run_folder.metric import MetricRecord, read_metric
from samerun._storage.network_fs import revalidate
from samerun._sweep.results import Fault, fault_of, outcome_of
from samerun._sweep.state import Result
from samerun._trial import Grant, Progress

_WARNING = re.compile(r"\S.*?:\d+: (?:User|Runtime)Warning: (.*)")
_LAST_LINES = 500
_FIRST_NOTICE_S = 120


def record_of(folder: Path, metric: str) -> MetricRecord:
    revalidate(folder / FILE_NAME)  # Another host may have written it.
    return read_metric(folder, metric)


class Attempt:
    """The constructor submits the job."""

    def __init__(
        self,
        engine: SharedEngine[Any],
        command: tuple[str, ...],
        grant: Grant,
        devices: list[Device],
        log: Path,
    ) -> None:
        self.ranks, self.progress = len(devices), Progress(ranks=len(devices))
        self.start_s: float | None = None
        """How long it took to reach the first step, once that is known."""
        self._grant, self._folder, self._log = grant, Path(grant.folder), log
        self._earlier_events = len(record_of(self._folder, grant.metric).events)
        self._has_run, self._wait = False, Wait(_FIRST_NOTICE_S)
        self._lines = collections.deque[str](maxlen=_LAST_LINES)
        _trial.clear_progress(self._folder)
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as file:
            end = f"{grant.steps:,} steps" if grant.steps else "its end"
            file.write(f"samerun sweep: on {counted(self.ranks, 'rank')}, to {end}.\n".encode())
            self._read_to = file.tell()
        variables = environment.snapshot() | {_trial.VARIABLE: json.dumps(grant)}
        where: dict[str, Any] = {"devices": tuple(devices), "log": str(log)}
        job = Job(command, self.ranks, max_restarts=0, variables=variables, **where)
        self.handle = engine.submit(job)
        self._submitted_at = time.monotonic()

    def look(self) -> Iterator[str]:
        """Read the progress and the output so far. Yield each new warning in the output."""
        if progress := _trial.read_progress(self._folder):
            self.progress, self._has_run = progress, True
            if self.start_s is None and progress.step_s:
                self.start_s = max(time.monotonic() - self._submitted_at - 2 * progress.step_s, 0)
        if not self._has_run:
            self._wait.remind("The sweep", f"a trial to make its Run; see {self._log}")
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._read_to)
            for line in file:
                if not line.endswith(b"\n") and not self.handle.has_ended:
                    break
                self._read_to += len(line)
                self._lines.append(text := line.decode(errors="replace"))
                yield from _WARNING.findall(text) if "Warning: " in text else ()

    def outcome(self) -> tuple[Result | Fault, MetricRecord]:
        """Call this after the job's end, and a last `look`."""
        grant, record = self._grant, record_of(self._folder, self._grant.metric)
        if self.handle.poll():
            output = "".join(self._lines)
            return fault_of(self.handle.failure, output, has_run=self._has_run), record
        earlier = self._earlier_events
        return outcome_of(record, grant.steps, grant.metric, earlier_events=earlier), record
