"""An audit from start to end: three launches, their analysis, and the report."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace

from samerun._audit.analysis.findings import Analysis, analyse, diagnose
from samerun._audit.page import page
from samerun._audit.recording.launch import INSIDE, AuditPlan, launch, target_of
from samerun._audit.report import Report
from samerun._errors import check_int, show
from samerun._html import page_path


class AuditError(RuntimeError):
    """The loader failed or hung. The message holds its traceback."""


def audit(
    function: object,
    *,
    ranks: int,
    workers: int,
    key: str | int | None,
    max_steps: int | None,
    timeout_s: float,
    html: str | os.PathLike[str] | None,
    progress: Callable[[str], object] = lambda text: None,
) -> Report:
    if INSIDE in os.environ:
        raise RuntimeError(
            "Importing the audited file starts another audit. Put that call in a test, or under "
            "`if __name__ == '__main__':`."
        )
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
        raise ValueError(f"The timeout {show(timeout_s)} is no duration. Pass seconds above 0.")
    html = None if html is None else page_path(html, "html")
    target = target_of(function, None if key is None else str(key))
    ranks, workers = check_int("ranks", ranks, minimum=1), check_int("workers", workers, minimum=0)
    steps = None if max_steps is None else check_int("max_steps", max_steps, minimum=1)
    plan = AuditPlan((target,), ranks, workers, steps, timeout_s)
    findings, notes, evidence = _result(plan, progress)
    is_complete = evidence is not None and evidence.is_complete
    report = Report(str(target), plan.ranks, plan.workers, findings, notes, is_complete)
    if html is not None:
        html.write_text(page(report, evidence), "utf-8", errors="backslashreplace")
    return report


def plans(plan: AuditPlan) -> dict[str, AuditPlan]:
    # With a batch size for each rank, one rank needs more steps to reach as many samples.
    steps = plan.max_steps and plan.max_steps * plan.ranks
    alone = replace(plan, ranks=1, workers=0, max_steps=steps)
    return {
        "the first launch": plan,
        "the repeated launch": plan,
        "the launch on one rank with no workers": alone,
    }


def _result(plan: AuditPlan, progress: Callable[[str], object]) -> Analysis:
    launches = []
    for name, each in plans(plan).items():
        progress(f"Running {name}")
        (recorded,) = launch(each)
        if recorded.failure is not None:
            if result := diagnose(recorded):
                return result
            raise AuditError(f"The audit could not finish {name}. {recorded.failure.rstrip()}")
        launches.append(recorded)
    first, again, reference = launches
    return analyse(first, again, reference, plan.targets[0].key)
