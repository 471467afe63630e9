"""A `global_batch_size` that changes, against a plain loop that cuts each epoch step by step."""

import functools
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

import samerun as sr

from playing import play, seeded

SIZES = {0: 4, 3: 8, 7: 5}
schedules = st.builds(
    lambda first, later: {0: first, **later},
    st.integers(2, 9),
    st.dictionaries(st.integers(1, 12), st.integers(2, 9), max_size=4),
)
last_batches = st.sampled_from(["keep", "pad", "drop"])


def size_at(sizes, step):
    return sizes[max(first for first in sizes if first <= step)]


def plain_loop(epoch_ids, sizes, until, last_batch="keep"):
    """Return (step, epoch, id) for each row."""
    rows, epoch, left = [], 0, epoch_ids(0)
    for step in range(until):
        size = size_at(sizes, step)
        if len(left) < (size if last_batch == "drop" else 1):
            epoch += 1
            left = epoch_ids(epoch)
        rows += [(step, epoch, i) for i in left[:size]]
        left = left[size:]
    return rows


def epochs_of(data, size, **options):
    """Return a function that gives an epoch's ids under one size."""

    @functools.cache
    def epoch_ids(epoch):
        loader = sr.Loader(data, global_batch_size=size, **options)
        loader.set_epoch(epoch)
        return [i for step in loader.steps() for i in step.ids.tolist()]

    return epoch_ids


def placed(rows):
    return [(row.step, row.epoch, row.id) for row in rows]


@seeded(60)
@given(
    schedules,
    st.integers(9, 25),
    last_batches,
    st.sampled_from([False, True, "blocks", "stream"]),
    st.sampled_from([None, 2]),
    st.integers(0, 14),
)
def test_epochs_go_on_as_in_the_plain_loop_through_a_resize(sizes, length, last, kind, micro, cut):
    data = sr.Stream(lambda: range(length)) if kind == "stream" else range(length)
    options = {"shuffle": kind != "stream" and kind, "micro_batch_size": micro}
    expected = plain_loop(epochs_of(range(length), sizes[0], **options), sizes, 15, last)
    options |= {"global_batch_size": sizes, "last_batch": last}
    head, state = play(data, cut, ranks=3, **options)
    tail, _ = play(data, 15, ranks=2, state=state, **options)
    assert placed(head + tail) == expected
    assert [row.value for row in head + tail] == [i for _, _, i in expected]
    step = sr.Loader(data, **options).step(cut)
    assert step.ids[step.mask].tolist() == [i for number, _, i in expected if number == cut]
    assert len(step.ids) == (size_at(sizes, cut) if last == "pad" else step.size)


@seeded(30)
@given(schedules, st.integers(9, 25), last_batches)
def test_loops_over_epochs_and_set_epoch_find_where_each_begins(sizes, length, last):
    expected = plain_loop(lambda _: list(range(length)), sizes, 70, last)
    loader = sr.Loader(range(length), global_batch_size=sizes, last_batch=last)
    for epoch in (0, 1, 4, 2, 3, 0):
        loader.set_epoch(epoch)
        steps = sorted({step for step, each, _ in expected if each == epoch})
        assert [step.number for step in loader.steps()] == steps
        loader.set_epoch(epoch)
        assert len(list(loader)) == len(steps)


@seeded(80)
@given(schedules, schedules, st.integers(9, 25), last_batches, st.integers(1, 12), st.booleans())
def test_an_extended_run_is_the_one_that_had_the_sizes_from_the_start(old, new, n, last, cut, mix):
    new = {s: v for s, v in old.items() if s < cut} | {cut + s: v for s, v in new.items()}
    data = sr.Mix({"a": range(n), "b": range(3)}, weights={"a": 5, "b": 2}) if mix else range(n)
    options = {"last_batch": last, "shuffle": True}
    head, state = play(data, cut, global_batch_size=old, **options)
    options |= {"global_batch_size": new}
    _, moved = play(data, cut, state=state, on_change="extend", **options)
    tail, end = play(data, 26, state=moved, **options)
    assert (head + tail, end) == play(data, 26, **options)


def test_any_dict_extends_a_run_that_has_taken_no_step():
    _, state = play(range(30), 0, global_batch_size=4)
    extended = play(range(30), 5, state=state, on_change="extend", global_batch_size={0: 8})
    assert extended == play(range(30), 5, global_batch_size=8)


def test_a_far_step_is_reached_directly():
    loader = sr.Loader(range(1000), global_batch_size={0: 10, 150: 20, 10**11: 100})
    # Epoch 2 begins at step 175. Step 10**11 comes 25 steps into its epoch, which ends 5 later.
    epoch = 2 + (10**11 - 175) // 50 + 1 + (10**12 - 10**11 - 5) // 10
    step = loader.step(10**12)
    assert (step.epoch, step.ids.tolist()) == (epoch, list(range(500, 600)))
    loader.set_epoch(epoch)
    assert next(loader.steps()).number == 10**12 - 5


def test_a_mix_is_cut_from_the_same_sequence_and_can_change_its_weights():
    def mix(weight):
        return sr.Mix({"a": range(50), "b": range(7)}, weights={"a": weight, "b": 1})

    def samples(sizes, cut, until):
        options = {"global_batch_size": sizes, "shuffle": True, "on_change": "extend"}
        head, state = play(mix(3), cut, **options)
        middle, state = play(mix(0.5), cut + 1, state=state, ranks=2, **options)
        tail, _ = play(mix(0.5), until, state=state, **options)
        return [(row.source, row.id) for row in head + middle + tail]

    assert samples(SIZES, 5, 9) == samples(1, 28, 54)


