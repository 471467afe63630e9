"""A GPT of 57 million parameters, where the kernel lets a rank allocate only 720 MB."""

import hashlib
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import samerun as sr
from samerun._demo.gpt import Gpt
from samerun.torch import Run, init, plan_memory

import forked
from workloads import checkpoints

pytestmark = pytest.mark.slow
MEMORY, STEPS = 720_000_000, 4
DATA = torch.randint(256, (64, 17), generator=torch.Generator().manual_seed(0))


def make_model():
    sr.seed_all(0)
    return Gpt(width=768, layers=8, context=16)


def make_loader():
    return sr.Loader(DATA, global_batch_size=6, micro_batch_size=2, shuffle=True)


def cap():
    init()
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY, held + MEMORY))


def plain_loop(wrap=lambda model: model):
    model = make_model()
    optimizer, wrapped = torch.optim.AdamW(model.parameters()), wrap(model)
    for step in make_loader().steps(STEPS):
        count = 0
        for micro in step.micro_batches:
            sr.seed_all(micro.seed)
            total, n = wrapped(micro.batch)
            total.backward()
            count += n
        for parameter in model.parameters():
            parameter.grad.mul_(1.0 / count)
        optimizer.step()
        optimizer.zero_grad()
    return model


def digest_of(model):
    """As docs/reference/stored-formats.md defines it."""
    digest = hashlib.sha256(b"list%d:" % len(model.state_dict()))
    for name, tensor in model.state_dict().items():
        digest.update(f"list2:text{len(name)}:{name}float32{tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().data)
    return digest.hexdigest()


@pytest.mark.parametrize("ranks", [1, 3], ids=["plain", "DDP"])
def test_the_usual_loops_run_out_of_memory(ranks):
    def rank_main(rank):
        cap()
        plain_loop() if ranks == 1 else plain_loop(nn.parallel.DistributedDataParallel)

    assert any("allocate memory" in str(error) for error in forked.errors(ranks, rank_main))


def test_a_planned_run_is_killed_and_resized_twice_and_has_the_uncapped_loops_digest(tmp_path):
    def train(until, killed_in=None):
        cap()
        plan = plan_memory(
            make_model,
            make_optimizer=torch.optim.AdamW,
            loss_fn=nn.Module.__call__,
            batch=DATA[:2],
            memory=MEMORY,
        )
        model = plan.build()
        objects = {"optimizer": torch.optim.AdamW(model.parameters()), "loader": make_loader()}
        run = Run(
            tmp_path, model=model, **objects, plan=plan, checkpoint_every=1, keep_checkpoints=1
        )
        for step in run.steps(until):
            run.backward(step, model)
            objects["optimizer"].step()
            objects["optimizer"].zero_grad()
            if step.number == killed_in:
                os.kill(os.getpid(), signal.SIGKILL)
        return run.digest()

    killed = forked.endings(3, lambda rank: train(STEPS, killed_in=2))
    assert [each.code for each in killed] == [-signal.SIGKILL] * 3, killed
    assert checkpoints(tmp_path)
    forked.values(1, lambda rank: train(3))
    [expected] = forked.values(1, lambda rank: digest_of(plain_loop()))
    assert forked.values(2, lambda rank: train(STEPS)) == [expected] * 2
