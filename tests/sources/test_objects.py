from pathlib import Path

import numpy as np
import pytest
import torch

import samerun as sr

GRID = np.arange(60, dtype=np.float32).reshape(10, 6)


class Counted:
    """Notes how it is asked for samples."""

    def __init__(self):
        self.calls = []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.calls.append(index)
        return index

    def __getitems__(self, indices):
        self.calls.append(indices)
        return list(indices)


def batches(data, size=3, **options):
    return [batch.tolist() for batch in sr.Loader(data, global_batch_size=size, **options)]


@pytest.mark.parametrize(
    "source",
    [
        pytest.param([4, 8, 15, 16, 23], id="list"),
        pytest.param((0.5, 1.5, 2.5, 3.5), id="tuple"),
        pytest.param({0: 7, 1: 8, 2: 9}, id="dict by number"),
        pytest.param(range(20, -5, -3), id="range"),
        pytest.param(range(2**62, 2**62 + 5), id="range of large numbers"),
        pytest.param(GRID, id="array"),
        pytest.param(GRID.T, id="transposed"),
        pytest.param(GRID[::-2, 1::2], id="strided"),
        pytest.param(GRID[:, 0], id="one-dimensional"),
        pytest.param(GRID.astype(">f8"), id="big-endian"),
        pytest.param(torch.tensor(GRID), id="tensor"),
        pytest.param(torch.tensor(GRID, requires_grad=True), id="tensor with a gradient"),
        pytest.param(torch.tensor(GRID).to(torch.uint16), id="uint16 tensor"),
        pytest.param(torch.tensor(GRID[:, 0]).to(torch.uint16), id="flat uint16 tensor"),
    ],
)
def test_a_wrapped_object_gives_its_own_samples(source):
    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else value

    expected = [plain(source[i]) for i in range(len(source))]
    data = sr.Dataset(source)
    assert [plain(sample) for sample in data] == expected
    for variant in (data, data.map(lambda sample: sample)):
        step = sr.Loader(variant, global_batch_size=99, shuffle=True).step(0)
        assert step.batch.tolist() == [expected[i] for i in step.ids]


def test_a_memory_map_gives_batches_that_the_caller_may_edit(tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    loader = sr.Loader(np.load(tmp_path / "grid.npy", mmap_mode="r"), global_batch_size=10)
    batch = loader.step(0).batch
    assert (type(batch), batch.dtype) == (np.ndarray, np.float32)
    batch[:] = 0
    assert loader.step(0).batch.tolist() == GRID.tolist()


def test_an_array_of_text_gives_lists():
    assert list(sr.Loader(np.array(["a", "bcd"]), global_batch_size=2)) == [["a", "bcd"]]


def test_getitems_is_asked_once_a_batch():
    source = Counted()
    assert batches(source) == source.calls == [[0, 1, 2], [3, 4, 5]]


def test_getitems_may_return_columns():
    class JsonColumns(Counted):
        def __getitems__(self, indices):
            return {"x": np.array(indices) * 2}

    [batch] = sr.Loader(JsonColumns(), global_batch_size=6)
    assert batch["x"].tolist() == [0, 2, 4, 6, 8, 10]


def test_getitems_must_return_every_sample():
    class Short(Counted):
        def __getitems__(self, indices):
            return indices[1:]

    with pytest.raises(sr.SampleError, match=r"asked for 3 samples and returned \[1, 2\]"):
        batches(Short())


def test_a_failure_in_getitems_names_the_one_sample():
    class Broken(Counted):
        def __getitem__(self, index):
            return 1 / (index - 4)

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(sr.SampleError, match="sample 4: ZeroDivisionError") as caught:
        batches(Broken())
    assert caught.value.ids == (4,)


class Streamed(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


class Negative(Counted):
    def __len__(self):
        return -1


class Frame(Counted):
    iloc = to_dict = None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("train.bin", r"'train.bin' is a str.*samerun.tokens"),
        (Path("train.bin"), r"train.bin.*samerun.tokens"),
        ({"train": [1], "test": [2]}, r"indexed by \['train', 'test'\].*one of its values"),
        (iter([1]), r"needs __len__ and __getitem__.*Stream\(factory\)"),
        ({1, 2}, r"\{1, 2\} \(set\) lacks one"),
        (None, r"None \(NoneType\) lacks one"),
        (Counted, r"Counted.*lacks one"),
        (Streamed(), r"Streamed is an IterableDataset.*map-style"),
        (Frame(), r"indexed by label.*to_numpy"),
        (np.array(3), r"len\(\) failed on array\(3\)"),
        (Negative(), r"len\(\) failed on .*Negative"),
        (range(2**63), r"length below 2\*\*63"),
    ],
)
def test_what_is_not_a_data_set_is_refused_with_a_way_out(source, message):
    with pytest.raises(TypeError, match=message):
        sr.Dataset(source)


@pytest.mark.parametrize("make", [sr.Dataset, lambda data: sr.concat([data, data]).map(tuple)])
def test_a_tensor_dataset_gives_what_its_samples_would(make):
    images = torch.arange(120.0).reshape(5, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    data = torch.utils.data.TensorDataset(images, torch.arange(5))
    options = {"global_batch_size": 5, "shuffle": True}
    ours, by_sample = (next(iter(sr.Loader(make(d), **options))) for d in (data, list(data)))
    assert type(ours) is tuple
    for column, expected in zip(ours, by_sample, strict=True):
        assert (column.tolist(), column.stride()) == (expected.tolist(), expected.stride())
