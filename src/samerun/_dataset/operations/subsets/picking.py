"""Reading a few columns of many rows.

Rows that come straight from files are read without their other columns, as Arrow arrays. The rest,
after a transform or from an object, are computed whole, and the values are picked out of them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import pyarrow as pa

from samerun._dataset.recipe.reader import read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._sources.files.source import FileSource

Values: TypeAlias = "pa.Array | list[object]"

# Whole samples can be large. This is also the batch of a `map_batches` function, so it is fixed.
SAMPLES_AT_A_TIME = 128
_STORED_ROWS_AT_A_TIME = 1 << 14


class ColumnPicker:
    """Reads the columns `names`. `who` names the caller in error messages."""

    def __init__(self, recipe: Recipe, names: Sequence[str], who: str) -> None:
        self._recipe, self._names, self._who = recipe, names, who
        self._node = recipe.by_sample()
        self._narrowed: dict[FileSource, FileSource] = {}
        is_stored = self._node.is_untransformed and all(map(_has_columns, self._node.sources()))
        self.chunk_size = _STORED_ROWS_AT_A_TIME if is_stored else SAMPLES_AT_A_TIME * 8

    def pick(self, ids: Ids) -> Iterator[tuple[Ids, Mapping[str, Values]]]:
        """Yield positions in `ids`, and the columns' values there, until all are covered."""
        for part in self._node.resolve(ids):
            if not self._names:
                yield part.rows, {}
            elif _has_columns(source := part.source) and not part.functions:
                if source not in self._narrowed:
                    self._check_names([field.name for field in source.fields], "the data set")
                    self._narrowed[source] = source.narrowed(self._names)
                yield part.rows, part.read(self._narrowed[source].arrays, ids[part.rows])
            else:
                yield part.rows, self._from_samples(ids[part.rows])

    def _from_samples(self, ids: Ids) -> dict[str, list[object]]:
        columns: dict[str, list[object]] = {name: [] for name in self._names}
        for start in range(0, len(ids), SAMPLES_AT_A_TIME):
            some = ids[start : start + SAMPLES_AT_A_TIME]
            samples: list[Any] = read_samples(self._recipe, some)
            for index, sample in zip(some.tolist(), samples, strict=True):
                present = sample
                if not isinstance(sample, Mapping):  # It may be a row of a structured array.
                    present = getattr(getattr(sample, "dtype", None), "names", None)
                if present is None:
                    raise TypeError(
                        f"{self._who} names the column {self._names[0]!r}, but sample {index:,} is "
                        f"{show(sample)}, which has no columns. Make dicts of them with map()."
                    )
                self._check_names(present, f"sample {index:,}")
                for name, values in columns.items():
                    values.append(sample[name])
        return columns

    def _check_names(self, present: Collection[str], where: str) -> None:
        for name in self._names:
            if name not in present:
                raise ValueError(
                    f"{self._who} names {show(name)}, which is not a column of {where}. Choose "
                    f"from {', '.join(map(repr, list(present)[:100]))}."
                )


def _has_columns(source: object) -> TypeGuard[FileSource]:
    return isinstance(source, FileSource) and bool(source.fields)
