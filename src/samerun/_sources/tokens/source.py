"""Consecutive windows of flat token files.

A file is a two-dimensional array of windows, so a batch is one gather from a memory map. Each map
holds a file descriptor, so only some files are mapped and the rest are read window by window.
A map shows later writes to its file, so the mapped files' times are checked before a batch.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import mmap
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from samerun._errors import check_int, show
from samerun._order.seeds import Ids
from samerun._sources import fingerprints
from samerun._sources.base import BatchSource, Origin, Outline, describe_array, fingerprint_of
from samerun._sources.folders.splits import mixed_splits, split_to_suggest
from samerun._sources.npy_header import MAGIC, read_header
from samerun._sources.tokens import headers
from samerun._storage.file import ReadError
from samerun._storage.listing import Listing, list_local, merged
from samerun._storage.paths import Paths, as_texts

_MOST_MAPPED_FILES = 128
# A `stat` for each batch would slow a loop that only loads. So on average files are checked once
# in `_CHECK_EVERY_S` plus `_PER_FILE_S` for each file, with bursts of up to `_CHECKS_SAVED_UP`.
_CHECK_EVERY_S, _PER_FILE_S, _CHECKS_SAVED_UP = 0.009, 0.001, 256
_TEXT_SUFFIX = re.compile(r"\.(txt|md|jsonl?|ndjson|[ct]sv|ya?ml|toml|xml|html|log)")
_OTHER_SUFFIX = re.compile(
    r"\.(npz|pth?|pkl|pickle|safetensors|h5|hdf5|parquet|arrow|feather|tfrecords?|mds|idx"
    r"|zip|tar|t?gz|bz2|xz|zstd?|lz4)"
)
# Only signatures of four bytes or more: real tokens could well begin like a shorter one.
_SIGNATURES = {
    b"PK\x03\x04": "zip (numpy.savez, torch.save)",
    b"PAR1\x15": "Parquet",
    b"ARROW1\0\0": "Arrow",
    b"\x89HDF\r\n": "HDF5",
    b"\x28\xb5\x2f\xfd": "Zstandard",
}


class _TokenFile(NamedTuple):
    """A token file as it was listed. Cache keys hash its `repr`, so its names are frozen."""

    path: Path
    size: int
    header: int
    skipped: int
    """The bytes of header that the fingerprint covers: `header`, or 0 for a .npy file."""
    windows: int
    times: tuple[int, int]
    """The mtime and the ctime. A replacement can be given the old mtime, but not the ctime."""
    digest: str

    def open(self) -> BinaryIO:
        """Return an unbuffered handle, unless the file has changed."""
        handle = open(self.path, "rb", buffering=0)  # noqa: SIM115 - the caller closes it
        try:
            self.check(os.fstat(handle.fileno()))
        except OSError:
            handle.close()
            raise
        return handle

    def check(self, status: os.stat_result) -> None:
        if status.st_size != self.size:
            raise ReadError(
                f"{self.path} had {self.size:,} bytes when the data set was made and has "
                f"{status.st_size:,} now. Let it be written to its end, then call samerun.tokens "
                "again."
            )
        if (status.st_mtime_ns, status.st_ctime_ns) != self.times:
            raise self.changed_error()

    def changed_error(self) -> ReadError:
        return ReadError(
            f"{self.path} has changed, in its bytes or its file times, since the data set was "
            "made, so processes could read different tokens. Call samerun.tokens again, on the "
            "host that reads."
        )


class TokenSource(BatchSource):
    def __init__(
        self, paths: Paths, length: int, dtype: DTypeLike, header_bytes: int | None = None
    ) -> None:
        if header_bytes is not None:
            header_bytes = check_int("header_bytes", header_bytes, minimum=0)
        self._width = check_int("length", length, minimum=1)
        self._dtype = _integer_dtype(dtype)
        self._window_bytes = self._width * self._dtype.itemsize
        found = [Path(file.location) for file in merged(list(map(_list, as_texts(paths))))[0]]
        self._listed = [_examine(path, self._width, self._dtype, header_bytes) for path in found]
        self._files = [file for file in self._listed if file.windows]
        if not self._files:
            longest = max(self._listed, key=lambda file: file.size - file.header)
            count = (longest.size - longest.header) // self._dtype.itemsize
            raise ValueError(
                f"No file holds one window of length={self._width:,}: the longest, "
                f"{longest.path}, has {count:,} tokens. Pass a smaller length, or other files."
            )
        self._starts = np.cumsum([0, *(file.windows for file in self._files)], dtype=np.int64)
        self._maps: dict[int, NDArray[np.integer]] = {}
        self.length = int(self._starts[-1])
        skipped = {file.skipped for file in self._listed}
        self._digests = [(str(file.path), file.size, file.digest) for file in self._listed]
        self.fingerprint = self._fingerprint(fingerprints.fingerprint_files(self._digests), skipped)
        self._next_check = 0.0
        self._after_chmod: dict[int, _TokenFile] = {}
        first = self._files[0]
        if header_bytes is None and first.header == first.skipped:  # A .npy file states its dtype.
            with first.open() as handle:
                start = os.pread(handle.fileno(), headers.HEAD_BYTES, first.header)
            if doubt := headers.doubt_about(first.path, start, self._dtype):
                warnings.warn(
                    f"{first.path} may not hold {self._dtype} tokens: {doubt}. Pass the dtype that "
                    f"it was written with, or header_bytes={first.header} if this one is right.",
                    stacklevel=3,
                )
        if headed := next((file for file in self._listed if file.skipped), None):
            self.former_reading = (
                f"If the state was saved while the header of {headed.path} was read as tokens, "
                "pass header_bytes=0 to samerun.tokens to go on in that way."
            )

    def _fingerprint(self, files: str, skipped: set[int]) -> str:
        header_sizes = sorted(skipped) if any(skipped) else []
        return fingerprint_of("tokens", self._width, self._dtype.str, files, *header_sizes)

    def origins(self, row: int) -> list[Origin]:
        number = int(self._starts.searchsorted(row, side="right")) - 1
        return [Origin(str(self._files[number].path), int(row - self._starts[number]))]

    def column_types(self) -> dict[str, str]:
        return {"": describe_array(self._dtype, [self._width])}

    def version(self) -> object:
        files = hashlib.sha256(ascii(self._listed).encode()).hexdigest()
        return "tokens", self._width, self._dtype.str, files

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        low, first, types = max(low, 1), 0, self.column_types()
        # A file can end anywhere in a window, so each token of one is tried as its old end.
        most = min(high, low + fingerprints.MAX_OLD_ENDS // self._width)
        skipped: set[int] = set()
        finishers = fingerprints.fingerprints_up_to(self._digests)
        for file, finish in zip(self._listed, finishers, strict=True):
            if first > high:
                return
            stop = first + file.windows
            skipped.add(file.skipped)
            ends = self._former_sizes(file, max(low, first) - first, most - first)
            if low <= stop <= high and file is not self._listed[-1]:
                ends = itertools.chain(ends, [(file.size, file.digest)])
            for size, digest in ends:
                length = first + (size - file.header) // self._window_bytes
                yield Outline(length, self._fingerprint(finish(size, digest), skipped), None, types)
            first = stop

    def _former_sizes(self, file: _TokenFile, low: int, high: int) -> Iterator[tuple[int, str]]:
        """Yield each size at which a raw file had `low` to `high` windows, and its digest then."""
        stop = min(file.header + (high + 1) * self._window_bytes, file.size)
        sizes = range(file.header + low * self._window_bytes, stop, self._dtype.itemsize)
        if sizes and file.header == file.skipped:
            with file.open() as handle:
                yield from ((size, _sampled_digest(handle, size)) for size in sizes)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_maps": {}, "_next_check": 0.0}

    def check_files(self) -> None:
        if (now := time.monotonic()) >= self._next_check:
            for number in list(self._maps):
                with contextlib.suppress(FileNotFoundError):  # A deleted file stays mapped.
                    self._check_mapped(number)
            cost = _CHECK_EVERY_S + len(self._maps) * _PER_FILE_S
            self._next_check = max(self._next_check, now - _CHECKS_SAVED_UP * cost) + cost

    def _check_mapped(self, number: int) -> None:
        file = self._after_chmod.get(number) or self._files[number]
        status, (mtime, ctime) = os.stat(file.path), file.times
        if status.st_mtime_ns == mtime and status.st_ctime_ns != ctime:  # as after chmod
            with open(file.path, "rb") as handle:
                if _sampled_digest(handle, status.st_size) == file.digest:
                    file = file._replace(times=(mtime, status.st_ctime_ns))
                    self._after_chmod[number] = file
        file.check(status)

    def batch(self, ids: Ids) -> NDArray[np.integer]:
        if time.monotonic() >= self._next_check:  # inline, since a call slows a small batch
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
            if _sampled_digest(handle, file.size) != file.digest:
                raise file.changed_error()
            memory = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        shape = (file.windows, self._width)
        self._maps[number] = np.ndarray(shape, self._dtype, memory, offset=file.header)
        return self._maps[number]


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


def _sampled_digest(handle: BinaryIO, size: int) -> str:
    """Return `digest_of_samples` of an open file, without moving its position."""
    return fingerprints.digest_of_samples(lambda a, b: os.pread(handle.fileno(), b - a, a), size)


def _list(text: str) -> Listing:
    """List a local file, folder or glob, without the files that only describe the tokens."""
    root, files = list_local(text, for_tokens=True)
    text = os.path.expanduser(text)
    files = [file for file in files if not headers.is_companion(Path(file.location))] or files
    # Several suffixes suggest an index or a meta.json among the data. train.001 is like train.002.
    paths = sorted(Path(file.location) for file in files)
    kinds = {re.sub(r"\b\d+\b", "0", path.suffix.lower()): path for path in paths}
    if len(kinds) > 1:
        examples = ", ".join(map(str, list(kinds.values())[:4]))
        raise ValueError(
            f"{text!r} holds files with several suffixes, such as {examples}. Pass a glob that "
            "matches only the data, like 'folder/*.bin', or a list of the files."
        )
    if splits := mixed_splits([os.path.relpath(file.location, root) for file in files]):
        example = f", such as '*{split}*'" if (split := split_to_suggest(splits)) else ""
        warnings.warn(
            f"{text} holds the splits {', '.join(splits)}, which are read as one data set. Pass a "
            f"glob that matches one split{example}, or a list with one for each.",
            stacklevel=2,
        )
    return root, files


def _examine(path: Path, width: int, dtype: np.dtype[Any], header_bytes: int | None) -> _TokenFile:
    """Find a file's header and digest, and check that the rest is whole tokens of `dtype`."""
    with open(path, "rb") as handle:
        status = os.fstat(handle.fileno())
        size, head = status.st_size, os.pread(handle.fileno(), headers.HEAD_BYTES, 0)
        digest, times = _sampled_digest(handle, size), (status.st_mtime_ns, status.st_ctime_ns)
        if head.startswith(MAGIC):
            header, skipped = _npy_header_size(path, handle, size, dtype), 0
        else:
            header = skipped = _raw_header_size(path, head, size, dtype, header_bytes)
    if header_bytes and header_bytes != header:
        raise ValueError(
            f"{path} is a .npy file with a header of {header:,} bytes, not {header_bytes:,}. "
            "Leave header_bytes= out."
        )
    if header > size:
        raise ValueError(
            f"{path} has {size:,} bytes, fewer than header_bytes={header}. Pass the size of its "
            "header, or leave the file out."
        )
    if (size - header) % dtype.itemsize:
        raise ValueError(
            f"{path} has {size - header:,} bytes, which is not a whole number of {dtype} tokens. "
            "Pass the dtype it was written with, or check that it is a complete token file."
        )
    windows = (size - header) // (width * dtype.itemsize)
    return _TokenFile(path, size, header, skipped, windows, times, digest)


