import os
import resource
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr
from samerun._sources.files.format import BadRecordError
from samerun._sources.formats import FORMATS
from samerun._storage.cache import store
from samerun._storage.cache.store import Cache, key_of

from harness import wait_until

ROWS, GROUP = 40_000, 200
Parquet = FORMATS["parquet"].load()


@pytest.fixture
def table(tmp_path):
    """200 row groups, which take about 7 KB each in the cache."""
    ids = np.arange(ROWS)
    columns = {"id": ids, "twice": ids * 2.0, "text": [f"row {i:06}" for i in ids]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=GROUP)
    return tmp_path / "a.parquet"


@pytest.fixture
def decoded(monkeypatch):
    """The row groups that this process decodes, in order."""
    groups, decode = [], Parquet.decode

    def counting(self, block, *others):
        groups.append(block.start)
        return decode(self, block, *others)

    monkeypatch.setattr(Parquet, "decode", counting)
    return groups


def check_epoch(data, each_step=lambda: None, **options):
    seen = []
    for step in sr.Loader(data, global_batch_size=800, **options).steps():
        ids = step.ids.tolist()
        assert step.batch["id"].tolist() == ids
        assert step.batch["twice"].tolist() == [i * 2.0 for i in ids]
        assert step.batch["text"] == [f"row {i:06}" for i in ids]
        seen += ids
        each_step()
    assert sorted(seen) == list(range(ROWS))


def entries(folder, kind="block"):
    return sorted(folder.glob(f"*/*.{kind}"))


def python(code, *args):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, args)], stdout=subprocess.PIPE)


def test_a_block_is_decoded_once_and_the_cache_is_private(table, decoded, cache_folder):
    for _ in range(2):
        check_epoch(sr.read(table), shuffle=True)
    assert sorted(decoded) == list(range(200))
    paths = [cache_folder, *cache_folder.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def test_blocks_go_through_a_small_cache_within_its_bound(
    table, decoded, cache_folder, monkeypatch
):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "1MB")
    cache, sizes = Cache.from_environment(), []
    check_epoch(
        sr.read(table), lambda: sizes.append(sum(e.size for e in cache.usage())), shuffle="blocks"
    )
    assert len(entries(cache_folder)) < 150
    assert max(sizes) <= 1_000_000 + 4 * 8000  # and what is being written at that moment
    assert len(decoded) <= 220


def test_an_order_that_would_thrash_is_refused_with_the_way_out(table, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "300KB")
    data = sr.read(table)
    with pytest.raises(ValueError, match=r"all the data .* 300\.0 KB.*shuffle='blocks'"):
        sr.Loader(data.map(dict), global_batch_size=800, shuffle=True)
    with pytest.raises(ValueError, match=r"mixes about .*SAMERUN_CACHE_SIZE"):
        sr.Loader(data, global_batch_size=800, shuffle="blocks")
    few = sr.Loader(data.select(range(1000)), global_batch_size=1000, shuffle=True)
    assert sorted(next(iter(few))["id"]) == list(range(1000))
    check_epoch(data)


def test_blocks_are_decoded_ahead_of_the_loop(table, decoded):
    steps = sr.Loader(sr.read(table), global_batch_size=GROUP).steps(until=20)
    next(steps)
    wait_until(lambda: len(decoded) == 20, "the read-ahead")
    assert [step.number for step in steps] == list(range(1, 20))
    assert sorted(decoded) == list(range(20))


@pytest.mark.parametrize("kind", ["block", "index"])
@pytest.mark.parametrize(
    "harm", [lambda b: b[:9], lambda b: b"", lambda b: b"\1" + b[1:], lambda b: bytes(len(b))]
)
def test_a_damaged_entry_is_built_again(table, cache_folder, kind, harm):
    check_epoch(sr.read(table))
    for path in entries(cache_folder, kind)[:20]:
        path.write_bytes(harm(path.read_bytes()))
    check_epoch(sr.read(table))


def test_sound_entries_survive_a_reboot(table, decoded, cache_folder):
    check_epoch(sr.read(table))
    for path in entries(cache_folder):
        os.utime(path, (1, 1))
    check_epoch(sr.read(table))
    assert len(decoded) == 200


def test_clearing_it_in_the_middle_of_an_epoch_changes_nothing(table):
    check_epoch(sr.read(table), Cache.from_environment().clear)


def test_a_rewritten_file_is_noticed_though_size_and_mtime_are_kept(tmp_path):
    def write(first):
        pq.write_table(pa.table({"id": [first, 5]}), path, compression="none", row_group_size=1)
        os.utime(path, (1, 1))
        return path.stat().st_size

    path = tmp_path / "a.parquet"
    size, old = write(1), sr.read(path)
    assert old[0] == {"id": 1}
    assert write(2) == size
    assert sr.read(path)[0] == {"id": 2}
    with pytest.raises(OSError, match=r"a\.parquet has changed since"):
        old[1]


def test_concurrent_processes_build_an_entry_once():
    code = """if True:
        import sys, time
        from samerun._storage.cache.store import Cache, key_of
        def build(key, write):
            print(key, flush=True)
            write(b"a" * key), time.sleep(0.01), write(b"b")
        for key in range(40):
            entry = Cache.from_environment().get(key_of("block", key), lambda w: build(key, w), "")
            assert entry.data == b"a" * key + b"b"
    """
    processes = [python(code) for _ in range(3)]
    built = [int(line) for process in processes for line in process.communicate()[0].split()]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sorted(built) == list(range(40))


