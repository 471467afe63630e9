"""The actor through which the workers of one attempt and the launcher hear from each other."""

from __future__ import annotations

from typing import NamedTuple

from samerun._launch.supervise.exits import Exit

Address = tuple[str, int]
Output = list[tuple[int, bytes]]
"""Pieces of output, each with the number of its stream: 1 for stdout, 2 for stderr."""


class BoardNews(NamedTuple):
    """What the launcher reads."""

    output: Output
    exits: list[Exit]
    has_started: bool


class Board:
    """Holds messages and decides nothing. It lives on the launcher's node."""

    def __init__(self) -> None:
        self._hosts: dict[int, Address] = {}
        self._output: Output = []
        self._exits: dict[int, Exit] = {}
        self._waiting: set[int] = set()
        self._stop = False

    def exchange_address(self, rank: int, address: Address) -> Address | None:
        """Note a rank's host and a free port there. Return those of rank 0, once it has come."""
        self._hosts[rank] = address
        return self._hosts.get(0)

    def post(self, rank: int, output: Output, end: Exit | None, waits: bool) -> tuple[bool, bool]:
        """Take a worker's news. Return whether to stop, and whether any rank is kept waiting."""
        if waits:
            self._waiting.add(rank)
        else:
            self._waiting.discard(rank)
        self._output += output
        if end is not None:
            self._exits[end.rank] = end
        return self._stop, bool(self._waiting)

    def read(self, stop: bool) -> BoardNews:
        """Note whether the ranks must stop. Return the output since the last call and all exits."""
        self._stop = stop
        output, self._output = self._output, []
        return BoardNews(output, list(self._exits.values()), bool(self._hosts))
