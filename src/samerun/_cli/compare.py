"""Finds the first step where two journals part, in one pass and in constant memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samerun import _journal
from samerun._journal import StepLine


class Difference(NamedTuple):
    """`what` is the earliest field in the chain of causes; `a` and `b` are its two values."""

    step: int
    what: str
    a: object
    b: object


@dataclasses.dataclass
class Comparison:
    """The steps that agree, up to the first difference, and the conditions they ran under."""

    equal_steps: int = 0
    first_equal_step: int | None = None
    last_equal_step: int | None = None
    difference: Difference | None = None
    conditions: dict[str, list[object]] = dataclasses.field(default_factory=dict)
    only_in_a: int = 0
    only_in_b: int = 0


class _Step(NamedTuple):
    number: int
    lines: list[StepLine]
    conditions: dict[str, Any]


class _Cursor:
    """Walks a journal a step at a time. `step` is None once there are no more."""

    def __init__(self, path: Path) -> None:
        self._began: int | None = None
        self._reached = 0
        self._steps = self._group(path)
        self.step = next(self._steps, None)

    def advance(self) -> None:
        self.step = next(self._steps, None)

    def has_finished(self, number: int) -> bool:
        """Say whether the journal covers all of a step, so that a line it lacks never ran."""
        return self._began is not None and self._began <= number < self._reached

    def _group(self, path: Path) -> Iterator[_Step]:
        step = None
        conditions: dict[str, Any] = {}
        for entry in _journal.read(path):
            if not isinstance(entry, StepLine):
                self._reached = entry.at_step
                if entry.name == "start":
                    conditions = entry.fields.get("conditions") or {}
                    if self._began is None or entry.at_step < self._began:
                        self._began = entry.at_step
                continue
            self._reached = entry.step
            if step is None or step.number != entry.step:
                if step is not None:
                    yield step
                step = _Step(entry.step, [], conditions)
            step.lines.append(entry)
        if step is not None:
            yield step


def compare(path_a: Path, path_b: Path) -> Comparison:
    """Compare the steps that both journals cover, and stop at the first that differs."""
    a, b = _Cursor(path_a), _Cursor(path_b)
    result = Comparison()
    while a.step or b.step:
        number = min(step.number for step in (a.step, b.step) if step)
        in_a = a.step if a.step and a.step.number == number else None
        in_b = b.step if b.step and b.step.number == number else None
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
        if in_a:
            result.only_in_a += not in_b
            a.advance()
        if in_b:
            result.only_in_b += not in_a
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


def _note_conditions(a: dict[str, Any], b: dict[str, Any], found: dict[str, list[object]]) -> None:
    # A condition that only one run recorded is unknown for the other, not different.
    for name, value in a.items():
        if b.get(name, value) != value:
            found.setdefault(name, [value, b[name]])
