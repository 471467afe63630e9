"""Shuffled batches of 64 from 200,000 rows of 1,024 uint16, in a warm file."""

import tempfile
from pathlib import Path

import grain
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr

from measure import Figure, batch_rates, endless

ROWS, LENGTH, BATCH = 200_000, 1024, 64


def figures():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.bin")
        np.random.default_rng(0).integers(50_257, size=(ROWS, LENGTH), dtype=np.uint16).tofile(path)
        yield from token_windows(path)
        for workers, target in ((0, 1.0), (2, 2.0)):
            yield per_sample("token rows", TokenRows(path), workers, target)
            yield per_sample("(tensor, label)", Labelled(), workers, target)
        # No targets: these show the best and the worst of reading without workers.
        yield per_sample("TensorDataset", TensorDataset(Labelled().features, torch.arange(ROWS)))
        yield per_sample("a bare tensor", Bare())
        yield per_sample("a tensor and one random number", Noisy())


def mapped(path):
    return np.asarray(np.memmap(path, np.uint16, "c", shape=(ROWS, LENGTH)))


def bare_gather(rows):
    random = np.random.default_rng(0)
    while True:
        for ids in random.permutation(ROWS).reshape(-1, BATCH):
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
        }
    )
    rates["Grain"] = max(rates["Grain"], rates.pop("Grain, 2 threads"))
    yield ratio("token windows / a bare NumPy gather", rates, "NumPy", 0.7)
    yield ratio("token windows / Grain", rates, "Grain", 10)


class TokenRows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.rows = path, None

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = mapped(self.path)
        return self.rows[index]


class Labelled(torch.utils.data.Dataset):
    def __init__(self):
        self.features = torch.randn(ROWS, 64)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.features[index], index % 10


class Bare(Labelled):
    def __getitem__(self, index):
        return self.features[index]


class Noisy(Labelled):
    def __getitem__(self, index):
        return self.features[index] + torch.rand(1)


def per_sample(name, data, workers=0, target=None):
    ours = sr.Loader(data, global_batch_size=BATCH, shuffle=True, workers=workers, output="torch")
    tuned = {"persistent_workers": True, "prefetch_factor": 8} if workers else {}
    theirs = DataLoader(data, BATCH, shuffle=True, num_workers=workers, **tuned)
    rates = batch_rates({"DataLoader": endless(theirs), "samerun": endless(ours)})
    ours.close()
    return ratio(f"{name}, {workers} workers / DataLoader", rates, "DataLoader", target)


def ratio(work, rates, peer, target):
    ours, theirs = rates["samerun"] * BATCH, rates[peer] * BATCH
    detail = f"{ours / 1e3:,.0f}k against {theirs / 1e3:,.0f}k samples/s"
    return Figure(work, ours / theirs, "x", at_least=target, detail=detail)
