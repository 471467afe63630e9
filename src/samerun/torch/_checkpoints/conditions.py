"""What the bits depend on besides the run itself, and how they are pinned."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from typing import Any

import torch

from samerun._compat import torch as compat
from samerun._loader.loader import Loader

_USUALLY_ONE = ("tensor_parallel_size", "micro_batches_per_round")  # and then not recorded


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


def current(
    device: torch.device, threads: int, loader: Loader, tp_size: int, objects: Iterable[object]
) -> dict[str, Any]:
    """`objects` are the model and the extras as the user passed them, compiled or not."""
    roots = [each for each in objects if isinstance(each, torch.nn.Module)]
    counts = zip(_USUALLY_ONE, (tp_size, loader._schedule.per_round), strict=True)
    return {
        "device": _kind_of(device),
        "torch": str(torch.__version__),
        "threads": threads,
        "micro_batch_size": loader._schedule.micro_batch_size,
        **{name: count for name, count in counts if count > 1},
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,  # type: ignore[no-untyped-call]
        "compiled": any(compat.is_compiled(each) for root in roots for each in root.modules()),
        **switches(),
    }


def switches() -> dict[str, Any]:
    """Return the conditions that a script can also set after it has made its `Run`."""
    reduced = [
        f"{kind} in {op}" for op, kind in compat.float32_precisions().items() if kind != "ieee"
    ]
    return {
        "tf32": ", ".join(reduced) or "off",
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }


def changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    old, new = (dict.fromkeys(_USUALLY_ONE, 1) | each for each in (old, new))
    return {name: [old[name], new[name]] for name in new if old.get(name, new[name]) != new[name]}


def _kind_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return device.type
