"""Train on whichever data files `here` has, until a file `here/stop` appears on any site.

With `JOURNAL UNTIL`, replay that run instead.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

import samerun as sr
from samerun.torch import Replicas

HERE = Path("here")
replay, until = sys.argv[1:] or (None, 100_000)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9)
loaders = dict.fromkeys(["basel", "cleveland", "zurich"])
for file in HERE.glob("*.npy"):
    loaders[file.stem] = sr.Loader(np.load(file), global_batch_size=8, shuffle=True, output="torch")
print("sees", sorted(path.name for path in Path().rglob("*.npy")), flush=True)


def loss_fn(rows):
    return ((model(rows[:, :4]) - rows[:, 4:5]) ** 2).sum(), len(rows)


replicas = Replicas(
    HERE / "run",
    model=model,
    optimizer=outer,
    loaders=loaders,
    local_optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
    keep_local_state=True,
    checkpoint_every=4,
    replay=replay,
)
for round in replicas.rounds(until=int(until)):
    replicas.train(round, loss_fn, steps=2)
    outer.step()
    time.sleep(0 if replay else 0.05)
    if (HERE / "stop").exists():
        replicas.stop()
totals = replicas.evaluate(loaders, lambda rows: {"loss": loss_fn(rows)[0], "rows": len(rows)})
print("ends on", replicas.digest(), totals)
