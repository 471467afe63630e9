"""Telling the user when a setting of the script, such as its learning rate, has no effect.

A resume takes the optimizers' and schedulers' settings from the checkpoint. So a checkpoint records
those that the script had constructed, and the next script's are compared with them.
"""

from __future__ import annotations

import numbers
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun._compat import torch as compat
from samerun._workers.reach import Reach, attributes
from samerun.torch._state import learning_rates
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import digests

_NOT_SETTINGS = {"params", "param_names", "base_lrs", "last_epoch", "_last_lr", "_step_count"}


class _Known(NamedTuple):
    constructed: dict[str, str]
    last_seen: dict[str, str]


# An optimizer that an earlier Run of this process has trained no longer shows how it was built.
_known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()


class Settings:
    """Make it before a checkpoint is loaded."""

    def __init__(self, state: TrainingState) -> None:
        self._state, now = state, _settings_of(state)
        constructed, last_seen = _known.get(state.optimizer, (now, now))
        self._script = {
            name: constructed.get(name, value) if last_seen.get(name) == value else value
            for name, value in now.items()
        }
        self.record = self._script
        """What checkpoints store. A change that had no effect stays out, to be told again."""
        self.knows_no_past = False
        """Whether the checkpoint records no settings. It then resumes with no advice."""
        self._after_run: dict[str, Any] = {}  # a copy of each scheduler
        self._loaded: dict[str, str] | None = None
        self._doubtful: dict[str, tuple[str, str | None]] = {}
        self._unsaved: set[str] = set()

    def check_resume(self, recorded: Mapping[str, str]) -> None:
        """Warn of what the script has changed, and the loaded checkpoint has overwritten."""
        loaded = _settings_of(self._state)
        changed = {
            name: (recorded[name], loaded.get(name))
            for name, value in self._script.items()
            if name in recorded and value not in (recorded[name], loaded.get(name))
        }
        # Where the loop has set a value by hand before, it may now set the script's new one.
        self._doubtful = {
            name: (old, now)
            for name, (old, now) in changed.items()
            if old != now and ".param_groups[" in name
        }
        self._warn_of({n: old for n, (old, _) in changed.items() if n not in self._doubtful})

    def check_after_step(self) -> None:
        if self._doubtful:
            doubtful, self._doubtful, now = self._doubtful, {}, _settings_of(self._state)
            self._warn_of(
                {
                    name: old
                    for name, (old, kept) in doubtful.items()
                    if _goes_on_from(kept, now.get(name), old, self._script[name])
                }
            )

    def _warn_of(self, ignored: dict[str, str]) -> None:
        if not ignored:
            return
        self.record = self.record | ignored
        named = [f"{n} was {old} and is {self._script[n]}" for n, old in ignored.items()]
        more = f"; and {len(named) - 4:,} more" if len(named) > 4 else ""
        advice = "To change a setting, assign it after Run(...)."
        if any(name.endswith("]['lr']") and ".param_groups[" in name for name in ignored):
            advice = learning_rates.advice(next(iter(self._schedulers().values()), None))
        warnings.warn(
            f"The script's settings have changed since this run began: {'; '.join(named[:4])}{more}"
            f". A resume takes them from the checkpoint, so that change is ignored. {advice} For a "
            "new run, pass another folder.",
            stacklevel=1,
        )

    def check_schedulers_are_saved(self) -> None:
        plain = torch.nn.Module | Optimizer | torch.amp.GradScaler
        others = [extra for extra in self._state.extras.values() if not isinstance(extra, plain)]
        for name, optimizer in self._state.optimizers():
            if self.knows_no_past or name in self._unsaved or not compat.has_scheduler(optimizer):
                continue
            if not any(_may_save_the_scheduler(extra, optimizer) for extra in others):
                self._unsaved.add(name)
                warnings.warn(
                    f"The {name} has a learning rate scheduler that is not in extras. It is not "
                    "saved, so a resumed run would start its schedule over. Pass "
                    'extras={"scheduler": scheduler} from the start of the run.',
                    stacklevel=1,
                )

    def note_run_is_made(self) -> None:
        self._loaded = self.remember() | _rates_of(self._state)
        self._after_run = {
            name: learning_rates.twin(each) for name, each in self._schedulers().items()
        }

    def check_before_first_loop(self, steps: int) -> bool:
        """Warn of a rate set by hand that a scheduler will overwrite. Say if anything was set."""
        after_run, self._after_run = self._after_run, {}
        for name, before in after_run.items():
            learning_rates.check_it_lasts(name, self._state.extras[name], before, steps)
        loaded, self._loaded = self._loaded, None
        return loaded is not None and loaded != _settings_of(self._state) | _rates_of(self._state)

    def _schedulers(self) -> dict[str, Any]:
        return {n: each for n, each in self._state.extras.items() if isinstance(each, LRScheduler)}

    def remember(self) -> dict[str, str]:
        """Note the settings as the run leaves them, so that a later change by hand shows."""
        _known[self._state.optimizer] = known = _Known(self._script, _settings_of(self._state))
        return known.last_seen


def _goes_on_from(kept: str | None, now: str | None, old: str, new: str) -> bool:
    """Tell whether a value follows the checkpoint's, and not the script's change from old to new.

    >>> _goes_on_from("0.5", "0.49", "1", "2"), _goes_on_from("0.5", "0.98", "1", "2")
    (True, False)
    """
    try:
        moved = float(now or "") / float(kept or "")
        return abs(moved - 1) < 0.1 * abs(float(new) / float(old) - 1)
    except (ValueError, ZeroDivisionError):
        return now == kept


def _may_save_the_scheduler(extra: Any, optimizer: Optimizer) -> bool:
    if isinstance(extra, LRScheduler) and hasattr(extra, "optimizer"):
        return extra.optimizer is optimizer
    return any(each is optimizer for _, each in Reach(extra).found)


def _rates_of(state: TrainingState) -> dict[str, str]:
    return {
        name: str(_as_text([group.get("lr") for group in optimizer.param_groups]))
        for name, optimizer in state.optimizers()
    }


def _settings_of(state: TrainingState) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, optimizer in state.optimizers():
        for number, group in enumerate(optimizer.param_groups):
            group = dict(group)
            # The script's rate, and not the schedule's share of it.
            group["lr"] = group.pop("initial_lr", group.get("lr"))
            found.update(_leaves(f"{name}.param_groups[{number}]", group))
    for name, extra in state.extras.items():
        if isinstance(extra, LRScheduler) or _acts_as_a_scheduler(extra):
            found.update(_leaves(f"extras[{name!r}]", extra.state_dict()))
    return found


def _acts_as_a_scheduler(extra: Any) -> bool:
    """Tell one that is written by hand, or timm's: it holds an optimizer, and steps."""
    holds_one = any(isinstance(each, Optimizer) for each in attributes(extra).values())
    return holds_one and callable(getattr(extra, "step", 0)) and not isinstance(extra, Optimizer)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if (text := _as_text(value)) is not None:
        yield path, text
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in _NOT_SETTINGS:
                yield from _leaves(f"{path}[{key!r}]", item)


def _as_text(value: Any) -> str | None:
    """Return one text for equal settings, however they are typed, or None if it is not one.

    >>> _as_text(1.0), _as_text((0.9, torch.tensor(2))), _as_text({30: 1}), _as_text(print)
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
    if isinstance(value, list | tuple) and None not in (texts := list(map(_as_text, value))):
        text = f"[{', '.join(map(str, texts))}]"
        return text if len(text) < 200 else f"a list with the digest {digests.of_value(text)}"
    return None
