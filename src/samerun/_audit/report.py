"""The result of an audit, and its form as text and as JSON."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

_MOST_LISTED = 6


class Observation(NamedTuple):
    """What was seen, before any advice. `kind` picks among the causes of a code."""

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

    def _parts(self) -> dict[str, str]:
        return {
            "Example": self.example,
            "Likely cause": self.cause,
            "Fix": self.fix,
            "With samerun": self.fix_with_samerun,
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
        lines = [_heading(self), ""]
        for finding in self.findings:
            lines += [finding.code, *_wrapped(finding.summary, "  ")]
            for name, text in finding._parts().items():
                lines += _wrapped(text, f"  {name:<14}")
            lines.append("")
        for note in self.notes:
            lines += _wrapped(note, "Note: ")
        return "\n".join([*lines, *[""] * bool(self.notes), verdict(self)])


def _heading(report: Report) -> str:
    return f"Audit of {report.function} on {topology(report)}"


def topology(report: Report) -> str:
    ranks, workers = report.ranks, report.workers
    return f"{ranks} rank{'s' * (ranks != 1)} with {workers} worker{'s' * (workers != 1)} each"


def verdict(report: Report) -> str:
    count = len(report.findings)
    found = f"{count or 'No'} finding{'s' * (count != 1)}"
    return f"{found}." if report.complete else f"{found} in the part that was run."


def as_json(report: Report) -> dict[str, Any]:
    return asdict(report)


def listed(items: Sequence[str]) -> str:
    """Join the first few items.

    >>> listed(["a", "b", "c"])
    'a, b and c'
    """
    if len(items) > _MOST_LISTED:
        items = [*items[: _MOST_LISTED - 1], f"{len(items) - _MOST_LISTED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _wrapped(text: str, lead: str) -> list[str]:
    indent = " " * len(lead)
    return textwrap.wrap(
        text, 100, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
