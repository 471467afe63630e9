"""Learn which of your transformations keep data realistic, and then augment with those.

This is TANDA (Ratner et al., NeurIPS 2017). A policy chooses sequences of transformations, and a
discriminator learns to tell their results from unlabelled data. The policy learns to fool it, and
is then frozen. The data is a disc of points, or Fashion-MNIST if you pass its folder.

python examples/augmentation.py
samerun launch -n 2 examples/augmentation.py fashion-mnist --quick
"""

import argparse
import collections
import gzip
import hashlib
import math
import sys
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

import samerun as sr
from samerun.torch import Run, init

LENGTH, DISCOUNT, DIVERSITY = 10, 0.5, 1e-4  # as in the paper
# `network(outputs)` makes a model. A transformation is `fn(batch, strength)`, where `strength` has
# a value for each row, and 1 is a small step.
Task = collections.namedtuple("Task", "unlabelled labelled test network harmless harmful")


def disc():
    """Points in a disc, whose class is their quadrant. Large moves take them out of it."""

    def move(points, strength, *, degrees, distance):
        angle = math.radians(degrees)
        return points + strength * distance * points.new_tensor([math.cos(angle), math.sin(angle)])

    def network(outputs):
        hidden = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(64, outputs))

    sr.seed_all(0)
    points = functional.normalize(torch.randn(6000, 2)) * torch.rand(6000, 1).sqrt()
    labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
    small = {f"small {d}": partial(move, degrees=d, distance=0.06) for d in range(0, 360, 36)}
    large = {f"large {d}": partial(move, degrees=d, distance=1.0) for d in range(0, 360, 72)}
    labelled, test = (points[:20], labels[:20]), (points[1000:], labels[1000:])
    return Task(points[:1000], labelled, test, network, small, large)


def read_idx(folder, name, shape):
    """Return the array in one of Fashion-MNIST's files, whose rows must have this shape."""
    path = max([*folder.glob(f"{name}*ubyte"), *folder.glob(f"{name}*ubyte.gz")], default=None)
    advice = "Pass the folder with Fashion-MNIST's four *-ubyte files, gzipped or not."
    if path is None:
        sys.exit(f"There is no {folder / name}-idx*-ubyte. {advice}")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        header = np.frombuffer(content, ">u4", count=2 + len(shape))
        array = np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(header[1], *shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"{path} is damaged, or is not Fashion-MNIST's ({error}). {advice}")
    return torch.tensor(array)


def fashion_mnist(folder):
    """Pictures of clothes, of which 1,000 keep their labels."""

    def warp(images, strength, *, by):
        matrix = torch.eye(2, 3, device=images.device) + strength[:, 0] * images.new_tensor(by)
        grid = functional.affine_grid(matrix, images.shape, align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False)

    def gamma(images, strength, *, sign):
        return images.clamp(min=0) ** (1.1 ** (sign * strength))

    def blend(images, strength, *, other):
        return images.lerp(other(images), strength.clamp(max=1))

    def network(outputs):
        first, second = nn.Conv2d(1, 16, 5, 2, padding=2), nn.Conv2d(16, 32, 5, 2, padding=2)
        hidden = first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 49, 64)
        return nn.Sequential(*hidden, nn.ReLU(), nn.Linear(64, outputs))

    splits = []
    for split in ("train", "t10k"):
        images = read_idx(folder, f"{split}-images", (28, 28))[:, None] / 255
        labels = read_idx(folder, f"{split}-labels", ()).long()
        if len(images) != len(labels) or not len(labels) or labels.max() > 9:
            sys.exit(f"{folder} must have one label from 0 to 9 for each {split} image.")
        splits.append((images, labels))
    (images, labels), test = splits

    harmless = {"mirror": lambda images, _: images.flip(-1)}
    for sign, mark in (1, "+"), (-1, "-"):
        turn, zoom, pixel = 0.04 * sign, 0.02 * sign, 2 / 28 * sign
        harmless[f"turn {mark}"] = partial(warp, by=[[0, turn, 0], [-turn, 0, 0]])
        harmless[f"zoom {mark}"] = partial(warp, by=[[zoom, 0, 0], [0, zoom, 0]])
        harmless[f"shift {mark}"] = partial(warp, by=[[0, 0, pixel], [0, 0, 0]])
        harmless[f"gamma {mark}"] = partial(gamma, sign=sign)
    harmful = {
        "upside down": lambda images, _: images.flip(-2),
        "on its side": lambda images, _: images.mT,
        "invert": partial(blend, other=lambda images: 1 - images),
        "erase": partial(blend, other=torch.zeros_like),
    }
    return Task(images, (images[:1000], labels[:1000]), test, network, harmless, harmful)


