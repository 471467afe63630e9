"""TensorBoard's own loaders and servers read a run's history from its event file."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest

import samerun as sr

import forked
from harness import wait_until
from workloads import linear, run_loop

pytestmark = pytest.mark.engines

PORTS = {"true": 6006, "false": 6007}  # by --load_fast: the Rust data server, and the Python one
SERVED = """
import json, sys, urllib.parse, urllib.request
def get(route, **query):
    url = f"http://127.0.0.1:{sys.argv[1]}/data/plugin/scalars/{route}"
    return json.load(urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}"))
try:
    tags = get("tags").get("a", ())
    print(json.dumps({tag: [p[1:] for p in get("scalars", run="a", tag=tag)] for tag in tags}))
except OSError:
    print("{}")
"""


def training(folder, *, kill_at=None, tensorboard=True):
    def script(rank):
        job = linear()
        run = job.run(folder, checkpoint_every=4, tensorboard=tensorboard)

        def after(step):
            run.log({"twice": 0})
            run.log({"twice": step.number, "é/<b>": 0.1})
            if step.number == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

        for until in (4, 8, 12):
            run_loop(job, run, until, after)
            run.log({"validation": job.model[2].bias})

    return script


def points_of(folder):
    """Return the history as TensorBoard should show it."""
    columns = sr.history(folder).to_pydict()
    steps = columns.pop("step")
    return {
        name: [
            [s, float(np.float32(v))] for s, v in zip(steps, values, strict=True) if v is not None
        ]
        for name, values in columns.items()
    }


def points_in_files(folder):
    """Read every event, with no purging. TensorBoard's loader verifies the checksums."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    points = {}
    for path in sorted(folder.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                points.setdefault(value.tag, []).append([event.step, value.simple_value])
    return points


def test_running_servers_show_one_curve_after_kills_and_a_resize(sandbox, tmp_path):
    sandbox.require(modules=["tensorboard"])
    folder = tmp_path / "a"

    def wait_for_servers(expected):
        for port in PORTS.values():
            wait_until(
                lambda port=port: (
                    json.loads(sandbox.run(sys.executable, "-c", SERVED, port)) == expected
                ),
                f"the server on port {port} to show {expected}",
            )

    for load_fast, port in PORTS.items():
        sandbox.start(
            *[sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path, "--host=127.0.0.1"],
            *[f"--port={port}", f"--load_fast={load_fast}", "--reload_interval=1"],
        )
    forked.endings(1, training(folder, kill_at=7))
    assert [step for step, _ in points_in_files(folder)["loss"]] == list(range(7))
    wait_for_servers(points_in_files(folder))
    forked.endings(2, training(folder, kill_at=10))
    forked.values(1, training(folder))
    assert [step for step, _ in points_of(folder)["validation"]] == [3, 7, 11]
    assert points_in_files(folder) == points_of(folder)
    wait_for_servers(points_of(folder))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorFlow's, if it is installed
def test_the_file_follows_the_journal(sandbox, tmp_path, caplog):
    sandbox.require(modules=["tensorboard"])
    folder, copy = tmp_path / "a", tmp_path / "b"
    forked.endings(1, training(folder, kill_at=6, tensorboard=False))
    assert points_in_files(folder) == {}
    training(folder)(0)
    assert points_in_files(folder) == points_of(folder)

    # A finished run, with only the files that a mirror has.
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*tfevents*"))
    training(copy)(0)
    assert points_in_files(copy) == points_of(folder)

    run = linear().run(copy, tensorboard=True)
    for step in run.steps(14):
        run.log({"left early": step.number})
        break
    run.log({"validation": 5})  # It replaces that of step 11.
    for _ in run.steps(13):
        run.log({"beyond float32": -1e300})
    with np.errstate(over="ignore"):
        assert points_in_files(copy) == points_of(copy)
    assert points_in_files(copy)["validation"][-1] == [11, 5]

    with (copy / "journal.jsonl").open("a") as file:
        file.write("damage\n")
    assert len(list(linear().run(copy, tensorboard=True).steps(15))) == 2
    assert "event file is not kept up" in caplog.messages[-1]
