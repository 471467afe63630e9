"""Real worker processes, with this process as the one that trains."""

import gc
import os
import random
import signal
import subprocess
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import samerun as sr
from samerun._loader.loader import core_of
from samerun._workers import pool, user_warnings

from harness import is_running


@pytest.fixture
def make():
    """Make loaders whose workers end with the test."""
    made = []

    def make(data, size=4, **options):
        made.append(sr.Loader(data, global_batch_size=size, **options))
        return made[-1]

    yield make
    for loader in made:
        loader.close()


def lists(batches):
    return [batch.tolist() for batch in batches]


def with_pid(n):
    return sr.Dataset(range(n)).map(lambda i: (i, os.getpid()))


def noisy(n):
    return sr.Dataset(range(n)).map(
        lambda i: np.array([i, random.random(), np.random.rand(), sr.rng().random()])
    )


def test_two_ranks_with_two_workers_each_give_every_sample_once(make):
    ranks = [make(range(12), shuffle=True, workers=2, world=sr.World(r, 2)) for r in range(2)]
    assert sorted(i for loader in ranks for batch in loader for i in batch) == list(range(12))


def test_four_workers_persist_across_epochs_and_never_repeat_a_random_number(make):
    loader = make(sr.Dataset(range(16)).map(lambda _: (np.random.rand(), os.getpid())), workers=4)
    numbers, pids = (np.concatenate(c).tolist() for c in zip(*loader, *loader, strict=True))
    assert len(set(numbers)) == 32
    assert len(set(pids)) == 4
    assert os.getpid() not in pids


def test_random_numbers_are_the_same_with_other_ranks_and_workers_and_after_a_resume(make):
    alone = make(noisy(10), shuffle=True)
    head = list(alone.steps(until=2))
    state = alone.state_dict()
    expected = [step.batch.tobytes() for step in [*head, *alone.steps(until=7)]]
    ranks = [make(noisy(10), shuffle=True, workers=3, world=sr.World(r, 2)) for r in range(2)]

    def run():
        steps = zip(*(loader.steps(until=7) for loader in ranks), strict=True)
        return [left.batch.tobytes() + right.batch.tobytes() for left, right in steps]

    assert run() == expected
    for loader in ranks:
        loader.load_state_dict(state)
    assert run() == expected[2:]


def test_prefetching_never_shows_in_the_position(make):
    data = noisy(40).map_batches(lambda batch: batch * np.random.rand())
    options = {"shuffle": True, "micro_batch_size": 3}
    loader, plain = make(data, workers=2, **options), make(data, **options)
    expected = [plain.step(k).batch.tolist() for k in range(21)]
    assert next(iter(loader)).tolist() == expected[0]
    found = []
    for _ in range(2):
        for batch in loader:
            found.append(batch.tolist())
            assert loader.step(3).batch.tolist() == expected[3]
            plain.load_state_dict(loader.state_dict())
            assert next(iter(plain)).tolist() == expected[len(found)]
    assert found == expected[:20]


def test_a_resume_reads_no_more_than_the_prefetch_window(make, tmp_path):
    def read(i):
        (tmp_path / str(i)).touch()
        return i

    loader = make(sr.Dataset(range(10**7)).map(read), size=2, workers=1)
    loader.load_state_dict(core_of(loader).cursor.state_at(660_000))
    assert next(iter(loader)).tolist() == [1_320_000, 1_320_001]
    loader.step(660_000)  # queued behind all that was prefetched
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == [*range(1_320_000, 1_320_008)]


def test_generators_that_are_captured_by_reference_are_seeded(make):
    class Transform:
        def __init__(self):
            self.samplers = [random.random, random.betavariate, np.random.rand]

        def __call__(self, _):
            return np.array([self.samplers[0](), self.samplers[1](1, 2), self.samplers[2]()])

    data = sr.Dataset(range(8)).map(Transform())
    assert lists(make(data, workers=1)) == lists(make(data))


