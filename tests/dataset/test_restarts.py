"""A stream must start afresh, whatever its factory holds on to."""

import csv
import importlib
import itertools
import random
import tracemalloc
import uuid

import numpy as np
import pytest
import torch

import samerun as sr

LINES = [f"{number}\n" for number in range(20)]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "lines").write_text("".join(LINES))
    with (tmp_path / "lines").open() as file:
        yield file


class Lines:
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        while line := self.file.readline():
            yield line


ONE_SHOT = {
    "the file": lambda file: lambda: file,
    "an expression": lambda file: lambda: (line for line in file),
    "a reader": lambda file: lambda: csv.reader(file),
    "an iterable": Lines,
    "a list's iterator": lambda _: (lambda it: lambda: map(str, it))(iter(LINES)),
}


def rows(loader):
    return [row for batch in loader for row in batch]


@pytest.mark.parametrize("name", ONE_SHOT)
@pytest.mark.parametrize("then", ["loop", "next epoch", "cache", "another seed"])
def test_items_that_a_peek_has_used_up_are_an_error(file, name, then):
    stream = sr.Stream(ONE_SHOT[name](file))
    loader = sr.Loader(stream, global_batch_size=4)
    next(iter(loader))
    if then == "next epoch":
        loader.set_epoch(1)
    if then == "another seed":
        loader = sr.Loader(stream.map(str), global_batch_size=4, seed=1)
    with pytest.raises(ValueError, match=r"lost its first items.*inside the factory"):
        stream.cache() if then == "cache" else rows(loader)


def test_a_used_up_file_is_an_error_in_a_second_epoch_and_in_cache(file):
    loader = sr.Loader(stream := sr.Stream(lambda: file), global_batch_size=4)
    assert rows(loader) == LINES
    with pytest.raises(ValueError, match=r"empty in epoch 1.*file in <lambda>"):
        rows(loader)
    with pytest.raises(ValueError, match="empty in epoch 0"):
        stream.cache()


def test_epochs_that_are_cut_from_one_iterator_are_an_error():
    numbers = iter(range(99))
    loader = sr.Loader(sr.Stream(lambda: itertools.islice(numbers, 8)), global_batch_size=4)
    assert rows(loader) == list(range(8))
    with pytest.raises(ValueError, match="lost its first items in epoch 1"):
        rows(loader)


@pytest.mark.parametrize("name", ["the file", "a reader", "an iterable"])
def test_a_peek_before_the_stream_is_made_gets_a_warning(file, name):
    factory = ONE_SHOT[name](file)
    next(iter(factory() if callable(factory) else factory))
    with pytest.warns(UserWarning, match=r"reads on from.*file.*lost its first items"):
        rows(sr.Loader(sr.Stream(factory), global_batch_size=4))


def test_a_file_that_was_read_for_another_purpose_gets_no_warning(file):
    file.read()
    stream = sr.Stream(lambda: LINES if file else [])
    assert rows(sr.Loader(stream, global_batch_size=4)) == LINES


class Shuffled:
    def __init__(self, order):
        self.order, self.seed, self.rng = order, 0, random.Random(0)

    def __iter__(self):
        return iter(self.order(self).sample(LINES, 20))


@pytest.mark.parametrize("order", [lambda self: self.rng, lambda self: random.Random()])
def test_a_shuffle_that_no_start_repeats_gets_a_warning(order):
    with pytest.warns(UserWarning, match="began with other items"):
        rows(sr.Loader(sr.Stream(Shuffled(order)), global_batch_size=4))


def test_on_several_ranks_a_stream_is_tried_whatever_it_draws_from():
    stream = sr.Stream(lambda: [uuid.uuid4().hex] * 4)
    with pytest.warns(UserWarning, match="ranks and resumes would not agree"):
        rows(sr.Loader(stream, global_batch_size=4, world=sr.World(0, 2)))


def test_a_shuffle_that_is_seeded_in_each_start_gets_no_warning():
    stream = sr.Stream(Shuffled(lambda self: self.rng.seed(self.seed) or self.rng))
    found = rows(sr.Loader(stream, global_batch_size=4, world=sr.World(0, 2)))
    expected = random.Random(0).sample(LINES, 20)
    assert found == [line for at, line in enumerate(expected) if at % 4 < 2]


