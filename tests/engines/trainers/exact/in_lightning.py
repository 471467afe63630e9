"""Lightning under our strategy, in the three starts that `exact_cases` describes."""

import logging
import shutil
import sys
from pathlib import Path

import exact_cases as cases
import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import torchmetrics
from engines.trainers.trainer_cases import refusal, write
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner

import samerun as sr
from samerun.lightning import DataModule, Strategy
from samerun.torch import Run

STEPS, RATE, LIMIT = 7, 0.05, 0.5
CASES = {
    "tokens": {"val_check_interval": 2},
    "rows": {"max_steps": -1, "max_epochs": 2},
    "bf16": {"precision": "bf16-mixed"},
    "pairwise": {},
    "mix": {"val_check_interval": 2},
    "stream": {},
    "steered by epoch": {"max_steps": -1, "max_epochs": 12},
    "steered by step": {"max_steps": 13, "val_check_interval": 2, "check_val_every_n_epoch": None},
}


class Module(pl.LightningModule):
    dies_at = None

    def __init__(self, name):
        super().__init__()
        sr.seed_all(0)
        self.name = name
        self.embedding = torch.nn.Embedding(cases.VOCABULARY, 8)
        self.norm, self.head = torch.nn.BatchNorm1d(8), torch.nn.Linear(8, cases.VOCABULARY)
        self.accuracy, self.val_accuracy = (
            torchmetrics.Accuracy("multiclass", num_classes=cases.VOCABULARY) for _ in range(2)
        )

    def forward(self, batch):
        hidden = self.norm(self.embedding(batch["input_ids"]).transpose(1, 2)).transpose(1, 2)
        logits = self.head(F.dropout(hidden, 0.2, self.training))[:, :-1]
        is_counted = batch["labels"][:, 1:] != -100
        return logits[is_counted].float(), batch["labels"][:, 1:][is_counted]

    def loss(self, logits, targets):
        if self.name == "rows":
            return F.cross_entropy(logits, targets)
        return F.cross_entropy(logits, targets, reduction="sum"), len(targets)

    def on_after_batch_transfer(self, batch, dataloader_idx=0):
        batch["input_ids"][:, 0] = torch.randint(1, cases.VOCABULARY, ()) if self.training else 1
        return batch

    def training_step(self, batch, batch_idx):
        if self.global_step == self.dies_at and self.global_rank == 1:
            cases.die()
        logits, targets = self(batch)
        self.accuracy(logits, targets)
        self.log("accuracy", self.accuracy, batch_size=len(targets))
        self.log("targets", float(len(targets)), reduce_fx="sum", sync_dist=True)
        return self.loss(logits, targets)

    def validation_step(self, batch):
        logits, targets = self(batch)
        self.val_accuracy.update(logits, targets)
        loss = F.cross_entropy(logits, targets)
        self.log_dict(
            {"val_loss": loss, "val_accuracy": self.val_accuracy}, batch_size=len(targets)
        )
        return {"targets": targets, "count": len(targets)}

    def on_train_batch_end(self, *_):
        if self.name.startswith("steered"):  # Lightning calls it after the callbacks that save.
            self.head.weight.data.mul_(0.99)

    def on_validation_end(self):
        if self.name.startswith("steered") and not self.trainer.sanity_checking:
            self.head.weight.data.mul_(0.98)

    def on_train_end(self):
        if self.name.startswith("steered"):
            self.head.bias.data.add_(1)

    def on_train_epoch_end(self):
        if self.name.startswith("steered") and self.trainer.global_step % 3 == 0:
            self.head.bias.data.add_(torch.randn(cases.VOCABULARY) / 10)
            self.embedding.requires_grad_(self.current_epoch % 2 == 1)

    def make_optimizer(self):
        if self.name != "tokens":
            return torch.optim.AdamW(self.parameters(), RATE)
        by_ndim = ([p for p in self.parameters() if p.ndim == ndim][::-1] for ndim in (1, 2))
        return torch.optim.AdamW([{"params": group} for group in by_ndim], RATE)

    def configure_optimizers(self):
        optimizer, schedulers = self.make_optimizer(), torch.optim.lr_scheduler
        if self.name.startswith("steered"):
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
            config = {"scheduler": plateau, "monitor": "val_loss"}
            config |= {"interval": "step", "frequency": 2} if self.name.endswith("step") else {}
        else:
            config = {"scheduler": schedulers.ExponentialLR(optimizer, 0.9)}
            config["interval"] = "epoch" if self.name == "rows" else "step"
        return {"optimizer": optimizer, "lr_scheduler": config}


