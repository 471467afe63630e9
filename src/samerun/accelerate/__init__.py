"""Accelerate: a loader that the accelerator treats as one of its own.

`accelerator.prepare` hands a `Loader` back untouched, so it is never sharded twice. But nothing
then moves its batches to the device, or tells `accumulate` and `gather_for_metrics` where an epoch
ends. `prepare` adds that, and reads nothing ahead.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from samerun._compat.accelerate import load_accelerate
from samerun._errors import check_choice, show
from samerun._loader.evaluation import EvaluationPass
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._loader.resuming import ON_CHANGE, OnChange

load_accelerate()

from accelerate import Accelerator  # noqa: E402

from samerun.accelerate._prepared import PreparedEvaluation, PreparedTraining, serve  # noqa: E402

__all__ = ["prepare"]


def prepare(
    accelerator: Accelerator,
    loader: Loader,
    *,
    training: bool = True,
    on_change: OnChange = "raise",
) -> Iterable[Any]:
    """Return the loader's batches as tensors on the device, in place of `accelerator.prepare`.

    The result has the loader's `len()`, if any, and each loop over it is an epoch.

    Args:
        accelerator: An `accelerate.Accelerator`.
        loader: Each of its steps is one batch.
        training: If true, `save_state` and `load_state` carry the position, and prepared schedulers
            take one step for each of the optimizer's. If false, every loop is the whole epoch in
            equal shares, so that `gather_for_metrics` gives each sample once, in order.
        on_change: What `load_state` does if the loader differs from the checkpoint's: see
            `Loader.load_state_dict`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator={show(accelerator)} is not an Accelerator. Pass it first.")
    check_loader(loader)
    check_choice("on_change", on_change, ON_CHANGE)
    serve(core_of(loader), accelerator)
    if not training:
        return PreparedEvaluation(
            accelerator, EvaluationPass.of_equal_shares(core_of(loader), "pad")
        )
    prepared = PreparedTraining(accelerator, loader, on_change)
    accelerator.register_for_checkpointing(prepared)
    return prepared
