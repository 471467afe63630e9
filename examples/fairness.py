"""Certify a classifier's worst loss over the fair distributions that lie near the Adult census.

This follows Kang et al. (NeurIPS 2022). A *cell* is a sex and an income, and a distribution is
*fair* if both sexes have the same share of high incomes. The first bound lets only the cells'
shares change. The second lets the people within each cell change too. Both bound a loss: neither
says that the model is fair.

It reads `adult.data` and `adult.test` (B. Becker and R. Kohavi, 1996, CC BY 4.0), gzipped or not.

python examples/fairness.py adult
samerun launch -n 2 examples/fairness.py adult --rho 0.2 --loss brier
"""

import argparse
import hashlib
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import samerun as sr
from samerun.torch import Run, init, predict

FILES = "adult.data", "adult.test"
SEXES, INCOMES = ("Female", "Male"), ("<=50K", ">50K")
CELLS = [f"{sex}, {income}" for sex in SEXES for income in INCOMES]
NUMBERS, CATEGORIES, SEX, INCOME = (0, 4, 10, 11, 12), (1, 3, 5, 6, 7, 8, 9, 13), 9, 14  # columns
# A person's loss, from the probability that the model gives the true income, and its largest value.
LOSSES = {
    "error": (lambda probability: (probability <= 0.5).double(), 1),
    "brier": (lambda probability: (1 - probability).square(), 1),
    "cross-entropy": (lambda probability: -probability.log(), math.inf),
}
RISK = 0.05  # the chance that sampling has misled a bound "with sampling error"
MIXTURES = 3000
TILTS = {"shares": 0, "people": 10}  # of the mixtures for each kind of shift
CORNERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


def read(folder, name):
    """Return a file's columns, and each row's cell. Raise a ValueError if it is not Adult."""
    paths = [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
    if not paths:
        raise ValueError(f"There is no {folder / name}, gzipped or not.")
    lines = sr.read(path := paths[0], format="text")
    has_comment = lines[0]["text"].startswith("|")  # UCI's adult.test has one.
    table = sr.read(path, format="csv", skip_lines=1 if has_comment else None)
    whole = sr.Loader(table, global_batch_size=len(table), world=sr.World(0, 1)).step(0).batch
    columns = [np.array(column) for column in whole.values()]
    if len(columns) != 15:
        raise ValueError(f"{path} has {len(columns)} columns, and Adult has 15.")
    for at in NUMBERS:
        if columns[at].dtype.kind not in "if" or not all(0 <= x < math.inf for x in columns[at]):
            raise ValueError(f"Column {at + 1} of {path} must have a number from 0 in every row.")
    for at in CATEGORIES:
        columns[at] = np.char.strip(columns[at].astype(str))
    incomes = np.char.strip(columns[INCOME].astype(str), " .")  # adult.test has a full stop.
    cells = [f"{sex}, {income}" for sex, income in zip(columns[SEX], incomes, strict=True)]
    if unknown := set(cells) - set(CELLS):
        raise ValueError(f"{path} has the sex and income {min(unknown)!r}, and not one of {CELLS}.")
    if scarce := [cell for cell in CELLS if cells.count(cell) < 2]:
        raise ValueError(f"{path} has fewer than 2 rows of {scarce}.")
    return columns, np.array([CELLS.index(cell) for cell in cells])


def encode(columns, cells, *, training):
    """Return a data set of features and cells, with the scales and categories of `training`."""
    parts = [columns[at][:, None] == np.unique(training[at]) for at in CATEGORIES]
    if unseen := {str(new) for at in CATEGORIES for new in np.setdiff1d(columns[at], training[at])}:
        warnings.warn(f"No training row has {sorted(unseen)}, so they are ignored.", stacklevel=2)
    for at in NUMBERS:
        known = np.log1p(training[at])
        parts.append((np.log1p(columns[at]) - known.mean()) / (known.std() or 1))
    features = torch.tensor(np.column_stack(parts), dtype=torch.float32)
    return torch.utils.data.TensorDataset(features, torch.tensor(cells))


def train(folder, training, test, loss, *, seed, epochs):
    """Return each cell's totals on the test set, each row's loss, and the weights' digest."""
    sr.seed_all(seed)
    inputs = len(training[0][0])
    model = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 2)).to(init())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    options = {"global_batch_size": 256, "micro_batch_size": 64}
    loader = sr.Loader(training, **options, shuffle=True, seed=seed)

    def loss_fn(batch):
        features, cells = batch
        return functional.cross_entropy(model(features), cells % 2)

    def losses(batch):
        features, cells = batch
        return loss(model(features).double().softmax(dim=1).gather(1, cells[:, None] % 2))[:, 0]

    def sums(batch):
        in_cell, each = functional.one_hot(batch[1], len(CELLS)), losses(batch)[:, None]
        terms = {"rows": in_cell, "loss": in_cell * each, "square": in_cell * each**2}
        return {name: term.sum(dim=0) for name, term in terms.items()}

    run = Run(folder, model=model, optimizer=optimizer, loader=loader, checkpoint_every=50)
    for step in run.steps(until=epochs * len(loader)):
        run.backward(step, loss_fn)
        optimizer.step()
        optimizer.zero_grad()
    held_out = sr.Loader(test, **options)  # Each row counts once, and no padding does.
    return run.evaluate(held_out, sums), predict(model, held_out, losses).numpy(), run.digest()


