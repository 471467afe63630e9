"""The user's own modules: which of them a worker may import, and acting when it has."""

from __future__ import annotations

import contextlib
import importlib.machinery
import pathlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from samerun._samples.global_rng import Guard
from samerun._workers import process, user_code


def is_importable(module: types.ModuleType) -> bool:
    """Tell whether importing the module's name afresh would find the same file."""
    top, *rest = module.__name__.split(".")
    specs = (finder.find_spec(top, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    for name in rest:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(name, list(spec.submodule_search_locations))
    return spec is not None and spec.origin == module.__file__


def source_of(module: types.ModuleType) -> bytes:
    with contextlib.suppress(OSError):
        return pathlib.Path(module.__file__ or "").read_bytes()
    return b""


def named_in(pickled: bytes) -> Iterator[types.ModuleType]:
    """Yield the user's loaded modules that a pickle names, those that their sources name, and on.

    Names find what references cannot: an import inside a function. A chance match is harmless.
    """
    loaded = [m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType)]
    rest = {
        m: m.__name__.rpartition(".")[2].encode() for m in loaded if user_code.is_user_module(m)
    }
    texts = [pickled]
    while texts:
        text = texts.pop()
        for module in [module for module, word in rest.items() if word in text]:
            del rest[module]
            texts.append(source_of(module))
            yield module


class AfterImport:
    """Calls each module's action once: now if it is imported, or else as soon as it is."""

    def __init__(self, actions: dict[str, Callable[[types.ModuleType], None]]) -> None:
        self._actions = actions
        self._is_busy = False
        sys.meta_path.insert(0, self)
        self._run(lambda: None)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._actions or self._is_busy:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute, loader = spec.loader.exec_module, vars(spec.loader)
            loader["exec_module"] = lambda module: self._run(lambda: execute(module))
        return spec

    def _run(self, execute: Callable[[], None]) -> None:
        # Actions wait for the outermost import, since they may need a module that is half run.
        self._is_busy = True
        try:
            # The training process has these modules already, so no sample there pays their draws.
            with Guard():
                with process.noting_descriptors():
                    execute()
                while ready := [name for name in self._actions if name in sys.modules]:
                    with process.noting_descriptors():  # an action may import more
                        self._actions.pop(ready[0])(sys.modules[ready[0]])
        finally:
            self._is_busy = False


is_the_users = user_code.is_user_module  # TRANSITION
is_the_users_file = user_code.is_user_file  # TRANSITION
