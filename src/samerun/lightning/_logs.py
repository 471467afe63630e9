"""What a module's step logs and returns for each micro-batch, combined into what one step would.

`self.log` inside a step is only noted. The ranks exchange their notes, combine them in the order of
the micro-batches, and all log the same value once. So no rank waits for one that has fewer
micro-batches, and a metric that steers training does not depend on the number of ranks.
"""

from __future__ import annotations

import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from samerun._compat import lightning as compat
from samerun._compat import replaced
from samerun._loader.step import MicroBatch
from samerun.lightning._package import pl

COMBINED = "combined by samerun"
"""As the `sync_dist_group` of a value that all ranks have already."""

_AS_COMBINED = {"sync_dist": True, "sync_dist_group": COMBINED, "rank_zero_only": False}
_OPTIONS = list(inspect.signature(pl.LightningModule.log).parameters)[3:]
_SUFFIX = re.compile(r"(_step|_epoch)?(/dataloader_idx_\d+)?$")


class _Note(NamedTuple):
    micro_batch: int
    name: str
    value: Any  # For a torchmetrics metric, its value on this micro-batch, if it has computed one.
    weight: Any
    metric: str | None  # The name of that metric in the module.
    options: dict[str, Any]


class StepLogs:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._notes: list[_Note] = []
        self._micro_batch, self._rows = 0, 0
        self._metric_names: dict[int, str] = {}
        self._exact = set[str]()
        self.training_epoch_means = set[str]()
        """The names that `training_step` has Lightning reduce over an epoch."""
        self._log = torch.compiler.disable(self._note)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def noting(self, micro: MicroBatch) -> Iterator[None]:
        self._micro_batch, self._rows = micro.index, len(micro.ids)
        with replaced(self._module, "log", self._log):
            yield

    def take_notes(self) -> list[_Note]:
        """Return what this rank has noted since the last call, to send to all ranks."""
        own, self._notes = self._notes, []
        return [n._replace(value=_number(n.value), weight=_number(n.weight)) for n in own]

    def log_combined(self, by_rank: Sequence[list[_Note]], idle_ranks: str = "") -> None:
        """Log all ranks' notes. `idle_ranks` says if some ranks never have rows."""
        notes = [note for theirs in by_rank for note in theirs]
        by_name = defaultdict[str, list[_Note]](list)
        for note in sorted(notes, key=lambda note: note.micro_batch):
            by_name[note.name].append(note)
        for name, same in by_name.items():
            self._log_one(name, same, idle_ranks)

    def is_exact(self, name: str) -> bool:
        """Say whether a value in `callback_metrics` is known not to depend on the ranks."""
        return name in self._exact or plain_name(name) in self._exact

    def _note(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        options = dict(zip(_OPTIONS, args, strict=False)) | options
        rows, metric = options.pop("batch_size", None), None
        if isinstance(value, Metric):
            metric = options.get("metric_attribute") or self._name_of(name, value)
            value = compat.value_on_batch(value)
        if isinstance(value, torch.Tensor):
            value = value.detach().clone()
        weight = self._rows if rows is None else rows
        self._notes.append(_Note(self._micro_batch, name, value, weight, metric, options))

    def _name_of(self, logged_as: str, metric: Metric) -> str:
        if id(metric) not in self._metric_names:
            self._metric_names = {id(each): name for name, each in self._module.named_modules()}
        if id(metric) not in self._metric_names:
            raise ValueError(f"The metric {logged_as!r} must be an attribute of the module.")
        return self._metric_names[id(metric)]

    def _log_one(self, name: str, notes: list[_Note], idle_ranks: str) -> None:
        module, options, path = self._module, notes[0].options | _AS_COMBINED, notes[0].metric
        value = _reduced(notes, options.get("reduce_fx", "mean"))
        if path is None:
            self._exact.add(name)
            module.log(name, value, batch_size=round(sum(n.weight for n in notes)), **options)
        else:
            metric = module.get_submodule(path)
            if idle_ranks and compat.keeps_rows(metric):
                raise ValueError(f"The metric {name!r} needs rows on every rank. {idle_ranks}")
            if compat.has_only_counts(metric):
                self._exact.add(name)
            if value is not None:
                compat.set_value_on_batch(metric, torch.tensor(value, device=module.device))
            module.log(name, metric, **options)
        if options.get("on_epoch") and module.trainer.training:
            self.training_epoch_means.add(name)


def plain_name(name: str) -> str:
    """Return the name that was logged, without what Lightning appends to it."""
    return _SUFFIX.sub("", name, count=1)


def joined(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """Join rows, add up whole numbers and average other numbers. Anything else stays a list."""
    first = outputs[0]
    if len(outputs) == 1 or all(each is None for each in outputs):
        return first
    if any(type(each) is not type(first) for each in outputs):
        return list(outputs)
    if isinstance(first, Mapping) and all(each.keys() == first.keys() for each in outputs):
        return {key: joined([each[key] for each in outputs], rows) for key in first}
    if type(first) is tuple and len(set(map(len, outputs))) == 1:
        return tuple(joined(column, rows) for column in zip(*outputs, strict=True))
    if isinstance(first, list):
        return [item for each in outputs for item in each]
    if isinstance(first, torch.Tensor) and all(each.ndim for each in outputs):
        is_alike = len({each.shape[1:] for each in outputs}) == 1
        return torch.cat(list(outputs)) if is_alike else list(outputs)
    if isinstance(first, float) or (isinstance(first, torch.Tensor) and first.is_floating_point()):
        return sum(each * count for each, count in zip(outputs, rows, strict=True)) / sum(rows)
    return sum(outputs) if isinstance(first, int | torch.Tensor) else list(outputs)


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _reduced(notes: list[_Note], reduce_fx: Any) -> float | None:
    """Reduce as Lightning does over an epoch, but in float64."""
    how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    notes = [note for note in notes if note.value is not None]
    if not notes:
        return None
    if how in ("min", "max"):
        return float(getattr(torch.tensor([n.value for n in notes], dtype=torch.float64), how)())
    total = weights = 0.0
    for note in notes:  # Not sum(): its rounding differs between Python versions.
        if weight := 1 if how == "sum" else note.weight:
            total, weights = total + note.value * weight, weights + weight
    return total if how == "sum" else total / (weights or 1)
