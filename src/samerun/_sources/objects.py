"""Sources over objects in memory: arrays, tensors, ranges, and anything with `__getitem__`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.types import Batch, Sample
from samerun._sources import base
from samerun._sources.base import BatchSource, Outline, Source, describe_array, fingerprint_of

if TYPE_CHECKING:
    import torch


class _Wrapped(Source):
    """An object in memory. Its fingerprint covers only its length and the user's name for it."""

    name: str | None

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        for rows in range(max(low, 1), min(high + 1, self.length)):
            yield Outline(rows, fingerprint_of("object", rows, self.name), None, self.column_types)


class ObjectSource(_Wrapped):
    """The user's own data set. Reading it runs their code, which may use random numbers."""

    def __init__(self, data: Any) -> None:
        self.data, self._is_hugging_face = data, type(data) is _imported("datasets", "Dataset")
        self._is_subset = type(data) is _imported("torch.utils.data", "Subset")
        # A Subset always has `__getitems__`, which is only a loop unless its data set has one too.
        while type(data) is _imported("torch.utils.data", "Subset"):
            data = data.dataset
        self.reads_batches = callable(getattr(type(data), "__getitems__", None))

    def getitem_for(self, indexes: list[int]) -> tuple[Callable[[Any], Sample], list[Any]]:
        """Return a function, and for each of these samples the argument with which it reads that.

        As in `DataLoader`, the indexes of a `Subset` are looked up together, which saves a call.
        """
        data = self.data
        if (
            self._is_subset
            and type(indices := data.indices) is list
            and len(indices) >= self.length
        ):
            return data.dataset.__getitem__, [indices[index] for index in indexes]
        return data.__getitem__, indexes

    @property
    def may_reuse_buffers(self) -> bool:
        """Whether reading a sample could overwrite the arrays of an earlier one."""
        if self._is_hugging_face:
            return bool(self.data.format["type"] == "custom")
        return type(self.data) not in (list, tuple)

    def column_types(self) -> base.ColumnTypes:
        if not self._is_hugging_face:
            return None
        return {field.name: str(field.type) for field in self.data.features.arrow_schema}

    def column_specs(self) -> dict[str, base.ColumnSpec] | None:
        """Return a Hugging Face data set's float columns. Other objects have no schema."""
        if not self._is_hugging_face:
            return None
        if self.data.format["type"] is not None:
            return {}
        return {
            name: (np.dtype(float), ())
            for name, feature in self.data.features.items()
            if str(getattr(feature, "dtype", "")).startswith("float")
        }


class _ArraySource(_Wrapped, BatchSource):
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = np.asarray(array)

    def column_types(self) -> dict[str, str]:
        return {"": describe_array(self._array.dtype, self._array.shape[1:])}

    def batch(self, ids: Ids) -> Batch:
        # `take` is faster than indexing, but first copies a whole strided or unaligned array.
        if self._array.flags.c_contiguous and self._array.flags.aligned:
            return self._array.take(ids, axis=0)
        return np.ascontiguousarray(self._array[ids])

    def row_arrays(self) -> list[NDArray[Any]] | None:
        is_plain = self._array.flags.c_contiguous and not self._array.dtype.hasobject
        return [self._array] if is_plain and self._array.size else None


class _TensorSource(_Wrapped, BatchSource):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()

    def column_types(self) -> dict[str, str]:
        return {"": describe_array(self._tensor.dtype, self._tensor.shape[1:])}

    def batch(self, ids: Ids) -> torch.Tensor:
        index = sys.modules["torch"].from_numpy(ids).to(self._tensor.device)
        # `index_select` is the faster gather, but in one dimension it lacks uint16 and uint32.
        return self._tensor.index_select(0, index) if self._tensor.ndim > 1 else self._tensor[index]


class _TensorDatasetSource(_Wrapped, BatchSource):
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._columns = [_TensorSource(tensor) for tensor in tensors]

    def column_types(self) -> dict[str, str]:
        return {str(i): column.column_types()[""] for i, column in enumerate(self._columns)}

    def batch(self, ids: Ids) -> tuple[torch.Tensor, ...]:
        return tuple(column.batch(ids) for column in self._columns)

    def samples(self, ids: Ids) -> list[Sample]:
        return list(zip(*self.batch(ids), strict=True))


class _RangeSource(_Wrapped, BatchSource):
    def __init__(self, numbers: range) -> None:
        self._numbers = numbers

    def column_types(self) -> dict[str, str]:
        return {"": "int64"}

    def batch(self, ids: Ids) -> Ids:
        return ids * self._numbers.step + self._numbers.start

    def samples(self, ids: Ids) -> list[Sample]:
        return [self._numbers[i] for i in ids.tolist()]


def wrap(data: Any, fingerprint: str | None) -> Source:
    """Return the fastest source for `data`. Only its length and `fingerprint` identify it."""
    length = _checked_length(data)
    tensor_dataset = _imported("torch.utils.data", "TensorDataset")
    source: _Wrapped
    if type(data) in (np.ndarray, np.memmap) and data.dtype.kind not in "OSUT":
        source = _ArraySource(data)
    elif _is_dense_tensor(data):
        source = _TensorSource(data)
    elif type(data) is tensor_dataset and all(map(_is_dense_tensor, data.tensors)):
        source = _TensorDatasetSource(data.tensors)
    elif isinstance(data, range) and max(map(abs, (data.start, data.stop, data.step))) < 2**62:
        source = _RangeSource(data)
    else:
        source = ObjectSource(data)
    source.length, source.name = length, fingerprint
    source.fingerprint = fingerprint_of("object", length, fingerprint)
    return source


def is_in_memory(source: Source) -> bool:
    """Return whether a source reads an object that the user holds, and so could change."""
    return isinstance(source, _Wrapped) and not isinstance(source, _RangeSource)


def _imported(module: str, name: str) -> Any:
    """Return a module's class, or `()` if it is not imported, so that no instance can exist."""
    return getattr(sys.modules.get(module), name, ())


def _is_dense_tensor(value: Any) -> bool:
    return type(value) is _imported("torch", "Tensor") and str(value.layout) == "torch.strided"


def _checked_length(data: Any) -> int:
    kind = type(data).__name__
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError(
            f"{show(data)} is a {kind}, not a data set. For a file of tokens use "
            "samerun.tokens(path, length=...); otherwise pass a list or an array of samples."
        )
    if isinstance(data, Mapping) and data and 0 not in data:
        raise TypeError(
            f"This {kind} is indexed by {show(list(data))}, not by sample number. "
            "Pass one of its values, or a list with one dict per sample."
        )
    if hasattr(data, "iloc") and hasattr(data, "to_dict"):
        raise TypeError(
            f"A {kind} is indexed by label, not by sample number. "
            "Pass its .to_numpy(), or a frame's .to_dict('records')."
        )
    if isinstance(data, _imported("torch.utils.data", "IterableDataset")):
        raise TypeError(
            f"{kind} is an IterableDataset, which cannot be read by sample number. "
            "Pass a map-style data set, or samerun.Stream(dataset)."
        )
    if not (hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")):
        raise TypeError(
            f"A data set needs __len__ and __getitem__, and {show(data)} ({kind}) lacks one. "
            "Pass a list, an array or a map-style data set. An iterable goes to a Loader as "
            "samerun.Stream(factory), whose .cache() is a data set."
        )
    try:
        return len(data)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"len() failed on {show(data)}: {error}. A data set needs a length below 2**63."
        ) from error
