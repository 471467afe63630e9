"""What a launch recorded, and the stream of events in which a rank writes it down.

A rank appends an event for each step as it happens, so all that came before a hang or a crash can
be read. A trace holds digests and short labels, not samples.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

UNKNOWN_WORKER = -1
Ending = Literal["complete", "steps", "time", "broken"]
Array = NDArray[Any]


CELL = np.dtype([("digest", "<u8"), ("number", "<f8")])
"""One value of a row. `number` is what it would be sorted by, which can reveal a shuffle."""
ENDS = np.dtype([(name, "<u8") for name in ("width", "head", "last", "tail", "first")])
"""Digests of a row that may be padded: `head` is the row without the run of equal elements at its
end, and `last` is that element. `tail` and `first` are the same for its start."""


class RowDigests(NamedTuple):
    """A batch's rows under one structure: a label for each, and `CELL`s and `ENDS` by column."""

    labels: list[str]
    cells: dict[str, bytes]
    ends: dict[str, bytes]


class GeneratorUse(NamedTuple):
    """The digest of the state in which a worker left a random generator, after loading a batch."""

    worker: int
    generator: str
    state: int


class EpochStart(NamedTuple):
    number: int


class TracedStep(NamedTuple):
    worker: int
    batches: list[dict[str, RowDigests]]
    """The batch, or each micro-batch, under every structure that fits it."""


class EpochEnd(NamedTuple):
    ending: Ending
    generator_uses: list[GeneratorUse]


@dataclass
class RankEpoch:
    """What one rank yielded in one epoch."""

    steps: list[TracedStep] = field(default_factory=list)
    generator_uses: list[GeneratorUse] = field(default_factory=list)
    ending: Ending = "broken"


@dataclass
class LoaderFacts:
    """What the loader's objects say about it."""

    framework: str = "python"
    is_shuffled: bool | None = None
    drops_last: bool = False
    notes: list[str] = field(default_factory=list)


Event = EpochStart | TracedStep | EpochEnd | LoaderFacts


@dataclass
class LaunchTrace:
    epochs: list[list[RankEpoch]]
    """By epoch, then by rank."""
    facts: LoaderFacts
    failure: str | None = None
    """Why it did not finish, with the user's traceback."""

    def structures(self) -> Iterator[dict[str, RowDigests]]:
        for shares in self.epochs:
            for share in shares:
                for _, parts in share.steps:
                    yield from filter(None, parts)


def events_in(path: Path) -> Iterator[Event]:
    """Yield a rank's events, up to one that a crash left half written."""
    endings = FileNotFoundError, EOFError, pickle.UnpicklingError
    with contextlib.suppress(*endings), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def launch_from(ranks: Sequence[Iterable[Event]], failure: str | None = None) -> LaunchTrace:
    """Assemble the events of each rank."""
    launch = LaunchTrace([], LoaderFacts(), failure)
    for rank, events in enumerate(ranks):
        share = RankEpoch()
        for event in events:
            if isinstance(event, TracedStep):
                share.steps.append(event)
            elif isinstance(event, EpochStart):
                if event.number == len(launch.epochs):
                    launch.epochs.append([RankEpoch() for _ in ranks])
                share = launch.epochs[event.number][rank]
            elif isinstance(event, EpochEnd):
                share.ending, share.generator_uses = event
            elif rank == 0:
                launch.facts = event
    return launch


@dataclass
class EpochTable:
    """An epoch's rows on all ranks, by step and then by rank."""

    step: Array
    rank: Array
    worker: Array
    labels: list[str]
    cells: dict[str, Array]
    ends: dict[str, Array]
    ranks: list[RankEpoch]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_complete(self) -> bool:
        return all(share.ending == "complete" for share in self.ranks)

    def origin(self, row: int) -> str:
        return f"{who(self.rank[row], self.worker[row])} at step {self.step[row]:,}"


def who(rank: int, worker: int) -> str:
    return f"rank {rank}" if worker == UNKNOWN_WORKER else f"rank {rank} worker {worker}"


def table_of(shares: list[RankEpoch], structure: str) -> EpochTable:
    """Tabulate an epoch under one structure. A column that a batch lacks is zero there."""
    origins, parts = [], []
    for step in range(max(len(share.steps) for share in shares)):
        for rank, share in enumerate(shares):
            if step < len(share.steps):
                worker, structures = share.steps[step]
                for each in filter(None, structures):
                    origins.append((step, rank, worker))
                    parts.append(each[structure])
    sizes = [len(part.labels) for part in parts]

    def joined(columns: list[dict[str, bytes]], dtype: np.dtype[Any]) -> dict[str, Array]:
        return {
            name: np.frombuffer(
                b"".join(
                    each.get(name) or bytes(size * dtype.itemsize)
                    for each, size in zip(columns, sizes, strict=True)
                ),
                dtype,
            )
            for name in dict.fromkeys(name for each in columns for name in each)
        }

    steps, ranks, workers = np.array(origins, np.int64).reshape(-1, 3).repeat(sizes, axis=0).T
    labels = [label for part in parts for label in part.labels]
    cells = joined([part.cells for part in parts], CELL)
    ends = joined([part.ends for part in parts], ENDS)
    return EpochTable(steps, ranks, workers, labels, cells, ends, shares)
