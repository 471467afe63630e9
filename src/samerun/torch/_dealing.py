"""How many consecutive micro-batches a rank adds alone before it sends their sum.

Under `summation="pairwise"` that changes no bits. Each doubling halves the traffic, and keeps one
more partial sum, which is as large as the unsharded gradients. So blocks are as large as a cap on
that memory allows.
"""

from __future__ import annotations

import os
import socket

import torch

from samerun._compat.torch.core import gradient_dtype, local
from samerun._errors import check_choice
from samerun._order.schedule import Dealing
from samerun._storage.sizes import parse_size
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.summation import SUMMATIONS
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import parameters_of

_CALL, _VARIABLE = "Run()", "SAMERUN_SUM_MEMORY"
_DEFAULT_SHARE = 1 / 8  # Of a device's memory.
_MOST_DOUBLINGS = 30


def check_summation(summation: str, per_round: int) -> None:
    check_choice("summation", summation, tuple(SUMMATIONS))
    if summation != "ordered" and per_round > 1:
        raise ValueError(
            f"summation={summation!r} and the loader's micro_batches_per_round={per_round} "
            "are two orders for one sum. Leave out micro_batches_per_round: the pairwise sum "
            "chooses its own rounds from the ranks at hand."
        )


def choose_dealing(
    layout: Layout, summation: str, per_round: int, spare: int | None = None
) -> Dealing:
    """All ranks call it, and get the same answer. `spare` is a memory plan's cap."""
    if summation != "pairwise":
        return Dealing(per_round)
    comm = layout.topology.comm
    in_host = share_of_host(comm, _CALL)
    doublings = min(comm.on_all(_CALL, lambda: _doublings(layout, in_host, spare)))
    if layout.topology.dp.size == 1:  # It sends nothing, and autograd adds a pair at no cost.
        doublings = 0 if layout.fsdp_groups else 1
    return Dealing(1 << doublings, is_pairwise=True)


def share_of_host(comm: Communicator, call: str) -> int:
    """Return this host's memory, divided among its ranks. All ranks call it."""
    host = socket.gethostname()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory // comm.all_gather(call, host).count(host)


def _doublings(layout: Layout, in_host: int, spare: int | None) -> int:
    """Return how many partial sums fit. Outside FSDP, the first lies in the buckets for free."""
    state, ranks = layout.state, layout.topology.shards.size
    shard_sizes = {id(p.sharded): p.shard_size for g in layout.fsdp_groups for p in g.parameters}
    # The script may unfreeze what an optimizer holds.
    held = {id(p) for _, optimizer in state.optimizers() for p in parameters_of(optimizer)}
    plain = sharded = 0
    for parameter in state.parameters().values():
        if parameter.requires_grad or id(parameter) in held:
            itemsize = gradient_dtype(parameter).itemsize
            if id(parameter) in shard_sizes:
                sharded += shard_sizes[id(parameter)] * ranks * itemsize
            else:
                plain += local(parameter).numel() * itemsize
    cap = _cap(state.device, in_host)
    cap = cap if spare is None else min(cap, spare)
    return min((cap + plain) // max(1, plain + sharded), _MOST_DOUBLINGS)


def _cap(device: torch.device, in_host: int) -> int:
    if text := os.environ.get(_VARIABLE):
        return parse_size(_VARIABLE, text)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = in_host
    return int(memory * _DEFAULT_SHARE)
