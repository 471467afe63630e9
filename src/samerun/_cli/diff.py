"""`samerun diff A B`: the first step where two runs differ, in what, and the likely cause.

The journals are compared in one pass and in constant memory.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from samerun import _journal
from samerun._cli.terminal import print_json, print_lines, step_range
from samerun._errors import counted
from samerun._journal import StepLine
from samerun._storage.paths import local_path

_DIFFERENCE_NAMES = {
    "samples": "sample order",
    "data": "data",
    "loss": "loss",
    "gradient": "gradient",
    "backward_calls": "the number of backward calls",
}


class _Difference(NamedTuple):
    step: int
    what: str  # A key of `_DIFFERENCE_NAMES`.
    a: object
    b: object


@dataclasses.dataclass
class _Comparison:
    """The steps that agree, up to the first difference."""

    equal_steps: int = 0
    first_equal_step: int = 0
    last_equal_step: int = 0
    difference: _Difference | None = None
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
        self._first_step = math.inf
        self._last_step_seen = 0
        self._steps = self._group(path)
        self.step = next(self._steps, None)

    def peek(self, number: int) -> _JournalStep | None:
        """Return the current step if it has this number."""
        return self.step if self.step and self.step.number == number else None

    def move_past(self, number: int) -> None:
        if self.peek(number):
            self.step = next(self._steps, None)

    def has_finished(self, number: int) -> bool:
        """Say whether the journal covers all of a step, so that a line it lacks never ran."""
        return self._first_step <= number < self._last_step_seen

    def _group(self, path: Path) -> Iterator[_JournalStep]:
        step = None
        conditions: Mapping[str, object] = {}
        for entry in _journal.read(path):
            if not isinstance(entry, StepLine):
                self._last_step_seen = entry.at_step
                if entry.name == "start":
                    conditions = entry.fields.get("conditions") or {}
                    self._first_step = min(self._first_step, entry.at_step)
                continue
            self._last_step_seen = entry.step
            if step is None or step.number != entry.step:
                if step is not None:
                    yield step
                step = _JournalStep(entry.step, [], conditions)
            step.lines.append(entry)
        if step is not None:
            yield step


def _compare(path_a: Path, path_b: Path) -> _Comparison:
    """Compare the steps that both journals cover, and stop at the first that differs."""
    a, b = _JournalWalker(path_a), _JournalWalker(path_b)
    result = _Comparison()
    while a.step or b.step:
        number = min(step.number for step in (a.step, b.step) if step)
        in_a, in_b = a.peek(number), b.peek(number)
        lines_a, lines_b = in_a.lines if in_a else [], in_b.lines if in_b else []
        if in_a and in_b:
            # A condition that only one run recorded is unknown for the other, not different.
            for name, value in in_a.conditions.items():
                if in_b.conditions.get(name, value) != value:
                    result.conditions.setdefault(name, [value, in_b.conditions[name]])
        result.difference = _compare_lines(lines_a, lines_b)
        if result.difference is None and len(lines_a) != len(lines_b):
            shorter = a if len(lines_a) < len(lines_b) else b
            if shorter.has_finished(number):
                calls = len(lines_a), len(lines_b)
                result.difference = _Difference(number, "backward_calls", *calls)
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
        a.move_past(number)
        b.move_past(number)
    return result


def _compare_lines(lines_a: list[StepLine], lines_b: list[StepLine]) -> _Difference | None:
    """Return the first to differ of samples, data, loss and gradient: each feeds the next."""
    for a, b in zip(lines_a, lines_b, strict=False):
        if a.samples != b.samples:
            return _Difference(a.step, "samples", a.samples, b.samples)
        if a.data != b.data:
            return _Difference(a.step, "data", a.data, b.data)
        if a.loss.hex() != b.loss.hex():  # NaN equals NaN here, and -0.0 is not 0.0.
            return _Difference(a.step, "loss", *map(_journal.encode_float, (a.loss, b.loss)))
        if a.gradient != b.gradient:
            return _Difference(a.step, "gradient", a.gradient, b.gradient)
    return None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's folder, or its journal")
    parser.add_argument("b", metavar="B", help="the run to compare it with")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    a, b = local_path(args.a, "A"), local_path(args.b, "B")
    result = _compare(_journal.find(a), _journal.find(b))
    if result.difference is None and not result.equal_steps:
        raise ValueError(
            f"Nothing to compare: {a} has {counted(result.only_in_a, 'step')} and {b} has "
            f"{counted(result.only_in_b, 'step')}, with none in common. "
            "Run both over the same steps."
        )
    if args.json:
        print_json(_as_json(result))
    else:
        print_lines(_as_text(result, a, b))
    return 1 if result.difference else 0


def _likely_cause(what: str, result: _Comparison) -> str:
    if what == "samples":
        return "the loaders differ in seed, shuffle, global batch size or number of samples."
    if what == "backward_calls":
        return "the training loops differ, or a line was deleted from one journal."
    if what == "data":
        if "micro_batch_size" in result.conditions:
            return "the same samples were cut into micro-batches of another size."
        return (
            "the same samples have other contents: the files, a transform or the loader's seed "
            "changed, or a transform draws from a generator of its own."
        )
    if result.conditions:
        return f"the runs differ in {' and '.join(result.conditions)}, which can change the bits."
    if what == "gradient":
        return (
            "the losses are equal, so look at the backward pass: a nondeterministic kernel, "
            "a hook, or other frozen parameters."
        )
    if result.equal_steps:
        return (
            "the gradients before it are equal, so look at the update: the optimizer, learning "
            "rate, schedule or clipping, or state that a restart did not restore."
        )
    return (
        "the batches are equal, so look at the initial weights, the model, the loss function "
        "or the seed."
    )


def _as_json(result: _Comparison) -> dict[str, object]:
    difference = result.difference
    cause = difference and _likely_cause(difference.what, result)
    return {
        "same": difference is None,
        "equal_steps": result.equal_steps,
        "difference": difference and {**difference._asdict(), "cause": cause},
        "conditions": result.conditions,
        "only_in_a": None if difference else result.only_in_a,
        "only_in_b": None if difference else result.only_in_b,
    }


def _as_text(result: _Comparison, a: Path, b: Path) -> Iterator[str]:
    agreed = step_range(result.first_equal_step, result.last_equal_step)
    if difference := result.difference:
        yield f"The runs part at step {difference.step}, in {_DIFFERENCE_NAMES[difference.what]}."
        width = max(len(str(a)), len(str(b)))
        yield f"  {a!s:{width}}  {difference.a}"
        yield f"  {b!s:{width}}  {difference.b}"
        if result.equal_steps:
            yield f"They agree on {agreed}."
        yield f"Likely cause: {_likely_cause(difference.what, result)}"
    else:
        uneven = result.only_in_a or result.only_in_b
        summary = "agree on the steps they share" if uneven else "are the same"
        yield f"The runs {summary}: equal sample order, data, loss and gradient at {agreed}."
        for path, extra in ((a, result.only_in_a), (b, result.only_in_b)):
            if extra:
                yield f"Not compared: {counted(extra, 'step')} that only {path} has."
    for name, (in_a, in_b) in result.conditions.items():
        yield f"Conditions differ: {name} is {in_a} in {a} and {in_b} in {b}."
