"""An ordinary training script with faults on request, and a sweep of it as a user would run it."""

import json
import os
import sys

import samerun as sr

from harness import Python, is_running, run_python, wait_until

SCRIPT = """
import argparse, json, os, pathlib, signal, sys, time

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--does", default="train")
parser.add_argument("--steps", type=int, default=90)
args = parser.parse_args()
rank = int(os.environ.get("RANK", 0))
with open("starts.jsonl", "a") as file:
    seen = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME")}
    print(json.dumps({"pid": os.getpid(), "rank": rank, "words": sys.argv[1:], **seen}), file=file)

def once(name):
    marker = pathlib.Path(f"{name}-{args.does}-{args.lr}")
    return not marker.exists() and not marker.touch()

if args.does == "raises at once":
    raise AssertionError("width must be divisible by heads")
if args.does == "is always killed":
    os.kill(os.getpid(), signal.SIGKILL)
if args.does == "opens a file":
    open("data.txt").close()
if args.does == "cannot start again" and not once("start"):
    raise RuntimeError("the server is down")
if args.does == "nothing":
    sys.exit()

import torch
import samerun as sr
from samerun.torch import Run

sr.seed_all(0)
x = torch.randn(256, 4)
y = x.sum(1, keepdim=True).sin()
layers = torch.nn.Linear(4, args.width), torch.nn.Tanh(), torch.nn.Dropout(0.1)
model = torch.nn.Sequential(*layers, torch.nn.Linear(args.width, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
rows = torch.utils.data.TensorDataset(x, y)
loader = sr.Loader(rows, global_batch_size=32, micro_batch_size=8, shuffle=True, output="torch")
held_out = sr.Loader(rows, global_batch_size=96, micro_batch_size=16, output="torch")
run = Run("runs/alone", model=model, optimizer=optimizer, loader=loader, extras={"lr": schedule})

def loss_fn(batch):
    time.sleep(float(os.environ.get("SLEEP_S", 0)))
    return ((model(batch[0]) - batch[1]) ** 2).mean()

def errors(batch):
    return {"error": ((model(batch[0]) - batch[1]) ** 2).sum()}

for step in run.steps(until=args.steps):
    run.backward(step, loss_fn)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    while step.number == 15 and os.path.exists("hold") and args.does != "ends early":
        pathlib.Path(f"held-{os.getpid()}").touch()
        time.sleep(0.05)
    if step.number == 15:
        if args.does == "raises":
            raise ValueError("unstable")
        if args.does == "runs out of memory once" and once("fault"):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if args.does == "gets SIGTERM once" and once("fault"):
            os.kill(os.getpid(), signal.SIGTERM)
        if args.does == "ends early":
            run.save()
            break
    if (step.number + 1) % 10 == 0:
        if args.does == "validates by hand":
            with torch.no_grad():
                value = sum(errors(batch)["error"] for batch in held_out) / len(rows)
        else:
            value = run.evaluate(held_out, errors)["error"] / len(rows)
        run.log({"val": float("nan") if args.does == "diverges" else value})
"""

RANGES = "--param", "lr=log:1e-3:1", "--param", "width=8,16", "--minimize", "val"
RUNGS = "--min-steps", "10", "--max-steps", "90"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


class Sweeps:
    """A folder with the script as `train.py`."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "train.py").write_text(SCRIPT)

    def words(self, name, *options, script=("train.py",)):
        return ["-m", "samerun", "sweep", name, *map(str, options), *script]

    def start(self, name, *options, env=None, **script):
        words = self.words(name, *options, **script)
        return Python(*words, cwd=self.folder, env=ON_THE_CPU | (env or {}))

    def run(self, name, *options, code=0, **others):
        with self.start(name, *options, **others) as driver:
            result = driver.wait(500)
        assert result.code == code, result.output
        return result.output

    def show(self, name):
        code, output = run_python("-m", "samerun", "show", name, "--json", cwd=self.folder)
        assert code == 0, output
        return json.loads(output)

    def decisions(self, name):
        """Return the decision log without its first line, which has the sweep's own id."""
        return (self.folder / name / "sweep.jsonl").read_text().splitlines()[1:]

    def starts(self):
        path = self.folder / "starts.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def events(self, name, trial, kind):
        lines = (self.folder / name / "trials" / f"{trial:04d}" / "journal.jsonl").read_text()
        return [each for each in map(json.loads, lines.splitlines()) if each.get("event") == kind]

    def with_checkpoints(self, name):
        found = (self.folder / name).glob("trials/*/checkpoints/step-*")
        return sorted({int(path.parent.parent.name) for path in found})

    def alone(self, *words):
        """Run the script with plain Python, and return its value after each number of steps."""
        folder = self.folder / f"alone-{os.urandom(4).hex()}"
        folder.mkdir()
        code, output = run_python(self.folder / "train.py", *words, cwd=folder, env=ON_THE_CPU)
        assert code == 0, output
        return values_in(folder / "runs/alone")

    def hold(self):
        """Have every trial wait in its step 15, until `let_go`."""
        (self.folder / "hold").touch()

    def held(self, count):
        """Wait until that many processes are held, and return their ids."""
        wait_until(lambda: len(list(self.folder.glob("held-*"))) >= count, "trials", 400)
        return [int(path.name.removeprefix("held-")) for path in self.folder.glob("held-*")]

    def let_go(self):
        for path in [self.folder / "hold", *self.folder.glob("held-*")]:
            path.unlink()

    def wait_for_no_trials(self):
        wait_until(
            lambda: not any(is_running(each["pid"]) for each in self.starts()), "the end", 10
        )


def values_in(run_folder):
    rows = sr.history(run_folder).to_pylist()
    return {row["step"] + 1: row["val"] for row in rows if row["val"] is not None}


def command(*words):
    return [sys.executable, *words]
