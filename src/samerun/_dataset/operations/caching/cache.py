"""`cache()`: compute samples once for a host, into one file. An interrupted call resumes.

Each finished chunk is appended with a list of the files read to compute it. A result, finished or
not, is used again only if its key is the same and none of those files has changed.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from samerun._dataset.cache_key.key import CacheKey, cache_key
from samerun._dataset.operations.caching.layouts import ChunkEncoder
from samerun._dataset.operations.caching.source import DEFAULT, CachedSource, StoredChunk, spec_of
from samerun._dataset.operations.scan import Chunk, check_workers, scan
from samerun._dataset.recipe.nodes import Leaf, Node
from samerun._dataset.recipe.reader import read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.streams import StreamRecipe
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.types import Batch, Sample, Transform
from samerun._sources.objects import wrap
from samerun._storage.cache import inputs, results
from samerun._storage.cache.inputs import Inputs
from samerun._storage.cache.store import Cache, key_of
from samerun._storage.file import byte_view
from samerun._storage.trailer import split_trailer, trailer

_FORMAT = 2  # Raise it when chunks change, or the names of the classes in their pickles.
_CHUNK_BYTES, _CHUNK_S, _MOST_ROWS, _FEWEST_CHUNKS = 4 << 20, 0.25, 8192, 64
_BATCH_ROWS = 32, 256  # the least and the most that a `map_batches` function sees
_CHUNK_MARK = b"a chunk."
_FEWEST_ITEMS, _MOST_ITEMS = 4, 256  # in a chunk of a stream


class _EncodedChunk(NamedTuple):
    chunk: StoredChunk  # Its buffers count from the start of `data`.
    data: NDArray[np.uint8]
    spent_s: float


class _Finished(NamedTuple):
    result: results.ResultFile
    chunks: list[StoredChunk]
    seen: Inputs


def cached(recipe: Recipe, key: str | None, workers: int | None) -> Recipe:
    workers, node = check_workers(workers), recipe.by_sample()
    entry = _Entry(cache_key("cache", _FORMAT, recipe, *_key_parts(key)))
    if (found := entry.find()) is None:
        with entry.building():
            if (found := entry.find()) is None:  # Another process may have held the lock.
                entry.keep(len(entry.chunks))
                sizer = _ChunkSizer(node, sum(chunk.length for chunk in entry.chunks))
                work = functools.partial(_compute, recipe, entry.key.classes)
                found = entry.finish(work, sizer.chunks(), workers, sizer)
    return entry.recipe(found, node)


def cached_stream(stream: StreamRecipe, key: str | None, workers: int | None) -> Recipe:
    """Store a stream's transformed items. Stored chunks are reused while the raw items match."""
    workers, replay = check_workers(workers), _StreamReplay(stream.all_items())
    parts = stream.functions, stream.factory, *_key_parts(key)
    entry = _Entry(cache_key("stream", _FORMAT, *parts))
    old = entry.find()
    if old is not None and replay.matches_whole(old.chunks):
        return entry.recipe(old, None)
    with entry.building():
        found = entry.find()
        if found is None or not replay.matches_whole(found.chunks):
            entry.keep(replay.follow(entry.chunks))
            for other in filter(None, (found, old)):
                entry.copy(other, replay.follow(other.chunks))
            work = functools.partial(_transform, stream.functions, entry.key.classes)
            found = entry.finish(work, replay.unmatched_chunks(), workers)
    return entry.recipe(found, None)


def _key_parts(key: str | None) -> tuple[bytes, ...]:
    if not isinstance(key, str | None):
        raise TypeError(f"key={show(key)} is not text. Pass a str, like 'vocab-3'.")
    # The key is passed as bytes, or `cache_key` could take it for a folder's or attribute's name.
    return () if key is None else (key.encode(errors="surrogatepass"),)


