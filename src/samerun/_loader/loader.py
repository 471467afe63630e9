"""`Loader`: a position in the run, and the batches from there on.

The position is one integer, the number of the next step. Everything else follows from it, so
prefetching never has to be undone and a resume reads nothing twice.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from samerun._errors import check_callable, check_choice, check_int, show
from samerun._loader import lightning
from samerun._loader import state as states
from samerun._loader.orders import data_of, order_of
from samerun._loader.output import Output, converter
from samerun._loader.resuming import ON_CHANGE, OnChange, resume
from samerun._loader.step import Step
from samerun._loader.step_reader import Feed
from samerun._loader.streaming import StreamSchedule
from samerun._order.epoch_order import Shuffle
from samerun._order.schedule import ENDLESS, LastBatch, Order, Schedule
from samerun._order.skips import Skips
from samerun._samples.global_rng import check_seed
from samerun._workers import process
from samerun._world import World


class Loader:
    """This rank's share of every global batch, in an order that ignores the number of ranks.

    Args:
        data: A `Dataset`, a `Mix`, a `Stream`, or anything that `Dataset` wraps.
        global_batch_size: Rows per step, on all ranks together. Changes results.
        micro_batch_size: Cuts the global batch into consecutive micro-batches, of which number m
            goes to rank m mod W. Without it, ranks take contiguous, near-equal slices. It leaves
            the global batches alone, but changes what `collate`, `map_batches` and `Run` compute.
        micro_batches_per_round: With c, micro-batch m goes to rank (m // c) mod W, and `Run` adds
            each c on their rank before it exchanges gradients. Changes the bits of `Run`'s sums.
        shuffle: True makes each epoch a new uniform permutation. `"blocks"` is for data larger than
            the local disk: it mixes a few blocks at a time, in an order that also depends on
            `micro_batch_size`. Changes results.
        seed: Keys the order and every random draw. Changes results.
        last_batch: What becomes of an epoch's short last batch: `"keep"` it short, `"pad"` it with
            repeats that `step.mask` marks, or `"drop"` it. Changes results.
        workers: Processes that load ahead; with 0 the calling thread loads. Changes speed only.
        collate: Turns a list of samples, never an empty one, into a batch.
        output: Converts arrays to `"numpy"` or `"torch"`. By default tensors stay tensors and the
            rest becomes NumPy.
        on_error: `"raise"` stops at a sample that fails, with a `SampleError`. `"skip"` leaves
            out and logs a row of a file that cannot be decoded, and moves no other row.
        max_skipped_share: The part of its rows in an epoch that a rank may skip before it stops.
        skip_steps: A range of steps to leave out, or a list of ranges. The other steps keep their
            numbers and batches. Changes results.
        world: Which rank of how many this is. By default `World.detect()`, which must give the same
            answer whenever a pass starts.

    >>> half = Loader(range(8), global_batch_size=4, world=World(rank=1, world_size=2))
    >>> [batch.tolist() for batch in half]
    [[2, 3], [6, 7]]
    """

    __module__ = "samerun"

    def __init__(
        self,
        data: Any,
        *,
        global_batch_size: int,
        micro_batch_size: int | None = None,
        micro_batches_per_round: int = 1,
        shuffle: Shuffle = False,
        seed: int = 0,
        last_batch: LastBatch = "keep",
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        output: Output | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped_share: float = 0.05,
        skip_steps: range | Iterable[range] = (),
        world: World | None = None,
    ) -> None:
        self._data = data_of(data)
        check_choice("shuffle", shuffle, (True, False, "blocks"))
        check_choice("last_batch", last_batch, ("keep", "pad", "drop"))
        check_choice("output", output, ("numpy", "torch", None))
        check_choice("on_error", on_error, ("raise", "skip"))
        _check_share(max_skipped_share)
        if collate is not None:
            check_callable("collate", collate)
        if micro_batch_size is not None:
            micro_batch_size = check_int("micro_batch_size", micro_batch_size, minimum=1)
        if not isinstance(world, World | None):
            raise TypeError(f"world={show(world)} is not a World. Pass World(rank=, world_size=).")
        if on_error == "skip" and self._data.stream is not None:
            raise ValueError(
                "on_error='skip' leaves out damaged rows of files, and a Stream has none. Leave "
                "bad items out in its factory."
            )
        self._unchanged_order = order_of(
            self._data,
            size=check_int("global_batch_size", global_batch_size, minimum=1),
            micro_batch_size=micro_batch_size,
            shuffle=shuffle,
            seed=check_seed(seed),
            last_batch=last_batch,
            skip_steps=skip_steps,
        )
        self._micro_batch_size = micro_batch_size
        self._per_round = check_int("micro_batches_per_round", micro_batches_per_round, minimum=1)
        if self._per_round > 1 and micro_batch_size is None:
            raise ValueError(
                f"micro_batches_per_round={self._per_round} needs micro-batches to count. Pass "
                "micro_batch_size= too."
            )
        self._world = world or lightning.detect_world()
        self._world_is_detected = world is None
        self._schedule = self._schedule_of(self._unchanged_order)
        self._make_feed = partial(
            Feed,
            workers=check_int("workers", workers, minimum=0),
            collate=collate,
            convert=converter(output),
            max_skipped_share=max_skipped_share if on_error == "skip" else None,
        )
        self._feed = self._make_feed(self._data.rows, self._schedule)
        self._committed = 0  # where the next pass starts
        self._delivered = 0  # the step after the last one handed out
        self._jumps = 0
        self._warned_of_restart = False

    def __len__(self) -> int:
        """Return the steps in an epoch, which are the same on every rank."""
        if self._order.kind != "dataset":
            why = "A Mix is endless" if self._order.mixture else "A Stream's length is unknown"
            raise TypeError(f"{why}, so its loader has no len(). Use loader.steps(until=...).")
        return self._order.steps_per_epoch

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch of the committed position. For a `Mix` it is always 0."""
        return self._schedule.place(self._committed)[0]

    @property
    def world(self) -> World:
        """Which rank of how many this loader serves."""
        return self._world

    @property
    def batch_sampler(self) -> lightning.EpochHook:
        """Where Lightning looks for `set_epoch`. It samples nothing, and is not for other use."""
        return lightning.EpochHook(self)

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's batches from the committed position to the end of its epoch.

        Only the epoch's last batch commits, so a pass that is left early starts over.
        """
        self._check_world()
        self._check_no_rank_is_empty(self._order.real_rows(self._order.steps_per_epoch - 1))
        return self._batches()

    def steps(self, until: int | None = None) -> Iterator[Step]:
        """Yield steps from the committed position, across epochs, committing each.

        `until` is the first step not to yield; by default, the end of this epoch.
        """
        self._check_world()
        return self._steps(None if until is None else self._stop_for(until))

    def step(self, number: int) -> Step:
        """Return any step, a skipped one too, without moving. A `Stream` is read up to it."""
        number = check_int("The step number", number, minimum=0)
        self._check_world()
        self._check_is_kept(f"Step {number:,}", number)
        return self._feed.peek(self._schedule.unskipped(), number)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The current one changes nothing, so a resume holds."""
        order = self._order
        if (epoch := check_int("epoch", epoch, minimum=0)) == self.epoch:
            return
        if order.kind == "mix":
            raise ValueError(
                f"set_epoch({epoch}) has no meaning for a Mix, whose sources each have their own "
                "epochs. Remove the call, and use loader.steps(until=...)."
            )
        if order.kind == "stream":  # Where the epoch would begin is unknown, so the count goes on.
            course = replace(order.course, first_epoch=epoch)
            self._follow(replace(order, course=course, first_step=self._committed), self._committed)
            return
        step = order.first_step + (epoch - order.course.first_epoch) * order.steps_per_epoch
        self._check_is_kept(f"Epoch {epoch}", step)
        self._jump(step)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as JSON that all ranks agree on."""
        return self._state_at(self._delivered)

    def load_state_dict(self, state: Mapping[str, Any], *, on_change: OnChange = "raise") -> None:
        """Continue from a state that any rank saved, on any number of ranks and workers.

        Args:
            state: What `state_dict` returned.
            on_change: What to do if this loader differs from the state's. `"extend"` accepts
                appended rows, and other sources or weights in a `Mix`, and repeats and loses
                nothing. `"next_epoch"` accepts any change, and abandons the rest of the epoch.

        Raises:
            ResumeError: The state is damaged or newer, or `on_change` does not cover what differs.
        """
        self._load(state, on_change)

    def close(self) -> None:
        """End the workers now rather than with the loader. They start again when needed."""
        self._feed.close()

    # The position.

    @property
    def _order(self) -> Order:
        return self._schedule.order

    def _state_at(self, step: int) -> dict[str, Any]:
        return states.encode(self._order, step, *self._schedule.place(step))

    def _load(self, state: object, on_change: OnChange) -> list[str]:
        """Go to a saved position, and name what has changed since."""
        check_choice("on_change", on_change, ON_CHANGE)
        order, step, changes = resume(state, self._unchanged_order, self._data, on_change)
        self._follow(order, step)
        return changes

    def _follow(self, order: Order, step: int) -> None:
        self._schedule = self._schedule_of(order)
        if isinstance(self._schedule, StreamSchedule):
            self._schedule.saved_step = step
        self._jump(step)

    def _jump(self, step: int) -> None:
        self._committed = self._delivered = step
        self._jumps += 1

    def _stop_for(self, until: int | None) -> int:
        if until is None:
            return self._schedule.epoch_stop(self._committed)
        return check_int("until", until, minimum=0)

    def _batches(self) -> Iterator[Any]:
        schedule, start, jumps = self._schedule, self._committed, self._jumps
        is_costly = self._order.shuffle or self._order.mixture
        if is_costly and self._delivered > start + 1 and not self._warned_of_restart:
            self._warned_of_restart = True
            warnings.warn(
                f"The last pass over this loader was left after {self._delivered - start} steps, "
                "and this one starts over with the same batches. To go on from where a loop "
                "stopped, use `for step in loader.steps(until=...)`.",
                stacklevel=2,
            )
        self._delivered, stop = start, schedule.epoch_stop(start)
        is_stream, skips = self._order.kind == "stream", self._order.skips
        batches: Iterator[Any]
        if is_stream:
            batches = map(self._whole_share, self._feed.steps(schedule, start, stop))
        else:
            batches = self._feed.batches(schedule, start, stop)
        for number, batch in zip(schedule.numbers(start, stop), batches, strict=False):
            self._delivered = number + 1
            if is_stream:
                stop = schedule.known_epoch_stop(start)
            if skips.first_kept(number + 1) >= stop:
                self._committed = self._delivered = stop
                yield batch
                return
            yield batch
            if self._jumps != jumps:
                raise _moved_error()
        self._committed = self._delivered = schedule.known_epoch_stop(start)  # The rest is skipped.

    def _whole_share(self, step: Step) -> Any:
        self._check_no_rank_is_empty(step.size)
        return step.batch

    def _steps(self, until: int | None) -> Iterator[Step]:
        schedule, start, stop = self._schedule, self._committed, self._stop_for(until)
        jumps, self._delivered = self._jumps, start

        def end() -> int:
            return schedule.known_epoch_stop(start) if stop == ENDLESS else stop

        for step in self._feed.steps(schedule, start, stop):
            self._committed = self._delivered = step.number + 1
            yield step
            if self._jumps != jumps:
                if schedule.order.skips.first_kept(step.number + 1) < end():
                    raise _moved_error()
                return
        if self._committed < end() <= schedule.order.skips.first_kept(self._committed):
            self._committed = self._delivered = end()

    def _check_is_kept(self, what: str, step: int) -> None:
        if step < self._order.earliest_step:
            raise ValueError(
                f"{what} lies before the state that this loader was given, which tells the order "
                f"only from step {self._order.earliest_step:,} on. Ask a loader with the data and "
                "a state of that time."
            )

    def _check_world(self) -> None:
        if not self._world_is_detected or process.is_worker:
            return
        if (now := lightning.detect_world()) == self._world:
            return
        if not lightning.starts_the_ranks():
            raise RuntimeError(
                f"This loader was made as {self._world}, but this process is now {now}, so it "
                "would read the wrong share of the data. Make the loader after "
                "init_process_group() and use it while the group lasts, or pass it world=."
            )
        self._serve(now)

    def _serve(self, world: World) -> None:
        self._world = world
        self._schedule = self._schedule.for_rank(world.rank, world.world_size)

    def _check_no_rank_is_empty(self, last_rows: int) -> None:
        ranks, micro, order = self._world.world_size, self._micro_batch_size, self._order
        if self._schedule.busy_ranks(last_rows) >= ranks:
            return
        if self._schedule.busy_ranks(order.global_batch_size) < ranks:
            which, rows = "A global batch", order.global_batch_size
            way_out = "Raise global_batch_size" + (" or lower micro_batch_size" if micro else "")
            way_out += " or micro_batches_per_round" * (self._per_round > 1)
        else:
            which, rows = "The epoch's last batch", last_rows
            way_out = "Pass last_batch='pad'" + " or last_batch='drop'" * (
                order.steps_per_epoch > 1
            )
        raise ValueError(
            f"{which} has {rows} rows{f' in micro-batches of {micro}' if micro else ''}, which "
            f"leaves some of the {ranks} ranks with none, and an ordinary loop would hang or fail "
            f"there. {way_out}, or use loader.steps(), which yields empty shares."
        )

    def _schedule_of(self, order: Order) -> Schedule:
        share = self._micro_batch_size, self._per_round, self._world.rank, self._world.world_size
        if self._data.stream is None:
            return Schedule(order, *share)
        return StreamSchedule(self._data.stream, order, *share)

    # For `Run`.

    def _read_epoch_without_filler(self) -> Iterator[Step]:
        """Yield the whole of the current epoch, without moving, padding or skipping."""
        epoch, index = self._schedule.place(self._committed)
        order, start = self._order, self._committed - index
        if order.kind == "stream":
            order = replace(
                order, course=replace(order.course, first_epoch=epoch), first_step=start
            )
        last_batch = "keep" if order.last_batch == "pad" else order.last_batch
        schedule = self._schedule_of(replace(order, last_batch=last_batch, skips=Skips()))
        return self._feed.steps(schedule, start, schedule.epoch_stop(start))

    def _read_first_micro_batch(self) -> Any:
        """Return the next step's first micro-batch, whichever rank it belongs to."""
        return self._feed.first_micro_batch(self._schedule, self._committed)


def _check_share(share: Any) -> None:
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ValueError(f"max_skipped_share={show(share)} is not a share. Pass one from 0 to 1.")


def _moved_error() -> RuntimeError:
    return RuntimeError(
        "set_epoch() or load_state_dict() moved the loader in the middle of a loop over it. "
        "Leave the loop and start another, which begins at the new position."
    )
