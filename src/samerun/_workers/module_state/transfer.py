"""The two ends of the transfer: `pack` in the training process, and `ImportHook` in a worker."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import resource
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple

import numpy as np

from samerun._samples.collate import is_tensor
from samerun._samples.global_rng import Guard
from samerun._workers import batch_pickling, pickling, user_code
from samerun._workers.module_state import compare, variables

_HANDLES: tuple[type, ...] = (*pickling.LOCKS, io.IOBase, type(os.environ))
_FIRST_DESCRIPTOR = 331  # a number that no setting is likely to equal


class ModuleState(NamedTuple):
    modules: dict[str, variables.ByMember]
    arrays: list[object]
    """The arrays and tensors in the variables, which their pickles refer to by position."""


def pack(work: pickling.WorkPickler) -> ModuleState:
    """Return the variables of the modules that a worker may import for what `work` has pickled."""
    state = ModuleState({}, [])

    def dumps(value: object) -> variables.Pickled:
        pickler, count = _VariablePickler(work, state.arrays), len(state.arrays)
        try:
            pickler.dump(value)
        except Exception:
            del state.arrays[count:]
            raise
        # Classes of the main script must come back as themselves. Others are found by name.
        work.classes |= {c: n for c, n in pickler.classes.items() if c.__module__ == "__main__"}
        stream, *buffers = pickler.buffers()
        has_identity = not isinstance(value, int | str)
        return variables.Pickled(bytes(stream), [*map(pickle.PickleBuffer, buffers)], has_identity)

    for module in _modules_named_in(work.stream.getvalue()):
        if user_code.is_importable(module):
            work.add_module(module)
    packer = variables.Packer(dumps)
    with warnings.catch_warnings(action="ignore"):  # Nobody asked for these values to be pickled.
        # Pickling a variable can bring up more modules.
        while names := [name for name in work.modules if name not in state.modules]:
            for name in names:
                state.modules[name] = packer.by_member(work.modules[name], name)
    return state


def _modules_named_in(pickled: bytes) -> Iterator[types.ModuleType]:
    """Yield the user's loaded modules that a pickle names, or that their sources name in turn.

    Searching the text also finds an import inside a function. A chance match is harmless.
    """
    loaded = [m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType)]
    own = filter(user_code.is_user_module, loaded)
    unseen = {module: module.__name__.rpartition(".")[2].encode() for module in own}
    texts = [pickled]
    while texts:
        text = texts.pop()
        for module in [module for module, word in unseen.items() if word in text]:
            del unseen[module]
            texts.append(user_code.source_of(module))
            yield module


class _VariablePickler(pickling.WorkPickler):
    """Refuses handles, and leaves arrays to the work's pickle, which may hold them already."""

    def __init__(self, work: pickling.WorkPickler, arrays: list[object]) -> None:
        super().__init__(work.cleanup)
        self.modules, self._arrays = work.modules, arrays

    def persistent_id(self, value: Any) -> int | None:
        is_array = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if not is_array and not (is_tensor(value) and batch_pickling.is_plain_tensor(value)):
            return None
        self._arrays.append(value)
        return len(self._arrays) - 1

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, _HANDLES) or (is_tensor(value) and not value.is_cpu):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to one process")
        return super().reducer_override(value)


class ImportHook:
    """Updates each module's variables once: now if it is imported, or else as soon as it is."""

    def __init__(self, state: ModuleState) -> None:
        self._pending, self._unpacker = state.modules, variables.Unpacker(state.arrays)
        self._is_busy = False
        sys.meta_path.insert(0, self)
        self._run(lambda: None)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._pending or self._is_busy:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute, loader = spec.loader.exec_module, vars(spec.loader)
            loader["exec_module"] = lambda module: self._run(lambda: execute(module))
        return spec

    def _run(self, execute: Callable[[], None]) -> None:
        # Updates wait for the outermost import, since they may need a module that is half run.
        self._is_busy = True
        try:
            # The training process has these modules already, so the random numbers that their
            # import takes must not come from the current sample's.
            with Guard():
                with noting_descriptors():
                    execute()
                while ready := [name for name in self._pending if name in sys.modules]:
                    with noting_descriptors():  # An update may import more.
                        packed = self._pending.pop(ready[0])
                        self._unpacker.update_module(packed, sys.modules[ready[0]])
        finally:
            self._is_busy = False


@contextlib.contextmanager
def noting_descriptors() -> Iterator[None]:
    """Record the file descriptors that the block opens, which the worker's variables must keep.

    `SCALE = 3` must not pass for a descriptor, so the low numbers are kept occupied meanwhile.
    """
    with contextlib.ExitStack() as occupied:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY or limit >= 2 * _FIRST_DESCRIPTOR:
            fd = 0
            while fd < _FIRST_DESCRIPTOR - 1:
                fd = os.open(os.devnull, os.O_RDONLY)
                occupied.callback(os.close, fd)
        before = _open_descriptors()
        yield
        opened = _open_descriptors() - before
        compare.own_descriptors.update(fd for fd in opened if fd >= _FIRST_DESCRIPTOR)


def _open_descriptors() -> set[int]:
    # The listing includes its own descriptor, which is closed by now.
    return {int(fd) for fd in os.listdir("/dev/fd") if os.path.lexists(f"/dev/fd/{fd}")}
