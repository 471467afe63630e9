"""Keeping `torch.compile` from making the bits depend on the order in which shapes arrive.

By default torch compiles for the first shape that it sees, and at the second switches to dynamic
shapes. Which shape comes first differs between ranks, and after a resume. So while a `Run` calls
the model, each shape is compiled separately, as with `dynamic=False`.
"""

from __future__ import annotations

import contextlib
import warnings

from samerun._compat.torch import core
from samerun._samples.batches import map_leaves

# torch's default limit of 8 assumes dynamic shapes. Training and evaluation share this limit.
_MAX_SHAPES = 64
# How many steps may recompile for a known shape before static shapes are given up. A few are usual,
# as when the loss function resizes its images to one of ten sizes.
_MAX_REPEATS = 16

_allows_dynamic_shapes = False


def prepare() -> None:
    """Call at the start of each `Run`."""
    global _allows_dynamic_shapes
    _allows_dynamic_shapes = False
    core.allow_compilations(_MAX_SHAPES)


def one_kernel_for_each_shape() -> contextlib.AbstractContextManager[None]:
    if _allows_dynamic_shapes:
        return contextlib.nullcontext()
    return core.static_shapes(_too_many_shapes)


class Recompilations:
    """Notices code that is compiled again and again for batches whose shapes are not new.

    A changing Python number causes this. After `_MAX_REPEATS` steps, dynamic shapes are allowed.
    """

    def __init__(self) -> None:
        self._first_steps: dict[tuple[object, ...], int | None] = {}  # By the batch's shapes.
        self._repeats: set[int | None] = set()

    def note(self, step: int | None, batch: object) -> None:
        """Call when the loss function has compiled something for this micro-batch."""
        global _allows_dynamic_shapes
        shapes: list[object] = []
        map_leaves(lambda leaf: shapes.append(getattr(leaf, "shape", None)), batch)
        if self._first_steps.setdefault(tuple(shapes), step) != step:
            self._repeats.add(step)
        if len(self._repeats) >= _MAX_REPEATS and not _allows_dynamic_shapes:
            _allows_dynamic_shapes = True
            warnings.warn(
                "torch.compile compiles the loss again and again for batches of one shape, most "
                "likely for a Python number that changes, such as the step. From now on it may use "
                "dynamic shapes, so the bits can change with the number of ranks and with a "
                "resume. Pass such numbers as tensors, and pad what you compute from a batch.",
                stacklevel=1,
            )


def _too_many_shapes(limit: int) -> Exception:
    return ValueError(
        f"torch.compile has reached its recompile_limit of {limit} versions of one function. Run "
        "compiles each shape of micro-batch apart, because kernels for dynamic shapes give other "
        "bits on other numbers of ranks. Pad the batches to a few lengths, such as multiples of "
        "64, and pass changing numbers as tensors; or raise that limit. "
        "To give up the same bits instead, compile with dynamic=True."
    )
