"""Keeping `torch.compile` from making the bits depend on the order in which shapes arrive.

By default it compiles the first shape that it sees, and at the second switches to kernels for any
shape. Ranks see other shapes first, and so does a resumed run. So while a `Run` calls the model,
each shape gets kernels of its own, as with `dynamic=False`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from samerun._compat import torch as compat

# torch's own limit of 8 counts on dynamic shapes. Training and evaluation share this one.
_MOST_SHAPES = 64


def prepare() -> None:
    compat.allow_compilations(_MOST_SHAPES)


def one_kernel_for_each_shape() -> contextlib.AbstractContextManager[None]:
    return compat.static_shapes(_too_many_shapes)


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
        "64, or raise that limit. To give up the same bits instead, compile with dynamic=True."
    )
