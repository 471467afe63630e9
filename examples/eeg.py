"""Tell imagined movements apart in one second of EEG, with EEG-Inception and its augmentation.

The network is that of Zhang, Kim and Eskandarian (arXiv 2101.10932), in a small size. It reads
BrainPad's trials (Serban Cristian Tudosie, 2020, MIT): a folder for each class, with a `.npy` file
of channels by samples for each trial. Each of three seeds holds out another third of the trials.

python examples/eeg.py personal_dataset
samerun launch -n 2 examples/eeg.py personal_dataset --quick
"""

import argparse
import collections
import functools
import hashlib
import io
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import samerun as sr
from samerun.torch import Run, init

CHANNELS = 8
RATE = 250  # samples a second, so a one-second trial has a Fourier coefficient for each hertz
HUM, NOISE_FROM = 50, 100  # Hz
BANDS = (1, 4), (4, 8), (8, 13), (13, 20), (20, 30), (30, 45)  # Hz, for the baseline
FOLDS, EPOCHS = 3, 40
EXPECTED = (
    f"Pass a folder with CLASS/TRIAL.npy files, each of {CHANNELS} channels by {RATE} samples."
)


class Inception(nn.Module):
    """Convolutions over 25, 75, 125, ... samples, side by side with a max pool."""

    def __init__(self, inputs, filters, branches):
        super().__init__()
        self.bottleneck = nn.Conv1d(inputs, filters, 1)
        self.branches = nn.ModuleList(
            nn.Conv1d(filters, filters, 25 + 50 * n, padding="same") for n in range(branches)
        )
        self.pool = nn.Sequential(nn.MaxPool1d(25, 1, padding=12), nn.Conv1d(inputs, filters, 1))
        self.norm = nn.BatchNorm1d((branches + 1) * filters)

    def forward(self, x):
        narrow = self.bottleneck(x)
        joined = torch.cat([*(branch(narrow) for branch in self.branches), self.pool(x)], dim=1)
        return self.norm(joined).relu()


class EEGInception(nn.Module):
    """Six modules, with a shortcut around each three."""

    def __init__(self, channels, classes, *, filters=12, branches=3):
        super().__init__()
        width = (branches + 1) * filters
        self.stages, self.shortcuts = nn.ModuleList(), nn.ModuleList()
        for inputs in (channels, width):
            modules = [Inception(each, filters, branches) for each in (inputs, width, width)]
            self.stages.append(nn.Sequential(*modules))
            shortcut = nn.Conv1d(inputs, width, 1), nn.BatchNorm1d(width), nn.ReLU()
            self.shortcuts.append(nn.Sequential(*shortcut))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        for stage, shortcut in zip(self.stages, self.shortcuts, strict=True):
            x = stage(x) + shortcut(x)
        return self.head(x.mean(dim=2))


class BandPower(nn.Module):
    """The baseline: a linear classifier on the standardized log power of each channel and band."""

    def __init__(self, channels, classes):
        super().__init__()
        self.norm = nn.BatchNorm1d(channels * len(BANDS), affine=False, momentum=None)
        self.head = nn.Linear(channels * len(BANDS), classes)

    def forward(self, x):
        power = torch.fft.rfft(x).abs().square()
        bands = torch.cat([power[..., low:high].mean(dim=2) for low, high in BANDS], dim=1)
        return self.head(self.norm(torch.log(bands + 1e-6)))


def decode(row):
    """Return a trial without its offset and mains hum, in units of 10 microvolts, and its class."""
    try:
        trial = np.lib.format.read_array(io.BytesIO(row["bytes"])).astype(np.float64)
    except ValueError as error:
        sys.exit(f"{row['path']} is not a whole .npy file of numbers ({error}). {EXPECTED}")
    if trial.shape != (CHANNELS, RATE):
        sys.exit(f"{row['path']} has the shape {trial.shape}. {EXPECTED}")
    if not np.isfinite(trial).all():
        sys.exit(f"{row['path']} has NaN or infinity. Remove that trial.")
    spectrum = np.fft.rfft(trial)
    spectrum[:, [0, HUM]] = 0
    return (np.fft.irfft(spectrum, RATE) / 10).astype(np.float32), row["label"]


def swap_noise(sample, *, donors):
    """Replace what lies above 100 Hz with that of a random donor."""
    trial, label = sample
    donor, _ = donors[sr.rng().integers(len(donors))]  # samerun seeds this for each sample.
    spectrum = np.fft.rfft(trial)
    spectrum[:, NOISE_FROM + 1 :] = np.fft.rfft(donor)[:, NOISE_FROM + 1 :]
    return np.fft.irfft(spectrum, RATE).astype(np.float32), label


def read(folder):
    """Return the trials, sorted by class and then by name, and the names of the classes."""
    try:
        files = sr.read(folder, format="bytes", columns=["bytes", "path", "label", "class_name"])
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n{EXPECTED}")
    trials = [decode(row) for row in files]  # They are few. `files.map(decode)` would be lazy.
    if not 1 < (spread := 10 * np.median([trial.std() for trial, _ in trials])) < 1000:
        sys.exit(f"The trials vary by about {spread:.2g}. Convert them to microvolts.")
    counts = collections.Counter(row["class_name"] for row in files)
    if len(counts) < 2 or min(counts.values()) < 24:
        sys.exit(f"{folder} has the trials {dict(counts)}. It needs 24 each of 2 or more classes.")
    return sr.Dataset(trials), list(counts)


