"""Saved shards, in the readers that each format comes from."""

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

import samerun as sr

from reading import plain, reference_module
from saved import shards, varied

pytestmark = pytest.mark.usefixtures("small_shards")

SAMPLES = [varied(i) for i in range(20)]


def saved(folder, format, samples=SAMPLES):
    sr.Dataset(samples).save(folder / "out", format=format, workers=0)
    return list(map(str, shards(folder / "out")))


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_pyarrow_reads_the_folder(tmp_path, format):
    saved(tmp_path, format)
    table = pyarrow.dataset.dataset(tmp_path / "out", format=format).to_table()
    assert table.to_pylist() == plain(SAMPLES)
    assert table.schema.field("text").type == pa.string()


@pytest.mark.engines
def test_tensorflow_parses_the_examples(tmp_path):
    tf = reference_module("tensorflow")
    fixed = tf.io.FixedLenFeature
    features = {
        "id": fixed([], tf.int64),
        "Score": fixed([], tf.string),
        "half": fixed([], tf.float32),
        "big": fixed([], tf.int64),
        "text": fixed([], tf.string),
        "gap": fixed([], tf.int64, -1),
        "tokens": fixed([4], tf.int64),
        "meta/a": fixed([], tf.int64),
        "words": tf.io.VarLenFeature(tf.string),
        "nested": tf.io.RaggedFeature(
            tf.int64, partitions=[tf.io.RaggedFeature.RowLengths("nested/lengths1")]
        ),
    }
    records = tf.data.TFRecordDataset(saved(tmp_path, "tfrecord"))
    for record, sample in zip(records, SAMPLES, strict=True):
        row = tf.io.parse_single_example(record, features)
        assert [row[name].numpy() for name in ("id", "half", "meta/a")] == [
            sample["id"],
            sample["half"],
            sample["meta"]["a"],
        ]
        assert tf.io.decode_raw(row["Score"], tf.float64).numpy().tolist() == [sample["Score"]]
        assert tf.bitcast(row["big"], tf.uint64).numpy() == sample["big"]
        assert row["text"].numpy().decode() == sample["text"]
        assert row["gap"].numpy() == (-1 if sample["gap"] is None else sample["gap"])
        assert row["tokens"].numpy().tolist() == sample["tokens"].tolist()
        assert [word.decode() for word in row["words"].values.numpy()] == (sample["words"] or [])
        assert row["nested"].to_list() == sample["nested"]
        example = tf.train.Example.FromString(record.numpy())
        assert example.features.feature["id"].int64_list.value == [sample["id"]]


@pytest.mark.engines
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # It never closes a shard.
def test_webdataset_groups_and_decodes_the_members(tmp_path):
    wds = reference_module("webdataset")
    keys = ["a.b", "a.b", "../c", "d/e", "__f__"] * 4
    samples = [sample | {"__key__": key} for sample, key in zip(SAMPLES, keys, strict=True)]
    found = list(
        wds.WebDataset(saved(tmp_path, "webdataset", samples), shardshuffle=False).decode()
    )
    assert [row["__key__"] for row in found[:4]] == ["a%2Eb", "a%2Eb%-1", "%2E%2E/c", "d/e"]
    members = {"id.cls": "id", "score.json": "Score", "text": "text", "raw": "raw"}
    members |= {"gap.cls": "gap", "meta.json": "meta"}
    for row, sample in zip(found, samples, strict=True):
        assert [row.get(member) for member in members] == [sample[n] for n in members.values()]
        np.testing.assert_array_equal(row["image.npy"], sample["image"], strict=True)
