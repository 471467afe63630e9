"""A pass to evaluate on, for trainers that gather results from all ranks. It moves no position.

Evaluation needs each sample once and every rank in every step, and may cut the epoch into other
batches for that. A sample's random numbers do not depend on the batch that it is in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._order.order import LastBatch, Skips


class EvaluationPass:
    """The whole of the loader's current epoch, in global batches of `size` rows."""

    def __init__(
        self, core: LoaderCore, size: int, micro_batch_size: int | None, last_batch: LastBatch
    ) -> None:
        order, epoch = core.order, core.cursor.epoch
        if order.kind == "mix":
            raise ValueError("A Mix is endless, so it cannot be evaluated. Evaluate its sources.")
        core.check_reads_each_sample("An evaluation")
        if order.kind == "stream":
            order = order.starting_at(0, epoch)
        order = replace(order, lengths=None)  # Results are gathered in the epoch's order.
        order = replace(order, global_batch_size=size, size_changes=(), has_size_dict=False)
        order = replace(order, last_batch=last_batch, first_step=0, skips=Skips())
        self.core = core
        self.schedule = core.schedule_of(order, micro_batch_size, per_round=1)
        self._start = (epoch - order.epoch_order.first_epoch) * order.steps_per_epoch

    @classmethod
    def of_equal_shares(cls, core: LoaderCore, last_batch: LastBatch) -> EvaluationPass:
        """Cut so that the ranks' rows, joined in rank order, are in order with any padding last."""
        check_has_no_holes(core)
        ranks, micro = core.world.world_size, core.micro_batch_size
        rows = micro or -(-core.order.global_batch_size // ranks)
        if last_batch == "keep":
            micro = rows  # A short last batch then fills the first ranks, and leaves others empty.
        return cls(core, rows * ranks, micro, last_batch)

    @classmethod
    def of_micro_batches(cls, core: LoaderCore, usual_rows: int | None) -> EvaluationPass:
        """Cut alike for any number of ranks. `usual_rows` is the default micro-batch size."""
        size = core.order.global_batch_size
        return cls(core, size, core.micro_batch_size or min(usual_rows or size, size), "keep")

    @classmethod
    def of_busy_ranks(cls, core: LoaderCore) -> EvaluationPass:
        """Cut so that every rank has rows in every step, and none of them is padding."""
        order, ranks, micro = core.order, core.world.world_size, core.micro_batch_size
        size, length = order.global_batch_size, order.epoch_order.length
        least = (ranks - 1) * (micro or 1) + 1  # the smallest batch that has rows for all ranks
        if order.kind == "dataset":
            if length < least:
                raise ValueError(
                    f"{length} samples leave some of the {ranks} ranks with nothing to evaluate. "
                    "Use fewer ranks" + (" or lower micro_batch_size." if micro else ".")
                )
            # The nearest size, a smaller one if possible, whose last batch is not below `least`.
            sizes = chain(range(size, least - 1, -1), range(max(size, least), length + 1))
            size = next(each for each in sizes if not 0 < length % each < least)
        return cls(core, size, micro, "keep")

    def __len__(self) -> int:
        if self.schedule.order.kind == "stream":
            raise TypeError("A Stream's length is unknown, so its loader has no len().")
        return self.schedule.order.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        stop = self.schedule.epoch_stop(self._start)
        return self.core.reader.steps(self.schedule, self._start, stop)


def check_has_no_holes(core: LoaderCore) -> None:
    if core.reader.skips_bad_rows:
        raise ValueError(
            "on_error='skip' leaves holes that gathering across ranks would fill with repeats. "
            "Evaluate with on_error='raise', on data.select(...) of the sound rows."
        )
