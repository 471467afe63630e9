"""Simulated clients on Fashion-MNIST: a round's time beside a hand-written loop, and peak memory.

The hand-written loop, one rank and two ranks each have processes of their own, and take turns.
`Replicas` writes its journal, and no checkpoint while it is timed.
"""

import functools
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from replicating.common import SEEDS, fashion, has_fashion, mean_and_each, new_ranks

from measure import Figure

RATE, TURNS = 0.05, 3


class Job(NamedTuple):
    """By default, FedAvg's "2NN" (McMahan et al., 2017) and a local epoch for each client."""

    batch: int
    per_round: int | None = None
    rounds_a_turn: int = 1
    clients: int = 100
    rows: int = 600
    width: int = 200
    is_linear: bool = False
    staleness: int = 0
    keep_local_state: bool = False
    momentum: float = 0.0


TIMED = {
    "2NN, batch 50": Job(50),
    "2NN, batch 10": Job(10),
    "2NN, batch 10, 10 a round": Job(10, per_round=10, rounds_a_turn=4),
    "linear, one step of 10 rows": Job(10, rounds_a_turn=8, rows=10, is_linear=True),
}
MEASURED = {
    "2NN": Job(30, rows=60, momentum=0.9),
    "2NN, with state": Job(30, rows=60, momentum=0.9, keep_local_state=True),
    "700 wide": Job(30, rows=60, momentum=0.9, width=700),  # Its changes can fragment the heap.
}
ONE_A_ROUND = Job(10, per_round=1, rounds_a_turn=34)
_started = {}  # In a rank: the loop that `start` has built.


def figures():
    if has_fashion():
        yield from memory_figures()
        yield from time_figures()


def memory_figures():
    for name, job in MEASURED.items():
        peaks = {}
        for clients in (10, 100, 1000):
            with new_ranks(1) as call:
                peaks[clients] = call(peak_megabytes, job._replace(clients=clients))
        detail = ", ".join(f"{clients}: {peak:.0f} MB" for clients, peak in peaks.items())
        work = f"peak memory, 1,000 / 10 clients: {name}"
        yield Figure(work, peaks[1000] / peaks[10], "x", at_most=1.1, detail=detail)


def time_figures():
    with new_ranks(1) as hand, new_ranks(1) as one, new_ranks(2) as two:
        for name, job in TIMED.items():
            loops = {hand: by_hand, one: with_replicas, two: with_replicas}
            theirs, ours, on_two = seconds_a_round(loops, job)
            yield ratio(f"1 rank / by hand: {name}", ours, theirs, at_most=1.2)
            yield ratio(f"1 rank / 2 ranks: {name}", ours, on_two, at_least=1.6)
        for staleness in (0, 1, 16):
            job = ONE_A_ROUND._replace(staleness=staleness)
            ours, on_two = seconds_a_round(dict.fromkeys((one, two), with_replicas), job)
            yield ratio(f"1 rank / 2 ranks: 1 a round, staleness {staleness}", ours, on_two)


def ratio(work, first, second, **target):
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    detail = f"{statistics.mean(first) * 1e3:.0f} against {statistics.mean(second) * 1e3:.0f} ms"
    detail += f", {mean_and_each(ratios, '.2f')} x"
    return Figure(work, statistics.mean(ratios), "x", detail=detail, **target)


def seconds_a_round(loops, job):
    """Return, for each set of ranks and its loop, the median time of a round under each seed."""
    medians = {call: [] for call in loops}
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            for number, (call, loop) in enumerate(loops.items()):
                call(start, loop, f"{folder}/{number}", job, seed)
                call(take_rounds, 1 + job.staleness)  # a warm-up
            turns = [[timed(call, job.rounds_a_turn) for call in loops] for _ in range(TURNS)]
            for call, seconds in zip(loops, zip(*turns, strict=True), strict=True):
                medians[call].append(statistics.median(seconds))
                call(finish)
    return medians.values()


def timed(call, rounds):
    began = time.perf_counter()
    call(take_rounds, rounds)  # It returns when the last rank is done.
    return (time.perf_counter() - began) / rounds


def start(loop, folder, job, seed):
    _started["loop"] = loop(folder, job, seed)


def take_rounds(count):
    for _ in range(count):
        next(_started["loop"])


def finish():
    _started.pop("loop").close()


@functools.cache
def training_data():
    return fashion("train")


def build(job, seed):
    """Return the model, its loss function, and each client's images and labels."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    width = job.width
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Linear(784, 10) if job.is_linear else nn.Sequential(*hidden, nn.Linear(width, 10))
    shards = list(zip(*(part.split(job.rows) for part in training_data()), strict=True))

    def loss_fn(batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return model, loss_fn, shards[: job.clients]


def by_hand(_, job, seed):
    import torch

    model, loss_fn, shards = build(job, seed)
    parameters, draws = list(model.parameters()), random.Random(seed)
    optimizer = torch.optim.SGD(parameters, lr=RATE)  # It has no state, so all clients share it.
    weights = [parameter.detach().clone() for parameter in parameters]
    while True:
        totals, count = [torch.zeros_like(weight) for weight in weights], 0
        for images, labels in draws.sample(shards, job.per_round or job.clients):
            for parameter, weight in zip(parameters, weights, strict=True):
                parameter.data.copy_(weight)
            for rows in torch.randperm(len(labels)).split(job.batch):
                loss_fn((images[rows], labels[rows])).backward()
                optimizer.step()
                optimizer.zero_grad()
            for total, parameter in zip(totals, parameters, strict=True):
                total.add_(parameter.data, alpha=len(labels))
            count += len(labels)
        weights = [total / count for total in totals]
        yield


def with_replicas(folder, job, seed, until=10**6):
    import torch
    from torch.utils.data import TensorDataset

    import samerun as sr
    from samerun.torch import Replicas

    model, loss_fn, shards = build(job, seed)
    order = {"global_batch_size": job.batch, "shuffle": True, "seed": seed}
    outer = torch.optim.SGD(model.parameters(), lr=1.0)
    replicas = Replicas(
        folder,
        model=model,
        optimizer=outer,
        loaders={str(n): sr.Loader(TensorDataset(*each), **order) for n, each in enumerate(shards)},
        local_optimizer=functools.partial(torch.optim.SGD, lr=RATE, momentum=job.momentum),
        per_round=job.per_round,
        seed=seed,
        staleness=job.staleness,
        keep_local_state=job.keep_local_state,
        checkpoint_every=None,
    )
    for round in replicas.rounds(until):
        replicas.train(round, loss_fn, steps=job.rows // job.batch)
        outer.step()
        yield outer.zero_grad()


def peak_megabytes(job):
    """Return the process's peak resident size over two rounds and a checkpoint."""
    training_data()
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of decoding the images.
    with tempfile.TemporaryDirectory() as folder:
        list(with_replicas(folder, job, seed=0, until=2))
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
