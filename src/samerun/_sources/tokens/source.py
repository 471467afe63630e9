"""Consecutive windows of flat token files.

A file is a two-dimensional array of windows, so a batch is one gather from a memory map. Each map
holds a file descriptor, so only some files are mapped and the rest are read window by window.
A map shows whatever is written to its file, so the mapped files' times are checked before a batch.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import mmap
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from samerun._errors import check_int, show
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, Outline, describe_array, fingerprint_of
from samerun._sources.fingerprints import find_files, fingerprint_files, sampled_digest
from samerun._sources.growth import MAX_OLD_ENDS, fingerprints_up_to
from samerun._sources.tokens import headers as token_headers
from samerun._storage.paths import Paths

_MOST_MAPPED_FILES = 128
# A stat would show in a loop that only loads. So checks are rationed: on average one in the first
# time plus the second for each file. The rest is saved up, and a slower loop checks every batch.
_CHECK_EVERY_S, _PER_FILE_S, _CHECKS_SAVED_UP = 0.009, 0.001, 256
_TICK_S = 0.02  # of file times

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


class _File(NamedTuple):
    path: Path
    size: int
    header: int
    skipped: int
    """The header, unless it is NumPy's. A fingerprint covers only this."""
    windows: int
    times: tuple[int, int]
    digest: str


