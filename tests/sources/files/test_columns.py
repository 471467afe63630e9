import datetime
import decimal
import random
import zoneinfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun._sources.files import schema as schemas
from samerun._sources.files.columns import to_column, to_values
from samerun._sources.files.conform import as_plain, conform, expanded_size

from harness import run_python
from reading import plain

WHEN = datetime.datetime(2021, 10, 31, 0, 30)
LEAVES = {
    pa.null(): [None],
    pa.bool_(): [True, False],
    pa.int8(): [-128, 0, 5],
    pa.uint64(): [0, 2**64 - 1],
    pa.float16(): [0.5, -2.0],
    pa.float32(): [0.25, float("inf")],
    pa.float64(): [0.1, float("nan")],
    pa.string(): ["", "é", "longer than twelve bytes"],
    pa.string_view(): ["", "é", "longer than twelve bytes"],
    pa.binary(2): [b"\0\0", b"ab"],
    pa.binary_view(): [b"", b"\xff" * 20],
    pa.date32(): [WHEN.date()],
    pa.time64("us"): [WHEN.time()],
    pa.duration("s"): [datetime.timedelta(days=-3)],
    pa.timestamp("ms"): [WHEN],
    pa.timestamp("s", "-03:30"): [WHEN],
    pa.decimal128(5, 2): [decimal.Decimal("-1.25")],
}


def random_array(rng, rows, depth):
    """Return a slice of an array of any type and encoding, often with nulls."""
    skip, share = rng.choice([0, 0, 1, 9]), rng.choice([0, 0, 0.3, 1])
    size = skip + rows + rng.choice([0, 2])
    nulls = [rng.random() < share for _ in range(size)]
    mask = pa.array(nulls, pa.bool_())

    def inner(count):
        return random_array(rng, count, depth - 1)

    def numbers(count, most):
        return [rng.randint(0, most) for _ in range(count)]

    offsets = pa.array(np.cumsum(numbers(size + 1, 2)), pa.int32())
    items = offsets[-1].as_py()
    match rng.randrange(9) if depth else None:
        case 0:
            parts = [inner(size) for _ in range(rng.randint(1, 2))]
            array = pa.StructArray.from_arrays(parts, ["a", "b"][: len(parts)], mask=mask)
        case 1:
            kind = rng.choice([pa.ListArray, pa.LargeListArray])
            array = kind.from_arrays(offsets, inner(items), mask=mask)
        case 2 | 3:
            width = rng.randint(1, 3)
            array = pa.FixedSizeListArray.from_arrays(inner(size * width), width, mask=mask)
        case 4:
            starts, sizes = (pa.array(numbers(size, 2), pa.int32()) for _ in range(2))
            array = pa.ListViewArray.from_arrays(starts, sizes, inner(4), mask=mask)
        case 5:
            keys = pa.array([f"k{i}" for i in range(items)], pa.string())
            array = pa.MapArray.from_arrays(offsets, keys, inner(items), mask=mask)
        case 6:
            places = pa.array(numbers(size, 2), pa.int8(), mask=np.array(nulls, bool))
            array = pa.DictionaryArray.from_arrays(places, inner(3))
        case 7:
            ends = sorted({*numbers(3, size), size} - {0})
            array = pa.RunEndEncodedArray.from_arrays(pa.array(ends, pa.int32()), inner(len(ends)))
        case _:
            kind = rng.choice(list(LEAVES))
            values = [None if null else rng.choice(LEAVES[kind]) for null in nulls]
            values = [v.replace(tzinfo=datetime.UTC) if v is WHEN else v for v in values]
            array = pa.array(values, kind)
    return array.slice(skip, rows)


def rows_of(column, field):
    """Take a batch's column apart. A null in an array of floats is NaN there."""
    if isinstance(column, dict):
        parts = [rows_of(column[inner.name], inner) for inner in field.type]
        return [dict(zip(column, row, strict=True)) for row in zip(*parts, strict=True)]
    assert isinstance(column, np.ndarray) == bool(schemas.array_spec(field))
    return plain(column)


