import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from PIL import Image

import samerun as sr

from reading import rows

F = pc.field
TABLE = pa.table(
    {
        "n": range(300),
        "score": [None if i % 7 == 0 else i / 4 for i in range(300)],
        "text": [None if i < 150 else f"word {i}" for i in range(300)],
    }
)


def write(table, path):
    match path.suffix:
        case ".parquet":
            pq.write_table(table, path, row_group_size=64)
        case ".arrow":
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
        case ".csv":
            pyarrow.csv.write_csv(table, path)
        case ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return path


def test_a_filtered_epoch_resumes_on_other_ranks():
    data = sr.Dataset(range(30)).filter(lambda x: x % 3)

    def loaders(count):
        worlds = [sr.World(rank=rank, world_size=count) for rank in range(count)]
        return [sr.Loader(data, global_batch_size=4, shuffle=True, world=w) for w in worlds]

    before = loaders(2)
    seen = [x for each in before for step in each.steps(2) for x in step.batch]
    for loader in loaders(4):
        loader.load_state_dict(before[0].state_dict())
        seen += [x for step in loader.steps() for x in step.batch]
    assert sorted(seen) == [x for x in range(30) if x % 3]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "csv", "jsonl", "dicts", "mapped"])
def test_an_expression_keeps_what_pyarrow_keeps(tmp_path, kind):
    if kind == "dicts":
        data = sr.Dataset(TABLE.to_pylist())
    elif kind == "mapped":
        data = sr.Dataset(range(300)).map(TABLE.to_pylist().__getitem__)
    else:
        data = sr.read(write(TABLE, tmp_path / f"a.{kind}"))
    for expression in [
        F("score") > 20,
        ~(F("score") > 20),
        F("score").is_null() | F("n").isin([1, 2]),
        pc.match_substring(F("text"), "7") & (F("n") < 280),
        pc.scalar(True),
        F("n") < 0,
    ]:
        expected = TABLE.filter(expression)["n"].to_pylist()
        assert [row["n"] for row in data.filter(expression)] == expected


def test_an_expression_reaches_through_selections_and_unions(tmp_path):
    files = sr.read(write(TABLE, tmp_path / "a.parquet"), fill={"score": -1.0})
    negated = files.map(lambda row: {**row, "score": -row["score"]})
    data = sr.concat([files.select(range(299, 0, -3)), negated, files.filter(F("n") > 250)])
    assert rows(data.filter(F("score") < 0)) == [row for row in rows(data) if row["score"] < 0]


def test_members_partitions_and_odd_names_can_be_named(tmp_path):
    odd = "it's\n" + "long" * 50
    for part in (1, 2):
        (folder := tmp_path / f"part={part}").mkdir()
        write(pa.table({"a": [{"b": 1}, {"b": 2}, {"b": 2}], odd: [0, 0, 1]}), folder / "0.parquet")
    kept = sr.read(tmp_path).filter((F("a", "b") == 2) & (F(odd) == 0) & (F("part") == 2))
    assert list(kept) == [{"a": {"b": 2}, odd: 0, "part": 2}]


def test_a_stretch_of_missing_values_has_no_say_in_the_type():
    data = sr.Dataset([{"text": None}] * 1500 + [{"text": "abc"}])
    assert list(data.filter(pc.utf8_length(F("text")) > 2)) == [{"text": "abc"}]


def test_other_parquet_columns_are_not_read(tmp_path):
    path = write(TABLE, tmp_path / "a.parquet")
    chunk, stored = pq.read_metadata(path).row_group(3).column(2), bytearray(path.read_bytes())
    stored[chunk.data_page_offset : chunk.data_page_offset + 16] = b"\xff" * 16
    path.write_bytes(stored)
    data = sr.read(path)
    assert len(data.filter(F("n") >= 100)) == 200
    assert sum(map(len, data.split({"a": 0.5, "b": 0.5}, key="n").values())) == 300
    with pytest.raises(sr.SampleError, match="row 192"):
        data.filter(F("text") == "a")