def transform(samples, transformations, choices, strengths):
    """Apply to each sample the transformation with its number in `choices`."""
    result = samples.clone()
    strengths = strengths.view(-1, *[1] * (samples.ndim - 1))
    for number, transformation in enumerate(transformations):
        if (rows := choices == number).any():
            result[rows] = transformation(samples[rows], strengths[rows])
    return result


def trajectory(samples, transformations, choices):
    """Return the samples as they are, and after each step of their rows of `choices`."""
    states = [samples]
    for step in choices.T:
        states.append(transform(states[-1], transformations, step, samples.new_ones(len(step))))
    return torch.stack(states, dim=1)


def sequences(samples, *, transformations, logits):
    choices = Categorical(logits=logits).sample((len(samples), LENGTH))
    return trajectory(samples, transformations, choices)[:, -1]


def trivial_augment(samples, *, transformations):
    """Apply one transformation, at a strength of up to 5 small steps."""
    choices = torch.randint(len(transformations), (len(samples),), device=samples.device)
    strengths = 5 * torch.rand(len(samples), device=samples.device)
    return transform(samples, transformations, choices, strengths)


def loader_of(*tensors, seed=0):
    data = torch.utils.data.TensorDataset(*tensors)
    return sr.Loader(data, global_batch_size=64, micro_batch_size=32, shuffle=True, seed=seed)


def learn_policy(folder, task, transformations, *, seed, steps):
    """Return the policy: a logit for each transformation."""
    sr.seed_all(seed)
    model = nn.ParameterDict({"logits": torch.zeros(len(transformations))})
    model.discriminator = task.network(1)
    model.to(init())
    # A logit can move by about 3 in all. Further on, a few transformations crowd out the rest.
    p_optimizer = torch.optim.Adam([model.logits], lr=3 / steps)
    d_optimizer = torch.optim.Adam(model.discriminator.parameters(), lr=1e-3)

    def discriminator_loss(batch):
        [real] = batch
        fake = sequences(real, transformations=transformations, logits=model.logits)
        doubts = functional.softplus(-model.discriminator(real))
        return (doubts + functional.softplus(model.discriminator(fake))).mean()

    def policy_loss(batch):
        [real], policy = batch, Categorical(logits=model.logits)
        choices = policy.sample((len(real), LENGTH))
        with torch.no_grad():
            states = trajectory(real, transformations, choices)
            scores = model.discriminator(states.flatten(0, 1)).view(len(real), -1)
            distances = (states - real[:, None]).square().flatten(2).mean(dim=2)
            # -log D, and a penalty of up to 1 for doing nothing.
            costs = functional.softplus(-scores) + DIVERSITY / (distances + DIVERSITY)
            returns = costs.diff(dim=1)
            for step in reversed(range(LENGTH - 1)):
                returns[:, step] += DISCOUNT * returns[:, step + 1]
        # This mean is over a micro-batch, which has the same rows on any number of ranks.
        return ((returns - returns.mean(dim=0)) * policy.log_prob(choices)).sum(dim=1).mean()

    options = {"extras": {"d_optimizer": d_optimizer}, "checkpoint_every": 50}
    loader = loader_of(task.unlabelled, seed=seed)
    run = Run(folder, model=model, optimizer=p_optimizer, loader=loader, **options)
    for step in run.steps(until=steps):
        turns = (d_optimizer, discriminator_loss), (p_optimizer, policy_loss)
        for phase, (optimizer, loss_fn) in enumerate(turns):  # Each phase has its own seeds.
            run.backward(step, loss_fn, optimizer=optimizer, phase=phase)
            optimizer.step()
            optimizer.zero_grad()
    return model.logits.detach()


