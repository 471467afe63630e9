"""The inside of a `Loader`, which `Run` and the framework adapters use too.

It joins a `Cursor`, which has a position and reads nothing, with a `StepReader`, which reads and
has no position. It also knows which rank of how many the loader serves.

Frameworks prefetch, peek and sanity-check. So an adapter takes its steps from the `read_` methods,
which do not commit, and tells the cursor when training has taken one. A saved state is then always
the position that training has reached.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from samerun._compat import lightning
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.streams import StreamRecipe
from samerun._errors import check_choice
from samerun._loader.cursor import Cursor
from samerun._loader.reading.methods import make_reader
from samerun._loader.reading.step_reader import ReadOptions
from samerun._loader.resuming import ON_CHANGE, OnChange, resume
from samerun._loader.schedules import SlotSchedule, StreamSchedule
from samerun._loader.step import Step
from samerun._order.order import Order, Skips
from samerun._order.schedule import ENDLESS, Dealing, Schedule
from samerun._order.seeds import Ids
from samerun._samples.types import Batch, Collate
from samerun._storage.threads import lock_of_process
from samerun._workers import process
from samerun._world import World

# A framework's prefetching thread can outlive its iterator. This lock keeps that thread from using
# the workers at the same time as the thread of the next iterator.
_read_lock = lock_of_process()


class LoaderCore:
    """One rank's cursor and step reader over some data. `order` is that of a run from step 0."""

    def __init__(
        self,
        recipe: Recipe,
        stream: StreamRecipe | None,
        order: Order,
        options: ReadOptions,
        micro_batch_size: int | None,
        per_round: int,
        world: World | None,
    ) -> None:
        self._recipe, self._stream, self._unchanged_order = recipe, stream, order
        self.micro_batch_size, self.per_round = micro_batch_size, per_round
        self._dealing = Dealing(per_round)
        self.world = world or _detect_world()
        self.world_is_detected = world is None
        self.accepted_changes: list[str] = []  # by the latest `load`
        self.cursor = Cursor(self._own_schedule(order))
        self.reader = make_reader(recipe, self.schedule, options)

    @property
    def schedule(self) -> Schedule:
        return self.cursor.schedule

    @property
    def order(self) -> Order:
        return self.cursor.schedule.order

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def schedule_of(self, order: Order, micro_batch_size: int | None, per_round: int) -> Schedule:
        """Return this rank's schedule for any order of the loader's data."""
        share = per_round, self.world.rank, self.world.world_size
        if self._stream is None:
            return Schedule(order, micro_batch_size, *share)
        return StreamSchedule(self._stream, order, micro_batch_size, *share)

    def lend_collate(self, collate: Collate) -> None:
        """Use a framework's `collate`, unless the loader has its own or a `map_batches`."""
        if self.reader.maker == "default":
            self.reader.close()
            options = self.reader.options._replace(collate=collate)
            self.reader = make_reader(self._recipe, self.schedule, options)

    # Moving.

    def batches(self) -> Iterator[Batch]:
        def of_stream(schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
            return (self._checked(step).batch for step in self.reader.steps(schedule, start, stop))

        self.check_world()
        self.check_no_rank_is_empty()
        is_stream = self.order.kind == "stream"
        return self.cursor.epoch_pass(of_stream if is_stream else self.reader.batches)

    def steps(self, until: int | None) -> Iterator[Step]:
        """Yield what `loader.steps(until)` does, without its checks."""
        return self.cursor.step_pass(self.reader.steps, until)

    def set_epoch(self, epoch: int) -> None:
        order, cursor = self.order, self.cursor
        if epoch == cursor.epoch:
            return
        if order.kind == "mix":
            raise ValueError(
                f"set_epoch({epoch}) has no meaning for a Mix, whose sources each have their own "
                "epochs. Remove the call, and use loader.steps(until=...)."
            )
        if order.kind == "stream":  # Its epochs' lengths are unknown, so step numbers just go on.
            self._follow(order.starting_at(cursor.committed, epoch), cursor.committed)
            return
        step = order.epochs.start_of(epoch)
        self._check_is_reachable(f"Epoch {epoch}", step)
        cursor.jump(step)

    def load(self, state: object, on_change: OnChange) -> list[str]:
        """Go to a saved position. Return a phrase for each change that `on_change` accepted."""
        check_choice("on_change", on_change, ON_CHANGE)
        order, step, changes = resume(state, self._unchanged_order, self._recipe.node, on_change)
        self._follow(order, step)
        self.accepted_changes = changes
        return changes

    # Reading without moving.

    def read_step(self, number: int) -> Step:
        self.check_world()
        self._check_is_reachable(f"Step {number:,}", number)
        return self.reader.peek(self.schedule.unskipped(), number)

    def read_ahead(
        self, *, start: int | None = None, until: int | None = None, allow_empty: bool = False
    ) -> Iterator[Step]:
        """Return the steps from `start`, which is by default the committed one.

        They end before `until`, by default with that epoch. Unless `allow_empty`, a step that
        leaves a rank without rows raises on all ranks: at once, or for a stream when it is reached.
        """
        self.check_world()
        schedule = self.schedule
        start = self.cursor.committed if start is None else start
        stop = schedule.epoch_stop(start) if until is None else until
        if allow_empty:
            return _under_lock(self.reader.steps(schedule, start, stop))
        self.check_no_rank_is_empty()
        return map(self._checked, _under_lock(self.reader.steps(schedule, start, stop)))

    def read_epochs(
        self, stop_epoch: int = ENDLESS, *, allow_empty: bool = False
    ) -> Iterator[Step]:
        """Yield steps from the committed one, epoch after epoch, and none of `stop_epoch`."""
        schedule, start = self.schedule, self.cursor.committed
        while schedule.locate(start)[0] < stop_epoch:
            yield from self.read_ahead(start=start, allow_empty=allow_empty)
            start = schedule.known_epoch_stop(start)

    def read_slots(self, slots: Ids, until: int | None) -> Iterator[Step]:
        """Return the steps of `steps(until)` with these ascending slots, and not the rank's share.

        A step lacks the slots that a short batch does not have. `step.slots` can also hold others:
        the rest of a micro-batch that the user's code must see whole, or a row to show the columns.
        """
        schedule = SlotSchedule(self.schedule, slots, self.reader.sees_batches)
        return self.reader.steps(schedule, self.cursor.committed, self.cursor.stop_for(until))

    def read_epoch_without_padding(self, *, for_predict: bool = False) -> Iterator[Step]:
        """Yield the whole of the current epoch, skipped steps included.

        With `for_predict`, no last batch is dropped and nothing is sorted by length.
        """
        self.check_reads_each_sample("predict()" if for_predict else "evaluate()")
        epoch, index = self.schedule.locate(self.cursor.committed)
        order, start = replace(self.order, skips=Skips()), self.cursor.committed - index
        if for_predict:
            order = replace(order, last_batch="keep", lengths=None)
        elif order.last_batch == "pad":
            order = replace(order, last_batch="keep")
        if epoch != order.epoch_order.first_epoch:  # The growths belong to that epoch.
            order = replace(order, epoch_order=replace(order.epoch_order, growths=()))
        schedule = self._own_schedule(order.starting_at(start, epoch))
        return self.reader.steps(schedule, start, schedule.epoch_stop(start))

    def read_first_micro_batch(self) -> Batch:
        """Return the committed step's first micro-batch, whichever rank it belongs to."""
        return self.reader.first_micro_batch(self.schedule, self.cursor.committed)

    def read_first_row(self) -> object:
        """Return the committed step's first sample, as `collate` would get it."""
        options = self.reader.options._replace(workers=0, collate=list, convert=None)
        reader = make_reader(self._recipe, self.schedule, options)
        rows = reader.first_micro_batch(self.schedule, self.cursor.committed)
        assert isinstance(rows, list)
        return rows[0]

    def read_spare(self, schedule: Schedule, number: int) -> Batch:
        """Return a step's first micro-batch as tensors, for a rank that has none of its own."""
        convert = self.reader.options.convert or self.reader.as_tensors
        return convert(self.reader.first_micro_batch(schedule, number))

    def check_reads_each_sample(self, what: str) -> None:
        """Refuse `weights=` for an evaluation or a prediction."""
        if self.order.weights is not None:
            raise ValueError(
                f"{what} takes each sample once, but a loader with weights= repeats some and "
                "leaves out others. Pass it a Loader of the same data without weights=."
            )

    # The ranks.

    def serve(self, world: World) -> None:
        """Serve the rank that a framework has started this process as.

        A loader that was given a `world=` keeps it: groups of ranks may be meant to share rows.
        """
        if self.world_is_detected:
            self.world_is_detected = world == World.detect()
            if world != self.world:
                self._become(world)

    def deal(self, dealing: Dealing) -> None:
        """From the next loop on, give the ranks the micro-batches that a `Run` has them add."""
        if dealing != self._dealing:
            self._dealing, self.cursor.schedule = dealing, self.schedule.dealt(dealing)

    def check_world(self) -> None:
        """Raise if the process has become another rank, unless Lightning's launcher did that."""
        if not self.world_is_detected or process.is_worker:
            return
        world = _detect_world()
        if world == self.world:
            return
        if not lightning.starts_the_ranks():
            raise RuntimeError(
                f"This loader was made as {self.world}, but this process is now {world}, so it "
                "would read the wrong share of the data. Make the loader after "
                "init_process_group() and use it while the group lasts, or pass it world=."
            )
        self._become(world)

    def check_no_rank_is_empty(self) -> None:
        """Raise if a step that is still to come leaves a rank without rows."""
        if self.world.world_size == 1:
            return
        schedule, start = self.schedule, self.cursor.committed
        for number in (start, *(step for step, _ in self.order.size_changes if step > start)):
            self._check_has_rows_for_all(self.order.sizes.at(number), number)
            if self.order.kind == "dataset":
                # At one size, all epochs after the one under way end alike.
                stop = schedule.epoch_stop(number)
                for last in (stop - 1, schedule.epoch_stop(stop) - 1):
                    self._check_has_rows_for_all(schedule.real_rows(last), last)

    def _check_has_rows_for_all(self, rows: int, number: int) -> None:
        ranks, micro, order = self.world.world_size, self.micro_batch_size, self.order
        if self.schedule.busy_ranks(rows, number) >= ranks:
            return
        if self.schedule.busy_ranks(order.sizes.at(number), number) < ranks:
            which, rows = "A global batch", order.sizes.at(number)
            way_out = "Raise global_batch_size"
            if micro:
                way_out += " or lower micro_batch_size"
            if self.per_round > 1:
                way_out += " or micro_batches_per_round"
        else:
            which, way_out = "The epoch's last batch", "Pass last_batch='pad'"
            if order.epoch_order.length >= max(order.sizes.by_step.values()):
                way_out += " or last_batch='drop'"
        if order.size_changes:
            which += f", at step {number:,},"
        raise ValueError(
            f"{which} has {rows} rows{f' in micro-batches of {micro}' if micro else ''}, which "
            f"leaves some of the {ranks} ranks with none, and an ordinary loop would hang or fail "
            f"there. {way_out}, or use loader.steps(), which yields empty shares."
        )

    def _own_schedule(self, order: Order) -> Schedule:
        return self.schedule_of(order, self.micro_batch_size, self.per_round).dealt(self._dealing)

    def _follow(self, order: Order, step: int) -> None:
        """Go to a step of another order."""
        self.cursor.schedule = schedule = self._own_schedule(order)
        if isinstance(schedule, StreamSchedule):
            schedule.saved_step = step
        self.cursor.jump(step)

    def _become(self, world: World) -> None:
        self.world = world
        self.cursor.schedule = self.schedule.for_rank(world.rank, world.world_size)

    def _checked(self, step: Step) -> Step:
        """Check a step's size, since that of a stream's last one is not known beforehand."""
        self._check_has_rows_for_all(step.size, step.number)
        return step

    def _check_is_reachable(self, what: str, step: int) -> None:
        if step < self.order.earliest_step:
            raise ValueError(
                f"{what} lies before the state that this loader was given, which tells the order "
                f"only from step {self.order.earliest_step:,} on. Ask a loader with the data and "
                "a state of that time."
            )


def _under_lock(steps: Iterator[Step]) -> Iterator[Step]:
    while True:
        with _read_lock():
            step = next(steps, None)
        if step is None:
            return
        yield step


def _detect_world() -> World:
    """Return `World.detect()`. Until Lightning's launcher joins its processes, each is alone."""
    try:
        return World.detect()
    except ValueError:
        if lightning.starts_the_ranks():
            return World(rank=0, world_size=1)
        raise