def with_nan(value, field):
    if pa.types.is_struct(field.type) and not field.nullable:
        return {inner.name: with_nan(value[inner.name], inner) for inner in field.type}
    return "NaN" if value is None and pa.types.is_floating(field.type) else value


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_any_array_gives_the_values_that_pyarrow_does(seed):
    rng = random.Random(seed)
    array = random_array(rng, rng.choice([1, 2, 11]), depth=rng.randint(0, 3))
    array.validate(full=True)
    expected = plain(array.to_pylist())
    [field] = schemas.schema_of([pa.field("x", array.type)])
    whole = as_plain(array, schemas.with_nulls(field.type))
    whole.validate(full=True)
    field = schemas.observed_field(field, whole)
    assert field.nullable == (None in expected)
    start = rng.randrange(len(array))
    [part] = conform(pa.table({"x": pa.chunked_array([array[start:], array])}), [field], "a file")
    for found, wanted in ((whole[start:], expected[start:]), (part, expected[start:] + expected)):
        assert plain(to_values(found, field)) == wanted
        assert rows_of(to_column(found, field), field) == [with_nan(v, field) for v in wanted]
    assert expanded_size(pa.table({"x": array})) >= len(repr(expected).split("twelve")) * 24 - 24


def test_structs_widen_member_by_member_and_keep_repeated_names():
    a = pa.array([{"n": 1, "only": "a"}, None], pa.struct({"n": pa.int8(), "only": pa.string()}))
    b = pa.array([{"list": [0.5], "n": 2**40}])
    fields = [schemas.schema_of([pa.field("x", array.type)])[0] for array in (a, b)]
    field = schemas.common_field(*fields)
    found = [to_values(conform(pa.table({"x": x}), [field], "a file")[0], field) for x in (a, b)]
    assert found[0] == [{"n": 1, "only": "a", "list": None}, None]
    assert found[1] == [{"n": 2**40, "only": None, "list": [0.5]}]
    twice = pa.StructArray.from_arrays([[1], [2]], ["a", "a"])
    [field] = schemas.schema_of([pa.field("x", twice.type)])
    assert to_values(as_plain(twice, field.type), field) == [{"a": 1, "a_2": 2}]


def values(array):
    return to_values(array, pa.field("x", array.type))


def test_times_keep_their_instant_and_their_zone():
    instant = int(WHEN.replace(tzinfo=datetime.UTC).timestamp())
    seconds = pa.array([instant, instant + 3600, None, 2**40], pa.timestamp("s", "Europe/Paris"))
    summer, winter, null, far = values(seconds)
    assert summer.tzinfo is zoneinfo.ZoneInfo("Europe/Paris")
    assert summer.isoformat() == "2021-10-31T02:30:00+02:00"
    assert winter.isoformat() == "2021-10-31T02:30:00+01:00"
    assert (null, far) == (None, np.datetime64(2**40, "s"))
    assert values(pa.array([1], pa.timestamp("ns", "Asia/Tokyo"))) == [np.datetime64(1, "ns")]
    with pytest.raises(ValueError, match=r"time zone 'Mars/Olympus'.*pip install tzdata"):
        values(pa.array([1]).view(pa.timestamp("s", "Mars/Olympus")))


def test_reading_times_imports_neither_pandas_nor_pytz(tmp_path):
    kinds = [pa.timestamp("us", "Asia/Tokyo"), pa.timestamp("ns", "UTC"), pa.duration("ns")]
    columns = {str(kind): pa.array([[0]], pa.list_(kind)) for kind in kinds}
    table = pa.table(columns | {"word": pa.array(["a"]).dictionary_encode()})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    script = (
        "import sys, samerun; row = samerun.read(sys.argv[1])[0]; "
        "print(next(iter(row.values()))[0], {'pandas', 'pytz'} & set(sys.modules))"
    )
    assert run_python("-c", script, tmp_path) == (0, "1970-01-01 09:00:00+09:00 set()\n")
