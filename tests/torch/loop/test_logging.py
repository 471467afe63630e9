"""`Run.log` and the history, against the plain loop, through kills and resizes."""

import gc
import math
import os
import signal
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import register_optimizer_step_pre_hook

import samerun as sr
import samerun.torch

import forked
from workloads import journal, linear, plain_loop, run_loop, whole

EPOCH = 3


def scheduled():
    job = linear()
    job.extras["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    return job


def score(job):
    return whole(job.model[2].bias).item()


def rows(folder):
    return sr.history(folder).to_pylist()


def epochs(folder, *, kill_at=None, shard=False):
    """Log before the first epoch, in each step, and after each epoch."""

    def script(rank):
        job, options = scheduled(), {}
        if shard:
            samerun.torch.init()
            options["mesh"] = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
            fully_shard(job.model, mesh=options["mesh"])
            job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.05)
            job.extras["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
        run = job.run(folder, checkpoint_every=2, **options)

        def reach(place):
            if place == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

        def after(step):
            value = score(job)
            if rank == 0:
                run.log({"bias": value})
            reach(step.number)

        run.log({"validation": score(job)})
        for epoch in range(3):
            run_loop(job, run, (epoch + 1) * EPOCH, after)
            reach(f"before validation {epoch}")
            run.log({"validation": score(job)})
            reach(f"after validation {epoch}")

    return script


def expected_rows():
    job, expected = scheduled(), []
    validation = score(job)
    for number in range(3 * EPOCH):
        rate = job.optimizer.param_groups[0]["lr"]
        [record] = plain_loop(job, number + 1)
        if number % EPOCH == EPOCH - 1:
            validation = score(job)
        own = {"loss": record["loss"], "learning_rate": rate, "gradient_norm": record["norm"]}
        expected.append({"step": number, **own, "validation": validation, "bias": score(job)})
        validation = None
    return expected


def test_a_killed_and_resized_run_has_the_plain_loops_history(tmp_path):
    epochs(tmp_path / "whole")(0)
    assert rows(tmp_path / "whole") == expected_rows()

    attempts = [(1, 0), (2, "before validation 0"), (1, 4), (1, "after validation 1")]
    for ranks, kill_at in attempts:
        ended = forked.endings(ranks, epochs(tmp_path / "broken", kill_at=kill_at))
        assert ended[0].code == -signal.SIGKILL, ended
    forked.values(2, epochs(tmp_path / "broken", shard=True))
    assert sr.history(tmp_path / "broken").equals(sr.history(tmp_path / "whole"))
    epochs(tmp_path / "broken")(0)  # Once it has finished, too.
    assert sr.history(tmp_path / "broken").equals(sr.history(tmp_path / "whole"))


def test_before_its_loops_a_resumed_run_skips_only_what_it_began_with(tmp_path, caplog):
    job = linear()
    run = job.run(tmp_path)
    run.log({"baseline": 0})
    run_loop(job, run, 2)
    run = linear().run(tmp_path)
    run.log({"baseline": 1})
    run.log({"baseline": 2})
    run.log({"test": 3})
    columns = sr.history(tmp_path).to_pydict()
    assert (columns["baseline"], columns["test"]) == ([0, None], [None, 3])
    [notice] = caplog.messages
    assert "log() of ['baseline'] is skipped, because the run has resumed at step 2" in notice


def test_a_run_that_takes_no_step_keeps_what_it_logs(tmp_path):
    job = linear()
    run = job.run(tmp_path / "a")
    run_loop(job, run, 0)
    run.log({"test": 1})
    assert rows(tmp_path / "a") == [{"step": 0, "loss": None, "test": 1}]
    run_loop(job, run, 2)
    assert sr.history(tmp_path / "a")["test"].to_pylist() == [1, None]
    linear().run(tmp_path / "b", start_from=tmp_path / "a").log({"test": 2})
    assert rows(tmp_path / "b") == [{"step": 2, "loss": None, "test": 2}]


def test_an_earlier_run_can_be_collected_while_an_optimizer_steps(tmp_path):
    earlier = [linear().run(tmp_path / "a")]

    def collect(*_):
        earlier.clear()
        gc.collect()

    with register_optimizer_step_pre_hook(collect):
        job = linear()
        run_loop(job, job.run(tmp_path / "b"), 1)
    assert sr.history(tmp_path / "b")["learning_rate"].to_pylist() == [0.05]


def test_a_log_after_an_empty_loop_mends_a_torn_line_and_keeps_the_replay_check(tmp_path):
    job = linear()
    run = job.run(tmp_path)
    run_loop(job, run, 2)
    for step in run.steps(9):
        run.backward(step, job.loss_fn)
        job.update(step)
        break
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write('{"step": 3, "ep')
    job = linear()
    run = job.run(tmp_path)
    run_loop(job, run, 2)
    run.log({"a": 1})
    assert sr.history(tmp_path)["a"].to_pylist() == [None, 1, None]
    for step in run.steps(3):
        with pytest.warns(UserWarning, match="Step 2 has another loss"):
            run.backward(step, lambda batch: 2 * job.loss_fn(batch)[0])
    assert sr.history(tmp_path)["a"].to_pylist() == [None, 1, None]


def test_a_log_does_not_write_into_a_folder_that_another_run_has_used(tmp_path):
    job, other = linear(), linear()
    run = job.run(tmp_path)
    run_loop(job, run, 1)
    run_loop(other, other.run(tmp_path), 2)
    with pytest.raises(RuntimeError, match="Another run has written"):
        run.log({"a": 1})


def test_a_log_between_two_steps_leaves_the_folder_locked(tmp_path):
    class Logging:
        def load_state_dict(self, state):
            pass

        def state_dict(self):  # A checkpoint calls it, as a signal might call a handler.
            for run in runs:
                run.log({"a": 1})
            return {}

    job, runs = linear(), []
    runs.append(job.run(tmp_path, extras={"logging": Logging()}, checkpoint_every=1))
    for step in runs[0].steps(2):
        runs[0].backward(step, job.loss_fn)
        job.update(step)
        with pytest.raises(RuntimeError, match="is locked"):
            linear().run(tmp_path)
    assert sr.history(tmp_path)["a"].to_pylist() == [1, 1]


def test_every_kind_of_number_and_name_is_kept_as_a_float(tmp_path):
    logged = {
        "lr": (0.1, 0.1),
        "epoch": (3, 3.0),
        "grad_norm": (np.float32(0.1), 0.10000000149011612),
        "bool": (True, 1.0),
        "numpy bool": (np.False_, 0.0),
        "array": (np.array([[7]]), 7.0),
        "tensor": (torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True) * 2, 1.0),
        "huge": (10**30, 1e30),
        "fraction": (Fraction(1, 4), 0.25),
        "nan": (math.nan, math.nan),
        '<b>\n\0"é😀': (-math.inf, -math.inf),
        "event": (-0.0, -0.0),
    }
    logged |= {f"{n:😀>1000}": (n, float(n)) for n in range(100)}  # over 1 MB of JSON
    run = linear().run(tmp_path)
    for _ in run.steps(1):  # No backward, so no loss.
        run.log({"lr": 9})
        run.log({name: value for name, (value, _) in logged.items()})
        run.log({})
    expected = {"step": 0, "loss": None} | {name: value for name, (_, value) in logged.items()}
    assert repr(rows(tmp_path)) == repr([expected])


