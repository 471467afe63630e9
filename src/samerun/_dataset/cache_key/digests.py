"""A digest of everything that some values can reach, which is the same in every process.

A pickle would not do: it names a function without its code, and its bytes depend on addresses,
the order of sets and which strings are shared. So this walk follows code itself, and asks only
other objects what they would pickle. It reads every array once, at the speed of memory.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import importlib
import importlib.util
import io
import json
import logging
import marshal
import os
import pathlib
import pickle
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, KeysView, ValuesView
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from samerun._dataset.cache_key import bytecode
from samerun._samples.collate import is_tensor
from samerun._sources.base import Source
from samerun._storage.cache import inputs
from samerun._storage.file import LocalFile
from samerun._workers import maps, reach

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), type(...)})
_MARSHAL_VERSION = 2  # the last that does not record which strings are shared or interned
_FEW, _RUN, _MOST_ATOMS, _MOST_LEVELS = 64, 256, 1 << 21, 6
_PLAIN = _ATOMS | {dict, list, tuple}
_BYTES_AT_A_TIME = 1 << 24
_LIKE_A_PATH = re.compile(r"[^\n\0]*(/[^\n\0]*|\.\w{1,10})")
_WITHOUT_CONTENT = (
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
# What calling a tokenizer or loading a data set changes, without changing any result.
_INCIDENTAL = frozenset({"deprecation_warnings", "cache", "_fingerprint"})


class Walk:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}  # the value is kept, so its id stays
        self._open: dict[int, int] = {}
        self._words: set[str] = set()  # names and short texts: any may name an attribute
        self.texts: set[str] = set()  # any may be a path
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._classes: dict[str, type | None] = {}
        self._backends: list[Any] = []
        self.memories: list[tuple[Any, bool]] = []
        """What may remember more than its digest shows, and whether that should count too."""
        self._are_labels = False
        generators: list[Any] = [random.getstate, np.random.get_state]
        self._shared = {id(method.__self__) for method in generators}
        self._shared |= {id(sys.stdout), id(sys.stderr)}
        self._shared.add(id(getattr(sys.modules.get("torch"), "default_generator", sys.stdout)))

    def whole(self, value: object) -> bytes:
        """Return the digest of a value, and of what its code may look up by name."""
        parts, done = [self.digest(value)], set[tuple[int, str]]()
        while wanted := [
            (number, name, namespace[name])
            for number, namespace in enumerate(self._namespaces.values())
            for name in sorted(namespace.keys() & self._words)
            if (number, name) not in done and not name.startswith("__")
        ]:
            done.update(found[:2] for found in wanted)
            parts += [_of((number, name, self.digest(each))) for number, name, each in wanted]
        if self._words & {"environ", "getenv"}:
            parts.append(_of([(n, os.environ[n]) for n in sorted(self._words & set(os.environ))]))
        if "argv" in self._words:
            parts.append(self.digest(sys.argv))
        if self._words & {"backend_tokenizer", "_tokenizer"}:
            parts.append(_of([repr((each.padding, each.truncation)) for each in self._backends]))
        return _of(parts)

    def paths(self) -> list[str]:
        named = (os.path.expanduser(text) for text in self.texts if text.strip("./~"))
        found = (os.path.normpath(path) for path in named if os.path.exists(path))
        return [path for path in found if inputs.may_be_input(path)]

    def classes(self) -> dict[str, type]:
        return {name: cls for name, cls in self._classes.items() if cls is not None}

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _ATOMS:
            if kind is str:
                self._note([value])
            return _of(value)
        if (known := self._known.get(id(value))) is not None:
            return known[1]
        if id(value) in self._open:
            return _of(("cycle", len(self._open) - self._open[id(value)]))
        if kind in (list, tuple) and len(value) < _FEW and _ATOMS.issuperset(map(type, value)):
            self._note(value)
            return _of(value)
        self._open[id(value)] = len(self._open)
        digest = _of(self._describe(value))
        del self._open[id(value)]
        self._known[id(value)] = value, digest
        return digest

    def _each(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        if _ATOMS.issuperset(map(type, values)):
            self._note(values)
            return ["atoms", values]
        if len(values) < _FEW:
            return ["digests", *map(self.digest, values)]
        return ["runs", *(self._run(values[at : at + _RUN]) for at in range(0, len(values), _RUN))]

    def _run(self, values: list[Any]) -> bytes:
        """Digest some of a long list's values: at once, if they are plain records."""
        if (atoms := _atoms_in(values)) is None:
            return _of(("digests", *map(self.digest, values)))
        self._note(atoms)
        return _of(("plain", values))

    def _labels(self, values: Iterable[Any]) -> list[Any]:
        """`_each`, for keys and constants: in row["output"], no folder of that name is meant."""
        before, self._are_labels = self._are_labels, True
        parts = self._each(values)
        self._are_labels = before
        return parts

    def _note(self, values: Any) -> None:
        texts = [value for value in values if type(value) is str and len(value) < 1024]
        if len(values) < _FEW:
            words = [text for text in texts if text.isidentifier()]
            self._words.update(words)
            self.texts.update(() if self._are_labels else words)
        self.texts.update(filter(_LIKE_A_PATH.fullmatch, set(texts)))

    def _describe(self, value: Any) -> Any:
        """Return plain data that tells the value from every other."""
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self._each(value)
        if kind in (dict, types.MappingProxyType):
            return "dict", self._labels(value), self._each(value.values())
        if kind in (set, frozenset):
            # Where there are cycles, a digest depends on which value was met first.
            members = sorted(value, key=lambda member: str(getattr(member, "__qualname__", "")))
            return kind.__name__, sorted(map(self.digest, members))
        if id(value) in self._shared or issubclass(kind, _WITHOUT_CONTENT):
            return "shared", kind.__name__
        return self._code(value) or self._data(value) or self._reduced(value)

    def _code(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            self._words.update(value.co_names)
            return "code", bytecode.behaviour(value), self._labels(value.co_consts)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.MethodType:
            return "method", self._each([value.__func__, value.__self__])
        if kind is types.BuiltinFunctionType:
            owner = None if isinstance(value.__self__, types.ModuleType) else value.__self__
            is_capsule = type(owner).__name__.startswith(("PyCapsule", "pybind11"))
            return self._named(value), self.digest(None if is_capsule else owner)
        if issubclass(kind, property):
            return "property", self._each([value.fget, value.fset])
        if kind in (staticmethod, classmethod):
            return kind.__name__, self.digest(value.__func__)
        if kind is functools.cached_property:
            return "cached", self.digest(value.func)
        if kind is reach.MEMOISED:
            is_named = hasattr(value, "__qualname__") and bytecode.is_library(value.__module__)
            self.memories.append((value, not (is_named and bytecode.is_found_by_name(value))))
            return "cached", self.digest(value.__wrapped__)
        return None

    def _named(self, value: Any) -> Any:
        module = str(value.__module__)
        self._words.add(value.__name__)
        return "library", module, value.__qualname__, bytecode.version(module)

    def _function(self, function: Any) -> Any:
        if bytecode.is_library(function.__module__) and bytecode.is_found_by_name(function):
            return self._named(function)
        cells = [_content(cell) for cell in function.__closure__ or ()]
        own = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
        parts = [function.__name__, self._each([*own, *cells])]
        space = function.__globals__
        if bytecode.is_library(home := space.get("__name__")):
            return "made by a library", parts, bytecode.version(home)
        names, imports = bytecode.references(function.__code__)
        if {"globals", "eval"}.intersection(names):
            self._namespaces[id(space)] = space
        parts += [(name, self.digest(space[name])) for name in names if name in space]
        return "function", parts, [self._import(each, space.get("__package__")) for each in imports]

    def _import(self, wanted: bytecode.Import, package: str | None) -> Any:
        try:
            name = importlib.util.resolve_name(wanted.name, package)
            if bytecode.is_installed(name):
                return bytecode.version(name)
            top = __import__(name)
            return self._each([top, __import__(name, fromlist=wanted.members)])
        except ImportError:
            return "missing"

    def _module(self, module: Any) -> Any:
        name = module.__name__
        if bytecode.is_library(name):
            return "library", name, bytecode.version(name)
        self._namespaces[id(vars(module))] = vars(module)
        return "module", name, str(vars(module).get("__version__"))

    def _class(self, cls: Any) -> Any:
        is_native = not cls.__flags__ & (1 << 9) or cls.__flags__ & (1 << 8)  # static or immutable
        if is_native or (bytecode.is_library(cls.__module__) and bytecode.is_found_by_name(cls)):
            return self._named(cls)
        name = f"{cls.__module__}:{cls.__qualname__}"
        self._classes[name] = None if name in self._classes else cls
        members = sorted(key for key in vars(cls) if not _BOOKKEEPING.fullmatch(key))
        values = [vars(cls)[key] for key in members]
        return "class", name, members, self._each([type(cls), *cls.__bases__, *values])

    def _data(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if is_tensor(value):
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
            raw = flat.view(sys.modules["torch"].uint8).numpy() if len(flat) else np.empty(0)
            form = str(value.dtype), tuple(value.shape), value.device.type, value.requires_grad
            return "tensor", form, self._array(raw), self._each([kind, vars(value)])
        if kind is memoryview:
            return "memory", value.format, self._array(np.asarray(value))
        if issubclass(kind, Source) and (version := value.version()) is not None:
            return "source", self.digest(kind), value.length, repr(version)
        if issubclass(kind, pathlib.PurePath):
            self.texts.add(str(value))
            return "path", str(value)
        if kind in _FILES and isinstance(value.name, str):
            if not value.mode.startswith(("a", "w", "x")):
                self.texts.add(value.name)
            return "file", value.name, value.mode
        if value is os.environ:
            self._words.add("environ")
            return "environment"
        if issubclass(kind, enum.Enum):
            return "member", value._name_, self._each([kind, value._value_])
        if issubclass(kind, KeysView | ValuesView):
            return "view", self._each(value)
        if kind is weakref.ref:
            return "weak", self.digest(value())
        if kind is threading.local:
            return "local", self.digest(vars(value))
        return self._hugging_face(value)

    def _array(self, array: Any) -> Any:
        form = "array", repr(array.dtype), array.shape
        if array.dtype.hasobject or array.dtype.kind == "T":
            return form, self.digest(array.tolist())
        if not array.flags.writeable and (place := maps.place(array)) is not None:
            with contextlib.suppress(maps.ReplacedFileError):
                maps.reduce(array)
                file = LocalFile.at(place.path, os.stat(place.path))
                return form, file.key, place.offset, place.strides
        digest, rows = xxhash.xxh3_128(), np.atleast_1d(array)
        step = max(1, _BYTES_AT_A_TIME * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows) if rows.nbytes else 0, step):
            digest.update(np.ascontiguousarray(rows[start : start + step]).view(np.uint8).data)
        if array.dtype.kind == "U":
            self._note(array.ravel().tolist())
        return form, digest.digest()

    def _hugging_face(self, value: Any) -> Any:
        bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__}
        if not bases & {("transformers", "PreTrainedTokenizerBase"), ("datasets", "Dataset")}:
            return None
        state = {key: each for key, each in sorted(vars(value).items()) if key not in _INCIDENTAL}
        if hasattr(backend := state.get("_tokenizer"), "to_str"):
            # Every call sets these two from its arguments, and leaves them so.
            self._backends.append(state.pop("_tokenizer"))
            settings = json.loads(backend.to_str()) | {"padding": None, "truncation": None}  # type: ignore[union-attr]
            state["backend"] = json.dumps(settings, sort_keys=True).encode()
        return "hugging face", self._each([type(value), state])

    def _reduced(self, value: Any) -> Any:
        reduce = copyreg.dispatch_table.get(type(value))
        found: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(found, str):
            pickle.dumps(value)  # fails unless the name leads to this very object
            module = str(getattr(value, "__module__", None))
            state = None if bytecode.is_library(module) else getattr(value, "__dict__", None)
            return (
                "global",
                found,
                module,
                bytecode.version(module),
                self._each([type(value), state]),
            )
        has_getstate = any("__getstate__" in vars(cls) for cls in type(value).__mro__[:-1])
        if has_getstate and reach.is_the_users_class(type(value)):
            self.memories.append((value, False))  # It may leave out what it loads on first use.
        parts = [list(part) if at in (3, 4) and part else part for at, part in enumerate(found)]
        return "object", self._each([type(value), *parts])


def _atoms_in(level: list[Any]) -> list[Any] | None:
    """Return all that these dicts, lists and tuples hold, unless some of it is not plain."""
    atoms: list[Any] = []
    for _ in range(_MOST_LEVELS):
        if _ATOMS.issuperset(kinds := set(map(type, level))):
            return atoms + level
        containers = [value for value in level if type(value) not in _ATOMS]
        if not kinds <= _PLAIN or sum(map(len, containers)) > _MOST_ATOMS:
            return None
        atoms += [value for value in level if type(value) in _ATOMS]
        values = (each.values() for each in containers if type(each) is dict)
        level = [*chain.from_iterable(containers), *chain.from_iterable(values)]
    return None


def _content(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _of(plain: Any) -> bytes:
    return xxhash.xxh3_128_digest(marshal.dumps(plain, _MARSHAL_VERSION))
