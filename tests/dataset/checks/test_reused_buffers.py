"""Code that fills one buffer again and again still gives each sample its own values."""

import dataclasses
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import samerun as sr
from samerun._dataset.checks import reuse
from samerun._samples.snapshots import snapshot


@dataclasses.dataclass
class Record:
    value: object = 0


class Plain:
    def __init__(self, value):
        self.value = value


def filling(buffer, wrap=lambda buffer: buffer):
    def fill(index):
        buffer[0] = index
        return wrap(buffer)

    return fill


def in_a_ring():
    buffers = np.zeros((3, 1), int)
    return lambda index: filling(buffers[index % 3])(index)


def at_other_places():
    buffer = np.zeros(99, int)

    def fill(index):
        buffer[:] = index
        return buffer[index : index + 1]

    return fill


def one_record():
    record = Record()

    def fill(index):
        record.value = index
        return record

    return fill


REUSERS = {
    "array": lambda: filling(np.zeros(1, int)),
    "tensor": lambda: filling(torch.zeros(1, dtype=int)),
    "view": lambda: filling(np.zeros(4, int), lambda buffer: buffer[:1]),
    "tensor over an array": lambda: filling(np.zeros(1, int), torch.from_numpy),
    "nested": lambda: filling(np.zeros(1, int), lambda buffer: {0: (buffer,)}),
    "dict": lambda: filling({}),
    "list": lambda: filling([0]),
    "bytearray": lambda: filling(bytearray(1)),
    "record": one_record,
    "nested records": lambda: filling(np.zeros(1, int), lambda buffer: Record(Record(buffer))),
    "deque": lambda: filling(deque([0])),
    "ring": in_a_ring,
    "moving view": at_other_places,
}


class Rows:
    def __init__(self, fill, length=12):
        self.fill, self.length = fill, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.fill(index)


def numbers(value):
    if isinstance(value, dict):
        return numbers(list(value.values()))
    if isinstance(value, list | tuple | bytearray | deque):
        return [number for part in value for number in numbers(part)]
    return numbers(value.value) if isinstance(value, Record | Plain) else np.ravel(value).tolist()


def epoch(data, ranks=1, size=4, **options):
    """Keep every batch until the end, and return their numbers in the global order."""
    worlds = [sr.World(rank, ranks) for rank in range(ranks)]
    loaders = [sr.Loader(data, global_batch_size=size, world=w, **options) for w in worlds]
    return numbers(list(zip(*map(list, loaders), strict=True)))


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", REUSERS)
def test_each_sample_keeps_its_values_on_any_number_of_ranks(name, ranks):
    make = REUSERS[name]
    for data in (Rows(make()), Subset(Rows(make()), range(12)), sr.Dataset(range(12)).map(make())):
        assert epoch(data, ranks) == list(range(12))
    assert epoch(sr.Stream(lambda: map(make(), range(12))), ranks) == list(range(12))


@pytest.mark.parametrize("name", ["array", "dict", "list"])
def test_cached_and_indexed_samples_keep_their_values(name):
    data = sr.Dataset(range(99)).map(REUSERS[name]())
    assert numbers(list(data.cache())) == numbers(list(data)) == list(range(99))


def test_workers_and_micro_batches_keep_the_values():
    buffer = np.zeros(1, int)

    def fill(index):
        buffer[0] = index
        return buffer

    data = sr.Dataset(range(12)).map(fill)
    assert epoch(data, workers=1, micro_batch_size=1, collate=lambda rows: rows[0]) == [*range(12)]


def test_getitems_that_returns_one_buffer_for_every_sample_is_passed_over():
    class Batched(Rows):
        def __getitems__(self, ids):
            return [self[index] for index in ids]

    for ranks in (1, 2, 4):
        assert epoch(Batched(REUSERS["list"]()), ranks) == list(range(12))


def test_sources_that_share_a_buffer_keep_their_values():
    rows = sr.Dataset(Rows(REUSERS["array"]()))
    assert epoch(sr.concat([rows.select([i]) for i in range(12)])) == list(range(12))


def test_a_batch_function_may_fill_one_buffer_for_every_micro_batch():
    buffer = np.zeros(2, int)

    def collate(samples):
        buffer[:] = samples
        return buffer

    assert epoch(range(600), size=6, micro_batch_size=2, collate=collate) == list(range(600))


