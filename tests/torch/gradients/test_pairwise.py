"""`summation="pairwise"`: the bits of its plain loop on any ranks, for about DDP's traffic."""

import json
import math
import os
import shutil
import signal
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import samerun as sr
from samerun._order.schedule import Dealing
from samerun.torch import init, predict
from samerun.torch._comm import transfer
from samerun.torch._gradients import buckets

import forked
from harness import TESTS
from workloads import Job, journal, linear, loader_of, pairwise_loop, plain_loop, run_loop, weights

CAP = "SAMERUN_SUM_MEMORY"


def awkward(**options):
    """Steps of 13, 21, 8 and 3 micro-batches. Gradients are absent, -0.0, shared or narrow."""
    sr.seed_all(0)
    names = "always", "often", "rare", "never", "zero", "twin", "other_twin"
    model = nn.ParameterDict({name: torch.randn(6, 4) for name in names})
    model["narrow"], model["complex"] = torch.randn(6, 4).bfloat16(), torch.randn(4) * (1 + 2j)
    model["transposed"] = torch.randn(4, 6).t()
    model["complex_zero"] = torch.zeros(5, dtype=torch.complex64)
    zeros = torch.tensor([[-0.0, 1], [-1, -0.0], [-0.0, -0.0], [0, -0.0], [-0.0, -1]])
    rows = np.random.RandomState(0).randn(45, 5).astype(np.float32)
    rows[:, 4] = np.arange(45)

    def loss_fn(batch):
        x, key = batch[0, :4] * torch.rand(()), int(batch[0, 4])
        used = [model[name] for name in ("always", "narrow", "complex", "transposed")]
        used += [model["often"]] * (key % 2) + [model["rare"]] * (key % 7 == 3)
        used += [model["twin"].view(3, 2, 4) + model["other_twin"].view(3, 2, 4)] * (key % 5 > 0)
        total = sum((each * x).abs().square().sum() for each in used)
        if key % 11 == 2:
            total = total + (torch.view_as_real(model["complex_zero"]) * zeros).sum()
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


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 7, 8])
def test_blocks_are_subtrees_that_balance_the_ranks_in_few_rounds(ranks):
    for count in range(1, 140):
        for largest in (1, 4, 1 << 30):
            rounds = Dealing(largest, is_pairwise=True).rounds(count, ranks)
            blocks = [(each.block(rank), each.width) for each in rounds for rank in range(ranks)]
            assert [index for block, _ in blocks for index in block] == list(range(count))
            for block, width in blocks:
                assert width.bit_count() == 1
                assert width <= largest
                assert not block or block.start % width == 0
                assert len(block) in (0, width) or block.stop == count
            assert sum(each.passes for each in rounds) == math.ceil(count / ranks)
        assert len(rounds) <= math.log2(max(1, count / ranks)) + 1


@pytest.mark.parametrize("ranks", [2, 127, 128, 1024])
def test_buckets_grow_with_the_ranks_so_that_messages_do_not_shrink(ranks):
    parameters = [torch.empty(512, 512, device="meta") for _ in range(1024)]
    groups = buckets.fill_buckets(parameters, ranks, small=0)
    sizes = {sum(each.nbytes for each in group.values()) for group in groups}
    assert sizes == {{128: 16, 1024: 128}.get(ranks, 8) << 20}


def counting_bytes():
    """Return a list that gets the size of every large message that this rank sends."""
    sizes, start = [], transfer.Transfer.__init__

    def counted(self, group, sends, receives):
        sends = list(sends)
        sizes.extend(tensor.nbytes for peer, tensor in sends if peer != group.rank())
        start(self, group, sends, receives)

    def counted_collective(incoming, outgoing, received, sent, *rest, **options):
        if outgoing.is_floating_point():  # The small messages are bytes.
            sizes.append((sum(sent) - sent[dist.get_rank()]) * outgoing.itemsize)
        return all_to_all(incoming, outgoing, received, sent, *rest, **options)

    all_to_all, dist.all_to_all_single = dist.all_to_all_single, counted_collective
    transfer.Transfer.__init__ = counted
    return sizes