def fair_shares(k, r):
    """Return the cells' shares, if k of the people are female and r have a low income."""
    return np.stack([k * r, k * (1 - r), (1 - k) * r, (1 - k) * (1 - r)], axis=-1)


def nearest_fair(shares):
    """Return the Hellinger distance to the nearest fair distribution, and that one's k and r."""
    sexes, overlaps, incomes = np.linalg.svd(np.sqrt(shares).reshape(2, 2))
    return math.sqrt(max(1 - overlaps[0], 0)), np.array([sexes[0, 0], incomes[0, 0]]) ** 2


def shifts(mean, deviation, most):
    """Return each cell's worst mean loss after shifts of growing size, and their overlaps with it.

    The loss is the paper's E + 2 sqrt(x (1 - x) V) + (1 - x) C with x = cos(angle)², as a square.
    A shift stands for a range: it has the loss of its far end and the overlap of its near end.
    """
    angles = np.linspace(0, np.pi / 2, 1001)
    room = np.maximum(most - mean, 1e-12)[:, None]
    kept = room * np.cos(angles[1:]) - deviation[:, None] * np.sin(angles[1:])
    return most - np.maximum(kept, 0) ** 2 / room, np.cos(angles[:-1])


def bound_box(box, shares, losses, overlaps, rho):
    """Bound the loss from above, over a square of (k, r) and every choice of the cells' shifts."""
    k, r, width = box
    q = fair_shares(*([k, r] + width * CORNERS).T)[..., None]  # by corner and cell
    middle = q.mean(axis=0)
    # This tangent lies above sqrt(q). With it, the worst point of the box is one of its corners.
    roots = (q + middle) / (2 * np.sqrt(middle))
    gains, closeness = q * losses, np.sqrt(shares)[:, None] * roots * overlaps
    # Any price on the distance gives an upper bound (weak duality). Bisect for the lowest.
    best, log_price = math.inf, 0
    for stride in 8 / 2 ** np.arange(14):
        values = gains + math.exp(log_price) * closeness
        corner = values.max(axis=2).sum(axis=1).argmax()
        worst = corner, range(len(CELLS)), values[corner].argmax(axis=1)  # a shift for each cell
        best = min(best, values[worst].sum() - math.exp(log_price) * (1 - rho**2))
        log_price += stride if closeness[worst].sum() < 1 - rho**2 else -stride
    return best


def certify(shares, losses, overlaps, rho):
    """Bound the loss of every fair distribution within `rho`, if the cells have these shifts.

    A grid over (k, r) would approach the worst loss from below. So boxes cover every (k, r), and
    the one with the highest bound is split until it is tiny. Stopping sooner would only be looser.
    """
    bounds = {(0, 0, 1): math.inf}
    while (box := max(bounds, key=bounds.get))[2] > 1e-3 and len(bounds) < 1000:
        del bounds[box]
        for corner in box[:2] + box[2] / 2 * CORNERS:
            quarter = *corner, box[2] / 2
            bounds[quarter] = bound_box(quarter, shares, losses, overlaps, rho)
    return float(min(bounds[box], losses.max()))


def certificates(totals, most, rho):
    """Return, for each kind of shift, the bound and the bound with sampling error."""
    rows, mean = totals["rows"], totals["loss"] / totals["rows"]
    shares, deviation = rows / rows.sum(), np.sqrt(np.maximum(totals["square"] / rows - mean**2, 0))
    # Nine estimates share the risk: four means (Hoeffding), four deviations (Maurer and Pontil),
    # and the distance between the sample's shares and the population's (the method of types).
    log_risk = math.log(9 / RISK)
    high_mean = np.minimum(mean + most * np.sqrt(log_risk / (2 * rows)), most)
    high_deviation = deviation * np.sqrt(rows / (rows - 1))
    high_deviation += most * np.sqrt(2 * log_risk / (rows - 1))
    far = rho + math.sqrt((3 * math.log(rows.sum() + 1) + log_risk) / (2 * rows.sum()))
    cases = (mean, deviation, rho), (high_mean, high_deviation, far)
    return {
        "shares": [certify(shares, m[:, None], 1, distance) for m, _, distance in cases],
        "people": [certify(shares, *shifts(m, d, most), distance) for m, d, distance in cases],
    }


