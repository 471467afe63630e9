"""Promise 5 on GPUs. Each test needs as many as it has ranks."""

import os

import pytest
import torch

import samerun as sr

import forked
from workloads import convnet, gpt, plain_loop, run_loop


def needs(gpus):
    return pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPUs")


@pytest.mark.parametrize("make", [gpt, convnet])
@pytest.mark.parametrize("world_size", [pytest.param(n, marks=needs(n)) for n in (1, 2, 3)])
def test_a_resumed_run_on_gpus_has_the_plain_loops_bits(tmp_path, make, world_size):
    def plain(rank):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        return plain_loop(make(device="cuda"), 6, device="cuda")

    def part(ranks, until):
        def rank_main(rank):
            job = make(device=sr.torch.init())
            return run_loop(job, job.run(tmp_path), until)

        return forked.values(ranks, rank_main)[-1]

    assert [part(1, 3) + part(world_size, 6)] == forked.values(1, plain)
