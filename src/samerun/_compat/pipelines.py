"""The private stages of tf.data and Hugging Face `datasets` pipelines, as the audit reads them.

Neither library is imported, and a stage that is not recognised tells nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def stages(pipeline: object) -> Iterator[object]:
    """Yield a pipeline's last stage, which is the object itself, and then the earlier ones."""
    yield pipeline
    for name in ("_input_dataset", "_ex_iterable", "ex_iterable"):
        if (inner := getattr(pipeline, "__dict__", {}).get(name)) is not None:
            yield from stages(inner)


def has_shuffle_buffer(stage: Any, min_items: int) -> bool:
    """Return whether a stage shuffles through a buffer, unless it has under `min_items` items."""
    name = type(stage).__name__
    if name == "_ShuffleDataset":
        return int(stage._buffer_size) > 1 and not 0 <= stage.cardinality() < min_items
    return name == "BufferShuffledExamplesIterable" and bool(stage.buffer_size > 1)


def row_permutation(stage: Any) -> list[int]:
    """Return the order of a Hugging Face `Dataset` that maps all its rows, as after `shuffle()`."""
    if type(stage).__name__ != "Dataset" or getattr(stage, "__dict__", {}).get("_indices") is None:
        return []
    indices: list[int] = stage._indices.column(0).to_pylist()
    return indices if len(indices) == len(stage.data) else []


def drops_last(stage: object) -> bool:
    fields = getattr(stage, "__dict__", {})
    return any(fields.get(name) for name in ("drop_last", "_drop_remainder", "drop_last_batch"))
