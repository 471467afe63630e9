"""Tracing the memory and the work of a pass, on real tensors or on tensors without storage.

A pass is cut into *segments* at its events: a block's forward or backward starts or ends, or a
parameter's gradient arrives. A trace counts only the tensors that the pass makes, and drops each
gradient as it arrives. What a plan keeps besides is added in `costs`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import Module

from samerun._compat.torch import tracing
from samerun._samples.global_rng import loaded_generators, seed_all
from samerun.torch._planner.blocks import ROOT, Borders

Event = Literal["start", "forward", "after forward", "backward", "after backward", "gradient"]
_aten = torch.ops.aten
_HIDING = "aten::mkldnn_rnn_layer", "aten::_cudnn_rnn"


@dataclass
class Segment:
    event: Event
    name: str  # Of the event's block or parameter.
    block: str | None  # The block that is at work.
    rise: int = 0  # The most bytes above those at its start.
    change: int = 0
    flops: int = 0
    moved: int = 0  # The bytes that its operators read and write.
    allocated: int = 0
    operators: int = 0


class Tracer(tracing.Interceptor):
    """Counts what operators do into the last of its `segments`."""

    def __init__(self) -> None:
        super().__init__()
        self.segments = [Segment("start", "", None)]
        self._alive: dict[int, object] = {}  # A weak reference to each storage that is counted.

    def cut(self, event: Event, name: str, block: str | None) -> None:
        self.segments.append(Segment(event, name, block))

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result, segment = op(*args, **kwargs), self.segments[-1]
        operands, results = _dense_tensors((args, kwargs)), _dense_tensors(result)
        old = {id(tensor.untyped_storage()) for tensor in operands}
        for storage in (tensor.untyped_storage() for tensor in results):
            if id(storage) not in old and id(storage) not in self._alive:
                freed = functools.partial(self._note_freed, id(storage), storage.nbytes())
                self._alive[id(storage)] = weakref.ref(storage, freed)
                segment.change += storage.nbytes()
                segment.allocated += storage.nbytes()
        segment.rise = max(segment.rise, segment.change + _workspace(op, operands, results))
        segment.operators += 1
        if not op.is_view:
            segment.moved += sum(tensor.nbytes for tensor in operands + results)
            segment.flops += tracing.flops_of(op, args, kwargs, result)
        return result

    def _note_freed(self, key: int, size: int, _: object) -> None:
        del self._alive[key]
        self.segments[-1].change -= size


def _dense_tensors(tree: object) -> list[torch.Tensor]:
    return [each for each in tracing.tensors_in(tree) if each.layout == torch.strided]


def _workspace(op: Any, operands: list[torch.Tensor], results: list[torch.Tensor]) -> int:
    """Return what a kernel takes for itself, which no operator shows. These are oneDNN's."""
    if op.overloadpacket is _aten.convolution:  # It works on copies in another layout.
        (inputs, weight), outputs = operands[:2], results[0]
        copies = max(inputs.nbytes + weight.nbytes, outputs.nbytes)
    elif op.overloadpacket is _aten.convolution_backward:
        outputs, inputs, weight = operands[:3]
        is_strided = 2 * outputs.shape[-1] <= inputs.shape[-1] + 1
        other = max(outputs.nbytes, (inputs.nbytes - weight.nbytes) * is_strided)
        copies = max(inputs.nbytes + other, weight.nbytes)
    elif op.name().startswith("aten::mkldnn_rnn_layer"):
        return max(tensor.nbytes for tensor in operands + results)
    else:
        return 0
    if inputs.is_cpu and inputs.dtype != torch.float32:  # It may unfold its input into columns.
        columns = outputs.nbytes // outputs.shape[1] * inputs.shape[1] * math.prod(weight.shape[2:])
        return copies + columns
    return copies


