"""Stored results follow a file that was read once and then remembered, and `cache(key=)`."""

import functools
import os

import pytest

import samerun as sr

LOAD = (
    "def load():\n  with open(os.path.join(FOLDER.decode(), 'vocab')) as f: return int(f.read())\n"
)
LAZY = "  def __call__(self):\n    self.n = self.n or load()\n    return self.n\n"

# Each defines `vocab`, which reads the file only in its first call.
MEMORIES = {
    "cache": "vocab = functools.cache(load)",
    "lru_cache": "f = functools.lru_cache(4)(lambda name: load())\nvocab = lambda: f('en')",
    "beside a handle": (
        "f = functools.cache(lambda: {'n': load(), 'rows': (_ for _ in ())})\n"
        "vocab = lambda: f()['n']"
    ),
    "a method": "class A:\n  @functools.cache\n  def m(self): return load()\nvocab = A().m",
    "cached_property": (
        "class A:\n  @functools.cached_property\n  def n(self): return load()\n"
        "a = A()\nvocab = lambda: a.n"
    ),
    "a global": "N = None\ndef vocab():\n  global N\n  N = N or load()\n  return N",
    "an attribute": f"class A:\n  n = None\n{LAZY}vocab = A()",
    "left out of the pickle": (
        f"class A:\n  n = None\n  def __getstate__(self): return {{}}\n{LAZY}vocab = A()"
    ),
}


def started(name, folder):
    """Return the functions as a new process would define them."""
    # As bytes, the folder is not a value that names the file.
    space = {"__name__": "__main__", "functools": functools, "os": os, "FOLDER": bytes(folder)}
    log = "with open(os.path.join(FOLDER.decode(), 'log'), 'a') as f: f.write('.')"
    exec(f"{LOAD}{MEMORIES[name]}\ndef encode(_):\n  {log}\n  return vocab()", space)
    return space["encode"], space["vocab"]


def splits(encode):
    return [sr.Dataset(range(length)).map(encode).cache()[0] for length in (2, 1)]


@pytest.mark.parametrize("name", MEMORIES)
def test_both_splits_follow_an_edit(name, tmp_path):
    for token in (1, 2, 3):
        (tmp_path / "vocab").write_text(str(token))
        for _ in range(2):
            assert splits(started(name, tmp_path)[0]) == [token, token]


@pytest.mark.parametrize("name", [name for name in MEMORIES if "pickle" not in name])
def test_what_the_script_loaded_beforehand_counts_too(name, tmp_path):
    for token in (1, 2):
        (tmp_path / "vocab").write_text(str(token))
        encode, vocab = started(name, tmp_path)
        vocab()
        assert splits(encode) == [token, token]


@pytest.mark.parametrize("name", ["cache", "lru_cache", "a method"])
def test_an_unchanged_script_computes_neither_split_again(name, tmp_path):
    (tmp_path / "vocab").write_text("1")
    for _ in range(2):
        splits(started(name, tmp_path)[0])
    assert (tmp_path / "log").read_text() == "..."


@pytest.mark.parametrize("name", ["cache", "a global"])
def test_what_is_remembered_of_an_edited_file_does_not_reach_a_later_script(name, tmp_path):
    (tmp_path / "vocab").write_text("1")
    encode, _ = started(name, tmp_path)
    sr.Dataset(range(2)).map(encode).cache()
    (tmp_path / "vocab").write_text("2")
    assert splits(encode) == [1, 1]
    assert splits(started(name, tmp_path)[0]) == [2, 2]


def test_filter_follows_an_edit_too(tmp_path):
    for token in (1, 0):
        (tmp_path / "vocab").write_text(str(token))
        encode, _ = started("cache", tmp_path)
        assert [len(sr.Dataset(range(n)).filter(encode)) for n in (2, 1)] == [2 * token, token]


@pytest.mark.parametrize("source", [sr.Dataset, sr.Stream])
def test_a_key_adds_to_what_is_detected(source, tmp_path):
    def cached(key, offset=0):
        # Nothing shows that the result depends on whether the file exists.
        path = bytes(tmp_path / "flag")
        return source(range(1)).map(lambda _: os.path.exists(path) + offset).cache(key=key)[0]

    assert cached(None) == cached("vocab-3") == 0
    (tmp_path / "flag").touch()
    assert [cached(None), cached("vocab-3"), cached("vocab-4"), cached("")] == [0, 0, 1, 1]
    assert cached("vocab-3", offset=10) == 11
    with pytest.raises(TypeError, match="key=3 is not text"):
        cached(3)
