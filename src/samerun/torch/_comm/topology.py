"""How a run's ranks are arranged in the device mesh.

Ranks that differ along "tp" are tensor parallel, and compute one micro-batch together. All other
dimensions are data parallel, whatever their names: ranks that differ along them get different
micro-batches, in the mesh's order. As in `fully_shard`, the last of these shards the model, and one
before it replicates the shards (hybrid sharding). Here they are called "shard" and "replica".
"""

from __future__ import annotations

import contextlib
import itertools
import re
import weakref
from collections.abc import Collection
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samerun._errors import show
from samerun._world import World
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.init import abandon_collectives, group_timeout

T = TypeVar("T")

# For a default group, the latest communicator of all its ranks, and whether it has its own group.
_latest: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Communicator, bool]]
_latest = weakref.WeakKeyDictionary()


class MeshCoordinate(NamedTuple):
    replica: int = 0
    shard: int = 0
    tp: int = 0

    @property
    def dp(self) -> tuple[int, int]:
        return self.replica, self.shard


class Link(NamedTuple):
    """A group of two ranks in neighbouring replicas, in which one of them broadcasts."""

    group: dist.ProcessGroup
    source: int  # The sender's rank in the whole run.


def roles_of(mesh: DeviceMesh) -> tuple[str, ...]:
    """Return the field of `MeshCoordinate` that each of a mesh's dimensions stands for."""
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    last = max((number for number, name in enumerate(names) if name != "tp"), default=None)
    return tuple(
        "tp" if name == "tp" else "shard" if number == last else "replica"
        for number, name in enumerate(names)
    )


def has_telling_names(mesh: DeviceMesh) -> bool:
    """Say whether each dimension is "tp", or has a name that people give to data-parallel ones."""
    names = mesh.mesh_dim_names or ("dp" if mesh.ndim == 1 else "",)
    return all(re.search("^tp$|dp|data|replica|shard", name) for name in names)


def world(mesh: DeviceMesh | dist.ProcessGroup) -> World:
    """Return this rank's place in a one-dimensional mesh, such as `mesh["dp"]`, or in a group.

    A loader given this world hands equal rows to ranks that differ only along other dimensions.
    In a mesh for hybrid sharding, it is the place along the two dimensions that are not `"tp"`.
    """
    if isinstance(mesh, DeviceMesh):
        names, roles = mesh.mesh_dim_names, roles_of(mesh)
        is_hybrid = roles.count("replica") == 1 and has_telling_names(mesh)
        if mesh.ndim != 1 and not is_hybrid:
            way_out = f"one of {names}" if names else "named with mesh_dim_names="
            raise ValueError(
                f"The mesh has {mesh.ndim} dimensions, of sizes {tuple(mesh.shape)}. Pass only the "
                f"data-parallel one ({way_out}), as in world(mesh['dp']). For hybrid sharding, "
                "name the two data-parallel ones 'replicate' and 'shard'."
            )
        if (coordinate := mesh.get_coordinate()) is not None:
            if not is_hybrid:
                return World(coordinate[0], mesh.size())
            replica, shard = roles.index("replica"), roles.index("shard")
            rank = coordinate[replica] * mesh.size(shard) + coordinate[shard]
            return World(rank, mesh.size(replica) * mesh.size(shard))
    elif isinstance(mesh, dist.ProcessGroup):
        return World(mesh.rank(), mesh.size())
    # new_group() gives this number, in place of a group, to the ranks that it leaves out.
    elif not (isinstance(mesh, int) and mesh == dist.GroupMember.NON_GROUP_MEMBER):
        raise TypeError(
            f"mesh={show(mesh)} is neither a DeviceMesh nor a ProcessGroup. "
            "Pass the data-parallel one, as in world(mesh['dp'])."
        )
    raise ValueError(
        f"Rank {dist.get_rank()} is not a member of this mesh or group. "
        "Pass each rank the data-parallel one that it belongs to."
    )


def check_mesh(mesh: object) -> None:
    if mesh is None:
        return
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(
            f"mesh={show(mesh)} is not supported. Pass the DeviceMesh that the model is sharded on."
        )
    if roles_of(mesh).count("replica") > 1:
        raise unknown_dimensions(mesh)
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError(
            f"The mesh holds the ranks {show(mesh.mesh.tolist())} of {dist.get_world_size()}. Pass "
            "the whole mesh, as init_device_mesh returned it, and not one of its dimensions."
        )


def unknown_dimensions(mesh: DeviceMesh) -> ValueError:
    return ValueError(
        f"The mesh has the dimensions {mesh.mesh_dim_names or tuple(mesh.shape)}, and Run cannot "
        "tell which are data parallel. Name them 'dp', 'tp' or both, as in init_device_mesh(..., "
        "mesh_dim_names=('dp', 'tp')). For hybrid sharding, have two in place of 'dp', and pass "
        "both to fully_shard."
    )


def _all_ranks(*, own_group: bool, reuse: bool) -> Communicator:
    """With `reuse`, ranks that are in a `Run`'s calls meet this one, and no group is left over."""
    if not dist.is_available() or (default := dist.group.WORLD) is None:
        return Communicator.alone()
    if not reuse or default not in _latest or (own_group and not _latest[default][1]):
        _latest[default] = Communicator.of_all_ranks(own_group=own_group), own_group
    return _latest[default][0]


