"""A run inside a framework's trainer, which owns the loop, the updates and the checkpoints.

It has `Run`'s gradients and journal, and obeys SIGTERM, a sweep and a pool as `Run` does. The
adapter calls `begin_step`, `backward` and `end_step` for each step, and moves the loader. It keeps
`facts()` in each of the framework's checkpoints, and gives them back after a resume.
"""

from __future__ import annotations

import contextlib
import os
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samerun import _heartbeat, _pooled, _trial
from samerun._errors import ResumeError, check_int
from samerun._journal import OWN_NAMES, EventFields
from samerun._loader.loader import Loader, core_of
from samerun._loader.resuming import OnChange
from samerun._loader.step import Step
from samerun._notices import notify
from samerun._order.schedule import ENDLESS
from samerun._order.seeds import derive
from samerun._run_folder import restarts
from samerun._run_folder.folder import RunStart
from samerun._run_folder.trainer_checkpoints import TrainerCheckpoints
from samerun._samples.global_rng import seed_all
from samerun.torch import _agreement, _checks
from samerun.torch._checkpoints import conditions
from samerun.torch._dealing import check_summation, choose_dealing
from samerun.torch._gradients.backward import Arguments, LossFunction
from samerun.torch._loop.pooled import PooledRun
from samerun.torch._loop.recorder import Recorder
from samerun.torch._loop.resume import make_shared_folder
from samerun.torch._loop.sigterm import DeferredSigterm
from samerun.torch._loop.steps import exit_for_pause, pause_reason
from samerun.torch._loop.trial import Trial
from samerun.torch._loop.watches import Watches
from samerun.torch._state.training_state import TrainingState, parameters_of
from samerun.torch._training import Training
from samerun.torch._warnings import OnceWarner

FORMAT = 1  # of `facts()`
_EARLIER_JOURNAL = "earlier-journal.jsonl"


class Options(NamedTuple):
    """Those that an adapter has in common with `Run`."""

    threads: int
    summation: str

    def checked(self) -> Options:
        check_summation(self.summation, per_round=1)
        return self._replace(threads=check_int("threads", self.threads, minimum=1))


def refusal(name: str, setting: str, way_out: str) -> ValueError:
    return ValueError(f"{name} cannot give the same weights with {setting}. {way_out}")


def check_accumulation(name: str, option: str, batches: int) -> None:
    """Refuse the framework's own gradient accumulation."""
    if batches != 1:
        raise refusal(
            name,
            f"{option}={batches}",
            "Leave it out, and give the loader the rows of a whole optimizer step as its "
            "global_batch_size. It accumulates micro-batches by itself.",
        )


class Origin(NamedTuple):
    """What the framework has resumed from. It has restored the state, and moved the loader."""

    checkpoint: str | None
    facts: Mapping[str, Any] | None
    on_change: OnChange


class _Warner(OnceWarner):
    def warn(self, topic: str, message: str) -> None:
        if topic == "collectives":  # A trainer has no exact way to use one, and it would hang.
            raise ValueError(
                "The training step calls a collective, such as all_gather, or compute() of a "
                "torchmetrics metric. Ranks run different numbers of micro-batches, so it would "
                "hang. Call it from a hook that runs once for each step. For a loss over the whole "
                "batch, use samerun.torch.Run."
            )
        super().warn(topic, message)


