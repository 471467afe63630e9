"""`Replicas`: federated, local and asynchronous training, the same on any number of ranks."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

import torch

from samerun._errors import check_callable, check_int, show
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._loader.resuming import OnChange
from samerun._loader.step import Step
from samerun._notices import notify
from samerun._samples.global_rng import seed_all
from samerun._world import World
from samerun.torch import _agreement, _checks
from samerun.torch._checkpoints import conditions
from samerun.torch._evaluate import Metrics
from samerun.torch._gradients.backward import StepResult
from samerun.torch._gradients.loss_checks import LossFunction
from samerun.torch._loop.resume import make_shared_folder
from samerun.torch._optimizer_checks import check_optimizers
from samerun.torch._replicas import sites
from samerun.torch._replicas.evaluation import evaluate_each
from samerun.torch._replicas.exchange import wait_for
from samerun.torch._replicas.mean import Outcome
from samerun.torch._replicas.options import Options, sorted_names
from samerun.torch._replicas.replay import Replay
from samerun.torch._replicas.roster import CALL, Roster, require_same_data, whole_loaders
from samerun.torch._replicas.rounds import Rounds
from samerun.torch._replicas.state import ReplicasState
from samerun.torch._replicas.store import Store
from samerun.torch._replicas.turns import LocalStep, MakeOptimizer, Turns, Work
from samerun.torch._replicas.weights import Weights, as_tensors, buffers_of
from samerun.torch._training import Training


@dataclass(frozen=True)
class Round:
    """What `Replicas.rounds` yields."""

    number: int
    """Counts from 0."""
    replicas: tuple[str, ...]
    """The names of those that take part, in order."""


class Replicas(Training):
    """Trains copies of a model apart, and averages their changes after each round.

    The result has the same bits on any number of ranks and across restarts. A round counts as one
    step, for checkpoints and the journal. Every rank must make the same calls, as with a `Run`.
    With `staleness`, that includes `save` and `stop`. Each site that has its own folder writes
    there what rank 0 does.

    Args:
        folder: Holds the checkpoints and the journal. Each site may have its own.
        model: The model, on its device, not sharded and not wrapped in DDP.
        optimizer: The outer optimizer, which the loop steps. SGD at rate 1 is federated averaging.
        loaders: A `Loader` for each replica, by name. Either every rank has them all, or each is
            on one rank, its site, and is None on the others. A site that is down misses rounds.
        local_optimizer: Makes a new optimizer from the model's parameters, for a replica's steps.
        extras: Other objects to checkpoint, as for `Run`.
        per_round: How many replicas are drawn for each round. By default all. Changes results.
        seed: Keys that draw, the rounding and the losses. Changes results.
        weighting: Whether a change counts by the rows that it was trained on. Changes results.
        keep_local_state: Each replica's optimizer keeps its state between rounds. Changes results.
        staleness: A change is applied this many rounds late, so rounds overlap. Changes results.
        bits: Changes travel as integers of 8 or 16 bits, rounded without bias. Changes results.
        lost_share: The chance that a block of a message is lost. Changes results.
        replay: The folder or journal of a run with sites. The same replicas take part in each
            round, so one machine with all the data gets that run's bits.
        checkpoint_every: Rounds between checkpoints. Changes speed only.
        keep_checkpoints: How many of the newest checkpoints stay.
        threads: Pins torch's CPU threads. Changes results.
        on_change: What to do if a replica's data differs from the checkpoint's, as for `Run`.
        tensorboard: Keeps the history in the folder as an event file too.

    Raises:
        ResumeError: The checkpoints are damaged, or those of a run with other options or data.
    """

    __module__ = "samerun.torch"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loaders: Mapping[str, Loader | None],
        local_optimizer: MakeOptimizer,
        extras: Mapping[str, Any] | None = None,
        per_round: int | None = None,
        seed: int = 0,
        weighting: Literal["rows", "equal"] = "rows",
        keep_local_state: bool = False,
        staleness: int = 0,
        bits: Literal[8, 16] | None = None,
        lost_share: float = 0.0,
        replay: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = 10,
        keep_checkpoints: int = 3,
        threads: int = 1,
        on_change: OnChange = "raise",
        tensorboard: bool = False,
    ) -> None:
        super().__init__(
            folder, checkpoint_every, keep_checkpoints, threads, on_change, tensorboard
        )
        names, extras = sorted_names(loaders), {} if extras is None else extras
        per_round = len(names) if per_round is None else per_round
        self._options = options = Options(
            names, per_round, seed, weighting, keep_local_state, staleness, bits, lost_share
        ).checked()
        check_callable("local_optimizer", local_optimizer)
        _checks.check_objects(model, optimizer, extras)
        self._state = state = ReplicasState(model, optimizer, extras)
        _checks.check_state(state)
        _check_can_be_averaged(state, options)
        check_optimizers(state, False, "nearest")
        state.options = options.record()

        self._loader = core_of(_clock(options))
        self._join_ranks(state, None, None, shard_optimizer=False)
        comm, objects = self._comm, (model, *extras.values())
        at_start = conditions.current(self._device, threads, self._loader, 1, "ordered", objects)
        at_start["micro_batch_size"] = None
        _agreement.require(comm, CALL, state.options | {"the use of replay=": replay is not None})
        self._require_agreement({}, at_start)
        copies: dict[str, Loader] = {}
        comm.on_all(CALL, lambda: copies.update(whole_loaders(loaders)))
        self._roster = roster = Roster(comm, options, copies)
        if replay is not None and roster.has_sites:
            raise ValueError(
                "replay= needs every replica's loader, and one is None. Pass them all."
            )
        self._replay = (
            None if replay is None else comm.on_first(CALL, lambda: Replay(replay, names))
        )
        make_folder = sites.make_own_folder if roster.has_sites else make_shared_folder
        self._folder = make_folder(comm, self._path)
        store = Store(self._folder.path)
        state.attach(comm, roster, store)
        try:
            sites.catch_up(comm, self._folder, state.options)
            self._start(at_start, None)
            self._start_replicas()
        except BaseException:
            self._folder.release()
            raise
        self._turns = Turns(self._layout, options, local_optimizer, store, self._warner)
        # A sweep pauses a trial after the very round in which it has logged its metric.
        self._rounds = Rounds(options, roster, self._turns, not self._watches.trial)
        self._loop.meets_every = self._rounds.meets_every
        self._may_tell_of_twins = comm.is_keeper
        self._current: tuple[Round, Step] | None = None  # The round that has yet to be trained.

    def rounds(self, until: int) -> Iterator[Round]:
        """Yield the rounds from the run's position up to `until`, as `Run.steps` yields steps."""
        until = check_int("until", until, minimum=0)
        steps = self._loop.steps(self._checked_until(until), self._forget_sums, lambda: None)
        return self._rounds_of(steps)

    def train(
        self,
        round: Round,
        loss_fn: LossFunction,
        *,
        steps: int | Mapping[str, int],
        before_update: Callable[[LocalStep], object] | None = None,
    ) -> float:
        """Train the round's replicas, set `.grad` to their mean change, and return the mean loss.

        Each replica starts from the model's weights x, takes its loader's next steps as a `Run`
        does, and ends on y after n rows. `.grad` is the sum of n (x - y) in the order of the names,
        times 1 / the sum of n. The weights are then x again, and the buffers are averaged.

        With `staleness`, the change, the loss and `sums` are those of that many rounds before.
        While there is none, or if no replica took part, `.grad` is None and the loss is NaN.

        Args:
            round: What `rounds` has yielded.
            loss_fn: As for `Run.backward`.
            steps: How many local steps each replica takes, or a dict of that by name. For a local
                epoch it is the loader's `len`. A site needs only its own names.
            before_update: Called before each step of a local optimizer, to clip the gradient, add
                to it or set the learning rate. Its argument has the replica's `name`, the `number`
                of its loader's step, and the `optimizer`.
        """
        state = self._state
        step = self._claim(round)
        check_callable("loss_fn", loss_fn)
        if before_update is not None:
            check_callable("before_update", before_update)
        conditions.pin(self._device, self._threads)
        work = Work(round.number, Weights(state, self._warner), loss_fn, before_update)
        state.unfinished_round, self._current = round.number, None
        state.pending.append(self._rounds.start(work, round.replicas, steps))
        self._watches.unfinished.forget_updates()
        is_due = len(state.pending) > self._options.staleness
        outcome = wait_for(state.pending.popleft()).result() if is_due else None
        seed_all(step.seed)
        self._apply(step, round, outcome)
        state.unfinished_round = None
        self._loop.count_as_done(step)
        return math.nan if outcome is None else outcome["loss"]

    @overload
    def evaluate(self, loader: Loader, fn: Metrics) -> dict[Any, Any]: ...

    @overload
    def evaluate(
        self, loader: Mapping[str, Loader | None], fn: Metrics, *, own_weights: bool = False
    ) -> dict[str, dict[Any, Any]]: ...

    def evaluate(
        self,
        loader: Loader | Mapping[str, Loader | None],
        fn: Metrics,
        *,
        own_weights: bool = False,
    ) -> dict[Any, Any]:
        """Return the totals of `fn` over an epoch, as `Run.evaluate` does, on every rank.

        Given a dict of loaders, it returns the totals of each by name. Each is computed on one rank
        that has that loader, and sites that are down are left out. With `own_weights`, a replica is
        scored with the blocks of its own that `lost_share` has left it.
        """
        self._refuse_in_turn("evaluate()")
        if isinstance(loader, Mapping):
            own = self._turns.own_weights if own_weights else None
            return evaluate_each(self._layout, self._roster, loader, fn, own)
        if own_weights:
            raise TypeError("own_weights=True needs a dict of loaders, by the replicas' names.")
        if self._roster.has_sites:
            core = check_loader(loader, for_run=True)
            try:
                require_same_data(self._comm, "evaluate()", {"its loader": core})
            except ValueError as error:
                way_out = "For each site's own data, pass a dict by name, as for loaders=."
                raise ValueError(f"{error} {way_out}") from None
        return super().evaluate(loader, fn)

    def export(
        self, path: str | os.PathLike[str] | None = None, *, module: torch.nn.Module | None = None
    ) -> Path:
        """Write the model's state as safetensors, as `Run.export` does. Each site gets the file."""
        self._refuse_in_turn("export()")
        return super().export(path, module=module)

    def _refuse_in_turn(self, call: str) -> None:
        if self._turns.is_in_turn:
            raise RuntimeError(
                f"{call} is for all ranks, and only one runs a replica's turn. Call it between "
                "rounds. To score a turn, return sums from the loss function."
            )

    def _start_replicas(self) -> None:
        folder = self._folder
        assert folder.start is not None
        if changes := self._state.hand_out(self._on_change):
            folder.start = folder.start._replace(data_changes=changes, is_exact=False)
        self._roster.warm_up()
        if self._roster.has_sites and not self._state.is_resumed:
            self._loop.save_between_loops(is_new=True)  # From here on, a site may be down.

    def _rounds_of(self, steps: Iterator[Step]) -> Iterator[Round]:
        with contextlib.closing(steps):  # type: ignore[type-var]
            for step in steps:
                if self._replay is None:
                    drawn = self._options.sample(step.number)
                    names = [name for name in drawn if name in self._roster.homes]
                else:
                    names = self._replay.rounds.get(step.number, [])
                self._current = Round(step.number, tuple(names)), step
                try:
                    yield self._current[0]
                finally:
                    self._current = None

    def _claim(self, round: Round) -> Step:
        self._state.check_is_whole()
        if self._current is None or self._current[0] != round:
            raise ValueError(
                f"train() got {show(round)}, which is not a round that has yet to be trained. Call "
                "it once in each pass of the loop, with what rounds() has yielded."
            )
        if self._replay:
            self._replay.check_has(round.number)
        return self._current[1]

    def _apply(self, step: Step, round: Round, outcome: Outcome | None) -> None:
        """Put an outcome's change on `.grad` and its buffers into the model, and record it."""
        parameters = self._state.parameters()
        for parameter in parameters.values():
            parameter.grad = None
        if self._comm.is_keeper:
            with self._folder.deferring_errors() as journal:
                journal.round(round.number, round.replicas)
        if outcome is None or outcome["change"] is None:
            return
        for name, change in as_tensors(outcome["change"], outcome["shapes"]).items():
            parameters[name].grad = torch.empty_like(parameters[name]).copy_(change)
        places = buffers_of(self._state)
        for name, value in outcome["buffers"].items():
            module, key = places[name]
            module.get_buffer(key).detach().copy_(value)
        self._sums = outcome["sums"]
        gradients = {name: parameter.grad for name, parameter in parameters.items()}
        if self._replay:
            self._replay.compare(round.number, list(gradients.values()), self._warner)
        if self._may_tell_of_twins and len(set(outcome["data"])) < len(outcome["data"]):
            self._may_tell_of_twins = False
            notify(
                "two replicas have trained on the same batches. Give each loader its own part of "
                "the data, or its own seed= with shuffle=True."
            )
        loss, data, is_compiled = outcome["loss"], outcome["data"], outcome["is_compiled"]
        result = StepResult(loss, self._sums, data, [], gradients, set(), is_compiled)
        self._recorder.backward(step, result, None, outcome["samples"])


def _clock(options: Options) -> Loader:
    """Return a loader whose steps stand for the rounds, with a micro-batch for each turn.

    The step loop counts by it, and sweeps and pools see from it how many ranks can be kept busy.
    """
    turns, alone = options.per_round, World(rank=0, world_size=1)
    numbers = range(turns << 32)
    return Loader(
        numbers, global_batch_size=turns, micro_batch_size=1, seed=options.seed, world=alone
    )


def _check_can_be_averaged(state: ReplicasState, options: Options) -> None:
    if state.has_dtensors():
        raise ValueError(
            "The model is sharded, but one rank trains all of a replica. Pass Replicas the model "
            "without fully_shard or parallelize_module."
        )
    if any(isinstance(extra, torch.amp.GradScaler) for extra in state.extras.values()):
        raise ValueError(
            "Replicas cannot use a GradScaler, whose scale would pass from replica to replica. Use "
            "autocast with bfloat16, which needs none."
        )
    if options.bits and any(map(torch.is_complex, state.parameters().values())):
        raise ValueError("bits= cannot round complex parameters. Store them as pairs of reals.")