def split(trials, fold):
    """Hold out a stretch of each class. Trials that were recorded one after another are alike."""
    labels = np.array([label for _, label in trials])
    stretches = [
        np.array_split(np.flatnonzero(labels == each), FOLDS) for each in np.unique(labels)
    ]
    held_out = np.concatenate([of_class[fold] for of_class in stretches])
    return trials.select(np.setdiff1d(range(len(trials)), held_out)), trials.select(held_out)


def train(folder, model, training, held_out, *, seed, epochs, rate=0.005):
    """Return the last model's confusion matrix on `held_out`, and its digest."""
    classes = model.head.out_features
    # BatchNorm sees a micro-batch, on any number of ranks.
    options = {"global_batch_size": 32, "micro_batch_size": 16, "output": "torch"}
    loader = sr.Loader(training, **options, shuffle=True, seed=seed, last_batch="drop")
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    def loss_fn(batch):
        trials, labels = batch
        return functional.cross_entropy(model(trials), labels)

    def confusion(batch):
        trials, labels = batch
        pairs = labels * classes + model(trials).argmax(dim=1)
        return {"counts": functional.one_hot(pairs, classes**2).sum(dim=0).view(classes, classes)}

    run = Run(
        folder,
        model=model,
        optimizer=optimizer,
        loader=loader,
        extras={"schedule": schedule},
        checkpoint_every=len(loader),
    )
    for step in run.steps(until=epochs * len(loader)):
        run.backward(step, loss_fn)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return run.evaluate(sr.Loader(held_out, **options), confusion)["counts"], run.digest()


def plot(path, accuracies, confusion, names):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib` and start this again.")
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for row, by_seed in enumerate(accuracies.values()):
        left.barh(row, 100 * np.mean(by_seed), color="lightsteelblue")
        left.plot(100 * np.array(by_seed), [row] * len(by_seed), "k.")
    left.axvline(100 / len(names), color="black", linestyle="--")
    left.set_yticks(range(len(accuracies)), accuracies)
    left.set(xlim=(0, 100), xlabel="Held-out accuracy, % (dots: seeds; dashes: chance)")
    right.imshow(confusion, cmap="Blues", vmin=0, vmax=1.5 * confusion.max())
    for (row, column), count in np.ndenumerate(confusion):
        right.text(column, row, count, ha="center", va="center")
    right.set_xticks(range(len(names)), names, parse_math=False)
    right.set_yticks(range(len(names)), names, parse_math=False)
    right.set(xlabel="Predicted, with noise swapping", ylabel="Imagined")
    figure.savefig(path)
    print(f"The plot is {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the folder with a folder of trials for each class")
    parser.add_argument("--folder", type=Path, default="runs/eeg")
    parser.add_argument("--quick", action="store_true", help="one seed and a few epochs")
    args = parser.parse_args()
    seeds, epochs = (1, 3) if args.quick else (FOLDS, EPOCHS)

    if RATE <= 2 * NOISE_FROM:
        sys.exit(
            f"At {RATE} samples a second, nothing lies above {NOISE_FROM} Hz. Lower NOISE_FROM."
        )
    trials, names = read(args.data)
    # A resume compares neither code nor data in memory, so each version of them has a folder.
    version = hashlib.sha256(Path(__file__).read_bytes())
    for trial, label in trials:
        version.update(trial.tobytes() + str(label).encode())
    folder = args.folder / f"{'quick' if args.quick else 'full'}-{version.hexdigest()[:8]}"

    device = init()
    is_first = sr.World.detect().rank == 0
    show = print if is_first else lambda *_: None
    published = EEGInception(22, 4, filters=48, branches=5)
    for title, model in ("published", published), ("trained", EEGInception(CHANNELS, len(names))):
        show(f"The {title} network has {sum(p.numel() for p in model.parameters()):,} parameters.")

    confusions, digest = collections.defaultdict(list), hashlib.sha256()
    for seed in range(seeds):
        training, held_out = split(trials, fold=seed)
        augmented = training.map(functools.partial(swap_noise, donors=list(training)))
        methods = {
            "band-power": (BandPower, training, {"epochs": EPOCHS, "rate": 0.03}),  # always in full
            "inception": (EEGInception, training, {"epochs": epochs}),
            "noise-swapping": (EEGInception, augmented, {"epochs": epochs}),
        }
        for name, (network, data, settings) in methods.items():
            sr.seed_all(seed)
            model, at = network(CHANNELS, len(names)).to(device), folder / f"{name}-{seed}"
            confusion, weights = train(at, model, data, held_out, seed=seed, **settings)
            confusions[name].append(confusion)
            digest.update(weights.encode() + confusion.tobytes())

    accuracies = {name: [c.trace() / c.sum() for c in each] for name, each in confusions.items()}
    show(f"\n{'Held-out accuracy':<20}{'all':>6}  by seed and fold")
    show(f"{'chance':<20}{1 / len(names):>6.1%}")
    for name, by_seed in accuracies.items():
        total = sum(confusions[name])
        show(f"{name:<20}{total.trace() / total.sum():>6.1%} ", *(f"{a:.1%}" for a in by_seed))
    if is_first:
        plot(folder / "accuracy.png", accuracies, sum(confusions["noise-swapping"]), names)
    show(f"digest {digest.hexdigest()}")


if __name__ == "__main__":
    main()
