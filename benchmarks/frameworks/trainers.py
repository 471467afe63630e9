"""A step of the Hugging Face Trainer and of Lightning on 2 ranks: exact, and under DDP.

Each trains a GPT-2 of 1.7M parameters with dropout on micro-batches of 8 x 64 tokens, clips, and
steps AdamW. DDP has the framework's own DataLoader and gradient accumulation, and does not look for
unused parameters. The two take turns in the same processes, a short training each, and the time
between two steps counts. Neither saves or evaluates. The exact one writes its journal.
"""

import itertools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

RANKS, MICRO, TOKENS, WARM_UP, STEPS = 2, 8, 64, 3, 8


def figures():
    from measure import Figure

    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for framework, rounds in itertools.product(TRAINERS, (1, 4)):
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "samerun", "launch", "-n", str(RANKS), __file__]
            command = [*launch, folder, framework, str(rounds)]
            subprocess.run(command, env=offline, stdout=subprocess.DEVNULL, check=True)
            times = json.loads(Path(folder, "times.json").read_text())
        ours, theirs = (statistics.median(times[name]) for name in ("exact", "DDP"))
        means = statistics.mean(times["exact"]) / statistics.mean(times["DDP"])
        detail = f"{ours * 1e3:.1f} against {theirs * 1e3:.1f} ms; by the means, {means:.3f} x"
        work = f"step / DDP: {framework}, {rounds} x {MICRO} rows a rank"
        yield Figure(work, ours / theirs, "x", at_most=1.05, detail=detail)


def loader_of(rows, rounds):
    import samerun as sr

    sizes = {"global_batch_size": RANKS * rounds * MICRO, "micro_batch_size": MICRO}
    return sr.Loader(rows, **sizes, shuffle=True)


def in_transformers(model, rows, folder, rounds, is_exact, tick):
    import transformers

    from samerun.transformers import Trainer

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_, **given):
            tick()

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=WARM_UP + STEPS,
        per_device_train_batch_size=MICRO,
        gradient_accumulation_steps=1 if is_exact else rounds,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    if is_exact:
        trainer = Trainer(model, arguments, train_dataset=loader_of(rows, rounds), exact=True)
    else:
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.add_callback(Ticks())
    trainer.train()


def in_lightning(model, rows, folder, rounds, is_exact, tick):
    import lightning.pytorch as pl
    import torch

    from samerun.lightning import DataModule, Strategy

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("train_loss", loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            tick()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=5e-5)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ddp = pl.strategies.DDPStrategy(gradient_as_bucket_view=True)
    trainer = pl.Trainer(
        strategy=Strategy() if is_exact else ddp,
        accumulate_grad_batches=1 if is_exact else rounds,
        default_root_dir=folder,
        max_steps=WARM_UP + STEPS,
        gradient_clip_val=1.0,
        accelerator="cpu",
        devices=RANKS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if is_exact:
        trainer.fit(Module(), DataModule(loader_of(rows, rounds)))
    else:
        trainer.fit(Module(), torch.utils.data.DataLoader(rows, MICRO, shuffle=True))


TRAINERS = {"transformers": in_transformers, "lightning": in_lightning}


def main(folder, framework, rounds):
    import torch
    import transformers

    import samerun as sr
    from samerun.torch import init

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    init()
    sr.seed_all(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (4096, TOKENS))]
    shape = {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": TOKENS}
    config = transformers.GPT2Config(vocab_size=256, **shape, bos_token_id=0, eos_token_id=0)
    times = {"exact": [], "DDP": []}
    for turn in range(24 if rounds == 1 else 12):
        for name in sorted(times, reverse=turn % 2 == 1):
            ticks, model = [], transformers.GPT2LMHeadModel(config)

            def tick(ticks=ticks):
                ticks.append(time.perf_counter())

            TRAINERS[framework](model, rows, f"{folder}/{turn}", rounds, name == "exact", tick)
            times[name] += [b - a for a, b in itertools.pairwise(ticks[WARM_UP - 1 :])]
    if torch.distributed.get_rank() == 0:
        Path(folder, "times.json").write_text(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:3], int(sys.argv[3]))
