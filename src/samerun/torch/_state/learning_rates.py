"""How to change a learning rate by hand, and whether its scheduler will keep the change."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from types import SimpleNamespace
from typing import Any

from torch.optim import lr_scheduler

_MOST_STEPS_TRIED = 20_000

_IN_EACH_GROUP = (
    "To change the learning rate to `new`, do this after Run(...). For each group: "
    '`factor = new / group["initial_lr"]`, `group["lr"] *= factor`, `group["initial_lr"] = new`. '
    "Then set `scheduler.base_lrs = [new] * len(optimizer.param_groups)`"
)
_BESIDES = {
    lr_scheduler.OneCycleLR: ', and multiply each group\'s "max_lr" and "min_lr" by factor',
    lr_scheduler.CyclicLR: ", and multiply each of scheduler.max_lrs by factor",
    lr_scheduler.SequentialLR: ", on each of the schedulers inside the SequentialLR",
    lr_scheduler.ChainedScheduler: ", on each of the schedulers inside the ChainedScheduler",
}


def advice(scheduler: Any) -> str:
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return 'To change the learning rate, set each group["lr"] after Run(...).'
    besides = (text for kind, text in _BESIDES.items() if isinstance(scheduler, kind))
    return f"{_IN_EACH_GROUP}{next(besides, '')}."


def twin(scheduler: Any) -> Any:
    """Return a copy of a scheduler that steps copies of its groups, or None if it has no copy."""
    with contextlib.suppress(Exception):
        groups = [copy.deepcopy(each | {"params": []}) for each in scheduler.optimizer.param_groups]
        stand_in = SimpleNamespace(param_groups=groups, step=None)
        return copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in})
    return None


def check_it_lasts(name: str, scheduler: Any, before: Any, steps: int) -> None:
    """Warn if a rate differs from that of the twin `before`, and yet returns to its schedule."""
    if before is None or len(wanted := _rates(scheduler)) != len(old := _rates(before)):
        return
    if not (changed := [n for n, rate in enumerate(wanted) if rate != old[n]]):
        return
    steps = min(max(steps, 1), _MOST_STEPS_TRIED)
    with_change, without = _future(twin(scheduler), steps), _future(before, steps)
    for n in changed if without and len(with_change) == len(without) else ():
        # Not at every step, since any two schedules may end on one floor.
        for at in 0, max(range(len(without)), key=lambda at: without[at][n]):
            if math.isclose(rate := with_change[at][n], without[at][n]) and rate != wanted[n]:
                when = f"{at + 1:,} steps from now it" if at else "its next step"
                warnings.warn(
                    f"The learning rate (lr) was set to {wanted[n]:g} after Run(...), but the "
                    f"{type(scheduler).__name__} in extras[{name!r}] ignores that: {when} sets "
                    f"{rate:g}. {advice(scheduler)}",
                    stacklevel=1,
                )
                return


def _future(scheduler: Any, steps: int) -> list[list[float]]:
    """Return the rates after each step that it can take. One that needs a metric takes none."""
    rates = []
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        for _ in range(steps):
            scheduler.step()
            rates.append(_rates(scheduler))
    return rates


def _rates(scheduler: Any) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]
