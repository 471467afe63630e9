import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._sources.files import encodings
from samerun._sources.files.options import Options
from samerun._sources.files.schema import describe
from samerun._sources.formats.json import jsonl as json_format
from samerun._sources.formats.json import records as json_records
from samerun._sources.formats.json.records import find_layout, find_records, load_rows
from samerun._sources.formats.json.types import JsonColumns, RecordFilter, merged, without_bounds
from samerun._sources.formats.text import Spans
from samerun._sources.opening import open_files
from samerun._storage.content import Content
from samerun._storage.file import LocalFile
from samerun._storage.limits import Limits

from reading import fuzz, mutations, plain, rows, sample_files, whole_batch

ROWS = [
    {"id": 1, "text": 'a "b" \\', "tags": ["],["], "at": {"x": 0.5}},
    {"id": 2, "text": "é\u2028{", "tags": [], "at": {"x": 1.5}},
    {"id": 3, "text": "2020-01-01", "tags": ["}", "\\\\"], "at": {"x": -1e300}},
]
LAYOUTS = {
    "lines": lambda objects: "".join(json.dumps(row) + "\n" for row in objects),
    "blanks": lambda objects: "\r\n \t\r\n\r\n ".join(["", *map(json.dumps, objects), ""]),
    "cr": lambda objects: "\r".join(json.dumps(row, ensure_ascii=False) for row in objects),
    "array": json.dumps,
    "pretty array": lambda objects: f" \n{json.dumps(objects, indent=2)}\n",
    "array of lines": lambda objects: "[\n" + ",\n".join(map(json.dumps, objects)) + "\n]",
    "pretty": lambda objects: "\n".join(json.dumps(row, indent=2) for row in objects),
    "joined": lambda objects: "".join(map(json.dumps, objects)),
}
jsonl = LAYOUTS["lines"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)

EDGES = [0, 7, -7, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**63, -(2**63) - 1, 2**64 - 1, 2**64]
# Values that are nearly of one type, so that pairs of them find where the types part.
VALUES = [
    *(None, True, "", "1", 'q"\\' * 20, "\ud800", 0.5, 1e-9, 1e30, float("nan"), *EDGES),
    *([], [12], [1, 2], [1, 2.5], [1, -2], [1, 2**63], [1, None], [1, 2, 3], [True, False], ["a"]),
    *([[1], [2]], [[1], [2.5]], [[1], []], [{"a": 1}], [{"b": 2**70}]),
    *({}, {"a": 1}, {"a": None}, {"a": 0.5}, {"b": 1}, {"a": 1, "b": 2}, {"b": 2, "a": 1}),
    *({"": 1}, {"k" * 40: 1}, {"a": {"a": [1]}}, {"\ud800": 1}),
]
keys = st.sampled_from(["a", "b", "é", "", "k" * 40])
values = st.recursive(
    st.sampled_from(VALUES) | st.text('"\\[]{},\n é', max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)
objects = st.dictionaries(keys, values, max_size=2)


def read(path, text, **options):
    path.write_text(text, newline="")
    return sr.read(path, **options)


def types_of(path):
    return {field.name: describe(field) for field in open_files(path, None, Options()).fields}


def columns_of(*parts):
    columns = JsonColumns()
    for part in parts:
        columns.add(part)
    return columns


def fields_of(*parts):
    return [full(without_bounds(field)) for field in columns_of(*parts).schema()]


def full(field):
    inner = [field.type.field(i) for i in range(field.type.num_fields)]
    return field.name, describe(field), field.nullable, field.metadata, list(map(full, inner))


def sieved(columns, records):
    stops = np.cumsum([len(record) + 1 for record in records]) - 1
    spans = Spans(b"\n".join(records), 0, np.append(0, stops[:-1] + 1), stops)
    record_filter = RecordFilter.of(columns)
    return (
        []
        if record_filter is None
        else [records[i] for i in np.flatnonzero(record_filter.passes(spans))]
    )


@sample_files("jsonl")
def test_sample_files_match_json_loads(path, expected):
    data = sr.read(path)
    assert (len(data), list(data[0])) == (expected["rows"], expected["columns"])
    assert rows(data) == list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_under_any_name(tmp_path, layout, name):
    assert rows(read(tmp_path / name, "\ufeff" + LAYOUTS[layout](ROWS))) == ROWS


@seeded
@given(st.lists(objects, min_size=2, max_size=4), st.sampled_from(list(LAYOUTS)), st.integers(1, 9))
def test_records_are_found_at_any_chunk_size(wanted, layout, size):
    text = LAYOUTS[layout](wanted).encode(errors="backslashreplace")
    content = Content(LocalFile("", 0, ""), memoryview(text))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encodings, "_LOCAL_CHUNK_BYTES", size)
        parts = list(find_records(content, 0, find_layout(content, 0)))
    found = [text[a:b] for part in parts for a, b in zip(part.starts, part.stops, strict=True)]
    assert repr(load_rows(found, Limits()).good) == repr(wanted)


