"""Finds the first step where two journals differ, in one pass and in constant memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from samerun import _journal
from samerun._journal import StepLine


class Difference(NamedTuple):
    """`what` is the first to differ of samples, data, loss and gradient, each of which feeds the
    next, or else "backward_calls". `a` and `b` are its two values."""

    step: int
    what: str
    a: object
    b: object


@dataclasses.dataclass
class Comparison:
    """The steps that agree, up to the first difference."""

    equal_steps: int = 0
    first_equal_step: int | None = None
    last_equal_step: int | None = None
    difference: Difference | None = None
    conditions: dict[str, list[object]] = dataclasses.field(default_factory=dict)
    """The settings that can change the bits and that differ, each with its two values."""
    only_in_a: int = 0
    only_in_b: int = 0


class _JournalStep(NamedTuple):
    number: int
    lines: list[StepLine]
    conditions: Mapping[str, object]


class _JournalWalker:
    """Walks a journal a step at a time. `step` is None once there are no more."""

    def __init__(self, path: Path) -> None:
        self._first_step: int | None = None
        self._last_step_seen = 0
        self._steps = self._group(path)
        self.step = next(self._steps, None)

    def peek(self, number: int) -> _JournalStep | None:
        """Return the current step if it has this number."""
        return self.step if self.step and self.step.number == number else None

    def advance(self) -> None:
        self.step = next(self._steps, None)

    def has_finished(self, number: int) -> bool:
        """Say whether the journal covers all of a step, so that a line it lacks never ran."""
        return self._first_step is not None and self._first_step <= number < self._last_step_seen

    def _group(self, path: Path) -> Iterator[_JournalStep]:
        step = None
        conditions: Mapping[str, object] = {}
        for entry in _journal.read(path):
            if not isinstance(entry, StepLine):
                self._last_step_seen = entry.at_step
                if entry.name == "start":
                    conditions = entry.fields.get("conditions") or {}
                    if self._first_step is None or entry.at_step < self._first_step:
                        self._first_step = entry.at_step
                continue
            self._last_step_seen = entry.step
            if step is None or step.number != entry.step:
                if step is not None:
                    yield step
                step = _JournalStep(entry.step, [], conditions)
            step.lines.append(entry)
        if step is not None:
            yield step


def compare(path_a: Path, path_b: Path) -> Comparison:
    """Compare the steps that both journals cover, and stop at the first that differs."""
    a, b = _JournalWalker(path_a), _JournalWalker(path_b)
    result = Comparison()
    while a.step or b.step:
        number = min(step.number for step in (a.step, b.step) if step)
        in_a, in_b = a.peek(number), b.peek(number)
        lines_a, lines_b = in_a.lines if in_a else [], in_b.lines if in_b else []
        if in_a and in_b:
            _note_conditions(in_a.conditions, in_b.conditions, result.conditions)
        result.difference = _compare_lines(lines_a, lines_b)
        if result.difference is None and len(lines_a) != len(lines_b):
            shorter = a if len(lines_a) < len(lines_b) else b
            if shorter.has_finished(number):
                result.difference = Difference(number, "backward_calls", len(lines_a), len(lines_b))
        if result.difference:
            break
        if in_a and in_b:
            if not result.equal_steps:
                result.first_equal_step = number
            result.last_equal_step = number
            result.equal_steps += 1
        elif in_a:
            result.only_in_a += 1
        else:
            result.only_in_b += 1
        if in_a:
            a.advance()
        if in_b:
            b.advance()
    return result


def _compare_lines(lines_a: list[StepLine], lines_b: list[StepLine]) -> Difference | None:
    for a, b in zip(lines_a, lines_b, strict=False):
        if a.samples != b.samples:
            return Difference(a.step, "samples", a.samples, b.samples)
        if a.data != b.data:
            return Difference(a.step, "data", a.data, b.data)
        if a.loss.hex() != b.loss.hex():  # NaN equals NaN here, and -0.0 is not 0.0.
            return Difference(a.step, "loss", *map(_journal.encode_loss, (a.loss, b.loss)))
        if a.gradient != b.gradient:
            return Difference(a.step, "gradient", a.gradient, b.gradient)
    return None


def _note_conditions(
    a: Mapping[str, object], b: Mapping[str, object], found: dict[str, list[object]]
) -> None:
    # A condition that only one run recorded is unknown for the other, not different.
    for name, value in a.items():
        if b.get(name, value) != value:
            found.setdefault(name, [value, b[name]])
