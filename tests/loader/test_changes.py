"""Resuming on data that has changed, and leaving out steps."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr

from playing import play, seeded, values

shuffles = st.sampled_from([False, True, "blocks"])
SHUFFLED = {"global_batch_size": 10, "shuffle": True}


def write(folder, name, ids, kind="int64"):
    table = pa.table({"x": pa.array(ids).cast(kind)})
    pq.write_table(table, folder / f"{name}.parquet", row_group_size=16)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_appended_files_are_refused_by_default_and_else_seen_once(tmp_path, shuffle):
    options = {"global_batch_size": 10, "shuffle": shuffle}
    write(tmp_path, "a", range(100))
    head, state = play(sr.read(tmp_path), 4, ranks=2, **options)
    write(tmp_path, "b", range(100, 150))
    with pytest.raises(sr.ResumeError, match=r"had 100 samples and has 150.*on_change='extend'"):
        play(sr.read(tmp_path), None, state=state, **options)
    tail, state = play(sr.read(tmp_path), None, ranks=3, state=state, on_change="extend", **options)
    assert sorted(row.value["x"] for row in head + tail) == list(range(150))
    assert (tail[0].step, tail[-1].step) == (4, 14)
    following, _ = play(sr.read(tmp_path), None, state=state, **options)
    assert sorted(row.value["x"] for row in following) == list(range(150))
    assert {row.epoch for row in following} == {1}


def test_appended_rows_are_shuffled_in_with_the_unseen_ones():
    _, state = play(range(100), 4, **SHUFFLED)
    rows, _ = play(range(160), 8, state=state, on_change="extend", **SHUFFLED)
    assert 10 < sum(row.id >= 100 for row in rows) < 30


@seeded(60)
@given(st.data(), shuffles, st.integers(1, 9), st.sampled_from(["keep", "pad"]))
def test_any_series_of_changes_repeats_and_loses_nothing(data, shuffle, size, last_batch):
    """Each stretch also runs in two parts, to show that the changed state itself resumes."""
    options = {"global_batch_size": size, "shuffle": shuffle, "last_batch": last_batch}
    length, step, state, rows, lengths = data.draw(st.integers(1, 30)), 0, None, [], {}
    for _ in range(data.draw(st.integers(1, 5))):
        middle, stop = sorted(step + data.draw(st.integers(0, 6)) for _ in range(2))
        changed = {"state": state, "on_change": "extend", **options}
        whole, state = play(range(length), stop, **changed)
        head, between = play(range(length), middle, ranks=2, **changed)
        assert (whole[len(head) :], state) == play(
            range(length), stop, ranks=3, state=between, **options
        )
        lengths |= {row.epoch: length for row in whole}
        rows, step = rows + whole, stop
        length += data.draw(st.integers(0, 20))
    for epoch, length in lengths.items():
        seen = [row.value for row in rows if row.epoch == epoch]
        assert len(set(seen)) == len(seen)
        assert epoch == state["epoch"] or sorted(seen) == list(range(length))


def test_growth_is_seen_through_map_filter_split_and_concat(tmp_path):
    def build(*extra):
        kept = sr.read(tmp_path).filter(lambda row: row["x"] % 3 > 0)
        side = kept.split({"train": 0.7, "test": 0.3}, key="x")["train"].map(lambda row: row["x"])
        return sr.concat([[-1, -2], side, *extra])

    write(tmp_path, "a", range(100))
    head, state = play(build(), 2, **SHUFFLED)
    write(tmp_path, "b", range(100, 150))
    tail, _ = play(build([-3]), None, state=state, on_change="extend", **SHUFFLED)
    assert sorted(values(head + tail)) == sorted(build([-3]))


def test_extending_refuses_what_it_cannot_honour(tmp_path):
    def refusal(before, after, **changes):
        _, state = play(before(), 1, **SHUFFLED)
        with pytest.raises(sr.ResumeError, match="next_epoch") as caught:
            play(after(), 2, state=state, on_change="extend", **SHUFFLED | changes)
        return str(caught.value)

    def after_writing(*arguments):
        return lambda: write(tmp_path, *arguments) or sr.read(tmp_path)

    def packed(count):
        return lambda: sr.Dataset([[1, 2, 3]] * count).pack(length=4)

    assert "not just grown" in refusal(lambda: range(30), lambda: range(20))
    assert "seed was 0" in refusal(lambda: range(30), lambda: range(40), seed=1)
    assert "repacked" in refusal(packed(30), packed(40))
    assert "sorts before" in refusal(after_writing("b", range(30)), after_writing("a", range(9)))
    whole = sr.read(tmp_path)
    (tmp_path / "more").mkdir()
    write(tmp_path / "more", "c", range(5), "float64")
    floats = sr.concat([whole, sr.read(tmp_path / "more")])
    assert "column's type" in refusal(lambda: whole, lambda: floats)


def test_next_epoch_takes_any_change_and_keeps_counting_steps():
    _, state = play(range(100), 4, **SHUFFLED)
    options = {"global_batch_size": 7, "shuffle": True, "seed": 5}
    rows, state = play(range(20), 8, ranks=2, state=state, on_change="next_epoch", **options)
    assert [(row.step, row.epoch) for row in rows[::7]] == [(4, 1), (5, 1), (6, 1), (7, 2)]
    assert sorted(values(rows[:20])) == list(range(20))
    # Without a change it abandons nothing, so a script can always pass it.
    rest, state = play(range(20), None, state=state, on_change="next_epoch", **options)
    assert sorted(values(rows[20:] + rest)) == list(range(20))
    # Between rounds there is nothing to abandon either.
    rows, _ = play(range(5), None, state=state, on_change="next_epoch", **options)
    assert {(row.step, row.epoch) for row in rows} == {(10, 3)}


def test_steps_from_before_a_change_are_refused():
    loader = sr.Loader(range(20), **SHUFFLED)
    loader.load_state_dict(play(range(100), 14, **SHUFFLED)[1], on_change="next_epoch")
    for call in (lambda: loader.step(13), lambda: loader.set_epoch(1)):
        with pytest.raises(ValueError, match="only from step 14"):
            call()
    loader.set_epoch(4)
    assert next(loader.steps()).number == 18


@seeded(40)
@given(st.data(), shuffles)
def test_a_mix_takes_new_weights_sources_and_rows_and_repeats_nothing(data, shuffle):
    options = {"global_batch_size": 6, "shuffle": shuffle}
    lengths = {name: data.draw(st.integers(1, 12)) for name in "abc"}
    step, state, unseen, known = 0, None, {name: set() for name in "abc"}, dict(lengths)
    for _ in range(data.draw(st.integers(1, 6))):
        weights = data.draw(st.dictionaries(st.sampled_from("abc"), st.integers(1, 4), min_size=1))
        mix = sr.Mix({name: range(lengths[name]) for name in weights}, weights=weights)
        for name in weights:
            unseen[name] |= set(range(known[name], lengths[name])) if unseen[name] else set()
            known[name] = lengths[name]
        middle, stop = sorted(step + data.draw(st.integers(0, 4)) for _ in range(2))
        changed = {"state": state, "on_change": "extend", **options}
        rows, state = play(mix, stop, **changed)
        head, between = play(mix, middle, ranks=2, **changed)
        assert (rows[len(head) :], state) == play(mix, stop, ranks=4, state=between, **options)
        for row in rows:
            unseen[row.source] = unseen[row.source] or set(range(lengths[row.source]))
            unseen[row.source].remove(row.value)
        for name, weight in weights.items():
            assert abs(len(values(rows, name)) - len(rows) * weight / sum(weights.values())) <= 2
        step = stop
        lengths[data.draw(st.sampled_from("abc"))] += data.draw(st.integers(0, 9))


def test_a_changed_mix_is_refused_by_name_or_starts_its_next_epochs():
    before = sr.Mix({"a": range(50), "b": range(50)}, weights={"a": 1, "b": 1})
    after = sr.Mix({"a": range(10), "c": range(10)}, weights={"a": 1, "c": 1})
    _, state = play(before, 3, **SHUFFLED)
    with pytest.raises(sr.ResumeError, match=r"'c' is new.*'b' is gone.*'a' had 50 samples"):
        play(after, 5, state=state, **SHUFFLED)
    with pytest.raises(sr.ResumeError, match="'a' had 50 samples and has 10"):
        play(after, 5, state=state, on_change="extend", **SHUFFLED)
    rows, _ = play(after, 5, state=state, on_change="next_epoch", **SHUFFLED)
    assert sorted(values(rows, "a")) == sorted(values(rows, "c")) == list(range(10))


def test_the_state_does_not_grow_with_the_changes_of_past_epochs():
    state = None
    for number in range(1, 40):
        _, state = play(range(20 + number), 2 * number, state=state, on_change="extend", **SHUFFLED)
    assert len(json.dumps(state)) < 600


def source(kind):
    if kind == "mix":
        return sr.Mix({"a": range(25), "b": range(50, 60)}, weights={"a": 2, "b": 1})
    return sr.Stream(range(25)) if kind == "stream" else np.arange(25)


@seeded(60)
@given(
    st.sampled_from(["data set", "mix", "stream"]),
    st.lists(st.builds(range, st.integers(0, 12), st.integers(12, 15) | st.just(12)), max_size=1),
    st.lists(st.integers(0, 15).map(lambda start: range(start, start + 2)), max_size=2),
    st.integers(0, 16),
)
def test_skipping_leaves_every_other_step_as_it_was(kind, long, short, stop):
    options = {"global_batch_size": 5, "shuffle": kind != "stream"}
    whole, _ = play(source(kind), 16, **options)
    kept = [row for row in whole if not any(row.step in each for each in long + short)]
    options["skip_steps"] = long + short
    head, state = play(source(kind), stop, ranks=2, **options)
    assert head + play(source(kind), 16, ranks=3, state=state, **options)[0] == kept
    if kind != "mix":
        loader = sr.Loader(source(kind), **options)
        for epoch in range(3):
            seen = [value for batch in loader for value in batch.tolist()]
            assert seen == [row.value for row in kept if row.epoch == epoch]


def test_skips_can_be_added_ahead_of_a_state_but_not_behind_it():
    _, state = play(range(100), 5, **SHUFFLED)
    loader = sr.Loader(range(100), skip_steps=range(5, 8), **SHUFFLED)
    loader.load_state_dict(state)
    assert [step.number for step in islice(loader.steps(), 2)] == [8, 9]
    assert loader.step(6).ids.tolist() == sr.Loader(range(100), **SHUFFLED).step(6).ids.tolist()
    with pytest.raises(sr.ResumeError, match="go back to step 3 or earlier"):
        play(range(100), 9, state=state, skip_steps=range(3, 8), **SHUFFLED)
    with pytest.raises(sr.ResumeError, match=r"has skipped \[range\(5, 8\)\]"):
        play(range(100), 20, state=loader.state_dict(), **SHUFFLED)


@pytest.mark.parametrize("given", [5, (3, 8), range(0, 9, 2), range(-1, 4), range(8, 3), "3-8"])
def test_bad_skips_are_refused(given):
    with pytest.raises((TypeError, ValueError), match=r"Pass range\(first, stop\)"):
        sr.Loader(range(9), global_batch_size=1, skip_steps=given)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_growth_that_a_filter_leaves_out_changes_no_step(tmp_path, shuffle, is_mixed):
    def data():
        kept = sr.read(tmp_path).filter(lambda row: row["x"] < 100 and row["x"] % 7 < 5)
        return sr.Mix({"a": kept}, weights={"a": 1}) if is_mixed else kept

    options = {"global_batch_size": 10, "shuffle": shuffle}
    write(tmp_path, "a", range(60))
    _, state = play(data(), 2, **options)
    write(tmp_path, "b", range(60, 100))
    options["on_change"] = "extend"
    _, state = play(data(), 3, state=state, **options)
    expected, _ = play(data(), 12, state=state, **options)
    write(tmp_path, "c", range(100, 150))
    head, state = play(data(), 4, state=state, **options)
    assert head + play(data(), 12, ranks=3, state=state, **options)[0] == expected


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("nothing", [lambda d: d.filter(callable), lambda d: d.select([])])
def test_a_round_of_a_closed_loop_may_add_nothing(shuffle, nothing):
    options = {"global_batch_size": 10, "shuffle": shuffle, "on_change": "extend"}
    rounds = [range(50), nothing(sr.Dataset(range(9))), range(50, 70)]
    first, state = play(sr.concat(rounds[:1]), 1, **options)
    second, state = play(sr.concat(rounds[:2]), 2, state=state, **options)
    third, _ = play(sr.concat(rounds), None, state=state, **options)
    assert sorted(values(first + second + third)) == list(range(70))


def test_a_cached_stream_that_has_grown_is_extended():
    head, state = play(sr.Stream(range(30)).cache(), 2, **SHUFFLED)
    tail, _ = play(sr.Stream(range(45)).cache(), None, state=state, on_change="extend", **SHUFFLED)
    assert sorted(values(head + tail)) == list(range(45))


def test_skipped_steps_do_not_hide_earlier_epochs_from_a_resumed_loader():
    first, resumed = (sr.Loader(range(20), skip_steps=range(1, 2), **SHUFFLED) for _ in range(2))
    list(first.steps(until=5))
    resumed.load_state_dict(first.state_dict())
    assert resumed.step(0).ids.tolist() == first.step(0).ids.tolist()
