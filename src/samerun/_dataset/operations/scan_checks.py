"""The checks of the user's code that a scan makes, wherever its work happens to read samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samerun._dataset.checks.own_generators import GeneratorWatch
from samerun._dataset.recipe.sampling import Observer, observer
from samerun._workers.reach import MEMOISED, Reach

_FIRST_SAMPLES = 8


class _EnoughError(Exception):
    """Ends the work as soon as it has read samples, before it stores anything."""


class Checked:
    """A scan's work, which warns if the user's code draws from a generator of its own."""

    def __init__(self, work: Callable[..., Any]) -> None:
        self._work, self._watch = work, GeneratorWatch()

    def __call__(self, *arguments: Any) -> Any:
        return self._observed(self._watch.run, arguments)

    def has_memory(self) -> bool:
        """Tell whether the work uses values in a `functools.cache`, which workers do not get."""
        return any(each.cache_info().currsize for _, each in Reach(self._work).of_type(MEMOISED))

    def first_samples(self, *arguments: Any) -> list[Any]:
        """Return the first samples that the work would read, or none if it reads none."""
        samples: list[Any] = []

        def stop(compute: Callable[[], list[Any]], *_: object) -> list[Any]:
            samples.extend(compute()[:_FIRST_SAMPLES])
            raise _EnoughError

        try:
            self._observed(stop, arguments)
        except _EnoughError:
            return samples
        return []

    def _observed(self, observe: Observer, arguments: tuple[Any, ...]) -> Any:
        token = observer.set(observe)
        try:
            return self._work(*arguments)
        finally:
            observer.reset(token)
