"""Numbers of bytes, as people write them."""

from __future__ import annotations

import re

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGTP])(I?))?B?\s*", re.ASCII)


def parse_size(name: str, text: str) -> int:
    """Return the bytes that a setting names.

    >>> parse_size("size", "1.5 GB"), parse_size("size", "2KiB"), parse_size("size", "7")
    (1500000000, 2048, 7)
    """
    if not (match := _SIZE.fullmatch(text.upper())):
        raise ValueError(f"{name}={text!r} is not a size. Write it like 500MB, 20GB or 1.5TiB.")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def left_by_eviction(limit: int) -> int:
    """Return the bytes that eviction leaves in a full cache: the most a loader can rely on."""
    return limit - limit // 16


def show_size(size: float) -> str:
    """Return bytes in the unit that suits them.

    >>> show_size(512), show_size(1_234_567_890)
    ('512 bytes', '1.2 GB')
    """
    power = max((n for n in range(1, len(_PREFIXES) + 1) if size >= 1000**n), default=0)
    return f"{size / 1000**power:.1f} {_PREFIXES[power - 1]}B" if power else f"{size:.0f} bytes"
