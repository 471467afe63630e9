"""How a run's ranks are arranged: which share out the data, and which share a micro-batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samerun._errors import show
from samerun.torch._comm.communicator import Ranks
from samerun.torch._comm.init import abandon_collectives

T = TypeVar("T")

# How long a rank that has failed waits for the others to fail too, before it cuts them off.
_FAILING_TOGETHER_S = 5.0


class Place(NamedTuple):
    dp: int
    tp: int


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, DeviceMesh | None):
        raise ValueError(
            f"mesh={show(mesh)} is not supported. Pass the DeviceMesh that the model is sharded on."
        )
    if mesh is None:
        return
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


class Topology:
    """Without a mesh, every rank is data parallel."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        # The model's own collectives may use the default group, so messages keep off it.
        self.ranks = Ranks.everyone(apart=mesh is not None)
        self.mesh, self.dp = mesh, self.ranks
        """`dp` holds this rank and those that have the same part of the model under TP."""
        self.places = [Place(rank, 0) for rank in range(self.ranks.size)]
        self.groups: dict[str, dist.ProcessGroup] = {}
        self._is_cut_off = False
        if mesh is not None:
            names = mesh.mesh_dim_names or ("dp",)
            self.groups = groups = dict(zip(names, mesh.get_all_groups(), strict=True))
            self.dp = Ranks.of(groups["dp"]) if "dp" in groups else Ranks.alone()
            inner = mesh.shape[-1] if mesh.ndim == 2 else 1
            pairs = (dict(zip(names, divmod(r, inner), strict=False)) for r in range(mesh.size()))
            self.places = [Place(pair.get("dp", 0), pair.get("tp", 0)) for pair in pairs]
        self.place = self.places[self.ranks.rank]
        self.tp_size = self.ranks.size // self.dp.size
        if mesh is not None and mesh.device_type != "cpu" and "tp" in self.groups:
            _wake_generator(mesh)

    def one_for_each_share(self, by_rank: list[T]) -> list[T]:
        """Return one rank's answer for each share of the data, in the shares' order."""
        return [each for each, place in zip(by_rank, self.places, strict=True) if not place.tp]

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """Wrap the telling of a failure, when the others may be in the model's collectives.

        They cannot hear of it there. So unless they soon fail too, their connections are cut.
        """
        with self.ranks.if_kept_waiting(_FAILING_TOGETHER_S, self.cut_off):
            yield

    def cut_off(self) -> None:
        for group in () if self._is_cut_off else self.groups.values():
            abandon_collectives(group)
        self._is_cut_off = True


def _wake_generator(mesh: DeviceMesh) -> None:
    """Get a process's first draw into a DTensor over with, and leave the generators as they were.

    On an accelerator that draw copies rank 0's generator to all ranks. In a dropout layer it would
    replace the other micro-batches' seeds, or wait for a rank that is idle.
    """
    from torch.distributed.tensor import DTensor

    own = [torch.get_device_module(mesh.device_type).current_device()]
    with torch.random.fork_rng(own, device_type=mesh.device_type):
        DTensor.from_local(torch.empty(1, device=mesh.device_type), mesh).uniform_()