SHARDS = """
import itertools

TO_DO, CALLS, SEEDS = list(range(400)), 0, itertools.count()

def used_up():
    while TO_DO:
        yield TO_DO.pop(0)

def counted():
    global CALLS
    CALLS += 1
    return range(400 * (CALLS - 1), 400 * CALLS)

def seeded():
    start = next(SEEDS)
    return range(start, start + 400)

class Counted:
    starts = []

    def __iter__(self):
        self.starts.append(None)
        return iter(range(len(self.starts) - 1, len(self.starts) + 399))

instance = Counted()
"""


@pytest.mark.filterwarnings("ignore:The stream began with other items")
@pytest.mark.parametrize("name", ["used_up", "counted", "seeded", "instance"])
def test_the_trial_of_a_stream_leaves_its_module_as_it_was(tmp_path, monkeypatch, name):
    (tmp_path / f"shards_{name}.py").write_text(SHARDS)
    monkeypatch.syspath_prepend(tmp_path)
    stream = sr.Stream(getattr(importlib.import_module(f"shards_{name}"), name))
    found = rows(sr.Loader(stream, global_batch_size=2, world=sr.World(0, 2)))
    assert found == list(range(0, 400, 2))


def test_the_trial_of_a_stream_leaves_a_local_class_its_variables():
    start = 0

    class Numbers:
        def __iter__(self):
            return iter(range(start, start + 4))

    loader = sr.Loader(sr.Stream(Numbers()), global_batch_size=2, world=sr.World(0, 2))
    assert rows(loader) == [0, 2]
    start = 4
    assert rows(loader) == [4, 6]


def test_the_trial_of_a_stream_does_not_copy_a_memory_map(tmp_path):
    np.memmap(tmp_path / "tokens", mode="w+", shape=2**28)
    tokens, rng = np.memmap(tmp_path / "tokens", mode="r"), np.random.default_rng(0)
    stream = sr.Stream(lambda: (int(tokens[at]) + at for at in rng.integers(999, size=8)))
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="began with other items"):
            rows(sr.Loader(stream, global_batch_size=4))
        assert tracemalloc.get_traced_memory()[1] < tokens.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [4, 2**23, 2**25])
@pytest.mark.parametrize("is_the_classes", [False, True])
def test_what_a_stream_sets_up_once_is_set_up_once(size, is_the_classes):
    class Pixels:
        def __iter__(self):
            if not (holder := Pixels if is_the_classes else self).is_ready:
                holder.x /= 2
                holder.is_ready = True
            return iter(self.x[:4].tolist())

    pixels = Pixels()
    holder = Pixels if is_the_classes else pixels
    holder.x, holder.is_ready = torch.full((size,), 8.0), False
    assert rows(sr.Loader(sr.Stream(pixels), global_batch_size=2, world=sr.World(0, 2))) == [4, 4]


def test_a_list_that_is_used_up_gets_a_warning():
    left = list(range(20))
    stream = sr.Stream(lambda: (left.pop() for _ in range(len(left))))
    loader = sr.Loader(stream, global_batch_size=4)
    loader.step(0)
    with pytest.warns(UserWarning, match="began with other items"):
        rows(loader)


def test_a_file_that_is_rewound_gives_every_row_even_with_peeks_in_the_loop(file):
    def rewound():
        file.seek(0)
        return file

    loader = sr.Loader(sr.Stream(rewound), global_batch_size=4)
    for _ in range(2):
        found = []
        for batch in loader:
            assert loader.step(0).batch == LINES[:4]
            found += batch
        assert found == LINES


def test_a_file_that_is_rewound_may_be_shuffled_anew_for_each_epoch(file):
    def shuffled():
        file.seek(0)
        return random.sample(list(file), 20)

    loader = sr.Loader(sr.Stream(shuffled), global_batch_size=4)
    plain = sr.Loader(sr.Stream(lambda: random.sample(LINES, 20)), global_batch_size=4)
    loader.step(0)
    assert [rows(loader) for _ in range(3)] == [rows(plain) for _ in range(3)]
