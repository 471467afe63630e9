"""Picking the device that this rank trains on: a GPU of its own, or else the CPU."""

from __future__ import annotations

import os
import socket
import warnings

import torch
import torch.distributed as dist

from samerun._world import Placement, World, placement


def take_device(place: Placement) -> torch.device:
    """Return this rank's device. If it is a GPU, it becomes the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Under Ray, and with no launcher, the choice is already made: it is the current device.
    if place.launcher not in (None, "Ray Train"):
        torch.cuda.set_device(gpu_index(place, torch.cuda.device_count()))
        warn_of_hidden_peers(place, torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def take_device_in(group: dist.ProcessGroup) -> torch.device:
    """Return this rank's device when the default `group` was made without samerun."""
    if not torch.cuda.is_available() or "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    if group.bound_device_id is not None:
        torch.cuda.set_device(group.bound_device_id)
    elif torch.cuda.current_device() == 0:
        # Device 0 may be the user's choice or only the default. A local rank settles it.
        try:
            place = placement()
        except ValueError:
            pass
        else:
            if place.local_rank is not None and place.world == World.detect():
                return take_device(place)
    return torch.device("cuda", torch.cuda.current_device())


def gpu_index(place: Placement, visible: int) -> int:
    """Return which of the `visible` GPUs belongs to this rank."""
    # A launcher may show each task only its own GPU. The handshake finds ranks that share one.
    if visible == 1:
        return 0
    if place.local_rank is None:
        if place.world.world_size == 1:
            return 0
        raise ValueError(
            f"Rank {place.world.rank} sees {visible} GPUs, and nothing says which is its own. "
            "Set LOCAL_RANK, or show it one GPU with CUDA_VISIBLE_DEVICES."
        )
    local_size = place.local_size or place.local_rank + 1
    if local_size > visible:
        raise ValueError(
            f"This host runs {local_size} ranks or more, but they see only {visible} GPUs. Start "
            f"at most {visible} ranks a host, or set CUDA_VISIBLE_DEVICES='' to train on the CPU."
        )
    return place.local_rank


def warn_of_hidden_peers(place: Placement, visible: int) -> None:
    """Warn once a node, from its second rank, if Slurm hides the tasks' GPUs from each other."""
    is_per_task = "SLURM_GPUS_PER_TASK" in os.environ
    is_per_task |= "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    is_second = place.launcher == "Slurm" and place.local_rank == 1
    if is_per_task and is_second and visible == 1 and not os.environ.get("NCCL_P2P_DISABLE"):
        warnings.warn(
            "Slurm shows each task only its own GPU, so NCCL cannot reach the others on this node "
            "directly, and may fail with 'invalid device ordinal'. Pass srun --gpus-per-node in "
            "place of --gpus-per-task, or add --gpu-bind=none.",
            stacklevel=1,
        )


def gpu_name(device: torch.device) -> str | None:
    """Return a name that is equal for two ranks only if they use the same GPU."""
    if device.type != "cuda":
        return None
    return f"{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"
