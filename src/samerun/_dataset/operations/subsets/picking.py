"""Reading a few columns of many rows.

Rows that come straight from files are read without their other columns, as Arrow arrays. The rest,
after a transform or from an object, are computed whole, and the values are picked out of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe.sampling import read_samples
from samerun._errors import UndecodableError, show
from samerun._order.seeds import Ids
from samerun._sources.files.source import FileSource

# Whole samples can be large. This is also the batch of a `map_batches` function, so it is fixed.
SAMPLES_AT_A_TIME = 128
_ROWS_AT_A_TIME = 1 << 14


def chunks(length: int, size: int) -> Iterator[Ids]:
    return (np.arange(at, min(at + size, length), dtype=np.int64) for at in range(0, length, size))


class Picker:
    """Some columns of a data set. `who` names what asks for them, in errors."""

    def __init__(self, data: Dataset, names: Sequence[str], who: str) -> None:
        self._data, self._names, self._who = data, names, who
        self._node = data._by_sample()
        self._narrowed: dict[FileSource, FileSource] = {}

    def chunks(self) -> Iterator[Ids]:
        is_direct = self._node.is_untransformed and all(map(_has_columns, self._node.sources()))
        return chunks(self._node.length, _ROWS_AT_A_TIME if is_direct else SAMPLES_AT_A_TIME * 8)

    def pieces(self, ids: Ids) -> Iterator[tuple[Ids, dict[str, Any]]]:
        """Yield places in `ids`, and each column there as an Arrow array or a list."""
        for part in self._node.parts(np.arange(len(ids)), ids):
            mine, source = ids[part.rows], part.source
            if not self._names:
                yield part.rows, {}
            elif isinstance(source, FileSource) and _has_columns(source) and not part.functions:
                try:
                    columns = self._narrow(source).arrays(part.source_ids)
                except UndecodableError as error:
                    raise error.renamed(part.source_ids.tolist(), mine.tolist()) from None
                yield part.rows, columns
            else:
                yield part.rows, self._from_samples(mine)

    def _narrow(self, source: FileSource) -> FileSource:
        if source not in self._narrowed:
            self._check([field.name for field in source.fields], "the data set")
            self._narrowed[source] = source.narrowed(self._names)
        return self._narrowed[source]

    def _from_samples(self, ids: Ids) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {name: [] for name in self._names}
        for start in range(0, len(ids), SAMPLES_AT_A_TIME):
            some = ids[start : start + SAMPLES_AT_A_TIME]
            for index, sample in zip(
                some.tolist(), read_samples(self._data, some, None), strict=True
            ):
                is_dict = isinstance(sample, Mapping)
                have = sample if is_dict else getattr(getattr(sample, "dtype", 0), "names", None)
                if have is None:
                    raise TypeError(
                        f"{self._who} names the column {self._names[0]!r}, but sample {index:,} is "
                        f"{show(sample)}, which has no columns. Make dicts of them with map()."
                    )
                self._check(have, f"sample {index:,}")
                for name, values in columns.items():
                    values.append(sample[name])
        return columns

    def _check(self, have: Any, where: str) -> None:
        for name in self._names:
            if name not in have:
                raise ValueError(
                    f"{self._who} names {show(name)}, which is not a column of {where}. Choose "
                    f"from {', '.join(map(repr, list(have)[:100]))}."
                )


def _has_columns(source: object) -> bool:
    return isinstance(source, FileSource) and bool(source.fields)
