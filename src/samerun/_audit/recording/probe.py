"""What batches do not show: their workers, the generators in use, and the loader's settings.

Noise that is added to different samples gives different values, even when the random numbers are
the same. So during each worker's first batches, the probe records the new state of every generator
that loading has advanced. The probe neither seeds nor uses a generator.
torch has no public hook for this, so two private methods are wrapped, in the audit's own processes.
"""

from __future__ import annotations

import contextlib
import json
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from samerun._audit.trace import (
    MIN_SHUFFLED,
    UNKNOWN_WORKER,
    GeneratorUse,
    LoaderFacts,
    looks_shuffled,
)
from samerun._compat import pipelines
from samerun._loader.loader import Loader, core_of

WATCHED_BATCHES = 32
_DEPTH, _BREADTH = 4, 64
_PARTS = ("loader", "dataloader", "sampler", "batch_sampler", "dataset", "datasets", "pipeline")
_FRAMEWORKS = ("samerun", "webdataset", "datasets", "tensorflow", "torch")  # the most telling first
_ORDERS = ("indices", "order", "perm", "permutation")


class Probe:
    """Records a rank's generator uses. Forked workers inherit it, and append to the same file."""

    def __init__(self, path: Path) -> None:
        self.worker = UNKNOWN_WORKER
        """The torch worker of the batch that was delivered last."""
        self.indices: list[int] = []
        """The indices that the sampler has asked for in this process."""
        self.module: ModuleType | None = None
        self._path, self._offset, self._fetches = path, 0, 0
        path.touch()
        if "torch" in sys.modules:
            self._watch_torch()

    def take_uses(self) -> list[GeneratorUse]:
        """Return the uses of generators that were noted since the last call."""
        data = self._path.read_bytes()[self._offset :]
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return [GeneratorUse(*json.loads(line)) for line in data.splitlines()]

    @contextlib.contextmanager
    def watching(self, worker: int, owners: list[object], iterator: object) -> Iterator[None]:
        """Note the generators that the block advances: global ones, and those of `owners`."""
        before, fetches = self._states(owners, iterator), self._fetches
        yield
        if self._fetches != fetches:  # A DataLoader in the block has noted its workers' uses.
            return
        after = self._states(owners, iterator)
        used = [(worker, name, now) for name, now in after.items() if before.get(name, now) != now]
        with self._path.open("a") as file:
            file.write("".join(json.dumps(use) + "\n" for use in used))

    def _states(self, owners: list[object], iterator: object) -> dict[str, int]:
        found: dict[str, object] = {"random": random.getstate()}
        found["numpy.random"] = np.random.get_state(legacy=False)
        if torch := sys.modules.get("torch"):
            found["torch"] = _state_of(torch.default_generator)
        frame = getattr(iterator, "gi_frame", None)
        for name, value in (frame.f_locals if frame else {}).items():
            found.update(_generators(value, name, 0))
        for name, value in (vars(self.module) if self.module else {}).items():
            found.update(_generators(value, name, 0))
        for owner in owners:
            found.update(_generators(owner, type(owner).__name__, _DEPTH))
        return {name: xxh3_64_intdigest(pickle.dumps(state)) for name, state in found.items()}

    def _watch_torch(self) -> None:
        from torch.utils.data import get_worker_info

        from samerun._compat.torch.data_loader import watch_data_loaders

        # After a timeout, `launch._stack` finds a busy worker by "fetch_batch" in its stack.
        def fetch_batch(
            fetch: Callable[[], object],
            index: object,
            owners: list[object],
            iterator: object,
            number: int,
        ) -> object:
            self._fetches += 1
            if iterator is None:
                asked = index if isinstance(index, list) else [index]
                self.indices += [int(i) for i in asked if isinstance(i, int | np.integer)]
            # An iterable shuffles during its first batch, and all workers should shuffle alike.
            if number > WATCHED_BATCHES or (number == 1 and iterator is not None):
                return fetch()
            worker = info.id if (info := get_worker_info()) else UNKNOWN_WORKER
            with self.watching(worker, owners, iterator):
                return fetch()

        def on_delivery(worker: int) -> None:
            self.worker = worker

        watch_data_loaders(fetch_batch, on_delivery)


