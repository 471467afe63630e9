"""How the ranks of a run send each other small messages, failures included.

Every message goes through one collective of a fixed size, and names the call that it belongs to,
such as "Run.backward". So ranks that are in different calls get an error instead of a hang, and a
failure on one rank is raised on all. Messages travel on gloo, which never makes a GPU wait.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from samerun import _heartbeat, _network
from samerun._errors import ResumeError, SampleError
from samerun._notices import Wait
from samerun._run_folder.lock import require_held
from samerun._world import World
from samerun.torch._comm.init import abandon_collectives, group_timeout
from samerun.torch._comm.stopwatch import Stopwatch
from samerun.torch._comm.transfer import Messages, Transfer, start_sharing

T = TypeVar("T")

# A message travels in a frame: its length, then as much of it as fits.
_FRAME_BYTES, _LENGTH_BYTES = 1024, 8
_LONG_WAIT_S, _FIRST_NOTICE_S = 5.0, 60.0
_POLL = timedelta(seconds=1)
# Other ranks raise a failure as its first matching type here, so one `except` fits all ranks.
_ERROR_TYPES = (ResumeError, SampleError, OSError, TypeError, ValueError, RuntimeError)
# The thread that drops the last reference to a collective takes the GIL to free its tensors. If
# gloo's thread does so while Python exits, the process aborts. So keep the latest ones referenced.
_latest_collectives: deque[object] = deque(maxlen=4)


class _RankFailure(NamedTuple):
    error_type: type[Exception]
    text: str
    is_lost_contact: bool
    """Whether the error is a lost connection, which usually follows a failure elsewhere."""


class Communicator:
    """A group of the ranks of one run. If it has only one rank, nothing is sent.

    All ranks of the group must call `on_all`, `on_first`, `all_gather` and `broadcast` together.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        host_group: dist.ProcessGroup | None = None,
        device_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.rank, self.size, self.world = rank, size, World(rank, size)
        self._host_group, self._device_group = host_group, device_group
        self.keepers = [0]
        """The ranks that write a run's folder. Sites that share none have one each."""
        self.all_have_failed = False
        """Whether, in the last `all_gather`, every rank had an error besides a lost connection."""
        self.failed_calls: list[str] = []
        """The calls of the ranks that had an error in the last `all_gather`."""
        self.stopwatch: Stopwatch | None = None
        """If set, it times every `wait`."""
        self._spans_hosts: bool | None = None
        self._on_long_wait: Callable[[float], None] | None = None

    @classmethod
    def alone(cls) -> Communicator:
        return cls(0, 1)

    @classmethod
    def of_all_ranks(cls, *, own_group: bool) -> Communicator:
        """A collective. With `own_group`, messages use a new group instead of the default one."""
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
            return cls.alone()
        needs_group = own_group or "cpu:" not in dist.get_backend_config()
        group = dist.new_group(backend="gloo", timeout=group_timeout()) if needs_group else None
        return cls(dist.get_rank(), dist.get_world_size(), group)

    @property
    def is_keeper(self) -> bool:
        return self.rank in self.keepers

    def group_for(self, device: torch.device) -> dist.ProcessGroup | None:
        """Return the group that carries this device's tensors. None is the default group."""
        return self._host_group if device.type == "cpu" else self._device_group

    def on_all(self, call: str, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank and return all results. If it fails on one, all raise."""
        require_held()
        try:
            result = work()
        except Exception as error:
            self.all_gather(call, None, error)
            raise
        return self.all_gather(call, result)

    def on_first(self, call: str, work: Callable[[], T]) -> T:
        """Do `work` on the `keepers`, and return rank 0's result. If it fails, all raise."""
        return self.on_all(call, lambda: [work()] if self.is_keeper else [])[0][0]

    def all_gather(self, call: str, value: T, error: Exception | None = None) -> list[T]:
        """Return every rank's `value`, in rank order. If any passes an `error`, all raise."""
        if self.size == 1:
            _heartbeat.beat()
            if error is not None:
                raise error
            return [value]
        mine = pickle.dumps((call, value, None if error is None else _describe(error)))
        calls, values, failures = zip(*map(pickle.loads, self._exchange(call, mine)), strict=True)
        self._on_long_wait = None
        _heartbeat.beat()
        failed = [rank for rank, failure in enumerate(failures) if failure]
        causes = [rank for rank, each in enumerate(failures) if each and not each.is_lost_contact]
        self.all_have_failed = len(causes) == self.size
        self.failed_calls = [calls[rank] for rank in failed]
        blamed = causes or failed
        if error is not None and self.rank in blamed:
            raise error
        for rank, (their_call, failure) in enumerate(zip(calls, failures, strict=True)):
            if failure and rank in blamed:
                message = f"Rank {rank} failed in {their_call}. {failure.text}"
                raise _caused_by_another_rank(failure.error_type(message))
            if not failure and their_call != call:
                raise RuntimeError(
                    f"Rank {self.rank} is in {call}, but rank {rank} is in {their_call}. Every "
                    "rank must make the same calls on a Run, with the same steps, in one order."
                )
        return list(values)

    @contextlib.contextmanager
    def if_message_is_late(self, action: Callable[[float], None]) -> Iterator[None]:
        """Once the next message has taken 5 s, call `action(seconds waited)` every second."""
        self._on_long_wait = action
        try:
            yield
        finally:
            self._on_long_wait = None

    def limited_wait(self, limit_s: float, advice: str) -> contextlib.AbstractContextManager[None]:
        """Cut the connections and raise if the next message takes over `limit_s`, and over 5 s.

        This is for a message that the other ranks may never send, as from a script's own barrier.
        """

        def give_up(waited_s: float) -> None:
            if waited_s > limit_s:
                abandon_collectives(self._gloo_group())
                raise RuntimeError(
                    f"Rank {self.rank} has waited {waited_s:.0f} s for the others. {advice}"
                )

        return self.if_message_is_late(give_up)

    def broadcast(self, call: str, data: torch.Tensor) -> None:
        """Overwrite a flat CPU tensor of bytes with rank 0's."""
        self.wait(call, dist.broadcast(data, 0, self._host_group, async_op=True))

    def start_transfer(self, sends: Messages, receives: Messages) -> Transfer:
        """Start moving CPU tensors, on all ranks together.

        A rank's tensors for another must match that one's from it, in order and in size.
        """
        return Transfer(self._gloo_group(), sends, receives)

    def start_sharing(
        self, call: str, parts: Sequence[tuple[int, torch.Tensor]]
    ) -> Iterator[Transfer]:
        """Start filling flat CPU tensors from the ranks that own them. `wait` for each in turn."""
        in_waves = self.size > 2 and self.spans_hosts(call)
        return start_sharing(self._gloo_group(), parts, in_waves=in_waves)

    def spans_hosts(self, call: str) -> bool:
        """Say whether a network lies between any two ranks. The first call is a collective."""
        if self._spans_hosts is None:
            self._spans_hosts = len(set(self.all_gather(call, _network.host_identity()))) > 1
        return self._spans_hosts

    def _gloo_group(self) -> dist.ProcessGroup:
        group = self._host_group or dist.group.WORLD
        assert group is not None
        return group

    def wait(self, call: str, work: dist.Work | Transfer, device_type: str = "cpu") -> None:
        """Wait for a collective by polling, so that Ctrl-C works and a long wait is reported."""
        with self.stopwatch.timing(device_type) if self.stopwatch else contextlib.nullcontext():
            if device_type == "cpu":
                self._wait_on_host(call, work)
            else:
                work.wait()  # Orders the device's streams, and returns at once.

    def _wait_on_host(self, call: str, work: dist.Work | Transfer) -> None:
        wait = Wait(_FIRST_NOTICE_S)
        try:
            while not self._poll(call, work):
                _heartbeat.wait_in(call)
                if self._on_long_wait is not None and wait.elapsed_s > _LONG_WAIT_S:
                    self._on_long_wait(wait.elapsed_s)
                wait.remind(f"rank {self.rank}", f"the others in {call}")
        finally:
            _heartbeat.wait_in(None)

    def _poll(self, call: str, work: dist.Work | Transfer) -> bool:
        """Wait up to a second for a collective, and return whether it has ended."""
        try:
            work.wait(_POLL)
        except RuntimeError:
            if not work.is_completed():
                return False
            try:
                work.wait()
            except RuntimeError as error:
                lost = RuntimeError(
                    f"Rank {self.rank} lost contact with another rank in {call}; that rank's own "
                    "output has the cause. The job can resume from its newest checkpoint, on any "
                    "number of ranks."
                )
                raise _caused_by_another_rank(lost) from error
        return True

    def _exchange(self, call: str, message: bytes) -> list[bytes]:
        """Return every rank's message. One that overflows its frame costs a second collective."""
        room = _FRAME_BYTES - _LENGTH_BYTES
        frame = len(message).to_bytes(_LENGTH_BYTES, "little") + message[:room].ljust(room)
        frames = self._send_to_all(call, frame, [_FRAME_BYTES] * self.size)
        sizes = [int.from_bytes(each[:_LENGTH_BYTES], "little") for each in frames]
        if max(sizes) > room:
            return self._send_to_all(call, message, sizes)
        return [each[_LENGTH_BYTES:][:size] for each, size in zip(frames, sizes, strict=True)]

    def _send_to_all(self, call: str, mine: bytes, sizes: list[int]) -> list[bytes]:
        # Gloo's all-gather is a ring, which takes a hop for each rank. All-to-all takes one hop.
        outgoing = torch.frombuffer(bytearray(mine) * self.size, dtype=torch.uint8)
        incoming = np.empty(sum(sizes), np.uint8)
        splits = [len(mine)] * self.size
        work = self._gloo_group().alltoall_base(torch.from_numpy(incoming), outgoing, sizes, splits)
        _latest_collectives.append(work)
        self.wait(call, work)
        received = io.BytesIO(incoming.data)
        return [received.read(size) for size in sizes]


def _caused_by_another_rank(error: Exception) -> Exception:
    """Mark an error, so that the launcher blames the rank that failed first and not this one."""
    error.caused_by_another_rank = True  # type: ignore[attr-defined]
    return error


def _describe(error: Exception) -> _RankFailure:
    error_type = next((each for each in _ERROR_TYPES if isinstance(error, each)), RuntimeError)
    lost = isinstance(error, RuntimeError) and re.search("gloo|NCCL|lost contact", str(error))
    lines = f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())
    return _RankFailure(error_type, "\n".join(lines), bool(lost))
