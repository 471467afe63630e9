"""A loader's position, and the rules by which it moves. No other code writes it.

The position is the number of the next step. Everything else follows from that number, so reading
ahead never has to be undone, and a resume reads nothing twice. The cursor reads no data itself.

It keeps two numbers. `delivered` is the step after the last one handed out, and is what a state
saves. `committed` is where the next loop starts. They differ only after a part of a `for batch`
loop, which commits at the end of an epoch so that a loop that is left early starts over.

    loop                 reads and moves together   moves when told, if a framework reads ahead
    commits each epoch   `epoch_pass`               `begin_pass`, `deliver`
    commits each step    `step_pass`                `consume`, `pass_skipped`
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
    """A position among the steps of a schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._committed = self._delivered = 0
        self._jumps = 0
        self._has_warned_of_restart = False

    @property
    def committed(self) -> int:
        """The step at which the next loop starts."""
        return self._committed

    @property
    def delivered(self) -> int:
        """The step after the last one that was handed out."""
        return self._delivered

    @property
    def jumps(self) -> int:
        """How often `jump` has been called. A loop notes it at its start, for `check_unmoved`."""
        return self._jumps

    @property
    def epoch(self) -> int:
        """The epoch of the committed step."""
        return self.schedule.locate(self._committed)[0]

    def state_at(self, step: int) -> LoaderState:
        """Return the state from which `step` is the next one."""
        return encode(self.schedule.order, step, *self.schedule.locate(step))

    def stop_for(self, until: int | None) -> int:
        """Return the first step that `steps(until)` would not yield."""
        if until is None:
            return self.schedule.epoch_stop(self._committed)
        return check_int("until", until, minimum=0)

    def jump(self, step: int) -> None:
        """Go to any step. A loop that is under way cannot continue after that."""
        self._commit(step)
        self._jumps += 1

    def check_unmoved(self, jumps: int) -> None:
        """Raise if there has been a jump since a loop noted `jumps`."""
        if self._jumps != jumps:
            raise RuntimeError(
                "set_epoch() or load_state_dict() moved the loader in the middle of a loop over "
                "it. Leave the loop and start another, which begins at the new position."
            )

    # Loops that commit at the end of an epoch.

    def epoch_pass(self, read: Read[T]) -> Iterator[T]:
        """Yield the rest of the epoch, and commit just before its last item is handed out."""
        schedule, start, jumps = self.schedule, self._committed, self._jumps
        self._warn_of_restart()
        self.begin_pass()
        stop, is_stream = schedule.epoch_stop(start), schedule.order.kind == "stream"
        first_kept = schedule.order.skips.first_kept
        items = read(schedule, start, stop)
        for number, item in zip(schedule.numbers(start, stop), items, strict=False):
            # `deliver` decides, but is called only where it may commit, since this loop is hot.
            if is_stream or first_kept(number + 1) >= stop:
                is_last = self.deliver(number)
            else:
                self._delivered, is_last = number + 1, False
            yield item
            if is_last:
                return
            if self._jumps != jumps:
                self.check_unmoved(jumps)
        self._commit(schedule.known_epoch_stop(start))  # The rest of the epoch is skipped.

    def begin_pass(self) -> None:
        """Forget the steps that an unfinished loop has delivered."""
        self._delivered = self._committed

    def deliver(self, number: int) -> bool:
        """Note that a step is handed out. If it is its epoch's last, commit and return True."""
        stop = self.schedule.known_epoch_stop(number)
        is_last = self.schedule.order.skips.first_kept(number + 1) >= stop
        if is_last:
            self._commit(stop)
        else:
            self._delivered = number + 1
        return is_last

    # Loops that commit each step.

    def step_pass(self, read: Read[Step], until: int | None) -> Iterator[Step]:
        """Yield the steps before `until`, and commit each just before it is handed out."""
        schedule, start, jumps = self.schedule, self._committed, self._jumps
        stop = self.stop_for(until)
        self.begin_pass()
        for step in read(schedule, start, stop):
            self._commit(step.number + 1)
            yield step
            if self._jumps != jumps:
                following = schedule.order.skips.first_kept(step.number + 1)
                if following >= _end(schedule, start, stop):
                    return  # A jump after the last step does no harm.
                self.check_unmoved(jumps)
        self._commit_if_skipped_until(_end(schedule, start, stop))

    def consume(self) -> None:
        """Commit the next step that is not skipped, once training has taken it."""
        self.deliver(self.schedule.order.skips.first_kept(self._committed))
        self._commit(self._delivered)

    def pass_skipped(self, until: int | None) -> None:
        """Move as `steps(until)` does when all of its steps are skipped."""
        self.begin_pass()
        self._commit_if_skipped_until(_end(self.schedule, self._committed, self.stop_for(until)))

    def advance_to(self, stop: int) -> None:
        """Commit the end of a loop that has been read through. Its last steps may be skipped."""
        self._commit(max(stop, self._committed))

    def _commit(self, step: int) -> None:
        self._committed = self._delivered = step

    def _commit_if_skipped_until(self, stop: int) -> None:
        if self._committed < stop <= self.schedule.order.skips.first_kept(self._committed):
            self._commit(stop)

    def _warn_of_restart(self) -> None:
        """Warn once if a shuffled loop starts over, unless the last one only took a peek."""
        order, taken = self.schedule.order, self._delivered - self._committed
        if (order.shuffle or order.mixture) and taken > 1 and not self._has_warned_of_restart:
            self._has_warned_of_restart = True
            warnings.warn(
                f"The last pass over this loader was left after {taken} steps, and this one "
                "starts over with the same batches. To go on from where a loop stopped, use "
                "`for step in loader.steps(until=...)`.",
                stacklevel=3,
            )


def _end(schedule: Schedule, start: int, stop: int) -> int:
    """Return `stop`, or for a loop over an epoch of a stream that epoch's end, once it is known."""
    return schedule.known_epoch_stop(start) if stop == ENDLESS else stop
