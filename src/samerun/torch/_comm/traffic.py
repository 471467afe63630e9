"""Noticing that a step waits for exchanges which the pairwise sum would not make.

Each rank times its waits within each round, which are for the gradients of the round before. A
rank also waits for slower ranks, but the slowest does not. So only a round's shortest wait counts.
The times travel in the step's last message, and change nothing but the notice.

Within one host, busy cores cause waits too. But a loopback whose rate is limited is slow in most
rounds, and from the start. So there only such waits count, and only in the first steps.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import torch

from samerun._notices import notify
from samerun._order.schedule import Dealing
from samerun.torch._comm.stopwatch import Stopwatch
from samerun.torch._comm.topology import Topology

# A call of `Run.backward` is held up if it waits this long, and for this share of its step.
_LEAST_MS, _LEAST_SHARE = 20, 0.05
_HELD_UP, _OUT_OF = 3, 6  # So many calls must be, since any network stalls now and then.
_SLOW_LOOPBACK_BYTES_PER_MS = 125_000  # 1 Gbit/s.
_LEAST_LOOPBACK_BYTES = 32 << 10  # Fewer take under 20 ms even at 15 Mbit/s.


class TrafficWatch:
    def __init__(
        self,
        topology: Topology,
        parameters: Iterable[torch.Tensor],
        dealing: Dealing,
        pairwise: Dealing,
    ) -> None:
        """A collective. `pairwise` is how the pairwise sum would deal this run's micro-batches."""
        self._topology, self._dealing, self._pairwise = topology, dealing, pairwise
        self._spans_hosts = topology.comm.spans_hosts("Run()")
        on_cpu = sum(each.nbytes for each in parameters if each.requires_grad and each.is_cpu)
        loopback_bytes = (topology.dp.size - 1) * on_cpu  # In a round, on one host.
        self._slow_loopback_ms = max(_LEAST_MS, loopback_bytes / _SLOW_LOOPBACK_BYTES_PER_MS)
        has_traffic = self._spans_hosts or loopback_bytes >= _LEAST_LOOPBACK_BYTES
        self._is_on = has_traffic and topology.dp.size > 1 and not dealing.is_pairwise
        self._exchanges = 0, 0  # Of this call, as it is and with the pairwise sum.
        self._stopwatches: list[Stopwatch] = []
        self._held_up: deque[bool] = deque(maxlen=_OUT_OF)
        self._last_call_s: float | None = None

    def start_call(self, micro_batch_count: int) -> None:
        self._stopwatches, self._exchanges = [], (0, 0)
        if self._is_on:
            sizes = micro_batch_count, self._topology.dp.size
            self._exchanges = len(self._dealing.rounds(*sizes)), len(self._pairwise.rounds(*sizes))

    @contextlib.contextmanager
    def round(self) -> Iterator[None]:
        comms = self._topology.dp, self._topology.shards, self._topology.replicas
        if self._exchanges[0] > self._exchanges[1]:
            self._stopwatches.append(Stopwatch())
            for comm in comms:
                comm.stopwatch = self._stopwatches[-1]
        try:
            yield
        finally:
            for comm in comms:
                comm.stopwatch = None

    def waits_ms(self) -> list[int]:
        """Return this rank's wait in each round. Call it once the losses have reached the host."""
        return [round(each.total_ms()) for each in self._stopwatches]

    def end_call(self, waits_ms: Sequence[list[int]]) -> None:
        """Take every rank's waits. Only rank 0 judges them, and it speaks once."""
        earlier, self._last_call_s = self._last_call_s, time.monotonic()
        if self._stopwatches and not waits_ms[0]:  # Rank 0 has stopped watching.
            self._is_on = False
        if earlier is None or not waits_ms[0] or self._topology.comm.rank:
            return
        by_round = list(map(min, zip(*waits_ms, strict=True)))
        waited_ms = sum(by_round)
        share = waited_ms / 1000 / (self._last_call_s - earlier)
        is_link = self._spans_hosts or statistics.median_low(by_round[1:]) >= self._slow_loopback_ms
        self._held_up.append(is_link and waited_ms >= _LEAST_MS and share >= _LEAST_SHARE)
        self._is_on = self._spans_hosts or len(self._held_up) < _OUT_OF
        if sum(self._held_up) == _HELD_UP:
            self._is_on = False
            instead = ", in place of micro_batches_per_round," * (self._dealing.block > 1)
            notify(
                f"traffic is holding the steps up: the ranks wait {waited_ms:,} ms a step, or "
                f"{share:.0%} of it, for earlier micro-batches' gradients. "
                f'Run(summation="pairwise"){instead} would send less, exchanging them '
                f"{_times(self._exchanges[1])} a step and not {_times(self._exchanges[0])}. It "
                "adds in another order, so it changes the bits."
            )


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
