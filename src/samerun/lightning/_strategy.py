"""`Strategy`: Lightning's loop, with the gradients of a `Run`.

Lightning sees one batch for each step. The strategy calls the module's step for each of this rank's
micro-batches, and the run adds their gradients. Lightning zeroes the gradients only after the step,
so they are kept aside until it asks for the backward pass. All the rest stays its own.
"""

from __future__ import annotations

import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from samerun import _heartbeat, _trial
from samerun._compat import lightning as compat
from samerun._compat import replaced
from samerun._loader.step import MicroBatch
from samerun._samples.batches import map_leaves
from samerun._samples.global_rng import seed_all
from samerun._storage.atomic import replacing
from samerun._storage.paths import url_in
from samerun._world import placement
from samerun.lightning import _launching
from samerun.lightning._checks import NAME, check_settings
from samerun.lightning._data import EvaluationSteps, TakesSteps, put_first
from samerun.lightning._fit import Fit
from samerun.lightning._logs import COMBINED, StepLogs, joined
from samerun.lightning._package import FEATURE, is_overridden, library, pl
from samerun.lightning._shown import ShownBatch
from samerun.torch._checkpoints import conditions
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.init import gpu_index, init
from samerun.torch._state.training_state import capture_generators, restore_generators
from samerun.torch._trainer_run import Options

_KEY = "samerun"  # in a checkpoint
_PLAIN_IO = pl.plugins.TorchCheckpointIO