def test_images_are_not_decoded(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
    (tmp_path / "cat/0.png").write_bytes(b"not an image")
    Image.new("RGB", (2, 2)).save(tmp_path / "dog/0.png")
    [dog] = sr.read(tmp_path).filter(F("label") == 1)
    assert dog["image"].shape == (2, 2, 3)


def test_arrays_of_an_archive_are_columns(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(8).reshape(4, 2), y=list("abab"))
    kept = sr.read(tmp_path).filter((F("y") == "b") & (pc.list_element(F("x"), 0) > 2))
    assert rows(kept) == [{"x": [6, 7], "y": "b"}]


def test_equal_subsets_have_equal_states(tmp_path):
    data = sr.read(write(TABLE, tmp_path / "a.parquet"))
    subsets = [
        data.filter(F("n").isin([3, 4, 9])),
        data.filter(lambda row: row["n"] in (3, 4, 9)),
        data.select([3, 4, 9]),
        data.select([3, 4, 8]),
    ]
    states = [sr.Loader(each, global_batch_size=2).state_dict() for each in subsets]
    assert states[0] == states[1] == states[2] != states[3]


def test_batch_functions_run_before_the_predicate_and_stay():
    kept = sr.Dataset(np.arange(6)).map_batches(lambda b: {"x": b * 10}).filter(F("x") > 25)
    [batch] = sr.Loader(kept.filter(lambda row: row["x"] != 40), global_batch_size=2)
    assert batch["x"].tolist() == [30, 50]


def test_random_numbers_are_those_of_indexing():
    data = sr.Dataset(range(300)).map(lambda x: (x, random.random()))
    expected = [x for x, drawn in data if drawn < 0.5]
    assert [x for x, _ in data.filter(lambda pair: pair[1] < 0.5)] == expected
    assert list(sr.Dataset(range(300)).filter(lambda _: random.random() < 0.5)) == expected


def test_workers_change_nothing(tmp_path):
    data = sr.read(write(TABLE, tmp_path / "a.parquet"))
    for predicate in (F("n") >= 140, lambda row: row["n"] >= 140):
        assert rows(data.filter(predicate, workers=2)) == rows(data)[140:]


def test_the_index_is_kept_until_something_changes(tmp_path):
    path, log = tmp_path / "a.txt", tmp_path / "calls.log"

    def kept(word):
        def is_wanted(row):
            with open(log, "a") as file:
                file.write(".")
            return row["text"] == word

        return len(sr.read(path).filter(is_wanted))

    path.write_text("a\nb\nb\n")
    assert kept("a") == 1
    calls = log.read_text()
    assert (kept("a"), log.read_text()) == (1, calls)
    assert kept("b") == 2
    path.write_text("a\na\na\n")
    assert kept("a") == 3


def test_nothing_may_be_left():
    nothing = sr.Dataset(range(5)).filter(lambda _: None)
    assert list(nothing) == list(nothing.filter(bool)) == []


@pytest.mark.parametrize(
    "answer",
    [lambda: np.ones(2), lambda: np.ones(0), lambda: iter([]), lambda: "".isupper, lambda: 1 / 0],
)
def test_an_unclear_or_failing_predicate_names_the_sample(answer):
    with pytest.raises(sr.SampleError, match="sample 170") as caught:
        sr.Dataset(range(200)).filter(lambda x: x != 170 or answer())
    assert caught.value.ids == (170,)


@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize(
    ("predicate", "error", "message"),
    [
        (F("m") > 1, ValueError, "'m', which is not a column.*'n', 'score', 'text'"),
        (F("n") + 1, TypeError, "true or false.*int64"),
        (F("n") == "a", ValueError, "cannot evaluate"),
        (F(0) == 1, ValueError, "by its name"),
        ("n > 1", TypeError, "a function of a sample or"),
    ],
)
def test_bad_expressions_are_refused(tmp_path, is_file, predicate, error, message):
    data = sr.read(write(TABLE, tmp_path / "a.arrow")) if is_file else sr.Dataset(TABLE.to_pylist())
    with pytest.raises(error, match=message):
        data.filter(predicate)
