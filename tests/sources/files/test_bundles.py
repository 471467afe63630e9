"""Many small files, which share cache entries, and large row groups, which are decoded in parts."""

import gzip
import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr
from samerun._sources.files import shards, tables
from samerun._sources.formats.parquet import row_groups
from samerun._sources.formats.parquet.format import Parquet
from samerun._sources.formats.tfrecord.framing import framed
from samerun._storage.cache.store import Cache
from samerun._storage.file import LocalFile

from reading import plain, rows

FILES = 24


@pytest.fixture(autouse=True)
def small_bundles(monkeypatch):
    monkeypatch.setattr(shards, "_BUNDLE_FILES", 12)


def rows_of(number):
    ids = range(10 * number, 10 * number + number % 3 + 1)
    return [{"id": i, "x": i / 2, "text": f"row {i}"} for i in ids]


EXPECTED = [row for number in range(FILES) for row in rows_of(number)]


def write(folder, suffix, number, values):
    path = folder / f"{number:03}.{suffix}"
    if suffix == "parquet":
        table = pa.Table.from_pylist(values)
        if number % 8 > 5:  # Other encodings and widths of the same columns.
            table = table.set_column(2, "text", table["text"].dictionary_encode())
            table = table.set_column(0, "id", table["id"].cast(pa.int16()))
        pq.write_table(table, path, row_group_size=2)
    elif suffix == "csv":
        path.write_text("id,x,text\n" + "".join("{id},{x},{text}\n".format(**v) for v in values))
    elif suffix == "jsonl":
        path.write_text("\ufeff" * (number % 2) + "\n\n".join(map(json.dumps, values)))
    else:
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, values)).encode()))
    return path


def dataset(tmp_path, suffix):
    (folder := tmp_path / "data").mkdir()
    for number in range(FILES):
        write(folder, suffix, number, rows_of(number))
    return folder


def check(data, expected):
    for step in sr.Loader(data, global_batch_size=12, shuffle=True).steps():
        wanted = [expected[i] for i in step.ids]
        assert plain(step.batch) == {name: [row[name] for row in wanted] for name in expected[0]}


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl", "jsonl.gz"])
def test_small_files_share_entries_and_keep_their_rows(tmp_path, cache_folder, suffix):
    data = sr.read(folder := dataset(tmp_path, suffix), index=tmp_path / "shared")
    check(data, EXPECTED)
    assert len(list(cache_folder.glob("*/*.index"))) < FILES * 0.6
    assert suffix == "jsonl.gz" or len(list(cache_folder.glob("*/*.block"))) < FILES * 0.6
    for path in cache_folder.glob("*/*.*"):  # Damage, which the checksums show.
        damaged = bytes(8) + path.read_bytes()[1:]
        path.unlink()
        path.write_bytes(damaged)
    check(pickle.loads(pickle.dumps(data)), EXPECTED)
    Cache.from_environment().clear()
    write(folder, suffix, 5, rows_of(41))
    changed = [row for number in range(FILES) for row in rows_of(41 if number == 5 else number)]
    assert rows(sr.read(folder, index=tmp_path / "shared")) == changed


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_bad_file_fails_only_its_own_rows(tmp_path, is_cleared):
    folder, first = dataset(tmp_path, "parquet"), EXPECTED.index(rows_of(9)[0])
    stored = (folder / "009.parquet").read_bytes()
    (folder / "009.parquet").write_bytes(stored[:4] + b"\xff" * 20 + stored[24:])
    data = sr.read(folder)
    write(folder, "parquet", 12, rows_of(13))
    if is_cleared:
        Cache.from_environment().clear()
    late = EXPECTED.index(rows_of(12)[0])
    others = [i for i in range(len(EXPECTED)) if i not in (first, late)]
    assert rows(data.select(others)) == [EXPECTED[i] for i in others]
    with pytest.raises(sr.SampleError, match=r"row 0 .*009\.parquet: its row group"):
        data[first]
    with pytest.raises(OSError, match=r"012\.parquet has changed"):
        data[late]


def test_tiny_files_are_copied_until_one_has_changed(tmp_path, monkeypatch):
    data = sr.read(folder := dataset(tmp_path, "jsonl"))
    with monkeypatch.context() as patch:
        patch.delattr(LocalFile, "map")
        check(data, EXPECTED)
    Cache.from_environment().clear()
    data = pickle.loads(pickle.dumps(data))
    write(folder, "jsonl", 0, rows_of(1))
    assert rows(data.select(range(1, len(data)))) == EXPECTED[1:]
    with pytest.raises(OSError, match=r"000\.jsonl has changed"):
        data[0]


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_tfrecord_files_are_indexed_together_as_they_are_alone(tmp_path, monkeypatch, is_cut_off):
    pytest.importorskip("crc32c")

    def field(number, *parts):
        return bytes([number << 3 | 2, len(b"".join(parts))]) + b"".join(parts)

    def entry(name, *values):
        return field(1, field(1, name), field(2, *values))

    def record(n, i):
        numbers = field(3, field(1, bytes(range(1, 2 + n % 3))))
        context = [
            entry(b"n", field(3, field(1, bytes([n])))),
            *[entry(b"some", numbers)] * (i % 2),
        ]
        steps = entry(b"steps", *[field(1, numbers)] * ((n + i) % 3))
        return b"".join(framed(field(1, *context) + field(2, steps) * (n % 4 > 0)))

    def read(cache):
        monkeypatch.setenv("SAMERUN_CACHE_DIR", str(tmp_path / cache))
        data = sr.read(tmp_path / "*.tfrecord", index=tmp_path / f"{cache} indexes")
        indexes = {path.name: path.read_bytes() for path in tmp_path.glob(f"{cache} indexes/*")}
        return rows(data.select(range(is_cut_off, len(data)))), indexes

    for n in range(FILES):
        stored = b"".join(record(n, i) for i in range(1 + n % 5))
        (tmp_path / f"{n:02}.tfrecord").write_bytes(stored[:-3] if is_cut_off and not n else stored)
    together = read("together")
    monkeypatch.setattr(shards, "_BUNDLE_FILES", 1000)
    assert together == read("alone")
    numbers = [n for n in range(FILES) for _ in range(1 + n % 5)]
    assert [row["n"] for row in together[0]] == numbers[is_cut_off:]


