"""Tune classifier.py with Hyper-Tune, then train the winner alone and compare the bits.

The classifier knows nothing of the sweep. It takes its settings as flags, and logs a validation
loss after each epoch. The trials and the winner are the same under each of these, and after any
number of kills and restarts. A larger --trials goes on with a finished sweep.

python examples/tune_classifier.py --folder runs/one --devices 1
python examples/tune_classifier.py --folder runs/three --devices 3
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import samerun as sr

SAMERUN = [sys.executable, "-m", "samerun"]
STEPS_PER_EPOCH = 16

parser = argparse.ArgumentParser()
parser.add_argument("--folder", type=Path, default="runs/tune")
parser.add_argument("--devices", help="GPUs, or else cores (default: all)")
parser.add_argument("--trials", type=int, default=40)
parser.add_argument("--epochs", type=int, default=27, help="of a trial that is never dropped")
args = parser.parse_args()


def train_alone(command, name):
    """Run the classifier outside the sweep, and return what it has logged at each step."""
    subprocess.run(
        [*command, "--folder", args.folder / name], check=True, stdout=subprocess.DEVNULL
    )
    return sr.history(args.folder / name).to_pylist()


# The sweep decides which trials stop early, so the classifier's own patience never runs out.
script = Path(__file__).resolve().with_name("classifier.py")
classifier = [script, f"--epochs={args.epochs}", f"--patience={args.epochs}"]
sweep = args.folder / "sweep"
options = [
    "--param=lr=log:0.003:0.3",
    "--param=momentum=0.5:0.98",
    "--param=dropout=0:0.5",
    "--param=width=16,32,64",
    "--minimize=validation_loss",
    "--search=hypertune",
    f"--trials={args.trials}",
    f"--min-steps={STEPS_PER_EPOCH}",
    f"--max-steps={STEPS_PER_EPOCH * args.epochs}",
    *([f"--devices={args.devices}"] if args.devices else []),
]
if code := subprocess.call([*SAMERUN, "sweep", sweep, *options, *classifier]):
    sys.exit(code)
best = json.loads(subprocess.check_output([*SAMERUN, "show", sweep, "--json"]))["best"]

name, last = f"trial {best['number']}", best["steps"] - 1
default = train_alone([sys.executable, *classifier], "defaults")[last]
alone = train_alone(best["command"], f"trial-{best['number']}")[last]
print(f"\nThe validation loss and accuracy after {best['steps']} steps:")
print(f"the defaults: {default['validation_loss']}, {default['validation_accuracy']:.1%}")
print(f"{name} alone: {alone['validation_loss']}, {alone['validation_accuracy']:.1%}")
print(f"{name} in the sweep: {best['value']}")
if alone["validation_loss"] != best["value"]:
    sys.exit("The winner did not repeat.")
print("The winner repeats bit for bit.")
