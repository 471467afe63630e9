"""What `save` writes, `read` returns: in order, with the same values, and of one type."""

import collections
import datetime
import decimal
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr
from samerun._dataset.dataset import recipe_of

from reading import plain, rows, whole_batch
from saved import contents, every_format, shards, varied

GOLDEN = Path(__file__).parents[3] / "golden" / "saved-v1"

pytestmark = pytest.mark.usefixtures("small_shards")


def saved(samples, folder, format):
    sr.Dataset(samples).save(folder / "out", format=format, workers=0)
    return sr.read(folder / "out")


def source_of(data):
    [source] = recipe_of(data).node.sources()
    return source


@every_format
def test_every_kind_of_column_comes_back(tmp_path, format):
    samples = [varied(i) for i in range(20)]
    back = saved(samples, tmp_path, format)
    assert len(shards(tmp_path / "out")) == 3
    assert rows(back) == plain(samples)
    assert list(back[0]) == list(samples[0])
    batch = whole_batch(back)
    specs = {name: (batch[name].dtype, batch[name].shape) for name in ("tokens", "grid", "small")}
    assert specs == {"tokens": ("u2", (20, 4)), "grid": ("f8", (20, 2, 3)), "small": ("f4", (20,))}
    assert rows(sr.read(tmp_path / "out", columns=["meta", "id"])) == [
        {"meta": sample["meta"], "id": sample["id"]} for sample in samples
    ]


@every_format
def test_shards_of_the_first_release_are_read(format):
    assert rows(sr.read(GOLDEN / format)) == plain([varied(i) for i in range(5)])


def test_tfrecord_examples_have_the_bytes_of_the_first_release(tmp_path, monkeypatch):
    def examples(folder):
        """Skip the first record, whose note has a schema as this pyarrow serializes it."""
        [shard] = shards(folder)
        data = shard.read_bytes()
        return data[16 + int.from_bytes(data[:8], "little") :]

    monkeypatch.undo()
    saved([varied(i) for i in range(5)], tmp_path, "tfrecord")
    assert examples(tmp_path / "out") == examples(GOLDEN / "tfrecord")


@every_format
def test_a_type_that_shows_late_is_that_of_every_shard(tmp_path, format):
    early = {"a": None, "b": 2**30 + 1, "c": np.zeros(2, "i1"), "d": [], "e": 1, "g": None}
    late = {"a": "x", "b": 0.5, "c": np.ones(3, "i4"), "d": [b"y"], "e": 2**63, "f": True}
    late["g"] = np.ones((2, 2))
    back = saved([early] * 17 + [late], tmp_path, format)
    assert rows(back) == plain([early | {"f": None}] * 17 + [late])
    types = [source_of(sr.read(shard)).schema.types for shard in shards(tmp_path / "out")]
    assert str(types[0]) == str(types[-1])


Pair = collections.namedtuple("Pair", ["x", "y"])


@every_format
@pytest.mark.parametrize(
    ("sample", "row"),
    [
        (7, {"value": 7}),
        (None, {"value": None}),
        (np.ones((2, 0)), {"value": [[], []]}),
        ((np.arange(2), "a", (1, 2)), {"f0": [0, 1], "f1": "a", "f2": [1, 2]}),
        (Pair(float("nan"), np.array(["a"])), {"x": "NaN", "y": ["a"]}),
    ],
)
def test_samples_that_are_not_dicts_get_column_names(tmp_path, format, sample, row):
    assert rows(saved([sample] * 2, tmp_path, format)) == [row] * 2


@pytest.mark.slow
@every_format
def test_tensors_come_back_as_arrays(tmp_path, format):
    import torch

    sample = {"x": torch.rand(2, 3, requires_grad=True).T, "y": torch.tensor(3)}
    sample["z"] = torch.rand(2).bfloat16()
    [back] = rows(saved([sample], tmp_path, format))
    assert back == {name: tensor.tolist() for name, tensor in sample.items()}


