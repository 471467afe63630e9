"""The types of samples and batches inside samerun.

Public signatures keep `Any` for these values, since only the user knows what their data holds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NewType, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    import torch

Sample: TypeAlias = object
"""One row of a data set. It can be anything, so code must check before it looks inside."""

Array: TypeAlias = "np.ndarray[Any, Any] | torch.Tensor"

Column: TypeAlias = "Array | list[Any]"
"""One field of several samples, with an entry for each."""

UserBatch = NewType("UserBatch", object)
"""What the user's `collate` or `map_batches` returned."""

Batch: TypeAlias = "Column | Mapping[Any, Batch] | tuple[Batch, ...] | UserBatch"
"""Several samples, collated."""

Transform: TypeAlias = Callable[[Any], Sample]
"""A function that the user gave to `map`."""

BatchTransform: TypeAlias = Callable[[Any], Batch]
"""A function that the user gave to `map_batches`."""

Collate: TypeAlias = Callable[[list[Any]], Batch]
