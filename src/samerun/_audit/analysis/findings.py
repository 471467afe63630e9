"""Runs all checks on three launches. What only follows from another finding is not reported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from samerun._audit.analysis import coverage, order, randomness
from samerun._audit.analysis.advice import with_advice
from samerun._audit.analysis.evidence import Evidence, gather
from samerun._audit.report import Finding, Observation
from samerun._audit.trace import LaunchTrace


class Analysis(NamedTuple):
    findings: list[Finding]
    notes: list[str]
    evidence: Evidence | None


def analyse(
    first: LaunchTrace, again: LaunchTrace, reference: LaunchTrace, key: str | None
) -> Analysis:
    evidence = gather(first, again, reference, key)
    seen = [*reference.facts.notes, *first.facts.notes, *_observations(first, again, evidence)]
    findings = [with_advice(s, first.facts.framework) for s in seen if isinstance(s, Observation)]
    return Analysis(findings, list(dict.fromkeys(s for s in seen if isinstance(s, str))), evidence)


def diagnose(failed: LaunchTrace) -> Analysis | None:
    """Explain a launch that failed or hung by its uneven steps, if it has any."""
    for seen in coverage.uneven_steps(failed):
        # A loader that fails at a rank's last sample is broken, however even its steps.
        if any(word in str(failed.failure) for word in ("timed out", "distributed", "gloo")):
            note = "A rank then hung, or failed in a collective, so nothing else was checked."
            return Analysis([with_advice(seen, failed.facts.framework)], [note], None)
    return None


def _observations(
    first: LaunchTrace, again: LaunchTrace, evidence: Evidence
) -> Iterator[Observation | str]:
    """Yield the faults that were seen, and as text the notes on what could not be decided."""
    endings = {share.ending for epoch in evidence.epochs for share in epoch.table.ranks}
    if not evidence.is_complete:
        limit = "the timeout" if "time" in endings else "the limit on steps"
        yield f"The audit was cut short by {limit}, so it cannot tell whether samples are missing."
    counted = list(coverage.duplicates_and_missing(evidence))
    yield from counted
    yield from [*coverage.uneven_steps(first), *coverage.uneven_steps(again)][:1]
    repeated = list(randomness.repeated_randomness(evidence))
    yield from repeated
    yield from order.same_order(evidence)
    yield from order.not_reproducible(evidence)
    if any(isinstance(s, Observation) and s.kind not in ("padding", "tail") for s in counted):
        yield "Batches were not compared with those of one rank: correct the split first."
    elif evidence.anchor is not None or not repeated:
        yield from order.depends_on_topology(evidence, values_too=not repeated)
