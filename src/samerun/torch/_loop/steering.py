"""What `run.save` and `run.stop` have asked for, and what that means for later loops.

A call in a loop's body only notes a *request*. The ranks' next message carries it, so a call on one
rank counts for all, and a step without one costs nothing.

A resumed script with a loop for each epoch passes through its earlier loops again, which take no
step, and through the code between them, which now sees a later model. The script is then *catching
up*: its calls are skipped, and what it does to a tracker or a scheduler is undone.
"""

from __future__ import annotations

import copy
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun._notices import notify
from samerun._order.schedule import ENDLESS
from samerun._run_folder.checkpoints import CheckpointDirectory, check_name
from samerun._run_folder.manifest import SteeringFacts
from samerun.torch._comm.init import abandon_collectives
from samerun.torch._state.layout import Layout
from samerun.torch._tensors.plain import overwrite

STOPPED = "run.stop()"
"""The reason in the journal's "stop" event."""
OTHERS_CALL_WITHIN_S = 60.0


class Request(NamedTuple):
    """Asks for a checkpoint. It may also give that checkpoint names, and stop the run."""

    names: tuple[object, ...] = ()
    stops: bool = False


class Steering:
    """Every rank holds the same facts, apart from the requests that it has not yet sent."""

    def __init__(self, layout: Layout) -> None:
        self._state, self._comm = layout.state, layout.topology.comm
        self._stops: list[list[int]] = []
        self._steers_between_loops = False
        self._unsent: list[Request] = []
        self._agreed: list[Request] = []
        self._until: int | None = None  # of the latest loop
        self._is_until_given = True
        self._has_met_stop = False  # Whether a stop has ended or emptied the latest loop.
        self._is_final = False  # After a stop between loops, no loop of this Run takes a step.
        self._is_catching_up = False
        self._before_catching_up: tuple[dict[str, Any], list[dict[str, Any]]] | None = None
        self.is_stopping = False
        """Whether the ranks have agreed to end this loop."""
        self.saves_first = False
        """Whether this loop must begin by replacing the checkpoint from the last one's end."""

    def resume(self, saved: SteeringFacts, *, is_parents: bool) -> None:
        self._stops = [] if is_parents else list(saved.get("stops", []))
        self._steers_between_loops = saved.get("steers_between_loops", False)

    def ask(self, request: Request) -> None:
        """Note a request. With several ranks, `send` refuses a bad name, so that all raise."""
        if self._comm.size == 1:
            _check(request)
        self._unsent.append(request)

    @property
    def is_asked(self) -> bool:
        return bool(self._unsent)

    @property
    def asks_only_for_names(self) -> bool:
        return all(request.names for request in self._agreed)

    @property
    def needs_no_step(self) -> bool:
        return self.is_stopping or any(request.stops for request in self._unsent)

    def send(self) -> list[Request]:
        """Return this rank's requests for a message. Call this inside `on_all`."""
        unsent, self._unsent = self._unsent, []
        return [_check(request) for request in unsent]

    def receive(self, by_rank: Iterable[list[Request]]) -> bool:
        """Take the ranks' requests from a message. Return whether a checkpoint is asked for."""
        self._agreed += [request for requests in by_rank for request in requests]
        return bool(self._agreed)

    def exchange(self, call: str) -> None:
        """Send the requests in a message of their own, since no step boundary follows.

        A call under `if rank == 0` would wait for good if the others went into a barrier. So rank 0
        gives up. The others do not, because rank 0 often has long work of its own to do first.
        """
        comm, deadline = self._comm, time.monotonic() + OTHERS_CALL_WITHIN_S

        def give_up() -> None:
            if comm.rank == 0 and time.monotonic() > deadline:
                group = comm.group_for(torch.device("cpu")) or dist.group.WORLD
                assert group is not None
                abandon_collectives(group)
                raise RuntimeError(
                    f"Rank 0 has waited {OTHERS_CALL_WITHIN_S:.0f} s for the others in {call}. "
                    "Outside a loop, or before a `break`, every rank must make that call. If they "
                    "do, but later than rank 0, put a barrier before it."
                )

        comm.on_long_wait = give_up
        try:
            self.receive(comm.on_all(call, self.send))
        finally:
            comm.on_long_wait = None

    def drop_requests(self) -> None:
        self._unsent, self._agreed = [], []

    def grant(self, step: int) -> tuple[list[str], bool]:
        """Return the names for the checkpoint of `step`, and whether it records a new stop."""
        agreed, self._agreed = self._agreed, []
        is_new_stop = any(request.stops for request in agreed) and not self._has_stop_at(step)
        if is_new_stop:
            until = step if self._until is None or self._until == ENDLESS else self._until
            self._stops.append([step, until])
            self.is_stopping = self._has_met_stop = True
        return sorted({str(name) for request in agreed for name in request.names}), is_new_stop

    def add_to(self, facts: SteeringFacts) -> None:
        """Add what a checkpoint records, which is nothing for a run that is not steered."""
        if self._stops:
            facts["stops"] = list(self._stops)
        if self._steers_between_loops:
            facts["steers_between_loops"] = True

    def begin_loop(self, position: int, until: int, *, is_given: bool) -> int:
        """Return where a loop ends. `until` is the epoch's end if the script has not given one."""
        self._until, self.is_stopping = until, False
        stopped_at = self._stop_that_holds(position, until, is_given)
        if self._comm.rank == 0 and stopped_at == position <= until:
            way_out = "A new Run with a larger" if self._is_final else "A larger"
            notify(f"run.stop() ended this run at step {position}. {way_out} until= continues it.")
        elif self._comm.rank == 0 and stopped_at is None and self._has_met_stop:
            warnings.warn(
                f"run.stop() ended the last loop, but this one has a larger until={until}, so the "
                f"run goes on from step {position}. Unless you mean that, write one loop over all "
                "epochs, or call run.stop() between the loops, where it ends all later ones.",
                stacklevel=4,  # the user's `for`
            )
        stop = until if stopped_at is None else min(until, stopped_at)
        self._has_met_stop = stopped_at == position <= until
        # A script whose loops have no `until` does not repeat the code between them after a resume.
        is_repeated, self._is_until_given = is_given or self._is_until_given, is_given
        self.saves_first = self._steers_between_loops and not is_repeated
        self._undo_catching_up(goes_on=stop < position)
        return stop

    def is_due_between_loops(self, position: int, directory: CheckpointDirectory) -> bool:
        """Say whether to act on the requests of a call outside a loop. If not, drop them."""
        names = tuple({name: None for each in self._agreed for name in each.names})
        request = Request(names, any(each.stops for each in self._agreed))
        is_before_loops = self._until is None and position > 0
        existing = self._comm.on_first("Run.save", directory.named) if names else {}
        has_name = any(name in existing for name in names)
        if not self._is_catching_up and not (is_before_loops and has_name):
            self._steers_between_loops = True
            self._is_final |= request.stops
            return True
        self.drop_requests()
        if self._comm.rank == 0:
            self._explain_skip(request, position, has_name=has_name)
        return False

    def _explain_skip(self, request: Request, position: int, *, has_name: bool) -> None:
        call = "run.stop()" if request.stops else f"run.save({', '.join(map(repr, request.names))})"
        skipped = (
            f"{call} is skipped, because the run has resumed at step {position}, and the script "
            "is repeating code from before that step."
        )
        if request.stops and not self._has_stop_at(position):
            advice = "Do not `break` after it: a stop that counts ends all later loops by itself."
        elif request.names and not (has_name and self._is_catching_up):
            advice = "To save the present state, call it in or after the loop that is under way."
        else:
            notify(skipped)
            return
        warnings.warn(f"{skipped} {advice}", stacklevel=5)  # the user's call

    def _has_stop_at(self, step: int) -> bool:
        return any(stopped_at == step for stopped_at, _ in self._stops)

    def _stop_that_holds(self, position: int, until: int, is_given: bool) -> int | None:
        """Return the step of the stop that a loop may not pass, if there is one."""
        for step, its_until in self._stops:
            if until <= its_until if is_given else step == position:
                return step
        return position if self._is_final else None

    def _undo_catching_up(self, *, goes_on: bool) -> None:
        """Give the trackers, schedulers and learning rates the values that the checkpoint had."""
        heavy = torch.nn.Module | torch.optim.Optimizer
        extras = {n: each for n, each in self._state.extras.items() if not isinstance(each, heavy)}
        groups = [group for _, each in self._state.optimizers() for group in each.param_groups]
        if self._before_catching_up is not None:
            states, settings = copy.deepcopy(self._before_catching_up)
            for name, extra in extras.items():
                extra.load_state_dict(states[name])
            for group, values in zip(groups, settings, strict=True):
                group.update({key: overwrite(group.get(key), v) for key, v in values.items()})
        self._is_catching_up, self._before_catching_up = goes_on, None
        if goes_on and self._steers_between_loops:
            states = {name: extra.state_dict() for name, extra in extras.items()}
            self._before_catching_up = copy.deepcopy((states, list(map(_settings_of, groups))))


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _check(request: Request) -> Request:
    return request._replace(names=tuple(map(check_name, request.names)))
