"""The result of an audit, and its text."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from samerun._audit.analysis.findings import Finding
from samerun._errors import counted


def details(finding: Finding) -> dict[str, str]:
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


def _wrapped(text: str, lead: str) -> list[str]:
    indent = " " * len(lead)
    return textwrap.wrap(
        text, 100, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
