"""The flags that no `state_dict` holds: which parameters are frozen, and which modules train.

A loop that unfreezes a layer in step 100 does not pass that step again after a resume at 150. So a
checkpoint records the flags that a loop's body has changed, and a resume sets them. The others stay
the script's to choose. So do those that it sets between two loops, but a resumed script that does
not come to set them again gets a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from samerun.torch._state.training_state import TrainingState


class Flags:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._constructed = self._at_start = self._at_end = self._now()
        self._trains_in_eval_mode = False
        self._in_body: Mapping[str, bool] = {}  # a checkpoint's
        self._awaited: Mapping[str, bool] = {}  # a checkpoint's, until the script has set them

    def load(self, manifest: Mapping[str, Any]) -> None:
        self._in_body = manifest.get("flags", {})
        self._awaited = manifest.get("flags_between_loops", {})

    def record(self, *, is_loops_end: bool) -> dict[str, dict[str, bool]]:
        """Return the keys for a checkpoint's manifest."""
        between = {
            name: flag
            for name, flag in sorted(self._at_start.items() - self._constructed.items())
            # The next loop may well unfreeze what this one had frozen.
            if name.endswith("requires_grad") and (flag or not is_loops_end)
        }
        return {"flags": self._changed(), "flags_between_loops": between}

    def begin_loop(self) -> None:
        now = self._now()
        self._at_start = self._at_start | dict(now.items() - self._at_end.items())
        self._awaited = {n: flag for n, flag in self._awaited.items() if now.get(n, flag) != flag}

    def check_before_step(self) -> None:
        awaited, self._awaited = self._awaited, {}
        if lost := [f"{n} = {flag}" for n, flag in awaited.items() if n not in self._in_body]:
            more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
            warnings.warn(
                f"Before its checkpoint, this run set {lost[0]}{more} between two loops over "
                "steps(). The resumed script has not, so it trains other parameters. Unless you "
                "mean that, set them before every loop, as with `if epoch >= 1` in place of "
                "`if epoch == 1`, or inside the loop.",
                stacklevel=1,
            )

    def end_loop(self) -> None:
        self._at_end = self._now()

    def note_backward(self) -> None:
        self._trains_in_eval_mode = not self._state.model.training

    def _changed(self) -> dict[str, bool]:
        # A model that has gone into eval mode since the last backward is only being validated.
        has_modes = self._state.model.training or self._trains_in_eval_mode
        kinds = ("requires_grad", "training") if has_modes else ("requires_grad",)
        now = {name: getattr(*at) for name, at in self._places().items() if at[1] in kinds}
        return {name: flag for name, flag in now.items() if flag != self._at_start.get(name, flag)}

    def restore(self) -> None:
        for name, (owner, attribute) in self._places().items():
            if name in self._in_body:
                setattr(owner, attribute, self._in_body[name])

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
