"""Private names of torch's tensors, modules and optimizers, and of `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.autograd.graph import Node
from torch.nn import Module
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from samerun._compat import TORCH

T = TypeVar("T")

_NEEDED_BY_EVERY_RUN = (
    "torch:_foreach_copy_",
    "torch:_foreach_mul_",
    "torch:_foreach_norm",
    "torch:Tensor._version",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch.nn.modules.batchnorm:_BatchNorm",
    "torch.nn.utils.parametrizations:_SpectralNorm",
    "torch._dynamo:config.automatic_dynamic_shapes",
    "torch._dynamo:config.fail_on_recompile_limit_hit",
    "torch._dynamo:config.recompile_limit",
    "torch._dynamo:config.suppress_errors",
    "torch._dynamo.exc:FailOnRecompileLimitHit",
    "torch._dynamo.utils:counters",
    "torch.distributed.distributed_c10d:_world.pg_map",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed:ProcessGroup._device_types",
)


def check_run(model: Module) -> None:
    """Refuse a release that is too old, or that lacks a name which every `Run` uses."""
    TORCH.check("Run", *_NEEDED_BY_EVERY_RUN)
    TORCH.require_of(model, "Run", "_parameters", "_buffers", "_non_persistent_buffers_set")
    TORCH.require_of(model, "Run", "_forward_pre_hooks")
    if not hasattr(dist, "all_gather_single"):
        TORCH.require("Run", "torch.distributed:all_gather_into_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, sharing its memory, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def version_of(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


def is_mean(loss: torch.Tensor) -> bool:
    """Say whether the last operation was `mean`, or a loss of torch's with `reduction="mean"`."""
    node = loss.grad_fn
    if type(node).__name__.startswith("MeanBackward"):
        # The mean of one element, which may well be a sum, divides by nothing.
        return getattr(node, "_saved_self_sym_numel", None) != 1
    return getattr(node, "_saved_reduction", None) == 1


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    """Before 2.10, a gradient always has its parameter's dtype."""
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def post_accumulate_grad_hooks(parameter: torch.Tensor) -> list[object]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def foreach_add(targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor]) -> None:
    torch._foreach_add_(list(targets), list(terms))


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    # Some releases pick one CUDA kernel by the first target's dtype, and corrupt the others.
    for dtype in {target.dtype for target in targets}:
        alike = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])


def foreach_mul(tensors: Sequence[torch.Tensor], factor: float | torch.Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)


def foreach_largest(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Return each tensor's largest magnitude, which is NaN if any element is."""
    return torch._foreach_norm(list(tensors), float("inf"))


def parameters_in(module: Module) -> Mapping[str, torch.Tensor | None]:
    """Return the module's direct parameters. Unlike `named_parameters`, this includes Nones."""
    return module._parameters


def buffers_in(module: Module) -> dict[str, torch.Tensor | None]:
    """Return the dict of the module's direct buffers. Writing to it changes the module."""
    return module._buffers


def non_persistent_buffers(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_batch_norm(module: Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def spectral_norm_buffers(module: Module) -> list[str]:
    """Name the module's own buffers that either of torch's two spectral norms updates."""
    if not module._buffers:
        return []
    if isinstance(module, torch.nn.utils.parametrizations._SpectralNorm):
        return ["_u", "_v"]
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [f"{hook.name}_{vector}" for hook in hooks for vector in "uv"]


def check_shard_optimizer(optimizer: Optimizer) -> None:
    TORCH.require_of(optimizer, "shard_optimizer=True", "_optimizer_step_post_hooks.move_to_end")


def register_first_step_post_hook(
    optimizer: Optimizer, hook: Callable[..., None]
) -> RemovableHandle:
    """Register a hook that runs after `step`, but before the hooks that are there already."""
    hooks: Any = optimizer._optimizer_step_post_hooks
    handle = optimizer.register_step_post_hook(hook)
    hooks.move_to_end(handle.id, last=False)
    return handle


def optimizer_like(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    """Return a shallow copy of the optimizer with these groups and this state, and no hooks."""
    twin = object.__new__(type(optimizer))
    # A scheduler sets `step` on the instance, to a wrapper that would step the original.
    copied = {name: value for name, value in vars(optimizer).items() if name != "step"}
    copied |= {name: OrderedDict() for name in copied if name.endswith("_hooks")}
    vars(twin).update(copied, state=state, param_groups=groups)
    return twin


def replace_step(optimizer: Optimizer, step: Callable[..., Any]) -> None:
    """Set `step` on the instance, in the way that schedulers do and expect. It is not compiled."""
    eager = torch.compiler.disable(step)  # type: ignore[no-untyped-call]
    method = functools.wraps(optimizer.step)(lambda _, *args, **kwargs: eager(*args, **kwargs))
    vars(optimizer)["step"] = types.MethodType(method, optimizer)


def has_scheduler(optimizer: Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def float32_precisions() -> dict[str, str]:
    """Return how float32 products are rounded: as "ieee", "tf32" or "bf16"."""
    backends: Any = torch.backends
    if TORCH.is_at_least("2.9"):  # The older getters raise once the newer setters have been used.
        found = {
            "cuda_matmul": backends.cuda.matmul.fp32_precision,
            "cudnn_conv": backends.cudnn.conv.fp32_precision,
            "cpu_matmul": backends.mkldnn.matmul.fp32_precision,
        }
        return {name: "ieee" if value == "none" else value for name, value in found.items()}
    level = torch.get_float32_matmul_precision()
    return {
        "cuda_matmul": "ieee" if level == "highest" else "tf32",
        "cudnn_conv": "tf32" if backends.cudnn.allow_tf32 else "ieee",
        "cpu_matmul": {"highest": "ieee", "high": "tf32", "medium": "bf16"}[level],
    }


def uncompiled(value: T) -> T:
    """Unwrap a module from `torch.compile`, so that names and digests are the same without it."""
    if not isinstance(value, Module):
        return value
    if type(value).__module__.startswith("torch._dynamo."):
        TORCH.require_of(value, "Run with torch.compile", "_orig_mod")
    return getattr(value, "_orig_mod", value)


def is_compiled(module: Module) -> bool:
    """Say whether `torch.compile(module)` returned this, or `module.compile()` was called."""
    return uncompiled(module) is not module or bool(getattr(module, "_compiled_call_impl", None))


def compiled_nodes(loss: torch.Tensor) -> Iterator[Node]:
    """Yield the parts of a loss's autograd graph that `torch.compile` has made."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if node.name() == "CompiledFunctionBackward":
                yield node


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
    """Compile each shape separately. At the recompile limit, raise instead of running eagerly."""
    config: Any = torch._dynamo.config  # config.patch() would take ten times as long.
    before = config.automatic_dynamic_shapes, config.fail_on_recompile_limit_hit
    config.automatic_dynamic_shapes = False
    config.fail_on_recompile_limit_hit = not config.suppress_errors  # torch refuses the two at once
    try:
        yield
    except torch._dynamo.exc.FailOnRecompileLimitHit as error:
        raise at_limit(config.recompile_limit) from error
    finally:
        config.automatic_dynamic_shapes, config.fail_on_recompile_limit_hit = before
