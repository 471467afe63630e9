from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import samerun as sr

Pair = namedtuple("Pair", ["x", "y"])
IMAGE = object()


class ForeignArray:
    """Has the protocols of an array from another framework."""

    __dlpack__ = None

    def __array__(self, dtype=None, copy=None):
        return np.float32([1, 2])


def collated(samples, **options):
    return sr.Loader(samples, global_batch_size=len(samples), **options).step(0).batch


def describe(value):
    """Return types, shapes and bits in a form that == compares exactly."""
    if isinstance(value, torch.Tensor):
        return "tensor", describe(value.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict | UserDict):
        return type(value), {key: describe(field) for key, field in value.items()}
    if isinstance(value, tuple | list):
        return type(value), [describe(field) for field in value]
    return value


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2], np.int64([1, 2])),
        ([-(2**63), 2**63 - 1], np.int64([-(2**63), 2**63 - 1])),
        ([0.1, 2.0], np.float64([0.1, 2])),
        ([1, 2.5], np.float64([1, 2.5])),
        ([True, False], np.array([True, False])),
        ([np.float16(1), np.float16(2)], np.float16([1, 2])),
        ([np.uint8([1, 2]), np.uint8([3, 4])], np.uint8([[1, 2], [3, 4]])),
        ([ForeignArray(), ForeignArray()], np.float32([[1, 2], [1, 2]])),
        ([torch.ones(2), torch.ones(2)], torch.ones(2, 2)),
        (["a", "bc"], ["a", "bc"]),
        ([b"a", b"b"], [b"a", b"b"]),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        ([[1], [2, 3]], [[1], [2, 3]]),
        ([IMAGE, IMAGE], [IMAGE, IMAGE]),
        ([(1, "a"), (2, "b")], (np.int64([1, 2]), ["a", "b"])),
        ([Pair(1, "a"), Pair(2, "b")], Pair(np.int64([1, 2]), ["a", "b"])),
        (
            [{"x": (1,), "y": "a"}, {"y": "b", "x": (2,)}],
            {"x": (np.int64([1, 2]),), "y": ["a", "b"]},
        ),
        ([None, 1.5], np.float64([np.nan, 1.5])),
        ([np.float32(1), None], np.float32([1, np.nan])),
        ([1, None], [1, None]),
        (["a", None], ["a", None]),
        ([np.zeros(2), None], [np.zeros(2), None]),
        ([None, None], [None, None]),
    ],
)
@pytest.mark.parametrize("micro", [None, 1])
def test_samples_collate_by_their_kind_however_the_batch_is_cut(samples, expected, micro):
    assert describe(collated(samples, micro_batch_size=micro)) == describe(expected)


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (np.zeros(2), np.zeros(3), r"shape: sample 0 has \(2,\) and sample 2 has \(3,\)"),
        (torch.zeros(2), torch.zeros(3), r"shape: sample 0 has \(2,\) and sample 2 has \(3,\)"),
        ({"x": (np.zeros(2),)}, {"x": (np.zeros(3),)}, r"shape at \['x'\]\[0\]"),
        (np.int8([1]), np.int16([1]), r"dtype: .*int8.*int16"),
        ((1, 2), (1,), r"length: sample 0 has 2 and sample 2 has 1"),
        ({"x": 1}, {"y": 1}, r"keys: sample 0 has \{'x'\} and sample 2 has \{'y'\}"),
        ({"x": 1}, {"x": 1, "y": 1}, r"keys: sample 0 has \{'x'\} and sample 2 has"),
        (torch.zeros(1), torch.zeros(1).half(), r"dtype: .*float32.*float16"),
        (torch.zeros(1), np.zeros(1), r"type: .*Tensor.*ndarray"),
        (torch.zeros(1), 1, r"type: .*Tensor.*number"),
        (1, "a", r"type: sample 0 has 'number' and sample 2 has 'str'"),
        (np.zeros(1), torch.zeros(1), r"type: .*ndarray.*Tensor"),
    ],
)
def test_samples_that_cannot_share_a_column_are_named(usual, odd, message):
    with pytest.raises(sr.SampleError, match=message + r".*your own collate=") as caught:
        collated([usual, usual, odd])
    assert caught.value.ids == (0, 2)


