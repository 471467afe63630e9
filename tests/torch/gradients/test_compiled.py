"""`torch.compile`: the same bits with micro-batches of several shapes, or a word of why not."""

import sys
import warnings

import pytest
import torch
from torch import nn

import samerun as sr

import forked
from workloads import Job, linear, plain_loop, run_loop


class AttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 1)

    def forward(self, x):
        return (self.score(x).squeeze(-1).softmax(-1) * x[..., 0]).sum()


def pooling(lengths=(13, 7), **options):
    """Each micro-batch has one of the lengths, as when it is padded to its longest row."""
    warnings.filterwarnings("ignore", module="torch")  # of its own deprecations, while it compiles
    sr.seed_all(0)
    model = AttentionPool()
    rows = [torch.randn(lengths[i // 2 % len(lengths)], 16) for i in range(32)]
    loader = sr.Loader(rows, global_batch_size=4, micro_batch_size=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Job(model, optimizer, loader, torch.compile(model, **options))


@pytest.mark.engines  # Inductor needs a C++ compiler.
@pytest.mark.timeout(900)
def test_inductor_gives_the_same_bits_on_any_ranks_with_two_lengths(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))

    def train(ranks, name, until):
        def rank_main(rank):
            job = pooling()
            return run_loop(job, job.run(tmp_path / name), until)

        return forked.values(ranks, rank_main)[0]

    with forked.start(1, lambda rank: plain_loop(pooling(dynamic=False), 4)) as [plain]:
        expected = plain.wait(timeout_s=700).value  # The first compilation takes the longest.
    assert train(1, "one", 4) == expected
    assert train(2, "resized", 3) + train(1, "resized", 4) == expected


def test_each_shape_is_compiled_apart_but_only_inside_the_run(tmp_path):
    def rank_main(rank):
        are_dynamic = []

        def backend(graph, inputs):
            are_dynamic.append(any(isinstance(each, torch.SymInt) for each in inputs))
            return graph

        job = pooling(range(3, 13), backend=backend)
        run_loop(job, job.run(tmp_path), 5)
        for length in (20, 21):
            job.loss_fn(torch.ones(2, length, 16))
        return are_dynamic

    [are_dynamic] = forked.values(1, rank_main)
    assert are_dynamic[:10] == [False] * 10
    assert are_dynamic[-1]


def test_more_shapes_than_can_be_compiled_are_refused(tmp_path):
    def rank_main(rank):
        job = pooling(range(3, 13), backend="eager")
        run = job.run(tmp_path)
        sys.modules["torch._dynamo"].config.recompile_limit = 2  # By its path, it would be pickled.
        run_loop(job, run, 5)

    for error in forked.errors(2, rank_main):
        assert "recompile_limit of 2" in str(error)
        assert "Pad the batches" in str(error)


def test_dynamic_shapes_are_warned_of(tmp_path):
    def rank_main(rank):
        job = pooling(backend="aot_eager", dynamic=True)
        with pytest.warns(UserWarning, match="torch.compile with dynamic shapes"):
            run_loop(job, job.run(tmp_path), 1)

    forked.values(1, rank_main)


def compile_model(job):
    return {"model": torch.compile(job.model, backend="eager")}


def compile_layer(job):
    job.model[0].compile(backend="eager")
    return {}


def compile_loss(job):
    job.loss_fn = torch.compile(job.loss_fn, backend="aot_eager")
    return {}


@pytest.mark.parametrize("way", [compile_model, compile_layer, compile_loss])
def test_compilation_is_a_condition(tmp_path, way):
    def train(until, way):
        job = linear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run_loop(job, job.run(tmp_path, **way(job)), until)
        return [str(each.message) for each in caught if "samerun" in each.filename]

    def rank_main(rank):
        ways = [lambda job: {}, way, way, lambda job: {}]
        return [train(until, each) for until, each in enumerate(ways, 1)]

    [[first, [second], third, [fourth]]] = forked.values(1, rank_main)
    assert first == third == []
    assert "compiled was False and is True" in second
    assert "compiled was True and is False" in fourth


@pytest.mark.slow
def test_a_compiled_optimizer_step_is_compiled_once(tmp_path):
    def rank_main(rank):
        warnings.filterwarnings("ignore", module="torch")
        job, graphs = linear(), []
        step = torch.compile(job.optimizer.step, backend=lambda g, _: graphs.append(g) or g)
        job.update = lambda _: (step(), job.optimizer.zero_grad())
        run = job.run(tmp_path)
        run_loop(job, run, 2)
        early = len(graphs)
        run_loop(job, run, 6)
        return early, len(graphs)

    [(early, late)] = forked.values(1, rank_main)
    assert 0 < early == late


@pytest.mark.slow
def test_a_python_number_that_changes_is_warned_of_and_stops_being_compiled_in(tmp_path):
    def rank_main(rank):
        graphs, job = [], pooling([7])
        scaled = torch.compile(
            lambda x, n: job.model(x) * n, backend=lambda graph, _: graphs.append(graph) or graph
        )
        job.before = lambda step: setattr(job, "loss_fn", lambda x: scaled(x, step.number + 2))
        with pytest.warns(UserWarning, match="Python number that changes.*as tensors"):
            return len(run_loop(job, job.run(tmp_path), 70)), len(graphs)

    assert forked.values(1, rank_main) == [(70, 18)]


@pytest.mark.slow
def test_a_few_shapes_that_the_loss_makes_keep_their_own_kernels(tmp_path):
    def rank_main(rank):
        graphs, job = [], pooling([12])
        model = torch.compile(job.model, backend=lambda graph, _: graphs.append(graph) or graph)
        job.before = lambda step: setattr(
            job, "loss_fn", lambda x: model(x[:, : 2 + step.number % 10])
        )
        return len(run_loop(job, job.run(tmp_path), 30)), len(graphs)

    assert forked.values(1, rank_main) == [(30, 10)]
