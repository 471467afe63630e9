"""Ctrl-C anywhere in a step and then the loop again, as in a notebook; SIGTERM in a long wait."""

import contextlib
import copy
import os
import signal
import time

import numpy as np
import pytest
import torch

import samerun as sr
from samerun.torch._checkpoints import format as checkpoint_format

import forked
from harness import is_running, wait_until
from workloads import checkpoints, convnet, linear, loader_of, plain_loop, run_loop, weights

PLACES = ["start", "in backward", "optimizer", "scheduler", "zero_grad", "average", "end"]


def averaged(job):
    scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda step: 1 / (1 + step))
    job.extras = {"scheduler": scheduler, "average": copy.deepcopy(job.model).requires_grad_(False)}
    return job


def loop(job, run, until, interrupt=None, set_to_none=True):
    """Raise KeyboardInterrupt at `interrupt`, a step and the place before which it comes."""
    calls = []

    def pass_by(place):
        if interrupt == (step.number, place):
            raise KeyboardInterrupt

    def loss_fn(batch):
        calls.append(step.number)
        loss = job.loss_fn(batch)
        if calls.count(step.number) == 1 + (step.size > 2):
            pass_by("in backward")
        return loss

    for step in run.steps(until):
        pass_by("start")
        run.backward(step, loss_fn)
        pass_by("optimizer")
        job.optimizer.step()
        pass_by("scheduler")
        job.extras["scheduler"].step()
        pass_by("zero_grad")
        job.optimizer.zero_grad(set_to_none)
        pass_by("average")
        for mean, new in zip(job.extras["average"].parameters(), job.model.parameters()):  # noqa: B905
            mean.lerp_(new.detach(), 0.1)
        pass_by("end")
    return run.digest(), weights(job.extras["average"])


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("place", PLACES)
def test_ctrl_c_gives_the_unbroken_run_or_an_error_whose_advice_does(
    tmp_path, place, at, set_to_none
):
    def start(name):
        job = averaged(convnet())
        return job, job.run(tmp_path / name, checkpoint_every=1)

    expected = loop(*start("unbroken"), 4, None, set_to_none)
    job, run = start("broken")
    with pytest.raises(KeyboardInterrupt):
        loop(job, run, 4, (at, place), set_to_none)
    if place not in ("start", "in backward", "end"):
        with pytest.raises(RuntimeError, match=f"middle of step {at}.*{place}.*make a new Run"):
            loop(job, run, 4, None, set_to_none)
        job, run = start("broken")
    assert loop(job, run, 4, None, set_to_none) == expected


def test_a_step_that_is_finished_by_hand_goes_on(tmp_path):
    job = linear()
    job.max_norm, run = None, job.run(tmp_path)
    for step in run.steps(4):
        run.backward(step, job.loss_fn)
        if step.number == 1:
            break
        job.update(step)
    job.update(step)
    plain = linear()
    plain.max_norm = None
    assert run_loop(job, run, 4) == plain_loop(plain, 4)[2:]


