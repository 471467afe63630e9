"""Writing reports to a terminal. Text from files is escaped, so that it cannot control it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping


def printable(text: str) -> str:
    r"""Spell out line breaks, escapes and other characters that a terminal would act on.

    >>> print(printable("caf\xe9\x1b[2J\n"))
    café\x1b[2J\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_json(report: Mapping[str, object]) -> None:
    """Print strict JSON, in ASCII."""
    print(json.dumps(report, indent=2, allow_nan=False))


def problem_of(error: Exception) -> str:
    """Say what is wrong with the input, in one line."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def step_range(first: int, last: int) -> str:
    """Name the steps from `first` to `last`, both included."""
    return f"step {first}" if first == last else f"steps {first} to {last}"
