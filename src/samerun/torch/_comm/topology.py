"""How a run's ranks are arranged in the device mesh.

Ranks that differ along "dp" are data parallel, and get different micro-batches. Ranks that differ
along "tp" are tensor parallel, and compute one micro-batch together.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Collection
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samerun._errors import show
from samerun._world import World
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.init import abandon_collectives

T = TypeVar("T")

# For a default group, the latest communicator of all its ranks, and whether it has its own group.
_latest: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Communicator, bool]]
_latest = weakref.WeakKeyDictionary()


class MeshCoordinate(NamedTuple):
    dp: int = 0
    tp: int = 0


def world(mesh: DeviceMesh | dist.ProcessGroup) -> World:
    """Return this rank's place in a one-dimensional mesh, such as `mesh["dp"]`, or in a group.

    A loader given this world hands equal rows to ranks that differ only along other dimensions.
    """
    if isinstance(mesh, DeviceMesh):
        if mesh.ndim != 1:
            names = mesh.mesh_dim_names
            way_out = f"one of {names}" if names else "named with mesh_dim_names="
            raise ValueError(
                f"The mesh has {mesh.ndim} dimensions, of sizes {tuple(mesh.shape)}. Pass only the "
                f"data-parallel one ({way_out}), as in world(mesh['dp'])."
            )
        if (coordinate := mesh.get_coordinate()) is not None:
            return World(coordinate[0], mesh.size())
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
    names = mesh.mesh_dim_names or ("dp",) * mesh.ndim
    if sorted(names) not in (["dp"], ["tp"], ["dp", "tp"]):
        raise ValueError(
            f"The mesh has the dimensions {mesh.mesh_dim_names or tuple(mesh.shape)}. Name them "
            "'dp', 'tp' or both, as in init_device_mesh(..., mesh_dim_names=('dp', 'tp'))."
        )
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError(
            f"The mesh holds the ranks {show(mesh.mesh.tolist())} of {dist.get_world_size()}. Pass "
            "the whole mesh, as init_device_mesh returned it, and not one of its dimensions."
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
        self.dp = self.comm
        """The data-parallel group: this rank and those with the same "tp" coordinate."""
        self.groups: dict[str, dist.ProcessGroup] = {}
        """This rank's process group along each dimension of the mesh."""
        self.coordinates = [MeshCoordinate(dp=rank) for rank in range(self.comm.size)]
        """Each rank's coordinate, in rank order."""
        if mesh is not None:
            names = mesh.mesh_dim_names or ("dp",)
            self.groups = dict(zip(names, mesh.get_all_groups(), strict=True))
            dp = self.groups.get("dp")
            self.dp = Communicator(dp.rank(), dp.size(), dp, dp) if dp else Communicator.alone()
            indices = itertools.product(*map(range, mesh.shape))
            self.coordinates = [MeshCoordinate(**dict(zip(names, i, strict=True))) for i in indices]
            if mesh.device_type != "cpu" and "tp" in self.groups:
                _initialize_dtensor_rng(mesh)
        self.coordinate = self.coordinates[self.comm.rank]
        self.tp_size = self.comm.size // self.dp.size
        self._has_aborted = False

    @classmethod
    def of_model(cls, call: str, meshes: Collection[DeviceMesh], tp_ranks: list[int]) -> Topology:
        """Arrange the ranks for forward passes of a model on `meshes`. `dp` can send nothing.

        `tp_ranks` compute a micro-batch together with this one. It is empty for a plain model.
        """
        self = cls(None, _all_ranks(own_group=bool(meshes), reuse=True))
        peers = tp_ranks or [self.comm.rank]
        places = self.comm.all_gather(call, (peers[0], peers.index(self.comm.rank)))
        numbers = {first: dp for dp, first in enumerate(sorted({first for first, _ in places}))}
        self.coordinates = [MeshCoordinate(numbers[first], tp) for first, tp in places]
        self.coordinate, self.tp_size = self.coordinates[self.comm.rank], len(peers)
        self.dp = Communicator(self.coordinate.dp, len(numbers))
        self.groups = {each.group_name: each for mesh in meshes for each in mesh.get_all_groups()}
        return self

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
            for group in self.groups.values():
                abandon_collectives(group)
        self._has_aborted = True


def _initialize_dtensor_rng(mesh: DeviceMesh) -> None:
    """Make this process's first random DTensor, and leave the generators as they were.

    On an accelerator, the first random DTensor op copies rank 0's RNG state to all ranks. In a
    dropout layer, that would overwrite other micro-batches' seeds, or wait for an idle rank.
    """
    from torch.distributed.tensor import DTensor

    devices = [torch.get_device_module(mesh.device_type).current_device()]
    with torch.random.fork_rng(devices, device_type=mesh.device_type):
        DTensor.from_local(torch.empty(1, device=mesh.device_type), mesh).uniform_()
