"""A run's mirror on a shared disk. tests/engines/storage/test_mirror_s3.py has an object store."""

import json
import os
import shutil
import signal
import threading
import time
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samerun as sr
from samerun._run_folder.mirror import fetcher, uploader
from samerun._run_folder.mirror import format as mirror_format
from samerun._storage.remote import folders
from samerun.torch import init

import forked
from harness import TESTS, free_port, wait_until
from workloads import checkpoints, journal, linear, plain_loop, run_loop, weights


def with_teacher(seed=0):
    job = linear(seed=seed)
    job.extras = {"teacher": nn.Embedding(300, 64).requires_grad_(False)}
    return job


def train(folder, mirror, until, job=None, best_at=(), after=lambda step: None, **options):
    job = job or linear()
    run = job.run(folder, mirror=mirror, **{"checkpoint_every": 2, **options})

    def end_step(step):
        if step.number + 1 in best_at:
            run.save("best")
        after(step)

    return run_loop(job, run, until, end_step)


def mirrored(mirror):
    manifests = mirror.glob("checkpoints/*/manifest.json")
    return {path.parent.name: json.loads(path.read_text())["step"] for path in manifests}


def part_of(mirror, name, file="__0_0.distcp"):
    manifest = json.loads((mirror / "checkpoints" / name / "manifest.json").read_text())
    return mirror / "files" / f"{manifest['files'][file]['xxh3_128']}.0"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def steps_in(folder):
    return sr.history(folder)["step"].to_pylist()


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def writes(monkeypatch):
    """The name of each file that is put into a mirror. `writes.before(name)` may wait or fail."""

    class Writes(list):
        def before(self, name):
            pass

    names, kind = Writes(), type(folders.open_folder(".", "A folder"))

    def put(folder, name, data, put=kind.put):
        names.before(name)
        put(folder, name, data)
        names.append(name)

    monkeypatch.setattr(kind, "put", put)
    monkeypatch.setattr(uploader, "RETRY_S", 0.01)
    return names


def test_an_empty_folder_continues_with_the_history_and_the_named_checkpoints(tmp_path, mirror):
    (mirror / "files").mkdir(parents=True)
    foreign = {"notes.txt": b"a", "files/table.csv": b"b", "checkpoints/step-00000001/model": b"c"}
    for name, data in foreign.items():
        (mirror / name).parent.mkdir(parents=True, exist_ok=True)
        (mirror / name).write_bytes(data)
    head = train(tmp_path / "a", mirror, 7, best_at=(1, 3), keep_checkpoints=2)
    assert mirrored(mirror) == {"best": 3, "step-00000006": 6, "step-00000007": 7}
    assert len(list(mirror.glob("files/*.0"))) <= 3 * 3
    assert contents(mirror).items() >= foreign.items()
    assert journal(mirror) == journal(tmp_path / "a")
    tail = train(tmp_path / "b", mirror.as_uri(), 9, linear(seed=1), keep_checkpoints=2)
    assert head + tail == plain_loop(linear(), 9)
    assert steps_in(tmp_path / "b") == list(range(9))
    assert contents(tmp_path / "b/checkpoints/best") == contents(tmp_path / "a/checkpoints/best")
    assert mirrored(mirror) == {"best": 3, "step-00000008": 8, "step-00000009": 9}


@pytest.mark.slow
def test_what_is_saved_and_logged_after_the_loop_arrives_before_the_exit(tmp_path, mirror):
    def rank_main(rank):
        kind = type(folders.open_folder(".", "A folder"))
        kind.put = lambda *arguments, put=kind.put: time.sleep(0.02) or put(*arguments)
        job = linear()
        run = job.run(tmp_path / "a", mirror=mirror)
        run_loop(job, run, 2)
        run.save("final")
        assert "final" in mirrored(mirror)
        run.log({"accuracy": 0.5})

    forked.values(1, rank_main)
    assert sr.history(mirror)["accuracy"].to_pylist() == [None, 0.5]


def test_what_a_new_machine_logs_for_a_finished_run_arrives(tmp_path, mirror):
    train(tmp_path / "a", mirror, 2)
    header, job = (mirror / "mirror.json").read_text(), linear()
    run = job.run(tmp_path / "b", mirror=mirror)
    run_loop(job, run, 2)
    run.log({"accuracy": 0.5})
    wait_until(lambda: "samerun-mirror" not in [t.name for t in threading.enumerate()], "it")
    assert sr.history(mirror)["accuracy"].to_pylist() == [None, 0.5]
    assert (mirror / "mirror.json").read_text() == header


def test_frozen_weights_and_the_start_of_the_journal_are_sent_once(
    tmp_path, mirror, writes, monkeypatch
):
    monkeypatch.setattr(mirror_format, "PART_BYTES", 20_000)
    monkeypatch.setattr(mirror_format, "SEGMENT_BYTES", 1000)
    train(tmp_path / "a", mirror, 8, with_teacher())
    frozen = part_of(mirror, "step-00000008", next(tmp_path.glob("a/*/*8/frozen-*")).name)
    assert frozen.with_suffix(".3").exists()
    # As a kill leaves it: the journal is some segments past the newest checkpoint.
    for name in ("step-00000006", "step-00000008"):
        shutil.rmtree(mirror / "checkpoints" / name)
    writes.clear()
    assert train(tmp_path / "b", mirror, 6, with_teacher(1)) == plain_loop(linear(), 6)[4:]
    assert not [name for name in writes if frozen.stem in name or name == "journal.jsonl"]
    joined = b"".join(path.read_bytes() for path in sorted(mirror.glob("journal.jsonl*")))
    assert joined == (tmp_path / "b/journal.jsonl").read_bytes()
    assert steps_in(tmp_path / "b") == list(range(6))


@pytest.mark.slow
def test_after_each_write_the_mirror_is_one_to_resume_from(tmp_path, mirror, writes):
    copies = []

    def copy(name):
        if name.endswith(("manifest.json", "jsonl")):
            copies.append(shutil.copytree(mirror, tmp_path / f"copy{len(copies)}"))

    writes.before = copy
    for until in (1, 2, 3):
        train(tmp_path / "a", mirror, until, best_at=(1, 2, 3), keep_checkpoints=1)
    writes.before, expected, starts = lambda name: None, plain_loop(linear(), 4), set()
    for each in copies:
        tail = train(folder := each.with_suffix(".run"), each, 4, best_at=(1, 2, 3))
        starts.add(start := 4 - len(tail))
        assert (tail, steps_in(folder)) == (expected[start:], [0, 1, 2, 3])
        assert json.loads((folder / "checkpoints/best/manifest.json").read_text())["step"] == 3
    assert starts >= {0, 1, 2}


def test_a_slow_upload_holds_up_no_step_and_outlasts_rotation(tmp_path, mirror, writes):
    has_begun, may_end = threading.Event(), threading.Event()

    def wait(name):
        if name.startswith("files/"):
            has_begun.set()
            assert may_end.wait(60)

    def after(step):
        if step.number == 2:
            assert has_begun.wait(60)
        if step.number == 8:
            assert "step-00000002" not in checkpoints(tmp_path / "a")
            may_end.set()

    writes.before = wait
    train(tmp_path / "a", mirror, 10, after=after, keep_checkpoints=1)
    assert "checkpoints/step-00000002/manifest.json" in writes
    assert mirrored(mirror) == {"step-00000010": 10}
    assert checkpoints(tmp_path / "a") == ["step-00000010"]


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_last_upload_that_fails_is_reported_and_made_by_the_next_start(
    tmp_path, mirror, writes, monkeypatch, caplog, fault
):
    train(tmp_path / "a", mirror, 2)
    is_over = threading.Event()

    def fail(name):
        is_over.wait(60 if fault == "hangs" else 0)
        raise OSError("no space")

    with monkeypatch.context() as patch:
        patch.setattr(uploader, "PATIENCE_S", 0.1)
        patch.setattr(uploader, "_ANSWER_S", 0.1)
        patch.setattr(writes, "before", fail)
        train(tmp_path / "a", mirror, 4)
        is_over.set()
        wait_until(lambda: "samerun-mirror" not in [t.name for t in threading.enumerate()], "it")
    assert caplog.text.count("the last upload did not reach the mirror") == 1
    assert mirrored(mirror) == {"step-00000002": 2}
    assert train(tmp_path / "a", mirror, 4) == []
    assert mirrored(mirror) == {"step-00000002": 2, "step-00000004": 4}


def test_a_damaged_checkpoint_of_the_mirror_is_passed_over_and_replaced(tmp_path, mirror):
    train(tmp_path / "a", mirror, 4)
    part = part_of(mirror, "step-00000004")
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.warns(UserWarning, match=r"mirror .* is damaged \(in step-00000004, __0_0"):
        assert train(tmp_path / "b", mirror, 4) == plain_loop(linear(), 4)[2:]
    assert train(tmp_path / "c", mirror, 5) == plain_loop(linear(), 5)[4:]
    shutil.rmtree(mirror / "files")
    with pytest.raises(sr.ResumeError, match=r"Every checkpoint in the mirror .* is damaged"):
        train(tmp_path / "d", mirror, 6)


