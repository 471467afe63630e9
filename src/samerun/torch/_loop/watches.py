"""Checks that detect what a script does that a resumed run would not repeat.

The largest check detects a loop that was left between `backward` and the end of its body, as by
Ctrl-C. The generator `steps()` cannot tell an exception from a `break`. So the check compares the
step's *actions* with the actions of complete steps: how often the body called `backward`, which
optimizers stepped, and which schedulers and averaged models changed. It also compares whether the
gradients were zeroed. Complete steps can be of several kinds, as with gradient accumulation. Then
the interval at which each kind has occurred predicts the kind of the interrupted step.
"""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from samerun._compat.torch.core import local, version_of
from samerun._run_folder.manifest import Conditions
from samerun.torch._checkpoints.conditions import ConditionsWatch
from samerun.torch._loop.between_loops import BetweenLoops
from samerun.torch._loop.pooled import PooledRun
from samerun.torch._loop.steering import Steering
from samerun.torch._loop.trial import Trial
from samerun.torch._state.flags import Flags
from samerun.torch._state.layout import Layout
from samerun.torch._state.settings import SettingsWatch
from samerun.torch._state.training_state import TrainingState

_OTHER_UPDATE = "another optimizer's .step()"


class Watches:
    """All the checks. Create them before loading a checkpoint: they record the script's state."""

    def __init__(self, layout: Layout, conditions: Conditions) -> None:
        self.conditions = ConditionsWatch(conditions)
        self.settings = SettingsWatch(layout.state)
        self.unfinished = _UnfinishedStepWatch(layout.state)
        self.flags = Flags(layout.state)
        self.steering = Steering(layout.topology.comm)
        self.between_loops = BetweenLoops(layout, self.steering)
        self.trial: Trial | None = None
        """In a sweep, the run sets this once it has resumed."""
        self.pooled: PooledRun | None = None
        """The same in a pool."""


class _InterruptedStep(NamedTuple):
    """A step whose body was left after `backward`, and what it had done by then."""

    number: int
    actions: frozenset[str]
    has_zeroed_grads: bool


@dataclass
class _StepKind:
    """The complete steps that had one set of actions, and how regularly they came."""

    has_zeroed_grads: bool
    count: int = 0
    last: int = -1
    interval: int = 0
    due_at: int | None = None  # The next such step, unless they come irregularly.

    def note(self, number: int) -> None:
        interval = number - self.last
        self.due_at = number + interval if self.count < 2 or interval == self.interval else None
        self.count, self.last, self.interval = self.count + 1, number, interval


# For each optimizer, whether its last loop was left in the middle of a step.
_was_interrupted = weakref.WeakKeyDictionary[torch.optim.Optimizer, bool]()


