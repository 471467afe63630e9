"""`lengths=` and `shuffle_within_step=`: the same global batches, with their rows rearranged."""

import itertools
import random

import numpy as np
import pytest

import samerun as sr

from playing import play

LENGTHS = np.random.RandomState(0).randint(6, size=45)
DATA = sr.Dataset(range(45)).map(lambda x: np.array([x, random.getrandbits(32)]))


def sorted_by(length_of, rows):
    return sorted(rows, key=lambda row: (row.step, length_of(row)))


def classes(**options):
    sources = {str(label): DATA for label in range(10)}
    return sr.Mix(sources, weights=dict.fromkeys(sources, 1), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "micro_batch_size": 3, "last_batch": "pad"},
        {"shuffle": True, "micro_batch_size": 2, "skip_steps": range(1, 3), "last_batch": "drop"},
        {"weights": np.arange(45), "micro_batch_size": 5},
        {"shuffle": True, "global_batch_size": {0: 7, 2: 20, 6: 4}, "last_batch": "pad"},
    ],
)
def test_each_step_is_sorted_stably_and_keeps_its_random_numbers_through_a_resize(options):
    options = {"global_batch_size": 20, **options}
    head, state = play(DATA, 4, ranks=3, lengths=LENGTHS, **options)
    tail, _ = play(DATA, 9, ranks=2, state=state, lengths=LENGTHS.tolist(), **options)
    assert head + tail == sorted_by(lambda row: LENGTHS[row.id], play(DATA, 9, **options)[0])


def test_rows_that_are_read_many_steps_at_a_time_are_sorted_too():
    lengths = np.random.RandomState(0).rand(1000)
    loader = sr.Loader(np.arange(1000), global_batch_size=30, lengths=lengths)
    batches = [range(first, min(first + 30, 1000)) for first in range(0, 1000, 30)]
    assert [b.tolist() for b in loader] == [sorted(b, key=lengths.__getitem__) for b in batches]


def test_padding_stays_last_and_repeats_the_same_samples():
    lengths = [0] * 5 + [9, 8, 7]
    step = sr.Loader(range(8), global_batch_size=5, last_batch="pad", lengths=lengths).step(1)
    assert step.ids.tolist() == [7, 6, 5, 5, 6]
    assert (step.slots.tolist(), step.mask.tolist()) == ([0, 1, 2, 3, 4], [1, 1, 1, 0, 0])


def test_a_mix_takes_lengths_by_source():
    mix = sr.Mix(
        {"b": DATA, "a": DATA.select(range(4)), "c": DATA}, weights={"a": 1, "b": 2, "c": 0}
    )
    lengths, options = {"b": LENGTHS, "a": [3, 9, 0, 1]}, {"global_batch_size": 12, "shuffle": True}
    rows, _ = play(mix, 9, ranks=2, lengths=lengths, **options)
    assert rows == sorted_by(lambda row: lengths[row.source][row.id], play(mix, 9, **options)[0])


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (None, LENGTHS, "lengths= is new"),
        (LENGTHS, None, "lengths= was passed and is not"),
        (LENGTHS, LENGTHS[::-1], "lengths= has other values"),
    ],
)
def test_other_lengths_are_refused_by_name_unless_the_run_is_extended(before, after, message):
    options = {"global_batch_size": 20, "shuffle": True}
    _, state = play(DATA, 1, lengths=before, **options)
    with pytest.raises(sr.ResumeError, match=f"{message}.*'extend'"):
        play(DATA, 5, state=state, lengths=after, **options)
    rows, end = play(DATA, 5, state=state, on_change="extend", lengths=after, **options)
    whole, whole_end = play(DATA, 5, lengths=after, **options)
    assert (rows, end) == (whole[20:], whole_end)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_step_shuffled_within_keeps_its_members_through_a_resize(shuffle):
    options = {"global_batch_size": {0: 20, 3: 13}, "micro_batch_size": 4, "shuffle": shuffle}
    mix = classes(shuffle_within_step=True)
    whole, released = play(mix, 6, **options)[0], play(classes(), 6, **options)[0]
    assert whole != released
    assert sorted(whole) == sorted(released)
    head, state = play(mix, 2, ranks=3, **options)
    assert head + play(mix, 6, ranks=2, state=state, **options)[0] == whole


def test_shuffling_within_a_step_lets_any_two_sources_share_a_micro_batch():
    def groups(seed=0, **options):
        sources = {str(label): range(50) for label in range(10)}
        mix = sr.Mix(sources, weights=dict.fromkeys(sources, 1), **options)
        loader = sr.Loader(mix, global_batch_size=10, micro_batch_size=2, shuffle=True, seed=seed)
        return [frozenset(m.sources) for step in loader.steps(100) for m in step.micro_batches]

    assert len(set(groups())) == 5
    shuffled = groups(shuffle_within_step=True)
    assert set(shuffled) == set(map(frozenset, itertools.combinations("0123456789", 2)))
    assert shuffled != groups(seed=1, shuffle_within_step=True)


def test_lengths_sort_after_the_shuffle_within_a_step():
    mix, lengths = classes(shuffle_within_step=True), dict.fromkeys("0123456789", LENGTHS)
    rows, _ = play(mix, 4, global_batch_size=20, lengths=lengths)
    assert rows == sorted_by(lambda row: LENGTHS[row.id], play(mix, 4, global_batch_size=20)[0])


def test_turning_the_shuffle_on_is_refused_by_name_unless_the_run_is_extended():
    mix, options = classes(shuffle_within_step=True), {"global_batch_size": 7, "shuffle": True}
    _, state = play(classes(), 3, **options)
    with pytest.raises(
        sr.ResumeError, match=r"shuffle_within_step was False and is True.*'extend'"
    ):
        play(mix, 6, state=state, **options)
    rows, _ = play(mix, 6, state=state, on_change="extend", **options)
    assert rows == play(mix, 6, **options)[0][21:]
    with pytest.raises(ValueError, match="shuffle_within_step='yes'"):
        classes(shuffle_within_step="yes")
