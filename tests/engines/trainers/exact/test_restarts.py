"""A trainer's script under the launcher, a sweep and a pool, which all start it again."""

import json
from pathlib import Path

import pytest
from engines.trainers.trainer_launches import OFFLINE, python

import samerun as sr

from harness import wait_until

pytestmark = [
    pytest.mark.engines,
    pytest.mark.parametrize("framework", ["lightning", "transformers"]),
]

SCRIPT = Path(__file__).with_name("plain_script.py")


def start(sandbox, *arguments):
    return sandbox.start(*python(sandbox), "-m", "samerun", *arguments, env=OFFLINE)


def weights(sandbox, folder):
    return json.loads((sandbox.folder / f"{folder}.json").read_text())


def starts(folder):
    lines = map(json.loads, (folder / "journal.jsonl").read_text().splitlines())
    return [(line["at_step"], line["world_size"]) for line in lines if line.get("event") == "start"]


def test_a_sweeps_winner_retrains_alike_through_a_kill_and_a_sigterm(sandbox, framework):
    sandbox.require(modules=[framework])
    options = "--param lr=0.01:0.05 --minimize eval_loss --search asha --trials 3 --devices 2"
    rungs = "--min-steps 4 --max-steps 12 --parallel 3"
    start(sandbox, "sweep", "sweep", *options.split(), *rungs.split(), SCRIPT, framework, "named")()
    shown = json.loads(start(sandbox, "show", "sweep", "--json")())
    best, trial = shown["best"], sandbox.folder / shown["best"]["folder"]
    assert sorted(each["steps"] for each in shown["trials"]) == [6, 6, 12]
    assert [step for step, _ in starts(trial)] == [0, 6]
    assert not list((sandbox.folder / "named").rglob("*checkpoint*"))

    script = SCRIPT, framework, "run", "--mishaps", f"--lr={best['params']['lr']}"
    assert "stopped by SIGTERM at step 7" in start(sandbox, "launch", "-n", "2", *script)(code=143)
    assert "continuing from" in start(sandbox, "launch", "-n", "1", *script)()
    last_saved = 3 if framework == "lightning" else 4
    assert starts(sandbox.folder / "run") == [(0, 2), (last_saved, 2), (7, 1)]
    assert weights(sandbox, "run") == weights(sandbox, "named")
    history = sr.history(sandbox.folder / "run")
    assert history == sr.history(trial)
    assert history["eval_loss"][-1].as_py() == best["value"]
    assert "The runs are the same" in start(sandbox, "diff", "run", trial)()


def test_a_job_that_a_pool_resizes_ends_as_it_does_alone(sandbox, framework):
    sandbox.require(modules=[framework])
    (sandbox.folder / "other.py").write_text("open('hurry', 'w')")
    script = SCRIPT, framework, "in the pool", "--waits"
    start(sandbox, "pool", "submit", "pool", "--ranks", "1:2", *script)()
    server = start(sandbox, "pool", "serve", "pool", "--devices", "2", "--until-empty")
    wait_until((sandbox.folder / "on 2 ranks").exists, "the job to train", timeout_s=300)
    start(sandbox, "pool", "submit", "pool", "other.py")()
    server()
    steps, ranks = zip(*starts(sandbox.folder / "in the pool"), strict=True)
    assert set(ranks) == {1, 2}
    assert list(steps) == sorted(steps)
    assert steps[0] == 0 < steps[-1]
    sandbox.run(*python(sandbox), SCRIPT, framework, "without a pool", env=OFFLINE)
    assert weights(sandbox, "in the pool") == weights(sandbox, "without a pool")
