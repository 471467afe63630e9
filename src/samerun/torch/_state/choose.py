"""The one place that picks a run's layout."""

from __future__ import annotations

from samerun.torch._comm.topology import Topology
from samerun.torch._state.layout import Layout
from samerun.torch._state.sharded import ShardedLayout
from samerun.torch._state.training_state import TrainingState
from samerun.torch._state.zero1 import Zero1Layout


def choose_layout(state: TrainingState, topology: Topology, shard_optimizer: bool) -> Layout:
    """Return the layout of a state that has passed `_checks.check_sharding`."""
    if state.has_dtensors():
        return ShardedLayout(state, topology)
    if shard_optimizer:
        return Zero1Layout(state, topology)
    return Layout(state, topology)
