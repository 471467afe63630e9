# TRANSITION: this whole file.
from __future__ import annotations

from samerun._loader.loader import Loader, core_of
from samerun._loader.loader import check_loader as check_loader
from samerun._world import World


def serve(loader: Loader, world: World) -> None:
    core_of(loader).serve(world)
