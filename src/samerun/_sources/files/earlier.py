"""The data sets that indexed files were before more were added, or the last one was appended to.

A candidate costs one hash, and a few small reads if it ends inside a file. Its blocks and column
types are worked out only when they are asked for, which is after its fingerprint has matched.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from samerun._sources.base import Outline, Source, fingerprint_of
from samerun._sources.files import index as indexes
from samerun._sources.files.index import Shard
from samerun._sources.files.shards import Shards
from samerun._sources.fingerprints import digest_of_samples
from samerun._sources.growth import MAX_OLD_ENDS, fingerprints_up_to
from samerun._storage.file import File

if TYPE_CHECKING:
    from samerun._sources.files.source import IndexedSource

_LONGEST_GAP = 4096  # bytes of blank lines between two rows, or of a header


@dataclass(slots=True)
class _Head(File):
    """The first `size` bytes of a local file."""

    whole: File | None = None
    is_local: ClassVar[bool] = True

    def read(self, start: int, stop: int) -> bytes:
        assert self.whole is not None
        return self.whole.read(start, min(stop, self.size))


def outlines(source: IndexedSource, low: int, high: int) -> Iterator[Outline]:
    shards, low, first = source.shards, max(low, 1), 0
    listed = [(shard.file.location, shard.file.size, shard.digest) for shard in shards.listed]
    for count, finish in enumerate(fingerprints_up_to(listed)):
        if first > high:
            return
        shard = shards.listed[count]
        file, stop = shard.file, first + shard.rows
        inside = range(max(low, first) - first, min(high, stop, low + MAX_OLD_ENDS) + 1 - first)
        for rows, size in _old_ends(shards, shard, inside):
            head = _Head(file.location, size, file.version, file.name, file)
            files = finish(size, digest_of_samples(head.read, size))
            yield _outline(source, first + rows, files, count, head)
        if low <= stop <= high and count + 1 < len(listed):
            yield _outline(source, stop, finish(file.size, shard.digest), count + 1, None)
        first = stop


def _old_ends(shards: Shards, shard: Shard, counts: range) -> Iterator[tuple[int, int]]:
    """Yield each size at which a file may have ended with so many rows, and that count."""
    if not (counts and shards.format.grows_at_its_end and shards.is_local) or shard.is_packed:
        return
    around = range(max(counts.start - 1, 0), min(counts.stop, shard.rows))
    if (spans := shards.format.row_spans(shards.open(shard), around)) is None:
        return
    for rows in counts:
        start, stop = spans[rows - 1 - around.start].tolist() if rows else (-1, 0)
        following = int(spans[rows - around.start, 0]) if rows in around else shard.size
        gap = shard.file.read(stop, min(following, stop + _LONGEST_GAP))
        if rows and gap.strip():
            continue  # A comma, say: the rows are in an array, whose end was written over.
        ends = [stop + match.end() for match in re.finditer(rb"\r\n|\r|\n", gap)]
        # The last line may have lacked its ending, unless that is all there is of it.
        for size in [stop] * (start < stop) + ends:
            if size < shard.size:
                yield rows, size


def _outline(
    source: IndexedSource, length: int, files: str, count: int, head: File | None
) -> Outline:
    """Describe the first `count` files, and then `head`."""

    @functools.cache
    def rebuilt() -> Source:
        shards = source.shards
        try:
            last = [indexes.summary_of(head, shards.format, shards.cache)] if head else []
            return source.over(shards.of([*shards.listed[:count], *last]))
        except ValueError as error:
            # These files cannot be read with today's options, so no state has these types.
            return Outline(length, "", column_types={"": str(error)})

    fingerprint = fingerprint_of("read", length, files)
    return Outline(
        length, fingerprint, lambda: rebuilt().boundaries(), lambda: rebuilt().column_types()
    )
