"""The padding that `lengths=` saves on GSM8K, and how soon `weights=` reaches a step.

GSM8K's test split is `jsonl/gsm8k_test.jsonl` in the folder that `SAMERUN_SAMPLE_FILES` names. Each
micro-batch is padded to its longest row, and a token is a byte of UTF-8.
"""

import os
import statistics
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

import samerun as sr

from measure import Figure, new_process
from pipelines import workloads
from pipelines.harness import ROUNDS

MICRO_BATCHES = 8
SAMPLES, BATCH = workloads.scaled(10_000_000), 256
LAST_STEP = SAMPLES // BATCH - 1


def figures():
    path = Path(os.environ.get("SAMERUN_SAMPLE_FILES", ""), "jsonl/gsm8k_test.jsonl")
    if path.exists():
        yield from padding_saved(sr.read(path))
    else:
        print(f"Leaving out lengths=: SAMERUN_SAMPLE_FILES has no {path.name}.", file=sys.stderr)
    work = f"{SAMPLES / 1e6:g}M weights"
    for step in (0, LAST_STEP, 10**12):
        yield Figure(f"{work}, step {step:,}", median_s(samerun_step, step), "s", at_most=1)
    for step in (0, LAST_STEP):
        yield Figure(f"{work}, step {step:,}: torch", median_s(torch_step, step), "s")


def padding_saved(data):
    texts = data.map(lambda row: f"{row['question']}\n{row['answer']}".encode())
    lengths = [len(texts[i]) for i in range(len(texts))]
    for rows in (4, 8, 32):
        plain, by_length = padding(texts, rows, None), padding(texts, rows, lengths)
        shares = [f"{each / (each + sum(lengths)):.0%}" for each in (plain, by_length)]
        work = f"GSM8K, micro-batches of {rows}: padding sorted / not"
        detail = f"{shares[1]} of the tokens, against {shares[0]}"
        yield Figure(work, by_length / plain, "x", at_most=0.5, detail=detail)


def padding(texts, rows, lengths):
    """Return the tokens of padding in one shuffled epoch."""
    sizes = {"global_batch_size": MICRO_BATCHES * rows, "micro_batch_size": rows}
    loader = sr.Loader(texts, shuffle=True, lengths=lengths, **sizes)
    batches = [list(map(len, m.batch)) for step in loader.steps() for m in step.micro_batches]
    return sum(max(batch) * len(batch) - sum(batch) for batch in batches)


def median_s(job, step):
    def once():
        with new_process() as process:
            return process.submit(job, step).result()

    return statistics.median(once() for _ in range(ROUNDS))


def samerun_step(step):
    """Return the seconds from an array of weights to a step's batch."""
    weights, data = np.random.default_rng(0).random(SAMPLES), np.arange(SAMPLES)
    start = time.perf_counter()
    sr.Loader(data, weights=weights, global_batch_size=BATCH).step(step)
    return time.perf_counter() - start


def torch_step(step):
    """The same, with torch's sampler. It reaches a step by drawing all the earlier ones."""
    from torch.utils.data import WeightedRandomSampler

    weights, data = np.random.default_rng(0).random(SAMPLES), np.arange(SAMPLES)
    start = time.perf_counter()
    ids = islice(WeightedRandomSampler(weights, SAMPLES), step * BATCH, (step + 1) * BATCH)
    data.take(list(ids))
    return time.perf_counter() - start
