"""What saved runs rely on. If one of these fails, the code is wrong: never regenerate the files."""

import hashlib
import json
import random

import numpy as np
import pytest
import torch

import samerun as sr

from harness import TESTS


def golden(name):
    return json.loads((TESTS / "golden" / f"{name}-v1.json").read_text())


def order(*, length, seed, epoch):
    size = min(length, 200_000)
    loader = sr.Loader(range(length), global_batch_size=size, shuffle=True, seed=seed)
    first, last = loader.step(epoch * len(loader)), loader.step((epoch + 1) * len(loader) - 1)
    digest = hashlib.sha256(first.ids.astype("<i8").tobytes()).hexdigest()
    return {"first": first.ids[:8].tolist(), "last": last.ids[-1].item(), "sha256": digest}


def raw_random_bits():
    # Raw bits only: a library may change how it turns those into other distributions.
    return [
        random.getrandbits(32),
        int(np.random.randint(2**32, dtype=np.uint32)),
        torch.empty((), dtype=torch.int32).random_().item(),
        sr.rng().bit_generator.random_raw(),
    ]


def seeds_and_random_numbers(*, seed, step):
    data = sr.Dataset(range(10**12)).map(lambda _: {"sample": raw_random_bits()})
    data = data.map_batches(lambda batch: {**batch, "batch": [raw_random_bits()]})
    data = data.map(lambda sample: {**sample, "later sample": raw_random_bits()})
    found = sr.Loader(data, global_batch_size=2, micro_batch_size=1, seed=seed).step(step)
    return {"step seed": found.seed, "micro seeds": [m.seed for m in found.micro_batches]} | {
        name: rows[1] for name, rows in found.batch.items()
    }


def write_tokens(folder):
    (folder / "more").mkdir()
    np.arange(50_000, dtype="<u2").tofile(folder / "a.bin")
    np.arange(100, dtype="<u2").tofile(folder / "more" / "b.bin")
    return sr.tokens(folder, length=16, dtype="<u2")


def fingerprints(folder):
    plain = sr.Dataset(range(10))
    datasets = {
        "object": plain,
        "named object": sr.Dataset(range(10), fingerprint="v1"),
        "named data set": sr.Dataset(plain, fingerprint="v1"),
        "select": plain.select([3, 1, 4]),
        "select a range": plain.select(range(1, 9, 2)),
        "concat": sr.concat([plain, range(3)]),
        "tokens": write_tokens(folder),
    }
    return {
        name: sr.Loader(data, global_batch_size=1).state_dict()["fingerprint"]
        for name, data in datasets.items()
    }


def token_loader(data):
    return sr.Loader(data, global_batch_size=6, shuffle=True, seed=7, last_batch="pad")


@pytest.mark.parametrize("case", golden("orders"), ids=lambda case: str(case["given"]))
def test_orders_never_change(case):
    assert order(**case["given"]) == case["expected"]


@pytest.mark.parametrize("case", golden("draws"), ids=lambda case: str(case["given"]))
def test_derived_seeds_and_random_numbers_never_change(case):
    assert seeds_and_random_numbers(**case["given"]) == case["expected"]


def test_fingerprints_never_change(tmp_path):
    assert fingerprints(tmp_path) == golden("fingerprints")


def test_a_released_state_resumes_at_the_same_batch(tmp_path):
    saved, loader = golden("loader-state"), token_loader(write_tokens(tmp_path))
    loader.load_state_dict(saved["state"])
    assert loader.state_dict() == saved["state"]
    assert next(iter(loader))[:, 0].tolist() == saved["first tokens of the next batch"]