def _generators(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    """Yield the name and state of each generator that an object holds."""
    if (state := _state_of(value)) is not None:
        yield name, state
    elif depth and isinstance(value, list | tuple) and len(value) <= _BREADTH:
        for index, each in enumerate(value):
            yield from _generators(each, f"{name}[{index}]", depth - 1)
    elif depth and isinstance(value, FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield from _generators(cell.cell_contents, variable, depth - 1)
    elif depth and not isinstance(value, type | ModuleType):
        if (getter := vars(type(value)).get("__getitem__")) is not None:  # for its closure
            yield from _generators(getter, name, depth - 1)
        for attribute, each in list(getattr(value, "__dict__", {}).items())[:_BREADTH]:
            yield from _generators(each, f"{name}.{attribute}", depth - 1)


def _state_of(value: Any) -> object:
    kind = type(value)
    if kind is np.random.Generator:
        return value.bit_generator.state
    if kind is np.random.RandomState:
        return value.get_state(legacy=False)
    if kind is random.Random:
        return value.getstate()
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return value.get_state().numpy().tobytes()
    return None


def _parts_of(loader: object) -> dict[str, Any]:
    """Return the loader and the samplers, data sets and stages in it, by their paths."""
    parts, seen, queue = {}, set(), [("loader", loader)]
    for path, part in queue:
        if id(part) in seen:
            continue
        seen.add(id(part))
        parts[path] = part
        for name in _PARTS:
            inner = getattr(part, "__dict__", {}).get(name)
            if name in ("datasets", "pipeline") and isinstance(inner, list):
                queue += [(f"{path}.{name}[{i}]", each) for i, each in enumerate(inner)]
            elif inner is not None:
                queue.append((f"{path}.{name}", inner))
    return parts


def set_epoch(loader: object, epoch: int) -> list[str]:
    """Call `set_epoch` on each part that has it, and return their paths. A mix has no epochs."""
    called = []
    for path, part in _parts_of(loader).items():
        is_mix = isinstance(part, Loader) and core_of(part).order.kind == "mix"
        if callable(getattr(part, "set_epoch", None)) and not is_mix:
            part.set_epoch(epoch)
            called.append(path)
    return called


def facts_of(loader: object, indices: list[int]) -> LoaderFacts:
    """Describe a loader. `indices` are what its sampler has asked for, if that is known."""
    parts = list(_parts_of(loader).values())
    packages = {kind.__module__.partition(".")[0] for p in parts for kind in type(p).__mro__}
    framework = next((name for name in _FRAMEWORKS if name in packages), "python")
    if isinstance(loader, Loader):
        order = core_of(loader).order
        return LoaderFacts(framework, bool(order.shuffle), order.last_batch == "drop")
    stages = [stage for part in parts for stage in pipelines.stages(part)]
    is_shuffled = looks_shuffled(indices) if indices else None
    if any(map(_shuffles, stages)):
        is_shuffled = True
    return LoaderFacts(framework, is_shuffled, any(map(pipelines.drops_last, stages)))


def _shuffles(stage: object) -> bool:
    if pipelines.has_shuffle_buffer(stage, MIN_SHUFFLED):
        return True
    if permutation := pipelines.row_permutation(stage):
        return looks_shuffled(permutation)
    fields = getattr(stage, "__dict__", {})
    return any(_is_whole_shuffle(fields.get(each)) for each in _ORDERS)


def _is_whole_shuffle(order: Any) -> bool:
    """Return whether indices shuffle all the rows. A random split has only some of them."""
    order = order.tolist() if hasattr(order, "tolist") else order
    if not isinstance(order, list) or not all(isinstance(each, int) for each in order):
        return False
    return sorted(order) == list(range(len(order))) and looks_shuffled(order)
