"""`weights=`: draws against a reference in Python's integers, and a new augmentation for each."""

import bisect
import hashlib
import itertools
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr

from playing import play

WEIGHTS = [0, 5, 1, 0.25, 0, 2, 2, 9, 0.5, 3, 0]


def mixed(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def draws(weights, seed, epoch):
    most = max(weights)
    ends = list(itertools.accumulate(max(round(w / most * 2**40), w > 0) for w in weights))
    key = hashlib.shake_128(f"draw:{seed}:{epoch}".encode()).digest(16)
    first, second = int.from_bytes(key[:8], "little"), int.from_bytes(key[8:], "little")
    words = (mixed(mixed(position + first) ^ second) for position in range(len(weights)))
    return [bisect.bisect_right(ends, word * ends[-1] >> 64) for word in words]


def ids_of(weights, **options):
    loader = sr.Loader(range(len(weights)), weights=weights, global_batch_size=64, **options)
    return [i for step in loader.steps() for i in step.ids.tolist()]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("ranks", "micro", "last"), [(1, None, "keep"), (3, 1, "pad")])
def test_each_epoch_is_the_references_draws_through_a_resize(shuffle, ranks, micro, last):
    options = {"weights": WEIGHTS, "global_batch_size": 4, "shuffle": shuffle, "seed": 7}
    options |= {"micro_batch_size": micro, "last_batch": last}
    head, state = play(range(11), 4, ranks=ranks, **options)
    tail, _ = play(range(11), 9, ranks=2, state=state, **options)
    assert [row.value for row in head + tail] == [i for e in range(3) for i in draws(WEIGHTS, 7, e)]


def test_a_far_step_of_many_uneven_weights_is_the_references():
    weights = (np.random.default_rng(0).random(3000) ** 20).tolist()
    loader = sr.Loader(range(3000), weights=weights, global_batch_size=1000)
    assert loader.step(3 * 10**12 + 1).ids.tolist() == draws(weights, 0, 10**12)[1000:2000]