class SavesEverywhere(callbacks.Checkpoint):
    """Saves at each place where ModelCheckpoint can, and before a batch, as a pause does."""

    def save(self, trainer, place):
        if not trainer.sanity_checking:
            name = f"{trainer.global_step:02} {place}.ckpt"
            trainer.save_checkpoint(Path(trainer.default_root_dir, name), weights_only=False)

    def on_train_batch_start(self, trainer, *_):
        self.save(trainer, "start")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, *_):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, *_):
        self.save(trainer, "epoch")


def trainer_of(name, folder, *own, **changes):
    usual = {"max_steps": STEPS, "gradient_clip_val": LIMIT, "accelerator": "cpu", "logger": False}
    usual |= {"enable_progress_bar": False, "enable_model_summary": False}
    usual["enable_checkpointing"] = any(isinstance(each, callbacks.Checkpoint) for each in own)
    usual["devices"] = 2 if sys.argv[1] == "two" else "auto"  # Lightning itself starts the two.
    stopper = [callbacks.EarlyStopping("val_loss", patience=2)] if name.endswith("epoch") else []
    return pl.Trainer(
        strategy=Strategy(summation="pairwise" if name == "pairwise" else "ordered"),
        default_root_dir=folder,
        callbacks=[*own, *stopper],
        **usual | CASES[name] | changes,
    )


def data_of(name):
    train = cases.loader(name, collate=cases.padded)
    return DataModule(train, val=cases.held_out(collate=cases.padded))


def trained(name, folder, *own, checkpoint=None, **changes):
    module, trainer = Module(name), trainer_of(name, folder, *own, **changes)
    trainer.fit(module, data_of(name), ckpt_path=checkpoint)
    return cases.outcome(module, folder) | {"steps": trainer.global_step}


