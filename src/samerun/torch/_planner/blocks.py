"""A model's *blocks*, and which of them can be sharded or recomputed without a change of bits.

A block is a member of a list of layers. It can be an FSDP2 *unit* if it is closed: only its own
`forward` uses its parameters, and gradients cross its border only through its arguments and its
result. FSDP2 gathers an argument's gradient at that border, which would reorder the sum if the
tensor were used elsewhere too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from samerun._compat.torch import core, tracing

ROOT = ""
_BRANCHES = "a value may decide which blocks run"
_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_Edge = tuple[Node, int]  # A node of the autograd graph, and one of its results.
_Attributes = tuple[list[object], list[object]]


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return the members of the outermost lists of layers, or else the model's children."""
    found = set(_members(model)) or set(filter(_has_parameters, model.children()))
    named = {name: each for name, each in model.named_modules() if each in found}
    outer = tuple(f"{name}." for name in named)
    return {name: each for name, each in named.items() if not name.startswith(outer)}


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(_has_parameters, module.children()):
        # A Sequential of plain layers is one block, and a Sequential of blocks is a stage.
        is_stage = isinstance(child, _LISTS) and (
            not isinstance(child, nn.Sequential) or all(list(each.children()) for each in child)
        )
        yield from [child] if isinstance(module, _LISTS) and not is_stage else _members(child)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


@dataclass
class _Call:
    name: str
    first_node: int
    arguments: list[_Edge]
    versions: object  # Of the arguments.
    attributes: _Attributes
    has_graph: bool
    stop_node: int = 0
    results: list[_Edge] = field(default_factory=list)

    def has(self, node: Node) -> bool:
        return self.first_node <= tracing.number_of(node) < self.stop_node


