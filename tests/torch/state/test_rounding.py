"""`rounding="stochastic"` has the bits of its definition, however the run is sharded or cut."""

import hashlib
import json
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import samerun as sr
from samerun.torch import init

import forked
from workloads import linear, plain_loop, run_loop, weights, whole

STOCHASTIC = {"rounding": "stochastic"}
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3, fused=True),
    "foreach": lambda parameters: torch.optim.SGD(parameters, 1e-3, momentum=0.9, foreach=True),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=1e-3),
}


def mix(words):
    words = (words ^ words >> 16) * 0x85EBCA6B % 2**32
    words = (words ^ words >> 13) * 0xC2B2AE35 % 2**32
    return words ^ words >> 16


def rounded(tensor, name, step, update):
    """The definition, by arithmetic on the two neighbours. The loaders here have the seed 7."""
    key = hashlib.shake_128(f"rounding:{name}:7:{step}:{update}".encode()).digest(8)
    first, second = int.from_bytes(key[:4], "little"), int.from_bytes(key[4:], "little")
    words = mix((mix(np.arange(tensor.numel(), dtype=np.uint64) ^ first) + second) % 2**32)
    values = tensor.detach().double().numpy().ravel()
    gap = 2.0 ** (np.maximum(np.frexp(values)[1], -125) - 8)
    result = np.copysign(np.floor(np.abs(values) / gap + words % 2**24 / 2**24) * gap, values)
    return torch.from_numpy(result).view(tensor.shape).bfloat16()


def job_of(kind="adamw", width=7, prepare=lambda model: None):
    job = linear(width=width, dtype=torch.bfloat16)
    prepare(job.model)
    job.optimizer = OPTIMIZERS[kind](job.model.parameters())
    return job


def by_definition(job, kind="adamw", updates=1):
    """Make a job step float32 copies with an optimizer of their own, and round them by hand."""
    named = dict(job.model.named_parameters())
    copies = {
        name: nn.Parameter(p.detach().to(torch.float32, copy=True)) for name, p in named.items()
    }
    optimizer = OPTIMIZERS[kind](copies.values())

    def update(step):
        for number in range(updates):
            for name, p in named.items():
                copies[name].detach().copy_(p.detach())
                copies[name].grad = None if p.grad is None else p.grad.float()
            optimizer.step()
            for name, p in named.items():
                is_narrow = p.dtype == torch.bfloat16
                new = (
                    rounded(copies[name], name, step.number, number) if is_narrow else copies[name]
                )
                p.detach().copy_(new.detach())
        job.model.zero_grad()

    job.update = update
    return job


def expected(until, kind="adamw"):
    return plain_loop(by_definition(job_of(kind), kind), until)


def step_once(folder, values, gradient):
    """Return a parameter of these values after a step of SGD at rate 1."""
    job = linear()
    job.model = nn.ParameterDict({"w": nn.Parameter(values.clone())})
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=1)
    for _ in job.run(folder, **STOCHASTIC).steps(1):
        job.model["w"].grad = gradient
        job.optimizer.step()
        break
    return job.model["w"].detach()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_has_the_bits_of_the_definition(tmp_path, kind):
    trace = []
    for until in (2, 4):
        job = job_of(kind)
        trace += run_loop(job, job.run(tmp_path, **STOCHASTIC), until)
    assert trace == expected(4, kind)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (270_000,), (130, 30, 8, 9)])
def test_an_element_is_rounded_by_its_row_major_index(tmp_path, shape):
    values, gradient = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    if len(shape) == 4:
        values = values.contiguous(memory_format=torch.channels_last)
    wanted = rounded(values.float() - gradient.float(), "w", 0, 0)
    assert torch.equal(step_once(tmp_path, values, gradient), wanted)


def test_small_updates_count_on_average(tmp_path):
    ones = torch.ones(1 << 16, dtype=torch.bfloat16)
    assert torch.equal(ones - ones / 1024, ones)
    moved = (step_once(tmp_path, ones, ones / 1024) != 1).sum()
    assert abs(moved - len(ones) / 4) < 4 * 111  # The gap is 1/256; 111 is a standard deviation.


def test_every_bfloat16_value_survives_an_update_of_zero(tmp_path):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    after = step_once(tmp_path, values, torch.zeros_like(values))
    wanted = torch.where(values.isnan(), 0x7FC0, values.view(torch.int16))
    assert torch.equal(after.view(torch.int16), wanted)


