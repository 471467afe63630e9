"""Warnings about the user's code. One that arises in a worker is given in the training process."""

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
    """Return what a worker has to send with its next result."""
    messages = _pending.copy()
    _pending.clear()
    return messages
