from collections import UserDict
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import samerun as sr


class Record(MutableMapping):
    """A mapping whose shallow copies share their store."""

    def __init__(self, **values):
        self.store = values

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


def fingerprint(data):
    return sr.Loader(data, global_batch_size=1).state_dict()["fingerprint"]


@st.composite
def recipes(draw, depth=3):
    """A data set built from any chain of calls, and the list that it should equal."""
    call = draw(st.sampled_from(["map", "map_batches", "select", "concat"] * depth + ["wrap"]))
    if call == "wrap":
        start = draw(st.integers(0, 100))
        values = range(start, start + draw(st.integers(1, 6)))
        return sr.Dataset(draw(st.sampled_from([values, list(values), np.array(values)]))), [
            *values
        ]
    data, model = draw(recipes(depth - 1))
    if call == "map":
        return data.map(lambda x: x * 3), [x * 3 for x in model]
    if call == "map_batches":
        return data.map_batches(lambda batch: batch + 1), [x + 1 for x in model]
    if call == "select":
        ids = draw(st.lists(st.integers(0, len(model) - 1), min_size=1, max_size=8))
        return data.select(ids), [model[i] for i in ids]
    other, other_model = draw(recipes(depth - 1))
    return sr.concat([data, [], other]), model + other_model


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(recipes(), st.sampled_from([None, 1, 3]))
def test_any_chain_of_calls_equals_the_same_calls_on_a_list(recipe, micro):
    data, model = recipe
    assert (len(data), list(data)) == (len(model), model)
    for step in sr.Loader(data, global_batch_size=4, micro_batch_size=micro, shuffle=True).steps():
        assert step.batch.tolist() == [model[i] for i in step.ids]


def test_transforms_are_lazy_and_leave_the_original_alone():
    calls, data = [], sr.Dataset(range(3))
    derived = data.map(calls.append).map_batches(calls.append).select([2, 0])
    sr.Loader(sr.concat([derived, data]), global_batch_size=2)
    assert (calls, list(data)) == ([], [0, 1, 2])


def test_indexing_works_like_a_list():
    data = sr.Dataset(["a", "b", "c"])
    assert (data[0], data[-1], data[np.int64(1)]) == ("a", "c", "b")


@pytest.mark.parametrize(
    "ids", [[4, 2, 0], (4, 2, 0), range(4, -1, -2), np.uint8([4, 2, 0]), torch.tensor([4, 2, 0])]
)
def test_a_selection_is_the_same_however_it_is_spelled(ids):
    data = sr.Dataset(list("abcde"))
    assert list(data.select(ids)) == ["e", "c", "a"]
    assert fingerprint(data.select(ids)) == fingerprint(data.select(iter([4, 2, 0])))


def test_a_selection_keeps_its_own_ids():
    ids = np.array([3, 0, 1])
    data = sr.Dataset(range(5)).select(ids)
    ids[:] = 4
    assert list(data) == [3, 0, 1]


def test_huge_selections_and_unions_are_not_materialised():
    data = sr.concat([range(10**12), sr.Dataset(range(10**15)).select(range(5, 10**15, 10))])
    assert (len(data), data[10**12 + 1], data[-1]) == (10**12 + 10**14, 15, 10**15 - 5)


def test_the_fingerprint_covers_which_samples_but_not_their_transforms():
    data = sr.Dataset(range(4))
    assert fingerprint(data.map(abs).map_batches(abs)) == fingerprint(list("abcd"))
    variants = [
        data,
        sr.Dataset(range(4), fingerprint="v1"),
        sr.Dataset(range(4), fingerprint="v2"),
        sr.Dataset(data, fingerprint="v3"),
        data.select([3, 2, 1, 0]),
        data.select([0, 1, 3, 2]),
        data.select([0, 2, 1, 3]),
        sr.concat([range(1), range(3)]),
        sr.concat([range(3), range(1)]),
    ]
    assert len(set(map(fingerprint, variants))) == len(variants)


@pytest.mark.parametrize("mapping", [dict, UserDict, Record])
def test_a_transform_that_edits_its_sample_leaves_the_data_alone(mapping):
    def edit(sample):
        sample["array"] += 1
        sample["tensor"] += 1
        sample["list"].append(1)
        return sample.pop("array").item(), sample["tensor"].item(), len(sample["list"])

    data = sr.Dataset([mapping(array=np.zeros(1), tensor=torch.zeros(1), list=[])]).map(edit)
    for step in sr.Loader(data, global_batch_size=1).steps(until=2):
        assert tuple(column.item() for column in step.batch) == data[0] == (1, 1, 1)


