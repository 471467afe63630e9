"""Batches of 32 blended, shuffled, packed rows of 1,024 tokens; and plans for 10M documents.

Each library mixes and packs two sources, 3 to 1, with its own operators. samerun reads Parquet. The
peers get the documents as arrays in memory, which is their best case. Only real tokens count, 1,024
to a row, so padding earns nothing. A turn is a warm-up and then a window of time. The first round
tries every setting, the other two each contender's best, and figures are medians. samerun's loop
takes `step.batch` from `loader.steps()`.
"""

import contextlib
import os
import statistics
import time
from concurrent.futures import wait
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from measure import Figure, new_process
from pipelines import workloads
from pipelines.harness import ROUNDS, Contender
from pipelines.memory import usage_of

LENGTH, BATCH, WINDOW_S = 1024, 32, 1.0
WEIGHTS = {"web": 3, "chat": 1}
DOCUMENTS, MANY = workloads.scaled(40_000, at_least=16_384), workloads.scaled(10_000_000)
WAYS = {"running on": True, "kept whole": False}
MOST_S, MOST_MB = 30, 1000


def figures():
    yield from reading()
    yield from planning()


def lengths_of(ids, median):
    lengths = np.random.default_rng(ids[0]).lognormal(np.log(median), 0.8, len(ids))
    return lengths.astype(np.int64).clip(1, LENGTH)  # The peers drop or refuse longer ones.


def write_documents(stem, ids, median):
    import pyarrow as pa
    import pyarrow.parquet as pq

    offsets = np.append(0, lengths_of(ids, median).cumsum())
    tokens = np.random.default_rng(ids[0]).integers(1, 50_257, offsets[-1], np.uint16)  # 0 pads
    table = pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, tokens)})
    pq.write_table(table, f"{stem}.parquet", 16_384)


def web(stem, ids):
    write_documents(stem, ids, 250)


def chat(stem, ids):
    write_documents(stem, ids, 100)


def short_documents(stem, ids):
    write_documents(stem, ids, 36)


def reading():
    folders = {write.__name__: workloads.written(write, DOCUMENTS) for write in (web, chat)}
    zephon_settings = {"runner": "inline"}, {"runner": "threads"}, {"mtp_mode": True}
    contenders = {
        "samerun": Contender(samerun_batches, ({"workers": 0}, {"workers": 2})),
        "Grain": Contender(grain_batches, ({"workers": 0}, {"workers": 2})),
        "Zephon": Contender(zephon_batches, zephon_settings),
    }
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(workloads.scratch_folder())
        processes = {name: stack.enter_context(new_process()) for name in contenders}

        def turn(name, split, setting):
            job = rate, contenders[name].epochs, folders, split, setting, cache
            return processes[name].submit(*job).result()

        for way, split in WAYS.items():
            best, rates = {}, {}
            for name, contender in contenders.items():
                tried = [(turn(name, split, setting), setting) for setting in contender.settings]
                first, best[name] = max(tried, key=lambda pair: pair[0])
                rates[name] = [first]
            for _ in range(ROUNDS - 1):
                for name in contenders:
                    rates[name].append(turn(name, split, best[name]))
            medians = {name: statistics.median(each) for name, each in rates.items()}
            for name, median in medians.items():
                detail = ", ".join(f"{key}={value}" for key, value in best[name].items())
                yield Figure(f"Packed rows, {way}: {name}", median / 1e3, "k/s", detail=detail)
            peer = max(("Grain", "Zephon"), key=medians.get)
            ratio = medians["samerun"] / medians[peer]
            yield Figure(f"Packed rows, {way} / {peer}", ratio, "x", at_least=5)


def rate(make_batches, folders, split, setting, cache):
    os.environ["SAMERUN_CACHE_DIR"] = cache
    with contextlib.closing(make_batches(folders, split, **setting)) as batches:
        for tokens in islice(batches, 32):
            if tokens.shape != (BATCH, LENGTH):
                raise RuntimeError(f"{make_batches} gave a batch of shape {tokens.shape}.")
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < WINDOW_S:
            count += np.count_nonzero(next(batches))
        return count / LENGTH / elapsed


def samerun_batches(folders, split, workers):
    import samerun as sr

    sources = {
        name: sr.read(folder).pack(length=LENGTH, split_documents=split)
        for name, folder in folders.items()
    }
    mix = sr.Mix(sources, weights=WEIGHTS)
    loader = sr.Loader(mix, global_batch_size=BATCH, shuffle=True, workers=workers)
    with contextlib.closing(loader):
        for step in loader.steps(until=10**9):
            yield step.batch["tokens"]