def test_tensors_from_a_worker_have_the_same_bits_and_layout(make):
    generator = torch.default_generator

    class Images(torch.utils.data.Dataset):
        pixels = torch.arange(8 * 6.0).view(8, 2, 3)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.pixels[index] + torch.rand(2, 3) + torch.rand(3, generator=generator)

    def layouts(samples):
        batch = torch.stack(samples)
        odd = [batch.bfloat16(), batch > 9, batch.sum(), batch[:0], batch[:1].expand(3, 2, 3)]
        return [batch, batch.permute(2, 0, 1), batch[:, :, 1:], *odd]

    def described(loader):
        return [(t.dtype, t.shape, t.stride(), t.tolist()) for batch in loader for t in batch]

    assert described(make(Images(), collate=layouts, workers=1)) == described(
        make(Images(), collate=layouts)
    )


def test_a_function_that_imports_torch_late_is_seeded_and_applied_once(make):
    def shift(batch):
        import torch

        batch += torch.randint(1, 10**6, batch.shape).numpy()
        return batch

    data = sr.Dataset(range(8)).map_batches(shift)
    assert lists(make(data, micro_batch_size=2, workers=1)) == lists(make(data, micro_batch_size=2))


def test_arrays_and_objects_from_a_worker_are_as_they_would_be_without(make):
    class Box:
        def __init__(self, value):
            self.value = value

    def layouts(rows):
        views = [rows.T, rows[:, ::2], np.asfortranarray(rows), rows[:0], rows.astype(">i4")]
        return Box([*views, rows.astype("M8[s]"), rows.astype(str), rows.astype(object)])

    def described(loader):
        assert [type(box) for box in loader] == [Box, Box]
        return [(a.dtype, a.shape, a.strides, a.tolist()) for box in loader for a in box.value]

    data = sr.Dataset(np.arange(24).reshape(8, 3)).map_batches(layouts)
    assert described(make(data, workers=1)) == described(make(data))


def test_files_maps_and_locks_reach_a_worker(make, tmp_path):
    path = tmp_path / "tokens.bin"
    np.arange(64, dtype=np.uint16).tofile(path)
    mapped = np.memmap(path, np.uint16, "r", offset=16).reshape(-1, 4)
    edited = np.memmap(path, np.uint16, "c").reshape(-1, 2)
    edited += 100
    lock = threading.Lock()
    with path.open("rb") as file:

        def read(i):
            with lock:
                file.seek(4 * i)
                return np.frombuffer(file.read(4), np.uint16)

        parts = [
            sr.tokens(path, length=2),
            mapped[::-2, 1:3],
            edited,
            sr.Dataset(range(9)).map(read),
        ]
        data = sr.concat(parts)
        assert lists(make(data, shuffle=True, workers=1)) == lists(make(data, shuffle=True))


