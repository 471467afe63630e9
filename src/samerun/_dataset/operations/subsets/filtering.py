"""`filter`: one pass decides which ids stay, and the host's cache keeps them.

The result is a selection, so it reads, shuffles and resumes as cheaply as any data set. Its index
takes 8 bytes for each kept row, is written as the pass goes, and is mapped rather than loaded.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from samerun._dataset.cache_key.key import identity
from samerun._dataset.dataset import Dataset, from_node
from samerun._dataset.operations.scan import check_workers, remembered, scan, scan_ids
from samerun._dataset.operations.subsets.picking import SAMPLES_AT_A_TIME, chunks
from samerun._dataset.recipe.nodes import Selected
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._storage.cache.store import Write

_WHAT = "filter()"


def filtered(data: Dataset, predicate: Any, workers: int | None) -> Dataset:
    workers = check_workers(workers)
    if isinstance(predicate, getattr(sys.modules.get("pyarrow.compute"), "Expression", ())):
        from samerun._dataset.operations.subsets.expressions import Sieve

        sieve = Sieve(data, predicate)
        key = identity("filter by expression", data, sieve.stored)
        run = functools.partial(scan_ids, sieve, sieve.picker.chunks(), total=len(data))
    elif callable(predicate):
        key = identity("filter", data, predicate)
        run = functools.partial(_scan_samples, data, predicate)
    else:
        raise TypeError(
            f"filter() takes a function of a sample or a pyarrow.compute expression, not "
            f"{show(predicate)}. For a mask, use select(numpy.flatnonzero(mask))."
        )

    def build(write: Write) -> None:
        for kept in run(workers=workers, what=_WHAT):
            write(kept)

    ids = np.frombuffer(remembered(key, build, _WHAT), np.int64)
    return from_node(Selected(data._node, ids, is_sieve=True), data._batch_functions)


def _scan_samples(
    data: Dataset, predicate: Callable[[Any], Any], *, workers: int | None, what: str
) -> Iterator[Ids]:
    # As the last transform, the predicate is seeded like one, and its failure names the sample.
    verdicts = data.map(functools.partial(_verdict, predicate))
    every = chunks(len(data), SAMPLES_AT_A_TIME)
    return scan(verdicts, _accepted, every, workers=workers, what=what, draws="freeze")


def _accepted(verdicts: list[bool], ids: Ids) -> Ids:
    return ids.compress(verdicts)


def _verdict(predicate: Callable[[Any], Any], sample: Any) -> bool:
    answer = predicate(sample)
    if answer is True or answer is False:
        return answer
    if isinstance(answer, pa.Scalar):
        answer = answer.as_py()
    if inspect.iscoroutine(answer):
        answer.close()  # or Python would also warn that nobody awaited it
    # Python would call all of these true, or judge them by their length.
    is_unfinished = inspect.isawaitable(answer) or isinstance(answer, Iterator) or callable(answer)
    is_many = isinstance(answer, pa.Array | pa.ChunkedArray) or (
        any(size != 1 for size in getattr(answer, "shape", ()))
    )
    if is_unfinished or is_many:
        raise TypeError(
            f"The predicate of filter() returned {show(answer)}, which is neither true nor false. "
            "Return one bool, with any() or all() if there are several."
        )
    return bool(answer)
