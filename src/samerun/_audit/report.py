"""The result of an audit, and its form as text and as JSON."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from samerun._errors import counted

_MAX_LISTED = 6


class Observation(NamedTuple):
    """A finding without its advice. `kind` says which of its code's causes is the likely one."""

    code: str
    summary: str
    counts: dict[str, Any]
    example: str
    kind: str = ""


@dataclass(frozen=True)
class Finding:
    code: str
    summary: str
    counts: dict[str, Any]
    example: str
    cause: str
    fix: str
    fix_with_samerun: str


def details(finding: Finding) -> dict[str, str]:
    """Return the paragraphs under a finding's summary, by their headings."""
    return {
        "Example": finding.example,
        "Likely cause": finding.cause,
        "Fix": finding.fix,
        "With samerun": finding.fix_with_samerun,
    }


@dataclass(frozen=True)
class Report:
    """What an audit found. `str(report)` is what the command prints."""

    function: str
    ranks: int
    workers: int
    findings: list[Finding]
    notes: list[str]
    """What the audit did on the loader's behalf, and what it could not decide."""
    complete: bool
    """False if an epoch was cut short."""

    def __str__(self) -> str:
        lines = [f"Audit of {self.function} on {topology(self)}", ""]
        for finding in self.findings:
            lines += [finding.code, *_wrapped(finding.summary, "  ")]
            for name, text in details(finding).items():
                lines += _wrapped(text, f"  {name:<14}")
            lines.append("")
        for note in self.notes:
            lines += _wrapped(note, "Note: ")
        if self.notes:
            lines.append("")
        return "\n".join([*lines, conclusion(self)])


def topology(report: Report) -> str:
    return f"{counted(report.ranks, 'rank')} with {counted(report.workers, 'worker')} each"


def conclusion(report: Report) -> str:
    found = counted(len(report.findings), "finding") if report.findings else "No findings"
    return f"{found}." if report.complete else f"{found} in the part that was run."


def as_json(report: Report) -> dict[str, Any]:
    return asdict(report)


def listed(items: Sequence[str]) -> str:
    """Join the first few items.

    >>> listed(["a", "b", "c"])
    'a, b and c'
    """
    if len(items) > _MAX_LISTED:
        items = [*items[: _MAX_LISTED - 1], f"{len(items) - _MAX_LISTED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _wrapped(text: str, lead: str) -> list[str]:
    indent = " " * len(lead)
    return textwrap.wrap(
        text, 100, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
