"""A digest of everything that some values can reach, which is the same in every process.

A pickle would not do: it names a function without its code, and its bytes depend on addresses, the
order of sets and which strings are shared. So `Digester` walks functions and classes itself, and
uses `__reduce_ex__` only for other objects. It reads every array once, at memory speed.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import importlib.util
import io
import logging
import marshal
import os
import pathlib
import pickle
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, KeysView, Sequence, ValuesView
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from samerun._compat import hugging_face
from samerun._dataset.cache_key import bytecode
from samerun._samples.collate import is_tensor
from samerun._samples.global_rng import global_instances
from samerun._sources.base import Source
from samerun._storage.cache import inputs
from samerun._storage.file import LocalFile
from samerun._workers import mapped_arrays
from samerun._workers.object_graph import MEMOISED
from samerun._workers.user_code import is_user_class

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), type(...)})
_MARSHAL_VERSION = 2  # the last that does not record which strings are shared or interned
# Lists of `_FEW` or more values are taken for data, and digested `_RUN` values at a time.
_FEW, _RUN, _MOST_ATOMS, _MOST_LEVELS = 64, 256, 1 << 21, 6
_PLAIN = _ATOMS | {dict, list, tuple}
_BYTES_AT_A_TIME = 1 << 24
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # flags of a class
_LIKE_A_PATH = re.compile(r"[^\n\0]*(/[^\n\0]*|\.\w{1,10})")
_HASHED_BY_TYPE_ONLY = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Event,
    threading.Semaphore,
    logging.Logger,
    logging.Handler,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
# What Python and its tools put in a class, some of it only on first use.
_BOOKKEEPING = re.compile(
    r"_abc_impl|_value2member_map_|__(doc|module|firstlineno|slotnames|annotat\w+|dataclass_\w+"
    r"|orig_bases|parameters|classdictcell)__"
)


class Digester:
    """Hashes values, and collects the classes, paths and stateful objects that they refer to."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}  # the value is kept, so its id stays
        self._in_progress: dict[int, int] = {}  # the depth of each value that is being digested
        self._names: set[str] = set()  # names and short texts: any may name an attribute
        self._texts: set[str] = set()  # any may be a path
        self._namespaces: dict[int, dict[str, object]] = {}  # the globals of the user's modules
        self.classes: dict[str, type | None] = {}  # the user's; None if two share a name
        self._tokenizer_backends: list[Any] = []
        self.memories: list[tuple[object, bool]] = []
        """Objects with state that a digest misses, each with whether that state is in the key."""
        self._are_labels = False
        self._process_wide_ids = set(map(id, [*global_instances(), sys.stdout, sys.stderr]))

    def digest_with_lookups(self, value: object) -> bytes:
        """Digest a value and what its code may look up by name."""
        parts, done = [self.digest(value)], set[tuple[int, str]]()
        while True:  # Digesting a module's attribute may find more modules and names.
            wanted = [
                (number, name, namespace[name])
                for number, namespace in enumerate(self._namespaces.values())
                for name in sorted(namespace.keys() & self._names)
                if (number, name) not in done and not name.startswith("__")
            ]
            if not wanted:
                break
            for number, name, each in wanted:
                done.add((number, name))
                parts.append(_hash((number, name, self.digest(each))))
        if self._names & {"environ", "getenv"}:
            names = sorted(self._names & set(os.environ))
            parts.append(_hash([(name, os.environ[name]) for name in names]))
        if "argv" in self._names:
            parts.append(self.digest(sys.argv))
        if self._names & hugging_face.BACKEND_ATTRIBUTES:
            backends = self._tokenizer_backends
            parts.append(_hash([repr((each.padding, each.truncation)) for each in backends]))
        return _hash(parts)

    def paths(self) -> list[str]:
        """Return the existing files and folders that the digested texts name."""
        named = (os.path.expanduser(text) for text in self._texts if text.strip("./~"))
        found = (os.path.normpath(path) for path in named if os.path.exists(path))
        return [path for path in found if inputs.may_be_input(path)]

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _ATOMS:
            if kind is str:
                self._note_texts([value])
            return _hash(value)
        if (known := self._known.get(id(value))) is not None:
            return known[1]
        if id(value) in self._in_progress:
            return _hash(("cycle", len(self._in_progress) - self._in_progress[id(value)]))
        if kind in (list, tuple) and len(value) < _FEW and _ATOMS.issuperset(map(type, value)):
            self._note_texts(value)
            return _hash(value)
        self._in_progress[id(value)] = len(self._in_progress)
        digest = _hash(self._describe(value))
        del self._in_progress[id(value)]
        self._known[id(value)] = value, digest
        return digest

    def _each(self, values: Iterable[object]) -> list[object]:
        values = list(values)
        if _ATOMS.issuperset(map(type, values)):
            self._note_texts(values)
            return ["atoms", values]
        if len(values) < _FEW:
            return ["digests", *map(self.digest, values)]
        digests: list[object] = ["runs"]
        for at in range(0, len(values), _RUN):
            run = values[at : at + _RUN]
            if (atoms := _atoms_in(run)) is None:
                digests.append(_hash(("digests", *map(self.digest, run))))
            else:  # They are plain records, which can be hashed at once.
                self._note_texts(atoms)
                digests.append(_hash(("plain", run)))
        return digests

    def _each_label(self, values: Iterable[object]) -> list[object]:
        """`_each` for dict keys and code constants: a bare word such as "output" is no path."""
        before, self._are_labels = self._are_labels, True
        parts = self._each(values)
        self._are_labels = before
        return parts

    def _note_texts(self, values: Sequence[object]) -> None:
        texts = [value for value in values if type(value) is str and len(value) < 1024]
        if len(values) < _FEW:
            names = [text for text in texts if text.isidentifier()]
            self._names.update(names)
            if not self._are_labels:
                self._texts.update(names)
        self._texts.update(filter(_LIKE_A_PATH.fullmatch, set(texts)))

    def _describe(self, value: Any) -> object:
        """Return plain data that identifies the value, for hashing."""
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self._each(value)
        if kind in (dict, types.MappingProxyType):
            return "dict", self._each_label(value), self._each(value.values())
        if kind in (set, frozenset):
            # Where there are cycles, a digest depends on which value was met first.
            members = sorted(value, key=lambda member: str(getattr(member, "__qualname__", "")))
            return kind.__name__, sorted(map(self.digest, members))
        if id(value) in self._process_wide_ids or issubclass(kind, _HASHED_BY_TYPE_ONLY):
            return "shared", kind.__name__
        return (
            self._describe_code(value) or self._describe_data(value) or self._describe_pickle(value)
        )

    def _describe_code(self, value: Any) -> object:
        """Describe a function, a class, a module or a part of one, or return None."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            self._names.update(value.co_names)
            return "code", bytecode.behaviour(value), self._each_label(value.co_consts)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.MethodType:
            return "method", self._each([value.__func__, value.__self__])
        if kind is types.BuiltinFunctionType:
            owner = None if isinstance(value.__self__, types.ModuleType) else value.__self__
            is_capsule = type(owner).__name__.startswith(("PyCapsule", "pybind11"))
            return self._by_name(value), self.digest(None if is_capsule else owner)
        if issubclass(kind, property):
            return "property", self._each([value.fget, value.fset])
        if kind in (staticmethod, classmethod):
            return kind.__name__, self.digest(value.__func__)
        if kind is functools.cached_property:
            return "cached", self.digest(value.func)
        if kind is MEMOISED:
            is_named = hasattr(value, "__qualname__") and bytecode.is_in_library(value)
            self.memories.append((value, not is_named))
            return "cached", self.digest(value.__wrapped__)
        return None

    def _by_name(self, value: Any) -> object:
        module = str(value.__module__)
        self._names.add(value.__name__)
        return "library", module, value.__qualname__, bytecode.version(module)

    def _function(self, function: types.FunctionType) -> object:
        if bytecode.is_in_library(function):
            return self._by_name(function)
        cells = [_content(cell) for cell in function.__closure__ or ()]
        own = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
        parts = [function.__name__, self._each([*own, *cells])]
        space, package = function.__globals__, function.__globals__.get("__package__")
        if bytecode.is_library(space.get("__name__")):
            return "made by a library", parts, bytecode.version(space["__name__"])
        names, imports = bytecode.references(function.__code__)
        if {"globals", "eval"}.intersection(names):
            self._namespaces[id(space)] = space
        parts += [(name, self.digest(space[name])) for name in names if name in space]
        return "function", parts, [self._import(*each, package) for each in imports]

    def _import(self, name: str, members: tuple[str, ...], package: str | None) -> object:
        try:
            name = importlib.util.resolve_name(name, package)
            if bytecode.is_installed(name):
                return bytecode.version(name)
            top = __import__(name)
            return self._each([top, __import__(name, fromlist=members)])
        except ImportError:
            return "missing"

    def _module(self, module: types.ModuleType) -> object:
        name = module.__name__
        if bytecode.is_library(name):
            return "library", name, bytecode.version(name)
        self._namespaces[id(vars(module))] = vars(module)
        return "module", name, str(vars(module).get("__version__"))

    def _class(self, cls: type) -> object:
        is_native = not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE
        if is_native or bytecode.is_in_library(cls):
            return self._by_name(cls)
        name = f"{cls.__module__}:{cls.__qualname__}"
        self.classes[name] = None if name in self.classes else cls
        members = sorted(key for key in vars(cls) if not _BOOKKEEPING.fullmatch(key))
        values = [vars(cls)[key] for key in members]
        return "class", name, members, self._each([type(cls), *cls.__bases__, *values])

    def _describe_data(self, value: Any) -> object:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if is_tensor(value):
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
            raw = flat.view(sys.modules["torch"].uint8).numpy() if len(flat) else np.empty(0)
            header = str(value.dtype), tuple(value.shape), value.device.type, value.requires_grad
            return "tensor", header, self._array(raw), self._each([kind, vars(value)])
        if kind is memoryview:
            return "memory", value.format, self._array(np.asarray(value))
        if issubclass(kind, Source) and (version := value.version()) is not None:
            return "source", self.digest(kind), value.length, repr(version)
        if issubclass(kind, pathlib.PurePath):
            self._texts.add(str(value))
            return "path", str(value)
        if kind in _FILES and isinstance(value.name, str):
            if not value.mode.startswith(("a", "w", "x")):
                self._texts.add(value.name)
            return "file", value.name, value.mode
        if value is os.environ:
            self._names.add("environ")
            return "environment"
        if issubclass(kind, enum.Enum):
            return "member", value._name_, self._each([kind, value._value_])
        if issubclass(kind, KeysView | ValuesView):
            return "view", self._each(value)
        if kind is weakref.ref:
            return "weak", self.digest(value())
        if kind is threading.local:
            return "local", self.digest(vars(value))
        if (found := hugging_face.lasting_state(value)) is not None:
            self._tokenizer_backends += found[1]
            return "hugging face", self._each([kind, found[0]])
        return None

    def _array(self, array: Any) -> object:
        header = "array", repr(array.dtype), array.shape
        if array.dtype.hasobject or array.dtype.kind == "T":
            return header, self.digest(array.tolist())
        if not array.flags.writeable and (region := mapped_arrays.file_region(array)) is not None:
            with contextlib.suppress(mapped_arrays.ReplacedFileError):
                mapped_arrays.reduce(array)  # It raises if the path names another file by now.
                file = LocalFile.at(region.path, os.stat(region.path))
                return header, file.key, region.offset, region.strides
        digest, rows = xxhash.xxh3_128(), np.atleast_1d(array)
        step = max(1, _BYTES_AT_A_TIME * len(rows) // max(rows.nbytes, 1))
        count = len(rows) if rows.nbytes else 0
        for start in range(0, count, step):
            digest.update(np.ascontiguousarray(rows[start : start + step]).view(np.uint8).data)
        if array.dtype.kind == "U":
            self._note_texts(array.ravel().tolist())
        return header, digest.digest()

    def _describe_pickle(self, value: Any) -> object:
        reduce = copyreg.dispatch_table.get(type(value))
        found: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(found, str):
            pickle.dumps(value)  # fails unless the name leads to this very object
            module = str(getattr(value, "__module__", None))
            state = None if bytecode.is_library(module) else getattr(value, "__dict__", None)
            digests = self._each([type(value), state])
            return "global", found, module, bytecode.version(module), digests
        has_getstate = any("__getstate__" in vars(cls) for cls in type(value).__mro__[:-1])
        if has_getstate and is_user_class(type(value)):
            self.memories.append((value, False))  # It may leave out what it loads on first use.
        # Parts 3 and 4 are iterators over a list's or a dict's items.
        parts = [list(part) if at in (3, 4) and part else part for at, part in enumerate(found)]
        return "object", self._each([type(value), *parts])


def _atoms_in(level: list[Any]) -> list[object] | None:
    """Return the scalars and strings in nested containers, or None unless all is plain data."""
    atoms: list[object] = []
    for _ in range(_MOST_LEVELS):
        kinds = set(map(type, level))
        if kinds <= _ATOMS:
            return atoms + level
        containers = [value for value in level if type(value) not in _ATOMS]
        if not kinds <= _PLAIN or sum(map(len, containers)) > _MOST_ATOMS:
            return None
        atoms += [value for value in level if type(value) in _ATOMS]
        values = (each.values() for each in containers if type(each) is dict)
        level = [*chain.from_iterable(containers), *chain.from_iterable(values)]
    return None


def _content(cell: types.CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _hash(plain: Any) -> bytes:
    return xxhash.xxh3_128_digest(marshal.dumps(plain, _MARSHAL_VERSION))
