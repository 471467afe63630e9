import json
import math
import random
from fractions import Fraction
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr

from playing import play, seeded, values

weights = st.integers(1, 50) | st.floats(0.01, 100)
shuffles = st.sampled_from([False, True, "blocks"])


def mix_of(lengths, weights):
    names = "abcdefgh"[: len(lengths)]
    sources = {name: range(1000 * i, 1000 * i + lengths[i]) for i, name in enumerate(names)}
    return sr.Mix(sources, weights=dict(zip(names, weights, strict=False))), sources


@seeded(40)
@given(st.lists(weights, min_size=1, max_size=8), st.sampled_from([0, 7, 10**12]))
def test_any_stretch_follows_the_weights(given_weights, number):
    mix, sources = mix_of([5] * len(given_weights), given_weights)
    names = np.array(sr.Loader(mix, global_batch_size=600).step(number).sources)
    for name, weight in zip(sources, given_weights, strict=True):
        share = float(Fraction(weight) / sum(map(Fraction, given_weights)))
        ahead = np.cumsum([0, *((names == name) - share)])
        assert ahead.max() - ahead.min() <= math.ceil(math.log2(len(sources))) + 1e-6


@seeded(40)
@given(st.data(), st.lists(st.integers(1, 20), min_size=1, max_size=4), shuffles)
def test_each_source_runs_through_its_own_epochs_on_any_topology(data, lengths, shuffle):
    mix, sources = mix_of(lengths, [data.draw(st.integers(1, 5)) for _ in lengths])
    options = {"global_batch_size": 12, "shuffle": shuffle, "seed": 3}
    whole, _ = play(mix, 12, **options)
    stop, ranks = data.draw(st.integers(0, 12)), data.draw(st.integers(1, 5))
    head, state = play(mix, stop, ranks=ranks, **options)
    assert head + play(mix, 12, ranks=3, micro_batch_size=5, state=state, **options)[0] == whole
    for name, source in sources.items():
        seen = values(whole, name)
        assert [source[row.id] for row in whole if row.source == name] == seen
        for start in range(0, len(seen) - len(source) + 1, len(source)):
            epoch = seen[start : start + len(source)]
            assert (sorted(epoch) if shuffle else epoch) == list(source)


def test_epochs_and_sources_of_one_length_are_shuffled_differently():
    mix = sr.Mix({"a": range(50), "b": range(50)}, weights={"a": 1, "b": 1})
    rows, _ = play(mix, 2, global_batch_size=100, shuffle=True)
    orders = [values(rows, name)[at : at + 50] for name in "ab" for at in (0, 50)]
    assert len(set(map(tuple, orders))) == 4


def noisy(length):
    return sr.Dataset(range(length)).map(
        lambda x: np.array([x, random.random(), sr.rng().random()])
    )


def test_a_sources_order_and_random_numbers_ignore_the_rest_of_the_mix():
    one = sr.Mix({"a": noisy(7), "b": noisy(7)}, weights={"a": 1, "b": 1})
    other = sr.Mix({"0": noisy(3), "a": noisy(7)}, weights={"a": 5, "0": 2})
    rows, _ = play(one, 5, global_batch_size=8, shuffle=True)
    other_rows, _ = play(other, 7, ranks=2, global_batch_size=5, shuffle=True, workers=1)
    assert values(rows, "a") == values(other_rows, "a")[:20]
    assert len({number for row in rows for number in row.value[1:]}) == 2 * len(rows)


def test_the_spelling_of_the_weights_does_not_matter():
    sources = {"a": range(5), "b": range(10, 13)}
    first = sr.Mix(sources, weights={"a": 3, "b": 1})
    second = sr.Mix({"c": [], **sources}, weights={"b": 0.1, "c": 0, "a": 0.3})
    head, state = play(first, 2, global_batch_size=5)
    tail, _ = play(second, 6, global_batch_size=5, state=state)
    assert head + tail == play(first, 6, global_batch_size=5)[0]


def test_any_step_is_reached_without_reading_the_others():
    reads = []
    data = sr.Dataset(range(10**12)).map(lambda x: reads.append(x) or x)
    mix = sr.Mix({"a": data, "b": range(4)}, weights={"a": 3, "b": 1})
    step = sr.Loader(mix, global_batch_size=8).step(10**10)
    assert reads == list(range(6 * 10**10, 6 * 10**10 + 6))
    assert [micro.sources for micro in step.micro_batches] == [step.sources]


def tables(folder):
    for name, rows in (("a", 300), ("b", 70)):
        ids = np.arange(rows) + 1000 * (name == "b")
        table = pa.table({"id": ids, "text": list(map(str, ids)), "x": ids / 2})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=32)
    return [sr.read(folder / f"{name}.parquet") for name in "ab"]


def token_files(folder):
    for number, name in enumerate(["a1", "a2", "b1"]):
        np.arange(500 * number, 500 * number + 403, dtype="<u2").tofile(folder / f"{name}.bin")
    return [sr.tokens(folder / f"{name}?.bin", length=8) for name in "ab"]


