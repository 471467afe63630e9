"""`cache()`: compute samples once for a host, into one file that a killed call continues.

Each finished chunk is appended with the files that were read on the way to it. A result, finished
or not, is used again only if its key is the same and none of those files has changed.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from samerun._dataset.cache_key.key import Identity, identity
from samerun._dataset.dataset import Dataset, from_node
from samerun._dataset.operations.caching.layouts import Encoder
from samerun._dataset.operations.caching.replay import Items, Replay
from samerun._dataset.operations.caching.source import CachedSource, Stored, form_of
from samerun._dataset.operations.scan import Chunk, check_workers, scan_chunks
from samerun._dataset.recipe.nodes import Leaf, Node
from samerun._dataset.recipe.sampling import read_samples
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._storage.cache import inputs, results
from samerun._storage.cache.inputs import Inputs
from samerun._storage.cache.store import Cache, key_of
from samerun._storage.file import byte_view

_FORMAT = 1
_WHAT = "the samples of cache()"
_CHUNK_BYTES, _CHUNK_S, _MOST_ROWS, _FEWEST_CHUNKS = 4 << 20, 0.25, 8192, 64
_BATCH_ROWS = 32, 256
_CHUNK_MARK = b"a chunk."


class _Encoded(NamedTuple):
    chunk: Stored  # its pieces are places in `data`
    data: Any
    spent_s: float


class _Found(NamedTuple):
    result: results.Result
    chunks: list[Stored]


def cached(data: Dataset, key: str | None, workers: int | None) -> Dataset:
    workers, node = check_workers(workers), data._by_sample()
    store = _Store(identity("cache", _FORMAT, data, *_key_parts(key)))
    if (found := store.find()) is None:
        with store.building() as builder:
            if (found := store.find()) is None:
                builder.keep(len(builder.chunks))
                pace = _Pace(node, sum(chunk.length for chunk in builder.chunks))
                work = functools.partial(_compute, data, store.key.classes)
                builder.compute(work, pace.chunks(), workers, pace.left, pace.note)
                found = builder.finish()
    return store.dataset(found, node)


def cached_stream(
    key_parts: tuple[object, ...],
    items: Callable[[], Iterator[Any]],
    functions: tuple[Callable[[Any], Any], ...],
    workers: int | None,
    key: str | None = None,
) -> Dataset:
    """Return the transformed items. Stored work is used as far as the raw items match it."""
    workers, key_parts = check_workers(workers), (*key_parts, *_key_parts(key))
    store, replay = _Store(identity("stream", _FORMAT, functions, *key_parts)), Replay(items)
    old = store.find()
    if old is not None and replay.is_all(old.chunks):
        return store.dataset(old, None)
    with store.building() as builder:
        found = store.find()
        if found is None or not replay.is_all(found.chunks):
            builder.keep(replay.follow(builder.chunks))
            for other in filter(None, (found, old)):
                builder.copy(other, replay.follow(other.chunks))
            work = functools.partial(_transform, functions, store.key.classes)
            builder.compute(work, replay.rest(), workers, None, lambda _: None)
            found = builder.finish()
    return store.dataset(found, None)


def _key_parts(key: str | None) -> tuple[bytes, ...]:
    if not isinstance(key, str | None):
        raise TypeError(f"key={show(key)} is not text. Pass a str, like 'vocab-3'.")
    # As text, it would be taken for the name of a folder or an attribute if there is one.
    return () if key is None else (key.encode(errors="surrogatepass"),)


def _compute(data: Dataset, classes: dict[str, type], ids: Ids, origin: str = "") -> _Encoded:
    start, forms = time.monotonic(), [form_of(None)]
    if data._batch_functions:
        data = data.map_batches(functools.partial(_note_form, forms))
    encoder = Encoder(classes)
    layout = encoder.encode(read_samples(data, ids, "cache()"))
    joined, places = bytearray(), []
    for piece in encoder.pieces:
        places.append(len(joined))
        joined += byte_view(piece)
        joined += bytes(-len(joined) % results.ALIGNMENT)
    chunk = Stored(len(ids), layout, places, sorted(encoder.used_classes), forms[-1], origin)
    return _Encoded(chunk, np.frombuffer(joined, np.uint8), time.monotonic() - start)


def _note_form(forms: list[Any], batch: Any) -> Any:
    forms.append(form_of(batch))
    return batch


def _transform(
    functions: tuple[Any, ...], classes: dict[str, type], ids: Ids, items: Items
) -> _Encoded:
    inputs.report(items.named)
    data = functools.reduce(Dataset.map, functions, Dataset(items))
    return _compute(data, classes, ids, items.digest)


class _Pace:
    """Cuts chunks that are small in memory and little to lose, which no sample can notice."""

    def __init__(self, node: Node, start: int) -> None:
        self._start, self._stop, self.left = start, node.length, node.length - start
        self._most = min(max(node.length // _FEWEST_CHUNKS, 8), _MOST_ROWS)
        # Except that `map_batches` sees the chunks, so then they depend on the length alone.
        self._is_fixed = node.stage > 0
        self._rows = int(np.clip(self._most, *_BATCH_ROWS)) if self._is_fixed else 1

    def chunks(self) -> Iterator[Chunk]:
        while (start := self._start) < self._stop:
            self._start = min(start + self._rows, self._stop)
            yield Chunk(np.arange(start, self._start, dtype=np.int64))

    def note(self, done: _Encoded) -> None:
        if not self._is_fixed:
            scale = min(4, _CHUNK_BYTES / (len(done.data) + 1), _CHUNK_S / (done.spent_s + 1e-9))
            self._rows = min(max(int(done.chunk.length * scale), 1), self._most)


class _Store:
    """One key's place in the cache."""

    def __init__(self, key: Identity) -> None:
        self.key = key
        self._cache, self._name = Cache.from_environment(), key_of("result", str(key))

    def find(self) -> _Found | None:
        if (result := results.find(self._cache, self._name)) is None:
            return None
        chunks, seen = pickle.loads(result.summary())
        return _Found(result, chunks) if seen.are_unchanged() and self.can_read(chunks) else None

    def can_read(self, chunks: list[Stored]) -> bool:
        return all(name in self.key.classes for chunk in chunks for name in chunk.classes)

    @contextlib.contextmanager
    def building(self) -> Iterator[_Builder]:
        with results.writing(self._cache, self._name, _WHAT) as writer:
            try:
                yield _Builder(self, writer)
            finally:
                if writer.has_grown:
                    self.key.allow_for_effects()

    def dataset(self, found: _Found, origin: Node | None) -> Dataset:
        found.result.mark_used()
        return from_node(Leaf(CachedSource(found.result, found.chunks, self.key.classes, origin)))


