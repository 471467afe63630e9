"""One pass over a JSON file's records, which indexes them and finds their columns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from samerun._sources.files.index import Indexing
from samerun._sources.formats.json.filter import RecordFilter
from samerun._sources.formats.json.spans import AS_TEXT
from samerun._sources.formats.json.types import MOST_KEYS, JsonColumns
from samerun._sources.formats.json.values import MOST_VALUES, load_rows
from samerun._sources.formats.lines import Spans, check_index
from samerun._storage.limits import NO_LIMITS, WAY_OUT, Limits
from samerun._storage.sizes import show_size
from samerun._storage.threads import thread_count

_FIRST_ROWS = 64  # They are always parsed, to make the first filter.
_ROWS_AT_ONCE = 4096

_Passed = Future[NDArray[np.bool_]] | None


class JsonIndexer:
    def __init__(self, file: Indexing, limits: Limits) -> None:
        self._file, self._limits = file, limits
        self.columns = JsonColumns()
        self.rows = 0
        self.needs_checks = False
        self.first_reason: str | None = None
        """Why the first bad record is bad. It is shown if all of them are."""

    def run(self, chunks: Iterable[Spans]) -> None:
        """Filter chunks in threads, a few ahead. An outdated filter only skips fewer records."""
        threads = thread_count(is_local=True)
        waiting: deque[tuple[Spans, _Passed]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for spans in chunks:
                check_index(self._file, self.rows + len(spans.starts), self._limits)
                self._file.add_records(spans.starts, spans.stops)
                first = max(0, _FIRST_ROWS - self.rows)
                self.rows += len(spans.starts)
                self._parse(spans.only(slice(first)))
                spans = spans.only(slice(first, None))
                known = RecordFilter.of(self.columns) if len(spans.starts) > 1 else None
                waiting.append((spans, pool.submit(known.passes, spans) if known else None))
                while len(waiting) > threads:
                    self._finish(*waiting.popleft())
            while waiting:
                self._finish(*waiting.popleft())

    def _finish(self, spans: Spans, passed: _Passed) -> None:
        if passed is not None:  # The filter does not count values, so long records are parsed.
            spans = spans.only(~passed.result() | (spans.stops - spans.starts > MOST_VALUES))
        self._parse(spans)

    def _parse(self, spans: Spans) -> None:
        chunk, base, most = spans.chunk, spans.base, self._limits.record_bytes
        is_long = spans.stops - spans.starts > most
        if is_long.any():
            self._note(f"it is past the limit of {show_size(most)}. {WAY_OUT}")
            spans = spans.only(~is_long)
        for at in range(0, len(spans.starts), _ROWS_AT_ONCE):
            part, read = spans.only(slice(at, at + _ROWS_AT_ONCE)), self._file.content.read
            records = [
                read(start, stop) if start < base else chunk[start - base : stop - base]
                for start, stop in zip(part.starts.tolist(), part.stops.tolist(), strict=True)
            ]
            good, reasons, needs_checks = load_rows(records, self._limits)
            self.needs_checks |= needs_checks
            self._note(*reasons[:1])
            check_width(max(map(len, good), default=0), self._file.location, self._limits)
            self.columns.add(good)
            check_width(len(self.columns.shapes), self._file.location, self._limits)

    def _note(self, reason: str | None = None) -> None:
        self.first_reason = self.first_reason or reason


def check_width(columns: int, where: str, limits: Limits) -> None:
    if columns > MOST_KEYS and limits != NO_LIMITS:
        raise ValueError(
            f"The objects in {where} have more than the limit of {MOST_KEYS:,} different keys, and "
            f"each would be a column. Nest those keys under one. {AS_TEXT} {WAY_OUT}"
        )
