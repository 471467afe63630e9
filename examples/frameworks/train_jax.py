"""Fit a line with JAX, on all devices. Run it again and it goes on from its checkpoint.

python train_jax.py [--until STEP]

For several processes, add `--coordinator HOST:PORT` and start it under any launcher.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import samerun as sr
import samerun.jax

parser = argparse.ArgumentParser()
parser.add_argument("--until", type=int, default=100)
parser.add_argument("--coordinator")
args = parser.parse_args()
if args.coordinator:
    world = sr.World.detect()
    jax.distributed.initialize(
        args.coordinator, world.world_size, world.rank, cluster_detection_method="deactivate"
    )


def sample(_):
    x = sr.rng().normal(size=3)
    return {"x": x, "y": x @ [1.0, -2.0, 3.0]}


@jax.jit
def update(weights, batch, mask, seed):
    def loss(weights):
        x = batch["x"] + 0.01 * jax.random.normal(jax.random.key(seed), batch["x"].shape)
        return jnp.mean((x @ weights - batch["y"]) ** 2, where=mask)

    return weights - 0.1 * jax.grad(loss)(weights)


loader = sr.Loader(sr.Dataset(range(1001)).map(sample), global_batch_size=48, shuffle=True, seed=7)
rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
weights, checkpoint = np.zeros(3, np.float32), Path("line.json")
if checkpoint.exists():
    saved = json.loads(checkpoint.read_text())
    weights = np.array(saved["weights"], np.float32)
    loader.load_state_dict(saved["loader"])

for step in samerun.jax.steps(loader, rows, until=args.until):
    weights = update(weights, step.batch, step.mask, step.seed)
    if (step.number + 1) % 10 == 0 and jax.process_index() == 0:
        draft = checkpoint.with_suffix(".tmp")
        draft.write_text(json.dumps({"weights": weights.tolist(), "loader": loader.state_dict()}))
        draft.replace(checkpoint)
        print(f"step {step.number + 1}: weights", *(f"{w:.1f}" for w in weights.tolist()))
jax.block_until_ready(weights)
