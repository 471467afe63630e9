"""The three global generators that transforms draw from: `random`, `numpy.random` and torch's.

A `Guard` lends them out for one batch, tells which of them moved, and puts them back. Exporting
their states costs 50 microseconds, more than a cheap batch takes to read. So a generator also has a
*mark*: a quick copy of its memory that is only ever compared. States are exported when the mark has
changed, and always restored through the public API.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import random
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from samerun._errors import check_int


class GlobalGenerator(ABC):
    name: str
    stream: int  # which of a sample's seeds it takes
    mark: Callable[[], object]  # returns a value that changes with every draw
    _saved: tuple[object, Any] = (None, None)

    @abstractmethod
    def seed(self, seed: int, /) -> object: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    def save(self) -> tuple[object, Any]:
        """Return the mark and the state."""
        mark = self.mark()
        if mark != self._saved[0]:
            self._saved = mark, self.get_state()
        return self._saved


def _memory(instance: object, kind: type) -> Any:
    """Return a live view of an extension object's C fields, without its reference count.

    The caller must keep the object alive.
    """
    header = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(instance) + header)


def _python_marker(generator: Any) -> Callable[[], object]:
    memory = _memory(generator, random.Random.__mro__[1])
    return lambda: (memory.raw, generator.gauss_next)


def _numpy_marker(generator: Any) -> Callable[[], object]:
    bits = generator._bit_generator
    # The spare of a pair of normal draws lives in the RandomState, not in its bit generator.
    outer = _memory(generator, np.random.RandomState)
    inner = _memory(bits, np.random.MT19937) if type(bits) is np.random.MT19937 else None

    def mark() -> object:
        if inner is None or generator._bit_generator is not bits:
            return pickle.dumps(generator.get_state(legacy=False))
        return outer.raw, inner.raw

    return mark


def _marks_see_every_draw() -> bool:
    """Try the marks on private generators, in case this Python or NumPy keeps state elsewhere."""
    if sys.implementation.name != "cpython":
        return False
    python, numpy = random.Random(0), np.random.RandomState(0)
    draws: list[Any] = [python.random, python.gauss, numpy.random_sample, numpy.standard_normal]
    seen = set()
    try:
        python_mark, numpy_mark = _python_marker(python), _numpy_marker(numpy)
        for draw in draws:
            for _ in range(3):
                draw()
                seen.add((python_mark(), numpy_mark()))
    except AttributeError:
        return False
    return len(seen) == 12


_QUICK_MARKS = _marks_see_every_draw()


class _Python(GlobalGenerator):
    name, stream = "random", 0
    seed = staticmethod(random.seed)
    _instance = random.getstate.__self__  # type: ignore[attr-defined]

    def __init__(self) -> None:
        self.mark = _python_marker(self._instance) if _QUICK_MARKS else self.get_state

    def get_state(self) -> Any:
        return self._instance.getstate()

    def set_state(self, state: Any) -> None:
        self._instance.setstate(state)


class _NumPy(GlobalGenerator):
    name, stream = "numpy.random", 1
    seed = staticmethod(np.random.seed)
    _instance = np.random.get_state.__self__  # type: ignore[attr-defined]

    def __init__(self) -> None:
        self.mark = _numpy_marker(self._instance) if _QUICK_MARKS else self._exported

    def _exported(self) -> bytes:
        return pickle.dumps(self.get_state())

    def get_state(self) -> Any:
        state = self._instance.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # restores three times as fast
        return state

    def set_state(self, state: Any) -> None:
        self._instance.set_state(state)


class _Torch(GlobalGenerator):
    name, stream = "torch", 2

    def __init__(self) -> None:
        self.mark = _torch_mark

    def seed(self, seed: int, /) -> object:
        return sys.modules["torch"].default_generator.manual_seed(seed)

    def get_state(self) -> Any:
        return sys.modules["torch"].default_generator.get_state()

    def set_state(self, state: Any) -> None:
        sys.modules["torch"].default_generator.set_state(state)


def _torch_mark() -> object:
    state = sys.modules["torch"].default_generator.get_state()
    return (ctypes.c_char * state.nbytes).from_address(state.data_ptr()).raw


_WITH_TORCH = (_Python(), _NumPy(), _Torch())
_WITHOUT_TORCH = _WITH_TORCH[:2]


def loaded_generators() -> tuple[GlobalGenerator, ...]:
    """Return the global generators of the libraries that this process has imported."""
    loaded = hasattr(sys.modules.get("torch"), "default_generator")
    return _WITH_TORCH if loaded else _WITHOUT_TORCH


# The global generators are shared by all threads, so loaders in several threads take turns.
_turn = threading.RLock()


def _reset_turn() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_reset_turn)


def turn() -> AbstractContextManager[object]:
    """Return the lock to hold around a `Guard`."""
    return _turn


class Guard:
    """Lets the user's code run as it would in a worker, and hides that from the caller.

    It restores the global generators on the way out. It also holds torch to one thread, as in a
    worker, because the bits of a large sum depend on the thread count.
    """

    def __enter__(self) -> Self:
        self._known = loaded_generators()
        self._saved = {generator: generator.save() for generator in self._known}
        self._threads = _hold_torch_to_one_thread() if self._known is _WITH_TORCH else 1
        self.is_untouched = False
        """Set while no generator can have moved. Clear it before running the user's code."""
        return self

    def __exit__(self, *_: object) -> None:
        for generator in () if self.is_untouched else self.moved():
            self.restore(generator)
        if self._threads != 1:
            sys.modules["torch"].set_num_threads(self._threads)

    def adopt(self) -> bool:
        """Take on torch's generator if torch was imported just now. Return whether it was."""
        if self._known is _WITH_TORCH or loaded_generators() is not _WITH_TORCH:
            return False
        self._known = _WITH_TORCH
        self._saved[_WITH_TORCH[-1]] = _WITH_TORCH[-1].save()
        self._threads = _hold_torch_to_one_thread()
        return True

    def moved(self, *, but: Container[GlobalGenerator] = ()) -> list[GlobalGenerator]:
        return [g for g, (mark, _) in self._saved.items() if g not in but and g.mark() != mark]

    def restore(self, generator: GlobalGenerator) -> None:
        generator.set_state(self._saved[generator][1])
        self._saved[generator] = generator.mark(), self._saved[generator][1]


def _hold_torch_to_one_thread() -> int:
    """Return how many it had."""
    threads: int = sys.modules["torch"].get_num_threads()
    if threads != 1:
        sys.modules["torch"].set_num_threads(1)
    return threads


def seed_all(seed: int) -> None:
    """Seed `random`, `numpy.random` and, if it is imported, torch.

    For torch this equals `torch.manual_seed(seed)`, on every device.
    """
    seed = check_seed(seed)
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else [seed & 0xFFFF_FFFF, seed >> 32])
    if loaded_generators() is _WITH_TORCH:
        _seed_torch(sys.modules["torch"], seed)


def _seed_torch(torch: Any, seed: int) -> None:
    """`torch.manual_seed` spends most of its time on kinds of device that the build lacks."""
    device = torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else "unknown"
    if device == torch.device("cuda"):
        torch.cuda.manual_seed_all(seed)
    elif device is not None:
        torch.manual_seed(seed)
    torch.default_generator.manual_seed(seed)


def check_seed(seed: int) -> int:
    seed = check_int("seed", seed, minimum=0)
    if seed >= 2**64:
        raise ValueError(f"seed={seed} is too large. Pass a whole number below 2**64.")
    return seed
