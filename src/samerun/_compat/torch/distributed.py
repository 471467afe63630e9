"""Private names of `torch.distributed`: stores, collectives, checkpoints, DTensor and FSDP2."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn import Module

from samerun._compat import TORCH

if TYPE_CHECKING:  # torch.distributed has these too, but type checkers cannot see them there.
    from torch._C._distributed_c10d import HashStore as HashStore
    from torch._C._distributed_c10d import PrefixStore as PrefixStore
    from torch._C._distributed_c10d import Store as Store
    from torch._C._distributed_c10d import TCPStore as TCPStore
elif dist.is_available():
    from torch.distributed import HashStore, PrefixStore, Store, TCPStore  # noqa: F401

_FSDP = "Run with fully_shard (FSDP2)"
_NEEDED_TO_RESET = (
    "_training_state",
    "_modules_to_run_forward",
    "_comm_ctx",
    "_device_handle",
    "_state_ctx.iter_forward_root",
    "_state_ctx.post_backward_final_callback_queued",
)


def start_all_gather(
    full: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup | None
) -> dist.Work:
    """Since 2.13 the collective has a new name, and the old one warns."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    work: dist.Work = gather(full, shard, group, async_op=True)
    return work


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def collective_counters(group: Any) -> list[Callable[[], int]]:
    """Return, for each of a group's backends, a function that counts its collectives so far."""
    counters = []
    for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
        with contextlib.suppress(AttributeError, RuntimeError):  # Some backends have no counter.
            backend._get_sequence_number_for_group()
            counters.append(backend._get_sequence_number_for_group)
    return counters


def check_checkpoints() -> None:
    """Refuse a release in which the first checkpoint would fail. The imports take some time."""
    names = (
        "default_planner:create_default_global_save_plan",
        "planner:TensorWriteData",
        "planner:WriteItemType.SHARD",
        "metadata:TensorProperties",
        "filesystem:FileSystemWriter.write_data",
    )
    TORCH.require("Run's checkpoint", *(f"torch.distributed.checkpoint.{name}" for name in names))


@functools.cache
def quiet_checkpoint_writer() -> None:
    """Trigger and hide a once-only deprecation warning, which the writer causes before 2.13.

    Call it first on the main thread: warning filters are not safe to change on another.
    """
    if not TORCH.is_at_least("2.13"):
        with warnings.catch_warnings(action="ignore"):
            torch.empty(0, device="cpu").storage().size()  # type: ignore[no-untyped-call]


def check_dtensor(parameter: torch.Tensor) -> None:
    feature = "Run with a sharded model"
    TORCH.require_of(parameter, feature, "_local_tensor", "_spec")
    TORCH.require(feature, "torch.distributed.tensor.placement_types:_StridedShard")


def dtensor_like(template: Any, shard: torch.Tensor) -> torch.Tensor:
    """Wrap a shard of the template's dtype and device, as FSDP does. `from_local` is far slower."""
    wrapped: torch.Tensor = type(template)(shard, template._spec, requires_grad=False)
    return wrapped


