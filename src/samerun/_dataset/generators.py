"""The three global generators that transforms draw from: `random`, `numpy.random` and torch's.

A `Guard` lends them out for one batch, tells which of them moved, and puts them back. Exporting
their states costs 50 microseconds, more than a cheap batch takes to read. So a generator also has a
*mark*: a quick copy of its memory that is only ever compared. States are exported when the mark has
changed, and always restored through the public API.
"""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from samerun._errors import check_int


class GlobalGenerator(ABC):
    name: str
    stream: int  # which of a sample's seeds it takes
    _saved: tuple[object, Any] = (None, None)

    @abstractmethod
    def seed(self, seed: int, /) -> object: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abstractmethod
    def mark(self) -> object:
        """Return a value that changes with every draw."""

    def save(self) -> tuple[object, Any]:
        """Return the mark and the state."""
        mark = self.mark()
        if mark != self._saved[0]:
            self._saved = mark, self.get_state()
        return self._saved


def _memory(instance: object, kind: type) -> bytes:
    """Copy the C fields of an extension object, without its reference count."""
    header = object.__basicsize__
    return ctypes.string_at(id(instance) + header, kind.__basicsize__ - header)


def _python_mark(generator: Any) -> object:
    return _memory(generator, random.Random.__mro__[1]), generator.gauss_next


def _numpy_mark(generator: Any) -> object:
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return pickle.dumps(generator.get_state(legacy=False))
    # The spare of a pair of normal draws lives in the RandomState, not in its bit generator.
    return _memory(generator, np.random.RandomState), _memory(bits, np.random.MT19937)


def _marks_see_every_draw() -> bool:
    """Try the marks on private generators, in case this Python or NumPy keeps state elsewhere."""
    if sys.implementation.name != "cpython":
        return False
    python, numpy = random.Random(0), np.random.RandomState(0)
    draws: list[Any] = [python.random, python.gauss, numpy.random_sample, numpy.standard_normal]
    seen = set()
    try:
        for draw in draws:
            for _ in range(3):
                draw()
                seen.add((_python_mark(python), _numpy_mark(numpy)))
    except AttributeError:
        return False
    return len(seen) == 12


_QUICK_MARKS = _marks_see_every_draw()


class _Python(GlobalGenerator):
    name, stream = "random", 0
    seed = staticmethod(random.seed)
    _instance = random.getstate.__self__  # type: ignore[attr-defined]

    def get_state(self) -> Any:
        return self._instance.getstate()

    def set_state(self, state: Any) -> None:
        self._instance.setstate(state)

    def mark(self) -> object:
        return _python_mark(self._instance) if _QUICK_MARKS else self.get_state()


class _NumPy(GlobalGenerator):
    name, stream = "numpy.random", 1
    seed = staticmethod(np.random.seed)
    _instance = np.random.get_state.__self__  # type: ignore[attr-defined]

    def get_state(self) -> Any:
        state = self._instance.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # restores three times as fast
        return state

    def set_state(self, state: Any) -> None:
        self._instance.set_state(state)

    def mark(self) -> object:
        return _numpy_mark(self._instance) if _QUICK_MARKS else pickle.dumps(self.get_state())


class _Torch(GlobalGenerator):
    name, stream = "torch", 2

    def seed(self, seed: int, /) -> object:
        return sys.modules["torch"].default_generator.manual_seed(seed)

    def get_state(self) -> Any:
        return sys.modules["torch"].default_generator.get_state()

    def set_state(self, state: Any) -> None:
        sys.modules["torch"].default_generator.set_state(state)

    def mark(self) -> object:
        state = self.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


_WITH_TORCH = (_Python(), _NumPy(), _Torch())
_WITHOUT_TORCH = _WITH_TORCH[:2]


def loaded_generators() -> tuple[GlobalGenerator, ...]:
    """Return the global generators of the libraries that this process has imported."""
    loaded = hasattr(sys.modules.get("torch"), "default_generator")
    return _WITH_TORCH if loaded else _WITHOUT_TORCH


class Guard:
    """Lets the user's code run as it would in a worker, and hides that from the caller.

    It restores the global generators on the way out. It also holds torch to one thread, as in a
    worker, because the bits of a large sum depend on the thread count.
    """

    def __enter__(self) -> Self:
        self._saved: dict[GlobalGenerator, tuple[object, Any]] = {}
        self._threads = 1
        self.adopt()
        return self

    def __exit__(self, *_: object) -> None:
        for generator in self._saved:
            if self.moved(generator):
                self.restore(generator)
        if self._threads != 1:
            sys.modules["torch"].set_num_threads(self._threads)

    def adopt(self) -> bool:
        """Take on generators that were imported since the last call. Return whether there were."""
        generators = loaded_generators()
        if len(generators) <= len(self._saved):
            return False
        for generator in generators[len(self._saved) :]:
            self._saved[generator] = generator.save()
        if generators is _WITH_TORCH:
            self._threads = sys.modules["torch"].get_num_threads()
            if self._threads != 1:
                sys.modules["torch"].set_num_threads(1)
        return True

    def moved(self, generator: GlobalGenerator) -> bool:
        return generator.mark() != self._saved[generator][0]

    def restore(self, generator: GlobalGenerator) -> None:
        generator.set_state(self._saved[generator][1])
        self._saved[generator] = generator.mark(), self._saved[generator][1]


def seed_all(seed: int) -> None:
    """Seed `random`, `numpy.random` and, if it is imported, torch.

    For torch this equals `torch.manual_seed(seed)`, on every device.
    """
    seed = check_seed(seed)
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else [seed & 0xFFFF_FFFF, seed >> 32])
    if loaded_generators() is _WITH_TORCH:
        torch = sys.modules["torch"]
        if torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else True:
            torch.manual_seed(seed)
        else:
            # A build with no accelerator has only this generator, and this is 100 times as fast.
            torch.default_generator.manual_seed(seed)


def check_seed(seed: int) -> int:
    seed = check_int("seed", seed, minimum=0)
    if seed >= 2**64:
        raise ValueError(f"seed={seed} is too large. Pass a whole number below 2**64.")
    return seed
