"""Calling `make_model` without the model's memory: for its shapes alone, or into mapped files.

In files, it runs as it always does, with the same random numbers in the same order. So whatever it
does to initialise its weights gives the same bits. Each rank then keeps only its shards.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from samerun._compat.torch.tracing import Interceptor, map_tensors, tensors_in
from samerun._errors import show
from samerun.torch._tensors import mapped
from samerun.torch._tensors.plain import is_plain_tensor
from samerun.torch._tensors.shards import is_dtensor

_SMALL_BYTES = 64 << 10
_aten = torch.ops.aten


class WithoutStorage(Interceptor):
    """Makes meta tensors. Ranges stay real, since constructors read rates of dropout from them."""

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors = tensors_in((args, kwargs))
        is_small = all(not each.is_meta and each.nbytes < _SMALL_BYTES for each in tensors)
        if is_small and (tensors or op.overloadpacket in (_aten.arange, _aten.linspace)):
            return op(*args, **kwargs)
        args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
        return op(*args, **{**kwargs, **({"device": "meta"} if "device" in kwargs else {})})


class InFiles(Interceptor):
    """Moves each large new CPU tensor to a mapped file, and keeps none of them in memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result, operands = op(*args, **kwargs), tensors_in((args, kwargs))
        old = {each.untyped_storage() for each in operands if is_plain_tensor(each)}

        def move(tensor: torch.Tensor) -> torch.Tensor:
            is_large = is_plain_tensor(tensor) and tensor.is_cpu and tensor.nbytes >= _SMALL_BYTES
            if not is_large or tensor.untyped_storage() in old:
                return tensor
            home = mapped.empty_like(tensor, self._folder)
            if op.overloadpacket is not _aten.empty:
                mapped.release(home.copy_(tensor))
            return home

        for operand in operands:
            mapped.release(operand)
        return map_tensors(move, result)


def checked_model(make_model: Callable[[], Module]) -> Module:
    model = make_model()
    if not isinstance(model, Module):
        raise TypeError(f"make_model returned {show(model)}. Return a torch.nn.Module.")
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("make_model returned a sharded model. Leave the sharding to the plan.")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has a lazy module, of unknown size. Run it once in make_model.")
    return model


def shard(
    model: Module,
    units: Mapping[str, Collection[str]],
    gathered: Collection[str],
    mesh: DeviceMesh,
    device: torch.device,
) -> None:
    """Shard the `units`' parameters, the root's last, and move all others to the device."""
    from torch.distributed.fsdp import fully_shard

    # The profile has shown that no unit's result is changed in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")
    sharded = {name for names in units.values() for name in names}
    whole = {p for name, p in model.named_parameters() if name not in sharded}
    for tensor in (*whole, *model.buffers()):
        tensor.data = tensor.data.to(device, copy=mapped.is_mapped(tensor))
    for name in sorted(units, key=len, reverse=True):
        # Scripts mark parameters, as for no weight decay, and FSDP makes new ones.
        marks = {each: vars(model.get_parameter(each)) for each in units[name]}
        options: Any = {"reshard_after_forward": bool(name) and name not in gathered}
        fully_shard(model.get_submodule(name), mesh=mesh, ignored_params=whole, **options)
        for each, values in marks.items():
            vars(model.get_parameter(each)).update(values)
