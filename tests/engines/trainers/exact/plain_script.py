"""A script as a user has it, which passes its trainer no checkpoint. It can kill or slow itself."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import exact_cases as cases
import torch
import torch.nn.functional as F

import samerun as sr

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("folder")
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--mishaps", action="store_true", help="SIGKILL in step 5, then SIGTERM in 7")
parser.add_argument("--waits", action="store_true", help="take slow steps until the second start")
flags = parser.parse_args()
STEPS = 300 if "pool" in flags.folder else 12


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(cases.VOCABULARY, cases.VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        logits = F.dropout(self.embedding(input_ids), 0.2, self.training)
        return {"loss": F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])}


def after_step(steps):
    world = sr.World.detect()
    for step, number in ((5, signal.SIGKILL), (7, signal.SIGTERM)):
        is_due = flags.mishaps and steps == step and world.rank == world.world_size - 1
        if is_due and not (mark := Path(f"had {number.name}")).exists():
            mark.touch()
            os.kill(os.getpid(), number)
    if flags.waits and not Path("hurry").exists():
        Path(f"on {world.world_size} ranks").touch()
        time.sleep(0.3)


def in_transformers():
    from transformers import TrainerCallback, TrainingArguments

    from samerun.transformers import Trainer

    class Hook(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    often = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 4, "save_total_limit": 1}
    arguments = TrainingArguments(
        flags.folder,
        **often if STEPS == 12 else {"save_strategy": "no"},
        max_steps=STEPS,
        learning_rate=flags.lr,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = {"train_dataset": train, "eval_dataset": held_out}
    Trainer(model, arguments, **data, callbacks=[Hook()], exact=True).train()


def in_lightning():
    import lightning.pytorch as pl

    from samerun.lightning import DataModule, Strategy

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("eval_loss", self.training_step(batch))

        def on_train_batch_end(self, *_):
            after_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), flags.lr)

    trainer = pl.Trainer(
        strategy=Strategy(),
        default_root_dir=flags.folder,
        max_steps=STEPS,
        enable_checkpointing=STEPS == 12,
        limit_val_batches=None if STEPS == 12 else 0,
    )
    trainer.fit(Module(), DataModule(train, val=held_out))


sr.seed_all(0)
model = Model()
train, held_out = cases.loader(collate=cases.padded), cases.held_out(collate=cases.padded)
{"transformers": in_transformers, "lightning": in_lightning}[flags.framework]()
if sr.World.detect().rank == 0:
    Path(f"{flags.folder}.json").write_text(json.dumps(cases.digest(model).hexdigest()))
