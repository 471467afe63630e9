"""`samerun diff A B`: the first step where two runs differ, in what, and the likely cause.

The journals are compared in one pass and in constant memory. One step is judged line by line, and
then all those after it that are sure to come out alike are passed at once.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samerun import _journal
from samerun._cli.terminal import print_json, print_lines, step_range
from samerun._errors import counted, show
from samerun._journal import Event, StepLine
from samerun._journal.scanning import STEP, cut, to_numpy
from samerun._run_folder.manifest import DEFAULT_CONDITIONS
from samerun._storage.paths import local_path

_DIFFERENCE_NAMES = {
    "samples": "sample order",
    "data": "data",
    "loss": "loss",
    "gradient": "gradient",
    "backward_calls": "the number of backward calls",
}
_CAUSES_IN_ROUNDS = {
    "samples": "steps= differs, or a replica's loader: its seed, shuffle, batch size or length.",
    "data": "a replica's files, transform or micro_batch_size differ.",
    "loss": "the model, the loss, either optimizer, keep_local_state or lost_share differ.",
    "gradient": "weighting, bits, lost_share, their seed or the local optimizer differ.",
    "backward_calls": "staleness differs, so only one run has a change to apply in that round.",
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
    cause_in_rounds: str | None = None


class _JournalStep(NamedTuple):
    number: int
    lines: list[StepLine]
    conditions: Mapping[str, object]


class _JournalWalker:
    """Walks a journal's steps. `step` is None once there are no more.

    It reads on until it has the first line of the next step, so later damage does not stop it.
    """

    def __init__(self, path: Path) -> None:
        self._batches = _journal.read_batches(path)
        # The step lines that have been read, from those of `step` on.
        self._rows, self._digests = np.empty(0, STEP), cut(b"", np.zeros(1, np.int64))
        self._passed = 0  # step lines
        self._starts: deque[tuple[int, Event]] = deque()  # each with the step lines above it
        self._conditions: Mapping[str, object] = {}
        self._first_step = math.inf
        self._last_step_read = self._last_step_seen = 0
        self.step = self._load()

    def peek(self, number: int) -> _JournalStep | None:
        """Return the current step if it has this number."""
        return self.step if self.step and self.step.number == number else None

    def has_finished(self, number: int) -> bool:
        """Say whether the journal covers all of a step, so that a line it lacks never ran."""
        return self._first_step <= number < self._last_step_seen

    def end_of_stretch_with(self, other: _JournalWalker) -> float:
        """Return a step before which the comparison finds nothing new, if this one agrees."""
        rows, theirs = self._rows, other._rows
        number = rows["step"][0]
        if not other.peek(number):
            covered_from = other._first_step if number < other._first_step else math.inf
            return min(rows["step"][-1], covered_from, *theirs["step"][:1])
        count = min(self._lines_before_start(), other._lines_before_start())
        rows, theirs = rows[:count], theirs[:count]
        is_equal = to_numpy(pc.equal(self._digests[:count], other._digests[:count]).cast("int8"))
        is_equal = (is_equal > 0) & (rows["step"] == theirs["step"])
        is_equal &= rows["loss"].view(np.int64) == theirs["loss"].view(np.int64)
        # The step of the last equal line may have more lines.
        return int(rows["step"][max(int(np.append(is_equal, False).argmin()) - 1, 0)])

    def move_to(self, number: float) -> list[int]:
        """Move to the first step from `number` on, which is at most one past those read."""
        count = int(self._rows["step"].searchsorted(number))
        passed = self._rows["step"][:count]
        if count:
            self._rows, self._digests = self._rows[count:], self._digests[count:]
            self._passed += count
            self.step = self._load()
        return list(passed[np.diff(passed, prepend=-1) > 0].tolist())

    def _lines_before_start(self) -> int:
        return self._starts[0][0] - self._passed if self._starts else len(self._rows)

    def _load(self) -> _JournalStep | None:
        while not len(self._rows) or self._rows["step"][0] == self._rows["step"][-1]:
            if (batch := next(self._batches, None)) is None:
                break
            self._add(batch)
        steps = self._rows["step"]
        count = int(steps.searchsorted(steps[0], "right")) if len(steps) else 0
        self._last_step_seen = steps[count] if count < len(steps) else self._last_step_read
        for above, start in self._starts:
            if above > self._passed + count:
                break
            self._first_step = min(self._first_step, start.at_step)
        while self._starts and self._starts[0][0] <= self._passed:
            _, start = self._starts.popleft()
            self._conditions = DEFAULT_CONDITIONS | (start.fields.get("conditions") or {})
        lines = [_journal.step_line(self._rows[i], self._digests[i]) for i in range(count)]
        return _JournalStep(lines[0].step, lines, self._conditions) if lines else None

    def _add(self, batch: _journal.Batch) -> None:
        lines, before = batch.steps["line"], self._passed + len(self._rows)
        for line, event in batch.events.items():
            self._last_step_read = event.at_step
            if event.name == "start":
                self._starts.append((before + int(lines.searchsorted(line)), event))
        if len(lines) and lines[-1] > max(batch.events, default=-1):
            self._last_step_read = batch.steps["step"][-1]
        self._rows = np.concatenate([self._rows, batch.steps])
        self._digests = pa.concat_arrays([self._digests, batch.digests])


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
            result.cause_in_rounds = _cause_in_rounds(result.difference, path_a, path_b)
            break
        stop = max(number + 1, a.end_of_stretch_with(b) if in_a else b.end_of_stretch_with(a))
        passed_a, passed_b = a.move_to(stop), b.move_to(stop)
        if in_a and in_b:
            if not result.equal_steps:
                result.first_equal_step = number
            result.last_equal_step = passed_a[-1]
            result.equal_steps += len(passed_a)
        else:
            result.only_in_a += len(passed_a)
            result.only_in_b += len(passed_b)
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


def _cause_in_rounds(difference: _Difference, a: Path, b: Path) -> str | None:
    """For `Replicas`, read the rounds up to the difference. A stale one shows in a later step."""
    in_a, in_b = (_journal.read_rounds(path, difference.step) for path in (a, b))
    if difference.what in ("samples", "backward_calls"):
        for number in sorted(n for n in in_a.keys() & in_b if n <= difference.step):
            if odd := sorted(set(in_a[number]) ^ set(in_b[number])):
                return (
                    f"other replicas took part in round {number}, where {show(odd[0])} is only in "
                    f"{a if odd[0] in in_a[number] else b}. Look at outages, per_round and seed."
                )
    return _CAUSES_IN_ROUNDS[difference.what] if in_a and in_b else None


def _likely_cause(what: str, result: _Comparison) -> str:
    if result.cause_in_rounds and not (result.conditions and what in ("loss", "gradient")):
        return result.cause_in_rounds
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
