"""The key of a stored result: equal for an unchanged script, and different after any change.

File contents are not in the key, because only running the user's code shows whether a file is an
input or an output such as a log. The key carries the paths found in the hashed values, and `Inputs`
checks those files before a result is reused. The manual's caching page lists the limits.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from samerun._dataset.cache_key.digests import Digester
from samerun._samples.global_rng import GeneratorGuard, generator_lock
from samerun._storage.cache.inputs import Inputs, take_recent_reads
from samerun._workers.object_graph import MOST_ITEMS, attributes, cached_values

# For a key changed by the user's code's side effects: the original key, and the files read.
_before_effects: dict[str, tuple[str, Inputs]] = {}


class CacheKey(str):
    """A hex digest, with what was found while computing it."""

    paths: tuple[str, ...] = ()  # the existing files and folders that the values name
    classes: dict[str, type]  # the user's classes, by name
    failure: str | None = None
    """Why the values could not be digested. The key is then random, so nothing is reused."""
    values: tuple[object, ...] = ()
    memories: tuple[Memory, ...] = ()

    def note_side_effects(self) -> None:
        """Call after running the user's code, so its side effects (a counter) keep the key."""
        if (read := take_recent_reads()) is not None:
            with _inspecting():
                for memory in self.memories:
                    memory.note_work(read)
        if self.failure is None and (after := cache_key(*self.values)) != self:
            _before_effects[str(after)] = str(self), read or Inputs()


def cache_key(*values: object) -> CacheKey:
    """Return the key of recipes, functions, expressions and plain options.

    >>> cache_key(lambda x: x + 1) == cache_key(lambda x: x + 1) != cache_key(lambda x: x + 2)
    True
    """
    digester, failure, torch = Digester(), None, sys.modules.get("torch")
    with _inspecting():
        try:
            settings = sys.version, str(torch.get_default_dtype()) if torch else "torch.float32"
            digest = digester.digest_with_lookups((values, settings)).hex()
        except Exception as error:
            digest, failure = os.urandom(16).hex(), f"{type(error).__name__}: {error}"
        memories = tuple(Memory(*found) for found in digester.memories)
    if contents := sorted(memory.digest for memory in memories if memory.digest):
        digest = Digester().digest([digest.encode(), *contents]).hex()
    inherited = [path for memory in memories for path in memory.read.opened]
    # If a file has changed, the values loaded from it are stale, so the original key is not used.
    if digest in _before_effects and _before_effects[digest][1].are_unchanged():
        digest, read = _before_effects[digest]
        inherited += read.opened
    key = CacheKey(digest)
    key.paths = tuple(sorted({*digester.paths(), *inherited}))
    key.classes = {name: cls for name, cls in digester.classes.items() if cls is not None}
    key.failure, key.values, key.memories = failure, values, memories
    return key


@contextlib.contextmanager
def _inspecting() -> Iterator[None]:
    """Hide the effects of digesting, which runs pickling code and the functions' imports."""
    with generator_lock(), GeneratorGuard(), warnings.catch_warnings(action="ignore"):
        yield


class _Effect(NamedTuple):
    holder: object  # kept, so that its id stays
    before: bytes
    after: bytes
    read: Inputs


_effects: dict[int, _Effect] = {}


class Memory:
    """The hidden state of an object, such as a `functools.cache` table, when a key is computed.

    A memoised function that has loaded a vocabulary does not open the file again, so a later
    operation would seem not to depend on the file. If an earlier samerun operation filled the
    state, the later one inherits the files read then, and gets the key that it would in a fresh
    process. State filled in any other way is hashed by its contents, but only if `is_counted`.
    """

    def __init__(self, holder: object, is_counted: bool) -> None:
        self._holder, self._is_counted = holder, is_counted
        self._found = self.digest = self._contents()
        self.read = Inputs()  # the files that the state may have come from
        effect = _effects.get(id(holder))
        if effect and effect.after == self._found and effect.read.are_unchanged():
            self.digest, self.read = effect.before, effect.read

    def note_work(self, read: Inputs) -> None:
        """Call after an operation that read the files `read`, and may have changed the state."""
        now = self._contents()
        if now != self._found or (read.opened and not self._is_counted):
            both = Inputs(read.opened | self.read.opened)
            _effects[id(self._holder)] = _Effect(self._holder, self.digest, now, both)

    def _contents(self) -> bytes:
        if not self._is_counted or not (held := cached_values(self._holder)):
            return b""
        # The cache's own table cannot be digested whole, so it is kept apart from the rest.
        tables = [each for each in held if type(each) is dict]
        others = [each for each in held if type(each) is not dict]
        return Digester().digest([each for part in (others, *tables) for each in _digests(part)])


def _digests(value: object, levels: int = 4) -> Iterator[bytes]:
    """Yield a value's digest. If that fails, as for an open file, yield its parts' digests."""
    with contextlib.suppress(Exception):
        yield Digester().digest_with_lookups(value)
        return
    if not levels:
        return
    fields = value if isinstance(value, dict) else attributes(value)
    parts = list(value if isinstance(value, list | tuple) else fields.values())
    for part in parts[:MOST_ITEMS]:
        yield from _digests(part, levels - 1)
