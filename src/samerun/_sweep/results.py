"""What an attempt of a trial has come to: a result, a fault to retry, or the end of the sweep.

Only what the parameters decide may become a result. A fault of the machine, or of the user's
files, would make the sweep depend on when and where it ran.
"""

from __future__ import annotations

import enum
import math
import re
from typing import NamedTuple

from samerun import _trial
from samerun._errors import show
from samerun._journal import OWN_NAMES
from samerun._launch.policy import AttemptOutcome
from samerun._run_folder.metric import MetricRecord
from samerun._sweep.state import Result

_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([A-Za-z_][\w.]*(?::.*)?)$", re.MULTILINE)
_OF_MACHINE = re.compile(
    r"out of memory|MemoryError|can't allocate memory|Cannot allocate memory|_ALLOC_FAILED"
    r"|in use by another live run|has taken over|Dist\w*Error|uncorrectable"
)
_OF_SETUP = re.compile(
    r"(?:\w+\.)*(?:OS|File\w+|BrokenPipe|Permission|\w+Directory|Connection\w*|Timeout|Import"
    r"|ModuleNotFound|MissingExtra|Syntax|Indentation|Resume)Error\b"
)


class Kind(enum.Enum):
    """What a failure is put down to."""

    PARAMETERS = "the script raised, or exited with an error"
    REFUSAL = "it refused its arguments, made no Run, or never logged the metric"
    MACHINE = "a rank was killed, hung or ran out of memory"
    ENGINE = "the engine could not start a rank, or lost it, or was told to stop it"
    SETUP = "a file or a module is missing, or the like"
    UNFIT = "the script cannot be a trial"
    WIDTH = "its metric would depend on the number of ranks"
    WRONG_VALUE = "it does, and the journal has such a value"


class Fault(NamedTuple):
    kind: Kind
    cause: str


_STOPPED = Fault(Kind.ENGINE, "it was stopped from outside")
_OUR_ERRORS = {
    _trial.TrialError.__name__: Kind.UNFIT,
    _trial.OneRankError.__name__: Kind.WIDTH,
    _trial.RanksDifferError.__name__: Kind.WRONG_VALUE,
}


def paused_result(record: MetricRecord, granted: int | None) -> Result | None:
    """Return the result of a trial that has paused after `granted` steps or more."""
    found = record.first_after(granted) if granted else None
    return Result(*found) if found and _stop_reason(record) == _trial.PAUSE_REASON else None


def outcome_of(
    record: MetricRecord, granted: int | None, metric: str, *, earlier_events: int
) -> Result | Fault:
    """Judge an attempt that has exited 0. The journal had `earlier_events` before it."""
    reason, steps = _stop_reason(record), record.metric.steps
    # A script's own handler may answer SIGTERM with 0.
    if reason == _trial.PAUSE_REASON or (reason == "SIGTERM" and record.events[earlier_events:]):
        return paused_result(record, granted) or _STOPPED
    if len(steps):
        found = record.first_after(min(granted or steps[-1], steps[-1]))
        assert found is not None
        return Result(*found, has_ended=found[0] == int(steps[-1]))
    if not record.events:
        return Fault(
            Kind.REFUSAL, "it never made a samerun.torch.Run, or never looped over steps()"
        )
    logged = [name for name in record.curves if name not in OWN_NAMES]
    cause = f"it never logged {metric!r}, but {show(logged) if logged else 'nothing'}"
    loss, until = record.curves.get("loss"), record.events[0].fields.get("until") or 0
    if loss and (not math.isfinite(loss.values[-1]) or (not logged and loss.steps[-1] + 1 < until)):
        return Fault(Kind.PARAMETERS, f"it ended early, and {cause}")
    return Fault(Kind.REFUSAL, f"{cause}. Pass that name to run.log()")


def fault_of(failure: AttemptOutcome | None, output: str, *, has_run: bool) -> Fault:
    """Judge an attempt that has not exited 0. `output` is what it printed."""
    if failure is None:
        return _STOPPED
    if failure.code is None or failure.code < 0:
        cause = failure.failure.replace(" failed first", " failed")
        return Fault(Kind.ENGINE if failure.code is None else Kind.MACHINE, cause)
    # Hydra and others catch an exception, print it, and exit with 1.
    _, is_traceback, frames = (failure.error or output).rpartition(_TRACEBACK)
    if is_traceback and (found := _EXCEPTION.search(frames)):
        cause = found[1]
    elif "Error: " in failure.error:  # as after a SyntaxError, which has no frames
        cause = failure.error.strip().splitlines()[-1]
    else:
        last_words = "".join(re.findall(r"(?m)^(?!samerun launch: ).*\S", output)[-1:])
        cause = f"it exited with code {failure.code}: {last_words}".removesuffix(": ")
        return Fault(Kind.PARAMETERS if has_run else Kind.REFUSAL, cause)
    name, _, message = cause.partition(": ")
    if kind := _OUR_ERRORS.get(name.removeprefix(f"{_trial.__name__}.")):
        return Fault(kind, message)
    if _OF_MACHINE.search(cause):
        return Fault(Kind.MACHINE, cause)
    return Fault(Kind.SETUP if _OF_SETUP.match(cause) else Kind.PARAMETERS, cause)


def _stop_reason(record: MetricRecord) -> str:
    last = [event for event in record.events if event.name != "checkpoint"][-1:]
    return "".join(event.fields.get("reason", "") for event in last if event.name == "stop")
