"""Detecting user functions that return a reused buffer, and copying their results.

Copying everything would double the cost of a cheap sample. So a function's first results are copied
as they come and checked at the end of their batch, and later batches are checked within a budget of
0.2% of the run time. Only a function that is seen to reuse memory has all of its results copied.

An object that neighbouring results share, such as one mask for all, is a *constant* until it
changes. A batch with a new or a changed constant is computed again. A small constant is compared
after every sample, since it may change for one sample and change back.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from samerun._samples.batches import IMMUTABLE
from samerun._samples.collate import is_tensor
from samerun._samples.snapshots import addresses, differ, snapshot
from samerun._workers import user_warnings

_FIRST_ROWS, _FIRST_BATCHES = 256, 2
_FEW = 4  # A batch with fewer results than this shows too little, and is checked with earlier ones.
PAUSE_PER_SECOND_SPENT = 500
_MOST_CONSTANTS = 16
_SMALL_BYTES, _SMALL_ITEMS = 2**16, 2**12


class CopiedResult(NamedTuple):
    result: Any
    copy: object


class ReuseCheck:
    """Finds out whether one function reuses memory.

    While `is_due`, pass each result to `keep` and the batch's copies to `results_or_copies`.
    Otherwise pass the batch's results to `is_suspect`.
    """

    def __init__(self) -> None:
        self.is_reused = False
        self._due_at = -math.inf
        self._rows = self._batches = self._results = 0
        self._recent: deque[tuple[Hashable, object]] = deque(maxlen=_FEW)
        self._constants: dict[int, CopiedResult] = {}
        self.small_constants: list[Callable[[], bool]] = []
        """Each tells whether a small constant has changed. If any exist, call `watching`."""
        self._previous: object = None  # the last result in this batch
        self._copying_s = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @property
    def knows_little(self) -> bool:
        """Whether the results so far are too few to show reuse, so that they must be copied."""
        return self._results < _FEW

    def trust(self) -> None:
        """End all checks, for a function that is known not to reuse memory."""
        self._due_at = math.inf

    def watching(self, function: Callable[[Any], object]) -> Callable[[Any], object]:
        """Return `function`, with a look at the small constants after each call."""

        def call_and_look(item: object) -> object:
            result = function(item)
            for has_changed in self.small_constants:
                try:
                    self.is_reused |= has_changed()
                except Exception:  # It holds an array by now, so `!=` gives no single answer.
                    self.is_reused = True
            return result

        return call_and_look

    def is_suspect(self, results: list[object]) -> bool:
        """Return whether results may have overwritten each other. If so, `is_due` turns true."""
        shared = _shared(results[-2], results[-1]) if len(results) > 1 else []
        if self._due_at == math.inf:
            return False
        if self.is_reused or (shared and self._has_new_constant(shared)):
            self._due_at = -math.inf
            return True
        return False

    def _has_new_constant(self, shared: list[object]) -> bool:
        """Record shared objects as constants, and return whether one is new or has changed."""
        count = len(self._constants)
        for part in shared:
            if known := self._constants.get(id(part)):
                self.is_reused |= differ(part, known.copy)
            elif len(self._constants) < _MOST_CONSTANTS and any(addresses(part)):
                self._constants[id(part)] = CopiedResult(part, snapshot(part, objects=True))
                if has_changed := _quick_check(part):
                    self.small_constants.append(has_changed)
        return self.is_reused or len(self._constants) > count

    def keep(self, result: object) -> CopiedResult:
        """Copy a result before the next call can overwrite it."""
        start, shared = time.monotonic(), []
        if not self.is_reused:
            shared = _shared(self._previous, result)
            self._has_new_constant(shared)
            self._previous = result
        known = {} if self.is_reused else self._constants
        copies = {id(part): known[id(part)].copy for part in shared if id(part) in known}
        kept = CopiedResult(result, _copy(result, copies))
        self._copying_s += time.monotonic() - start
        return kept

    def results_or_copies(
        self, kept: list[CopiedResult], keys: Sequence[Hashable], rows: int
    ) -> list[Any]:
        """Return a batch's results, or their copies. Equal `keys` mark the same sample."""
        start, is_late = time.monotonic(), self._due_at > -math.inf
        self._previous = None
        if not self.is_reused:
            results = [each.result for each in kept]
            self.is_reused = any(differ(each.result, each.copy) for each in kept[:-1])
            if self.is_reused and is_late:
                user_warnings.warn(
                    "A __getitem__ or a transform has begun to return memory that it fills again "
                    "for later samples. Its results are copied from now on, but earlier batches "
                    "may have held one sample's values in place of another's. Return a copy."
                )
            self.is_reused |= self.shares_memory(results, keys, rows, start)
        if self.is_reused:
            self._due_at = -math.inf
        return [each.copy if self.is_reused or self.knows_little else each.result for each in kept]

    def shares_memory(
        self, results: list[object], keys: Sequence[Hashable], rows: int, since: float
    ) -> bool:
        """Return whether many results lie at one address, even if their values are equal so far."""
        by_key = dict(zip(keys, results, strict=True))
        self._rows, self._batches = self._rows + rows, self._batches + 1
        self._results += len(by_key)
        if len(by_key) < _FEW:
            earlier = dict(self._recent)
            self._recent.extend(by_key.items())
            by_key = earlier | by_key
        ignored = self._constants if len(results) > 1 else ()
        used = (set(addresses(result, but=ignored)) for result in by_key.values())
        counts = Counter(chain.from_iterable(used))
        if self._rows >= _FIRST_ROWS and self._batches >= _FIRST_BATCHES and self._results > _FEW:
            spent_s = time.monotonic() - since + self._copying_s
            self._due_at = since + PAUSE_PER_SECOND_SPENT * spent_s
            self._recent.clear()
        self._copying_s = 0.0
        return max(counts.values(), default=0) >= max(2, len(by_key) // _FEW)


def _shared(a: Any, b: Any) -> list[object]:
    """Return the mutable objects that two results share: the whole, or same-position fields."""
    kind = type(a)
    if kind is not type(b):
        return []
    if a is b and kind is not tuple:
        return [] if kind in IMMUTABLE else [a]
    if kind is dict:
        a, b = a.values(), b.values()
    elif kind is not tuple:
        return []
    if not any(map(operator.is_, a, b)):  # The usual case, found faster.
        return []
    return [x for x, y in zip(a, b, strict=False) if x is y and type(x) not in IMMUTABLE]


def _quick_check(part: Any) -> Callable[[], bool] | None:
    """Return a function that tells whether a small object differs from what it is now."""
    if is_tensor(part) and part.is_cpu and part.nbytes <= _SMALL_BYTES:
        if type(part) is sys.modules["torch"].Tensor and not part.is_nested:
            return _tensor_check(part)
        return functools.partial(differ, part, snapshot(part))  # It may lack its own storage.
    if type(part) is np.ndarray and part.nbytes <= _SMALL_BYTES:
        first = part.tobytes()
        return lambda: part.tobytes() != first
    if type(part) in (list, dict, bytearray) and len(part) <= _SMALL_ITEMS:
        items, copy = part.values() if type(part) is dict else part, part.copy()
        return (lambda: part != copy) if IMMUTABLE.issuperset(map(type, items)) else None
    return None


def _tensor_check(tensor: Any) -> Callable[[], bool]:
    """Compare the bytes in place. `equal` is slower, and `numpy()` forbids resizing for good."""
    packed, size = tensor.contiguous(), tensor.nbytes
    view, shape = (ctypes.c_char * size).from_address, packed.shape
    first = view(packed.data_ptr()).raw

    def has_changed() -> bool:
        now = tensor.contiguous()
        return (
            now.nbytes != size or now.shape != shape or not first.startswith(view(now.data_ptr()))
        )

    return has_changed


def _copy(result: object, copies: dict[int, object]) -> object:
    """Copy a result, reusing the `copies` of its parts (keyed by `id`)."""
    if id(result) in copies:
        return copies[id(result)]
    if copies and type(result) is dict:
        return {key: _copy(part, copies) for key, part in result.items()}
    if copies and type(result) is tuple:
        return tuple(_copy(part, copies) for part in result)
    return snapshot(result, objects=True)


ReuseChecks = defaultdict[Hashable, ReuseCheck]  # one for each function of a data set