class Borders:
    """Follows one forward pass. The model itself counts as a block, named `ROOT`."""

    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        self._modules = {**blocks, ROOT: model}
        self._names = {id(p): name for name, p in model.named_parameters()}
        self._users: dict[str, set[str]] = {}  # The blocks that all uses of a parameter are in.
        self._open: list[_Call] = []
        self._calls: list[_Call] = []
        self._weights = _versions(list(model.parameters()))
        self._has_branched = False
        self.may_branch = False
        """Whether a value was read before the first block."""
        self.order: list[str] = []
        self.not_units: dict[str, str] = {}
        """For each block that cannot be a unit, why."""
        self.not_recomputed: dict[str, str] = {}

    @property
    def block(self) -> str | None:
        """The block whose `forward` is running."""
        return self._open[-1].name if self._open else None

    def enter(self, name: str, arguments: object) -> None:
        if self._has_branched and name != ROOT:
            self.rule_out(self.not_units, _BRANCHES)
        if name != ROOT and not self._open:
            self.not_units[ROOT] = "loss_fn calls a part of it"
        before = _versions(arguments), _attributes(self._modules[name]), torch.is_grad_enabled()
        self._open.append(_Call(name, tracing.next_node_number(), _edges(arguments), *before))
        self.order.append(name)

    def leave(self, name: str, arguments: object, result: object) -> None:
        call = self._open.pop()
        call.stop_node, call.results = tracing.next_node_number(), _edges(result)
        self._calls.append(call)
        if call.versions != _versions(arguments):
            self.not_recomputed[name] = "it changes an argument in place"
        if not set(call.arguments) <= set(_edges(arguments)):
            self.not_units[name] = "it changes an argument in place"
        elif len(set(call.arguments)) < len(call.arguments):
            self.not_units[name] = "it gets one tensor twice"

    def note_operands(self, operands: object) -> None:
        running = {call.name for call in self._open}
        for leaf in tracing.leaves_of(operands):
            if isinstance(leaf, torch.Generator) and self.block:
                self.not_recomputed[self.block] = "it has a generator of its own"
            elif name := self._names.get(id(leaf)):
                self._users[name] = self._users.get(name, running) & running

    def note_value(self, *, is_random: bool) -> None:
        """Call when Python has got a value that may differ between micro-batches.

        Many models check their input before their first block. That alone rules nothing out.
        """
        if not self.block:
            self.may_branch |= not self._calls
            self._has_branched |= bool(self._calls) or is_random

    def rule_out(self, reasons: dict[str, str], reason: str) -> None:
        """Give the reason for all blocks but the root."""
        reasons.update({name: reason for name in self._modules if name != ROOT})

    def finish(self, loss: torch.Tensor) -> None:
        """Look at the autograd graph, before the backward pass."""
        users = _users_of_edges(loss)
        for call in self._calls:
            if call.has_graph and call.attributes[0] != _attributes(self._modules[call.name])[0]:
                self.not_recomputed[call.name] = "its attributes change during a pass"
            if any(not call.has(node) for edge in call.arguments for node in users.get(edge, ())):
                self.not_units[call.name] = "a tensor bypasses it"
            inner = (edge for edge in users if call.has(edge[0]) and edge not in call.results)
            if any(not call.has(node) for edge in inner for node in users[edge]):
                self.not_units[call.name] = "a tensor leaves it other than as its result"
        for name in self._modules.keys() - self.order:
            if self.may_branch and name != ROOT:
                self.rule_out(self.not_units, _BRANCHES)
            self.not_units[name] = self.not_recomputed[name] = "loss_fn does not call it"
        if self._weights != _versions(list(self._modules[ROOT].parameters())):
            self.not_units = dict.fromkeys(self._modules, "a pass changes a parameter")
        self._calls.clear()

    def units(self) -> dict[str, list[str]]:
        """Return the names of each unit's parameters. Any others stay whole on every rank."""
        model, holders = self._modules[ROOT], defaultdict[int, list[str]](list)
        for path, parameter in model.named_parameters(remove_duplicate=False):
            holders[id(parameter)].append(path)
        left, units = {id(p): p for p in model.parameters() if _can_be_sharded(p)}, {}
        for name, module in self._modules.items():
            own = [p for p in module.parameters() if id(p) in left]
            used_inside = [p for p in own if name in self._users.get(self._names[id(p)], {name})]
            paths = (path for p in own for path in holders[id(p)])
            is_tied = any(not path.startswith(f"{name}.") for path in paths)
            if name != ROOT and (is_tied or len(used_inside) < len(own)):
                self.not_units.setdefault(name, "its parameters are used outside it")
            dtypes = {p.dtype for p in used_inside if p.requires_grad}
            if len(dtypes) > 1:
                self.not_units.setdefault(name, "it trains parameters of several dtypes")
            if name not in self.not_units:
                units[name] = [self._names[id(left.pop(id(p)))] for p in used_inside]
        return units


def _can_be_sharded(parameter: torch.Tensor) -> bool:
    return parameter.ndim > 0 and parameter.is_contiguous() and parameter.is_floating_point()


def _edges(tree: object) -> list[_Edge]:
    tensors = (each for each in tracing.tensors_in(tree) if each.requires_grad)
    return [get_gradient_edge(tensor)[:2] for tensor in tensors]


def _users_of_edges(loss: torch.Tensor) -> dict[_Edge, list[Node]]:
    users: dict[_Edge, list[Node]] = {}
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            for parent, index in node.next_functions:
                if parent is not None:
                    users.setdefault((parent, index), []).append(node)
                    pending.append(parent)
    return users


def _versions(tree: object) -> list[tuple[int, int]]:
    return [(id(tensor), core.version_of(tensor)) for tensor in tracing.tensors_in(tree)]


def _attributes(block: nn.Module) -> _Attributes:
    """Return what differs once a block has changed, apart from BatchNorm's statistics.

    The values come with it, so that no other object takes their ids.
    """
    found: list[object] = []
    values = [value for module in block.modules() for value in vars(module).values()]
    for module in block.modules():
        found += [] if core.is_batch_norm(module) else _versions(core.buffers_in(module))
    for value in values:
        found.append(id(value))
        found += _versions([value]) if isinstance(value, torch.Tensor) else []
        found += [len(value)] if isinstance(value, list | dict | set) else []
    return found, values
