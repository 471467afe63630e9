"""Giving a branch the settings that its script has changed from its parent's.

A checkpoint records the settings that its script constructed (see `settings`). Where the branch's
script constructs others, they are written into the saved state before that is loaded, or refused by
name. All else stays as it was saved, so with no change a branch has its parent's bits.

A scheduler keeps its place because a copy of the script's own is stepped as often as the parent's
was. That needs no formula for any kind of schedule, and takes time in proportion to those steps.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    LambdaLR,
    LRScheduler,
    ReduceLROnPlateau,
    SequentialLR,
)

from samerun._compat.torch.core import has_scheduler
from samerun._errors import ResumeError
from samerun._workers.object_graph import attributes
from samerun.torch._state import settings
from samerun.torch._state.training_state import SavedState, TrainingState
from samerun.torch._tensors import digests

_Group = dict[str, Any]


class BranchSettings:
    """Edits `saved`, which the caller then loads. `recorded` is the parent's record."""

    def __init__(
        self,
        state: TrainingState,
        watch: settings.SettingsWatch,
        recorded: Mapping[str, str],
        saved: SavedState,
    ) -> None:
        self._state, self._saved, self._recorded = state, saved, recorded
        self._extras: dict[str, Any] = saved["extras"]
        self._script, self._is_reused = watch.record, watch.is_reused
        self._changed = {
            name: f"{name} was {recorded[name]} and is {value}"
            for name, value in self._script.items()
            if recorded.get(name, value) != value
        }

    def apply(self) -> list[str]:
        """Make the script's changes win, and return a phrase for each. Raise if one cannot."""
        others = settings.other_extras(self._state)
        for name, extra in others.items():
            self._apply_to_entries(name, extra.state_dict())
        self._find_changed_functions(others)
        for name, optimizer in self._state.optimizers():
            if optimizer is self._state.optimizer:
                saved = self._saved["optimizer"]
            else:
                saved = self._extras[name.removeprefix("extras.")]
            self._apply_to_optimizer(name, optimizer, saved.get("param_groups", []))
        return list(self._changed.values())

    def _apply_to_entries(self, name: str, constructed: Any) -> None:
        """Take each changed entry of an extra's state, unless training has changed it too."""
        saved = self._extras[name]
        if not isinstance(saved, dict):
            return
        for key in saved:
            if (setting := f"extras[{name!r}][{key!r}]") not in self._changed:
                continue
            if (text := settings.entry_as_text(saved[key])) == self._recorded[setting]:
                saved[key] = constructed[key]
            elif text != self._script[setting]:
                warnings.warn(
                    f"{self._changed.pop(setting)}, but that is only a first value: training has "
                    f"made it {text}, and the branch goes on from there.",
                    stacklevel=1,
                )

    def _find_changed_functions(self, others: Mapping[str, Any]) -> None:
        """Note each scheduler with a `LambdaLR` whose function does not give the parent's rate.

        A function may read `others`, such as a tracker, so this loads them. If it does, its rate
        can differ without any change, since the tracker may have moved after the last `step()`.
        """
        before = lambda_rates(self._state, self._extras)
        for name, extra in others.items():
            with contextlib.suppress(Exception):  # The caller's load explains a failure.
                extra.load_state_dict(copy.copy(self._extras[name]))
        for name, pairs in lambda_rates(self._state, self._extras).items():
            if pairs == before.get(name) and any(given != saved for given, saved in pairs):
                self._changed[f"extras[{name!r}]"] = f"extras[{name!r}] has another function"

    def _apply_to_optimizer(self, name: str, optimizer: Optimizer, saved: list[_Group]) -> None:
        schedulers = {
            key: extra
            for key, extra in self._state.extras.items()
            if settings.is_scheduler(extra)
            and any(each is optimizer for each in attributes(extra).values())
        }
        # What changes the course of a schedule, and so cannot just be assigned.
        causes = [text for pair in schedulers.items() for text in self._apply_to_scheduler(*pair)]
        is_scheduled = not all(isinstance(each, ReduceLROnPlateau) for each in schedulers.values())
        for number, (group, old) in enumerate(zip(optimizer.param_groups, saved, strict=False)):
            prefix = f"{name}.param_groups[{number}]"
            for key in self._changed_keys(prefix, group):
                setting = f"{prefix}[{key!r}]"
                self._check_is_assignable(setting, optimizer, key, old[key], group[key])
                has_moved = settings.as_text(old[key]) != self._recorded.get(setting)
                is_constant = key != "lr" and key in optimizer.defaults and not has_moved
                if (is_scheduled and not is_constant) or (key == "lr" and has_scheduler(optimizer)):
                    causes += self._changes_in(setting)
                elif key == "lr":  # Any schedulers are ReduceLROnPlateau.
                    floors = [each.min_lrs[number] for each in schedulers.values()]
                    _rebase(old, group, float(self._recorded[setting]), floors)
                else:
                    old[key] = group[key]
        if causes:
            self._follow_schedule(name, schedulers, optimizer, saved, causes)

    def _apply_to_scheduler(self, name: str, scheduler: Any) -> list[str]:
        """Return the changes that need `_follow_schedule`, and make the others."""
        prefix, saved = f"extras[{name!r}]", self._extras[name]
        if _public_names(self._recorded, prefix) != _public_names(self._script, prefix):
            self._changed[prefix] = f"{prefix} is another kind of scheduler"
        elif isinstance(scheduler, ReduceLROnPlateau):
            constructed = scheduler.state_dict()
            saved |= {key: constructed[key] for key in self._changed_keys(prefix, constructed)}
            return []
        return self._changes_in(prefix)

    def _follow_schedule(
        self,
        prefix: str,
        schedulers: Mapping[str, Any],
        optimizer: Optimizer,
        saved: list[_Group],
        causes: list[str],
    ) -> None:
        """Give `saved` the rates that the script's scheduler has at the place of the parent's."""
        if len(schedulers) != 1:
            raise _refusal(causes, f"its optimizer has {len(schedulers)} schedulers in extras")
        [(name, scheduler)] = schedulers.items()
        if self._is_reused:
            raise _refusal(causes, f"extras[{name!r}] has been in another Run, and is not new")
        try:
            stepped = _stepped_copy(scheduler, self._extras[name])
        except Exception as error:
            reason = f"extras[{name!r}] cannot be brought to its place ({error})"
            raise _refusal(causes, reason) from error
        self._extras[name] = stepped.state_dict()
        groups = zip(saved, optimizer.param_groups, stepped.optimizer.param_groups, strict=True)
        for number, (old, first, now) in enumerate(groups):
            changed = self._changed_keys(f"{prefix}.param_groups[{number}]", now)
            for key in now.keys() - {"params", "param_names"}:
                is_of_schedule = key in ("lr", "initial_lr") or key not in old
                has_moved = settings.as_text(now[key]) != settings.as_text(first[key])
                if is_of_schedule or has_moved or key in changed:
                    old[key] = now[key]

    def _check_is_assignable(
        self, setting: str, optimizer: Optimizer, key: str, old: object, new: object
    ) -> None:
        """Refuse a change that may need other tensors in the optimizer's state."""
        is_switch = any(isinstance(value, bool | str | None) for value in (old, new))
        gains_momentum = key == "momentum" and old == 0 and not isinstance(optimizer, SGD)
        if key in optimizer.defaults and (is_switch or gains_momentum):
            raise _refusal(self._changes_in(setting), "the optimizer's state was built without it")

    def _changed_keys(self, prefix: str, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self._changes_in(f"{prefix}[{key!r}]")]

    def _changes_in(self, prefix: str) -> list[str]:
        return [phrase for name, phrase in self._changed.items() if name.startswith(prefix)]


