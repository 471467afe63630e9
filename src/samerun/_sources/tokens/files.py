"""Listing token files, finding where their tokens start, and refusing files of other kinds."""

from __future__ import annotations

import math
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from samerun._sources.fingerprints import digest_of_samples
from samerun._sources.folders.splits import mixed_splits, split_to_suggest
from samerun._sources.npy_header import MAGIC, read_header
from samerun._sources.tokens import headers
from samerun._storage.file import File, LocalFile, ReadError
from samerun._storage.listing import Listing, list_local, merged
from samerun._storage.paths import Paths, as_texts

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


@dataclass(slots=True)
class TokenFile(LocalFile):
    header: int = 0
    """The bytes before the first token."""
    skipped: int = 0
    """Equal to `header`, but 0 for NumPy's header. Only this one is part of the fingerprint."""
    digest: str = ""
    times: tuple[int, int] = (0, 0)
    """The mtime and the ctime. A replacement can be given the old mtime, but not the ctime."""

    def open(self) -> BinaryIO:
        """Return an unbuffered handle, unless the file has changed."""
        handle = open(self.location, "rb", buffering=0)  # noqa: SIM115 - the caller closes it
        try:
            self.check_status(os.fstat(handle.fileno()), self.times)
        except OSError:
            handle.close()
            raise
        return handle

    def check_status(self, status: os.stat_result, times: tuple[int, int]) -> None:
        if status.st_size != self.size:
            raise ReadError(
                f"{self.location} had {self.size:,} bytes when the data set was made and has "
                f"{status.st_size:,} now. Let it be written to its end, then call samerun.tokens "
                "again."
            )
        if _times(status) != times:
            raise self.changed_error()

    def changed_error(self) -> ReadError:
        return ReadError(
            f"{self.location} has changed, in its bytes or its file times, since the data set was "
            "made, so processes could read different tokens. Call samerun.tokens again, on the "
            "host that reads."
        )


def sampled_digest(handle: BinaryIO, size: int) -> str:
    """Return `digest_of_samples` of an open file, without moving its position."""
    return digest_of_samples(lambda a, b: os.pread(handle.fileno(), b - a, a), size)


def find_files(paths: Paths) -> list[File]:
    """Expand local files, folders and globs, in the order of their paths."""
    return merged([_list(text) for text in as_texts(paths)])[0]


def _list(text: str) -> Listing:
    # Names like .DS_Store and _SUCCESS are other tools' book-keeping, unless a glob matches them.
    root, files = list_local(
        text, skip=lambda name: name.startswith((".", "_")), keep_hidden_matches=True
    )
    text = os.path.expanduser(text)
    if not files:
        raise FileNotFoundError(
            f"No file matches {text!r} (the working directory is {os.getcwd()}). "
            "Pass a local file, a folder with files in it, or a glob."
        )
    files = [file for file in files if not headers.is_companion(Path(file.location))] or files
    _check_one_suffix(text, sorted(Path(file.location) for file in files))
    if splits := mixed_splits([os.path.relpath(file.location, root) for file in files]):
        example = f", such as '*{split}*'" if (split := split_to_suggest(splits)) else ""
        warnings.warn(
            f"{text} holds the splits {', '.join(splits)}, which are read as one data set. Pass a "
            f"glob that matches one split{example}, or a list with one for each.",
            stacklevel=2,
        )
    return root, files


def _check_one_suffix(pattern: str, paths: list[Path]) -> None:
    """Refuse a folder or glob that sweeps up an index or a meta.json along with the data."""
    # A shard's number, as in train.001 or train.bin-00001, does not make it another kind of file.
    kinds = {re.sub(r"\b\d+\b", "0", path.suffix.lower()): path for path in paths}
    if len(kinds) > 1:
        examples = ", ".join(map(str, list(kinds.values())[:4]))
        raise ValueError(
            f"{pattern!r} holds files with several suffixes, such as {examples}. Pass a glob that "
            "matches only the data, like 'folder/*.bin', or a list of the files."
        )


def examine(location: str, dtype: np.dtype[Any], header_bytes: int | None) -> TokenFile:
    """Find a file's header and digest, and check that the rest is whole tokens of `dtype`."""
    path = Path(location)
    with open(path, "rb") as handle:
        status = os.fstat(handle.fileno())
        version, times = LocalFile.at(location, status).version, _times(status)
        size, head = status.st_size, os.pread(handle.fileno(), headers.HEAD_BYTES, 0)
        digest = sampled_digest(handle, size)
        if head.startswith(MAGIC):
            header, skipped = _npy_header_size(path, handle, size, dtype), 0
        else:
            _check_raw(path, head, dtype)
            header = skipped = _other_header_size(path, head, size, dtype, header_bytes)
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
    return TokenFile(location, size, version, path.name, header, skipped, digest, times)


def _times(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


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


def _other_header_size(
    path: Path, head: bytes, size: int, dtype: np.dtype[Any], given: int | None
) -> int:
    """Return the bytes to skip, and refuse a file that is known to hold something else."""
    claim = None if given == 0 else headers.claim_for(path, head, size)
    if claim is None:
        return given or 0
    if claim.flaw and given is None:
        raise ValueError(
            f"{path} is cut off, or does not hold tokens: {claim.by} {claim.flaw}. Copy it again "
            f"or leave it out. To read it all the same, pass header_bytes={claim.header}."
        )
    # Compare byte order and width, not the sign: no vocabulary is too large for int32.
    stated = claim.dtype
    if stated is not None and stated.str[::2] != dtype.str[::2]:
        raise ValueError(
            f"{path} holds {stated} tokens according to {claim.by}, not {dtype}. Pass "
            f"dtype='{stated}'. To resume a run that read all its bytes as {dtype}, pass "
            "header_bytes=0."
        )
    return given or claim.header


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