def gradients_to_keep_alive(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
    """Before 2.10, the garbage collector can empty a DTensor that only `.grad` holds."""
    if TORCH.is_at_least("2.10"):
        return []
    return [p.grad for p in parameters if hasattr(p.grad, "_local_tensor")]


def is_strided(placement: object) -> bool:
    """FSDP's placement is strided along an axis that tensor parallel has sharded before."""
    return type(placement).__name__ == "_StridedShard"


class FsdpParameter:
    """One parameter, as FSDP keeps it."""

    def __init__(self, wrapped: Any) -> None:
        TORCH.require_of(type(wrapped), _FSDP, "unsharded_param", "unsharded_grad_data")
        TORCH.require_of(
            wrapped, _FSDP, "sharded_param", "padded_sharded_param_size", "fsdp_placement.dim"
        )
        self._wrapped = wrapped
        self.axis: int = wrapped.fsdp_placement.dim
        self.shard_size: int = wrapped.padded_sharded_param_size.numel()
        """The elements in each rank's shard, with the padding."""

    @property
    def sharded(self) -> torch.Tensor:
        """The parameter that the optimizer holds."""
        parameter: torch.Tensor = self._wrapped.sharded_param
        return parameter

    @property
    def unsharded(self) -> torch.Tensor | None:
        """The gathered parameter, or None if it has never been gathered."""
        return getattr(self._wrapped, "unsharded_param", None)

    def unsharded_gradient(self) -> torch.Tensor:
        """Return the gathered parameter's gradient as a plain tensor."""
        gradient: torch.Tensor = self._wrapped.unsharded_grad_data
        return gradient


class FsdpGroup:
    """The parameters that FSDP gathers and frees together."""

    def __init__(self, wrapped: Any) -> None:
        TORCH.require_of(wrapped, _FSDP, "fsdp_params", "post_backward", "unshard", "reshard")
        TORCH.require_of(wrapped, _FSDP, "is_unsharded", "offload_policy", "mp_policy.param_dtype")
        TORCH.require_of(wrapped, _FSDP, "_register_post_backward_hook")
        self._wrapped = wrapped
        self.parameters = [FsdpParameter(each) for each in wrapped.fsdp_params]
        self.compute_dtype: torch.dtype | None = wrapped.mp_policy.param_dtype
        self.is_offloaded = type(wrapped.offload_policy).__name__ != "OffloadPolicy"
        self.fills_unused: bool = getattr(wrapped, "reduce_scatter_unused_params", False)
        """Whether unused parameters get a gradient of zeros, as they can from 2.13 on."""
        settings = {
            "set_gradient_divide_factor()": "gradient_divide_factor",
            "set_all_reduce_hook()": "_all_reduce_hook",
        }
        self.reduction_settings = [
            call for call, name in settings.items() if getattr(wrapped, name, None) not in (None, 1)
        ]
        """The FSDP setters that the user has called to change how FSDP reduces gradients."""

    @contextlib.contextmanager
    def after_backward(self, hook: Callable[[Callable[[], None]], None]) -> Iterator[None]:
        """Call `hook(post_backward)` in place of the function that reduces and frees the group."""
        original, was_called = self._wrapped.post_backward, False

        def instead(*_: object) -> None:
            nonlocal was_called
            was_called = True
            hook(original)

        self._wrapped.post_backward = instead
        try:
            yield
        finally:
            del self._wrapped.post_backward
        has_run = any(each.unsharded is not None for each in self.parameters)
        if not was_called and has_run and any(p.sharded.grad is not None for p in self.parameters):
            raise TORCH.refusal(_FSDP, "does not call post_backward to reduce gradients")

    @contextlib.contextmanager
    def around_all_gather(self, hook: Callable[..., None]) -> Iterator[None]:
        """Call `hook(all_gather, *arguments)` in place of the function that gathers the group."""
        self._wrapped.unshard = functools.partial(hook, self._wrapped.unshard)
        try:
            yield
        finally:
            del self._wrapped.unshard

    @contextlib.contextmanager
    def before_forward(self, hook: Callable[[], None]) -> Iterator[None]:
        """Call `hook()` as the group starts a forward pass: once, if it has several modules."""
        original = self._wrapped._register_post_backward_hook

        def instead(*arguments: object) -> object:
            hook()
            return original(*arguments)

        self._wrapped._register_post_backward_hook = instead
        try:
            yield
        finally:
            del self._wrapped._register_post_backward_hook

    @contextlib.contextmanager
    def never_freed(self) -> Iterator[None]:
        """Keep the parameters gathered, once they are."""
        self._wrapped.reshard = lambda: None
        try:
            yield
        finally:
            del self._wrapped.reshard

    def keep_unfrozen(self) -> None:
        """Pass `requires_grad_(True)` on from the gathered parameters, where FSDP would lose it."""
        if self._wrapped.is_unsharded:
            for each in self.parameters:
                if each.unsharded is not None and each.unsharded.requires_grad:
                    each.sharded.requires_grad_(True)


def fsdp_modules(modules: Iterable[Module]) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in modules if isinstance(module, kind)]


def stay_gathered(unit: Any) -> None:
    """Keep a unit that is not freed after its forward pass gathered after its backward pass too."""
    unit.set_reshard_after_backward(False, recurse=False)


def fsdp_groups(modules: Iterable[Module]) -> list[FsdpGroup]:
    groups = []
    for module in fsdp_modules(modules):
        TORCH.require_of(module, _FSDP, "_get_fsdp_state")
        state = module._get_fsdp_state()
        if not hasattr(state, "_fsdp_param_group"):
            TORCH.require_of(state, _FSDP, "_fsdp_param_groups")
        TORCH.require_of(state, _FSDP, "_is_root")
        if not hasattr(module, "reset_iter_state"):
            TORCH.require_of(state, _FSDP, *_NEEDED_TO_RESET)
            for group in _groups_of(state):
                TORCH.require_of(
                    group, _FSDP, "_training_state", "finalize_backward", "_to_sharded"
                )
        groups += _groups_of(state)
    return [FsdpGroup(group) for group in dict.fromkeys(groups)]


def _groups_of(state: Any) -> list[Any]:
    """Before 2.12, a module has one group at most."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def reset_fsdp(modules: Iterable[Module]) -> None:
    """Reset FSDP's state after an exception in a pass, so that the model can run again."""
    for module in fsdp_modules(modules):
        with contextlib.suppress(RuntimeError):  # Its connections to the other ranks may be closed.
            if not hasattr(module, "reset_iter_state"):
                _reset(module._get_fsdp_state())
            elif module._get_fsdp_state()._is_root:  # It is None until the module has run.
                module.reset_iter_state()


def _reset(state: Any) -> None:
    """Do for one module what `reset_iter_state` does for all from 2.13 on."""
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    if state._is_root is None:  # It has never run.
        return
    if gathering := getattr(state._comm_ctx, "all_gather_state", None):
        state._device_handle.current_stream().wait_event(gathering.event)
        state._comm_ctx.all_gather_state = None
    getattr(state._comm_ctx, "post_forward_order", []).clear()
    for group in _groups_of(state):
        group._training_state = idle
        group.finalize_backward()
        group._to_sharded()
