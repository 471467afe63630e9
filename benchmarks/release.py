"""This tree beside the last release, in one process and taking turns. It may be 2% slower.

The release's source comes from git, and is imported under another name. `BENCH_RELEASE` names
another commit, or a folder that holds its `src`. The loading figures time `for batch in loader`.
"""

import functools
import gc
import importlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from measure import Figure, endless

RELEASE = os.environ.get("BENCH_RELEASE", "9f0a14d")
PACKAGES = "samerun", "released"
ORDERS = PACKAGES, PACKAGES[::-1]
ROWS, LENGTH, BATCH, MICRO = 200_000, 1024, 64, 8
TRIALS, WARM_UP = 12, 256


def figures():
    with tempfile.TemporaryDirectory() as folder:
        unpack_release(Path(folder))
        sys.path.insert(0, folder)
        yield from loading(Path(folder))
        yield from training(folder)


def unpack_release(folder):
    source = Path(RELEASE, "src/samerun")
    if not source.is_dir():
        root = Path(__file__).parents[1]
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=root)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
        source = folder / "src/samerun"
    for path in source.rglob("*.py"):
        renamed = folder / "released" / path.relative_to(source)
        renamed.parent.mkdir(parents=True, exist_ok=True)
        renamed.write_text(re.sub(r"\bsamerun\b", "released", path.read_text()))


class Labelled:
    def __init__(self):
        self.features = torch.randn(ROWS, 64)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.features[index], index % 10


class Masked(Labelled):
    mask = torch.ones(128, 128, dtype=torch.bool).tril()

    def __getitem__(self, index):
        return self.features[index], self.mask


def add_noise(sample):
    return sample[0] + torch.rand(1)


def loading(folder):
    random, labelled = np.random.default_rng(0), Labelled()
    tokens, lines = folder / "tokens.bin", folder / "rows.jsonl"
    random.integers(50_257, size=(ROWS, LENGTH), dtype=np.uint16).tofile(tokens)
    lines.write_text("".join(f'{{"id": {n}, "text": "{"word " * 90}"}}\n' for n in range(ROWS)))
    yield batches("token windows", lambda sr: sr.tokens(tokens, length=LENGTH))
    yield batches("JSON Lines", lambda sr: sr.read(lines))
    yield batches("(tensor, label)", lambda sr: labelled)
    yield batches("(tensor, label), 2 workers", lambda sr: labelled, workers=2)
    yield batches("a random transform", lambda sr: sr.Dataset(labelled).map(add_noise))
    masked = Masked()
    yield batches("(tensor, one shared mask)", lambda sr: masked)


def batches(work, make_data, workers=0):
    trials = [seconds_per_batch(make_data, workers, order) for order in ORDERS * (TRIALS // 2)]
    ratios = [trial["samerun"] / trial["released"] for trial in trials]
    error = statistics.stdev(ratios) / TRIALS**0.5
    rates = (BATCH / statistics.mean(trial[name] for trial in trials) / 1e3 for name in PACKAGES)
    detail = "+- {:.3f}; {:,.0f}k against {:,.0f}k samples/s".format(error, *rates)
    work = f"{work}: time / the release's"
    return Figure(work, statistics.mean(ratios), "x", at_most=1.02, detail=detail)


def seconds_per_batch(make_data, workers, order):
    """Time two new loaders in turns that are shorter than the machine's swings of speed.

    Every turn counts, so that a check that runs now and then is not lost as it is in a median.
    """
    options = {"global_batch_size": BATCH, "shuffle": True, "workers": workers}
    packages = {name: importlib.import_module(name) for name in order}
    loaders = {name: sr.Loader(make_data(sr), **options) for name, sr in packages.items()}
    loops = {name: endless(loader) for name, loader in loaders.items()}
    for loop in loops.values():
        deque(islice(loop, WARM_UP), maxlen=0)
    gc.freeze()  # Walking all of torch's objects would cost one side ten turns.
    seconds, counts = dict.fromkeys(order, 0.0), dict.fromkeys(order, 0)
    for name in (*order, *reversed(order)) * 50:
        if workers:
            time.sleep(0.005)  # The other loader's workers fill their queues and go quiet.
            deque(islice(loops[name], 16), maxlen=0)  # These were loaded off the clock.
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < (0.03 if workers else 0.01):
            deque(islice(loops[name], 8), maxlen=0)
            counts[name] += 8
        seconds[name] += elapsed
    for loader in loaders.values():
        loader.close()
    return {name: seconds[name] / counts[name] for name in order}


def training(folder):
    has_gpu = torch.cuda.is_available()
    ranks = min(torch.cuda.device_count() or 2, 2)
    for size, steps in (("1.7M", 400), ("86M", 30))[: 2 if has_gpu else 1]:
        launch = [sys.executable, "-m", "samerun", "launch", "-n", str(ranks), __file__]
        output = subprocess.check_output([*launch, folder, size, str(steps)])
        ours, theirs = json.loads(output.splitlines()[-1]).values()
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        detail = " against ".join(f"{statistics.median(t) * 1e3:.1f} ms" for t in (ours, theirs))
        work = f"step / the release's: {size}, {ranks} x {'cuda' if has_gpu else 'cpu'}"
        yield Figure(work, ratio, "x", at_most=1.02, detail=detail)


def steps_of(package, folder, size):
    from training import MODELS

    from samerun._demo.gpt import Gpt

    sr, sr_torch = map(importlib.import_module, (package, f"{package}.torch"))
    device, shape = sr_torch.init(), MODELS[size]
    sr.seed_all(0)
    model = Gpt(**shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = np.random.default_rng(0).integers(256, size=(1 << 14, shape["context"] + 1), dtype="u1")
    sizes = {"global_batch_size": torch.distributed.get_world_size() * MICRO}
    loader = sr.Loader(data, **sizes, micro_batch_size=MICRO, shuffle=True, output="torch")
    make_run = functools.partial(sr_torch.Run, model=model, optimizer=optimizer, loader=loader)
    run = make_run(f"{folder}/{package}-{size}", checkpoint_every=None)
    for step in run.steps(until=10**6):
        run.backward(step, model)
        run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def main(folder, size, steps):
    def finished():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        torch.distributed.all_reduce(torch.zeros(1))  # A step lasts until its slowest rank is done.
        return time.perf_counter()

    sys.path.insert(0, folder)
    loops = {package: steps_of(package, folder, size) for package in PACKAGES}
    times = {package: [] for package in PACKAGES}
    for package in PACKAGES * 5:
        next(loops[package])
    for package in (*PACKAGES, *reversed(PACKAGES)) * (int(steps) // 2):
        start = finished()
        next(loops[package])
        times[package].append(finished() - start)
    for package in reversed(PACKAGES):
        loops[package].close()
    if torch.distributed.get_rank() == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
