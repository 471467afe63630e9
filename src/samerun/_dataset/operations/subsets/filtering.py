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

from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.operations.scan import cached_bytes, check_workers, chunks_of, scan
from samerun._dataset.operations.subsets.picking import SAMPLES_AT_A_TIME
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.sampling import read_samples
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.types import Sample, Transform


def filtered(recipe: Recipe, predicate: object, workers: int | None) -> Recipe:
    workers = check_workers(workers)
    keep: Callable[[Ids], Ids]
    if isinstance(predicate, getattr(sys.modules.get("pyarrow.compute"), "Expression", ())):
        from samerun._dataset.operations.subsets.expressions import ExpressionFilter

        keep = by_expression = ExpressionFilter(recipe, predicate)
        key = cache_key("filter by expression", recipe, by_expression.serialized)
        chunk_size = by_expression.picker.chunk_size
    elif callable(predicate):
        # As the last transform, the predicate is seeded like one, and its failure names the sample.
        keep = functools.partial(_accepted, recipe.map(functools.partial(_accepts, predicate)))
        key, chunk_size = cache_key("filter", recipe, predicate), SAMPLES_AT_A_TIME
    else:
        raise TypeError(
            f"filter() takes a function of a sample or a pyarrow.compute expression, not "
            f"{show(predicate)}. For a mask, use select(numpy.flatnonzero(mask))."
        )

    def kept_ids() -> Iterator[Ids]:
        chunks = chunks_of(recipe.length, chunk_size)
        return scan(keep, chunks, workers=workers, what="filter()", total=recipe.length)

    ids = np.frombuffer(cached_bytes(key, kept_ids, "filter()"), np.int64)
    return recipe.select(ids, is_filter=True)


def _accepted(answers: Recipe, ids: Ids) -> Ids:
    return ids.compress(np.array(read_samples(answers, ids), bool))


def _accepts(predicate: Transform, sample: Sample) -> bool:
    answer: Any = predicate(sample)
    if answer is True or answer is False:
        return answer
    if isinstance(answer, pa.Scalar):
        answer = answer.as_py()
    if inspect.iscoroutine(answer):
        answer.close()  # Otherwise Python would also warn that nobody awaited it.
    # Python would call all of these true, or judge them by their length.
    is_unfinished = inspect.isawaitable(answer) or isinstance(answer, Iterator) or callable(answer)
    is_array = isinstance(answer, pa.Array | pa.ChunkedArray)
    if is_unfinished or is_array or any(size != 1 for size in getattr(answer, "shape", ())):
        raise TypeError(
            f"The predicate of filter() returned {show(answer)}, which is neither true nor false. "
            "Return one bool, with any() or all() if there are several."
        )
    return bool(answer)
