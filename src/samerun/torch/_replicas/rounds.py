"""Starting a round: this rank's turns, and the exchange that ends in the round's outcome."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

from samerun._errors import check_int
from samerun._notices import notify
from samerun.torch._gradients import compiling
from samerun.torch._replicas.exchange import Exchange
from samerun.torch._replicas.mean import Mean, Outcome, Turn
from samerun.torch._replicas.options import Options
from samerun.torch._replicas.roster import Roster
from samerun.torch._replicas.turns import Turns, Work

Steps = int | Mapping[str, int]


class Rounds:
    """The constructor is a collective. `may_run_ahead` lets ranks be in different rounds."""

    def __init__(self, options: Options, roster: Roster, turns: Turns, may_run_ahead: bool) -> None:
        self._options, self._roster, self._turns = options, roster, turns
        self._exchange = Exchange()
        ranks, most = self._exchange.comm.size, options.staleness + 1
        self.meets_every = 1
        """The rounds from one message of the step loop, a *meeting*, to the next."""
        if may_run_ahead and options.per_round < ranks:
            # A rank with no turn goes on to the next round. It meets the others again before it
            # needs a change from one that has stopped for a save(), so that both get an error.
            self.meets_every = most - most % ranks or most

    def start(self, work: Work, names: Sequence[str], steps: Steps) -> Future[Outcome]:
        roster, exchange, has_failed = self._roster, self._exchange, False
        counts = {} if roster.has_sites else {name: _steps_of(name, steps) for name in names}
        mean = Mean(exchange.comm, self._options, work.round, work.weights, counts)
        with compiling.one_kernel_for_each_shape():
            for wave in roster.deal(names, counts):
                turn, send = None, functools.partial(mean.add, wave)
                for rank, name in wave:
                    if rank == exchange.comm.rank and not (has_failed or exchange.failure):
                        turn = self._take_turn(work, name, steps, send)
                        has_failed = isinstance(turn, Exception)
                    elif roster.trains_anywhere:
                        cursor = roster.loaders[name].cursor
                        cursor.jump(cursor.committed + counts[name])
                task = functools.partial(send, turn)
                if turn is None or self.meets_every > 1:  # The others may be at a meeting.
                    exchange.submit(task)
                else:
                    exchange.submit_change(task, work.weights.start.nbytes)
        return exchange.submit(mean.finish)

    def _take_turn(
        self, work: Work, name: str, steps: Steps, send: Callable[[Exception], None]
    ) -> Turn | Exception:
        """Return a failure, so that all ranks raise it where the round's outcome is needed."""
        where = f"round {work.round}, on the replica {name!r}"
        try:
            return self._turns.take(work, name, self._roster.loaders[name], _steps_of(name, steps))
        except Exception as error:
            error.add_note(f"In {where}.")
            if self._options.staleness:
                notify(f"{where}, has failed, and raises once its change is due: {error!r}")
            return error
        except BaseException:
            self._exchange.submit(lambda: send(RuntimeError(f"It was interrupted in {where}.")))
            raise


def _steps_of(name: str, steps: Steps) -> int:
    if not isinstance(steps, Mapping):
        return check_int("steps", steps, minimum=1)
    if name not in steps:
        raise ValueError(f"steps= has no number for the replica {name!r}. Add one.")
    return check_int(f"steps[{name!r}]", steps[name], minimum=1)
