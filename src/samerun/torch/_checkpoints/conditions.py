"""The *conditions*: what a run's numerics depend on besides its data and its state.

Examples are the kind of device, torch's version and the TF32 flags. A run fixes the conditions that
it can control. Checkpoints record the conditions, and a resume warns if any has changed.
"""

from __future__ import annotations

import contextlib
import platform
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from samerun._compat.torch.core import float32_precisions, is_compiled
from samerun._errors import ResumeError
from samerun._loader.core import LoaderCore
from samerun._run_folder.manifest import DEFAULT_CONDITIONS, Conditions, Manifest

_Changes = dict[str, list[object]]  # An old and a new value for each name.


def pin(device: torch.device, threads: int) -> None:
    """Set the number of CPU threads, and make this process's kernels deterministic."""
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = False  # Benchmarking picks kernels by timing them.
    # A single CPU thread has no races, so it does not need deterministic mode.
    if (device.type != "cpu" or threads > 1) and not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextlib.contextmanager
def pinned(device: torch.device, threads: int) -> Iterator[None]:
    """Call `pin`, and undo it after the block."""
    old_threads, benchmarks = torch.get_num_threads(), torch.backends.cudnn.benchmark
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    pin(device, threads)
    try:
        yield
    finally:
        torch.set_num_threads(old_threads)
        torch.backends.cudnn.benchmark = benchmarks
        if torch.are_deterministic_algorithms_enabled() and not was_deterministic:
            torch.use_deterministic_algorithms(False)


def current(
    device: torch.device,
    threads: int,
    loader: LoaderCore,
    tp_size: int,
    summation: str,
    objects: Iterable[object],
    rounding: str = "nearest",
) -> Conditions:
    """`objects` are the model and the extras as the user passed them, compiled or not."""
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    if device.type == "cpu":
        kind = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    roots = [each for each in objects if isinstance(each, torch.nn.Module)]
    chosen = {
        "tensor_parallel_size": tp_size,
        "micro_batches_per_round": loader.per_round,
        "summation": summation,
        "rounding": rounding,
    }
    return {
        "device": f"{device.type} ({kind})" if kind else device.type,
        "torch": str(torch.__version__),
        "threads": threads,
        "micro_batch_size": loader.micro_batch_size,
        **{name: value for name, value in chosen.items() if value != DEFAULT_CONDITIONS[name]},
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,  # type: ignore[no-untyped-call]
        "compiled": any(is_compiled(each) for root in roots for each in root.modules()),
        **_backend_flags(),
    }


class ConditionsWatch:
    """Compares a run's conditions with its checkpoint's, on rank 0.

    The comparison runs in `Run(...)` and again after the first step, since a script can still set
    torch's flags or compile its loss function in between.
    """

    def __init__(self, at_start: Conditions) -> None:
        self.at_start = at_start
        self.changed: _Changes = {}
        """The conditions that differed from the checkpoint's in `Run(...)`."""
        self._saved_in_loop: Conditions = {}
        self._is_compiled: bool | None = None  # Unknown until the first step.

    def check_resume(self, checkpoint: Path, manifest: Manifest) -> None:
        if "rounding" in manifest["conditions"] and "rounding" not in self.at_start:
            raise ResumeError(
                f"Cannot continue from {checkpoint}, which was saved with rounding='stochastic' "
                "and so has float32 optimizer state for its bfloat16 parameters. Pass that option "
                "again, or export() its weights and load them into a new run."
            )
        self._saved_in_loop = manifest.get("conditions_in_loop", {})
        self.changed = self._warn_of_changes(manifest["conditions"], self.at_start, checkpoint)

    def changed_by_first_step(self, is_compiled: bool | None) -> bool:
        """After the first step, warn of any further difference and say whether there is one."""
        if self._is_compiled is not None:
            return False
        self._is_compiled = bool(is_compiled or self.at_start["compiled"])
        return bool(self._warn_of_changes(self._saved_in_loop, self.in_loop(), "its checkpoint"))

    def in_loop(self) -> Conditions:
        """Return the conditions that a script can set after `Run(...)` too, as they are now."""
        saved = self._saved_in_loop.get("compiled")
        compiled = saved if self._is_compiled is None else self._is_compiled
        return _backend_flags() | ({} if compiled is None else {"compiled": compiled})

    def _warn_of_changes(self, old: Conditions, new: Conditions, checkpoint: object) -> _Changes:
        """Warn of changes not yet reported, and return them. Ignore what `old` did not record."""
        old, new = DEFAULT_CONDITIONS | old, DEFAULT_CONDITIONS | new
        names = [name for name in new if name in old and name not in self.changed]
        changes = {name: [old[name], new[name]] for name in names if old[name] != new[name]}
        if named := [f"{name} was {old[name]} and is {new[name]}" for name in changes]:
            warnings.warn(
                f"The run continues from {checkpoint} under other conditions: {'; '.join(named)}. "
                "It sees the same samples, but its weights may not have an unbroken run's bits.",
                stacklevel=1,
            )
        return changes


def _backend_flags() -> Conditions:
    reduced = [f"{kind} in {op}" for op, kind in float32_precisions().items() if kind != "ieee"]
    return {
        "tf32": ", ".join(reduced) or "off",
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }
