"""What all kinds of run share: joining the ranks, resuming, and the calls on a run."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from samerun import _pooled, _trial
from samerun._errors import check_callable, check_choice, check_int
from samerun._loader.core import LoaderCore
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._order.schedule import Dealing
from samerun._run_folder.folder import RunFolder, checked_path
from samerun._run_folder.manifest import Conditions
from samerun._run_folder.tensorboard import check_installed
from samerun._storage.paths import local_path
from samerun.torch import _agreement, _checks
from samerun.torch._checkpoints import conditions, export
from samerun.torch._checkpoints.save import Checkpointer
from samerun.torch._comm.init import init
from samerun.torch._comm.topology import Topology
from samerun.torch._comm.traffic import TrafficWatch
from samerun.torch._dealing import choose_dealing
from samerun.torch._evaluate import Metrics, check_has_totals, evaluate
from samerun.torch._gradients import compiling
from samerun.torch._gradients.backward import Backward
from samerun.torch._loop import trial
from samerun.torch._loop.pooled import PooledRun
from samerun.torch._loop.recorder import Recorder
from samerun.torch._loop.resume import resume
from samerun.torch._loop.saving import Saver
from samerun.torch._loop.steering import Request
from samerun.torch._loop.steps import StepLoop
from samerun.torch._loop.watches import Watches
from samerun.torch._state.sharded_layouts import choose_layout
from samerun.torch._state.training_state import TrainingState
from samerun.torch._warnings import OnceWarner


class Training:
    """A subclass sets `_loader`, calls `_join_ranks`, sets `_folder`, and then calls `_start`."""

    _loader: LoaderCore
    _folder: RunFolder

    def __init__(
        self,
        folder: str | os.PathLike[str],
        checkpoint_every: int | None,
        keep_checkpoints: int,
        threads: int,
        on_change: OnChange,
        tensorboard: bool,
    ) -> None:
        self._call = f"{type(self).__name__}()"
        _checks.refuse_in_worker(self._call)
        self._path = _trial.folder_for(checked_path(folder))
        if _trial.grant():
            trial.warn_if_unseeded()
        if checkpoint_every is not None:
            checkpoint_every = check_int("checkpoint_every", checkpoint_every, minimum=1)
        self._keep = check_int("keep_checkpoints", keep_checkpoints, minimum=1)
        self._threads = check_int("threads", threads, minimum=1)
        check_choice("on_change", on_change, ON_CHANGE)
        check_choice("tensorboard", tensorboard, (True, False))
        if tensorboard:
            check_installed()
        self._checkpoint_every, self._on_change = checkpoint_every, on_change
        self._tensorboard, self._warner = tensorboard, OnceWarner()
        self._sums: dict[Any, Any] = {}

    @property
    def sums(self) -> dict[Any, Any]:
        """The dicts that the loss function returned in the last step, added up in order.

        They are equal on all ranks. They are those of the step's last `backward` or `train`, and
        before its first there are none.
        """
        return self._sums

    def log(self, values: Mapping[str, float | torch.Tensor]) -> None:
        """Record numbers at this step, for `samerun.history`. Outside a loop, at the last one done.

        Rank 0's values count, and other ranks need not call this. A name keeps its last value in a
        step. Calls that a resumed script repeats from before its checkpoint are skipped. A sweep
        widens its trials only if every rank logs its metric.
        """
        self._recorder.log(values)

    def evaluate(self, loader: Loader, fn: Metrics) -> dict[Any, Any]:
        """Return the totals over an epoch of `fn(batch)`, a dict of sums, on every rank.

        It runs in eval mode without gradients, counts each sample once and never padding, and
        leaves the run and `loader` as they were. The batches' sums are added exactly. Float totals
        have the same bits on any number of ranks if `loader` has a `micro_batch_size`.
        """
        check_loader(loader, for_run=True)
        check_callable("fn", fn)
        core = core_of(loader)
        check_has_totals(core)
        self._share_rows_among_tp_ranks(core)
        call, world = "Run.evaluate", self._topology.dp.world
        self._comm.on_all(call, lambda: _checks.check_loader_world(loader, world))
        _agreement.require(self._comm, call, _agreement.loader_facts(core))
        if core.micro_batch_size is None:
            cause = "evaluate()'s loader has no micro_batch_size"
            _pooled.note_dependence_on_ranks(world.world_size, cause)
        return evaluate(self._layout, loader, fn)

    def save(self, name: str | None = None) -> None:
        """Write a checkpoint at the end of this step, or at once if no loop is under way.

        With a `name` it is also `checkpoints/NAME`, which replaces its namesake and is never
        rotated away. A call on any rank counts for all; but outside a loop, or before a `break`,
        every rank must make it.
        """
        self._loop.ask(Request(name))

    def stop(self) -> None:
        """End the loop after this step, with a checkpoint. The ranks call it as they call `save`.

        Started again, the run stays finished, unless it is given a larger `until`. Between two
        loops, it ends all the later loops of this `Run`.
        """
        self._loop.ask(Request(stops=True))

    def digest(self) -> str:
        """Return the SHA-256, in hex, of the model's whole state: its parameters and buffers.

        It does not depend on how the model is sharded, but then every rank must call it.
        """
        return self._layout.model_digest()

    def export(
        self, path: str | os.PathLike[str] | None = None, *, module: torch.nn.Module | None = None
    ) -> Path:
        """Write the model's state as safetensors, by default to `model.safetensors` in the folder.

        `module` is another module to write instead: an extra, or a submodule of the model or of an
        extra. Its default file has its name in the run, as in `extras.ema.safetensors`.

        Rank 0 writes. The other ranks return the path at once, without waiting for the file; but
        with a sharded model every rank must call it, and sends its shards.
        """
        name, found = export.find(self._layout.state, module)
        default = self._folder.path / f"{name}.safetensors"
        target = default if path is None else local_path(path, "The path of export()").expanduser()
        target = _trial.redirected(target)
        call = "Run.export" if module is None else f"Run.export of {name}"
        write = functools.partial(export.write, target)
        self._layout.export(call, lambda: export.tensors_of(found), write)
        return target

    def _join_ranks(
        self,
        state: TrainingState,
        loader: Loader | None,
        mesh: DeviceMesh | None,
        shard_optimizer: bool,
    ) -> None:
        """`loader` is the one whose rows the ranks share, if there is one."""
        rank_device, self._device = init(), state.device
        self._topology = topology = Topology(mesh)
        self._comm = topology.comm
        self._comm.on_all(
            self._call, lambda: _checks.check_sharding(state, topology, shard_optimizer)
        )
        self._layout = choose_layout(state, topology, shard_optimizer)
        self._share_rows_among_tp_ranks(self._loader)
        conditions.pin(self._device, self._threads)
        compiling.prepare()
        self._comm.on_all(self._call, lambda: self._check_own_rank(loader, rank_device))

    def _start(
        self, at_start: Conditions, parent: Path | None, *, waits_for_checkpoints: bool = False
    ) -> None:
        """Resume or branch, and build what runs the steps."""
        layout, loader, folder = self._layout, self._loader, self._folder
        watches = self._watches = Watches(layout, at_start)
        if ticket := _pooled.ticket():
            watches.pooled = PooledRun(ticket, layout, self._path, loader)
        try:
            checkpointer = Checkpointer(layout, folder, self._keep, self._warner)
            self._writers, checkpointer.always_waits = checkpointer.writers, waits_for_checkpoints
            states, not_finite = resume(layout, loader, folder, watches, self._on_change, parent)
            checkpointer.note_start(loader.cursor.committed, not_finite)
            watches.settings.note_run_is_made()
            saver = Saver(layout, loader, folder, watches, checkpointer, self._checkpoint_every)
            if grant := _trial.grant():
                watches.trial = trial.Trial(grant, self._comm, loader)
            self._recorder = Recorder(layout, loader, folder, watches, self._tensorboard)
            self._loop = StepLoop(layout, loader, folder, watches, saver, self._recorder, states)
            if folder.start is not None and folder.start.is_new_branch:
                self._loop.save_between_loops(is_new=True)  # From here on it needs no parent.
        except BaseException:
            folder.release()
            raise

    def _make_backward(self, summation: str, dealing: Dealing) -> Backward:
        """Have the loader deal its micro-batches for a summation, and build what adds them."""
        layout = self._layout
        self._loader.deal(dealing)
        pairwise = dealing if dealing.is_pairwise else choose_dealing(layout, "pairwise", 1)
        parameters = layout.state.parameters().values()
        traffic = TrafficWatch(self._topology, parameters, dealing, pairwise)
        return Backward(layout, summation, dealing, self._warner, self._writers, traffic)

    def _checked_until(self, until: int | None) -> int | None:
        if until is not None:
            until = check_int("until", until, minimum=0)
        if self._watches.trial:
            until = self._watches.trial.until_for(until)
        if self._watches.pooled:
            until = self._watches.pooled.until_for(until)
        return until

    def _forget_sums(self) -> None:
        self._sums = {}

    def _share_rows_among_tp_ranks(self, loader: LoaderCore) -> None:
        """Give tensor-parallel peers the same rows, unless the loader was given a world."""
        if self._topology.tp_size > 1:
            loader.serve(self._topology.dp.world)

    def _check_own_rank(self, loader: Loader | None, expected: torch.device) -> None:
        """Refuse a loader that was made for another rank, or a model on another rank's device."""
        if loader is not None:
            _checks.check_loader_world(loader, self._topology.dp.world)
        if self._comm.size > 1 and self._device.type == expected.type and self._device != expected:
            raise ValueError(
                f"The model is on {self._device}, but this rank's device is {expected}. Call "
                "device = samerun.torch.init() first, and move the model there."
            )

    def _require_agreement(self, options: Mapping[str, object], at_start: Conditions) -> None:
        facts = _agreement.loader_facts(self._loader) | _agreement.model_facts(self._layout.state)
        facts |= {"threads": self._threads, "checkpoint_every": self._checkpoint_every}
        facts |= {**options, "the device type": self._device.type}
        _agreement.require(self._comm, self._call, facts)
        if mixed := _agreement.disagreement(self._comm, self._call, at_start):
            warnings.warn(
                f"The ranks compute under different conditions: {mixed}. The weights may then "
                "depend on the number of ranks. Use one kind of device and one PyTorch build.",
                stacklevel=3,
            )
