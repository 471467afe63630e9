"""Accelerate: a loader that the accelerator treats as one of its own.

`accelerator.prepare` hands a `Loader` back untouched, so it is never sharded twice. But nothing
then moves its batches to the device, or tells `accumulate` and `gather_for_metrics` where an epoch
ends. `prepare` adds that, and reads nothing ahead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from samerun._compat import accelerate as compat
from samerun._errors import check_choice, show
from samerun._loader.core import LoaderCore
from samerun._loader.evaluation import EvaluationPass
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._samples.types import Batch
from samerun._world import World

compat.load()

from accelerate import Accelerator, utils  # noqa: E402
from accelerate.data_loader import DataLoaderStateMixin  # noqa: E402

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
    core = check_loader(loader)
    check_choice("on_change", on_change, ON_CHANGE)
    serve(core, accelerator)
    if not training:
        return PreparedEvaluation(accelerator, EvaluationPass.of_equal_shares(core, "pad"))
    prepared = _PreparedTraining(accelerator, loader, on_change)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def serve(core: LoaderCore, accelerator: Accelerator, *, splits_model: bool = False) -> None:
    """Make a loader serve the accelerator's process."""
    compat.check_accelerator(accelerator)
    config = accelerator.parallelism_config
    splits_model = splits_model or bool(config and config.non_data_parallel_size > 1)
    if core.world_is_detected and splits_model:
        raise ValueError(
            "Under tensor, context or sequence parallelism several processes need the same rows. "
            "Pass the loader the data-parallel rank: world=samerun.torch.world(mesh['dp'])."
        )
    core.serve(World(rank=accelerator.process_index, world_size=accelerator.num_processes))


class _Prepared(DataLoaderStateMixin):  # type: ignore[misc]
    """Accelerate reads `end_of_dataloader` and `remainder` from the innermost running loop."""

    def __init__(self, accelerator: Accelerator, core: LoaderCore) -> None:
        self.gradient_state = accelerator.gradient_state
        self._accelerator, self._core = accelerator, core

    def __iter__(self) -> Iterator[Batch]:
        accelerator = self._accelerator
        self.begin()
        try:
            for batch in self._batches():
                batch = self._core.reader.as_tensors(batch)
                if accelerator.device_placement:
                    device, non_blocking = accelerator.device, accelerator.non_blocking
                    batch = utils.send_to_device(batch, device, non_blocking=non_blocking)
                yield batch
        finally:
            self.end()

    def _batches(self) -> Iterator[Batch]:
        raise NotImplementedError


class _PreparedTraining(_Prepared):
    def __init__(self, accelerator: Accelerator, loader: Loader, on_change: OnChange) -> None:
        super().__init__(accelerator, core_of(loader))
        self._loader, self._on_change = loader, on_change
        self._cursor = self._core.cursor
        self._updated = self._cursor.committed  # the position at the optimizer's last step

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> Mapping[str, object]:
        # No checkpoint holds gradients, so batches that were only accumulated must come again.
        if self._accelerator.sync_gradients:
            return self._loader.state_dict()
        return self._cursor.state_at(self._updated)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._loader.load_state_dict(state, on_change=self._on_change)
        self._updated = self._cursor.committed
        self._accelerator.step = 0

    def _batches(self) -> Iterator[Batch]:
        loader, epoch = self._loader, self._loader.epoch
        compat.step_schedulers_once(self._accelerator)
        position = self._cursor.committed
        for batch in loader:
            self.end_of_dataloader = loader.epoch != epoch
            self.remainder = _rows_before_padding(self._core) if self.end_of_dataloader else -1
            if self._accelerator.sync_gradients:
                self._updated = position
            yield batch
            position = self._cursor.delivered


def _rows_before_padding(core: LoaderCore) -> int:
    """Return how many gathered rows of the epoch's last batch are real, or 0 to keep them all."""
    order, micro = core.order, core.micro_batch_size
    last = core.cursor.committed - 1
    is_in_order = micro is None or micro * core.world.world_size >= order.sizes.at(last)
    is_skipped = order.skips.first_kept(last) > last
    if order.last_batch != "pad" or order.kind != "dataset" or is_skipped or not is_in_order:
        return 0
    return core.schedule.real_rows(last)


class PreparedEvaluation(_Prepared):
    def __init__(self, accelerator: Accelerator, steps: EvaluationPass) -> None:
        super().__init__(accelerator, steps.core)
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def _batches(self) -> Iterator[Batch]:
        schedule = self.steps.schedule
        for step in self.steps:
            self.end_of_dataloader = step.number + 1 == schedule.known_epoch_stop(step.number)
            self.remainder = step.size
            if step.micro_batches:
                yield step.batch
            else:  # This rank has no rows but must run the model, so it takes another's.
                yield self._core.read_spare(schedule, step.number)
