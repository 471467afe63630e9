"""`pack(carry=)`: columns with a number for each token, which are packed beside the tokens.

A carried column has one dtype in all rows. It is found while the documents are measured, so it does
not depend on which of them a batch holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun._errors import counted, show
from samerun._samples.collate import is_tensor

Values = NDArray[Any]
Dtype = np.dtype[Any]

_EXAMPLE = "as in carry={'labels': -100}"


class CarryError(ValueError):
    """A sample's column cannot be carried. `args` are the sample's id and the reason."""

    def __str__(self) -> str:
        return "pack() cannot take sample {}: {}".format(*self.args)


def checked_carry(carry: object, reserved: Collection[str]) -> dict[str, float]:
    """Return each column's padding value, sorted by name. `reserved` are the names in use."""
    if carry is None:
        return {}
    if not isinstance(carry, Mapping) or not all(isinstance(name, str) for name in carry):
        raise TypeError(
            f"carry={show(carry)} is not a dict of column names. Give each its padding value, "
            f"{_EXAMPLE}."
        )
    paddings = {}
    for name, given in sorted(carry.items()):
        if name in reserved:
            raise ValueError(
                f"carry= names {name!r}, and pack() writes a column of that name itself. Rename "
                "yours in map()."
            )
        paddings[name] = given.item() if isinstance(given, np.generic) else given
        if not isinstance(paddings[name], int | float):
            raise TypeError(f"carry= pads {name!r} with {show(given)}. Pass a number, {_EXAMPLE}.")
    return paddings


def padding_in(dtype: Dtype, name: str, padding: float) -> np.generic:
    """Return a padding value in its column's dtype, or in int64 if only that holds it exactly."""
    for each in [dtype] if dtype.kind == "f" else [dtype, np.dtype(np.int64)]:
        with contextlib.suppress(FloatingPointError, OverflowError), np.errstate(all="raise"):
            value: np.generic = np.array([padding]).astype(each)[0]
            if each.kind == "f" or value.item() == padding:
                return value
    raise ValueError(
        f"carry= pads {name!r} with {padding}, which its {dtype} values cannot hold. Pass another "
        "padding value, or convert the column to float64 in map()."
    )


def carried_values(sample: Any, number: int, name: str, token_count: int) -> Values:
    """Return a column of the sample whose id is `number`, as an array."""
    if not isinstance(sample, Mapping) or name not in sample:
        has = f"the columns {show(list(sample))}" if isinstance(sample, Mapping) else "no columns"
        raise CarryError(number, f"carry= names {name!r}, and it has {has}. Add it in map().")
    values = _flat_numbers(sample[name])
    if values is None:
        what = show(sample[name])
        if hasattr(sample[name], "shape"):
            what = f"of {sample[name].dtype} and shape {tuple(sample[name].shape)}"
        raise CarryError(
            number,
            f"its column {name!r} is {what}. A carried column is a flat list, array or tensor of "
            "bools, of floats that NumPy can hold or of integers that fit in int64, with no nulls. "
            "Convert it in map(), or filter() the sample out.",
        )
    if len(values) != token_count:
        raise CarryError(
            number,
            f"it has {counted(token_count, 'token')}, but its column {name!r} has "
            f"{counted(len(values), 'value')}. Give each token one, also a token that you add, "
            "such as the end of text.",
        )
    return values


def _flat_numbers(column: Any) -> Values | None:
    if isinstance(column, bytes | bytearray):
        return np.frombuffer(column, np.uint8)
    if np.ma.is_masked(column):
        return None
    try:
        values = np.asarray(column.numpy(force=True) if is_tensor(column) else column)
        if values.dtype.kind == "O":
            values = np.asarray(values.tolist())
    except (TypeError, ValueError):  # bfloat16, or nested lists of unequal lengths
        return None
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        return None
    if values.dtype.kind not in "uf" or values.itemsize != 8:
        return values
    # Beside a signed integer, NumPy rounds a uint64, or a Python integer as large, to a float.
    large = np.flatnonzero(values >= 2**63).tolist()
    if values.dtype.kind == "u":
        return None if large else values.astype(np.int64)
    return None if any(isinstance(column[at], int) for at in large) else values
