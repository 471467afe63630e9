"""How the ranks of a run tell each other small things, failures included.

Every message goes through one collective of a fixed size, and names the call that it belongs to.
So ranks that are in different calls get an error instead of a hang, and a failure on one rank is
raised on all. Messages travel on gloo, which never makes a GPU wait.
"""

from __future__ import annotations

import pickle
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from samerun import _heartbeat
from samerun._errors import ResumeError, SampleError
from samerun._run_folder.lock import require_held
from samerun._world import World
from samerun.torch._tensors.digests import as_bytes

T = TypeVar("T")

_HEADER = 8
_CAPACITY = 1024
_FIRST_NOTICE_S = 60.0
_PATIENCE = timedelta(seconds=1)
# How the names of two calls begin. They tell the launcher when a rank may take its time.
_CHECKPOINT, _BOUNDARY = "the checkpoint", "Run.steps before step"
# A failure reaches the other ranks as the first of these that it is, so one `except` fits all.
_KINDS = (ResumeError, SampleError, OSError, TypeError, ValueError, RuntimeError)
# Whoever lets go of a collective last frees its tensors, which takes the GIL. If that is gloo's
# thread and Python is already exiting, the process aborts. So the last ones are held here.
_last_exchanges: deque[object] = deque(maxlen=4)


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str
    is_lost_contact: bool