@pytest.mark.parametrize("layout", ["lines", "array", "pretty"])
def test_a_long_first_record_does_not_hide_the_layout(tmp_path, layout):
    wanted = [{"id": i, "text": "x" * 70_000} for i in range(3)]
    assert rows(read(tmp_path / "a.json", LAYOUTS[layout](wanted))) == wanted


COLUMNS = {
    "int": ([1, -(2**63)], "int64", ("int64", (2,))),
    "unsigned": ([1, 2**64 - 1], "uint64", ("uint64", (2,))),
    "both_signs": ([-1, 2**63], "long integer", None),
    "long": ([1, 10**400], "long integer", None),
    "float": ([1, 0.5], "float64", ("float64", (2,))),
    "inexact": ([2**53 + 1, 0.5], "mixed", None),
    "endless": ([float("nan"), float("-inf")], "float64", ("float64", (2,))),
    "float_gap": ([0.5, None], "float64", ("float64", (2,))),
    "int_gap": ([1, None], "int64", None),
    "flag": ([True, False], "bool", ("bool", (2,))),
    "flag_or_int": ([True, 1], "mixed", None),
    "text": (["007", "\ud83d"], "text", None),
    "empty": ([None, None], "empty", None),
    "matrix": ([[[1, 2]], [[3, 0.5]]], "list of 1 list of 2 float64", ("float64", (2, 1, 2))),
    "ragged": ([[1], [2, -(2**64) - 1]], "list", None),
    "loose": ([{"a": 1}, {"b": 1}], "object", None),
}


@pytest.mark.parametrize("files", [1, 2])
def test_types_come_from_all_rows_of_all_files(tmp_path, files):
    wanted = [{name: column[0][i] for name, column in COLUMNS.items()} for i in range(2)]
    for number in range(files):
        (tmp_path / f"{number}.jsonl").write_text(jsonl(wanted[number::files]))
    assert types_of(tmp_path) == {name: column[1] for name, column in COLUMNS.items()}
    data = sr.read(tmp_path)
    forms = [
        (column.dtype.name, column.shape) if isinstance(column, np.ndarray) else None
        for column in whole_batch(data).values()
    ]
    assert forms == [column[2] for column in COLUMNS.values()]
    assert repr([data[0], data[1]]) == repr([wanted[0] | {"float": 1.0}, wanted[1]])


def test_objects_with_the_same_keys_are_batched_field_by_field(tmp_path):
    data = read(tmp_path / "a.jsonl", '{"p": {"x": 1, "s": "a"}}\n{"p": {"s": "b", "x": 0.5}}')
    batch = whole_batch(data)["p"]
    assert (batch["x"].dtype, plain(batch)) == (np.float64, {"x": [1, 0.5], "s": ["a", "b"]})
    assert repr(data[0]) == "{'p': {'x': 1.0, 's': 'a'}}"


