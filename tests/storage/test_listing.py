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


def test_a_folder_of_tokens_hides_partitions_too(folder):
    assert names(folder) == ["_day=1/d.bin", "a.bin"]
    assert names(folder, for_tokens=True) == ["a.bin"]


def test_a_glob_matches_hidden_names_only_if_asked(folder):
    assert names(folder / "*.bin") == ["a.bin"]
    assert names(folder / "_*.bin") == ["_b.bin"]
    assert names(folder / "*.bin", for_tokens=True) == ["_b.bin", "a.bin"]


@pytest.mark.parametrize(("for_tokens", "way"), [(False, "or a URL"), (True, "or a glob")])
def test_no_match_is_an_error(folder, for_tokens, way):
    with pytest.raises(FileNotFoundError, match=f"No file matches .*{way}"):
        names(folder / "*.csv", for_tokens=for_tokens)


def test_a_delta_table_is_refused_except_for_tokens(folder):
    (folder / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta table"):
        names(folder)
    assert names(folder, for_tokens=True) == ["a.bin"]


@pytest.mark.parametrize(("target", "error"), [(os.devnull, ValueError), ("absent", OSError)])
def test_a_link_to_no_regular_file_is_refused_except_for_tokens(folder, target, error):
    (folder / "link").symlink_to(target)
    with pytest.raises(error, match="link"):
        names(folder)
    assert names(folder, for_tokens=True) == ["a.bin", "link"]
