"""`samerun sweep` on a real Slurm and a real Ray, and of a Hydra script."""

import sys

import psutil
import pytest

from harness import wait_until
from sweeps import Sweeps

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

SEARCH = "--param", "lr=0.01,0.03,0.1", "--minimize", "val", "--search", "asha", "--trials", 3
SEARCH += "--min-steps", 10, "--max-steps", 30
ONE_TRIAL = "--param", "lr=0.05", "--minimize", "val", "--search", "grid"

CLUSTER = """
import ray, time
context = ray.init(num_cpus=2, object_store_memory=100 << 20, include_dashboard=False)
print("cluster at", context.address_info["gcs_address"], flush=True)
time.sleep(3600)
"""

HYDRA = """
import hydra, torch, samerun as sr
from samerun.torch import Run

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    assert config.optim.lr < 1, "too high"
    sr.seed_all(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config.optim.lr)
    loader = sr.Loader(torch.ones(8, 1), global_batch_size=4, micro_batch_size=2)
    run = Run("run", model=model, optimizer=optimizer, loader=loader)
    for step in run.steps(until=9):
        run.backward(step, lambda batch: model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        run.log({"val": config.optim.lr + sum(config.sizes)})

main()
"""


@pytest.fixture(scope="module")
def on_this_host(tmp_path_factory):
    sweeps = Sweeps(tmp_path_factory.mktemp("local"))
    sweeps.run("s", *SEARCH)
    return sweeps.decisions("s")


def trials_in(sweeps):
    """Return the ranks that run. Their ids in a sandbox are not the ones that are seen here."""
    processes = psutil.process_iter(["cmdline", "cwd"])
    here = (each for each in processes if each.info["cwd"] == str(sweeps.folder))
    return [each for each in here if any(w.endswith("rank.py") for w in each.info["cmdline"] or ())]


def kill_a_trial_then_the_driver(sweeps, driver):
    sweeps.held(1)
    (trial,) = trials_in(sweeps)  # The two that were not promoted hold no device.
    trial.kill()
    sweeps.held(2)
    driver.process.kill()
    wait_until(lambda: not trials_in(sweeps), "the trial to die with its driver", 60)
    sweeps.let_go()


def test_on_slurm_a_sweep_takes_an_allocation_or_uses_its_own(slurm, tmp_path, on_this_host):
    sweeps = Sweeps(tmp_path)
    command = sys.executable, *sweeps.words("s", *SEARCH, "--on", "slurm", "--devices", 2)
    sweeps.hold()
    kill_a_trial_then_the_driver(sweeps, slurm.start(*command, cwd=tmp_path))
    wait_until(lambda: not slurm.run("squeue", "--noheader"), "the allocation to end")
    slurm.run("salloc", "--ntasks=2", *command, cwd=tmp_path)
    assert sweeps.decisions("s") == on_this_host


@pytest.mark.parametrize(
    ("size", "count"), [("--ntasks=4 --ntasks-per-node=2 --gpus-per-task=1", 4), ("--gpus=3", 3)]
)
def test_in_a_batch_job_each_trial_has_a_gpu_of_its_own(slurm, tmp_path, size, count):
    sweeps = Sweeps(tmp_path)
    search = "--param", "lr=1,2,3,4", "--minimize", "val", "--search", "grid", "--on", "slurm"
    (tmp_path / "train.py").write_text(
        "import os, pathlib, time\n"
        "pathlib.Path('on-{SLURMD_NODENAME}-{CUDA_VISIBLE_DEVICES}'.format(**os.environ)).touch()\n"
        "time.sleep(600)\n"
    )
    (tmp_path / "job.sh").write_text('#!/bin/sh\nexec "$@"\n')
    sbatch = "sbatch", "--nodelist=n1,n2", *size.split(), "job.sh"
    slurm.run(*sbatch, sys.executable, *sweeps.words("s", *search), cwd=tmp_path)
    try:
        wait_until(lambda: len(list(tmp_path.glob("on-*"))) >= count, "a trial on each")
    finally:
        slurm.run("scancel", "--user=root")
    found = sorted(path.name for path in tmp_path.glob("on-*"))
    assert found == ["on-n1-0", "on-n1-1", "on-n2-0", "on-n2-1"][:count]
    wait_until(lambda: not slurm.run("squeue", "--noheader"), "the job to end")
    assert '"result"' not in "".join(sweeps.decisions("s"))


