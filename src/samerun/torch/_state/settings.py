"""Telling the user when a setting of the script, such as its learning rate, has no effect.

A resume takes the optimizers' and schedulers' settings from the checkpoint. So a checkpoint records
the settings that the script constructed, to compare with those of the resuming script. A setting is
kept as text, under a name such as `optimizer.param_groups[0]['lr']`. A scheduler can also overwrite
a learning rate that was set by hand; stepping a copy of the scheduler reveals that.
"""

from __future__ import annotations

import contextlib
import copy
import json
import math
import numbers
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from samerun._compat.torch.core import has_scheduler
from samerun._workers.object_graph import ObjectGraph, attributes
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import digests

_NOT_SETTINGS = {"params", "param_names", "base_lrs", "last_epoch", "_last_lr", "_step_count"}
_MAX_SIMULATED_STEPS = 20_000

_ADVICE = (
    "To change the learning rate to `new`, do this after Run(...). For each group: "
    '`factor = new / group["initial_lr"]`, `group["lr"] *= factor`, `group["initial_lr"] = new`. '
    "Then set `scheduler.base_lrs = [new] * len(optimizer.param_groups)`"
)
_FURTHER_ADVICE = {
    lr_scheduler.OneCycleLR: ', and multiply each group\'s "max_lr" and "min_lr" by factor',
    lr_scheduler.CyclicLR: ", and multiply each of scheduler.max_lrs by factor",
    lr_scheduler.SequentialLR: ", on each of the schedulers inside the SequentialLR",
    lr_scheduler.ChainedScheduler: ", on each of the schedulers inside the ChainedScheduler",
}

# Once a Run has trained an optimizer, its initial settings are lost. So for a later Run in this
# process, keep the settings as the script constructed them and as the earlier Run left them.
_earlier_runs = weakref.WeakKeyDictionary[Optimizer, tuple[dict[str, str], dict[str, str]]]()


class SettingsWatch:
    """Warns of settings that have no effect. Create it before a checkpoint is loaded."""

    def __init__(self, state: TrainingState) -> None:
        self._state, settings = state, _settings_of(state)
        now = settings | _entries_of_extras(state)
        constructed, last_seen = _earlier_runs.get(state.optimizer, (now, now))
        # The script's settings: as it constructed them, unless it has changed them since.
        self._script = {
            name: constructed.get(name, value) if last_seen.get(name) == value else value
            for name, value in now.items()
        }
        self.of_extras = now.keys() - settings.keys()
        """The names of the other extras' entries. Only a branch can change those."""
        self.record = self._script
        """What checkpoints store. An ignored change stays out, so the next resume warns again."""
        self.is_reused = state.optimizer in _earlier_runs
        """Whether an earlier Run has had this optimizer, and so its schedulers."""
        self.checkpoint_lacks_settings = False
        """Whether the checkpoint lacks `record`. If so, unsaved schedulers get no warning."""
        self._scheduler_copies: dict[str, LRScheduler | None] = {}  # As `Run(...)` left them.
        self._after_construction: dict[str, str] | None = None
        # Changes to judge after the first step, each with the recorded and the loaded value.
        self._undecided: dict[str, tuple[str, str | None]] = {}
        self._warned_optimizers: set[str] = set()

    def check_resume(self, recorded: Mapping[str, str]) -> None:
        """Warn of what the script has changed, and the loaded checkpoint has overwritten."""
        loaded, ignored = _settings_of(self._state), {}
        for name, value in self._script.items():
            if name not in recorded or value in (recorded[name], loaded.get(name)):
                continue
            if name in self.of_extras:
                self.record = self.record | {name: recorded[name]}
            elif ".param_groups[" in name and recorded[name] != loaded.get(name):
                # The loop's body sets this value, so the next step may apply the script's change.
                self._undecided[name] = recorded[name], loaded.get(name)
            else:
                ignored[name] = recorded[name]
        self._warn_of(ignored)

    def check_after_step(self) -> None:
        if not self._undecided:
            return
        undecided, self._undecided, now = self._undecided, {}, _settings_of(self._state)
        ignored = {
            name: old
            for name, (old, loaded) in undecided.items()
            if _follows_checkpoint(loaded, now.get(name), old, self._script[name])
        }
        self._warn_of(ignored)

    def _warn_of(self, ignored: dict[str, str]) -> None:
        if not ignored:
            return
        self.record = self.record | ignored
        named = [f"{n} was {old} and is {self._script[n]}" for n, old in ignored.items()]
        more = f"; and {len(named) - 4:,} more" if len(named) > 4 else ""
        advice = "To change a setting, assign it after Run(...)."
        if any(name.endswith("]['lr']") and ".param_groups[" in name for name in ignored):
            advice = _advice(next(iter(self._schedulers().values()), None))
        warnings.warn(
            f"The script's settings have changed since this run began: {'; '.join(named[:4])}{more}"
            f". A resume takes them from the checkpoint, so that change is ignored. {advice} For a "
            "branch that takes the change, pass another folder, and this one as start_from=.",
            stacklevel=1,
        )

    def check_schedulers_are_saved(self) -> None:
        if self.checkpoint_lacks_settings:
            return
        plain = torch.nn.Module | Optimizer | torch.amp.GradScaler
        others = [extra for extra in self._state.extras.values() if not isinstance(extra, plain)]
        for name, optimizer in self._state.optimizers():
            if name in self._warned_optimizers or not has_scheduler(optimizer):
                continue
            if not any(_may_save_the_scheduler(extra, optimizer) for extra in others):
                self._warned_optimizers.add(name)
                warnings.warn(
                    f"The {name} has a learning rate scheduler that is not in extras. It is not "
                    "saved, so a resumed run would start its schedule over. Pass "
                    'extras={"scheduler": scheduler} from the start of the run.',
                    stacklevel=1,
                )

    def note_run_is_made(self) -> None:
        self._after_construction = self.remember() | _rates_of(self._state)
        self._scheduler_copies = {
            name: detached_copy(each) for name, each in self._schedulers().items()
        }

    def check_before_first_loop(self, steps: int) -> bool:
        """Warn if a scheduler will undo a manual rate. Return whether any setting was edited."""
        copies, self._scheduler_copies = self._scheduler_copies, {}
        for name, scheduler in self._schedulers().items():
            if (earlier := copies.get(name)) is not None:
                _check_change_lasts(name, scheduler, earlier, steps)
        before, self._after_construction = self._after_construction, None
        return before is not None and before != _settings_of(self._state) | _rates_of(self._state)

    def _schedulers(self) -> dict[str, LRScheduler]:
        return {n: each for n, each in self._state.extras.items() if isinstance(each, LRScheduler)}

    def remember(self) -> dict[str, str]:
        """Note the settings as the run leaves them, so that a later change by hand shows."""
        now = _settings_of(self._state)
        _earlier_runs[self._state.optimizer] = self._script, now | _entries_of_extras(self._state)
        return now


