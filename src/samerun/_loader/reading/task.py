"""The unit of loading: one rank's rows of one step. Any process gives it the same result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.seeding import Context, Ready
from samerun._loader.reading.bad_rows import read_skipping
from samerun._order.schedule import Schedule, Share
from samerun._order.seeds import Ids, micro_batch_seed
from samerun._samples.batches import Maker
from samerun._samples.global_rng import Guard, turn
from samerun._samples.values import snapshot

Result: TypeAlias = Any
"""A `Batch`. Under `on_error="skip"` it can be a `Damaged`, and for a check it is a list."""
OnSample = Callable[[int], None]
"""Is told each id before it is worked on, so that a worker's crash can name its sample."""


class RowGroup(NamedTuple):
    """Those of a task's rows that are collated into one batch."""

    start: int
    stop: int
    seed: int | None  # the micro-batch's, if the user's code sees the batch


class ReadTask(NamedTuple):
    seed: int
    epoch: int
    ids: Ids
    groups: tuple[RowGroup, ...]
    on_damage: Literal["raise", "skip", "pad"]  # "pad" puts another sample in a bad row's place
    items: Mapping[int, object] | None = None  # a stream's raw items, by id
    readings: int = 0
    """Above 0, the task checks for staleness: it is read this often, or gives [] if one fails."""


class _StreamItems(dict[int, object]):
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


class TaskMaker:
    """Makes the task for a rank's share of a step."""

    def __init__(self, maker: Maker, sees_batches: bool, skips_bad_rows: bool) -> None:
        self.maker, self._sees_batches, self._skips_bad_rows = maker, sees_batches, skips_bad_rows

    def whole(self, schedule: Schedule, share: Share) -> ReadTask:
        return self._task(schedule, share, share.ids, (RowGroup(0, len(share.ids), None),))

    def by_micro_batch(self, schedule: Schedule, share: Share) -> ReadTask:
        """A share without rows reads one, to show its columns, unless `collate` would hide them."""
        spans = share.layout.spans
        if not spans and self.maker != "collate":
            return self.first_rows(schedule, share, 1)
        groups = [RowGroup(a, b, self._seed(schedule, share, index)) for index, a, b in spans]
        return self._task(schedule, share, share.ids, tuple(groups))

    def first_rows(self, schedule: Schedule, share: Share, count: int) -> ReadTask:
        """Read up to `count` rows from the start of the global batch, whichever rank has them."""
        ids = schedule.first_ids(share.number, min(count, share.layout.size))
        group = RowGroup(0, len(ids), self._seed(schedule, share, 0))
        return self._task(schedule, share, ids, (group,))

    def _task(
        self, schedule: Schedule, share: Share, ids: Ids, groups: tuple[RowGroup, ...]
    ) -> ReadTask:
        order, items = schedule.order, None
        if share.items is not None:
            items = _StreamItems(
                (i, share.items[i % order.global_batch_size]) for i in ids.tolist()
            )
        on_damage: Literal["raise", "skip", "pad"] = "raise"
        if self._skips_bad_rows:
            on_damage = "pad" if order.last_batch == "pad" else "skip"
        return ReadTask(order.seed, share.epoch, ids, groups, on_damage, items)

    def _seed(self, schedule: Schedule, share: Share, micro_index: int) -> int | None:
        if schedule.micro_batch_size is None or not self._sees_batches:
            return None
        return micro_batch_seed(schedule.order.seed, share.epoch, share.index_in_epoch, micro_index)


def run_task(
    reader: Reader, task: ReadTask, on_sample: OnSample | None = None, ready: Ready | None = None
) -> list[Result]:
    """Return one result for each of the task's groups. `ready` has samples decoded beforehand."""
    if task.readings:
        try:
            return [_reading(reader, task, on_sample) for _ in range(task.readings)]
        except Exception:
            return []
    if task.on_damage != "raise":
        return [_run_skipping(reader, task, group, on_sample, ready) for group in task.groups]
    if reader.direct is not None:
        return [reader.direct(task.ids[start:stop]) for start, stop, _ in task.groups]
    with turn(), Guard() as guard:
        return [
            reader.batch(
                task.ids[start:stop],
                Context(task.seed, task.epoch, seed, guard, on_sample, ready, task.items),
            )
            for start, stop, seed in task.groups
        ]


def _reading(reader: Reader, check: ReadTask, on_sample: OnSample | None) -> Result:
    """Return a copy of a check's results. A reading gets its own raw items, which it may edit."""
    items = check.items and {i: copy.deepcopy(check.items[i]) for i in check.ids.tolist()}
    return snapshot(run_task(reader, check._replace(readings=0, items=items), on_sample))


def _run_skipping(
    reader: Reader, task: ReadTask, group: RowGroup, on_sample: OnSample | None, ready: Ready | None
) -> Result:
    def read(ids: Ids) -> Result:
        rows = ReadTask(task.seed, task.epoch, ids, (RowGroup(0, len(ids), group.seed),), "raise")
        return run_task(reader, rows, on_sample, ready)[0]

    ids = task.ids[group.start : group.stop]
    return read_skipping(read, ids, reader.length, pad=task.on_damage == "pad")
