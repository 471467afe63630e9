"""Promise 5: on any number of real processes, the bits of the plain loop."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun as sr
from samerun.torch._gradients import buckets

import forked
from workloads import (
    Job,
    convnet,
    gpt,
    journal,
    linear,
    loader_of,
    pairwise_loop,
    plain_loop,
    run_loop,
)

STEPS = 6


def train(world_size, folder, make, until=STEPS, bucket_bytes=4096):
    """Return the trace and the digest, which must be the same on every rank."""

    def rank_main(rank):
        buckets.BUCKET_BYTES = bucket_bytes
        job = make()
        run = job.run(folder)
        return run_loop(job, run, until), run.digest()

    first, *others = forked.values(world_size, rank_main)
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize("make", [gpt, convnet])
def test_every_world_size_gives_the_plain_loops_bits(tmp_path, make):
    expected = plain_loop(make(), STEPS)
    digests, lines = set(), []
    for world_size in (1, 2, 3, 5):
        trace, digest = train(world_size, tmp_path / str(world_size), make)
        assert trace == expected
        digests.add(digest)
        steps = [line for line in journal(tmp_path / str(world_size)) if "step" in line]
        assert [line.pop("world_size") for line in steps] == [world_size] * STEPS
        lines.append([{**line, "time": None} for line in steps])
    assert len(digests) == 1
    assert lines == [lines[0]] * 4
    assert [line["loss"] for line in lines[0]] == [record["loss"] for record in expected]
    for key in ("samples", "data", "gradient"):
        assert len({line[key] for line in lines[0]}) == STEPS


@pytest.mark.parametrize("make", [gpt, convnet])
def test_resizing_between_restarts_keeps_the_bits(tmp_path, make):
    trace = []
    for world_size, until in [(2, 2), (5, 4), (1, 5), (3, 8)]:
        part, digest = train(world_size, tmp_path / "resized", make, until)
        trace += part
    assert trace == plain_loop(make(), 8)
    assert digest == train(1, tmp_path / "unbroken", make, 8)[1]


def test_stock_ddp_does_not_give_those_bits():
    """The comparison above can fail: another order of summation shows in it."""

    def rank_main(rank):
        job = gpt(global_batch_size=12, last_batch="drop")
        sr.torch.init()
        model = nn.parallel.DistributedDataParallel(job.model)
        for micro in job.loader.step(0).micro_batches:
            sr.seed_all(micro.seed)
            logits = model(micro.batch[:, :-1]).flatten(0, 1)
            total = functional.cross_entropy(logits, micro.batch[:, 1:].flatten(), reduction="sum")
            (total / 48).backward()
        return job.model.positions.grad.numpy()

    [two, _], [one] = forked.values(2, rank_main), forked.values(1, rank_main)
    assert np.allclose(two, one / 2, atol=1e-6)
    assert not np.array_equal(two, one / 2)


def unused_and_frozen():
    """One expert is never used, one only by some micro-batches, and one is frozen for a while."""
    sr.seed_all(0)
    model = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("all", "rare", "never", "frozen")})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.5)
    data = np.random.RandomState(0).randn(60, 5).astype(np.float32)
    data[:, 4] = np.arange(60) == 17

    def loss_fn(batch):
        out = model["all"](batch[:, :4]) + model["frozen"](batch[:, :4])
        if batch[:, 4].any():
            out = out + model["rare"](batch[:, :4])
        return out.square().mean()

    def before(step):
        model["frozen"].requires_grad_(step.number >= 3)

    return Job(model, optimizer, loader_of(data), loss_fn, before=before)


def negative_zeros():
    sr.seed_all(0)
    model = nn.ParameterDict({"always": torch.ones(3), "once": torch.ones(3)})

    def loss_fn(batch):
        total = (model["always"] * -0.0).sum()
        return total + (model["once"] * -0.0).sum() if 2 in batch else total, len(batch)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return Job(model, optimizer, loader_of(range(14)), loss_fn, max_norm=None)


def weighted_by_tokens():
    """Five valid tokens in one micro-batch and one in the next, counted by a tensor."""
    sr.seed_all(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).double()
    data = np.array([[1, 2, 3, 4, 5], [6, 0, 0, 0, 0], [0, 0, 0, 0, 0], [3, 0, 0, 0, 0]])

    def loss_fn(batch):
        logits, targets = model(batch).flatten(0, 1), batch.flatten()
        total = functional.cross_entropy(logits, targets, ignore_index=0, reduction="sum")
        return total, (targets != 0).sum()

    loader = loader_of(data, global_batch_size=4, micro_batch_size=1, shuffle=False)
    return Job(model, torch.optim.SGD(model.parameters(), lr=0.1), loader, loss_fn)


def mixed_types():
    sr.seed_all(0)
    dtypes = [torch.bfloat16, torch.float64, torch.complex64, torch.float16, torch.float32]
    model = nn.ParameterList([torch.randn(67, 5).to(dtype) for dtype in dtypes])
    model.extend([torch.randn(5, 67).t(), torch.randn(()), torch.randn(0, 5)])

    def loss_fn(batch):
        return sum((p * batch[0].to(p.dtype)).abs().float().square().sum() for p in model) / 100

    data = np.random.RandomState(0).randn(30, 5).astype(np.float32)
    return Job(model, torch.optim.SGD(model.parameters(), lr=0.1), loader_of(data), loss_fn)


def zeroing_in_place():
    job = unused_and_frozen()
    job.zero_grad = lambda step: job.optimizer.zero_grad(set_to_none=False)
    return job


def zeroing_every_fourth_step():
    job = linear()
    job.zero_grad = lambda step: step.number % 4 == 3 and job.optimizer.zero_grad()
    return job


def drawing_between_steps():
    job = linear()

    def before(step):
        noise = torch.randn(3) * random.random() * np.random.rand()
        job.model[0].bias.detach().add_(noise)

    job.before = before
    return job


def holding_handles():
    """The loop keeps a parameter group, a buffer and its gradients from before the Run."""
    job = linear()
    group, temperature, inner = job.optimizer.param_groups[0], torch.ones(()), job.loss_fn
    job.model.register_buffer("temperature", temperature, persistent=False)
    job.loss_fn = lambda batch: inner(batch / job.model.temperature)
    job.before = lambda step: (group.update(lr=0.1 / (1 + step.number)), temperature.fill_(2))
    job.zero_grad = lambda step: [p.grad.detach_().zero_() for p in job.model.parameters()]
    return job


def scaling_gradients():
    job = linear(rows=43)  # Step 3, the first after the resize, leaves a rank idle.
    scaler, inner = torch.amp.GradScaler("cpu", growth_interval=2), job.loss_fn
    job.loss_fn = lambda batch: (scaler.scale(inner(batch)[0]), len(batch))
    job.update = lambda step: (scaler.step(job.optimizer), scaler.update(), job.model.zero_grad())
    job.extras, job.max_norm = {"scaler": scaler}, None
    return job


CASES = {
    "holding handles": holding_handles,
    "scaling gradients": scaling_gradients,
    "unused and frozen": unused_and_frozen,
    "negative zeros": negative_zeros,
    "weighted by tokens": weighted_by_tokens,
    "mixed types and layouts": mixed_types,
    "zeroing in place": zeroing_in_place,
    "zeroing every fourth step": zeroing_every_fourth_step,
    "drawing between steps": drawing_between_steps,
    "bf16 autocast": lambda: gpt(autocast=True),
    "bf16 weights": lambda: linear(dtype=torch.bfloat16, width=70),
    "activation checkpointing": lambda: gpt(recompute=True),
    "channels last": lambda: convnet(memory_format=torch.channels_last),
    "more ranks than micro-batches": lambda: linear(global_batch_size=2),
    "uneven micro-batches": lambda: linear(global_batch_size=11, micro_batch_size=3),
    "loader workers": lambda: linear(workers=1),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_hard_cases_keep_the_bits_through_a_resize(tmp_path, case):
    make = CASES[case]
    head, _ = train(3, tmp_path, make, until=3, bucket_bytes=64)
    tail, _ = train(2, tmp_path, make, bucket_bytes=1 << 20)
    assert head + tail == plain_loop(make(), STEPS)


@pytest.mark.slow
def test_hard_cases_keep_the_bits_of_the_pairwise_sum_through_a_resize(tmp_path):
    def leg(world_size, until):
        def rank_main(rank):
            buckets.BUCKET_BYTES = 4096
            jobs = ((case, make()) for case, make in CASES.items())
            return {
                case: run_loop(job, job.run(tmp_path / case, summation="pairwise"), until)
                for case, job in jobs
            }

        return forked.values(world_size, rank_main)[-1]

    head, tail = leg(2, 3), leg(1, 5)
    for case, make in CASES.items():
        assert head[case] + tail[case] == pairwise_loop(make(), 5), case


def test_the_hard_cases_are_what_they_claim():
    rare = [r["gradients"]["rare.bias"] for r in plain_loop(unused_and_frozen(), STEPS)]
    assert None in rare
    assert any(rare)
    job = negative_zeros()
    job.zero_grad = lambda step: None
    plain_loop(job, 1)
    assert all(parameter.grad.signbit().all() for parameter in job.model.parameters())


def test_all_ranks_start_from_rank_zeros_weights_and_generators(tmp_path):
    def rank_main(rank):
        job = drawing_between_steps()
        if rank:
            sr.seed_all(rank)
            job.model[0].reset_parameters()
        job.model.register_buffer("unsaved", torch.tensor(5 + rank), persistent=False)
        return run_loop(job, job.run(tmp_path), 3), job.model.unsaved.item()

    assert forked.values(3, rank_main) == [(plain_loop(drawing_between_steps(), 3), 5)] * 3


@pytest.mark.parametrize("momentum", [0.1, 1.0, None])
def test_batch_norm_statistics_ignore_the_world_size_and_follow_the_plain_loop(tmp_path, momentum):
    def make():
        job = convnet(momentum=momentum)
        once = job.loss_fn
        # Some micro-batches pass through the model twice.
        job.loss_fn = lambda batch: once(batch) + once(batch) if batch[1][0] == 0 else once(batch)
        return job

    def statistics(world_size):
        def rank_main(rank):
            job = make()
            run_loop(job, job.run(tmp_path / str(world_size)), STEPS)
            return {name: buffer.tolist() for name, buffer in job.model.named_buffers()}

        return forked.values(world_size, rank_main)

    [one] = statistics(1)
    assert statistics(3) == [one] * 3
    plain = make()
    plain_loop(plain, STEPS)
    for name, buffer in plain.model.named_buffers():
        # These are documented as equal to the plain loop's only within rounding.
        assert one[name] == pytest.approx(buffer.tolist(), abs=1e-6)


def test_a_step_with_a_count_of_zero_warns_and_stays_finite(tmp_path):
    def rank_main(rank):
        job = linear()
        run = job.run(tmp_path)
        with pytest.warns(UserWarning, match="counts add up to 0"):
            loss = run.backward(job.loader.step(0), lambda batch: (job.loss_fn(batch)[0] * 0, 0))
        return loss, [parameter.grad.abs().sum().item() for parameter in job.model.parameters()]

    assert forked.values(2, rank_main) == [(0.0, [0.0] * 4)] * 2


def test_a_gradient_that_the_user_keeps_is_not_overwritten(tmp_path):
    def rank_main(rank):
        job, kept = linear(), []
        run = job.run(tmp_path)
        for step in run.steps(3):
            run.backward(step, job.loss_fn)
            kept.append((job.model[0].weight.grad, job.model[0].weight.grad.clone()))
            job.update(step)
        return [torch.equal(*pair) for pair in kept]

    assert forked.values(2, rank_main) == [[True] * 3] * 2


def test_a_parameter_outside_the_model_is_summed_and_saved(tmp_path):
    def make():
        job = linear()
        scale = nn.Parameter(torch.tensor(1.5))
        job.optimizer.add_param_group({"params": [scale]})
        inner = job.loss_fn
        job.loss_fn = lambda batch: (inner(batch)[0] * scale.square(), len(batch))
        job.max_norm = None
        return job, scale

    def part(world_size, until):
        def rank_main(rank):
            job, scale = make()
            run_loop(job, job.run(tmp_path / str(until == 0)), until or STEPS)
            return scale.item()

        return forked.values(world_size, rank_main)

    part(2, 3)
    [unbroken] = part(1, 0)
    assert unbroken != 1.5
    assert part(3, STEPS) == [unbroken] * 3


@pytest.mark.parametrize("world_size", [1, 2])
def test_parameters_that_autograd_gives_one_gradient_get_the_right_sum(tmp_path, world_size):
    def rank_main(rank):
        model = nn.ParameterList([torch.ones(4), torch.ones(4)])

        def loss_fn(batch):
            return ((model[0].view(2, 2) + model[1].view(2, 2)) * batch).sum(), 2

        loader = loader_of(torch.ones(8), global_batch_size=8)
        run = Job(model, torch.optim.SGD(model.parameters()), loader, loss_fn).run(tmp_path)
        run.backward(loader.step(0), loss_fn)
        return [parameter.grad.tolist() for parameter in model]

    assert forked.values(world_size, rank_main) == [[[0.5] * 4] * 2] * world_size
