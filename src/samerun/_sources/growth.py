"""What a list of files was before it grew.

Files grow in two ways that keep the old rows in their places: new files sort after the old ones,
or the last one gets more bytes at its end. Either way the old fingerprint can be computed again
from what is there now. The hash is carried from file to file, so trying every count of files costs
as much as one fingerprint.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samerun._sources.base import fingerprint_hash
from samerun._storage.listing import common_folder

MAX_OLD_ENDS = 1 << 17
"""How many old ends are tried inside files. Each costs eight small reads."""


def fingerprints_up_to(
    files: Sequence[tuple[str, int, str]],
) -> Iterator[Callable[[int, str], str]]:
    """For each file, yield the fingerprint of the list that ends with it.

    `files` has each one's location, size and digest, in the order of their paths. What is yielded
    is a function of the size and the digest that the last file then had.
    """
    skip, state = -1, fingerprint_hash()
    for count, (location, size, digest) in enumerate(files):
        folders = [each.rpartition("/")[0] for each in (files[0][0], location)]
        # Names are relative to the common folder, which can only rise, a level at a time.
        if skip != (skip := len(common_folder(folders))):
            state = fingerprint_hash(b'["files"')
            for older, *rest in files[:count]:
                state.update(_items(older[skip:], *rest))
        state.update(_items(location[skip:]))
        yield functools.partial(_finish, state.copy())
        state.update(_items(size, digest))


def _items(*parts: object) -> bytes:
    return f", {json.dumps(parts)[1:-1]}".encode()


def _finish(state: Any, size: int, digest: str) -> str:
    state = state.copy()
    state.update(_items(size, digest) + b"]")
    return str(state.hexdigest())