def test_bad_values_and_names_are_refused_and_nothing_of_the_call_is_kept(tmp_path):
    refusals = [
        ({"a": "0.5"}, TypeError, "'0.5' for 'a', which is not a real number"),
        ({"a": None}, TypeError, "None for 'a'"),
        ({"a": {"b": 1}}, TypeError, "not a real number"),
        ({"a": torch.tensor(1j)}, TypeError, "not a real number"),
        ({"a": np.str_("1")}, TypeError, "not a real number"),
        ({"a": torch.ones(2)}, TypeError, r"shape \(2,\) for 'a'"),
        ({"a": np.ones(0)}, TypeError, r"shape \(0,\) for 'a'"),
        ({"a": 10**400}, ValueError, "no float holds"),
        ({3: 1}, TypeError, "name 3, which is not a string"),
        *[({name: 1}, ValueError, "1 to 1,000 characters") for name in ("", "a" * 1001, "\udcff")],
        *[
            ({name: 1}, ValueError, f"'{name}', which the run records by itself")
            for name in ("step", "loss", "learning_rate", "gradient_norm")
        ],
    ]
    job = linear()
    run = job.run(tmp_path)
    for step in run.steps(1):
        run.backward(step, job.loss_fn)
        for values, error, message in refusals:
            with pytest.raises(error, match=message):
                run.log({"good": 1, **values})
        with pytest.raises(TypeError, match="takes a dict, not 5"):
            run.log(5)
    assert sr.history(tmp_path).column_names == ["step", "loss", "learning_rate"]


