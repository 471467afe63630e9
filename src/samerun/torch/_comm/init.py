"""Joining the default process group under any launcher, and picking this rank's device."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import socket
import sys
import time
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from samerun import _network
from samerun._compat.torch.distributed import HashStore
from samerun._errors import show
from samerun._workers import process
from samerun._world import Placement, World, placement
from samerun.torch._comm.address import job_id, store_address
from samerun.torch._comm.handshake import Handshake, Registration, shake_hands

_UNUSED_TAG = 2**31 - 1
_EXIT_PAUSE_S = 0.05
_LONGEST_TIMEOUT_S = 2_000_000  # torch's store counts milliseconds in 32 bits.

_timeout_s: float | None = None
_timeout_of_default_group: timedelta | None = None


def init(*, timeout_s: float | None = None) -> torch.device:
    """Join this job's process group, and return the device that this rank trains on.

    The backend is gloo, with NCCL beside it if there is a GPU, which becomes the current device.
    A group that already exists is used as it is, so calling this again is harmless. A process that
    no launcher started gets no group and opens no port. A group made here is destroyed at exit.
    In a loader's worker process it joins nothing and returns the CPU.

    Args:
        timeout_s: How long a rank waits for the others, to join and in a collective. By default
            that is `SAMERUN_TIMEOUT_S`, or 30 minutes. It holds for the default group and for those
            that samerun makes later, and changes no result.
    """
    global _timeout_s, _timeout_of_default_group
    if timeout_s is not None:
        _timeout_s = _checked_timeout("timeout_s", timeout_s)
    if process.is_worker:
        return torch.device("cpu")
    earlier, timeout = _timeout_of_default_group, group_timeout()
    _timeout_of_default_group = timeout
    if torch.cuda.is_available():
        # cuBLAS is deterministic only with a fixed workspace, and reads this variable at start.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if dist.is_available() and dist.is_initialized():
        assert dist.group.WORLD is not None
        _adopt(dist.group.WORLD, None if timeout == earlier else timeout)
        return _select_device_for_group(dist.group.WORLD)
    place = placement()
    device = _select_device(place)
    if place.launcher is not None:
        _join(place, device, timeout)
    return device


def group_timeout() -> timedelta | None:
    """Return the timeout for a new group, or None for torch's default."""
    seconds = _timeout_s
    if seconds is None and (text := os.environ.get("SAMERUN_TIMEOUT_S")):
        is_number = text.replace(".", "", 1).isdecimal()
        seconds = _checked_timeout("SAMERUN_TIMEOUT_S", float(text) if is_number else text)
    return None if seconds is None else timedelta(seconds=seconds)


def _checked_timeout(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0.001:
        raise ValueError(f"{name}={show(value)} is no duration. Pass seconds above 0, like 7200.")
    return min(value, _LONGEST_TIMEOUT_S)


def _select_device(place: Placement) -> torch.device:
    """Return this rank's device. If it is a GPU, it becomes the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Under Ray, or with no launcher, keep the current device: Ray or the user has set it.
    if place.launcher not in (None, "Ray Train"):
        torch.cuda.set_device(gpu_index(place, torch.cuda.device_count()))
        warn_of_hidden_peers(place, torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _select_device_for_group(group: dist.ProcessGroup) -> torch.device:
    """Return this rank's device when the default `group` was made without samerun."""
    if not torch.cuda.is_available() or "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    if group.bound_device_id is not None:
        torch.cuda.set_device(group.bound_device_id)
    elif torch.cuda.current_device() == 0:
        # Device 0 may be the user's choice or just the default. Prefer the local rank, if known.
        place = None
        with contextlib.suppress(ValueError):
            place = placement()
        if place and place.local_rank is not None and place.world == World.detect():
            return _select_device(place)
    return torch.device("cuda", torch.cuda.current_device())


def gpu_index(place: Placement, visible: int) -> int:
    """Return which of the `visible` GPUs belongs to this rank."""
    # A launcher may show each task only its own GPU. The handshake finds ranks that share one.
    if visible == 1 or (place.local_rank is None and place.world.world_size == 1):
        return 0
    if place.local_rank is None:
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


def _adopt(group: dist.ProcessGroup, timeout: timedelta | None) -> None:
    """Prepare to use an existing process group. A `timeout` replaces the group's timeout."""
    if timeout is not None and hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    elif timeout is not None:
        warnings.warn(
            f"The process group exists already, and torch {torch.__version__} cannot change its "
            "timeout. Pass timeout_s to the first init(), or timeout= to init_process_group.",
            stacklevel=3,
        )
    # If the group has only NCCL, `Run` will add a gloo group, which needs a network interface.
    master = os.environ.get("MASTER_ADDR", "localhost")
    has_gloo = "gloo" in dist.get_backend_config()
    if has_gloo or _network.Endpoint(master, 0).is_loopback or _gloo_can_choose():
        return
    address = _network.resolve(master)
    if address is None or _network.is_loopback(address):
        interface = _network.main_interface()
    else:
        interface = _network.interface_for("", [address])
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _gloo_can_choose() -> bool:
    """Return whether gloo finds a network interface that other hosts reach, without help."""
    return bool(os.environ.get("GLOO_SOCKET_IFNAME")) or _network.has_reachable_name()


def _join(place: Placement, device: torch.device, timeout: timedelta | None) -> None:
    rank, world_size = place.world.rank, place.world.world_size
    on_gpu = device.type == "cuda"
    if world_size == 1:
        handshake = Handshake(HashStore(), on_one_host=True)
    else:
        address = store_address(place)
        is_local = address.is_loopback or place.local_size == world_size
        gpu = None  # A name that two ranks share only if they use the same GPU.
        if on_gpu:
            gpu = f"{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"
        me = Registration(rank, world_size, is_local, gpu)
        timeout_s = timeout.total_seconds() if timeout else None
        handshake = shake_hands(address, me, timeout_s, job_id(place))
    if handshake.on_one_host:
        # These stay set, so that groups made later, a mesh's for example, keep to loopback too.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if on_gpu:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif handshake.route and not _gloo_can_choose():
        own, other = handshake.route
        if interface := _network.interface_for(own, [other]):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    # Import this before the group exists. Any optimizer imports it, and its default arguments would
    # keep the group alive past `_leave`. Gloo's threads then abort the process during exit.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
        store=handshake.store,
        rank=rank,
        world_size=world_size,
        timeout=timeout,
    )
    assert dist.group.WORLD is not None
    atexit.register(_leave, weakref.ref(dist.group.WORLD), os.getpid())
    # Rank 0 may host the store. It must not run ahead and exit while others still connect.
    dist.all_reduce(torch.zeros(1, device="cpu"))


def _leave(made: weakref.ref[dist.ProcessGroup], pid: int) -> None:
    """Destroy the group, unless this is a forked child or the user has replaced it."""
    group = made()
    if os.getpid() != pid or group is None or group is not dist.group.WORLD:
        return
    # After an uncaught exception, destroying the group would wait for what is in flight.
    if hasattr(sys, "last_value"):
        abandon_collectives(group)
    dist.destroy_process_group()
    # A mesh keeps gloo's threads alive. One may still need the GIL to free the tensors of the
    # script's last collective, and would abort the process if Python were already shutting down.
    time.sleep(_EXIT_PAUSE_S)


def abandon_collectives(group: dist.ProcessGroup) -> None:
    """Make the group's pending collectives fail, on this rank and on the others."""
    group.abort()
    # abort() stops NCCL only. Gloo drops all its connections when a wait times out.
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                never_sent = group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG)
                never_sent.wait(timedelta(milliseconds=1))
