"""A run's mirror on a real MinIO, which the tests start on loopback."""

import json
import os
import random
import signal
import threading

import pytest
from torch import nn

import samerun as sr
from samerun._run_folder.mirror import fetcher, uploader
from samerun._storage.remote.s3 import S3Store

import forked
from harness import free_port, wait_until
from servers import everything_said, isolate
from workloads import checkpoints, linear, plain_loop, run_loop

pytestmark = [pytest.mark.engines, pytest.mark.usefixtures("minio")]


def mirrored(minio, bucket):
    listed = minio.client.list_objects_v2(Bucket=bucket, Prefix="run/checkpoints/")
    return [entry["Key"].split("/")[2] for entry in listed.get("Contents", ())]


def step_of_best(folder):
    return json.loads((folder / "checkpoints/best/manifest.json").read_text())["step"]


def large(seed=0):
    """A job whose checkpoints take two parts, both of which change with each step."""
    job = linear(seed=seed)
    job.extras = {"average": (average := nn.Embedding(1500, 1000))}
    job.before = lambda step: average.weight.data.add_(1)
    return job


def test_a_kill_in_mid_upload_leaves_the_previous_checkpoint_and_the_previous_best(
    tmp_path, minio, bucket
):
    url, environment = f"s3://{bucket}/run", {n: v for n, v in os.environ.items() if "AWS_" in n}

    def rank_main(rank):
        # The fork server has the environment of the time at which it started.
        isolate(pytest.MonkeyPatch(), tmp_path)
        os.environ.update(environment)
        job = large()
        run = job.run(tmp_path / "a", mirror=url, keep_checkpoints=1)
        run_loop(job, run, 2, lambda step: step.number == 1 and run.save("best"))

        def put_or_die(store, location, data, put=S3Store.put):
            if not location.endswith(".1"):
                put(store, location, data)
            if len(data) == 4 << 20:
                os.kill(os.getpid(), signal.SIGKILL)
            if location.endswith(".1"):
                signal.pause()

        S3Store.put = put_or_die
        run_loop(job, run, 4, lambda step: step.number == 3 and run.save("best"))

    killed, other = forked.endings(2, rank_main)
    assert killed.code == -signal.SIGKILL, killed.trace
    assert "lost contact" in str(other.error)
    assert step_of_best(tmp_path / "a") == 4
    job, plain = large(seed=1), large()
    run = job.run(tmp_path / "b", mirror=url, keep_checkpoints=1)
    assert (checkpoints(tmp_path / "b"), step_of_best(tmp_path / "b")) == (
        ["best", "step-00000002"],
        2,
    )
    assert run_loop(job, run, 5) == plain_loop(plain, 5)[2:]
    assert job.extras["average"].weight.equal(plain.extras["average"].weight)
    assert sr.history(tmp_path / "b")["step"].to_pylist() == list(range(5))
    assert mirrored(minio, bucket) == ["best", "step-00000005"]
    parts = minio.client.list_objects_v2(Bucket=bucket, Prefix="run/files/")["Contents"]
    assert sum(part["Size"] > 1 << 20 for part in parts) == 4  # None of the killed upload's.


def test_training_outlasts_an_outage_and_the_mirror_catches_up(
    tmp_path, minio, bucket, caplog, monkeypatch
):
    monkeypatch.setattr(uploader, "RETRY_S", 0.1)
    url, job = f"s3://{bucket}/run", linear()
    run = job.run(tmp_path / "a", mirror=url, checkpoint_every=2, keep_checkpoints=2)

    def after(step):
        if step.number == 3:
            wait_until(lambda: mirrored(minio, bucket), "the first checkpoint")
            minio.stop()
        if step.number == 6:
            run.save("best")
        if step.number == 20:
            state = random.getstate()
            wait_until(lambda: "falling behind" in caplog.text, "the warning")
            visible = [name for name in checkpoints(tmp_path / "a") if name[0] != "."]
            assert visible == ["best", "step-00000018", "step-00000020"]
            minio.start()
            wait_until(lambda: "has caught up" in caplog.text, "the mirror")
            assert random.getstate() == state  # The uploads draw none of the script's numbers.
            assert mirrored(minio, bucket) == visible

    head = run_loop(job, run, 22, after)
    assert caplog.text.count("falling behind") == 1
    job = linear(seed=1)
    assert head + run_loop(job, job.run(tmp_path / "b", mirror=url), 24) == plain_loop(linear(), 24)
    assert step_of_best(tmp_path / "b") == 7


@pytest.mark.parametrize("fault", ["no answer", "wrong secret", "no bucket"])
def test_only_a_folder_with_a_checkpoint_starts_without_its_mirror(
    tmp_path, bucket, monkeypatch, caplog, fault
):
    url, job = f"s3://{bucket}/run", linear()
    run_loop(job, job.run(tmp_path / "a", mirror=url), 2)
    monkeypatch.setattr(fetcher, "FIRST_CONTACT_S", 0.1)
    monkeypatch.setattr(uploader, "PATIENCE_S", 0.1)
    monkeypatch.setattr(uploader, "RETRY_S", 0.01)
    if fault == "no answer":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    elif fault == "wrong secret":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    else:
        url = "s3://no-such-bucket/run"
    with pytest.raises(OSError, match="no telling whether this run has begun") as caught:
        linear().run(tmp_path / "b", mirror=url)
    job = linear(seed=1)
    assert run_loop(job, job.run(tmp_path / "a", mirror=url), 3) == plain_loop(linear(), 3)[2:]
    assert "the last upload did not reach the mirror" in caplog.text
    assert "a-wrong-secret" not in everything_said(caught.value) + caplog.text
    wait_until(lambda: "samerun-mirror" not in [t.name for t in threading.enumerate()], "its end")
