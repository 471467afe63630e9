"""Which rank trains which replica.

In a *simulation*, every rank has every loader. With *sites*, each loader is on one rank. A
replica's *home* is the rank that has its loader's position and its local state. It trains there,
unless its whole state is a step number. Then it goes to the rank that has the least to do.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from samerun._errors import show
from samerun._loader.core import LoaderCore
from samerun._loader.loader import Loader, core_of
from samerun._world import World
from samerun.torch import _agreement
from samerun.torch._comm.communicator import Communicator
from samerun.torch._replicas.options import Options

CALL = "Replicas()"
_COMPARED_LOADERS = 8

Wave = list[tuple[int, str]]
"""Consecutive replicas of a round, each after the rank that trains it. No rank is there twice."""


def whole_loaders(loaders: Mapping[str, Loader | None]) -> dict[str, Loader]:
    """Return copies of the loaders that this rank has, which give it all of each batch."""
    copies, alone = {}, World(rank=0, world_size=1)
    for name, loader in loaders.items():
        if loader is None:
            continue
        if not isinstance(loader, Loader):
            raise TypeError(
                f"The loader of {show(name)} is {show(loader)}. Pass a samerun.Loader, or None if "
                "that data is on another rank."
            )
        copies[name] = copy.copy(loader)
        core = core_of(copies[name])
        core.serve(alone)
        if core.world != alone or core.per_round > 1:
            raise ValueError(
                f"The loader of {show(name)} was given world= or micro_batches_per_round=, but one "
                "rank computes all of a replica's batches. Leave that out."
            )
    return copies


def ranks_by_name(by_rank: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, names in enumerate(by_rank):
        for name in names:
            ranks.setdefault(name, []).append(rank)
    return ranks


def require_same_data(comm: Communicator, call: str, loaders: Mapping[str, LoaderCore]) -> None:
    """Compare the ranks' loaders, and the first rows of a few."""
    if comm.size == 1 or not loaders:
        return
    facts = {
        f"for {name!r}, {fact}": value
        for name, loader in loaders.items()
        for fact, value in _agreement.loader_facts(loader).items()
    }
    _agreement.require(comm, call, facts)
    for loader in list(loaders.values())[:: -(-len(loaders) // _COMPARED_LOADERS)]:
        _agreement.require_same_samples(comm, loader, call)


class Roster:
    """The constructor is a collective."""

    def __init__(self, comm: Communicator, options: Options, loaders: Mapping[str, Loader]) -> None:
        self._comm, names = comm, options.names
        self.loaders: dict[str, LoaderCore] = {
            n: core_of(loaders[n]) for n in names if n in loaders
        }
        by_rank = comm.all_gather(CALL, list(self.loaders))
        self.has_sites = any(own != names for own in by_rank)
        self.homes = {name: number % comm.size for number, name in enumerate(names)}
        """A replica that is down has none."""
        if self.has_sites:
            self.homes = {n: _only(n, ranks) for n, ranks in ranks_by_name(by_rank).items()}
        else:
            require_same_data(comm, CALL, self.loaders)
        self.down = [name for name in names if name not in self.homes]
        has_streams = any(each.order.kind == "stream" for each in self.loaders.values())
        keeps_state = options.keep_local_state or options.lost_share > 0
        self.trains_anywhere = not (self.has_sites or has_streams or keeps_state)
        self._overlaps, self._loads = options.staleness > 0, [0] * comm.size

    def own(self) -> dict[str, LoaderCore]:
        """Return the loaders whose home this rank is."""
        return {n: each for n, each in self.loaders.items() if self.homes[n] == self._comm.rank}

    def warm_up(self) -> None:
        """Have the loaders allocate what they keep.

        Allocated during a turn, it would pin the freed copies of the weights in the heap, and
        memory would grow by half a model for each replica.
        """
        for loader in self.loaders.values():
            if loader.order.kind != "stream":
                loader.cursor.state_at(loader.cursor.committed)
                loader.schedule.first_ids(loader.cursor.committed, 1)

    def deal(self, names: Sequence[str], steps: Mapping[str, int]) -> list[Wave]:
        """`steps` is needed only if replicas train anywhere."""
        loads = self._loads if self._overlaps else [0] * self._comm.size
        waves: list[dict[int, str]] = []
        for name in names:
            rank = self.homes[name]
            if self.trains_anywhere:
                rank = loads.index(min(loads))
                loads[rank] += steps[name]
            if not waves or rank in waves[-1]:
                waves.append({})
            waves[-1][rank] = name
        return [list(wave.items()) for wave in waves]


def _only(name: str, ranks: list[int]) -> int:
    if len(ranks) > 1:
        raise ValueError(
            f"The ranks {ranks[0]} and {ranks[1]} both claim the replica {name!r}. Once any loader "
            "is None, each replica must have its loader on one rank, and None on all others. Start "
            "one rank at each site, or give every rank every loader."
        )
    return ranks[0]
