import datetime
import decimal
import json
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr

GOLDEN = Path(__file__).parents[2] / "golden/splits-v1.json"
SHARES = {"train": 0.6, "validation": 0.3, "test": 0.1}
MANY = {f"{number:03}": 1 / 300 for number in range(300)}
KEYS = {
    "integers": [*range(-20, 20), 2**63 - 1, -(2**63), 2**63, 10**30],
    "floats": [0.5, -0.1, 1e300, float("inf"), float("-inf"), float("nan"), None],
    "text": ["", "1", "é", "\ud800", *(f"user {number}" for number in range(30)), b"\xff"],
    "others": [datetime.date(1969, 7, 20), datetime.datetime(2020, 1, 2, 3), uuid.UUID(int=7)],
}


def sides_of(data, shares=MANY, **options):
    """Return each row's side. The rows have their own number in the column `i`."""
    sides = data.split(shares, **options)
    found = sorted((int(row["i"]), name) for name, side in sides.items() for row in side)
    assert [i for i, _ in found] == list(range(len(data)))
    return [name for _, name in found]


def keyed(values):
    return sr.Dataset([{"i": i, "k": value} for i, value in enumerate(values)])


def assignments():
    found = {}
    for seed in (0, 7):
        for length in (1, 25, 70_001):
            sides = sr.Dataset(range(length)).split(SHARES, seed=seed)
            found[f"{length} rows, seed {seed}"] = {
                name: [len(side), [side[i] for i in range(min(len(side), 15))]]
                for name, side in sides.items()
            }
        for kind, values in KEYS.items():
            found[f"{kind}, seed {seed}"] = " ".join(sides_of(keyed(values), key="k", seed=seed))
    return found


def test_assignments_never_change():
    assert assignments() == json.loads(GOLDEN.read_text())


@pytest.mark.parametrize(
    ("length", "shares", "sizes"),
    [
        (100, SHARES, [60, 30, 10]),
        (100, {"a": 0.29, "b": 0.71}, [29, 71]),
        (7, SHARES, [4, 2, 1]),
        (10, {"c": 1 / 3, "b": 1 / 3, "a": 1 / 3}, [3, 3, 4]),
        (3, {"a": 0, "b": 1}, [0, 3]),
        (0, SHARES, [0, 0, 0]),
    ],
)
def test_sides_have_exact_sizes_and_the_old_order(length, shares, sizes):
    sides = sr.Dataset(range(length)).split(shares)
    assert list(sides) == list(shares)
    lists = [list(side) for side in sides.values()]
    assert list(map(len, lists)) == sizes
    assert lists == list(map(sorted, lists))
    assert sorted(x for side in lists for x in side) == list(range(length))


@pytest.mark.parametrize("key", [None, "k"])
def test_the_seed_matters_and_the_order_of_the_dict_does_not(key):
    data = keyed(range(60))
    sides = sides_of(data, SHARES, key=key)
    assert sides == sides_of(data, dict(reversed(SHARES.items())), key=key)
    assert sides != sides_of(data, SHARES, key=key, seed=1)


def test_sides_are_unrelated_to_a_loader_with_the_same_seed():
    data = sr.Dataset(range(1000))
    [order] = sr.Loader(data, global_batch_size=1000, shuffle=True, seed=3)
    first = list(data.split({"a": 0.5, "b": 0.5}, seed=3)["a"])
    assert 200 < np.isin(order[:500], first).sum() < 300
    assert 200 < (order[first] < 500).sum() < 300


def test_groups_stay_together_and_in_place_as_data_grows():
    users = [f"user {number % 700}" for number in range(2100)]
    sides = sides_of(keyed(users), SHARES, key="k")
    assert sides == sides[:700] * 3
    assert sides_of(keyed(users[:300]), SHARES, key="k") == sides[:300]
    assert all(abs(sides.count(name) / 2100 - share) < 0.06 for name, share in SHARES.items())