@pytest.mark.parametrize("source", [np.zeros((2, 1)), torch.zeros(2, 1)])
def test_a_transform_that_edits_a_row_leaves_the_array_alone(source):
    def edit(rows):
        rows += 1
        return rows

    for data in (sr.Dataset(source).map(edit), sr.Dataset(source).map_batches(edit)):
        assert [batch.tolist() for batch in sr.Loader(data, global_batch_size=2)] == [[[1], [1]]]
    assert source.tolist() == [[0], [0]]


def test_functions_that_pop_and_pad_a_batch_leave_the_data_alone():
    def pad(lists):
        for tokens in lists:
            tokens.append(0)
        return lists

    flat, nested = [{"label": 1}], [([5],)]
    for loader, expected in [
        (sr.Loader(flat, global_batch_size=1, collate=lambda s: s[0].pop("label")), 1),
        (sr.Loader(nested, global_batch_size=1, collate=lambda s: pad(s[0])), ([5, 0],)),
        (sr.Loader(sr.Dataset([[5]]).map_batches(pad), global_batch_size=1), [[5, 0]]),
    ]:
        assert list(loader) == list(loader) == [expected]


def test_a_failing_transform_names_its_sample_and_keeps_its_cause():
    def invert(x):
        return 1 / x

    data = sr.concat([range(1, 4), range(-2, 3)]).map(invert)
    with pytest.raises(sr.SampleError, match=r"sample 5: ZeroDivisionError.*in invert") as caught:
        list(sr.Loader(data, global_batch_size=8, shuffle=True))
    assert caught.value.ids == (5,)
    assert type(caught.value.__cause__) is ZeroDivisionError


def test_stop_iteration_in_a_transform_does_not_end_the_epoch_quietly():
    data = sr.Dataset(range(4)).map(lambda x: next(iter([x] if x < 3 else [])))
    with pytest.raises(sr.SampleError, match="sample 3: StopIteration"):
        list(sr.Loader(data, global_batch_size=2))


def test_a_failing_batch_function_names_its_samples():
    data = sr.Dataset(range(4)).map_batches(lambda batch: batch.missing)
    with pytest.raises(sr.SampleError, match=r"map_batches.*samples 2, 3: AttributeError"):
        sr.Loader(data, global_batch_size=2).step(1)


def test_map_after_map_batches_needs_the_rows_kept():
    data = sr.Dataset(range(4)).map_batches(lambda batch: batch[1:]).map(abs)
    with pytest.raises(sr.SampleError, match=r"4 rows holds shape \(3,\).*the last step"):
        list(sr.Loader(data, global_batch_size=4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d[3], IndexError, r"no sample 3 in a data set of 3"),
        (lambda d: d[-4], IndexError, r"no sample -4 in a data set of 3"),
        (lambda d: d[:2], TypeError, r"not slice\(None, 2, None\).*select\(\)"),
        (lambda d: d["x"], TypeError, r"one integer, not 'x'"),
        (lambda d: d.map(3), TypeError, r"map\(\) must be a function, not 3"),
        (lambda d: d.map_batches(None), TypeError, r"map_batches\(\) must be a function, not None"),
        (lambda d: d.select([0, 3]), IndexError, r"the id 3.*range\(3\)"),
        (lambda d: d.select([-1]), IndexError, r"the id -1.*range\(3\)"),
        (lambda d: d.select(range(4)), IndexError, r"the id 3.*range\(3\)"),
        (lambda d: d.select([0.5]), TypeError, r"integer ids, not \[0.5\]"),
        (lambda d: d.select([True, False]), TypeError, r"\[True, False\].*flatnonzero"),
        (lambda d: d.select([[0], [1]]), TypeError, r"flat sequence.*\[\[0\], \[1\]\]"),
        (lambda d: d.select([[0], [1, 2]]), TypeError, r"flat sequence.*\[\[0\], \[1, 2\]\]"),
        (lambda d: d.select(2), TypeError, r"flat sequence of integer ids, not 2"),
        (lambda d: sr.Dataset(d, fingerprint=2), TypeError, r"fingerprint=2.*Pass a str"),
        (lambda d: sr.concat(d), TypeError, r"3 samples.*concat\(\[a, b\]\)"),
        (lambda d: sr.concat([]), ValueError, r"empty list. Pass at least one"),
        (lambda d: sr.concat([d, 5]), TypeError, r"5 \(int\) lacks one"),
        (lambda d: sr.concat([range(2**62)] * 2), ValueError, r"below 2\*\*63"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(sr.Dataset(range(3)))


def test_a_numpy_value_is_told_from_the_option_that_it_prints_as():
    with pytest.raises(ValueError, match=r"shuffle=.* is a numpy.bool.*plain True or False"):
        sr.Loader(range(4), global_batch_size=2, shuffle=np.True_)
