"""`samerun diff A B`: the first step where two runs differ, in what, and the likely cause."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from samerun import _journal
from samerun._cli.compare import Comparison, compare
from samerun._cli.terminal import print_json, print_lines, step_range
from samerun._errors import counted
from samerun._storage.paths import local_path

_DIFFERENCE_NAMES = {
    "samples": "sample order",
    "data": "data",
    "loss": "loss",
    "gradient": "gradient",
    "backward_calls": "the number of backward calls",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's folder, or its journal")
    parser.add_argument("b", metavar="B", help="the run to compare it with")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    a, b = local_path(args.a, "A"), local_path(args.b, "B")
    result = compare(_journal.find(a), _journal.find(b))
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


def _likely_cause(result: Comparison) -> str:
    assert result.difference is not None
    what = result.difference.what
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


def _as_json(result: Comparison) -> dict[str, object]:
    difference = result.difference
    return {
        "same": difference is None,
        "equal_steps": result.equal_steps,
        "difference": difference and {**difference._asdict(), "cause": _likely_cause(result)},
        "conditions": result.conditions,
        "only_in_a": None if difference else result.only_in_a,
        "only_in_b": None if difference else result.only_in_b,
    }


def _as_text(result: Comparison, a: Path, b: Path) -> Iterator[str]:
    agreed = ""
    if result.first_equal_step is not None and result.last_equal_step is not None:
        agreed = step_range(result.first_equal_step, result.last_equal_step)
    if difference := result.difference:
        yield f"The runs part at step {difference.step}, in {_DIFFERENCE_NAMES[difference.what]}."
        width = max(len(str(a)), len(str(b)))
        yield f"  {a!s:{width}}  {difference.a}"
        yield f"  {b!s:{width}}  {difference.b}"
        if agreed:
            yield f"They agree on {agreed}."
        yield f"Likely cause: {_likely_cause(result)}"
    else:
        uneven = result.only_in_a or result.only_in_b
        summary = "agree on the steps they share" if uneven else "are the same"
        yield f"The runs {summary}: equal sample order, data, loss and gradient at {agreed}."
        for path, extra in ((a, result.only_in_a), (b, result.only_in_b)):
            if extra:
                yield f"Not compared: {counted(extra, 'step')} that only {path} has."
    for name, (in_a, in_b) in result.conditions.items():
        yield f"Conditions differ: {name} is {in_a} in {a} and {in_b} in {b}."
