"""Adding up one rank's shard of some gradients, once the ranks of its replica have sent theirs.

Under hybrid sharding the other replicas have terms too, and the links to them are slow. So those
terms never travel one by one. With P replicas, G bytes of gradients and R rounds, the ranks send
this much in all between replicas, where an all-reduce sends 2 (P - 1) G:

- `RingSum`, for the ordered sum: (R P + P - 2) G.
- `TreeSum`, for the pairwise sum: (R + 1) (P - 1) G, if a replica's size is a power of two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from samerun._order.schedule import Round
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients.exchange import Exchange
from samerun.torch._gradients.summation import Accumulator, Summation


class ShardSum:
    """The sum in a single replica, in the dtype of `like`. All ranks make the same calls."""

    def __init__(
        self, topology: Topology, summation: Summation, like: torch.Tensor, width: int
    ) -> None:
        self._topology, self._summation, self._width = topology, summation, width
        self._total = like.new_empty(self._padded_width())
        self._sum = Accumulator(summation, self._total)

    def _padded_width(self) -> int:
        return self._width

    def expect(self) -> None:
        """Prepare for the next `add`, whose terms are on their way."""

    def add(self, terms: Sequence[torch.Tensor], round: Round) -> None:
        """Take a term from each rank of this replica that has a block in the round."""
        self._sum.add(terms, round.places)

    def settle(self) -> None:
        """Free what the last `add` still holds."""

    def conclude(self) -> None:
        """Start what `total` waits for, after the last `add`."""
        self._sum.finish()

    def total(self) -> torch.Tensor:
        return self._total


class RingSum(ShardSum):
    """In each round, the running total goes once around the replicas, and each adds its terms.

    A replica runs one transfer behind the one before it. After the last round, the total goes on
    from the first replica to those that have not seen it.
    """

    def __init__(
        self, topology: Topology, summation: Summation, like: torch.Tensor, width: int
    ) -> None:
        super().__init__(topology, summation, like, width)
        self._replica, self._last = topology.replicas.rank, topology.replicas.size - 1
        self._hops: list[dist.Work] = []
        if self._replica == 0:
            self._total.fill_(-0.0)

    def expect(self) -> None:
        if self._replica > 0:
            self._start_hop(self._replica - 1)

    def add(self, terms: Sequence[torch.Tensor], round: Round) -> None:
        total = self.total()
        for term in terms:
            total.add_(term)
        self._start_hop(self._replica)
        if self._replica == 0:  # The total cannot be overwritten before it has left.
            self._start_hop(self._last)

    def conclude(self) -> None:
        if self._replica < self._last:
            self.expect()
        if self._replica < self._last - 1:
            self.total()
            self._start_hop(self._replica)

    def total(self) -> torch.Tensor:
        while self._hops:
            self._topology.replicas.wait("Run.backward", self._hops.pop(), self._total.device.type)
        return self._total

    def _start_hop(self, sender: int) -> None:
        group, source = self._topology.links[sender]
        raw = self._total.view(torch.uint8)
        self._hops.append(dist.broadcast(raw, source, group, async_op=True))


class _Subtree(NamedTuple):
    """Neighbouring ranks of one replica whose blocks make up a subtree of the pairwise sum."""

    first: int  # Counted in the replica.
    stop: int
    place: range  # As an `Accumulator` takes the place of their sum.


class TreeSum(ShardSum):
    """Each replica adds the subtrees that it has, and owns a slice of the shard for the rest.

    After the last round, the replicas gather the slices.
    """

    def __init__(
        self, topology: Topology, summation: Summation, like: torch.Tensor, width: int
    ) -> None:
        super().__init__(topology, summation, like, width)
        self._replicas = replicas = topology.replicas
        self._slice = self._total.tensor_split(replicas.size)[replicas.rank]
        self._sum, self._gathering = Accumulator(summation, self._slice), Exchange(replicas)
        self._in_flight: list[tuple[Exchange, list[range]]] = []  # With the places that it brings.

    def _padded_width(self) -> int:
        return self._width + -self._width % self._topology.replicas.size

    def add(self, terms: Sequence[torch.Tensor], round: Round) -> None:
        rank, shards = self._replicas.rank, self._topology.shards.size
        by_replica = [list(_subtrees(round, each, shards)) for each in range(self._replicas.size)]
        for number in range(max(map(len, by_replica))):
            senders = {n: own[number] for n, own in enumerate(by_replica) if number < len(own)}
            outgoing = self._total.new_empty(len(self._total) if rank in senders else 0)
            if rank in senders:
                first, stop, _ = senders[rank]
                partial = Accumulator(self._summation, outgoing[: self._width])
                partial.add(terms[first:stop], places_of(round, rank, shards)[first:stop])
                partial.finish()
                outgoing[self._width :] = 0
            exchange = Exchange(self._replicas)
            incoming = outgoing.new_empty(len(senders) * len(self._slice))
            exchange.scatter(outgoing, incoming, list(senders))
            self._in_flight.append((exchange, [tree.place for tree in senders.values()]))

    def settle(self) -> None:
        arrived: dict[range, torch.Tensor] = {}
        while self._in_flight:
            exchange, places = self._in_flight.pop()
            arrived.update(zip(places, exchange.wait(), strict=True))
        for place in sorted(arrived, key=min):
            self._sum.add([arrived[place]], place)

    def conclude(self) -> None:
        self.settle()
        super().conclude()
        self._gathering.gather(self._total)

    def total(self) -> torch.Tensor:
        self._gathering.wait()
        return self._total


def shard_sum(topology: Topology, summation: Summation, like: torch.Tensor, width: int) -> ShardSum:
    across = RingSum if summation.matches_autograd else TreeSum
    return (across if topology.replicas.size > 1 else ShardSum)(topology, summation, like, width)


def places_of(round: Round, replica: int, shards: int) -> range:
    """Return the first micro-batch of each block that a replica of `shards` ranks has."""
    return round.places[replica * shards : (replica + 1) * shards]


def _subtrees(round: Round, replica: int, shards: int) -> Iterator[_Subtree]:
    """Cut a replica's blocks into the fewest subtrees. Each starts at a multiple of its size."""
    places, first = places_of(round, replica, shards), 0
    while first < len(places):
        start, ranks = places[first], 1
        while first + 2 * ranks <= shards and start % (2 * ranks * round.width) == 0:
            ranks *= 2
        size = ranks * round.width
        yield _Subtree(first, first + ranks, range(start, start + size, size))
        first += ranks
