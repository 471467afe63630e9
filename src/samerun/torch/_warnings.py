"""Warnings that a run gives once, however many steps repeat their cause."""

from __future__ import annotations

import warnings


class OnceWarner:
    def __init__(self) -> None:
        self.given: set[str] = set()
        """The topics whose warning has been issued."""

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.given:
            self.given.add(topic)
            warnings.warn(message, stacklevel=1)
