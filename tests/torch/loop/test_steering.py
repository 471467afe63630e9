"""`run.save` and `run.stop`, in a loop's body, before a `break`, and between loops."""

import functools
import json
import os
import shutil
import signal
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import samerun as sr
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun.torch._loop import steering

import forked
from harness import TESTS
from workloads import checkpoints, journal, linear, loader_of, plain_loop, run_loop, weights


def manifest(folder, name):
    return json.loads((folder / "checkpoints" / name / "manifest.json").read_text())


def saved_weights(folder, name):
    model = linear(seed=99).model
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.load({"model": model.state_dict()}, checkpoint_id=folder / "checkpoints" / name)
    return weights(model)


def after(steps):
    return plain_loop(linear(), steps)[-1]["weights"]


def stops(folder):
    events = [line for line in journal(folder) if line.get("event") == "stop"]
    return [(event["at_step"], event["reason"]) for event in events]


def steer(folder, until, calls, job=None, **options):
    """Train, and call `calls[n](run)` at the end of step n. Return each step's record."""
    job = job or linear()
    run = job.run(folder, **options)
    return run_loop(job, run, until, lambda step: calls.get(step.number, id)(run))


def stop(run):
    run.stop()


def test_a_save_holds_the_end_of_its_step_whatever_else_is_due(tmp_path):
    job = linear()
    run = job.run(tmp_path, checkpoint_every=2, keep_checkpoints=1)
    names = {0: ["a", "best"], 1: ["b", "b", None], 2: ["best"], 6: ["last"]}
    job.before = lambda step: [run.save(name) for name in names.get(step.number, [])]
    assert run_loop(job, run, 7) == plain_loop(linear(), 7)
    assert checkpoints(tmp_path) == ["a", "b", "best", "last", "step-00000007"]
    for name, steps in {"a": 1, "b": 2, "best": 3, "last": 7}.items():
        assert saved_weights(tmp_path, name) == after(steps)
        assert manifest(tmp_path, name)["version"] == 1
    written = [line["at_step"] for line in journal(tmp_path) if line.get("event") == "checkpoint"]
    assert written == [1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("every", [None, 4])
def test_a_stopped_run_stays_finished_until_it_gets_a_larger_until(tmp_path, every):
    whole = plain_loop(linear(), 10)
    assert steer(tmp_path, 8, {3: stop}, checkpoint_every=every) == whole[:4]
    assert checkpoints(tmp_path) == ["step-00000004"]
    assert manifest(tmp_path, "step-00000004")["version"] == 2
    before = journal(tmp_path)
    assert [steer(tmp_path, until, {}) for until in (8, 6, 2, None)] == [[]] * 4
    assert journal(tmp_path) == before
    assert stops(tmp_path) == [(4, "run.stop()")]
    assert steer(tmp_path, 10, {}) == whole[4:]


def test_a_stop_holds_with_no_until_at_an_epochs_end_and_in_an_endless_mix(tmp_path):
    assert len(steer(tmp_path / "epoch", None, {2: stop})) == 3
    assert steer(tmp_path / "epoch", None, {}) == []

    def mixed():
        job = linear()
        sources = {"a": torch.ones(9, 5), "b": torch.zeros(7, 5)}
        job.loader = loader_of(sr.Mix(sources, weights={"a": 1, "b": 2}))
        return job

    assert len(steer(tmp_path / "mix", None, {4: stop}, mixed())) == 5
    assert steer(tmp_path / "mix", None, {5: stop}, mixed()) == []
    assert steer(tmp_path / "mix", 7, {}, mixed()) == plain_loop(mixed(), 7)[5:]


def test_a_later_loop_continues_a_stopped_run_and_the_stopped_one_never_goes_on(tmp_path, caplog):
    def script():
        job = linear()
        run = job.run(tmp_path)
        first = run_loop(job, run, 6, lambda step: step.number == 1 and run.stop())
        run.save("first")
        return job, run, first

    job, run, _ = script()
    run_loop(job, run, 9, lambda step: step.number == 3 and run.stop())
    assert "at step 2, but the larger until=9 continues it" in caplog.text
    assert script()[2] == []
    assert saved_weights(tmp_path, "first") == after(2)


def test_a_save_or_a_stop_before_a_break_is_kept_unless_the_step_is_half_done(tmp_path):
    job = linear()
    run = job.run(tmp_path)
    for step in run.steps(9):
        run.backward(step, job.loss_fn)
        run.clip_grad_norm(job.max_norm)
        job.update(step)
        if step.number == 1:
            run.save("best")
            run.stop()
            break
    assert saved_weights(tmp_path, "best") == after(2)
    assert steer(tmp_path, 9, {}) == []

    run = (job := linear()).run(tmp_path)
    steps = run.steps(10)
    run.backward(next(steps), job.loss_fn)
    run.save("best")
    with pytest.warns(UserWarning, match=r"no effect.*middle of step 2, before optimizer.step"):
        steps.close()
    with pytest.raises(RuntimeError, match="middle of step 2"):
        run.save("best")
    assert saved_weights(tmp_path, "best") == after(2)


def test_an_exception_after_a_save_keeps_it_and_the_step_is_repeated(tmp_path):
    with pytest.raises(ZeroDivisionError):
        steer(tmp_path, 4, {2: lambda run: run.save("best") or 1 / 0}, checkpoint_every=2)
    assert saved_weights(tmp_path, "best") == after(3)
    assert steer(tmp_path, 4, {}) == plain_loop(linear(), 4)[2:]


@pytest.mark.filterwarnings("ignore:The run continues from.*under other conditions")
def test_a_released_checkpoint_keeps_its_stop(tmp_path):
    shutil.copytree(TESTS / "golden/checkpoint-v2/run", tmp_path, dirs_exist_ok=True)
    assert [len(steer(tmp_path, until, {})) for until in (5, None, 6)] == [0, 0, 4]


def test_a_save_before_the_first_loop_is_not_replaced_after_a_resume(tmp_path, caplog):
    job = linear()
    run = job.run(tmp_path)
    with pytest.raises(ValueError, match="is a path"):
        run.save("../initial")
    run.save("initial")
    run_loop(job, run, 2)
    run = (job := linear()).run(tmp_path)
    run.save("initial")
    assert "run.save('initial') is skipped" in caplog.text
    run.save("named later")
    assert run_loop(job, run, 4) == plain_loop(linear(), 4)[2:]
    assert saved_weights(tmp_path, "initial") == weights(linear().model)
    assert saved_weights(tmp_path, "named later") == after(2)


class Tracker:
    def __init__(self):
        self.best, self.bad = float("inf"), 0

    def improves(self, loss):
        self.best, self.bad = (loss, 0) if loss < self.best else (self.best, self.bad + 1)
        return self.bad == 0

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


class Killed(BaseException):
    pass


def by_epoch(folder, killed_in=None, *, schedule="first", patience=2, **options):
    """Validate between loops. A model from the middle of an epoch would score best of all."""
    job, tracker = linear(), Tracker()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    run = job.run(folder, extras={"t": tracker, "lr": scheduler}, checkpoint_every=2, **options)

    def kill(step):
        if step.number == killed_in:
            raise Killed

    job.before = kill
    for epoch in range(7):
        if schedule == "assigned":
            job.optimizer.param_groups[0]["lr"] = 0.05 * 0.5**epoch
        run_loop(job, run, 3 * (epoch + 1))
        steps = int(job.optimizer.state[job.model[0].weight]["step"])
        if schedule == "first":
            scheduler.step()
        if tracker.improves({3: 5, 6: 6, 9: 4, 12: 7, 15: 8, 18: 9, 21: 9}.get(steps, 0)):
            run.save("best")
        if tracker.bad >= patience:
            run.stop()
        if schedule == "last":
            scheduler.step()
    return weights(job.model)


@pytest.mark.filterwarnings("ignore:Code between two loops", "ignore:run.stop.. is skipped")
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("schedule", ["first", "last", "assigned"])
def test_a_script_that_steers_between_epochs_resumes_and_branches_exactly(tmp_path, schedule):
    job, after_epoch = linear(), []
    for epoch in range(7):
        after_epoch.append(plain_loop(job, 3 * (epoch + 1))[-1]["weights"])
        job.optimizer.param_groups[0]["lr"] *= 0.5
    script = functools.partial(by_epoch, schedule=schedule)
    for killed_in in 3, 5, 9, 11, 14:
        with pytest.raises(Killed):
            script(tmp_path, killed_in)
    for _ in range(2):
        assert script(tmp_path) == after_epoch[4]
        assert saved_weights(tmp_path, "best") == after_epoch[2]
    assert stops(tmp_path) == [(15, "run.stop()")]
    assert script(tmp_path / "b", start_from=tmp_path / "checkpoints/best") == after_epoch[4]
    with pytest.warns(UserWarning, match="has not called it again, so the run goes on"):
        assert script(tmp_path, patience=4) == after_epoch[6]


@pytest.mark.filterwarnings("ignore:Code between two loops")
def test_loops_with_no_until_remember_the_best_score_and_the_stop(tmp_path):
    def script(losses, kill=lambda step: None):
        job, tracker = linear(), Tracker()
        run = job.run(tmp_path, extras={"tracker": tracker})
        for loss in losses:
            trace = run_loop(job, run, None, kill)
            if tracker.improves(loss):
                run.save("best")
            else:
                run.stop()
        return trace

    with pytest.raises(ZeroDivisionError):
        script([5, 3, 4], lambda step: 1 / (step.number - 7))
    assert script([4]) == plain_loop(linear(), 9)[6:]
    assert script([4]) == []
    assert saved_weights(tmp_path, "best") == after(6)


def test_a_skipped_call_that_would_be_lost_warns(tmp_path):
    steer(tmp_path, 4, {})
    run = linear().run(tmp_path)
    assert list(run.steps(3)) == []
    with pytest.warns(UserWarning, match=r"run.save\('best'\) is skipped.*resumed at step 4"):
        run.save("best")
    with pytest.warns(UserWarning, match=r"run.stop\(\) is skipped.*Do not `break`"):
        run.stop()
    assert checkpoints(tmp_path) == ["step-00000004"]


def test_a_kill_between_the_named_and_the_numbered_checkpoint_loses_nothing(tmp_path):
    def train():
        job, tracker = linear(), Tracker()
        run = job.run(tmp_path, extras={"tracker": tracker})
        losses = [3, 4, 2, 5, 6]
        run_loop(job, run, 5, lambda s: tracker.improves(losses[s.number]) and run.save("best"))

    def rank_main(rank):
        put = CheckpointDirectory.put

        def put_or_die(self, draft, name):
            if name == "step-00000003":
                os.kill(os.getpid(), signal.SIGKILL)
            put(self, draft, name)

        CheckpointDirectory.put = put_or_die
        train()

    assert forked.endings(1, rank_main)[0].code == -signal.SIGKILL
    assert checkpoints(tmp_path)[-2:] == ["best", "step-00000001"]
    train()
    assert saved_weights(tmp_path, "best") == after(3)


def test_a_call_on_one_rank_counts_for_all_and_a_bad_name_raises_on_all(tmp_path):
    def rank_main(rank):
        def on(which, call):
            return lambda run: rank == which and call(run)

        calls = {0: lambda run: run.save(f"by-{rank}"), 2: on(1, stop), 4: on(0, stop)}
        lengths = [len(steer(tmp_path, until, calls, shard_optimizer=True)) for until in (8, 8, 9)]
        with pytest.raises(ValueError, match="'a/b' is a path"):
            steer(tmp_path, 10, {5: on(1, lambda run: run.save("a/b"))})
        (tmp_path / f"lengths-{rank}").write_text(str(lengths))

        def all_at_once(run):
            run.save("last")
            run.stop()
            os.kill(os.getpid(), signal.SIGTERM)

        steer(tmp_path, 10, {6: on(1, all_at_once)})

    assert [ended.code for ended in forked.endings(2, rank_main)] == [143] * 2
    assert [(tmp_path / f"lengths-{rank}").read_text() for rank in (0, 1)] == ["[3, 0, 2]"] * 2
    assert saved_weights(tmp_path, "by-0") == saved_weights(tmp_path, "by-1") == after(1)
    assert saved_weights(tmp_path, "last") == after(7)
    assert steer(tmp_path, 10, {}) == []


def test_a_rank_that_leaves_the_loop_alone_after_a_call_takes_the_others_along(tmp_path):
    def rank_main(rank):
        for every in 2, 3:  # The next message is a checkpoint's, and then a step boundary's.
            run = (job := linear()).run(tmp_path / f"stop-{every}", checkpoint_every=every)
            for step in run.steps(9):
                run.backward(step, job.loss_fn)
                run.clip_grad_norm(job.max_norm)
                job.update(step)
                if step.number == 1 and rank == every % 2:
                    run.stop()
                    break
            run.save("final")

            fail = {1: lambda run: run.save("best") or 1 / (1 - rank)}
            kind = ZeroDivisionError if rank else RuntimeError
            with pytest.raises(kind, match=r"by zero|Rank 1 has left the loop before step 2"):
                steer(tmp_path / f"error-{every}", 9, fail, checkpoint_every=every)

    forked.values(2, rank_main)
    for every in 2, 3:
        assert saved_weights(tmp_path / f"stop-{every}", "final") == after(2)
        assert steer(tmp_path / f"stop-{every}", 9, {}) == []
        assert checkpoints(tmp_path / f"error-{every}") == ["best"]


def test_a_save_between_loops_holds_the_present_state(tmp_path):
    def script():
        run = (job := linear()).run(tmp_path)
        run_loop(job, run, 2)
        job.model[0].bias.detach().mul_(2)
        run.save()
        return weights(job.model)

    assert script() == saved_weights(tmp_path, "step-00000002") != after(2)
    with pytest.warns(UserWarning, match="has changed the model a second time"):
        script()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("others_call", "message"),
    [("steps", "but rank 1 is in Run.steps"), ("barrier", "every rank must call run.save")],
)
def test_a_save_outside_a_loop_on_rank_0_alone_is_an_error(tmp_path, others_call, message):
    def rank_main(rank):
        steering.OTHERS_CALL_WITHIN_S = 0
        run = linear().run(tmp_path)
        if rank == 0:
            run.save("best")
        list(run.steps(1)) if others_call == "steps" else torch.distributed.barrier()

    assert message in str(forked.errors(2, rank_main)[0])


@pytest.mark.slow
def test_an_exception_after_a_save_does_not_wait_for_ranks_in_a_barrier(tmp_path):
    def rank_main(rank):
        def fail(run):
            run.save("best")
            torch.distributed.barrier() if rank == 0 else 1 / 0

        steering.OTHERS_CALL_WITHIN_S = 0
        warnings.filterwarnings("ignore", ".*had no effect. Rank 1 has waited")
        steer(tmp_path, 3, {0: fail})

    assert [type(error) for error in forked.errors(2, rank_main)] == [
        RuntimeError,
        ZeroDivisionError,
    ]


def test_a_loop_that_a_stop_once_ended_names_the_stop(tmp_path, caplog):
    steer(tmp_path, 4, {1: stop})
    steer(tmp_path, 6, {})
    assert steer(tmp_path, 4, {}) == []
    assert "at step 6 already, past the run.stop() at step 2" in caplog.text
