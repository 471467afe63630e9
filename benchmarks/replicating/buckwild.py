"""Logistic regression on Adult with stale and rounded updates, and with real lock-free processes.

An update is one batch of SGD, at a rate that falls to 0. `Replicas` has no option to round to
nearest, so plain loops compare the two roundings: on its grid, where each tensor of a change is
scaled by its largest magnitude, and on a fixed 8-bit grid that holds the weights themselves.
"""

import collections
import csv
import functools
import gzip
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path

from replicating.common import for_each_seed, mean_and_each

from measure import Figure

FOLDER = Path(os.environ.get("SAMERUN_SAMPLE_FILES", ""), "adult")
WORKERS, DELAY, BATCH, UPDATES, RATE = 16, 16, 32, 3000, 0.1
NUMBERS = 0, 2, 4, 10, 11, 12  # The other columns are categories.
FIXED_STEP = 1 / 32  # so that 8 bits hold weights from -4 to 4
PROCESSES, REPEATS = 2, 5
OPTIONS = {
    "floats": {},
    "delay 16": {"staleness": DELAY},
    "delay 16, 16 bits": {"staleness": DELAY, "bits": 16},
    "delay 16, 8 bits": {"staleness": DELAY, "bits": 8},
}
GRIDS, ROUNDINGS = ("scaled changes", "fixed weights"), ("unbiased", "nearest")
FAR_AHEAD = 0.01  # five times what counts as the same loss


def figures():
    if not FOLDER.exists():
        print("buckwild needs adult/ in SAMERUN_SAMPLE_FILES.", file=sys.stderr)
        return
    losses = for_each_seed(with_replicas, OPTIONS)
    floats = losses.pop("floats")
    yield Figure("test loss, floats", statistics.mean(floats), "", detail=mean_and_each(floats))
    for name, each in losses.items():
        gap = max(abs(ours - exact) for ours, exact in zip(each, floats, strict=True))
        limit = 0.002 if name in ("delay 16", "delay 16, 16 bits") else None
        yield Figure(f"loss off the floats', {name}", gap, "", None, limit, mean_and_each(each))

    losses = for_each_seed(plain_loop, [(grid, how) for grid in GRIDS for how in ROUNDINGS])
    for grid in GRIDS:
        unbiased, nearest = (losses[grid, how] for how in ROUNDINGS)
        lead = statistics.mean(nearest) - statistics.mean(unbiased)
        detail = f"{mean_and_each(unbiased)} against {mean_and_each(nearest)}"
        yield Figure(f"unbiased ahead of nearest, 8-bit {grid}", lead, "", FAR_AHEAD, None, detail)

    [by_seed] = for_each_seed(lock_free, [PROCESSES], processes=1).values()
    spread = max(max(repeats) - min(repeats) for repeats in by_seed)
    detail = mean_and_each([statistics.mean(repeats) for repeats in by_seed])
    detail += f", {sum(len(set(repeats)) for repeats in by_seed)} different losses"
    yield Figure(f"{PROCESSES} lock-free processes: spread of repeats", spread, "", detail=detail)


@functools.cache
def adult():
    """Return the features and labels for training, and those for the test."""
    import numpy as np
    import torch

    def read(name):
        with gzip.open(FOLDER / name, "rt") as file:
            return [row for row in csv.reader(file, skipinitialspace=True) if len(row) == 15]

    training = read("adult.data.gz")
    count, table, columns = len(training), np.array(training + read("adult.test.gz")), []
    for number, column in enumerate(table.T[:14]):
        if number in NUMBERS:
            values = column.astype(float)
            columns.append((values - values[:count].mean()) / values[:count].std())
        else:
            columns.append(column[:, None] == np.unique(column[:count]))
    features = torch.tensor(np.column_stack(columns), dtype=torch.float32)
    labels = torch.tensor(np.char.startswith(table[:, 14], ">")).float()
    return (features[:count], labels[:count]), (features[count:], labels[count:])


def new_model():
    import torch

    model = torch.nn.Linear(adult()[0][0].shape[1], 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def loss_of(model, batch):
    from torch.nn.functional import binary_cross_entropy_with_logits

    return binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])


def final_loss(model):
    return loss_of(model.double(), [part.double() for part in adult()[1]]).item()


def with_replicas(seed, name):
    import torch
    from torch.utils.data import TensorDataset

    import samerun as sr
    from samerun.torch import Replicas

    model, (features, labels) = new_model(), adult()[0]
    order = {"global_batch_size": BATCH, "shuffle": True, "seed": seed, "last_batch": "drop"}
    shards = [TensorDataset(features[n::WORKERS], labels[n::WORKERS]) for n in range(WORKERS)]
    loaders = {str(n): sr.Loader(shard, **order) for n, shard in enumerate(shards)}
    outer = torch.optim.SGD(model.parameters(), lr=1.0)
    options = {"model": model, "optimizer": outer, "loaders": loaders, "checkpoint_every": None}
    options |= {"per_round": 1, "seed": seed, **OPTIONS[name]}

    with tempfile.TemporaryDirectory() as folder:
        local = functools.partial(torch.optim.SGD, lr=RATE)
        replicas = Replicas(folder, local_optimizer=local, **options)
        for round in replicas.rounds(until=UPDATES):
            replicas.train(round, functools.partial(loss_of, model), steps=1)
            outer.param_groups[0]["lr"] = 1 - round.number / UPDATES
            outer.step()
            outer.zero_grad()
    return final_loss(model)


def changes(model, seed, count):
    """Yield what SGD would take off the model's weights of that moment, for `count` batches."""
    import torch

    features, labels = adult()[0]
    draws = torch.Generator().manual_seed(seed)
    for rows in torch.randint(len(labels), (count, BATCH), generator=draws):
        loss = loss_of(model, (features[rows], labels[rows]))
        yield [RATE * gradient for gradient in torch.autograd.grad(loss, list(model.parameters()))]


def plain_loop(seed, case):
    import torch

    (grid, how), model, pending = case, new_model(), collections.deque()
    torch.manual_seed(seed)

    def rounded(values, step):
        offset = torch.rand_like(values) if how == "unbiased" else 0.5
        return step * (values / step + offset).floor().clamp(-127, 127)

    for number, change in enumerate(changes(model, seed, UPDATES)):
        if grid == "scaled changes":
            change = [rounded(each, each.abs().max() / 127) for each in change]
        pending.append(change)
        if len(pending) > DELAY:
            for parameter, each in zip(model.parameters(), pending.popleft(), strict=True):
                parameter.data -= (1 - number / UPDATES) * each
                if grid == "fixed weights":
                    parameter.data = rounded(parameter.data, FIXED_STEP)
    return final_loss(model)


def lock_free(seed, processes):
    """Hogwild! itself. Return the losses of repeats that differ only in their races."""
    fork, count, losses = multiprocessing.get_context("fork"), UPDATES // processes, []

    def work(model, number, barrier):
        barrier.wait()
        for step, change in enumerate(changes(model, seed * processes + number, count)):
            for parameter, each in zip(model.parameters(), change, strict=True):
                parameter.data -= (1 - step / count) * each

    for _ in range(REPEATS):
        model, barrier = new_model().share_memory(), fork.Barrier(processes)
        workers = [fork.Process(target=work, args=(model, n, barrier)) for n in range(processes)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise RuntimeError("A lock-free process has failed.")
        losses.append(final_loss(model))
    return losses
