"""FSDP2, tensor parallel and ZeRO-1, against the plain loop and against each other."""

import copy
import errno
import functools
import gc
import itertools
import json
import math
import os
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import samerun as sr
from samerun._compat import TORCH
from samerun.torch import init
from samerun.torch._checkpoints import format as checkpoint_format

import forked
from workloads import (
    Job,
    add_gradients,
    bits,
    checkpoints,
    gradients,
    journal,
    loader_of,
    plain_loop,
    run_loop,
    take_gradients,
    weights,
)

STEPS = 7
MUON = getattr(torch.optim, "Muon", None)  # from 2.9 on


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x):
        return x + nn.functional.dropout(
            self.down(self.up(self.norm(x)).relu()), 0.2, self.training
        )


class Net(nn.Module):
    """Its parameters are tied, frozen, unused, sometimes used, or smaller than the ranks."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList([Block(), Block()])
        self.rare, self.unused = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2, 3, 2))
        self.blocks[0].norm.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.rare if tokens[0, 0] < 2 else x) + 0


def make(dp=None, tp=None, *, fsdp=True, optimizer=torch.optim.AdamW, policy=None, **options):
    """Return a job and its mesh. Steps have 7, 7 and 1 micro-batches; the third keeps its sums."""
    sr.seed_all(0)
    model, mesh, data = Net(), None, torch.randint(11, (29, 5))
    if sizes := {name: size for name, size in (("dp", dp), ("tp", tp)) if size}:
        init()
        warnings.filterwarnings("ignore", "DTensor random operators")
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if tp:
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], plan)
    if dp and fsdp:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["dp"], **(policy or {}))
    built = optimizer([p for p in model.parameters() if p.ndim == 2 or optimizer != MUON], lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(built, 2, 0.7)

    def loss_fn(batch):
        logits = model(batch[:, :-1]).flatten(0, 1).float()
        targets = batch[:, 1:].flatten()
        return nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets)

    job = Job(model, built, loader_of(data, **options), loss_fn, {"scheduler": scheduler})
    job.zero_grad = lambda step: step.number == 2 or built.zero_grad()
    return job, mesh


def train(folder, until, ranks, *sizes, run=None, **options):
    """Return each step's record as `plain_loop` does, and what the run says at the end."""

    def rank_main(rank):
        job, mesh = make(*sizes, **options)
        made = job.run(folder, mesh=mesh, **(run or {}))
        trace = run_loop(job, made, until)
        rows = loader_of(torch.arange(45).view(9, 5) % 11, global_batch_size=8)
        totals = made.evaluate(rows, lambda b: {"loss": job.loss_fn(b)[0], "rows": len(b)})
        made.export()
        return trace, made.digest(), totals

    first, *others = forked.values(ranks, rank_main)
    assert others == [first] * len(others)
    return first


def steps_of(folder):
    lines = [line for line in journal(folder) if "step" in line]
    return [{k: v for k, v in line.items() if k not in ("time", "world_size")} for line in lines]


def test_fsdp_has_the_plain_loops_bits_and_its_checkpoints_move_between_layouts(tmp_path):
    [expected] = forked.values(1, lambda rank: plain_loop(make()[0], STEPS))
    _, *ending = train(tmp_path / "plain", STEPS, 1)
    moved, zero = tmp_path / "moved", {"shard_optimizer": True}
    trace = train(moved, 3, 3, 3)[0] + train(moved, 4, 2, run=zero)[0] + train(moved, 5, 1, 1)[0]
    trace += train(moved, 6, 1)[0]
    last, *moved_ending = train(moved, STEPS, 2, 2)
    assert trace + last == expected
    assert (moved_ending, steps_of(moved)) == (ending, steps_of(tmp_path / "plain"))
    exported = [load_file(f / "model.safetensors") for f in (moved, tmp_path / "plain")]
    assert len({tuple((n, bits(t)) for n, t in each.items()) for each in exported}) == 1
    state = {"model": Net().state_dict()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=moved / "checkpoints" / checkpoints(moved)[-1])
    assert bits(state["model"]["embed.weight"]) == expected[-1]["weights"]["embed.weight"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        {"reshard_after_forward": False},
        {"shard_placement_fn": lambda p: Shard(1) if p.shape[1:] == (6,) else None},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    ],
    ids=lambda policy: next(iter(policy)),
)
def test_fsdps_options_keep_the_bits_across_sizes(tmp_path, policy):
    one, two, three = (train(tmp_path / str(n), 4, n, n, policy=policy) for n in (1, 2, 3))
    assert one == two == three


