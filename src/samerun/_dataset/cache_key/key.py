"""The key of a stored result: equal for an unchanged script, and different after any change.

Files are not in the key, because only doing the work tells an input from a log that it writes. The
key carries the paths that its values name, and `Inputs` checks them before a result is reused.
The manual's page on caching lists what is seen and what is not.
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

# Keys that the work itself changed, each with what it was before and the files that it read.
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
        """Call after the work, so that what it did to its values, like counting, keeps the key."""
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
    # Once a file has changed, what the work kept of it is no longer what a fresh start would get.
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
    """What an object such as a `functools.cache` holds beyond its digest, at the time of a key.

    A function that has loaded a vocabulary does not open the file again, so later work would seem
    not to depend on the file. If earlier work of ours filled the memory, later work inherits the
    files that were read then, and has the key that it would have in a fresh process. A memory that
    was filled in any other way counts by its contents, if it `is_counted` at all.
    """

    def __init__(self, holder: object, is_counted: bool) -> None:
        self._holder, self._is_counted = holder, is_counted
        self._found = self.digest = self._contents()
        self.read = Inputs()  # the files that it may have come from
        effect = _effects.get(id(holder))
        if effect and effect.after == self._found and effect.read.are_unchanged():
            self.digest, self.read = effect.before, effect.read

    def note_work(self, read: Inputs) -> None:
        """Call after work that has read these files, and may have added to the memory."""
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
    """Yield a value's digest, or if it holds a handle, those of its other parts."""
    with contextlib.suppress(Exception):
        yield Digester().digest_with_lookups(value)
        return
    if not levels:
        return
    fields = value if isinstance(value, dict) else attributes(value)
    parts = list(value if isinstance(value, list | tuple) else fields.values())
    for part in parts[:MOST_ITEMS]:
        yield from _digests(part, levels - 1)
