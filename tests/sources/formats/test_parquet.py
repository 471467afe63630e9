import datetime
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._sources.formats.parquet.thrift import read_chunks

from reading import fuzz, plain, rows, sample_files, whole_batch


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def reference(table):
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_fine = getattr(column.type, "unit", None) == "ns"
        columns[name] = list(column.to_numpy()) if is_fine else column.to_pylist()
    return plain(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


@sample_files("parquet")
def test_sample_files_match_pyarrow(path, expected):
    data = sr.read(path)
    assert len(data) == expected["rows"]
    assert list(data[0]) == list(whole_batch(data)) == expected["columns"]
    table = pq.read_table(path)
    if expected["int96"]:  # The cast fails if it loses a digit.
        times = table["timestamp_col"].cast(pa.timestamp("us"))
        table = table.set_column(table.column_names.index("timestamp_col"), "timestamp_col", times)
    assert rows(data) == reference(table)


@pytest.mark.parametrize("statistics", [True, False])
def test_a_columns_form_is_the_same_in_every_batch(tmp_path, statistics):
    columns = {
        "whole": pa.array([1, 2, 3, 2**64 - 1], pa.uint64()),
        "late_gap": [1, 2, 3, None],
        "float_gap": pa.array([None, None, 0.5, float("nan")], pa.float32()),
        "flag": [True, False, True, True],
        "vector": pa.array([[1, 2]] * 4, pa.list_(pa.int16(), 2)),
        "ragged": [[1], [2], [3, 4], []],
        "nested": [{"a": i, "b": "x" if i else None} for i in range(4)],
        "day": [datetime.date(2020, 1, 1)] * 4,
    }
    data = sr.read(
        write(tmp_path / "a.parquet", columns, row_group_size=2, write_statistics=statistics)
    )
    first, second = sr.Loader(data, global_batch_size=2)
    for batch in first, second:
        arrays = {k: (v.dtype.name, v.shape) for k, v in batch.items() if isinstance(v, np.ndarray)}
        assert arrays == {
            "whole": ("uint64", (2,)),
            "float_gap": ("float32", (2,)),
            "flag": ("bool", (2,)),
            "vector": ("int16", (2, 2)),
        }
        assert batch["nested"]["a"].dtype == np.int64
    assert plain(first["float_gap"]) == ["NaN", "NaN"]
    assert (second["late_gap"], second["ragged"]) == ([3, None], [[3, 4], []])
    assert first["nested"]["b"] == [None, "x"]
    assert rows(data) == reference(pa.table(columns))


def test_shuffled_batches_across_files_and_groups_hold_the_right_rows(tmp_path):
    for number, (start, stop) in enumerate([(0, 1), (1, 351), (351, 351), (351, 400)]):
        ids = np.arange(start, stop)
        columns = {"id": ids, "half": ids / 2, "name": pa.array(list(map(str, ids)), pa.string())}
        names = list(columns)[:: -1 if number == 1 else 1]
        write(tmp_path / f"{number}.parquet", {n: columns[n] for n in names}, row_group_size=100)
    for size in (7, 150):
        for step in sr.Loader(sr.read(tmp_path), global_batch_size=size, shuffle=True).steps():
            ids = step.ids.tolist()
            halves, names = [i / 2 for i in ids], list(map(str, ids))
            assert plain(step.batch) == {"id": ids, "half": halves, "name": names}


def test_partition_folders_are_columns(tmp_path):
    write(tmp_path / "year=2023/zip=01234/a.parquet", {"x": [1, 2]})
    write(tmp_path / "year=2024/zip=__HIVE_DEFAULT_PARTITION__/a.parquet", {"x": [3]})
    write(tmp_path / "year=2024/zip=a%2Fb/a.parquet", {"x": [4]})
    (tmp_path / "_SUCCESS").touch()
    expected = {"x": [1, 2, 3, 4], "year": [2023, 2023, 2024, 2024]}
    expected["zip"] = ["01234", "01234", None, "a/b"]
    assert plain(whole_batch(sr.read(tmp_path))) == expected
    assert plain(whole_batch(sr.read(tmp_path / "*/*/*.parquet"))) == expected
    assert rows(sr.read(tmp_path, columns=["year"])) == [{"year": y} for y in expected["year"]]


def damage_column(path, group, column):
    chunk = pq.read_metadata(path).row_group(group).column(column)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset : chunk.data_page_offset + 20] = b"\xff" * 20
    path.write_bytes(data)


