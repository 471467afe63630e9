"""The folder appears whole, is never overwritten unasked, and survives kills and other ranks."""

import errno
import os
import resource
import signal
import subprocess
import sys

import pytest

import samerun as sr
from samerun._dataset.operations.saving import folder as folders
from samerun._dataset.operations.saving import save as saving

from reading import rows
from saved import contents, shards

pytestmark = pytest.mark.usefixtures("small_shards")

# Arguments: the folder, and the fsync at which to die. It prints each sample that it computes.
SCRIPT = """
import os, sys
import samerun as sr
from samerun._dataset.operations.saving import save

save.GROUP_LIMITS, save.SHARD_LIMITS = (4, 1 << 20), (8, 1 << 20)
left, sync = int(sys.argv[2]), os.fsync

def sync_or_die(fd):
    global left
    left -= 1
    if not left:
        os.kill(os.getpid(), 9)
    sync(fd)

def square(i):
    os.write(1, b"%d " % i)
    return i * i

os.fsync = sync_or_die
sr.Dataset(range(24)).map(square).save(sys.argv[1], workers=0, overwrite=len(sys.argv) > 3)
"""


def start(*arguments, **environment):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)


def computed(process, code=0):
    output = process.communicate(timeout=100)[0]
    assert process.returncode == code
    return list(map(int, output.split()))


def values(folder):
    return [row["value"] for row in rows(sr.read(folder))]


def save(samples, folder, **options):
    sr.Dataset(samples).save(folder, workers=0, **options)


@pytest.mark.parametrize("again", [range(3), range(4)])
def test_a_second_save_is_refused(tmp_path, again):
    save(range(3), out := tmp_path / "a" / "b")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(again, out)
    assert values(out) == [0, 1, 2]
    assert os.listdir(out.parent) == ["b"]


def test_a_process_that_waited_for_the_same_data_succeeds(tmp_path, monkeypatch):
    locked = folders.SaveFolder.locked

    def lose_the_race(folder):
        monkeypatch.setattr(folders.SaveFolder, "locked", locked)
        save(range(3), folder.path)
        return locked(folder)

    monkeypatch.setattr(folders.SaveFolder, "locked", lose_the_race)
    save(range(3), tmp_path / "same")
    assert values(tmp_path / "same") == [0, 1, 2]
    monkeypatch.setattr(folders.SaveFolder, "locked", lose_the_race)
    with pytest.raises(FileExistsError):
        save(range(4), tmp_path / "other")


def test_a_late_rank_accepts_only_the_same_whole_data(tmp_path, monkeypatch):
    save(range(3), out := tmp_path / "out")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    save(range(3), out)
    for samples, format in (range(1, 4), "parquet"), (range(3), "arrow"):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            save(samples, out, format=format)
    shards(out)[0].unlink()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(range(3), out)


@pytest.mark.parametrize("can_swap", [True, False])
def test_overwriting_replaces_the_shards_and_keeps_the_rest(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(folders, "exchange", lambda a, b: False)
    save(range(20), out := tmp_path / "out", format="arrow")
    (out / "README.md").write_text("mine")
    sr.read(out).select([5, 1]).save(out, overwrite=True, workers=0)
    assert values(out) == [5, 1]
    assert sorted(os.listdir(out)) == [folders.MANIFEST, "README.md", "part-00000.parquet"]
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_peoples_files_are_never_replaced(tmp_path, overwrite):
    (mine := tmp_path / "part-00000.parquet").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True replaces only"):
        save(range(3), tmp_path, overwrite=overwrite)
    assert mine.read_text() == "mine"


def test_a_link_to_an_empty_folder_stays_a_link(tmp_path):
    (tmp_path / "real").mkdir(0o750)
    (tmp_path / "link").symlink_to("real")
    save(range(3), tmp_path / "link")
    assert values(tmp_path / "real") == [0, 1, 2]
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o750


def test_bad_calls_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "crc32c", None)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path / "disk")
    (tmp_path / "file").touch()
    for samples, folder, format, error, message in [
        ([], "out", "parquet", ValueError, "is empty"),
        ([1], "memory://out", "parquet", ValueError, "local folder"),
        ([1], "file", "parquet", FileExistsError, "is a file"),
        ([1], "file/out", "parquet", NotADirectoryError, "is a file"),
        ([1], ".", "parquet", ValueError, "working directory"),
        ([1], "disk", "parquet", ValueError, "mount point"),
        ([1], "out", "csv", ValueError, "'webdataset'"),
        ([1], "out", "tfrecord", ImportError, r"samerun\[tfrecord\]"),
    ]:
        with pytest.raises(error, match=message):
            save(samples, folder, format=format)
    assert os.listdir() == ["file"]


