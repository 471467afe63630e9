"""How fast a machine computes and moves bytes. That only decides among the plans that fit."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from samerun._errors import show
from samerun._storage.sizes import parse_size
from samerun.torch._checkpoints.conditions import pinned
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.exchange import Exchange
from samerun.torch._tensors import mapped


class Bandwidths(NamedTuple):
    """Each is in bytes a second, but `compute`. The defaults are for what cannot be measured."""

    compute: float = 1e11  # Operations a second in a matrix product.
    memory: float = 1e10  # Read and written on the device.
    pages: float = 2e9  # New memory from the operating system.
    network: float = 1e9  # Sent by each rank, while all do.
    host: float = 1e10  # Between the device and host memory.
    disk: float = 5e8  # Of a mapped file, read and written back.


def checked(given: Mapping[str, object] | None) -> dict[str, float]:
    if not isinstance(given, Mapping | None) or set(given or ()) - set(Bandwidths._fields):
        raise ValueError(
            f"bandwidths={show(given)} is not a dict with some of the keys "
            f"{', '.join(Bandwidths._fields)}. Pass one like {{'network': '25GB'}}."
        )
    rates = {}
    for key, value in (given or {}).items():
        name = f"bandwidths[{key!r}]"
        rate = parse_size(name, value.removesuffix("/s")) if isinstance(value, str) else value
        if not isinstance(rate, int | float) or not 0 < rate < math.inf:
            raise ValueError(f"{name}={show(value)} is no rate. Pass bytes a second, like '25GB'.")
        rates[key] = float(rate)
    return rates


def measure(comm: Communicator, device: torch.device, folder: Path) -> dict[str, float]:
    """All ranks measure at once, since they share a host's memory and links."""
    rates = dict(_measure_alone(device, folder))
    if comm.size > 1:
        exchange = Exchange(comm)
        data = torch.zeros(_sample_bytes(device) // comm.size * comm.size, dtype=torch.uint8)
        outgoing, incoming = data.to(device), torch.empty_like(data, device=device)

        def send() -> None:
            exchange.scatter(outgoing, incoming, comm.size)
            exchange.wait()

        rates["network"] = len(data) * (1 - 1 / comm.size) / _seconds(send, device)
    return rates


@functools.cache
def _measure_alone(device: torch.device, folder: Path) -> dict[str, float]:
    size, side = _sample_bytes(device), 384 if device.type == "cpu" else 4096
    data = torch.ones(size // 4, dtype=torch.float32, device=device)
    square = data[: side * side].view(side, side)
    with pinned(device, threads=1):
        rates = {"compute": 2 * side**3 / _seconds(lambda: square @ square, device)}
        rates["memory"] = 2 * size / _seconds(lambda: data.mul_(1.0), device)
        if device.type == "cpu":
            rates["pages"] = size / _seconds(lambda: _touch_new_pages(size), device)
        else:
            host = data.cpu()
            rates["host"] = size / _seconds(lambda: host.copy_(data), device)
        with contextlib.suppress(OSError):  # A plan that needs the folder will say what is wrong.
            file = mapped.empty_like(data, folder)
            rates["disk"] = size / _seconds(lambda: mapped.release(file.mul_(1.0)), device)
    return rates


def _touch_new_pages(size: int) -> None:
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as pages:
        pages[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def _sample_bytes(device: torch.device) -> int:
    return 8 << 20 if device.type == "cpu" else 64 << 20


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
