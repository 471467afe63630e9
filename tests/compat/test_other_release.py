"""Checkpoints move between releases of torch and Python. `make test-torch` names the other one."""

import json
import os
import subprocess
import sys

import pytest

from harness import TESTS

OTHER = os.environ.get("SAMERUN_OTHER_PYTHON")
SCRIPT = """
import json, pathlib, sys, warnings
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from samerun.torch import init
from workloads import bits, gpt, run_loop

def state():
    moments = [bits(value) for each in job.optimizer.state.values() for value in each.values()]
    return [run.digest(), sorted(moments), job.optimizer.param_groups[0]["lr"]]

folder, until = sys.argv[1], int(sys.argv[2])
init()
job, mesh = gpt(), None
job.optimizer.param_groups[0]["made_from"] = pathlib.Path("config.toml")
if torch.distributed.get_world_size() > 1:
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    fully_shard(job.model, mesh=mesh)
    job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
with warnings.catch_warnings(record=True, action="always") as caught:
    run = job.run(folder, mesh=mesh)
report = {"torch": torch.__version__, "warnings": [str(each.message) for each in caught]}
report |= {"first": state(), "steps": len(run_loop(job, run, until)), "last": state()}
if torch.distributed.get_rank() == 0:
    with open(f"{folder}/{until}.json", "w") as file:
        json.dump(report, file)
"""


@pytest.mark.skipif(not OTHER, reason="SAMERUN_OTHER_PYTHON names no other environment")
def test_a_run_goes_to_another_release_and_comes_back(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)

    def train(python, ranks, until):
        command = [python, "-m", "samerun", "launch", "-n", ranks, "--max-restarts", 0]
        command += [script, tmp_path / "run", until]
        environment = os.environ | {"PYTHONPATH": str(TESTS)}
        subprocess.run(list(map(str, command)), env=environment, check=True, timeout=200)
        return json.loads((tmp_path / f"run/{until}.json").read_text())

    here, there, back = train(sys.executable, 2, 2), train(OTHER, 1, 4), train(sys.executable, 1, 6)
    for before, after in ((here, there), (there, back)):
        assert (after["first"], after["steps"]) == (before["last"], 2)
        is_warned = any(f"torch was {before['torch']}" in text for text in after["warnings"])
        assert is_warned == (before["torch"] != after["torch"]), after["warnings"]
