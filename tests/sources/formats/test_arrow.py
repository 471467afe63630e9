import datetime
import gzip
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._sources.files.format import ReadRequest
from samerun._sources.files.options import Options
from samerun._sources.formats.arrow import format as arrow
from samerun._sources.formats.arrow.messages import BATCH, IpcLayout
from samerun._sources.opening import open_files
from samerun._storage.cache.store import Cache
from samerun._storage.file import File, LocalFile, ReadError

from reading import fuzz, plain, reference_module, rows, sample_files, whole_batch

KINDS = {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream}
both_kinds = pytest.mark.parametrize("kind", KINDS)


def encoded(batches, kind="stream", **options):
    sink = pa.BufferOutputStream()
    with KINDS[kind](sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def write(path, columns, kind="stream", size=None, **options):
    batches = columns if isinstance(columns, list) else pa.table(columns).to_batches(size)
    path.write_bytes(encoded(batches, kind, **options))
    return path


def numbered(start, stop):
    ids = np.arange(start, stop)
    return {
        "id": ids,
        "name": [f"n{i}" for i in ids],
        "pair": [[i] * (i % 3) for i in ids.tolist()],
    }


def messages(data):
    return list(IpcLayout(lambda start, stop: data[start:stop], len(data), 1 << 20).messages)


def cached_blocks():
    return [entry for entry in Cache.from_environment().usage() if not entry.is_index]


def python_value(scalar):
    try:
        return scalar.as_py()
    except OverflowError:
        return np.datetime64(scalar.value, scalar.type.unit)


def reference(column):
    if getattr(column.type, "unit", None) != "ns":
        return [python_value(scalar) for scalar in column[:1000]]
    kind = np.datetime64 if pa.types.is_timestamp(column.type) else np.timedelta64
    return [n if n is None else kind(n, "ns") for n in column.cast(pa.int64()).to_pylist()]


@sample_files("arrow")
def test_sample_files_match_pyarrow(path, expected):
    table = (pa.ipc.open_file if expected["ipc"] == "file" else pa.ipc.open_stream)(path).read_all()
    data = sr.read(path)
    assert len(data) == expected["rows"]
    batch = whole_batch(data)
    assert list(data[0]) == list(batch) == expected["columns"]
    found = rows(data.select(range(min(len(data), 1000))))
    for name in expected["columns"]:
        values = reference(table[name])
        # As text, because NaT, the least of NumPy's times, does not equal itself.
        same = str if "[ns" in str(table[name].type) else lambda values: values
        assert same([row[name] for row in found]) == same(plain(values))
        if len(data) > 1000:
            assert batch[name].tolist() == table[name].to_pylist()


@both_kinds
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_shuffled_batches_hold_the_right_rows_and_only_compressed_ones_are_cached(
    tmp_path, kind, compression
):
    for number, (start, stop, size) in enumerate([(0, 700, 300), (700, 720, 3), (720, 721, 1)]):
        columns = dict(list(numbered(start, stop).items())[:: -1 if number else 1])
        columns["pair"] = pa.array(columns["pair"], pa.list_(pa.int64()))
        write(tmp_path / f"{number}.arrow", columns, kind, size, compression=compression)
    write(tmp_path / "empty.arrow", [pa.record_batch(numbered(0, 5)).slice(0, 0)], kind)
    data, everything = sr.read(tmp_path), pa.table(numbered(0, 721))
    for size in (7, 150):
        for step in sr.Loader(data, global_batch_size=size, shuffle=True).steps():
            assert plain(step.batch) == everything.take(step.ids).to_pydict()
            assert step.batch["id"].flags.writeable
    assert bool(cached_blocks()) == bool(compression)
    assert pickle.loads(pickle.dumps(data))[720] == everything.to_pylist()[720]


def test_feather_gzip_early_streams_and_files_without_an_extension(tmp_path):
    table = pa.table(numbered(0, 9))
    pyarrow.feather.write_feather(table, tmp_path / "a.feather")
    (tmp_path / "b.arrow.gz").write_bytes(gzip.compress(encoded(table.to_batches(4), "file")))
    early = {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4}
    for kind in KINDS:
        write(tmp_path / kind, table, kind)
        write(tmp_path / f"early-{kind}.arrow", table, kind, **early)
    for path in tmp_path.iterdir():
        assert rows(sr.read(path)) == table.to_pylist()
    (tmp_path / "old.feather").write_bytes(b"FEA1" + bytes(20))
    with pytest.raises(ValueError, match=r"old\.feather is a Feather version 1"):
        sr.read(tmp_path / "old.feather")


def test_blocks_are_batches_and_tiny_ones_are_joined(tmp_path):
    sizes = [300, 100, 100, 100, 0, 256, 5]
    path = write(tmp_path / "a.arrow", [pa.record_batch({"x": np.arange(n)}) for n in sizes])
    assert np.diff(open_files(path, None, Options()).boundaries()).tolist() == [300, 300, 256, 5]


def coded(words, rows):
    column = pa.DictionaryArray.from_arrays(pa.array(np.arange(rows) % len(words), "int8"), words)
    fixed = pa.DictionaryArray.from_arrays(pa.array([0] * rows, "int8"), [7])
    nested = pa.ListArray.from_arrays(np.arange(rows + 1, dtype="i4"), column)
    return pa.record_batch({"word": column, "fixed": fixed, "nested": nested})


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 3, 256])), max_size=5), st.booleans())
def test_dictionaries_grow_and_are_replaced(tmp_path_factory, changes, is_file):
    words, batches = ["a"], [coded(["a"], 2)]
    for number, (grows, size) in enumerate(changes):
        words = [*words, f"w{number}", None] if grows or is_file else [f"r{number}", "a"]
        batches.append(coded(words, size))
    path = tmp_path_factory.mktemp("coded") / "a.arrow"
    write(path, batches, "file" if is_file else "stream", emit_dictionary_deltas=True)
    expected = [row for batch in batches for row in batch.to_pylist()]
    assert rows(sr.read(path).select(range(len(expected))[::-1])) == expected[::-1]
    assert whole_batch(sr.read(path, columns=["nested"]))["nested"] == [
        r["nested"] for r in expected
    ]


