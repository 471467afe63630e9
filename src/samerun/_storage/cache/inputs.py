"""The files that a user's function read, whose change makes its cached result stale.

Python's audit events report what is opened and listed. Native code raises none, so paths among the
function's values are recorded too. A file that the function writes, such as a log, is no input.
An audit hook cannot be removed: after the first `watching`, each event costs one idle call.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import os
import stat
import sys
import threading
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from samerun._storage import libraries
from samerun._storage.cache.store import own_folder
from samerun._storage.file import LocalFile

_MOST_FILES_IN_A_FOLDER = 200_000
_MOST_RECENT_READS = 1000
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.mkdir"})
_ABSENT = "absent"
_OURS = libraries.PACKAGE_FOLDER + os.sep
# The cache key covers files read by imports, tracebacks and samerun, or they change no result.
_IGNORED_CALLERS = ("<frozen importlib", tokenize.__file__, _OURS)


@dataclass
class Inputs:
    """Paths, each with its `_state` from before it was used. A relative path stays relative."""

    opened: dict[str, str] = field(default_factory=dict)
    named: dict[str, str] = field(default_factory=dict)
    """Paths among the function's values. A folder's state covers the files below it."""
    written: set[str] = field(default_factory=set)

    @classmethod
    def naming(cls, paths: Iterable[str]) -> Inputs:
        return cls(named={path: _deep_state(path) for path in paths})

    def take(self) -> Inputs:
        """Return what has been seen so far, and start afresh."""
        taken = Inputs(self.opened, self.named, self.written)
        self.opened, self.named, self.written = {}, {}, set()
        return taken

    def add(self, later: Inputs) -> Inputs:
        """Add the paths of `later` that are new here, and return them."""
        new = Inputs(
            {path: state for path, state in later.opened.copy().items() if path not in self.opened},
            {path: state for path, state in later.named.items() if path not in self.named},
            later.written - self.written,
        )
        self.opened |= new.opened
        self.named |= new.named
        self.written |= new.written
        return new

    def are_unchanged(self) -> bool:
        outputs = set(map(os.path.abspath, self.written))
        changing = outputs | {str(parent) for path in outputs for parent in PurePath(path).parents}
        for path, state in self.opened.items():
            if os.path.abspath(path) not in outputs and _state(path) != state:
                return False
        for path, state in self.named.items():
            if os.path.abspath(path) not in changing and _deep_state(path) not in (state, _ABSENT):
                return False
        return True

    def dumps(self) -> bytes:
        return json.dumps([self.opened, self.named, sorted(self.written)]).encode()

    @classmethod
    def loads(cls, data: bytes | memoryview) -> Inputs:
        opened, named, written = json.loads(bytes(data))
        return cls(opened, named, set(written))


_watches: list[Inputs] = []
_recent = Inputs()  # what has been seen in this process itself, and not in its workers
_paused = threading.local()


@contextlib.contextmanager
def watching(named: Iterable[str] = ()) -> Iterator[Inputs]:
    """Record what any thread opens in the block, and the present state of the `named` paths."""
    _install()
    seen = Inputs.naming(named)
    _watches.append(seen)
    try:
        yield seen
    finally:
        _watches[:] = [watch for watch in _watches if watch is not seen]


def report(seen: Inputs) -> None:
    """Add what was seen elsewhere, as in a worker, to every `watching` block that is open here."""
    for watch in _watches:
        watch.add(seen)


def take_recent_reads() -> Inputs | None:
    """Return the files that watched code has read here since the last call, or None if too many."""
    seen = _recent.take()
    if len(seen.opened) > _MOST_RECENT_READS:
        return None
    return Inputs({path: state for path, state in seen.opened.items() if path not in seen.written})


def may_be_input(path: str) -> bool:
    """Rule out the system's files and installed libraries, which are known by their versions."""
    path = os.path.abspath(path) + os.sep
    if path.startswith(("/proc/", "/sys/", "/dev/fd/")) or libraries.is_installed(path):
        return False
    return f"{os.sep}{own_folder()}{os.sep}" not in path


@functools.cache
def _install() -> None:
    libraries.is_installed(_OURS)  # The first call imports modules, which a hook must not do.
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or event not in _EVENTS or getattr(_paused, "is_set", False):
        return
    # An error here would come out of the user's own call to open().
    with unwatched(), contextlib.suppress(OSError, ValueError, TypeError):
        caller = getattr(inspect.currentframe(), "f_back", None)
        if caller is not None and not caller.f_code.co_filename.startswith(_IGNORED_CALLERS):
            _record(event, arguments)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Record nothing that this thread opens in the block."""
    was_paused, _paused.is_set = getattr(_paused, "is_set", False), True
    try:
        yield
    finally:
        _paused.is_set = was_paused


def _record(event: str, arguments: tuple[Any, ...]) -> None:
    is_write = arguments[2] & _WRITES if event == "open" else event in ("os.rename", "os.remove")
    for name in arguments[: 2 if event == "os.rename" else 1]:
        path = os.path.normpath(os.fsdecode("." if name is None else name))
        if not may_be_input(path):
            continue
        state = None
        watches = _watches if len(_recent.opened) > _MOST_RECENT_READS else [*_watches, _recent]
        for watch in watches:
            if is_write or (event == "os.mkdir" and not os.path.exists(path)):
                watch.written.add(path)
            elif event != "os.mkdir" and path not in watch.opened:
                state = state or _state(path)
                watch.opened[path] = state


def _state(path: str) -> str:
    """Return text that changes with a file's version, or with the names in a folder."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return _digest(sorted(os.listdir(path)))
    except (OSError, ValueError):
        return _ABSENT
    return LocalFile.at(path, status).key if stat.S_ISREG(status.st_mode) else "special"


def _deep_state(path: str) -> str:
    """Like `_state`, but cover the files below a folder, except hidden ones and bytecode."""
    if not os.path.isdir(path):
        return _state(path)
    states: list[str] = []
    with unwatched():
        for folder, folders, files in os.walk(path):
            shown = (name for name in folders if not name.startswith((".", "__pycache__")))
            folders[:] = sorted(name for name in shown if may_be_input(os.path.join(folder, name)))
            states += [_state(os.path.join(folder, n)) for n in sorted(files) if n[0] != "."]
            if len(states) > _MOST_FILES_IN_A_FOLDER:
                break
    return _digest(states)


def _digest(texts: list[str]) -> str:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=16).hexdigest()
