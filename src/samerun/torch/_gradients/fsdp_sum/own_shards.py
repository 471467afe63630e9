"""A backward pass under FSDP2 whose gradients are the same on every rank, so none is sent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from samerun._compat.torch.distributed import FsdpParameter, fsdp_modules
from samerun.torch._comm.communicator import Communicator
from samerun.torch._state.layout import Layout
from samerun.torch._tensors.shards import local, sharded_like


@contextmanager
def keeping_own_shards(layout: Layout) -> Iterator[None]:
    """Wrap a pass that is the same on every rank, so that its gradients need no sum.

    Each rank keeps its shard of them. The parameters that the pass uses stay gathered until it
    ends. Those of the model's root group are gathered first, since they may be used outside it.
    """
    parameters = [each for group in layout.fsdp_groups for each in group.parameters]
    drop_gradients(parameters)
    for root in fsdp_modules([layout.state.model]):
        root.unshard()
    with ExitStack() as stack:
        for group in layout.fsdp_groups:
            stack.enter_context(group.after_backward(lambda post_backward: None))
            stack.enter_context(group.never_freed())
        yield
        # A gradient that has reached a shard itself, as through full_tensor(), is set aside.
        direct = [each.sharded.grad for each in parameters]
        for each in parameters:
            each.sharded.grad = None
    for each, gradient in zip(parameters, direct, strict=True):
        if each.unsharded is not None and each.unsharded.grad is not None:
            own = _own_shard(each, layout.topology.shards)
            gradient = own if gradient is None else gradient + own
        each.sharded.grad = gradient
    drop_gradients(parameters)
    layout.state.reshard()


def _own_shard(parameter: FsdpParameter, comm: Communicator) -> torch.Tensor:
    """Return this rank's shard of a gathered parameter's gradient."""
    gradient, shard = parameter.unsharded_gradient(), local(parameter.sharded)
    length = gradient.shape[parameter.axis]
    start = min(comm.rank * -(-length // comm.size), length)
    own = gradient.narrow(parameter.axis, start, shard.shape[parameter.axis])
    return sharded_like(parameter.sharded, torch.empty_like(shard).copy_(own))


def drop_gradients(parameters: Iterable[FsdpParameter]) -> None:
    for parameter in parameters:
        if parameter.unsharded is not None:
            parameter.unsharded.grad = None
