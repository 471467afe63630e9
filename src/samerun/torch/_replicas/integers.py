"""Changes as integers of 8 or 16 bits, rounded without bias. Each tensor has its own scale."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch

from samerun.torch._tensors.rounding import uniform


class Integers:
    """Converts the elements `part` of flat tensors, which hold tensors of these `sizes`."""

    def __init__(self, bits: int, sizes: Iterable[int], part: range, dtype: torch.dtype) -> None:
        self.dtype, self._levels = {8: torch.int8, 16: torch.int16}[bits], 2 ** (bits - 1) - 1
        ends = itertools.accumulate(sizes, initial=0)
        edges = [min(max(end, part.start), part.stop) for end in ends]
        self._sizes = [stop - start for start, stop in itertools.pairwise(edges)]
        self._part, self._float = part, dtype

    def largest(self, values: torch.Tensor) -> list[float]:
        """Return the largest magnitude of each tensor, as far as it lies in the part."""
        tensors = torch.split(values, self._sizes)
        return [float(each.abs().max()) if len(each) else 0.0 for each in tensors]

    def encode(self, values: torch.Tensor, largest: Sequence[float], key: bytes) -> torch.Tensor:
        scaled = values / self._for_each_element([each or 1.0 for each in largest])
        below = scaled.mul_(self._levels).floor()
        draws = uniform(key, torch.arange(self._part.start, self._part.stop, device="cpu"))
        return below.add_(draws < scaled.sub_(below)).to(self.dtype)

    def decode(self, integers: torch.Tensor, largest: Sequence[float]) -> torch.Tensor:
        return self._for_each_element([each / self._levels for each in largest]).mul_(integers)

    def _for_each_element(self, by_tensor: Sequence[float]) -> torch.Tensor:
        values = torch.tensor(by_tensor, dtype=self._float, device="cpu")
        return values.repeat_interleave(torch.tensor(self._sizes, device="cpu"))