class Strategy(TakesSteps, pl.strategies.DDPStrategy):  # type: ignore[misc]
    """Gives the same weights on any number of ranks and through any resume, in place of DDP.

    It trains on a `DataModule` whose loader has a `micro_batch_size`. Each step of that loader is
    one step of the optimizer. The journal goes into the trainer's `default_root_dir`.

    Args:
        threads: As for `Run`. Changes results.
        summation: As for `Run`. Changes results.
    """

    __module__ = "samerun.lightning"

    cluster_environment: Any
    parallel_devices: list[torch.device]

    def __init__(
        self, *, threads: int = 1, summation: Literal["ordered", "pairwise"] = "ordered"
    ) -> None:
        library.check(FEATURE)
        super().__init__()
        self._options = Options(threads, summation).checked()
        self._own_launcher, self._was_launched = _launching.Launcher(), False
        self._comm: Communicator | None = None
        self._fit: Fit | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._shown: ShownBatch | None = None
        self._without_folder: list[Any] = []
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    # The processes.

    @property
    def launcher(self) -> Any:
        starts_processes = self.world_size > 1 and not self._was_launched
        return super().launcher if starts_processes else self._own_launcher

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        if "RANK" in os.environ and not self._was_launched:
            place, device = placement(), self.parallel_devices[0]
            if device.type == "cuda":
                device = torch.device("cuda", gpu_index(place, torch.cuda.device_count()))
            self.cluster_environment = _launching.Environment(place)
            self.parallel_devices = [device] * (place.local_size or self.local_rank + 1)
            self.num_nodes = max(1, self.world_size // self.num_processes)
            self._was_launched = True
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        if self._was_launched:
            init()
        if self.world_size > 1:  # A single process needs no group, and opens no port.
            super().setup_distributed()
        else:
            compat.reset_seed(library)
        init()  # With Lightning's own group too, since it prepares a GPU for the same bits.
        self._comm = self._comm or Communicator.of_all_ranks(own_group=False)
        trainer = self.lightning_module.trainer
        if trainer.state.fn == "fit":
            check_settings(trainer)
            if _trial.grant():
                _launching.keep_checkpoints_in_trial(trainer)
            self._without_folder = _launching.without_folder(trainer)

    def setup(self, trainer: Any) -> None:
        self._logs = StepLogs(self.lightning_module)
        self._users_sigterm: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        if trainer.state.fn == "fit" and self._fit in trainer.callbacks:
            trainer.callbacks.remove(self._fit)
        if trainer.state.fn == "fit" or self.world_size > 1:
            super().setup(trainer)
        else:
            self.accelerator.setup(trainer)
            self.precision_plugin.convert_module(self.model)
            self.model_to_device()
            self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        """Wrap nothing. But as under DDP, the hooks from here on find rank 0's weights."""
        if self.world_size > 1:
            compat.broadcast_weights(library, self.model)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor if group == COMBINED else super().reduce(tensor, group, reduce_op)

    def on_validation_start(self) -> None:
        """Remove Lightning's handler, which starts a collective wherever SIGTERM finds a rank."""
        handler, self._users_sigterm = self._users_sigterm, None
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    on_test_start = on_predict_start = _restore_sigterm = on_validation_start

    # The run.

    def on_train_start(self) -> None:
        trainer, loaded, self._loaded = self.lightning_module.trainer, self._loaded, None
        compat.check_loops(library, trainer)
        self._restore_sigterm()
        compat.stop_asking_for_sigterm(trainer)
        earlier, self._fit = self._fit, None
        if earlier in trainer.callbacks:
            trainer.callbacks.remove(earlier)
        saved = loaded
        if earlier and not trainer.ckpt_path:  # Another fit() goes on with the run as it stands.
            saved = earlier.facts() | {"flags": {}}
        folder = self._own_launcher.named_folder or trainer.default_root_dir
        if (trainer.fast_dev_run or compat.is_finding_rate(trainer)) and not _trial.grant():
            self._scratch = tempfile.TemporaryDirectory(prefix="samerun-")  # Not the run's journal.
            folder = self._scratch.name
        fit = Fit(trainer, self._logs)
        fit.start(folder, self._options, saved)
        self._fit = fit
        put_first(trainer, fit)
        compat.read_again(trainer)  # The run may deal the micro-batches in another way.
        if loaded:
            fit.resume(loaded, is_restart=self._own_launcher.is_restart)

    def on_train_end(self) -> None:
        self._open_fit.end()
        if self._scratch is not None:
            self.lightning_module.trainer.callbacks.remove(self._fit)
            self._scratch.cleanup()
            self._fit = self._scratch = None

    def teardown(self) -> None:
        trainer, loaded = self.lightning_module.trainer, self._loaded
        was_skipped = trainer.train_dataloader is not None and not trainer.interrupted
        if loaded and not loaded["has_ended"] and was_skipped:  # It was saved after its last step.
            compat.end_skipped_fit(trainer)
        self._loaded = None
        super().teardown()

    def on_exception(self, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.run.close(exception)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if self.lightning_module.trainer.state.fn == "fit":
            self._loaded = checkpoint.get(_KEY)
            if self._own_launcher.is_restart:
                _launching.keep_folders(self._without_folder, checkpoint)
        return checkpoint

    def load_model_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.precision_plugin.convert_module(self.lightning_module)  # Or float64 would be rounded.
        super().load_model_state_dict(*args, **kwargs)

    def lightning_module_state_dict(self) -> Any:
        if self._fit is not None:  # Each checkpoint begins with this call.
            self._fit.call_due_hook()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        fit = self._fit if "optimizer_states" in checkpoint else None
        if fit is not None and fit.is_updating:
            warnings.warn(
                f"{filepath} is not written, since a step is only half done, and a resume would "
                "repeat it. Resume from an earlier checkpoint.",
                stacklevel=1,
            )
            return
        if fit is not None:
            checkpoint[_KEY] = fit.facts()
        is_local = not url_in(filepath)
        if self.is_global_zero and is_local and type(self.checkpoint_io) is _PLAIN_IO:
            with replacing(filepath) as draft:  # Lightning's own write can be torn by a kill.
                super().save_checkpoint(checkpoint, draft, storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        if fit is not None and is_local:
            fit.run.note_checkpoint(Path(filepath))

    @property
    def _open_fit(self) -> Fit:
        assert self._fit is not None
        return self._fit

    # The steps.

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        self._shown = None if self.lightning_module.trainer.predicting else ShownBatch(batch)
        return batch

    def training_step(self, batch: Any, *args: Any) -> dict[str, Any]:
        fit, training_step = self._open_fit, super().training_step
        self._check_is_unedited("on_train_batch_start")
        micro_batches, extras = iter(fit.step.micro_batches), []

        def loss_fn(batch: object) -> object:
            output = self._call(training_step, next(micro_batches), batch, args)
            output = dict(output) if isinstance(output, Mapping) else {"loss": output}
            if "loss" not in output:
                raise ValueError("training_step has returned a dict without 'loss'. Add it.")
            loss = output.pop("loss")
            extras.append(map_leaves(_detached, output))
            return (torch.zeros(()), 0) if loss is None else loss

        parameters = fit.run.parameters()
        for parameter in parameters:
            parameter.grad = None
        loss, notes = fit.run.backward(fit.step, loss_fn, self._logs.take_notes)
        fit.is_updating = True
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        self._logs.log_combined(notes)
        rows = [len(micro.ids) for micro in fit.step.micro_batches]
        others = joined(extras, rows) if extras else {}
        others = others if isinstance(others, dict) else {}
        return others | {"loss": torch.tensor(loss, device=self.root_device)}

    def backward(self, closure_loss: torch.Tensor, *_: object, **options: object) -> Any:
        gradients, self._gradients = self._gradients, []
        with compat.backward_hooks(self, closure_loss):
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return closure_loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        plugin, stock = self.precision_plugin, pl.plugins.Precision.clip_grad_by_norm
        if type(plugin).clip_grad_by_norm is not stock:
            return super().optimizer_step(*args, **kwargs)
        with replaced(plugin, "clip_grad_by_norm", self._open_fit.run.clip_grad_norm):
            return super().optimizer_step(*args, **kwargs)

    def validation_step(self, *args: Any) -> Any:
        loaders = self.lightning_module.trainer.val_dataloaders
        return self._evaluate(super().validation_step, loaders, *args)

    def test_step(self, *args: Any) -> Any:
        loaders = self.lightning_module.trainer.test_dataloaders
        return self._evaluate(super().test_step, loaders, *args)

    def _evaluate(self, method: Callable[..., Any], loaders: Any, batch: Any, *args: Any) -> Any:
        _heartbeat.beat()
        number = args[-1] if isinstance(loaders, list) and len(loaders) > 1 else 0
        batches = loaders[number] if isinstance(loaders, list) else loaders
        if not isinstance(batches, EvaluationSteps):
            return method(batch, *args)
        stage = method.__name__.removesuffix("_step")
        self._check_is_unedited(f"on_{stage}_batch_start")
        if batches.idle_ranks and is_overridden(f"on_{stage}_epoch_end", self.lightning_module):
            warnings.warn(
                f"on_{stage}_epoch_end will run on ranks that have had no {stage}_step. "
                + batches.idle_ranks,
                stacklevel=1,
            )
        micro_batches, device, outputs = batches.steps.popleft().micro_batches, self.root_device, []
        generators = capture_generators(device)
        with conditions.pinned(device, self._options.threads):
            for micro in micro_batches:
                seed_all(micro.seed)
                outputs.append(self._call(method, micro, micro.batch, args, number))
        restore_generators(generators, device)
        assert self._comm is not None
        notes = self._comm.on_all(method.__name__, self._logs.take_notes)
        self._logs.log_combined(notes, batches.idle_ranks)
        return joined(outputs, [len(micro.ids) for micro in micro_batches]) if outputs else None

    def _call(
        self, method: Callable[..., Any], micro: MicroBatch, batch: Any, args: Any, loader: int = 0
    ) -> Any:
        """Give a micro-batch to the hooks that transform a batch, and then to the module's step."""
        batch = self.precision_plugin.convert_input(batch)
        batch = compat.before_transfer(self.lightning_module, batch, loader)
        batch = super().batch_to_device(batch, dataloader_idx=loader)
        with self._logs.noting(micro):
            return method(batch, *args)

    def _check_is_unedited(self, hook: str) -> None:
        shown, self._shown = self._shown, None
        if shown is not None and shown.is_edited():
            raise ValueError(
                f"{hook} has edited the batch. Under {NAME} that is only a copy, and the module "
                "gets micro-batches. Edit those in on_after_batch_transfer."
            )


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value
