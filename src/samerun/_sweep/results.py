"""What an attempt of a trial has come to: a result, or a fault of some kind.

Only what the parameters decide may become a result. A fault of the machine, or of the user's
files, would make the sweep depend on when and where it ran.
"""

from __future__ import annotations

import enum
import math
import re
import signal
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
    r"|in use by another live run|has taken over|Dist\w*Error|uncorrectable|busy or unavailable"
)
_OF_SETUP = re.compile(
    r"(?:\w+\.)*(?:OS|File\w+|BrokenPipe|Permission|\w+Directory|Connection\w*|Timeout|URL|HTTP"
    r"|Import|ModuleNotFound|MissingExtra|Syntax|Indentation|Resume)Error\b"
)
_ASKED_TO_END = -signal.SIGTERM, -signal.SIGHUP, -signal.SIGINT, 128 + signal.SIGINT


class Kind(enum.Enum):
    """What a failure is put down to."""

    PARAMETERS = "the script raised, or exited with an error"
    REFUSAL = "it refused its arguments, made no Run, or never logged the metric"
    MACHINE = "a rank was killed, hung or ran out of memory"
    ENGINE = "the engine could not start a rank, or lost it, or was told to stop it"
    SETUP = "a file or a module is missing, or the like"
    UNFIT = "the script cannot be a trial"
    WIDTH = "its metric would depend on the number of ranks"


class Fault(NamedTuple):
    kind: Kind
    cause: str


STOPPED = Fault(Kind.ENGINE, "it was stopped from outside")
_OUR_ERRORS = {_trial.TrialError.__name__: Kind.UNFIT, _trial.OneRankError.__name__: Kind.WIDTH}


def paused_result(record: MetricRecord, granted: int | None) -> Result | None:
    """Return the result of a trial that has paused after `granted` steps or more."""
    found = record.first_after(granted) if granted else None
    return Result(*found) if found and record.stop_reason == _trial.PAUSE_REASON else None


def final_result(record: MetricRecord, granted: int | None, metric: str) -> Result | Fault:
    """Judge a script that has run to its end."""
    if record.stop_reason == _trial.PAUSE_REASON:
        return Fault(
            Kind.SETUP,
            "it has ended in place of going on from its pause. A resumed script must come back to "
            "its loop over steps()",
        )
    if len(record.metric.steps):
        last = int(record.metric.steps[-1])
        found = record.first_after(min(granted or last, last))
        assert found is not None
        return Result(*found, has_ended=found[0] == last)
    if not record.events:
        cause = "it never made a samerun.torch.Run, or never looped over steps()"
        return Fault(Kind.REFUSAL, cause)
    logged = [name for name in record.curves if name not in OWN_NAMES]
    cause = f"it never logged {metric!r}, " + (f"but {show(logged)}" if logged else "nor any other")
    if loss := record.curves.get("loss"):
        is_cut_short = loss.steps[-1] + 1 < (record.events[0].fields.get("until") or 0)
        if not math.isfinite(loss.values[-1]) or (is_cut_short and not logged):
            return Fault(Kind.PARAMETERS, f"it ended early, and {cause}")
    return Fault(Kind.REFUSAL, f"{cause}. Pass that name to run.log()")


def fault_of(failure: AttemptOutcome, output: str, *, has_run: bool) -> Fault:
    """Judge a failed attempt by what it printed, and by whether it got as far as its `Run`."""
    if failure.code in _ASKED_TO_END:
        return STOPPED
    if failure.code is None or failure.code < 0:
        cause = failure.failure.replace(" failed first", " failed")
        return Fault(Kind.ENGINE if failure.code is None else Kind.MACHINE, cause)
    # Hydra and others catch an exception, print it, and exit with 1.
    cause = _exception_in(failure.error or output)
    if not cause:
        last_words = re.findall(r"(?m)^(?!samerun launch: ).*\S", output)[-1:]
        cause = ": ".join([f"it exited with code {failure.code}", *last_words])
        return Fault(Kind.PARAMETERS if has_run else Kind.REFUSAL, cause)
    name, _, message = cause.partition(": ")
    if kind := _OUR_ERRORS.get(name.removeprefix(f"{_trial.__name__}.")):
        return Fault(kind, message)
    if _OF_MACHINE.search(cause):
        return Fault(Kind.MACHINE, cause)
    return Fault(Kind.SETUP if _OF_SETUP.match(cause) else Kind.PARAMETERS, cause)


def _exception_in(text: str) -> str:
    """Return the first line of the last exception that Python has printed, or ""."""
    _, has_heading, frames = text.rpartition(_TRACEBACK)
    is_traceback = has_heading or text.startswith('  File "')  # A SyntaxError has no heading.
    found = _EXCEPTION.search(frames) if is_traceback else None
    return found[1] if found else ""
