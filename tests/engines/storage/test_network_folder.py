"""A run's folder on a mount that, like NFS, remembers for a while that a name was missing."""

import sys

import pytest

pytestmark = pytest.mark.engines

TRAIN = """
import os, sys, torch, samerun as sr
from samerun.torch import Run, init

if sys.argv[1] == "looks first":
    os.path.exists("runs/first/checkpoints")
init()
model = torch.nn.Linear(4, 1)
loader = sr.Loader(torch.ones(16, 4), global_batch_size=4, micro_batch_size=2)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
run = Run("runs/first", model=model, optimizer=optimizer, loader=loader, shard_optimizer=True)
for step in run.steps():
    run.backward(step, lambda batch: model(batch).mean())
print("finished at", step.number)
"""


@pytest.mark.parametrize("script", ["plain", "looks first"])
def test_a_new_run_starts_though_a_node_remembers_failed_look_ups(sandbox, script):
    sandbox.require(programs=["bindfs"])
    folders = [sandbox.folder / "server", sandbox.folder / "node"]
    for folder in folders:
        folder.mkdir()
    sandbox.run("bindfs", "-o", "negative_timeout=600", *folders)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "24340"}
    ranks = [
        sandbox.start(sys.executable, "-c", TRAIN, script, env=shared | {"RANK": str(n)}, cwd=cwd)
        for n, cwd in enumerate(folders)
    ]
    assert all("finished at 3" in rank() for rank in ranks)
