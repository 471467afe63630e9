"""Accelerate: a loader that the accelerator knows as one of its own.

`accelerator.prepare` hands a `Loader` back untouched, so it is never sharded twice. But nothing
then moves its batches to the device, or tells `accumulate` and `gather_for_metrics` where an epoch
ends. `prepare` adds that, and reads nothing ahead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from samerun._compat import ACCELERATE
from samerun._errors import check_choice, import_extra, show
from samerun._loader import ahead, passes
from samerun._loader.loader import Loader
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._world import World

__all__ = ["prepare"]

_FEATURE = "samerun.accelerate"
_OF_AN_ACCELERATOR = "_schedulers", "step", "gradient_state", "parallelism_config", "non_blocking"
_MIXIN = "accelerate.data_loader:DataLoaderStateMixin"
_accelerate = ACCELERATE.load(_FEATURE, f"{_MIXIN}.begin", f"{_MIXIN}.end")
_data_loader = import_extra("accelerate.data_loader", "accelerate", _FEATURE)
_operations = import_extra("accelerate.utils", "accelerate", _FEATURE)


def prepare(
    accelerator: Any, loader: Loader, *, training: bool = True, on_change: OnChange = "raise"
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
    if not isinstance(accelerator, _accelerate.Accelerator):
        raise TypeError(f"accelerator={show(accelerator)} is not an Accelerator. Pass it first.")
    ahead.check_loader(loader)
    check_choice("on_change", on_change, ON_CHANGE)
    _serve(loader, accelerator)
    if not training:
        return _Evaluation(accelerator, passes.Evaluation.of_equal_shares(loader, "pad"))
    prepared = _Training(accelerator, loader, on_change)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def _serve(loader: Loader, accelerator: Any, *, splits_model: bool = False) -> None:
    ACCELERATE.check(_FEATURE)
    ACCELERATE.require_of(accelerator, _FEATURE, *_OF_AN_ACCELERATOR)
    config = accelerator.parallelism_config
    if loader._world_is_detected and (
        splits_model or (config and config.non_data_parallel_size > 1)
    ):
        raise ValueError(
            "Under tensor, context or sequence parallelism several processes need the same rows. "
            "Pass the loader the data-parallel rank: world=samerun.torch.world(mesh['dp'])."
        )
    ahead.serve(loader, World(rank=accelerator.process_index, world_size=accelerator.num_processes))


class _Prepared(_data_loader.DataLoaderStateMixin):  # type: ignore[misc,name-defined]
    """Accelerate reads `end_of_dataloader` and `remainder` from the innermost running loop."""

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self.gradient_state = accelerator.gradient_state
        self._accelerator, self._loader = accelerator, loader

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        self.begin()
        try:
            for batch in self._batches():
                batch = passes.as_tensors(self._loader, batch)
                if accelerator.device_placement:
                    batch = _operations.send_to_device(
                        batch, accelerator.device, non_blocking=accelerator.non_blocking
                    )
                yield batch
        finally:
            self.end()

    def _batches(self) -> Iterator[Any]:
        raise NotImplementedError


class _Training(_Prepared):
    def __init__(self, accelerator: Any, loader: Loader, on_change: OnChange) -> None:
        super().__init__(accelerator, loader)
        self._on_change = on_change
        self._updated = loader._committed  # the position at the optimizer's last step

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        # No checkpoint holds gradients, so batches that were only accumulated must come again.
        if self._accelerator.sync_gradients:
            return self._loader.state_dict()
        return self._loader._state_at(self._updated)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state, on_change=self._on_change)
        self._updated = self._loader._committed
        self._accelerator.step = 0

    def _batches(self) -> Iterator[Any]:
        loader, epoch = self._loader, self._loader.epoch
        # Otherwise they step once for each process, as a torch loader shortens by that factor.
        for scheduler in self._accelerator._schedulers:
            ACCELERATE.require_of(scheduler, _FEATURE, "split_batches")
            scheduler.split_batches = True
        position = loader._committed
        for batch in loader:
            self.end_of_dataloader = loader.epoch != epoch
            self.remainder = _rows_before_filler(loader) if self.end_of_dataloader else -1
            if self._accelerator.sync_gradients:
                self._updated = position
            yield batch
            position = loader._delivered


def _rows_before_filler(loader: Loader) -> int:
    """Return how many gathered rows of the epoch's last batch are real, or 0 to keep them all."""
    order, micro = loader._order, loader._micro_batch_size
    is_in_order = micro is None or micro * loader.world.world_size >= order.global_batch_size
    is_skipped = order.skips.first_kept(loader._committed - 1) >= loader._committed
    if order.last_batch != "pad" or order.kind != "dataset" or is_skipped or not is_in_order:
        return 0
    return order.real_rows(order.steps_per_epoch - 1)


class _Evaluation(_Prepared):
    def __init__(self, accelerator: Any, steps: passes.Evaluation) -> None:
        super().__init__(accelerator, steps.loader)
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def _batches(self) -> Iterator[Any]:
        for step in self.steps:
            self.end_of_dataloader, self.remainder = self.steps.is_last(step), step.size
            yield step.batch if step.micro_batches else self.steps.stand_in(step)
