"""The checks for what a script changes behind the run's back, which a resume would not repeat."""

from __future__ import annotations

import warnings

from samerun._run_folder.manifest import Conditions
from samerun.torch._checkpoints.conditions import ConditionsWatch
from samerun.torch._loop.unfinished import UnfinishedStepWatch
from samerun.torch._state.flags import Flags
from samerun.torch._state.layout import Layout
from samerun.torch._state.settings import SettingsWatch


class Watches:
    """Make them before a checkpoint is loaded, since they note the state that the script built."""

    def __init__(self, layout: Layout, conditions: Conditions) -> None:
        self.conditions = ConditionsWatch(conditions)
        self.settings = SettingsWatch(layout.state)
        self.unfinished = UnfinishedStepWatch(layout.state)
        self.flags = Flags(layout.state)
        self._layout = layout
        self._digests_after_loop: dict[str, str] | None = None

    def note_state_after_loop(self) -> None:
        if self._layout.topology.comm.rank == 0:
            self._digests_after_loop = self._layout.state_digests()

    def warn_of_changes_between_loops(self) -> None:
        before, self._digests_after_loop = self._digests_after_loop, None
        if before is None:
            return
        now = self._layout.state_digests()
        if changed := [name for name in now if now[name] != before[name]]:
            warnings.warn(
                f"Code between two loops over steps() changed {' and '.join(changed)}. A resumed "
                "run would skip that change or repeat it. Make it inside the loop instead, as in "
                "`if (step.number + 1) % len(loader) == 0: scheduler.step()`.",
                stacklevel=4,  # the user's `for`
            )
