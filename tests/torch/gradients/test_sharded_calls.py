"""Models whose FSDP2 modules do not each run once, forward and then backward."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import samerun as sr
from samerun.torch import init
from samerun.torch._gradients.exchange import Exchange

import forked
from workloads import Job, loader_of, plain_loop, run_loop


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])

    def forward(self, x, side=0):
        return self.layers[side](x).tanh()


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.a, self.b, self.body = nn.Linear(5, 5), Switch(), Switch(), body

    def forward(self, x):
        return self.body(self.a, self.b, self.first(x), int(x[0, 0] > 0)).square().mean()


def in_turn(a, b, x, side):
    return b(a(x, side))


def with_a_target(a, b, x, side):
    with torch.no_grad():
        target = b(a(x))
    return b(a(x, side)) - target


def recomputed(a, b, x, side):
    for module, layer in (a, side), (b, 0), (a, 0):
        x = checkpoint(module, x, layer, use_reentrant=False)
    return x


def recomputed_together(a, b, x, side):
    return checkpoint(lambda x: b(a(x, side)).sin(), x, use_reentrant=False)


def plain_then_reentrant(a, b, x, side):
    return checkpoint(a, b(a(x, side)), 1 - side, use_reentrant=True)


def reentrant_last(a, b, x, side):
    return checkpoint(b, a(x), use_reentrant=True)


def one_of_two(a, b, x, side):
    return [a(x), b(x)][side]


def make(body, mesh=None, *, together=False, reshards=True, **options):
    sr.seed_all(0)
    model, data = Net(body), torch.randn(18, 5)
    if mesh:
        for part in ([model.a, model.b], model) if together else (model.a, model.b, model):
            fully_shard(part, mesh=mesh, reshard_after_forward=reshards)
    loader = loader_of(data, global_batch_size=18, **options)
    return Job(model, torch.optim.SGD(model.parameters()), loader, model)


def two_shards():
    init()
    warnings.filterwarnings("ignore", "DTensor random operators")
    return init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))


@pytest.mark.slow
def test_repeated_and_recomputed_modules_have_the_plain_loops_bits(tmp_path):
    sums = [("ordered", "0"), ("pairwise", "0"), ("pairwise", "1GB")]
    bodies = with_a_target, recomputed, recomputed_together, plain_then_reentrant
    cases = [(body, *each) for body in bodies for each in sums]

    def rank_main(rank):
        mesh, found = two_shards(), []
        for body, summation, os.environ["SAMERUN_SUM_MEMORY"] in cases:
            job = make(body, mesh)
            run = job.run(tmp_path / str(len(found)), mesh=mesh, summation=summation)
            found.append(run_loop(job, run, 1))
        return found

    def by_definition(rank):
        return [plain_loop(make(body), 1, "cpu", s == "pairwise") for body, s, _ in cases]

    assert forked.values(2, rank_main) == forked.values(1, by_definition) * 2


def test_each_group_is_sent_at_a_point_that_all_ranks_share(tmp_path):
    def rank_main(rank):
        mesh, events, scatter = two_shards(), [], Exchange.scatter
        # With several micro-batches a round, the data may choose which module gets a gradient.
        jobs = [
            make(one_of_two, m, reshards=False, micro_batches_per_round=2) for m in (mesh, None)
        ]
        sharded = run_loop(jobs[0], jobs[0].run(tmp_path / "sharded", mesh=mesh), 1)
        assert sharded == run_loop(jobs[1], jobs[1].run(tmp_path / "whole"), 1)

        # Modules that are sharded together do not keep their whole gradients until the pass ends.
        def note_backward(module, inputs, output):
            output.register_hook(lambda _: events.append("first layer"))

        job = make(in_turn, mesh, together=True)
        job.model.first.register_forward_hook(note_backward)
        Exchange.scatter = lambda *arguments: (events.append("sent"), scatter(*arguments))
        run_loop(job, job.run(tmp_path / "together", mesh=mesh), 1)
        assert events[:3] == ["sent", "first layer", "sent"]

        # FSDP cannot see a result in a closure, so it takes the inner backward pass for the whole.
        job = make(reentrant_last, mesh)
        job.model.register_forward_hook(lambda *each: lambda: each[-1], prepend=True)
        job.loss_fn = lambda batch: job.model(batch)()
        with pytest.raises(ValueError, match=r"too late .* use_reentrant=False"):
            run_loop(job, job.run(tmp_path / "late", mesh=mesh, summation="pairwise"), 1)

    forked.values(2, rank_main)
