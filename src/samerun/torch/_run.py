"""`Run`: the user's loop, made exact, resumable and independent of the number of ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.device_mesh import DeviceMesh

from samerun import _trial
from samerun._errors import check_choice, show
from samerun._loader.loader import Loader, core_of
from samerun._loader.resuming import OnChange
from samerun._loader.step import Step, details_of
from samerun._storage.paths import local_path
from samerun._storage.remote.folders import open_folder
from samerun.torch import _checks
from samerun.torch._checkpoints import conditions, mirroring
from samerun.torch._comm.topology import check_mesh
from samerun.torch._dealing import check_summation, choose_dealing
from samerun.torch._gradients.backward import Arguments, GlobalLossFunction, LossFunction
from samerun.torch._gradients.phases import parameters_to_clip
from samerun.torch._loop.resume import make_shared_folder
from samerun.torch._optimizer_checks import check_optimizers
from samerun.torch._planner.following import follow
from samerun.torch._planner.plan import Plan
from samerun.torch._state.offload import installed_offload
from samerun.torch._state.stochastic_rounding import StochasticRounding
from samerun.torch._state.training_state import TrainingState
from samerun.torch._training import Training


class Run(Training):
    """Trains with the bits of a one-process loop, on any number of ranks and across restarts.

    The constructor joins the process group, checks that the ranks agree, and gives them all one
    state: the folder's newest checkpoint, or else rank 0's state. Every rank must make the same
    calls, unless a method says otherwise, as `save`, `stop`, `log`, `digest` and `export` do.

    Args:
        folder: Holds the checkpoints and the journal. All ranks must see it. In `samerun sweep`,
            the trial's folder takes its place.
        model: The model, on its device, plain or sharded, and not wrapped in DDP.
        optimizer: Its optimizer. The loop still calls `step` and `zero_grad`.
        loader: A `Loader` with a `micro_batch_size`. The run takes over its position.
        extras: Other objects to checkpoint, by name: anything with `state_dict` and
            `load_state_dict`, such as a scheduler, a scaler, an averaged model or more optimizers.
        checkpoint_every: Steps between checkpoints. With None, only the end of `steps` and SIGTERM
            make one. Changes speed only.
        keep_checkpoints: How many of the newest checkpoints stay.
        threads: Pins torch's CPU threads. Changes results.
        on_change: What to do if the data differs from the checkpoint's, as in
            `Loader.load_state_dict`. The journal records a change. Changes results.
        mesh: The whole mesh on which the model has been through `fully_shard` or
            `parallelize_module`. `"tp"` names its tensor-parallel dimension, whose size changes
            results. It may have one other, or two for hybrid sharding.
        shard_optimizer: Keeps each parameter's optimizer state on one rank (ZeRO-1), for a model
            that is not sharded. Changes speed and memory only.
        start_from: Another run's checkpoint, or its folder for its newest, to branch from while
            this run has no checkpoint of its own. The step and the loader's position go on, and a
            setting that this script has changed wins or is refused. Changes results.
        tensorboard: Keeps the history in the folder as an event file too. Changes speed only.
        mirror: A URL, or a path on another disk, that gets each checkpoint and the journal in the
            background. A run whose folder is empty, or behind it, resumes from there.
        summation: The order in which `backward` adds the micro-batches' gradients. `"pairwise"`
            sends less between ranks, so use it on several hosts. Changes results.
        rounding: With `"stochastic"`, the optimizers update bfloat16 parameters in float32 and
            round them without bias, so that small updates are not lost. Changes results.
        plan: What `plan_memory` has returned, if `model` is from its `build()`. It takes the place
            of `mesh` and `shard_optimizer`. Changes speed and memory only.

    Raises:
        ResumeError: The folder's checkpoints are all damaged, newer, or those of another run.
    """

    __module__ = "samerun.torch"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: Loader,
        extras: Mapping[str, Any] | None = None,
        checkpoint_every: int | None = 1000,
        keep_checkpoints: int = 3,
        threads: int = 1,
        on_change: OnChange = "raise",
        mesh: DeviceMesh | None = None,
        shard_optimizer: bool = False,
        start_from: str | os.PathLike[str] | None = None,
        tensorboard: bool = False,
        mirror: str | os.PathLike[str] | None = None,
        summation: Literal["ordered", "pairwise"] = "ordered",
        rounding: Literal["nearest", "stochastic"] = "nearest",
        plan: Plan | None = None,
    ) -> None:
        super().__init__(
            folder, checkpoint_every, keep_checkpoints, threads, on_change, tensorboard
        )
        subfolder = grant.mirror_subfolder if (grant := _trial.grant()) else ""
        place = None if mirror is None else open_folder(mirror, "The mirror", subfolder)
        extras = {} if extras is None else extras
        check_choice("shard_optimizer", shard_optimizer, (True, False))
        check_choice("rounding", rounding, ("nearest", "stochastic"))
        check_mesh(mesh)
        _checks.check_objects(model, optimizer, extras)
        _checks.check_runs_loader(loader)
        # Checkpoints hold the loader anyway, at the run's step, which the loader may be ahead of.
        extras = {name: extra for name, extra in extras.items() if extra is not loader}
        state, self._loader = TrainingState(model, optimizer, extras), core_of(loader)
        _checks.check_state(state)
        check_summation(summation, self._loader.per_round)
        self._plan = follow(plan, state, rounding, self._warner)
        if self._plan:
            mesh, shard_optimizer = self._plan.options(mesh, shard_optimizer)

        self._join_ranks(state, loader, mesh, shard_optimizer)
        self._comm.on_all("Run()", lambda: check_optimizers(state, shard_optimizer, rounding))
        objects, tp_size = (model, *extras.values()), self._topology.tp_size
        at_start = conditions.current(
            self._device, self._threads, self._loader, tp_size, summation, objects, rounding
        )
        parent = self._checked_parent(start_from)
        options = {"shard_optimizer": bool(shard_optimizer), "summation": summation}
        options["the use of plan="] = plan is not None
        sources = {"start_from": parent and str(parent), "the use of mirror=": place is not None}
        self._require_agreement(options | sources | {"rounding": rounding}, at_start)
        spare = self._plan.sum_memory if self._plan else None
        self._dealing = choose_dealing(self._layout, summation, self._loader.per_round, spare)
        if self._plan:
            self._plan.prepare(self._layout)
        state.init_scalers()
        self._folder = make_shared_folder(self._comm, self._path)
        mirroring.attach(self._comm, self._folder, place, self._keep)
        waits = self._plan is not None and self._plan.waits_for_checkpoints
        self._start(at_start, parent, waits_for_checkpoints=waits)
        if offload := installed_offload(optimizer):
            self._comm.on_all("Run()", offload.place_all)
        self._backward = self._make_backward(summation, self._dealing)
        cursor, coordinate = self._loader.cursor, self._topology.coordinate
        is_stochastic = rounding == "stochastic"
        self._rounding = StochasticRounding(state, cursor, coordinate) if is_stochastic else None

    def steps(self, until: int | None = None) -> Iterator[Step]:
        """Yield the steps from the run's position up to `until`, by default the epoch's end.

        A checkpoint is written between two passes through the loop's body, and after the last. So
        do everything that changes the model, the optimizer or the extras inside the body. After
        SIGTERM to any rank, all save at the end of the step and raise `SystemExit(143)`.

        Leaving the loop early saves nothing unless `save` or `stop` was called. Its last step
        counts as done if `backward` ran, but if the body was cut short after that, as by Ctrl-C,
        the next loop is refused.
        """
        until = self._checked_until(until)
        self._loader.deal(self._dealing)  # Another run may have had the loader since.
        return self._loop.steps(until, self._begin_step, self._end_step)

    def backward(
        self,
        step: Step,
        loss_fn: LossFunction,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        phase: int = 0,
        global_loss: GlobalLossFunction | None = None,
    ) -> float:
        """Add the step's mean gradient to each parameter's `.grad`, and return the mean loss.

        The mean has the bits that this gives on one process, starting from no gradients:

            count = 0
            for micro in step.micro_batches:
                samerun.seed_all(micro.seed)
                total, n = loss_fn(micro.batch)
                total.backward()
                count += n
            for p in parameters_with_a_gradient:
                p.grad.mul_(1.0 / count)
            samerun.seed_all(step.seed)

        With `summation="pairwise"`, the micro-batches' gradients `g` are added as `tree(g[:h]) +
        tree(g[h:])`, where h is the largest power of two below `len(g)`. An absent one keeps its
        place. With the loader's `micro_batches_per_round=c`, each c consecutive micro-batches are
        summed from no gradient, and those sums are then added in order.

        `loss_fn` gets one micro-batch, with its tensors on the model's device. If it returns a bare
        tensor, that is a mean over the rows. If it raises on any rank, all ranks raise, and the
        parameters keep the gradients that they had.

        Args:
            step: What `steps` has yielded.
            loss_fn: May return a dict of numbers or tensors as a third value, for `sums`.
            optimizer: One of the run's. Only its parameters get gradients. Changes results.
            phase: Gives the call its own seeds, in place of `micro.seed` and `step.seed`, unless
                it is 0. Changes results.
            global_loss: A loss over the whole batch, which is divided by nothing. `loss_fn` then
                returns a tensor or a tuple of them, with a row for each sample, and this function
                gets those of the global batch as its arguments. Changes results.
        """
        self._forget_sums()
        micro_batch_count = self._micro_batch_count(step)
        conditions.pin(self._device, self._threads)
        if self._plan:
            self._plan.check_step(step, micro_batch_count, self._dealing)
            loss_fn = self._plan.guarded(loss_fn)
        arguments = Arguments(loss_fn, optimizer, phase, global_loss)
        result = self._backward.run(step, micro_batch_count, arguments, self._loop.count_as_done)
        self._sums = result.sums
        self._recorder.backward(step, result, optimizer)
        self._backward.warn_of_faults(step, result)
        if self._plan:
            self._plan.note_backward(result.is_compiled)
        if not self._recorder.is_in_step:
            self._backward.finish_warning()
        return result.loss

    def clip_grad_norm(
        self, max_norm: float, *, optimizer: torch.optim.Optimizer | None = None
    ) -> float:
        """Clip as `clip_grad_norm_(parameters, max_norm, foreach=False)`, and return the old norm.

        The parameters are the model's, in its order, then any others that the optimizers hold.
        With an `optimizer`, they are only those among them that it holds.
        """
        if isinstance(max_norm, bool) or not isinstance(max_norm, int | float) or not max_norm > 0:
            raise ValueError(f"max_norm={show(max_norm)} cannot clip. Pass a number above 0.")
        parameters = parameters_to_clip(self._comm, self._layout.state, optimizer)
        norm = self._layout.clip_grad_norm(parameters, max_norm)
        self._recorder.gradient_norm(norm)
        if self._plan:
            self._plan.note_gradients()
        self._backward.finish_warning()
        return norm

    def _begin_step(self) -> None:
        self._forget_sums()
        if self._rounding:
            self._rounding.note_place(is_in_step=True)

    def _end_step(self) -> None:
        if self._rounding:
            self._rounding.note_place(is_in_step=False)
        self._backward.finish_warning()

    def _checked_parent(self, start_from: str | os.PathLike[str] | None) -> Path | None:
        def check() -> Path | None:
            if start_from is None:
                return None
            try:
                return local_path(start_from, "start_from").expanduser()
            except ValueError as error:
                raise ValueError(
                    f"{error} If it is a mirror, a copy will not open. Pass it as mirror= to a Run "
                    "with an empty folder, and then that folder as start_from=."
                ) from None

        return self._comm.on_all("Run()", check)[self._comm.rank]

    def _micro_batch_count(self, step: Step) -> int:
        """Count the step's micro-batches on all ranks. Refuse a step of another loader."""
        if not isinstance(step, Step):
            raise TypeError(f"backward() takes a Step, not {show(step)}. Pass what steps() yields.")
        schedule = self._loader.schedule.dealt(self._dealing)
        skipped = details_of(step).skipped_micro_batches
        count = schedule.micro_batch_count(step.size, step.number)
        mine = [index for index in schedule.micro_indices(count) if index not in skipped]
        if [micro.index for micro in step.micro_batches] != mine:
            raise ValueError(
                f"Step {step.number} does not have the micro-batches that this run's loader gives "
                "this rank. Pass what steps() yields, unedited. With summation='pairwise' the run "
                "deals them in its own way, so take the step after Run(...), and share no loader "
                "with a run of another summation."
            )
        return count