def _compute(recipe: Recipe, classes: dict[str, type], ids: Ids, digest: str = "") -> _EncodedChunk:
    start = time.monotonic()
    specs = [DEFAULT]

    def record_spec(batch: Batch) -> Batch:
        specs.append(spec_of(batch))
        return batch

    if recipe.batch_functions:
        recipe = recipe.map_batches(record_spec)
    encoder = ChunkEncoder(classes)
    layout = encoder.encode(read_samples(recipe, ids, no_rng_before="cache()"))
    joined, offsets = bytearray(), []
    for buffer in encoder.buffers:
        offsets.append(len(joined))
        joined += byte_view(buffer)
        joined += bytes(-len(joined) % results.ALIGNMENT)
    chunk = StoredChunk(len(ids), layout, offsets, sorted(encoder.used_classes), specs[-1], digest)
    return _EncodedChunk(chunk, np.frombuffer(joined, np.uint8), time.monotonic() - start)


def _transform(
    functions: tuple[Transform, ...], classes: dict[str, type], ids: Ids, items: _ItemChunk
) -> _EncodedChunk:
    inputs.report(Inputs.naming(items.paths))
    return _compute(Recipe(Leaf(wrap(items, None))).map(*functions), classes, ids, items.digest)


class _ChunkSizer:
    """Adapts chunks to be small in memory and quick to redo. Their size changes no sample."""

    def __init__(self, node: Node, start: int) -> None:
        self._start, self._stop, self.total = start, node.length, node.length - start
        self._most = min(max(node.length // _FEWEST_CHUNKS, 8), _MOST_ROWS)
        # A chunk is the batch of `map_batches`, so then its size may depend on the length alone.
        self._is_fixed = node.stage > 0
        self._rows = int(np.clip(self._most, *_BATCH_ROWS)) if self._is_fixed else 1

    def chunks(self) -> Iterator[Chunk]:
        while (start := self._start) < self._stop:
            self._start = min(start + self._rows, self._stop)
            yield Chunk(np.arange(start, self._start, dtype=np.int64))

    def learn_from(self, done: _EncodedChunk) -> None:
        if not self._is_fixed:
            scale = min(4, _CHUNK_BYTES / (len(done.data) + 1), _CHUNK_S / (done.spent_s + 1e-9))
            self._rows = min(max(int(done.chunk.length * scale), 1), self._most)


class _Entry:
    """The result file of one key in the host's cache, which may not exist yet.

    It has a frame for each chunk: the samples' bytes, pickled metadata, and `_CHUNK_MARK`.
    """

    def __init__(self, key: CacheKey) -> None:
        self.key = key
        self._cache, self._name = Cache.from_environment(), key_of("result", str(key))
        self.chunks: list[StoredChunk] = []  # of the file that is being built
        self._seen = Inputs()
        self._left_over: list[tuple[int, Inputs]] = []  # each frame's end and input files

    def find(self) -> _Finished | None:
        if (result := results.find(self._cache, self._name)) is None:
            return None
        chunks, seen = pickle.loads(result.summary())
        return _Finished(result, chunks, seen) if self._can_reuse(chunks, seen) else None

    def recipe(self, found: _Finished, original: Node | None) -> Recipe:
        found.result.mark_used()
        return Recipe(Leaf(CachedSource(found.result, found.chunks, self.key.classes, original)))

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Take the lock, and load the chunks that a killed call left. Call `keep` next."""
        with results.writing(self._cache, self._name, "the samples of cache()") as self._writer:
            everything = Inputs()
            for offset, frame in self._writer.left_over():
                if frame[-len(_CHUNK_MARK) :] != _CHUNK_MARK:
                    break  # This is the summary, of a call that was killed at the very end.
                _, chunk, seen = _parse(frame)
                everything.add(seen)
                self._append(chunk, offset)
                self._left_over.append((offset + len(frame), seen))
            # A file read for one chunk may have shaped later ones, so keep all chunks or none.
            if not self._can_reuse(self.chunks, everything):
                self.chunks.clear()
            try:
                yield
            finally:
                if self._writer.has_grown:
                    self.key.note_side_effects()

    def keep(self, count: int) -> None:
        """Keep the first `count` chunks that a killed call left, and discard the rest."""
        del self.chunks[count:]
        self._writer.keep(self._left_over[count - 1][0] if count else 0)
        for _, seen in self._left_over[:count]:
            self._seen.add(seen)

    def copy(self, found: _Finished, count: int) -> None:
        """Copy chunks from a finished result until this file has `count` of them."""
        if count > len(self.chunks):
            for frame in found.result.frames()[len(self.chunks) : count]:
                data, chunk, _ = _parse(frame)
                self._add(chunk, data, found.seen)

    def finish(
        self,
        work: Callable[..., _EncodedChunk],
        chunks: Iterable[Chunk],
        workers: int | None,
        sizer: _ChunkSizer | None = None,
    ) -> _Finished:
        """Compute the remaining chunks, and publish the file unless computing its key failed."""
        failure = self.key.failure
        what = f"cache(), for this call only ({failure})" if failure else "cache()"
        total = sizer.total if sizer else None
        encoded = scan(work, chunks, workers=workers, what=what, total=total)
        with inputs.watching(self.key.paths) as seen, contextlib.closing(encoded):
            for done in encoded:
                self._add(done.chunk, done.data.data, seen.take())
                if sizer:
                    sizer.learn_from(done)
        summary = pickle.dumps((self.chunks, self._seen)) + bytes(len(_CHUNK_MARK))
        return _Finished(self._writer.finish(summary, publish=not failure), self.chunks, self._seen)

    def _add(self, chunk: StoredChunk, data: memoryview, seen: Inputs) -> None:
        metadata = pickle.dumps((chunk, self._seen.add(seen)))
        metadata += bytes(-len(metadata) % results.ALIGNMENT)
        self._append(chunk, self._writer.add([data, trailer(metadata) + _CHUNK_MARK]))

    def _append(self, chunk: StoredChunk, offset: int) -> None:
        self.chunks.append(chunk._replace(buffers=[offset + start for start in chunk.buffers]))

    def _can_reuse(self, chunks: list[StoredChunk], seen: Inputs) -> bool:
        has_classes = all(name in self.key.classes for chunk in chunks for name in chunk.classes)
        return seen.are_unchanged() and has_classes


def _parse(frame: memoryview) -> tuple[memoryview, StoredChunk, Inputs]:
    data, metadata = split_trailer(frame[: -len(_CHUNK_MARK)])
    chunk, seen = pickle.loads(metadata)
    return data, chunk, seen


class _ItemChunk:
    """A chunk's raw items, indexed by their positions in the stream. Usable as a source."""

    def __init__(self, start: int, items: list[Sample]) -> None:
        self._start, self._items = start, items
        key = cache_key(items)
        self.digest, self.paths = str(key), key.paths

    def __len__(self) -> int:
        return self._start + len(self._items)

    def __getitem__(self, number: int) -> Sample:
        return self._items[number - self._start]

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


class _StreamReplay:
    """Reads a stream once, one chunk at a time, and matches it against stored chunks.

    A factory's code does not show what it will yield, so stored work is trusted only as far as the
    items' digests agree. Chunk sizes depend on the count of items alone.
    """

    def __init__(self, items: Iterator[Sample]) -> None:
        self._chunks = _item_chunks(items)
        self._matched: list[str] = []  # the digests of the chunks that some stored work has matched
        self._next: Chunk | None = None  # read, but not matched yet

    def follow(self, stored: list[StoredChunk]) -> int:
        """Advance the stream while it matches `stored`. Return the count of matching chunks."""
        for count, chunk in enumerate(stored):
            if count == len(self._matched):
                ahead = self._peek()
                if ahead is None or ahead.arguments[0].digest != chunk.items_digest:
                    return count
                self._matched.append(chunk.items_digest)
                self._next = None
            elif self._matched[count] != chunk.items_digest:
                return count
        return len(stored)

    def matches_whole(self, stored: list[StoredChunk]) -> bool:
        """Return whether `stored` was made from exactly the stream's items."""
        return self.follow(stored) == len(stored) == len(self._matched) and self._peek() is None

    def unmatched_chunks(self) -> Iterator[Chunk]:
        return chain([self._next] if self._next else [], self._chunks)

    def _peek(self) -> Chunk | None:
        self._next = self._next or next(self._chunks, None)
        return self._next


def _item_chunks(items: Iterator[Sample]) -> Iterator[Chunk]:
    start = 0
    while some := list(islice(items, min(max(start // 16, _FEWEST_ITEMS), _MOST_ITEMS))):
        yield Chunk(np.arange(start, start + len(some), dtype=np.int64), (_ItemChunk(start, some),))
        start += len(some)
