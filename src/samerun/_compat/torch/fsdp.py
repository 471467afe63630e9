"""Every name of torch that is private, or that only some of the supported releases have.

The rest of samerun reaches them through this module, and a test holds it to that. Each feature
checks for its names when it starts, so a release that has dropped one is refused then, and not in
the middle of a run. Importing this module loads torch, but not FSDP or torchelastic.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from samerun._compat import TORCH as TORCH

if TYPE_CHECKING:  # torch.distributed has the stores too, but type checkers cannot see them there.
    from torch._C._distributed_c10d import HashStore as HashStore
    from torch._C._distributed_c10d import PrefixStore as PrefixStore
    from torch._C._distributed_c10d import Store as Store
    from torch._C._distributed_c10d import TCPStore as TCPStore
elif dist.is_available():
    from torch.distributed import HashStore, PrefixStore, Store, TCPStore  # noqa: F401

# Tensors, modules and optimizers.


def check_run(model: Module) -> None:
    """Refuse a release that lacks what every `Run` uses."""
    TORCH.check("Run", "torch:_foreach_copy_", "torch:_foreach_mul_", "torch:Tensor._version")
    TORCH.require("Run", "torch.nn.modules.batchnorm:_BatchNorm")
    TORCH.require_of(model, "Run", "_parameters", "_buffers", "_non_persistent_buffers_set")
    if not hasattr(dist, "all_gather_single"):
        TORCH.require("Run", "torch.distributed:all_gather_into_tensor")


def version_of(tensor: torch.Tensor) -> int:
    """Return the count of a tensor's changes in place."""
    return tensor._version


def is_mean(loss: torch.Tensor) -> bool:
    """Say whether the last operation was `mean`, or a loss of torch's with `reduction="mean"`."""
    node = loss.grad_fn
    if type(node).__name__.startswith("MeanBackward"):
        return getattr(node, "_saved_self_sym_numel", None) != 1  # That of one sum is the sum.
    return getattr(node, "_saved_reduction", None) == 1


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    """Before 2.10, a gradient always has its parameter's type."""
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def multiply_each(tensors: Sequence[torch.Tensor], factor: float) -> None:
    torch._foreach_mul_(list(tensors), factor)


def start_all_gather(whole: torch.Tensor, part: torch.Tensor, group: Any) -> Any:
    """Since 2.13 the collective has a new name, and the old one warns."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(whole, part, group, async_op=True)


def parameters_in(module: Module) -> dict[str, Any]:
    """Return the module's own table of parameters. Unlike `named_parameters`, it has the Nones."""
    return module._parameters


def buffers_in(module: Module) -> dict[str, torch.Tensor | None]:
    """Return the module's own table of buffers, which may be written to."""
    return module._buffers