def _follows_checkpoint(loaded: str | None, now: str | None, old: str, new: str) -> bool:
    """Say whether a value has stayed near the loaded one, ignoring the script's change.

    >>> _follows_checkpoint("0.5", "0.49", old="1", new="2")
    True
    >>> _follows_checkpoint("0.5", "0.98", old="1", new="2")
    False
    """
    try:
        moved = float(now or "") / float(loaded or "")
        return abs(moved - 1) < 0.1 * abs(float(new) / float(old) - 1)
    except (ValueError, ZeroDivisionError):
        return now == loaded


def _may_save_the_scheduler(extra: object, optimizer: Optimizer) -> bool:
    if isinstance(extra, LRScheduler) and hasattr(extra, "optimizer"):
        return extra.optimizer is optimizer
    return any(each is optimizer for _, each in ObjectGraph(extra).objects)


def _rates_of(state: TrainingState) -> dict[str, str]:
    return {
        name: str(as_text([group.get("lr") for group in optimizer.param_groups]))
        for name, optimizer in state.optimizers()
    }


def _settings_of(state: TrainingState) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, optimizer in state.optimizers():
        for number, group in enumerate(optimizer.param_groups):
            group = dict(group)
            # Use the initial rate, not the rate that a scheduler has derived from it.
            group["lr"] = group.pop("initial_lr", group.get("lr"))
            found.update(_leaves(f"{name}.param_groups[{number}]", group))
    for name, extra in state.extras.items():
        if is_scheduler(extra):
            found.update(_leaves(f"extras[{name!r}]", extra.state_dict()))
    return found


def other_extras(state: TrainingState) -> dict[str, Any]:
    """Return the extras that are no module, optimizer or scheduler, such as a tracker."""
    return {
        name: extra
        for name, extra in state.extras.items()
        if not isinstance(extra, torch.nn.Module | Optimizer) and not is_scheduler(extra)
    }


def _entries_of_extras(state: TrainingState) -> dict[str, str]:
    """Return the plain entries in the states of `other_extras`. Any of them may be a setting."""
    return {
        f"extras[{name!r}][{key!r}]": text
        for name, extra in other_extras(state).items()
        if isinstance(entries := extra.state_dict(), dict)
        for key, value in entries.items()
        if (text := entry_as_text(value)) is not None
    }


