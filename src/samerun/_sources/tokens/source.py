"""Consecutive windows of flat token files.

A file is a two-dimensional array of windows, so a batch is one gather from a memory map. Each map
holds a file descriptor, so only some files are mapped and the rest are read window by window.
A map shows later writes to its file, so the mapped files' times are checked before a batch.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import mmap
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from samerun._errors import check_int, show
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, Outline, describe_array, fingerprint_of
from samerun._sources.fingerprints import MAX_OLD_ENDS, Files, fingerprint_files, fingerprints_up_to
from samerun._sources.tokens import headers
from samerun._sources.tokens.files import TokenFile, examine, find_files, sampled_digest
from samerun._storage.paths import Paths

_MOST_MAPPED_FILES = 128
# A `stat` for each batch would slow a loop that only loads. So checks are rate-limited by a token
# bucket: one for each `_CHECK_EVERY_S` plus `_PER_FILE_S` a file. A slower loop checks every batch.
_CHECK_EVERY_S, _PER_FILE_S, _CHECKS_SAVED_UP = 0.009, 0.001, 256


class TokenSource(BatchSource):
    def __init__(
        self, paths: Paths, length: int, dtype: DTypeLike, header_bytes: int | None = None
    ) -> None:
        if header_bytes is not None:
            header_bytes = check_int("header_bytes", header_bytes, minimum=0)
        self._width = check_int("length", length, minimum=1)
        self._dtype = _integer_dtype(dtype)
        self._window_bytes = self._width * self._dtype.itemsize
        self._listed = [examine(f.location, self._dtype, header_bytes) for f in find_files(paths)]
        self._files = [file for file in self._listed if self._windows(file)]
        if not self._files:
            longest = max(self._listed, key=lambda file: file.size - file.header)
            count = (longest.size - longest.header) // self._dtype.itemsize
            raise ValueError(
                f"No file holds one window of length={self._width:,}: the longest, "
                f"{longest.location}, has {count:,} tokens. Pass a smaller length, or other files."
            )
        self._starts = np.cumsum([0, *map(self._windows, self._files)], dtype=np.int64)
        self._maps: dict[int, NDArray[np.integer]] = {}
        self.length = int(self._starts[-1])
        skipped = {file.skipped for file in self._listed}
        self.fingerprint = self._fingerprint(fingerprint_files(self._digests()), skipped)
        self._next_check = 0.0
        self._times_after_chmod: dict[int, tuple[int, int]] = {}
        if header_bytes is None:
            self._warn_of_dtype(self._files[0])
        if headed := next((file for file in self._listed if file.skipped), None):
            self.former_reading = (
                f"If the state was saved while the header of {headed.location} was read as tokens, "
                "pass header_bytes=0 to samerun.tokens to go on in that way."
            )

    def _windows(self, file: TokenFile) -> int:
        return (file.size - file.header) // self._window_bytes

    def _digests(self) -> Files:
        return [(file.location, file.size, file.digest) for file in self._listed]

    def _fingerprint(self, files: str, skipped: set[int]) -> str:
        header_sizes = sorted(skipped) if any(skipped) else []
        return fingerprint_of("tokens", self._width, self._dtype.str, files, *header_sizes)

    def column_types(self) -> dict[str, str]:
        return {"": describe_array(self._dtype, [self._width])}

    def version(self) -> object:
        facts = [(f.location, f.size, f.header, f.times, f.digest) for f in self._listed]
        files = hashlib.sha256(ascii(facts).encode()).hexdigest()
        return "tokens", self._width, self._dtype.str, files

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        low, first, types = max(low, 1), 0, self.column_types()
        # A file can end anywhere in a window, so each token of one is tried as its old end.
        most = min(high, low + MAX_OLD_ENDS // self._width)
        skipped: set[int] = set()
        for file, finish in zip(self._listed, fingerprints_up_to(self._digests()), strict=True):
            if first > high:
                return
            stop = first + self._windows(file)
            skipped.add(file.skipped)
            ends = self._old_ends(file, max(low, first) - first, most - first)
            if low <= stop <= high and file is not self._listed[-1]:
                ends = itertools.chain(ends, [(file.size, file.digest)])
            for size, digest in ends:
                length = first + (size - file.header) // self._window_bytes
                yield Outline(length, self._fingerprint(finish(size, digest), skipped), None, types)
            first = stop

    def _old_ends(self, file: TokenFile, low: int, high: int) -> Iterator[tuple[int, str]]:
        """Yield each size at which a raw file had `low` to `high` windows, and its digest then."""
        stop = min(file.header + (high + 1) * self._window_bytes, file.size)
        sizes = range(file.header + low * self._window_bytes, stop, self._dtype.itemsize)
        if sizes and file.header == file.skipped:
            with file.open() as handle:
                yield from ((size, sampled_digest(handle, size)) for size in sizes)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_maps": {}, "_next_check": 0.0}

    def check_files(self) -> None:
        if (now := time.monotonic()) >= self._next_check:
            for number in list(self._maps):
                with contextlib.suppress(FileNotFoundError):  # The map outlasts the file's name.
                    self._check_mapped(number)
            cost = _CHECK_EVERY_S + len(self._maps) * _PER_FILE_S
            self._next_check = max(self._next_check, now - _CHECKS_SAVED_UP * cost) + cost

    def _check_mapped(self, number: int) -> None:
        file = self._files[number]
        status = os.stat(file.location)
        mtime, ctime = self._times_after_chmod.get(number) or file.times
        if status.st_mtime_ns == mtime and status.st_ctime_ns != ctime:  # chmod does that.
            with open(file.location, "rb") as handle:
                if sampled_digest(handle, status.st_size) == file.digest:
                    ctime = status.st_ctime_ns
                    self._times_after_chmod[number] = mtime, ctime
        file.check_status(status, (mtime, ctime))

    def batch(self, ids: Ids) -> NDArray[np.integer]:
        if time.monotonic() >= self._next_check:  # Even the call would slow a small batch.
            self.check_files()
        if len(self._files) == 1:
            return (self._maps[0] if self._maps else self._map(0)).take(ids, axis=0)
        numbers = self._starts.searchsorted(ids, side="right") - 1
        rows = (ids - self._starts[numbers]).tolist()
        windows = np.empty((len(ids), self._width), self._dtype)
        for i, (number, row) in enumerate(zip(numbers.tolist(), rows, strict=True)):
            if number in self._maps:
                windows[i] = self._maps[number][row]
            elif len(self._maps) < _MOST_MAPPED_FILES:
                windows[i] = self._map(number)[row]
            else:
                with self._files[number].open() as handle:
                    handle.seek(self._files[number].header + row * self._window_bytes)
                    windows[i] = np.frombuffer(handle.read(self._window_bytes), self._dtype)
        return windows

    def row_arrays(self) -> list[NDArray[np.integer]] | None:
        if len(self._files) > _MOST_MAPPED_FILES:
            return None
        return [self._maps[n] if n in self._maps else self._map(n) for n in range(len(self._files))]

    def _map(self, number: int) -> NDArray[np.integer]:
        file = self._files[number]
        with file.open() as handle:
            # File times are coarse, and miss a write that follows the last one closely.
            if sampled_digest(handle, file.size) != file.digest:
                raise file.changed_error()
            memory = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        shape = (self._windows(file), self._width)
        self._maps[number] = np.ndarray(shape, self._dtype, memory, offset=file.header)
        return self._maps[number]

    def _warn_of_dtype(self, file: TokenFile) -> None:
        if file.header != file.skipped:  # A .npy file states its dtype.
            return
        with file.open() as handle:
            first = os.pread(handle.fileno(), headers.HEAD_BYTES, file.header)
        if doubt := headers.doubt_about(Path(file.location), first, self._dtype):
            warnings.warn(
                f"{file.location} may not hold {self._dtype} tokens: {doubt}. Pass the dtype that "
                f"it was written with, or header_bytes={file.header} if this one is right.",
                stacklevel=4,
            )


def _integer_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = np.dtype(object)
    if parsed.kind not in "iu":
        raise ValueError(
            f"dtype={show(dtype)} is not an integer type. Pass the type that the tokens were "
            "written with, such as 'uint16' or 'uint32'."
        )
    return parsed
