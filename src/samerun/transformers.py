"""The Hugging Face `Trainer`, taking loaders where it takes data sets.

`Trainer` fetches a whole accumulation window ahead, and resumes by reading past the batches that it
has counted. Here the batches are read without moving the loader, a callback moves it past each one
that was trained on, and its state travels in `trainer_state.json`, so nothing is read twice.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from samerun._compat import TRANSFORMERS
from samerun._errors import ResumeError, check_choice
from samerun._loader import ahead, passes
from samerun._loader.loader import Loader
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._order.schedule import ENDLESS
from samerun._storage.paths import local_path, url_in

__all__ = ["Trainer"]

_FEATURE = "samerun.transformers"
_transformers = TRANSFORMERS.load(_FEATURE)

from samerun.accelerate._prepared import _Evaluation, _operations, _serve  # noqa: E402  (after that message)

_KEY = "samerun"
# Those that are overridden here would be left uncalled, with no error, if the base class lost them.
_NAMES = (
    *("Trainer.get_train_dataloader", "Trainer.get_resumed_dataloader", "Trainer.num_examples"),
    *("Trainer.get_eval_dataloader", "Trainer.get_test_dataloader", "Trainer.evaluation_loop"),
    *("Trainer.get_total_train_batch_size", "Trainer.get_tp_size"),
    *("Trainer._get_collator_with_removed_columns", "TrainerState.stateful_callbacks"),
    *("TrainerCallback.on_substep_end", "TrainerCallback.on_step_end"),
)


class Trainer(_transformers.Trainer):  # type: ignore[misc,name-defined]
    """A `transformers.Trainer` whose data sets may be loaders. Others are treated as ever.

    Each step of a loader is one batch, so `per_device_train_batch_size` and its like are unused.
    To combine it with another subclass, list it first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        on_change: What to do if the training loader differs from the checkpoint's: see
            `Loader.load_state_dict`. All other arguments are those of the next base class.
    """

    gather_function: Any

    def __init__(self, *args: Any, on_change: OnChange = "raise", **kwargs: Any) -> None:
        check_choice("on_change", on_change, ON_CHANGE)
        TRANSFORMERS.check(_FEATURE, *(f"transformers:{name}" for name in _NAMES))
        for value in (*args, *kwargs.values()):
            if isinstance(value, _transformers.TrainingArguments) and url_in(value.output_dir):
                value.output_dir = str(local_path(value.output_dir, "output_dir"))
        super().__init__(*args, **kwargs)
        TRANSFORMERS.require_of(self, _FEATURE, "gather_function", "callback_handler.callbacks")
        self._samerun_served: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._samerun_position = _Position(on_change)
        self.callback_handler.callbacks.insert(0, self._samerun_position)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size cannot change a loader's global_batch_size. Turn it off."
            )
        return _Training(self._samerun_serve(self.train_dataset))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Training):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, Loader):
            return super().get_eval_dataloader(eval_dataset)
        steps = passes.Evaluation.of_equal_shares(self._samerun_serve(data), "keep")
        return _Evaluation(self.accelerator, steps)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        usual, rows = self.gather_function, dataloader.steps.schedule.micro_batch_size
        assert rows is not None
        self.gather_function = partial(_gather, self.accelerator, rows)
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = usual

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Evaluation):
            return dataloader.steps.loader._order.course.length
        if isinstance(dataloader, _Training):
            return dataloader.loader._order.course.length
        return int(super().num_examples(dataloader))

    def get_total_train_batch_size(self, args: Any) -> int:
        if not isinstance(self.train_dataset, Loader):
            return int(super().get_total_train_batch_size(args))
        return int(self.train_dataset._order.global_batch_size * args.gradient_accumulation_steps)

    def _samerun_serve(self, loader: Loader) -> Loader:
        if loader not in self._samerun_served:
            _serve(loader, self.accelerator, splits_model=self.get_tp_size() > 1)
            collate = self._get_collator_with_removed_columns(self.data_collator, "samerun")
            passes.lend_collate(loader, collate)
            self._samerun_served.add(loader)
        return loader


def _gather(accelerator: Any, rows: int, outputs: Any) -> Any:
    """Gather the real rows. Short shares are filled first, and a loss counts once for each row."""

    def fill(tensor: Any) -> Any:
        if not tensor.ndim or len(tensor) == rows:
            return tensor
        return tensor[[row % len(tensor) for row in range(rows)]]

    return accelerator.gather_for_metrics(_operations.recursively_apply(fill, outputs))


class _Training:
    """The batches from the position on. `Trainer` ends each epoch by its own count."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.stop_epoch = ENDLESS

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for step in passes.onwards(self.loader, self.stop_epoch):
            yield passes.as_tensors(self.loader, step.batch)


class _Position(_transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    """Moves the loader with training, and keeps its state in the one that `Trainer` saves."""

    def __init__(self, on_change: OnChange) -> None:
        self._on_change = on_change
        self._loader: Loader | None = None
        self._first: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any
    ) -> None:
        if not isinstance(train_dataloader, _Training):
            self._loader = None
            return
        self._loader = loader = train_dataloader.loader
        if loader.state_dict() == self._latest:  # Another train() or trial gets the same batches.
            loader.load_state_dict(self._first)
        self._first = loader._state_at(loader._committed)
        if args.max_steps <= 0:  # After skipped steps or a change, Trainer's count runs over.
            train_dataloader.stop_epoch = loader.epoch + math.ceil(args.num_train_epochs)
        if state.global_step >= state.max_steps:  # Without a len(), it would take one more step.
            train_dataloader.stop_epoch = 0
        if state.global_step and not args.ignore_data_skip:
            if _KEY not in state.stateful_callbacks:
                raise ResumeError(
                    "The checkpoint holds no position of a samerun Loader. To go on from its "
                    "weights with the start of the data, pass ignore_data_skip=True."
                )
            loader.load_state_dict(state.stateful_callbacks[_KEY], on_change=self._on_change)
        state.stateful_callbacks[_KEY] = self._latest = loader._state_at(loader._committed)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is not None:
            ahead.consume(self._loader)
            self._latest = self._loader.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader is not None:
            self.on_substep_end(args, state, control)
            state.stateful_callbacks[_KEY] = self._latest