def test_a_killed_builder_leaves_no_lock_and_no_half_entry(cache_folder):
    code = """if True:
        import sys, time
        from samerun._storage.cache.store import Cache, key_of
        def build(write):
            write(b"half" * 100), print(flush=True), time.sleep(100)
        Cache.from_environment().get(key_of("block", sys.argv[1]), build, "")
    """
    cache, got = Cache.from_environment(), []
    with python(code, "a") as first, python(code, "b") as second:
        first.stdout.readline(), second.stdout.readline()
        waiter = threading.Thread(
            target=lambda: got.append(cache.get(key_of("block", "a"), lambda w: w(b"whole"), ""))
        )
        waiter.start()
        first.send_signal(signal.SIGKILL), second.send_signal(signal.SIGKILL)
    waiter.join()
    assert got[0].data == b"whole"
    cache.clear()
    assert [path.name for path in cache_folder.glob("*/*")] == ["ledger"]


def test_a_full_disk_costs_a_warning_and_leaves_nothing_behind(table, cache_folder):
    code = """if True:
        import resource, sys, samerun as sr
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        sys.stderr = sys.stdout
        loader = sr.Loader(sr.read(sys.argv[1]), global_batch_size=5000, shuffle=True)
        print(sum(int(batch["id"].sum()) for batch in loader))
    """
    output = python(code, table).communicate()[0].decode()
    assert "cannot be used (File too large)" in output
    assert output.split()[-1] == str(sum(range(ROWS)))
    assert not entries(cache_folder, "part")


def test_a_cache_folder_that_cannot_be_made_costs_a_warning(table, monkeypatch):
    indexed, index = [], Parquet.index
    monkeypatch.setattr(Parquet, "index", lambda *args: indexed.append(1) or index(*args))
    monkeypatch.setenv("SAMERUN_CACHE_DIR", str(table / "below a file"))
    with pytest.warns(UserWarning, match="cannot be used .*SAMERUN_CACHE_DIR"):
        check_epoch(sr.read(table))
    assert indexed == [1]


def test_another_users_cache_folder_is_refused(table, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(OSError, match="belongs to another user"):
        sr.read(table)


def test_a_size_that_is_not_one_is_refused(table, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "lots")
    with pytest.raises(ValueError, match="SAMERUN_CACHE_SIZE='lots' is not a size"):
        sr.read(table)


def test_many_shards_need_few_descriptors(tmp_path):
    for number in range(600):
        (tmp_path / f"{number:04}.txt").write_text(f"{number}\n{number}\n")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, hard))
    try:
        loader = sr.Loader(sr.read(tmp_path), global_batch_size=500, shuffle=True)
        numbers = [int(text) for batch in loader for text in batch["text"]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert sorted(numbers) == sorted([*range(600)] * 2)


def test_files_alike_in_name_size_and_times_do_not_share_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("samerun._storage.file.version_of", lambda status: "as in two disk images")
    for name, value in ("train", 1), ("valid", 22):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").write_text(f"id\n{value}\n{23 - value}\n")
        assert sr.read(tmp_path / name, index=tmp_path / "shared")[0] == {"id": value}


def test_a_block_that_failed_to_decode_gets_another_chance(table, monkeypatch):
    def failing(*_):
        raise BadRecordError("out of memory, in other words")

    with monkeypatch.context() as patch:
        patch.setattr(Parquet, "decode", failing)
        patch.setenv("SAMERUN_CACHE_SIZE", "300KB")
        with pytest.raises(sr.SampleError, match="in other words"):
            sr.read(table)[0]
        with pytest.raises(ValueError, match="needs all the data"):
            sr.Loader(sr.read(table), global_batch_size=8, shuffle=True)
    assert sr.read(table)[0]["id"] == 0


def test_the_cache_must_hold_the_blocks_of_all_ranks_on_the_host(table, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "300KB")
    for name, value in {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert len(sr.Loader(sr.read(table), global_batch_size=800, shuffle="blocks")) == 50
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(ValueError, match="at a time on this host"):
        sr.Loader(sr.read(table), global_batch_size=800, shuffle="blocks")


def test_keys_keep_the_values_that_index_folders_hold():
    assert key_of("index", 1, "a.csv") == "db164c123326f2789c6b59f2730f2dc771fc09a0.index"


@pytest.mark.parametrize("kind", ["block", "result"])
def test_an_entry_of_another_format_is_never_read_but_is_counted_and_evicted(monkeypatch, kind):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "10KB")
    cache, key = Cache.from_environment(), key_of(kind, "a")
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 1)
        old = cache.get(key, lambda write: write(b"old" * 1000), "").path
    assert cache.get(key, lambda write: write(b"new" * 1000), "").data == b"new" * 1000
    assert len(cache.usage()) == 2
    cache.get(key_of("block", "b"), lambda write: write(bytes(5000)), "")
    assert (os.path.exists(old), len(cache.usage())) == (False, 2)
