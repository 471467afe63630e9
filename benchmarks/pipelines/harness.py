"""A race over whole shuffled epochs of files, with a warm page cache.

Each contender has a process of its own, which sleeps between its turns. A turn is a first epoch,
timed from before the files are opened and with samerun's cache empty, and then a later one. Imports
are off the clock: every setting has already read a few rows of other files. The first round tries
all of a contender's settings, and the other two those that won either epoch. Figures are medians.
"""

import contextlib
import gc
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from measure import Figure, new_process, slices_touched
from pipelines.workloads import files, scratch_folder, written

ROUNDS = 3
FIRST, LATER = EPOCHS = (0, 1)
_EPOCH_NAMES = ("first epoch", "later epochs")
_WARM_UP_ROWS = 256
_PATIENCE = 1.25  # A setting is given up once it has run this many times as long as the best.


class Contender(NamedTuple):
    epochs: Callable
    """`epochs(folder, **setting)` is a generator of epochs, each an iterable of batches."""
    settings: tuple[dict, ...] = ({},)
    """The likeliest to win comes first."""


class Result(NamedTuple):
    rate: float
    slices: float
    setting: dict


class Race:
    """Runs when it is made. A batch's `id_column` holds the numbers of its rows."""

    def __init__(self, work, contenders, write, rows, id_column="id"):
        self.work = work
        self._contenders, self._data = contenders, (written(write, rows), rows, id_column)
        warm_up = written(write, _WARM_UP_ROWS), _WARM_UP_ROWS, id_column
        with contextlib.ExitStack() as stack:
            self._processes = {name: stack.enter_context(new_process()) for name in contenders}
            for name, contender in contenders.items():
                for setting in contender.settings:
                    self._turn(name, setting, warm_up)
            _fill_page_cache(self._data[0])
            turns = {name: self._first_round(name) for name in contenders}
            for _ in range(ROUNDS - 1):
                for name, by_setting in turns.items():
                    for taken in by_setting:
                        taken.append(self._turn(name, taken[0][FIRST].setting, self._data))
        self.results = {
            name: [_best_median(by_setting, epoch) for epoch in EPOCHS]
            for name, by_setting in turns.items()
        }

    def rates(self):
        for epoch in EPOCHS:
            for name, results in self.results.items():
                rate, slices, setting = results[epoch]
                options = "".join(f", {key}={value}" for key, value in setting.items())
                work = f"{self.work}, {_EPOCH_NAMES[epoch]}: {name}"
                yield Figure(work, rate / 1e3, "k/s", detail=f"{slices:.1f} of 100 slices{options}")

    def ratio(self, epoch, peers, target=None):
        """Return samerun's rate over that of the fastest of `peers`."""
        peer = max(peers, key=lambda name: self.results[name][epoch].rate)
        ours, theirs = (self.results[name][epoch].rate for name in ("samerun", peer))
        detail = f"{ours:,.0f} against {theirs:,.0f} samples/s"
        work = f"{self.work}, {_EPOCH_NAMES[epoch]} / {peer}"
        return Figure(work, ours / theirs, "x", at_least=target, detail=detail)

    def _first_round(self, name):
        """Return a list of turns, one so far, for each setting that stays in the race."""
        turns, limit_s, rows = [], math.inf, self._data[1]
        for setting in self._contenders[name].settings:
            if turn := self._turn(name, setting, self._data, limit_s):
                turns.append(turn)
                limit_s = min(limit_s, _PATIENCE * rows / turn[FIRST].rate)
        winners = [max(turns, key=lambda turn: turn[epoch].rate) for epoch in EPOCHS]
        return [[turn] for turn in turns if turn in winners]

    def _turn(self, name, setting, data, limit_s=math.inf):
        epochs = self._contenders[name].epochs
        return self._processes[name].submit(_take_turn, epochs, setting, *data, limit_s).result()


def _best_median(by_setting, epoch):
    medians = [
        Result(
            statistics.median(turn[epoch].rate for turn in turns),
            statistics.mean(turn[epoch].slices for turn in turns),
            turns[0][epoch].setting,
        )
        for turns in by_setting
    ]
    return max(medians, key=lambda result: result.rate)


def _fill_page_cache(folder):
    for path in folder.rglob("*.*"):
        path.read_bytes()


