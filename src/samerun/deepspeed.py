"""A loader that feeds a DeepSpeed engine, and whose position travels in the engine's checkpoints.

The engine counts micro-batches to find the end of a step, and ZeRO communicates in every backward
pass. So each rank must get exactly `gradient_accumulation_steps` micro-batches of every step, and
whatever would give it another number is refused. DeepSpeed has no callbacks, so `attach` wraps
three methods of the one engine that it is given; the state itself goes through `client_state`.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from samerun._compat import DEEPSPEED
from samerun._errors import ResumeError, check_choice, check_int, import_extra, show
from samerun._loader.core import LoaderCore
from samerun._loader.loader import Loader, check_loader, check_one_size, core_of
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._loader.step import Step
from samerun._storage.paths import local_path, url_in
from samerun._world import World

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

__all__ = ["MicroBatches", "attach"]

_FEATURE = "samerun.deepspeed"
deepspeed = DEEPSPEED.load(_FEATURE)
dist = import_extra("torch.distributed", "deepspeed", _FEATURE)

_KEY = "samerun"  # in `client_state`
# The engine's methods that `attach` wraps, and the arguments that the wrappers read.
_WRAPPED = {
    "step": set(),
    "save_checkpoint": {"save_dir", "client_state"},
    "load_checkpoint": {"load_dir", "load_module_only"},
}


def attach(
    engine: DeepSpeedEngine, loader: Loader, *, on_change: OnChange = "raise"
) -> MicroBatches:
    """Attach a loader to an engine, and return the batches to train on. Every rank must call it.

    From here on the loader moves when `engine.step()` ends an optimizer step,
    `engine.save_checkpoint` stores its position and `engine.load_checkpoint` restores it. Attaching
    another loader replaces this one.

    Args:
        engine: What `deepspeed.initialize` returned first.
        loader: With the engine's batch sizes. It will serve the engine's data-parallel rank.
        on_change: As for `Loader.load_state_dict`, when a checkpoint is loaded.
    """
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(
            f"engine={show(engine)} is not a DeepSpeed engine. Pass the first of the four values "
            "that deepspeed.initialize() returns."
        )
    core = check_loader(loader)
    check_one_size(core, "A DeepSpeed engine")
    check_choice("on_change", on_change, ON_CHANGE)
    if isinstance(engine, deepspeed.PipelineEngine):
        raise ValueError(
            "A pipeline engine reads data on only some of its ranks, so the others would save "
            "another position. Use ZeRO without a PipelineModule."
        )
    _check_release(engine)
    group = engine.data_parallel_group
    world = World(dist.get_rank(group), dist.get_world_size(group))
    core.serve(world)
    _check_on_all_ranks(engine, loader, world)
    was_loaded = engine.loaded_checkpoint_dp_world_size is not None and engine.global_steps
    if was_loaded and not core.cursor.committed and _attached_to(engine) is None:
        warnings.warn(
            f"The engine has loaded a checkpoint of step {engine.global_steps:,}, but the loader "
            "is at its start. To resume the data too, call attach() before load_checkpoint().",
            stacklevel=2,
        )
    return MicroBatches(engine, loader, on_change)


class MicroBatches:
    """This rank's micro-batches, one for each `engine.backward`. `attach` makes it.

    A loop starts after the last step that the engine finished, so a peek changes nothing.
    """

    def __init__(self, engine: DeepSpeedEngine, loader: Loader, on_change: OnChange) -> None:
        self._engine, self._loader, self._on_change = engine, loader, on_change
        self._core = core_of(loader)
        self._handed_out = threading.Semaphore(0)  # steps that the engine has yet to finish
        self._is_accumulating = False
        if _attached_to(engine) is None:  # Otherwise an earlier `attach` has replaced them already.
            engine.samerun_originals = {name: getattr(engine, name) for name in _WRAPPED}
        self._originals: dict[str, Any] = engine.samerun_originals
        engine.step = self._step
        engine.save_checkpoint = self._save_checkpoint
        engine.load_checkpoint = self._load_checkpoint

    def __len__(self) -> int:
        """Return this rank's micro-batches in a whole epoch."""
        return len(self._loader) * int(self._engine.gradient_accumulation_steps())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Yield the rows of each micro-batch, to the end of this epoch."""
        return (micro.batch for step in self._start(None) for micro in step.micro_batches)

    def steps(self, until: int | None = None) -> Iterator[Step]:
        """Yield steps as `Loader.steps` does. Train on each of `step.micro_batches` in turn."""
        if until is not None:
            until = check_int("until", until, minimum=0)
        return self._each_finished(self._start(until))

    def _each_finished(self, steps: Iterator[Step]) -> Iterator[Step]:
        for step in steps:
            yield step
            self._check_is_between_steps()

    def _start(self, until: int | None) -> Iterator[Step]:
        if _attached_to(self._engine) is not self:
            raise RuntimeError(
                "The engine has been attached to again since these batches were made, so it would "
                "not move their loader. Use what the latest attach() returned."
            )
        if problem := _mismatch(self._engine, self._core):  # Batch sizes can be changed later.
            raise ValueError(problem)
        self._check_is_between_steps()
        self._handed_out = threading.Semaphore(0)
        steps = self._core.read_ahead(until=until, allow_empty=True)
        return map(self._hand_out, self._core.cursor.step_pass_ahead(steps, until))

    def _hand_out(self, step: Step) -> Step:
        if problem := _too_short(self._engine, self._core, step.size):
            raise ValueError(problem)
        self._handed_out.release()
        return step

    def _check_is_between_steps(self) -> None:
        if self._is_accumulating:
            raise RuntimeError(
                "The engine holds gradients of an unfinished step, which would be added to those "
                "of another. Call engine.backward() and engine.step() once for each of a step's "
                f"{self._engine.gradient_accumulation_steps()} micro-batches, and leave a loop "
                "only after the last of them."
            )

    # These replace the engine's methods.

    def _step(self, *args: object, **kwargs: object) -> object:
        before = self._engine.global_steps  # This count includes steps that overflowed.
        result = self._originals["step"](*args, **kwargs)
        self._is_accumulating = self._engine.global_steps == before
        if not self._is_accumulating and self._handed_out.acquire(blocking=False):
            self._core.cursor.consume()
        return result

    def _save_checkpoint(self, *args: object, **kwargs: object) -> object:
        save = self._originals["save_checkpoint"]
        call = _with_local_folder(save, "save_dir", args, kwargs)
        theirs = call.arguments.get("client_state") or {}
        call.arguments["client_state"] = {**theirs, _KEY: self._loader.state_dict()}
        return save(*call.args, **call.kwargs)

    def _load_checkpoint(self, *args: object, **kwargs: object) -> object:
        load = self._originals["load_checkpoint"]
        call = _with_local_folder(load, "load_dir", args, kwargs)
        path, client_state = load(*call.args, **call.kwargs)
        if path is None or call.arguments.get("load_module_only"):
            return path, client_state
        if _KEY not in client_state:
            raise ResumeError(
                f"{path} was saved with no loader attached, so it does not say where the data "
                "goes on. To start the data afresh, load it before attach(), or pass "
                "load_module_only=True."
            )
        self._loader.load_state_dict(client_state[_KEY], on_change=self._on_change)
        self._handed_out = threading.Semaphore(0)
        return path, client_state


def _check_release(engine: DeepSpeedEngine) -> None:
    DEEPSPEED.check(_FEATURE)
    sizes = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "data_parallel_group"
    counters = "global_steps", "loaded_checkpoint_dp_world_size"
    DEEPSPEED.require_of(engine, _FEATURE, *sizes, *counters, *_WRAPPED)
    for method, names in _WRAPPED.items():
        signature = inspect.signature(getattr(deepspeed.DeepSpeedEngine, method))
        if missing := names - signature.parameters.keys():
            raise DEEPSPEED.refusal(_FEATURE, f"lacks {method}({min(missing)}=)")


def _with_local_folder(
    method: Callable[..., object], name: str, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> inspect.BoundArguments:
    """Bind a call. DeepSpeed would take a URL for a local folder, and find no checkpoint there."""
    call = inspect.signature(method).bind(*args, **kwargs)
    if (folder := call.arguments.get(name)) is not None and url_in(folder):
        call.arguments[name] = str(local_path(folder, name))
    return call


def _attached_to(engine: DeepSpeedEngine) -> MicroBatches | None:
    owner = getattr(engine.save_checkpoint, "__self__", None)
    return owner if isinstance(owner, MicroBatches) else None


def _check_on_all_ranks(engine: DeepSpeedEngine, loader: Loader, world: World) -> None:
    """Raise on every rank what any rank finds, since the others would wait for it in `backward`."""
    problem = _mismatch(engine, core_of(loader))
    if loader.world != world:
        problem = (
            f"A loader was given {loader.world}, but the engine's data-parallel group makes that "
            f"process {world}. Leave world= out."
        )
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (problem, loader.state_dict()))
    for rank, (problem, state) in enumerate(reports):
        if problem:
            raise ValueError(problem)
        if state != reports[0][1]:
            raise ValueError(
                f"The loaders of ranks 0 and {rank} differ in their data, order or position. Give "
                "every rank the same unsharded data and the same seed."
            )


def _mismatch(engine: DeepSpeedEngine, core: LoaderCore) -> str | None:
    """Return why the loader's steps do not fit the engine's batch sizes, or None if they do."""
    order, ranks = core.order, core.world.world_size
    micro, rounds = engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()
    size = micro * rounds * ranks
    own_micro = core.micro_batch_size or order.global_batch_size / ranks
    if (order.global_batch_size, own_micro) != (size, micro):
        return (
            f"The engine takes {size} rows a step ({ranks} ranks x {rounds} accumulation steps x "
            f"micro-batches of {micro}), but the loader has global_batch_size="
            f"{order.global_batch_size} and micro_batch_size={core.micro_batch_size}. Give the "
            f"loader global_batch_size={size} and micro_batch_size={micro}, or set the engine's "
            "train_batch_size and train_micro_batch_size_per_gpu to the loader's."
        )
    if core.reader.skips_bad_rows and order.last_batch != "pad":
        return (
            "on_error='skip' could leave one rank a micro-batch short, and the others would wait "
            "for it. Pass last_batch='pad', which puts padding in place of damaged rows."
        )
    return _too_short(engine, core, order.last_rows) if order.kind == "dataset" else None


def _too_short(engine: DeepSpeedEngine, core: LoaderCore, rows: int) -> str | None:
    rounds, ranks = engine.gradient_accumulation_steps(), core.world.world_size
    if core.schedule.micro_batch_count(rows) >= rounds * ranks:
        return None
    return (
        f"The epoch's last batch has {rows} rows, too few to give each of {ranks} ranks the "
        f"{rounds} micro-batches that the engine counts as a step. Pass last_batch='pad' and weigh "
        "the loss by micro.mask, or pass last_batch='drop'."
    )
