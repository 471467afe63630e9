"""`Strategy`: Lightning's loop, with the gradients of a `Run`.

Lightning sees one batch for each step. The strategy calls the module's step for each of this rank's
micro-batches, and the run adds their gradients. Lightning zeroes the gradients only after the step,
so they are kept aside until it asks for the backward pass. Clipping and all the rest stay its own.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from samerun import _heartbeat, _trial
from samerun._compat import lightning as compat
from samerun._compat.torch.core import version_of
from samerun._loader.step import MicroBatch
from samerun._samples.batches import map_leaves
from samerun._samples.global_rng import seed_all
from samerun._storage.atomic import replacing
from samerun._storage.paths import url_in
from samerun._world import placement
from samerun.lightning import _launching
from samerun.lightning._data import EvaluationSteps, TakesSteps
from samerun.lightning._fit import NAME, Fit, check_settings
from samerun.lightning._logs import COMBINED, StepLogs, joined
from samerun.lightning._package import FEATURE, library, pl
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
        self._own_launcher: _launching.Launcher | None = None
        self._comm: Communicator | None = None
        self._fit: Fit | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._shown: object = None  # The batch that the hooks get, and what it held at first.
        self._shown_leaves: list[tuple[object, int]] = []

    # The processes.

    @property
    def launcher(self) -> Any:
        return self._own_launcher or (super().launcher if self.world_size > 1 else None)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        if "RANK" in os.environ and self._own_launcher is None:
            place, device = placement(), self.parallel_devices[0]
            if device.type == "cuda":
                device = torch.device("cuda", gpu_index(place, torch.cuda.device_count()))
            self.cluster_environment = _launching.Environment(place)
            self.parallel_devices = [device] * (place.local_size or self.local_rank + 1)
            self.num_nodes = max(1, self.world_size // self.num_processes)
            self._own_launcher = _launching.Launcher()
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        if self._own_launcher is not None:
            init()
        if self.world_size > 1:  # A single process needs no group, and opens no port.
            super().setup_distributed()
        self._comm = self._comm or Communicator.of_all_ranks(own_group=False)
        trainer = self.lightning_module.trainer
        if trainer.state.fn == "fit":
            check_settings(trainer)
            if _trial.grant():
                _launching.keep_checkpoints_in_trial(trainer)

    def setup(self, trainer: Any) -> None:
        assert self._comm is not None
        self._logs = StepLogs(self.lightning_module, self._comm)
        self._users_sigterm = signal.getsignal(signal.SIGTERM)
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

    # The run.

    def on_train_start(self) -> None:
        trainer, loaded, self._loaded = self.lightning_module.trainer, self._loaded, None
        compat.check_loops(library, trainer)
        if threading.current_thread() is threading.main_thread():
            # Lightning's handler starts a collective, wherever the signal finds this rank.
            signal.signal(signal.SIGTERM, self._users_sigterm or signal.SIG_DFL)
        earlier, self._fit = self._fit, None
        if earlier in trainer.callbacks:
            trainer.callbacks.remove(earlier)
        saved = loaded
        if earlier and not trainer.ckpt_path:  # Another fit() goes on with the run as it stands.
            saved = earlier.facts() | {"flags": {}}
        named = self._own_launcher and self._own_launcher.named_folder
        fit = Fit(trainer, self._logs)
        fit.start(named or trainer.default_root_dir, self._options, saved)
        self._fit = fit
        trainer.callbacks.insert(0, fit)
        compat.read_again(trainer)  # The run may deal the micro-batches in another way.
        if loaded:
            fit.resume(loaded)

    def on_train_end(self) -> None:
        self._open_fit.end()

    def on_exception(self, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.run.close(exception)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if self.lightning_module.trainer.state.fn == "fit":
            self._loaded = checkpoint.get(_KEY)
        return checkpoint

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        fit = self._fit if "optimizer_states" in checkpoint else None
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
        if self.lightning_module.trainer.training:
            self._shown, self._shown_leaves = batch, _leaves(batch)
        return batch

    def training_step(self, batch: Any, *args: Any) -> dict[str, Any]:
        fit, training_step = self._open_fit, super().training_step
        self._check_is_unedited(batch)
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
        loss = fit.run.backward(fit.step, loss_fn)
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        self._logs.log_combined("training_step")
        rows = [len(micro.ids) for micro in fit.step.micro_batches]
        others = joined(extras, rows) if extras else {}
        others = others if isinstance(others, dict) else {}
        return others | {"loss": torch.tensor(loss, device=self.root_device)}

    def backward(self, closure_loss: torch.Tensor, *_: object, **options: object) -> Any:
        self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        gradients, self._gradients = self._gradients, []
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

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
        micro_batches, device, outputs = batches.steps.popleft().micro_batches, self.root_device, []
        generators = capture_generators(device)
        with conditions.pinned(device, self._options.threads):
            for micro in micro_batches:
                seed_all(micro.seed)
                outputs.append(self._call(method, micro, micro.batch, args, number))
        restore_generators(generators, device)
        self._logs.log_combined(method.__name__)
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

    def _check_is_unedited(self, batch: object) -> None:
        now = [(id(leaf), version) for leaf, version in _leaves(batch)]
        if batch is self._shown and now != [(id(leaf), v) for leaf, v in self._shown_leaves]:
            raise ValueError(
                f"on_train_batch_start has edited the batch. Under {NAME} that is only a copy, and "
                "the module trains on micro-batches. Edit those in on_after_batch_transfer."
            )
        self._shown, self._shown_leaves = None, []


def _leaves(batch: object) -> list[tuple[object, int]]:
    """Return a batch's tensors, each with a number that an edit in place changes."""
    found: list[Any] = []
    map_leaves(found.append, batch)
    return [(leaf, version_of(leaf)) for leaf in found if isinstance(leaf, torch.Tensor)]


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value