class Topology:
    """The ranks of a run. Without a mesh, every rank is data parallel."""

    def __init__(self, mesh: DeviceMesh | None, comm: Communicator | None = None) -> None:
        self.mesh = mesh
        # FSDP or tensor parallel may use the default group, so samerun's messages use another.
        self.comm = comm or _all_ranks(own_group=mesh is not None, reuse=False)
        self.dp = self.shards = self.comm
        """The ranks with this one's "tp" coordinate, and those of them in its replica."""
        self.replicas = Communicator.alone()
        """The ranks that hold this one's shards under hybrid sharding, one in each replica."""
        self.links: dict[int, Link] = {}
        """This rank's two links in the ring of `replicas`, by the replica that sends."""
        self.groups: dict[str, dist.ProcessGroup] = {}
        """This rank's process group along each dimension of the mesh, by `roles_of`."""
        self.coordinates = [MeshCoordinate(shard=rank) for rank in range(self.comm.size)]
        """Each rank's coordinate, in rank order."""
        self._across_replicas: list[dist.ProcessGroup] = []
        self._has_aborted = False
        if mesh is not None:
            roles = roles_of(mesh)
            self.groups = dict(zip(roles, mesh.get_all_groups(), strict=True))
            self.dp = self.shards = _communicator(self.groups.get("shard"))
            indices = itertools.product(*map(range, mesh.shape))
            self.coordinates = [MeshCoordinate(**dict(zip(roles, i, strict=True))) for i in indices]
            if mesh.device_type != "cpu" and "tp" in self.groups:
                _initialize_dtensor_rng(mesh)
        self.coordinate = self.coordinates[self.comm.rank]
        self.connect_replicas()
        self.tp_size = self.comm.size // self.dp.size

    @classmethod
    def of_model(cls, call: str, meshes: Collection[DeviceMesh], tp_ranks: list[int]) -> Topology:
        """Arrange the ranks for forward passes of a model on `meshes`. `dp` can send nothing.

        `tp_ranks` compute a micro-batch together with this one. It is empty for a plain model.
        """
        self = cls(None, _all_ranks(own_group=bool(meshes), reuse=True))
        peers = tp_ranks or [self.comm.rank]
        places = self.comm.all_gather(call, (peers[0], peers.index(self.comm.rank)))
        numbers = {first: dp for dp, first in enumerate(sorted({first for first, _ in places}))}
        self.coordinates = [MeshCoordinate(0, numbers[first], tp) for first, tp in places]
        self.coordinate, self.tp_size = self.coordinates[self.comm.rank], len(peers)
        self.dp = Communicator(self.coordinate.shard, len(numbers))
        self.groups = {each.group_name: each for mesh in meshes for each in mesh.get_all_groups()}
        return self

    def connect_replicas(self) -> None:
        """Make new groups for all that is sent between replicas. This is a collective.

        Replicas do not run in step. So when all have failed in one backward pass, some may have
        started transfers that the others have not, which the next pass must not meet.
        """
        replicas, shards, tp_size = (last + 1 for last in self.coordinates[-1])
        if replicas == 1 or self._has_aborted:
            return
        while self._across_replicas:
            abandon_collectives(self._across_replicas.pop())
        rank_at = {at: rank for rank, at in enumerate(self.coordinates)}
        for tp in range(tp_size):
            if group := self._new_group([rank for at, rank in rank_at.items() if at.tp == tp]):
                self.dp = _communicator(group)
            for shard in range(shards):
                ring = [rank_at[MeshCoordinate(each, shard, tp)] for each in range(replicas)]
                if group := self._new_group(ring):
                    self.replicas = _communicator(group)
                for replica, source in enumerate(ring):
                    if group := self._new_group([source, ring[(replica + 1) % replicas]]):
                        self.links[replica] = Link(group, source)

    def _new_group(self, ranks: list[int]) -> dist.ProcessGroup | None:
        """Make a group, as all ranks must, and return it if this rank is in it."""
        group: dist.ProcessGroup = dist.new_group(ranks, timeout=group_timeout())
        if self.comm.rank not in ranks:
            return None
        self._across_replicas.append(group)
        return group

    def one_per_dp_rank(self, by_rank: list[T]) -> list[T]:
        """Given one value for each rank, keep the values of the ranks with "tp" coordinate 0."""
        return [each for each, at in zip(by_rank, self.coordinates, strict=True) if at.tp == 0]

    def reporting_failure(self) -> contextlib.AbstractContextManager[None]:
        """Wrap the `all_gather` by which this rank reports a failure in a sharded model's pass.

        Ranks blocked in the model's collectives cannot join it, so a long wait aborts those.
        """
        return self.comm.if_message_is_late(lambda _: self.abort_collectives())

    def abort_collectives(self) -> None:
        """Make all pending collectives fail on the mesh's groups, which are then unusable."""
        if not self._has_aborted:
            for group in (*self.groups.values(), *self._across_replicas):
                abandon_collectives(group)
        self._has_aborted = True


def _communicator(group: dist.ProcessGroup | None) -> Communicator:
    return Communicator(group.rank(), group.size(), group, group) if group else Communicator.alone()


def _initialize_dtensor_rng(mesh: DeviceMesh) -> None:
    """Make this process's first random DTensor, and leave the generators as they were.

    On an accelerator, the first random DTensor op copies rank 0's RNG state to all ranks. In a
    dropout layer, that would overwrite other micro-batches' seeds, or wait for an idle rank.
    """
    from torch.distributed.tensor import DTensor

    devices = [torch.get_device_module(mesh.device_type).current_device()]
    with torch.random.fork_rng(devices, device_type=mesh.device_type):
        DTensor.from_local(torch.empty(1, device=mesh.device_type), mesh).uniform_()