def test_the_odd_sample_is_named_in_a_column_of_mixed_numbers():
    with pytest.raises(sr.SampleError, match="sample 2 has 'str'"):
        collated([1, 2.5, "a"])


@pytest.mark.parametrize("samples", [[1, 2**63], [-1, 2**64], [0.5, 2**53 + 1]])
def test_an_integer_is_never_rounded(samples):
    with pytest.raises(sr.SampleError, match=rf"Sample 1 has the integer {samples[1]}.*uint64"):
        collated(samples)


@pytest.mark.parametrize(
    ("output", "array", "tensor"),
    [
        (None, np.uint16([[1]]), torch.ones(1, 1)),
        ("numpy", np.uint16([[1]]), np.float32([[1]])),
        ("torch", torch.ones(1, 1, dtype=torch.uint16), torch.ones(1, 1)),
    ],
)
def test_output_converts_arrays_and_nothing_else(output, array, tensor):
    loader = sr.Loader([(np.uint16([1]), torch.ones(1), "a")], global_batch_size=1, output=output)
    assert describe([*loader, loader.step(0).batch]) == describe([(array, tensor, ["a"])] * 2)


@pytest.mark.parametrize(
    "view", [lambda b: b[::-1], lambda b: b.astype(">i8"), lambda b: np.broadcast_to(b, (2, 3))]
)
def test_any_numeric_array_becomes_a_tensor(view):
    batch = collated(sr.Dataset(range(3)).map_batches(view), output="torch")
    assert batch.tolist() == view(np.arange(3)).tolist()


def test_a_tensor_that_numpy_cannot_hold_is_named():
    with pytest.raises(TypeError, match=r"bfloat16.*leave output unset"):
        collated(torch.ones(2, dtype=torch.bfloat16), output="numpy")


def test_a_micro_batch_is_aligned_like_a_fresh_tensor():
    data = sr.Dataset(torch.arange(12.0).view(4, 3)).map_batches(lambda batch: batch[:, 1:])
    micros = sr.Loader(data, global_batch_size=4, micro_batch_size=2).step(0).micro_batches
    assert [micro.batch.data_ptr() % 64 for micro in micros] == [0, 0]
    assert micros[1].batch.tolist() == [[7, 8], [10, 11]]


@pytest.mark.parametrize("micro", [1, 2, 3, 4])
def test_micro_batches_from_the_collate_of_pytorch_join_field_by_field(micro):
    samples = [(torch.full((2,), float(i)), i) for i in range(6)]
    batch = collated(samples, micro_batch_size=micro, collate=default_collate)
    assert describe(batch) == describe(default_collate(samples))


@pytest.mark.parametrize("micro", [1, 2, 4])
def test_text_from_the_collate_of_pytorch_joins_into_a_list(micro):
    samples = [(i, name) for i, name in enumerate("abcdef")]
    numbers, names = collated(samples, micro_batch_size=micro, collate=default_collate)
    assert (numbers.tolist(), names) == (list(range(6)), list("abcdef"))


def test_micro_batches_that_are_lists_of_samples_join_row_by_row():
    samples = [np.zeros(size) for size in (2, 2, 2, 3)]
    assert describe(collated(samples, micro_batch_size=2, collate=list)) == describe(samples)


def test_a_list_that_could_hold_rows_or_fields_is_not_guessed_at():
    with pytest.raises(ValueError, match="return a tuple"):
        collated([(i, -i) for i in range(4)], micro_batch_size=2, collate=default_collate)


TEXT_PAIRS = [(f"q{i}", f"a{i}") for i in range(6)]


