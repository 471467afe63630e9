"""Workers that compute other samples than the training process would, and handles."""

import contextlib
import functools
import io
import os
import pickle
import random
import resource
import sqlite3
import sys
import textwrap
import threading
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

import samerun as sr
from samerun._dataset.checks.trial import leaving_no_handles
from samerun._samples.snapshots import differ
from samerun._storage import libraries

from harness import run_python

STALE = r"workers give other values.*loader\.close\(\)"


@pytest.fixture
def make():
    made = []

    def make(data, **options):
        made.append(sr.Loader(data, **{"global_batch_size": 4, "workers": 1, **options}))
        return made[-1]

    yield make
    for loader in made:
        loader.close()


def rows(read):
    """Return a data set whose class travels by value, so that its workers start quickly."""

    class Rows:
        epoch = 0

        def __len__(self):
            return 8

        __getitem__ = read

    return Rows()


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


def test_a_change_between_passes_gets_one_warning_and_closing_fixes_it(make):
    data = rows(lambda self, index: 100 * self.epoch + index)
    loader = make(data)
    for _ in range(60):  # more than the checks that are free
        values(loader)
    data.epoch = 1
    with pytest.warns(UserWarning, match=STALE) as caught:
        values(loader)
    assert len(caught) == 1
    values(loader)
    loader.close()
    assert values(loader) == list(range(100, 108))


def test_a_change_in_the_last_epoch_of_one_loop_gets_a_warning(make):
    data = rows(lambda self, index: 100 * self.epoch + index)

    def train():
        for step in make(data).steps(until=4):
            data.epoch = step.epoch

    with pytest.warns(UserWarning, match=STALE):
        train()


def test_an_array_that_is_edited_in_place_gets_a_warning(make):
    loader = make(array := np.arange(8))
    values(loader)
    array += 1
    with pytest.warns(UserWarning, match=STALE):
        values(loader)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_new_labels_for_a_few_rows_get_a_warning(make, micro_batch_size):
    data = rows(lambda self, index: self.labels[index])
    type(data).__len__, data.labels = lambda self: 200, [0] * 200
    loader = make(data, global_batch_size=8, micro_batch_size=micro_batch_size)
    list(loader.steps(until=25))
    data.labels = [int(index == 150) for index in range(200)]
    with pytest.warns(UserWarning, match=STALE):
        list(loader.steps(until=50))


def scaled_in_place(scale=lambda: 2):
    def read(self, index):
        row = self.stored[index]
        row *= scale()
        return row[0]

    (data := rows(read)).stored = np.arange(1, 9).reshape(8, 1)
    return data


@pytest.mark.parametrize("workers", [1, 2])
def test_the_check_does_not_repeat_an_edit_in_place_and_warns_of_it(make, workers):
    data = scaled_in_place()
    with pytest.warns(UserWarning, match="twice.*edits its data in place"):
        assert values(make(data, workers=workers)) == list(range(2, 18, 2))
    assert data.stored.ravel().tolist() == list(range(1, 9))


@pytest.mark.parametrize("workers", [1, 2])
def test_rows_that_can_be_read_only_once_last_for_a_pass(make, workers):
    data = rows(lambda self, index: self.stored[index].pop("label"))
    data.stored = [{"label": index} for index in range(8)]
    assert values(make(data, workers=workers)) == list(range(8))
    assert all(data.stored)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_check_in_cache_does_not_repeat_an_edit_in_place(workers):
    (scale := functools.cache(lambda: 2))()
    data = scaled_in_place(scale)
    assert list(sr.Dataset(data).cache(workers=workers)) == list(range(2, 18, 2))
    assert data.stored.ravel().tolist() == list(range(1, 9))


@pytest.mark.parametrize("workers", [1, 2])
def test_cache_takes_rows_that_can_be_read_only_once(workers):
    (key := functools.cache(lambda: "text"))()
    data = rows(lambda self, index: len(self.stored[index].pop(key())))
    data.stored = [{"text": "a" * index} for index in range(8)]
    assert list(sr.Dataset(data).cache(workers=workers)) == list(range(8))


def test_collate_may_edit_a_streams_items(make):
    def doubled(items):
        for item in items:
            item *= 2
        return np.concatenate(items)

    stream = sr.Stream(lambda: (np.array([number]) for number in range(8)))
    assert values(make(stream, collate=doubled)) == list(range(0, 16, 2))


def test_what_the_check_assigns_does_not_bring_a_check_of_many_rows(make):
    def read(self, index):
        self.seen = [*self.seen, index]
        return index

    data = rows(read)
    type(data).__len__, data.seen = lambda self: 200, []
    loader = make(data, global_batch_size=8)
    for _ in range(4):
        assert values(loader) == list(range(200))
    assert set(data.seen) == {0, 1, 2, 3}


def edited_config():
    config = functools.cache(lambda: {"scale": 1})
    config()["scale"] = 3
    return sr.Dataset(range(1, 9)).map(lambda x: x * config()["scale"])


def test_an_edited_config_behind_a_cache_gets_a_warning(make):
    with pytest.warns(UserWarning, match=rf"{STALE}.*functools\.cache"):
        values(make(edited_config()))


