"""What a loader's own objects tell: whose it is, whether it shuffles, and where `set_epoch` is."""

from __future__ import annotations

from typing import Any

from samerun._audit.shuffles import MIN_SHUFFLED, looks_shuffled
from samerun._audit.trace import LoaderFacts
from samerun._compat import pipelines
from samerun._loader.loader import Loader, core_of

_PARTS = ("loader", "dataloader", "sampler", "batch_sampler", "dataset", "datasets", "pipeline")
_FRAMEWORKS = ("samerun", "webdataset", "datasets", "tensorflow", "torch")  # the most telling first
_ORDERS = ("indices", "order", "perm", "permutation")


def parts_of(loader: object) -> dict[str, Any]:
    """Return the loader and the samplers, data sets and stages in it, by their paths."""
    parts, queue = {}, [("loader", loader)]
    seen = set()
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
    """Call every `set_epoch` that there is, and return their paths."""
    called = []
    for path, part in parts_of(loader).items():
        if callable(getattr(part, "set_epoch", None)) and not is_mix(part):
            part.set_epoch(epoch)
            called.append(path)
    return called


def is_mix(loader: object) -> bool:
    return isinstance(loader, Loader) and core_of(loader).order.kind == "mix"


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


def facts_of(loader: object, indices: list[int]) -> LoaderFacts:
    """Describe a loader. `indices` are what its sampler has asked for, if that is known."""
    parts = list(parts_of(loader).values())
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
    """A `Subset` of all the rows is a shuffle. One of some rows is a split, in no order."""
    order = order.tolist() if hasattr(order, "tolist") else order
    if not isinstance(order, list) or not all(isinstance(each, int) for each in order):
        return False
    return sorted(order) == list(range(len(order))) and looks_shuffled(order)