@pytest.mark.parametrize("fsdp", [True, False])
@pytest.mark.slow
def test_tensor_parallel_bits_ignore_the_data_parallel_size(tmp_path, fsdp):
    expected, *ending = train(tmp_path / "one", 5, 2, None, 2)
    head = train(tmp_path / "two", 3, 4, 2, 2, fsdp=fsdp)[0]
    tail, *two_ending = train(tmp_path / "two", 5, 2, 1, 2, fsdp=fsdp)
    assert (head + tail, two_ending) == (expected, ending)
    assert steps_of(tmp_path / "one") == steps_of(tmp_path / "two")
    [error] = forked.errors(1, lambda rank: make()[0].run(tmp_path / "two"))
    assert "tensor_parallel_size was 2 and is 1" in str(error)


def test_sharded_gradients_outlive_garbage_that_refers_to_them(tmp_path):
    def rank_main(rank):
        job, mesh = make(1)
        run, cycle = job.run(tmp_path, mesh=mesh), []
        gc.collect()
        run.backward(next(steps := run.steps(1)), job.loss_fn)
        cycle += [cycle, job.model.head.bias.grad]
        del cycle
        gc.collect()
        steps.close()
        return job.model.head.bias.grad.placements

    assert forked.values(1, rank_main) == [(Shard(0),)]


def test_a_failed_backward_keeps_the_earlier_sharded_gradients_through_a_collection(tmp_path):
    def rank_main(rank):
        job, mesh = make(1)
        run = job.run(tmp_path, mesh=mesh)
        step = next(steps := run.steps(1))
        bias = job.model.head.bias
        bias.grad = torch.ones_like(bias)
        with pytest.raises(ZeroDivisionError):
            run.backward(step, lambda batch: 1 / 0)
        cycle = []
        cycle += [cycle, bias.grad]
        del cycle
        gc.collect()
        steps.close()
        return bias.grad.placements, bias.grad.to_local().unique().tolist()

    assert forked.values(1, rank_main) == [((Shard(0),), [1.0])]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 11)
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        heads = (f(x).unflatten(-1, (-1, 2)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        return self.head(x + self.out(mixed.transpose(1, 2).flatten(2))).flatten(0, 1)


@pytest.mark.slow
def test_sharded_heads_embeddings_and_losses_ignore_the_meshs_size_and_order(tmp_path):
    def leg(folder, until, sizes):
        def rank_main(rank):
            init()
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            sr.seed_all(0)
            model, loader = Attention(), loader_of(torch.randint(11, (17, 5)))
            if mesh["tp"].get_local_rank():  # Of a tensor that peers share, the first's counts.
                nn.init.normal_(model.norm.weight)
            plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
            plan["embed"] = RowwiseParallel(input_layouts=Replicate())
            plan["head"] = ColwiseParallel(use_local_output=False)
            parallelize_module(model, mesh["tp"], plan)
            if "dp" in sizes:
                fully_shard(model, mesh=mesh["dp"])

            def loss_fn(batch):
                logits, targets = model(batch[:, :-1]), batch[:, 1:].flatten()
                return nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets)

            job = Job(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loader, loss_fn)
            run = job.run(tmp_path / folder, mesh=mesh)
            with loss_parallel():
                trace = run_loop(job, run, until)
            if "dp" in sizes:
                drift = mesh["tp"].get_local_rank()
                job.before = lambda step: model.norm.weight.detach().to_local().add_(drift)
                with loss_parallel(), pytest.raises(RuntimeError, match=r"drifted.*norm\.weight"):
                    run_loop(job, run, until + 1)
            return trace

        return forked.values(sizes["tp"] * sizes.get("dp", 1), rank_main)[-1]

    # torch 2.8 takes "tp" only as the last dimension.
    sizes = {"tp": 2, "dp": 2} if TORCH.is_at_least("2.9") else {"dp": 2, "tp": 2}
    resized = leg("two", 2, sizes) + leg("two", 3, {"tp": 2})
    assert resized == leg("one", 3, {"tp": 2})


@pytest.mark.slow
def test_sequence_parallel_norms_are_summed_alike_at_every_size(tmp_path):
    def rank_main(rank):
        dp = int(os.environ["WORLD_SIZE"]) // 2
        sr.seed_all(0)
        init()
        mesh = init_device_mesh("cpu", (dp, 2), mesh_dim_names=("dp", "tp"))
        norm = parallelize_module(nn.LayerNorm(6), mesh["tp"], SequenceParallel())
        optimizer = torch.optim.SGD(norm.parameters(), lr=0.1)
        loader = loader_of(torch.randn(29, 4, 6))
        run = sr.torch.Run(
            tmp_path / str(dp), model=norm, optimizer=optimizer, loader=loader, mesh=mesh
        )
        for step in run.steps(4):
            run.backward(step, lambda x: norm(x.chunk(2, 1)[rank % 2]).full_tensor().exp().mean())
            optimizer.step()
            optimizer.zero_grad()
        return run.digest()

    assert len({*forked.values(2, rank_main), *forked.values(4, rank_main)}) == 1


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adafactor, pytest.param(torch.optim.Adagrad, marks=pytest.mark.slow)]
)
def test_zero1_has_the_plain_loops_bits(tmp_path, optimizer):
    [expected] = forked.values(1, lambda rank: plain_loop(make(optimizer=optimizer)[0], 5))
    options = {"optimizer": optimizer, "run": {"shard_optimizer": True}}
    assert train(tmp_path, 2, 3, **options)[0] + train(tmp_path, 5, 2, **options)[0] == expected