@every_format
def test_columns_from_files_keep_their_types(tmp_path, format):
    table = pa.table(
        {
            "i": pa.array([1, None, 3], pa.int8()),
            "h": pa.array(np.array([0.1, 2, 3], np.float16)),
            "l": pa.array([[0.1], None, []], pa.list_(pa.float32())),
            "ns": pa.array([1, 2, None], pa.timestamp("ns", "UTC")),
            "ms": pa.array([1, 2, 2**60], pa.timestamp("ms", "+02:00")),
            "t": pa.array([1, 2, 3], pa.time64("ns")),
            "span": pa.array([datetime.timedelta(1)] * 3),
            "d": pa.array([decimal.Decimal("1.50")] * 3, pa.decimal128(9, 2)),
            "fixed": pa.array([[[1, 2]]] * 3, pa.list_(pa.list_(pa.int16(), 2), 1)),
            "empty": pa.array([None] * 3, pa.int32()),
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    data = sr.read(tmp_path / "in.parquet")
    back = saved(data.select([2, 0, 1]), tmp_path, format)
    assert rows(back) == rows(data.select([2, 0, 1]))
    assert source_of(back).column_types() == source_of(data).column_types()


@every_format
@pytest.mark.parametrize(
    ("first", "last", "problem"),
    [
        (1, "a", "both int64 and text"),
        (2**53 + 1, 0.5, "cannot hold 9007199254740993"),
        (np.array([2**53 + 1]), np.array([0.5]), "cannot hold 9007199254740993"),
        (-1, 2**63, "cannot hold -1"),
        (1, 2**64, "past 64 bits"),
        (np.datetime64(1, "ns"), datetime.datetime(9999, 1, 1), "cannot reach"),
        (None, {1}, "holds a set"),
        (None, np.ones(2, complex), "complex128"),
        (None, {1: 2}, "text keys"),
        (None, "\ud800", "does not fit"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, format, first, last, problem):
    with pytest.raises(ValueError, match=f"column 'x'.*{problem}"):
        saved([{"x": first}] * 9 + [{"x": last}], tmp_path, format)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("format", "sample", "problem"),
    [
        ("tfrecord", {"x": [1, None]}, "missing item"),
        ("tfrecord", {"x": {"y": 1}, "x/y": 2}, "Rename one"),
        ("parquet", {"x": {}}, "format='arrow'"),
        ("webdataset", {"json": b"{}"}, "json.loads"),
        ("arrow", {}, "no column"),
    ],
)
def test_what_a_format_lacks_is_refused(tmp_path, format, sample, problem):
    with pytest.raises(ValueError, match=problem):
        saved([sample], tmp_path, format)


@every_format
def test_names_and_keys_stay_text(tmp_path, format):
    keys = [
        "a.b",
        "../../x",
        "/etc/x",
        "",
        "",
        "k",
        "k",
        "k",
        "a//b/",
        "__m__/x",
        "%2E%-1",
        "é" * 300,
    ]
    names = ["../up", "a/b", "A", "a", "a.txt", "x.gz", "__url__", ".", "\n", "cls", "npy"]
    samples = [{"__key__": key} | {name: name + key for name in names} for key in keys]
    assert rows(saved(samples, tmp_path, format)) == samples
    if format != "webdataset":
        return
    for shard in shards(tmp_path / "out"):
        with tarfile.open(shard) as archive:
            assert not any({"", ".."} & set(name.split("/")) for name in archive.getnames())


def test_a_webdataset_keeps_its_members(tmp_path):
    samples = [
        {"__key__": f"train/{i}", "jpg": b"\xff\xd8", "cls": i, "json": value}
        for i, value in enumerate([{"a": 1}, {"b": [None, "x", 2]}, 3])
    ]
    saved(samples, tmp_path, "webdataset")
    with tarfile.open(*shards(tmp_path / "out")) as archive:
        assert archive.getnames()[1:4] == ["train/0.jpg", "train/0.cls", "train/0.json"]
    assert rows(sr.read(tmp_path / "out", images="bytes")) == samples


def test_large_rows_make_short_row_groups(tmp_path, monkeypatch):
    monkeypatch.undo()
    sr.Dataset(range(24)).map(lambda i: bytes(1 << 20)).save(tmp_path / "out", workers=0)
    assert pq.ParquetFile(*shards(tmp_path / "out")).num_row_groups == 6


def test_random_numbers_are_those_of_indexing(tmp_path):
    data = sr.Dataset(range(20)).map(lambda i: {"x": sr.rng().random(), "y": np.random.rand()})
    assert rows(saved(data, tmp_path, "parquet")) == list(data)


@pytest.mark.slow
@every_format
def test_the_bytes_do_not_depend_on_the_workers(tmp_path, format):
    data = sr.Dataset([varied(i) for i in range(40)])
    for workers in 0, 2:
        data.save(tmp_path / str(workers), format=format, workers=workers)
    assert len(contents(tmp_path / "0")) == 5
    assert contents(tmp_path / "0") == contents(tmp_path / "2")
