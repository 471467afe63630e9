"""Shuffled batches of 64 from 200,000 rows: windows of 1,024 uint16 in a warm file, or 64 floats.

Each figure names its loop. `for batch` is `for batch in loader`. `steps()` takes the `batch` of
every micro-batch of `loader.steps()`. `steps(), seeds` also takes every `seed`, as `Run` does.
"""

import functools
import random
import tempfile
from pathlib import Path

import grain
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr

from measure import Figure, batch_rates, endless

ROWS, LENGTH, BATCH = 200_000, 1024, 64
FEATURES = torch.randn(ROWS, 64)
SHORT_TURNS = {"windows": 10, "window_s": 0.1}


def figures():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.bin")
        np.random.default_rng(0).integers(50_257, size=(ROWS, LENGTH), dtype=np.uint16).tofile(path)
        yield from token_windows(path)
        for output in ("numpy", "torch"):
            yield from steps_over_batches(path, output)
        for name, data in ("token rows", TokenRows(path)), ("(tensor, label)", Labelled()):
            yield per_sample(name, data)
            yield per_sample(name, data, workers=2, target=2.0)
    yield per_sample("a bare tensor", Bare())
    yield per_sample("a dict", Named())
    yield per_sample("a dict of two tensors", TwoNamed())
    yield per_sample("a string", Texts())
    yield per_sample("a list of tensors", list(FEATURES))
    yield per_sample("a NumPy row", NumpyRows())
    yield per_sample("an int", Numbers())
    yield per_sample("TensorDataset", TensorDataset(FEATURES, torch.arange(ROWS)))
    yield per_sample("random.random()", Drawing(random.random))
    yield per_sample("np.random.rand()", Drawing(np.random.rand))
    yield per_sample("torch.rand(1)", Noisy())
    # No target: this shows how much of the gap to a peer that seeds nothing is the seeding itself.
    yield per_sample("the same, both seeding", Noisy(), target=None, peer_data=SeededNoisy())


def mapped(path):
    return np.asarray(np.memmap(path, np.uint16, "c", shape=(ROWS, LENGTH)))


def bare_gather(rows):
    rng = np.random.default_rng(0)
    while True:
        for ids in rng.permutation(ROWS).reshape(-1, BATCH):
            yield rows.take(ids, axis=0)


def grain_batches(rows, threads):
    batches = grain.MapDataset.source(rows).shuffle(seed=0).repeat().batch(BATCH)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return iter(batches.to_iter_dataset(options))


def token_windows(path):
    ours = sr.Loader(sr.tokens(path, length=LENGTH), global_batch_size=BATCH, shuffle=True)
    rates = batch_rates(
        {
            "samerun": endless(ours),
            "NumPy": bare_gather(mapped(path)),
            "Grain": grain_batches(mapped(path), threads=0),
            "Grain, 2 threads": grain_batches(mapped(path), threads=2),
        },
        windows=8,
    )
    rates["Grain"] = max(rates["Grain"], rates.pop("Grain, 2 threads"))
    yield ratio("for batch: token windows / a NumPy gather", rates, "NumPy", 0.7)
    yield ratio("for batch: token windows / Grain", rates, "Grain", 10)


def taking_batches(loader):
    for step in loader.steps(until=10**9):
        for micro in step.micro_batches:
            _ = micro.batch
        yield step


def taking_seeds_too(loader):
    for step in loader.steps(until=10**9):
        for micro in step.micro_batches:
            _ = micro.batch, micro.seed
        yield step


def steps_over_batches(path, output):
    options = {"global_batch_size": BATCH, "shuffle": True, "output": output}
    make = functools.partial(sr.Loader, sr.tokens(path, length=LENGTH), **options)
    loops = {
        f"{name} / for batch: {output}, {BATCH // rows} x {rows}": loop(make(micro_batch_size=rows))
        for name, loop in (("steps()", taking_batches), ("steps(), seeds", taking_seeds_too))
        for rows in (64, 16, 8)
    }
    rates = batch_rates({"for batch": endless(make()), **loops}, **SHORT_TURNS)
    for work in loops:
        yield ratio(work, rates | {"samerun": rates[work]}, "for batch", 0.7)


class TokenRows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.rows = path, None

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = mapped(self.path)
        return self.rows[index]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS


class Labelled(Rows):
    def __getitem__(self, index):
        return FEATURES[index], index % 10


class Bare(Rows):
    def __getitem__(self, index):
        return FEATURES[index]


class Named(Rows):
    def __getitem__(self, index):
        return {"x": FEATURES[index], "y": index % 10}


class TwoNamed(Rows):
    def __getitem__(self, index):
        return {"x": FEATURES[index], "y": FEATURES[index - 1]}


class Texts(Rows):
    def __init__(self):
        self.texts = [f"row {index}" for index in range(ROWS)]

    def __getitem__(self, index):
        return self.texts[index]


class NumpyRows(Rows):
    array = FEATURES.numpy()

    def __getitem__(self, index):
        return self.array[index]


class Numbers(Rows):
    def __getitem__(self, index):
        return index


class Drawing(Rows):
    def __init__(self, draw):
        self.draw = draw

    def __getitem__(self, index):
        return FEATURES[index], self.draw()


class Noisy(Rows):
    def __getitem__(self, index):
        return FEATURES[index] + torch.rand(1)


class SeededNoisy(Rows):
    def __getitem__(self, index):
        torch.default_generator.manual_seed(index)
        return FEATURES[index] + torch.rand(1)


def per_sample(name, data, workers=0, target=1.0, peer_data=None):
    ours = sr.Loader(data, global_batch_size=BATCH, shuffle=True, workers=workers, output="torch")
    tuned = {"persistent_workers": True, "prefetch_factor": 8} if workers else {}
    theirs = DataLoader(peer_data or data, BATCH, shuffle=True, num_workers=workers, **tuned)
    loops = {"DataLoader": endless(theirs), "samerun": endless(ours)}
    rates = batch_rates(loops, **({} if workers else SHORT_TURNS))
    ours.close()
    name += f", {workers} workers" if workers else ""
    return ratio(f"for batch: {name} / DataLoader", rates, "DataLoader", target)


def ratio(work, rates, peer, target):
    ours, theirs = rates["samerun"] * BATCH, rates[peer] * BATCH
    detail = f"{ours / 1e3:,.0f}k against {theirs / 1e3:,.0f}k samples/s"
    return Figure(work, ours / theirs, "x", at_least=target, detail=detail)
