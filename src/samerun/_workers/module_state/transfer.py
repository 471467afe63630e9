"""The two ends of the transfer: `pack` in the training process, and `restore` in a worker."""

from __future__ import annotations

import functools
import io
import os
import pickle
import warnings
from typing import Any, NamedTuple

import numpy as np

from samerun._samples.collate import is_tensor
from samerun._workers import batch_pickling, pickling, user_code
from samerun._workers.module_state import handles, imports, variables

_HANDLES: tuple[type, ...] = (*pickling.LOCKS, io.IOBase, type(os.environ))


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

    for module in imports.named_in(work.stream.getvalue()):
        if user_code.is_importable(module):
            work.add_module(module)
    packer = variables.Packer(dumps)
    with warnings.catch_warnings(action="ignore"):  # Nobody asked for these values to be pickled.
        # Pickling a variable can bring up more modules.
        while names := [name for name in work.modules if name not in state.modules]:
            for name in names:
                state.modules[name] = packer.by_member(work.modules[name], name)
    return state


unpickling = handles.noting_descriptors
"""The context in which a worker must unpickle its work, which imports the user's modules."""


def restore(state: ModuleState) -> None:
    """Update the modules that are imported, and each of the others as soon as it is."""
    update = variables.Unpacker(state.arrays).update_module
    imports.AfterImport({name: functools.partial(update, v) for name, v in state.modules.items()})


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
