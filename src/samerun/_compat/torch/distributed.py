"""Private names of `torch.distributed`: its stores, collectives and checkpoint writer."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from samerun._compat import TORCH

if TYPE_CHECKING:  # torch.distributed has these too, but type checkers cannot see them there.
    from torch._C._distributed_c10d import HashStore as HashStore
    from torch._C._distributed_c10d import PrefixStore as PrefixStore
    from torch._C._distributed_c10d import Store as Store
    from torch._C._distributed_c10d import TCPStore as TCPStore
    from torch._C._distributed_c10d import Work as Work
elif dist.is_available():
    from torch.distributed import HashStore, PrefixStore, Store, TCPStore, Work  # noqa: F401


def start_all_gather(
    full: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup | None
) -> Work:
    """Since 2.13 the collective has a new name, and the old one warns."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    work: Work = gather(full, shard, group, async_op=True)
    return work


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def collective_counters(group: Any) -> list[Callable[[], int]]:
    """Return, for each of a group's backends, a function that counts its collectives so far."""
    counters = []
    for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
        with contextlib.suppress(AttributeError, RuntimeError):  # Only gloo and NCCL must count.
            backend._get_sequence_number_for_group()
            counters.append(backend._get_sequence_number_for_group)
    return counters


def check_checkpoints() -> None:
    """Refuse a release in which the first checkpoint would fail. The imports take some time."""
    names = (
        "default_planner:create_default_global_save_plan",
        "planner_helpers:create_read_items_for_chunk_list",
        "planner:TensorWriteData",
        "planner:WriteItemType.SHARD",
        "metadata:TensorProperties",
        "filesystem:FileSystemWriter.write_data",
        "filesystem:FileSystemReader.read_data",
    )
    TORCH.require("Run's checkpoint", *(f"torch.distributed.checkpoint.{name}" for name in names))


@functools.cache
def quiet_checkpoint_writer() -> None:
    """Trigger and hide a once-only deprecation warning, which the writer causes before 2.13.

    Call it first on the main thread: warning filters are not safe to change on another.
    """
    if not TORCH.is_at_least("2.13"):
        with warnings.catch_warnings(action="ignore"):
            torch.empty(0, device="cpu").storage().size()  # type: ignore[no-untyped-call]
