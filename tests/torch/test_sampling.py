"""`Run` with weights, lengths, changing batch sizes and a `Mix` that shuffles within its steps."""

import os
import signal
import warnings

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samerun as sr
import samerun.torch

import forked
from workloads import journal, linear, loader_of, plain_loop, run_loop, weights

SIZES, STEPS = {0: 4, 3: 14, 6: 9}, 9
LENGTHS = np.arange(30) * 7 % 11


def job_of(kind, **changed):
    rows = np.random.RandomState(0).randn(30, 5).astype(np.float32)
    data = sr.Dataset(rows).map(lambda row: row + np.float32(np.random.rand()))
    options = {"global_batch_size": SIZES, "lengths": LENGTHS, "weights": LENGTHS % 4}
    if kind == "mix":
        data = sr.Mix({"a": data, "b": rows}, weights={"a": 2, "b": 1}, shuffle_within_step=True)
        options = {"global_batch_size": SIZES}
    elif kind == "padded":
        options |= {"weights": None, "last_batch": "pad"}
    job = linear()
    job.loader = loader_of(data, **options | changed)
    return job


def script(folder, kind, *, kill_at=None, shards=0):
    def rank_main(rank):
        job, options = job_of(kind), {}
        if shards:
            samerun.torch.init()
            options["mesh"] = init_device_mesh("cpu", (shards,), mesh_dim_names=("dp",))
            fully_shard(job.model, mesh=options["mesh"])
            job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.05)

        def kill(step):
            if step.number == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

        warnings.filterwarnings("ignore", "With last_batch='pad'")
        run = job.run(folder, checkpoint_every=2, **options)
        trace = run_loop(job, run, STEPS, kill)
        return len(trace), weights(job.model)

    return rank_main


@pytest.mark.parametrize(
    ("kind", "shards"),
    [
        ("padded", 0),
        pytest.param("weighted", 2, marks=pytest.mark.slow),
        pytest.param("mix", 0, marks=pytest.mark.slow),
    ],
)
def test_a_killed_and_resized_run_has_the_plain_loops_bits(tmp_path, kind, shards):
    ended = forked.endings(shards or 3, script(tmp_path / "a", kind, kill_at=6, shards=shards))
    assert all(each.code for each in ended)
    expected = plain_loop(job_of(kind), STEPS)
    for steps, found in forked.values(2, script(tmp_path / "a", kind)):
        assert steps < STEPS
        assert found == expected[-1]["weights"]
    forked.values(1, script(tmp_path / "b", kind))
    resumed, unbroken = (
        [line["samples"] for line in journal(tmp_path / name) if "samples" in line] for name in "ab"
    )
    assert resumed == unbroken
    assert len(set(resumed)) == STEPS


def test_epochs_end_by_themselves_and_a_schedule_extends_a_run_of_one_size(tmp_path):
    def rank_main(rank):
        job = job_of("weighted", global_batch_size=4)
        run_loop(job, job.run(tmp_path), 3)
        job = job_of("weighted")
        with pytest.raises(sr.ResumeError, match=r"global_batch_size was 4 and is \{0: 4, 3: 14"):
            job.run(tmp_path)
        run = job.run(tmp_path, on_change="extend")
        return [len(run_loop(job, run, None)) for _ in range(2)], weights(job.model)

    expected = [2, 3], plain_loop(job_of("weighted"), 8)[-1]["weights"]
    assert forked.values(1, rank_main) == [expected]


def test_ranks_must_agree_on_the_options_and_evaluations_take_each_sample_once(tmp_path):
    def rank_main(rank):
        for option, value in [
            ("weights", LENGTHS + rank),
            ("lengths", LENGTHS if rank else None),
            ("global_batch_size", {0: 4, 1000 + rank: 8}),
        ]:
            with pytest.raises(ValueError, match=rf"disagree in Run\(\): {option} is"):
                job_of("weighted", **{option: value}).run(tmp_path)
        job = linear()
        job.loader = loader_of(sr.Mix({"a": [1]}, weights={"a": 1}, shuffle_within_step=rank == 1))
        with pytest.raises(ValueError, match=r"disagree in Run\(\): shuffle_within_step is"):
            job.run(tmp_path)
        job = linear()
        run, drawn = job.run(tmp_path), loader_of(range(30), weights=LENGTHS)
        with pytest.raises(ValueError, match=r"evaluate\(\) takes each sample once.*weights="):
            run.evaluate(drawn, dict)
        with pytest.raises(ValueError, match=r"predict\(\) takes each sample once.*weights="):
            samerun.torch.predict(job.model, drawn, lambda ids: ids)
        options = {"global_batch_size": SIZES, "lengths": LENGTHS, "shuffle": False}
        loader = loader_of(range(30), last_batch="pad", **options)
        loader.set_epoch(1)
        totals = run.evaluate(loader, lambda ids: {"seen": torch.bincount(ids, minlength=30)})
        rows = samerun.torch.predict(job.model, loader, lambda ids: ids)
        return totals["seen"].tolist(), rows.tolist()

    assert forked.values(2, rank_main) == [([1] * 30, list(range(30)))] * 2