def non_persistent_buffers(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_batch_norm(module: Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def uncompiled(value: Any) -> Any:
    """Look through `torch.compile`, so that names and digests do not depend on it."""
    if not isinstance(value, Module):
        return value
    if type(value).__module__.startswith("torch._dynamo."):
        TORCH.require_of(value, "Run with torch.compile", "_orig_mod")
    return getattr(value, "_orig_mod", value)


def check_checkpoints() -> None:
    """Refuse now what would fail the first checkpoint. It imports the writer, which takes time."""
    names = (
        "default_planner:create_default_global_save_plan",
        "planner_helpers:create_read_items_for_chunk_list",
        *("planner:TensorWriteData", "planner:WriteItemType.SHARD", "metadata:TensorProperties"),
        *("filesystem:FileSystemWriter.write_data", "filesystem:FileSystemReader.read_data"),
    )
    TORCH.require("Run's checkpoint", *(f"torch.distributed.checkpoint.{name}" for name in names))


@functools.cache
def quiet_checkpoint_writer() -> None:
    """Use up the warning, given once a process, that older checkpoint writers draw on themselves.

    Call it first on the main thread: warning filters are not safe to change on another.
    """
    if not TORCH.is_at_least("2.13"):
        with warnings.catch_warnings(action="ignore"):
            torch.empty(0, device="cpu").storage().size()  # type: ignore[no-untyped-call]


def check_shard_optimizer(optimizer: Optimizer) -> None:
    TORCH.require_of(optimizer, "shard_optimizer=True", "_optimizer_step_post_hooks.move_to_end")


def register_first_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def no_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """Return an empty table in place of each of the optimizer's attributes that holds hooks."""
    return {name: OrderedDict() for name in vars(optimizer) if name.endswith("_hooks")}


# DTensor and FSDP2.

_FSDP = "Run with fully_shard (FSDP2)"
_RESET_IN_A_STATE = (
    *("_training_state", "_modules_to_run_forward", "_comm_ctx", "_device_handle"),
    *("_state_ctx.iter_forward_root", "_state_ctx.post_backward_final_callback_queued"),
)


def check_dtensor(parameter: torch.Tensor) -> None:
    feature = "Run with a sharded model"
    TORCH.require_of(parameter, feature, "_local_tensor")
    TORCH.require(feature, "torch.distributed.tensor.placement_types:_StridedShard")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, in its own memory, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def gradients_to_hold(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
    """Before 2.10, the garbage collector can empty a DTensor that only `.grad` holds."""
    return [] if TORCH.is_at_least("2.10") else [parameter.grad for parameter in parameters]


def is_strided(placement: Any) -> bool:
    """FSDP marks its cut as strided where it cuts what tensor parallel has cut before."""
    return type(placement).__name__ == "_StridedShard"


class FsdpParameter:
    """One parameter, as FSDP keeps it."""

    def __init__(self, theirs: Any) -> None:
        TORCH.require_of(type(theirs), _FSDP, "unsharded_param", "unsharded_grad_data")
        TORCH.require_of(
            theirs, _FSDP, "sharded_param", "padded_sharded_param_size", "fsdp_placement.dim"
        )
        self._theirs = theirs
        self.axis: int = theirs.fsdp_placement.dim
        self.shard_size: int = theirs.padded_sharded_param_size.numel()
        """The elements in each rank's shard, with the padding."""

    @property
    def sharded(self) -> Any:
        """The parameter that the optimizer holds."""
        return self._theirs.sharded_param

    @property
    def whole(self) -> Any:
        """The gathered parameter, or None if it has never been gathered."""
        return getattr(self._theirs, "unsharded_param", None)

    def whole_gradient(self) -> Any:
        """Return the gathered parameter's gradient as a plain tensor."""
        return self._theirs.unsharded_grad_data


class FsdpGroup:
    """The parameters that FSDP gathers and frees together."""

    def __init__(self, theirs: Any) -> None:
        TORCH.require_of(theirs, _FSDP, "fsdp_params", "post_backward", "unshard")
        TORCH.require_of(theirs, _FSDP, "offload_policy", "mp_policy.param_dtype")
        self._theirs = theirs
        self.parameters = [FsdpParameter(each) for each in theirs.fsdp_params]
        self.compute_dtype: torch.dtype | None = theirs.mp_policy.param_dtype
        self.is_offloaded = type(theirs.offload_policy).__name__ != "OffloadPolicy"
        self.fills_unused: bool = getattr(theirs, "reduce_scatter_unused_params", False)  # 2.13 on
        settings = {
            "set_gradient_divide_factor()": "gradient_divide_factor",
            "set_all_reduce_hook()": "_all_reduce_hook",
        }
        self.reduction_settings = [
            call for call, name in settings.items() if getattr(theirs, name, None) not in (None, 1)
        ]
        """The calls that the user has made to change the values of FSDP's own reduction."""

    @contextlib.contextmanager
    def after_backward(self, hook: Callable[..., None]) -> Iterator[None]:
        """Call `hook(reduce_and_free)` in place of that function, once the gradients are done."""
        original, was_called = self._theirs.post_backward, False

        def instead(*_: object) -> None:
            nonlocal was_called
            was_called = True
            hook(original)

        self._theirs.post_backward = instead
        try:
            yield
        finally:
            del self._theirs.post_backward
        if (
            not was_called
            and self._has_run()
            and any(p.sharded.grad is not None for p in self.parameters)
        ):
            raise TORCH.refusal(_FSDP, "does not call post_backward to reduce gradients")

    def _has_run(self) -> bool:
        return any(parameter.whole is not None for parameter in self.parameters)


def fsdp_modules(modules: Iterable[Module]) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in modules if isinstance(module, kind)]


def fsdp_groups(modules: Iterable[Module]) -> list[FsdpGroup]:
    groups = []
    for module in fsdp_modules(modules):
        TORCH.require_of(module, _FSDP, "_get_fsdp_state")
        if not hasattr(state := module._get_fsdp_state(), "_fsdp_param_group"):
            TORCH.require_of(state, _FSDP, "_fsdp_param_groups")
        TORCH.require_of(state, _FSDP, "_is_root")
        if not hasattr(module, "reset_iter_state"):
            TORCH.require_of(state, _FSDP, *_RESET_IN_A_STATE)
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
    """Make FSDP forget a pass that an exception has ended, so that the model can run again."""
    for module in fsdp_modules(modules):
        with contextlib.suppress(RuntimeError):  # Its peers may be cut off.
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


# torchelastic.

_NODES = "samerun launch --rendezvous"
_LISTS = "participants", "wait_list", "redundancy_list"


class LocalAgent:
    """torch's `LocalElasticAgent`, whose subclasses can only override private methods."""

    def __init__(self, spec: Any, logs: Any) -> None:
        from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
        from torch.distributed.elastic.events.api import Event

        feature, ours = "samerun launch", self
        hooks = "_start_workers", "_monitor_workers", "_construct_event"
        TORCH.require_of(LocalElasticAgent, feature, *hooks, "_initialize_workers", "_shutdown")

        class Hooked(LocalElasticAgent):
            def _start_workers(self, worker_group: Any) -> dict[int, Any]:
                pids: dict[int, Any] = super()._start_workers(worker_group)
                context: Any = self._pcontext
                TORCH.require_of(context, feature, "subprocess_handlers", "error_files")
                processes = {local: h.proc for local, h in context.subprocess_handlers.items()}
                ours.on_start(processes, context.error_files)
                return pids

            def _monitor_workers(self, worker_group: Any) -> Any:
                return ours.monitor()

            def _construct_event(self, state: str, source: Any, *_: Any, **__: Any) -> Event:
                # The stock events go nowhere, yet each waits for a DNS query about this host.
                return Event(state, source)

        self._theirs = Hooked(spec, logs)
        TORCH.require_of(self._theirs, feature, "_pcontext", "_remaining_restarts")
        self.group = self._theirs.get_worker_group()

    def on_start(self, processes: dict[int, Any], error_files: dict[int, str]) -> None:
        """Take note of the ranks that have just been started, by local rank."""
        raise NotImplementedError

    def monitor(self) -> Any:
        """Look at the ranks once, and return a `RunResult`."""
        raise NotImplementedError

    def run(self) -> None:
        self._theirs.run()

    def start_ranks(self) -> None:
        self._theirs._initialize_workers(self.group)

    def end_ranks(self) -> None:
        self._theirs._shutdown()

    @property
    def restarts_left(self) -> int:
        return self._theirs._remaining_restarts

    @restarts_left.setter
    def restarts_left(self, count: int) -> None:
        self._theirs._remaining_restarts = count


class _NotYetError(Exception):
    pass


class Rendezvous:
    """One node in torch's dynamic rendezvous, whose public handler can only block."""

    def __init__(self, backend: Any, store: Any, settings: Any, host: str, *ids: int) -> None:
        """`ids` are two numbers that tell this node from others on its host."""
        from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic

        self._dynamic, self.node = dynamic, dynamic._NodeDesc(host, *ids)
        self._holder = dynamic._BackendRendezvousStateHolder(backend, settings, cache_duration=0)
        make: Any = dynamic.DynamicRendezvousHandler
        self._handler = make(self.node, settings, backend.name, store, self._holder)
        TORCH.require_of(self._handler, _NODES, "_op_executor.run", "_heartbeat_lock")
        TORCH.require_of(self.state, _NODES, "round", "last_heartbeats", *_LISTS)
        # The events go nowhere, yet each walks the stack.
        self._handler._record = self._handler._op_executor._record = lambda *_, **__: None
        self.heartbeat_lock = self._handler._heartbeat_lock

    @staticmethod
    def check() -> None:
        removals = (f"REMOVE_FROM_{each.upper()}" for each in _LISTS)
        actions = "SYNC", "FINISH", "ADD_TO_WAIT_LIST", *removals
        names = (
            *("_NodeDesc", "_BackendRendezvousStateHolder.sync"),
            *("_RendezvousExitOp", "_RendezvousJoinOp", *(f"_Action.{each}" for each in actions)),
            *(f"DynamicRendezvousHandler._{each}_heartbeats" for each in ("start", "stop")),
        )
        module = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
        TORCH.check(_NODES, *(f"{module}:{name}" for name in names))

    @property
    def state(self) -> Any:
        """What all nodes share, as of the last `sync` or operation."""
        return self._holder.state

    def sync(self) -> None:
        self._holder.sync()

    def start_heartbeats(self) -> None:
        self._handler._start_heartbeats()

    def stop_heartbeats(self) -> None:
        self._handler._stop_heartbeats()

    def exit_round(self) -> None:
        self._try(self._dynamic._RendezvousExitOp())

    def try_to_join(self) -> bool:
        join, actions = self._dynamic._RendezvousJoinOp(), self._dynamic._Action

        def next_action(context: Any, deadline: float) -> Any:
            # torch moves a spare up in two writes, and between them it is on no list. The store's
            # host could then take it for gone, and close. Joining the wait list moves it in one.
            action = join(context, deadline)
            is_moving_up = action == actions.REMOVE_FROM_REDUNDANCY_LIST
            return actions.ADD_TO_WAIT_LIST if is_moving_up else action

        return self._try(next_action)

    def withdraw(self) -> None:
        """Take this node off every list, without closing the job for the others."""

        def next_action(context: Any, _: float) -> Any:
            held = (name for name in _LISTS if self.node in getattr(context.state, name))
            name = next((f"REMOVE_FROM_{name.upper()}" for name in held), "FINISH")
            return self._dynamic._Action[name]

        self._try(next_action)

    def _try(self, operation: Callable[[Any, float], Any]) -> bool:
        """Take an operation as far as it goes without waiting. Return whether it is finished."""

        def step(context: Any, deadline: float) -> Any:
            if (action := operation(context, deadline)) == self._dynamic._Action.SYNC:
                raise _NotYetError
            return action

        try:
            self._handler._op_executor.run(step, float("inf"))
        except _NotYetError:
            return False
        return True


# DataLoader.


def watch_data_loaders(
    on_fetch: Callable[[Callable[[], Any], Any, list[Any], Any, int], Any],
    on_delivery: Callable[[int], None],
) -> None:
    """Make every `DataLoader` of this process and its forks report what it does.

    `on_fetch(fetch, index, owners, iterator, number)` must return `fetch()`, a process's batch of
    that number. The owners are the data set and the collate function. The iterator is that of an
    iterable data set, or else None. `on_delivery` gets the worker of each batch that is handed out.
    """
    module, feature = "torch.utils.data._utils.fetch", "The audit of a DataLoader"
    kinds = "_MapDatasetFetcher", "_IterableDatasetFetcher"
    delivery = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._process_data"
    TORCH.require(feature, delivery, *(f"{module}:{kind}.fetch" for kind in kinds))

    def watched(original: Callable[..., Any], *, is_iterable: bool) -> Callable[..., Any]:
        def fetch(fetcher: Any, index: Any) -> Any:
            TORCH.require_of(fetcher, feature, "dataset", "collate_fn")
            TORCH.require_of(fetcher, feature, *["dataset_iter"] * is_iterable)
            fetcher.audited = number = getattr(fetcher, "audited", 0) + 1
            owners = [fetcher.dataset, fetcher.collate_fn]
            iterator = fetcher.dataset_iter if is_iterable else None
            return on_fetch(lambda: original(fetcher, index), index, owners, iterator, number)

        return fetch

    def deliver(iterator: Any, data: Any, worker: int) -> Any:
        on_delivery(worker)
        return process_data(iterator, data, worker)

    indexed, iterable = (getattr(sys.modules[module], kind) for kind in kinds)
    indexed.fetch = watched(indexed.fetch, is_iterable=False)
    iterable.fetch = watched(iterable.fetch, is_iterable=True)
    with_workers: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    process_data = with_workers._process_data
    if process_data.__code__.co_argcount == 3:  # Older releases do not pass the worker.
        with_workers._process_data = deliver
    elif TORCH.is_at_least(TORCH.oldest):
        raise TORCH.refusal(feature, "does not tell _process_data a batch's worker")


# What a loss function does: torch.compile, collectives, hooks and precision.


def check_loss_watch() -> None:
    """Refuse a release in which a `Run` could not see what makes a loss inexact."""
    settings = "automatic_dynamic_shapes", "fail_on_recompile_limit_hit", "recompile_limit"
    TORCH.require(
        "Run",
        *(f"torch._dynamo:config.{name}" for name in (*settings, "suppress_errors")),
        "torch._dynamo.exc:FailOnRecompileLimitHit",
        "torch._dynamo.utils:counters",
        "torch:_foreach_norm",
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch.distributed.distributed_c10d:_world.pg_map",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroup._device_types",
    )


def norm_of_each(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch._foreach_norm(list(tensors))


def accumulation_hooks(parameter: torch.Tensor) -> list[Callable[..., Any]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def has_scheduler(optimizer: Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def is_compiled(module: Module) -> bool:
    """Say whether `torch.compile(module)` returned this, or `module.compile()` was called."""
    return uncompiled(module) is not module or bool(getattr(module, "_compiled_call_impl", None))


def is_compiled_node(node: Any) -> bool:
    return bool(node.name() == "CompiledFunctionBackward")


def has_dynamic_shapes(compiled_node: Any) -> bool:
    saved = "_forward_cls.metadata.dynamic_saved_tensors_idxs"
    with contextlib.suppress(AttributeError):
        if operator.attrgetter(saved)(compiled_node):
            return True
    return bool(getattr(compiled_node, "symints", None))


def compiled_graphs() -> int:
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


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def collective_counters(group: Any) -> list[Callable[[], int]]:
    """Return, for each of a group's backends, a function that counts its collectives so far."""
    counters = []
    for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
        with contextlib.suppress(AttributeError, RuntimeError):  # Only gloo and NCCL must count.
            backend._get_sequence_number_for_group()
            counters.append(backend._get_sequence_number_for_group)
    return counters


@contextlib.contextmanager
def around_fsdp_gathers(groups: list[FsdpGroup], hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(gather, *arguments)` in place of the function that gathers a group."""
    for group in groups:
        group._theirs.unshard = functools.partial(hook, group._theirs.unshard)
    try:
        yield
    finally:
        for group in groups:
            del group._theirs.unshard
