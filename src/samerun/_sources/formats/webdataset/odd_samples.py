"""Finding the samples of an archive whose members' names give them other columns than the rest.

"a.jpeg" among ".jpg" makes a column of its own, and so does the dot in "v1.2.jpg". A member that is
merely optional, so that some samples have it and others lack it, is no fault.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from samerun._sources.files.options import Options
from samerun._sources.formats.webdataset.members import kind_of

_MOST_SETS, _MOST_NAMED = 256, 5


class SampleGroup(NamedTuple):
    """The samples of one archive that have the same columns."""

    columns: list[str]
    rows: int
    keys: list[str]
    """The first few."""


def count_sample(groups: dict[frozenset[str], SampleGroup], key: str, own: frozenset[str]) -> None:
    """Add a sample with the columns `own` to its archive's groups."""
    if own in groups or len(groups) < _MOST_SETS:
        columns, rows, keys = groups.get(own) or (sorted(own), 0, [])
        groups[own] = SampleGroup(columns, rows + 1, keys if rows >= _MOST_NAMED else [*keys, key])


def describe_odd(groups: list[tuple[str, SampleGroup]], options: Options) -> str | None:
    """Return a warning that names the odd samples. Each group comes with its archive."""
    totals: Counter[frozenset[str]] = Counter()
    for _, group in groups:
        totals[frozenset(group.columns)] += group.rows
    usual = max(totals, key=lambda s: (totals[s], -"".join(s).count(".")), default=frozenset())
    odd = [
        (location, group, extra)
        for location, group in groups
        if (extra := _misnamed(set(group.columns), usual, totals, options))
    ]
    if not odd:
        return None
    members = [f"{key}.{extra[0]}" for _, group, extra in odd for key in group.keys]
    rows = sum(group.rows for _, group, _ in odd)
    more = " and others" if rows > min(len(members), _MOST_NAMED) else ""
    return (
        f"The names of {', '.join(members[:_MOST_NAMED])}{more}, first in {odd[0][0]}, give their "
        f"samples columns such as {odd[0][2][0]!r} in place of the usual "
        f"{', '.join(map(repr, sorted(usual)[:10]))}, so some values are None. A column is all "
        "that follows the first dot of a name. Rename them, or name both kinds in columns=."
    )


def _misnamed(
    own: set[str], usual: frozenset[str], totals: dict[frozenset[str], int], options: Options
) -> list[str]:
    """Return the columns that seem to be usual ones under another name."""
    extra, lacked = sorted(own - usual), usual - own
    if options.columns is not None and any(map(options.wants, extra)):
        return []
    dotted = [name for name in extra if any(name.endswith(f".{other}") for other in usual)]
    is_rare = totals[frozenset(own)] < totals[usual]
    if any(map(options.wants, lacked)):
        kinds = {"bytes", *map(kind_of, lacked)}  # An unknown extension could be anything.
        return dotted or [name for name in extra if is_rare and kind_of(name) in kinds]
    # "a.1.jpg" and "a.1.cls" straight after "a.jpg" and "a.cls" become columns of that sample.
    is_swallowed = all(any(name.endswith(f".{other}") for name in dotted) for other in usual)
    return dotted if is_swallowed and is_rare else []
