"""Hybrid sharding, and the pairwise sum under FSDP2, against the unsharded plain loops."""

import functools
import math
import os
import socket
import struct
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import samerun as sr
from samerun.torch import init, predict, world

import forked
from workloads import Job, bits, gradients, journal, loader_of, plain_loop, run_loop, tree, weights

CAP, NAMES = "SAMERUN_SUM_MEMORY", ("replicate", "shard")
SUMMATIONS = "ordered", "pairwise"


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(6, hidden), nn.Linear(hidden, 6)
        self.rare = nn.Parameter(torch.ones(1))

    def forward(self, x, is_rare=False):
        x = self.down(nn.functional.dropout(self.up(x).relu(), 0.2, self.training))
        return x * self.rare if is_rare else x + 0


class Net(nn.Module):
    """Its parameters are tied, frozen, unused, outside FSDP, or smaller than the ranks.

    One block runs twice, and the data decide in which call it uses a parameter, if in any.
    """

    def __init__(self, hidden):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.once, self.twice = Block(hidden), Block(10)
        self.outside = nn.Parameter(torch.ones(6))
        self.once.down.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.once(self.embed(tokens))
        x = self.twice(self.twice(x, tokens[0, 0] < 4), tokens[0, 0] > 6)
        return self.head(x * self.outside.to(x.dtype)) + 0


