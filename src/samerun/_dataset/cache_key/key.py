"""The strict key of a stored result: equal for an unchanged script, and other after any change.

Files are not in the key, because only doing the work tells an input from a log that it writes. The
key carries the paths that its values name, and `_storage.inputs` checks them before a reuse.
docs/caching.md lists what is seen and what is not.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

from samerun._dataset.cache_key.digests import Walk
from samerun._dataset.cache_key.memories import Memory
from samerun._samples.global_rng import Guard, turn
from samerun._storage.cache.inputs import Inputs, take_read_here

# Keys that the work itself changed, each with what it was before and the files that it read.
_before_effects: dict[str, tuple[str, Inputs]] = {}
# Those under way: a source's version may be a key itself, whose paths then count too.
_walks: list[Walk] = []


class Identity(str):
    """A hex digest, with what was met on the way to it."""

    paths: tuple[str, ...] = ()
    """The existing files and folders that the values name."""
    classes: dict[str, type]
    """The user's classes, by name."""
    obstacle: str | None = None
    """Why the values could not be identified. The digest is then random, and never comes again."""
    values: tuple[object, ...] = ()
    memories: tuple[Memory, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def allow_for_effects(self) -> None:
        """Call after the work. What it did to its own values, such as counting, is no change."""
        if (read := take_read_here()) is not None:
            with _looking():
                for memory in self.memories:
                    memory.note_work(read)
        if self.obstacle is None and (after := identity(*self.values)) != self:
            _before_effects[str(after)] = str(self), read or Inputs()


def identity(*values: object) -> Identity:
    """Return the key of data sets, nodes, functions, expressions and plain options.

    >>> identity(lambda x: x + 1) == identity(lambda x: x + 1) != identity(lambda x: x + 2)
    True
    """
    walk, obstacle = Walk(), None
    with _looking():
        _walks.append(walk)
        try:
            digest = walk.whole((values, _settings())).hex()
        except Exception as error:
            digest, obstacle = os.urandom(16).hex(), f"{type(error).__name__}: {error}"
        finally:
            _walks.pop()
        for outer in _walks:
            outer.texts |= walk.texts
        memories = tuple(Memory(*found) for found in walk.memories)
    if remembered := sorted(memory.digest for memory in memories if memory.digest):
        digest = Walk().digest([digest.encode(), *remembered]).hex()
    inherited = [path for value in values if isinstance(value, Identity) for path in value.paths]
    inherited += [path for memory in memories for path in memory.read.opened]
    # Once a file has changed, what the work kept of it is no longer what a fresh start would get.
    if digest in _before_effects and _before_effects[digest][1].are_unchanged():
        digest, read = _before_effects[digest]
        inherited += read.opened
    key = Identity(digest)
    key.memories = memories
    key.paths = tuple(sorted({*walk.paths(), *inherited}))
    key.classes, key.obstacle, key.values = walk.classes(), obstacle, values
    return key


@contextlib.contextmanager
def _looking() -> Iterator[None]:
    """Looking at values runs their pickling code, and imports what their functions would."""
    with turn(), Guard(), warnings.catch_warnings(action="ignore"):
        yield


def _settings() -> tuple[object, ...]:
    torch = sys.modules.get("torch")
    return sys.version, str(torch.get_default_dtype()) if torch else "torch.float32"