def test_skipped_steps_keep_their_samples_out():
    rows, _ = play(range(30), 12, global_batch_size=SIZES, skip_steps=range(2, 5))
    expected = plain_loop(lambda _: list(range(30)), SIZES, 12)
    assert placed(rows) == [row for row in expected if row[0] not in range(2, 5)]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_rows_and_sizes_may_be_added_at_once_and_the_epoch_holds_each_sample_once(shuffle):
    head, state = play(range(30), 2, global_batch_size=4, shuffle=shuffle)
    options = {"global_batch_size": SIZES, "shuffle": shuffle}
    middle, state = play(range(50), 5, state=state, on_change="extend", **options)
    tail, _ = play(range(50), 12, state=state, **options)
    rows = head + middle + tail
    assert sorted(row.id for row in rows if row.epoch == 0) == list(range(50))
    expected = plain_loop(lambda _: list(range(50)), SIZES, 12)
    assert [row[:2] for row in rows] == [row[:2] for row in expected]


@pytest.mark.parametrize(
    ("length", "before", "after"), [(13, 4, {0: 4, 2: 6}), (11, {0: 4, 2: 2}, {0: 4})]
)
def test_a_larger_size_may_drop_the_rest_of_a_streams_epoch(length, before, after):
    stream = sr.Stream(lambda: range(length))
    options = {"last_batch": "drop", "on_change": "extend"}
    head, state = play(stream, 2, global_batch_size=before, **options)
    options |= {"global_batch_size": after}
    assert head + play(stream, 6, state=state, **options)[0] == play(stream, 6, **options)[0]


@pytest.mark.parametrize(
    ("before", "after", "cut", "on_change", "message"),
    [
        (4, SIZES, 3, "raise", r"was 4 and is \{0: 4, 3: 8, 7: 5\}.*'extend'"),
        (SIZES, {0: 4, 3: 8}, 5, "raise", r"was \{0: 4, 3: 8, 7: 5\} and is \{0: 4, 3: 8\}"),
        (4, SIZES, 4, "extend", r"was 4 and is .*differ at step 3 already.*'next_epoch'"),
        (SIZES, 8, 5, "extend", r"was \{0: 4, 3: 8, 7: 5\} and is 8"),
        (4, 8, 2, "extend", "was 4 and is 8"),
        (4, 8, 0, "extend", "was 4 and is 8"),
    ],
)
def test_other_sizes_are_refused_by_name(before, after, cut, on_change, message):
    _, state = play(range(30), cut, global_batch_size=before)
    with pytest.raises(sr.ResumeError, match="global_batch_size " + message):
        play(range(30), 9, state=state, on_change=on_change, global_batch_size=after)


def test_the_next_epoch_takes_any_sizes_and_resumes_again():
    _, state = play(range(30), 2, global_batch_size=9)
    head, state = play(range(30), 4, state=state, on_change="next_epoch", global_batch_size=SIZES)
    tail, _ = play(range(30), 10, state=state, global_batch_size=SIZES)
    expected = plain_loop(lambda _: list(range(30)), {0: 4, 1: 8, 5: 5}, 8)
    assert placed(head + tail) == [(step + 2, epoch + 1, i) for step, epoch, i in expected]


def test_there_is_no_len_but_whatever_only_asks_for_one_works():
    loader = sr.Loader(range(30), global_batch_size=SIZES)
    for each in (loader, sr.Loader(range(30), global_batch_size={0: 4})):
        with pytest.raises(TypeError, match=r"global_batch_size.*no len\(\).*steps\(until"):
            len(each)
    assert loader
    assert [len(batch) for batch in list(loader)] == [4, 4, 4, 8, 8, 2]
    assert [len(batch) for batch in tqdm(loader, file=io.StringIO())] == [8, 5, 5, 5, 5, 2]


def test_a_dict_of_one_size_has_that_integers_state_and_the_order_of_keys_does_not_matter():
    def state(sizes):
        return play(range(30), 5, global_batch_size=sizes)[1]

    assert state({0: 4, 2: 4}) == state(4)
    assert state({7: 5, 0: 4, 5: 8, 3: 8}) == state(SIZES)


def test_an_ordinary_loop_is_refused_at_once_if_a_step_to_come_leaves_a_rank_empty():
    def loader(length, sizes):
        return sr.Loader(range(length), global_batch_size=sizes, world=sr.World(0, 3))

    with pytest.raises(ValueError, match="A global batch, at step 50, has 2 rows"):
        iter(loader(24, {0: 4, 50: 2}))
    with pytest.raises(ValueError, match="last batch, at step 13, has 1 rows"):
        iter(loader(25, {0: 5, 6: 4, 11: 12}))
    past = loader(24, {0: 2, 12: 6})
    past.set_epoch(1)
    assert len(list(past)) == 4


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ({}, {}, ValueError, "no size for step 0"),
        ({1: 4}, {}, ValueError, "no size for step 0"),
        ({0: 4, -1: 2}, {}, ValueError, "step=-1 is too small"),
        ({"0": 4}, {}, TypeError, "step='0' is not an integer"),
        ({0: 4, 1.5: 2}, {}, TypeError, r"step=1\.5 is not an integer"),
        ({0: 4, 5: 0}, {}, ValueError, r"\[5\]=0 is too small"),
        ({0: 4, 5: True}, {}, TypeError, r"\[5\]=True is not an integer"),
        ({0: 4, 5: 2**63}, {}, ValueError, "is too large"),
        ({0: 4, 5: 31}, {"last_batch": "drop"}, ValueError, "=31"),
        ({0: 4, 5: 2}, {"micro_batch_size": 3}, ValueError, "=2"),
    ],
)
def test_a_bad_dict_is_refused(sizes, options, error, message):
    with pytest.raises(error, match=f"global_batch_size.*{message}"):
        sr.Loader(range(30), global_batch_size=sizes, **options)
