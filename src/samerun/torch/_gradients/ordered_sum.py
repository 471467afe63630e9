"""Adding the micro-batches' gradients in their own order, whichever ranks computed them.

In each round, W ranks compute W consecutive micro-batches. Hooks move each gradient into its bucket
as autograd finishes it, and complete buckets leave at once, in a fixed order. Nobody waits for a
bucket until the next round needs it again, so the exchange overlaps both passes. One rank is the
plain loop itself, and its hooks only refuse what several ranks would.

With several micro-batches a round, each rank adds its own first, and those sums take their place.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from samerun._compat.torch import gradient_dtype
from samerun.torch._comm.communicator import Ranks
from samerun.torch._gradients import buckets
from samerun.torch._tensors.shards import is_split, local


class OrderedSum:
    """Sums the gradients of a fixed set of parameters, step after step."""

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        ranks: Ranks,
        per_round: int,
        *,
        send_eagerly: Callable[..., None] | None,
    ) -> None:
        """A complete bucket leaves through `send_eagerly(function, *arguments)`.

        Without that, buckets leave when a round ends, clear of the model's own collectives.
        """
        self._per_round, self._send_eagerly = per_round, send_eagerly
        self._names, self._parameters = list(parameters), list(parameters.values())
        self._form = _form(self._parameters)
        self._buckets = buckets.plan(self._parameters, ranks) if ranks.size > 1 else []
        self._places = {
            id(parameter): (bucket, slot)
            for bucket in self._buckets
            for slot, parameter in enumerate(bucket.parameters)
        }
        self._senders = 0  # outside a round, the hooks do nothing
        self._sent = 0
        self._is_real = self._may_send = False
        self._arrived: set[int] = set()
        self._started: set[int] = set()  # the parameters whose `grad` is being added to
        self._memories: set[int] = set()
        self.present = 0
        """Bit i is set if this rank has seen a gradient of parameter i in this step."""
        # The model must not keep the buckets alive, so its hooks hold them weakly.
        handles = [
            parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                functools.partial(_hook, weakref.ref(self), index)
            )
            for index, parameter in enumerate(self._parameters)
        ]
        handles += [
            parameter.register_hook(functools.partial(_as_placed, parameter.placements))  # type: ignore[attr-defined,no-untyped-call]
            for parameter in self._parameters
            if is_split(parameter)
        ]
        weakref.finalize(self, _remove, handles)

    def fits(self, parameters: Mapping[str, torch.Tensor]) -> bool:
        """Say whether these are still the parameters, which freezing or a cast would change."""
        return _form(parameters.values()) == self._form

    def start_step(self) -> None:
        """Begin a sum. The parameters must have no gradients."""
        self.present = 0
        self._started.clear()
        self._memories.clear()
        for bucket in self._buckets:
            bucket.start_step()

    @contextmanager
    def round(self, senders: int) -> Iterator[None]:
        """Collect one round's gradients, if this is one of the first `senders` ranks."""
        self._senders, self._sent = senders, 0
        for bucket in self._buckets:
            bucket.start_round()
        earlier = self._set_aside() if self._per_round > 1 and not self._buckets else {}
        try:
            yield
        finally:
            self._senders = 0
        for bucket in self._buckets[self._sent :]:
            bucket.send(senders)
        for index, total in earlier.items():
            if (parameter := self._parameters[index]).grad is not None:
                local(total).add_(local(parameter.grad))
            parameter.grad = total

    def start_pass(self, *, is_real: bool, is_last: bool) -> None:
        """Expect a micro-batch. One that is not real is only run to keep step with other ranks."""
        self._is_real, self._may_send, self._arrived = is_real, is_last, set()
        for bucket in self._buckets:
            bucket.start_pass()

    def _set_aside(self) -> dict[int, torch.Tensor]:
        totals = {i: p.grad for i, p in enumerate(self._parameters) if p.grad is not None}
        for index in totals:
            self._parameters[index].grad = None
        self._started.clear()
        return totals

    def finish_step(self, present: int) -> None:
        """Give each parameter in `present` its sum. The others have no gradient."""
        for bucket in self._buckets if present else ():
            bucket.start_gathering()
        sums = {
            id(parameter): total
            for bucket in self._buckets
            for parameter, total in zip(bucket.parameters, bucket.take_sums(), strict=True)
        }
        for index, parameter in enumerate(self._parameters):
            wanted = present >> index & 1
            if sums or not wanted:
                parameter.grad = sums[id(parameter)] if wanted else None

    def _take(self, index: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if not self._senders or gradient is None:
            return
        self._check(index, parameter, gradient)
        self._arrived.add(index)
        if not self._is_real:
            parameter.grad = None
            return
        self.present |= 1 << index
        if not self._buckets:
            if index not in self._started:
                self._started.add(index)
                self._give_own_memory(parameter, gradient)
            return
        bucket, slot = self._places[id(parameter)]
        bucket.put(slot, local(gradient).detach())
        parameter.grad = None
        while self._may_send and self._send_eagerly and self._sent < len(self._buckets):
            if not self._buckets[self._sent].is_complete:
                break
            self._send_eagerly(self._buckets[self._sent].send, self._senders)
            self._sent += 1

    def _give_own_memory(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Make one rank's gradients as separate and as aligned as those that come out of buckets.

        Autograd can hand two parameters views of one tensor, and then adds to both at once.
        """
        part = local(gradient)
        memory = part.untyped_storage().data_ptr()
        if part.storage_offset() or memory in self._memories:
            parameter.grad = gradient.clone()
        self._memories.add(memory)

    def _check(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        name = self._names[index]
        if index in self._arrived:
            raise twice_error(name)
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


def twice_error(name: str) -> ValueError:
    return ValueError(
        f"The parameter {name!r} received a gradient twice in one micro-batch, so its sum "
        "cannot be ordered. Pass use_reentrant=False to activation checkpointing, and do "
        "not call backward() inside the loss function."
    )


def _as_placed(placements: Any, gradient: Any) -> Any:
    """Finish a sum across tensor-parallel peers in each micro-batch, and not once for several."""
    if gradient.placements == placements:
        return gradient
    return gradient.redistribute(placements=placements)


def _hook(owner: weakref.ref[OrderedSum], index: int, parameter: torch.Tensor) -> None:
    if (ordered_sum := owner()) is not None:
        ordered_sum._take(index, parameter)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _form(parameters: Iterable[torch.Tensor]) -> list[object]:
    return [(id(p), p.shape, p.stride(), p.dtype, gradient_dtype(p), p.device) for p in parameters]
