"""`two` trains on two processes until it is killed. `one` resumes from each of its checkpoints."""

import sys
from pathlib import Path

import torch
import trainer_cases as cases
from accelerate import Accelerator

from samerun.accelerate import prepare

# How the loader is passed, its kind, and the batches in an optimizer's step.
RUNS = {
    "bare": ("bare", "rows", 1),
    "bare stream": ("bare", "stream", 1),
    "rows": ("glue", "rows", 1),
    "accumulating": ("glue", "rows", 2),
    "mix": ("glue", "mix", 2),
    "stream": ("glue", "stream", 2),
    "skips": ("glue", "skips", 2),
}


class Updates(list):
    """The global batches of each of the optimizer's steps."""

    def state_dict(self):
        return {"updates": list(self)}

    def load_state_dict(self, state):
        self[:] = state["updates"]


def train(name, checkpoint=None, *, saves=None, dies_after=None, kind=None, on_change="raise"):
    way, usual_kind, window = RUNS[name]
    loader = cases.loader(kind or usual_kind, workers=int(name == "mix" and bool(saves)))
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if way == "bare":
        batches = accelerator.prepare(loader)
        accelerator.register_for_checkpointing(batches)
    else:
        batches = prepare(accelerator, loader, on_change=on_change)
        next(iter(batches))  # A peek loses nothing.
    updates, pending = Updates(), []
    accelerator.register_for_checkpointing(updates)
    if checkpoint:
        accelerator.load_state(checkpoint)

    def is_done():
        return len(updates) == 5 if name == "mix" else loader.epoch == 2

    while not is_done():
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.as_tensor(batch["x"])).mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            pending.append(cases.from_all_ranks(cases.pairs(batch)))
            if accelerator.sync_gradients:
                updates.append(pending)
                pending = []
            count = sum(map(len, updates)) + len(pending)
            if saves:
                accelerator.save_state(f"{saves}/{count}")
            if count == dies_after:
                cases.die()
            if is_done():
                break
    return {"updates": updates, "scheduled": scheduler.scheduler.last_epoch}


def gathered(loader, **options):
    accelerator = Accelerator(cpu=True)
    batches = prepare(accelerator, loader, **options)
    return [
        [
            number
            for batch in batches
            for number in accelerator.gather_for_metrics(batch["id"]).tolist()
        ]
        for _ in range(2)
    ]


def two():
    report = {"whole": {name: train(name, saves=name) for name in RUNS}}
    report["gathered"] = [
        *gathered(cases.held_out(), training=False),
        *gathered(cases.held_out("stream"), training=False),
        *gathered(cases.held_out(micro_batch_size=2), training=False),
        *gathered(cases.held_out(last_batch="pad")),
    ]
    report["empty rank"] = cases.from_all_ranks([cases.refusal(lambda: gathered(cases.held_out()))])
    cases.write("two", report)
    train("accumulating", saves="killed", dies_after=8)


def one():
    report = {
        "resumed": {
            name: {path.name: train(name, path) for path in Path(name).iterdir()} for name in RUNS
        },
        "killed": train("accumulating", "killed/8"),
        "extend": train("rows", "rows/7", kind="grown", on_change="extend"),
        "changed": cases.refusal(lambda: train("rows", "rows/7", kind="grown")),
    }
    cases.write("one", report)


if __name__ == "__main__":
    {"two": two, "one": one}[sys.argv[1]]()
