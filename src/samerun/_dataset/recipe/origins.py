"""From a sample's id to the file and row that it came from. No sample is read."""

from __future__ import annotations

import operator

import numpy as np

from samerun._dataset.recipe.nodes import Node, locate
from samerun._errors import check_int, counted, show
from samerun._sources.base import Origin

_MOST_LISTED = 5


def origins(node: Node, sample_id: int) -> list[Origin]:
    """Return where a sample is stored: one place, or one for each document of a packed row."""
    [(source, _, rows)] = locate(node, np.array([sample_id], np.int64))
    return source.origins(int(rows[0]))


def origin(node: Node, sample_id: int, segment: int | None) -> Origin:
    """Check the arguments of `Dataset.origin`, and return its answer."""
    try:
        sample_id = operator.index(sample_id)
    except TypeError:
        raise TypeError(
            f"origin() takes one integer id, not {show(sample_id)}. For a step's samples, write "
            "[data.origin(i) for i in step.ids]."
        ) from None
    if not -node.length <= sample_id < node.length:
        raise IndexError(
            f"There is no sample {sample_id:,} in a data set of {node.length:,}. Call origin() on "
            "the data set that the id belongs to, such as the one that the loader reads."
        )
    found = origins(node, sample_id % node.length)
    if segment is None and len(found) == 1:
        return found[0]
    holds = f"Sample {sample_id:,} holds {counted(len(found), 'document')}"
    choices = f"segment= from 1 to {len(found)}, as the `segments` of a packed row count them"
    if segment is None:
        listed = [f"row {row} of {file or 'the data in memory'}" for file, row in found]
        shown = "; ".join(listed[:_MOST_LISTED]) + ("; ..." if len(found) > _MOST_LISTED else "")
        raise ValueError(f"{holds}, packed together: {shown}. Pick one with {choices}.")
    segment = check_int("segment", segment, minimum=0)
    if not 1 <= segment <= len(found):
        why = "" if segment else ", and segment 0 is padding"
        raise IndexError(f"{holds}{why}. Pass {choices}.")
    return found[segment - 1]


def documents_origins(documents: Node, ids: list[int]) -> list[Origin]:
    """Return the one origin of each document in a packed row."""
    found = [origins(documents, each) for each in ids]
    if any(len(each) > 1 for each in found):
        raise ValueError(
            f"This row was packed from rows that were packed already, those with the ids "
            f"{show(ids)}. Call origin() with these on the data set that the last pack() was "
            "called on."
        )
    return [each[0] for each in found]
