"""How an engine describes its options, so that the command line can offer them.

The options are a dataclass whose fields are `Annotated` with a `Flag`. The field `join_timeout_s`
becomes `--join-timeout-s`. One whose default is False becomes a switch, and one whose default is
`()` may be repeated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Flag(NamedTuple):
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] = str
    """Turns the text into the field's value, or raises ValueError."""


def at_least(minimum: int) -> Callable[[str], int]:
    """Return the parser of a flag that takes a whole number."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) < 1 << 31:
            raise ValueError(f"pass a whole number, {minimum} or more, not {text!r}")
        return int(text)

    return parse
