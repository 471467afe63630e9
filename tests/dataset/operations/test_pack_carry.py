"""`pack(carry=)`: each carried value stays beside its token."""

import copy
import json
import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import samerun as sr

from reading import plain

both_ways = pytest.mark.parametrize("split", [True, False])
LENGTHS = [3, 0, 9, 2, 7, 5, 40, 8, 0, 1, 16, 4, 4, 6, 0]
# Tokens count up from 1, and each carried value is a function of its token. 0 is padding.
VALUE_OF = {
    "labels": lambda token: -3 * token if token else -100,
    "weights": lambda token: token / 4 if token else 0.5,
    "is_odd": lambda token: token % 2 == 1 if token else True,
}
CARRY = {name: value_of(0) for name, value_of in VALUE_OF.items()}
OF_LISTS = {"labels": np.int64, "weights": np.float64, "is_odd": bool}
OF_ARRAYS = {"labels": np.int16, "weights": np.float32, "is_odd": bool}


def document(ids):
    return {"ids": list(ids), **{name: list(map(f, ids)) for name, f in VALUE_OF.items()}}


ENDS = np.cumsum(LENGTHS).tolist()
DOCUMENTS = [document(range(end - n + 1, end + 1)) for end, n in zip(ENDS, LENGTHS, strict=True)]


def as_arrays(sample):
    dtypes = {"ids": np.uint16, **OF_ARRAYS}
    return {name: np.array(values, dtypes[name]) for name, values in sample.items()}


def as_tensors(sample):
    return {name: torch.from_numpy(values) for name, values in as_arrays(sample).items()}


def written(folder, kind, documents=DOCUMENTS, name="a"):
    path = folder / f"{name}.{kind}"
    if kind == "jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in documents))
        return path
    kinds = {"ids": "uint16", "labels": "int16", "weights": "float32", "is_odd": "bool"}
    schema = pa.schema((key, pa.list_(pa.type_for_alias(kinds[key]))) for key in documents[0])
    table = pa.Table.from_pylist(documents, schema)
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=4)
    else:
        with pa.ipc.new_file(path, schema) as writer:
            writer.write_table(table, max_chunksize=4)
    return path


SOURCES = {
    "lists": (lambda _: sr.Dataset(DOCUMENTS), OF_LISTS),
    "cached lists": (lambda _: sr.Dataset(DOCUMENTS).cache(), OF_LISTS),
    "arrays": (lambda _: sr.Dataset(DOCUMENTS).map(as_arrays), OF_ARRAYS),
    "cached arrays": (lambda _: sr.Dataset(DOCUMENTS).map(as_arrays).cache(), OF_ARRAYS),
    "tensors": (lambda _: sr.Dataset(DOCUMENTS).map(as_tensors), OF_ARRAYS),
    "jsonl": (lambda folder: sr.read(written(folder, "jsonl")), OF_LISTS),
    "parquet": (lambda folder: sr.read(written(folder, "parquet")), OF_LISTS),
    "mapped parquet": (lambda folder: sr.read(written(folder, "parquet")).map(dict), OF_LISTS),
    "arrow": (lambda folder: sr.read(written(folder, "arrow")), OF_LISTS),
    "a concat": (
        lambda folder: sr.concat(
            [sr.read(written(folder, "parquet")), sr.Dataset(DOCUMENTS).map(as_arrays).cache()]
        ).select(range(29, 0, -2)),
        OF_LISTS,
    ),
}


def check_batch(batch, bare, dtypes):
    """`bare` is the same batch without carry=."""
    assert plain({name: batch[name] for name in bare}) == plain(bare)
    assert batch.keys() == bare.keys() | CARRY.keys()
    for name, value_of in VALUE_OF.items():
        assert batch[name].dtype == dtypes[name]
        assert batch[name].tolist() == [list(map(value_of, row)) for row in bare["tokens"].tolist()]


@both_ways
@pytest.mark.parametrize("source", SOURCES)
def test_values_stay_beside_their_tokens_in_the_same_rows(tmp_path, source, split):
    make, dtypes = SOURCES[source]
    data, options = make(tmp_path), {"length": 8, "split_documents": split}
    rows, bare = data.pack(**options, carry=CARRY), data.pack(**options, column="ids")
    loaders = [sr.Loader(each, global_batch_size=3, shuffle=True) for each in (rows, bare)]
    for batch, expected in zip(*loaders, strict=True):
        check_batch(batch, expected, dtypes)
    last, expected = ({k: v[None] for k, v in each[-1].items()} for each in (rows, bare))
    check_batch(last, expected, dtypes)


