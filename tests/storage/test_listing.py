import os

import pytest

from samerun._storage.listing import list_local


@pytest.fixture
def folder(tmp_path):
    for name in "a.bin", "_b.bin", ".c.bin", "_day=1/d.bin":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def names(path, **options):
    root, files = list_local(str(path), **options)
    return sorted(os.path.relpath(file.location, root) for file in files)


def test_a_caller_chooses_what_a_folder_hides(folder):
    assert names(folder) == ["_day=1/d.bin", "a.bin"]
    assert names(folder, skip=lambda name: name.startswith((".", "_"))) == ["a.bin"]


def test_a_glob_matches_hidden_names_only_if_asked(folder):
    assert names(folder / "*.bin") == ["a.bin"]
    assert names(folder / "_*.bin") == ["_b.bin"]
    assert names(folder / "*.bin", keep_hidden_matches=True) == ["_b.bin", "a.bin"]


def test_no_match_is_an_empty_listing(folder):
    assert names(folder / "*.csv") == []
