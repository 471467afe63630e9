"""`for batch in loader`, 1,024 shuffled rows, over 2M rows of 16 numbers in 8 Parquet files."""

from functools import partial

import numpy as np

from pipelines import workloads
from pipelines.harness import (
    FIRST,
    LATER,
    STREAMING_SETTINGS,
    Contender,
    Race,
    as_columns,
    samerun_epochs,
    streaming_epochs,
)

ROWS, BATCH = workloads.scaled(2_000_000), 1024


def figures():
    common = {"suffix": "parquet", "batch_size": BATCH}
    streaming = partial(streaming_epochs, builder="parquet", **common)
    contenders = {
        "samerun": Contender(partial(samerun_epochs, **common), ({"workers": 0}, {"workers": 2})),
        "datasets": Contender(streaming, STREAMING_SETTINGS),
        "datasets, sleeping": Contender(streaming, ({"buffer_size": 100_000, "sleep_s": 5},)),
        "preloaded take": Contender(preloaded_take),
    }
    race = Race("Parquet", contenders, workloads.parquet, ROWS)
    yield from race.rates()
    yield race.ratio(FIRST, ["datasets"], 1.0)
    yield race.ratio(LATER, ["datasets"], 2)
    yield race.ratio(LATER, ["preloaded take"], 0.75)
    # No targets: what a user of datasets gets who leaves its sleep in.
    yield race.ratio(FIRST, ["datasets, sleeping"])
    yield race.ratio(LATER, ["datasets, sleeping"])


def preloaded_take(folder):
    import pyarrow.parquet as pq

    # In one piece: a table of several chunks would join them for every `take`.
    (table,) = pq.read_table(workloads.files(folder, "parquet")).combine_chunks().to_batches()
    random = np.random.default_rng()
    while True:
        order = random.permutation(len(table))
        yield (as_columns(table.take(order[at : at + BATCH])) for at in range(0, len(order), BATCH))
