"""What `Trainer` loops over in place of a data loader, and how it gathers an evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from accelerate.utils import recursively_apply

from samerun import _heartbeat
from samerun._loader.loader import Loader, core_of
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS
from samerun._samples.batches import copy_sample
from samerun._samples.global_rng import seed_all
from samerun._samples.types import Batch
from samerun.accelerate import PreparedEvaluation


class TrainerBatches:
    """The batches from the position on. `Trainer` ends each epoch by its own count."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.stop_epoch = ENDLESS

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        core = core_of(self.loader)
        for step in core.read_epochs(self.stop_epoch):
            yield core.reader.as_tensors(step.batch)


class TrainerSteps(TrainerBatches):
    """Keeps each step's micro-batches apart. `Trainer` gets only what it counts tokens in."""

    step: Step

    def __init__(self, loader: Loader, main_input: str) -> None:
        super().__init__(loader)
        self._main_input = main_input

    def __iter__(self) -> Iterator[Batch]:
        core = core_of(self.loader)
        # An idle rank needs the main input too, or else it skips the collective that counts it.
        empty = {self._main_input: torch.zeros(0)}
        for step in core.read_epochs(self.stop_epoch, allow_empty=True):
            self.step = step
            for micro in step.micro_batches:
                micro.batch = core.reader.as_tensors(micro.batch)
            yield empty | self._joined(self._main_input, "attention_mask")

    def _joined(self, *names: str) -> dict[str, torch.Tensor]:
        batches = [m.batch for m in self.step.micro_batches if isinstance(m.batch, Mapping)]
        return {
            name: torch.cat([batch[name].flatten() for batch in batches])
            for name in names
            if batches and all(torch.is_tensor(batch.get(name)) for batch in batches)
        }


class MicroBatchEvaluation(PreparedEvaluation):
    """Gives each rank one of the loader's micro-batches at a time, under its seed."""

    gathers_loss_next = False
    """The trainer gathers a batch's loss before its other outputs."""
    _own_rows = 0
    place: tuple[int, int] | None = None
    """The step and the index of this rank's micro-batch, or None if it has a spare."""

    def __len__(self) -> int:
        order, steps = self.steps.schedule.order, len(self.steps)
        last = order.epoch_order.length - (steps - 1) * order.global_batch_size
        return (steps - 1) * len(self._starts(order.global_batch_size)) + len(self._starts(last))

    def gather(self, outputs: object) -> object:
        """Join the ranks' outputs, without the spares'. A loss counts once for each row."""
        if self.gathers_loss_next:
            self.gathers_loss_next, outputs = False, padded(outputs, self._own_rows or 1)
        return recursively_apply(self._gather_tensor, outputs)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, tensor if tensor.ndim else tensor[None]
        own = torch.tensor([len(tensor) if self._own_rows else 0], device=tensor.device)
        lengths = accelerator.gather(own).tolist()
        shares = accelerator.gather(accelerator.pad_across_processes(tensor, dim=0))
        parts = zip(shares.tensor_split(len(lengths)), lengths, strict=True)
        return torch.cat([share[:length] for share, length in parts])

    @property
    def _micro_batch_size(self) -> int:
        return self.steps.schedule.micro_batch_size or 1

    def _starts(self, size: int) -> range:
        return range(0, size, self._micro_batch_size * self._core.world.world_size)

    def _batches(self) -> Iterator[Batch]:
        schedule, spare = self.steps.schedule, None
        for step in self.steps:
            is_last = step.number + 1 == schedule.known_epoch_stop(step.number)
            for turn, start in enumerate(starts := self._starts(step.size)):
                self.remainder = min(step.size - start, starts.step)
                self.end_of_dataloader = is_last and start == starts[-1]
                _heartbeat.beat()
                if turn < len(step.micro_batches):
                    micro = step.micro_batches[turn]
                    self.place, self._own_rows = (step.number, micro.index), len(micro.ids)
                    seed_all(micro.seed)
                    yield micro.batch
                else:  # This rank has no rows but must run the model, so it takes another's.
                    self.place, self._own_rows = None, 0
                    spare = self._core.read_spare(schedule, step.number) if spare is None else spare
                    yield copy_sample(spare)


def padded(outputs: object, rows: int) -> object:
    """Give each tensor so many rows by repeating its own. So a loss counts once for each row."""

    def pad(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or len(tensor) == rows:
            return tensor
        return tensor[[row % len(tensor) for row in range(rows)]]

    return recursively_apply(pad, outputs)
