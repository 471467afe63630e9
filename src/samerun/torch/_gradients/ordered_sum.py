"""Adding from left to right, `((g0 + g1) + g2) + ...`, as the one-process loop does.

The terms come in micro-batch order, so the result depends neither on which rank computed one nor
on where the ranks' slices end.
"""

from __future__ import annotations

import torch

from samerun._compat.torch.core import local


class LeftFold:
    """An `Accumulator` that adds each term to the running total, in `out` if that is given."""

    def __init__(self, out: torch.Tensor | None) -> None:
        self._out = out
        self._total: torch.Tensor | None = None

    def add(self, *terms: torch.Tensor) -> None:
        if self._total is None:
            if self._out is None:
                self._total, terms = terms[0], terms[1:]
            elif len(terms) > 1 and terms[0].dtype == self._out.dtype:  # This saves a copy.
                self._total, terms = torch.add(terms[0], terms[1], out=self._out), terms[2:]
            else:
                self._total, terms = self._out.copy_(terms[0]), terms[1:]
        for term in terms:
            local(self._total).add_(local(term))

    def finish(self) -> torch.Tensor:
        assert self._total is not None
        return self._total
