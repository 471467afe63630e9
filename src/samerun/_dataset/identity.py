"""The strict key of a stored result."""

from __future__ import annotations

import hashlib
import os

import cloudpickle


class Identity(str):
    """A hex digest, with the existing paths that its values name."""

    paths: tuple[str, ...] = ()

    def allow_for_effects(self) -> None:
        """Call after the work."""


def identity(*values: object) -> Identity:
    try:
        return Identity(hashlib.sha256(cloudpickle.dumps(values)).hexdigest())
    except Exception:
        return Identity(os.urandom(32).hex())
