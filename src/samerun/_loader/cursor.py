"""A loader's position, and the rules by which it moves. No other code writes it.

The position is the number of the next step. Everything else follows from that number, so reading
ahead never has to be undone, and a resume reads nothing twice. The cursor reads no data itself.

It keeps two numbers. `delivered` is the step after the last one handed out, and is what a state
saves. `committed` is where the next loop starts. They differ only after a part of a `for batch`
loop, which commits at the end of an epoch so that a loop that is left early starts over.

    loop                 reads and moves together   moves when told, if a framework reads ahead
    commits each epoch   `epoch_pass`               `epoch_pass_ahead`, with `deliver`
    commits each step    `step_pass`                `step_pass_ahead`, with `consume`
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

from samerun._errors import check_int
from samerun._loader.state import LoaderState, encode
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS, Schedule

T = TypeVar("T")

Read = Callable[[Schedule, int, int], Iterator[T]]
"""Yields one item for each step in `schedule.numbers(start, stop)`."""


class Cursor:
    """A position among the steps of a schedule. Other code only reads the counters."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.committed = self.delivered = 0
        self.jumps = 0  # calls of `jump`; a loop notes the count at its start, to check it later
        self._has_warned_of_restart = False

    @property
    def epoch(self) -> int:
        return self.schedule.locate(self.committed)[0]

    def state_at(self, step: int) -> LoaderState:
        """Return the state from which `step` is the next one."""
        return encode(self.schedule.order, step, *self.schedule.locate(step))

    def stop_for(self, until: int | None) -> int:
        """Return the first step that `steps(until)` would not yield."""
        if until is None:
            return self.schedule.epoch_stop(self.committed)
        return check_int("until", until, minimum=0)

    def jump(self, step: int) -> None:
        """Go to any step. A loop that is under way cannot continue after that."""
        self._commit(step)
        self.jumps += 1

    def check_unmoved(self, jumps: int) -> None:
        """Raise if there has been a jump since a loop noted `jumps`."""
        if self.jumps != jumps:
            raise RuntimeError(
                "set_epoch() or load_state_dict() moved the loader in the middle of a loop over "
                "it. Leave the loop and start another, which begins at the new position."
            )

    def advance_to(self, stop: int) -> None:
        """Commit the end of a loop that has been read through. Its last steps may be skipped."""
        self._commit(max(stop, self.committed))

    def _commit(self, step: int) -> None:
        self.committed = self.delivered = step

    # Loops that commit at the end of an epoch.

    def epoch_pass(self, read: Read[T]) -> Iterator[T]:
        """Yield the rest of the epoch, and commit just before its last item is handed out."""
        schedule, start, jumps = self.schedule, self.committed, self.jumps
        order, taken = schedule.order, self.delivered - start  # Taking one step is only a peek.
        if (order.shuffle or order.mixture) and taken > 1 and not self._has_warned_of_restart:
            self._has_warned_of_restart = True
            warnings.warn(
                f"The last pass over this loader was left after {taken} steps, and this one "
                "starts over with the same batches. To go on from where a loop stopped, use "
                "`for step in loader.steps(until=...)`.",
                stacklevel=2,
            )
        self.delivered, stop = start, schedule.epoch_stop(start)
        is_stream, first_kept = order.kind == "stream", order.skips.first_kept
        items, has_skips = read(schedule, start, stop), bool(order.skips.pairs)
        for number, item in zip(schedule.numbers(start, stop), items, strict=False):
            self.delivered = after = number + 1
            after = first_kept(after) if has_skips else after
            # `deliver` decides, but is called only where it may commit, since this loop is hot.
            if (is_stream or after >= stop) and self.deliver(number):
                yield item
                return
            yield item
            if self.jumps != jumps:
                self.check_unmoved(jumps)
        self._commit(schedule.known_epoch_stop(start))  # The rest of the epoch is skipped.

    def epoch_pass_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Yield the rest of the epoch's `steps`, for a caller that calls `deliver` on each."""
        start, jumps, step = self.committed, self.jumps, None
        self.delivered = start
        for step in steps:
            yield step
        # If the epoch ended in skipped steps, no `deliver` may have seen its end. Nor is one still
        # to come, since the caller must not read ahead of a stream.
        if (step is None or self.schedule.order.kind == "stream") and self.jumps == jumps:
            self.advance_to(self.schedule.known_epoch_stop(start))

    def deliver(self, number: int) -> bool:
        """Note that a step is handed out. If it is its epoch's last, commit and return True."""
        self.delivered, stop = number + 1, self.schedule.known_epoch_stop(number)
        is_last = self.schedule.order.skips.first_kept(number + 1) >= stop
        if is_last:
            self._commit(stop)
        return is_last

    # Loops that commit each step.

    def step_pass(self, read: Read[Step], until: int | None) -> Iterator[Step]:
        """Yield the steps before `until`, and commit each just before it is handed out."""
        schedule, start, jumps = self.schedule, self.committed, self.jumps
        self.delivered, stop = start, self.stop_for(until)

        def end() -> int:  # The end of a stream's epoch becomes known during the loop.
            return schedule.known_epoch_stop(start) if stop == ENDLESS else stop

        for step in read(schedule, start, stop):
            self.committed = self.delivered = step.number + 1
            yield step
            if self.jumps != jumps:
                if schedule.order.skips.first_kept(step.number + 1) >= end():
                    return  # A jump after the last step does no harm.
                self.check_unmoved(jumps)
        if self.committed < end() <= schedule.order.skips.first_kept(self.committed):
            self._commit(end())  # The remaining steps are skipped.

    def step_pass_ahead(self, steps: Iterator[Step], until: int | None) -> Iterator[Step]:
        """Yield the `steps` before `until`, for a caller that calls `consume` for each."""
        jumps, step = self.jumps, None
        for step in steps:
            self.check_unmoved(jumps)
            yield step
        if step is None:  # All are skipped, so move past them as an empty `step_pass` does.
            yield from self.step_pass(lambda *_: iter(()), until)

    def consume(self) -> None:
        """Commit the next step that is not skipped, once training has taken it."""
        self.deliver(self.schedule.order.skips.first_kept(self.committed))
        self._commit(self.delivered)
