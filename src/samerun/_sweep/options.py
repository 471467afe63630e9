"""The options that decide a sweep's result. Devices and engines are not among them."""

from __future__ import annotations

import dataclasses
import functools
import shlex

from samerun._run_folder.arguments import published
from samerun._sweep.space import Params, Space

ETA = 3
"""Each rung has this many times the steps of the one below, and promotes one trial in so many."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Each is named after its flag."""

    param: tuple[str, ...]
    metric: str
    maximize: bool
    search: str
    trials: int
    min_steps: int | None
    """None if the search trains every trial to the end."""
    max_steps: int | None
    """None leaves the end to the script."""
    seed: int = 0
    parallel: int = 8
    hydra: bool = False
    command: tuple[str, ...] = ()
    """The script and its own arguments."""

    @functools.cached_property
    def space(self) -> Space:
        return Space(self.param)

    @functools.cached_property
    def rungs(self) -> list[int | None]:
        """The steps that a trial is granted at each rung."""
        below: list[int | None] = []
        steps = self.min_steps
        while steps and self.max_steps and steps < self.max_steps:
            below.append(steps)
            steps *= ETA
        return [*below, self.max_steps]

    def command_for(self, params: Params) -> tuple[str, ...]:
        prefix = "" if self.hydra else "--"
        return (*self.command, *(f"{prefix}{name}={value}" for name, value in params.items()))

    def without_secrets(self) -> Options:
        """Hide the script's arguments that look like secrets, as a journal does."""
        fields = published(self.command)
        return dataclasses.replace(self, command=(fields["script"], *fields["arguments"]))

    def by_flag(self) -> dict[str, object]:
        """Return all that a resume must keep, in the words of the command line."""
        return {
            "--param": shlex.join(self.param),
            "the goal": f"--{'maximize' if self.maximize else 'minimize'} {self.metric}",
            "--search": self.search,
            "--min-steps": self.min_steps or "not used",
            "--max-steps": self.max_steps or "not given",
            "--seed": self.seed,
            "--parallel": self.parallel,
            "--hydra": "given" if self.hydra else "not given",
            "the script with its arguments": shlex.join(self.command),
        }
