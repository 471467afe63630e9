"""The flags that no `state_dict` holds: which parameters are frozen, and which modules train.

A loop that unfreezes a layer in step 100 does not pass that step again after a resume at 150. So a
checkpoint records the flags that a loop's body has changed, and a resume sets them. The others stay
the script's to choose, as do those that it sets between two loops.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samerun.torch._state import TrainingState


class Flags:
    """Make it when the first loop starts."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._at_start = self._at_end = self._now()
        self._trains_in_eval_mode = False

    def begin_loop(self) -> None:
        self._at_start = self._at_start | dict(self._now().items() - self._at_end.items())

    def end_loop(self) -> None:
        self._at_end = self._now()

    def note_backward(self) -> None:
        self._trains_in_eval_mode = not self._state.model.training

    def changed(self) -> dict[str, bool]:
        # A model that has gone into eval mode since the last backward is only being validated.
        has_modes = self._state.model.training or self._trains_in_eval_mode
        kinds = ("requires_grad", "training") if has_modes else ("requires_grad",)
        now = {name: getattr(*at) for name, at in self._places().items() if at[1] in kinds}
        return {name: flag for name, flag in now.items() if flag != self._at_start.get(name, flag)}

    def restore(self, changed: Mapping[str, bool]) -> None:
        for name, (owner, attribute) in self._places().items():
            if name in changed:
                setattr(owner, attribute, changed[name])

    def _now(self) -> dict[str, bool]:
        return {name: getattr(*place) for name, place in self._places().items()}

    def _places(self) -> dict[str, tuple[Any, str]]:
        owners: dict[str, Mapping[str, Any]] = {
            "requires_grad": self._state.all_parameters(),
            "training": self._state.modules(),
        }
        return {
            f"{name}.{attribute}".removeprefix("."): (owner, attribute)
            for attribute, by_name in owners.items()
            for name, owner in by_name.items()
        }