def mixtures(losses, cells, rho, *, tilt):
    """Reweight the test set at random into fair distributions. Return their distances and losses.

    With a `tilt`, rows with a high loss also get more weight within their cells.
    """
    rng, shares = np.random.default_rng(0), np.bincount(cells) / len(cells)
    least, nearest = nearest_fair(shares)
    reach = math.sqrt(rho**2 - least**2)
    draws = 50 * MIXTURES  # around the nearest fair distribution, so that enough lie within rho
    angles = np.arcsin(np.sqrt(nearest)) + 1.5 * reach * rng.uniform(-1, 1, (draws, 2))
    q = fair_shares(*np.sin(angles.T) ** 2)
    means, overlaps = np.empty((2, *q.shape))
    for cell in range(len(CELLS)):
        own, drawn = losses[cells == cell], rng.integers(50, size=draws)  # one of 50 tilts
        weights = np.exp(np.linspace(0, tilt * reach, 50)[:, None] * own)
        weights /= weights.sum(axis=1, keepdims=True)
        means[:, cell] = (weights * own).sum(axis=1)[drawn]
        overlaps[:, cell] = np.sqrt(weights / len(own)).sum(axis=1)[drawn]
    distances = np.sqrt(np.maximum(1 - (np.sqrt(shares * q) * overlaps).sum(axis=1), 0))
    within = np.flatnonzero(distances <= rho)[:MIXTURES]
    return distances[within], (q * means).sum(axis=1)[within]


def plot(path, totals, most, losses, cells, rho):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib` and start this again.")
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    least, _ = nearest_fair(totals["rows"] / len(cells))
    rhos = least + (rho - least) * np.linspace(0, 1, 16) ** 2  # The bounds are steepest at first.
    curves = [certificates(totals, most, each) for each in rhos]
    for (name, tilt), axes in zip(TILTS.items(), figure.subplots(1, 2, sharey=True), strict=True):
        bound, with_error = np.transpose([each[name] for each in curves])
        axes.plot(rhos, with_error, "k--", label="with sampling error")
        axes.plot(rhos, bound, "k", label="bound")
        axes.plot(*mixtures(losses, cells, rho, tilt=tilt), ".", ms=1.5, label="fair mixtures")
        axes.set(xlabel="Hellinger distance", ylabel="Loss", title=f"The {name} shift")
    axes.legend()
    figure.savefig(path)
    print(f"The plot, of the last seed, is {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with adult.data and adult.test")
    parser.add_argument("--folder", type=Path, default="runs/fairness")
    parser.add_argument("--quick", action="store_true", help="one seed and one epoch")
    parser.add_argument("--loss", choices=LOSSES, default="error", help="the loss to certify")
    parser.add_argument("--rho", type=float, nargs="+", default=[0.1, 0.3, 0.5], help="distances")
    args = parser.parse_args()
    seeds, epochs = (1, 1) if args.quick else (3, 10)

    loss, most = LOSSES[args.loss]
    if math.isinf(most):
        sys.exit(
            f"The {args.loss} loss is unbounded, so a shift of any size could make it as large as "
            "it likes. Pass --loss error or --loss brier."
        )
    try:
        (known, known_cells), (columns, cells) = (read(args.data, name) for name in FILES)
    except (OSError, ValueError, sr.SampleError) as error:
        sys.exit(f"{error}\nPass the folder with {' and '.join(FILES)}, as UCI publishes them.")
    least, _ = nearest_fair(np.bincount(cells) / len(cells))
    for rho in args.rho:
        if not least < rho <= 1:
            sys.exit(
                f"--rho {rho} cannot be certified. No fair distribution lies within {least:.5f} of "
                "the test set, and no Hellinger distance is above 1. Pass one between those."
            )

    training = encode(known, known_cells, training=known)
    test, digest = encode(columns, cells, training=known), hashlib.sha256()
    # A resume compares neither code nor data in memory, so each version of them has a folder.
    version = hashlib.sha256(Path(__file__).read_bytes())
    version.update(training.tensors[0].numpy().tobytes() + known_cells.tobytes())
    folder = args.folder / f"{'quick' if args.quick else 'full'}-{version.hexdigest()[:8]}"

    for seed in range(seeds):
        at = folder / f"seed-{seed}"
        totals, losses, weights = train(at, training, test, loss, seed=seed, epochs=epochs)
        if sr.World.detect().rank != 0:
            continue
        digest.update(weights.encode())
        print(f"Seed {seed}: the {args.loss} loss is {totals['loss'].sum() / len(cells):.4f}")
        for cell, rows, total in zip(CELLS, totals["rows"], totals["loss"], strict=True):
            print(f"  {cell:<14}{rows:>7,} rows  {total / rows:.4f}")
        print("  What shifts   rho  Mixtures   Worst   Bound  With sampling error")
        for rho in args.rho:
            for name, bounds in certificates(totals, most, rho).items():
                _, tried = mixtures(losses, cells, rho, tilt=TILTS[name])
                figures = "".join(f"{each:>8.4f}" for each in (tried.max(), *bounds))
                print(f"  {name:<11}{rho:>6}{len(tried):>10,}{figures}")
                if tried.max() > bounds[0] + 1e-12:  # The two round differently.
                    sys.exit("A fair mixture lies above the bound, so the certificate is wrong.")
                digest.update(np.array(bounds).tobytes())
        print()
    if sr.World.detect().rank == 0:
        print(f"All mixtures lie under their bounds. No fair distribution is within {least:.4f}.")
        plot(folder / "certificate.png", totals, most, losses, cells, max(args.rho))
        print(f"digest {digest.hexdigest()}")


if __name__ == "__main__":
    main()
