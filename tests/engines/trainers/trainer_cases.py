"""The loaders that the trainers' scripts run, and what a plain process makes of them."""

import json
import os
import signal
from pathlib import Path

import numpy as np

import samerun as sr

ROWS = 27  # In batches of 6: four whole ones and one of 3.
HELD_OUT = 13  # The last batch of 6 has one row, so one of two ranks has none.


def sample(number):
    return {"id": number, "x": np.float32([number / 30, sr.rng().random()]), "label": number % 2}


def rows(count, first=0):
    return sr.Dataset(range(first, first + count)).map(sample)


def items(count):
    return sr.Stream(lambda: range(count)).map(sample)


def loader(kind, **options):
    data = rows(ROWS)
    options = {"global_batch_size": 6, "shuffle": kind != "stream", "seed": 3, **options}
    if kind == "mix":
        data = sr.Mix({"a": data, "b": rows(5, 100)}, weights={"a": 2, "b": 1})
    elif kind == "stream":
        data = items(ROWS)
    elif kind == "grown":
        data = rows(ROWS + 12)
    elif kind == "reseeded":
        options["seed"] = 4
    elif kind == "skips":
        options["skip_steps"] = [range(1, 2), range(4, 6)]
    return sr.Loader(data, **options)


def held_out(kind="rows", **options):
    data = items(HELD_OUT) if kind == "stream" else rows(HELD_OUT)
    return sr.Loader(data, global_batch_size=6, **options)


def pairs(batch):
    """Return each row's id and random draw."""
    return [
        list(pair) for pair in zip(batch["id"].tolist(), batch["x"][:, 1].tolist(), strict=True)
    ]


def expected(kind, until=10):
    return [pairs(step.batch) for step in loader(kind, world=sr.World(0, 1)).steps(until=until)]


def expected_after_change(kind, on_change, *, at, until):
    before, after = loader("rows"), loader(kind)
    head = [pairs(step.batch) for step in before.steps(until=at)]
    after.load_state_dict(before.state_dict(), on_change=on_change)
    return head + [pairs(step.batch) for step in after.steps(until=until)]


def from_all_ranks(values):
    import torch.distributed as dist

    if not dist.is_initialized():
        return values
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, values)
    return [value for share in shares for value in share]


def refusal(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


def write(name, report):
    if sr.World.detect().rank == 0:
        Path(f"{name}.json").write_text(json.dumps(report))


def die():
    from_all_ranks([])  # Rank 0 has finished writing.
    os.kill(os.getpid(), signal.SIGKILL)
