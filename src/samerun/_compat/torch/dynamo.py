"""Private names of `torch.compile`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd.graph import Node
from torch.nn import Module

from samerun._compat import TORCH

T = TypeVar("T")


def uncompiled(value: T) -> T:
    """Look through `torch.compile`, so that names and digests do not depend on it."""
    if not isinstance(value, Module):
        return value
    if type(value).__module__.startswith("torch._dynamo."):
        TORCH.require_of(value, "Run with torch.compile", "_orig_mod")
    return getattr(value, "_orig_mod", value)


def is_compiled(module: Module) -> bool:
    """Say whether `torch.compile(module)` returned this, or `module.compile()` was called."""
    return uncompiled(module) is not module or bool(getattr(module, "_compiled_call_impl", None))


def is_compiled_node(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def has_dynamic_shapes(compiled_node: Node) -> bool:
    saved = "_forward_cls.metadata.dynamic_saved_tensors_idxs"
    with contextlib.suppress(AttributeError):
        if operator.attrgetter(saved)(compiled_node):
            return True
    return bool(getattr(compiled_node, "symints", None))


def compiled_graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def allow_compilations(count: int) -> None:
    """Let `torch.compile` keep at least this many versions of a function."""
    config: Any = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)


@contextlib.contextmanager
def static_shapes(at_limit: Callable[[int], Exception]) -> Iterator[None]:
    """Compile each shape apart. Past the limit of versions, raise rather than run uncompiled."""
    config: Any = torch._dynamo.config  # Its patch() costs ten times as much as this.
    before = config.automatic_dynamic_shapes, config.fail_on_recompile_limit_hit
    config.automatic_dynamic_shapes = False
    config.fail_on_recompile_limit_hit = not config.suppress_errors  # torch refuses the two at once
    try:
        yield
    except torch._dynamo.exc.FailOnRecompileLimitHit as error:
        raise at_limit(config.recompile_limit) from error
    finally:
        config.automatic_dynamic_shapes, config.fail_on_recompile_limit_hit = before
