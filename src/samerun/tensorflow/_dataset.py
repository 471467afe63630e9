"""`dataset`: a pipeline whose last stage, which runs when training asks, moves the loader.

Each batch travels with its step's number. `map` and `prefetch` are put before that last stage, so
they can read ahead without moving the position. It costs two calls into Python for each batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from samerun._compat import TENSORFLOW
from samerun._loader.ahead import check_loader, read_ahead
from samerun._loader.loader import Loader
from samerun.tensorflow._elements import Elements
from samerun.tensorflow._passes import hand_over, read_pass

Stage = Callable[[Any], Any]


def dataset(loader: Loader, *, mask: bool = False) -> Any:
    """Return a `tf.data.Dataset` of this rank's batches, which acts like `for batch in loader`.

    Each pass runs from the loader's committed position to the end of that epoch. The position is
    the last batch taken, also through `map`, `prefetch`, `repeat`, `take` and `with_options`.

    Args:
        loader: Its first few steps are read to find the element spec, without moving it.
        mask: Makes each element `(batch, mask)`, with `mask` false on filler.
    """
    names = "tensorflow:data.Dataset._inputs", "tensorflow:data.experimental.to_variant"
    TENSORFLOW.check("samerun.tensorflow.dataset", *names)
    check_loader(loader)
    read_ahead(loader)  # Refuses ranks without rows now, and not from inside an op.
    elements = Elements(loader, static_rows=True)

    def generate() -> Iterator[Any]:
        jumps = loader._jumps
        for step in read_pass(loader):
            batch = elements.of(step.batch, len(step.ids))
            yield tf.constant([step.number, jumps], tf.int64), (batch, step.mask) if mask else batch

    spec = (elements.spec, tf.TensorSpec([None], tf.bool)) if mask else elements.spec
    signature = tf.TensorSpec([2], tf.int64), spec
    return _Batches(loader, tf.data.Dataset.from_generator(generate, output_signature=signature))


def as_it_comes(source: Any) -> Any:
    """Keep tf.data from sharding a data set, and from reading ahead of its own accord."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return source.with_options(options)


class _Batches(tf.data.Dataset):  # type: ignore[misc]
    def __init__(self, loader: Loader, ahead: Any, after: tuple[Stage, ...] = ()) -> None:
        # TensorFlow would wrap these in copies, to look for variables in them.
        self.__dict__.update(_loader=loader, _ahead=ahead, _after=after)

        def note(ticket: Any) -> bool:
            hand_over(loader, *ticket.tolist())
            return True

        def deliver(ticket: Any, element: Any) -> Any:
            tf.numpy_function(note, [ticket], tf.bool, stateful=True)
            return element

        self._whole = self._finish(as_it_comes(ahead.map(_unconverted(deliver))))
        super().__init__(tf.data.experimental.to_variant(self._whole))

    @property
    def element_spec(self) -> Any:
        return self._whole.element_spec

    def _inputs(self) -> list[Any]:
        return [self._whole]

    def cardinality(self) -> Any:
        # assert_cardinality() would fail on the shorter pass that follows a resume.
        kind = self._loader._order.kind
        if kind == "stream":
            return self._whole.cardinality()
        steps = tf.data.Dataset.range(len(self._loader) if kind == "dataset" else 1)
        return self._finish(steps if kind == "dataset" else steps.repeat()).cardinality()

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool = False,
        name: str | None = None,
    ) -> _Batches:
        """As in tf.data, but always in order."""

        def apply(ticket: Any, element: Any) -> Any:
            result = map_func(*element) if type(element) is tuple else map_func(element)
            return ticket, tuple(result) if isinstance(result, list) else result

        if num_parallel_calls is None or not self._may_read_ahead():
            return _Batches(self._loader, self._ahead.map(apply, name=name), self._after)
        ahead = self._ahead.map(
            apply,
            num_parallel_calls,
            deterministic=True,
            use_unbounded_threadpool=use_unbounded_threadpool,
            name=name,
        )
        return _Batches(self._loader, ahead, self._after)

    def prefetch(self, buffer_size: Any, name: str | None = None) -> _Batches:
        if not self._may_read_ahead():
            return self
        return _Batches(self._loader, self._ahead.prefetch(buffer_size, name=name), self._after)

    def repeat(self, count: Any = None, name: str | None = None) -> _Batches:
        # An endless repeat ends at an empty pass, and a counted one does not. So each of its rounds
        # gets more passes than can be skipped whole.
        is_endless = count is None or tf.get_static_value(count) == -1
        skipped = sum(stop - start for start, stop in self._loader._order.skips.pairs)
        passes = 1 + skipped if is_endless else 1
        return self._then(lambda source: source.repeat(passes).repeat(count, name=name))

    def take(self, count: Any, name: str | None = None) -> _Batches:
        return self._then(lambda source: source.take(count, name=name))

    def with_options(self, options: Any, name: str | None = None) -> _Batches:
        return self._then(lambda source: source.with_options(options, name=name))

    def _then(self, stage: Stage) -> _Batches:
        return _Batches(self._loader, self._ahead, (*self._after, stage))

    def _finish(self, source: Any) -> Any:
        for stage in self._after:
            source = stage(source)
        return source

    def _may_read_ahead(self) -> bool:
        """The user's code must not share the global generators with a training loop that runs."""
        feed = self._loader._feed
        return self._loader._order.kind != "stream" and bool(feed._workers or feed._is_plain)


_unconverted = tf.autograph.experimental.do_not_convert
