"""`dataset`: a pipeline whose last stage, which runs when training asks, moves the loader.

Each batch travels with a *ticket*: its step's number, and the cursor's count of jumps when the pass
began. `map` and `prefetch` are put before the last stage, which hands the ticket to the cursor, so
they can read ahead without moving the position. It costs two calls into Python for each batch.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from samerun._compat.tensorflow import EagerPythonState, WrappedDataset
from samerun._errors import check_choice
from samerun._loader.core import LoaderCore
from samerun._loader.loader import Loader, check_loader, check_one_size
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._order.seeds import Ids
from samerun.tensorflow._elements import Elements

Stage = Callable[[tf.data.Dataset], tf.data.Dataset]


def dataset(loader: Loader, *, mask: bool = False) -> tf.data.Dataset:
    """Return a `tf.data.Dataset` of this rank's batches, which acts like `for batch in loader`.

    Each pass runs from the loader's committed position to the end of that epoch. The position is
    the last batch taken, also through `map`, `prefetch`, `repeat`, `take` and `with_options`.

    Args:
        loader: Its first few steps are read to find the element spec, without moving it.
        mask: Makes each element `(batch, mask)`, with `mask` false on padding.
    """
    WrappedDataset.check_release("samerun.tensorflow.dataset")
    core = check_loader(loader)
    check_one_size(core, "samerun.tensorflow.dataset")
    core.read_ahead()  # Refuses ranks without rows now, and not from inside an op.
    elements = Elements(core, static_rows=True)

    def generate() -> Iterator[object]:
        jumps = core.cursor.jumps
        for step in core.cursor.epoch_pass_ahead(core.read_ahead()):
            batch = elements.of(step.batch, len(step.ids))
            ticket = tf.constant([step.number, jumps], tf.int64)
            yield ticket, ((batch, step.mask) if mask else batch)

    spec = (elements.spec, tf.TensorSpec([None], tf.bool)) if mask else elements.spec
    signature = tf.TensorSpec([2], tf.int64), spec
    source = tf.data.Dataset.from_generator(generate, output_signature=signature)
    return _LoaderDataset(core, source, ())


class Position(EagerPythonState):
    """Saves and restores `loader.state_dict()` with the variables of a `tf.train.Checkpoint`.

    Args:
        loader: The loader that `dataset` or `distribute` reads.
        on_change: As for `Loader.load_state_dict`.
    """

    __module__ = "samerun.tensorflow"

    def __init__(self, loader: Loader, *, on_change: OnChange = "raise") -> None:
        super().__init__("samerun.tensorflow.Position")
        check_loader(loader)
        check_choice("on_change", on_change, ON_CHANGE)
        self._loader, self._on_change = loader, on_change

    def serialize(self) -> str:
        return json.dumps(self._loader.state_dict())

    def deserialize(self, string_value: str | bytes) -> None:
        self._loader.load_state_dict(json.loads(string_value), on_change=self._on_change)


def without_optimizations(source: tf.data.Dataset) -> tf.data.Dataset:
    """Keep tf.data from sharding a data set, and from reading ahead of its own accord."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return source.with_options(options)


class _LoaderDataset(WrappedDataset):
    """`ahead` yields tickets with batches, and may read ahead. `after` follows the last stage."""

    def __init__(self, core: LoaderCore, ahead: tf.data.Dataset, after: tuple[Stage, ...]) -> None:
        # TensorFlow would wrap these in copies, to look for variables in them.
        self.__dict__.update(_core=core, _ahead=ahead, _after=after)

        def note(ticket: Ids) -> bool:
            number, jumps = ticket.tolist()
            core.cursor.check_unmoved(jumps)
            core.cursor.deliver(number)
            return True

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def deliver(ticket: tf.Tensor, element: object) -> object:
            tf.numpy_function(note, [ticket], tf.bool, stateful=True)
            return element

        super().__init__(self._finish(without_optimizations(ahead.map(deliver))))

    def cardinality(self) -> tf.Tensor:
        # assert_cardinality() would fail on the shorter pass that follows a resume.
        kind = self._core.order.kind
        if kind == "stream":
            return self._inner.cardinality()
        steps = tf.data.Dataset.range(self._core.order.steps_per_epoch if kind == "dataset" else 1)
        return self._finish(steps if kind == "dataset" else steps.repeat()).cardinality()

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool = False,
        name: str | None = None,
    ) -> _LoaderDataset:
        """As in tf.data, but always in order."""

        def apply(ticket: tf.Tensor, element: object) -> object:
            result = map_func(*element) if type(element) is tuple else map_func(element)
            return ticket, tuple(result) if isinstance(result, list) else result

        if num_parallel_calls is None or not self._may_read_ahead():
            return _LoaderDataset(self._core, self._ahead.map(apply, name=name), self._after)
        options = {"deterministic": True, "use_unbounded_threadpool": use_unbounded_threadpool}
        ahead = self._ahead.map(apply, num_parallel_calls, name=name, **options)
        return _LoaderDataset(self._core, ahead, self._after)

    def prefetch(self, buffer_size: Any, name: str | None = None) -> _LoaderDataset:
        if not self._may_read_ahead():
            return self
        return _LoaderDataset(self._core, self._ahead.prefetch(buffer_size, name=name), self._after)

    def repeat(self, count: Any = None, name: str | None = None) -> _LoaderDataset:
        # A skipped epoch is an empty pass, which ends an endless repeat but not a counted one. So
        # the endless repeat wraps a counted one, of more passes than can be skipped.
        is_endless = count is None or tf.get_static_value(count) == -1
        skipped = sum(stop - start for start, stop in self._core.order.skips.pairs)
        passes = 1 + skipped if is_endless else 1
        return self._then(lambda source: source.repeat(passes).repeat(count, name=name))

    def take(self, count: Any, name: str | None = None) -> _LoaderDataset:
        return self._then(lambda source: source.take(count, name=name))

    def with_options(self, options: tf.data.Options, name: str | None = None) -> _LoaderDataset:
        return self._then(lambda source: source.with_options(options, name=name))

    def _then(self, stage: Stage) -> _LoaderDataset:
        return _LoaderDataset(self._core, self._ahead, (*self._after, stage))

    def _finish(self, source: tf.data.Dataset) -> tf.data.Dataset:
        for stage in self._after:
            source = stage(source)
        return source

    def _may_read_ahead(self) -> bool:
        """Return False if a prefetching thread would run the user's code in this process.

        It would share the global random generators with the training loop.
        """
        is_safe = self._core.reader.options.workers > 0 or self._core.reader.is_plain
        return bool(is_safe and self._core.order.kind != "stream")