def test_the_rate_is_the_updates_and_the_loss_and_the_norm_are_the_first(tmp_path):
    job = linear()
    first, _, last = job.model
    groups = [{"params": [first.weight]}, {"params": [first.bias], "lr": 0.25}]
    job.optimizer = torch.optim.SGD(groups, lr=torch.tensor(0.5))
    job.extras["head"] = torch.optim.SGD(last.parameters(), lr=0.125)
    run, expected = job.run(tmp_path), []
    for step in run.steps(2):
        loss, rate = run.backward(step, job.loss_fn), 0.5
        run.backward(step, lambda batch: 2 * job.loss_fn(batch)[0])
        norms = [run.clip_grad_norm(0.1), run.clip_grad_norm(0.01)]
        if step.number == 1:  # Step 0 only accumulates.
            rate = job.optimizer.param_groups[0]["lr"] = 0.75
            job.optimizer.step()
        job.optimizer.param_groups[0]["lr"] = 2.0
        expected.append([step.number, loss, rate, norms[0]])
    assert [list(row.values()) for row in rows(tmp_path)] == expected
    *_, second_backward, second_norm = (line for line in journal(tmp_path) if "step" in line)
    assert second_backward["learning_rates"] == {"optimizer": [0.75, 0.25], "extras.head": [0.125]}
    assert second_norm["values"] == {"gradient_norm": norms[1]}

    for step in run.steps(3):
        run.backward(step, job.loss_fn, optimizer=job.extras["head"])
    assert rows(tmp_path)[2]["learning_rate"] == 0.125


def test_ranks_that_log_differently_are_warned_of_and_never_hang(tmp_path):
    def script(rank):
        job = linear()
        run = job.run(tmp_path)
        mesh = init_device_mesh("cpu", (2,))
        same = DTensor.from_local(torch.tensor(2.0), mesh, [Replicate()])
        partial = torch.distributed.tensor.distribute_tensor(
            torch.ones(4), mesh, [torch.distributed.tensor.Shard(0)]
        ).sum()

        def after(step):
            run.log({"rank": rank, "nan": math.nan, f"only {rank}": same})
            if rank == 0:
                with pytest.raises(ValueError, match=r"full_tensor\(\) on every rank"):
                    run.log({"partial": partial})

        with warnings.catch_warnings(record=True, action="always") as caught:
            run_loop(job, run, 3, after)
        [warning] = caught
        assert "other values than rank 0 for ['only 1', 'rank']" in str(warning.message)

    forked.values(2, script)
    columns = sr.history(tmp_path).to_pydict()
    assert (columns["rank"], columns["only 0"]) == ([0] * 3, [2] * 3)
    assert "only 1" not in columns


def test_a_bad_value_on_one_rank_is_raised_on_all(tmp_path):
    def script(rank):
        def train(folder, culprit, *, is_before_backward):
            job = linear()
            run = job.run(tmp_path / folder)
            for step in run.steps(3):
                run.backward(step, job.loss_fn)
                job.update(step)
                run.save("best")
                run.log({"a": "text" if rank == culprit else 1})
                if is_before_backward:
                    run.backward(step, job.loss_fn)

        for culprit, is_before_backward in (0, False), (1, True):
            with pytest.raises(TypeError, match="'text' for 'a'"):
                train(str(culprit), culprit, is_before_backward=is_before_backward)
            torch.distributed.barrier()  # as in a `finally`

        job = linear()
        run = job.run(tmp_path / "caught")
        for step in run.steps(3):
            run.backward(step, job.loss_fn)
            job.update(step)
            if rank == 0 or step.number == 1:
                with pytest.raises(TypeError):
                    run.log({"a": None})
            if step.number == 1:
                run.save("best")
                break

    forked.values(2, script)
    assert (tmp_path / "caught/checkpoints/best").is_dir()


@pytest.mark.slow
def test_a_rank_with_a_bad_value_does_not_wait_for_ranks_in_the_scripts_collective(tmp_path):
    def script(rank):
        for _ in (run := linear().run(tmp_path)).steps(1):
            run.log({"a": "text" if rank == 0 else 1})
            torch.distributed.barrier()

    first, second = forked.errors(2, script)
    assert (type(first), isinstance(second, RuntimeError)) == (TypeError, True)


def test_a_stopped_run_keeps_its_history_when_it_is_started_again(tmp_path):
    def script():
        job = linear()
        run = job.run(tmp_path)
        run.log({"test": score(job)})
        for step in run.steps(9):
            run.backward(step, job.loss_fn)
            job.update(step)
            if step.number == 2:
                run.stop()
                break
        run.log({"test": score(job)})
        return score(job)

    expected = [score(linear()), None, script()]
    assert sr.history(tmp_path)["test"].to_pylist() == expected
    script()
    assert sr.history(tmp_path)["test"].to_pylist() == expected


def test_a_branch_begins_with_what_was_logged_before_its_first_step(tmp_path):
    job = linear()
    run_loop(job, job.run(tmp_path / "parent"), 2)
    at_branch = score(job)
    for until in (2, 3, 4):
        job = linear()
        run = job.run(tmp_path / "branch", start_from=tmp_path / "parent")
        run.log({"before": score(job)})
        run_loop(job, run, until)
    history = sr.history(tmp_path / "branch").to_pydict()
    assert (history["step"], history["before"]) == ([2, 3], [at_branch, None])
