"""One member of ensemble.py, for one round: train on the round's rows, then predict every row.

`--seed` decides the first weights and nothing else, so all members see the same batches.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import samerun as sr
from samerun.torch import Run, init, predict

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="the ensemble's")
parser.add_argument("--round", type=int, required=True)
parser.add_argument("--until", type=int, required=True, help="steps, with the earlier rounds'")
parser.add_argument("--seed", type=int, required=True)
args = parser.parse_args()

folder = args.folder / f"round-{args.round}"
data = dict(np.load(folder / "data.npz"))
points, labels = torch.from_numpy(data["points"]), torch.from_numpy(data["labels"])

device = init()
sr.seed_all(args.seed)
inputs, classes = points.shape[1], int(labels.max()) + 1
model = nn.Sequential(
    nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, classes)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
training = sr.Loader(
    sr.Dataset(TensorDataset(points, labels)).select(data["training"]),
    global_batch_size=96,
    micro_batch_size=32,
    shuffle=True,
    output="torch",
)


def loss_fn(batch):
    points, labels = batch
    return functional.cross_entropy(model(points), labels, reduction="sum"), len(labels)


# A grid takes its values in order, so trial N has seed N in every round.
parent = args.folder / f"round-{args.round - 1}/sweep/trials/{args.seed:04}/checkpoints/final"
run = Run(
    folder / f"seed-{args.seed}",  # In a sweep, the trial's folder takes its place.
    model=model,
    optimizer=optimizer,
    loader=training,
    start_from=parent if args.round else None,
    on_change="next_epoch",  # "extend" would accept added rows, but not removed ones.
)
for step in run.steps(until=args.until):
    run.backward(step, loss_fn)
    optimizer.step()
    optimizer.zero_grad()
run.save("final")  # A sweep deletes the losers' checkpoints, unless they have a name.

every_row = sr.Loader(points, global_batch_size=3072, micro_batch_size=1024)
probabilities = predict(model, every_row, lambda batch: model(batch).softmax(1))
is_right = probabilities.argmax(1) == labels
run.log({"held_out_accuracy": is_right[data["held_out"]].double().mean()})
results = {"probabilities": probabilities.numpy(), "digest": run.digest()}
if training.world.rank == 0:  # After a kill here, the sweep starts it again, and it writes anew.
    np.savez(folder / f"seed-{args.seed}.npz", **results)
