"""Recomputing a block in the backward pass, in place of keeping its activations.

torch's `checkpoint` restores torch's generators for the second run. To keep the bits, that run also
gets the other global generators and its arguments as they were, such as a cache of keys that the
block appends to. It updates copies of BatchNorm's statistics.
"""

from __future__ import annotations

import contextlib
import copy
import enum
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from samerun._compat.torch.core import buffers_in, is_batch_norm
from samerun._compat.torch.tracing import tensors_in
from samerun._samples.batches import map_leaves
from samerun._samples.global_rng import GlobalGenerator, loaded_generators


class Recomputed:
    """Stands in for a block's `forward`, so that its class, hooks and names stay as they are."""

    def __init__(self, block: Module) -> None:
        self.__wrapped__ = block.forward
        self._norms = [module for module in block.modules() if is_batch_norm(module)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        fresh, earlier = [(args, kwargs)], _snapshot((args, kwargs), {})
        generators = _generator_states()

        def run(*_: torch.Tensor) -> Any:
            if fresh:
                args, kwargs = fresh.pop()
                return self.__wrapped__(*args, **kwargs)
            args, kwargs = _snapshot(earlier, {})
            with self._as_before(generators):
                return self.__wrapped__(*args, **kwargs)

        # The tensors tell torch which devices' generators to restore.
        return checkpoint(run, *tensors_in((args, kwargs)), use_reentrant=False)

    @contextlib.contextmanager
    def _as_before(self, generators: dict[GlobalGenerator, object]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, now in _generator_states().items():
                stack.callback(generator.set_state, now)
                generator.set_state(generators[generator])
            for buffers in map(buffers_in, self._norms):
                stack.callback(buffers.update, dict(buffers))
                buffers.update({k: v.clone() for k, v in buffers.items() if v is not None})
            yield


def _generator_states() -> dict[GlobalGenerator, object]:
    others = (each for each in loaded_generators() if each.name != "torch")
    return {each: each.save(each.mark())[1] for each in others}


def _snapshot(tree: object, copies: dict[int, object]) -> Any:
    """Copy containers and plain objects. Tensors, modules and functions are shared."""

    def visit(value: object) -> object:
        is_shared = callable(value) or isinstance(value, torch.Tensor | enum.Enum | ModuleType)
        if is_shared or not hasattr(value, "__dict__"):
            return value
        if id(value) not in copies:
            copies[id(value)] = copy.copy(value)
            vars(copies[id(value)]).update(_snapshot(vars(value), copies))
        return copies[id(value)]

    return map_leaves(visit, tree)
