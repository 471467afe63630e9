"""Keeping the host and a GPU from waiting for each other. On other devices, work is done at once.

A large model keeps the GPU busy while the host runs ahead, unless the host reads a value, which
waits for all that is queued. A small model waits for the host instead, which takes about 10 µs to
launch a kernel. Nothing here changes a kernel, so nothing changes a bit.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from samerun._compat.torch.core import foreach_copy
from samerun.torch._tensors.plain import ALIGNMENT_BYTES

T = TypeVar("T")

# A GPU copies this much in a tenth of the time of a launch.
_SMALL_BYTES = 1 << 20
_MAX_GRAPHS, _GRAPH_BYTES = 4, 16 << 20


def fetch_later(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start copying a tensor to the host. Return a function that waits for the copy alone."""
    copy, copied = tensor.to("cpu", non_blocking=tensor.is_cuda), mark(tensor.device)

    def fetch() -> torch.Tensor:
        if copied is not None:
            copied.synchronize()
        return copy

    return fetch


def mark(device: torch.device) -> torch.cuda.Event | None:
    """Mark the end of the work that has been queued on a GPU so far."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).record_event()  # type: ignore[no-any-return]


@contextlib.contextmanager
def reading_up_to(event: torch.cuda.Event | None, device: torch.device) -> Iterator[None]:
    """Within this, reading a tensor waits for the work up to a `mark`, and for none after it."""
    if event is None:
        yield
        return
    _side_stream(device).wait_event(event)
    with torch.cuda.stream(_side_stream(device)):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _Graph(NamedTuple, Generic[T]):
    places: list[int]  # Of the tensors that it serves.
    inputs: list[torch.Tensor]
    outputs: list[T]
    graph: torch.cuda.CUDAGraph


class MapOverTensors(Generic[T]):
    """Calls a function of a few kernels on each of many tensors, as in every step on the gradients.

    On a GPU, it copies the small tensors together and replays their kernels as one CUDA graph. So
    the results last only until the next call.
    """

    def __init__(self, function: Callable[[torch.Tensor], T]) -> None:
        self._function = function
        self._graphs: dict[tuple[object, ...], _Graph[T] | None] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[T]:
        replayed: dict[int, T] = {}
        with torch.no_grad():
            if tensors and tensors[0].is_cuda and (graph := self._graph_for(tensors)):
                foreach_copy(graph.inputs, [tensors[place] for place in graph.places])
                graph.graph.replay()
                replayed = dict(zip(graph.places, graph.outputs, strict=True))
            each = enumerate(tensors)
            return [replayed[n] if n in replayed else self._function(t) for n, t in each]

    def _graph_for(self, tensors: Sequence[torch.Tensor]) -> _Graph[T] | None:
        key = tuple([_kernels_choice(tensor) for tensor in tensors])
        if key not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
            self._graphs[key] = self._capture(tensors)
        return self._graphs.get(key)

    @torch.inference_mode(False)
    def _capture(self, tensors: Sequence[torch.Tensor]) -> _Graph[T] | None:
        device, room, inputs = tensors[0].device, _GRAPH_BYTES, {}
        for place, tensor in enumerate(tensors):
            if tensor.device == device and 0 < tensor.nbytes <= min(room, _SMALL_BYTES):
                copy = torch.empty_like(tensor)
                if _kernels_choice(copy) == _kernels_choice(tensor):
                    inputs[place], room = copy, room - copy.nbytes
        if len(inputs) < 4:
            return None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(device)  # A capture resets RNG state that queued graphs may read.
        with torch.cuda.stream(_side_stream(device)):
            # Relaxed, since another thread or the garbage collector may call CUDA meanwhile.
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                outputs = [self._function(each) for each in inputs.values()]
            finally:
                graph.capture_end()
        torch.cuda.synchronize(device)
        return _Graph(list(inputs), list(inputs.values()), outputs, graph)


def _kernels_choice(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return all by which a kernel chooses the order of its additions."""
    alignment = tensor.data_ptr() % ALIGNMENT_BYTES
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), alignment
