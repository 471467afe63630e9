"""`Run.evaluate`: exact totals on any number of ranks, and no effect on the run."""

import math

import numpy as np
import pytest
import torch

import samerun as sr

import forked
from workloads import convnet, linear, plain_loop, run_loop


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_one_wrong_sample_of_ten_on_four_ranks_is_an_accuracy_of_exactly_0_9(tmp_path, last_batch):
    def rank_main(rank):
        loader = sr.Loader(range(10), global_batch_size=4, last_batch=last_batch)
        run = linear().run(tmp_path)
        return run.evaluate(loader, lambda ids: {"correct": (ids != 0).sum(), "rows": len(ids)})

    for totals in forked.values(4, rank_main):
        assert totals == {"correct": 9, "rows": 10}
        assert totals["correct"] / totals["rows"] == 0.9


@pytest.mark.parametrize("world_size", [1, 3])
def test_totals_are_exact(tmp_path, world_size):
    values = [1e16, 1.0, -1e16, 0.1, 3e-20, 1.0, 0.2]

    def sums(batch):
        [value] = batch.tolist()
        rare = {"rare": math.inf} if value == 0.1 else {}
        signs = torch.tensor([value < 0, value > 0])
        return {"float": batch.sum(), "huge": 2**62 + 1, "signs": signs, **rare}

    def rank_main(rank):
        loader = sr.Loader(
            np.array(values), global_batch_size=3, micro_batch_size=1, output="torch"
        )
        return linear().run(tmp_path).evaluate(loader, sums)

    for totals in forked.values(world_size, rank_main):
        assert totals.pop("signs").tolist() == [1, 6]
        assert totals == {"float": math.fsum(values), "huge": 7 * (2**62 + 1), "rare": math.inf}


def test_evaluating_in_the_middle_changes_nothing_of_the_run(tmp_path):
    def make():
        job = convnet()
        job.model[4].eval()
        job.before = lambda step: job.model[0].bias.detach().add_(torch.rand(6))
        return job

    def rank_main(rank):
        job, seen = make(), []
        run = job.run(tmp_path)

        def sums(batch):
            modes = job.model[1].training + torch.is_grad_enabled()
            return {
                "loss": job.loss_fn(batch) + torch.rand(()),
                "rows": len(batch[1]),
                "modes": modes,
            }

        trace = run_loop(job, run, 5, lambda step: seen.append(run.evaluate(job.loader, sums)))
        assert {(totals["rows"], totals["modes"]) for totals in seen} == {(44, 0)}
        return trace

    job = make()
    # A BatchNorm in eval mode never changes, so the plain loop has its exact statistics.
    assert forked.values(2, rank_main) == [plain_loop(job, 5)] * 2