@pytest.mark.parametrize("ranks", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_the_traffic_is_ddps_for_a_power_of_two_and_grows_as_the_cap_falls(tmp_path, ranks):
    shares, elements = [1, 2, 3, 4, 7, 12, 16], 128 * ranks
    ddp = 2 * (ranks - 1) / ranks * 4 * elements

    def rank_main(rank):
        sent, ratios = counting_bytes(), []
        # Only the last rank has the cap, which fits no more copies of the gradient, or one.
        for number, cap in enumerate(["", "0", str(4 * elements)]):
            os.environ[CAP] = cap if rank == ranks - 1 else ""
            model = nn.Linear(elements, 1, bias=False)
            sizes = dict(enumerate(share * ranks for share in (shares[-1:] if cap else shares)))
            rows = torch.ones(sum(sizes.values()), elements)
            loader = loader_of(rows, global_batch_size=sizes, micro_batch_size=1)
            job = Job(model, torch.optim.SGD(model.parameters()), loader, None)
            run = job.run(tmp_path / str(number), summation="pairwise")
            for step in loader.steps():
                sent.clear()
                run.backward(step, lambda x, model=model: model(x).sum())
                ratios.append(sum(sent) / ddp)
        return ratios

    expected = [1, 1, 1.5, 1, 2, 1.5, 1, (8 + 1) / 2, (4 + 1) / 2]
    assert forked.values(ranks, rank_main) == [pytest.approx(expected)] * ranks


@pytest.mark.parametrize(("ranks", "expected"), [(1, [4, 4, 4]), (2, [3, 0, 1])])
def test_a_rank_keeps_no_more_partial_sums_than_the_cap_and_the_tree_allow(
    tmp_path, ranks, expected
):
    def most_copies(cap):
        os.environ[CAP], model, storages, alive = cap, nn.Linear(100, 1, bias=False), [], []
        model.weight.register_hook(lambda g: storages.append(weakref.ref(g.untyped_storage())))

        def loss_fn(x):
            alive.append(len({id(each()) for each in storages if each() is not None}))
            return (model.weight * x).sum()

        loader = loader_of(torch.ones(64, 100), global_batch_size=16 * ranks, micro_batch_size=1)
        job = Job(model, torch.optim.SGD(model.parameters()), loader, loss_fn)
        job.run(tmp_path / f"cap{cap}", summation="pairwise").backward(loader.step(0), loss_fn)
        return max(alive)

    def rank_main(rank):
        return [most_copies(cap) for cap in ("", "399", "400")]

    assert forked.values(ranks, rank_main) == [expected] * ranks


@pytest.mark.slow
def test_a_kill_a_resize_and_a_sharded_optimizer_keep_the_bits(tmp_path):
    def leg(ranks, dies_at=None, **options):
        def rank_main(rank):
            job = awkward(workers=1, lengths=np.arange(45) % 4)
            run = job.run(tmp_path, summation="pairwise", checkpoint_every=2, **options)
            kill = lambda step: step.number == dies_at and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
            return run_loop(job, run, 9, after=kill)[-1]

        return forked.endings(ranks, rank_main)

    assert -signal.SIGKILL in [each.code for each in leg(5, dies_at=4)]
    assert any((tmp_path / "checkpoints").glob("step-*"))
    expected = pairwise_loop(awkward(lengths=np.arange(45) % 4), 9)[-1]
    assert [each.value for each in leg(2, shard_optimizer=True)] == [expected] * 2


def on_damaged_file(path):
    job = linear()
    data = sr.read(path).map(lambda row: np.array(row["x"], np.float32))
    options = {"on_error": "skip", "max_skipped_share": 1, "shuffle": False}
    job.loader = loader_of(data, global_batch_size=13, micro_batch_size=1, **options)
    return job


def test_skipped_rows_a_failing_loss_and_other_uses_of_the_loader(tmp_path):
    rows = np.random.RandomState(0).randn(26, 5).tolist()
    lines = ["{oops" if n in (2, 3, 4, 9, 25) else json.dumps({"x": x}) for n, x in enumerate(rows)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))

    def rank_main(rank):
        job, calls = on_damaged_file(path), []
        run = job.run(tmp_path / f"of {sr.World.detect().world_size}", summation="pairwise")

        def fails(batch):
            calls.append(None)
            return job.loss_fn(batch) if rank or len(calls) < 3 else 1 / 0

        with pytest.raises(Exception, match="division by zero"):
            run.backward(job.loader.step(1), fails)
        trace = run_loop(job, run, 2)
        firsts = predict(job.model, job.loader, lambda batch: batch[:, 0]).tolist()
        return trace, firsts, run.evaluate(job.loader, lambda batch: {"rows": len(batch)})

    firsts = [float(np.float32(x[0])) for x, line in zip(rows, lines, strict=True) if "x" in line]
    expected = pairwise_loop(on_damaged_file(path), 2), firsts, {"rows": 21}
    for ranks in (1, 3):
        assert forked.values(ranks, rank_main) == [expected] * ranks


