"""Noticing an edit of the copy of a step's batch that Lightning's hooks get."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from samerun._compat.torch.core import version_of


class ShownBatch:
    def __init__(self, batch: object) -> None:
        self._batch, self._leaves = batch, list(_leaves(batch))  # Kept, so that no id is reused.
        self._marks = list(map(_mark, self._leaves))

    def is_edited(self) -> bool:
        return list(map(_mark, _leaves(self._batch))) != self._marks


def _leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(part)
    else:
        yield tree


def _mark(leaf: object) -> tuple[int, int]:
    """An edit in place changes a tensor's version, unless it was made in inference mode."""
    if isinstance(leaf, torch.Tensor) and not leaf.is_inference():
        return id(leaf), version_of(leaf)
    return id(leaf), 0