@pytest.mark.parametrize("row_bytes", [16, 2**20])
def test_a_kept_batch_is_never_overwritten(make, row_bytes):
    # Rows grow, so that the shared memory has to as well.
    data = sr.Dataset(range(30)).map(lambda i: np.full(row_bytes * (1 + i // 20), i, np.uint8))
    loader = make(data, size=1, workers=1, output="torch")
    kept = [batch[0, 5:] for batch in loader if batch[0, 0] % 3]
    kept[0] += 100
    assert [batch[0, 0].item() for batch in loader] == list(range(30))
    loader.close()
    gc.collect()
    expected = [101, *(i for i in range(2, 30) if i % 3)]
    assert [(row.min().item(), row.max().item()) for row in kept] == [(i, i) for i in expected]


def test_a_killed_worker_is_replaced_and_no_batch_changes(make):
    batches = iter(make(with_pid(80), workers=2))
    ids, pids = next(batches)
    os.kill(pids[0], signal.SIGKILL)
    with pytest.warns(UserWarning, match=rf"pid {pids[0]} died \(killed by SIGKILL") as caught:
        rest = [batch[0] for batch in batches]
    assert np.concatenate([ids, *rest]).tolist() == list(range(80))
    assert len(caught) == 1


def test_a_worker_that_dies_again_and_again_names_the_samples(make):
    loader = make(sr.Dataset(range(12)).map(lambda i: os._exit(9) if i == 6 else i), workers=1)
    with (
        pytest.warns(UserWarning, match="exit code 9"),
        pytest.raises(
            sr.SampleError, match=r"3 times on samples 4, 5, 6, 7, last at sample 6"
        ) as e,
    ):
        list(loader.steps())
    assert (e.value.ids, loader.state_dict()["step"]) == ((6,), 1)
    assert loader.step(2).batch.tolist() == [8, 9, 10, 11]


def test_a_worker_that_cannot_be_restarted_leaves_a_loader_that_can(make, monkeypatch):
    def refuse(*_, **__):
        raise BlockingIOError("no more processes")

    loader = make(with_pid(4), workers=1)
    [(_, pids)] = loader
    os.kill(pids[0], signal.SIGKILL)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", refuse)
        with pytest.raises(BlockingIOError, match="no more processes"):
            list(loader)
    assert [ids.tolist() for ids, _ in loader] == [[0, 1, 2, 3]]


def test_a_long_wait_says_what_it_is_waiting_for(make, monkeypatch):
    monkeypatch.setattr(pool, "LONG_WAIT_S", 0)
    loader = make(sr.Dataset(range(2)).map(lambda _: signal.pause()), workers=1)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(UserWarning, match=r"Still waiting.*samples 0, 1"),
    ):
        list(loader)


def test_an_exception_arrives_in_turn_with_its_sample_and_traceback(make):
    class CorruptError(Exception):
        pass

    class UnpicklableError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def decode(i):
        if i == 5:
            raise CorruptError("bad header")
        if i == 9:
            raise UnpicklableError("no", "way")
        return (x for x in ()) if i >= 12 else i

    loader = make(sr.Dataset(range(16)).map(decode), workers=1)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(sr.SampleError, match="sample 5: CorruptError: bad header") as caught:
        next(batches)
    assert (caught.value.ids, type(caught.value.__cause__)) == ((5,), CorruptError)
    assert 'in decode\n    raise CorruptError("bad header")' in str(caught.value)
    with pytest.raises(sr.SampleError, match="sample 9: UnpicklableError: no way"):
        loader.step(2)
    with pytest.raises(sr.SampleError, match=r"12, 13, 14, 15 cannot be sent back.*workers=0"):
        loader.step(3)


def test_a_data_set_that_cannot_travel_says_what_to_do(make):
    class Fragile(list):
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(TypeError, match=r"cannot be sent to worker.*generator.*workers=0"):
        list(make([(x for x in ())], workers=1))
    with pytest.raises(sr.SampleError, match=r"could not rebuild.*not a number.*workers=0"):
        list(make(Fragile([1]), workers=1))


def test_workers_and_their_memory_end_with_the_loader():
    def shared_memory():
        gc.collect()
        files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        # conda's builds of Python lack memfd_create, and get a file that has no name.
        mark = "memfd:samerun" if hasattr(os, "memfd_create") else "(deleted)"
        return sum(mark in file for file in files)

    before, loader = shared_memory(), sr.Loader(with_pid(8), global_batch_size=4, workers=1)
    batches = iter(loader)
    first = next(batches)[1][0]
    assert shared_memory() > before
    loader.close()
    assert not is_running(int(first))
    with pytest.raises(RuntimeError, match="closed in the middle of this loop"):
        next(batches)
    second = next(iter(loader))[1][0]
    del loader, batches
    assert not is_running(int(second))
    assert shared_memory() <= before


@pytest.mark.slow
def test_private_memory_stays_flat_through_a_million_file_names(make):
    names = [f"images/train/{i:09}.jpg" for i in range(1_000_000)]

    class Files:
        def __len__(self):
            return len(names)

        def __getitem__(self, index):
            return len(names[index])

    options = {"size": 2000, "shuffle": True, "workers": 4}
    batches = iter(make(Files(), collate=lambda samples: os.getpid(), **options))
    workers = [psutil.Process(next(batches)) for _ in range(4)]
    before = [worker.memory_full_info().uss for worker in workers]
    assert len(list(batches)) == 496
    growth = [w.memory_full_info().uss - b for w, b in zip(workers, before, strict=True)]
    assert max(growth) < 8_000_000  # a forked worker copies the names' 80 MB as it touches them


def test_a_pool_gives_results_in_order_and_each_warning_once():
    def total(task, _):
        user_warnings.warn("mind the step")
        return int(task.ids.sum())

    workers = pool.Pool(total, 1)
    tasks = [SimpleNamespace(ids=np.arange(n)) for n in range(6)]
    with pytest.warns(UserWarning, match="mind the step") as caught:
        assert list(workers.run(tasks)) == [0, 0, 1, 3, 6, 10]
    workers.close()
    assert (len(caught), workers.has_warned, workers.is_open) == (1, True, False)