@pytest.mark.slow
def test_tensor_parallel_has_one_result_on_any_data_parallel_ranks(tmp_path):
    def trace(dp):
        def rank_main(rank):
            init()
            job = linear(width=4, micro_batch_size=1)
            mesh = init_device_mesh("cpu", (dp, 2), mesh_dim_names=("dp", "tp"))
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(job.model, mesh["tp"], plan)
            job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.05)
            return run_loop(job, job.run(tmp_path / str(dp), mesh=mesh, summation="pairwise"), 3)

        return forked.values(2 * dp, rank_main)

    one = trace(1)
    assert trace(2) == one * 2


def test_ranks_that_disagree_and_steps_of_another_dealing_are_refused(tmp_path):
    def rank_main(rank):
        with pytest.raises(ValueError, match="summation is ordered on rank 0 and pairwise on"):
            linear().run(tmp_path / "a", summation=("ordered", "pairwise")[rank])
        os.environ[CAP] = "lots" * rank
        with pytest.raises(Exception, match=f"{CAP}='lots' is not a size"):
            linear().run(tmp_path / "a", summation="pairwise")
        del os.environ[CAP]
        job = linear()
        early, ordered = job.loader.step(0), job.run(tmp_path / "ordered")
        pairwise = job.run(tmp_path / "pairwise", summation="pairwise")
        for run, step in [(pairwise, early), (ordered, job.loader.step(0))]:
            with pytest.raises(ValueError, match=r"take the step after Run.*share no loader"):
                run.backward(step, job.loss_fn)
        return run_loop(job, ordered, 2)  # Its own loop takes the loader back.

    assert forked.values(2, rank_main) == [plain_loop(linear(), 2)] * 2
    with pytest.raises(ValueError, match=r"summation='tree'.*'ordered' or 'pairwise'"):
        linear().run(tmp_path, summation="tree")
    with pytest.raises(ValueError, match="Leave out micro_batches_per_round"):
        linear(micro_batches_per_round=2).run(tmp_path, summation="pairwise")


def test_the_summation_is_a_recorded_condition(tmp_path):
    def train(folder, until, **options):
        job = linear()
        run_loop(job, job.run(tmp_path / folder, **options), until)
        path = tmp_path / folder / f"checkpoints/step-{until:08}/manifest.json"
        return json.loads(path.read_text())["version"]

    assert train("a", 1, summation="pairwise") == 3  # So that earlier releases refuse it.
    assert journal(tmp_path / "a")[0]["conditions"]["summation"] == "pairwise"
    with pytest.warns(UserWarning, match="summation was pairwise and is ordered"):
        assert train("b", 2, start_from=tmp_path / "a") == 1
    with pytest.warns(UserWarning, match="summation was ordered and is pairwise"):
        train("b", 3, summation="pairwise")


def test_a_released_checkpoint_of_a_pairwise_run_opens(tmp_path):
    shutil.copytree(TESTS / "golden/checkpoint-v3/run", tmp_path, dirs_exist_ok=True)
    job = linear()
    with pytest.warns(UserWarning, match="summation was pairwise and is ordered"):
        run = job.run(tmp_path)
    assert weights(job.model) == json.loads(
        (TESTS / "golden/checkpoint-v3/weights.json").read_text()
    )
    assert [step.number for step in run.steps(3)] == [2]
