"""Train an ensemble of 8 models on the same batches, and let it choose its own training data.

Each round is a grid sweep of ensemble_member.py over seeds. Between two rounds, the ensemble adds
the rows of a pool on which its members disagree most, and removes the rows whose labels it rejects.
Each member then goes on from its own weights and optimizer. The eight digests are the same under
each of these, and after any number of kills and restarts:

python examples/ensemble.py --folder runs/one --devices 1
python examples/ensemble.py --folder runs/three --devices 3
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

SAMERUN = [sys.executable, "-m", "samerun"]
MEMBER = Path(__file__).resolve().with_name("ensemble_member.py")
SEEDS = range(8)  # From 0 up: a member takes its seed for the number of its last trial.
CLASSES, CLUSTERS, DIMENSIONS = 5, 60, 12
ADDED_ROWS = 500
LEAST_BELIEF = 0.1  # A row is removed if the ensemble gives its label a lower probability.

parser = argparse.ArgumentParser()
parser.add_argument("--folder", type=Path, default="runs/ensemble")
parser.add_argument("--devices", help="GPUs, or else cores (default: all)")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--steps", type=int, default=200, help="of each member in each round")
args = parser.parse_args()

# Points in overlapping clusters, 12 for each class. One label in five is wrong, unless held out.
training, pool, held_out = np.split(np.arange(15_000), [1_000, 10_000])
draw = np.random.default_rng(0)
centres, clusters = draw.normal(size=(CLUSTERS, DIMENSIONS)), draw.integers(CLUSTERS, size=15_000)
points = draw.normal(centres[clusters], 0.7).astype(np.float32)
is_wrong = draw.random(len(points)) < 0.2
is_wrong[held_out] = False
labels = (clusters + is_wrong * draw.integers(1, CLASSES, size=len(points))) % CLASSES


def train(round, training):
    """Return each member's probabilities for every row, and its digest.

    A finished sweep returns at once, so a restart takes the same decisions again from its files.
    """
    folder = args.folder / f"round-{round}"
    folder.mkdir(parents=True, exist_ok=True)
    new = folder / "new.npz"
    np.savez(new, points=points, labels=labels, training=training, held_out=held_out)
    new.replace(folder / "data.npz")  # No member ever reads half a file.
    options = [
        f"--param=seed={','.join(map(str, SEEDS))}",
        "--search=grid",
        "--maximize=held_out_accuracy",
        *([f"--devices={args.devices}"] if args.devices else []),
    ]
    until = (round + 1) * args.steps
    member = [MEMBER, args.folder.resolve(), f"--round={round}", f"--until={until}"]
    if code := subprocess.call([*SAMERUN, "sweep", folder / "sweep", *options, *member]):
        sys.exit(code)
    shown = json.loads(subprocess.check_output([*SAMERUN, "show", folder / "sweep", "--json"]))
    if any(trial["value"] is None for trial in shown["trials"]):  # A sweep goes on without those.
        sys.exit(f"A member has failed. See {folder / 'sweep/logs'}.")
    members = [dict(np.load(folder / f"seed-{seed}.npz")) for seed in SEEDS]
    return np.stack([m["probabilities"] for m in members]), [m["digest"] for m in members]


def revise(training, pool, probabilities):
    """Return the next round's training rows and pool. No label in the pool is looked at."""
    disagreement = probabilities[:, pool].var(axis=0).sum(axis=-1)
    added = pool[np.argsort(-disagreement, kind="stable")[:ADDED_ROWS]]
    belief = probabilities.mean(axis=0)[training, labels[training]]
    return np.union1d(training[belief >= LEAST_BELIEF], added), np.setdiff1d(pool, added)


def accuracy(probabilities):
    return np.mean(probabilities[held_out].argmax(axis=1) == labels[held_out])


report, earlier = ["Round  Rows  Added  Removed (wrong)  Ensemble  Members"], training
for round in range(args.rounds):
    probabilities, digests = train(round, training)
    added, removed = np.setdiff1d(training, earlier), np.setdiff1d(earlier, training)
    removals = f"{len(removed)} ({is_wrong[removed].sum()})"
    members = " ".join(f"{accuracy(member):.1%}" for member in probabilities)
    report.append(
        f"{round:5}  {len(training):4}  {len(added):5}  {removals:>15}  "
        f"{accuracy(probabilities.mean(axis=0)):8.1%}  {members}"
    )
    print("", *report, "", sep="\n", flush=True)
    earlier, (training, pool) = training, revise(training, pool, probabilities)

for seed, digest in zip(SEEDS, digests, strict=True):
    print(f"seed {seed}: digest {digest}")
