"""The Hugging Face `Trainer`, taking loaders where it takes data sets.

`Trainer` fetches a whole accumulation window ahead, and resumes by reading past the batches that it
has counted. Here the batches are read without moving the loader, a callback moves it past each one
that was trained on, and its state travels in `trainer_state.json`, so nothing is read twice.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from samerun._compat import TRANSFORMERS
from samerun._compat.transformers import FEATURE, check_release, collator_of
from samerun._errors import ResumeError, check_choice
from samerun._loader.evaluation import EvaluationPass
from samerun._loader.loader import Loader, core_of
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._order.schedule import ENDLESS
from samerun._samples.types import Batch
from samerun._storage.paths import local_path, url_in

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch import Tensor
    from transformers import TrainerState, TrainingArguments

__all__ = ["Trainer"]

_transformers = TRANSFORMERS.load(FEATURE)

# Imported after `load`, so that the error for a missing extra names transformers.
from samerun.accelerate import PreparedEvaluation, serve  # noqa: E402

_KEY = "samerun"  # in `TrainerState.stateful_callbacks`


class Trainer(_transformers.Trainer):  # type: ignore[misc,name-defined]
    """A `transformers.Trainer` whose data sets may be loaders. Other data sets work as usual.

    Each step of a loader is one batch, so `per_device_train_batch_size` and its like are unused.
    To combine it with another subclass, list it first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        on_change: What to do if the training loader differs from the checkpoint's: see
            `Loader.load_state_dict`. All other arguments are those of the next base class.
    """

    gather_function: Any

    def __init__(self, *args: Any, on_change: OnChange = "raise", **kwargs: Any) -> None:
        check_choice("on_change", on_change, ON_CHANGE)
        check_release()
        for value in (*args, *kwargs.values()):
            if isinstance(value, _transformers.TrainingArguments) and url_in(value.output_dir):
                value.output_dir = str(local_path(value.output_dir, "output_dir"))
        super().__init__(*args, **kwargs)
        TRANSFORMERS.require_of(self, FEATURE, "gather_function", "callback_handler.callbacks")
        self._samerun_served: weakref.WeakSet[Loader] = weakref.WeakSet()
        self.callback_handler.callbacks.insert(0, _PositionCallback(on_change))

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size cannot change a loader's global_batch_size. Turn it off."
            )
        return _TrainerBatches(self._samerun_serve(self.train_dataset))

    def get_resumed_dataloader(self, dataloader: object, num_batches: int) -> Any:
        if isinstance(dataloader, _TrainerBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, Loader):
            return super().get_eval_dataloader(eval_dataset)
        steps = EvaluationPass.of_equal_shares(core_of(self._samerun_serve(data)), "keep")
        return PreparedEvaluation(self.accelerator, steps)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: object, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedEvaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        usual, rows = self.gather_function, dataloader.steps.schedule.micro_batch_size
        assert rows is not None
        self.gather_function = partial(_gather, self.accelerator, rows)
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = usual

    def num_examples(self, dataloader: object) -> int:
        if isinstance(dataloader, PreparedEvaluation):
            return dataloader.steps.core.order.epoch_order.length
        if isinstance(dataloader, _TrainerBatches):
            return core_of(dataloader.loader).order.epoch_order.length
        return int(super().num_examples(dataloader))

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        if not isinstance(self.train_dataset, Loader):
            return int(super().get_total_train_batch_size(args))
        size = core_of(self.train_dataset).order.global_batch_size
        return int(size * args.gradient_accumulation_steps)

    def _samerun_serve(self, loader: Loader) -> Loader:
        """Give a loader this process's rank and the trainer's collator, once."""
        if loader not in self._samerun_served:
            serve(core_of(loader), self.accelerator, splits_model=self.get_tp_size() > 1)
            core_of(loader).lend_collate(collator_of(self))
            self._samerun_served.add(loader)
        return loader


def _gather(accelerator: Accelerator, rows: int, outputs: object) -> object:
    """Gather the real rows. Short shares are padded first, and a loss counts once for each row."""
    from accelerate.utils import recursively_apply

    def pad(tensor: Tensor) -> Tensor:
        if not tensor.ndim or len(tensor) == rows:
            return tensor
        return tensor[[row % len(tensor) for row in range(rows)]]

    return accelerator.gather_for_metrics(recursively_apply(pad, outputs))


class _TrainerBatches:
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


class _PositionCallback(_transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    """Moves the loader with training, and keeps its state in the one that `Trainer` saves."""

    def __init__(self, on_change: OnChange) -> None:
        self._on_change = on_change
        self._loader: Loader | None = None
        self._first: Mapping[str, object] = {}
        self._latest: Mapping[str, object] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: object, **given: object
    ) -> None:
        train_dataloader = given["train_dataloader"]
        if not isinstance(train_dataloader, _TrainerBatches):
            self._loader = None
            return
        self._loader = loader = train_dataloader.loader
        cursor = core_of(loader).cursor
        if loader.state_dict() == self._latest:  # Another train() or trial gets the same batches.
            loader.load_state_dict(self._first)
        self._first = cursor.state_at(cursor.committed)
        if args.max_steps <= 0:  # After skipped steps or a change, Trainer's count runs over.
            train_dataloader.stop_epoch = loader.epoch + math.ceil(args.num_train_epochs)
        if state.global_step >= state.max_steps:  # Without a len(), Trainer takes one more step.
            train_dataloader.stop_epoch = 0
        if state.global_step and not args.ignore_data_skip:
            if _KEY not in state.stateful_callbacks:
                raise ResumeError(
                    "The checkpoint holds no position of a samerun Loader. To go on from its "
                    "weights with the start of the data, pass ignore_data_skip=True."
                )
            loader.load_state_dict(state.stateful_callbacks[_KEY], on_change=self._on_change)
        state.stateful_callbacks[_KEY] = self._latest = cursor.state_at(cursor.committed)

    def on_substep_end(self, *_: object, **given: object) -> None:
        if self._loader is not None:
            core_of(self._loader).cursor.consume()
            self._latest = self._loader.state_dict()

    def on_step_end(self, args: object, state: TrainerState, *_: object, **given: object) -> None:
        if self._loader is not None:
            self.on_substep_end()
            state.stateful_callbacks[_KEY] = self._latest
