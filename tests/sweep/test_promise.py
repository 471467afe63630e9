"""Real sweeps: the same on any devices, through kills and widening, and as the script is alone."""

import os
import shlex
import signal
import subprocess

import pytest

from harness import is_running, wait_until
from sweeps import ON_THE_CPU, RANGES, RUNGS, Sweeps, values_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SEARCH = *RANGES, *RUNGS, "--search", "hypertune", "--parallel", 3, "--seed", 1


def test_a_sweep_repeats_through_kills_on_other_devices_and_takes_more_trials(tmp_path):
    sweeps = Sweeps(tmp_path)
    output = sweeps.run("calm", *SEARCH, "--trials", 7, "--devices", 1)
    calm = sweeps.show("calm")
    best = calm["best"]
    assert "samerun:" not in output
    assert sorted(trial["steps"] for trial in calm["trials"]) == [10] * 5 + [30, 90]
    assert sweeps.with_checkpoints("calm") == [best["number"]]
    # One start for each segment, and each goes on where the last has paused.
    assert len(sweeps.starts()) == 7 + 2 + 1
    assert [each["at_step"] for each in sweeps.events("calm", best["number"], "start")] == [
        0,
        10,
        30,
    ]

    (line,) = [each.strip() for each in output.splitlines() if "train.py --lr=" in each]
    words = shlex.split(line[line.index(best["command"][0]) :])
    subprocess.run(words, cwd=tmp_path, env=os.environ | ON_THE_CPU, check=True)
    assert values_in(tmp_path / "runs/alone") == values_in(best["folder"])
    assert values_in(tmp_path / "runs/alone")[90] == best["value"]

    sweeps.hold()
    with sweeps.start("rough", *SEARCH, "--trials", 7, "--devices", 3) as driver:
        os.kill(first := sweeps.held(1)[0], signal.SIGKILL)
        wait_until(lambda: "starts again" in driver.output, "the trial's restart")
        refusal = sweeps.run("rough", *SEARCH, "--trials", 7, code=2)
        assert f"process {driver.pid} on" in refusal
        wait_until(lambda: any(pid != first for pid in sweeps.held(2)), "another attempt")
        driver.process.kill()
    sweeps.wait_for_no_trials()
    sweeps.let_go()
    # More trials are asked for in the middle here, and after the end below.
    sweeps.run("rough", *SEARCH, "--trials", 9, "--devices", 2)
    sweeps.run("calm", *SEARCH, "--trials", 9, "--devices", 3)
    assert sweeps.decisions("rough") == sweeps.decisions("calm")

    more = sweeps.show("calm")
    assert len(more["trials"]) == 9
    for before, after in zip(calm["trials"], more["trials"], strict=False):
        assert (after["params"], after["steps"] >= before["steps"]) == (before["params"], True)
    assert more["best"]["value"] <= best["value"]
    assert sweeps.with_checkpoints("calm") == sorted({best["number"], more["best"]["number"]})


def test_a_trial_that_has_ended_and_waits_for_its_turn_is_not_started_again(tmp_path):
    sweeps = Sweeps(tmp_path)
    search = "--param", "does=train,ends early", "--minimize", "val", "--search", "grid"
    sweeps.hold()
    with sweeps.start("s", *search, "--devices", 2) as driver:
        wait_until((tmp_path / "s/trials/0001/.ended").exists, "the second trial's end")
        driver.process.kill()
    sweeps.wait_for_no_trials()
    sweeps.let_go()
    sweeps.run("s", *search)
    assert [trial["steps"] for trial in sweeps.show("s")["trials"]] == [90, 10]


def test_a_trial_whose_checkpoint_was_removed_is_promoted_with_the_same_bits(tmp_path):
    sweeps = Sweeps(tmp_path)
    search = "--param", "lr=0.02,0.03,0.0001,0.0002,0.0003,0.0004", "--minimize", "val", "--seed", 3
    search += "--search", "asha", "--min-steps", 10, "--max-steps", 30
    sweeps.run("s", *search, "--trials", 4)
    before = sweeps.show("s")
    assert "samerun:" not in sweeps.run("s", *search, "--trials", 6)
    pairs = zip(before["trials"], sweeps.show("s")["trials"], strict=False)
    (promoted,) = [after for earlier, after in pairs if after["steps"] > earlier["steps"]]
    assert promoted["value"] == sweeps.alone(f"--lr={promoted['params']['lr']}")[30]


def test_idle_devices_widen_a_trial_and_sigterm_loses_no_step(tmp_path):
    sweeps, slow = Sweeps(tmp_path), {"env": {"SLEEP_S": "0.15"}}
    search = "--param", "lr=0.05", "--minimize", "val", "--search", "grid", "--devices", 2
    script = {"script": ("train.py", "--steps", "1000")}
    with sweeps.start("s", *search, "--max-steps", 400, **slow, **script) as driver:
        wait_until(lambda: len(sweeps.starts()) == 3, "two ranks", 200)
        wait_until(lambda: len(sweeps.events("s", 0, "start")) == 2, "their loop", 200)
        driver.process.terminate()
        assert driver.wait().code == 143
    assert not any(is_running(each["pid"]) for each in sweeps.starts())
    sweeps.run("s", *search, "--max-steps", 400, **script)

    starts, stops = sweeps.events("s", 0, "start"), sweeps.events("s", 0, "stop")
    assert [each["world_size"] for each in starts[:3]] == [1, 2, 1]
    assert [each["at_step"] for each in starts[1:]] == [each["at_step"] for each in stops[:-1]]
    best = sweeps.show("s")["best"]
    assert (best["steps"], best["value"]) == (400, sweeps.alone("--lr=0.05", "--steps=1000")[400])


def test_a_script_whose_metric_depends_on_the_ranks_is_kept_on_one(tmp_path):
    sweeps = Sweeps(tmp_path)
    search = "--param", "does=validates by hand", "--minimize", "val", "--search", "grid"
    options = {"script": ("train.py", "--steps", "1000")}
    search += "--devices", 2, "--max-steps", 400
    with sweeps.start("s", *search, env={"SLEEP_S": "0.15"}, **options) as driver:
        wait_until(lambda: "one device at a time" in driver.output, "the notice", 200)
        assert "loops over a Loader" in driver.output
    sweeps.wait_for_no_trials()
    sweeps.run("s", *search, "--devices", 1, **options)
    assert [each["at_step"] for each in sweeps.events("s", 0, "start")].count(0) == 1
    alone = sweeps.alone("--does=validates by hand", "--steps=1000")
    assert sweeps.show("s")["best"]["value"] == alone[400]