def test_gaps_are_seen_and_not_taken_from_the_schema(tmp_path):
    schema = pa.schema([pa.field("denied", "int8", False), pa.field("allowed", "int8", True)])
    batches = [pa.record_batch([[x] * 300, [2] * 300], schema=schema) for x in (1, None)]
    first, second = sr.Loader(sr.read(write(tmp_path / "a.arrow", batches)), global_batch_size=300)
    assert (first["denied"], second["denied"]) == ([1] * 300, [None] * 300)
    assert first["allowed"].dtype == second["allowed"].dtype == np.int8


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_tensors_keep_their_shape(tmp_path, compression):
    images = np.arange(5 * 24, dtype="f4").reshape(5, 2, 3, 4)
    arrays = {"plain": images, "swapped": images.transpose(0, 2, 1, 3)}
    columns = {name: pa.FixedShapeTensorArray.from_numpy_ndarray(a) for name, a in arrays.items()}
    storage = columns["plain"].storage
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=[2, 0, 1])
    columns["turned"] = pa.ExtensionArray.from_storage(kind, storage)
    arrays["turned"] = images.transpose(0, 3, 1, 2)  # As Arrow's specification defines it.
    columns["flag"] = pa.Bool8Array.from_storage(pa.array([0, 1, 2, 0, 0], pa.int8()))
    data = sr.read(write(tmp_path / "a.arrow", columns, size=2, compression=compression))
    batch = whole_batch(data.select([4, 1, 2]))
    assert batch.pop("flag").tolist() == [False, True, True]
    assert plain(batch) == {name: array[[4, 1, 2]].tolist() for name, array in arrays.items()}
    assert (data[3]["turned"].shape, batch["turned"].dtype) == ((4, 2, 3), np.float32)


def test_shards_of_other_types_and_repeated_names(tmp_path):
    for name, kinds in {"a": ("int8", "string"), "b": ("int64", "string_view")}.items():
        arrays = [pa.array([1], kinds[0]), pa.array([name], kinds[1])]
        write(tmp_path / f"{name}.arrow", pa.Table.from_arrays(arrays, ["x", "x"]))
    assert rows(sr.read(tmp_path)) == [{"x": 1, "x_2": "a"}, {"x": 1, "x_2": "b"}]
    write(tmp_path / "c.arrow", {"y": [5]})
    assert whole_batch(sr.read(tmp_path, columns=["x_2"])) == {"x_2": ["a", "b", None]}