def test_on_slurm_a_trial_is_widened_and_loses_no_step(slurm, tmp_path):
    sweeps = Sweeps(tmp_path)
    words = sweeps.words("s", *ONE_TRIAL, "--on", "slurm", script=("train.py", "--steps=1000"))
    command = "salloc", "--nodes=1", "--ntasks=2", sys.executable, *words
    salloc = slurm.start(*command, cwd=tmp_path, env={"SLEEP_S": "0.1"})
    wait_until(lambda: len(sweeps.starts()) == 3, "two ranks", 200)
    wait_until(lambda: len(sweeps.events("s", 0, "start")) == 2, "their loop", 200)
    salloc.process.children()[0].terminate()
    salloc(code=143)
    starts, stops = sweeps.events("s", 0, "start"), sweeps.events("s", 0, "stop")
    assert [each["world_size"] for each in starts] == [1, 2]
    assert (len(stops), stops[0]["at_step"]) == (2, starts[1]["at_step"])


def test_a_lost_slurm_node_costs_no_result(slurm, tmp_path, on_this_host):
    sweeps = Sweeps(tmp_path)
    salloc = "salloc", "--no-kill", "--nodelist=n2,n3", "--ntasks=2", sys.executable
    sweeps.hold()
    driver = slurm.start(*salloc, *sweeps.words("s", *SEARCH, "--on", "slurm"), cwd=tmp_path)
    sweeps.held(1)
    update = "scontrol", "update", f"nodename={sweeps.starts()[-1]['SLURMD_NODENAME']}"
    slurm.run(*update, "state=down", "reason=test")
    try:
        driver.wait_for("starts again")
        sweeps.let_go()
        driver()
    finally:
        slurm.run(*update, "state=resume")
    assert sweeps.decisions("s") == on_this_host


def test_on_a_ray_cluster_and_on_a_private_ray(sandbox, tmp_path, on_this_host):
    sandbox.require(modules=["ray"])
    head = sandbox.start(sys.executable, "-c", CLUSTER)
    head.wait_for("cluster at")
    address = head.output.partition("cluster at ")[2].split()[0]
    sweeps = Sweeps(tmp_path)
    sweeps.hold()
    words = sweeps.words("s", *SEARCH, "--on", "ray", "--address", address)
    kill_a_trial_then_the_driver(sweeps, sandbox.start(sys.executable, *words, cwd=tmp_path))
    head.process.terminate()
    sandbox.run(sys.executable, *sweeps.words("s", *SEARCH, "--on", "ray"), cwd=tmp_path)
    assert sweeps.decisions("s") == on_this_host


def test_a_hydra_script_gets_overrides(tmp_path):
    sweeps = Sweeps(tmp_path)
    (tmp_path / "train.py").write_text(HYDRA)
    (tmp_path / "config.yaml").write_text("optim: {lr: 0.5}\n")
    search = "--minimize", "val", "--search", "grid", "--max-steps", 3, "--hydra", "--devices", 1
    sizes = "--param", "+sizes=[1,2]"
    assert "Could not override 'lr'" in sweeps.run("s", "--param", "lr=1,2", *search, code=2)
    sweeps.run("s", "--param", "optim.lr=2,0.25", *sizes, *search)
    results = [(trial["error"], trial["value"]) for trial in sweeps.show("s")["trials"]]
    assert results == [("AssertionError: too high", None), (None, 3.25)]