class _Builder:
    """Appends chunks. A frame is the samples' bytes, a pickled note on them, and its size."""

    def __init__(self, store: _Store, writer: results.Writer) -> None:
        self._key, self._writer = store.key, writer
        self._seen = Inputs()
        self.chunks: list[Stored] = []
        self._left_over: list[tuple[int, Inputs]] = []  # where each frame ends, and what it read
        everything = Inputs()
        for place, frame in writer.left_over():
            if frame[-len(_CHUNK_MARK) :] != _CHUNK_MARK:
                break  # the summary, of a builder that was killed at the very end
            chunk, seen = _note_in(frame)
            everything.add(seen)
            self.chunks.append(_moved(chunk, place))
            self._left_over.append((place + len(frame), seen))
        # A function may have kept what it read for later chunks, so it is all or nothing.
        if not everything.are_unchanged() or not store.can_read(self.chunks):
            self.chunks.clear()

    def keep(self, count: int) -> None:
        """Go on after this many of the chunks that were left over."""
        del self.chunks[count:]
        self._writer.keep(self._left_over[count - 1][0] if count else 0)
        for _, seen in self._left_over[:count]:
            self._seen.add(seen)

    def copy(self, found: _Found, count: int) -> None:
        """Take from a finished result what is missing here of its first `count` chunks."""
        if count > len(self.chunks):
            seen = pickle.loads(found.result.summary())[1]
            for frame in found.result.frames()[len(self.chunks) : count]:
                self._add(_note_in(frame)[0], frame[: _note_start(frame)], seen)
                seen = Inputs()

    def compute(
        self,
        work: Callable[..., _Encoded],
        chunks: Iterable[Chunk],
        workers: int | None,
        total: int | None,
        note: Callable[[_Encoded], None],
    ) -> None:
        obstacle = self._key.obstacle
        what = f"cache(), for this call only ({obstacle})" if obstacle else "cache()"
        scan = scan_chunks(work, chunks, workers=workers, what=what, total=total)
        with inputs.watching(self._key.paths) as seen, contextlib.closing(scan):
            for done in scan:
                self._add(done.chunk, done.data, seen.take())
                note(done)

    def finish(self) -> _Found:
        summary = pickle.dumps((self.chunks, self._seen)) + bytes(len(_CHUNK_MARK))
        return _Found(self._writer.finish(summary, publish=not self._key.obstacle), self.chunks)

    def _add(self, chunk: Stored, data: Any, seen: Inputs) -> None:
        note = pickle.dumps((chunk, self._seen.add(seen)))
        note += bytes(-len(note) % results.ALIGNMENT)
        place = self._writer.add([data, note + len(note).to_bytes(8, "little") + _CHUNK_MARK])
        self.chunks.append(_moved(chunk, place))


def _note_start(frame: memoryview) -> int:
    return len(frame) - 16 - int.from_bytes(frame[-16:-8], "little")


def _note_in(frame: memoryview) -> tuple[Stored, Inputs]:
    return pickle.loads(frame[_note_start(frame) :])  # type: ignore[no-any-return]


def _moved(chunk: Stored, place: int) -> Stored:
    return chunk._replace(pieces=[place + piece for piece in chunk.pieces])
