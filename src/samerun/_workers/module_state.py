"""Giving a worker's modules the values that they have in the training process.

A script that sets `config.SIZE = 224` expects its transforms to see 224, as they do with no
workers. A fresh import would quietly give them the default. So `Packer` pickles each variable on
its own, and `ImportHook` replaces the worker's value if it differs. That costs one copy of those
values, for all workers together. Programs rely on these heuristics, so do not add more.

A value that does not pickle, say because it holds a file or lock, is sent member by member, and the
worker keeps its own unpicklable members. So are classes and functions, which pickle by name.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import io
import os
import pickle
import re
import resource
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from samerun._samples.collate import is_tensor
from samerun._samples.global_rng import GeneratorGuard
from samerun._workers import batch_pickling, mapped_arrays, pickling, user_code
from samerun._workers.user_code import Definition

_ABSENT = object()
_DEFAULTS = "__defaults__", "__kwdefaults__"
_HANDLES: tuple[type, ...] = (*pickling.LOCKS, io.IOBase, type(os.environ))
# Code that keeps a descriptor or a pid under a name, perhaps only on first use.
_STORES_A_HANDLE = re.compile(
    rb"(\w+)(?:\[.*\])?(?: *:[^=\n]+)? *= *"
    rb"(?:os\.(?:open|dup|memfd_create|getpid)\(|[\w.]+\.fileno\(\))"
)
_FIRST_DESCRIPTOR = 331  # a number that no setting is likely to equal

# In a worker: the `Packer`'s arrays, and the descriptors that importing the user's modules opened.
_arrays: list[object] = []
_own_descriptors: set[int] = set()


@dataclass(eq=False)
class Pickled:
    buffers: list[bytes | pickle.PickleBuffer]
    has_identity: bool
    """Whether all variables that refer to this value must share one object in the worker."""


@dataclass(eq=False)
class ByMember:
    """The members of a module, class, function, container or object that is not itself sent."""

    kind: str
    """The `_kind()` that the worker's object must have, or else it is not updated."""
    members: dict[str | int, Pickled | ByMember] = field(default_factory=dict)


class Packer:
    """Pickles the globals of the user's modules that a worker may import to run `work`."""

    def __init__(self, work: pickling.WorkPickler) -> None:
        self._work = work
        self._packed: dict[int, tuple[object, Pickled | ByMember]] = {}
        self.modules: dict[str, ByMember] = {}
        self.arrays: list[object] = []  # and tensors, which the pickles refer to by position
        for module in filter(user_code.is_importable, _modules_named_in(work.stream.getvalue())):
            work.add_module(module)
        with warnings.catch_warnings(action="ignore"):  # The user did not ask to pickle these.
            # Pickling a variable can bring up more modules.
            while names := [name for name in work.modules if name not in self.modules]:
                self.modules |= {name: self._by_member(work.modules[name], name) for name in names}

    def _by_member(self, owner: object, module: str) -> ByMember:
        packed = ByMember(_kind(owner))
        self._packed[id(owner)] = owner, packed
        for key, value in list(_members(owner).items()):
            if isinstance(owner, type) and isinstance(value, property | classmethod):
                continue
            if _is_defined_in(value, module, owner, key):
                _, known = self._packed.get(id(value), (None, None))
                if not isinstance(known, ByMember):
                    known = self._by_member(value, module)
                packed.members[key] = known
            elif type(key) in (str, int) and not _is_set_by_python(owner, key, value):
                packed.members[key] = self._pack(value, module)
        return packed

    def _pack(self, value: object, module: str) -> Pickled | ByMember:
        _, known = self._packed.get(id(value), (None, None))
        # A class or function goes by member only where it is defined, and by name elsewhere.
        if isinstance(known, Pickled) or (known and not isinstance(value, Definition)):
            return known
        pickler, count = _VariablePickler(self._work, self.arrays), len(self.arrays)
        try:
            pickler.dump(value)
        except Exception:
            del self.arrays[count:]
            return self._by_member(value, module) if _has_members(value) else ByMember("")
        # Classes of the main script must come back as themselves. Others are found by name.
        from_script = [cls for cls in pickler.classes if cls.__module__ == "__main__"]
        self._work.classes |= {cls: id(cls) for cls in from_script}
        stream, *buffers = pickler.buffers()
        has_identity = not isinstance(value, int | str)
        pickled = Pickled([bytes(stream), *map(pickle.PickleBuffer, buffers)], has_identity)
        self._packed[id(value)] = value, pickled
        return pickled


