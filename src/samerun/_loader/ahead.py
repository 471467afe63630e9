# TRANSITION: this whole file.
from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from samerun._loader.loader import Loader, core_of
from samerun._loader.loader import check_loader as check_loader
from samerun._loader.step import Step
from samerun._world import World


def read_ahead(loader: Loader, **options: Any) -> Iterator[Step]:
    return core_of(loader).read_ahead(**options)


def consume(loader: Loader) -> None:
    core_of(loader).cursor.consume()


def serve(loader: Loader, world: World) -> None:
    core_of(loader).serve(world)
