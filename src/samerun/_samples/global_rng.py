"""The global random generators that transforms use: those of `random`, `numpy.random` and torch.

A `GeneratorGuard` wraps the reading of one batch: it tells which generators were used, and
restores them afterwards. Exporting their states costs 50 microseconds, more than a cheap batch
takes to read. So each generator also has a *mark*, a quick copy of its memory that is only ever
compared. A state is exported only when the mark has changed, and is restored by the public API.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from samerun._compat.generators import HAS_QUICK_MARKS, numpy_marker, python_marker
from samerun._errors import check_int
from samerun._storage.threads import lock_of_process


@dataclass(eq=False)
class GlobalGenerator:
    name: str
    stream: int  # which of a sample's three seeds it takes
    seeder: Callable[[], Callable[[int], object]]  # returns the function that seeds it
    get_state: Callable[[], object]
    set_state: Callable[[Any], object]
    mark: Callable[[], object]  # returns a value that changes whenever the generator is used
    _saved: tuple[object, object] = (None, None)

    def save(self, mark: object) -> tuple[object, object]:
        """Return the generator's present `mark`, and its state."""
        if mark != self._saved[0]:
            self._saved = mark, self.get_state()
        return self._saved


def _numpy_state() -> object:
    state = _NUMPY.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # restores three times as fast
    return state


@functools.cache
def _torch_marker() -> Callable[[], object]:
    get_state = sys.modules["torch"].default_generator.get_state
    view = (ctypes.c_char * get_state().nbytes).from_address

    def mark() -> object:
        state = get_state()
        return view(state.data_ptr()).raw

    return mark


_PYTHON = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY = np.random.get_state.__self__  # type: ignore[attr-defined]
_python_mark = python_marker(_PYTHON) if HAS_QUICK_MARKS else _PYTHON.getstate
_numpy_mark = numpy_marker(_NUMPY) if HAS_QUICK_MARKS else lambda: pickle.dumps(_numpy_state())
_WITHOUT_TORCH = (
    GlobalGenerator(
        "random", 0, lambda: _PYTHON.seed, _PYTHON.getstate, _PYTHON.setstate, _python_mark
    ),
    GlobalGenerator(
        "numpy.random", 1, lambda: np.random.seed, _numpy_state, _NUMPY.set_state, _numpy_mark
    ),
)
_TORCH = GlobalGenerator(
    name="torch",
    stream=2,
    seeder=lambda: sys.modules["torch"].default_generator.manual_seed,
    get_state=lambda: sys.modules["torch"].default_generator.get_state(),
    set_state=lambda state: sys.modules["torch"].default_generator.set_state(state),
    mark=lambda: _torch_marker()(),
)
_WITH_TORCH = (*_WITHOUT_TORCH, _TORCH)


def global_instances() -> list[object]:
    """Return the generator objects of `random`, `numpy.random` and, if imported, torch."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [_PYTHON, _NUMPY] if torch is None else [_PYTHON, _NUMPY, torch]


def loaded_generators() -> tuple[GlobalGenerator, ...]:
    """Return the global generators of the libraries that this process has imported."""
    loaded = hasattr(sys.modules.get("torch"), "default_generator")
    return _WITH_TORCH if loaded else _WITHOUT_TORCH


def _marks() -> tuple[object, ...]:
    """Return the mark of each of the `loaded_generators`."""
    if hasattr(sys.modules.get("torch"), "default_generator"):
        return _python_mark(), _numpy_mark(), _torch_marker()()
    return _python_mark(), _numpy_mark()


# The marks that a guard last found on entering, and what it saved then.
_latest: tuple[tuple[object, ...], dict[GlobalGenerator, tuple[object, object]]] = (), {}

# The global generators are shared by all threads, so loaders in several threads take turns.
generator_lock = lock_of_process()
"""Returns the lock to hold around a `GeneratorGuard`."""


class GeneratorGuard:
    """Runs the user's code as a worker would, and leaves the caller's random state as it was.

    It restores the global generators on the way out. It also limits torch to one thread, as in a
    worker, because the bits of a large sum depend on the thread count.
    """

    def __enter__(self) -> Self:
        global _latest
        marks, (last_marks, saved) = _marks(), _latest
        if marks != last_marks:
            saved = {g: g.save(mark) for g, mark in zip(_WITH_TORCH, marks, strict=False)}
            _latest = marks, saved
        self._marks, self._saved = marks, saved
        self._threads = _limit_torch_to_one_thread() if _TORCH in saved else 1
        self.is_untouched = False
        """True while no generator can have been used. Clear it before running the user's code."""
        return self

    def __exit__(self, *_: object) -> None:
        if not self.is_untouched:
            for generator in self.moved():
                self.restore(generator)
        if self._threads != 1:
            sys.modules["torch"].set_num_threads(self._threads)

    def adopt(self) -> bool:
        """Guard torch's generator too if the user's code has just imported torch. True if so."""
        if _TORCH in self._saved or loaded_generators() is not _WITH_TORCH:
            return False
        self._saved = self._saved | {_TORCH: _TORCH.save(_TORCH.mark())}
        self._threads = _limit_torch_to_one_thread()
        return True

    def is_as_it_began(self) -> bool:
        """Return True only if no generator has been used or imported. It is faster than `moved`."""
        return _marks() == self._marks

    def moved(self, *, but: Container[GlobalGenerator] = ()) -> list[GlobalGenerator]:
        """Return the generators, other than `but`, that were used since the guard saved them."""
        return [g for g, (mark, _) in self._saved.items() if g not in but and g.mark() != mark]

    def restore(self, generator: GlobalGenerator) -> None:
        _, state = self._saved[generator]
        generator.set_state(state)
        self._saved = self._saved | {generator: (generator.mark(), state)}


def _limit_torch_to_one_thread() -> int:
    """Return the previous thread count."""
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
    if loaded_generators() is not _WITH_TORCH:
        return
    # `torch.manual_seed` would make slow calls for the devices that this build lacks.
    torch = sys.modules["torch"]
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