class TrainerRun(Training):
    """All ranks make the same calls. `save` has the framework write a checkpoint, and names it."""

    def __init__(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        schedulers: Sequence[object],
        loader: Loader,
        options: Options,
        precision: str,
        origin: Origin,
        steps_left: int | None,
        save: Callable[[], str],
    ) -> None:
        super().__init__(folder, None, 1, options.threads, origin.on_change, tensorboard=False)
        self._call, self._save, self._warner = name, save, _Warner()
        extras = {f"scheduler {number}": each for number, each in enumerate(schedulers)}
        _checks.check_objects(model, optimizer, extras)
        _checks.check_runs_loader(loader, name)
        state, self._loader = TrainingState(model, optimizer, extras), core_of(loader)
        _checks.check_state(state)
        self._join_ranks(state, loader, mesh=None, shard_optimizer=False)
        summation, layout = options.summation, self._layout
        at_start = conditions.current(
            self._device, self._threads, self._loader, 1, summation, [model]
        ) | {"precision": precision}
        self._require_agreement({"summation": summation}, at_start)
        self._writers = layout.make_writers()
        self._backward = self._make_backward(summation, choose_dealing(layout, summation, 1))
        self._watches = Watches(layout, at_start)
        self._position = self._loader.cursor.committed
        self._until = None if steps_left is None else self._position + steps_left
        self._folder = make_shared_folder(self._comm, self._path)
        self._logged: dict[str, int] = {}  # the position at which each name was last logged
        self._loop_contexts, self._is_open = contextlib.ExitStack(), False
        try:
            self._open(origin)
        except BaseException:
            self._folder.release()
            raise

    def begin_step(self, step: Step) -> None:
        """Meet the other ranks, and save and exit if anyone wants that in place of this step."""
        self._cross_boundary(step)
        if step.number > self._position and self._comm.is_keeper:
            with self._folder.deferring_errors() as journal:
                journal.event("skip", at_step=self._position, until=step.number)
        self._position = step.number
        self._recorder.begin_step(step.number)
        self.seed("step")

    def begin_epoch(self, number: int) -> None:
        """Exit here if that is due, so that no hook of an epoch's start runs before a pause."""
        self._cross_boundary(None)
        self.seed("epoch start", number)

    def obey_sigterm(self) -> None:
        """Save and exit if SIGTERM has come. Call this after the last step's work."""
        if self.on_any_rank([self._sigterm.received])[0]:
            self._save_before_exit("SIGTERM")
            self._sigterm.exit()

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        return list(map(any, zip(*self._comm.all_gather(self._call, flags), strict=True)))

    def seed(self, place: str, number: int | None = None) -> None:
        """Seed the generators for the hooks at a place between steps, as a resumed run will."""
        number = self._position if number is None else number
        key = derive(f"trainer:{place}", self._loader.order.seed, number, size=4)
        seed_all(int.from_bytes(key, "little"))

    def parameters(self) -> list[torch.Tensor]:
        return list(self._layout.state.parameters().values())

    def backward(
        self, step: Step, loss_fn: LossFunction, note: Callable[[], object]
    ) -> tuple[float, Sequence[Any]]:
        """Do what `Run.backward` does. Also return each rank's `note()` from after its passes."""
        conditions.pin(self._device, self._threads)
        count = self._loader.schedule.micro_batch_count(step.size, step.number)
        self._watches.flags.note_backward()
        arguments = Arguments(loss_fn, None, 0, None, note)
        result = self._backward.run(step, count, arguments, lambda _: None)
        self._recorder.backward(step, result, None)
        self._backward.warn_of_faults(step, result)
        return result.loss, result.notes

    def clip_grad_norm(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        """Clip as `Run` does. The norm's bits depend on the order, which is the model's here."""
        held = set(map(id, parameters_of(optimizer)))
        parameters = [each for each in self.parameters() if id(each) in held]
        self.note_gradient_norm(self._layout.clip_grad_norm(parameters, max_norm))

    def note_gradient_norm(self, norm: float) -> None:
        self._recorder.gradient_norm(norm)

    def end_step(self) -> None:
        self._position += 1
        self._recorder.end_step(self._position)
        self._backward.finish_warning()

    def log(self, values: Mapping[str, float | torch.Tensor]) -> None:
        """Record the framework's metrics, apart from those that the journal has anyway."""
        # After training, a script may evaluate other weights or data under the same names.
        kept = (
            [] if self._is_open else [n for n, at in self._logged.items() if at == self._position]
        )
        values = {n: v for n, v in values.items() if n not in (*OWN_NAMES, "step", "epoch", *kept)}
        self._logged |= dict.fromkeys(values, self._position)
        super().log(values)

    def facts(self) -> dict[str, Any]:
        """Prepare for a checkpoint, and return what it must hold of the run, fit for JSON."""
        _heartbeat.enter("saving", if_in="training")
        self._require_no_drift()
        if self._is_open:  # The journal must reach the disk before the checkpoint.
            self._comm.on_first(self._call, self._folder.journal.sync)
        watch = self._watches.conditions
        return {
            "format": FORMAT,
            "run_id": self._checkpoints.run_id,
            "conditions": watch.at_start,
            "conditions_in_loop": watch.in_loop(),
            "flags": self._watches.flags.changes(is_loops_end=False)[0],
        }

    def note_checkpoint(self, path: Path, last_file: str = "") -> None:
        """List a checkpoint. It counts once it exists, or for a folder, once `last_file` does."""
        if self._is_open and self._comm.is_keeper:
            with self._folder.deferring_errors() as journal:
                self._checkpoints.add(self._folder.path, self._position, path, last_file)
                journal.event("checkpoint", at_step=self._position)

    def end(self) -> None:
        """Record that training has run to its end, and `close`."""

        def record() -> None:
            self._folder.raise_deferred_error()
            self._folder.journal.event("end", at_step=self._position)
            self._checkpoints.is_finished = not self._sigterm.received
            self._checkpoints.write(self._folder.path)

        self._require_no_drift()
        self._comm.on_first(self._call, record)
        self.close(None)

    def close(self, error: BaseException | None) -> None:
        """Release the folder and SIGTERM. This is no collective. `log` still works afterwards."""
        if self._is_open:
            self._is_open = False
            self._recorder.end_loop(self._position)
            self._folder.release()
            self._loop_contexts.__exit__(type(error) if error else None, error, None)

    def _open(self, origin: Origin) -> None:
        comm, layout, watches, loader = self._comm, self._layout, self._watches, self._loader
        facts: Any = origin.facts
        if facts and facts["format"] > FORMAT:
            raise ResumeError(f"A newer samerun has written {origin.checkpoint}. Upgrade samerun.")
        layout.synchronize(is_resumed=False)
        _agreement.require_same_samples(comm, loader, self._call)
        if facts:
            watches.flags.resume(facts["flags"], {})
        watches.flags.restore()
        if ticket := _pooled.ticket():
            watches.pooled = PooledRun(ticket, layout, self._path, loader)
        self._checkpoints = comm.on_first(self._call, lambda: self._begin_journal(origin))
        restarts.note_run(self._folder.path)
        if grant := _trial.grant():
            watches.trial = Trial(grant, comm, loader)
        self._recorder = Recorder(layout, loader, self._folder, watches, False, shows_bar=False)
        self._recorder.begin_loop(self._position, self._until or ENDLESS)
        stop_file = self._folder.path / f".stop-{comm.on_first(self._call, uuid.uuid4).hex}"
        self._sigterm = self._loop_contexts.enter_context(DeferredSigterm(stop_file))
        self._loop_contexts.enter_context(_heartbeat.during_loop())
        if watches.pooled:
            self._loop_contexts.enter_context(watches.pooled.during_loop(has_until=False))
        self._is_open = True
        self.seed("start")

    def _begin_journal(self, origin: Origin) -> TrainerCheckpoints:
        """On rank 0, lock the folder, and go on with its run or replace that."""
        folder, watch, position = self._folder, self._watches.conditions, self._position
        if folder.checkpoints.paths():
            raise ValueError(f"{folder.path} has a Run's checkpoints. Give the trainer another.")
        folder.open()
        facts: Any = origin.facts
        earlier = TrainerCheckpoints.read(folder.path)
        command, script = restarts.command_digest(folder.path), restarts.script_digest()
        checkpoints = TrainerCheckpoints(uuid.uuid4().hex, command, script)
        fields: EventFields = {"world_size": self._comm.size, "conditions": watch.at_start}
        if facts:
            watch.check_resume(Path(origin.checkpoint or ""), facts)
        if facts and earlier and earlier.run_id == facts["run_id"]:
            checkpoints.run_id = earlier.run_id
            checkpoints.listed = [each for each in earlier.listed if each.step <= position]
        else:
            if origin.checkpoint:
                fields["start_from"] = origin.checkpoint
            self._set_earlier_run_aside(earlier, origin.checkpoint)
            if origin.checkpoint and os.path.exists(origin.checkpoint):
                checkpoints.add(folder.path, position, Path(origin.checkpoint), "")
        checkpoints.write(folder.path)
        changes = self._loader.accepted_changes if origin.checkpoint else []
        is_exact = bool(facts) and not (watch.changed or changes)
        fields["changed"] = watch.changed
        folder.start = RunStart(fields, origin.on_change, changes, is_exact=is_exact)
        folder.begin_loop(position, self._until)
        return checkpoints

    def _set_earlier_run_aside(self, earlier: TrainerCheckpoints | None, start: str | None) -> None:
        folder = self._folder
        folder.set_journal_aside(_EARLIER_JOURNAL)
        if start is None and self._position:
            notify(f"the loader has been used, so this run begins at its step {self._position}.")
        if earlier and start and Path(start).resolve().is_relative_to(folder.path):
            warnings.warn(
                f"{start} is not a checkpoint of the latest run in {folder.path}, but of an "
                "earlier one. Training goes on from it all the same. Give each run its own folder.",
                stacklevel=1,
            )
        if earlier and not earlier.is_finished and (complete := earlier.complete(folder.path)):
            notify(
                f"this run replaces an unfinished one, whose journal is now {_EARLIER_JOURNAL}. To "
                f"continue that one instead, pass the trainer {folder.path / complete[-1].path}."
            )

    def _cross_boundary(self, step: Step | None) -> None:
        comm, watches, agreement = self._comm, self._watches, self._recorder.agreement

        def report() -> tuple[bool, str, str | None, dict[str, float]]:
            self._folder.raise_deferred_error()
            pause = _trial.PAUSE_REASON if watches.trial and watches.trial.is_due else ""
            if step is not None and comm.is_keeper:
                pause = pause_reason(watches, step, self._until or ENDLESS)
            digest = _agreement.raw_digest(step) if comm.size > 1 else None
            return self._sigterm.received, pause, digest, agreement.logged

        by_rank = comm.on_all(f"{self._call} before step {self._position}", report)
        has_sigterm, pauses, digests, logged = zip(*by_rank, strict=True)
        if any(has_sigterm):
            self._save_before_exit("SIGTERM")
            self._sigterm.exit()
        if pauses[0]:
            self._save_before_exit(pauses[0])
            exit_for_pause(watches, pauses[0])
        _agreement.require_same_items(list(digests), f"step {self._position}")
        agreement.compare(logged)
        if step is not None:
            _heartbeat.enter("training")

    def _save_before_exit(self, reason: str) -> None:
        if self._watches.trial:
            self._watches.trial.is_exiting = True
        path = self._save()
        self._comm.on_first(self._call, self._folder.raise_deferred_error)
        if self._comm.is_keeper:
            with contextlib.suppress(OSError):  # The checkpoint is written, and the run must exit.
                self._folder.journal.event("stop", at_step=self._position, reason=reason)
            notify(f"stopped by {reason} at step {self._position}, which is saved in {path}.")

    def _require_no_drift(self) -> None:
        if found := _agreement.drift(self._topology, self._call, self._layout.state):
            raise RuntimeError(
                f"The ranks' models have drifted apart: {found}. Look for a callback or a hook "
                "that changes the model on one rank only, or runs it in training mode."
            )
