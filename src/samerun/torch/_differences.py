"""Saying, for an error message, how two sets of named facts differ."""

from __future__ import annotations

from collections.abc import Mapping

Facts = Mapping[str, object]


def differences(ours: Facts, theirs: Facts, here: str, there: str) -> str:
    """Name the first few facts that differ, or return "" if none does.

    >>> differences({"seed": 1, "x": 0}, {"seed": 2, "x": 0}, "here", "there")
    'seed is 1 here and 2 there'
    """
    found = [
        f"{name} is {ours.get(name, 'absent')} {here} and {theirs.get(name, 'absent')} {there}"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    ]
    return "; ".join(found[:3]) + (f"; and {len(found) - 3:,} more" if len(found) > 3 else "")
