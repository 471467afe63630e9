"""Reading a long journal in batches of columns, with the values and the errors of `read_all`.

A few threads scan a batch each, ahead of the caller. So the memory does not grow with the journal.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from samerun._journal import scanning
from samerun._journal.lines import OWN_NAMES, Event, LogLine, StepLine
from samerun._journal.reader import entry_of, out_of_order, read_line
from samerun._journal.scanning import POINT, STEP, Columns, Rows, Scan
from samerun._storage.threads import start_thread, thread_count

BATCH_BYTES = 4 << 20

_Entries = dict[int, StepLine | LogLine | Event]  # by line


class Batch(NamedTuple):
    """Consecutive lines of a journal, counted from 0. `Columns` describes the first four fields."""

    steps: Rows
    digests: pa.Array
    times: Rows
    points: dict[str, Rows]
    events: dict[int, Event]
    """By line, in order."""


def read_batches(path: Path) -> Iterator[Batch]:
    """Yield what `read_all` does. An error comes after all the steps and events above it."""
    with path.open("rb") as file:
        number, last_step, start = 0, 0, None
        while start is None:
            line, number = read_line(file), number + 1
            if start := entry_of(line, number, path, started=False):
                yield _batch([], {0: start})
            if not line.endswith(b"\n"):
                return
        for columns, count, other_lines in _scans(file):
            entries: _Entries = {}
            stop, error = count, None
            try:
                for index, line in other_lines.items():
                    if entry := entry_of(line, number + index + 1, path, started=True):
                        entries[index] = entry
            except ValueError as damage:
                stop, error = index, damage
            batch = _batch([columns], entries)
            lines, steps = batch.steps["line"], np.append(last_step, batch.steps["step"])
            if back := np.flatnonzero((np.diff(steps) < 0) & (lines < stop))[:1].tolist():
                stop, (before, step) = int(lines[back[0]]), steps[back[0] :][:2].tolist()
                error = out_of_order(path, number + stop + 1, step, before)
            if error:
                above = slice(lines.searchsorted(stop))
                events = {index: event for index, event in batch.events.items() if index < stop}
                yield Batch(batch.steps[above], batch.digests[above], batch.times[:0], {}, events)
                raise error
            yield batch
            number, last_step = number + count, steps[-1]


def step_line(row: np.void, digests: pa.Scalar) -> StepLine:
    """Return a row of a batch as a line, without the optional fields."""
    _, step, epoch, world_size, loss = row.item()
    texts = json.loads(b'{"samples": %b}' % digests.as_py())
    return StepLine(step, epoch, loss, world_size, **texts)


def _scans(file: BinaryIO) -> Iterator[Scan]:
    # No executor: the garbage collector may close this generator, where a join can deadlock.
    threads, text = thread_count(is_local=True), b"\n"
    ahead: deque[Future[Scan]] = deque()
    # After an unfinished line, the run may be about to write the rest of it.
    while text.endswith(b"\n") and (text := file.read(BATCH_BYTES) + read_line(file)):
        ahead.append(Future())
        start_thread(functools.partial(_scan_into, ahead[-1], text))
        if len(ahead) > threads:
            yield ahead.popleft().result()
    yield from (scan.result() for scan in ahead)


def _scan_into(future: Future[Scan], text: bytes) -> None:
    try:
        future.set_result(scanning.scan(text))
    except BaseException as error:
        future.set_exception(error)


def _batch(parts: list[Columns], entries: _Entries) -> Batch:
    """Merge scanned lines with those that were parsed one by one."""
    events = {index: entry for index, entry in entries.items() if isinstance(entry, Event)}
    if len(events) < len(entries) or not parts:
        parts = [*parts, _columns_of(entries)]
    digests = parts[0].digests
    if len(parts) > 1:
        order = np.concatenate([part.steps["line"] for part in parts]).argsort(kind="stable")
        digests = pa.concat_arrays([part.digests for part in parts]).take(scanning.to_arrow(order))
    named = [(name, rows) for part in parts for name, rows in part.points if len(rows)]
    by_name = defaultdict(list)
    for name, rows in sorted(named, key=lambda each: each[1]["line"][0]):
        by_name[name].append(rows)
    points = {name: _merged(arrays) for name, arrays in by_name.items()}
    steps, times = [part.steps for part in parts], [part.times for part in parts]
    return Batch(_merged(steps), digests, _merged(times), points, events)


def _columns_of(entries: _Entries) -> Columns:
    lines = [(i, entry) for i, entry in entries.items() if isinstance(entry, StepLine)]
    steps = np.array([(i, e.step, e.epoch, e.world_size, e.loss) for i, e in lines], STEP)
    quote, spell = json.JSONEncoder().encode, scanning.DIGESTS.format
    texts = [spell(quote(e.samples), quote(e.data), quote(e.gradient)) for _, e in lines]
    digests = scanning.cut("".join(texts).encode(), np.cumsum([0, *map(len, texts)]))  # All ASCII.
    times = [(i, e.step, e.time) for i, e in entries.items() if not isinstance(e, Event)]
    own = {
        name: [(i, e.step, value) for i, e in lines if (value := getattr(e, name)) is not None]
        for name in OWN_NAMES
    }
    logged = defaultdict(list)
    for i, entry in entries.items():
        if isinstance(entry, LogLine):
            for name, value in entry.values.items():
                logged[name].append((i, entry.step, value))
    points = [(name, np.array(rows, POINT)) for name, rows in [*own.items(), *logged.items()]]
    return Columns(steps, digests, np.array(times, POINT), points)  # NumPy makes None a NaN.


def _merged(arrays: Sequence[Rows]) -> Rows:
    if len(arrays) == 1:
        return arrays[0]
    rows = np.concatenate(arrays)
    return rows.take(rows["line"].argsort(kind="stable"))