def test_the_nan_that_a_gpu_makes_stays_nan(tmp_path):
    class Diverges(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.detach().view(torch.int32).fill_(0x7FFF_FFFF)

    job = job_of()
    job.optimizer = Diverges(job.model.parameters())
    run = job.run(tmp_path, **STOCHASTIC)
    run.backward(next(run.steps()), job.loss_fn)
    job.optimizer.step()
    assert all(parameter.isnan().all() for parameter in job.model.parameters())


def test_each_update_of_a_step_has_its_own_draws_and_other_types_are_not_rounded(tmp_path):
    def prepare(model):
        model[0].bias.requires_grad_(False)
        model[2].float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())

    job = job_of(prepare=prepare)
    job.zero_grad = lambda step: (job.optimizer.step(), job.optimizer.zero_grad())
    trace = run_loop(job, job.run(tmp_path, **STOCHASTIC), 3)
    assert trace == plain_loop(by_definition(job_of(prepare=prepare), updates=2), 3)


def test_an_optimizer_among_the_extras_rounds_too_even_between_loops(tmp_path):
    job, extra = job_of(), nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    job.extras["other"] = other = torch.optim.SGD([extra], lr=1e-3)
    wanted = extra.detach().clone()

    def update(step, number):
        nonlocal wanted
        extra.grad = torch.ones_like(extra)
        other.step()
        other.zero_grad()
        wanted = rounded(wanted.float() - 1e-3, "extras.other[0]", step, number)
        assert torch.equal(extra, wanted)

    run_loop(job, job.run(tmp_path, **STOCHASTIC), 2, lambda step: update(step.number, 1))
    update(2, -1)
    update(2, -2)


def test_hooks_and_schedulers_see_the_real_parameters_whenever_they_were_added(tmp_path):
    def trace_of(is_early):
        job, seen = job_of(), []

        def halve(optimizer, *_):
            for parameter in job.model.parameters():
                parameter.grad /= 2
            seen.append(optimizer.param_groups[0]["params"][0].dtype)

        def attach():
            job.optimizer.register_step_pre_hook(halve)
            job.optimizer.register_step_post_hook(lambda *_: seen.append(weights(job.model)))
            return torch.optim.lr_scheduler.ConstantLR(job.optimizer, factor=1)

        if is_early:
            job.extras["scheduler"] = attach()
        run = job.run(tmp_path / str(is_early), **STOCHASTIC)
        step = next(steps := run.steps())
        scheduler = job.extras["scheduler"] if is_early else attach()
        run.backward(step, job.loss_fn)
        job.optimizer.step()
        scheduler.step()  # It warns unless it has seen that step.
        steps.close()
        assert seen == [torch.bfloat16, weights(job.model)]
        return seen

    assert trace_of(is_early=True) == trace_of(is_early=False)


def test_a_step_that_raises_leaves_the_optimizer_its_parameters(tmp_path):
    class FailsOnce(torch.optim.AdamW):
        has_failed = False

        def step(self):
            if not self.has_failed:
                self.has_failed = True
                raise MemoryError
            super().step()  # This runs the hooks again.

    def update(step):
        if step.number == 0:
            with pytest.raises(MemoryError):
                job.optimizer.step()
            held = job.optimizer.param_groups[0]["params"]
            assert list(map(id, held)) == list(map(id, job.model.parameters()))
        job.optimizer.step()
        job.optimizer.zero_grad()

    job = job_of()
    job.optimizer, job.update = FailsOnce(job.model.parameters(), lr=1e-3), update
    assert run_loop(job, job.run(tmp_path, **STOCHASTIC), 2) == expected(2)


def test_a_second_run_on_the_same_optimizer_goes_on_or_is_refused(tmp_path):
    job = job_of()
    trace = run_loop(job, job.run(tmp_path, **STOCHASTIC), 2)
    job.loader = job_of().loader
    trace += run_loop(job, job.run(tmp_path, **STOCHASTIC), 4)
    assert trace == expected(4)
    for options in ({}, {"shard_optimizer": True, **STOCHASTIC}):
        with pytest.raises(ValueError, match="An earlier Run has made this optimizer round"):
            job.run(tmp_path / "other", **options)


