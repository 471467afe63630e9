"""Capturing each parameter's gradient with a hook, as soon as autograd has finished it.

The hooks refuse what has no ordered sum, on one rank just as on several. They stay on the model
while their reducer lives, and do nothing outside its rounds.
"""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle

from samerun._compat.torch.core import gradient_dtype
from samerun.torch._tensors.shards import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


class HookedReducer(ABC):
    """The base of each `Reducer` for parameters that FSDP does not manage. It serves many steps."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._names, self._trained = list(parameters), list(parameters.values())
        self._signature = _signature(self._trained)
        self._senders = 0  # Outside a round there are none.
        self._is_real = self._is_last = False
        self._arrived: set[int] = set()  # In this pass.
        self.present = 0
        handles = []
        for index, parameter in enumerate(self._trained):
            # A weak reference, so that the model does not keep the reducer's memory alive.
            hook = functools.partial(_call_reducer, weakref.ref(self), index)
            handles.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            if is_dtensor(parameter):
                redistribute = functools.partial(_redistribute, parameter.placements)
                handles.append(parameter.register_hook(redistribute))  # type: ignore[no-untyped-call]
        weakref.finalize(self, _remove_hooks, handles)

    def fits(self, parameters: Mapping[str, torch.Tensor]) -> bool:
        """Say whether these are still its parameters, which freezing or a cast would change."""
        return _signature(parameters.values()) == self._signature

    def start_step(self) -> None:
        self.present = 0

    @contextmanager
    def round(self, senders: int) -> Iterator[None]:
        self._senders = senders
        try:
            yield
        finally:
            self._senders = 0
        self._end_round(senders)

    def start_pass(self, *, is_real: bool, is_last: bool) -> None:
        self._is_real, self._is_last, self._arrived = is_real, is_last, set()

    def on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if not self._senders or gradient is None:
            return
        self._check(index, parameter, gradient)
        self._arrived.add(index)
        if self._is_real:
            self.present |= 1 << index
            self._take(index, parameter, gradient)
        else:
            parameter.grad = None

    @abstractmethod
    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Take in the `.grad` of a parameter after a real pass."""

    @abstractmethod
    def _end_round(self, senders: int) -> None: ...

    @abstractmethod
    def finish_step(self, present: int) -> None: ...

    def _check(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        name = self._names[index]
        if index in self._arrived:
            raise second_gradient_error(name)
        if gradient.layout != torch.strided:
            raise ValueError(
                f"The parameter {name!r} has a sparse gradient, whose sum has no fixed order. "
                "Make it dense: pass sparse=False to the embedding."
            )
        if gradient.dtype != gradient_dtype(parameter):
            raise ValueError(
                f"The parameter {name!r} is {parameter.dtype} but its gradient is "
                f"{gradient.dtype}. Set its grad_dtype to that type."
            )


def second_gradient_error(name: str) -> ValueError:
    return ValueError(
        f"The parameter {name!r} received a gradient twice in one micro-batch, so its sum "
        "cannot be ordered. Pass use_reentrant=False to activation checkpointing, and do "
        "not call backward() inside the loss function."
    )


def _redistribute(placements: tuple[Placement, ...], gradient: DTensor) -> DTensor:
    """Finish a sum across tensor-parallel peers in each micro-batch, and not once for several."""
    if gradient.placements == placements:
        return gradient
    return gradient.redistribute(placements=placements)


def _call_reducer(weak: weakref.ref[HookedReducer], index: int, parameter: torch.Tensor) -> None:
    if (reducer := weak()) is not None:
        reducer.on_gradient(index, parameter)


def _remove_hooks(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _signature(parameters: Iterable[torch.Tensor]) -> list[object]:
    return [(id(p), p.shape, p.stride(), p.dtype, gradient_dtype(p), p.device) for p in parameters]
