"""How well `shuffle="blocks"` mixes 200 Parquet blocks that are sorted by label.

The task has 20 classes, each of 8 overlapping clusters in 32 dimensions, so that a linear model
fails and no model is always right. A small MLP trains for two epochs, and is tested on new rows.
"""

import os
import statistics

import numpy as np

from measure import Figure, new_process, slices_touched
from pipelines import workloads

FILES, BLOCKS_IN_EACH, BLOCK_ROWS = 20, 10, workloads.scaled(600, at_least=60)
ROWS = FILES * BLOCKS_IN_EACH * BLOCK_ROWS
CLASSES, CLUSTERS, WIDTH = 20, 8, 32
BATCH, EPOCHS, SEEDS = 240, 2, range(5)
ORDERS = {
    "shuffle=True": {"shuffle": True},
    'shuffle="blocks"': {"shuffle": "blocks"},
    '"blocks", micro-batches of 8': {"shuffle": "blocks", "micro_batch_size": 8},
    '"blocks", micro-batches of 30': {"shuffle": "blocks", "micro_batch_size": 30},
    "shuffle=False": {"shuffle": False},
}


def figures():
    folder = workloads.written(sorted_by_label, ROWS, FILES)
    with workloads.scratch_folder() as cache, new_process() as process:
        runs = {
            name: [process.submit(train, folder, cache, order, seed).result() for seed in SEEDS]
            for name, order in ORDERS.items()
        }
    targeted = {name for name, order in ORDERS.items() if order["shuffle"] == "blocks"}
    for name, results in runs.items():
        slices = np.concatenate([slices for slices, _ in results])
        target, detail = 40 if name in targeted else None, f"mean {slices.mean():.1f} of 100"
        yield Figure(f"fewest slices: {name}", slices.min(), "", target, detail=detail)
    full = statistics.mean(accuracy for _, accuracy in runs["shuffle=True"])
    for name, results in runs.items():
        scores = [accuracy for _, accuracy in results]
        target = round(full - 0.5, 1) if name in targeted else None  # half a point: seeds' noise
        detail = f"{min(scores):.1f} to {max(scores):.1f} over {len(SEEDS)} seeds"
        yield Figure(f"test accuracy: {name}", statistics.mean(scores), "%", target, detail=detail)


def features_of(labels, seed):
    centres = np.random.default_rng(0).normal(0, 0.65, (CLASSES, CLUSTERS, WIDTH))
    random = np.random.default_rng([1, seed])
    chosen = centres[labels, random.integers(CLUSTERS, size=len(labels))]
    return random.normal(chosen).astype(np.float32)


def sorted_by_label(stem, ids):
    import pyarrow as pa
    import pyarrow.parquet as pq

    labels = ids * CLASSES // ROWS
    features = pa.FixedSizeListArray.from_arrays(features_of(labels, ids[0]).ravel(), WIDTH)
    table = pa.table({"id": ids, "label": labels, "x": features})
    pq.write_table(table, f"{stem}.parquet", row_group_size=BLOCK_ROWS)


def train(folder, cache, order, seed):
    """Return the slices that each batch touched, and the test accuracy in per cent."""
    import torch
    from torch import nn

    import samerun as sr

    os.environ["SAMERUN_CACHE_DIR"] = cache
    torch.set_num_threads(1)
    sr.seed_all(seed)
    loader = sr.Loader(sr.read(folder), global_batch_size=BATCH, seed=seed, output="torch", **order)
    model = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(loader))
    ids = []
    for step in loader.steps(until=EPOCHS * len(loader)):
        batch = step.batch
        ids += batch["id"].tolist()
        nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    if any(sorted(epoch) != list(range(ROWS)) for epoch in np.reshape(ids, (EPOCHS, -1)).tolist()):
        raise RuntimeError(f"An epoch with {order} did not hold each row once.")
    labels = np.arange(20_000) % CLASSES
    guesses = model(torch.from_numpy(features_of(labels, ROWS))).argmax(1).numpy()
    return slices_touched(np.array(ids), ROWS), 100 * float(np.mean(guesses == labels))
