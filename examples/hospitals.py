"""Predict heart disease by federated averaging over four hospitals, whose rows never meet.

It reads the four `processed.*.data` files of Heart Disease (Janosi, Steinbrunn, Pfisterer and
Detrano, 1988, CC BY 4.0), and compares with training at each hospital alone and on all rows pooled.
With `--site`, a process opens only that hospital's file, and trains only the federated model.

python examples/hospitals.py heart
samerun launch --nodes 4 --rendezvous host:29400 --run-id h examples/hospitals.py heart --site va
"""

import argparse
import csv
from pathlib import Path

import torch
from torch.nn import functional

import samerun as sr
from samerun.torch import Replicas, init

HOSPITALS = "cleveland", "hungarian", "switzerland", "va"
# A typical value and spread for each of the first ten columns. They are fixed, since statistics of
# the data would need every hospital's rows.
SCALES = {
    "age": (55, 10),
    "sex": (0.5, 0.5),
    "chest pain": (3, 1),
    "blood pressure": (130, 20),
    "cholesterol": (240, 60),
    "blood sugar": (0, 0.5),
    "resting ECG": (0.5, 1),
    "top heart rate": (140, 25),
    "angina": (0.5, 0.5),
    "ST depression": (1, 1),
}


def patient(row):
    """Return the scaled features, with 0 for a missing one, and 1.0 if the patient is ill."""
    features = []
    for text, (name, (typical, spread)) in zip(row[:10], SCALES.items(), strict=True):
        is_missing = text == "?" or (name in ("blood pressure", "cholesterol") and not float(text))
        features.append(0.0 if is_missing else (float(text) - typical) / spread)
    return torch.tensor(features), torch.tensor(float(row[13] != "0"))


def read(hospital):
    with (args.data / f"processed.{hospital}.data").open() as file:
        patients = sr.Dataset([patient(row) for row in csv.reader(file)])
    return patients.split({"train": 0.7, "held_out": 0.3})


def train(title, rows_by_name):
    """Train a replica on each set of rows, print the accuracies, and return the digest."""
    sr.seed_all(0)
    model = torch.nn.Linear(len(SCALES), 1).to(device)
    outer = torch.optim.SGD(model.parameters(), lr=1.0)  # At rate 1, it takes the replicas' mean.
    loaders = {
        name: None if rows is None else sr.Loader(rows, global_batch_size=16, shuffle=True)
        for name, rows in rows_by_name.items()
    }
    local_epoch = {name: len(loader) for name, loader in loaders.items() if loader is not None}

    def loss_fn(batch):
        features, is_ill = batch
        return functional.binary_cross_entropy_with_logits(model(features)[:, 0], is_ill)

    def hits(batch):
        features, is_ill = batch
        return {"right": ((model(features)[:, 0] > 0) == is_ill).sum(), "rows": len(is_ill)}

    replicas = Replicas(
        args.folder / title,
        model=model,
        optimizer=outer,
        loaders=loaders,
        local_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.05),
    )
    for round in replicas.rounds(until=args.rounds):
        replicas.train(round, loss_fn, steps=local_epoch)
        outer.step()
        outer.zero_grad()

    totals = replicas.evaluate(held_out, hits)  # A hospital that is down is left out.
    totals["all"] = {key: sum(each[key] for each in totals.values()) for key in ("right", "rows")}
    accuracy = {name: f"{each['right'] / each['rows']:.1%}" for name, each in totals.items()}
    show(title, *(accuracy.get(name, "down") for name in (*HOSPITALS, "all")))
    return replicas.digest()


def show(title, *cells):
    if sr.World.detect().rank == 0:
        print(f"{title:<11}" + "".join(f"{cell:>13}" for cell in cells))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path, help="the folder with the hospitals' files")
parser.add_argument("--site", choices=HOSPITALS, help="the one hospital whose file is here")
parser.add_argument("--folder", type=Path, default="runs/hospitals")
parser.add_argument("--rounds", type=int, default=30)
args = parser.parse_args()

device = init()
training, held_out = dict.fromkeys(HOSPITALS), dict.fromkeys(HOSPITALS)  # None: it is elsewhere.
for hospital in [args.site] if args.site else HOSPITALS:
    splits = read(hospital)
    training[hospital] = splits["train"]
    held_out[hospital] = sr.Loader(splits["held_out"], global_batch_size=128)

show("Trained on", *HOSPITALS, "all")
if not args.site:
    for hospital in HOSPITALS:
        train(hospital, {hospital: training[hospital]})
    train("pooled", {"pooled": [row for rows in training.values() for row in rows]})
digest = train("federated", training)
if sr.World.detect().rank == 0:
    print(f"digest {digest}")
