"""Keeping ranks in step when a sharded model's passes are collectives themselves.

Under FSDP every rank must run as many passes as the busiest, so an idle one runs a spare
micro-batch and discards the result. And a rank that fails cannot take part in the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from samerun._compat.torch import reset_fsdp
from samerun._loader.step import MicroBatch, Step
from samerun._samples.batches import own_copy
from samerun.torch._comm.topology import Topology
from samerun.torch._state.training_state import TrainingState

T = TypeVar("T")


class _HeardError(Exception):
    """Its cause is another rank's failure, of which every rank knows already."""


def count_passes(topology: Topology, call: str, own: int) -> int:
    """Return the most passes that any rank has next. It is for the work of `together`."""
    try:
        return max(topology.ranks.gather(call, own))
    except Exception as error:
        raise _HeardError from error


def spare_batch(topology: Topology, call: str, step: Step) -> MicroBatch | None:
    """Return a micro-batch for this rank to run when idle, or None if none would wait for it."""
    if topology.dp.size == 1:
        return None
    ranks, own = topology.ranks, next(iter(step.micro_batches), None)
    have = ranks.gather(call, own is not None)
    if any(have) and not all(have):
        lent = ranks.gather(call, own if ranks.rank == have.index(True) else None)
        own = own or lent[have.index(True)]
    return own and replace(own, batch=own_copy(own.batch))  # The loss function may edit its batch.


def together(topology: Topology, state: TrainingState, call: str, work: Callable[[], T]) -> list[T]:
    """Do work that runs the model. Return each data-parallel share's result, or raise on all."""
    ranks = topology.ranks
    if not state.is_sharded:
        return topology.one_for_each_share(ranks.each(call, work))
    try:
        try:
            result = work()
        except _HeardError as heard:
            raise heard.__cause__ or heard from None
        except Exception as error:
            with topology.failing():
                ranks.gather(call, None, error)
            raise
        return topology.one_for_each_share(ranks.gather(call, result))
    except Exception:
        if not ranks.all_have_failed:
            topology.cut_off()  # Some collective lacks a rank, and would hold up the exit.
        reset_fsdp(state.modules().values())
        raise
