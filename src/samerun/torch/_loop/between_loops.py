"""The code that a script runs between two loops over the steps, such as an epoch's validation.

A resumed script passes through its earlier loops again, which take no step, and through the code
between them, which now sees a later model. The script is then *catching up*, and its calls of
`save` and `stop` are skipped. If it has ever made such a call outside a loop, what that code does
to a tracker, a scheduler or a learning rate is undone too. Any change that stays gets a warning.

A checkpoint that was saved between loops holds some changes of the code that the resumed script
runs last. It lists those *parts* of the state, by the names in `TrainingState.named_parts`.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from samerun._notices import notify
from samerun._run_folder.manifest import SteeringFacts
from samerun.torch._loop.steering import Steering
from samerun.torch._state.layout import Layout
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import overwrite


class BetweenLoops:
    def __init__(self, layout: Layout, steering: Steering) -> None:
        self._layout, self._comm, self._steering = layout, layout.topology.comm, steering
        parts = {f"extras[{name!r}]": extra for name, extra in layout.state.extras.items()}
        parts["the optimizer"] = layout.state.optimizer
        self._parts = {name: part for name, part in parts.items() if not isinstance(part, Module)}
        self._saves_outside_loops = False  # Whether the script ever has, by `save` or `stop`.
        self.is_catching_up = False
        """Whether the latest loop's end lies before the step at which the run has resumed."""
        self._has_until = True  # of the latest loop
        self._already_changed: list[str] = []  # in the checkpoint, by the code after its loop
        self._digests_in_checkpoint: dict[str, str] = {}
        self._to_restore: dict[str, Any] = {}
        self._digests_after_loop: dict[str, str] = {}  # on rank 0
        self.saves_first = False
        """Whether this loop must begin by replacing the checkpoint from the last one's end."""

    def resume(self, saved: SteeringFacts) -> None:
        """Call this once every rank has the checkpoint's state."""
        if "changed_between_loops" in saved:
            self._saves_outside_loops = True
            self._already_changed = saved["changed_between_loops"]
            self._digests_in_checkpoint = {
                name: digests.of_value(_settings_of(part))
                for name, part in self._parts.items()
                if isinstance(part, Optimizer)
            }

    def add_to(self, facts: SteeringFacts) -> None:
        if self._saves_outside_loops:
            facts["changed_between_loops"] = sorted({*self._already_changed, *self._changed()})

    def begin_loop(self, position: int, stop: int, *, has_until: bool) -> None:
        """Undo or report the changes since the last loop, and note what to undo after this one."""
        self._undo()
        changed, self._digests_after_loop = self._changed(), {}
        if changed:
            warnings.warn(
                f"Code between two loops over steps() changed {' and '.join(changed)}. A resumed "
                "run would skip that change or repeat it. Make it inside the loop instead, as in "
                "`if (step.number + 1) % len(loader) == 0: scheduler.step()`.",
                stacklevel=4,  # the user's `for`
            )
        # A script whose loops have no `until` does not repeat the code between them after a resume.
        self.saves_first = self._saves_outside_loops and not (has_until or self._has_until)
        self._has_until, self.is_catching_up = has_until, stop < position
        if stop > position:
            if self._to_restore and self._steering.has_stop_at(position) and self._comm.is_keeper:
                warnings.warn(
                    f"run.stop() ended this run between two loops, at step {position}. The resumed "
                    "script has not called it again, so the run goes on. A tracker counts that "
                    "validation twice, so compare its count by `>=`, and not by `==`.",
                    stacklevel=4,
                )
            self._already_changed = []
        undoes_all = self._saves_outside_loops and self.is_catching_up
        to_undo = self._parts if undoes_all else self._already_changed
        states = {name: _state_of(self._parts[name]) for name in to_undo if name in self._parts}
        self._to_restore = copy.deepcopy(states)

    def end_loop(self) -> None:
        if self._comm.is_keeper:
            self._digests_after_loop = self._layout.state_digests()

    def admit(self, position: int, named: Callable[[], dict[str, int]]) -> bool:
        """Say whether to act on the agreed requests. `named` gives the named checkpoints' steps."""
        steering = self._steering
        names, stops = steering.agreed_names, steering.agreed_to_stop
        saved_at = self._comm.on_first("Run.save", named)
        is_repeated = self.is_catching_up
        if steering.until is None:  # There has been no loop, as with `run.save("initial")`.
            is_repeated = any(saved_at.get(name, position) < position for name in names)
        elif stops and self._already_changed and not steering.has_stop_at(position):
            is_repeated = True  # A tracker has counted one validation twice.
        if is_repeated:
            if self._comm.is_keeper:
                self._explain_skip(position, names, saved_at, stops=stops)
            return False
        self._undo()
        self._saves_outside_loops = True
        steering.is_final |= stops
        if self._already_changed and (twice := {*self._changed()} & {*self._already_changed}):
            warnings.warn(
                "The run has resumed from a checkpoint that was saved after a loop, and the code "
                f"before this call has changed {' and '.join(sorted(twice))} a second time. Save "
                "such a state under a name, which no resume uses.",
                stacklevel=4,  # the user's call
            )
        return True

    def _explain_skip(
        self, position: int, names: list[str], saved_at: dict[str, int], *, stops: bool
    ) -> None:
        call = "run.stop()" if stops else f"run.save({', '.join(map(repr, names[:1]))})"
        skipped = (
            f"{call} is skipped, because the run has resumed at step {position}, and the script "
            "is repeating code from before that step."
        )
        if stops and not self._steering.has_stop_at(position):
            advice = "Do not `break` after it: a stop that counts ends all later loops by itself."
        elif any(name not in saved_at for name in names):
            advice = "To save the present state, call it in or after the loop that goes on."
        else:
            notify(skipped)
            return
        warnings.warn(f"{skipped} {advice}", stacklevel=5)  # the user's call

    def _changed(self) -> list[str]:
        """On rank 0, return the parts that have changed since the last loop ended."""
        now = self._layout.state_digests() if self._digests_after_loop else {}
        return [name for name in now if now[name] != self._digests_after_loop[name]]

    def _undo(self) -> None:
        for name, state in copy.deepcopy(self._to_restore).items():
            part = self._parts[name]
            if not isinstance(part, Optimizer):
                part.load_state_dict(state)
            # A script that assigns each epoch's rate reaches the checkpoint's by itself.
            elif digests.of_value(_settings_of(part)) != self._digests_in_checkpoint.get(name):
                for group, values in zip(part.param_groups, state, strict=True):
                    group.update({key: overwrite(group.get(key), v) for key, v in values.items()})


def _state_of(part: Any) -> object:
    return _settings_of(part) if isinstance(part, Optimizer) else part.state_dict()


def _settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]
