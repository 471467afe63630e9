import json

import numpy as np
import pytest

import samerun as sr


def test_an_unused_cache_is_empty_and_is_not_made(cli, cache_folder, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "2GB")
    code, out, err = cli("cache")
    folder, rest = out.split("\n", 1)
    assert (code, err) == (0, "")
    assert folder.startswith(f"Folder   {cache_folder}/")
    nothing = "0 bytes in 0 files"
    kinds = f"Indexes  {nothing}\nBlocks   {nothing}\nResults  {nothing}\n"
    assert rest == f"Used     0 bytes\n{kinds}Limit    2.0 GB\n"
    assert cli("cache", "clear")[0] == 0
    assert not cache_folder.exists()


@pytest.mark.parametrize("word", ["clear", "--clear"])
def test_clearing_frees_the_entries_and_nothing_else(cli, cache_folder, tmp_path, word):
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(9), y=np.arange(9))
    data = sr.read(tmp_path)
    assert data[8] == {"x": 8, "y": 8}
    cached = data.cache()
    (cache_folder / "notes.txt").write_text("mine")
    before = json.loads(cli("cache", "--json")[1])
    for part, kind, files in (
        ("indexes", "index", 1),
        ("blocks", "block", 2),
        ("results", "result", 1),
    ):
        size = sum(path.stat().st_size for path in cache_folder.glob(f"*/*.{kind}"))
        assert before[part] == {"files": files, "bytes": size}
    after = json.loads(cli("cache", word, "--json")[1])
    assert (after["bytes"], after["freed_bytes"], before["freed_bytes"]) == (
        0,
        before["bytes"],
        None,
    )
    assert sorted(path.name for path in cache_folder.rglob("*.*")) == ["notes.txt"]
    assert data[7] == cached[7] == sr.read(tmp_path)[7] == {"x": 7, "y": 7}


def test_bad_input_is_one_line_and_exit_code_2(cli, monkeypatch):
    code, out, err = cli("cache", "purge")
    assert (code, out, err.count("\n")) == (2, "", 1)
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", "lots")
    code, out, err = cli("cache", "--json")
    assert (code, out) == (2, "")
    assert "SAMERUN_CACHE_SIZE='lots' is not a size" in err