def test_the_mirror_replaces_checkpoints_that_share_a_damaged_file(tmp_path, mirror):
    train(tmp_path / "a", mirror, 4, with_teacher())
    os.truncate(next(tmp_path.glob("a/checkpoints/*/frozen-*")), 100)
    assert train(tmp_path / "a", mirror, 6, with_teacher(1)) == plain_loop(linear(), 6)[4:]


def test_a_damaged_checkpoint_is_not_sent_and_displaces_none(tmp_path, mirror, caplog):
    train(tmp_path / "a", mirror, 2, keep_checkpoints=1)
    train(tmp_path / "a", None, 4)
    os.truncate(tmp_path / "a/checkpoints/step-00000004/__0_0.distcp", 100)
    with pytest.warns(UserWarning, match="falls back"):
        linear().run(tmp_path / "a", mirror=mirror, keep_checkpoints=1)
    wait_until(lambda: "samerun-mirror" not in [t.name for t in threading.enumerate()], "it")
    assert "step-00000004 is not sent" in caplog.text
    assert mirrored(mirror) == {"step-00000002": 2}


def test_a_stale_folder_takes_the_mirrors_newer_checkpoint(tmp_path, mirror, caplog):
    train(tmp_path / "a", mirror, 2, best_at=[1])
    train(tmp_path / "b", mirror, 6, best_at=[5])
    assert train(tmp_path / "a", mirror, 8) == plain_loop(linear(), 8)[6:]
    assert "which is ahead of the folder's step 2" in caplog.text
    assert (steps_in(tmp_path / "a"), mirrored(mirror)["best"]) == (list(range(8)), 5)


@pytest.mark.parametrize("folder", ["a", "fetched"])
def test_going_back_in_the_folder_takes_the_mirror_back_too(tmp_path, mirror, folder):
    def poison(step):
        if step.number == 2:
            job.model[0].weight.data.fill_(float("nan"))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(NaN|not finite)")
        train(tmp_path / "a", mirror, 8, job := linear(), after=poison)
        train(tmp_path / folder, mirror, 8)
    for name in checkpoints(tmp_path / folder)[1:]:
        shutil.rmtree(tmp_path / folder / "checkpoints" / name)
    assert train(tmp_path / folder, mirror, 2) == []
    assert "step-00000008" in mirrored(mirror)  # Until the run has something to put in its place.
    assert train(tmp_path / folder, mirror, 3) == plain_loop(linear(), 3)[2:]
    assert mirrored(mirror) == {"step-00000002": 2, "step-00000003": 3}
    assert train(tmp_path / "c", mirror, 5) == plain_loop(linear(), 5)[3:]


def test_a_mirror_that_has_vanished_is_reported_and_filled_again(tmp_path, mirror, caplog):
    train(tmp_path / "a", mirror, 2)
    assert not caplog.text
    shutil.rmtree(mirror)
    train(tmp_path / "a", mirror, 3)
    assert caplog.text.count("is empty, though this run has been mirrored before") == 1
    assert mirrored(mirror) == {"step-00000002": 2, "step-00000003": 3}


def test_a_branch_is_refused_its_parents_mirror_and_a_mirror_is_no_folder(tmp_path, mirror):
    train(tmp_path / "a", mirror, 2, best_at=[1])
    for parent in ("a", "a/checkpoints/best"):
        with pytest.raises(sr.ResumeError, match="would continue and overwrite its parent"):
            linear().run(tmp_path / "b", mirror=mirror, start_from=tmp_path / parent)
    for parent in (mirror, mirror / "checkpoints/best"):
        with pytest.raises(sr.ResumeError, match="is a mirror"):
            linear().run(tmp_path / "b", start_from=parent)
    with pytest.raises(sr.ResumeError, match="is a mirror"):
        linear().run(mirror)


def test_of_two_live_writers_the_earlier_stops_but_a_reader_displaces_nobody(
    tmp_path, mirror, caplog
):
    job = linear()
    first = job.run(tmp_path / "a", mirror=mirror)
    run_loop(job, first, 2)
    for _ in range(2):
        assert train(tmp_path / "reader", mirror, 2) == []
    run_loop(job, first, 3)
    assert "step-00000003" in mirrored(mirror)
    train(tmp_path / "b", mirror, 4)
    before = contents(mirror)
    run_loop(job, first, 9)
    assert contents(mirror) == before
    assert "Another process has written this run" in caplog.text