def test_saving_a_half_done_step_is_warned_of(tmp_path):
    job = linear()
    run = job.run(tmp_path)
    for step in run.steps(4):
        run.backward(step, job.loss_fn)
        break
    with pytest.warns(UserWarning, match=r"middle of step 0.*before optimizer.step\(\)"):
        list(run.steps(1))
    assert checkpoints(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize("at", [0, 1, 2, 3])
def test_a_break_at_the_end_of_any_body_is_sound(tmp_path, at):
    """The gradients are cleared first, and the scheduler steps once an epoch."""

    def train(name, breaks):
        job = averaged(linear())
        run = job.run(tmp_path / name)
        for _ in range(2):
            for step in run.steps(7):
                job.optimizer.zero_grad()
                run.backward(step, job.loss_fn)
                job.optimizer.step()
                if (step.number + 1) % len(job.loader) == 0:
                    job.extras["scheduler"].step()
                if step.number == breaks:
                    break
        return run.digest()

    assert train("broken", at) == train("unbroken", None)


def test_ctrl_c_in_backward_on_several_ranks_is_refused_afterwards(tmp_path):
    def interrupted(batch):
        raise KeyboardInterrupt

    def rank_main(rank):
        job = linear()
        run = job.run(tmp_path)
        with pytest.raises(KeyboardInterrupt):
            run.backward(job.loader.step(0), interrupted)
        run_loop(job, run, 1)

    for error in forked.errors(2, rank_main):
        assert "interrupted in step 0" in str(error)


@pytest.mark.parametrize("then", ["saves", "trains"])
@pytest.mark.parametrize("extra", ["average", "scheduler"])
def test_early_stopping_before_a_rare_update_is_not_refused(tmp_path, extra, then):
    run = (job := averaged(linear())).run(tmp_path)
    for step in run.steps(20):
        run.backward(step, job.loss_fn)
        job.optimizer.step()
        job.optimizer.zero_grad()
        if step.number == 8:
            break
        if step.number % 3 == 2 and extra == "average":
            job.extras["average"].load_state_dict(job.model.state_dict())
        elif step.number % 3 == 2:
            job.extras["scheduler"].step()
    until = 9 if then == "saves" else 10
    skipped = pytest.warns(UserWarning, match=r"step 8 before .*'scheduler'.*goes on without")
    with skipped if (extra, then) == ("scheduler", "trains") else contextlib.nullcontext():
        list(run.steps(until))
    assert checkpoints(tmp_path) == [f"step-{until:08}"]


def test_an_update_that_each_step_has_come_to_make_is_missed(tmp_path):
    run = (job := averaged(linear())).run(tmp_path)
    for step in run.steps(20):
        run.backward(step, job.loss_fn)
        job.optimizer.step()
        job.optimizer.zero_grad()
        if step.number == 8:
            break
        if step.number >= 5:
            job.extras["average"].load_state_dict(job.model.state_dict())
    with pytest.raises(RuntimeError, match=r"middle of step 8.*average"):
        list(run.steps(10))


class Hanging:
    """Never returns a row of rank 1 in step 3, and says which process is stuck on it."""

    def __init__(self, note):
        self.note = note

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 14 and self.note is not None:
            self.note.write_text(str(os.getpid()))
            time.sleep(600)
        return np.full(5, index / 40, np.float32)


def hanging(note, workers=0):
    job = linear()
    data = sr.Dataset(Hanging(note), fingerprint="rows")
    job.loader = loader_of(data, global_batch_size=4, shuffle=False, workers=workers)
    return job


@pytest.mark.parametrize(
    ("ranks", "workers", "told"),
    [
        (1, 0, [0]),
        pytest.param(1, 1, [0], marks=pytest.mark.slow),
        pytest.param(2, 1, [0, 1], marks=pytest.mark.slow),
        (2, 0, [0]),
    ],
)
def test_sigterm_ends_a_wait_for_a_hung_reader_and_saves(tmp_path, ranks, workers, told):
    folder, note = tmp_path / "run", tmp_path / "stuck"

    def rank_main(rank):
        job = hanging(note, workers)
        run_loop(job, job.run(folder), 9, lambda step: (tmp_path / str(step.number)).touch())

    with forked.start(ranks, rank_main) as started:
        stuck = int(wait_until(lambda: note.exists() and note.read_text(), "the reader to hang"))
        wait_until((tmp_path / "2").exists, "step 2")
        time.sleep(0.3)
        for rank in told:
            os.kill(started[rank].pid, signal.SIGTERM)
        assert [rank.wait(60).code for rank in started] == [143] * ranks
    assert not is_running(stuck)
    assert checkpoints(folder) == ["step-00000003"]
    assert not list(folder.glob(".stop*"))
    job = hanging(None)
    assert run_loop(job, job.run(folder), 6) == plain_loop(hanging(None), 6)[3:]


def cell(job, run, stops, *, at=None, every=1):
    for until in stops:
        for step in run.steps(until):
            run.backward(step, job.loss_fn)
            if step.number == at:
                raise KeyboardInterrupt
            if (step.number + 1) % every == 0:
                job.update(step)
    return run.digest()


@pytest.mark.parametrize(
    ("stops", "at", "every"), [((2, 4, 6), 2, 1), ((2, 4, 6), 3, 1), ((6,), 5, 1), ((9,), 5, 3)]
)
def test_a_half_done_step_is_not_saved_by_any_loop_of_the_cell(tmp_path, stops, at, every):
    def start(name):
        return (job := linear()), job.run(tmp_path / name)

    job, run = start("broken")
    with pytest.raises(KeyboardInterrupt):
        cell(job, run, stops, at=at, every=every)
    with pytest.raises(RuntimeError, match=f"middle of step {at}.*make a new Run"):
        cell(job, run, stops, every=every)
    expected = cell(*start("unbroken"), stops, every=every)
    assert cell(*start("broken"), stops, every=every) == expected


def test_a_new_run_on_a_half_stepped_model_warns_if_no_checkpoint_restores_it(tmp_path):
    job = linear()
    with pytest.raises(KeyboardInterrupt):
        cell(job, job.run(tmp_path), [4], at=2)
    with pytest.warns(UserWarning, match="middle of a step.*no checkpoint"):
        job.run(tmp_path)


def test_ctrl_c_while_the_loop_waits_for_a_checkpoint_leaves_it_whole(tmp_path):
    def rank_main(rank):
        def slowly(*arguments, write=checkpoint_format.write_pieces):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
            return write(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        run = (job := linear()).run(tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoint_format, "write_pieces", slowly)
            with pytest.raises(KeyboardInterrupt):
                run_loop(job, run, 2)
        return checkpoints(tmp_path), run_loop(job, run, 2), len(run_loop(job, run, 3))

    assert forked.values(1, rank_main) == [(["step-00000002"], [], 1)]
