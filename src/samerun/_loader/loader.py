"""`Loader`: a position in the run, and the batches from there on.

The position is one integer, the number of the next step. Everything else follows from it, so
prefetching never has to be undone and a resume reads nothing twice.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from samerun._dataset.dataset import Dataset
from samerun._errors import check_callable, check_choice, check_int, show
from samerun._loader import state as states
from samerun._loader.feed import Feed
from samerun._loader.output import Output, converter
from samerun._loader.step import Step
from samerun._order.lanes import Blocks
from samerun._order.schedule import LastBatch, Order, Schedule, Shuffle
from samerun._samples.generators import check_seed
from samerun._workers import process
from samerun._world import World


class Loader:
    """This rank's share of every global batch, in an order that ignores the number of ranks.

    Args:
        data: A `Dataset`, or anything that `Dataset` wraps.
        global_batch_size: Rows per step, on all ranks together. Changes results.
        micro_batch_size: Cuts the global batch into consecutive micro-batches, of which number m
            goes to rank m mod W. Without it, ranks take contiguous, near-equal slices. It leaves
            the global batches alone, but changes what `collate`, `map_batches` and `Run` compute.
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
        shuffle: Shuffle = False,
        seed: int = 0,
        last_batch: LastBatch = "keep",
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        output: Output | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped_share: float = 0.05,
        world: World | None = None,
    ) -> None:
        data = Dataset(data)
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
        self._order = Order(
            length=len(data),
            global_batch_size=check_int("global_batch_size", global_batch_size, minimum=1),
            shuffle=shuffle,
            seed=check_seed(seed),
            last_batch=last_batch,
        )
        _check_sizes(self._order, micro_batch_size)
        if shuffle == "blocks":
            blocks = Blocks(data._node.cuts(), self._order.global_batch_size, micro_batch_size)
            self._order = replace(self._order, blocks=blocks)
        self._world = world or World.detect()
        self._world_is_detected = world is None
        self._schedule = self._schedule_of(self._order, micro_batch_size)
        self._fingerprint = data._node.fingerprint
        self._feed = Feed(
            data,
            self._schedule,
            workers=check_int("workers", workers, minimum=0),
            collate=collate,
            convert=converter(output),
            max_skipped_share=max_skipped_share if on_error == "skip" else None,
        )
        self._committed = 0  # where the next pass starts
        self._delivered = 0  # the step after the last one handed out
        self._jumps = 0
        self._warned_of_restart = False

    def __len__(self) -> int:
        """Return the steps in an epoch, which are the same on every rank."""
        return self._order.steps_per_epoch

    @property
    def epoch(self) -> int:
        """The epoch of the committed position."""
        return self._committed // len(self)

    @property
    def world(self) -> World:
        """Which rank of how many this loader serves."""
        return self._world

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's batches from the committed position to the end of its epoch.

        Only the epoch's last batch commits, so a pass that is left early starts over.
        """
        self._check_world()
        self._check_no_rank_is_empty()
        return self._batches()

    def steps(self, until: int | None = None) -> Iterator[Step]:
        """Yield steps from the committed position, across epochs, committing each.

        `until` is the first step not to yield; by default, the end of this epoch.
        """
        self._check_world()
        return self._steps(None if until is None else self._stop_for(until))

    def step(self, number: int) -> Step:
        """Return any step, without moving."""
        number = check_int("The step number", number, minimum=0)
        self._check_world()
        return self._feed.peek(self._schedule, number)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The current one changes nothing, so a resume holds."""
        if (epoch := check_int("epoch", epoch, minimum=0)) != self.epoch:
            self._jump(epoch * len(self))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as JSON that all ranks agree on."""
        return self._state_at(self._delivered)

    def load_state_dict(
        self, state: Mapping[str, Any], *, on_change: Literal["raise"] = "raise"
    ) -> None:
        """Continue from a state that any rank saved, on any number of ranks and workers.

        Raises:
            ResumeError: The state is damaged or newer, or the data or an order option differs.
        """
        check_choice("on_change", on_change, ("raise",))
        self._jump(states.decode(state, self._order, self._fingerprint))

    def close(self) -> None:
        """End the workers now rather than with the loader. They start again when needed."""
        self._feed.close()

    # The position.

    def _state_at(self, step: int) -> dict[str, Any]:
        return states.encode(self._order, self._fingerprint, step)

    def _jump(self, step: int) -> None:
        self._committed = self._delivered = step
        self._jumps += 1

    def _stop_for(self, until: int | None) -> int:
        if until is None:
            return (self.epoch + 1) * len(self)
        return check_int("until", until, minimum=0)

    def _batches(self) -> Iterator[Any]:
        start, stop, jumps = self._committed, self._stop_for(None), self._jumps
        if self._order.shuffle and self._delivered > start + 1 and not self._warned_of_restart:
            self._warned_of_restart = True
            warnings.warn(
                f"The last pass over this loader was left after {self._delivered - start} steps, "
                "and this one starts over with the same batches. To go on from where a loop "
                "stopped, use `for step in loader.steps(until=...)`.",
                stacklevel=2,
            )
        self._delivered = start
        for number, batch in enumerate(self._feed.batches(self._schedule, start, stop), start + 1):
            self._delivered = number
            if number == stop:
                self._committed = stop
            yield batch
            if self._jumps != jumps and number < stop:
                raise _moved_error()

    def _steps(self, until: int | None) -> Iterator[Step]:
        stop = self._stop_for(until)
        jumps, self._delivered = self._jumps, self._committed
        for step in self._feed.steps(self._schedule, self._committed, stop):
            self._committed = self._delivered = step.number + 1
            yield step
            if self._jumps != jumps and step.number + 1 < stop:
                raise _moved_error()

    def _check_world(self) -> None:
        if not self._world_is_detected or process.is_worker:
            return
        if (now := World.detect()) != self._world:
            raise RuntimeError(
                f"This loader was made as {self._world}, but this process is now {now}, so it "
                "would read the wrong share of the data. Make the loader after "
                "init_process_group() and use it while the group lasts, or pass it world=."
            )

    def _check_no_rank_is_empty(self) -> None:
        ranks, micro = self._world.world_size, self._schedule.micro_batch_size
        if self._schedule.micro_batch_count(len(self) - 1) >= ranks:
            return
        full_size = self._order.global_batch_size
        if -(-full_size // (micro or 1)) < ranks:
            which, rows = "A global batch", full_size
            way_out = "Raise global_batch_size" + (" or lower micro_batch_size" if micro else "")
        else:
            which, rows = "The epoch's last batch", self._order.real_rows(len(self) - 1)
            way_out = "Pass last_batch='pad'" + (" or last_batch='drop'" if len(self) > 1 else "")
        raise ValueError(
            f"{which} has {rows} rows{f' in micro-batches of {micro}' if micro else ''}, which "
            f"leaves some of the {ranks} ranks with none, and an ordinary loop would hang or fail "
            f"there. {way_out}, or use loader.steps(), which yields empty shares."
        )

    def _schedule_of(self, order: Order, micro_batch_size: int | None) -> Schedule:
        rank, ranks = self._world.rank, self._world.world_size
        return Schedule(order, micro_batch_size=micro_batch_size, rank=rank, world_size=ranks)

    # For `Run`.

    def _read_epoch_without_filler(self) -> Iterator[Step]:
        """Yield the whole of the current epoch, without moving and without padding."""
        order = self._order
        if order.last_batch == "pad":
            order = replace(order, last_batch="keep")
        schedule = self._schedule_of(order, self._schedule.micro_batch_size)
        return self._feed.steps(schedule, self.epoch * len(self), self._stop_for(None))

    def _read_first_micro_batch(self) -> Any:
        """Return the next step's first micro-batch, whichever rank it belongs to."""
        return self._feed.first_micro_batch(self._schedule, self._committed)


def _check_share(share: Any) -> None:
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ValueError(f"max_skipped_share={show(share)} is not a share. Pass one from 0 to 1.")


def _check_sizes(order: Order, micro_batch_size: int | None) -> None:
    if order.length == 0:
        raise ValueError("The data set is empty: it has 0 samples. Pass one with at least one.")
    if order.global_batch_size >= 2**63:
        raise ValueError(
            f"global_batch_size={order.global_batch_size} is too large. Pass a number below 2**63."
        )
    if order.steps_per_epoch == 0:
        raise ValueError(
            f"last_batch='drop' leaves no step: the data set has {order.length:,} samples, fewer "
            f"than global_batch_size={order.global_batch_size}. Lower it, or pass 'keep' or 'pad'."
        )
    if micro_batch_size is not None and micro_batch_size > order.global_batch_size:
        raise ValueError(
            f"micro_batch_size={micro_batch_size} is larger than global_batch_size="
            f"{order.global_batch_size}. A micro-batch is a part of the global batch: lower it."
        )


def _moved_error() -> RuntimeError:
    return RuntimeError(
        "set_epoch() or load_state_dict() moved the loader in the middle of a loop over it. "
        "Leave the loop and start another, which begins at the new position."
    )