def test_cache_does_the_work_itself_if_workers_lack_an_edited_config():
    with pytest.warns(UserWarning, match=r"work stays here.*functools\.cache"):
        assert list(edited_config().cache(workers=1)) == list(range(3, 27, 3))


def test_random_transforms_and_nan_get_no_warning_and_leave_the_generators(make):
    data = sr.Dataset(range(8)).map(
        lambda _: np.array([np.nan, random.random(), np.random.rand(), sr.rng().random()])
    )
    loader, plain = make(data), make(data, workers=0)
    sr.seed_all(3)
    expected = random.random(), np.random.rand()
    sr.seed_all(3)
    found = [step.batch.tobytes() for step in loader.steps(until=6)]
    assert (random.random(), np.random.rand()) == expected
    assert found == [step.batch.tobytes() for step in plain.steps(until=6)]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"x": [1, "a"]}, {"x": [1, "b"]}),
        (np.array([np.nan, 1]), np.array([np.nan, 2])),
        (np.zeros(2), np.zeros(3)),
        (float("nan"), 1.0),
        (None, 0),
    ],
)
def test_values_differ_from_others_and_not_from_their_copies(a, b):
    assert differ(a, b)
    assert not differ(a, pickle.loads(pickle.dumps(a)))


def with_a_database():
    def read(self, index):
        if getattr(self, "db", None) is None:
            self.db = sqlite3.connect(":memory:")
        return self.db.execute("select ?", (index,)).fetchone()[0]

    return rows(read)


def test_the_check_leaves_no_handle_open_for_later_workers(make):
    loader = make(data := with_a_database())
    assert values(loader) == list(range(8))
    assert vars(data) == {}
    loader.close()
    assert values(loader) == list(range(8))


def test_a_database_that_a_trial_has_opened_is_closed_at_once(tmp_path):
    def read(self, index):
        self.db = sqlite3.connect(tmp_path / "rows.db")
        self.db.execute("begin exclusive")

    with leaving_no_handles(data := rows(read)):
        data[0]
    with contextlib.closing(sqlite3.connect(tmp_path / "rows.db", timeout=0)) as other:
        assert other.execute("select count(*) from sqlite_master").fetchall() == [(0,)]


@pytest.mark.parametrize("test", ["is None", "hasattr"])
def test_a_handle_that_a_look_has_opened_is_opened_again_by_workers(make, test):
    def read(self, index):
        if not hasattr(self, "db") or (test == "is None" and self.db is None):
            self.db = sqlite3.connect(":memory:")
        return self.db.execute("select ?", (index,)).fetchone()[0]

    data = rows(read)
    data[0]
    with contextlib.closing(data.db) as opened:
        assert values(make(data)) == list(range(8))
        assert data.db is opened


def test_a_handle_that_would_not_be_opened_again_is_named(make):
    data = rows(lambda self, index: index if self.db is None else -index)
    with contextlib.closing(sqlite3.connect(":memory:")) as data.db:
        with pytest.raises(TypeError, match=r"Rows\.db \(Connection\).*first use.*__getstate__"):
            values(make(data))
        assert data[1] == -1


def test_handles_in_dicts_closures_classes_and_thread_locals_are_taken_out_again():
    handle, by_name, local = None, {}, threading.local()

    class Rows:
        shared, is_open = None, False

        def read(self):
            nonlocal handle
            handle = by_name["a"] = local.handle = Rows.shared = (_ for _ in ())
            self.is_open = True

    with leaving_no_handles(data := Rows()):
        data.read()
    assert (handle, by_name, vars(local), Rows.shared, data.is_open) == (None, {}, {}, None, False)


def test_what_the_check_has_cached_stays_whole(make):
    def read(self, index):
        if index not in self.where:
            self.where[index] = self.count
            self.stored[self.count] = 10 * index
            self.count += 1
        self.db = self.db or sqlite3.connect(":memory:")
        return self.stored[self.where[index]]

    data = rows(read)
    data.where, data.stored, data.count, data.db = {}, np.zeros(8, int), 0, None
    for workers in (1, 1, 0):
        assert values(make(data, workers=workers)) == list(range(0, 80, 10))
    data.db.close()


def test_what_says_that_a_handle_is_open_goes_with_it():
    class Rows:
        def __init__(self):
            self.file, self.shard, self.pid, self.path = None, -1, 0, Path()
            self.files, self.order, self.opened = OrderedDict(), deque(), set()
            self.slots, self.sizes = dict.fromkeys(range(999)), {"rows": {}}

        def read(self):
            self.file, self.shard, self.pid, self.path = (_ for _ in ()), 3, os.getpid(), Path("a")
            self.files["a"], self.slots[3], self.sizes["rows"]["a"] = self.file, 0, 5
            self.order.append("a")
            self.opened.add("a")

    with leaving_no_handles(data := Rows()):
        data.read()
    assert vars(data) == vars(Rows())


