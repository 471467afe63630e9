"""Loaders for TRL's trainers, which take only Hugging Face data sets, and tokenize and pack them.

Such a trainer gets the loader's data, and then a loader with the same options is made over what it
has prepared. If it is told to prepare nothing, it gets one row to look at, and the loader stays.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import TrainingArguments

from samerun._compat import replaced
from samerun._compat.transformers import trl_base
from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe.nodes import Leaf
from samerun._loader.loader import Loader, core_of
from samerun._notices import notify
from samerun._sources.objects import ObjectSource

_DATA = "train_dataset", "eval_dataset"
_TO_SKIP = "tokenize the rows yourself, and pass dataset_kwargs={'skip_prepare_dataset': True}"


class TrlData:
    """Replaces the loaders in the arguments of a trainer's constructor, if it is one of TRL's."""

    def __init__(self, trainer_class: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        self._given: dict[str, Any] = {}
        self._prepares = False
        base = trl_base(trainer_class)
        self._is_trl = base is not None
        if base is None:
            return
        configs = [v for v in (*args, *kwargs.values()) if isinstance(v, TrainingArguments)]
        options = getattr(configs[0], "dataset_kwargs", None) if configs else None
        self._prepares = not (options or {}).get("skip_prepare_dataset")
        for place, name in enumerate(list(inspect.signature(base).parameters)[: len(args)]):
            if name in _DATA:
                self._given[name], self.args[place] = args[place], self._handed(args[place])
        for name in kwargs.keys() & _DATA:
            self._given[name], self.kwargs[name] = kwargs[name], self._handed(kwargs[name])

    def give_back(self, trainer: Any) -> None:
        """Put loaders in the place of the data sets that the constructor has left."""
        for name, given in self._given.items():
            setattr(trainer, name, self._taken_back(given, getattr(trainer, name)))

    @contextlib.contextmanager
    def for_evaluate(self, trainer: Any, given: Any) -> Iterator[object]:
        """Wrap `evaluate`, and yield what to pass it. TRL prepares that too."""
        parts = given.values() if type(given) is dict else [given]
        if not self._is_trl or not any(isinstance(each, Loader) for each in parts):
            yield given
        elif self._prepares:
            yield self._handed(given)
        else:
            with replaced(trainer, "eval_dataset", given):
                yield None

    def _handed(self, given: Any) -> object:
        import datasets

        if type(given) is dict:
            return {name: self._handed(each) for name, each in given.items()}
        if not isinstance(given, Loader):
            return given
        core = core_of(given)
        order, node = core.order, core.recipe.node
        if not self._prepares:
            return datasets.Dataset.from_list([_plain(core.read_first_row())])
        if order.kind != "dataset" or order.weights is not None or order.lengths is not None:
            raise ValueError(
                "TRL prepares the rows once, and may drop or pack them, so it cannot take a Mix, a "
                f"Stream, weights= or lengths=. To keep those, {_TO_SKIP}."
            )
        is_bare = isinstance(node, Leaf) and not core.recipe.batch_functions
        source = node.sources()[0]
        if is_bare and isinstance(source, ObjectSource) and type(source.data) is datasets.Dataset:
            return source.data
        if core.world.rank == 0:
            notify(
                f"TRL prepares the rows once, so the loader's {node.length:,} are copied into "
                f"memory, and every epoch gets the same transforms. To avoid that, {_TO_SKIP}."
            )
        return datasets.Dataset.from_list(list(map(_plain, Dataset(core.recipe))))

    def _taken_back(self, given: Any, prepared: Any) -> object:
        if type(given) is dict:
            return {name: self._taken_back(each, prepared[name]) for name, each in given.items()}
        if not isinstance(given, Loader):
            return prepared
        if not self._prepares:
            return given
        core = core_of(given)
        order, options = core.order, core.reader.options
        return Loader(
            prepared,
            global_batch_size=order.sizes.by_step if order.has_size_dict else order.sizes.at(0),
            micro_batch_size=core.micro_batch_size,
            micro_batches_per_round=core.per_round,
            shuffle=bool(order.shuffle),
            seed=order.seed,
            last_batch=order.last_batch,
            skip_steps=[range(*pair) for pair in order.skips.pairs],
            workers=options.workers,
            collate=options.collate,
            world=None if core.world_is_detected else core.world,
        )


def _plain(row: object) -> dict[str, object]:
    if not isinstance(row, Mapping):
        raise TypeError(
            f"TRL needs each sample to be a dict, and the loader has a {type(row).__name__}. Map "
            "it to one, such as {'text': ...} or {'input_ids': ...}."
        )
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in row.items()}
