"""Totals over a data set, with every sample counted once and no rounding until the end."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from samerun import _heartbeat
from samerun._compat.torch import fsdp_modules
from samerun._errors import show
from samerun._loader.loader import Loader
from samerun._loader.step import MicroBatch, Step
from samerun._samples.batches import own_copy
from samerun._samples.global_rng import seed_all
from samerun.torch import _agreement
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients import compiling
from samerun.torch._gradients.backward import to_device
from samerun.torch._gradients.idle_ranks import count_passes, spare_batch, together
from samerun.torch._state.training_state import (
    TrainingState,
    capture_generators,
    restore_generators,
)
from samerun.torch._tensors import digests
from samerun.torch._tensors.shards import whole

Metrics = Callable[[Any], Mapping[Any, Any]]

_CALL = "Run.evaluate"
_fractions = np.frompyfunc(Fraction, 1, 1)


class _Total:
    """An exact sum of numbers or arrays, so the order of its terms does not matter."""

    def __init__(self, key: Any, value: Any, rows: int) -> None:
        """`rows` is the size of the batch that gave `value`."""
        if isinstance(value, torch.Tensor):
            value = whole(value.detach()).cpu()
            value = value.double() if value.is_floating_point() else value
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"The function gave {show(value)} for {show(key)}. Return sums: numbers, or "
                "arrays of them."
            )
        self._key, self._shape, self._is_float = key, array.shape, array.dtype.kind == "f"
        self.is_by_row = array.shape[:1] == (rows,)
        """Whether every term so far has had one entry for each row of its batch."""
        # Counts by class are whole and add up to the rows, and classes may be as many as rows.
        # A sum over one row has the shape of that row's value, but is seldom a class's number.
        self.may_be_sum = rows == 1 if self._is_float else bool(array.sum() == rows)
        flat = array.reshape(-1)
        finite = np.isfinite(flat)
        self._not_finite = np.where(finite, 0.0, flat)
        self._exact = _fractions(np.where(finite, flat, 0).astype(object))

    def add(self, other: _Total) -> None:
        if other._shape != self._shape:
            raise ValueError(
                f"The function gave {show(self._key)} the shapes {self._shape} and {other._shape}. "
                "Sum over the rows, so that every batch gives the same shape."
            )
        self._is_float |= other._is_float
        self.is_by_row &= other.is_by_row
        self.may_be_sum &= other.may_be_sum
        self._exact = self._exact + other._exact
        with np.errstate(invalid="ignore"):
            self._not_finite = self._not_finite + other._not_finite

    def result(self) -> Any:
        if self._is_float:
            values = (self._exact.astype(np.float64) + self._not_finite).tolist()
        else:
            values = [int(value) for value in self._exact]
        return np.array(values).reshape(self._shape) if self._shape else values[0]


def evaluate(
    state: TrainingState, topology: Topology, loader: Loader, fn: Metrics
) -> dict[Any, Any]:
    """Return the totals of `fn` over an epoch, and leave modes and generators as they were."""
    device, generators = state.device, capture_generators(state.device)
    modes = [(module, module.training) for module in state.modules().values()]
    steps = ((step, step.micro_batches) for step in loader._read_epoch_without_filler())
    if fsdp_modules(state.modules().values()):
        steps = (_in_lockstep(topology, step) for step, _ in steps)
    try:
        for module in (state.model, *state.extras.values()):
            if isinstance(module, torch.nn.Module):
                module.eval()
        with torch.no_grad():
            by_rank = together(topology, state, _CALL, lambda: _own_totals(steps, fn, device))
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)  # Parents come first, so each child has the last word.
        restore_generators(generators, device)
        state.parameters()  # Frees those that FSDP has gathered.
    totals: dict[Any, _Total] = {}
    _agreement.require_same_items([items for _, items in by_rank], _CALL)
    for theirs, _ in by_rank:
        _merge(totals, theirs)
    if by_row := [key for key, each in totals.items() if each.is_by_row and not each.may_be_sum]:
        warnings.warn(
            f"The function given to evaluate() seems to return a value for each row as "
            f"{', '.join(map(show, by_row))}. Values are added across batches, so unrelated rows "
            "have been added up. Return sums over the rows, such as {'correct': hits.sum()}. If "
            "this is a sum that happens to be as long as a batch, pass another batch size.",
            stacklevel=3,
        )
    return {key: total.result() for key, total in totals.items()}


def _in_lockstep(topology: Topology, step: Step) -> tuple[Step, list[MicroBatch]]:
    """Add spare micro-batches, until this rank has as many as any other."""
    most = count_passes(topology, _CALL, len(step.micro_batches))
    spare, lacking = spare_batch(topology, _CALL, step), most - len(step.micro_batches)
    spares = [replace(spare, batch=own_copy(spare.batch)) for _ in range(lacking) if spare]
    return step, step.micro_batches + spares


def _own_totals(
    steps: Iterable[tuple[Step, list[MicroBatch]]], fn: Metrics, device: torch.device
) -> tuple[dict[Any, _Total], str | None]:
    """Return this rank's totals, and for a stream a digest of all its raw items."""
    totals: dict[Any, _Total] = {}
    items = None
    for step, micro_batches in steps:
        _heartbeat.beat()
        if digest := _agreement.raw_digest(step):
            items = digests.of_value([items, digest])
        for number, micro in enumerate(micro_batches):
            seed_all(micro.seed)
            with compiling.one_kernel_for_each_shape():
                sums = fn(to_device(micro.batch, device))
            if not isinstance(sums, Mapping):
                raise TypeError(
                    f"The function given to evaluate() returned {show(sums)}. Return a dict of "
                    "sums, such as {'correct': hits.sum(), 'rows': len(hits)}."
                )
            terms = {key: _Total(key, value, len(micro.ids)) for key, value in sums.items()}
            if number < len(step.micro_batches):
                _merge(totals, terms)
    return totals, items


def _merge(totals: dict[Any, _Total], more: Mapping[Any, _Total]) -> None:
    for key, total in more.items():
        if key in totals:
            totals[key].add(total)
        else:
            totals[key] = total