class PassTracer(Tracer):
    """Traces one forward and backward pass, and shows the forward pass to `borders`."""

    def __init__(self, model: Module, blocks: dict[str, Module], device: torch.device) -> None:
        super().__init__()
        self._model, self._blocks, self._device = model, blocks, device
        self.borders = Borders(model, blocks)
        self._is_forward = True
        self._marks: list[object] = []  # Of the global generators, when the last block ended.
        self._drawn = self._never = None

    def trace(self, loss: Callable[[], torch.Tensor]) -> None:
        trained = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        with contextlib.ExitStack() as hooks, torch.enable_grad():
            for name, module in {**self._blocks, ROOT: self._model}.items():
                before, after = (functools.partial(f, name) for f in (self._enter, self._leave))
                hooks.push(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                hooks.push(module.register_forward_hook(after, with_kwargs=True))
            for name, parameter in trained.items():
                arrive = functools.partial(self._drop_gradient, name)
                hooks.push(parameter.register_post_accumulate_grad_hook(arrive))  # type: ignore[no-untyped-call]
            seed_all(0)
            self._marks = _python_marks()
            with self:
                total = loss()
                self._is_forward = False
                self.borders.finish(total)
                torch.autograd.backward(total, inputs=list(trained.values()))

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_forward:
            self.borders.note_operands((args, kwargs))
        if op in tracing.READS_A_VALUE:
            if args[0] is self._never:
                return False
            self.borders.note_value(is_random=False)
        if op.name() in _HIDING and tracing.is_fake(args[0]):
            raise NotImplementedError("an LSTM's or a GRU's kernel tells its sizes only by running")
        args, kwargs = tracing.map_tensors(self._off_meta, (args, kwargs))
        result = super().run(op, args, kwargs)
        # Many models test `torch.rand([]) < layerdrop` before each block, even if that rate is 0.
        if op is _aten.rand.default and not result.ndim:
            self._drawn = result.untyped_storage()
        elif op is _aten.lt.Scalar and args[0].untyped_storage() is self._drawn and args[1] <= 0:
            self._never = result
        return result

    def _off_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace a tensor that the model was built with, but that is no parameter or buffer."""
        return torch.empty_like(tensor, device=self._device) if tensor.is_meta else tensor

    def _enter(self, name: str, _: Module, args: object, kwargs: object) -> None:
        if not self._is_forward:  # The model's own checkpointing runs it again.
            self.borders.not_recomputed[name] = "the model recomputes it already"
            return
        if self._marks != _python_marks():
            self.borders.note_value(is_random=True)
        self.borders.enter(name, (args, kwargs))
        self.cut("forward", name, name)
        self._on_gradient((args, kwargs), lambda: self._end_backward(name))

    def _leave(self, name: str, _: Module, args: object, kwargs: object, result: object) -> None:
        if self._is_forward:
            self.borders.leave(name, (args, kwargs), result)
            self.cut("after forward", name, self.borders.block)
            self._on_gradient(result, lambda: self._start_backward(name))
            self._marks = _python_marks()

    def _on_gradient(self, tree: object, action: Callable[[], None]) -> None:
        for tensor in tracing.tensors_in(tree):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: action())  # type: ignore[no-untyped-call]

    def _start_backward(self, name: str) -> None:
        if self._is_forward:
            for reasons in (self.borders.not_units, self.borders.not_recomputed):
                self.borders.rule_out(reasons, "loss_fn takes a gradient through it")
        elif (block := self.segments[-1].block) != name and not (block and name == ROOT):
            # The root's result may be its last block's, whose hook has come first.
            self._end_backward(block)
            self.cut("backward", name, name)

    def _end_backward(self, name: str | None) -> None:
        if name and not self._is_forward and self.segments[-1].block == name:
            self.cut("after backward", name, ROOT)

    def _drop_gradient(self, name: str, parameter: torch.Tensor) -> None:
        parameter.grad = None
        self.cut("gradient", name, self.segments[-1].block)


def _python_marks() -> list[object]:
    return [each.mark() for each in loaded_generators() if each.name != "torch"]
