"""Running a model over an epoch in eval mode, and totals that are not rounded until the end."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
import torch

from samerun import _heartbeat
from samerun._errors import show
from samerun._loader.core import LoaderCore
from samerun._loader.loader import Loader, core_of
from samerun._loader.step import MicroBatch, Step
from samerun._samples.global_rng import seed_all
from samerun.torch import _agreement
from samerun.torch._gradients import compiling
from samerun.torch._gradients.idle_ranks import padded_with_spares
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import capture_generators, restore_generators
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import to_device
from samerun.torch._tensors.shards import full_tensor

T = TypeVar("T")
Metrics = Callable[[Any], Mapping[Any, Any]]

_CALL = "Run.evaluate"
_fractions = np.frompyfunc(Fraction, 1, 1)


class _ExactSum:
    """An exact sum of numbers or arrays, so the order of its terms does not matter."""

    def __init__(self, key: object, value: object, rows: int) -> None:
        """`rows` is the size of the batch that gave `value`."""
        if isinstance(value, torch.Tensor):
            value = full_tensor(value.detach()).cpu()
            if value.is_floating_point():
                value = value.double()
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"The function gave {show(value)} for {show(key)}. Return sums: numbers, or "
                "arrays of them. For a result for each row, use samerun.torch.predict."
            )
        self._key, self.shape, self.is_float = key, array.shape, array.dtype.kind == "f"
        self.is_by_row = array.shape[:1] == (rows,)
        """Whether every term so far has had one entry for each row of its batch."""
        # Such an array can still be a sum: counts by class, if there are as many classes as rows
        # (they then add up to `rows`), or a float of shape (1,) from a batch of one row.
        self.may_be_sum = rows == 1 if self.is_float else bool(array.sum() == rows)
        flat = array.reshape(-1)  # A fraction cannot be NaN or infinite, so those are added apart.
        finite = np.isfinite(flat)
        self.not_finite = np.where(finite, 0.0, flat)
        terms = np.where(finite, flat, 0).astype(object)  # Python's integers cannot overflow.
        self.exact = _fractions(terms) if self.is_float else terms

    def add(self, other: _ExactSum) -> None:
        if other.shape != self.shape:
            raise ValueError(
                f"The function gave {show(self._key)} the shapes {self.shape} and {other.shape}. "
                "Sum over the rows, so that every batch gives the same shape."
            )
        self.is_float |= other.is_float
        self.is_by_row &= other.is_by_row
        self.may_be_sum &= other.may_be_sum
        self.exact = self.exact + other.exact
        with np.errstate(invalid="ignore"):
            self.not_finite = self.not_finite + other.not_finite

    def rounded(self) -> object:
        if self.is_float:
            values = (self.exact.astype(np.float64) + self.not_finite).tolist()
        else:
            values = [int(value) for value in self.exact]
        return np.array(values).reshape(self.shape) if self.shape else values[0]


def check_has_totals(loader: LoaderCore) -> None:
    if loader.order.mixture is not None:
        raise ValueError("A Mix is endless, so it has no totals. Evaluate each of its sources.")


def evaluate(layout: Layout, loader: Loader, fn: Metrics) -> dict[object, object]:
    """Return the totals of `fn` over an epoch."""

    def terms_of(batch: object, micro: MicroBatch) -> dict[object, _ExactSum]:
        if not isinstance(sums := fn(batch), Mapping):
            raise TypeError(
                f"The function given to evaluate() returned {show(sums)}. Return a dict of sums, "
                "such as {'correct': hits.sum(), 'rows': len(hits)}. For a result for each row, "
                "use samerun.torch.predict."
            )
        return {key: _ExactSum(key, value, len(micro.ids)) for key, value in sums.items()}

    own: dict[object, _ExactSum] = {}
    steps, topology = core_of(loader).read_epoch_without_padding(), layout.topology
    run_epoch(layout, _CALL, steps, layout.state.device, terms_of, lambda _, t: _merge(own, t))
    totals: dict[object, _ExactSum] = {}
    for theirs in topology.one_per_dp_rank(topology.comm.all_gather(_CALL, own)):
        _merge(totals, theirs)
    if by_row := [key for key, each in totals.items() if each.is_by_row and not each.may_be_sum]:
        warnings.warn(
            f"The function given to evaluate() seems to return a value for each row as "
            f"{', '.join(map(show, by_row))}. Values are added across batches, so unrelated rows "
            "have been added up. Return sums over the rows, such as {'correct': hits.sum()}, or "
            "get each row's value from samerun.torch.predict. If this is a sum that happens to be "
            "as long as a batch, pass another batch size.",
            stacklevel=3,
        )
    return {key: total.rounded() for key, total in totals.items()}


def run_epoch(
    layout: Layout,
    call: str,
    steps: Iterable[Step],
    device: torch.device,
    compute: Callable[[object, MicroBatch], T],
    keep: Callable[[tuple[int, int], T], None],
) -> None:
    """Call `keep((step, index), compute(batch, micro))` for each of this rank's micro-batches.

    That is in eval mode, without gradients and under the micro-batch's seed. The modes and the
    generators end as they were. If one rank fails, all raise.
    """

    def run_steps() -> str | None:
        """For a stream, return a digest of all its raw items."""
        items = None
        for step in steps:
            micro_batches = padded_with_spares(layout, call, step)
            _heartbeat.beat()
            if digest := _agreement.raw_digest(step):
                items = digests.of_value([items, digest])
            for number, micro in enumerate(micro_batches):
                seed_all(micro.seed)
                with compiling.one_kernel_for_each_shape():
                    result = compute(to_device(micro.batch, device), micro)
                if number < len(step.micro_batches):  # The rest only keep FSDP's ranks in step.
                    keep((step.number, micro.index), result)
        return items

    state, generators = layout.state, capture_generators(device)
    modes = [(module, module.training) for module in state.modules().values()]
    try:
        for module in (state.model, *state.extra_modules().values()):
            module.eval()
        with torch.no_grad():
            items_by_rank = layout.run_model(call, run_steps)
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)  # Parents come first, so a child's mode is set last.
        restore_generators(generators, device)
        state.reshard()
    _agreement.require_same_items(items_by_rank, call)


def _merge(totals: dict[object, _ExactSum], more: Mapping[object, _ExactSum]) -> None:
    for key, total in more.items():
        if key in totals:
            totals[key].add(total)
        else:
            totals[key] = total