class InMemory:
    """Documents as slices of one array, which a worker process receives quickly."""

    def __init__(self, folder):
        import pyarrow.parquet as pq

        column = pq.read_table(folder)["tokens"].combine_chunks()
        self.tokens = column.values.to_numpy()
        self.bounds = list(pairwise(column.offsets.to_pylist()))

    def __len__(self):
        return len(self.bounds)

    def __getitem__(self, index):
        start, stop = self.bounds[index]
        return {"tokens": self.tokens[start:stop]}


def grain_batches(folders, split, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    sources = [grain.MapDataset.source(InMemory(folders[name])) for name in WEIGHTS]
    mix = grain.MapDataset.mix([s.shuffle(seed=0).repeat() for s in sources], [*WEIGHTS.values()])
    # Its threads only slow down a source in memory.
    documents = mix.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    shape = {"length_struct": {"tokens": LENGTH}}
    if split:
        rows = grain.experimental.ConcatThenSplitIterDataset(documents, **shape)
    else:
        # Its first fit is faster than its best fit.
        rows = grain.experimental.FirstFitPackIterDataset(documents, num_packing_bins=128, **shape)
    batches = rows.batch(BATCH)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, 8))
    with contextlib.closing(iter(batches)) as iterator:
        for batch in iterator:
            yield batch["tokens"]


def zephon_batches(folders, split, **options):
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    sources = [
        Dataset.from_dict(name, {0: InMemoryShard(list(InMemory(folder)))})
        for name, folder in folders.items()
    ]
    work = StaticMixtureWorkSource(
        sources, WEIGHTS, shuffle_within_shard=True, exhausted_policy="repeat"
    )
    fit = {"algorithm": "best_fit", "num_bins": 16, "pad_token_id": 0}
    rows = Pipeline(work).fetch(1, 256).pack_flat(LENGTH, **{"algorithm": "wrap"} if split else fit)
    with contextlib.closing(iter(rows.batch(BATCH).options(**options))) as iterator:
        for batch in iterator:
            yield batch.to_training(dtype=np.int64)["input_ids"]


class Wrapped:
    """A data set as a user would write it: each document is a slice of an array."""

    def __init__(self):
        self.lengths = lengths_of(range(MANY), 36).astype(np.int16)
        self.tokens = np.arange(LENGTH, dtype=np.uint16)

    def __len__(self):
        return MANY

    def __getitem__(self, index):
        return self.tokens[: self.lengths[index]]


def planning():
    """Each plan starts in a new process, with nothing cached but what `cache()` has stored."""
    folder = workloads.written(short_documents, MANY)
    cache = workloads.SCRATCH / f"cache-of-{MANY}-documents"
    with new_process() as process:
        process.submit(store, folder, cache).result()
    stored = set(cache.glob("*/*"))
    for kind in ("Parquet", "cache()", "an object"):
        for way, split in WAYS.items():
            try:
                (seconds, private_mb, mapped_mb), (again_s, _, _) = (
                    watch(plan, kind, folder, split, cache) for _ in range(2)
                )
            finally:
                for path in set(cache.glob("*/*")) - stored:
                    path.unlink()
            work = f"Plan of {MANY / 1e6:g}M from {kind}, {way}"
            yield Figure(work, seconds, "s", at_most=MOST_S, detail=f"{again_s:.2f} s to resume")
            detail = f"and {mapped_mb:,.0f} MB mapped"
            yield Figure(f"{work}: memory", private_mb, "MB", at_most=MOST_MB, detail=detail)


def watch(*job):
    """Return the job's result, and the peak private and mapped memory of it and its workers."""
    peaks = np.zeros(2)
    with new_process() as process:
        pid = process.submit(os.getpid).result()
        running = process.submit(*job)
        while not wait([running], timeout=0.01).done:
            with contextlib.suppress(OSError, KeyError):  # A worker has just ended.
                workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
                now = np.sum([usage_of(each)[:2] for each in (pid, *workers)], axis=0)
                peaks = np.maximum(peaks, now)
        if not peaks.all():
            raise RuntimeError(f"/proc did not tell the memory of {job}.")
        return running.result(), *peaks


def documents_of(kind, folder, cache):
    import samerun as sr

    os.environ["SAMERUN_CACHE_DIR"] = str(cache)
    if kind == "Parquet":
        return sr.read(folder)
    return sr.Dataset(Wrapped()).cache() if kind == "cache()" else sr.Dataset(Wrapped())


def store(folder, cache):
    documents_of("cache()", folder, cache)


def plan(kind, folder, split, cache):
    """Return the seconds from a data set to the first batch of its rows."""
    import samerun as sr

    documents, start = documents_of(kind, folder, cache), time.perf_counter()
    rows = documents.pack(length=LENGTH, split_documents=split)
    sr.Loader(rows, global_batch_size=BATCH).step(0)
    return time.perf_counter() - start
