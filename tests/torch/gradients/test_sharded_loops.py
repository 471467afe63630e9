"""Models and loops as people write them, sharded on a changing number of ranks.

Each case takes `shard`, which is `fully_shard` or does nothing, and returns a job. Starting ranks
costs more than training, so one launch takes all the cases a few steps further.
"""

import copy
import functools
import warnings
from dataclasses import replace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import samerun as sr
from samerun.torch import init

import forked
from workloads import Job, convnet, gpt, linear, loader_of, plain_loop, run_loop

pytestmark = pytest.mark.slow

LEGS = [(2, 2), (3, 5), (4, 1), (6, 3)]  # until which step, on how many ranks


def sharded(job, shard, *parts):
    """Shard the parts, and point the job's optimizer at the parameters that replace the old."""
    for part in parts:
        shard(part)
    job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
    return job


def layers(shard, **options):
    job = linear(**options)
    return sharded(job, shard, job.model[0], job.model[2], job.model)


def recomputed_attention(shard):
    job = gpt(recompute=True)
    return sharded(job, shard, *job.model.blocks, job.model)


def root_only_under_autocast(shard):
    job = gpt(autocast=True)
    return sharded(job, shard, job.model)


def blocks_only(shard):
    job = gpt()
    return sharded(job, shard, *job.model.blocks)


def grouped_on_the_default_mesh(shard):
    job = linear()
    return sharded(job, functools.partial(shard, mesh=None), list(job.model[::2]), job.model)


def made_on_meta(shard):
    job = linear()
    values = copy.deepcopy(job.model.state_dict())
    sharded(job, shard, job.model.to("meta")[0], job.model).model.to_empty(device="cpu")
    for name, target in job.model.state_dict().items():
        is_dtensor = hasattr(target, "device_mesh")
        layout = (target.device_mesh, target.placements) if is_dtensor else ()
        target.copy_(distribute_tensor(values[name], *layout) if is_dtensor else values[name])
    return sharded(job, shard)


def called_twice(shard):
    job = linear(width=4)
    job.model.insert(2, job.model[0])
    return sharded(job, shard, job.model[0], job.model)


def looked_at_before_the_update(shard):
    job = layers(shard)

    @torch.no_grad()
    def look(*_):
        job.model(torch.ones(1, 4))

    job.optimizer.register_step_pre_hook(look)
    return replace(job, before=look)


def batch_norm_and_a_bare_mean(shard):
    job = convnet()
    return sharded(job, shard, job.model[0], job.model[4], job.model)


def zeroed_late_and_frozen_midway(shard):
    job = layers(shard)

    def zero_grad(step):
        if step.number % 2 == 0:
            job.optimizer.zero_grad(set_to_none=False)

    def before(step):
        job.model[0].requires_grad_(step.number not in (0, 3))
        job.model[2].bias.requires_grad_(step.number < 4)

    return replace(job, zero_grad=zero_grad, before=before)


def taught_by_its_average(shard, *, student=None):
    job, teacher = layers(student or shard), layers(shard, seed=1).model.requires_grad_(False)

    def average(*_):
        if student is None:
            for mine, theirs in zip(teacher.parameters(), job.model.parameters(), strict=True):
                mine.lerp_(theirs.detach(), 0.5)

    def loss_fn(batch):
        with torch.no_grad():
            batch[:, 4:] += teacher(batch[:, :4])
        return job.loss_fn(batch)

    job.optimizer.register_step_post_hook(average)
    return replace(job, loss_fn=loss_fn, extras={"teacher": teacher})


def only_the_teacher_sharded(shard):
    return taught_by_its_average(shard, student=lambda part: None)


class LateAverage:
    """Like many, it has no tensors until its first update."""

    def __init__(self, model):
        self.model, self.values = model, {}

    @torch.no_grad()
    def update(self, *_):
        for name, p in self.model.named_parameters():
            p.lerp_(self.values.setdefault(name, p.clone()).lerp_(p, 0.5), 0.1)

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def averaged_from_the_first_update(shard):
    job = layers(shard)
    job.extras["average"] = LateAverage(job.model)
    job.optimizer.register_step_post_hook(job.extras["average"].update)
    return job


def streamed(shard):
    rows = torch.randn(17, 5, generator=torch.Generator().manual_seed(0))
    return replace(layers(shard), loader=loader_of(sr.Stream(lambda: iter(rows)), shuffle=False))


class Scaled(Job):
    def update(self, step):
        if step.number == 1:  # Only the first rank has a shard of this one.
            self.model[2].bias.grad.mul_(torch.inf)
        self.extras["scaler"].step(self.optimizer)
        self.extras["scaler"].update()
        self.optimizer.zero_grad()


def scaled(shard):
    job, scaler = layers(shard), torch.amp.GradScaler("cpu", 4.0, growth_interval=2)

    def loss_fn(batch):
        total, count = job.loss_fn(batch)
        return scaler.scale(total), count

    return Scaled(job.model, job.optimizer, job.loader, loss_fn, {"scaler": scaler})


def channels_last_in_groups(shard):
    job = convnet(memory_format=torch.channels_last)
    groups = [[p for p in job.model.parameters() if (p.ndim > 1) == wide] for wide in (True, False)]
    groups = [{"params": groups[0]}, {"params": groups[1], "lr": 0.01, "weight_decay": 0}]
    return replace(job, optimizer=torch.optim.AdamW(groups))


def fused_on_bfloat16(shard):
    job = linear(dtype=torch.bfloat16)
    return replace(job, optimizer=torch.optim.AdamW(job.model.parameters(), lr=0.05, fused=True))


class Logged(torch.optim.AdamW):
    def step(self):
        super().step()


def stepped_by_a_subclass(shard):
    job = linear()
    return replace(job, optimizer=Logged(job.model.parameters()))


UNDER_FSDP = [
    recomputed_attention,
    root_only_under_autocast,
    blocks_only,
    grouped_on_the_default_mesh,
    made_on_meta,
    called_twice,
    looked_at_before_the_update,
    batch_norm_and_a_bare_mean,
    zeroed_late_and_frozen_midway,
    taught_by_its_average,
    only_the_teacher_sharded,
    averaged_from_the_first_update,
    streamed,
    scaled,
]
UNDER_ZERO1 = [
    recomputed_attention,
    channels_last_in_groups,
    fused_on_bfloat16,
    zeroed_late_and_frozen_midway,
    taught_by_its_average,
    stepped_by_a_subclass,
    scaled,
]


def leave_whole(part, mesh=None):
    pass


@pytest.mark.parametrize("is_fsdp", [True, False], ids=["fsdp", "shard_optimizer"])
def test_every_case_has_the_plain_loops_bits_across_resizes(tmp_path, is_fsdp):
    cases = UNDER_FSDP if is_fsdp else UNDER_ZERO1

    def rank_main(until, ranks):
        init()
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        mesh, traces = init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",)), {}
        for case in cases:
            job = case(functools.partial(fully_shard, mesh=mesh) if is_fsdp else leave_whole)
            options = {"mesh": mesh} if is_fsdp else {"shard_optimizer": True}
            traces[case.__name__] = run_loop(
                job, job.run(tmp_path / case.__name__, **options), until
            )
        return traces

    def leg(until, ranks):
        return forked.values(ranks, lambda rank: rank_main(until, ranks))[-1]

    [expected] = forked.values(
        1, lambda rank: {c.__name__: plain_loop(c(leave_whole), LEGS[-1][0]) for c in cases}
    )
    legs = [leg(*each) for each in LEGS]
    assert {name: [step for each in legs for step in each[name]] for name in expected} == expected
