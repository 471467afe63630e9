"""Reading many samples at once as `data[i]` gives them, and noticing whether any of them draws."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from samerun._dataset.checks.reuse import Reuses
from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe.nodes import Functions, Node
from samerun._dataset.recipe.reader import Collate, Context, Reader
from samerun._errors import name_samples
from samerun._order.seeds import Ids
from samerun._samples.global_rng import Guard, turn
from samerun._samples.sample_rng import Draws, Scope, call_on_batch

# Takes a function that computes samples, their count and the node that it reads. Returns them.
Observer = Callable[[Callable[[], list[Any]], int, Node], list[Any]]

observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
"""Set by a scan, to check the user's code wherever its work reads samples."""

_reuses: weakref.WeakKeyDictionary[Node, Reuses] = weakref.WeakKeyDictionary()


def read_samples(data: Dataset, ids: Ids, refuser: str | None) -> list[Any]:
    """Return `[data[i] for i in ids]`. If `refuser` names a call, drawing is an error."""
    if not len(ids):
        return []
    if (observe := observer.get()) is None:
        return _read(data, ids, refuser)
    token = observer.set(None)  # A source may read samples of its own.
    try:
        return observe(lambda: _read(data, ids, refuser), len(ids), data._by_sample())
    finally:
        observer.reset(token)


def _read(data: Dataset, ids: Ids, refuser: str | None) -> list[Any]:
    node = data._by_sample()
    reader = _WatchingReader(node, _reuses.setdefault(data._node, Reuses()))
    with turn():
        with Guard() as guard:
            # With a micro-batch seed, the reader leaves a batch function's draws for us to judge.
            samples = reader.samples(ids, Context(0, 0, 0, guard))
        if (drawn := reader.drawn()) and refuser:
            raise ValueError(
                f"A transform before {refuser} drew from {' and '.join(drawn)}, somewhere in "
                f"{name_samples(ids.tolist())}. Stored samples would repeat those draws in every "
                f"epoch. Move the random map() after {refuser}. To freeze draws on purpose, seed a "
                "generator of your own from the sample, or use save()."
            )
        # A batch's draws would depend on where it was cut.
        return [data[index] for index in ids.tolist()] if drawn and node.stage else samples


class _WatchedDraws(Draws):
    def __init__(self) -> None:
        super().__init__()
        self.others: set[str] = set()

    def names(self) -> list[str]:
        return sorted(self.others | {generator.name for generator in self._drawn})

    def each(self, guard: Guard, function: Callable[[Any], Any], scope: Scope) -> list[Any]:
        results = super().each(guard, function, scope)
        if scope.used_rng:
            self.others.add("samerun.rng()")
        return results


class _WatchingReader(Reader):
    def __init__(self, node: Node, reuses: Reuses) -> None:
        super().__init__(node, (), None, is_watched=False)
        self._reuses = reuses
        self._draws = self._watched = _WatchedDraws()

    def drawn(self) -> list[str]:
        return self._watched.names()

    def _batch(
        self,
        node: Node,
        functions: Functions,
        custom: Collate | None,
        node_ids: Ids,
        ids: Ids,
        context: Context,
    ) -> Any:
        def watched(function: Callable[[Any], Any], batch: Any) -> Any:
            result, drew = call_on_batch(context.guard, function, batch, None, ids)
            self._watched.others.update(drew)
            return result

        functions = tuple(functools.partial(watched, function) for function in functions)
        return super()._batch(node, functions, custom, node_ids, ids, context)
