"""From three launches to findings. A fault's mere consequences are not reported beside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from samerun._audit.analysis import coverage, order, randomness
from samerun._audit.analysis.advice import advised
from samerun._audit.analysis.evidence import Evidence, gather
from samerun._audit.report import Finding, Observation
from samerun._audit.trace import Launch


class Result(NamedTuple):
    findings: list[Finding]
    notes: list[str]
    evidence: Evidence | None


def analyse(first: Launch, again: Launch, reference: Launch, key: str | None) -> Result:
    evidence = gather(first, again, reference, key)
    seen = [*reference.facts.notes, *first.facts.notes, *_observations(first, again, evidence)]
    findings = [advised(s, first.facts.framework) for s in seen if isinstance(s, Observation)]
    return Result(findings, list(dict.fromkeys(s for s in seen if isinstance(s, str))), evidence)


def diagnose(failed: Launch) -> Result | None:
    """Explain a launch that failed or hung by its uneven steps, if it has any."""
    for seen in coverage.uneven_steps(failed):
        # A loader that fails at a rank's last sample is broken, however even its steps.
        if any(word in str(failed.failure) for word in ("timed out", "distributed", "gloo")):
            note = "A rank then hung, or failed in a collective, so nothing else was checked."
            return Result([advised(seen, failed.facts.framework)], [note], None)
    return None


def _observations(first: Launch, again: Launch, evidence: Evidence) -> Iterator[Observation | str]:
    endings = {share.ending for epoch in evidence.epochs for share in epoch.table.shares}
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
        yield from order.depends_on_topology(evidence, draws_too=not repeated)
