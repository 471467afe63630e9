"""Train in Lightning, stop in the middle of an epoch, and go on from the checkpoint.

    python examples/frameworks/train_lightning.py [PROCESSES]

Run it again, on any number of processes: it takes 25 more steps from where it stopped, and has
the weights of a run that never stopped.
"""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F

import samerun as sr
from samerun.lightning import DataModule, Strategy


def sample(number):
    x = torch.randn(4)  # the same on any number of processes
    return {"x": x, "y": x.sum()}


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return F.mse_loss(self.layer(batch["x"])[:, 0], batch["y"])

    def validation_step(self, batch):
        loss = self.training_step(batch)
        self.log("val_loss", loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


parts = sr.Dataset(range(1001)).map(sample).split({"train": 0.9, "val": 0.1})
loader = sr.Loader(parts["train"], global_batch_size=48, micro_batch_size=8, shuffle=True)
data = DataModule(loader, val=sr.Loader(parts["val"], global_batch_size=48))

checkpoint = Path("runs/lightning/last.ckpt")
steps_done = torch.load(checkpoint)["global_step"] if checkpoint.exists() else 0
trainer = pl.Trainer(
    strategy=Strategy(),
    default_root_dir=checkpoint.parent,
    devices=int(sys.argv[1]) if sys.argv[1:] else 1,
    max_steps=steps_done + 25,
    logger=False,
    enable_checkpointing=False,
)
sr.seed_all(0)
trainer.fit(Regression(), datamodule=data, ckpt_path=checkpoint if steps_done else None)
trainer.save_checkpoint(checkpoint)
trainer.print(f"Stopped before step {loader.state_dict()['step']}, in epoch {loader.epoch}.")
