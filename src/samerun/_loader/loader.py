"""`Loader`: a position in the run, and the batches from there on.

The position is one integer, the number of the next step. Everything else follows from it, so
prefetching never has to be undone and a resume reads nothing twice.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import tee
from typing import Any, Literal

from samerun._dataset.batches import Maker, NotByRowError, zip_columns
from samerun._dataset.dataset import Dataset
from samerun._dataset.generators import check_seed
from samerun._dataset.reader import Reader
from samerun._errors import check_callable, check_choice, check_int, show
from samerun._loader import process
from samerun._loader import state as states
from samerun._loader.job import Job, Piece, read_without_draws, run_job
from samerun._loader.output import Output, aligned, converter
from samerun._loader.pool import Pool
from samerun._loader.step import MicroBatch, Step, whole_batch
from samerun._order.schedule import LastBatch, Order, Schedule, Share
from samerun._order.seeds import micro_batch_seed, step_seed
from samerun._world import World


class Loader:
    """This rank's share of every global batch, in an order that ignores the number of ranks.

    Args:
        data: A `Dataset`, or anything that `Dataset` wraps.
        global_batch_size: Rows per step, on all ranks together. Changes results.
        micro_batch_size: Cuts the global batch into consecutive micro-batches, of which number m
            goes to rank m mod W. Without it, ranks take contiguous, near-equal slices. It leaves
            the global batches alone, but changes what `collate`, `map_batches` and `Run` compute.
        shuffle: Whether each epoch is a new uniform permutation. Changes results.
        seed: Keys the order and every random draw. Changes results.
        last_batch: What becomes of an epoch's short last batch: `"keep"` it short, `"pad"` it with
            repeats that `step.mask` marks, or `"drop"` it. Changes results.
        workers: Processes that load ahead; with 0 the calling thread loads. Changes speed only.
        collate: Turns a list of samples, never an empty one, into a batch.
        output: Converts arrays to `"numpy"` or `"torch"`. By default tensors stay tensors and the
            rest becomes NumPy.
        on_error: `"raise"` stops at a sample that fails, with a `SampleError`.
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
        shuffle: bool = False,
        seed: int = 0,
        last_batch: LastBatch = "keep",
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        output: Output | None = None,
        on_error: Literal["raise"] = "raise",
        world: World | None = None,
    ) -> None:
        data = Dataset(data)
        check_choice("shuffle", shuffle, (True, False))
        check_choice("last_batch", last_batch, ("keep", "pad", "drop"))
        check_choice("output", output, ("numpy", "torch", None))
        check_choice("on_error", on_error, ("raise",))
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
        self._workers = check_int("workers", workers, minimum=0)
        self._world = world or World.detect()
        self._world_is_detected = world is None
        self._schedule = self._schedule_of(self._order, micro_batch_size)
        self._fingerprint = data._node.fingerprint
        self._reader = Reader(data._node, data._batch_functions, collate)
        self._has_collate = collate is not None
        maker: Maker = "map_batches" if data._batch_functions else "default"
        self._maker: Maker = "collate" if self._has_collate else maker
        self._convert = converter(output)
        self._pool: Pool | None = None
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
        [step] = self._read_steps(self._schedule, number, number + 1)
        return step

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
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pool": None}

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
        for number, batch in enumerate(self._read_batches(start, stop), start + 1):
            self._delivered = number
            if number == stop:
                self._committed = stop
            yield batch
            if self._jumps != jumps and number < stop:
                raise _moved_error()

    def _steps(self, until: int | None) -> Iterator[Step]:
        stop = self._stop_for(until)
        jumps, self._delivered = self._jumps, self._committed
        for step in self._read_steps(self._schedule, self._committed, stop):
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

    # Reading. None of this looks at the position.

    def _schedule_of(self, order: Order, micro_batch_size: int | None) -> Schedule:
        rank, ranks = self._world.rank, self._world.world_size
        return Schedule(order, micro_batch_size=micro_batch_size, rank=rank, world_size=ranks)

    def _read_batches(self, start: int, stop: int) -> Iterator[Any]:
        shares = self._schedule.shares(start, stop)
        batches: Iterator[Any]
        if self._reader.direct is not None and not self._workers:
            direct = self._reader.direct
            batches = (direct(share.ids) for share in shares)
        elif not self._workers and not self._reader.sees_batches:
            batches = map(self._read_share, shares)
        else:
            batches = (
                whole_batch(pieces, [c.stop - c.start for c in share.layout.cuts], self._maker)
                for share, pieces in self._read(shares, by_micro_batch=self._reader.sees_batches)
            )
        return batches if self._convert is None else map(self._convert, batches)

    def _read_share(self, share: Share) -> Any:
        batch = read_without_draws(self._reader, share.ids, self._order.seed, share.epoch)
        return run_job(self._reader, self._job(share, False))[0] if batch is None else batch

    def _read_steps(self, schedule: Schedule, start: int, stop: int) -> Iterator[Step]:
        for share, pieces in self._read(schedule.shares(start, stop), by_micro_batch=True):
            if self._convert is not None:
                pieces = [self._convert(piece) for piece in pieces]
            size, slots, cuts = share.layout
            key = self._order.seed, share.epoch, share.number % len(self)
            ids, mask = share.ids.copy(), slots < size
            yield Step(
                number=share.number,
                epoch=share.epoch,
                seed=step_seed(*key),
                size=size,
                ids=ids,
                slots=slots.copy(),
                mask=mask,
                micro_batches=[
                    MicroBatch(
                        index=index,
                        seed=micro_batch_seed(*key, index),
                        batch=aligned(piece) if schedule.micro_batch_size else piece,
                        ids=ids[first:last],
                        mask=mask[first:last],
                    )
                    for (index, first, last), piece in zip(cuts, pieces, strict=False)
                ],
                _empty=_without_rows(pieces[0]) if pieces and not cuts else None,
                _maker=self._maker,
            )

    def _read_epoch_without_filler(self) -> Iterator[Step]:
        """Yield the whole of the current epoch, without moving and without padding."""
        order = self._order
        if order.last_batch == "pad":
            order = replace(order, last_batch="keep")
        schedule = self._schedule_of(order, self._schedule.micro_batch_size)
        return self._read_steps(schedule, self.epoch * len(self), self._stop_for(None))

    def _read_first_micro_batch(self) -> Any:
        """Return the next step's first micro-batch, whichever rank it belongs to."""
        [[batch]] = self._run([self._first_rows(self._committed, self._schedule.micro_batch_size)])
        return batch

    def _read(
        self, shares: Iterator[Share], *, by_micro_batch: bool
    ) -> Iterator[tuple[Share, list[Any]]]:
        shares, ahead = tee(shares)
        results = self._run(self._job(share, by_micro_batch) for share in ahead)
        return zip(shares, results, strict=True)

    def _run(self, jobs: Iterable[Job]) -> Iterator[list[Any]]:
        if not self._workers or process.is_worker:
            return (run_job(self._reader, job) for job in jobs)
        if self._pool is None or not self._pool.is_open:
            self._pool = Pool(self._reader, self._workers)
        return self._pool.run(jobs)

    def _job(self, share: Share, by_micro_batch: bool) -> Job:
        cuts = share.layout.cuts
        if not cuts and not self._has_collate:
            return self._first_rows(share.number, 1)  # shows what an empty batch looks like
        if by_micro_batch:
            pieces = tuple(Piece(a, b, self._batch_seed(share.number, m)) for m, a, b in cuts)
        else:
            pieces = (Piece(0, len(share.ids), None),)
        return Job(self._order.seed, share.epoch, share.ids, pieces)

    def _first_rows(self, number: int, count: int | None) -> Job:
        ids = self._schedule.first_ids(number, count or 1)
        piece = Piece(0, len(ids), self._batch_seed(number, 0))
        return Job(self._order.seed, number // len(self), ids, (piece,))

    def _batch_seed(self, number: int, micro_index: int) -> int | None:
        if self._schedule.micro_batch_size is None or not self._reader.sees_batches:
            return None
        return micro_batch_seed(self._order.seed, *divmod(number, len(self)), micro_index)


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


def _without_rows(batch: Any) -> Any:
    try:
        return zip_columns(lambda columns: columns[0][:0], [batch], [1])
    except NotByRowError:
        return None


def _moved_error() -> RuntimeError:
    return RuntimeError(
        "set_epoch() or load_state_dict() moved the loader in the middle of a loop over it. "
        "Leave the loop and start another, which begins at the new position."
    )
