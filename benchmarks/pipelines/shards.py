"""`sr.read` and `for batch in loader`, shuffled, over shards of 20 rows, with an empty cache.

A first epoch includes listing and indexing. It is timed on 10,000 shards, and on 1,000 beside the
last commit that gave each file its own cache entries. Every turn has a new process.
"""

import subprocess
import sys
from pathlib import Path
from unittest import mock

from measure import Figure
from pipelines import workloads
from pipelines.memory import watch

EARLIER = "3d4cc05"
NAMES = {"parquet": "Parquet", "jsonl": "JSON Lines", "tfrecord": "TFRecord", "csv": "CSV"}
NAMES |= {"tar": "WebDataset"}
MANY, FEWER = (workloads.scaled(count, at_least=200) for count in (10_000, 1000))
ROWS_IN_EACH, BATCH, MOST_DESCRIPTORS = 20, 256, 64
MOST_SECONDS = {"parquet": 18.3, "jsonl": 9.7, "tfrecord": 18.3}  # a third of what that commit took


def figures():
    for format, seconds in MOST_SECONDS.items():
        peak, first, later = epochs(format, MANY)
        work, detail = f"{NAMES[format]}, {MANY:,} shards", f"{peak.private_mb:.0f} MB private"
        yield Figure(f"{work}: first epoch", first, "s", at_most=seconds, detail=detail)
        yield Figure(f"{work}: later epoch", later, "s")
        yield Figure(f"{work}: open descriptors", peak.descriptors, "", at_most=MOST_DESCRIPTORS)
    with workloads.scratch_folder() as earlier:
        root = Path(__file__).parents[2]
        archive = subprocess.check_output(["git", "archive", EARLIER, "src"], cwd=root)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", earlier], check=True)
        path = [f"{earlier}/src", *sys.path]  # A spawned process copies it.
        for format, name in NAMES.items():
            _, *ours = epochs(format, FEWER)
            with mock.patch.object(sys, "path", path):
                _, *theirs = epochs(format, FEWER)
            targets = 0.33 if format in MOST_SECONDS else None, None
            for epoch, a, b, most in zip(("first", "later"), ours, theirs, targets, strict=True):
                work = f"{name}, {FEWER:,} shards: {epoch} epoch / {EARLIER}'s"
                yield Figure(work, a / b, "x", at_most=most, detail=f"{a:.2f} against {b:.2f} s")


def epochs(format, shards):
    """Return the peak usage, and the seconds of the first epoch and of the second."""
    rows = shards * ROWS_IN_EACH
    folder = workloads.written(getattr(workloads, format), rows, shards)
    peak, rates = watch(folder, rows, BATCH, epochs=2)
    return peak, *(rows / rate for rate in rates)
