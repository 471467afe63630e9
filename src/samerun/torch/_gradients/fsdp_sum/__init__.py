"""Summing the gradients of parameters under FSDP2.

- `reducer`: taking the gradients from FSDP, and sending each rank of the replica its shard.
- `shard_sums`: adding the shards, across replicas too under hybrid sharding.
- `own_shards`: a pass that is the same on every rank, and needs no sum.
"""

from samerun.torch._gradients.fsdp_sum.own_shards import keeping_own_shards
from samerun.torch._gradients.fsdp_sum.reducer import FsdpReducer

__all__ = ["FsdpReducer", "keeping_own_shards"]
