"""Which devices each open segment gets."""

import collections
import random

import pytest

from samerun._sweep.widths import Speeds, Work, place


def speeds_of(steps_s, start_s=3):
    return Speeds([start_s], steps_s)


def test_segments_get_one_device_each_in_virtual_order_until_a_step_is_timed():
    works = [Work(7, 100, 1, "a"), *(Work(trial, 100, most_ranks=8) for trial in (5, 2, 9))]
    assert place(works, {"a": 0, "b": 2}, Speeds()) == {5: ("b", 1), 2: ("b", 1)}
    assert place(works[:2], {"a": 8}, Speeds()) == {5: ("a", 1)}


def test_idle_devices_widen_a_slow_trial():
    assert place([Work(0, 195, 1, "", 4)], {"": 3}, speeds_of({1: {0: 0.1}})) == {0: ("", 4)}


def test_a_running_trial_must_also_gain_the_time_of_its_restart():
    speeds = speeds_of({1: {0: 0.1}})
    assert place([Work(0, 30, 1, "", 4)], {"": 3}, speeds) == {}
    assert place([Work(0, 30, 0, "", 4)], {"": 4}, speeds) == {0: ("", 4)}


@pytest.mark.parametrize(
    ("micro_batches", "free", "ranks"), [(0, 8, 1), (1, 8, 1), (4, 8, 4), (4, 3, 2), (8, 7, 4)]
)
def test_a_rank_is_added_only_if_it_shortens_the_step(micro_batches, free, ranks):
    work = Work(0, 1000, most_ranks=micro_batches)
    assert place([work], {"": free}, speeds_of({1: {0: 1.0}})) == {0: ("", ranks)}


def test_waiting_segments_come_before_widening_and_the_earliest_widens_first():
    works = [Work(0, 1000, 1, "", 8), Work(1, 9000, 1, "", 8), Work(2, 1000, 0, "", 8)]
    assert place(works, {"": 1}, speeds_of({1: {0: 1.0}})) == {2: ("", 1)}
    assert place(works, {"": 2}, speeds_of({1: {0: 1.0}})) == {0: ("", 2), 2: ("", 1)}


def test_a_trial_widens_only_on_its_own_host():
    assert place([Work(0, 1000, 1, "a", 8)], {"b": 8}, speeds_of({1: {0: 1.0}})) == {}


@pytest.mark.parametrize("step_s", [0.0005, 0.002, 0.008])
def test_a_tiny_model_is_not_widened_however_long_it_runs(step_s):
    assert place([Work(0, 10**9, 1, "", 8)], {"": 7}, speeds_of({1: {0: step_s}})) == {}


def test_a_trial_that_is_slower_wide_goes_back_if_that_pays_and_others_learn_from_it():
    speeds = speeds_of({1: {0: 0.02, 1: 0.02}, 2: {0: 0.024}})
    assert place([Work(0, 5000, 2, "", 4)], {}, speeds) == {0: ("", 1)}
    assert place([Work(0, 500, 2, "", 4)], {}, speeds) == {}
    assert place([Work(0, 5000, 2, "", 0)], {}, speeds) == {}  # It is already stopping.
    assert place([Work(0, 5000, 1, "", 4), Work(1, 5000, 1, "", 4)], {"": 6}, speeds) == {}


def test_a_slow_trial_that_was_timed_wide_does_not_keep_others_narrow():
    speeds = speeds_of({1: {0: 10.0, 1: 1.0, 2: 1.0}, 2: {0: 5.5}})
    assert place([Work(1, 1000, 1, "", 2)], {"": 1}, speeds) == {1: ("", 2)}


def test_a_width_that_is_too_much_gives_way_to_one_that_was_faster():
    speeds = speeds_of({1: {0: 1.0}, 2: {0: 0.6}, 4: {0: 0.9}})
    assert place([Work(0, 1000, 4, "", 4)], {}, speeds) == {0: ("", 2)}


def test_no_host_gives_more_than_it_has_free():
    for seed in range(300):
        draw = random.Random(seed)
        free = {host: draw.randint(0, 6) for host in "ab"}
        works = [
            Work(
                trial,
                draw.randint(1, 999),
                draw.randint(0, 2),
                draw.choice("ab"),
                draw.randint(0, 8),
            )
            for trial in range(5)
        ]
        times = {ranks: {draw.randrange(5): draw.uniform(0.1, 1)} for ranks in (1, 2, 4)}
        taken = collections.Counter()
        for trial, (host, ranks) in place(works, free, speeds_of(times)).items():
            assert 1 <= ranks <= max(works[trial].most_ranks, 1)
            assert host == works[trial].host or not works[trial].ranks
            taken[host] += max(ranks - works[trial].ranks, 0)
        assert all(taken[host] <= free[host] for host in free)