def entry_as_text(value: object) -> str | None:
    """Return `as_text` of a number, and a short text for other data that JSON can hold.

    >>> entry_as_text(2.0), entry_as_text({"mode": "min"}), entry_as_text([torch.ones(1)])
    ('2', '{"mode": "min"}', None)
    """
    if isinstance(value, numbers.Real):
        return as_text(value)
    try:
        text = json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        return None
    return text if len(text) < 200 else f"data with the digest {digests.of_value(text)}"


def is_scheduler(extra: object) -> bool:
    """Recognize torch's, timm's or a hand-written one: it holds an optimizer, and has `step`."""
    if isinstance(extra, LRScheduler):
        return True
    holds_one = any(isinstance(each, Optimizer) for each in attributes(extra).values())
    return holds_one and callable(getattr(extra, "step", 0)) and not isinstance(extra, Optimizer)


def _leaves(path: str, value: object) -> Iterator[tuple[str, str]]:
    if (text := as_text(value)) is not None:
        yield path, text
    elif isinstance(value, Mapping | list | tuple):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in children:
            if key not in _NOT_SETTINGS:
                yield from _leaves(f"{path}[{key!r}]", item)


def as_text(value: object) -> str | None:
    """Return the same text for equal settings of any type, or None for what is no setting.

    >>> as_text(1.0), as_text((0.9, torch.tensor(2))), as_text({30: 1}), as_text(print)
    ('1', '[0.9, 2]', '[[30, 1]]', None)
    """
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool | str | None):
        return repr(value)
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, Mapping) and all(isinstance(key, int) for key in value):
        value = sorted(value.items())  # MultiStepLR's milestones
    if not isinstance(value, list | tuple):
        return None
    texts = [as_text(item) for item in value]
    if None in texts:
        return None
    text = f"[{', '.join(map(str, texts))}]"
    return text if len(text) < 200 else f"a list with the digest {digests.of_value(text)}"


def _advice(scheduler: LRScheduler | None) -> str:
    """Say how to change the learning rate so that this scheduler keeps the change."""
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return 'To change the learning rate, set each group["lr"] after Run(...).'
    further = (text for kind, text in _FURTHER_ADVICE.items() if isinstance(scheduler, kind))
    return f"{_ADVICE}{next(further, '')}."


def detached_copy(scheduler: LRScheduler) -> LRScheduler | None:
    """Return a copy whose steps do not touch the optimizer, or None if it cannot be copied."""
    with contextlib.suppress(Exception):
        settings = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
        stand_in = SimpleNamespace(param_groups=list(map(copy.deepcopy, settings)), step=None)
        return copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in})
    return None


def _check_change_lasts(name: str, scheduler: LRScheduler, before: LRScheduler, steps: int) -> None:
    """Warn if a rate was set by hand, but the scheduler will return to the old schedule.

    `before` is a `detached_copy` from before the change. Both are simulated for up to `steps`.
    """
    wanted, old = _rates(scheduler), _rates(before)
    if len(wanted) != len(old) or wanted == old:
        return
    steps = min(max(steps, 1), _MAX_SIMULATED_STEPS)
    with_change, without = _simulate(detached_copy(scheduler), steps), _simulate(before, steps)
    if not without or len(with_change) != len(without):
        return
    for group in (group for group, rate in enumerate(wanted) if rate != old[group]):
        # Compare only the next step and the peak, since two schedules may end at the same minimum.
        old_schedule = [rates[group] for rates in without]
        for step in 0, old_schedule.index(max(old_schedule)):
            rate = with_change[step][group]
            if math.isclose(rate, old_schedule[step]) and rate != wanted[group]:
                when = f"{step + 1:,} steps from now it" if step else "its next step"
                warnings.warn(
                    f"The learning rate (lr) was set to {wanted[group]:g} after Run(...), but the "
                    f"{type(scheduler).__name__} in extras[{name!r}] ignores that: {when} sets "
                    f"{rate:g}. {_advice(scheduler)}",
                    stacklevel=1,
                )
                return


def _simulate(scheduler: LRScheduler | None, steps: int) -> list[list[float]]:
    """Return the rates after each step, until one fails, as it does if a metric is needed."""
    if scheduler is None:
        return []
    rates = []
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        for _ in range(steps):
            scheduler.step()
            rates.append(_rates(scheduler))
    return rates


def _rates(scheduler: LRScheduler) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]
