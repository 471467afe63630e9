"""`Source.earlier` for indexed files: what they were before files or rows were added at the end.

A candidate costs one hash, and a few small reads if it ends inside a file. Its blocks and column
types are worked out only when they are asked for, which is after its fingerprint has matched.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from samerun._sources.base import Outline, Source, fingerprint_of
from samerun._sources.files.format import Shard
from samerun._sources.files.index import load_shard
from samerun._sources.files.shards import FormatT, Shards
from samerun._sources.fingerprints import MAX_OLD_ENDS, digest_of_samples, fingerprints_up_to
from samerun._storage.file import File

_MOST_BETWEEN_ROWS = 4096  # bytes of blank lines, or of a header


@dataclass(slots=True)
class _Head(File):
    """The first `size` bytes of a local file."""

    whole: File | None = None
    is_local: ClassVar[bool] = True

    def read(self, start: int, stop: int) -> bytes:
        assert self.whole is not None
        return self.whole.read(start, min(stop, self.size))


def outlines(
    shards: Shards[FormatT], make_source: Callable[[Shards[FormatT]], Source], low: int, high: int
) -> Iterator[Outline]:
    """Yield the candidates with `low` to `high` rows, shortest first."""

    def outline(length: int, files: str, count: int, head: File | None = None) -> Outline:
        """Describe the first `count` files, followed by `head`. `files` is their fingerprint."""

        @functools.cache
        def source() -> Source:
            try:
                last = [load_shard(head, shards.format, shards.cache, share=False)] if head else []
                return make_source(shards.of([*shards.listed[:count], *last]))
            except ValueError as error:
                # These files cannot be read with today's options, so no state has these types.
                return Outline(length, "", column_types={"": str(error)})

        own = fingerprint_of("read", length, files)
        return Outline(length, own, lambda: source().boundaries(), lambda: source().column_types())

    low, first, listed = max(low, 1), 0, shards.digests()
    for count, finish in enumerate(fingerprints_up_to(listed)):
        if first > high:
            return
        shard = shards.listed[count]
        file, stop = shard.file, first + shard.rows
        inside = range(max(low, first) - first, min(high, stop, low + MAX_OLD_ENDS) + 1 - first)
        for rows, size in _old_ends(shards, shard, inside):
            head = _Head(file.location, size, file.version, file.name, file)
            files = finish(size, digest_of_samples(head.read, size))
            yield outline(first + rows, files, count, head)
        if low <= stop <= high and count + 1 < len(listed):
            yield outline(stop, finish(file.size, shard.digest), count + 1)
        first = stop


def _old_ends(shards: Shards[FormatT], shard: Shard, counts: range) -> Iterator[tuple[int, int]]:
    """Yield each of these row counts with each size that the file may have had then."""
    if not (counts and shards.format.grows_at_its_end and shard.is_mapped):
        return
    around = range(max(counts.start - 1, 0), min(counts.stop, shard.rows))
    if (spans := shards.format.row_spans(shards.open(shard), around)) is None:
        return
    for rows in counts:
        start, stop = spans[rows - 1 - around.start].tolist() if rows else (-1, 0)
        following = int(spans[rows - around.start, 0]) if rows in around else shard.size
        between = shard.file.read(stop, min(following, stop + _MOST_BETWEEN_ROWS))
        if rows and between.strip():
            continue  # A comma, say: the rows are in a JSON array, whose end was overwritten.
        sizes = [stop + match.end() for match in re.finditer(rb"\r\n|\r|\n", between)]
        if start < stop:  # A last line that is not empty may have lacked its line ending.
            sizes.insert(0, stop)
        yield from ((rows, size) for size in sizes if size < shard.size)