def test_a_run_can_switch_to_stochastic_but_not_back(tmp_path):
    job = job_of()
    run_loop(job, job.run(tmp_path), 1)
    job = job_of()
    with pytest.warns(UserWarning, match="rounding was nearest and is stochastic"):
        run = job.run(tmp_path, **STOCHASTIC)
    run_loop(job, run, 2)
    assert {state["exp_avg"].dtype for state in job.optimizer.state.values()} == {torch.float32}
    manifests = sorted(tmp_path.glob("checkpoints/*/manifest.json"))
    assert [json.loads(path.read_text())["version"] for path in manifests] == [1, 4]
    with pytest.raises(sr.ResumeError, match="saved with rounding='stochastic'"):
        job_of().run(tmp_path)
    with pytest.raises(sr.ResumeError, match="saved with rounding='stochastic'"):
        job_of().run(tmp_path / "branch", start_from=tmp_path)


def test_what_cannot_be_rounded_is_refused(tmp_path):
    with pytest.raises(ValueError, match="rounding='random'"):
        job_of().run(tmp_path, rounding="random")
    with pytest.raises(ValueError, match="no optimizer holds a bfloat16 parameter"):
        linear().run(tmp_path, **STOCHASTIC)
    job = job_of()
    job.optimizer = torch.optim.LBFGS(job.model.parameters())
    with pytest.raises(ValueError, match=r"LBFGS .* in its attribute '_params'"):
        job.run(tmp_path, **STOCHASTIC)
    job = job_of()
    job.optimizer.inner = torch.optim.SGD(job.model.parameters())
    with pytest.raises(ValueError, match="in its attribute 'inner'"):
        job.run(tmp_path, **STOCHASTIC)
    job = job_of()
    job.run(tmp_path, **STOCHASTIC)
    with pytest.raises(ValueError, match="cannot take a closure"):
        job.optimizer.step(lambda: 0.0)


def sharded(layout, size, width=7):
    """Return a job and its options for `Run`."""
    if layout in ("whole", "zero1"):
        return job_of(width=width), {"shard_optimizer": layout == "zero1", **STOCHASTIC}
    shape, names = {
        "fsdp": ((size,), ("dp",)),
        "hybrid": ((size // 2, 2), ("replica", "shard")),
        "tp": ((size // 2, 2), ("dp", "tp")),
    }[layout]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)

    def prepare(model):
        if layout == "tp":
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            model.register_forward_hook(lambda _, __, out: out.clone())  # FSDP warns of a view.
        fully_shard(model, mesh=mesh["dp"] if layout == "tp" else mesh)

    return job_of(width=width, prepare=prepare), {"mesh": mesh, **STOCHASTIC}


@pytest.mark.slow
def test_killed_and_resumed_in_other_layouts_a_run_has_the_bits_of_the_definition(tmp_path):
    wanted, start = expected(8), 0
    for layout, size in [("zero1", 3), ("fsdp", 3), ("hybrid", 4), ("whole", 3)]:

        def rank_main(rank, layout=layout, size=size, start=start):
            init()
            job, options = sharded(layout, size)
            run = job.run(tmp_path, **options)
            assert run_loop(job, run, start + 2) == wanted[start : start + 2]

            def kill(step):
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

            run_loop(job, run, start + 3, kill)

        endings = forked.endings(size, rank_main)
        assert -signal.SIGKILL in [each.code for each in endings], endings
        assert not any(isinstance(each.error, AssertionError) for each in endings), endings
        start += 2


@pytest.mark.slow
def test_tensor_parallel_shards_are_rounded_as_the_full_tensors(tmp_path):
    def rank_main(rank):
        init()
        job, options = sharded("tp", 4, width=10)
        run, reference = job.run(tmp_path, **options), by_definition(job_of(width=10))
        for step in run.steps(3):
            run.backward(step, job.loss_fn)  # Its bits depend on the tensor-parallel size.
            for ours, full in zip(
                job.model.parameters(), reference.model.parameters(), strict=True
            ):
                full.grad = whole(ours.grad)
            job.update(step)
            reference.update(step)
            assert weights(job.model) == weights(reference.model)

    forked.values(4, rank_main)


@pytest.mark.slow
def test_ranks_that_disagree_are_all_told(tmp_path):
    def rank_main(rank):
        job_of().run(tmp_path, rounding=["nearest", "stochastic"][rank])

    assert all("rounding is" in str(error) for error in forked.errors(2, rank_main))