def arrays(_):
    return [np.arange(60.0).reshape(-1, 2, 3), -np.arange(600.0).reshape(-1, 2, 3)[::3]]


def packed_rows(_):
    documents = sr.Dataset([np.arange(n, 2 * n, dtype="u2") for n in range(30)])
    return [documents.pack(length=16), documents.cache().pack(length=16, split_documents=False)]


@pytest.mark.parametrize("make", [tables, token_files, arrays, packed_rows])
@pytest.mark.parametrize("shuffle", [True, pytest.param("blocks", marks=pytest.mark.slow)])
def test_the_plain_loop_gives_the_samples_that_steps_name(tmp_path, make, shuffle):
    a, b = make(tmp_path)
    sources = {"a": sr.Dataset(a).select(range(9, 0, -1)), "b": sr.Dataset(b), "c": sr.Dataset(a)}
    mix = sr.Mix(sources, weights={"a": 3, "b": 2, "c": 0.2})
    options = {"global_batch_size": 14, "shuffle": shuffle, "world": sr.World(1, 2)}
    batches = list(islice(sr.Loader(mix, **options), 40))
    for batch, step in zip(batches, sr.Loader(mix, **options).steps(40), strict=True):
        samples = [sources[name][i] for name, i in zip(step.sources, step.ids, strict=True)]
        expected = next(iter(sr.Loader(samples, global_batch_size=7, world=sr.World(0, 1))))
        np.testing.assert_equal(batch, expected)
        np.testing.assert_equal(step.batch, expected)


def test_damaged_rows_of_a_source_are_skipped_or_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 0}\n{"x": 1}\n{oops\n{"x": 3}\n')
    (tmp_path / "b.jsonl").write_text('{"x": 10}\n')
    mix = sr.Mix({n: sr.read(tmp_path / f"{n}.jsonl") for n in "ab"}, weights={"a": 1, "b": 1})
    with pytest.raises(sr.SampleError, match=r"row 2 .* of .*a\.jsonl"):
        list(islice(sr.Loader(mix, global_batch_size=4), 2))
    step = sr.Loader(mix, global_batch_size=8, on_error="skip", max_skipped_share=1).step(0)
    assert step.batch["x"].tolist() == [0, 10, 1, 10, 10, 3, 10]
    assert (step.ids.tolist(), "".join(step.sources)) == ([0, 0, 1, 0, 0, 3, 0], "ababbab")


def test_a_failing_sample_is_named_with_its_source():
    broken = sr.Dataset(range(5)).map(lambda x: 1 // (x - 3))
    mix = sr.Mix({"good": range(5), "bad": broken}, weights={"good": 1, "bad": 1})
    with pytest.raises(sr.SampleError, match=r"source 'bad'.* sample 3: ZeroDivisionError"):
        sr.Loader(mix, global_batch_size=10).step(4)


def test_a_mix_has_no_length_and_no_epochs():
    loader = sr.Loader(mix_of([3, 4], [1, 1])[0], global_batch_size=4)
    with pytest.raises(TypeError, match="endless"):
        len(loader)
    with pytest.raises(ValueError, match="no meaning for a Mix"):
        loader.set_epoch(1)
    assert [step.epoch for step in islice(loader.steps(), 9)] == [0] * 9
    assert len(json.dumps(loader.state_dict())) < 1000


@pytest.mark.parametrize(
    ("sources", "weights", "expected"),
    [
        ({}, {}, "no sources"),
        ([range(3)], [1], "by name"),
        ({"a": range(3)}, [1], "not a dict"),
        ({"a": range(3), "b": range(3)}, {"a": 1}, "'b' has no weight"),
        ({"a": range(3)}, {"a": 1, "c": 1}, "'c' has a weight but"),
        ({"a": range(3)}, {"a": -1}, "'a' is -1"),
        ({"a": range(3)}, {"a": math.nan}, "'a' is nan"),
        ({"a": range(3)}, {"a": math.inf}, "'a' is inf"),
        ({"a": range(3)}, {"a": "1"}, "Pass a number"),
        ({"a": range(3)}, {"a": 0}, "All the weights are 0"),
        ({"a": range(3), "b": range(3)}, {"a": 1, "b": 1e-12}, "never be drawn"),
        ({"a": []}, {"a": 1}, "'a' is empty"),
        ({"a": sr.Stream(range(3))}, {"a": 1}, r"\.cache\(\)"),
        ({"a": 5}, {"a": 1}, "'a' cannot be mixed"),
    ],
)
def test_bad_sources_and_weights_are_refused_at_the_call(sources, weights, expected):
    with pytest.raises((TypeError, ValueError), match=expected):
        sr.Mix(sources, weights=weights)


def test_rows_that_cannot_share_a_batch_are_refused_by_the_loader():
    sources = {"a": np.zeros((3, 8), "u2"), "b": np.zeros((3, 8), "u4")}
    with pytest.raises(ValueError, match=r"uint16\[8\] in 'a' and uint32\[8\] in 'b'"):
        sr.Loader(sr.Mix(sources, weights={"a": 1, "b": 1}), global_batch_size=1)
