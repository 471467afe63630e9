"""Comparing the steps that a resume computes again with their lines in the journal.

After a kill, the journal is ahead of the checkpoint. If those steps now come out otherwise, some
state has not been saved, or some kernel is not deterministic. The first difference is warned of.
"""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Sequence

from samerun._journal import StepLine


class ReplayCheck:
    """`lines` are the steps that the resume has dropped from the journal."""

    def __init__(self, lines: Sequence[StepLine] = ()) -> None:
        self._lines = deque(lines)
        if not all(math.isfinite(line.loss) for line in lines):
            self.cancel()  # A run that diverged is resumed in order to come out otherwise.

    def cancel(self) -> None:
        """Compare no more steps, because they are expected to differ."""
        self._lines.clear()

    def check(self, now: StepLine) -> None:
        """Compare a new step line with the next dropped one."""
        if not self._lines:
            return
        then = self._lines.popleft()
        if (then.data, then.loss, then.gradient) == (now.data, now.loss, now.gradient):
            return
        self.cancel()
        if (then.step, then.samples) != (now.step, now.samples):  # as after a change of skip_steps
            return
        if then.data != now.data:
            what, cause = "batch", "a file has changed, or a transform has a generator of its own"
        else:
            what = "loss" if then.loss != now.loss else "gradient"
            cause = (
                "some state is not in the checkpoint, such as a counter or a generator of your "
                "own: pass it in extras, or derive it from step.number. Or a kernel does not "
                "repeat its results"
            )
        warnings.warn(
            f"Step {now.step} has another {what} than it had before the restart, so this run no "
            f"longer has an unbroken run's bits. Unless you have changed the script, {cause}.",
            stacklevel=1,
        )