def by_a_run(name):
    """Train as the docs define it, with none of the adapter's code."""
    module, loader = Module(name), cases.loader(name, collate=cases.padded)
    optimizer = module.make_optimizer()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def loss_fn(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=name == "bf16"):
            return module.loss(*module(module.on_after_batch_transfer(batch)))

    run = Run(
        f"run/{name}",
        model=module,
        optimizer=optimizer,
        loader=loader,
        extras={"scheduler": scheduler},
        summation="pairwise" if name == "pairwise" else "ordered",
    )
    for step in run.steps(until=6 if name == "rows" else STEPS):
        run.backward(step, loss_fn)
        run.clip_grad_norm(LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        if name != "rows" or step.number % 3 == 2:
            scheduler.step()
    return cases.outcome(module, f"run/{name}")


class Collects(pl.Callback):
    def __init__(self):
        self.counts = [0, 0]

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        if outputs is not None:
            self.counts[0] += len(outputs["targets"])
            self.counts[1] += outputs["count"]


def whole(start):
    own = [SavesEverywhere()] if start == "two" else []
    report = {name: trained(name, f"{start}/{name}", *own) for name in CASES}
    trainer = trainer_of("tokens", "unused", collects := Collects())
    (metrics,) = trainer.validate(Module("tokens"), data_of("tokens"), verbose=False)
    counts = trainer.strategy.reduce(torch.tensor(collects.counts), reduce_op="sum")
    return report | {"validated": metrics, "outputs": counts.tolist()}


def saving_last():
    return callbacks.ModelCheckpoint(every_n_train_steps=2, save_last=True)


def two():
    warned = cases.warned(lambda: write("two", {"two": whole("two")}))
    write("warned", {"warned": warned})
    module = Module("tokens")
    module.dies_at = 5
    trainer_of("tokens", "killed run", saving_last()).fit(module, data_of("tokens"))


def three():
    killed = trained("tokens", "killed run", saving_last(), checkpoint="last")
    report = {"three": whole("three"), "killed": killed, "inexact": inexact_metric()}
    write("three", report | {"collective": collective_in_a_step(), "idle": idle_rank()})


def collective_in_a_step():
    module = Module("tokens")
    module.loss = lambda logits, targets: logits.mean() * module.all_gather(1.0).sum()
    return refusal(lambda: trainer_of("tokens", "gathers").fit(module, data_of("tokens")))


def idle_rank():
    module = Module("tokens")
    module.val_accuracy = torchmetrics.AUROC("multiclass", num_classes=cases.VOCABULARY)
    data = DataModule(val=cases.held_out(collate=cases.padded, micro_batch_size=6))
    return refusal(lambda: trainer_of("tokens", "idle").validate(module, data))


def inexact_metric():
    module = Module("steered by epoch")
    module.validation_step = lambda batch: None
    module.on_validation_epoch_end = lambda: module.log("val_loss", 1.0, sync_dist=True)
    trainer = trainer_of("steered by epoch", "inexact", max_epochs=1)
    return cases.warned(lambda: trainer.fit(module, data_of("rows")))


def one():
    report = {"one": whole("one"), "resumed": {}}
    report["run"] = {name: by_a_run(name) for name in CASES if not name.startswith("steered")}
    for name in CASES:
        report["resumed"][name] = {}
        for checkpoint in sorted(Path("two", name).glob("*.ckpt")):
            folder = Path("resumed", name, checkpoint.stem)
            shutil.copytree(checkpoint.parent, folder, ignore=shutil.ignore_patterns("*.ckpt"))
            report["resumed"][name][checkpoint.stem] = trained(name, folder, checkpoint=checkpoint)

    trained("rows", "longer", callbacks.ModelCheckpoint(save_last=True), max_steps=4, max_epochs=-1)
    longer = {"checkpoint": "longer/checkpoints/last.ckpt", "max_steps": 6, "max_epochs": -1}
    report["longer"] = trained("rows", "longer", **longer)
    module, trainer = Module("rows"), trainer_of("rows", "one/rows")
    module.on_train_epoch_start = lambda: None
    inside = "two/rows/04 batch.ckpt"
    report["hooked"] = cases.warned(lambda: trainer.fit(module, data_of("rows"), ckpt_path=inside))
    report["golden"] = cases.resumed_from_golden(
        "lightning", lambda folder: trained("rows", folder, checkpoint=folder / "04 batch.ckpt")
    )
    write("one", report | {"refused": refusals(), "habits": habits()})


class BuiltInSetup(DataModule):
    def setup(self, stage):
        super().__init__(cases.loader(collate=cases.padded))


def habits():
    module, data = Module("rows"), BuiltInSetup()
    trainer = trainer_of("rows", "habits", limit_val_batches=0)
    search = Tuner(trainer).lr_find(module, datamodule=data, num_training=4, update_attr=False)
    trainer.fit(module, data)
    found = {"rates": len(search.results["lr"]), "after lr_find": cases.digest(module).hexdigest()}

    trainer_of("rows", "habits", fast_dev_run=True).fit(Module("rows"), data_of("rows"))
    found["after fast_dev_run"] = len(sr.history("habits"))

    module, trainer = Module("rows"), trainer_of("rows", "validated")
    trainer.fit(module, data_of("rows"))
    trainer.validate(Module("rows"), data_of("rows"), verbose=False)
    found["after validate"] = cases.outcome(module, "validated")["history"]

    saves = callbacks.ModelCheckpoint(save_on_exception=True, every_n_epochs=0)
    module, trainer = Module("rows"), trainer_of("rows", "half done", saves)
    module.on_before_optimizer_step = lambda _: float("text" if module.global_step else 0)
    warned = cases.warned(lambda: refusal(lambda: trainer.fit(module, data_of("rows"))))
    return found | {"half done": [warned, len(list(Path("half done").rglob("*.ckpt")))]}


class Edits(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch["labels"].fill_(1)


def refusals():
    def attempt(*own, data=None, is_manual=False, **changes):
        module = Module("tokens")
        module.automatic_optimization = not is_manual
        changes |= {"gradient_clip_val": None}
        trainer = trainer_of("tokens", "refused", *own, **changes)
        return refusal(lambda: trainer.fit(module, data or data_of("tokens")))

    return {
        "accumulate_grad_batches=2": attempt(accumulate_grad_batches=2),
        "GradientAccumulation": attempt(callbacks.GradientAccumulationScheduler({1: 2})),
        "manual optimization": attempt(is_manual=True),
        "SyncBatchNorm": attempt(sync_batchnorm=True),
        "micro_batch_size": attempt(data=DataModule(cases.loader(micro_batch_size=None))),
        "DataModule(loader)": attempt(data=torch.utils.data.DataLoader(range(8))),
        "on_after_batch_transfer": attempt(Edits()),
    }


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    {"two": two, "three": three, "one": one}[sys.argv[1]]()