@pytest.mark.slow
def test_workers_and_idle_ranks_get_the_carried_columns():
    data = sr.Dataset(DOCUMENTS).map(as_arrays)
    rows, bare = data.pack(length=8, carry=CARRY, workers=1), data.pack(length=8, column="ids")
    loader = sr.Loader(rows, global_batch_size=4, workers=1)
    for batch, expected in zip(loader, sr.Loader(bare, global_batch_size=4), strict=True):
        check_batch(batch, expected, OF_ARRAYS)
    loader.close()
    idle = sr.Loader(rows, global_batch_size=1, world=sr.World(0, 2)).step(0).batch
    assert (idle["weights"].shape, idle["weights"].dtype) == ((0, 8), np.float32)


@pytest.mark.parametrize("other_padding", [-100, -1])
def test_each_source_of_a_mix_keeps_its_padding(other_padding):
    def packed(ids, padding):
        return sr.Dataset([document(ids)]).pack(length=4, column="ids", carry={"labels": padding})

    mix = sr.Mix(
        {"a": packed([1], -100), "b": packed([2, 3], other_padding)}, weights={"a": 1, "b": 1}
    )
    step = sr.Loader(mix, global_batch_size=4).step(0)
    rows = {"a": [-3, -100, -100, -100], "b": [-6, -9, other_padding, other_padding]}
    assert step.batch["labels"].tolist() == [rows[name] for name in step.sources]


def test_a_column_has_one_dtype_whichever_documents_a_row_holds():
    documents = [{"ids": [1, 2], "w": [1, 0]}] * 1100 + [{"ids": [3], "w": [0.5]}]
    for data in sr.Dataset(documents), sr.Dataset(documents).cache():
        rows = data.pack(length=2, carry={"w": math.nan})
        assert rows[0]["w"].dtype == np.float64
        np.testing.assert_array_equal(rows[-1]["w"], [0.5, math.nan])


def test_the_tokens_can_be_carried_too_and_no_document_gives_no_row():
    rows = sr.Dataset([{"ids": [5, 6]}]).pack(length=3, carry={"ids": -100})
    assert plain(rows[0])["ids"] == [5, 6, -100]
    assert len(sr.Dataset([document([])]).pack(length=3, carry=CARRY)) == 0


@pytest.mark.parametrize(
    ("dtype", "padding"), [("uint16", -100), ("uint64", -1), ("int8", 128), ("bool", -100)]
)
def test_integers_become_int64_if_the_padding_value_needs_it(dtype, padding):
    data = sr.Dataset([np.ones(1, dtype)]).map(lambda x: {"ids": [1], "labels": x.copy()})
    for each in data, data.cache():
        labels = each.pack(length=2, carry={"labels": padding})[0]["labels"]
        assert (labels.dtype, labels.tolist()) == (np.int64, [1, padding])


def test_no_integer_is_rounded_and_a_float_may_be_large():
    def carried(*columns):
        documents = [{"ids": [1] * len(each), "x": each} for each in columns]
        return sr.Dataset(documents).pack(length=2, carry={"x": 0})[0]["x"].tolist()

    assert carried(np.uint64([2**60 + 1]), [-1]) == [2**60 + 1, -1]
    assert carried([math.inf], torch.tensor([1e99], dtype=torch.float64)) == [math.inf, 1e99]
    for too_large in np.uint64([2**63]), [2**63], [-1, 2**63 + 1]:
        with pytest.raises(ValueError, match="integers that fit in int64"):
            carried(too_large)


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [
        ("int64", 2**70),
        ("int64", 0.5),
        ("int64", math.nan),
        ("bool", 0.5),
        ("float16", 1e9),
    ],
)
def test_a_padding_value_that_does_not_fit_is_refused(dtype, padding):
    data = sr.Dataset([{"ids": [1], "x": np.ones(1, dtype)}])
    with pytest.raises(ValueError, match=f"pads 'x' with .*, which its {dtype} values cannot hold"):
        data.pack(length=2, carry={"x": padding})


