"""The order in which the micro-batches' gradients are added.

A term is the sum of some consecutive micro-batches, and its *place* is the index of the first.
Terms arrive from left to right, and wait on a stack until their `Summation` says to add them. So
the result depends neither on which rank computed a term nor on how many arrive together, and a term
that is absent is just left out.

- `"ordered"` is `((g0 + g1) + g2) + g3`. Nothing waits.
- `"pairwise"` is `(g0 + g1) + (g2 + g3)`. Among n terms, up to log2(n) partial sums wait.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Summation(NamedTuple):
    is_due: Callable[[int, int, int], bool]
    """Takes the places of three neighbouring terms, and says whether the first two are added before
    the third is. What still waits at the end is added from the right."""
    matches_autograd: bool = False
    """Whether autograd's `grad += new` gives the same sum, so that a single rank may rely on it."""


SUMMATIONS = {
    "ordered": Summation(lambda left, middle, right: True, matches_autograd=True),
    # Two places meet in the tree at the level of the highest bit in which they differ.
    "pairwise": Summation(lambda left, middle, right: left ^ middle < middle ^ right),
}


class PartialSums(Generic[T]):
    """Sums terms of any kind with an `add(left, right)`, which may return `left`, changed."""

    def __init__(self, summation: Summation) -> None:
        self._is_due = summation.is_due
        self._places: list[int] = []
        self.waiting: list[T] = []
        """During a call of `add`, this has only what lies to the left of its arguments."""

    def push(self, term: T, span: range, add: Callable[[T, T], T]) -> None:
        """Take the sum of the micro-batches in `span`."""
        self._add_before(span.start, add)
        self._places.append(span.start)
        self.waiting.append(term)
        self._add_before(span.stop, add)

    def finish(self, add: Callable[[T, T], T]) -> T:
        """Return the sum of one or more terms, and start again."""
        while len(self.waiting) > 1:
            self._add_last_two(add)
        self._places.clear()
        return self.waiting.pop()

    def _add_before(self, place: int, add: Callable[[T, T], T]) -> None:
        places = self._places
        while len(places) > 1 and self._is_due(places[-2], places[-1], place):
            self._add_last_two(add)

    def _add_last_two(self, add: Callable[[T, T], T]) -> None:
        self._places.pop()
        right, left = self.waiting.pop(), self.waiting.pop()
        self.waiting.append(add(left, right))


class Accumulator:
    """Sums tensors into `out`, in its dtype. It neither changes nor keeps the terms themselves.

    Without `out`, it keeps the terms and adds into them.
    """

    def __init__(self, summation: Summation, out: torch.Tensor | None) -> None:
        self._out = out
        self._sums: PartialSums[torch.Tensor] = PartialSums(summation)

    def add(self, terms: Sequence[torch.Tensor], places: range) -> None:
        """Take a term for each place. Each is the sum of `places.step` micro-batches."""
        out, waiting = self._out, self._sums.waiting
        lent = set() if out is None else set(map(id, terms))

        def room(depth: int) -> torch.Tensor:
            assert out is not None
            return torch.empty_like(out) if depth else out

        def add(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            if id(left) not in lent:
                return left.add_(right)
            total = room(len(waiting))
            if left.dtype == total.dtype:  # This saves a copy.
                return torch.add(left, right, out=total)
            return total.copy_(left).add_(right)

        for term, place in zip(terms, places, strict=True):
            self._sums.push(term, range(place, place + places.step), add)
        for depth, term in enumerate(waiting):
            if id(term) in lent:
                waiting[depth] = room(depth).copy_(term)

    def finish(self) -> torch.Tensor:
        return self._sums.finish(torch.Tensor.add_)


class ComplexAccumulator(Accumulator):
    """Leaves out the elements that are `ABSENT`.

    No complex number could stand for them. torch computes `a + 1 * b`, and that product changes the
    signs of zeros.
    """

    ABSENT = complex(math.nan, -1234)

    def add(self, terms: Sequence[torch.Tensor], places: range) -> None:
        for term, place in zip(terms, places, strict=True):
            self._sums.push(term.clone(), range(place, place + places.step), self._add_present)

    def finish(self) -> torch.Tensor:
        assert self._out is not None
        return self._out.copy_(self._sums.finish(self._add_present))

    def _add_present(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        no_left, no_right = (t.real.isnan() & (t.imag == self.ABSENT.imag) for t in (left, right))
        return left.where(no_right, right.where(no_left, left + right))
