"""Point-to-point messages on gloo, which use both directions of a link at once.

Gloo sends a message once its receiver has said that it is ready. In gloo's own collectives a late
rank says so behind its own data, so the two directions take turns. Here all receives come first.

A send or a receive cannot be polled, and a wait that times out closes the group. So a collective of
one byte follows the messages, and is polled in their place. Two ranks share one connection, which
keeps order: when that byte has come from every rank, so has all that was posted before it.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

Messages = Iterable[tuple[int, torch.Tensor]]
"""Contiguous tensors, each with the other rank's number in the group. One's own is left out."""

# One tag serves all transfers, since messages with a tag are matched in the order of their posting.
_TAG = 2**31 - 2
_NO_LIMIT = timedelta(0)
_MOST_WAVES, _LEAST_WAVE_BYTES, _WAVES_IN_FLIGHT = 16, 1 << 17, 2
# A message that is freed before it has ended blocks its connection, and a failed step frees them.
_unfinished: deque[Transfer] = deque()


class Transfer:
    """Messages in flight. As with a collective, all ranks of the group start one together."""

    def __init__(self, group: dist.ProcessGroup, sends: Messages, receives: Messages) -> None:
        while _unfinished and _unfinished[0].is_completed():
            _unfinished.popleft()
        self._messages: list[dist.Work] = []
        self._error: RuntimeError | None = None
        try:
            for post, messages in ((group.recv, receives), (group.send, sends)):
                for peer, tensor in messages:
                    if peer != group.rank():
                        self._messages.append(post([tensor], peer, _TAG))
        except RuntimeError as error:  # A closed connection, which a collective reports in `wait`.
            self._error = error
        outgoing, incoming = torch.zeros(2, group.size(), dtype=torch.uint8, device="cpu")
        self._last_byte: dist.Work = group.alltoall_base(incoming, outgoing, [], [])
        _unfinished.append(self)

    def is_completed(self) -> bool:
        return self._last_byte.is_completed()

    def wait(self, timeout: timedelta = _NO_LIMIT) -> None:
        """As a collective's `wait`, this raises after `timeout` and may be called again."""
        self._last_byte.wait(timeout)
        try:
            while self._messages and self._error is None:
                self._messages.pop().wait()
        except RuntimeError as error:
            self._error = error
        if self._error is not None:
            raise self._error


def start_sharing(
    group: dist.ProcessGroup, parts: Sequence[tuple[int, torch.Tensor]], *, in_waves: bool
) -> Iterator[Transfer]:
    """Start sending flat tensors from their owners to all. Wait for each transfer in turn.

    Connections that share a link get unequal parts of it, so some finish early and leave links
    idle. With `in_waves`, none gets more than two waves ahead, for more messages.
    """
    rank, size = group.rank(), group.size()

    def start(wave: Sequence[tuple[int, torch.Tensor]]) -> Transfer:
        sends = [(peer, part) for owner, part in wave if owner == rank for peer in range(size)]
        return Transfer(group, sends, wave)

    def in_turn() -> Iterator[Transfer]:
        while started:
            yield started.popleft()
            started.extend(itertools.islice(unstarted, 1))

    unstarted = map(start, _cut_into_waves(parts) if in_waves else [parts])
    started = deque(itertools.islice(unstarted, _WAVES_IN_FLIGHT))
    return in_turn()


def _cut_into_waves(parts: Messages) -> list[list[tuple[int, torch.Tensor]]]:
    """Give each wave the same number of bytes from each owner, while that has any left."""
    pieces, sizes = [], Counter[int]()
    for owner, part in parts:
        pieces.append((owner, part.view(torch.uint8), sizes[owner]))
        sizes[owner] += part.nbytes
    longest = max(sizes.values())
    width = max(_LEAST_WAVE_BYTES, -(-longest // _MOST_WAVES))
    return [
        [
            (owner, data[max(start - at, 0) : start + width - at])
            for owner, data, at in pieces
            if start - len(data) < at < start + width
        ]
        for start in range(0, longest, width)
    ]