class Ranks:
    """Some of the processes of one run. With one, nothing is sent."""

    def __init__(
        self,
        rank: int,
        size: int,
        host_group: dist.ProcessGroup | None = None,
        device_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.rank, self.size, self.world = rank, size, World(rank, size)
        self._host_group, self._device_group = host_group, device_group
        self.all_have_failed = False
        """Whether each rank brought a failure of its own to the last `gather`."""
        self._impatience: tuple[float, Callable[[], None]] | None = None

    @classmethod
    def alone(cls) -> Ranks:
        return cls(0, 1)

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> Ranks:
        return cls(group.rank(), group.size(), group, group)

    @classmethod
    def everyone(cls, *, apart: bool) -> Ranks:
        """With `apart`, messages get a group of their own. All ranks must call this together."""
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return cls.alone()
        needs_group = apart or "cpu:" not in dist.get_backend_config()
        group = dist.new_group(backend="gloo") if needs_group else None
        return cls(dist.get_rank(), dist.get_world_size(), group)

    def group_for(self, device: torch.device) -> dist.ProcessGroup | None:
        """Return the group that carries this device's tensors. None is the default group."""
        return self._host_group if device.type == "cpu" else self._device_group

    @contextmanager
    def if_kept_waiting(self, seconds: float, act: Callable[[], None]) -> Iterator[None]:
        self._impatience = time.monotonic() + seconds, act
        try:
            yield
        finally:
            self._impatience = None

    def each(self, call: str, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank and return all results. If it fails on one, all raise."""
        require_held()
        if _heartbeat.phase() in ("training", "saving"):
            _heartbeat.enter("saving" if call.startswith(_CHECKPOINT) else "training")
        try:
            result = work()
        except Exception as error:
            self.gather(call, None, error)
            raise
        return self.gather(call, result)

    def first(self, call: str, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 and return its result everywhere. If it fails, all raise."""
        results: list[Any] = self.each(call, work if self.rank == 0 else lambda: None)
        result: T = results[0]
        return result

    def gather(self, call: str, value: T, error: Exception | None = None) -> list[T]:
        """Return every rank's `value`, in rank order. If any passes an `error`, all raise."""
        messages: list[tuple[str, Any]] = [(call, value)]
        if self.size > 1:
            mine = pickle.dumps((call, value if error is None else _describe(error)))
            messages = [pickle.loads(message) for message in self._exchange(call, mine)]
        if _heartbeat.phase() == "starting" and call.startswith(_BOUNDARY):
            _heartbeat.enter("training")
        _heartbeat.beat()
        causes = [isinstance(m, _Failure) and not m.is_lost_contact for _, m in messages]
        self.all_have_failed = all(causes)
        if error is not None and (causes[self.rank] or not any(causes) or self.size == 1):
            raise error
        for rank, (their_call, theirs) in enumerate(messages):
            if isinstance(theirs, _Failure) and (causes[rank] or not any(causes)):
                raise _following(theirs.kind(f"Rank {rank} failed in {their_call}. {theirs.text}"))
            if their_call != call and not isinstance(theirs, _Failure):
                raise RuntimeError(
                    f"Rank {self.rank} is in {call}, but rank {rank} is in {their_call}. Every "
                    "rank must make the same calls on a Run, with the same steps, in one order."
                )
        return [theirs for _, theirs in messages]

    def broadcast(self, call: str, tensor: torch.Tensor) -> None:
        """Overwrite a contiguous CPU tensor with rank 0's."""
        if tensor.numel():
            self.wait(call, dist.broadcast(as_bytes(tensor), 0, self._host_group, async_op=True))

    def wait(self, call: str, work: Any, device_type: str = "cpu") -> None:
        """Wait for a collective, in a way that Ctrl-C can end and that says what it waits for."""
        if device_type != "cpu":
            work.wait()  # Orders the device's streams, and returns at once.
            return
        if self._ended(call, work):
            return
        _heartbeat.wait_in(call)
        try:
            self._keep_waiting(call, work)
        finally:
            _heartbeat.wait_in(None)

    def _keep_waiting(self, call: str, work: Any) -> None:
        start, notice_s = time.monotonic() - _PATIENCE.total_seconds(), _FIRST_NOTICE_S
        while True:
            if self._impatience is not None and time.monotonic() > self._impatience[0]:
                self._impatience[1]()
            if (waited_s := time.monotonic() - start) > notice_s:
                notice_s *= 4
                waiting = f"rank {self.rank} has waited {waited_s:.0f} s for the others in {call}"
                print(f"samerun: {waiting}.", file=sys.stderr, flush=True)
            if self._ended(call, work):
                return

    def _ended(self, call: str, work: Any) -> bool:
        try:
            work.wait(_PATIENCE)
        except RuntimeError:
            if not work.is_completed():
                return False
            try:
                work.wait()
            except RuntimeError as error:
                lost = RuntimeError(
                    f"Rank {self.rank} lost contact with another rank in {call}; that rank's own "
                    "output has the cause. Start the job again, on any number of ranks, and it "
                    "continues from its newest checkpoint."
                )
                raise _following(lost) from error
        return True

    def _exchange(self, call: str, message: bytes) -> list[bytes]:
        opening = len(message).to_bytes(_HEADER, "little") + message[: _CAPACITY - _HEADER]
        openings = self._send_to_all(call, opening.ljust(_CAPACITY), [_CAPACITY] * self.size)
        sizes = [int.from_bytes(each[:_HEADER], "little") for each in openings]
        if max(sizes) > _CAPACITY - _HEADER:
            return self._send_to_all(call, message, sizes)
        return [each[_HEADER : _HEADER + size] for each, size in zip(openings, sizes, strict=True)]

    def _send_to_all(self, call: str, mine: bytes, sizes: list[int]) -> list[bytes]:
        # Gloo's all-gather is a ring, with a latency for each rank. Its all-to-all has one.
        outgoing = torch.frombuffer(bytearray(mine) * self.size, dtype=torch.uint8)
        incoming = np.empty(sum(sizes), np.uint8)
        splits = [len(mine)] * self.size
        work = dist.all_to_all_single(
            torch.from_numpy(incoming), outgoing, sizes, splits, self._host_group, async_op=True
        )
        _last_exchanges.append(work)
        self.wait(call, work)
        received, parts, start = incoming.tobytes(), [], 0
        for size in sizes:
            parts.append(received[start : start + size])
            start += size
        return parts


def _following(error: Exception) -> Exception:
    """Mark an error that another rank has caused, so that the launcher names that rank instead."""
    vars(error)["_follows_another_rank"] = True
    return error


def _describe(error: Exception) -> _Failure:
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
    lost = isinstance(error, RuntimeError) and re.search("gloo|NCCL|lost contact", str(error))
    return _Failure(kind, f"{type(error).__name__}: {error}", bool(lost))
