"""The README's programs and the examples run as they are written."""

import json
import random
import re
import string

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import samerun as sr

from harness import ROOT, run_python

README = (ROOT / "README.md").read_text()
LOADING, READING, BLENDING, TRAINING = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
CPU = {"CUDA_VISIBLE_DEVICES": ""}
KILL = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from harness import wait_until

_, updates, checkpoint, *sys.argv = sys.argv
counter = itertools.count(1)

def kill(*_):
    if next(counter) == int(updates):
        wait_until(lambda: os.path.exists(checkpoint), checkpoint)  # written in the background
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(kill)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def digests(folder, *command):
    folder.mkdir(exist_ok=True)
    code, output = run_python(*command, cwd=folder, env=CPU)
    assert code == 0, output
    return re.findall("[0-9a-f]{64}", output)


def launch(ranks):
    return "-m", "samerun", "launch", "-n", ranks


def test_the_readmes_loader_runs(tmp_path):
    (tmp_path / "load.py").write_text(LOADING)
    code, output = run_python(tmp_path / "load.py")
    epochs = [[f"{epoch} (64,)"] * 15 + [f"{epoch} (43,)"] for epoch in range(2)]
    assert (code, output.splitlines()) == (0, epochs[0] + epochs[1])


def test_the_readmes_file_reads_as_its_comment_says(tmp_path):
    assert run_python("-c", READING, cwd=tmp_path) == (0, READING.rpartition("# ")[2])


@pytest.mark.slow
def test_the_readmes_training_ends_on_one_digest_alone_and_launched(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TRAINING)
    [alone] = digests(tmp_path / "a", script)
    assert digests(tmp_path / "b", *launch(2), script) == [alone] * 2
    assert (
        run_python("-m", "samerun", "diff", "a/runs/first", "b/runs/first", cwd=tmp_path).code == 0
    )


class Example:
    """Runs an example alone and unbroken, into the folder `unbroken`. Any warning fails it."""

    def __init__(self, folder, script, *arguments):
        self.unbroken, self.resumed = folder / "unbroken", folder / "resumed"
        self._job = ROOT / "examples" / script, *arguments, "--folder"
        [self._digest] = self._run(*self._job, self.unbroken)

    def kill_and_resume_on_two_ranks(self, *, updates, checkpoint):
        """Kill a second run after `updates` optimizer steps. It must end as the first one did."""
        saved = self.resumed / f"checkpoints/step-{checkpoint:08}"
        self._run("-c", KILL, updates, saved, *self._job, self.resumed, code=-9)
        assert self._run(*launch(2), *self._job, self.resumed) == [self._digest]
        lines = map(json.loads, (self.resumed / "journal.jsonl").read_text().splitlines())
        starts = [line for line in lines if line.get("event") == "start"]
        assert [(s["at_step"], s["world_size"]) for s in starts] == [(0, 1), (checkpoint, 2)]
        assert sr.history(self.resumed).to_pydict() == sr.history(self.unbroken).to_pydict()

    def curve(self, name):
        rows = sr.history(self.unbroken).to_pylist()
        return {row["step"]: row[name] for row in rows if row[name] is not None}

    def _run(self, *command, code=0):
        result = run_python(*command, cwd=self.unbroken.parent, env=CPU)
        assert (result.code, "Warning" in result.output) == (code, False), result.output
        return re.findall("digest [0-9a-f]{64}", result.output)


@pytest.mark.slow
def test_the_classifier_stops_early_with_the_same_best_after_a_kill_and_a_resize(tmp_path):
    job = Example(tmp_path, "classifier.py", "--patience", 2)
    accuracy, last = job.curve("validation_accuracy"), max(job.curve("loss"))
    best = max(accuracy, key=accuracy.get)
    assert accuracy[best] > 0.8
    assert last == best + 2 * 16  # An epoch has 16 steps.
    # The resume comes after the best epoch, so it must remember that score to stop in time.
    job.kill_and_resume_on_two_ranks(updates=last + 1, checkpoint=last // 20 * 20)
    states = []
    for folder in (job.unbroken, job.resumed):
        checkpoint = folder / "checkpoints/best"
        assert json.loads((checkpoint / "manifest.json").read_text())["step"] == best + 1
        dcp_to_torch_save(checkpoint, folder / "best.pt")
        states.append(state := torch.load(folder / "best.pt"))
        exported = load_file(folder / "best.safetensors")
        average = {name: state["extras"][f"ema.module.{name}"] for name in state["model"]}
        torch.testing.assert_close(exported, average, rtol=0, atol=0)
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.slow
def test_the_gan_learns_to_draw_the_same_picture_after_a_kill_and_a_resize(tmp_path):
    draw = np.random.default_rng(0)
    shapes, digits = draw.integers(2, size=(10, 64)), np.arange(500) % 10
    pixels = 13 * shapes[digits] + draw.integers(4, size=(500, 64))
    np.savetxt(tmp_path / "digits.tra", np.c_[pixels, digits], fmt="%d", delimiter=",")
    job = Example(tmp_path, "gan.py", "digits.tra", "--steps", 200, "--checkpoint-every", 50)
    job.kill_and_resume_on_two_ranks(updates=2 * 110 + 1, checkpoint=100)  # between two phases
    for name in ("samples.png", "model.generator.safetensors"):
        assert (job.resumed / name).read_bytes() == (job.unbroken / name).read_bytes()
    with Image.open(job.unbroken / "samples.png") as picture:
        tiles = np.asarray(picture)[::5, ::5].reshape(10, 10, 16, 10)[:, 1:-1, :, 1:-1]
    ink = 1 - tiles.transpose(0, 2, 1, 3).reshape(10, 16, 1, 64) / 255
    nearest = np.abs(ink - shapes).sum(-1).argmin(-1)
    assert (nearest == np.arange(10)[:, None]).mean() > 0.9


@pytest.mark.slow
def test_the_contrastive_model_learns_the_same_after_a_kill_and_a_resize(tmp_path):
    # One word of a query tells its intent, and 19 others drown it until the model learns.
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(120)]
    intents = draw.choices(words[:20], k=2400)
    rows = [f"{' '.join(draw.sample(words[20:], 19))} {intent},{intent}\n" for intent in intents]
    (tmp_path / "queries.csv").write_text("text,category\n" + "".join(rows))
    job = Example(tmp_path, "contrastive.py", "queries.csv", "--epochs", 8)
    job.kill_and_resume_on_two_ranks(updates=26, checkpoint=20)
    first, *_, last = job.curve("held_out_accuracy").values()
    assert first < 0.9 < last
    assert len(set(job.curve("temperature").values())) == 32


@pytest.mark.slow
def test_the_gpt_trains_and_exports_alike_whole_and_sharded(tmp_path):
    example = ROOT / "examples/gpt.py", ROOT / "LICENSE", "--steps", 3
    [whole] = digests(tmp_path / "whole", *example)
    assert digests(tmp_path, *launch(2), *example, "--fsdp") == [whole]
    assert load_file(tmp_path / "runs/gpt/model.safetensors")["head.weight"].shape == (256, 96)


def test_the_readmes_blend_runs():
    code, output = run_python("-c", BLENDING)
    assert (code, output.count("'web'"), output.count("(8, 128)")) == (0, 18, 3)
