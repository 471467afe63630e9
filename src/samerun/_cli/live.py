"""A sweep while it runs: a line for each result, and on a terminal a table of the open trials."""

from __future__ import annotations

from typing import Self

from samerun._sweep.runner import Task
from samerun._sweep.state import State, Trial


class LiveTable:
    def __init__(self, state: State) -> None:
        self._state = state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def add_result(self, trial: Trial) -> None:
        print(trial.number, trial.params, trial.last, flush=True)

    def update(self, tasks: list[Task]) -> None:
        pass