def test_a_missing_key_is_none_and_a_repeated_one_is_its_last(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": "x", "a": 1}\n{}\n')
    (tmp_path / "b.json").write_text('[{"b": [1, 2]}]')
    wanted = [{"a": 1, "b": None}, {"a": None, "b": None}, {"a": None, "b": [1, 2]}]
    assert rows(sr.read(tmp_path)) == wanted
    assert whole_batch(sr.read(tmp_path, columns=["a"], fill={"a": -1}))["a"].tolist() == [
        1,
        -1,
        -1,
    ]
    with pytest.raises(ValueError, match="which holds int64"):
        sr.read(tmp_path, fill={"a": 0.5})


def test_merged_files_have_the_types_of_one_file():
    fields = [columns_of([{"x": value}]).schema()[0] for value in VALUES]
    for a, first in zip(VALUES, fields, strict=True):
        for b, second in zip(VALUES, fields, strict=True):
            assert [full(without_bounds(merged(first, second)))] == fields_of([{"x": a}, {"x": b}])


@seeded
@given(st.lists(objects, min_size=1, max_size=5))
def test_types_do_not_depend_on_chunks(some):
    assert fields_of(*([row] for row in some)) == fields_of(some)


def check_sieve(known, others):
    records = [json.dumps(row).encode() for row in others]
    passed = sieved(columns_of(known), records)
    for record in passed:
        assert not load_rows([record], Limits()).needs_checks
        assert (
            columns_of(known, [json.loads(record)])
            .schema()
            .equals(columns_of(known).schema(), check_metadata=True)
        )
    return len(passed)


def test_what_the_filter_passes_of_near_misses_changes_no_type():
    near = [{"x": value} for value in VALUES]
    assert sum(check_sieve([row], [*near, {}, row | {"y": 1}]) for row in near) > len(VALUES)


@seeded
@given(st.lists(objects, min_size=1, max_size=3), st.lists(objects, max_size=5))
def test_what_the_filter_passes_changes_no_type(known, others):
    assert fields_of(known, known) == fields_of(known)
    check_sieve(known, known + others)


def test_what_the_filter_passes_of_damaged_rows_changes_no_type_and_joins_no_other():
    known = [row | {"text": "a long text, " * 4, "at": {"x": 0.5}, "v": [1, 2]} for row in ROWS]
    columns, wanted = columns_of(known), fields_of(known)
    good = json.dumps(known[0]).encode()
    passed = []
    for damaged in mutations(good, 300):
        passed += sieved(columns, [good, *damaged.split(b"\n"), good])[1:-1]
    loaded = load_rows(passed, Limits())
    assert loaded.reasons
    assert (fields_of(known, loaded.good), loaded.needs_checks) == (wanted, False)
    for record in passed:
        if load_rows([record], Limits()).reasons:
            assert load_rows([b'{"all": [%b,%b,%b]}' % (good, record, good)], Limits()).reasons


@pytest.mark.parametrize("layout", ["lines", "pretty array"])
def test_late_types_are_found_while_plain_rows_go_unparsed(tmp_path, monkeypatch, layout):
    wanted = [ROWS[i % 2] | {"text": 'x"\\' * (i % 30), "n": i} for i in range(1000)]
    wanted[700] |= {"id": 2**70, "n": 0.5, "new": True}
    parsed = []
    monkeypatch.setattr(encodings, "_LOCAL_CHUNK_BYTES", 10_000)
    monkeypatch.setattr(json_format, "load_rows", lambda r, n: parsed.extend(r) or load_rows(r, n))
    data = read(tmp_path / "a.json", LAYOUTS[layout](wanted))
    assert len(parsed) < 120
    assert rows(data) == [{"new": None} | row for row in wanted]
    assert [types_of(tmp_path)[name] for name in ("id", "n")] == ["long integer", "float64"]


@pytest.mark.parametrize("place", [0, 99])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": "cut', "not valid JSON"),
        (b'{"id":', "not valid JSON"),
        (b'{"id": 1},{"id": "x"}', "not valid JSON"),
        (b'{"id": 01}', "not valid JSON"),
        (b"[1, 2]", "an array, not a JSON object"),
        (b"[INFO] started", "not valid JSON"),
        (b"null", "null, not a JSON object"),
        (b'{"id": "\xff"}', "encoding="),
        (b'{"\\ud800": 1}', "surrogate"),
        (b'{"id": %b}' % (b"[" * 100 + b"]" * 100), "limit of 100 levels"),
        (b'{"id": %b}' % (b"[" * 5000 + b"]" * 5000), "nested past"),
    ],
    ids=range(11),
)
def test_a_bad_row_fails_alone_and_shapes_nothing(tmp_path, line, cause, place):
    lines = [b'{"id": %d}' % i for i in range(101)]
    lines[place] = line
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    data = sr.read(tmp_path / "a.jsonl", encoding="utf-8")
    with pytest.raises(sr.SampleError, match=rf"row {place} .*a\.jsonl: .*{cause}") as caught:
        whole_batch(data)
    others = [i for i in range(101) if i != place]
    [(name, ids)] = whole_batch(data.select(others)).items()
    assert (caught.value.ids, name, ids.dtype, ids.tolist()) == ((place,), "id", np.int64, others)


def test_two_halves_of_a_record_are_never_joined(tmp_path):
    lines = ['{"a": [{}]}'] * 80 + ['{"a": [{}', "{}]}", '{"a": []},{"a": []}']
    (tmp_path / "b.jsonl").write_text("damaged\n")
    read(tmp_path / "a.jsonl", "\n".join(lines))
    with pytest.raises(sr.SampleError) as caught:
        whole_batch(sr.read(tmp_path))
    assert caught.value.ids == (80, 81, 82, 83)


def test_a_file_of_only_bad_rows_adds_no_nulls(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n')
    (tmp_path / "b.jsonl").write_text('{"id": \n')
    assert whole_batch(sr.read(tmp_path).select([0]))["id"].dtype == np.int64


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "data": [{"a": 1}]}', "one JSON object.*'data'.*format='jsonl'"),
        ('{"data": [\n{"a": 1}\n]}', "one JSON object.*'data'"),
        ('{"a": {"0": 1}, "b": {"0": 2}}', "one JSON object"),
        ('{\n "a": [1, 2],\n "b": [3, 4]\n}', "one JSON object"),
        ('[{"a": 1}, {"a": 2', "cut off or damaged"),
        ('[{"a": 1}}', "cut off or damaged"),
        ('{\n "a": 1\n}\n{\n "a": ', "cut off or damaged"),
        ('[{"a": 1}]\n[{"a": 2}]', "goes on after the JSON array"),
        ('["a", "b"]', "a string, not a JSON object.*format='text'"),
        ("{'a': 1}\n{'a': 2}", "not valid JSON.*double quotes"),
    ],
)
def test_files_whose_rows_are_unclear_are_refused(tmp_path, text, cause):
    with pytest.raises(ValueError, match=rf"a\.json .*{cause}"):
        read(tmp_path / "a.json", text)


