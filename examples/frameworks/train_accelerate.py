"""Train with Accelerate, and resume from its checkpoint on any number of processes.

python examples/frameworks/train_accelerate.py
torchrun --nproc-per-node=2 examples/frameworks/train_accelerate.py
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator

import samerun as sr
from samerun.accelerate import prepare


def sample(number):
    x = torch.randn(4)  # the same on any number of processes
    return {"x": x, "y": x.sum()}


parts = sr.Dataset(range(1001)).map(sample).split({"train": 0.9, "val": 0.1})
loader = sr.Loader(parts["train"], global_batch_size=48, shuffle=True, last_batch="pad")

accelerator = Accelerator(cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=2)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
batches = prepare(accelerator, loader)
held_out = prepare(accelerator, sr.Loader(parts["val"], global_batch_size=48), training=False)

if Path("runs/accelerate").exists():
    accelerator.load_state("runs/accelerate")

for epoch in range(loader.epoch, 3):
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(batch["x"])[:, 0], batch["y"]))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("runs/accelerate")  # or after any batch
    with torch.no_grad():
        errors = [accelerator.gather_for_metrics(model(b["x"])[:, 0] - b["y"]) for b in held_out]
    errors = torch.cat(errors)
    accelerator.print(f"epoch {epoch}: loss {errors.square().mean():.4f} on {len(errors)} samples")
accelerator.end_training()