def test_zero1_keeps_each_state_on_one_rank(tmp_path):
    def rank_main(rank):
        job, _ = make()
        run = job.run(tmp_path, shard_optimizer=True)
        for step in run.steps(1):
            run.backward(step, job.loss_fn)
            job.update(step)
        return [n for n, p in job.model.named_parameters() if p in job.optimizer.state]

    for _ in ("new", "resumed"):
        first, second = forked.values(2, rank_main)
        assert set(first).isdisjoint(second)
        assert min(len(first), len(second)) > 3


def in_rounds(job, width, until):
    """The definition of `micro_batches_per_round`. Return the weights at the end."""
    parameters = list(job.model.parameters())
    for step in job.loader.steps(until):
        count, totals, earlier = 0, {}, take_gradients(job.model)
        for first in range(0, len(step.micro_batches), width):
            for micro in step.micro_batches[first : first + width]:
                sr.seed_all(micro.seed)
                total, n = job.loss_fn(micro.batch)
                total.backward()
                count += n
            for p in parameters:
                if p.grad is not None:
                    totals[p], p.grad = totals[p] + p.grad if p in totals else p.grad, None
        for p, total in totals.items():
            p.grad = total.mul_(1.0 / count)
        add_gradients(earlier)
        nn.utils.clip_grad_norm_(parameters, job.max_norm, foreach=False)
        job.update(step)
    return {name: bits(parameter) for name, parameter in job.model.named_parameters()}


@pytest.mark.parametrize("width", [3, 2])
@pytest.mark.slow
def test_several_micro_batches_a_round_have_their_own_plain_loop(tmp_path, width):
    [(expected, other)] = forked.values(
        1, lambda rank: (in_rounds(make()[0], width, STEPS), in_rounds(make()[0], 1, STEPS))
    )
    for until, *layout in [(1, 1), (3, 2), (4, 1, 1), (6, 2, 2), (STEPS, 4)]:
        trace = train(tmp_path, until, *layout, micro_batches_per_round=width)[0]
    assert trace[-1]["weights"] == expected != other
    [error] = forked.errors(1, lambda rank: make()[0].run(tmp_path))
    assert f"micro_batches_per_round was {width} and is 1" in str(error)


