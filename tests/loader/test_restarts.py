"""A stream must start afresh, whatever its factory holds on to."""

import csv
import itertools
import random

import pytest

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
    numbers = itertools.count()
    loader = sr.Loader(sr.Stream(lambda: itertools.islice(numbers, 8)), global_batch_size=4)
    assert rows(loader) == list(range(8))
    with pytest.raises(ValueError, match="lost its first items in epoch 1"):
        rows(loader)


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
