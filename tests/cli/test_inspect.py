import datetime
import json

import numpy as np
import pyarrow as pa
import pytest


def write(path, columns, size=None):
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, size)
    return path


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_report_names_format_columns_and_first_rows(cli, tmp_path):
    path = write(tmp_path / "a.arrow", {"id": [1, 2, 3], "name": ["é", None, "c"]})
    assert cli("inspect", path, "--rows", 2) == (
        0,
        f"Format   arrow\nFiles    1\nSize     {path.stat().st_size} bytes\n"
        "Rows     3\nBlocks   1\n"
        "Columns  2\n  id    int64\n  name  text, with nulls\n\n"
        'Row 0\n  id    1\n  name  "é"\n\nRow 1\n  id    2\n  name  null\n',
        "",
    )


def test_json_is_strict_and_values_are_shortened(cli, tmp_path):
    columns = {
        "odd": [float("nan")],
        "single": pa.array([0.1], pa.float32()),
        "text": ["x" * 5000],
        "bytes": [b"\xff" * 99],
        "list": [list(range(100))],
        "day": [datetime.date(2020, 1, 2)],
        "fine": pa.array([1], pa.timestamp("ns")),
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, 2, 3), "u1")),
    }
    code, out, _ = cli("inspect", write(tmp_path / "a.arrow", columns), "--json")
    report = strict(out)
    assert (code, report["format"], report["rows"], report["row_type"]) == (0, "arrow", 1, None)
    assert report["columns"][1] == {"name": "single", "type": "float32", "gaps": False}
    assert report["samples"][0]["value"] == {
        "odd": "nan",
        "single": 0.1,
        "text": "x" * 80 + "... (5,000 characters)",
        "bytes": repr(b"\xff" * 16) + "... (99 bytes)",
        "list": [*range(8), "... 92 more"],
        "day": "2020-01-02",
        "fine": "1970-01-01T00:00:00.000000001",
        "grid": "<uint8[2, 3]>",
    }


def test_arrays_show_the_type_of_a_row(cli, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((5, 2), "f4"))
    np.savez(tmp_path / "a.npz", x=np.ones((5, 4, 4), "u1"), y=np.arange(5) * 1j)
    out = cli("inspect", tmp_path / "a.npy", "--rows", 1)[1]
    assert out.endswith("Each row float32[2]\n\nRow 0\n  [1.0, 1.0]\n")
    report = strict(cli("inspect", tmp_path, "--format", "npz", "--json")[1])
    assert [column["type"] for column in report["columns"]] == ["uint8[4, 4]", "complex128"]
    assert report["samples"][2]["value"] == {"x": "<uint8[4, 4]>", "y": "2j"}


def test_splits_image_columns_and_files_of_any_kind_have_flags(cli, tmp_path):
    for split in "train", "test":
        write(tmp_path / f"{split}.arrow", {"photo": [b"P6 2 1 255 " + bytes(6)]})
    assert "(Here, split= is --split NAME.)" in cli("inspect", tmp_path)[2]
    code, out, err = cli("inspect", tmp_path, "--split", "test", "--image-columns", "photo")
    assert (code, err) == (0, "")
    assert out.endswith("Columns  1\n  photo  image\n\nRow 0\n  photo  <uint8[1, 2, 3]>\n")
    report = strict(cli("inspect", tmp_path, "--format", "bytes", "--split", "train", "--json")[1])
    assert (report["rows"], report["samples"][0]["value"]["path"]) == (1, "train.arrow")


def test_text_from_files_cannot_control_the_terminal(cli, tmp_path):
    code, out, _ = cli("inspect", write(tmp_path / "a.arrow", {"\x1b[2J": ["\x9b\u202e\n"]}))
    assert code == 0
    assert out.replace("\n", "").isprintable()
    assert '\\x1b[2J  "\\x9b\\u202e\\n"' in out


def test_damaged_rows_and_warnings_are_shown_as_such(cli, tmp_path):
    path = write(tmp_path / "a.arrow", {"text": ["one", "two", "six"]}, size=1)
    path.write_bytes(path.read_bytes().replace(b"two", b"t\xffo")[:-8])
    code, out, err = cli("inspect", path)
    assert (code, err.count("\n")) == (0, 1)
    assert err.startswith(f"samerun inspect: warning: {path} lacks the mark")
    assert "Row 1 is damaged\n  Cannot decode row 1" in out
    samples = strict(cli("inspect", path, "--json")[1])["samples"]
    assert [sample["value"] for sample in samples] == [{"text": "one"}, None, {"text": "six"}]
    assert [bool(sample["error"]) for sample in samples] == [False, True, False]


def test_flags_reach_read(cli, tmp_path):
    path = tmp_path / "a.dat"
    path.write_bytes("title\n1,5\t007\té\n".encode("cp1252"))
    flags = "--format csv --encoding cp1252 --delimiter \\t --decimal , --no-header --skip-lines 1"
    more = "--text-columns f1 --columns f2,f1 --columns f0 --no-check-limits --json --index"
    code, out, err = cli("inspect", path, *flags.split(), *more.split(), tmp_path / "shared")
    assert (code, err) == (0, "")
    assert list(strict(out)["samples"][0]["value"].items()) == [
        ("f2", "é"),
        ("f1", "007"),
        ("f0", 1.5),
    ]
    assert len(list((tmp_path / "shared").iterdir())) == 1


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "required: PATH"),
        (["none.csv"], "No file matches"),
        (["a.npz", "--rows", "-1"], "0 or more, not '-1'"),
        (["a.npz", "--format", "xls"], "invalid choice"),
        (["a.npz", "--json"], "(Here, columns= is --columns A,B.)"),
        (["a.npz", "--delimiter", ";"], "delimiter= is --delimiter CHAR; format= is --format NAME"),
    ],
)
def test_bad_input_is_one_line_that_names_the_flag(cli, tmp_path, monkeypatch, words, complaint):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=[1], y=[1, 2])
    code, out, err = cli("inspect", *words)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert complaint in err
