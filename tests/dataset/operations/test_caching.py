import collections
import dataclasses
import errno
import os
import pickle
import random
import shutil
import signal
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import samerun as sr
from samerun._dataset.operations.caching.cache import cached_stream
from samerun._storage.cache.store import Cache

from harness import run_python, run_ranks

Pair = collections.namedtuple("Pair", "left right")


def exactly(value):
    """Return plain data that is equal only for equal types, shapes, orders and bits."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, exactly(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(each) for each in value]
    return type(value), repr(value)


def batches(data, **options):
    loader = sr.Loader(data, **{"global_batch_size": 7, "shuffle": True, **options})
    return [exactly(step.batch) for step in loader.steps()]


def logged(log, function=lambda x: x):
    def transform(sample):
        with open(log, "a") as file:
            file.write(".")
        return function(sample)

    return transform


def calls(log):
    return len(log.read_text())


COLLATABLE = {
    "numbers": lambda i: (i, i / 3, i % 2 == 0, np.float16(i), np.uint64(i), -0.0, 1j * i),
    "text": lambda i: {"s": "é\ud800" * (i % 3), "b": b"\0" * (i % 4), "none": None},
    "lists": lambda i: ([2**40] * (i > 30) + [i] * (i % 3), [0.5] * (i % 2), [True], [1, 1.0]),
    "arrays": lambda i: (
        np.full((2, 3), i, "f4").T,
        np.array(i),
        np.zeros((0, 2)),
        np.ones((2, 0)),
    ),
    "odd arrays": lambda i: (np.array(["a", str(i)]), np.array([i], ">i4"), np.array([i], "M8[s]")),
    "tensors": lambda i: (torch.tensor(i), torch.full((2, 2), i).bfloat16().T, torch.ones(0)),
    "nulls": lambda i: {"f": None if i % 9 == 0 else i / 2, "i": None if i > 35 else i},
    "nested": lambda i: {"a": {"b": (i, Pair(i, [{"c": i}]))}, "e": {}, "k": {1: i}},
}
OTHERS = {
    "ragged": lambda i: (np.arange(i % 4, dtype="u2"), torch.ones(i % 3 + 1, 2), np.eye(i % 3)),
    "mixed": lambda i: [i, str(i), None, {"a": i}, (i,), 2**70, {i}][i // 3 % 7],
    "key order": lambda i: {"a": 1, "b": 2} if i % 2 else {"b": 2, "a": 1},
}


@pytest.mark.parametrize("name", [*COLLATABLE, *OTHERS])
def test_samples_and_batches_come_back_exactly(name):
    data = sr.Dataset(range(40)).map((COLLATABLE | OTHERS)[name])
    cached = data.cache(workers=0)
    assert exactly(list(cached)) == exactly(list(data))
    assert batches(cached, collate=list) == batches(data, collate=list)
    if name in COLLATABLE:
        assert batches(cached) == batches(data)
        idle = {"global_batch_size": 3, "world": sr.World(rank=0, world_size=4)}
        assert batches(cached, **idle) == batches(data, **idle)


def test_columns_keep_the_batch_types_that_files_and_batch_functions_give(tmp_path):
    table = {
        "small": pa.array(range(40), pa.int8()),
        "float": pa.array([None] * 30 + [0.5] * 10, pa.float32()),
        "nulls": [None, *range(39)],
        "ragged": [[1] * (i // 20) for i in range(40)],
        "fixed": pa.array([[i, i] for i in range(40)], pa.list_(pa.int16(), 2)),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=5)
    files = sr.read(tmp_path / "a.parquet")
    listed = sr.Dataset(range(40)).map_batches(
        lambda b: {"n": b.tolist(), "r": [np.arange(n % 3) for n in b], "a": b * 2}
    )
    for data in (files, files.map(lambda row: {"float": row["float"]}), listed):
        assert exactly(list(data.cache())) == exactly(list(data))
        for shuffle in (False, "blocks"):
            assert batches(data.cache(), shuffle=shuffle) == batches(data, shuffle=shuffle)


def test_workers_store_and_read_the_scripts_own_class_after_the_cache_is_gone(cache_folder):
    @dataclasses.dataclass
    class Point:
        x: int

    data = sr.Dataset(range(20)).map(Point)
    cached = data.cache(workers=1)
    assert list(data.cache()) == list(data)
    shutil.rmtree(cache_folder)
    assert list(sr.Loader(cached, global_batch_size=20, workers=1)) == [list(data)]


def test_no_samples_can_be_cached():
    assert list(sr.Dataset([]).map(str).cache()) == []


def test_a_log_or_a_counter_does_not_defeat_reuse(tmp_path):
    seen = []
    data = sr.Dataset(range(9)).map(logged(tmp_path / "log")).map(lambda x: seen.append(x) or x)
    assert list(data.cache()) == list(data.cache()) == seen == list(range(9))
    assert calls(tmp_path / "log") == 9


@pytest.mark.parametrize("how", ["opened", "native", "listed"])
def test_a_changed_file_is_never_served_stale(tmp_path, how):
    name = os.fsencode(tmp_path / "0")  # as bytes it is not taken for a path
    function = {
        "opened": lambda _: os.read(fd := os.open(name, os.O_RDONLY), 9) + (os.close(fd) or b""),
        "native": lambda _: pa.memory_map(f"{tmp_path}/0").read(),
        "listed": lambda _: max(os.listdir(os.path.dirname(name))),
    }[how]
    for text in "01":
        (tmp_path / "0").write_text(text)
        (tmp_path / text).touch()
        cached = sr.Dataset(range(3)).map(function).cache()
        assert list(cached) == list(cached.map(bytes).cache()) == [text.encode()] * 3


def test_what_cannot_be_identified_is_computed_each_time(cache_folder):
    for word in "ab":
        words = (word for _ in range(9))
        assert list(sr.Dataset([0]).map(lambda _, w=words: next(w)).cache()) == [word]
    assert not list(cache_folder.rglob("*.result*"))


@pytest.mark.parametrize(
    "draw",
    [random.random, np.random.rand, lambda: torch.rand(1), lambda: sr.rng().random()],
)
def test_a_random_number_on_any_sample_is_refused(draw):
    data, before = sr.Dataset(range(50)), random.getstate()
    for drawing in (
        data.map(lambda x: draw() if x == 41 else x),
        data.map_batches(lambda batch: (draw(), batch)[1]),
    ):
        with pytest.raises(ValueError, match=r"drew from .* after cache\(\)"):
            drawing.cache()
    assert random.getstate() == before


SCRIPT = """
import os, sys, samerun as sr
log, marker, WORDS = sys.argv[1], sys.argv[1] + ".killed", {"a", "b", "c", "d"}
def transform(x):
    if x == 150 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), 9)
    with open(log, "a") as file:
        file.write(".")
    return [x] * len(WORDS)
assert list(sr.Dataset(range(200)).map(transform).cache()) == [[x] * 4 for x in range(200)]
"""


def test_ranks_continue_a_killed_call_and_do_the_rest_once(tmp_path, cache_folder):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert run_python(script, log := tmp_path / "log").code == -signal.SIGKILL
    [part] = cache_folder.rglob("*.result*")
    os.truncate(part, part.stat().st_size - 5)  # as if it had died while writing
    assert [result.code for result in run_ranks(2, script, log)] == [0, 0]
    assert 200 < calls(log) <= 216


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_damage_is_an_error_for_readers_and_then_rebuilt(cache_folder, damage):
    data = sr.Dataset(range(99)).map(str)
    cached = data.cache()
    [path] = cache_folder.rglob("*.result")
    stored = path.read_bytes()
    path.write_bytes(stored[:16] + b"9" + stored[17:] if damage == "flip" else stored[:500])
    with pytest.raises(OSError, match="damaged"):
        cached[0]
    assert list(data.cache()) == list(data)


def test_a_full_disk_is_an_error_and_the_next_call_continues(tmp_path, monkeypatch):
    data = sr.Dataset(range(400)).map(logged(log := tmp_path / "log", lambda x: np.full(999, x)))

    def write(fd, view, write=os.write):
        if os.fstat(fd).st_size > 2_000_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, view)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        with pytest.raises(OSError, match="SAMERUN_CACHE_DIR"):
            data.cache(workers=0)
    assert [row[-1] for row in data.cache(workers=0)] == list(range(400))
    assert calls(log) <= 408


def test_eviction_spares_results_in_use_and_clearing_spares_the_work(cache_folder, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "1MB")

    def made(value, size=400_000):
        return sr.Dataset([value]).map(lambda x: np.full(size, x, "u1")).cache()

    kept = made(0)
    [path] = cache_folder.rglob("*.result")
    assert [made(value)[0][0] for value in (1, 2, 3)] == [1, 2, 3]
    assert path.exists()
    assert len(list(cache_folder.rglob("*.result"))) == 2
    with pytest.raises(OSError, match="its limit is 1"):
        made(4, 2_000_000)
    clearing = sr.Dataset(range(30)).map(lambda x: Cache.from_environment().clear() or x)
    assert list(clearing.cache()) == list(range(30))
    assert not path.exists()
    assert not pickle.loads(pickle.dumps(kept))[0].any()


def test_a_state_survives_adding_cache_and_growth_below_it():
    old, new = sr.Dataset(range(20)).map(float), sr.Dataset(range(20, 30)).map(float)
    loader = sr.Loader(old, global_batch_size=5, shuffle=True)
    head = [x for step in loader.steps(until=2) for x in step.batch]
    for data, on_change in (old.cache(), "raise"), (sr.concat([old, new]).cache(), "extend"):
        resumed = sr.Loader(data, global_batch_size=5, shuffle=True)
        resumed.load_state_dict(loader.state_dict(), on_change=on_change)
        assert sorted(head + [x for batch in resumed for x in batch]) == list(data)


def cache_under_one_key(items, functions, workers):
    """Cache a stream whose factory looks the same whatever it yields, as one over a database."""
    stream = types.SimpleNamespace(factory=None, functions=functions, all_items=items.__iter__)
    return sr.Dataset(cached_stream(stream, None, workers))


def test_a_streams_work_is_reused_only_as_far_as_its_items_match(tmp_path):
    functions, done = (logged(log := tmp_path / "log", str),), 0
    same, longer, shorter = list(range(40)), list(range(48)), list(range(20))
    for items, work in (
        (same, 40),
        (same, 0),
        (longer, 8),
        (shorter, 0),
        ([9, *shorter], 21),
        ([], 0),
    ):
        cached = cache_under_one_key(items, functions, workers=0)
        assert list(cached) == list(map(str, items))
        assert calls(log) == (done := done + work)


def test_a_stream_that_failed_is_continued(tmp_path):
    def failing():
        yield from range(20)
        raise ConnectionError

    functions = (logged(log := tmp_path / "log"),)
    with pytest.raises(ConnectionError):
        cache_under_one_key(failing(), functions, workers=0)
    assert list(cache_under_one_key(range(30), functions, workers=1)) == list(range(30))
    assert calls(log) == 30


def test_a_float_column_of_nulls_stays_floats_after_cache_and_map(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"x": null}\n{"x": 0.5}\n')
    data = sr.read(tmp_path / "rows.jsonl").map(dict).cache().map(dict)
    assert np.isnan(sr.Loader(data, global_batch_size=1).step(0).batch["x"]).tolist() == [True]