class _UnfinishedStepWatch:
    """Records the actions of complete steps, and refuses to continue after a step with fewer."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._extras = {
            f"the update of extras[{name!r}]": watched
            for name, extra in state.extras.items()
            if (watched := _watched_part(extra)) is not None
        }
        self._number: int | None = None  # of a step whose body has not reached its end
        # For that step: the calls of `backward`, the optimizers stepped, and the extras' versions.
        self._backwards, self._stepped, self._versions = 0, set[str](), self._extras_versions()
        self._complete: dict[frozenset[str], _StepKind] = {}
        self._unchecked: _InterruptedStep | None = None  # if no step was complete by then
        names = {id(optimizer): f"{name}.step()" for name, optimizer in state.optimizers()}
        stepped = self._stepped  # The hook must not keep `self` alive.

        def note_step(optimizer: object, *_: object) -> None:
            if not torch.compiler.is_compiling():
                stepped.add(names.get(id(optimizer), _OTHER_UPDATE))

        # A global hook also sees an optimizer inside a wrapper, and modifies no optimizer.
        weakref.finalize(self, register_optimizer_step_post_hook(note_step).remove)

    def begin_step(self, number: int) -> None:
        self._number, self._backwards, self._versions = number, 0, self._extras_versions()
        self._stepped.clear()

    def note_backward(self) -> None:
        self._backwards += 1

    def forget_updates(self) -> None:
        """Call this after the updates of local optimizers, which differ by rank."""
        self._stepped.discard(_OTHER_UPDATE)

    def end_step(self) -> None:
        """Record the actions of a step whose loop body ran to its end."""
        assert self._number is not None
        number, self._number = self._number, None
        actions = self._actions()
        if actions not in self._complete:
            self._complete[actions] = _StepKind(self._grads_are_zero())
        self._complete[actions].note(number)

    def end_loop(self) -> None:
        _was_interrupted[self._state.optimizer] = self.is_half_done()

    def check_start_without_checkpoint(self) -> None:
        if _was_interrupted.get(self._state.optimizer) and not self._grads_are_zero():
            warnings.warn(
                "An earlier Run left this model and optimizer in the middle of a step, and the "
                "folder has no checkpoint to go back to. For the unbroken run, build the model, "
                "the optimizer and the loader again before you make a new Run.",
                stacklevel=1,
            )

    def is_half_done(self) -> bool:
        left = self._interrupted_step()
        return left is not None and bool(self._missing_actions(left))

    def check_before_loop(self, *, only_saves: bool) -> None:
        """Refuse to go on from a step that was left half done."""
        if (left := self._interrupted_step()) is None:
            return
        if lacking := self._missing_actions(left):
            _report(left, lacking, is_error=not only_saves)
        elif not self._complete:
            self._unchecked = left
        elif not only_saves:
            for name in sorted((self._expected_actions(left) or left.actions) - left.actions):
                if isinstance(self._extras[name], LRScheduler):
                    warnings.warn(
                        f"The last loop was left in step {left.number} before {name}, which was "
                        "due then. Training goes on without it.",
                        stacklevel=1,
                    )

    def check_before_save(self) -> None:
        if (left := self._interrupted_step()) and (lacking := self._missing_actions(left)):
            raise RuntimeError(
                f"The loop was left in the middle of step {left.number}, before {lacking}, so that "
                "step cannot be saved. run.stop() needs no `break`: the loop ends after the step."
            )

    def check_after_step(self) -> None:
        """Check an interrupted first step, once there is a complete step to compare it with."""
        if self._unchecked is not None and self._complete:
            if lacking := self._missing_actions(self._unchecked):
                _report(self._unchecked, lacking, is_error=True)
            self._unchecked = None

    def _interrupted_step(self) -> _InterruptedStep | None:
        if self._number is None or not self._backwards:
            return None
        return _InterruptedStep(self._number, self._actions(), self._grads_are_zero())

    def _expected_actions(self, left: _InterruptedStep) -> frozenset[str] | None:
        """Return the actions that a step would have had if its body had run to the end."""
        candidates = [actions for actions in self._complete if left.actions <= actions]
        due = [actions for actions in candidates if self._complete[actions].due_at == left.number]
        # The commonest kind of step is always due, so prefer a rarer kind with more actions.
        return max(due, key=len) if due else min(candidates, key=len, default=None)

    def _missing_actions(self, left: _InterruptedStep) -> str:
        """Name what the step has yet to do, or return "" if it is as good as complete."""
        due = self._expected_actions(left)
        if due is None:  # There is no step to compare with.
            has_stepped = any(action.endswith(".step()") for action in left.actions)
            return "" if has_stepped or left.has_zeroed_grads else "optimizer.step()"
        # Early stopping may skip an update that only follows validation, like a scheduler's step.
        is_rare = left.actions in self._complete and self._complete[due].interval > 1
        if is_rare and due - left.actions <= self._extras.keys():
            due = left.actions
        lacking = sorted(due - left.actions)
        if self._complete[due].has_zeroed_grads and not left.has_zeroed_grads:
            lacking.append("zero_grad()")
        return ", ".join(lacking)

    def _actions(self) -> frozenset[str]:
        backwards = {f"backward() number {n + 1}" for n in range(self._backwards)}
        now = self._extras_versions()
        updates = {name for name in now if now[name] != self._versions[name]}
        return frozenset(backwards | self._stepped | updates)

    def _extras_versions(self) -> dict[str, object]:
        return {
            name: version_of(part) if isinstance(part, torch.Tensor) else part.last_epoch
            for name, part in self._extras.items()
        }

    def _grads_are_zero(self) -> bool:
        gradients = (parameter.grad for parameter in self._state.parameters().values())
        return not any(local(each).any() for each in gradients if each is not None)


def _watched_part(extra: object) -> torch.Tensor | LRScheduler | None:
    """Return what cheaply shows an extra's updates: a scheduler, or a module's last parameter."""
    if isinstance(extra, torch.nn.Module):
        parameters = [each for each in extra.parameters() if not each.is_inference()]
        return parameters[-1] if parameters else None
    return extra if isinstance(extra, LRScheduler) and hasattr(extra, "last_epoch") else None


def _report(left: _InterruptedStep, lacking: str, *, is_error: bool) -> None:
    what = (
        f"The last loop was left in the middle of step {left.number}, after backward() and before "
        f"{lacking}, so that step is only half done."
    )
    if is_error:
        raise RuntimeError(
            f"{what} Training on would not give the unbroken run. Build the model, the optimizer "
            "and the loader again and make a new Run, which continues from the newest checkpoint."
        )
    warnings.warn(
        f"{what} A checkpoint now counts it as done. To save a whole step, leave the loop at the "
        "end of its body.",
        stacklevel=1,
    )
