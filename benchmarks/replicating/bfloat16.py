"""What `Run(rounding="stochastic")` gains and costs, beside float32 and rounding to nearest.

The gain is the final loss of a linear regression whose weights are near 1, and whose updates are
too small for bfloat16. The cost is the CPU time of AdamW's `step()`, with the three taking turns.
"""

import statistics
import tempfile
import time

import torch
from torch import nn

import samerun as sr
from samerun.torch import Run

from measure import Figure

KINDS = {
    "float32": (torch.float32, "nearest"),
    "bfloat16, nearest": (torch.bfloat16, "nearest"),
    "bfloat16, stochastic": (torch.bfloat16, "stochastic"),
}
SEEDS, STEPS, RATE = (0, 1, 2), 1000, 1e-3


def start(folder, model, rows, rounding, seed=0):
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0)
    loader = sr.Loader(rows, global_batch_size=64, micro_batch_size=64, shuffle=True, seed=seed)
    run = Run(folder, model=model, optimizer=optimizer, loader=loader, rounding=rounding)
    return run, optimizer


def final_loss(dtype, rounding, seed):
    sr.seed_all(seed)
    inputs, truth = torch.randn(4096, 64), 1 + 0.2 * torch.randn(64)
    targets = inputs @ truth + 0.1 * torch.randn(4096)
    model = nn.Linear(64, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)

    def loss_fn(ids):
        return (model(inputs[ids].to(dtype))[:, 0] - targets[ids]).square().mean()

    with tempfile.TemporaryDirectory() as folder:
        run, optimizer = start(folder, model, torch.arange(4096).numpy(), rounding, seed)
        for step in run.steps(STEPS):
            run.backward(step, loss_fn)
            optimizer.step()
            optimizer.zero_grad()
    return (inputs @ model.weight[0].float() - targets).square().mean().item()


def step_times_s():
    optimizers, times = {}, {kind: [] for kind in KINDS}
    for kind, (dtype, rounding) in KINDS.items():
        model = nn.Sequential(*(nn.Linear(1000, 1000, dtype=dtype) for _ in range(10)))
        with tempfile.TemporaryDirectory() as folder:
            _, optimizers[kind] = start(folder, model, list(range(64)), rounding)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
    for _ in range(16):
        for kind, optimizer in optimizers.items():
            before = time.process_time()
            optimizer.step()
            times[kind].append(time.process_time() - before)
    return {kind: each[1:] for kind, each in times.items()}  # The first step makes the state.


def figures():
    for kind, (dtype, rounding) in KINDS.items():
        losses = [final_loss(dtype, rounding, seed) for seed in SEEDS]
        detail = f"{min(losses):.4f} to {max(losses):.4f}"
        yield Figure(f"final loss: {kind}", statistics.mean(losses), "", detail=detail)
    for kind, times in step_times_s().items():
        work, detail = f"step() of 10M weights: {kind}", f"least {min(times) * 1e3:.0f} ms"
        yield Figure(work, statistics.median(times) * 1e3, "ms", detail=detail)
