"""Keras on each back end: two real processes that end by SIGKILL, and then one that resumes."""

import functools
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from engines.conftest import Sandbox

pytestmark = pytest.mark.engines

JOB = Path(__file__).with_name("keras_job.py")
loader_of = runpy.run_path(str(JOB))["loader_of"]

_reports = {}


@pytest.fixture(params=["tensorflow", "jax", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def reports(backend, request):
    Sandbox.require(modules=["keras", backend])
    if backend not in _reports:
        sandbox = request.getfixturevalue("sandbox")  # which may skip, and that is no failure
        _reports[backend] = None
        _reports[backend] = launch(sandbox, backend)
    assert _reports[backend], "The processes failed: see this back end's first test."
    return _reports[backend]


def launch(sandbox, backend):
    env, command = {"KERAS_BACKEND": backend}, [sys.executable, JOB, sandbox.folder]
    if backend != "tensorflow":
        killed = ["sh", "-c", '"$@"; test $? = 137', "sh", *command]
        for finish in [sandbox.start(*killed, rank, env=env) for rank in (0, 1)]:
            finish()
    sandbox.run(*command, "alone", env=env)
    return {path.stem: json.loads(path.read_text()) for path in sandbox.folder.glob("*.json")}


def result(reports, process, name):
    found = reports[process][name]
    assert not (isinstance(found, dict) and "failed" in found), found["failed"]
    return found


@pytest.fixture
def alone(reports):
    return functools.partial(result, reports, "alone")


@pytest.fixture
def ranks(reports):
    return lambda name: [result(reports, rank, name) for rank in "01"]


two_processes = pytest.mark.parametrize("backend", ["jax", "torch"])


def log_of(loader, until):
    return [step.batch[0].sum(axis=0).tolist() for step in loader.steps(until)]


def test_fit_takes_the_loaders_batches_epoch_after_epoch(alone):
    assert alone("whole")["log"] == log_of(loader_of(), 40)
    assert alone("whole")["step"] == 40
    assert alone("whole stream")["log"] == log_of(loader_of("stream"), 40)


def test_after_stopping_at_step_7_of_20_the_next_batch_is_the_eighth(alone):
    assert alone("by hand")["log"] == log_of(loader_of(), 40)[7:]


@pytest.mark.parametrize(("stop", "epochs"), [(7, [0, 1]), (19, [0, 1]), (20, [1])])
def test_a_backup_resumes_to_the_weights_of_an_unbroken_run(alone, stop, epochs):
    first, second = alone(f"stop {stop}")
    assert (first["step"], second["epochs"]) == (stop, epochs)
    assert second["log"] == log_of(loader_of(), 40)
    assert second["weights"] == alone("whole")["weights"]


def test_skipped_steps_mixes_and_streams_resume(alone):
    skips = [range(3, 5), range(18, 22)]
    assert alone("skips")[1]["log"] == log_of(loader_of(skip_steps=skips), 40)
    for kind in ("mix", "stream"):
        assert alone(kind)[1]["log"] == log_of(loader_of(kind), 30)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_steps_per_execution_resumes(alone):
    first, second = alone("groups")
    assert first["step"] == 6
    assert second["log"] == log_of(loader_of(), 40)


def test_validation_and_predict_count_each_sample_once(alone):
    report = alone("validated")
    assert report["log"] == log_of(loader_of(rows=3), 2)  # A peek took a whole epoch.
    assert report["reported"] == pytest.approx(report["expected"], rel=1e-5)
    assert report["predicted"] == report["outputs"]


def test_other_data_is_refused_unless_on_change_allows_it(alone):
    error, report = alone("changed")
    assert "on_change" in error
    small = loader_of(rows=12)
    assert report["log"] == log_of(loader_of(), 7) + log_of(small, 6)[3:]


def test_the_golden_backup_resumes_and_a_newer_one_is_refused(alone):
    report = alone("golden")
    assert report["resumed"]["log"] == log_of(loader_of(), 40)
    old, new = report["notes"]
    assert new == old
    assert "Upgrade samerun" in report["newer"]


def test_what_keras_would_ignore_is_refused(alone):
    assert "(inputs, targets, weights)" in alone("class_weight")
    assert "Unrecognized data type" in alone("bare")


def test_the_example_runs(alone):
    assert alone("example") is None


def errors_of(rows):
    x, y = map(np.concatenate, zip(*loader_of(rows=rows), strict=True))
    errors = x.sum(axis=1) * 0.001 - y[:, 0]
    return pytest.approx([np.mean(errors**2), np.mean(abs(errors))], rel=1e-5)


@two_processes
def test_two_processes_count_no_filler(ranks, backend):
    assert ranks("padded") == [[errors_of(9)] * 2] * 2
    assert all("weighted_metrics" in error for error in ranks("metrics"))
    assert all("last_batch='pad'" in error for error in ranks("empty"))
    if backend == "torch":
        assert ranks("kept") == [[errors_of(11)] * 2] * 2
    else:
        assert all("unequal shares" in error for error in ranks("kept"))


@two_processes
def test_two_processes_share_each_global_batch(ranks, backend):
    logs = [report["log"] for report in ranks("whole")]
    # JAX sums over the global array; under torch each process logs its own rows.
    log = logs[0] if backend == "jax" else np.add(*logs).tolist()
    assert log == log_of(loader_of(size=8, last_batch="pad"), 20)


@two_processes
def test_processes_that_find_different_backups_all_stop(ranks):
    assert all("a folder that they all share" in error for error in ranks("apart"))


@two_processes
def test_two_killed_processes_resume_as_one(alone):
    report = alone("resized")
    assert report["epochs"] == [1]
    assert len(report["log"]) == 20
    assert report["log"][13:] == log_of(loader_of(size=8), 20)[13:]
