"""A quick way to tell whether a generator of `random` or `numpy.random` has been used.

A *marker* returns a copy of the generator's memory, which is only ever compared with an earlier
copy. It relies on where CPython and NumPy keep the state, so `HAS_QUICK_MARKS` says whether a trial
on private generators saw every use. If not, callers compare exported states instead.
"""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Marker = Callable[[], object]


def python_marker(generator: Any) -> Marker:
    memory = _memory(generator, random.Random.__mro__[1])
    return lambda: (memory.raw, generator.gauss_next)


def numpy_marker(generator: np.random.RandomState) -> Marker:
    bits = generator._bit_generator
    # Normal numbers come in pairs, and the spare one is in the RandomState, not its bit generator.
    outer = _memory(generator, np.random.RandomState)
    inner = _memory(bits, np.random.MT19937) if type(bits) is np.random.MT19937 else None

    def mark() -> object:
        if inner is None or generator._bit_generator is not bits:
            return pickle.dumps(generator.get_state(legacy=False))
        return outer.raw, inner.raw

    return mark


def _memory(instance: object, kind: type) -> ctypes.Array[ctypes.c_char]:
    """Return a live view of an extension object's C fields, without its reference count.

    The caller must keep the object alive.
    """
    header = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(instance) + header)


def _marks_see_every_use() -> bool:
    if sys.implementation.name != "cpython":
        return False
    python, numpy = random.Random(0), np.random.RandomState(0)
    uses: list[Marker] = [python.random, python.gauss, numpy.random_sample, numpy.standard_normal]
    seen = set()
    try:
        python_mark, numpy_mark = python_marker(python), numpy_marker(numpy)
        for use in uses:
            for _ in range(3):
                use()
                seen.add((python_mark(), numpy_mark()))
    except AttributeError:
        return False
    return len(seen) == 12


HAS_QUICK_MARKS = _marks_see_every_use()
