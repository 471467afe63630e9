import functools
import os
import random
import time

import numpy as np
import pytest

import samerun as sr
from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.dataset import recipe_of
from samerun._dataset.operations import scan as scanning
from samerun._dataset.operations.scan import cached_bytes, chunks_of, scan
from samerun._dataset.recipe.reader import read_samples

CHUNKS = list(chunks_of(12, 3))


@pytest.fixture
def impatient(monkeypatch):
    """Make any work long enough for workers."""
    monkeypatch.setattr(scanning, "START_S", 0)
    monkeypatch.setattr(scanning, "FRAMEWORK_START_S", 0)
    monkeypatch.setattr(scanning, "core_count", lambda: 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_random_numbers_are_those_of_indexing(workers):
    plain = sr.Dataset(range(12)).map(lambda x: x + random.random() * (x > 4))
    data = sr.concat([plain, plain.map_batches(lambda batch: batch + np.random.rand())])
    read = functools.partial(read_samples, recipe_of(data))
    found = scan(read, chunks_of(24, 6), workers=workers, what="")
    assert [sample for samples in found for sample in samples] == list(data)


def test_a_batch_function_sees_whole_chunks():
    data = sr.Dataset(range(12)).map_batches(lambda batch: batch * 0 + len(batch))
    read = functools.partial(read_samples, recipe_of(data), no_rng_before="cache()")
    found = scan(read, CHUNKS, workers=0, what="")
    assert list(found) == [[3, 3, 3]] * 4


def test_long_work_moves_to_workers_unless_it_cannot_be_sent(impatient):
    def pids(captured):
        def work(ids):
            time.sleep(0.001)
            return captured and (ids[0], os.getpid() == here)

        return list(scan(work, CHUNKS, workers=None, what="", total=12))

    here = os.getpid()
    assert pids(True) == [(0, True), (3, False), (6, False), (9, False)]
    assert pids(n for n in "a") == [(0, True), (3, True), (6, True), (9, True)]


def test_a_failure_to_make_chunks_is_not_taken_for_their_end(impatient):
    def chunks():
        yield from CHUNKS
        raise LookupError

    with pytest.raises(LookupError):
        list(scan(len, chunks(), workers=None, what=""))


def test_a_result_is_cached_until_a_file_that_it_read_changes(tmp_path):
    builds = []

    def build():
        builds.append(None)
        yield (tmp_path / "input").read_bytes()

    for text in (b"one", b"two"):
        (tmp_path / "input").write_bytes(text)
        assert [cached_bytes(cache_key(1), build, "") for _ in range(2)] == [text, text]
    assert len(builds) == 2
