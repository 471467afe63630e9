"""`exact=True`: the trainer's loop, with the gradients of a `Run`.

The trainer sees one batch for each step. Its `training_step` is called once for each micro-batch,
with an accelerator that knows no other process and only takes note of the loss. The run weights
that loss, runs backward, and adds the gradients. Clipping and all the rest stay the trainer's.

Methods are replaced on the trainer itself, and only while it trains or evaluates. So a subclass's
`training_step` gets micro-batches, wherever it stands among the bases.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from samerun import _trial
from samerun._compat import replaced
from samerun._compat import transformers as compat
from samerun._loader.resuming import OnChange
from samerun._run_folder.folder import checked_path
from samerun.torch._checkpoints import conditions
from samerun.torch._state.training_state import capture_generators, restore_generators
from samerun.torch._tensors import digests
from samerun.torch._trainer_run import Options, Origin, TrainerRun
from samerun.transformers import _resuming
from samerun.transformers._batches import MicroBatchEvaluation, TrainerSteps
from samerun.transformers._checks import NAME

_KEY = "samerun_run"  # in `TrainerState.stateful_callbacks`
_TIMES = "_runtime", "_per_second", "_preparation_time"
_CONTROLS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_save",
    "should_evaluate",
    "should_log",
)


class Exact(TrainerCallback):  # type: ignore[misc]
    """It is the first callback after the one that moves the loader."""

    _steps: TrainerSteps

    def __init__(self, trainer: Any, options: Options, on_change: OnChange) -> None:
        self._trainer, self._options, self._on_change = trainer, options, on_change
        self._named_folder = checked_path(trainer.args.output_dir)
        if _trial.grant():
            trainer.args.output_dir = str(_trial.folder_for(self._named_folder))
        self._run: TrainerRun | None = None
        self._checkpoint: str | None = None
        self._is_restart = False
        self._trl_metrics = compat.TrlMetrics(trainer)

    @contextlib.contextmanager
    def training(self, resume_from_checkpoint: object) -> Iterator[str | bool | None]:
        """Wrap `train`, and yield the checkpoint that it is to resume from."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        last = _LastCallback(lambda flags: self._open_run.on_any_rank(flags))
        chosen, self._is_restart = _resuming.choose_checkpoint(trainer.args, resume_from_checkpoint)
        self._run, self._checkpoint = None, chosen if isinstance(chosen, str) else None
        without_ddp = partial(accelerator.prepare_model, evaluation_mode=True)
        with (
            replaced(accelerator, "prepare_model", without_ddp),
            replaced(
                accelerator, "clip_grad_norm_", partial(self._clip, accelerator.clip_grad_norm_)
            ),
            replaced(trainer, "training_step", partial(self._take_step, trainer.training_step)),
            replaced(trainer, "save_model", partial(self._save_model, trainer.save_model)),
            # A second evaluation of one step would count against early stopping.
            replaced(trainer.args, "eval_on_start", trainer.args.eval_on_start and not chosen),
            compat.without_saved_generators(trainer),
        ):
            trainer.add_callback(last)
            try:
                yield chosen
            except BaseException as error:
                if self._run is not None:
                    self._run.close(error)
                raise
            finally:
                trainer.remove_callback(last)

    @contextlib.contextmanager
    def evaluating(self, batches: MicroBatchEvaluation) -> Iterator[None]:
        """Wrap `evaluation_loop`."""
        trainer, device = self._trainer, self._trainer.args.device
        prediction_step, generators = trainer.prediction_step, capture_generators(device)

        preprocess = trainer.preprocess_logits_for_metrics

        def predict_alone(*args: object, **kwargs: object) -> object:
            with self._alone(), self._trl_metrics.set_aside(batches.place):
                loss, logits, labels = prediction_step(*args, **kwargs)
            batches.gathers_loss_next = loss is not None
            if preprocess and logits is not None:  # Before they are padded to the other ranks'.
                logits = preprocess(logits, labels)
            return loss, logits, labels

        try:
            with (
                conditions.pinned(device, self._options.threads),
                replaced(trainer, "prediction_step", predict_alone),
                replaced(trainer, "gather_function", batches.gather),
                replaced(trainer, "preprocess_logits_for_metrics", None),
            ):
                yield
            self._trl_metrics.merge(gather_object([self._trl_metrics.take()]))
        finally:
            restore_generators(generators, device)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer, self._steps = self._trainer, given["train_dataloader"]
        facts = None if args.ignore_data_skip else state.stateful_callbacks.get(_KEY)
        if facts and facts["model"] != self._model_digest():
            warnings.warn(
                f"The model that was loaded from {self._checkpoint} is not the one that was saved, "
                "so the run will not end on an unbroken run's weights. A checkpoint of adapters "
                "lacks the frozen weights: load the same ones, or seed what initializes them.",
                stacklevel=1,
            )
        has_stopped = self._checkpoint and _resuming.restore_callbacks(trainer)
        if has_stopped or (self._is_restart and facts and facts["should_stop"]):
            control.should_training_stop, self._steps.stop_epoch = True, 0
        trainer.model.train()
        self._run = TrainerRun(
            NAME,
            self._named_folder if _trial.grant() else args.output_dir,
            model=trainer.model,
            optimizer=trainer.optimizer.optimizer,  # inside Accelerate's wrapper
            schedulers=[trainer.lr_scheduler],
            loader=self._steps.loader,
            options=self._options,
            precision="bf16-mixed" if trainer.accelerator.mixed_precision == "bf16" else "32-true",
            origin=Origin(self._checkpoint, facts, self._on_change),
            steps_left=max(state.max_steps - state.global_step, 0),
            save=partial(compat.save_whole_checkpoint, trainer),
        )

    def on_epoch_begin(self, args: object, state: Any, *_: object, **given: object) -> None:
        self._open_run.begin_epoch(int(state.epoch or 0))

    def on_step_begin(self, *_: object, **given: object) -> None:
        self._open_run.begin_step(self._steps.step)

    def on_step_end(self, *_: object, **given: object) -> None:
        self._open_run.end_step()

    def on_log(self, *_: object, logs: Mapping[str, object], **given: object) -> None:
        if self._run is None:
            return
        if "total_flos" in logs:  # The summary of `train`. The best model has not been loaded yet.
            self._run.obey_sigterm()
        else:
            values = {n: float(v) for n, v in logs.items() if isinstance(v, numbers.Real)}
            self._run.log({n: v for n, v in values.items() if not n.endswith(_TIMES)})

    def on_train_end(self, *_: object, **given: object) -> None:
        self._open_run.end()

    @property
    def _open_run(self) -> TrainerRun:
        assert self._run is not None
        return self._run

    def _take_step(
        self, training_step: Callable[..., object], model: torch.nn.Module, *_: object
    ) -> torch.Tensor:
        trainer, step = self._trainer, self._steps.step
        micro_batches = iter(step.micro_batches)

        def loss_fn(batch: object) -> object:
            with self._alone() as losses, self._trl_metrics.set_aside(next(micro_batches).index):
                _, count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
                count = None if count is None else torch.as_tensor(count)
                training_step(model, batch, None if count is None else count.clamp(min=1))
            if len(losses) != 1:
                raise ValueError(
                    f"training_step has called self.accelerator.backward {len(losses)} times. With "
                    f"{NAME} it must do so once, and gets its gradients only after the whole step."
                )
            if count is None or trainer.loss_is_scaled_for_ga is False:
                return losses[0]  # A mean over the rows.
            return torch.where(count > 0, losses[0], 0) * count, count

        model.train()  # An idle rank runs no training_step, which would do both.
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        loss, measured = self._open_run.backward(step, loss_fn, self._trl_metrics.take)
        self._trl_metrics.merge(measured)
        return torch.tensor(loss, device=trainer.args.device)

    def _clip(
        self,
        clip: Callable[..., Any],
        parameters: object,
        max_norm: float,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        norm = clip(parameters, max_norm, *args, **kwargs)
        if max_norm < math.inf:  # Without a limit, the trainer only asks for the norm.
            self._open_run.note_gradient_norm(float(norm))
        return norm

    @contextlib.contextmanager
    def _alone(self) -> Iterator[list[torch.Tensor]]:
        """Hide the other ranks, which run other micro-batches or none. Yield the losses."""
        alone = _AcceleratorOfOne(self._trainer.accelerator)
        with (
            replaced(self._trainer, "accelerator", alone),
            replaced(self._trainer.args, "average_tokens_across_devices", False),
        ):
            yield alone.losses

    def _save_model(
        self, save_model: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """The trainer begins each checkpoint with this call, and ends it with its state's file."""
        trainer, path = self._trainer, Path(output_dir or "")
        is_checkpoint = path.name == f"checkpoint-{trainer.state.global_step}"
        if self._run is not None and is_checkpoint and kwargs.get("_internal_call"):
            facts = self._run.facts() | {"model": self._model_digest()}
            is_early = trainer.state.global_step < trainer.state.max_steps
            facts["should_stop"] = is_early and trainer.control.should_training_stop
            trainer.state.stateful_callbacks[_KEY] = facts
            if trainer.args.should_save:  # An older checkpoint here must not pass for the new one.
                (path / TRAINER_STATE_NAME).unlink(missing_ok=True)
            if not trainer.args.save_only_model:
                self._run.note_checkpoint(path, TRAINER_STATE_NAME)
        save_model(output_dir, *args, **kwargs)

    def _model_digest(self) -> str:
        return digests.of_value(self._trainer.model.state_dict())


class _LastCallback(TrainerCallback):  # type: ignore[misc]
    """Has all ranks do what a callback asks for on one, and times the checkpoint of an epoch's end.

    That of an epoch's last step is put off, since a resume from it would skip the epoch's end.
    """

    def __init__(self, on_any_rank: Callable[[list[bool]], list[bool]]) -> None:
        self._on_any_rank, self._is_put_off = on_any_rank, False

    def on_step_end(self, args: object, state: Any, control: Any, **given: object) -> None:
        self._agree(args, state, control)
        is_epochs_last = state.epoch % 1 == 0 or control.should_training_stop
        if control.should_epoch_stop and not is_epochs_last:
            warnings.warn(
                "A callback has ended an epoch early. The trainer counts epochs by their full "
                "length when it resumes, so a resumed run will take other steps. Set max_steps, or "
                "give the loader fewer samples.",
                stacklevel=1,
            )
        if control.should_save and is_epochs_last:
            control.should_save, self._is_put_off = False, True

    def on_epoch_end(self, args: object, state: object, control: Any, **given: object) -> None:
        control.should_save |= self._is_put_off
        self._is_put_off = False
        self._agree(args, state, control)

    def _agree(self, args: object, state: object, control: Any, **given: object) -> None:
        flags = self._on_any_rank([bool(getattr(control, name)) for name in _CONTROLS])
        vars(control).update(zip(_CONTROLS, flags, strict=True))

    on_evaluate = on_save = _agree


class _AcceleratorOfOne:
    num_processes = 1

    def __init__(self, accelerator: object) -> None:
        self._accelerator = accelerator
        self.losses: list[torch.Tensor] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._accelerator, name)

    def backward(self, loss: torch.Tensor, **_: object) -> None:
        self.losses.append(loss)

    def gather(self, value: object, *_: object, **options: object) -> object:
        return value

    gather_for_metrics = pad_across_processes = reduce = gather
