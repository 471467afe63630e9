"""The flags that no `state_dict` holds: `requires_grad` of parameters, and `training` of modules.

A loop that unfreezes a layer in step 100 does not pass that step again after a resume at 150. So a
checkpoint records the flags that a loop's body has changed, and a resume sets them. A resume leaves
all other flags to the script, even flags set between two loops. If the resumed script does not set
such a flag again, it gets a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from samerun.torch._state.training_state import TrainingState


class Flags:
    """Follows the flags through a run. A flag is named as in `head.weight.requires_grad`."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._at_construction = self._after_last_loop = self._values()
        self._set_by_script = self._at_construction  # The flags without the changes in loop bodies.
        self._trains_in_eval_mode = self._is_restored = False
        self._saved_in_body: Mapping[str, bool] = {}
        self._still_to_set: Mapping[str, bool] = {}  # What the saved run had set between loops.

    def changes(self, *, is_loops_end: bool) -> tuple[dict[str, bool], dict[str, bool]]:
        """Return the flags that were changed in a loop's body, and those changed between loops."""
        # A model that has gone into eval mode since the last backward is only being validated.
        with_modes = self._state.model.training or self._trains_in_eval_mode
        in_body = {
            name: flag
            for name, flag in self._values().items()
            if flag != self._set_by_script.get(name, flag)
            and (with_modes or name.endswith("requires_grad"))
        }
        between_loops = {
            name: flag
            for name, flag in sorted(self._set_by_script.items() - self._at_construction.items())
            # The next loop may well unfreeze what this one had frozen.
            if name.endswith("requires_grad") and (flag or not is_loops_end)
        }
        if not self._is_restored:  # Before the first loop, the checkpoint's flags still wait.
            return {**in_body, **self._saved_in_body}, {**between_loops, **self._still_to_set}
        return in_body, between_loops

    def resume(self, in_body: Mapping[str, bool], between_loops: Mapping[str, bool]) -> None:
        """Store the result of `changes` that a checkpoint holds, for `restore` to apply."""
        self._saved_in_body, self._still_to_set = in_body, between_loops

    def restore(self) -> None:
        """Set the flags that a loop's body had changed before the checkpoint."""
        self._is_restored = True
        for name, (owner, attribute) in self._attributes().items():
            if name in self._saved_in_body:
                setattr(owner, attribute, self._saved_in_body[name])

    def begin_loop(self) -> None:
        now = self._values()
        changed = dict(now.items() - self._after_last_loop.items())
        self._set_by_script = self._set_by_script | changed
        self._still_to_set = {
            name: flag for name, flag in self._still_to_set.items() if now.get(name, flag) != flag
        }

    def check_before_step(self) -> None:
        """Warn, once, of flags that the resumed script has not set as the saved run had."""
        unset, self._still_to_set = self._still_to_set, {}
        lost = [f"{n} = {flag}" for n, flag in unset.items() if n not in self._saved_in_body]
        if lost:
            more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
            warnings.warn(
                f"Before its checkpoint, this run set {lost[0]}{more} between two loops over "
                "steps(). The resumed script has not, so it trains other parameters. Unless you "
                "mean that, set them before every loop, as with `if epoch >= 1` in place of "
                "`if epoch == 1`, or inside the loop.",
                stacklevel=1,
            )

    def note_backward(self) -> None:
        self._trains_in_eval_mode = not self._state.model.training

    def end_loop(self) -> None:
        self._after_last_loop = self._values()

    def _values(self) -> dict[str, bool]:
        return {name: getattr(owner, key) for name, (owner, key) in self._attributes().items()}

    def _attributes(self) -> dict[str, tuple[object, str]]:
        """Return the object that has each flag, and the flag's attribute on it."""
        owners: dict[str, Mapping[str, object]] = {
            "requires_grad": self._state.all_parameters(),
            "training": self._state.modules(),
        }
        return {
            f"{name}.{attribute}".removeprefix("."): (owner, attribute)
            for attribute, by_name in owners.items()
            for name, owner in by_name.items()
        }