def _modules_named_in(pickled: bytes) -> Iterator[ModuleType]:
    """Yield the user's loaded modules that a pickle names, or that their sources name in turn."""
    loaded = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
    own = filter(user_code.is_user_module, loaded)
    unseen = {module: module.__name__.rpartition(".")[2].encode() for module in own}
    # Searching the text also finds an import inside a function. A chance match is harmless.
    texts = [pickled]
    while texts:
        text = texts.pop()
        for module in [module for module, word in unseen.items() if word in text]:
            del unseen[module]
            texts.append(user_code.source_of(module))
            yield module


class _VariablePickler(pickling.WorkPickler):
    """Refuses files and locks. Arrays go in the work's pickle, which may hold them already."""

    def __init__(self, work: pickling.WorkPickler, arrays: list[object]) -> None:
        super().__init__(work.cleanup)
        self.modules, self._arrays = work.modules, arrays

    def reducer_override(self, value: Any) -> object:
        is_array = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if is_array or (is_tensor(value) and batch_pickling.is_plain_tensor(value)):
            self._arrays.append(value)
            return _array_at, (len(self._arrays) - 1,)
        if isinstance(value, _HANDLES) or (is_tensor(value) and not value.is_cpu):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to one process")
        return super().reducer_override(value)


def _array_at(position: int) -> object:
    return _arrays[position]


class ImportHook:
    """Updates each of a worker's modules once: now if it is imported, or else as soon as it is.

    `mine` is the worker's own value, and `parents` is the training process's.
    """

    def __init__(self, modules: dict[str, ByMember], arrays: list[object]) -> None:
        _arrays[:] = arrays
        self._pending, self._is_busy = modules, False
        self._handles: set[str] = set()
        self._values: dict[Pickled, object] = {}
        self._updated: dict[int, tuple[object, ByMember]] = {}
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
            with GeneratorGuard():
                with noting_descriptors():
                    execute()
                while ready := [name for name in self._pending if name in sys.modules]:
                    module, packed = sys.modules[ready[0]], self._pending.pop(ready[0])
                    names = _STORES_A_HANDLE.findall(user_code.source_of(module))
                    self._handles.update(map(bytes.decode, names))
                    with noting_descriptors():  # An update may import more.
                        self._update(module, packed, module.__name__)
        finally:
            self._is_busy = False

    def _update(self, owner: object, packed: ByMember, name: str) -> None:
        self._updated[id(owner)] = owner, packed
        members = _members(owner)
        for key, member in packed.members.items():
            mine = members.get(key, _ABSENT)
            try:
                value = self._value(mine, member, f"{name}.{key}")
                if value is not mine and not self._is_handle(key, value):
                    _assign(owner, key, value)
            except Exception as error:
                warnings.warn(
                    f"A loader worker could not take over {name}.{key} ({type(error).__name__}: "
                    f"{error}). If the data depends on it, make it picklable or pass workers=0.",
                    stacklevel=1,
                )

    def _value(self, mine: object, packed: Pickled | ByMember, name: str) -> object:
        """Return what a variable should hold, which may be `mine` with its members updated."""
        if isinstance(packed, ByMember):
            if mine is _ABSENT or _kind(mine) != packed.kind:
                return mine
            if id(mine) in self._updated:
                if self._updated[id(mine)][1] is packed:
                    return mine
                mine = copy.copy(mine)  # one object here, but two in the training process
            self._update(mine, packed, name)
            return mine
        if not packed.has_identity or packed not in self._values:
            self._values[packed] = self._merge(mine, batch_pickling.loads(packed.buffers), set())
        return self._values[packed]

    def _merge(self, mine: Any, parents: Any, seen: set[int]) -> object:
        """Return `parents`, but keep the worker's handles, and equal parts such as sentinels."""
        with contextlib.suppress(Exception):  # When in doubt, they differ.
            if _same(mine, parents, {}):
                return mine
        if type(mine) is type(parents) is tuple and len(mine) == len(parents):
            return tuple(self._merge(a, b, seen) for a, b in zip(mine, parents, strict=True))
        is_named = isinstance(parents, Definition | enum.Enum)
        if type(mine) is not type(parents) or is_named or id(parents) in seen:
            return parents
        seen.add(id(parents))
        own = _members(mine)
        for key, value in list(_members(parents).items()):
            if key in own:
                is_handle = self._is_handle(key, value)
                kept = own[key] if is_handle else self._merge(own[key], value, seen)
                if kept is not value:
                    _assign(parents, key, kept)
        return parents

    def _is_handle(self, key: object, value: object) -> bool:
        numbers = _members(value).values() if isinstance(value, dict | list) else [value]
        return key in self._handles and all(type(number) is int for number in numbers)