@pytest.mark.parametrize(
    ("values", "kinds"),
    [
        ([-3, 0, 1, 100], ["int8", "int32", "int64", "float16", "float32", "float64"]),
        ([-3, None, 1], ["int32", "float64"]),
        ([1, 2**63, 2**64 - 1], ["uint64"]),
        ([1.0, 2.0**63, -(2.0**63)], ["float64"]),
        ([0.5, 1.0, float("nan"), float("inf")], ["float32", "float64"]),
        (["a", "é", None], ["string", "binary", pa.dictionary(pa.int8(), pa.string())]),
        (
            [datetime.datetime(2020, 1, 2), None],
            ["date32", "timestamp[ms]", "timestamp[ns]", pa.timestamp("us", "+02:00")],
        ),
    ],
)
def test_a_side_does_not_depend_on_how_a_file_stores_the_key(tmp_path, values, kinds):
    expected = sides_of(keyed(values), key="k")
    assert len(set(expected)) == len(values)
    for kind in kinds:
        column = pa.array(values, kind) if kind == "uint64" else pa.array(values).cast(kind)
        pq.write_table(pa.table({"i": range(len(values)), "k": column}), tmp_path / "a.parquet")
        data = sr.read(tmp_path / "a.parquet")
        assert sides_of(data, key="k") == sides_of(data.map(dict), key="k") == expected


@pytest.mark.parametrize(
    "equal",
    [
        [1, 1.0, True, np.uint8(1), np.float32(1), np.True_, np.array(1), decimal.Decimal("1.0")],
        [0, -0.0],
        [0.5, decimal.Decimal("0.50"), np.float16(0.5)],
        [None, float("nan"), np.datetime64("NaT", "s")],
        ["é", "é".encode(), np.str_("é")],
        [datetime.date(2020, 1, 1), np.datetime64("2020"), np.datetime64("2020-01-01T00", "ns")],
    ],
)
def test_equal_values_share_a_side(equal):
    assert len(set(sides_of(keyed(equal), key="k"))) == 1


def test_batch_functions_stay():
    sides = sr.Dataset(np.arange(4)).map_batches(lambda b: {"k": b * 0}).split(SHARES, key="k")
    [side] = [side for side in sides.values() if len(side)]
    assert next(iter(sr.Loader(side, global_batch_size=4)))["k"].tolist() == [0] * 4


@pytest.mark.parametrize(
    ("shares", "options", "error", "message"),
    [
        ([0.5, 0.5], {}, TypeError, "a dict from names"),
        ({0: 1}, {}, TypeError, "a dict from names"),
        ({}, {}, ValueError, "add up to 0"),
        ({"a": 0.5, "b": 0.499}, {}, ValueError, "add up to 0.999"),
        ({"a": -0.5, "b": 1.5}, {}, ValueError, "'a' is -0.5"),
        ({"a": float("nan")}, {}, ValueError, "'a' is nan"),
        ({"a": True}, {}, TypeError, "'a' is True"),
        ({"a": "1"}, {}, TypeError, "'a' is '1'"),
        (SHARES, {"seed": -1}, ValueError, "seed=-1"),
        (SHARES, {"seed": 0.5}, TypeError, "seed=0.5"),
        (SHARES, {"key": 0}, TypeError, "key=0"),
        (SHARES, {"key": "user"}, ValueError, "'user', which is not a column"),
        (SHARES, {"key": "k"}, TypeError, r"\[2\] in sample 1, which has no stable"),
    ],
)
def test_bad_arguments_are_refused(shares, options, error, message):
    with pytest.raises(error, match=message):
        keyed([1, [2]]).split(shares, **options)


def test_what_cannot_be_split_is_refused():
    with pytest.raises(ValueError, match=r"select\(range"):
        sr.Dataset(range(10**10)).split(SHARES)
    with pytest.raises(TypeError, match="has no columns"):
        sr.Dataset(range(3)).split(SHARES, key="k")
