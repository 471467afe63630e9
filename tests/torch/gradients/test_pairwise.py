"""`summation="pairwise"`: the bits of its plain loop on any ranks, for about DDP's traffic."""

import math
import os

import numpy as np
import pytest
import torch
from torch import nn

import samerun as sr
from samerun._order.schedule import Dealing
from samerun.torch._gradients import buckets

import forked
from workloads import Job, loader_of, pairwise_loop, plain_loop, run_loop

CAP = "SAMERUN_SUM_MEMORY"


def awkward(**options):
    """Steps of 13, 21, 8 and 3 micro-batches. Gradients are absent, -0.0, shared or narrow."""
    sr.seed_all(0)
    names = "always", "often", "rare", "never", "zero", "twin", "other_twin"
    model = nn.ParameterDict({name: torch.randn(6, 4) for name in names})
    model["narrow"], model["complex"] = torch.randn(6, 4).bfloat16(), torch.randn(4) * (1 + 2j)
    model["transposed"] = torch.randn(4, 6).t()
    rows = np.random.RandomState(0).randn(45, 5).astype(np.float32)
    rows[:, 4] = np.arange(45)

    def loss_fn(batch):
        x, key = batch[0, :4] * torch.rand(()), int(batch[0, 4])
        used = [model[name] for name in ("always", "narrow", "complex", "transposed")]
        used += [model["often"]] * (key % 2) + [model["rare"]] * (key % 7 == 3)
        used += [model["twin"].view(3, 2, 4) + model["other_twin"].view(3, 2, 4)] * (key % 5 > 0)
        total = sum((each * x).abs().square().sum() for each in used)
        return total + (model["zero"] * -0.0).sum() if key % 3 == 1 else total, 1

    sizes = {"global_batch_size": {0: 13, 1: 21, 2: 8}, "micro_batch_size": 1}
    loader = loader_of(rows, **sizes | options)
    return Job(model, torch.optim.SGD(model.parameters(), lr=0.01), loader, loss_fn, max_norm=None)


def test_every_world_size_and_cap_gives_the_bits_of_the_plain_loop(tmp_path):
    def rank_main(rank):
        traces = []
        for cap, bucket_bytes in [("", 200), ("0", 1 << 20)]:
            os.environ[CAP], buckets.BUCKET_BYTES, job = cap, bucket_bytes, awkward()
            run = job.run(tmp_path / f"{sr.World.detect().world_size}-{cap}", summation="pairwise")
            traces.append(run_loop(job, run, 5))
        return traces

    expected = pairwise_loop(awkward(), 5)
    assert expected != plain_loop(awkward(), 5)
    for ranks in (1, 2, 3):
        assert forked.values(ranks, rank_main) == [[expected] * 2] * ranks