def _take_turn(make_epochs, setting, folder, rows, id_column, limit_s):
    """Return each epoch's result, or None if one outlasts `limit_s` after its first batch."""
    gc.collect()
    with scratch_folder() as cache, contextlib.closing(make_epochs(folder, **setting)) as epochs:
        os.environ["SAMERUN_CACHE_DIR"] = cache
        timed = []
        # No pause between the epochs, in which workers could load ahead off the clock.
        for _ in EPOCHS:
            delivered, deadline, start = [], None, time.perf_counter()
            for batch in next(epochs):
                delivered.append(np.asarray(batch[id_column]).copy())
                deadline = deadline or time.perf_counter() + limit_s
                if time.perf_counter() > deadline:
                    return None
            timed.append((time.perf_counter() - start, delivered))
    results = []
    for seconds, delivered in timed:
        ids = np.concatenate(delivered).ravel()
        if not np.array_equal(np.sort(ids), np.arange(rows)):
            raise RuntimeError(
                f"{make_epochs} with {setting} did not deliver each of {rows:,} rows "
                f"once: it gave {len(ids):,}, of which {len(np.unique(ids)):,} differ."
            )
        results.append(Result(rows / seconds, slices_touched(ids, rows).mean(), setting))
    return results


# Contenders that several suites share. Every contender imports its library only when it runs.


def samerun_epochs(folder, *, suffix, batch_size, workers, transform=None):
    import samerun as sr

    data = sr.read(f"{folder}/*.{suffix}")
    data = data.map(transform) if transform else data
    loader = sr.Loader(data, global_batch_size=batch_size, shuffle=True, workers=workers)
    with contextlib.closing(loader):
        while True:
            yield loader


def streaming_epochs(
    folder, *, builder, suffix, batch_size, workers=0, format="arrow", sleep_s=0, **shuffling
):
    """Hugging Face datasets. Two changes from its defaults make it many times faster.

    Rows stay in Arrow until they are a batch, and it does not sleep for 5 s after each epoch of
    interleaved Parquet shards, as it otherwise does to let pyarrow's threads end.
    """
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = sleep_s
    paths, cache = files(folder, suffix), os.environ["SAMERUN_CACHE_DIR"]
    data = datasets.load_dataset(
        builder, data_files=paths, split="train", streaming=True, cache_dir=cache
    )
    data = data.shuffle(seed=0, **shuffling).with_format(format)
    if workers:
        data = data.batch(batch_size)
        loader = data_loader(data, workers, batch_size=None, collate_fn=_only_row_as_columns)
    for epoch in itertools.count():
        data.set_epoch(epoch)
        batches = loader if workers else data.iter(batch_size)
        yield map(as_columns, batches) if format and not workers else batches


STREAMING_SETTINGS = (
    {"buffer_size": 10_000, "max_buffer_input_shards": 1},
    {"buffer_size": 100_000, "max_buffer_input_shards": 1},
    {"buffer_size": 10_000},
    {"buffer_size": 100_000},
    {"buffer_size": 10_000, "workers": 2},
)


def as_columns(table):
    """Return an Arrow batch as samerun would: numbers as NumPy arrays, and text as lists."""
    return {
        name: column.to_pylist() if name == "text" else column.to_numpy()
        for name, column in zip(table.schema.names, table.columns, strict=True)
    }


def _only_row_as_columns(table):
    import pyarrow as pa

    return as_columns(pa.table([c.chunk(0).flatten() for c in table.columns], table.schema.names))


def data_loader(data, workers, **options):
    from torch.utils.data import DataLoader

    tuned = {"persistent_workers": True, "prefetch_factor": 8} if workers else {}
    return DataLoader(data, num_workers=workers, **tuned, **options)


def tf_records(folder, *, buffer_size, shards):
    """Return records through a shuffle buffer, from shuffled shards read as `shards` says."""
    import tensorflow as tf

    paths = files(folder, "tfrecord")
    reading = {
        "one by one": {"cycle_length": 1},
        "interleaved": {"cycle_length": len(paths)},
        "in parallel": {
            "cycle_length": len(paths),
            "block_length": 16,
            "num_parallel_calls": tf.data.AUTOTUNE,
            "deterministic": False,
        },
    }
    shuffled = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    return shuffled.interleave(tf.data.TFRecordDataset, **reading[shards]).shuffle(buffer_size)
