"""The same global batches through PyTorch, TensorFlow and JAX.

Run as a script, this file is one of two processes, and writes down what each framework gave it.
"""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import samerun as sr

pytestmark = pytest.mark.engines

EPOCHS = 2


def augment(i):
    noise = [random.random(), np.random.random(), sr.rng().random()]
    return {"id": i, "x": np.float32(noise)}


def make(**options):
    data = sr.Dataset(range(23)).map(augment)
    return sr.Loader(data, global_batch_size=8, shuffle=True, seed=7, last_batch="pad", **options)


def as_bytes(batch):
    ids, x = np.asarray(batch["id"]), np.asarray(batch["x"])
    return [[int(i), row.tobytes().hex()] for i, row in zip(ids, x, strict=True)]


def draw(rank):
    import jax
    import tensorflow as tf
    import torch
    from jax.experimental import multihost_utils

    import samerun.jax
    import samerun.tensorflow

    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize("127.0.0.1:7000", 2, rank, cluster_detection_method="deactivate")
    mesh = jax.sharding.Mesh(jax.devices()[::-1], ("data",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))

    for_torch, for_jax = make(output="torch", workers=2), make()
    for_tensorflow = samerun.tensorflow.dataset(make(workers=1))
    found = {"torch": [], "tensorflow": [], "jax": []}
    for _ in range(EPOCHS):
        found["torch"] += for_torch
        found["tensorflow"] += for_tensorflow
        found["jax"] += [step.batch for step in samerun.jax.steps(for_jax, rows)]
    for batches, kind in zip(found.values(), (torch.Tensor, tf.Tensor, jax.Array), strict=True):
        assert all(isinstance(column, kind) for batch in batches for column in batch.values())
    found["jax"] = multihost_utils.process_allgather(found["jax"], tiled=True)
    return {name: list(map(as_bytes, batches)) for name, batches in found.items()}


def test_the_frameworks_draw_the_same_global_batches(sandbox):
    sandbox.require(modules=["jax", "tensorflow"])
    for finish in [sandbox.start(sys.executable, __file__, env={"PROCESS": p}) for p in "01"]:
        finish()
    first, second = (json.loads((sandbox.folder / f"{p}.json").read_text()) for p in "01")

    plain = make(world=sr.World(rank=0, world_size=1))
    expected = [as_bytes(batch) for _ in range(EPOCHS) for batch in plain]
    assert len({draws for batch in expected for _, draws in batch}) == 23 * EPOCHS
    for name in ("torch", "tensorflow"):
        assert [a + b for a, b in zip(first[name], second[name], strict=True)] == expected, name
    assert first["jax"] == second["jax"] == expected


if __name__ == "__main__":
    process = os.environ["PROCESS"]
    Path(f"{process}.json").write_text(json.dumps(draw(int(process))))