def test_one_object_is_a_row_when_that_is_clear(tmp_path):
    row = {"data": [{"a": 1}]}
    assert rows(read(tmp_path / "a.json", json.dumps(row, indent=1), format="jsonl")) == [row]
    assert rows(read(tmp_path / "a.jsonl", json.dumps(row))) == [row]
    assert rows(read(tmp_path / "b.json", json.dumps(ROWS[0]))) == ROWS[:1]
    with pytest.raises(ValueError, match="no json rows"):
        read(tmp_path / "c.json", "[ ]\n")


def test_endless_keys_are_refused_as_columns_but_not_inside_one(tmp_path):
    wide = [{str(i): i} for i in range(10_001)]
    with pytest.raises(ValueError, match=r"a\.jsonl have more than the limit of 10,000"):
        read(tmp_path / "a.jsonl", jsonl(wide))
    assert read(tmp_path / "b.jsonl", jsonl({"m": row} for row in wide))[7] == {"m": {"7": 7}}


def test_deep_rows_read_up_to_the_limit_or_without_it(tmp_path):
    for depth, check_limits in (99, True), (300, False):
        lists, dicts = "[" * depth + "1" + "]" * depth, '{"b":' * depth + "1" + "}" * depth
        row = {"a": json.loads(lists), "b": json.loads(dicts)}
        data = read(tmp_path / "a.jsonl", jsonl([row] * 70), check_limits=check_limits)
        assert (data[69], whole_batch(data)["a"][0]) == (row, row["a"])


@pytest.mark.parametrize("layout", ["lines", "array"])
def test_a_record_past_the_limit_is_never_held(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(encodings, "_LOCAL_CHUNK_BYTES", 1 << 16)
    (tmp_path / "a.json").write_text(LAYOUTS[layout]([{"a": 1}, {"a": "x" * (16 << 20)}]))
    tracemalloc.start()
    try:
        source = open_files(tmp_path / "a.json", None, Options(limits=Limits(record_bytes=1000)))
        with pytest.raises(sr.SampleError, match=r"row 1 .*past the limit"):
            source.batch(np.arange(2))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert source.samples(np.arange(1)) == [{"a": 1}]


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("layout", ["lines", "array", "pretty"])
def test_damaged_copies_give_rows_or_an_error(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(json_format, "_FIRST_ROWS", 2)
    monkeypatch.setattr(json_format, "_FILTERED_BYTES", 0)
    original = LAYOUTS[layout]([row | {"text": "a long text, " * 9} for row in ROWS * 2]).encode()
    assert fuzz(original, tmp_path / "a.json", count=40) == {"read", "refused"}


@pytest.mark.parametrize("is_spare", [False, True])
def test_late_rows_widen_the_columns_with_or_without_a_spare_core(tmp_path, monkeypatch, is_spare):
    monkeypatch.setattr(json_format, "has_spare_core", lambda: is_spare)
    monkeypatch.setattr(encodings, "_LOCAL_CHUNK_BYTES", 4096)
    table = [{"n": i, "x": i, "text": "word " * 20} for i in range(1000)]
    table[500]["x"], table[700]["text"], table[-2]["late"] = 0.5, None, "key"
    data = read(tmp_path / "a.jsonl", LAYOUTS["lines"](table))
    assert rows(data) == [{"late": None} | row for row in table]
    assert (type(data[0]["n"]), type(data[0]["x"])) == (int, float)


@pytest.mark.parametrize("place", [0, 100])
def test_a_row_of_too_many_values_is_bad(tmp_path, monkeypatch, place):
    for module in (json_records, json_format):
        monkeypatch.setattr(module, "MOST_VALUES", 50)
    monkeypatch.setattr(json_records, "_CHUNK", 7)
    table = [{"x": [1] * (i % 3), "text": '\\",[{' * 60 + "\\"} for i in range(101)]
    table[place]["x"] = [1] * 60
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table)))
    data = sr.read(tmp_path / "a.jsonl")
    assert data[1] == table[1]
    with pytest.raises(sr.SampleError, match=rf"row {place} .*limit of 50 values"):
        data[place]
    assert rows(sr.read(tmp_path / "a.jsonl", check_limits=False)) == table
