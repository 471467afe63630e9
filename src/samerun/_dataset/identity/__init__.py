"""The strict key of a stored result: equal for an unchanged script, and other after any change.

Files are not in the key, because only doing the work tells an input from a log that it writes. The
key carries the paths that its values name, and `_storage.inputs` checks them before a reuse.
docs/caching.md lists what is seen and what is not.
"""

from __future__ import annotations

import os
import sys
import warnings

from samerun._dataset.identity.digests import Walk
from samerun._samples.generators import Guard, turn

# Keys that the work itself changed, each with what it was before.
_before_effects: dict[str, str] = {}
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

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def allow_for_effects(self) -> None:
        """Call after the work. What it did to its own values, such as counting, is no change."""
        if self.obstacle is None and (after := identity(*self.values)) != self:
            _before_effects[str(after)] = str(self)


def identity(*values: object) -> Identity:
    """Return the key of data sets, nodes, functions, expressions and plain options.

    >>> identity(lambda x: x + 1) == identity(lambda x: x + 1) != identity(lambda x: x + 2)
    True
    """
    walk, obstacle = Walk(), None
    # Looking at values runs their pickling code, and imports what their functions would.
    with turn(), Guard(), warnings.catch_warnings(action="ignore"):
        _walks.append(walk)
        try:
            digest = walk.whole((values, _settings())).hex()
        except Exception as error:
            digest, obstacle = os.urandom(16).hex(), f"{type(error).__name__}: {error}"
        finally:
            _walks.pop()
        for outer in _walks:
            outer.texts |= walk.texts
    key = Identity(_before_effects.get(digest, digest))
    inherited = [path for value in values if isinstance(value, Identity) for path in value.paths]
    key.paths = tuple(sorted({*walk.paths(), *inherited}))
    key.classes, key.obstacle, key.values = walk.classes(), obstacle, values
    return key


def _settings() -> tuple[object, ...]:
    torch = sys.modules.get("torch")
    return sys.version, str(torch.get_default_dtype()) if torch else "torch.float32"