@contextlib.contextmanager
def noting_descriptors() -> Iterator[None]:
    """Record the file descriptors that the block opens, which the worker's variables must keep."""
    # Occupy the low descriptors meanwhile, so a setting like `SCALE = 3` cannot equal a new one.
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
        _own_descriptors.update(fd for fd in opened if fd >= _FIRST_DESCRIPTOR)


def _open_descriptors() -> set[int]:
    # The listing includes its own descriptor, which is closed by now.
    return {int(fd) for fd in os.listdir("/dev/fd") if os.path.lexists(f"/dev/fd/{fd}")}


def _kind(value: object) -> str:
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    return value.__qualname__ if isinstance(value, type) else type(value).__qualname__


def _is_defined_in(value: object, module: str, owner: object, key: object) -> bool:
    """Say whether a value is a class or function that importing `module` puts at `owner.key`."""
    if not isinstance(value, type | FunctionType) or isinstance(value, enum.EnumType):
        return False
    if isinstance(owner, FunctionType):  # what a decorator wraps
        return vars(owner).get("__wrapped__") is value
    prefix = f"{owner.__qualname__}." if isinstance(owner, type) else ""
    is_scope = isinstance(owner, type | ModuleType)
    return is_scope and (value.__module__, value.__qualname__) == (module, f"{prefix}{key}")


def _is_set_by_python(owner: object, key: str, value: object) -> bool:
    """Say whether Python itself put a member in a module or class, as `__file__` or a slot."""
    if not isinstance(owner, type | ModuleType):
        return False
    if isinstance(value, FunctionType):
        return key.startswith("__") and value.__module__ != "__main__"
    is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, staticmethod)
    return key.startswith("__") or (is_descriptor and isinstance(owner, type))


def _has_members(value: object) -> bool:
    if isinstance(value, Definition):
        return False
    if isinstance(value, dict | list) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        return True
    module = user_code.module_of(type(value))
    return module is not None and user_code.is_user_module(module)


def _members(owner: object) -> dict[Any, object]:
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, list):
        return dict(enumerate(owner))
    if isinstance(owner, FunctionType):
        # Its defaults by attribute name, and its closure's values by position.
        found: dict[Any, object] = {name: getattr(owner, name) for name in _DEFAULTS}
        for index, cell in enumerate(owner.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty cell
                found[index] = cell.cell_contents
        return found
    return getattr(owner, "__dict__", {})


def _assign(owner: object, key: Any, value: object) -> None:
    if isinstance(owner, list):
        owner[key : key + 1] = [value]
    elif isinstance(owner, FunctionType) and isinstance(key, int):
        assert owner.__closure__ is not None
        owner.__closure__[key].cell_contents = value
    elif isinstance(owner, type | FunctionType):
        setattr(owner, key, value)
    else:
        _members(owner)[key] = value


def _same(a: Any, b: Any, seen: dict[tuple[int, int], object]) -> bool:
    """Say whether the worker's value `a` is equivalent to the training process's `b`."""
    if a is b or (id(a), id(b)) in seen:
        return True
    if isinstance(a, np.ndarray) and type(b) is np.ndarray and not a.dtype.hasobject:
        first, second = mapped_arrays.file_region(a), mapped_arrays.file_region(b)
        if first or second:
            return first == second  # without reading the files
        return type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)
    if type(a) is not type(b) or isinstance(a, type | ModuleType):
        return False
    if type(a) in (int, str):
        if a == b or a in _own_descriptors:
            return True
        return str(a).replace(str(os.getpid()), str(os.getppid())) == str(b)  # made from the pid
    if type(a) in (float, complex):
        return repr(a) == repr(b)  # NaN equals itself, and -0.0 is not 0.0.
    if type(a) in (bool, bytes, bytearray, CodeType, re.Pattern):
        return bool(a == b)
    if type(a) in (set, frozenset) and a == b:
        return True
    if is_tensor(a):
        return bool(a.dtype == b.dtype and a.equal(b))
    seen[id(a), id(b)] = a, b  # held, so that their ids are not used again
    return all(_same(x, y, seen) for x, y in zip(_pieces(a), _pieces(b), strict=True))


def _pieces(value: Any) -> Iterable[object]:
    """Return a value's parts, as pickling sees them."""
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, FunctionType):
        return value.__module__, value.__code__, _members(value)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [id(value)]  # pickled by name, and these are two objects
    return [list(piece) if isinstance(piece, Iterator) else piece for piece in reduced]
