"""What `Mix` and `filter` add to the time for a shuffled row, over reading the sources alone.

The loop is `for batch in loader`.
"""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

import samerun as sr

from measure import Figure, batch_rates, endless
from pipelines import workloads

WEIGHTS = {"a": 3, "b": 1}


def figures():
    with tempfile.TemporaryDirectory() as folder:
        for name in WEIGHTS:
            tokens = np.random.default_rng(0).integers(50_257, size=(100_000, 1024), dtype="u2")
            tokens.tofile(Path(folder, f"{name}.bin"))
        sources = [sr.tokens(Path(folder, f"{name}.bin"), length=1024) for name in WEIGHTS]
        yield from costs("tokens", sources, 64, lambda row: row[0] % 3 > 0)
    rng = np.random.default_rng(0)
    documents = [rng.integers(50_257, size=n, dtype="u2") for n in rng.integers(999, size=40_000)]
    halves = documents[::2], documents[1::2]
    sources = [sr.Dataset(half).cache().pack(length=1024) for half in halves]
    yield from costs("packed rows", sources, 64, lambda row: row["tokens"][0] % 3 > 0)
    for work, write, suffix, rows, size in (
        ("Parquet", workloads.parquet, "parquet", 2_000_000, 1024),
        ("JSON Lines", workloads.jsonl, "jsonl", 500_000, 256),
    ):
        paths = workloads.files(workloads.written(write, workloads.scaled(rows)), suffix)
        sources = [sr.read(paths[: len(paths) // 2]), sr.read(paths[len(paths) // 2 :])]
        yield from costs(work, sources, size, pc.bit_wise_and(pc.field("id"), 3) != 0)


def costs(work, sources, batch_size, predicate):
    data = {
        **dict(zip(WEIGHTS, sources, strict=True)),
        "Mix": sr.Mix(dict(zip(WEIGHTS, sources, strict=True)), weights=WEIGHTS),
        "filter": sources[0].filter(predicate),
    }
    options = {"global_batch_size": batch_size, "shuffle": True, "last_batch": "drop"}
    loops = {name: endless(sr.Loader(each, **options)) for name, each in data.items()}
    for loop in loops.values():  # Fills the cache.
        for _ in islice(loop, 2 * len(sources[0]) // batch_size):
            pass
    seconds = {name: 1 / rate for name, rate in batch_rates(loops, windows=10).items()}
    plain = {
        "Mix": sum(seconds[name] * WEIGHTS[name] for name in WEIGHTS) / sum(WEIGHTS.values()),
        "filter": seconds["a"],
    }
    for name, base in plain.items():
        detail = f"{batch_size / seconds[name]:,.0f} against {batch_size / base:,.0f} samples/s"
        ratio = seconds[name] / base
        yield Figure(f"{work}: time with {name} / without", ratio, "x", at_most=1.25, detail=detail)
