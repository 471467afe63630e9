"""Fingerprints of files, from their relative names, their sizes and a few of their bytes.

A fingerprint stays the same when the files are copied to another folder, and costs eight small
reads per file. Saved states hold fingerprints, so the way they are computed must never change.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence

from samerun._sources.base import fingerprint_hash, fingerprint_of
from samerun._storage.listing import common_folder

MAX_OLD_ENDS = 1 << 17
"""How many former sizes of a file that has grown are tried, at the cost of a digest each."""

_SAMPLE_BYTES = 4096
_SAMPLES_PER_FILE = 8

Files = Sequence[tuple[str, int, str]]
"""Each file's location, size and `digest_of_samples`, in the order of their paths."""


def fingerprint_files(files: Files) -> str:
    skip = len(common_folder([location.rpartition("/")[0] for location, _, _ in files]))
    parts: list[str | int] = []
    for location, size, digest in files:
        parts += [location[skip:], size, digest]
    return fingerprint_of("files", *parts)


def fingerprints_up_to(files: Files) -> Iterator[Callable[[int, str], str]]:
    """For each file, yield a function that computes `fingerprint_files` up to that file.

    The function takes a former size and digest of that last file, and so gives the fingerprint from
    before files or bytes were appended. The hash state is carried from file to file, so trying
    every count of files costs as much as one fingerprint.
    """
    skip, state = -1, fingerprint_hash()
    for count, (location, size, digest) in enumerate(files):
        common = common_folder([each.rpartition("/")[0] for each in (files[0][0], location)])
        # Names are relative to the common folder, so the hash restarts when that moves up.
        if len(common) != skip:
            skip, state = len(common), fingerprint_hash(b'["files"')
            for older, *rest in files[:count]:
                state.update(_json_items(older[skip:], *rest))
        state.update(_json_items(location[skip:]))
        yield functools.partial(_finish, state.copy())
        state.update(_json_items(size, digest))


def _json_items(*parts: object) -> bytes:
    return f", {json.dumps(parts)[1:-1]}".encode()


def _finish(state: hashlib.blake2b, size: int, digest: str) -> str:
    state = state.copy()
    state.update(_json_items(size, digest) + b"]")
    return state.hexdigest()


def digest_of_samples(read: Callable[[int, int], bytes], size: int) -> str:
    """Hash eight evenly spaced byte ranges of a file, including its first and last bytes."""
    last = max(0, size - _SAMPLE_BYTES)
    starts = sorted({last * i // (_SAMPLES_PER_FILE - 1) for i in range(_SAMPLES_PER_FILE)})
    if 0 < size <= _SAMPLE_BYTES * _SAMPLES_PER_FILE:
        whole = read(0, size)  # The samples overlap, so one read serves them all.
        samples = [whole[start : start + _SAMPLE_BYTES] for start in starts]
    else:
        samples = [read(start, start + _SAMPLE_BYTES) for start in starts] if size else []
    return hashlib.sha256(b"".join(samples)).hexdigest()
