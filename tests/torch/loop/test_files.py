import json
import os
import signal

import numpy as np
import pytest
import torch

import samerun as sr

import forked
from workloads import Job, loader_of, plain_loop, run_loop


def job_on(folder):
    sr.seed_all(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    loader = loader_of(sr.read(folder), shuffle="blocks", on_error="skip", max_skipped_share=1)

    def loss_fn(batch):
        return (model(batch["x"].float())[:, 0] - batch["y"]).square().mean()

    return Job(model, torch.optim.AdamW(model.parameters(), lr=0.05), loader, loss_fn)


@pytest.mark.parametrize("world_size", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_blocks_and_skipped_rows_keep_the_plain_loops_bits(tmp_path, world_size):
    (data := tmp_path / "data").mkdir()
    draw = np.random.RandomState(0)
    for shard in range(6):
        rows = [{"x": draw.randn(3).tolist(), "y": draw.randn()} for _ in range(10)]
        lines = ["{oops" if shard == 2 or draw.rand() < 0.1 else json.dumps(row) for row in rows]
        (data / f"{shard}.jsonl").write_text("\n".join(lines))
    assert any(len(step.micro_batches) < 7 for step in job_on(data).loader.steps(4))

    def part(ranks, until, folder="run"):
        def rank_main(rank):
            job = job_on(data)
            return run_loop(job, job.run(tmp_path / folder), until)

        return forked.values(ranks, rank_main)[-1]

    whole = forked.values(1, lambda rank: plain_loop(job_on(data), 9))
    assert [part(world_size, 4) + part(1, 9)] == whole

    def killed(rank):
        def die(step):
            if (rank, step.number) == (1, 3):
                os.kill(os.getpid(), signal.SIGKILL)

        job = job_on(data)
        run_loop(job, job.run(tmp_path / "killed", checkpoint_every=2), 9, die)

    assert forked.endings(world_size, killed)[1].code == -signal.SIGKILL
    assert part(5 - world_size, 9, "killed") == whole[0][2:]
