"""Private names of torch's `DataLoader`, which the audit patches to see each batch being made."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from samerun._compat import TORCH

_FEATURE = "The audit of a DataLoader"
_FETCH_MODULE = "torch.utils.data._utils.fetch"


def watch_data_loaders(
    on_fetch: Callable[[Callable[[], Any], Any, list[object], Any, int], object],
    on_delivery: Callable[[int], None],
) -> None:
    """Make every `DataLoader` of this process and its forks report what it does.

    `on_fetch(fetch, index, owners, iterator, number)` must return `fetch()`, the batch. `number`
    counts the fetcher's batches, `owners` are the data set and the collate function, and `iterator`
    is an iterable data set's iterator, or None. `on_delivery` gets each yielded batch's worker id.
    """
    kinds = "_MapDatasetFetcher", "_IterableDatasetFetcher"
    delivery = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._process_data"
    TORCH.require(_FEATURE, delivery, *(f"{_FETCH_MODULE}:{kind}.fetch" for kind in kinds))

    def watched(original: Callable[..., object], *, is_iterable: bool) -> Callable[..., object]:
        def fetch(fetcher: Any, index: object) -> object:
            TORCH.require_of(fetcher, _FEATURE, "dataset", "collate_fn")
            iterator = None
            if is_iterable:
                TORCH.require_of(fetcher, _FEATURE, "dataset_iter")
                iterator = fetcher.dataset_iter
            fetcher.audited = number = getattr(fetcher, "audited", 0) + 1
            owners = [fetcher.dataset, fetcher.collate_fn]
            return on_fetch(lambda: original(fetcher, index), index, owners, iterator, number)

        return fetch

    def deliver(iterator: object, data: object, worker: int) -> object:
        on_delivery(worker)
        return process_data(iterator, data, worker)

    indexed, iterable = (getattr(sys.modules[_FETCH_MODULE], kind) for kind in kinds)
    indexed.fetch = watched(indexed.fetch, is_iterable=False)
    iterable.fetch = watched(iterable.fetch, is_iterable=True)
    with_workers: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    process_data = with_workers._process_data
    if process_data.__code__.co_argcount == 3:  # Older releases do not pass the worker.
        with_workers._process_data = deliver
    elif TORCH.is_at_least(TORCH.oldest):
        raise TORCH.refusal(_FEATURE, "does not tell _process_data a batch's worker")
