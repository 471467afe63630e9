"""Keeping ranks in step under FSDP, where every pass of the model runs collectives.

Each rank must run as many passes as the busiest rank. So an idle rank runs a *spare*: a copy of its
first micro-batch, or of one that another rank sends it. The result is discarded.
"""

from __future__ import annotations

from dataclasses import replace

from samerun._loader.step import MicroBatch, Step
from samerun._samples.batches import copy_sample
from samerun.torch._state.layout import Layout, ReportedError


def spare_micro_batch(layout: Layout, call: str, step: Step) -> MicroBatch | None:
    """Return the micro-batch that this rank runs when idle, or None if it needs no spare."""
    if not layout.fsdp_groups or layout.topology.dp.size == 1:
        return None
    comm, spare = layout.topology.comm, next(iter(step.micro_batches), None)
    has_one = comm.all_gather(call, spare is not None)
    if any(has_one) and not all(has_one):
        lender = has_one.index(True)
        lent = comm.all_gather(call, spare if comm.rank == lender else None)[lender]
        spare = spare or lent
    return None if spare is None else fresh_copy(spare)


def fresh_copy(micro: MicroBatch) -> MicroBatch:
    """Copy a micro-batch that will be used again, since the user's function may edit it."""
    return replace(micro, batch=copy_sample(micro.batch))


def padded_with_spares(layout: Layout, call: str, step: Step) -> list[MicroBatch]:
    """Add spares to a step's micro-batches until all ranks have as many. Call it in `run_model`."""
    own = step.micro_batches
    if not layout.fsdp_groups:
        return own
    try:
        most = max(layout.topology.comm.all_gather(call, len(own)))
    except Exception as error:
        raise ReportedError from error
    if (spare := spare_micro_batch(layout, call, step)) is None:
        return own
    return own + [fresh_copy(spare) for _ in range(most - len(own))]
