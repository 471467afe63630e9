"""Noticing that a loop was left between `backward` and the end of its body, as by Ctrl-C.

A generator cannot tell an exception in the loop from a `break`. But it can compare what the body
did in that step with what it does in a whole one: how often it called `backward`, which optimizers
stepped, which schedulers and averaged models moved, and whether it cleared the gradients. Where
whole steps differ, as when gradients are accumulated, their rhythm tells which kind was due.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from samerun._compat import torch as compat
from samerun.torch._state.training_state import TrainingState


class _LeftStep(NamedTuple):
    number: int
    actions: frozenset[str]
    has_cleared: bool


@dataclass
class _Kind:
    """The whole steps that had one set of actions."""

    has_cleared: bool
    count: int = 0
    last: int = -1
    gap: int = 0
    is_regular: bool = True

    def note(self, number: int) -> None:
        gap = number - self.last
        self.is_regular = self.count < 2 or gap == self.gap
        self.count, self.last, self.gap = self.count + 1, number, gap

    def is_due(self, number: int) -> bool:
        return self.is_regular and number - self.last == self.gap


# Optimizers whose last loop was left in the middle of a step.
_left_half_way: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class StepWatch:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._names = {id(optimizer): f"{name}.step()" for name, optimizer in state.optimizers()}
        self._extras = {
            f"the update of extras[{name!r}]": watched
            for name, extra in state.extras.items()
            if (watched := _watched_part(extra)) is not None
        }
        self._number: int | None = None  # of a step whose body has not reached its end
        self._backwards, self._stepped, self._marks = 0, set[str](), self._extras_marks()
        self._whole: dict[frozenset[str], _Kind] = {}
        self._unjudged: _LeftStep | None = None
        # A global hook also sees the optimizer inside a wrapper, and leaves the user's unchanged.
        hook = functools.partial(_note_optimizer_step, self._names, self._stepped)
        weakref.finalize(self, register_optimizer_step_post_hook(hook).remove)

    def begin(self, number: int) -> None:
        self._number, self._backwards, self._marks = number, 0, self._extras_marks()
        self._stepped.clear()

    def note_backward(self) -> None:
        self._backwards += 1

    def end(self) -> None:
        """Take note of a body that has reached its end."""
        assert self._number is not None
        number, self._number = self._number, None
        if (actions := self._actions()) not in self._whole:
            self._whole[actions] = _Kind(self._has_cleared())
        self._whole[actions].note(number)

    def end_loop(self) -> None:
        (_left_half_way.add if self.is_half_done() else _left_half_way.discard)(
            self._state.optimizer
        )

    def check_start_without_checkpoint(self) -> None:
        if self._state.optimizer in _left_half_way and not self._has_cleared():
            warnings.warn(
                "An earlier Run left this model and optimizer in the middle of a step, and the "
                "folder has no checkpoint to go back to. For the unbroken run, build the model, "
                "the optimizer and the loader again before you make a new Run.",
                stacklevel=1,
            )

    def is_half_done(self) -> bool:
        return (left := self._left()) is not None and bool(self._lacking(left))

    def check_before_loop(self, *, only_saves: bool) -> None:
        """Refuse to go on from a step that was left half done."""
        if (left := self._left()) is None:
            return
        if lacking := self._lacking(left):
            _report(left, lacking, is_error=not only_saves)
        elif not self._whole:
            self._unjudged = left
        elif not only_saves:
            self._warn_of_skipped_schedulers(left)

    def _warn_of_skipped_schedulers(self, left: _LeftStep) -> None:
        for name in sorted((self._due(left) or left.actions) - left.actions):
            if isinstance(self._extras[name], LRScheduler):
                warnings.warn(
                    f"The last loop was left in step {left.number} before {name}, which was due "
                    "then. Training goes on without it.",
                    stacklevel=1,
                )

    def _left(self) -> _LeftStep | None:
        if self._number is None or not self._backwards:
            return None
        return _LeftStep(self._number, self._actions(), self._has_cleared())

    def check_after_step(self) -> None:
        """Judge a step that was left before any had been whole, now that one has."""
        if self._unjudged is not None and self._whole:
            if lacking := self._lacking(self._unjudged):
                _report(self._unjudged, lacking, is_error=True)
            self._unjudged = None

    def _due(self, left: _LeftStep) -> frozenset[str] | None:
        """Return the actions of the whole step that this one was on its way to be."""
        fuller = [actions for actions in self._whole if left.actions <= actions]
        due = [actions for actions in fuller if self._whole[actions].is_due(left.number)]
        # A kind that comes step after step is due too when a rarer and fuller one is.
        return max(due, key=len) if due else min(fuller, key=len, default=None)

    def _lacking(self, left: _LeftStep) -> str:
        if (whole := self._due(left)) is not None:
            # Early stopping leaves before what is done only now and then, as after a validation.
            is_rare = left.actions in self._whole and self._whole[whole].gap > 1
            if is_rare and whole - left.actions <= self._extras.keys():
                whole = left.actions
            is_uncleared = self._whole[whole].has_cleared and not left.has_cleared
            clearing = ["zero_grad()"] if is_uncleared else []
            return ", ".join([*sorted(whole - left.actions), *clearing])
        has_stepped = any(action.endswith(".step()") for action in left.actions)
        return "" if has_stepped or left.has_cleared else "optimizer.step()"

    def _actions(self) -> frozenset[str]:
        actions = self._stepped | {f"backward() number {n + 1}" for n in range(self._backwards)}
        marks = self._extras_marks()
        return frozenset(actions | {name for name in marks if marks[name] != self._marks[name]})

    def _extras_marks(self) -> dict[str, object]:
        return {
            name: compat.version_of(part) if torch.is_tensor(part) else part.last_epoch
            for name, part in self._extras.items()
        }

    def _has_cleared(self) -> bool:
        gradients = (parameter.grad for parameter in self._state.parameters().values())
        return not any(compat.local(each).any() for each in gradients if each is not None)


def _watched_part(extra: Any) -> Any:
    """Return a scheduler, or a module's last parameter, whose changes are cheap to see."""
    if isinstance(extra, torch.nn.Module):
        parameters = [each for each in extra.parameters() if not each.is_inference()]
        return parameters[-1] if parameters else None
    return extra if isinstance(extra, LRScheduler) and hasattr(extra, "last_epoch") else None


def _note_optimizer_step(names: dict[int, str], stepped: set[str], optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        stepped.add(names.get(id(optimizer), "another optimizer's .step()"))


def _report(left: _LeftStep, lacking: str, *, is_error: bool) -> None:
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
