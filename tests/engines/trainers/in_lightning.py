"""`two` trains on two processes until it is killed. `one` resumes from each of its checkpoints."""

import logging
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
import trainer_cases as cases

from samerun.lightning import DataModule

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

# How the loader is passed, its kind, and the options of the trainer.
RUNS = {
    "bare": ("bare", "rows", {"max_epochs": 2}),
    "bare, by steps": ("bare", "rows", {"max_steps": 10, "limit_val_batches": 0}),
    "bare, validating often": ("bare", "rows", {"max_epochs": 2, "val_check_interval": 1}),
    "bare, limited": ("bare", "rows", {"max_steps": 10, "limit_train_batches": 2}),
    "bare, estimating": ("bare", "rows", {"max_epochs": 2}),
    "rows": ("module", "rows", {"max_epochs": 2}),
    "by steps": ("module", "rows", {"max_steps": 10, "limit_val_batches": 0}),
    "validating often": ("module", "rows", {"max_epochs": 2, "val_check_interval": 1}),
    "accumulating": ("module", "rows", {"max_epochs": 2, "accumulate_grad_batches": 2}),
    "limited": ("module", "rows", {"max_epochs": 5, "limit_train_batches": 2}),
    "estimating": ("module", "rows", {"max_epochs": 2}),
    "mix": ("module", "mix", {"max_steps": 10}),
    "stream": ("module", "stream", {"max_epochs": 2}),
    "skips": ("module", "skips", {"max_epochs": 2}),
}


class Model(pl.LightningModule):
    """Its checkpoints hold the global batches that it was trained on."""

    def __init__(self, *, estimates=False, dies_after=None):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.mean = torchmetrics.MeanMetric()
        self.seen, self.validated = [], []
        self.estimates, self.dies_after = estimates, dies_after

    def training_step(self, batch):
        if len(self.seen) == self.dies_after:
            cases.die()
        self.seen.append(cases.from_all_ranks(cases.pairs(batch)))
        return self.layer(batch["x"]).mean()

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += cases.from_all_ranks(batch["id"].tolist())
        self.mean.update(batch["id"])
        self.log("mean", self.mean, batch_size=len(batch["id"]))

    def configure_optimizers(self):
        if self.estimates:  # This sets up the loader before Lightning restores its loops.
            assert self.trainer.estimated_stepping_batches == 10
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class AfterValidation(pl.callbacks.ModelCheckpoint):
    """A trainer takes only one checkpoint callback of each class and schedule."""


def savers(folder):
    options = {"dirpath": folder, "save_top_k": -1, "enable_version_counter": False}
    save = pl.callbacks.ModelCheckpoint
    return [
        save(filename="batch-{step}", every_n_train_steps=1, **options),
        save(filename="epoch-{step}", save_on_train_epoch_end=True, **options),
        AfterValidation(filename="val-{step}", save_on_train_epoch_end=False, **options),
    ]


def trainer_of(devices, callbacks=(), **options):
    return pl.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **options,
    )


def fit(
    name,
    devices,
    checkpoint=None,
    *,
    saves=False,
    model=None,
    kind=None,
    on_change="raise",
    **limits,
):
    way, usual_kind, options = RUNS[name]
    model = model or Model(estimates="estimating" in name)
    trainer = trainer_of(devices, savers(saves) if saves else [], **options | limits)
    if way == "bare":
        loader = cases.loader(kind or usual_kind, output="torch")
        val = cases.held_out(last_batch="pad", output="torch")
        trainer.fit(model, loader, val, ckpt_path=checkpoint)
    else:
        loader = cases.loader(kind or usual_kind, workers=int(name == "mix" and devices > 1))
        data = DataModule(loader, val=cases.held_out(), on_change=on_change)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    return model


def two():
    report = {"whole": {name: fit(name, 2, saves=name).seen for name in RUNS}}
    model, trainer = Model(), trainer_of(2)
    [metrics] = trainer.validate(model, DataModule(val=cases.held_out()), verbose=False)
    report["validated"], report["mean"] = model.validated, metrics["mean"]
    streamed = DataModule(val=cases.held_out("stream"))
    report["short stream"] = cases.refusal(lambda: trainer_of(2).validate(Model(), streamed))
    cases.write("two", report)
    fit("rows", 2, saves="killed", model=Model(dies_after=7))


def stop_and_go_on(name, steps):
    fit(name, 1, max_steps=steps).trainer.save_checkpoint("stopped.ckpt")
    return fit(name, 1, "stopped.ckpt", max_steps=10, max_epochs=-1).seen


def with_and_without_position(saved):
    checkpoint = torch.load(saved, weights_only=False)
    stored = checkpoint.pop("DataModule")
    torch.save(checkpoint, "foreign.ckpt")
    with warnings.catch_warnings(record=True) as caught:
        fit("rows", 1, saved)
        fit("rows", 1, "foreign.ckpt")
    warned = [str(each.message) for each in caught if "no position" in str(each.message)]
    return {"stored": stored, "warned": warned}


def warnings_on_resuming(name, saved):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(name, 1, saved)
    texts = [str(each.message) for each in caught]
    return [text for text in texts if "resumable" in text or "gradients" in text]


def resumed_in_mid_epoch():
    """One checkpoint is after an optimizer step, and the other between two."""
    fit("accumulating", 1, saves="often", val_check_interval=3)
    return {
        "after a step": warnings_on_resuming("accumulating", "often/batch-step=1.ckpt"),
        "between steps": warnings_on_resuming("accumulating", "often/val-step=1.ckpt"),
    }


def one():
    report = {
        "resumed": {
            name: {path.stem: fit(name, 1, path).seen for path in Path(name).glob("*.ckpt")}
            for name in RUNS
        },
        "stopped": {
            name: [stop_and_go_on(name, steps) for steps in (2, 5)]
            for name in ("bare", "bare, by steps", "rows", "by steps", "mix", "stream")
        },
        "killed": fit("rows", 1, "killed/batch-step=7.ckpt").seen,
    }
    saved = "rows/batch-step=7.ckpt"
    report["extend"] = fit("rows", 1, saved, kind="grown", on_change="extend").seen
    early = "rows/batch-step=2.ckpt"
    report["next_epoch"] = fit("rows", 1, early, kind="reseeded", on_change="next_epoch").seen
    report["changed"] = cases.refusal(lambda: fit("rows", 1, saved, kind="grown"))
    report["bare mix"] = cases.refusal(lambda: fit("bare", 1, kind="mix"))
    report["bare, changed"] = cases.refusal(
        lambda: fit("bare", 1, "bare/epoch-step=5.ckpt", kind="grown")
    )
    report |= with_and_without_position(saved) | resumed_in_mid_epoch()
    cases.write("one", report)


if __name__ == "__main__":
    {"two": two, "one": one}[sys.argv[1]]()