class TokenSource(BatchSource):
    def __init__(
        self, paths: Paths, length: int, dtype: DTypeLike, header_bytes: int | None = None
    ) -> None:
        if header_bytes is not None:
            header_bytes = check_int("header_bytes", header_bytes, minimum=0)
        self._width = check_int("length", length, minimum=1)
        self._dtype = _integer_dtype(dtype)
        self._window_bytes = self._width * self._dtype.itemsize
        found = find_files(paths)
        described = [self._describe(path, header_bytes) for path in found]
        self._listed, self._files = described, [file for file in described if file.windows]
        if not self._files:
            longest = max(described, key=lambda file: file.size - file.header)
            raise ValueError(
                f"No file holds one window of length={self._width:,}: the longest, {longest.path}, "
                f"has {(longest.size - longest.header) // self._dtype.itemsize:,} tokens. "
                "Pass a smaller length, or other files."
            )
        self._starts = np.cumsum([0] + [file.windows for file in self._files], dtype=np.int64)
        self._maps: dict[int, NDArray[Any]] = {}
        self.length = int(self._starts[-1])
        skipped = {file.skipped for file in described}
        self.fingerprint = self._fingerprint(fingerprint_files(found), skipped)
        self._next_check = 0.0
        self._later_ctimes: dict[int, int] = {}
        if header_bytes is None:
            self._warn_of_dtype(self._files[0])
        if headed := next((file for file in described if file.skipped), None):
            self.former_reading = (
                f"If the state was saved while the header of {headed.path} was read as tokens, "
                "pass header_bytes=0 to samerun.tokens to go on in that way."
            )
        # A file this new could be written again without its times showing it.
        if 0 <= time.time() - max(file.times[1] for file in described) / 1e9 < _TICK_S:
            time.sleep(_TICK_S)

    def _fingerprint(self, files: str, skipped: set[int]) -> str:
        headers = sorted(skipped) if any(skipped) else []
        return fingerprint_of("tokens", self._width, self._dtype.str, files, *headers)

    def column_types(self) -> dict[str, str]:
        return {"": describe_array(self._dtype, [self._width])}

    def version(self) -> object:
        files = hashlib.sha256(ascii(self._listed).encode()).hexdigest()
        return "tokens", self._width, self._dtype.str, files

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        listed = [(str(file.path), file.size, file.digest) for file in self._listed]
        low, first, types = max(low, 1), 0, self.column_types()
        # A file can end anywhere in a window, so each token of one is tried as its old end.
        most = min(high, low + MAX_OLD_ENDS // self._width)
        skipped: set[int] = set()
        for file, finish in zip(self._listed, fingerprints_up_to(listed), strict=True):
            if first > high:
                return
            stop = first + file.windows
            skipped.add(file.skipped)
            ends = self._old_ends(file, max(low, first) - first, most - first)
            if low <= stop <= high and file is not self._listed[-1]:
                ends = itertools.chain(ends, [(file.size, file.digest)])
            for size, digest in ends:
                length = first + (size - file.header) // self._window_bytes
                yield Outline(length, self._fingerprint(finish(size, digest), skipped), None, types)
            first = stop

    def _old_ends(self, file: _File, low: int, high: int) -> Iterator[tuple[int, str]]:
        """Yield each size at which a raw file had `low` to `high` windows, and its digest then."""
        stop = min(file.header + (high + 1) * self._window_bytes, file.size)
        sizes = range(file.header + low * self._window_bytes, stop, self._dtype.itemsize)
        if sizes and file.header == file.skipped:
            with self._open(file) as handle:
                yield from ((size, sampled_digest(handle, size)) for size in sizes)

    def __getstate__(self) -> dict[str, Any]:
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
        status = os.stat(file.path)
        times = file.times[0], self._later_ctimes.get(number, file.times[1])
        if status.st_mtime_ns == times[0] and status.st_ctime_ns != times[1]:  # chmod does that.
            with open(file.path, "rb") as handle:
                if sampled_digest(handle, status.st_size) == file.digest:
                    self._later_ctimes[number], times = status.st_ctime_ns, _times(status)
        _check_unchanged(file._replace(times=times), status)

    def batch(self, ids: Ids) -> NDArray[Any]:
        if time.monotonic() >= self._next_check:  # Even the call would show in a small batch.
            self.check_files()
        if len(self._files) == 1:
            return (self._maps[0] if self._maps else self._map(0)).take(ids, axis=0)
        numbers = self._starts.searchsorted(ids, side="right") - 1
        rows = (ids - self._starts[numbers]).tolist()
        windows = np.empty((len(ids), self._width), self._dtype)
        for slot, (number, row) in enumerate(zip(numbers.tolist(), rows, strict=True)):
            if number in self._maps:
                windows[slot] = self._maps[number][row]
            elif len(self._maps) < _MOST_MAPPED_FILES:
                windows[slot] = self._map(number)[row]
            else:
                with self._open(self._files[number]) as handle:
                    handle.seek(self._files[number].header + row * self._window_bytes)
                    windows[slot] = np.frombuffer(handle.read(self._window_bytes), self._dtype)
        return windows

    def row_arrays(self) -> list[Any] | None:
        if len(self._files) > _MOST_MAPPED_FILES:
            return None
        return [self._maps[n] if n in self._maps else self._map(n) for n in range(len(self._files))]

    def _map(self, number: int) -> NDArray[Any]:
        file = self._files[number]
        with self._open(file) as handle:
            # File times are coarse, and miss a write that follows the last one closely.
            if sampled_digest(handle, file.size) != file.digest:
                raise _changed(file)
            memory = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        shape = (file.windows, self._width)
        self._maps[number] = np.ndarray(shape, self._dtype, memory, offset=file.header)
        return self._maps[number]

    @staticmethod
    def _open(file: _File) -> BinaryIO:
        handle = open(file.path, "rb", buffering=0)  # noqa: SIM115 - the caller closes it
        try:
            _check_unchanged(file, os.fstat(handle.fileno()))
        except OSError:
            handle.close()
            raise
        return handle

    def _describe(self, path: Path, header_bytes: int | None) -> _File:
        with open(path, "rb") as handle:
            status = os.fstat(handle.fileno())
            size = status.st_size
            digest = sampled_digest(handle, size)
            header, skipped = self._npy_header_size(path, handle), 0
            if not header:
                head = os.pread(handle.fileno(), token_headers.HEAD_BYTES, 0)
                _check_raw(path, head, self._dtype)
                header = skipped = self._other_header_size(path, head, size, header_bytes)
        if header_bytes and header_bytes != header:
            raise ValueError(
                f"{path} is a .npy file with a header of {header:,} bytes, not {header_bytes:,}. "
                "Leave header_bytes= out."
            )
        if header > size:
            raise ValueError(
                f"{path} has {size:,} bytes, fewer than header_bytes={header}. Pass the size of "
                "its header, or leave the file out."
            )
        if (size - header) % self._dtype.itemsize:
            raise ValueError(
                f"{path} has {size - header:,} bytes, which is not a whole number of "
                f"{self._dtype} tokens. Pass the dtype it was written with, or check that it is "
                "a complete token file."
            )
        windows = (size - header) // self._window_bytes
        return _File(path, size, header, skipped, windows, _times(status), digest)

    def _other_header_size(self, path: Path, head: bytes, size: int, given: int | None) -> int:
        """Return the bytes to skip, and refuse a file that is known to hold something else."""
        claim = None if given == 0 else token_headers.claim_for(path, head, size)
        if claim is None:
            return given or 0
        if claim.flaw and given is None:
            raise ValueError(
                f"{path} is cut off, or does not hold tokens: {claim.by} {claim.flaw}. Copy it "
                f"again or leave it out. To read it all the same, pass header_bytes={claim.header}."
            )
        # Not the sign: int32 serves for uint32, since no vocabulary is that large.
        said = claim.dtype
        if said is not None and said.str[::2] != self._dtype.str[::2]:
            raise ValueError(
                f"{path} holds {said} tokens according to {claim.by}, not {self._dtype}. Pass "
                f"dtype='{said}'. To resume a run that read all its bytes as {self._dtype}, pass "
                "header_bytes=0."
            )
        return given or claim.header

    def _warn_of_dtype(self, file: _File) -> None:
        if file.header != file.skipped:
            return
        with self._open(file) as handle:
            first = os.pread(handle.fileno(), token_headers.HEAD_BYTES, file.header)
        if doubt := token_headers.doubt_about(file.path, first, self._dtype):
            warnings.warn(
                f"{file.path} may not hold {self._dtype} tokens: {doubt}. Pass the dtype that it "
                f"was written with, or header_bytes={file.header} if this one is right.",
                stacklevel=4,
            )

    def _npy_header_size(self, path: Path, handle: BinaryIO) -> int:
        """Skip the header that `numpy.save` writes, which would otherwise be read as tokens."""
        if handle.read(6) != np.lib.format.MAGIC_PREFIX:
            return 0
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path} is a damaged .npy file ({error}). Write it again.") from None
        if array.dtype != self._dtype or not array.flags.c_contiguous:
            raise ValueError(
                f"{path} holds {array.dtype} in {'C' if array.flags.c_contiguous else 'Fortran'} "
                f"order, not {self._dtype} in C order. Pass its dtype, or save it again."
            )
        return int(array.offset)


def _check_unchanged(file: _File, status: os.stat_result) -> None:
    if status.st_size != file.size:
        raise OSError(
            f"{file.path} had {file.size:,} bytes when the data set was made and has "
            f"{status.st_size:,} now. Let it be written to its end, then call samerun.tokens again."
        )
    if _times(status) != file.times:
        raise _changed(file)


def _times(status: os.stat_result) -> tuple[int, int]:
    # A replacement can be given the old mtime, but not the old ctime.
    return status.st_mtime_ns, status.st_ctime_ns


def _changed(file: _File) -> OSError:
    return OSError(
        f"{file.path} has changed, in its bytes or its file times, since the data set was made, so "
        "processes could read different tokens. Call samerun.tokens again, on the host that reads."
    )


def _check_raw(path: Path, start: bytes, dtype: np.dtype[Any]) -> None:
    """Refuse a file whose name or first bytes show that it is not raw tokens."""
    suffix = path.suffix.lower()
    kind = next((kind for magic, kind in _SIGNATURES.items() if start.startswith(magic)), None)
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
