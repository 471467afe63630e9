"""`Trainer`, and the callback that keeps the loader's position in its checkpoints.

`Trainer` fetches a whole accumulation window ahead, and resumes by reading past the batches that it
has counted. Here the batches are read without moving the loader, a callback moves it past each one
that was trained on, and its state travels in `trainer_state.json`, so nothing is read twice.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any, Literal

import transformers
from torch.utils.data import IterableDataset
from transformers import TrainerState, TrainingArguments

from samerun._compat import TRANSFORMERS, replaced
from samerun._compat.transformers import FEATURE, check_exact, check_release, collator_of
from samerun._errors import ResumeError, check_choice
from samerun._loader.evaluation import EvaluationPass, check_has_no_holes
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._storage.paths import local_path, url_in
from samerun.accelerate import PreparedEvaluation, serve
from samerun.torch._trainer_run import Options
from samerun.transformers import _checks
from samerun.transformers._batches import (
    MicroBatchEvaluation,
    TrainerBatches,
    TrainerSteps,
    padded,
)
from samerun.transformers._exact import Exact
from samerun.transformers._prepared import TrlData

_KEY = "samerun"  # in `TrainerState.stateful_callbacks`
_MICRO_BATCHES_PER_EVALUATION_STEP = 48  # All are read at once, and most rank counts divide it.


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose data sets may be loaders. Other data sets work as usual.

    Each step of a loader is one batch, so `per_device_train_batch_size` and its like are unused.
    To combine it with another subclass, list it first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        on_change: What to do if the training loader differs from the checkpoint's: see
            `Loader.load_state_dict`.
        exact: Gives the same weights on any number of ranks and through any resume, and writes a
            journal into `output_dir`. Each step of the loader, which needs a `micro_batch_size`,
            is then one step of the optimizer. Changes results.
        threads: With `exact`, as for `Run`. Changes results.
        summation: With `exact`, as for `Run`. Changes results. All other arguments are those of
            the next base class.
    """

    __module__ = "samerun.transformers"

    def __init__(
        self,
        *args: Any,
        on_change: OnChange = "raise",
        exact: bool = False,
        threads: int = 1,
        summation: Literal["ordered", "pairwise"] = "ordered",
        **kwargs: Any,
    ) -> None:
        check_choice("on_change", on_change, ON_CHANGE)
        check_choice("exact", exact, (True, False))
        options = Options(threads, summation).checked()
        if not exact and options != (1, "ordered"):
            raise ValueError("threads= and summation= are options of exact=True. Pass that too.")
        check_release()
        for value in (*args, *kwargs.values()):
            if isinstance(value, TrainingArguments):
                if url_in(value.output_dir):
                    value.output_dir = str(local_path(value.output_dir, "output_dir"))
                if exact:
                    _checks.check_arguments(value)
        self._samerun_exact: Exact | None = None
        if exact:
            self._samerun_data = data = TrlData(type(self), args, kwargs)
            super().__init__(*data.args, **data.kwargs)
            data.give_back(self)
            check_exact(self)
            _checks.check_trainer(self, Trainer)
            self._samerun_exact = Exact(self, options, on_change)
            self.callback_handler.callbacks.insert(0, self._samerun_exact)
        else:
            super().__init__(*args, **kwargs)
        TRANSFORMERS.require_of(self, FEATURE, "gather_function", "callback_handler.callbacks")
        self._samerun_served: weakref.WeakSet[Loader] = weakref.WeakSet()
        self.callback_handler.callbacks.insert(0, _PositionCallback(on_change))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._samerun_exact is None:
            return super().train(*args, **kwargs)
        _checks.check_trainer(self, Trainer)
        check_loader(_checks.check_training_data(self.train_dataset))
        asked = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
        with self._samerun_exact.training(asked) as checkpoint:
            return super().train(checkpoint, *args[1:], **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._samerun_exact is None:
            return super().evaluate(*args, **kwargs)
        given = args[0] if args else kwargs.pop("eval_dataset", None)
        with self._samerun_data.for_evaluate(self, given) as data:
            return super().evaluate(data, *args[1:], **kwargs)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size cannot change a loader's global_batch_size. Turn it off."
            )
        loader = self._samerun_serve(self.train_dataset)
        if self._samerun_exact is None:
            return TrainerBatches(loader)
        return TrainerSteps(loader, getattr(self.model, "main_input_name", "input_ids"))

    def get_resumed_dataloader(self, dataloader: object, num_batches: int) -> Any:
        if isinstance(dataloader, TrainerBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        batches = self._samerun_evaluation(data, "get_eval_dataloader")
        return super().get_eval_dataloader(eval_dataset) if batches is None else batches

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self.get_eval_dataloader(test_dataset)
        batches = self._samerun_evaluation(test_dataset, "get_test_dataloader")
        return super().get_test_dataloader(test_dataset) if batches is None else batches

    def evaluation_loop(self, dataloader: object, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedEvaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self._samerun_exact and isinstance(dataloader, MicroBatchEvaluation):
            with self._samerun_exact.evaluating(dataloader):
                return super().evaluation_loop(dataloader, *args, **kwargs)
        rows = dataloader.steps.schedule.micro_batch_size or 1

        def gather(outputs: object) -> object:
            return self.accelerator.gather_for_metrics(padded(outputs, rows))

        with replaced(self, "gather_function", gather):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def num_examples(self, dataloader: object) -> int:
        if isinstance(dataloader, PreparedEvaluation):
            return dataloader.steps.core.order.epoch_order.length
        if isinstance(dataloader, TrainerBatches):
            return core_of(dataloader.loader).order.epoch_order.length
        return int(super().num_examples(dataloader))

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        if not isinstance(self.train_dataset, Loader):
            return int(super().get_total_train_batch_size(args))
        size = core_of(self.train_dataset).order.global_batch_size
        return int(size * args.gradient_accumulation_steps)

    def _samerun_evaluation(self, data: Any, method: str) -> PreparedEvaluation | None:
        """Return the batches to evaluate on, or None to leave them to the next base's `method`."""
        rows = self.args.per_device_eval_batch_size
        if self._samerun_exact is not None and not isinstance(data, Loader | IterableDataset):
            is_stock = getattr(super(), method).__func__ is getattr(transformers.Trainer, method)
            if is_stock and hasattr(data, "__len__"):
                data = Loader(data, global_batch_size=rows * _MICRO_BATCHES_PER_EVALUATION_STEP)
        if not isinstance(data, Loader):
            return None
        core = core_of(self._samerun_serve(data))
        if self._samerun_exact is None:
            return PreparedEvaluation(
                self.accelerator, EvaluationPass.of_equal_shares(core, "keep")
            )
        check_has_no_holes(core)
        return MicroBatchEvaluation(self.accelerator, EvaluationPass.of_micro_batches(core, rows))

    def _samerun_serve(self, loader: Loader) -> Loader:
        """Give a loader this process's rank and the trainer's collator, once."""
        if loader not in self._samerun_served:
            serve(core_of(loader), self.accelerator, splits_model=self.get_tp_size() > 1)
            core_of(loader).lend_collate(collator_of(self))
            self._samerun_served.add(loader)
        return loader


class _PositionCallback(transformers.TrainerCallback):  # type: ignore[misc]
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
        if not isinstance(train_dataloader, TrainerBatches):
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
