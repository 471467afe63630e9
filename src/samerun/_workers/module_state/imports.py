"""Guessing which of the user's modules a worker will import, and acting when it has."""

from __future__ import annotations

import contextlib
import pathlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader

from samerun._samples.global_rng import Guard
from samerun._workers.module_state.handles import noting_descriptors
from samerun._workers.user_code import is_user_module


def source_of(module: types.ModuleType) -> bytes:
    with contextlib.suppress(OSError):
        return pathlib.Path(module.__file__ or "").read_bytes()
    return b""


def named_in(pickled: bytes) -> Iterator[types.ModuleType]:
    """Yield the user's loaded modules that a pickle names, or that their sources name in turn.

    Searching the text also finds an import inside a function. A chance match is harmless.
    """
    loaded = [m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType)]
    unseen = {m: m.__name__.rpartition(".")[2].encode() for m in loaded if is_user_module(m)}
    texts = [pickled]
    while texts:
        text = texts.pop()
        for module in [module for module, word in unseen.items() if word in text]:
            del unseen[module]
            texts.append(source_of(module))
            yield module


class AfterImport:
    """An import hook that calls each module's action once: now, or as soon as it is imported."""

    def __init__(self, actions: dict[str, Callable[[types.ModuleType], None]]) -> None:
        self._actions = actions
        self._is_busy = False
        sys.meta_path.insert(0, self)
        self._run(lambda: None)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._actions or self._is_busy:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute, loader = spec.loader.exec_module, vars(spec.loader)
            loader["exec_module"] = lambda module: self._run(lambda: execute(module))
        return spec

    def _run(self, execute: Callable[[], None]) -> None:
        # Actions wait for the outermost import, since they may need a module that is half run.
        self._is_busy = True
        try:
            # The training process has these modules already, so the random numbers that their
            # import takes must not come from the current sample's.
            with Guard():
                with noting_descriptors():
                    execute()
                while ready := [name for name in self._actions if name in sys.modules]:
                    with noting_descriptors():  # An action may import more.
                        self._actions.pop(ready[0])(sys.modules[ready[0]])
        finally:
            self._is_busy = False
