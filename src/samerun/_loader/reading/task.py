"""The unit of loading: one rank's rows of one step. Any process gives it the same result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.seeding import Context, Ready
from samerun._loader.reading.bad_rows import read_skipping
from samerun._order.seeds import Ids
from samerun._samples.global_rng import GeneratorGuard, generator_lock
from samerun._samples.snapshots import snapshot

Result: TypeAlias = Any
"""A `Batch`. Under `on_error="skip"` it can be a `Damaged`, and for a staleness check a list."""
OnSample = Callable[[int], None]  # gets each id before its work, so a crash can name the sample


class RowGroup(NamedTuple):
    """Those of a task's rows that are collated into one batch."""

    start: int
    stop: int
    seed: int | None = None  # the micro-batch's, if the user's code sees the batch


class ReadTask(NamedTuple):
    seed: int
    epoch: int
    ids: Ids
    groups: list[RowGroup]
    skips_bad_rows: bool = False
    pads: bool = False  # whether another sample takes a skipped row's place
    items: Mapping[int, object] | None = None  # a stream's raw items, by id
    positions: Ids | None = None  # if set, they key the rows' random numbers in place of `ids`
    spares: list[int] | None = None  # if set, the only samples that may stand in for a skipped row
    readings: int = 0
    """Above 0, the task checks for staleness: it is read this often, or gives [] if one fails."""


class StreamItems(dict[int, object]):
    """Raw items by id. They are pickled as batches are, so that classes and strides are kept."""

    def __reduce__(self) -> tuple[object, ...]:
        from samerun._workers import batch_pickling

        try:
            return batch_pickling.loads, (list(map(bytearray, batch_pickling.dumps(dict(self)))),)
        except Exception as error:
            raise TypeError(
                f"The stream's items cannot be sent to worker processes ({type(error).__name__}: "
                f"{error}). Yield values that pickle, or pass workers=0."
            ) from error


def run_task(
    reader: Reader, task: ReadTask, on_sample: OnSample | None = None, ready: Ready | None = None
) -> list[Result]:
    """Return one result for each of the task's groups. `ready` has samples decoded beforehand."""
    if task.readings:
        try:
            return [_reading(reader, task, on_sample) for _ in range(task.readings)]
        except Exception:
            return []
    if task.skips_bad_rows:
        return [_run_skipping(reader, task, group, on_sample, ready) for group in task.groups]
    if reader.direct is not None:
        return [reader.direct(task.ids[start:stop]) for start, stop, _ in task.groups]
    results = []
    with generator_lock(), GeneratorGuard() as guard:
        for start, stop, seed in task.groups:
            keys = None if task.positions is None else task.positions[start:stop]
            context = Context(
                task.seed, task.epoch, seed, guard, on_sample, ready, task.items, keys
            )
            results.append(reader.batch(task.ids[start:stop], context))
    return results


def _reading(reader: Reader, check: ReadTask, on_sample: OnSample | None) -> Result:
    """Return a copy of a check's results. A reading gets its own raw items, which it may edit."""
    items = check.items and {i: copy.deepcopy(check.items[i]) for i in check.ids.tolist()}
    return snapshot(run_task(reader, check._replace(readings=0, items=items), on_sample))


def _run_skipping(
    reader: Reader, task: ReadTask, group: RowGroup, on_sample: OnSample | None, ready: Ready | None
) -> Result:
    def read(ids: Ids, rows: Ids) -> Result:
        positions = None if task.positions is None else task.positions[group.start + rows]
        groups = [RowGroup(0, len(ids), group.seed)]
        again = ReadTask(task.seed, task.epoch, ids, groups, positions=positions)
        return run_task(reader, again, on_sample, ready)[0]

    ids = task.ids[group.start : group.stop]
    return read_skipping(read, ids, reader.length, task.pads, task.spares)