def test_a_place_that_is_not_this_runs_is_refused_and_left_alone(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(fetcher, "FIRST_CONTACT_S", 0.01)
    train(tmp_path / "a", mirror, 2)
    train(tmp_path / "other", None, 4)
    (tmp_path / "file").touch()
    before = contents(mirror), contents(tmp_path / "a")
    for folder, place, error, message in [
        ("other", mirror, sr.ResumeError, "holds another run"),
        ("new", tmp_path / "a", sr.ResumeError, "A run's folder, or a copy of one, cannot be"),
        ("new", tmp_path / "new/copy", ValueError, "is in the run's own folder"),
        ("new", tmp_path / "file", OSError, "no telling whether this run has begun"),
        ("new", "https://me:secret@127.0.0.1/a?key=secret", ValueError, "cannot list files"),
        ("new", "s3://me:secret@bucket/a", ValueError, "has credentials"),
        ("new", f"ftp://me:secret@127.0.0.1:{free_port()}/a", OSError, "no telling whether"),
        ("new", "", ValueError, "empty string"),
        ("new", True, TypeError, "must be a str or a Path"),
    ]:
        with pytest.raises(error, match=message) as caught:
            linear().run(tmp_path / folder, mirror=place)
        assert "secret" not in str(caught.value)
    assert (contents(mirror), contents(tmp_path / "a")) == before
    header = json.loads((mirror / "mirror.json").read_text())
    (mirror / "mirror.json").write_text(json.dumps({**header, "version": 2}))
    with pytest.raises(sr.ResumeError, match=r"version 2.*Upgrade"):
        linear().run(tmp_path / "new", mirror=mirror)


def test_any_file_system_of_fsspec_serves(tmp_path):
    url = f"memory://{tmp_path.name}/run/"
    head = train(tmp_path / "a", url, 5, keep_checkpoints=1)
    assert head + train(tmp_path / "b", url, 6) == plain_loop(linear(), 6)
    stored = folders.open_folder(url, "The mirror").sizes("checkpoints/", deep=True)
    assert sorted(stored) == [f"checkpoints/step-0000000{n}/manifest.json" for n in (5, 6)]


def test_the_mirror_comes_before_start_from_and_keeps_a_stop(tmp_path, mirror):
    train(parent := tmp_path / "parent", None, 2)
    job = linear()
    run = job.run(tmp_path / "a", mirror=mirror, start_from=parent)
    run_loop(job, run, 9, lambda step: step.number == 3 and run.stop())
    shutil.rmtree(parent)
    assert train(tmp_path / "b", mirror, 9, start_from=parent) == []
    assert train(tmp_path / "c", mirror, 10, start_from=parent) == plain_loop(linear(), 10)[4:]


@pytest.mark.slow
def test_sharded_ranks_continue_from_the_mirror_and_wait_for_it_after_sigterm(tmp_path, mirror):
    train(tmp_path / "a", mirror, 2)

    def rank_main(rank):
        init()
        kind = type(folders.open_folder(".", "A folder"))
        kind.put = lambda *arguments, put=kind.put: time.sleep(0.05) or put(*arguments)
        job, mesh = linear(seed=1), init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        fully_shard(job.model, mesh=mesh)
        job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.05)
        with pytest.raises(ValueError, match="mirror"):
            job.run(tmp_path / "b", mirror=mirror if rank else None, mesh=mesh)
        job.before = lambda step: step.number == 4 and rank and signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            train(tmp_path / "b", mirror, 9, job, mesh=mesh)
        return max(mirrored(mirror).values())

    assert forked.values(2, rank_main) == [5, 5]
    assert train(tmp_path / "c", mirror, 7) == plain_loop(linear(), 7)[5:]
    assert steps_in(tmp_path / "c") == list(range(7))


def test_a_version_1_mirror_with_frozen_weights_opens_whole(tmp_path):
    golden = TESTS / "golden/mirror-v1"
    job = linear(seed=1)
    job.extras = {"teacher": nn.Linear(3, 2).requires_grad_(False)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*under other conditions")  # on another kind of CPU
        run = job.run(tmp_path / "run", mirror=shutil.copytree(golden / "mirror", tmp_path / "m"))
    assert {
        "digest": run.digest(),
        "teacher": weights(job.extras["teacher"]),
        "checkpoints": checkpoints(tmp_path / "run"),
        "losses": sr.history(tmp_path / "run")["loss"].to_pylist(),
    } == json.loads((golden / "expected.json").read_text())
    assert len(list(tmp_path.glob("run/checkpoints/*/frozen-*"))) == 2
