"""Sharing an optimizer's state out among ranks, and refusing those for which that is inexact.

Under FSDP an optimizer sees slices of tensors, and under `shard_optimizer` some whole tensors. What
it then computes cannot be told from its name: a fused kernel rounds the end of a slice differently.
So a copy of it takes a few steps on small tensors, together and apart, and the bits are compared.
"""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from samerun._compat import torch as compat
from samerun.torch._comm.communicator import Ranks
from samerun.torch._tensors.digests import as_bytes
from samerun.torch._tensors.shards import is_split

_MARK = "_samerun_owners"
_TRIAL_STEPS, _TRIAL_ROWS = 8, 128


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Owners:
    """ZeRO-1: each parameter's state and update belong to one rank, which then sends it to all.

    Hooks on the user's own optimizer do it, and stay: its state is partial from then on.
    """

    def __init__(self, optimizer: Optimizer, ranks: Ranks) -> None:
        self._optimizer, self._ranks = optimizer, ranks
        self._parameters, loads = parameters_of(optimizer), [0] * ranks.size
        self._owners = [0] * len(self._parameters)
        for index, parameter in sorted(enumerate(self._parameters), key=lambda p: -p[1].numel()):
            self._owners[index] = loads.index(min(loads))
            loads[self._owners[index]] += parameter.numel() * parameter.requires_grad
        self._gradients: list[torch.Tensor | None] = []
        self._depth = 0  # A step() that calls its base class's runs the hooks twice.

    @staticmethod
    def of(optimizer: Optimizer) -> Owners | None:
        """Return those that an earlier `Run` has put in charge."""
        return getattr(optimizer, _MARK, None)

    def is_mine(self, index: int) -> bool:
        return index < len(self._owners) and self._owners[index] == self._ranks.rank

    def take_charge(self) -> None:
        for index, parameter in enumerate(self._parameters):
            if not self.is_mine(index):
                self._optimizer.state.pop(parameter, None)
        if self.of(self._optimizer) is None:
            setattr(self._optimizer, _MARK, self)
            self._optimizer.register_step_pre_hook(self._before_step)
            # The user's own hooks, such as one that averages weights, must find them all updated.
            compat.register_first_step_post_hook(self._optimizer, self._after_step)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._depth:
            self._hide_gradients(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))
        self._depth += 1

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._share_updates()

    def _hide_gradients(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure:
            raise ValueError(
                "With shard_optimizer=True, optimizer.step() cannot take a closure. Call "
                "run.backward() first, and then step() with no argument."
            )
        if len(parameters_of(optimizer)) != len(self._parameters):
            raise ValueError(
                "The optimizer has been given more parameters since shard_optimizer=True shared "
                "them out. Make all its groups before the Run, and unfreeze with requires_grad_()."
            )
        self._gradients = [parameter.grad for parameter in self._parameters]
        for index, parameter in enumerate(self._parameters):
            if not self.is_mine(index):
                parameter.grad = None

    def _share_updates(self) -> None:
        gradients, self._gradients, sending = self._gradients, [], []
        for parameter, gradient, owner in zip(
            self._parameters, gradients, self._owners, strict=False
        ):
            parameter.grad = gradient
            if gradient is not None and self._ranks.size > 1 and parameter.numel():
                # In the order of its memory, whatever its layout, so that nothing is copied.
                axes = sorted(
                    range(parameter.ndim), key=parameter.stride().__getitem__, reverse=True
                )
                memory = parameter.detach().permute(axes).view(-1).view(torch.uint8)
                group = self._ranks.group_for(memory.device)
                sending.append(dist.broadcast(memory, group=group, group_src=owner, async_op=True))
        for work in sending:
            self._ranks.wait("optimizer.step", work, self._parameters[0].device.type)


def check_takes_slices(optimizer: Optimizer, *, by_data_parallel: bool) -> None:
    """Refuse an optimizer whose result depends on where tensors are cut."""
    # Tensor parallel cuts in the same places at every data-parallel size, so only using one
    # slice for another counts there. FSDP's cuts move, and their rounding counts too.
    # A row is shorter than a vector register, so a kernel treats all of it as a slice's end.
    if _differs(optimizer, 1 if by_data_parallel else _TRIAL_ROWS // 2, whole=True):
        raise ValueError(
            f"The optimizer {_describe(optimizer)} gives other bits on slices of a tensor than on "
            "the whole, so with a sharded model its result would depend on the number of ranks. "
            "Use one that treats each element alike, such as SGD or AdamW on float32 parameters "
            "without fused=True; or leave the model whole and pass shard_optimizer=True."
        )


def check_takes_mixed_layouts(optimizer: Optimizer) -> None:
    """Refuse an optimizer that fails on a group whose parameters are not all on one mesh.

    Tensor parallel leaves such groups, and kernels that take a list of tensors may reject them.
    """
    for group in optimizer.param_groups:
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        # One of each kind. torch lets a plain tensor of one element mix with any mesh.
        smallest = {
            (is_split(p) and p.device_mesh, p.dtype, p.numel() > 1): p
            for p in sorted(trainable, key=torch.numel, reverse=True)
        }
        if len({mesh for mesh, *_ in smallest}) < 2:
            continue
        chosen = set(map(id, smallest.values()))
        series = [[torch.ones_like(p)] * 2 for p in trainable if id(p) in chosen]
        try:
            _step_a_copy(optimizer, group, series, 1)
        except Exception as error:
            raise ValueError(
                f"The optimizer {_describe(optimizer)} cannot step a group of parameters that are "
                "not all sharded on the same mesh, as after parallelize_module. Pass it "
                "foreach=False (on a GPU the default is True) and no fused=True, or give the "
                "parameters of each mesh, and the plain ones, a group of their own. "
                f"Its error was: {error}"
            ) from error


def check_takes_some_tensors(optimizer: Optimizer) -> None:
    """Refuse an optimizer that updates one parameter by what it knows of another."""
    if _differs(optimizer, _TRIAL_ROWS // 2, whole=False):
        raise ValueError(
            f"The optimizer {_describe(optimizer)} does not update each parameter on its own, so "
            "with shard_optimizer=True its result would depend on the number of ranks. Leave that "
            "option out, or use another optimizer."
        )


def _describe(optimizer: Optimizer) -> str:
    types = sorted({str(p.dtype).removeprefix("torch.") for p in parameters_of(optimizer)})
    is_fused = any(group.get("fused") for group in optimizer.param_groups)
    return f"{type(optimizer).__name__} ({'fused, ' * is_fused}on {' and '.join(types)})"


def _differs(optimizer: Optimizer, rows: int, *, whole: bool) -> bool:
    """Compare two optimizers, each with half of the slices, with one for the whole or for all."""
    draw = torch.Generator().manual_seed(0)
    shape = 1 + _TRIAL_STEPS, _TRIAL_ROWS, 7
    drawn = torch.randn(shape, generator=draw, device="cpu")
    # The last bits of an update show only in a parameter that is not much larger.
    drawn[0] *= torch.logspace(-9, 0, _TRIAL_ROWS, device="cpu")[:, None]
    for group in optimizer.param_groups:
        for dtype, device in {(p.dtype, p.device) for p in group["params"] if p.requires_grad}:
            values = drawn.to(device, dtype)
            halves = [torch.split(half, rows, dim=1) for half in values.chunk(2, dim=1)]
            try:
                together = _stepped(optimizer, group, [values] if whole else sum(halves, ()))
                apart = torch.cat([_stepped(optimizer, group, half) for half in halves])
            except Exception:
                return True  # It needs a closure, or knows its own parameters by heart.
            if not torch.equal(as_bytes(together), as_bytes(apart)):
                return True
    return False


def _stepped(optimizer: Any, group: dict[str, Any], series: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return parameters after a copy's steps. A series is one's start, and then its gradients."""
    return torch.cat(_step_a_copy(optimizer, group, series, _TRIAL_STEPS))


def _step_a_copy(
    optimizer: Any, group: dict[str, Any], series: Sequence[Any], steps: int
) -> list[torch.Tensor]:
    parameters = [torch.nn.Parameter(each[0].clone()) for each in series]
    settings = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    if settings.get("lr") is not None:  # A warm-up starts at or near 0, which would hide it all.
        settings["lr"] += max(0.01 - float(settings["lr"]), 0)
    trial = object.__new__(type(optimizer))
    own = {k: v for k, v in vars(optimizer).items() if k != "step"}  # A scheduler has wrapped it.
    vars(trial).update(own | compat.no_hooks(optimizer), state=defaultdict(dict))
    trial.param_groups = [{**settings, "params": parameters}]
    if isinstance(optimizer, torch.optim.Adagrad):  # Older releases make its state in __init__.
        start = optimizer.defaults["initial_accumulator_value"]
        trial.state = torch.optim.Adagrad(trial.param_groups, initial_accumulator_value=start).state
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        for number in range(1, 1 + steps):
            for parameter, each in zip(parameters, series, strict=True):
                parameter.grad = each[number].clone()
            trial.step()
    return [parameter.detach() for parameter in parameters]
