"""`Run` on a `Mix`, on a `Stream`, on data that grows, and with steps left out."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

import samerun as sr
from samerun.torch._agreement import raw_digest

import forked
from workloads import journal, linear, loader_of, plain_loop, run_loop

ROWS = np.random.RandomState(0).randn(90, 5).astype(np.float32)


def job_on(data, **options):
    job = linear()
    job.loader = loader_of(data, **options)
    return job


def train(ranks, folder, make_job, until, **options):
    def rank_main(rank):
        job = make_job()
        return run_loop(job, job.run(folder, **options), until)

    return forked.values(ranks, rank_main)[-1]


def events(folder, name):
    return [line for line in journal(folder) if line.get("event") == name]


def on_mix():
    mix = sr.Mix({"a": ROWS[:20], "b": ROWS[20:29]}, weights={"a": 2, "b": 1})
    return job_on(mix, skip_steps=[range(2, 4), range(7, 12)])


def on_stream():
    stream = sr.Stream(lambda: iter(ROWS[:29])).map(lambda row: row * sr.rng().random(dtype="f"))
    return job_on(stream, shuffle=False, skip_steps=[range(2, 4), range(7, 12)])


@pytest.mark.parametrize("make_job", [on_mix, on_stream])
@pytest.mark.slow
def test_the_plain_loops_bits_hold_across_a_resize_and_skipped_steps(tmp_path, make_job):
    [whole] = forked.values(1, lambda rank: plain_loop(make_job(), 9))
    assert train(2, tmp_path, make_job, 5) + train(3, tmp_path, make_job, 9) == whole
    assert [line["step"] for line in journal(tmp_path) if "step" in line] == [0, 1, 4, 5, 6]
    assert [(e["at_step"], e["until"]) for e in events(tmp_path, "skip")] == [(2, 4), (7, 9)]


def test_a_run_extends_on_request_and_journals_it(tmp_path):
    def by_hand(rank):
        job = job_on(ROWS[:50])
        head, state = plain_loop(job, 2), job.loader.state_dict()
        job.loader = loader_of(ROWS)
        job.loader.load_state_dict(state, on_change="extend")
        return head + plain_loop(job, 10)

    def grown():
        return job_on(ROWS)

    head = train(2, tmp_path, lambda: job_on(ROWS[:50]), 2)
    [error] = forked.errors(1, lambda rank: grown().run(tmp_path))
    assert "on_change='extend'" in str(error)
    middle = train(3, tmp_path, grown, 4, on_change="extend")
    assert [head + middle + train(1, tmp_path, grown, 10)] == forked.values(1, by_hand)
    [change] = events(tmp_path, "change")
    assert (change["at_step"], change["on_change"]) == (2, "extend")
    assert "had 50 samples and has 90" in change["reason"]


def test_a_stream_that_shards_itself_is_refused_on_all_ranks(tmp_path):
    def rank_main(rank):
        sharded = loader_of(sr.Stream(lambda: iter(ROWS[rank::2])), shuffle=False)
        run = job_on(sr.Stream(ROWS), shuffle=False).run(tmp_path / "whole")
        assert [step.size for step in run.steps()] == [14] * 6 + [6]
        assert run.evaluate(loader_of(sr.Stream(ROWS), shuffle=False), lambda b: {"n": len(b)}) == {
            "n": 90
        }
        with pytest.raises(ValueError, match="other raw items on rank 1"):
            run.evaluate(sharded, lambda batch: {"n": len(batch)})
        next(linear().run(tmp_path / "sharded", loader=sharded).steps())

    for error in forked.errors(2, rank_main):
        assert "other raw items on rank 1 than on rank 0, in step 0" in str(error)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: pa.record_batch({"x": [n]}),
        lambda n: {"day": datetime.date(2000, 1, n)},
        lambda n: {str(n), "x"},
        decimal.Decimal,
        bytearray,
        range,
    ],
)
def test_ranks_compare_what_raw_items_hold_and_not_just_their_types(make):
    def digest(number):
        stream = sr.Stream([make(number)]).map(callable)
        return raw_digest(sr.Loader(stream, global_batch_size=1).step(0))

    assert digest(1) == digest(1) != digest(2)
