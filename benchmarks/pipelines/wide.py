"""Indexing a CSV file of 5,000 columns, against one of 500 with as many rows.

It times `samerun.read` with an empty cache, in turns, and takes the best of three. Half of the
columns hold integers and half floats. Time that is linear in the width gives a ratio of 10.
"""

import os
import time
from pathlib import Path

import numpy as np

import samerun as sr

from measure import Figure
from pipelines import workloads

WIDTHS, TURNS = (500, 5_000), 3


def figures():
    for rows in workloads.scaled(300, at_least=30), workloads.scaled(2_000, at_least=200):
        with workloads.scratch_folder() as folder:
            paths = [write(Path(folder, f"{width}.csv"), width, rows) for width in WIDTHS]
            narrow, wide = np.min([list(map(index_s, paths)) for _ in range(TURNS)], axis=0)
        work, detail = f"CSV index, {rows:,} rows: 5,000 columns / 500", f"{wide:.2f} against"
        yield Figure(work, wide / narrow, "x", at_most=11, detail=f"{detail} {narrow:.2f} s")


def write(path, width, rows):
    cells = np.random.default_rng(0).random((rows, width)) * 1000
    names = ",".join(f"c{i}" for i in range(width))
    np.savetxt(path, cells, ["%d", "%.2f"] * (width // 2), ",", header=names, comments="")
    return path


def index_s(path):
    with workloads.scratch_folder() as cache:
        os.environ["SAMERUN_CACHE_DIR"] = cache
        start = time.perf_counter()
        sr.read(path)
        return time.perf_counter() - start
