"""The README's programs and the examples run as they are written."""

import re

import pytest
from safetensors.torch import load_file

from harness import ROOT, run_python

README = (ROOT / "README.md").read_text()
LOADING, READING, BLENDING, TRAINING = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
CPU = {"CUDA_VISIBLE_DEVICES": ""}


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


@pytest.mark.slow
def test_the_classifier_ends_on_one_digest_alone_and_launched(tmp_path):
    example = ROOT / "examples/classifier.py", "--epochs", 1
    [alone] = digests(tmp_path / "a", *example)
    assert digests(tmp_path / "b", *launch(2), *example) == [alone]


@pytest.mark.slow
def test_the_gpt_trains_and_exports_alike_whole_and_sharded(tmp_path):
    example = ROOT / "examples/gpt.py", ROOT / "LICENSE", "--steps", 3
    [whole] = digests(tmp_path / "whole", *example)
    assert digests(tmp_path, *launch(2), *example, "--fsdp") == [whole]
    assert load_file(tmp_path / "runs/gpt/model.safetensors")["head.weight"].shape == (256, 96)


def test_the_readmes_blend_runs():
    code, output = run_python("-c", BLENDING)
    assert (code, output.count("'web'"), output.count("(8, 128)")) == (0, 18, 3)