@pytest.mark.parametrize(
    ("carry", "error", "message"),
    [
        (["labels"], TypeError, "not a dict of column names"),
        ({0: 0}, TypeError, "not a dict of column names"),
        ({"labels": None}, TypeError, "pads 'labels' with None"),
        ({"labels": "0"}, TypeError, "pads 'labels' with '0'"),
        ({"positions": 0}, ValueError, "writes a column of that name itself"),
        ({"lables": 0}, ValueError, r"names 'lables', and it has the columns \['ids', 'labels'"),
    ],
)
def test_a_bad_carry_is_refused(carry, error, message):
    for data in sr.Dataset(DOCUMENTS), sr.Dataset(DOCUMENTS).cache():
        with pytest.raises(error, match=message):
            data.pack(length=8, column="ids", carry=carry)


@pytest.mark.parametrize(
    "bad",
    [None, 7, "ab", [1, None], [[1], [2]], [[1], []], np.ma.masked_equal([1, 2], 2), [1j, 2j]],
    ids=repr,
)
def test_a_column_that_is_not_a_number_for_each_token_is_refused(bad):
    data = sr.Dataset([{"ids": [1], "x": [1]}, {"ids": [1, 2], "x": bad}])
    with pytest.raises(ValueError, match="cannot take sample 1: its column 'x' is"):
        data.pack(length=2, carry={"x": 0})


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1], "it has 2 tokens, but its column 'labels' has 1 value"),
        (None, "its column 'labels' is None"),
        ([1, None], r"its column 'labels' is \[1, None\]"),
    ],
)
def test_a_bad_document_is_named_by_file_and_row(tmp_path, kind, labels, message):
    written(tmp_path, kind)
    written(tmp_path, kind, [*DOCUMENTS[:5], document([1, 2]) | {"labels": labels}], "b")
    data = sr.read(tmp_path).select(range(2, 21))
    for each in data, data.map(dict).cache():
        with pytest.raises(ValueError, match=rf"sample 18, row 5 .*b\.{kind}: {message}"):
            each.pack(length=8, carry=CARRY)


def test_a_worker_s_error_names_the_file_behind_a_cache(tmp_path):
    data = sr.read(written(tmp_path, "jsonl", [document([1]) | {"labels": []}])).cache()
    with pytest.raises(ValueError, match=r"row 0 .*a\.jsonl: it has 1 token, but"):
        data.pack(length=8, carry=CARRY, workers=1)


def test_a_state_knows_what_is_carried(cache_folder):
    def loader(carry, data=DOCUMENTS):
        rows = sr.Dataset(data).pack(length=8, column="ids", carry=carry)
        return sr.Loader(rows, global_batch_size=3, shuffle=True)

    assert loader({}).state_dict() == loader(None).state_dict()
    first = loader(CARRY)
    list(first.steps(until=2))
    state = first.state_dict()
    expected = [plain(step.batch) for step in first.steps(until=7)]
    shutil.rmtree(cache_folder)
    resumed = loader(dict(reversed(CARRY.items())))
    resumed.load_state_dict(state)
    assert [plain(step.batch) for step in resumed.steps(until=7)] == expected
    for other in None, {"labels": -100}, CARRY | {"labels": -1}:
        with pytest.raises(sr.ResumeError):
            loader(other).load_state_dict(state)


def test_epochs_in_order_through_a_small_cache_get_no_warning(tmp_path, monkeypatch):
    """Each epoch decodes every block once, which is not thrashing."""
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "200KB")
    ids = np.arange(100_000).reshape(100, -1).tolist()
    pq.write_table(pa.table({"ids": ids}), tmp_path / "a.parquet", row_group_size=1)
    rows = sr.read(tmp_path / "a.parquet").pack(length=2000)
    loader = sr.Loader(copy.deepcopy(rows), global_batch_size=1)  # The copy has mapped nothing yet.
    totals = [sum(batch["tokens"].sum() for batch in loader) for _ in range(6)]
    assert totals == [sum(map(sum, ids))] * 6


def test_a_cache_of_the_rows_follows_the_padding_and_the_values():
    def labels(value, padding):
        data = sr.Dataset([[1]]).map(lambda ids: {"ids": ids, "labels": [value]})
        return data.pack(length=2, carry={"labels": padding}).cache()[0]["labels"].tolist()

    assert [labels(1, 0), labels(1, 9), labels(0.5, 9)] == [[1, 0], [1, 9], [0.5, 9]]