@pytest.mark.parametrize("looks", [False, True])
def test_a_data_set_that_keeps_books_on_its_open_files_is_whole_after_the_check(
    make, tmp_path, looks
):
    def read(self, index):
        if self.slot[shard := index // 2] < 0:
            self.slot[shard] = len(self.files)
            self.files.append(open(tmp_path / str(shard), "rb"))  # noqa: SIM115
        self.files[self.slot[shard]].seek(index % 2)
        return self.files[self.slot[shard]].read(1)[0]

    for shard in range(4):
        (tmp_path / str(shard)).write_bytes(bytes([2 * shard, 2 * shard + 1]))
    data = rows(read)
    data.files, data.slot = [], np.full(4, -1)
    assert not looks or data[7] == 7
    for loader in (make(data), make(data)):
        assert values(loader) == list(range(8))
    assert [data[index] for index in reversed(range(8))] == list(reversed(range(8)))
    for file in data.files:
        file.close()


def test_what_is_set_up_along_with_a_handle_is_set_up_again_whole():
    vocabulary = {}
    load = functools.cache(lambda: vocabulary.update(a=10))

    def read(self, index):
        load()
        if self.file is None:
            self.file = io.BytesIO()
            self.labels -= 1
        return vocabulary.get("a", 0) + int(self.labels[index])

    data = rows(read)
    data.file, data.labels = None, torch.arange(1, 9)
    with leaving_no_handles(data):
        data[0]
    assert data.file is None
    assert data[3] == 13


def test_a_loop_over_what_the_data_set_holds_outlasts_a_trial():
    (data := with_a_database()).folds = deque("ab")
    seen = []
    for fold in data.folds:
        with leaving_no_handles(data):
            seen.append((fold, data[0]))
    assert (seen, list(vars(data))) == ([("a", 0), ("b", 0)], ["folds"])


def test_a_handle_that_the_trial_has_closed_is_not_put_back():
    def read(self, index):
        self.files.pop("old").close()
        self.files["new"] = io.BytesIO()

    (data := rows(read)).files = {"old": io.BytesIO()}
    with leaving_no_handles(data):
        data[0]
    assert list(data.files) == ["new"]


def test_libraries_on_the_path_are_told_from_the_users_code(tmp_path, monkeypatch):
    for name in ("lib-1.dist-info", "mine.egg-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "lib-1.dist-info/RECORD").write_text("lib/a.py,,\nsingle.py,,\n../../bin/x,,\n")
    (tmp_path / "mine.egg-info/top_level.txt").write_text("mine\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(tmp_path / "spack/site-packages")])
    names = ["lib/a.py", "single.py", "spack/site-packages/b.py", "mine/a.py", "lib2/a.py"]
    found = [libraries.is_installed(str(tmp_path / name)) for name in names]
    assert found == [True, True, True, False, False]


def test_a_library_on_pythonpath_is_left_alone_and_the_users_module_beside_it_is_not(tmp_path):
    (tmp_path / "lib-1.dist-info").mkdir()
    (tmp_path / "lib-1.dist-info/RECORD").write_text("lib.py,,\n")
    library = """
        class Fragile:
            def __reduce__(self):
                return int, ("no number",)

        STATE, CALLS = Fragile(), []

        def double(x):
            CALLS.append(x)
            return 2 * x
    """
    (tmp_path / "lib.py").write_text(textwrap.dedent(library))
    (tmp_path / "mine.py").write_text("import lib\nN = 1\ndef f(x): return lib.double(x) + N")
    script = """
        import mine, samerun as sr
        from samerun._dataset.cache_key.key import cache_key

        key = cache_key(mine.f)
        mine.f(0)
        assert cache_key(mine.f) == key
        mine.N = 5
        assert cache_key(mine.f) != key
        print(*sr.Loader(sr.Dataset(range(2)).map(mine.f), global_batch_size=2, workers=1))
    """
    result = run_python("-c", textwrap.dedent(script), env={"PYTHONPATH": str(tmp_path)})
    assert result == (0, "[5 7]\n")


def test_a_worker_that_has_no_file_descriptors_left_lives_to_say_so(make):
    def leak(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
        while True:
            os.open(os.devnull, os.O_RDONLY)

    loader = make(sr.Dataset(range(40)).map(leak))
    for number in range(8):
        with pytest.raises(sr.SampleError, match="ulimit -n"):
            loader.step(number)


def test_a_lack_of_file_descriptors_names_ulimit():
    script = """
        import os, resource, samerun as sr
        import samerun._workers.pool

        kept = []
        leaky = sr.Dataset(range(99)).map(lambda _: kept.append(open(os.devnull)))
        cases = [(range(99), 8, limit) for limit in range(12, 22)]
        cases += [(leaky, 1, 60), (leaky, 0, 60)]
        for data, workers, limit in cases:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 99))
            loader = sr.Loader(data, global_batch_size=99, workers=workers)
            try:
                list(loader)
            except (OSError, sr.SampleError) as error:
                print("ulimit -n" in str(error) and (data is leaky or "/dev" not in str(error)))
            loader.close()
    """
    assert run_python("-c", textwrap.dedent(script)) == (0, "True\n" * 12)
