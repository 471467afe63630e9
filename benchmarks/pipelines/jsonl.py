"""Shuffled batches of 256 from 500,000 JSON lines of about 500 bytes, in 8 files.

It times `for batch in loader`. The first epoch includes indexing, and decoding into the cache.
"from Parquet" is samerun on the same rows, which pyarrow has written to a Parquet file a shard.
"""

import itertools
import mmap
from functools import partial

import numpy as np
import orjson

from pipelines import workloads
from pipelines.harness import (
    FIRST,
    LATER,
    STREAMING_SETTINGS,
    Contender,
    Race,
    data_loader,
    samerun_epochs,
    streaming_epochs,
)

ROWS, BATCH = workloads.scaled(500_000), 256


def figures():
    common, workers = {"suffix": "jsonl", "batch_size": BATCH}, ({"workers": 0}, {"workers": 2})
    streaming = partial(streaming_epochs, builder="json", **common)
    contenders = {
        "samerun": Contender(partial(samerun_epochs, **common), workers),
        "from Parquet": Contender(
            partial(samerun_epochs, **common | {"suffix": "parquet"}), workers
        ),
        "datasets": Contender(streaming, STREAMING_SETTINGS),
        "datasets, by rows": Contender(streaming, ({"buffer_size": 10_000, "format": None},)),
        "DataLoader, own index": Contender(indexed_by_hand, workers),
    }
    race = Race("JSON Lines", contenders, jsonl_and_parquet, ROWS)
    yield from race.rates()
    yield race.ratio(FIRST, ["datasets"], 0.7)
    yield race.ratio(LATER, ["datasets"], 1.5)
    yield race.ratio(LATER, ["from Parquet"], 0.85)
    # No targets: datasets in its default format, and a reader written for this test.
    yield race.ratio(FIRST, ["datasets, by rows"])
    yield race.ratio(LATER, ["datasets, by rows"])
    yield race.ratio(FIRST, ["DataLoader, own index"])
    yield race.ratio(LATER, ["DataLoader, own index"])


def jsonl_and_parquet(stem, ids):
    import pyarrow.json
    import pyarrow.parquet as pq

    workloads.jsonl(stem, ids)
    pq.write_table(pyarrow.json.read_json(f"{stem}.jsonl"), f"{stem}.parquet")


class LineIndex:
    def __init__(self, paths):
        self.lines = []
        for path in paths:
            with open(path, "rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                ends = itertools.accumulate(map(len, file), initial=0)
                self.lines += [(content, start, stop) for start, stop in itertools.pairwise(ends)]

    def __len__(self):
        return len(self.lines)

    def __getitems__(self, ids):
        spans = map(self.lines.__getitem__, ids)
        return [orjson.loads(content[start:stop]) for content, start, stop in spans]


def indexed_by_hand(folder, workers):
    data = LineIndex(workloads.files(folder, "jsonl"))
    loader = data_loader(data, workers, batch_size=BATCH, shuffle=True, collate_fn=collate)
    while True:
        yield loader


def collate(rows):
    numbers = {name: np.array([row[name] for row in rows]) for name in ("id", "label")}
    return {**numbers, "text": [row["text"] for row in rows]}