def classify(folder, task, augment, *, seed, steps):
    """Train on the few labels. Return the accuracy on the test set, and the weights' digest."""
    sr.seed_all(seed)
    model = task.network(int(task.test[1].max()) + 1).to(init())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss_fn(batch):
        samples, labels = batch
        return functional.cross_entropy(model(augment(samples)), labels)

    def hits(batch):
        samples, labels = batch
        return {"right": (model(samples).argmax(dim=1) == labels).sum(), "rows": len(labels)}

    options = {"extras": {"schedule": schedule}, "checkpoint_every": 250}
    loader = loader_of(*task.labelled, seed=seed)
    run = Run(folder, model=model, optimizer=optimizer, loader=loader, **options)
    for step in run.steps(until=steps):
        run.backward(step, loss_fn)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    totals = run.evaluate(loader_of(*task.test), hits)
    return totals["right"] / totals["rows"], run.digest()


def plot(path, shares, accuracies):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib` and start this again.")
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.axvline(100 / len(shares), color="gray", linestyle="--")
    for axes, results in (left, shares), (right, accuracies):
        for name, by_seed in results.items():
            axes.plot(100 * np.array(by_seed), [name] * len(by_seed), "o", color="C0", alpha=0.6)
        axes.invert_yaxis()
    left.set_xlabel("Share of the policy, % (dashes: at the start)")
    right.set_xlabel("Test accuracy, % (a dot for each seed)")
    figure.savefig(path)
    print(f"The plot is {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?", help="the folder of Fashion-MNIST")
    parser.add_argument("--folder", type=Path, default="runs/augmentation")
    parser.add_argument("--quick", action="store_true", help="one seed and a few steps")
    args = parser.parse_args()
    task = fashion_mnist(args.data) if args.data else disc()
    seeds, policy_steps, steps = (1, 100, 50) if args.quick else (3, 300, 1500)

    by_name = task.harmless | task.harmful  # The policy is not told which are which.
    every, digest = list(by_name.values()), hashlib.sha256()

    # A resume compares neither code nor data in memory, so each version of them has a folder.
    version = hashlib.sha256(Path(__file__).read_bytes())
    sr.seed_all(0)
    few = task.unlabelled[:16]  # A transformation may be in another file, so see what it does.
    effects = [transform(few, [fn], torch.zeros(len(few)), torch.ones(len(few))) for fn in every]
    for tensor in (task.unlabelled, *task.labelled, *effects):
        version.update(tensor.contiguous().numpy())
    folder = args.folder / f"{'quick' if args.quick else 'full'}-{version.hexdigest()[:8]}"

    shares, accuracies = collections.defaultdict(list), collections.defaultdict(list)
    inside = collections.defaultdict(list)
    for seed in range(seeds):
        logits = learn_policy(folder / f"policy-{seed}", task, every, seed=seed, steps=policy_steps)
        digest.update(logits.cpu().numpy().tobytes())
        for name, share in zip(by_name, logits.softmax(0).tolist(), strict=True):
            shares[name].append(share)
        methods = {
            "none": lambda samples: samples,
            "random": partial(sequences, transformations=every, logits=torch.zeros_like(logits)),
            "trivial": partial(trivial_augment, transformations=every),
            "trivial-harmless": partial(trivial_augment, transformations=[*task.harmless.values()]),
            "learned": partial(sequences, transformations=every, logits=logits),
        }
        for name, augment in methods.items():
            at = folder / f"{name}-{seed}"
            accuracy, weights = classify(at, task, augment, seed=seed, steps=steps)
            accuracies[name].append(accuracy)
            digest.update(f"{weights} {accuracy}".encode())
            if not args.data:
                sr.seed_all(seed)
                points = augment(task.unlabelled.to(logits.device))
                inside[name].append((points.norm(dim=1) <= 1).double().mean().item())

    if sr.World.detect().rank == 0:
        harmful = {"all harmful ones": np.sum([shares[name] for name in task.harmful], axis=0)}
        tables = {"Share of the policy": shares | harmful, "Points in the disc": inside}
        for title, results in (tables | {"Test accuracy": accuracies}).items():
            if results:
                print(f"{title:<20}{'mean':>7}   by seed")
                for name, by_seed in results.items():
                    print(f"{name:<20}{np.mean(by_seed):>7.1%} ", *(f"{x:>6.1%}" for x in by_seed))
                print()
        plot(folder / "policy.png", shares, accuracies)
        print(f"digest {digest.hexdigest()}")


if __name__ == "__main__":
    main()
