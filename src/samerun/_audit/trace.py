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

from samerun._audit.recording.rows import CELL, ENDS, Rows

UNKNOWN_WORKER = -1
Ending = Literal["complete", "steps", "time", "broken"]
Array = NDArray[Any]


class Draw(NamedTuple):
    """The state in which loading a batch left a generator that it drew from."""

    worker: int
    generator: str
    state: int


@dataclass
class Share:
    """One rank's epoch. Each step is its worker and its parts, each under every reading."""

    steps: list[tuple[int, list[dict[str, Rows]]]] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    ending: Ending = "broken"


@dataclass
class Facts:
    """What the loader's objects say about it."""

    framework: str = "python"
    is_shuffled: bool | None = None
    drops_last: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class Launch:
    epochs: list[list[Share]]
    """By epoch, then by rank."""
    facts: Facts
    failure: str | None = None
    """Why it did not finish, with the user's traceback."""

    def readings(self) -> Iterator[dict[str, Rows]]:
        for shares in self.epochs:
            for share in shares:
                for _, parts in share.steps:
                    yield from filter(None, parts)


def events_in(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield a rank's events, up to one that its end left unfinished."""
    endings = FileNotFoundError, EOFError, pickle.UnpicklingError
    with contextlib.suppress(*endings), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def launch_from(ranks: Sequence[Iterable[tuple[str, Any]]], failure: str | None = None) -> Launch:
    """Assemble the events of each rank."""
    launch = Launch([], Facts(), failure)
    for rank, events in enumerate(ranks):
        share = Share()
        for kind, value in events:
            if kind == "step":
                share.steps.append(value)
            elif kind == "epoch":
                if value == len(launch.epochs):
                    launch.epochs.append([Share() for _ in ranks])
                share = launch.epochs[value][rank]
            elif kind == "end":
                share.ending, share.draws = value
            elif kind == "facts" and rank == 0:
                launch.facts = value
    return launch


@dataclass
class Table:
    """An epoch's rows on all ranks, by step and then by rank."""

    step: Array
    rank: Array
    worker: Array
    labels: list[str]
    cells: dict[str, Array]
    ends: dict[str, Array]
    shares: list[Share]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_complete(self) -> bool:
        return all(share.ending == "complete" for share in self.shares)

    def place(self, row: int) -> str:
        return f"{who(self.rank[row], self.worker[row])} at step {self.step[row]:,}"


def who(rank: int, worker: int) -> str:
    return f"rank {rank}" if worker == UNKNOWN_WORKER else f"rank {rank} worker {worker}"


def table_of(shares: list[Share], reading: str) -> Table:
    """Lay out an epoch under one reading. A column that a batch lacks is zero there."""
    places, parts = [], []
    for step in range(max(len(share.steps) for share in shares)):
        for rank, share in enumerate(shares):
            if step < len(share.steps):
                worker, readings = share.steps[step]
                for each in filter(None, readings):
                    places.append((step, rank, worker))
                    parts.append(each[reading])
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

    steps, ranks, workers = np.array(places, np.int64).reshape(-1, 3).repeat(sizes, axis=0).T
    labels = [label for part in parts for label in part.labels]
    cells = joined([part.cells for part in parts], CELL)
    ends = joined([part.ends for part in parts], ENDS)
    return Table(steps, ranks, workers, labels, cells, ends, shares)
