"""What `read` does for every format: paths, the choice of format, options and identity."""

import gzip
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr
from samerun._sources.formats.json.jsonl import JsonLines

from harness import TESTS
from reading import plain, rows, whole_batch


def lines(ids):
    return "".join(json.dumps({"id": i}) + "\n" for i in ids).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def ids(paths, **options):
    return [row["id"] for row in rows(sr.read(paths, **options))]


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return sr.read(path)


def test_files_of_1_50_and_7_rows_give_three_ranks_ten_steps_each(tmp_path):
    parts = {"a.jsonl": lines([0]), "b.jsonl": lines(range(1, 51)), "c.jsonl": lines(range(51, 58))}
    data = sr.read(write(tmp_path, parts))
    options = {"global_batch_size": 6, "shuffle": True}
    ranks = [list(sr.Loader(data, world=sr.World(rank, 3), **options)) for rank in range(3)]
    assert [len(batches) for batches in ranks] == [10, 10, 10]
    assert sorted(i for batches in ranks for batch in batches for i in batch["id"]) == [*range(58)]


def test_a_folder_as_tools_leave_it(tmp_path):
    files = {
        "part-0.JSONL": lines([0]),
        "part-1.jsonl.gz": gzip.compress(lines([1])) + gzip.compress(lines([2])),
        "part-2.jsonl": b"",
        "part-3.jsonl.zst": pa.compress(lines([3]), "zstd", asbytes=True),
        "part-4.jsonl.gz": gzip.compress(b""),
        "sub/part-5.ndjson": gzip.compress(lines([4])),
    }
    litter = [
        "_SUCCESS",
        ".DS_Store",
        ".part-0.crc",
        "_temporary/x.jsonl",
        "README.md",
        "Thumbs.db",
    ]
    write(tmp_path, files | dict.fromkeys(litter, b"litter"))
    os.chmod(tmp_path, 0o555)
    before = sorted(tmp_path.rglob("*"))
    assert ids(tmp_path) == ids(tmp_path / "**") == ids(f"file://{tmp_path}") == [0, 1, 2, 3, 4]
    assert sorted(tmp_path.rglob("*")) == before


def test_braces_globs_and_names_that_look_like_them(tmp_path):
    write(
        tmp_path,
        {f"s-{i:02}.jsonl": lines([i]) for i in range(12)} | {"[a]{1,2}.jsonl": lines([99])},
    )
    assert ids(tmp_path / "s-{09..11}.jsonl") == [9, 10, 11]
    assert ids(tmp_path / "s-{1*,03}.jsonl") == [3, 10, 11]
    assert ids(tmp_path / "[a]{1,2}.jsonl") == [99]
    with pytest.raises(FileNotFoundError, match=r"s-12\.jsonl"):
        sr.read(tmp_path / "s-{09..12}.jsonl")
    with pytest.raises(ValueError, match=r"s-03\.jsonl is listed twice"):
        sr.read([tmp_path / "s-03.jsonl", tmp_path / "s-0*"])


def test_content_tells_the_format_where_the_name_does_not(tmp_path):
    parquet(tmp_path / "000000_0", id=[1, 2])
    write(tmp_path, {"more/data.gz": gzip.compress(lines([3])), "noise": bytes(range(256))})
    assert (ids(tmp_path / "000000_0"), ids(tmp_path / "more")) == ([1, 2], [3])
    with pytest.raises(ValueError, match=r"noise holds binary data.*format="):
        sr.read(tmp_path / "noise")