@both_kinds
def test_a_damaged_batch_fails_alone_and_only_when_it_is_read(tmp_path, kind):
    columns = {"n": [1, 2, 3], "text": ["one", "two", "three"], "c": coded(["w"], 3)["word"]}
    path = write(tmp_path / "a.arrow", columns, kind, size=1)
    path.write_bytes(path.read_bytes().replace(b"two", b"t\xffo"))
    data = sr.read(path)
    assert rows(data.select([0, 2])) == pa.table(columns).take([0, 2]).to_pylist()
    with pytest.raises(sr.SampleError, match=r"row 1 .*a\.arrow: its record batch, at byte"):
        data[1]
    assert whole_batch(sr.read(path, columns=["n"]))["n"].tolist() == [1, 2, 3]


def test_files_that_are_cut_off_or_joined_are_refused(tmp_path):
    path, batches = tmp_path / "a.arrow", pa.table(numbered(0, 9)).to_batches(5)
    stream = encoded(batches)
    for data, cause in [
        (encoded(batches, "file")[:-1], "does not end with a footer"),
        (stream[:-20], "runs past its end"),
        (stream + stream, "more follows the end of its stream"),
        (b"a,b\n1,2\n", "runs past its end"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=rf"a\.arrow is damaged.*{cause}"):
            sr.read(path)
    path.write_bytes(stream[:-8])
    with pytest.warns(UserWarning, match=r"a\.arrow lacks the mark that ends"):
        assert len(sr.read(path)) == 9


def bombs():
    zeros = encoded([pa.record_batch({"x": np.zeros(1000)})], compression="zstd")
    claim = struct.pack("<q", 8000) + b"\x28\xb5"
    yield zeros.replace(claim, struct.pack("<q", 1 << 40) + b"\x28\xb5")
    long, count = pa.array(["x" * 100_000]), 20_000
    words = pa.DictionaryArray.from_arrays(np.zeros(count, "i1"), long)
    _, one, text = long.cast("string_view").buffers()
    views = pa.py_buffer(one.to_pybytes()[:16] * count)
    view = pa.Array.from_buffers(pa.string_view(), count, [None, views, text])
    runs = pa.RunEndEncodedArray.from_arrays([count], long)
    overlapping = pa.ListViewArray.from_arrays([0] * count, [1] * count, long)
    nothing = pa.Array.from_buffers(pa.null(), 1 << 40, [None])
    in_lists = [pa.LargeListArray.from_arrays([0, len(a)], a) for a in (words, nothing)]
    for column in (words, view, runs, overlapping, *in_lists):
        yield encoded([pa.record_batch({"x": column})], allow_64bit=True)


def test_small_files_that_would_fill_the_memory_are_refused(tmp_path):
    for bomb in bombs():
        (tmp_path / "a.arrow").write_bytes(bomb)
        with pytest.raises(ValueError, match=r"a\.arrow is .* more than the limit.*check_limits"):
            sr.read(tmp_path / "a.arrow")


def test_an_unknown_time_zone_is_refused_by_name(tmp_path):
    times = pa.array([datetime.datetime(2020, 1, 1)]).view(pa.timestamp("us", "Mars/Olympus"))
    path = write(tmp_path / "a.arrow", {"when": times, "x": [1]})
    with pytest.raises(ValueError, match=r"'when' of .*a\.arrow has the time zone 'Mars/Olympus'"):
        sr.read(path)
    assert rows(sr.read(path, columns=["x"])) == [{"x": 1}]


class Remote(File):
    is_local, fails = False, False

    def read(self, start, stop):
        if self.fails:
            raise ReadError("The server is away.")
        self.requests.append((start, stop))
        return self.data[start:stop]


def test_a_remote_block_fetches_its_own_bytes_and_its_dictionaries():
    file = Remote("s3://bucket/a.arrow", 0, "1")
    batches = [coded(words, 300) for words in (["a"], ["b"], ["b", "c"], ["d"])]
    file.data, file.requests = encoded(batches, emit_dictionary_deltas=True), []
    file.size = len(file.data)
    source = arrow.Arrow.open(ReadRequest([file], Options(), Cache.from_environment()))
    file.requests.clear()
    assert source.samples(np.array([601])) == [{"word": "c", "fixed": 7, "nested": ["c"]}]
    found = messages(file.data)
    # Three dictionaries and a batch; two replacements and a batch; two additions and the batch.
    assert [i for i, message in enumerate(found) if message.kind == BATCH][:3] == [3, 6, 9]
    spans = [(1, 1), (4, 5), (7, 9)]
    assert file.requests == [(found[first].start, found[last].stop) for first, last in spans]
    file.fails = True
    with pytest.raises(ReadError):
        source.samples(np.array([0]))


def test_blocks_in_place_share_one_map_and_notice_a_rewrite(tmp_path):
    path = write(tmp_path / "a.arrow", numbered(0, 3000), size=300)
    source = open_files(path, None, Options())
    assert source.batch(np.arange(3000))["id"].tolist() == list(range(3000))
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(path)) == 1
    path.write_bytes(b"")
    with pytest.raises(OSError, match="has changed"):
        source.samples(np.array([0]))


