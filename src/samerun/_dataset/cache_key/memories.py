"""What code remembers between calls, as in `functools.cache`, which its digest does not show.

A function that has loaded a vocabulary does not open the file again, so later work that calls it
would seem not to depend on the file. If earlier work of ours filled its *memory*, later work
inherits the files that were read then, and has the key that it would have in a fresh process. A
memory that was filled or edited in any other way counts by its contents.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from samerun._dataset.cache_key.digests import Digester
from samerun._storage.cache.inputs import Inputs
from samerun._workers.object_graph import MOST_ITEMS, attributes, cached_values


class _Effect(NamedTuple):
    holder: object  # kept, so that its id stays
    before: bytes
    after: bytes
    read: Inputs


_effects: dict[int, _Effect] = {}


class Memory:
    """One holder's memory at the time of a key. Unless `is_counted`, only its files matter."""

    def __init__(self, holder: object, is_counted: bool) -> None:
        self._holder, self._is_counted = holder, is_counted
        self._found = self.digest = self._contents()
        self.read = Inputs()
        """The files that it may have come from."""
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