def _rebase(saved: _Group, group: _Group, old_base: float, floors: list[float]) -> None:
    """Give a saved group the script's base rate, times the factor that its rate has reached."""
    base = group["initial_lr" if "initial_lr" in group else "lr"]
    factor = float(saved["lr"]) / old_base if old_base else 1.0
    saved["lr"] = max([base * factor, *floors])
    if "initial_lr" in saved:
        saved["initial_lr"] = base


def lambda_rates(state: TrainingState, saved: Any) -> dict[str, list[tuple[float, float]]]:
    """Return `_given_and_saved_rates` of each extra. `saved` holds the extras' saved states."""
    found = {}
    for name, extra in state.extras.items():
        with contextlib.suppress(Exception):  # as with another kind of scheduler
            found[name] = list(_given_and_saved_rates(extra, saved[name]))
    return found


def _given_and_saved_rates(scheduler: Any, saved: Any) -> Iterator[tuple[float, float]]:
    """For each `LambdaLR` in a scheduler, yield each group's rate by its function, and as saved."""
    if isinstance(scheduler, SequentialLR | ChainedScheduler):
        for pair in zip(attributes(scheduler)["_schedulers"], saved["_schedulers"], strict=True):
            yield from _given_and_saved_rates(*pair)
    elif type(scheduler) is LambdaLR and (place := saved["last_epoch"]) >= 0:
        # The attributes of a callable object are saved. They too may have moved since the step.
        ours, theirs = scheduler.state_dict()["lr_lambdas"], saved["lr_lambdas"]
        if digests.of_value(ours) == digests.of_value(theirs):
            groups = zip(scheduler.lr_lambdas, saved["base_lrs"], saved["_last_lr"], strict=True)
            yield from ((float(base * factor(place)), float(rate)) for factor, base, rate in groups)


def _public_names(record: Mapping[str, str], prefix: str) -> set[str]:
    """Return the names that tell kinds of scheduler apart. Private ones vary by torch version."""
    names = (name for name in record if name.startswith(prefix))
    return {name for name in names if not name.rpartition("[")[2].startswith("'_")}


def _stepped_copy(scheduler: object, saved: Any) -> LRScheduler:
    """Return a copy of a new scheduler, after the steps that led to the state `saved`."""
    stepped = settings.detached_copy(scheduler) if isinstance(scheduler, LRScheduler) else None
    if stepped is None:
        raise TypeError("it is not an LRScheduler that can be copied")
    if isinstance(saved.get("T_cur"), float) or "num_bad_epochs" in saved:
        raise ValueError("the parent passed its step() an argument")
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for _ in range(_place(saved) - _place(stepped.state_dict())):
            stepped.step()
    return stepped


def _place(state: Mapping[str, Any]) -> int:
    """Return a scheduler's `last_epoch`. A ChainedScheduler has only those of its parts."""
    return int(state["last_epoch"]) if "last_epoch" in state else _place(state["_schedulers"][0])


def _refusal(changes: list[str], reason: str) -> ResumeError:
    return ResumeError(
        f"A branch cannot take this change: {'; '.join(changes[:4])}, but {reason}. Construct it "
        "as the parent did, and assign what you need after Run(...)."
    )