def test_other_columns_are_not_read_and_damage_names_the_row(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": range(8), "b.c": range(8)}, row_group_size=4)
    damage_column(path, group=1, column=0)
    assert rows(sr.read(path, columns=["b.c"])) == [{"b.c": i} for i in range(8)]
    data = sr.read(path)
    assert data[3] == {"a": 3, "b.c": 3}
    with pytest.raises(sr.SampleError, match=r"row 5 .*a\.parquet: its row group, number 1"):
        data[5]


def test_shards_of_other_types_widen_or_are_refused(tmp_path):
    write(tmp_path / "a.parquet", {"n": pa.array([1], pa.int8()), "x": [1], "late": [None]})
    write(tmp_path / "b.parquet", {"n": [2**40], "x": [0.5], "late": ["here"]})
    assert rows(sr.read(tmp_path)) == [
        {"n": 1, "x": 1.0, "late": None},
        {"n": 2**40, "x": 0.5, "late": "here"},
    ]
    write(tmp_path / "c.parquet", {"n": [3], "x": [2**60 + 1], "late": ["so"]})
    with pytest.raises(ValueError, match=r"'x' of .*c\.parquet does not fit float64"):
        sr.read(tmp_path)[2]
    write(tmp_path / "c.parquet", {"n": ["3"], "x": [1], "late": ["so"]})
    with pytest.raises(ValueError, match=r"'n' is int64 in .* and text in .*c\.parquet.*columns="):
        sr.read(tmp_path)
    write(tmp_path / "c.parquet", {"x": [1]})
    with pytest.raises(ValueError, match=r"c\.parquet lacks the column 'late'.*columns="):
        sr.read(tmp_path)
    assert whole_batch(sr.read(tmp_path, columns=["n"])) == {"n": [1, 2**40, None]}


def test_repeated_and_empty_names_keep_every_column(tmp_path):
    table = pa.Table.from_arrays([pa.array([i]) for i in range(3)], ["a", "a", ""])
    pq.write_table(table, tmp_path / "a.parquet")
    assert rows(sr.read(tmp_path)) == [{"a": 0, "a_2": 1, "f2": 2}]


def test_a_cut_off_file_is_refused_by_name(tmp_path):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"a": range(100)}), buffer)
    (tmp_path / "a.parquet").write_bytes(buffer.getvalue()[:-9])
    with pytest.raises(ValueError, match=r"a\.parquet does not end with a Parquet footer"):
        sr.read(tmp_path)


def test_a_dictionary_that_would_fill_the_memory_is_refused(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 500_000])
    path = write(tmp_path / "a.parquet", {"text": column}, store_schema=False)
    with pytest.raises(ValueError, match=r"a\.parquet is .* expands to more than the limit"):
        sr.read(path)[0]


def test_a_plain_loop_gets_the_steps_batches_and_stops_at_the_damaged_one(tmp_path):
    columns = {"a": range(999), "b": [{"c": i, "d": str(i)} for i in range(999)]}
    path = write(tmp_path / "a.parquet", columns, row_group_size=100)
    options = {"global_batch_size": 10, "shuffle": True, "world": sr.World(1, 3)}
    steps = sr.Loader(sr.read(path), **options).steps()
    assert plain(list(sr.Loader(sr.read(path), **options))) == plain([s.batch for s in steps])
    damage_column(path, group=5, column=0)
    batches = iter(sr.Loader(sr.read(path), global_batch_size=10))
    assert [next(batches)["a"][0] for _ in range(50)] == list(range(0, 500, 10))
    with pytest.raises(sr.SampleError, match="row 500 "):
        next(batches)


def test_sparks_far_dates_do_not_wrap_around(tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 2, 3, 4, 5, 6)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    assert whole_batch(sr.read(write(tmp_path / "a.parquet", {"t": times}, **options))) == {
        "t": times
    }


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    values=st.lists(st.none() | st.lists(st.none() | st.text(max_size=4), max_size=3), min_size=1),
    width=st.integers(0, 17),
    group=st.integers(1, 9),
    options=st.fixed_dictionaries(
        dict.fromkeys(("use_dictionary", "write_statistics", "write_page_index"), st.booleans())
    ),
)
def test_the_footers_chunks_are_those_that_pyarrow_sees(values, width, group, options):
    columns = {"list": pa.array(values, pa.list_(pa.string()))}
    columns |= {f"n{i}": np.arange(len(values)) % (i + 1) for i in range(width)}
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=group, **options)
    data, metadata = buffer.getvalue(), pq.read_metadata(buffer)
    chunks = read_chunks(data[-8 - metadata.serialized_size :], width + 1)
    assert len(chunks) == metadata.num_row_groups
    for number, leaf in np.ndindex(chunks.shape):
        rows, count, start, stop, size, nulls, repeats = chunks[number, leaf].tolist()
        theirs = metadata.row_group(number).column(leaf)
        assert (rows, count) == (metadata.row_group(number).num_rows, theirs.num_values)
        assert start == (theirs.dictionary_page_offset or theirs.data_page_offset)
        assert stop - start == theirs.total_compressed_size
        assert size == max(theirs.total_uncompressed_size, 8 * count)
        assert repeats == theirs.has_dictionary_page
        assert nulls == (theirs.statistics.null_count if theirs.is_stats_set else -1)


@pytest.mark.slow
def test_damaged_files_are_read_or_refused_by_name(tmp_path):
    columns = {"n": [1, None, 3], "s": ["a", "b", "a"], "l": [[0.5], [], None], "b": [True] * 3}
    original = write(
        tmp_path / "a.parquet", columns, row_group_size=2, store_schema=False
    ).read_bytes()
    assert fuzz(original, tmp_path / "a.parquet") == {"read", "refused"}


def test_a_footer_on_which_pyarrows_accessors_abort_is_an_error(tmp_path):
    path = write(tmp_path / "a.parquet", {"n": [1, None, 3]}, store_schema=False)
    # The chunk's type, INT64, and the head of its list of encodings. 0x0c makes it BYTE_ARRAY.
    data = path.read_bytes()
    assert data.count(b"\x1c\x15\x04\x19") == 1
    path.write_bytes(data.replace(b"\x1c\x15\x04\x19", b"\x1c\x15\x0c\x19"))
    with pytest.raises(sr.SampleError, match=r"a\.parquet: its row group"):
        sr.read(path)[0]
