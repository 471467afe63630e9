"""examples/eeg.py, on trials that are made here."""

import functools
import io
import re
import shutil

import numpy as np
import pytest

import samerun as sr

SCRIPT = "eeg"
SECONDS = np.arange(250) / 250


def wave(hertz, phase=0.0):
    return np.sin(2 * np.pi * hertz * SECONDS + phase)


@pytest.fixture
def trials(tmp_path):
    """Each class has a 10 Hz rhythm in its own channel, under noise, hum and a large offset."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["feet", "$hands_"]):
        (folder := tmp_path / "eeg [1]" / name).mkdir(parents=True)
        for number in range(50):
            trial = rng.normal(rng.uniform(-2e4, 2e4, (8, 1)), 5, (8, 250)) + 300 * wave(50, number)
            trial[channel] += 30 * wave(10, number)
            np.save(folder / f"{number}.npy", trial)
    (folder.parent / "LICENSE").write_text("MIT")
    return folder.parent


@pytest.mark.slow
def test_it_learns_the_same_after_a_kill_and_a_resize(example, trials):
    output = example.quick(trials)
    assert "The published network has 8,877,988 parameters." in output
    accuracy = {name: float(x) for name, x in re.findall(r"(?m)^(\S+) +([\d.]+)%", output)}
    assert list(accuracy) == ["chance", "band-power", "inception", "noise-swapping"]
    assert accuracy.pop("chance") == 50
    assert min(accuracy.values()) > 85
    [plain], [swapping] = (example.folder.glob(f"*/*/{name}-0") for name in ("inception", "noise*"))
    assert sr.history(plain)["loss"] != sr.history(swapping)["loss"]
    midway = "quick-*/noise-swapping-0/checkpoints/step-*2"
    assert example.killed_and_resumed(trials, once_there_is=midway, ranks=2) == output


def test_each_trial_is_held_out_once_with_its_neighbours_and_then_not_trained_on(example):
    trials = sr.Dataset([(number, number // 7) for number in range(13)])
    folds = [example.module.split(trials, fold) for fold in range(3)]
    held_out = [[number for number, _ in each] for _, each in folds]
    assert held_out == [[0, 1, 2, 7, 8], [3, 4, 9, 10], [5, 6, 11, 12]]
    for training, each in folds:
        assert sorted([*training, *each]) == list(trials)


def test_a_trial_loses_its_offset_and_hum_and_nothing_else(example):
    np.save(file := io.BytesIO(), np.tile(20_000 + 300 * wave(50) + 10 * wave(11), (8, 1)))
    trial, _ = example.module.decode({"bytes": file.getvalue(), "label": 0})
    np.testing.assert_allclose(trial, np.tile(wave(11), (8, 1)), atol=1e-6)


def test_only_what_lies_above_100_hz_is_swapped_and_each_epoch_draws_a_donor(example):
    donors = [((wave(20) + wave(hertz))[None], 0) for hertz in range(101, 111)]
    swap = functools.partial(example.module.swap_noise, donors=donors)
    data = sr.Dataset([((wave(10) + wave(100) + wave(120))[None], 7)]).map(swap)
    loader, drawn = sr.Loader(data, global_batch_size=1), set()
    for [[trial]], [label] in (step.batch for step in loader.steps(until=20)):
        *own, noise = np.flatnonzero(abs(np.fft.rfft(trial)) > 1).tolist()
        assert (own, label) == ([10, 100], 7)
        drawn.add(noise)
    assert len(drawn) > 5
    assert drawn <= set(range(101, 111))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.zeros((250, 8)), r"has the shape \(250, 8\)"),
        (np.full((8, 250), np.nan), "has NaN or infinity"),
        (np.full((8, 250), "uV"), "is not a whole .npy file of numbers"),
        (np.full((8, 250), None), "is not a whole .npy file of numbers"),
        (b"\x93NUMPY", "is not a whole .npy file of numbers"),
    ],
    ids=["transposed", "NaN", "text", "a pickle", "cut short"],
)
def test_a_wrong_trial_is_named(example, trials, content, message):
    path = trials / "feet/7.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    assert re.match(f"feet/7.npy {message}", example.refusal(trials))


def test_a_wrong_folder_is_refused(example, trials):
    for folder in (trials / "missing", trials / "feet", trials / "LICENSE"):
        assert "Pass a folder with CLASS/TRIAL.npy files" in example.refusal(folder)
    for path in sorted((trials / "feet").iterdir())[5:]:
        path.unlink()
    assert "'feet': 5" in example.refusal(trials)
    shutil.rmtree(trials / "feet")
    assert "2 or more classes" in example.refusal(trials)


def test_trials_in_volts_are_refused(example, trials):
    for path in trials.rglob("*.npy"):
        np.save(path, np.load(path) / 1e6)
    assert "Convert them to microvolts" in example.refusal(trials)


def test_a_rate_that_leaves_nothing_to_swap_is_refused(example, trials):
    example.module.RATE = 160
    assert "nothing lies above 100 Hz" in example.refusal(trials)