def test_a_large_batch_is_indexed_through_a_map(tmp_path, monkeypatch):
    path, read, sizes = write(tmp_path / "a.arrow", {"x": np.arange(50_000)}), LocalFile.read, []
    monkeypatch.setattr(arrow, "_MOST_COPIED", 100_000)
    monkeypatch.setattr(LocalFile, "read", lambda f, a, b: sizes.append(b - a) or read(f, a, b))
    assert sr.read(path)[49_999] == {"x": 49_999}
    assert max(sizes) < 100_000


def test_a_saved_folder_is_read_without_its_stray_files(tmp_path):
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    strays = ["data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"]
    for number, name in enumerate(names + strays):
        write(tmp_path / name, {"x": [number]})
    state = {"_data_files": [{"filename": name} for name in names]}
    (tmp_path / "state.json").write_text(json.dumps(state))
    for paths in (tmp_path, tmp_path / "*.arrow"):
        assert rows(sr.read(paths)) == [{"x": 0}, {"x": 1}]
    assert rows(sr.read(tmp_path / strays[1])) == [{"x": 3}]
    named = [tmp_path / name for name in (names[0], *strays)]
    assert rows(sr.read(named)) == [{"x": 3}, {"x": 2}, {"x": 0}]
    (tmp_path / "state.json").write_text(json.dumps(state | {"_indices_data_files": [{}]}))
    with pytest.raises(ValueError, match="flatten_indices"):
        sr.read(tmp_path)
    (tmp_path / "state.json").write_text("{")
    with pytest.raises(ValueError, match=r"state\.json does not list"):
        sr.read(tmp_path)


@pytest.mark.engines
@pytest.mark.filterwarnings("ignore")
def test_folders_saved_by_hugging_face(tmp_path):
    datasets = reference_module("datasets")
    columns = numbered(0, 2500) | {"grid": np.arange(10_000).reshape(2500, 2, 2).tolist()}
    original = datasets.Dataset.from_dict(columns).cast_column(
        "grid", datasets.Array2D((2, 2), "int32")
    )
    original.save_to_disk(tmp_path / "train", num_shards=2)
    original.shuffle(seed=1).select(range(2100)).save_to_disk(tmp_path / "train", num_shards=3)
    loaded = datasets.load_from_disk(tmp_path / "train")
    loaded.map(lambda row: {"id": -1}).shuffle(seed=2)
    assert len(list(tmp_path.glob("train/cache-*.arrow"))) == 2
    assert rows(sr.read(tmp_path / "train")) == list(loaded)
    assert not cached_blocks()
    datasets.DatasetDict(train=loaded, test=original).save_to_disk(tmp_path / "both")
    with pytest.raises(ValueError, match="holds the splits test, train"):
        sr.read(tmp_path / "both")
    assert rows(sr.read(tmp_path / "both/test")) == list(original)


@pytest.mark.filterwarnings("ignore:.*lacks the mark")
@pytest.mark.parametrize(
    ("kind", "compression"), [("file", None), ("stream", None), ("stream", "lz4")]
)
def test_damaged_copies_give_rows_or_an_error_that_names_the_file(tmp_path, kind, compression):
    table = pa.table(numbered(0, 12)).append_column("s", pa.array([{"a": 1.5, "b": None}] * 12))
    if kind == "stream":
        table = table.append_column("word", coded(["a", "b"], 12)["nested"])
        table = table.append_column(
            "view", pa.array(["long enough for a buffer"] * 12, "string_view")
        )
    original = encoded(table.to_batches(6), kind, compression=compression)
    assert fuzz(original, tmp_path / "a.arrow", count=40) == {"read", "refused"}
