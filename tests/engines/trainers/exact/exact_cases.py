"""Data with uneven token counts, and the three starts of a script that tests an exact trainer.

`two` trains every case on two ranks, and is then killed in a run. `three` trains them on three, and
finishes that run. `one` trains them alone and by a `Run`, and resumes each checkpoint of `two`.
"""

import hashlib
import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
import torch

import samerun as sr

ROWS = 25  # In batches of 10: two of four micro-batches, and one of two that leaves a rank idle.
VOCABULARY = 16
GOLDEN, LIST = Path(__file__).parents[3] / "golden/trainer-v1", "trainer-checkpoints.json"


def sample(number):
    tokens = np.random.default_rng(number).integers(1, VOCABULARY, 3 + number * 5 % 7)
    tokens[-1] = sr.rng().integers(1, VOCABULARY)  # An augmentation.
    labels = np.where(np.arange(len(tokens)) <= number % 2, -100, tokens)
    return {"input_ids": tokens.tolist(), "labels": labels.tolist()}


def padded(rows):
    def column(name, value):
        parts = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=value)

    ids = column("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": column("labels", -100)}


def loader(kind="rows", **options):
    data = sr.Dataset(range(ROWS)).map(sample)
    if kind == "mix":
        data = sr.Mix({"a": data, "b": data.select(range(5))}, weights={"a": 2, "b": 1})
    elif kind == "stream":
        data = sr.Stream(lambda: range(ROWS)).map(sample)
    sizes = {"global_batch_size": 10, "micro_batch_size": 3}
    return sr.Loader(data, **sizes | {"shuffle": kind != "stream", "seed": 3} | options)


def held_out(**options):
    data = sr.Dataset(range(100, 113)).map(sample)
    return sr.Loader(data, **{"global_batch_size": 12} | options)


def digest(model):
    state = model.state_dict().values()
    return hashlib.sha256(b"".join(t.flatten().view(torch.uint8).numpy().tobytes() for t in state))


def outcome(model, folder):
    """Return the weights' digest, and the journal's columns."""
    history = sr.history(folder).to_pydict() if sr.World.detect().rank == 0 else None
    return {"weights": digest(model).hexdigest(), "history": history}


def resumed_from_golden(framework, resume):
    """Resume the stored run, which has no journal. Return its steps, and if it is the same run."""
    folder = shutil.copytree(GOLDEN / framework, Path("golden"))
    steps = resume(folder)["history"]["step"]
    listed = (json.loads((f / LIST).read_text()) for f in (folder, GOLDEN / framework))
    return [steps, len({each["run_id"] for each in listed}) == 1]


def warned(call):
    """Return what samerun warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if "site-packages" not in each.filename]


def die(number=signal.SIGKILL):
    Path("killed").touch()
    os.kill(os.getpid(), number)
