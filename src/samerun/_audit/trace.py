"""The trace of a launch, and the events from which it is assembled.

A rank appends an event for each step as it happens, so all that came before a hang or a crash can
be read. A trace holds digests and short labels, not samples. Both the recording and the analysis
judge orders with `looks_shuffled`.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

UNKNOWN_WORKER = -1
Ending = Literal["complete", "steps", "time", "broken"]
Array = NDArray[Any]
CELL = np.dtype([("digest", "<u8"), ("number", "<f8")])
"""One value of a row. `number` is the value's sort key, which can reveal a shuffle."""
ENDS = np.dtype([(name, "<u8") for name in ("width", "head", "last", "tail", "first")])
"""Digests of a row that may be padded: `head` is the row without the run of equal elements at its
end, and `last` is that element. `tail` and `first` are the same for its start."""
MIN_SHUFFLED = 8
"""Fewer items than this may well be shuffled into the same order twice."""
_MAX_INTERLEAVED, _MAX_NUMBERS = 128, 20_000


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


class TracedStep(NamedTuple):
    worker: int
    batches: list[dict[str, RowDigests]]
    """The batch, or each micro-batch, under every structure that fits it."""


class EpochEnd(NamedTuple):
    ending: Ending
    generator_uses: list[GeneratorUse]


@dataclass
class RankEpoch:
    """What one rank yielded in one epoch. In the event stream, an empty one starts an epoch."""

    steps: list[TracedStep] = field(default_factory=list)
    generator_uses: list[GeneratorUse] = field(default_factory=list)
    ending: Ending = "broken"


@dataclass
class LoaderFacts:
    """What the attributes of a loader, its samplers and its data sets show."""

    framework: str = "python"
    is_shuffled: bool | None = None
    drops_last: bool = False
    notes: list[str] = field(default_factory=list)


Event = RankEpoch | TracedStep | EpochEnd | LoaderFacts


class LaunchTrace(NamedTuple):
    epochs: list[tuple[RankEpoch, ...]]
    """By epoch, then by rank."""
    facts: LoaderFacts
    failure: str | None
    """Why the launch did not finish, with the user's traceback."""


def read_trace(paths: list[Path], failure: str | None) -> LaunchTrace:
    """Read each rank's events, stopping at any event that a crash left half written."""
    by_rank: list[list[RankEpoch]] = [[] for _ in paths]
    facts, endings = LoaderFacts(), (FileNotFoundError, EOFError, pickle.UnpicklingError)
    for path, epochs in zip(paths, by_rank, strict=True):
        with contextlib.suppress(*endings), path.open("rb") as file:
            while True:
                event: Event = pickle.load(file)
                if isinstance(event, RankEpoch):
                    epochs.append(event)
                elif isinstance(event, TracedStep):
                    epochs[-1].steps.append(event)
                elif isinstance(event, EpochEnd):
                    epochs[-1].ending, epochs[-1].generator_uses = event
                elif path == paths[0]:
                    facts = event
    return LaunchTrace(list(zip_longest(*by_rank, fillvalue=RankEpoch())), facts, failure)


def looks_shuffled(numbers: Sequence[int] | Array) -> bool:
    """Return False for an order that ascends, descends, strides or interleaves, or is too short.

    >>> looks_shuffled([0, 4, 8, 1, 5, 9, 2, 6, 10]), looks_shuffled([5, 2, 8, 0, 3, 7, 1, 6, 4])
    (False, True)
    """
    ordinals = np.unique(np.asarray(numbers[:_MAX_NUMBERS]), return_inverse=True)[1]
    if len(ordinals) < MIN_SHUFFLED or ordinals.max() < len(ordinals) / 2:
        return False
    for lag in range(1, min(len(ordinals) // 3, _MAX_INTERLEAVED) + 1):
        strides = ordinals[lag:] - ordinals[:-lag]
        # A small shuffle buffer leaves many strides equal, but not three in five.
        if np.unique(strides, return_counts=True)[1].max() >= 0.6 * len(strides):
            return False
    return True
