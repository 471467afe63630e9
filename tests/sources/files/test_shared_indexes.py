"""`index=` among hosts that see one file with other inodes and ctimes, as on a mounted bucket."""

import itertools
import os
import shutil

import pytest

import samerun as sr
from samerun._sources.files import shards
from samerun._sources.formats.json.jsonl import JsonLines

LINES = [f'{{"n": {n}}}\n' for n in range(100_000, 120_000)]


@pytest.fixture
def read_on_a_new_host(tmp_path, monkeypatch):
    """Return a function that gives a file's row 1500, and whether the file had to be indexed."""
    hosts, indexed, original = itertools.count(), [], JsonLines.index
    monkeypatch.setattr(JsonLines, "index", lambda *args: indexed.append(1) or original(*args))

    def read(path):
        monkeypatch.setenv("SAMERUN_CACHE_DIR", str(tmp_path / f"host {next(hosts)}"))
        indexed.clear()
        return sr.read(path, index=tmp_path / "indexes")[1500]["n"], bool(indexed)

    return read


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(LINES))
    return tmp_path / "a.jsonl"


def test_another_inode_and_ctime_are_not_indexed_again(path, read_on_a_new_host):
    assert read_on_a_new_host(path) == (101_500, True)
    (mount := path.with_name("mount")).mkdir()
    assert read_on_a_new_host(shutil.copy2(path, mount)) == (101_500, False)


@pytest.mark.parametrize("keeps_mtime", [False, True])
def test_a_file_rewritten_between_its_sampled_bytes_is(path, read_on_a_new_host, keeps_mtime):
    assert read_on_a_new_host(path) == (101_500, True)
    before = path.stat()
    path.write_text("".join([*LINES[:1499], '{"n": 1}\n', '{"n": 10000000000}\n', *LINES[1501:]]))
    assert path.stat().st_size == before.st_size
    if keeps_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_on_a_new_host(path) == (10_000_000_000, True)
    assert read_on_a_new_host(path) == (10_000_000_000, False)


def test_an_index_under_the_first_releases_name_is_used(path, read_on_a_new_host, monkeypatch):
    names, paths_of = [], shards.shared_paths
    monkeypatch.setattr(shards, "shared_paths", lambda *a: names.append(paths_of(*a)) or names[-1])
    read_on_a_new_host(path)
    [cached] = path.parent.glob("host 0/*/*.index")
    os.unlink(names[0][0])
    shutil.copy(cached, names[0][1])  # That release shared the cache's entry as it is.
    assert read_on_a_new_host(path) == (101_500, False)
