"""`samerun launch --on ray`, on a Ray that it starts and on one that is there already."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from harness import wait_until

# Ray starts a dozen Python processes, which takes minutes on two busy cores.
pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

LAUNCH = [sys.executable, "-m", "samerun", "launch", "--on", "ray"]
HANDLES = Path(__file__).with_name("handles.py")

# Not `ray start`, which reports to Ray's makers that usage statistics are off.
CLUSTER = """
import ray, time
context = ray.init(num_cpus=2, object_store_memory=100 << 20, include_dashboard=False)
print("cluster at", context.address_info["gcs_address"], flush=True)
time.sleep(3600)
"""

ALWAYS_FAILS = """
import os, time
if os.environ["RANK"] == "1":
    raise KeyError(os.environ["CAUSE"])
time.sleep(600)
"""


def test_a_local_ray_is_private_and_outlives_a_lost_worker(sandbox, training):
    sandbox.require(modules=["ray"])
    training.order(pause_at=6)
    launcher = sandbox.start(*LAUNCH, "-n2", *training.arguments())
    launcher.wait_for("of 2 paused at 6", times=2, timeout_s=400)

    daemons = launcher.process.children()
    (reporter,) = [p for p in daemons if any("dashboard.py" in word for word in p.cmdline())]
    home = reporter.environ()["HOME"]
    assert home != sandbox.env["HOME"] == training.process(0).environ()["HOME"]
    assert Path(home, "ray_bootstrap_config.yaml").exists()

    training.process(1).parent().kill()
    launcher.wait_for("rank 1 failed first (its Ray worker was lost). Restarting")
    training.order()
    training.check(launcher(timeout_s=400), world_size=2)
    assert not Path(home).exists()
    assert not (sandbox.folder / "ray_results").exists()
    wait_until(lambda: not any(daemon.is_running() for daemon in daemons), "Ray to end")


def test_handles_resize_and_stop_jobs_side_by_side(sandbox, training):
    sandbox.require(modules=["ray"])
    output = sandbox.start(sys.executable, HANDLES, "ray", *training.arguments())(timeout_s=800)
    training.check(output, world_size=2)
    assert [event["at_step"] for event in training.events("stop")] == [6]
    assert "refused: This host is too small" in output
    assert "failed first" not in output


@pytest.fixture(scope="module")
def cluster(module_sandbox):
    module_sandbox.require(modules=["ray"])
    head = module_sandbox.start(sys.executable, "-c", CLUSTER)
    head.wait_for("cluster at", timeout_s=400)
    module_sandbox.env["RAY_ADDRESS"] = re.search(r"cluster at (\S+)", head.output)[1]
    return module_sandbox


def test_on_a_cluster_a_run_outlives_a_lost_worker_and_saves_on_sigterm(cluster, training):
    training.order(pause_at=6)
    launcher = cluster.start(*LAUNCH, "--nodes=1:3", *training.arguments())
    launcher.wait_for("of 2 paused at 6", times=2, timeout_s=400)  # The cluster has room for 2.
    training.process(0).parent().kill()
    launcher.wait_for("rank 0 failed first (its Ray worker was lost). Restarting")
    training.order(pause_at=9)
    launcher.wait_for("paused at 9", timeout_s=400)
    launcher.process.send_signal(signal.SIGTERM)
    assert "continue at step 10" in launcher(code=143)

    address = f"--address={cluster.env['RAY_ADDRESS']}"
    again = cluster.start(*LAUNCH, address, *training.arguments(), env={"RAY_ADDRESS": ""})
    training.check(again(timeout_s=400), world_size=1)


def test_a_job_that_always_fails_ends_on_the_first_traceback(cluster, tmp_path):
    (tmp_path / "fails.py").write_text(ALWAYS_FAILS)
    options = ["-n2", "--max-restarts=1", "--env=CAUSE", "fails.py"]
    launcher = cluster.start(*LAUNCH, *options, cwd=tmp_path, env={"CAUSE": "the cause"})
    output = launcher(timeout_s=400, code=1)
    assert output.count("rank 1 failed first (exit code 1)") == 2
    assert output.endswith("KeyError: 'the cause'\n")


def test_awkward_names_stay_data(cluster, awkward):
    folder, (*words, undecodable) = awkward
    refusal = cluster.start(*LAUNCH, "--", *words, undecodable, cwd=folder)(code=2)
    assert "is not UTF-8" in refusal
    output = cluster.start(*LAUNCH, "--", *words, cwd=folder)(timeout_s=400)
    given = json.loads(re.search("^given (.*)", output, re.MULTILINE)[1])
    assert given[:3] == ["__main__", str(folder), words]
