"""The examples that run sweeps do what the manual says of them."""

import contextlib
import json
import re

import numpy as np
import psutil
import pytest

import samerun as sr

from harness import ROOT, Python, is_running, run_python, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CPU = {"CUDA_VISIBLE_DEVICES": ""}
STEPS = 100
ENSEMBLE = ROOT / "examples/ensemble.py", "--rounds", 2, "--steps", STEPS


def output_of(*command):
    with Python(*command, env=CPU) as process:
        code, output = process.wait(timeout_s=400)
    assert (code, "warn" in output.lower()) == (0, False), output
    return output


def kill_with_all_children(pid):
    processes = [parent := psutil.Process(pid), *parent.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(is_running(each.pid) for each in processes), "their end")


def journal(folder, round, seed):
    path = folder / f"round-{round}/sweep/trials/{seed:04}/journal.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_tuned_classifier_logs_the_winners_value_when_it_runs_alone(tmp_path):
    options = "--folder", tmp_path, "--devices", 2, "--trials", 3, "--epochs", 3
    output = output_of(ROOT / "examples/tune_classifier.py", *options)
    shown = json.loads(run_python("-m", "samerun", "show", tmp_path / "sweep", "--json").output)
    best, values = shown["best"], {trial["value"] for trial in shown["trials"]}
    assert len(values - {None}) == 3
    assert sorted(trial["steps"] for trial in shown["trials"]) == [16, 16, 48]
    alone = sr.history(tmp_path / f"trial-{best['number']}").to_pydict()
    assert alone == sr.history(best["folder"]).to_pydict()
    assert alone["validation_loss"][-1] == best["value"]
    assert output.endswith(f"{best['value']}\nThe winner repeats bit for bit.\n")


def test_the_ensemble_ends_alike_on_one_device_and_on_three_with_a_kill(tmp_path):
    one, three = tmp_path / "one", tmp_path / "three"
    unbroken = output_of(*ENSEMBLE, "--folder", one, "--devices", 1)
    command = *ENSEMBLE, "--folder", three, "--devices", 3
    with Python(*command, env=CPU) as process:
        started = three / "round-1/sweep/trials/0003/journal.jsonl"
        wait_until(lambda: started.exists() or process.process.poll(), started, timeout_s=400)
        assert process.process.poll() is None, process.output
        kill_with_all_children(process.pid)
    assert not (three / "round-1/seed-7.npz").exists()
    resumed = output_of(*command)

    ending = unbroken[unbroken.rindex("Round") :]
    assert resumed.endswith(ending)
    assert len(set(re.findall("digest ([0-9a-f]{64})", ending))) == 8

    for round in range(2):
        batches = [
            {
                line["step"]: (line["samples"], line["data"])
                for line in journal(folder, round, seed)
                if "event" not in line
            }
            for folder in (one, three)
            for seed in range(8)
        ]
        assert list(batches[0]) == list(range(round * STEPS, (round + 1) * STEPS))
        assert batches == [batches[0]] * 16

    before, after = (dict(np.load(one / f"round-{round}/data.npz")) for round in range(2))
    added = set(after["training"]) - set(before["training"])
    assert len(added) == 500
    assert added.isdisjoint(after["held_out"])
    assert set(before["training"]) - set(after["training"])
    for seed in range(8):
        events = {line.get("event"): line for line in journal(one, 1, seed)}
        assert events["change"]["at_step"] == STEPS
        parent = f"round-0/sweep/trials/{seed:04}/checkpoints/final"
        assert parent in str(events["start"]["start_from"])
        assert f"--seed={seed}" in journal(one, 0, seed)[0]["arguments"]

    # The report's last row, from the members' own files and histories.
    rows = after["held_out"]
    members = [dict(np.load(one / f"round-1/seed-{seed}.npz")) for seed in range(8)]
    votes = sum(member["probabilities"][rows] for member in members).argmax(axis=1)
    histories = [sr.history(one / f"round-1/sweep/trials/{seed:04}") for seed in range(8)]
    accuracies = [np.mean(votes == after["labels"][rows])]
    accuracies += [history["held_out_accuracy"][-1].as_py() for history in histories]
    assert ending.splitlines()[2].split()[-9:] == [f"{each:.1%}" for each in accuracies]
    assert 0.5 < min(accuracies[1:]) < accuracies[0] < 0.95
