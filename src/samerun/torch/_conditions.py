"""What the bits depend on besides the run itself, and how they are pinned."""

from __future__ import annotations

import platform
from typing import Any

import torch


def pin(device: torch.device, threads: int) -> None:
    """Make this process's kernels repeat their results."""
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = False  # It picks kernels by timing them.
    # One CPU thread has nothing to race with.
    if (device.type != "cpu" or threads > 1) and not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def current(device: torch.device, threads: int, micro_batch_size: int | None) -> dict[str, Any]:
    return {
        "device": _kind_of(device),
        "torch": str(torch.__version__),
        "threads": threads,
        "micro_batch_size": micro_batch_size,
    }


def changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [old[name], new[name]] for name in new if old.get(name, new[name]) != new[name]}


def _kind_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return device.type