def _npy_header_size(path: Path, handle: BinaryIO, size: int, dtype: np.dtype[Any]) -> int:
    header = read_header(handle.read, str(path))
    # An array with no values, or with one long axis, is stored alike in both orders.
    is_fortran = header.is_fortran and math.prod(header.shape) not in (0, *header.shape)
    if header.dtype != dtype or is_fortran:
        raise ValueError(
            f"{path} holds {header.dtype} in {'Fortran' if is_fortran else 'C'} order, not {dtype} "
            "in C order. Pass its dtype, or save it again."
        )
    if header.file_bytes > size:
        raise ValueError(f"{path} is a damaged .npy file, with values cut off. Write it again.")
    return header.size


def _raw_header_size(
    path: Path, head: bytes, size: int, dtype: np.dtype[Any], given: int | None
) -> int:
    """Return the bytes to skip, and refuse a file that is known to hold something else."""
    suffix = path.suffix.lower()
    kind = next((kind for magic, kind in _SIGNATURES.items() if head.startswith(magic)), None)
    if kind or _OTHER_SUFFIX.fullmatch(suffix):
        raise ValueError(
            f"{path} looks like a {kind or suffix} file, not flat tokens. Leave it out, or load it "
            "and write its tokens with numpy.save."
        )
    if _TEXT_SUFFIX.fullmatch(suffix) and dtype.itemsize > 1:
        raise ValueError(
            f"{path} is named like text, not {dtype} tokens. Leave it out, pass dtype='uint8' to "
            "read its bytes, or rename it to .bin if it does hold such tokens."
        )
    claim = None if given == 0 else headers.claim_for(path, head, size)
    if claim is None:
        return given or 0
    if claim.flaw and given is None:
        raise ValueError(
            f"{path} is cut off, or does not hold tokens: {claim.by} {claim.flaw}. Copy it again "
            f"or leave it out. To read it all the same, pass header_bytes={claim.header}."
        )
    # Compare byte order and width, but not signedness: no vocabulary is too large for int32.
    stated = claim.dtype
    if stated is not None and stated.str[::2] != dtype.str[::2]:
        raise ValueError(
            f"{path} holds {stated} tokens according to {claim.by}, not {dtype}. Pass "
            f"dtype='{stated}'. To resume a run that read all its bytes as {dtype}, pass "
            "header_bytes=0."
        )
    return given or claim.header
