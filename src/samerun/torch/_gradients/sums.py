"""What a loss function returns for a micro-batch, and adding that up over the step.

It returns a summed loss, a count and perhaps a dict of *sums*. They stay on the device until a rank
has run all its micro-batches, since reading one would synchronize the GPU. Then every rank gets
those of all micro-batches, and adds them in order, each in the type that the function gave.

Small values travel in the ranks' reports. A large tensor, such as a codebook's, would be copied
many times there, so it stays on its device and is broadcast when its turn comes to be added.
"""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from samerun._errors import show
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.portable import PortableTensor, is_dense
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.shards import full_tensor

# The number of terms in a summed loss. The bits of `1.0 / count` depend on its type.
Count = float | torch.Tensor
Sums = dict[Any, Any]

_LARGE_NUMEL = 1 << 16
_RETURN = (
    "Return (the summed loss, the number of terms in it), with a dict for run.sums as a third "
    "value if you like, or a mean over the rows."
)


class Returned(NamedTuple):
    total: torch.Tensor
    terms: Count
    sums: Sums


class MicroBatchResult(NamedTuple):
    """A `Returned`, as it travels to the other ranks."""

    number: int  # The micro-batch's index in the step.
    loss: float
    terms: float  # The count that the loss function returned.
    count_tensor: tuple[torch.dtype, bool] | None  # For a tensor count: (dtype, not on CPU).
    data_digest: str
    sums: Sums


class _LargeTensor(NamedTuple):
    """Stands in a report for a tensor that its rank has kept."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    is_cpu: bool
    rank: int

    def fetch(self, own: Any, comm: Communicator, device: torch.device) -> torch.Tensor:
        """All ranks call it. On the rank that has the tensor, it is `own`."""
        if comm.rank == self.rank:
            data = as_bytes(own)
        else:
            size = math.prod(self.shape) * self.dtype.itemsize
            data = torch.empty(size, dtype=torch.uint8, device="cpu" if self.is_cpu else device)
        if comm.size > 1:
            work = dist.broadcast(data, self.rank, comm.group_for(data.device), async_op=True)
            comm.wait("Run.backward", work, data.device.type)
        return data.view(self.dtype).view(self.shape)


def checked(returned: object, rows: int) -> Returned:
    """Check what a loss function has returned for so many rows."""
    count: Any
    sums: Sums = {}
    if isinstance(returned, torch.Tensor):
        total, count = returned * rows, rows
    elif isinstance(returned, tuple | list) and len(returned) in (2, 3):
        total, count = returned[:2]
        if len(returned) == 3:
            sums = copy_of_sums(returned[2])
    else:
        raise TypeError(f"The loss function returned {show(returned)}. {_RETURN}")
    if not isinstance(total, torch.Tensor) or total.numel() != 1:
        found = f"has shape {tuple(total.shape)}" if torch.is_tensor(total) else f"is {show(total)}"
        raise TypeError(f"The loss must be a tensor of one element, but it {found}. {_RETURN}")
    is_one = count.numel() == 1 if torch.is_tensor(count) else isinstance(count, numbers.Real)
    if not is_one:
        raise TypeError(f"The loss function's count is {show(count)}, not one number. {_RETURN}")
    return Returned(total, count, sums)


def copy_of_sums(sums: object) -> Sums:
    """Check a dict of sums, and copy it, since the next micro-batch may reuse its tensors."""
    if not isinstance(sums, Mapping):
        raise TypeError(
            f"The loss function returned {show(sums)} for run.sums. Return a dict of numbers or "
            "tensors, such as {'correct': hits.sum()}."
        )
    return {_checked_key(key): _copy(key, value) for key, value in sums.items()}


def _checked_key(key: object) -> object:
    if isinstance(key, tuple):
        return tuple(map(_checked_key, key))
    if not isinstance(key, str | numbers.Real):  # Others may not be equal to their copies.
        raise TypeError(
            f"The loss function's sums have the key {show(key)}. Use strings, numbers or tuples."
        )
    return key


def _copy(key: object, value: object) -> object:
    if is_dense(value):
        return full_tensor(value.detach()).clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return value.copy()
    if isinstance(value, int | float | complex):
        return value
    raise TypeError(
        f"The loss function gave {show(value)} for run.sums[{key!r}], which cannot be added up. "
        "Give a number, a dense tensor or a NumPy array."
    )


def result_of(index: int, returned: Returned, digest: str, rank: int) -> MicroBatchResult:
    """Read a micro-batch's values from the device."""
    total, count, sums = returned
    loss, count_tensor = float(total), None
    if isinstance(count, torch.Tensor):
        count_tensor = count.dtype, not count.is_cpu
        count = count.item()
    if not 0 <= count < math.inf:
        raise ValueError(f"The loss function's count is {count}. It must be finite, and 0 or more.")
    portable = {key: _portable(value, rank) for key, value in sums.items()}
    return MicroBatchResult(index, loss, count, count_tensor, digest, portable)


def _portable(value: object, rank: int) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if value.numel() < _LARGE_NUMEL:
        return PortableTensor.of(value)
    return _LargeTensor(value.dtype, tuple(value.shape), value.is_cpu, rank)


def total_loss(results: Iterable[MicroBatchResult]) -> float:
    total = 0.0
    for result in results:  # Not sum(): its rounding differs between Python versions.
        total += result.loss
    return total


def total_count(results: Sequence[MicroBatchResult], device: torch.device) -> tuple[Count, float]:
    """Return the count as the plain loop has it, and its value, which needs no wait for a GPU."""
    on_cpu = _add_counts(results, torch.device("cpu"))
    if value := float(on_cpu):
        return on_cpu if device.type == "cpu" else _add_counts(results, device), value
    warnings.warn(
        "The loss function's counts add up to 0 in a step, so it has no mean. The loss and the "
        "gradients of such a step are left as sums, as if the count were 1.",
        stacklevel=1,
    )
    return 1, 1.0


def _add_counts(results: Iterable[MicroBatchResult], device: torch.device) -> Count:
    total: Count = 0
    for result in results:
        count: Count = result.terms
        if result.count_tensor is not None:
            dtype, was_on_device = result.count_tensor
            place = device if was_on_device else "cpu"
            count = torch.full((), result.terms, dtype=dtype, device=place)
        total = total + count
    return total


def total_sums(
    results: Iterable[MicroBatchResult],
    own: Mapping[int, Sums],
    comm: Communicator,
    device: torch.device,
) -> Sums:
    """Add each key's values to 0, so that booleans are counted. `own` are this rank's, by index."""
    totals: Sums = {}
    shapes: dict[object, tuple[int, ...]] = {}
    on_device = set()
    for result in results:
        for key, value in result.sums.items():
            shape = getattr(value, "shape", ())
            if shapes.setdefault(key, shape) != shape:
                raise ValueError(
                    f"The loss function gave run.sums[{key!r}] the shape {shapes[key]}, and then "
                    f"{shape} in micro-batch {result.number}. Sum over the rows, so that every "
                    "micro-batch gives the same shape; torch.bincount takes minlength= for that."
                )
            if isinstance(value, PortableTensor):
                if not value.is_cpu:
                    on_device.add(key)
                value = value.on_cpu()
            elif isinstance(value, _LargeTensor):
                value = value.fetch(own.get(result.number, {}).get(key), comm, device)
            totals[key] = totals.get(key, 0) + value
    for key in on_device:
        totals[key] = totals[key].to(device, non_blocking=True)
    return totals