def test_a_folder_of_several_formats_needs_a_choice(tmp_path):
    write(tmp_path, {"a.jsonl": lines([1]), "b.txt": b"notes"})
    with pytest.raises(ValueError, match=r"several formats \(jsonl: .*a\.jsonl; text: .*format="):
        sr.read(tmp_path)
    assert ids(tmp_path, format="jsonl") == [1]
    assert rows(sr.read(tmp_path / "a.jsonl", format="text")) == [{"text": '{"id": 1}'}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "format='xml' is not supported"),
        ({"columns": "id"}, "not a list of names"),
        ({"columns": []}, "reads nothing"),
        ({"columns": ["ID"]}, "names 'ID', which is not a column. Choose from 'id'"),
        ({"fill": {"x": 0}}, "fill= names 'x'"),
        ({"fill": {"id": 0.5}}, "0.5 for the column 'id', which holds int64"),
        ({"delimiter": ";"}, "delimiter= does not apply to jsonl"),
        ({"encoding": "rot13"}, "not a text encoding"),
        ({"images": "tensor"}, "images='tensor' is not supported"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sr.read(write(tmp_path, {"a.jsonl": lines([1])}), **options)


def test_what_cannot_be_read_is_refused_and_does_not_hang(tmp_path):
    write(tmp_path, {"empty.jsonl": b"", "cut.jsonl.gz": gzip.compress(lines(range(999)))[:-40]})
    os.mkfifo(tmp_path / "pipe.jsonl")
    write(tmp_path, {"delta/_delta_log/0.json": b"{}", "delta/a.jsonl": lines([1])})
    (tmp_path / "loop").mkdir()
    (tmp_path / "loop/again").symlink_to(tmp_path / "loop")
    for name, message in [
        ("empty.jsonl", "no jsonl rows in"),
        ("cut.jsonl.gz", "damaged or cut-off gzip"),
        ("pipe.jsonl", "is a pipe"),
        ("loop", "leads to a folder that holds it"),
        ("delta", "is a Delta table"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            sr.read(tmp_path / name)


def test_a_compression_bomb_is_refused_and_leaves_nothing(tmp_path, cache_folder):
    write(tmp_path, {"a.txt.zst": pa.compress(b"a" * (64 << 20), "zstd", asbytes=True) * 200})
    with pytest.raises(ValueError, match=r"a\.txt\.zst is .* limit .*check_limits=False"):
        sr.read(tmp_path)
    assert [path.name for path in cache_folder.glob("*/*")] == ["ledger"]


def test_fill_makes_arrays_of_columns_with_nulls(tmp_path):
    columns = {"n": [1, None], "x": [float("nan"), None], "s": [None, "b"], "none": [None, None]}
    parquet(tmp_path / "a.parquet", **columns)
    write(tmp_path, {"a.jsonl": b'{"n": 1, "x": NaN, "none": null}\n{"s": "b"}'})
    for name in "a.parquet", "a.jsonl":
        data = sr.read(tmp_path / name, columns=list(columns), fill={"n": -1, "x": 0, "s": ""})
        batch = whole_batch(data)
        assert (batch["n"].dtype, batch["x"].dtype) == (np.int64, np.float64)
        assert plain(batch) == {"n": [1, -1], "x": ["NaN", 0], "s": ["", "b"], "none": [None, None]}
        assert data[1] == {"n": -1, "x": 0.0, "s": "b", "none": None}


def test_types_hold_through_concat_and_map(tmp_path):
    a = parquet(tmp_path / "a.parquet", n=[1, 2], x=pa.array([None, 0.5], pa.float32()))
    b = parquet(tmp_path / "b.parquet", n=[3, None], x=pa.array([1, 2], pa.int8()))
    batches = list(sr.Loader(sr.concat([a, b]), global_batch_size=1))
    assert [batch["n"] for batch in batches] == [[1], [2], [3], [None]]
    assert {batch["x"].dtype for batch in batches} == {np.dtype("float32")}
    assert plain([batch["x"] for batch in batches]) == [["NaN"], [0.5], [1], [2]]
    twice = whole_batch(sr.concat([a, a]).select([3, 0, 1]))
    assert plain(twice) == {"n": [2, 1, 2], "x": [0.5, "NaN", 0.5]}
    mapped = list(sr.Loader(a.map(dict), global_batch_size=1))
    assert [batch["x"].dtype for batch in mapped] == [np.float32, np.float32]


def test_a_batch_is_the_users_to_keep_and_to_change(tmp_path):
    data = parquet(tmp_path / "a.parquet", n=[1], v=pa.array([[1, 2]], pa.list_(pa.int8(), 2)))
    batch = whole_batch(data)
    batch["n"][:], batch["v"][:], data[0]["v"][:] = 0, 0, 0
    assert rows(data) == [{"n": 1, "v": [1, 2]}]


def test_a_state_moves_to_a_copy_but_not_to_other_data(tmp_path):
    def loader(paths):
        return sr.Loader(sr.read(paths), global_batch_size=2, shuffle=True)

    here = write(tmp_path / "here", {"a.jsonl": lines(range(5)), "sub/b.jsonl": lines(range(5, 9))})
    there = shutil.copytree(here, tmp_path / "mnt/there", copy_function=shutil.copy)
    first, second = loader(here), loader([there / "sub/b.jsonl", there / "a.jsonl"])
    list(first.steps(until=2))
    second.load_state_dict(first.state_dict())
    assert plain(list(second)) == plain(list(first))
    write(there, {"a.jsonl": lines([0, 1, 2, 3, 9])})
    with pytest.raises(sr.ResumeError, match="fingerprint"):
        loader(there).load_state_dict(first.state_dict())


def test_a_released_state_of_files_resumes(tmp_path):
    golden = json.loads((TESTS / "golden" / "files-state-v1.json").read_text())
    write(tmp_path, {"a.jsonl": lines(range(9000)), "b/c.jsonl": lines(range(9000, 9010))})
    for shuffle, case in zip((True, "blocks"), golden, strict=True):
        loader = sr.Loader(sr.read(tmp_path), global_batch_size=8, shuffle=shuffle)
        loader.load_state_dict(case["state"])
        assert next(iter(loader))["id"].tolist() == case["next"]


def test_a_file_that_is_cut_while_mapped_is_an_error_not_a_crash(tmp_path):
    data = sr.read(write(tmp_path, {"a.jsonl": lines(range(9000))}))
    assert data[0] == {"id": 0}
    write(tmp_path, {"a.jsonl": b""})
    with pytest.raises(OSError, match="has changed since"):
        data[8999]


def test_an_index_is_built_once_and_shared(tmp_path, monkeypatch):
    data, shared = write(tmp_path / "data", {"a.jsonl": lines([1, 2])}), tmp_path / "indexes"
    assert ids(data) == ids(data, index=shared) == [1, 2]
    [saved] = shared.iterdir()
    monkeypatch.setenv("SAMERUN_CACHE_DIR", str(tmp_path / "second host"))
    with monkeypatch.context() as patch:
        patch.setattr(JsonLines, "index", lambda *_: pytest.fail("it was indexed again"))
        assert ids(data, index=shared) == [1, 2]
    whole = saved.read_bytes()
    saved.write_bytes(b"\x07" + whole[1:])
    monkeypatch.setenv("SAMERUN_CACHE_DIR", str(tmp_path / "third host"))
    assert ids(data, index=shared) == [1, 2]
    assert saved.read_bytes() == whole


def test_stepping_back_over_a_link_goes_where_the_system_would(tmp_path):
    write(tmp_path, {"a.jsonl": lines([1]), "far/a.jsonl": lines([2]), "far/deep/_SUCCESS": b""})
    (tmp_path / "link").symlink_to(tmp_path / "far/deep")
    assert ids(f"{tmp_path}/link/../a.jsonl") == ids(f"{tmp_path}/link/../*.jsonl") == [2]


def test_a_union_has_one_layout_for_map_batches_and_one_set_of_columns(tmp_path):
    a, b = parquet(tmp_path / "a.parquet", x=[1]), parquet(tmp_path / "b.parquet", x=[0.5])
    named = sr.concat([a, b]).map_batches(lambda batch: [batch["x"].dtype.name]).map(str)
    assert list(sr.Loader(named, global_batch_size=1)) == [["float64"], ["float64"]]
    with pytest.raises(ValueError, match=r"\['x'\] and files with \['y'\].*columns="):
        sr.Loader(sr.concat([a, parquet(tmp_path / "c.parquet", y=[1])]), global_batch_size=1)
