"""Reading many steps' batches when no code of the user's is involved.

Finding which source holds each id costs tens of microseconds a call, as much as copying a batch of
tokens. So it is done once for thousands of ids. Where the rows lie in memory as they are, a batch
is then one gather by address, across all the arrays and maps. Joining the sources' parts instead
would copy every row twice.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from samerun._dataset.recipe.nodes import Leaf, Node, locate
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource


def gather_by_address(node: Node, chunk: Ids) -> Iterator[Any] | None:
    """Return a batch for each row of `chunk`, or None unless all sources are arrays of one form."""
    held = {s: s.row_arrays() if isinstance(s, BatchSource) else None for s in node.sources()}
    arrays = [array for own in held.values() for array in own or ()]
    if not all(held.values()) or len({(array.dtype, array.shape[1:]) for array in arrays}) != 1:
        return None
    if len(arrays) == 1 and isinstance(node, Leaf):
        return None  # A plain `take` is as fast.
    addresses = np.empty(chunk.size, np.int64)
    for source, rows, ids in locate(node, chunk.ravel()):
        own: Any = held[source]
        firsts = np.cumsum([0, *map(len, own[:-1])])
        starts = np.array([array.ctypes.data for array in own]) - firsts * own[0][0].nbytes
        owners = firsts.searchsorted(ids, side="right") - 1 if len(own) > 1 else 0
        addresses[rows] = starts[owners] + ids * own[0][0].nbytes
    lowest = min(arrays, key=lambda array: array.ctypes.data)
    span = max(array.ctypes.data + array.nbytes for array in arrays) - lowest.ctypes.data
    if not 0 < span * (row_bytes := lowest[0].nbytes) < 2**63:  # NumPy's limit for any array
        return None
    # A row at every byte from the lowest array to the end of the highest. Only true rows are read.
    shape = span - row_bytes + 1, row_bytes
    everything = as_strided(lowest.reshape(-1).view(np.uint8), shape, (1, 1), writeable=False)
    offsets = (addresses - lowest.ctypes.data).reshape(chunk.shape)
    return _gathered(everything.view(f"V{row_bytes}")[:, 0], offsets, arrays, list(held))


def _gathered(
    everything: Any, offsets: Ids, arrays: list[Any], sources: list[Any]
) -> Iterator[Any]:
    """Holding `arrays` keeps the memory in place."""
    dtype, shape = arrays[0].dtype, (offsets.shape[1], *arrays[0].shape[1:])
    for step in offsets:
        for source in sources:
            source.check_files()
        yield np.ndarray(shape, dtype, everything[step])