def mesh_of(shape, names=NAMES):
    init()
    warnings.filterwarnings("ignore", "DTensor random operators")
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def make(mesh=None, tp=None, *, hidden=10, policy=None, dtype=torch.float32, **options):
    """Steps have 13, 13 and 2 micro-batches."""
    sr.seed_all(0)
    model, data = Net(hidden).to(dtype), torch.randint(11, (55, 5))
    if tp:
        parallelize_module(model.once, tp, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in (model.once, model.twice, model) if mesh else ():
        fully_shard(module, mesh=mesh, ignored_params={model.outside}, **(policy or {}))

    def loss_fn(batch):
        logits, targets = model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten()
        return nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return Job(model, optimizer, loader_of(data, **{"global_batch_size": 26, **options}), loss_fn)


def by_definition(until, summation="ordered", **options):
    is_pairwise = summation == "pairwise"
    return forked.values(1, lambda _: plain_loop(make(**options), until, "cpu", is_pairwise))[0]


def leg(folder, until, mesh, *, run=None, **options):
    job = make(mesh, **options)
    return run_loop(job, job.run(folder, mesh=mesh, **(run or {})), until)


def agreed(by_rank):
    assert by_rank == by_rank[:1] * len(by_rank)
    return by_rank[0]


def test_two_replicas_of_two_shards_have_the_plain_loops_bits(tmp_path):
    """The large block's shards travel one by one to be clipped, and the others packed."""

    def rank_main(rank):
        mesh, traces = mesh_of((2, 2)), {}
        assert world(mesh) == sr.World(rank, 4)
        for summation in SUMMATIONS:
            job = make(mesh, hidden=5501, global_batch_size=14)
            if rank > 1:  # A new run starts from the first replica's weights.
                nn.init.zeros_(job.model.head.bias)
            run = job.run(tmp_path / summation, mesh=mesh, summation=summation)
            traces[summation] = run_loop(job, run, 1)
        return traces

    options = {"hidden": 5501, "global_batch_size": 14}
    expected = {each: by_definition(1, each, **options) for each in SUMMATIONS}
    assert agreed(forked.values(4, rank_main)) == expected
    assert expected["ordered"] != expected["pairwise"]


@pytest.mark.slow
def test_a_run_moves_between_meshes_caps_and_layouts_with_either_sum(tmp_path):
    def legs(plan):
        traces = {each: [] for each in SUMMATIONS}
        for until, shape, names, cap in plan:
            mesh, os.environ[CAP] = shape and mesh_of(shape, names), cap
            for each in SUMMATIONS:
                options = {"summation": each, "shard_optimizer": not shape}
                traces[each] += leg(tmp_path / each, until, mesh, run=options)
        return traces

    on_six = [
        (1, (2, 3), NAMES, "0"),
        (3, (2, 3), ("dp_replicate", "dp_shard"), "1GB"),
        (4, (3, 2), ("ddp", "fsdp"), "0"),
        (6, (3, 2), ("hosts", "devices"), "1GB"),
    ]
    on_three = [
        (7, None, None, "0"),
        (9, (3, 1), ("dp", "fsdp"), "1GB"),
        (10, (1, 3), NAMES, "0"),
        (11, (3,), ("fsdp",), "1GB"),
    ]
    plans = (6, on_six), (3, on_three), (1, [(13, (1, 1), NAMES, "1GB")])
    parts = [agreed(forked.values(ranks, lambda _, plan=plan: legs(plan))) for ranks, plan in plans]
    for each in SUMMATIONS:
        assert [step for part in parts for step in part[each]] == by_definition(13, each)


@pytest.mark.slow
def test_what_a_hybrid_run_writes_and_returns_is_what_a_plain_one_does(tmp_path):
    def rank_main(rank, shape=None):
        mesh, folder = shape and mesh_of(shape), tmp_path / ("hybrid" if shape else "plain")
        job = make(mesh, hidden=5501, micro_batches_per_round=2)
        run = job.run(folder, mesh=mesh)
        trace = run_loop(job, run, 2)
        rows = loader_of(torch.arange(45).view(9, 5) % 11, global_batch_size=8)
        totals = run.evaluate(rows, lambda b: {"loss": job.loss_fn(b)[0], "rows": len(b)})
        run.export()
        model, step = job.model, next(iter(job.loader.steps(3)))
        run.backward(step, model, global_loss=lambda x: (x * model.head.bias).logsumexp(0).sum())
        trace.append(gradients(model))
        results = trace, run.digest(), totals, bits(predict(job.model, rows, job.model))
        if shape:
            job.before = lambda step: job.model.head.bias.detach().to_local().add_(rank // 2)
            with pytest.raises(RuntimeError, match=r"drifted.*head\.bias .* rank 2 than on rank 0"):
                run_loop(job, job.run(tmp_path / "drifting", mesh=mesh), 4)
            with pytest.warns(UserWarning, match=r"different models .* head\.bias"):
                predict(job.model, rows, job.model)
        return results

    def written(folder):
        lines = [line for line in journal(folder) if "step" in line]
        steps = [{k: v for k, v in x.items() if k not in ("time", "world_size")} for x in lines]
        return steps, {n: bits(t) for n, t in load_file(folder / "model.safetensors").items()}

    hybrid = agreed(forked.values(4, lambda rank: rank_main(rank, (2, 2))))
    assert [hybrid] == forked.values(1, rank_main)
    assert written(tmp_path / "hybrid") == written(tmp_path / "plain")
    files = (tmp_path / "hybrid/checkpoints").glob("*/*.distcp")
    assert sorted(f.name[:3] for f in files if f.stat().st_size) == ["__0", "__1"]


def in_mixed_precision(summation, stored, computed):
    """Return the first step's gradients: computed in one dtype, and added in the other."""
    job, terms, count = make(dtype=stored), {}, 0
    for parameter in job.model.parameters():
        if parameter is not job.model.outside:
            parameter.data = parameter.data.to(computed)
    for micro in next(iter(job.loader.steps(1))).micro_batches:
        sr.seed_all(micro.seed)
        total, n = job.loss_fn(micro.batch)
        total.backward()
        count += n
        for name, p in job.model.named_parameters():
            terms.setdefault(name, []).append(None if p.grad is None else p.grad.to(stored))
        job.model.zero_grad()
    add = tree if summation == "pairwise" else functools.partial(functools.reduce, plus)
    sums = {name: add(each) for name, each in terms.items()}
    return {n: None if s is None else bits(s.mul_(1.0 / count)) for n, s in sums.items()}


def plus(left, right):
    return tree([left, right])


@pytest.mark.slow
def test_mixed_precision_adds_in_the_parameters_dtype_on_any_mesh_and_in_any_blocks(tmp_path):
    cases = [
        ("ordered", torch.float32, torch.bfloat16),
        ("pairwise", torch.float32, torch.bfloat16),
        ("pairwise", torch.float32, torch.float64),
    ]

    def rank_main(rank):
        found = []
        for shape, cap in ((2, 2), "0"), ((2, 2), "1GB"), ((1, 4), "0"):
            mesh, os.environ[CAP] = mesh_of(shape), cap
            for summation, _, computed in cases:
                policy = {
                    "mp_policy": MixedPrecisionPolicy(computed),
                    "shard_placement_fn": lambda p: Shard(1) if p.shape[1:] == (12,) else None,
                }
                options = {"run": {"summation": summation}, "policy": policy}
                found += leg(tmp_path / str(len(found)), 1, mesh, **options)
        return [step["gradients"] for step in found]

    [expected] = forked.values(1, lambda rank: [in_mixed_precision(*case) for case in cases])
    assert agreed(forked.values(4, rank_main)) == expected * 3


@pytest.mark.slow
def test_with_tensor_parallel_the_bits_ignore_the_other_two_dimensions(tmp_path):
    def rank_main(shape, rank):
        mesh, traces = mesh_of(shape, (*NAMES, "tp")), []
        assert world(mesh) == sr.World(rank // 2, math.prod(shape[:2]))
        for each in SUMMATIONS:
            job = make(mesh[NAMES], mesh["tp"], global_batch_size=14)
            run = job.run(tmp_path / f"{shape}{each}", mesh=mesh, summation=each)
            traces += run_loop(job, run, 2), run.digest(), journal_digests(run, shape, each)
        return traces

    def journal_digests(run, shape, each):
        dist.barrier()
        return [x["gradient"] for x in journal(tmp_path / f"{shape}{each}") if "step" in x]

    few, many = (
        agreed(forked.values(math.prod(shape), lambda rank, shape=shape: rank_main(shape, rank)))
        for shape in ((1, 1, 2), (2, 2, 2))
    )
    assert few == many


@pytest.mark.slow
def test_flattened_dimensions_as_in_torchtitan_have_the_plain_loops_bits(tmp_path):
    def rank_main(rank):
        mesh = mesh_of((2, 2, 1), ("dp_replicate", "dp_shard", "tp"))
        warnings.filterwarnings("ignore", "Slicing a flattened dim")
        mesh["dp_shard"]._flatten("dp_shard_cp")  # noqa: SLF001
        loader_world = world(mesh["dp_replicate", "dp_shard"]._flatten("dp"))  # noqa: SLF001
        policy = {"reshard_after_forward": 2}
        job = make(mesh["dp_replicate", "dp_shard_cp"], policy=policy, world=loader_world)
        return run_loop(job, job.run(tmp_path, mesh=mesh), 1)

    assert agreed(forked.values(4, rank_main)) == by_definition(1)


def test_a_mesh_that_does_not_show_its_data_parallel_dimensions_is_refused(tmp_path):
    def rank_main(rank):
        def refusal(whole, *parts):
            with pytest.raises(ValueError, match="fully_shard") as caught:
                make(*parts).run(tmp_path, mesh=whole)
            return str(caught.value)

        unknown = "cannot tell which are data parallel"
        stages, other = mesh_of((2, 1), ("pp", "dp")), mesh_of((1, 2), ("dp", "model"))
        assert unknown in refusal(stages, stages["dp"])
        assert unknown in refusal(other, other["dp"], other["model"])
        assert unknown in refusal(mesh_of((2, 1), None), stages["dp"])
        assert unknown in refusal(mesh_of((2, 1, 1), ("dp", *NAMES)))
        with pytest.raises(ValueError, match="Pass only the data-parallel one"):
            world(other)
        mesh = mesh_of((2, 1))
        assert "pass both data-parallel dimensions" in refusal(mesh, mesh["replicate"])
        assert "pass both data-parallel dimensions" in refusal(mesh, mesh_of((1, 2)))
        job = make(mesh["shard"])  # Here the names tell.
        return run_loop(job, job.run(tmp_path, mesh=mesh), 1)

    assert agreed(forked.values(2, rank_main)) == by_definition(1)


@pytest.mark.slow
def test_replicas_that_fail_at_different_points_go_on_with_the_same_bits(tmp_path):
    def fail(*_):
        raise ZeroDivisionError

    def fail_later(module, inputs, output):
        output.register_hook(fail)

    def rank_main(rank):
        mesh, found, os.environ[CAP] = mesh_of((2, 1)), [], "0"
        for each in SUMMATIONS:
            job = make(mesh)
            run = job.run(tmp_path / each, mesh=mesh, summation=each)
            for step in run.steps(2):
                # The first replica has started transfers by then, and the second has not.
                failing = job.model.embed.register_forward_hook(fail if rank else fail_later)
                with failing, pytest.raises(ZeroDivisionError):
                    run.backward(step, job.loss_fn)
                run.backward(step, job.loss_fn)
                run.clip_grad_norm(job.max_norm)
                job.update(step)
            found.append(weights(job.model))
        return found

    expected = [by_definition(2, each)[-1]["weights"] for each in SUMMATIONS]
    assert agreed(forked.values(2, rank_main)) == expected


def test_replicas_that_run_their_layers_in_other_orders_are_refused(tmp_path):
    def rank_main(rank):
        mesh = mesh_of((2, 1))
        model = nn.ModuleList(fully_shard(nn.Linear(3, 3), mesh=mesh) for _ in range(2))
        job = Job(model, torch.optim.SGD(model.parameters()), loader_of(torch.ones(4, 3)), None)
        run = job.run(tmp_path, mesh=mesh)
        run.backward(next(run.steps(1)), lambda x: model[rank](model[1 - rank](x)).mean())

    assert all("or in another order" in str(error) for error in forked.errors(2, rank_main))


@pytest.mark.slow
def test_a_failure_on_one_rank_reaches_every_replica(tmp_path):
    def rank_main(rank):
        job = make(mesh := mesh_of((3, 2)))
        run = job.run(tmp_path, mesh=mesh)
        run.backward(next(run.steps(1)), lambda b: (1 // (3 - rank), job.loss_fn(b))[1])

    errors = forked.errors(6, rank_main)
    assert isinstance(errors.pop(3), ZeroDivisionError)
    assert all("Rank 3 failed in Run.backward of step 0. ZeroDiv" in str(e) for e in errors)


def bytes_between_replicas(shards):
    """Return what all ranks have received from other replicas so far, as the kernel counts it."""
    dist.barrier()
    received = {}
    for each in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(each.fd)) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        received[each.laddr, each.raddr] = struct.unpack_from("Q", info, 128)[0]
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, received)
    replica = {ends: rank // shards for rank, theirs in enumerate(by_rank) for ends in theirs}
    counts = {ends: count for theirs in by_rank for ends, count in theirs.items()}
    return sum(
        n for ends, n in counts.items() if replica.get(ends[::-1], replica[ends]) != replica[ends]
    )


@pytest.mark.slow
def test_replicas_send_each_other_only_sums_and_nothing_to_clip(tmp_path):
    def rank_main(rank):
        mesh, found = mesh_of((3, 2)), []
        for summation, rounds, cap in [
            ("ordered", 1, "0"),
            ("ordered", 2, "0"),
            ("pairwise", 2, "0"),
            ("pairwise", 2, "1GB"),
        ]:
            os.environ[CAP] = cap
            sr.seed_all(0)
            model = fully_shard(nn.Linear(1000, 2000), mesh=mesh)
            loader = loader_of(torch.randn(24, 1000), global_batch_size=12 * rounds)
            job = Job(model, torch.optim.SGD(model.parameters()), loader, None)
            run = job.run(tmp_path / str(len(found)), mesh=mesh, summation=summation)
            step, before = next(iter(loader.steps(1))), bytes_between_replicas(2)
            run.backward(step, lambda batch, model=model: model(batch).square().mean())
            run.clip_grad_norm(1.0)
            found.append(round((bytes_between_replicas(2) - before) / 8_008_000, 1))
        return found

    assert agreed(forked.values(6, rank_main)) == [4, 7, 6, 4]  # An all-reduce sends 4.
