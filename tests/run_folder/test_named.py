"""Named checkpoints on the disk: their names, and replacing one under a kill."""

import itertools
import os
from pathlib import Path

import pytest

from samerun._run_folder import checkpoints
from samerun._run_folder.checkpoints import CheckpointDirectory, check_name
from samerun._run_folder.manifest import find_damage, read_manifest, record_of, write_manifest


def save(directory, step, *names, content=None):
    draft = directory.make_draft()
    (draft / "data").write_text(content or str(step))
    write_manifest(draft, {"step": step}, {"data": record_of(draft / "data")})
    directory.publish(draft, step, 1, names)
    directory.delete_hidden()


def content_of(path):
    assert find_damage(path, read_manifest(path)["files"]) is None
    return (path / "data").read_text()


@pytest.mark.parametrize("name", ["best", "epoch=3 loss=0.25", "step-5-best", "größte"])
def test_plain_names_are_accepted(name):
    assert check_name(name) == name


@pytest.mark.parametrize(
    "name",
    ["", " ", "a/b", "a\\b", "..", ".a", "a\0", "\udcff", "é" * 101, "Step-5", "damaged-best"],
)
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="Pass a plain name"):
        check_name(name)


@pytest.mark.parametrize("name", [Path("best"), 5, b"best"])
def test_a_name_is_a_string(name):
    with pytest.raises(TypeError, match="Pass a string"):
        check_name(name)


def test_a_named_checkpoint_shares_its_files_replaces_its_namesake_and_stays(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    save(directory, 1, "best", "first")
    assert (directory.path / "best/data").samefile(directory.path_of(1) / "data")
    save(directory, 2, "best")
    save(directory, 3)
    save(directory, 3, "late", content="changed")
    assert directory.named() == {"best": 2, "first": 1, "late": 3}
    contents = {path.name: content_of(path) for path in directory.path.iterdir()}
    assert contents == {"best": "2", "first": "1", "late": "changed", "step-00000003": "3"}


def test_files_are_copied_where_links_fail(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    directory = CheckpointDirectory(tmp_path)
    save(directory, 1, "best")
    assert content_of(directory.path / "best") == content_of(directory.path_of(1)) == "1"


def test_a_namesake_that_is_no_checkpoint_is_set_aside(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    (directory.path / "best").mkdir(parents=True)
    (directory.path / "best/notes").write_text("mine")
    save(directory, 1, "best")
    assert [path.read_text() for path in directory.path.glob("damaged-best-*/*")] == ["mine"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_rename_leaves_the_old_or_the_new_one(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(checkpoints, "exchange", lambda *_: False)
    rename, seen = Path.rename, set()
    for allowed in itertools.count():
        (tmp_path / str(allowed)).mkdir()
        directory, calls = CheckpointDirectory(tmp_path / str(allowed)), iter(range(allowed))
        save(directory, 1, "best")

        def rename_or_die(path, target, calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename_or_die)
            try:
                save(directory, 2, "best")
                break
            except KeyboardInterrupt:
                pass
        if not can_exchange:
            directory.recover()
        seen.add((content_of(directory.path / "best"), directory.steps()[-1]))
    # Never the old `best` beside step 2, from which a run would go on without saving it again.
    assert seen - {("1", 1)} == {("2", 1), ("2", 2)}
