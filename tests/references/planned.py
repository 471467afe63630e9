"""Models to plan, and training them under a given choice beside the plain loop."""

import random
import sys
from collections.abc import Callable
from typing import NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn import functional

import samerun as sr
from samerun.torch import init, plan_memory
from samerun.torch._planner.costs import Choice
from samerun.torch._planner.plan import Basis, Plan, basis_of

import forked
from workloads import Gpt, Job, Pictures, loader_of, plain_loop, run_loop

TOKENS = torch.from_numpy(np.random.RandomState(0).randint(50, size=(45, 9)))
ROWS = torch.from_numpy(np.random.RandomState(0).randn(45, 64)).float()


class Case(NamedTuple):
    make_model: Callable
    loss_fn: Callable = lambda model, batch: model(batch).square().mean()
    data: object = ROWS
    make_optimizer: Callable = lambda parameters: torch.optim.AdamW(parameters, lr=3e-3)

    def plan(self, memory="1TB", **options):
        batch = next(iter(loader_of(self.data, world=sr.World(0, 1)).steps(1))).micro_batches[0]
        functions = {"make_optimizer": self.make_optimizer, "loss_fn": self.loss_fn}
        arguments = {**functions, "batch": batch.batch, "memory": memory, **options}
        return plan_memory(self.make_model, **arguments)

    def forced(self, sharding, *, recomputed=0, gathered=0, offloaded=0, **options):
        """Return the plan for a choice, with so many of the blocks that allow it."""
        old = basis_of(self.plan(**options))
        passes = old.profile.passes
        units = [unit for unit in reversed(passes.units) if unit]
        assert len(passes.recomputable) >= recomputed, passes.limits
        assert len(units) >= gathered, passes.limits
        blocks = tuple(passes.recomputable[:recomputed])
        choice = Choice(sharding, blocks, tuple(units[:gathered]), offloaded)
        basis = Basis(old.folder, old.profile, old.machine, choice, old.memory)
        return Plan(self.make_model, basis)

    def job(self, plan=None, device="cpu"):
        sr.seed_all(0)
        model = self.make_model().to(device) if plan is None else plan.build()
        optimizer = self.make_optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 4))
        loader = loader_of(self.data)
        extras = {"scheduler": scheduler}
        return Job(model, optimizer, loader, lambda batch: self.loss_fn(model, batch), extras)

    def plain(self, until):
        return plain_loop(self.job(), until)

    def train(self, folder, ranks, until, make_plan=None, **options):
        """Return each step's record, and the digest."""

        def rank_main(rank):
            init()
            plan = make_plan(self) if make_plan else None
            job = self.job(plan)
            run = job.run(folder, plan=plan, **options)
            return run_loop(job, run, until), run.digest()

        if make_plan:  # A test module cannot be imported by name.
            cloudpickle.register_pickle_by_value(sys.modules[make_plan.__module__])
        first, *others = forked.values(ranks, rank_main)
        assert all(other == first for other in others)
        return first


def next_token_loss(model, batch):
    logits, targets = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    return functional.cross_entropy(logits.float(), targets, reduction="sum"), targets.numel()


class Block(nn.Module):
    """It draws from all three global generators."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 300), nn.Linear(300, 64)

    def forward(self, x):
        scale = random.uniform(0.5, 1) * np.random.uniform(0.5, 1)
        return x + scale * self.second(functional.dropout(self.first(x).tanh(), 0.2))


class Net(nn.Module):
    """Three blocks, which `through` runs."""

    def __init__(self, through=None, block=Block):
        super().__init__()
        self.stem, self.through = nn.Linear(64, 64), through
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.through(block, x) if self.through else block(x)
        return x


def make_convnet():
    def stage(before):
        layers = nn.Conv2d(before, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(inplace=True)
        return nn.Sequential(*layers, nn.Dropout(0.2))

    return nn.Sequential(stage(3), stage(24), stage(24), nn.Flatten(), nn.Linear(24 * 64, 4))


GPT = Case(lambda: Gpt(recompute=False), next_token_loss, TOKENS)
NET = Case(Net)
CONVNET = Case(
    make_convnet,
    lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
    Pictures(),
    lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
)