def test_a_buffer_whose_first_values_are_all_equal_is_found():
    fill = REUSERS["array"]()
    assert epoch(Rows(lambda index: fill(index // 901), 1000)) == [0] * 901 + [1] * 99


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_buffer_inside_an_object_of_the_users_own_is_found(ranks):
    assert epoch(Rows(filling(np.zeros(1, int), Plain)), ranks, collate=list) == list(range(12))


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("name", ["array", "tensor", "dict"])
def test_a_later_part_of_the_data_may_reuse_a_buffer(name, collate, monkeypatch):
    monkeypatch.setattr(reuse, "PAUSE_PER_SECOND_SPENT", 1e12)
    fill, make = REUSERS[name](), REUSERS[name]
    data = Rows(lambda index: fill(index) if index >= 402 else make()(index), 440)
    assert epoch(data, collate=collate) == list(range(440))


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["array", "tensor", "list", "dict"])
def test_a_buffer_that_differs_in_one_late_sample_is_found(name, ranks, is_mapped, monkeypatch):
    monkeypatch.setattr(reuse, "PAUSE_PER_SECOND_SPENT", 1e12)
    fill = REUSERS[name]()

    def read(index):
        return {"mask": fill(int(index == 801))}

    data = sr.Dataset(range(1000)).map(read) if is_mapped else Rows(read, 1000)
    assert epoch(data, ranks, size=8) == [0] * 801 + [1] + [0] * 198


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((2,), torch.nan),
        lambda: torch.full((2,), torch.nan, dtype=torch.bfloat16),
        lambda: torch.full((8,), torch.nan)[2::3],
        lambda: torch.full((2,), torch.nan).as_subclass(type("Mask", (torch.Tensor,), {})),
    ],
    ids=["plain", "bfloat16", "strided", "subclass"],
)
def test_a_nan_in_a_shared_tensor_does_not_hide_a_change_beside_it(make, monkeypatch):
    monkeypatch.setattr(reuse, "PAUSE_PER_SECOND_SPENT", 1e12)
    buffer = make()

    def read(index):
        buffer[1] = int(index == 801)
        return buffer

    batches = sr.Loader(Rows(read, 1000), global_batch_size=8)
    assert [row[1].item() for batch in batches for row in batch] == [0] * 801 + [1] + [0] * 198


def test_a_tensor_may_be_resized_for_each_sample():
    buffer = torch.zeros(1, dtype=int)
    data = Rows(lambda index: buffer.resize_(1 + index // 3).fill_(index))
    assert epoch(data, collate=list) == [i for i in range(12) for _ in range(1 + i // 3)]


def test_a_constant_in_every_sample_is_neither_copied_nor_computed_twice():
    mask, calls = np.ones(8), []
    data = Rows(lambda index: calls.append(index) or {"x": index, "mask": mask}, 600)
    loader = sr.Loader(
        data, global_batch_size=8, collate=lambda rows: all(row["mask"] is mask for row in rows)
    )
    assert all(loader)
    assert calls == list(range(600))


def test_late_reuse_through_a_view_is_repaired_with_a_warning(monkeypatch):
    monkeypatch.setattr(reuse, "PAUSE_PER_SECOND_SPENT", 0)
    fill = REUSERS["view"]()
    with pytest.warns(UserWarning, match="has begun to return memory"):
        found = epoch(Rows(lambda index: fill(index) if index >= 400 else np.array([index]), 440))
    assert found == list(range(440))


def test_sound_samples_reach_collate_as_they_are():
    rows = [np.array([index]) for index in range(8)]
    loader = sr.Loader(
        Rows(rows.__getitem__, 8), global_batch_size=4, collate=lambda s: set(map(id, s))
    )
    assert set().union(*loader) == set(map(id, rows))


def test_a_copy_keeps_its_strides():
    array = np.arange(24.0).reshape(4, 6)[:, :-1]
    tensor = torch.from_numpy(array)
    copies = snapshot((array, tensor))
    expected = array.tolist()
    array[:] = 0
    assert (copies[0].strides, copies[1].stride()) == (array.strides, tensor.stride())
    assert [copy.tolist() for copy in copies] == [expected] * 2