@pytest.fixture
def small_parts(monkeypatch):
    """The rows of each part that Parquet decodes, when a part is 2 KB."""
    for module in tables, row_groups:
        monkeypatch.setattr(module, "SEGMENT_BYTES", 2000)
    monkeypatch.setattr(row_groups, "_MOST_AT_ONCE", 3000)
    counts, decode = [], Parquet.decode

    def counting(*arguments):
        decoded = decode(*arguments)
        return decoded._replace(tables=(counts.append(len(t)) or t for t in decoded.tables))

    monkeypatch.setattr(Parquet, "decode", counting)
    return counts


@pytest.mark.parametrize("width", [1, 40, 4100])
def test_a_large_row_group_is_decoded_in_parts(tmp_path, small_parts, width):
    count = 24 if width > 1000 else 300
    vectors = np.arange(count * width, dtype="f4")
    columns = {
        "vector": pa.FixedSizeListArray.from_arrays(vectors, width),
        "text": [None if i % 7 == 3 else f"word {i % 5}" * 9 for i in range(count)],
        "tokens": [list(range(i, i + 1 + i % 4)) for i in range(count)],
        "tags": [["a", str(i)] for i in range(count)],
    }
    pq.write_table(table := pa.table(columns), tmp_path / "a.parquet", row_group_size=count // 2)
    check(data := sr.read(tmp_path / "a.parquet"), table.to_pylist())
    assert sum(small_parts) == count
    assert max(small_parts) < count // 4
    tokens = [{"tokens": each} for each in columns["tokens"]]
    packed = (each.pack(length=16, column="tokens") for each in (data, sr.Dataset(tokens)))
    assert rows(next(packed)) == rows(next(packed))


def test_a_file_that_is_truncated_while_it_is_decoded_is_an_error(
    tmp_path, small_parts, monkeypatch
):
    pq.write_table(pa.table({"n": range(9000)}), path := tmp_path / "a.parquet", data_page_size=1)
    check_file = LocalFile.check

    def check_and_truncate(*arguments):
        check_file(*arguments)
        if small_parts:
            os.truncate(path, 0)

    data = sr.read(path)
    monkeypatch.setattr(LocalFile, "check", check_and_truncate)
    with pytest.raises(OSError, match=r"a\.parquet has changed"):
        data[0]


@pytest.mark.parametrize("longest", [0, 1000])
def test_a_list_of_repeated_text_is_decoded_in_parts_if_its_values_are_short(
    tmp_path, small_parts, monkeypatch, longest
):
    monkeypatch.setattr("samerun._storage.limits.Limits.most_expanded", lambda *_: 1 << 20)
    monkeypatch.setattr(row_groups, "SEGMENT_BYTES", 20_000)
    words = [*[[]] * 40, ["x" * longest], *([f"word {i % 500}", "a"] for i in range(3000))]
    pq.write_table(pa.table({"words": words}), tmp_path / "a.parquet")
    assert [row["words"] for row in rows(sr.read(tmp_path / "a.parquet"))] == words
    assert (max(small_parts) < 300) == (not longest)


@pytest.mark.parametrize("is_in_one_row", [False, True])
def test_a_long_value_in_a_dictionary_cannot_expand_past_the_limit_at_once(
    tmp_path, monkeypatch, is_in_one_row
):
    sizes, expanded_size = [], tables.expanded_size
    monkeypatch.setattr(
        tables, "expanded_size", lambda t: sizes.append(t.nbytes) or expanded_size(t)
    )
    monkeypatch.setattr("samerun._storage.limits.Limits.most_expanded", lambda *_: 4 << 20)
    monkeypatch.setattr(tables, "SEGMENT_BYTES", 1 << 20)
    # The dictionary's mean is short, so only its length warns of the value that most rows have.
    codes = np.append(np.arange(1000), np.zeros(4000)).astype(np.int32)
    column = pa.DictionaryArray.from_arrays(codes, ["x" * 100_000, *map(str, range(999))])
    if is_in_one_row:
        column = pa.ListArray.from_arrays(np.append(0, np.full(20_000, 5000, np.int32)), column)
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(ValueError, match="expands to more than the limit"):
        sr.read(tmp_path / "a.parquet")[0]
    assert max(sizes) < 5 << 20