def test_tfrecord_without_protobuf_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf.message", None)
    with pytest.raises(ImportError, match=r"Saving TFRecord.*samerun\[tfrecord\]"):
        save([1], tmp_path / "out", format="tfrecord")


def test_a_save_that_ran_out_of_room_continues(tmp_path):
    samples, out = [b""] * 10 + [bytes(1 << 20)], tmp_path / "out"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, before[1]))
    try:
        with pytest.raises(OSError, match="no room") as caught:
            save(samples, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (caught.value.errno, out.exists()) == (errno.EFBIG, False)
    save(samples, out)
    assert values(out) == samples


@pytest.mark.parametrize("change", ["value", "file"])
def test_work_from_other_inputs_is_not_continued(tmp_path, monkeypatch, change):
    (side := tmp_path / "side").write_text("1")

    def scaled(factor):
        return sr.Dataset(range(20)).map(lambda i: i * factor * int(side.read_text()))

    with monkeypatch.context() as patch:
        patch.setattr(folders.SaveFolder, "publish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            save(scaled(1), tmp_path / "out")
    if change == "file":
        side.write_text("10")
    save(scaled(10 if change == "value" else 1), tmp_path / "out")
    assert values(tmp_path / "out") == list(range(0, 200, 10))


def test_work_of_another_version_is_discarded_unread(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "WORK_VERSION", 1)
        patch.setattr(folders.SaveFolder, "publish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            save(range(20), tmp_path / "out")
    for staged in folders.SaveFolder(tmp_path / "out").work.glob("*.piece"):
        staged.write_bytes(b"pickles of classes that no longer exist")
    save(range(20), tmp_path / "out")
    assert values(tmp_path / "out") == list(range(20))


def test_a_kill_between_the_renames_of_an_overwrite_loses_nothing(tmp_path):
    save(range(3), out := tmp_path / "out")
    (out / "README.md").write_text("mine")
    (work := folders.SaveFolder(out).work).mkdir()
    out.rename(work / "old")
    with pytest.raises(FileExistsError):
        save(range(4), out)
    assert values(out) == [0, 1, 2]
    assert (out / "README.md").read_text() == "mine"


# The syncs: 1 header, 6 staged files, 3 shards, the manifest, the new folder, and its parent.
@pytest.mark.slow
@pytest.mark.parametrize(("at", "left", "kept"), [(4, 16, 0), (10, 0, 2), (12, 0, 3)])
def test_a_killed_save_continues_to_the_same_bytes(tmp_path, at, left, kept):
    out = tmp_path / "out"
    computed(start(out, at), -signal.SIGKILL)
    assert not out.exists()
    done = {path.name: path.stat().st_mtime_ns for path in shards(folders.SaveFolder(out).new)}
    assert computed(start(out, 0)) == list(range(24 - left, 24))
    assert [(out / name).stat().st_mtime_ns for name in done] == list(done.values())
    assert len(done) == kept
    assert os.listdir(tmp_path) == ["out"]
    save([i * i for i in range(24)], tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.slow
def test_a_kill_just_after_an_overwrite_keeps_the_users_files(tmp_path):
    save(range(3), out := tmp_path / "out")
    (out / "README.md").write_text("mine")
    computed(start(out, 13, "overwrite"), -signal.SIGKILL)
    assert values(out) == [i * i for i in range(24)]
    computed(start(out, 0, "overwrite"))
    assert (out / "README.md").read_text() == "mine"
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [(), ("overwrite",)])
def test_ranks_do_the_work_once(tmp_path, overwrite):
    out = tmp_path / "out"
    ranks = [start(out, 0, *overwrite, RANK=str(rank), WORLD_SIZE="4") for rank in range(3)]
    assert sorted(i for rank in ranks for i in computed(rank)) == list(range(24))
    assert computed(start(out, 0, *overwrite, RANK="3", WORLD_SIZE="4")) == []
    assert values(out) == [i * i for i in range(24)]
