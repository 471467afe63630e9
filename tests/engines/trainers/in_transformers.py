"""`two` trains on two processes until it is killed. `one` resumes from each of its checkpoints."""

import json
import sys
from pathlib import Path

import torch
import trainer_cases as cases
import transformers

import samerun.transformers

# The loader's kind, and the arguments of the trainer.
RUNS = {
    "rows": ("rows", {"num_train_epochs": 2}),
    "accumulating": ("rows", {"num_train_epochs": 2, "gradient_accumulation_steps": 2}),
    "by epochs": ("rows", {"num_train_epochs": 2, "save_strategy": "epoch"}),
    "mix": ("mix", {"max_steps": 5, "gradient_accumulation_steps": 2}),
    "stream": ("stream", {"max_steps": 5, "gradient_accumulation_steps": 2}),
    "skips": ("skips", {"num_train_epochs": 2, "gradient_accumulation_steps": 2}),
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, id, x, labels):
        loss = self.layer(x).mean() if self.training else id.float().mean()
        return {"loss": loss, "logits": id}


class Recording(transformers.Trainer):
    """A user's own subclass. Its checkpoints hold the global batches that it was trained on."""

    dies_after = None

    def training_step(self, model, inputs, *args):
        seen = self.state.stateful_callbacks.setdefault("seen", [])
        if len(seen) == self.dies_after:
            cases.die()
        seen.append(cases.from_all_ranks(cases.pairs(inputs)))
        return super().training_step(model, inputs, *args)

    def seen(self, checkpoint=None):
        self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return self.state.stateful_callbacks["seen"]


class Trainer(samerun.transformers.Trainer, Recording):
    pass


def trainer_of(name, folder="unused", *, kind=None, workers=0, on_change="raise", **options):
    usual_kind, usual = RUNS[name]
    saving = {"save_strategy": "no"} if folder == "unused" else {}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        disable_tqdm=True,
        **{"save_steps": 1, **usual, **saving, **options},
    )
    return Trainer(
        Model(),
        arguments,
        train_dataset=cases.loader(kind or usual_kind, workers=workers),
        eval_dataset={"rows": cases.held_out()},
        compute_metrics=lambda result: {"ids": result.predictions.tolist()},
        on_change=on_change,
    )


def two():
    report = {"whole": {name: trainer_of(name, name).seen() for name in RUNS}}
    trainer = trainer_of("rows", workers=1, eval_strategy="steps", eval_steps=3)
    report["evaluating"], report["metrics"] = trainer.seen(), trainer.evaluate()
    report["predicted"] = [
        trainer.predict(loader).predictions.tolist()
        for loader in (
            cases.held_out(),
            cases.held_out("stream"),
            cases.held_out(micro_batch_size=2, last_batch="pad"),
        )
    ]
    cases.write("two", report)
    trainer = trainer_of("accumulating", "killed")
    trainer.dies_after = 8
    trainer.train()


def one():
    report = {
        "resumed": {
            name: {path.name: trainer_of(name).seen(path) for path in Path(name).glob("check*")}
            for name in RUNS
        },
        "killed": trainer_of("accumulating", "killed").seen("killed/checkpoint-4"),
    }
    trainer = trainer_of("rows")
    report["again"] = [trainer.seen(), trainer.seen()]
    saved, early = "rows/checkpoint-7", "rows/checkpoint-2"
    report["extend"] = trainer_of("rows", kind="grown", on_change="extend").seen(saved)
    report["next_epoch"] = trainer_of("rows", kind="reseeded", on_change="next_epoch").seen(early)
    report["changed"] = cases.refusal(lambda: trainer_of("rows", kind="grown").seen(saved))
    path = Path(saved, "trainer_state.json")
    state = json.loads(path.read_text())
    report["stored"] = state["stateful_callbacks"].pop("samerun")
    path.write_text(json.dumps(state))
    report["foreign"] = cases.refusal(lambda: trainer_of("rows").seen(saved))
    bare = Recording(Model(), trainer.args, train_dataset=cases.loader("rows"))
    report["bare"] = cases.refusal(bare.train)
    cases.write("one", report)


if __name__ == "__main__":
    {"two": two, "one": one}[sys.argv[1]]()
