"""examples/augmentation.py, on its disc and on pictures that are made here."""

import gzip
import re
import runpy
import types

import numpy as np
import pytest
import torch

import forked

SCRIPT = "augmentation"


def means(output):
    """Return the column of means in each of the printed tables, by title and row."""
    tables = [re.findall(r"(?m)^(.+?) +(mean|[\d.]+)%? ", text) for text in output.split("\n\n")]
    return {table[0][0]: {name: float(x) for name, x in table[1:]} for table in tables if table}


def write_idx(path, array):
    header = np.array([0x800 + array.ndim, *array.shape], ">u4")
    path.write_bytes(gzip.compress(header.tobytes() + array.astype(np.uint8).tobytes(), 1))


@pytest.fixture
def pictures(tmp_path):
    """A bright bar in the upper half of a dark picture. Its length is the class."""
    (folder := tmp_path / "fashion").mkdir()
    rng = np.random.default_rng(0)
    for split in ("train", "t10k"):
        labels, images = rng.integers(3, size=300), np.zeros((300, 28, 28))
        for image, label in zip(images, labels, strict=True):
            top, left = rng.integers(3, 7, size=2)
            image[top : top + 5, left : left + 6 * (label + 1)] = rng.integers(150, 256)
        write_idx(folder / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{split}-labels-idx1-ubyte.gz", labels)
    return folder


@pytest.mark.slow
def test_the_policy_drops_the_large_moves_alike_after_a_kill_and_a_resize(example):
    tables = means(output := example.quick())
    assert tables["Share of the policy"]["all harmful ones"] < 3  # It starts at 33.
    assert tables["Points in the disc"]["random"] < 30
    assert tables["Points in the disc"]["learned"] > 75
    assert tables["Test accuracy"]["learned"] > tables["Test accuracy"]["random"] + 15
    midway = "quick-*/policy-0/checkpoints/step-00000050"
    assert example.killed_and_resumed(once_there_is=midway, ranks=3) == output


@pytest.mark.slow
def test_the_policy_drops_what_ruins_a_picture_alike_after_a_kill_and_a_resize(example, pictures):
    tables = means(output := example.quick(pictures))
    assert tables["Share of the policy"]["all harmful ones"] < 5  # It starts at 31.
    assert list(tables["Test accuracy"]) == [
        *("none", "random", "trivial", "trivial-harmless", "learned")
    ]
    midway = "quick-*/random-0/journal.jsonl"
    assert example.killed_and_resumed(pictures, once_there_is=midway, ranks=2) == output


@pytest.mark.slow
def test_an_edited_transformation_is_learned_anew_in_the_same_folder(example, tmp_path):
    own = example.path.read_text().replace("distance=1.0", "distance=__import__('mine').DISTANCE")
    example.path = tmp_path / "augmentation.py"
    example.path.write_text(own)
    shares = []
    for distance in (1.0, 0.06):
        (tmp_path / "mine.py").write_text(f"DISTANCE = {distance}")
        shares.append(means(example.quick())["Share of the policy"]["all harmful ones"])
        next(tmp_path.rglob("*.png")).unlink()
    assert shares[0] < 3 < 20 < shares[1]


@pytest.mark.slow
def test_the_policy_avoids_doing_nothing_and_the_test_set_alone_is_scored(example, tmp_path):
    def main(_rank, path=str(example.path)):
        script = types.SimpleNamespace(**runpy.run_path(path))
        task = script.disc()
        moves = [lambda points, _: points, *task.harmless.values()]
        logits = script.learn_policy(tmp_path / "policy", task, moves, seed=0, steps=100)
        points, labels = task.test
        opposite = task._replace(test=(-points, labels))
        accuracy, _ = script.classify(tmp_path / "a", opposite, lambda x: x, seed=0, steps=50)
        return logits.softmax(0)[0].item(), accuracy

    [(share_of_nothing, accuracy)] = forked.values(1, main)
    assert share_of_nothing < 0.03  # It starts at 0.09, and would fool the discriminator best.
    assert accuracy < 0.05


def test_unzipped_files_give_the_same_pictures(example, pictures):
    expected = example.module.fashion_mnist(pictures)[:3]
    for path in list(pictures.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    torch.testing.assert_close(example.module.fashion_mnist(pictures)[:3], expected, rtol=0, atol=0)


def test_each_sample_goes_through_its_own_sequence_in_order(example):
    transformations = [lambda x, strength: x + strength, lambda x, _: 2 * x]
    choices = torch.tensor([[0, 1, 1], [1, 0, 0]])
    states = example.module.trajectory(torch.tensor([[1.0], [5.0]]), transformations, choices)
    assert states[..., 0].tolist() == [[1, 2, 4, 8], [5, 10, 11, 12]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t10k-labels-idx1", None, "There is no .*t10k-labels"),
        ("train-images-idx3", b"<html>", "train-images-idx3-ubyte.gz is damaged"),
        ("train-images-idx3", gzip.compress(bytes(99))[:-9], "is damaged"),
        ("train-images-idx3", np.zeros((300, 32, 32)), "is not Fashion-MNIST's"),
        ("train-labels-idx1", np.zeros(299), "one label from 0 to 9 for each train image"),
        ("t10k-labels-idx1", np.full(300, 10), "one label from 0 to 9 for each t10k image"),
    ],
    ids=["missing", "a page", "cut short", "another size", "too few labels", "another class"],
)
def test_wrong_data_is_refused(example, pictures, name, content, message):
    (path := pictures / f"{name}-ubyte.gz").unlink()
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        write_idx(path, content)
    assert re.search(message, example.refusal(pictures))