def test_samples_come_in_proportion_and_those_of_weight_zero_never():
    weights = np.tile([0, 1, 2, 0, 7], 20_000)
    ids = np.array(ids_of(weights))
    counts, expected = np.bincount(ids % 5), np.array([0, 1, 2, 0, 7]) * 10_000
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()
    assert (np.abs(np.bincount(ids // 10_000) - 10_000) < 400).all()


def test_the_scale_of_the_weights_does_not_matter_and_a_tiny_one_is_not_zero():
    def state(weights):
        return sr.Loader(range(3), weights=weights, global_batch_size=1).state_dict()

    for scale in (5e-324, 0.1, 10, 5e307):
        assert state([scale, 0, 3 * scale]) == state([1, 0, 3])
    assert state([1e300, 1e-300, 1]) != state([1e300, 0, 1])


def test_any_kind_of_array_gives_the_same_draws_and_is_copied():
    torch = pytest.importorskip("torch")
    weights = np.array([3.0, 0, 1, 8] * 9)
    expected = draws(weights.tolist(), 0, 0)
    kinds = [weights.tolist(), weights.astype(">u2"), np.repeat(weights, 2)[::2], pa.array(weights)]
    kinds += [pa.chunked_array([weights[:5], weights[5:]]), torch.tensor(weights).long()]
    kinds += [torch.tensor(weights, dtype=torch.bfloat16, requires_grad=True)]
    assert [ids_of(each) for each in kinds] == [expected] * len(kinds)
    assert ids_of(weights > 0) == draws([1, 0, 1, 1] * 9, 0, 0)
    loader = sr.Loader(range(36), weights=weights, global_batch_size=36)
    assert weights.tolist() == [3, 0, 1, 8] * 9
    weights[:] = 1
    assert loader.step(0).ids.tolist() == expected


def augmented(x):
    return np.array([x, random.getrandbits(32), np.random.randint(2**31), sr.rng().integers(2**31)])


class Noisy:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return np.array([index, sr.rng().integers(2**31)])


def augmented_data():
    plain = sr.Dataset(range(11))
    halves = [sr.Dataset(range(4)).map(augmented), sr.Dataset(range(4, 11)).map(augmented)]
    return {
        "map": plain.map(augmented),
        "getitem": Noisy(),
        "nested": sr.concat(halves).map_batches(lambda batch: batch).map(lambda row: row),
    }


@pytest.mark.parametrize(
    ("kind", "workers"), [("map", 0), ("map", 1), ("getitem", 0), ("nested", 0)]
)
def test_random_numbers_are_keyed_by_the_position_in_the_epoch(kind, workers):
    data, options = augmented_data()[kind], {"global_batch_size": 4, "micro_batch_size": 2}
    in_order, _ = play(data, 30, **options)
    rows, _ = play(data, 30, ranks=2 - workers, weights=WEIGHTS, workers=workers, **options)
    assert [row.value[0] for row in rows] == [row.id for row in rows]
    assert [row.value[1:] for row in rows] == [row.value[1:] for row in in_order]
    assert len({row.value[1] for row in rows}) == len(rows)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "npy", "cache", "list"])
def test_a_sample_drawn_twice_into_a_batch_may_be_edited_in_place(tmp_path, kind):
    def edit(row):
        (row["x"] if isinstance(row, dict) else row)[0] += 1
        return row["x"][0] if isinstance(row, dict) else row[0]

    rows, path = [{"x": [i, i]} for i in range(4)], tmp_path / f"a.{kind}"
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "npy":
        np.save(path, [row["x"] for row in rows])
    data = sr.read(path) if path.exists() else sr.Dataset(rows)
    data = data.cache() if kind == "cache" else data
    loader = sr.Loader(data.map(edit), weights=[0, 0, 1, 0], global_batch_size=4)
    assert [step.batch.tolist() for step in loader.steps(2)] == [[3] * 4] * 2


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_skipping_a_damaged_row_leaves_the_others_their_random_numbers(tmp_path, last_batch):
    def rows(name, bad):
        lines = ['{"id": oops' if i == bad else json.dumps({"id": i}) for i in range(40)]
        (tmp_path / name).write_text("\n".join(lines))
        data = sr.read(tmp_path / name).map(lambda row: augmented(row["id"]))
        options = {"global_batch_size": 8, "micro_batch_size": 4, "last_batch": last_batch}
        options |= {"weights": np.arange(40), "lengths": np.arange(40) % 7, "on_error": "skip"}
        return play(data, 5, max_skipped_share=0.5, **options)[0]

    clean = rows("clean.jsonl", None)
    bad = clean[5].id
    assert rows("bad.jsonl", bad) == [row for row in clean if row.id != bad]


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_no_sample_of_weight_zero_stands_in_for_a_damaged_row(tmp_path, last_batch):
    path, weights = tmp_path / "a.jsonl", np.arange(27) % 3 == 0
    path.write_text("\n".join('{"id": oops' if i == 6 else f'{{"id": {i}}}' for i in range(27)))
    data = sr.read(path).map(lambda row: 1 // (row["id"] % 3 == 0) * row["id"])
    options = {"weights": weights, "global_batch_size": 4, "micro_batch_size": 1}
    options |= {"last_batch": last_batch, "on_error": "skip", "max_skipped_share": 1}

    def rows(world):
        micro_batches = (
            m for s in sr.Loader(data, world=world, **options).steps() for m in s.micro_batches
        )
        return {m.seed: m.batch.tolist() for m in micro_batches}

    damaged, whole = draws(weights.tolist(), 0, 0).count(6), rows(sr.World(0, 1))
    assert damaged
    assert len(whole) == (28 if last_batch == "pad" else 27 - damaged)
    assert rows(sr.World(0, 2)) | rows(sr.World(1, 2)) == whole


def test_an_error_names_the_sample_and_not_its_position():
    data = sr.Dataset(range(9)).map(lambda x: 1 // (x - 7))
    with pytest.raises(sr.SampleError, match="sample 7") as caught:
        sr.Loader(data, weights=np.arange(9) == 7, global_batch_size=3).step(0)
    assert caught.value.ids == (7,)


def test_other_weights_are_refused_by_name_unless_the_run_is_extended():
    options, longer = {"global_batch_size": 4, "seed": 7}, [1] * 14
    _, state = play(range(11), 4, weights=WEIGHTS, **options)
    with pytest.raises(sr.ResumeError, match=r"weights= has other values.*'extend'"):
        play(range(11), 5, state=state, weights=longer[:11], **options)
    options |= {"on_change": "extend"}
    rows, later = play(range(14), 5, state=state, weights=longer, **options)
    rows += play(range(14), 11, state=later, weights=longer, **options)[0]
    assert [row.id for row in rows] == draws(longer, 7, 1)[4:] + draws(longer, 7, 2)


def test_weights_come_or_go_only_with_the_next_epoch():
    _, drawn = play(range(11), 1, weights=WEIGHTS, global_batch_size=4)
    _, once = play(range(11), 1, global_batch_size=4)
    for state, weights, expected in (drawn, None, range(11)), (once, WEIGHTS, draws(WEIGHTS, 0, 1)):
        options = {"state": state, "weights": weights, "global_batch_size": 4}
        with pytest.raises(sr.ResumeError, match=r"weights= (is new|was passed).*'next_epoch'"):
            play(range(11), 4, on_change="extend", **options)
        rows, _ = play(range(11), 4, on_change="next_epoch", **options)
        assert [row.id for row in rows] == list(expected)


@pytest.mark.parametrize("option", ["weights", "lengths"])
@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([1, -2, 1], ValueError, r"\[1\] is -2\. "),
        ([1, 1, np.nan], ValueError, r"\[2\] is nan"),
        ([np.inf, 1, 1], ValueError, r"\[0\] is inf"),
        (pa.array([1, None, 1]), ValueError, r"\[1\] is nan.*missing"),
        ([1, 1], ValueError, " has 2 numbers, but there are 3 samples"),
        ([], ValueError, " has 0 numbers"),
        (np.ones((3, 1)), ValueError, r" has the shape \(3, 1\)"),
        (["1", "2", "3"], TypeError, ".* is not an array of numbers"),
        ([[1], [1, 2], 3], TypeError, ".* is not an array of numbers"),
        ({0: 1, 1: 1, 2: 1}, TypeError, ".* is not an array of numbers"),
        ([1j, 1, 1], TypeError, ".* is not an array of numbers"),
        (3, TypeError, "=3 is not an array of numbers"),
    ],
)
def test_a_bad_array_is_refused(option, given, error, message):
    with pytest.raises(error, match=option + message):
        sr.Loader(range(3), global_batch_size=2, **{option: given})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (range(3), {"weights": [0, 0, 0]}, "All the weights are 0"),
        (range(3), {"weights": [1, 2, 3], "shuffle": "blocks"}, "weights=.*'blocks'"),
        (range(3), {"lengths": [1, 2, 3], "shuffle": "blocks"}, "lengths=.*'blocks'"),
        (sr.Stream(lambda: range(3)), {"weights": [1, 2, 3]}, "weights=.*Stream"),
        (sr.Stream(lambda: range(3)), {"lengths": [1, 2, 3]}, "lengths=.*Stream"),
        (sr.Mix({"a": range(3)}, weights={"a": 1}), {"weights": [1, 2, 3]}, "weights=.*Mix"),
        (sr.Mix({"a": range(3)}, weights={"a": 1}), {"lengths": [1, 2, 3]}, "lengths=.*Mix.*'a'"),
        (sr.Mix({"a": range(3)}, weights={"a": 1}), {"lengths": {"a": [1]}}, r"\['a'\] has 1"),
    ],
)
def test_data_that_cannot_take_the_option_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        sr.Loader(data, global_batch_size=2, **options)
