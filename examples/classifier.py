"""Train an image classifier with augmentation and BatchNorm, on shapes that it draws itself.

The data set is an ordinary PyTorch one that calls the global random generators. A moving average
(EMA) of the weights is validated after each epoch, and the run stops when it no longer improves.
The last step, `checkpoints/best`, the history and the digest are the same under each of these, and
after any number of kills and restarts:

python examples/classifier.py --folder runs/one
samerun launch -n 3 examples/classifier.py --folder runs/three --workers 1
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import samerun as sr
from samerun.torch import Run, init

SIZE = 24


class Shapes(torch.utils.data.Dataset):
    """Discs, squares, rings and crosses."""

    def __init__(self, count, *, seed, augment):
        self.places = np.random.default_rng(seed).uniform([8, 8, 4], [16, 16, 7], (count, 3))
        self.augment = augment

    def __len__(self):
        return len(self.places)

    def __getitem__(self, index):
        row, column, radius = self.places[index]
        y, x = np.abs(np.mgrid[:SIZE, :SIZE] - [[[row]], [[column]]]) / radius
        distance, box = np.hypot(x, y), np.maximum(x, y) < 1
        shapes = [distance < 1, box, abs(distance - 0.8) < 0.2, box & (np.minimum(x, y) < 0.3)]
        image = torch.from_numpy(shapes[index % 4]).float()[None]
        if self.augment:
            image = image.rot90(random.randrange(4), (1, 2)) * np.random.uniform(0.6, 1.4)
            image = image + 0.2 * torch.randn(image.shape)
        return image, index % 4


class Tracker:
    """The best score so far, and the epochs since. It is in `extras`, so a resume remembers."""

    best, misses = -1.0, 0

    def update(self, score):
        self.misses = 0 if score > self.best else self.misses + 1
        self.best = max(self.best, score)

    def state_dict(self):
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state):
        self.best, self.misses = state["best"], state["misses"]


def stage(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


parser = argparse.ArgumentParser()
parser.add_argument("--folder", type=Path, default="runs/classifier")
parser.add_argument("--epochs", type=int, default=30, help="at most")
parser.add_argument("--patience", type=int, default=3, help="epochs without a better accuracy")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--momentum", type=float, default=0.9)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--width", type=int, default=32, help="channels of the last two stages")
args = parser.parse_args()

device = init()
sr.seed_all(0)
model = nn.Sequential(
    stage(1, args.width // 2),
    stage(args.width // 2, args.width),
    stage(args.width, args.width),
    nn.Flatten(),
    nn.Dropout(args.dropout),
    nn.Linear(9 * args.width, 4),
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=args.momentum)
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
tracker = Tracker()

training = sr.Loader(
    Shapes(1003, seed=1, augment=True),
    global_batch_size=64,
    micro_batch_size=16,  # What BatchNorm sees, on any number of ranks.
    shuffle=True,
    workers=args.workers,
    output="torch",
)
validation = sr.Loader(
    Shapes(250, seed=2, augment=False), global_batch_size=128, micro_batch_size=32, output="torch"
)


def loss_fn(batch):
    images, labels = batch
    logits = model(images)
    loss = functional.cross_entropy(logits, labels, reduction="sum")
    return loss, len(labels), {"correct": (logits.argmax(1) == labels).sum()}


def scores(batch):
    images, labels = batch
    logits = ema(images)
    loss = functional.cross_entropy(logits, labels, reduction="sum")
    return {"loss": loss, "correct": (logits.argmax(1) == labels).sum(), "images": len(labels)}


run = Run(
    args.folder,
    model=model,
    optimizer=optimizer,
    loader=training,
    extras={"ema": ema, "tracker": tracker},
    checkpoint_every=20,
)
for step in run.steps(until=args.epochs * len(training)):
    loss = run.backward(step, loss_fn)
    optimizer.step()
    optimizer.zero_grad()
    ema.update_parameters(model)
    run.log({"accuracy": run.sums["correct"] / step.size})
    if (step.number + 1) % len(training) == 0:
        totals = run.evaluate(validation, scores)
        accuracy = totals["correct"] / totals["images"]
        run.log(
            {"validation_accuracy": accuracy, "validation_loss": totals["loss"] / totals["images"]}
        )
        tracker.update(accuracy)
        if tracker.misses == 0:
            run.save("best")
            run.export(args.folder / "best.safetensors", module=ema.module)
        if tracker.misses >= args.patience:
            run.stop()
        if training.world.rank == 0:
            print(
                f"epoch {step.epoch}: loss {loss:.4f}, {totals['correct']}/{totals['images']} right"
            )

if training.world.rank == 0:
    print(f"best validation accuracy {tracker.best:.1%}")
    print(f"digest {run.digest()}")
