"""Indexing and `for batch in loader`, shuffled, in a new process with an empty cache.

One epoch is read of the data and of ten times as much, and the first batches of a Parquet file with
four row groups of 250 MB, by which all four are decoded.

Private memory is the peak of `RssAnon`, summed over the process and its workers and sampled from
outside. Pages of mapped files are shown apart: processes share them, and the kernel takes them back
when it needs room.
"""

import contextlib
import importlib
import os
import shutil
import time
from collections import Counter, deque
from concurrent.futures import wait
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from measure import Figure, new_process
from pipelines import workloads

FORMATS = {"parquet": "Parquet", "jsonl": "JSON Lines", "tfrecord": "TFRecord"}
COPIES, MOST_GROWTH = 10, 1.25
GROUP_BYTES, MOST_MB = workloads.scaled(250_000_000), 1000


class Usage(NamedTuple):
    private_mb: float
    mapped_mb: float
    descriptors: int


def figures():
    for format, name in FORMATS.items():
        suite, write = importlib.import_module(f"pipelines.{format}"), getattr(workloads, format)
        yield from growth(name, workloads.written(write, suite.ROWS), suite.ROWS, suite.BATCH)
    for kind in ("numbers", "text", "binary"):
        yield from large_groups(kind)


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


def large_groups(kind):
    with workloads.scratch_folder() as folder:
        with new_process() as process:
            process.submit(workloads.row_groups, f"{folder}/part-0", kind, GROUP_BYTES).result()
        for workers in (0, 2):
            peak, _ = watch(folder, None, 32, epochs=1, workers=workers)
            work = f"Parquet, 4 large row groups of {kind}, {workers} workers"
            yield Figure(work, peak.private_mb, "MB", at_most=MOST_MB, detail="private memory")


def watch(folder, rows, batch_size, epochs, workers=0):
    """Return the peaks of a new process that reads with an empty cache, and each epoch's rate."""
    with workloads.scratch_folder() as cache, new_process() as process:
        pid = process.submit(os.getpid).result()
        reading = process.submit(read, folder, cache, rows, batch_size, epochs, workers)
        peak = usage_of(pid)
        while not wait([reading], timeout=0.005).done:
            peak = Usage(*map(max, peak, usage_of(pid)))
        return peak, reading.result()


def usage_of(pid):
    """Return the usage of a process and its descendants, which may end at any time."""
    try:
        words = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
        mb = Counter({w[0]: int(w[1]) * 1024 / 1e6 for w in words if w[0].startswith("Rss")})
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        children = " ".join(map(Path.read_text, Path(f"/proc/{pid}/task").glob("*/children")))
    except (FileNotFoundError, ProcessLookupError):
        return Usage(0, 0, 0)
    own = mb["RssAnon:"], mb["RssFile:"] + mb["RssShmem:"], descriptors
    return Usage(*map(sum, zip(own, *map(usage_of, children.split()), strict=True)))


def read(folder, cache, rows, batch_size, epochs, workers):
    """Return each epoch's rate. Without a count of `rows`, read a few batches only."""
    import samerun as sr
    from samerun._sources.formats import FORMATS

    # Imports are off the clock, and samerun leaves these until it opens files.
    format = next(Path(folder).rglob("part-*")).suffix[1:]
    importlib.import_module("samerun._sources.opening")
    FORMATS["webdataset" if format == "tar" else format].load()
    os.environ["SAMERUN_CACHE_DIR"] = cache
    rates, start = [], time.perf_counter()
    loader = sr.Loader(sr.read(folder), global_batch_size=batch_size, shuffle=True, workers=workers)
    if rows is None:
        with contextlib.closing(loader):
            deque(islice(loader, 32), maxlen=0)
        return []
    for _ in range(epochs):
        delivered = sum(len(next(iter(batch.values()))) for batch in loader)
        if delivered != rows:
            raise RuntimeError(f"An epoch of {folder} had {delivered:,} rows instead of {rows:,}.")
        rates.append(rows / (time.perf_counter() - start))
        start = time.perf_counter()
    return rates