class SharedScale(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        scale = max(p.grad.abs().max() for p in group["params"])
        for p in group["params"]:
            p -= group["lr"] * p.grad / scale


def test_what_would_depend_on_the_sharding_is_refused_by_name(tmp_path):
    def rank_main(rank):
        def refusal(*sizes, run=None, **options):
            job, mesh = make(*sizes, **options)
            with pytest.raises(ValueError, match=r"\.") as caught:
                job.run(tmp_path, **{"mesh": mesh, **(run or {})})
            return str(caught.value)

        zero = {"shard_optimizer": True}
        assert "Adafactor (on float32) gives other bits" in refusal(
            2, optimizer=torch.optim.Adafactor
        )
        assert not MUON or "Muon" in refusal(None, 2, optimizer=MUON)
        assert "LBFGS" in refusal(optimizer=torch.optim.LBFGS, run=zero)
        assert "SharedScale" in refusal(optimizer=SharedScale, run=zero)
        job = make()[0]
        job.run(tmp_path / "closure", **zero)
        with pytest.raises(ValueError, match="cannot take a closure"):
            job.optimizer.step(lambda: None)
        assert "leave the option out" in refusal(2, run=zero)
        assert "given no mesh" in refusal(2, run={"mesh": None})
        tp_only = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        assert "Pass mesh['dp'] to fully_shard" in refusal(2, run={"mesh": tp_only})
        unknown = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
        assert "Name them 'dp', 'tp'" in refusal(2, run={"mesh": unknown})
        torch.distributed.barrier()  # The other rank may still be connecting to that mesh.

    forked.values(2, rank_main)


FOREACH = functools.partial(torch.optim.AdamW, foreach=True)  # a GPU's default


@pytest.mark.slow
def test_foreach_kernels_have_the_plain_loops_bits_when_sharded(tmp_path):
    [expected] = forked.values(1, lambda rank: plain_loop(make(optimizer=FOREACH)[0], 5))
    trace = train(tmp_path, 2, 2, 2, optimizer=FOREACH)[0]
    trace += train(tmp_path, 4, 2, optimizer=FOREACH, run={"shard_optimizer": True})[0]
    assert trace + train(tmp_path, 5, 3, 3, optimizer=FOREACH)[0] == expected


def by_mesh(parameters, **options):
    groups = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return FOREACH([{"params": each} for each in groups.values()], **options)


def test_foreach_on_plain_parameters_and_dtensors_is_refused_with_ways_out_that_work(tmp_path):
    def rank_main(rank):
        for optimizer in (FOREACH, functools.partial(torch.optim.AdamW, fused=True)):
            job, mesh = make(None, 2, optimizer=optimizer)
            with pytest.raises(ValueError, match=r"AdamW .* foreach=False .* a group of their own"):
                job.run(tmp_path / "refused", mesh=mesh)
        traces = []
        for optimizer in (functools.partial(torch.optim.AdamW, foreach=False), by_mesh):
            job, mesh = make(None, 2, optimizer=optimizer)
            traces.append(run_loop(job, job.run(tmp_path / str(len(traces)), mesh=mesh), 2))
        return traces

    one_by_one, in_groups = forked.values(2, rank_main)[0]
    assert one_by_one == in_groups
    assert not (tmp_path / "refused").exists()


@pytest.mark.slow
def test_foreach_under_fsdp_and_tensor_parallel_ignores_the_data_parallel_size(tmp_path):
    one, two = (train(tmp_path / str(n), 2, 2 * n, n, 2, optimizer=FOREACH) for n in (1, 2))
    assert one == two


def test_fsdps_own_reduction_settings_are_not_dropped_in_silence(tmp_path):
    def rank_main(rank):
        job, mesh = make(1)
        job.model.set_gradient_divide_factor(8)
        job.model.blocks[0].set_all_reduce_hook(torch.Tensor.zero_)
        expected = r"set_all_reduce_hook\(\) and set_gradient_divide_factor\(\) will have no effect"
        with pytest.warns(UserWarning, match=expected):
            job.run(tmp_path, mesh=mesh)

    forked.values(1, rank_main)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_sharded_run_keeps_its_bits_after_all_ranks_fail_in_mid_pass(tmp_path, where):
    def fail(*_):
        raise ZeroDivisionError

    def fail_later(module, inputs, output):
        output.register_hook(fail)

    def rank_main(rank):
        job, mesh = make(2)
        run = job.run(tmp_path, mesh=mesh)
        for step in run.steps(2):
            hook = fail if where == "forward" else fail_later
            failing = job.model.blocks[1].up.register_forward_hook(hook)
            with failing, pytest.raises(ZeroDivisionError):
                run.backward(step, job.loss_fn)
            run.backward(step, job.loss_fn)
            run.clip_grad_norm(job.max_norm)
            job.update(step)
        return weights(job.model)

    [expected] = forked.values(1, lambda rank: plain_loop(make()[0], 2)[-1]["weights"])
    assert forked.values(2, rank_main) == [expected] * 2


@pytest.mark.slow
def test_a_failure_inside_a_sharded_model_reaches_every_rank(tmp_path):
    def rank_main(rank):
        job, mesh = make(2)
        run = job.run(tmp_path, mesh=mesh)
        step = next(iter(job.loader.steps(1)))
        with pytest.raises(ZeroDivisionError):  # When all fail alike, the run goes on.
            run.backward(step, lambda batch: job.loss_fn(batch)[0] / (1 // 0))
        shard = job.model.blocks[1].up.weight
        with pytest.raises(ValueError, match=r"'blocks\.1\.up\.weight' .* outside its module"):
            run.backward(step, lambda batch: job.loss_fn(batch)[0] + shard.to_local().sum())
        run.backward(step, job.loss_fn)
        run.backward(step, lambda batch: (1 // (1 - rank), job.loss_fn(batch))[1])

    first, second = forked.errors(2, rank_main)
    assert "Rank 1 failed in Run.backward of step 0. ZeroDivisionError" in str(first)
    assert isinstance(second, ZeroDivisionError)


@pytest.mark.parametrize("sizes", [(), pytest.param((2,), marks=pytest.mark.slow)])
def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, sizes):
    """The writer is held until two more steps have changed the weights. Then the run is killed."""

    def rank_main(rank):
        job, mesh = make(*sizes)
        go_on, write = threading.Event(), checkpoint_format.write_pieces
        checkpoint_format.write_pieces = lambda *arguments: go_on.wait() and write(*arguments)
        run = job.run(tmp_path, mesh=mesh, checkpoint_every=3)
        for step in run.steps(STEPS):
            run.backward(step, job.loss_fn)
            run.clip_grad_norm(job.max_norm)
            job.update(step)
            if step.number == 4:
                assert not (tmp_path / "checkpoints/step-00000003").exists()
                torch.distributed.barrier()
                go_on.set()
                while not (tmp_path / "checkpoints/step-00000003").exists():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

    assert [each.code for each in forked.endings(2, rank_main)] == [-signal.SIGKILL] * 2
    [expected] = forked.values(1, lambda rank: plain_loop(make()[0], STEPS))
    assert train(tmp_path, STEPS, 1)[0] == expected[3:]


def test_a_failure_between_evaluates_passes_is_named_on_every_rank(tmp_path):
    def rank_main(rank):
        job, mesh = make(2)
        run = job.run(tmp_path, mesh=mesh)
        one_row = loader_of(torch.ones(1, 5, dtype=torch.long), micro_batch_size=None)
        assert run.evaluate(one_row, lambda b: {"rows": len(job.model(b))}) == {"rows": 1}
        rows = loader_of(torch.ones(8, 5, dtype=torch.long), global_batch_size=4)
        run.evaluate(rows, lambda batch: {"loss": job.loss_fn(batch)[0], "n": 1 // (1 - rank)})

    first, second = forked.errors(2, rank_main)
    assert "Rank 1 failed in Run.evaluate. ZeroDivisionError" in str(first)
    assert isinstance(second, ZeroDivisionError)


@pytest.mark.slow
def test_skipped_rows_keep_the_plain_loops_bits_under_fsdp(tmp_path):
    lines = [json.dumps({"x": [n % 11, n % 7, n % 5]}) if n % 8 > 4 else "{" for n in range(29)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines[5:]))

    def trace(ranks):
        job, mesh = make(ranks)
        options = {"on_error": "skip", "max_skipped_share": 1, "shuffle": False}
        job.loader, loss_fn = loader_of(sr.read(path), **options), job.loss_fn
        job.loss_fn = lambda batch: loss_fn(torch.as_tensor(batch["x"]))
        return (
            run_loop(job, job.run(tmp_path / "run", mesh=mesh), 3) if mesh else plain_loop(job, 3)
        )

    assert forked.values(3, lambda rank: trace(3)) == forked.values(1, lambda rank: trace(0)) * 3


@pytest.mark.slow
def test_a_sharded_run_outlives_what_happens_to_its_checkpoints(tmp_path):
    def until_it_stops(after=lambda rank, step: None, write=None):
        def rank_main(rank):
            job, mesh = make(2)
            if write and rank:
                checkpoint_format.write_pieces = write
            run = job.run(tmp_path, mesh=mesh, checkpoint_every=2)
            run_loop(job, run, STEPS, lambda step: after(rank, step))

        return forked.endings(2, rank_main)

    def terminate(rank, step):
        if (rank, step.number) == (1, 2):
            os.kill(os.getpid(), signal.SIGTERM)

    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert [each.code for each in until_it_stops(terminate)] == [143, 143]
    for each in until_it_stops(write=fill_up):
        assert isinstance(each.error, OSError)
        assert "No space left" in str(each.error)
    survivor, _ = until_it_stops(write=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert "lost contact" in str(survivor.error)
    assert checkpoints(tmp_path) == ["step-00000002", "step-00000003"]
    shard = tmp_path / "checkpoints/step-00000003/__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[::-1])

    def resume(rank):
        job, _ = make()
        with pytest.warns(UserWarning, match="__1_0.distcp does not match"):
            run = job.run(tmp_path)
        return run_loop(job, run, STEPS) == plain_loop(make()[0], STEPS)[2:]

    assert forked.values(1, resume) == [True]


def test_a_script_that_ends_with_its_loop_open_finishes_the_checkpoint(tmp_path):
    def rank_main(rank):
        job, write = make()[0], checkpoint_format.write_pieces
        checkpoint_format.write_pieces = lambda *args: (
            threading.main_thread().join() or write(*args)
        )
        sr.held_by_a_progress_bar = steps = job.run(tmp_path, checkpoint_every=1).steps(STEPS)
        next(steps), next(steps)

    forked.values(1, rank_main)
    assert checkpoints(tmp_path) == ["step-00000001"]


def test_clipping_in_inference_mode_leaves_later_clipping_as_it_was(tmp_path):
    def rank_main(rank):
        sr.seed_all(0)
        plain, mesh = nn.Linear(7, 5), make(2)[1]
        model = fully_shard(copy.deepcopy(plain), mesh=mesh)
        job = Job(model, torch.optim.SGD(model.parameters(), 0.5), loader_of(torch.ones(14)), None)
        run = job.run(tmp_path, mesh=mesh)
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.grad = parameter.detach().clone()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 100, foreach=False).item()
        with torch.inference_mode():
            assert run.clip_grad_norm(100) == norm
        assert run.clip_grad_norm(100) == norm

    forked.values(2, rank_main)


def test_clipping_has_torchs_bits_at_the_limit_and_beyond_all_numbers(tmp_path):
    def clipped(model, clip, first, max_norm):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        values = model.bias.grad
        if torch.distributed.get_rank() == 0 or not isinstance(values, DTensor):
            (values.to_local() if isinstance(values, DTensor) else values)[0] = first
        norm = repr(float(clip(max_norm)))
        for parameter in model.parameters():  # A kernel's last few NaNs have other payloads.
            parameter.grad.nan_to_num_(7, math.inf, -math.inf)
        return norm, gradients(model)

    def compare(mesh, dtype):
        sr.seed_all(0)
        plain = nn.Linear(7, 5).to(dtype)
        model = fully_shard(copy.deepcopy(plain), mesh=mesh)
        job = Job(model, torch.optim.SGD(model.parameters(), 0.5), loader_of(torch.ones(14)), None)
        ours = job.run(tmp_path / str(dtype), mesh=mesh).clip_grad_norm
        theirs = functools.partial(
            nn.utils.clip_grad_norm_, list(plain.parameters()), foreach=False
        )
        norm, eps = float(clipped(plain, theirs, -0.0, 1)[0]), torch.finfo(dtype).eps
        near = [(-0.0, (norm + 1e-6) * (1 + n * eps / 2)) for n in range(-2, 3)]
        for case in (*near, *itertools.product([1, math.inf, math.nan], [10**30, math.inf])):
            assert clipped(model, ours, *case) == clipped(plain, theirs, *case), case

    def rank_main(rank):
        for dtype in (torch.float32, torch.bfloat16):
            compare(make(2)[1], dtype)

    forked.values(2, rank_main)
