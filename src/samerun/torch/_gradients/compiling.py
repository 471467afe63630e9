"""Keeping `torch.compile` from making the bits depend on the order in which shapes arrive.

By default it compiles the first shape that it sees, and at the second switches to kernels for any
shape. Ranks see other shapes first, and so does a resumed run. So while a `Run` calls the model,
each shape gets kernels of its own, as with `dynamic=False`.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from samerun._compat import torch as compat
from samerun._samples.batches import map_leaves

# torch's own limit of 8 counts on dynamic shapes. Training and evaluation share this one.
_MOST_SHAPES = 64
_MOST_REPEATS = (
    16  # steps. Some are usual, as when the loss resizes its images to one of ten sizes.
)

_has_given_up = False


def prepare() -> None:
    global _has_given_up
    _has_given_up = False
    compat.allow_compilations(_MOST_SHAPES)


def one_kernel_for_each_shape() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if _has_given_up else compat.static_shapes(_too_many_shapes)


class Recompilations:
    """Notices code that is compiled again and again for batches whose shapes are not new.

    The switch that keeps shapes apart also makes a constant of every Python number.
    """

    def __init__(self) -> None:
        self._first_steps: dict[tuple[object, ...], int | None] = {}
        self._repeats: set[int | None] = set()

    def note(self, step: int | None, batch: Any) -> None:
        """Call when this micro-batch has been compiled for."""
        global _has_given_up
        shapes: list[object] = []
        map_leaves(lambda leaf: shapes.append(getattr(leaf, "shape", None)), batch)
        if self._first_steps.setdefault(tuple(shapes), step) != step:
            self._repeats.add(step)
        if len(self._repeats) >= _MOST_REPEATS and not _has_given_up:
            _has_given_up = True
            warnings.warn(
                "torch.compile compiles the loss again and again for batches of one shape, most "
                "likely for a Python number that changes, such as the step. From now on it may use "
                "dynamic shapes, so the bits can change with the number of ranks and with a "
                "resume. Pass such numbers as tensors, and pad what you compute from a batch.",
                stacklevel=1,
            )


def compiled_nodes(loss: torch.Tensor) -> Iterator[Any]:
    """Yield the parts of a loss's autograd graph that `torch.compile` has made."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if compat.is_compiled_node(node):
                yield node


def _too_many_shapes(limit: int) -> Exception:
    return ValueError(
        f"torch.compile has reached its recompile_limit of {limit} versions of one function. Run "
        "compiles each shape of micro-batch apart, because kernels for dynamic shapes give other "
        "bits on other numbers of ranks. Pad the batches to a few lengths, such as multiples of "
        "64, and pass changing numbers as tensors; or raise that limit. "
        "To give up the same bits instead, compile with dynamic=True."
    )
