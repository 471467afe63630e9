"""Warnings about the user's code. Workers forward theirs to the training process."""

from __future__ import annotations

import warnings

from samerun._workers import process

_pending: list[str] = []


def warn(message: str) -> None:
    if process.is_worker:
        _pending.append(message)
    else:
        warnings.warn(message, stacklevel=1)


def take() -> list[str]:
    """Pop the warnings that a worker must send with its next result."""
    messages = _pending.copy()
    _pending.clear()
    return messages
