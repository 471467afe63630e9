"""Private names for watching torch's operators, and for running them on tensors without storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import Node
from torch.utils import _pytree

from samerun._compat import TORCH

if TYPE_CHECKING:  # torch's class has no annotations.
    TorchDispatchMode = Any
else:
    from torch.utils._python_dispatch import TorchDispatchMode

READS_A_VALUE = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default
"""The operators behind `.item()`, `if tensor:` and `torch.equal`."""
FAKE_LOGGER = "torch._subclasses.fake_tensor"
"""It prints the traceback of an operator that fails, before raising."""


def check_planner() -> None:
    names = "torch._subclasses:FakeTensorMode", "torch._C._autograd:_get_sequence_nr"
    TORCH.require("plan_memory", *names, "torch.utils.flop_counter:flop_registry")


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    """Inside `with`, each operator of this thread and of its backward passes goes to `run`."""

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # A fake tensor's device is read through an operator.
            return op(*args, **(kwargs or {}))
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Make all new tensors without storage. A real one may be an operand."""
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    try:
        with mode:
            yield
    finally:
        mode.allow_non_fake_inputs = False  # One that a cache has kept must not spread.


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def leaves_of(tree: object) -> list[object]:
    """Look into the containers that torch knows, as FSDP does."""
    return _pytree.tree_leaves(tree)


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], object], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def flops_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: object) -> int:
    """Count the operations of a product or a convolution. Other operators count as none."""
    from torch.utils.flop_counter import flop_registry

    formula = flop_registry.get(op.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    number: int = torch._C._autograd._get_sequence_nr()
    return number


def number_of(node: Node) -> int:
    return node._sequence_nr()
