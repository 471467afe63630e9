# TRANSITION: this whole file.
from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from samerun._loader.evaluation import EvaluationPass
from samerun._loader.loader import Loader, core_of
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS


def onwards(loader: Loader, stop_epoch: int = ENDLESS) -> Iterator[Step]:
    return core_of(loader).read_epochs(stop_epoch)


def as_tensors(loader: Loader, batch: Any) -> Any:
    return core_of(loader).reader.as_tensors(batch)


def lend_collate(loader: Loader, collate: Any) -> None:
    core_of(loader).lend_collate(collate)


class Evaluation(EvaluationPass):
    loader: Loader

    @classmethod
    def of_equal_shares(cls, loader: Any, last_batch: Any) -> Any:
        made: Any = super().of_equal_shares(core_of(loader), last_batch)
        made.loader = loader
        return made

    @classmethod
    def of_busy_ranks(cls, loader: Any) -> Any:
        made: Any = super().of_busy_ranks(core_of(loader))
        made.loader = loader
        return made
