"""Indexing and one shuffled epoch in a new process: with ten times the data, and in 10,000 shards.

Private memory is the peak of the whole process's `RssAnon`, sampled from outside. Pages of mapped
files are shown apart: processes share them, and the kernel takes them back when it needs room.
"""

import importlib
import os
import shutil
import time
from concurrent.futures import wait
from pathlib import Path
from typing import NamedTuple

from measure import Figure, new_process
from pipelines import workloads

FORMATS = {"parquet": "Parquet", "jsonl": "JSON Lines", "tfrecord": "TFRecord"}
COPIES, MOST_GROWTH = 10, 1.25
MANY_SHARDS, ROWS_IN_EACH, MOST_DESCRIPTORS = workloads.scaled(10_000, at_least=200), 20, 64


class Usage(NamedTuple):
    private_mb: float
    mapped_mb: float
    descriptors: int


def figures():
    for format, name in FORMATS.items():
        suite, write = importlib.import_module(f"pipelines.{format}"), getattr(workloads, format)
        yield from growth(name, workloads.written(write, suite.ROWS), suite.ROWS, suite.BATCH)
        rows = MANY_SHARDS * ROWS_IN_EACH
        yield from many_shards(name, workloads.written(write, rows, MANY_SHARDS), rows, suite.BATCH)


def growth(name, folder, rows, batch_size):
    peaks = []
    for copies in (1, COPIES):
        with workloads.scratch_folder() as scratch:
            for copy in range(copies):  # Not links, whose pages and cache entries could be shared.
                shutil.copytree(folder, Path(scratch, f"copy-{copy}"))
            size = sum(path.stat().st_size for path in Path(scratch).glob("*/*"))
            peak, (rate,) = watch(scratch, rows * copies, batch_size, epochs=1)
        peaks.append(peak.private_mb)
        detail = f"and {peak.mapped_mb:,.0f} MB mapped; {rate / 1e3:,.0f}k samples/s"
        work = f"{name}, {size / 1e6:,.0f} MB of files: private memory"
        yield Figure(work, peak.private_mb, "MB", detail=detail)
    work = f"{name}, private memory at {COPIES} times the data"
    yield Figure(work, peaks[1] / peaks[0], "x", at_most=MOST_GROWTH)


def many_shards(name, folder, rows, batch_size):
    peak, (first, later) = watch(folder, rows, batch_size, epochs=2)
    work = f"{name}, {MANY_SHARDS:,} shards"
    detail = f"{ROWS_IN_EACH} rows in each; {peak.private_mb:.0f} MB private"
    yield Figure(f"{work}: first epoch", first / 1e3, "k/s", detail=detail)
    yield Figure(f"{work}: later epoch", later / 1e3, "k/s")
    yield Figure(f"{work}: open descriptors", peak.descriptors, "", at_most=MOST_DESCRIPTORS)


def watch(folder, rows, batch_size, epochs):
    """Return the peaks of a new process that reads with an empty cache, and each epoch's rate."""
    with workloads.scratch_folder() as cache, new_process() as process:
        pid = process.submit(os.getpid).result()
        reading = process.submit(read, folder, cache, rows, batch_size, epochs)
        peak = usage_of(pid)
        while not wait([reading], timeout=0.005).done:
            peak = Usage(*map(max, peak, usage_of(pid)))
        return peak, reading.result()


def usage_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    mb = {w[0]: int(w[1]) * 1024 / 1e6 for w in map(str.split, lines) if w[0].startswith("Rss")}
    return Usage(
        mb["RssAnon:"], mb["RssFile:"] + mb["RssShmem:"], len(os.listdir(f"/proc/{pid}/fd"))
    )


def read(folder, cache, rows, batch_size, epochs):
    import samerun as sr
    from samerun._sources.formats import FORMATS

    # Imports are off the clock, and samerun leaves these until it opens files.
    format = next(Path(folder).rglob("part-*")).suffix[1:]
    importlib.import_module("samerun._sources.opening")
    FORMATS[format].load()
    os.environ["SAMERUN_CACHE_DIR"] = cache
    rates, start = [], time.perf_counter()
    loader = sr.Loader(sr.read(folder), global_batch_size=batch_size, shuffle=True)
    for _ in range(epochs):
        delivered = sum(len(next(iter(batch.values()))) for batch in loader)
        if delivered != rows:
            raise RuntimeError(f"An epoch of {folder} had {delivered:,} rows instead of {rows:,}.")
        rates.append(rows / (time.perf_counter() - start))
        start = time.perf_counter()
    return rates
