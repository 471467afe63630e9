"""Fit a line with DeepSpeed's ZeRO. Run it again and it goes on from its checkpoint.

torchrun --nproc-per-node 2 train_deepspeed.py [--until STEP]

Without a GPU, set DS_ACCELERATOR=cpu.
"""

import argparse

import deepspeed
import numpy as np
import torch

import samerun as sr
import samerun.deepspeed

parser = argparse.ArgumentParser()
parser.add_argument("--until", type=int, default=60)
args = parser.parse_args()


def sample(_):
    x = sr.rng().normal(size=3).astype(np.float32)
    return x, x @ np.float32([1, -2, 3])


sr.seed_all(0)
model = torch.nn.Linear(3, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.2),
    config={
        "train_batch_size": 48,
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    },
)
loader = sr.Loader(
    sr.Dataset(range(1001)).map(sample),
    global_batch_size=48,
    micro_batch_size=8,
    shuffle=True,
    last_batch="pad",
    output="torch",
)
batches = samerun.deepspeed.attach(engine, loader)
engine.load_checkpoint("checkpoints")  # the loader's position too, if there is a checkpoint

for step in batches.steps(until=args.until):
    for micro in step.micro_batches:
        x, y = (column.to(engine.device) for column in micro.batch)
        errors = (engine(x)[:, 0] - y) ** 2 * torch.as_tensor(micro.mask, device=engine.device)
        # The engine averages over all 48 rows. This makes it the mean over the real ones.
        loss = errors.mean() * 48 / step.size
        engine.backward(loss)
        engine.step()
    if engine.global_steps % 20 == 0:
        engine.save_checkpoint("checkpoints")
        if engine.global_rank == 0:
            print(f"step {step.number + 1}: loss {loss.item():.3f}")
torch.distributed.destroy_process_group()