def transposed(samples):
    return [list(field) for field in zip(*samples, strict=True)]


@pytest.mark.parametrize(
    ("samples", "collate", "micro"),
    [
        (TEXT_PAIRS, default_collate, 2),
        (TEXT_PAIRS, transposed, 2),
        ([{"pair": pair} for pair in TEXT_PAIRS], default_collate, 2),
        ([{"pair": (i, -i)} for i in range(4)], default_collate, 2),
        ([({"x": i}, {"x": -i}) for i in range(4)], default_collate, 2),
        ([(i, -i) for i in range(4)], lambda samples: list(zip(*samples, strict=True)), 2),
        ([(i,) for i in range(4)], default_collate, 1),
    ],
)
def test_fields_are_never_joined_as_if_they_were_rows(samples, collate, micro):
    options = {"global_batch_size": len(samples), "micro_batch_size": micro, "collate": collate}
    loader = sr.Loader(samples, **options)
    for read in (lambda: loader.step(0).batch, lambda: list(loader)):
        with pytest.raises(ValueError, match=r"rows or fields.*return a tuple.*micro_batches"):
            read()


def test_a_list_from_map_batches_is_not_guessed_at_either():
    with pytest.raises(ValueError, match="rows or fields"):
        collated(sr.Dataset(TEXT_PAIRS).map_batches(list), micro_batch_size=2)


@pytest.mark.parametrize("collate", [default_collate, transposed])
@pytest.mark.parametrize("micro", [1, 3, 4])
def test_a_list_that_can_only_hold_fields_joins_field_by_field(collate, micro):
    assert collated(TEXT_PAIRS, micro_batch_size=micro, collate=collate) == transposed(TEXT_PAIRS)


def test_samples_of_unlike_fields_left_as_they_are_join_row_by_row():
    samples = [(i, "a") for i in range(4)]
    assert collated(samples, micro_batch_size=2, collate=list) == samples


@pytest.mark.parametrize("workers", [0, 1])
def test_the_lists_of_the_default_collation_join_even_when_square(workers):
    rows = [[1, 2], [3, 4], [5, 6], [7, 8]]
    mapped = sr.Dataset([{"x": row} for row in rows]).map_batches(dict)
    for data, expected in ((rows, rows), (mapped, {"x": rows})):
        loader = sr.Loader(data, global_batch_size=4, micro_batch_size=2, workers=workers)
        assert [loader.step(0).batch, *loader] == [expected, expected]


def test_joined_micro_batches_keep_their_class():
    batch = collated(range(4), micro_batch_size=2, collate=lambda s: UserDict(x=np.array(s)))
    assert describe(batch) == describe(UserDict(x=np.arange(4)))


def test_micro_batches_of_unequal_width_can_only_be_taken_one_by_one():
    def pad(samples):
        return np.zeros((len(samples), max(samples)))

    step = sr.Loader(range(4), global_batch_size=4, micro_batch_size=2, collate=pad).step(0)
    assert [micro.batch.shape for micro in step.micro_batches] == [(2, 1), (2, 3)]
    with pytest.raises(ValueError, match=r"unequal shapes.*step.micro_batches"):
        _ = step.batch


def test_masked_arrays_keep_their_mask():
    samples = [np.ma.masked_equal([1, 2], 2), np.array([3, 4])]
    [batch] = sr.Loader(samples, global_batch_size=2)
    assert batch.tolist() == [[1, None], [3, 4]]


def test_mirrored_images_stack_like_any_others():
    images = list(np.random.RandomState(0).randint(256, size=(3, 50, 60, 3), dtype=np.uint8))
    views = [images[0][5:45, 10:50], images[1][5:45, 50:10:-1], images[2][45:5:-1, 50:10:-1]]
    [batch] = sr.Loader(views, global_batch_size=3)
    assert batch.flags.c_contiguous
    assert np.array_equal(batch, np.stack(views))
