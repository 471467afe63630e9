"""Ordinary habits around `backward` and `evaluate`: the right result, or a warning."""

import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samerun as sr

import forked
from workloads import Job, checkpoints, gpt, gradients, linear, loader_of, run_loop, weights


def warned(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught]


def sharded(job):
    """Put a job under FSDP, and return the options for its run."""
    sr.torch.init()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    fully_shard(job.model, mesh=mesh)
    job.optimizer = type(job.optimizer)(job.model.parameters(), lr=0.05)
    return {"mesh": mesh}


def gradient_of_one():
    model = nn.Linear(2, 2, bias=False)
    loader = loader_of(torch.ones(64, 2), global_batch_size=16, micro_batch_size=4)

    def loss_fn(batch):
        return (model(batch) + 0).sum(), len(batch)

    return Job(model, torch.optim.SGD(model.parameters(), lr=0.1), loader, loss_fn)


def whole_gradient(job):
    gradient = job.model.weight.grad
    return set(getattr(gradient, "full_tensor", gradient.clone)().flatten().tolist())


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (3, False), (2, True)])
def test_only_the_new_sum_is_divided_by_the_count(tmp_path, ranks, fsdp):
    def rank_main(rank):
        warnings.filterwarnings("ignore", ".*view tensor")  # FSDP's, of a Linear's output
        job, seen = gradient_of_one(), []
        run = job.run(tmp_path, **(sharded(job) if fsdp else {}))
        for step in run.steps(4):
            for _ in range(2 if step.number == 0 else 1):
                run.backward(step, job.loss_fn)
                seen.append(whole_gradient(job))
        return seen

    assert forked.values(ranks, rank_main) == [[{1.0}, {2.0}, {3.0}, {4.0}, {5.0}]] * ranks


def test_a_penalty_added_by_hand_is_not_divided_and_survives_a_failure(tmp_path):
    job = gradient_of_one()
    run = job.run(tmp_path)
    for step in run.steps(1):
        (3 * job.model.weight.sum()).backward()
        with pytest.raises(ZeroDivisionError):
            run.backward(step, lambda batch: job.loss_fn(batch) if batch is None else 1 / 0)
        run.backward(step, job.loss_fn)
    assert whole_gradient(job) == {4.0}


NOISE = {"torch": lambda: torch.rand(()), "numpy": lambda: np.random.rand(), "none": lambda: 1.0}


def reseeded():
    sr.seed_all(torch.initial_seed() + 1)
    return torch.rand(())


def two_calls(folder, first, second):
    job, noise = linear(global_batch_size=4), {0: [], 1: []}
    run = job.run(folder)
    for step in run.steps(3):
        for call, draw in enumerate((first, second)):

            def loss_fn(batch, call=call, draw=draw):
                noise[call].append(draw())
                return job.loss_fn(batch)[0] * noise[call][-1], len(batch)

            run.backward(step, loss_fn)
        job.update(step)
    return noise


@pytest.mark.parametrize(("ranks", "kind"), [(1, "numpy"), (3, "torch")])
def test_two_calls_that_draw_the_same_noise_are_warned_of_once_on_each_rank(tmp_path, ranks, kind):
    def rank_main(rank):
        return warned(lambda: two_calls(tmp_path, NOISE[kind], NOISE[kind]))

    for [message] in forked.values(ranks, rank_main):
        assert "Two calls of backward() in step 0 both draw" in message
        assert "its own phase, as with phase=1" in message


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (NOISE["torch"], NOISE["none"]),
        (NOISE["none"], NOISE["torch"]),
        (NOISE["torch"], NOISE["numpy"]),
        (NOISE["torch"], reseeded),
    ],
)
def test_two_calls_with_other_noise_are_not(tmp_path, first, second):
    noise = two_calls(tmp_path, first, second)
    assert all(a != b for a, b in zip(noise[0], noise[1], strict=True))


@pytest.mark.parametrize("accuracy", [0.5, torch.tensor(0.5), np.float32(0.5)])
def test_a_count_that_is_not_whole_is_warned_of(tmp_path, accuracy):
    job = linear()
    inner = job.loss_fn
    job.loss_fn = lambda batch: (inner(batch)[0], accuracy)
    [message] = warned(lambda: run_loop(job, job.run(tmp_path / "a"), 3))
    assert "count is 0.5 in step 0, which is not a whole number" in message
    job.loss_fn, job.loader = lambda batch: (inner(batch)[0], accuracy * 4), linear().loader
    assert warned(lambda: run_loop(job, job.run(tmp_path / "b"), 3)) == []


@pytest.mark.parametrize(
    "mean",
    [
        lambda out: out.mean(),
        lambda out: out.sum(1).mean(0),
        lambda out: nn.functional.mse_loss(out, torch.zeros_like(out)),
        lambda out: nn.functional.cross_entropy(out, torch.zeros(len(out), dtype=int)),
        lambda out: nn.functional.binary_cross_entropy_with_logits(out, torch.zeros_like(out)),
    ],
)
def test_a_mean_is_warned_of_only_if_a_count_divides_it_again(tmp_path, mean):
    def messages(name, result):
        job = gradient_of_one()
        job.loss_fn = lambda batch: result(mean(job.model(batch)), len(batch))
        return warned(lambda: run_loop(job, job.run(tmp_path / name), 2))

    [message] = messages("twice", lambda loss, rows: (loss, rows))
    assert "a mean and the count 4 in step 0" in message
    assert messages("alone", lambda loss, rows: loss) == []
    assert messages("one", lambda loss, rows: (loss, 1)) == []
    assert messages("sum", lambda loss, rows: (loss * rows, rows)) == []
    assert messages("mean of a sum", lambda loss, rows: ((loss * rows).mean(), rows)) == []


def test_a_rank_with_no_rows_hears_of_a_mean_that_is_divided_again(tmp_path):
    def rank_main(rank):
        job = gradient_of_one()
        job.loader = loader_of(torch.ones(8, 2), global_batch_size=4, micro_batch_size=4)
        job.loss_fn = lambda batch: (job.model(batch).mean(), 3)
        return warned(lambda: run_loop(job, job.run(tmp_path), 1))

    for [message] in forked.values(2, rank_main):
        assert "averaged twice" in message


def diverging(at=5, how=lambda total: total * float("nan")):
    job, now = linear(), []
    inner, job.before, job.max_norm = job.loss_fn, now.append, None
    job.loss_fn = lambda b: (how(inner(b)[0]), len(b)) if now[-1].number == at else inner(b)
    return job


@pytest.mark.parametrize(("ranks", "how"), [(1, "plain"), (2, "zero-1"), (2, "fsdp")])
def test_a_nan_is_warned_of_in_its_step_and_the_last_finite_checkpoint_stays(tmp_path, ranks, how):
    def rank_main(rank):
        warnings.filterwarnings("ignore", ".*view tensor")
        job = diverging(how=lambda total: total + (total * 0).sqrt())  # The loss stays finite.
        options = sharded(job) if how == "fsdp" else {"shard_optimizer": how == "zero-1"}
        run = job.run(tmp_path, checkpoint_every=3, keep_checkpoints=2, **options)
        run_loop(job, run, 5)
        return warned(lambda: run_loop(job, run, 15))

    for messages in forked.values(ranks, rank_main):
        [message] = [each for each in messages if "view tensor" not in each]
        assert "gradient is not finite in step 5" in message
    assert checkpoints(tmp_path) == ["step-00000005", "step-00000012", "step-00000015"]
    with pytest.warns(UserWarning, match=r"step-00000015, which is not finite.*step-00000005"):
        linear().run(tmp_path)


def test_a_nan_that_the_loop_has_skipped_does_not_hide_a_later_one(tmp_path):
    job = diverging(at=1)
    run = job.run(tmp_path, checkpoint_every=3)

    def train():
        for step in run.steps(9):
            job.before(step)
            if np.isfinite(run.backward(step, job.loss_fn)):
                job.optimizer.step()
            job.optimizer.zero_grad()
            if step.number == 4:
                next(job.model.parameters()).data.fill_(float("nan"))

    first, second = warned(train)
    assert "gradient is not finite in step 1" in first
    assert "checkpoint at step 6 is not finite" in second


def test_a_mask_of_infinities_is_no_fault_but_statistics_that_turn_nan_are(tmp_path):
    job = gpt()
    job.model.register_buffer("statistic", torch.zeros(2))
    job.before = lambda step: step.number == 2 and job.model.statistic.fill_(float("nan"))
    run = job.run(tmp_path, checkpoint_every=1, keep_checkpoints=1)
    [message] = warned(lambda: run_loop(job, run, 5))
    assert "checkpoint at step 3 is not finite: model.statistic" in message
    assert checkpoints(tmp_path) == ["step-00000002", "step-00000005"]


def scaled(job, scaler):
    inner = job.loss_fn
    job.loss_fn = lambda batch: (scaler.scale(inner(batch)[0]), len(batch))
    job.update = lambda step: (scaler.step(job.optimizer), scaler.update(), job.model.zero_grad())
    job.extras, job.max_norm = {"scaler": scaler}, None
    return job


def test_steps_that_a_scaler_skips_are_no_fault_until_its_scale_is_used_up(tmp_path):
    job = scaled(linear(), torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-40))
    before = weights(job.model)
    trace = run_loop(job, job.run(tmp_path / "a", checkpoint_every=1, keep_checkpoints=1), 3)
    assert trace[0]["weights"] == before != trace[-1]["weights"]
    assert checkpoints(tmp_path / "a") == ["step-00000003"]

    job = linear()
    job.loss_fn = lambda batch: (job.model(batch[:, :4]).sum() * float("nan"), len(batch))
    job = scaled(job, torch.amp.GradScaler("cpu", 4.0))
    [message] = warned(lambda: run_loop(job, job.run(tmp_path / "b"), 6))
    assert "not finite in step 3" in message


COLLECTIVES = {
    "all_reduce": lambda x: dist.all_reduce(x),
    "all_gather": lambda x: dist.all_gather([x.clone() for _ in range(dist.get_world_size())], x),
}


@pytest.mark.parametrize(
    ("name", "fsdp"), [("all_reduce", False), ("all_gather", False), ("all_reduce", True)]
)
def test_a_loss_that_calls_a_collective_is_warned_of(tmp_path, name, fsdp):
    def rank_main(rank):
        job = linear(rows=32, global_batch_size=8)
        inner = job.loss_fn
        job.loss_fn = lambda batch: (COLLECTIVES[name](batch.sum(0)), inner(batch))[1]
        run = job.run(tmp_path, **(sharded(job) if fsdp else {}))
        return warned(lambda: run_loop(job, run, 3))

    for messages in forked.values(2, rank_main):
        assert sum("calls a collective" in message for message in messages) == 1


def test_a_group_of_the_users_is_watched_too_but_not_between_steps(tmp_path):
    def rank_main(rank):
        job = linear(rows=32, global_batch_size=8)
        run, group, inner = job.run(tmp_path), dist.new_group(), job.loss_fn
        run_loop(job, run, 2, after=lambda step: dist.all_reduce(torch.ones(1)))
        job.loss_fn = lambda batch: (dist.all_reduce(torch.ones(1), group=group), inner(batch))[1]
        return warned(lambda: run_loop(job, run, 3))

    for [message] in forked.values(2, rank_main):
        assert "calls a collective" in message


def test_a_hook_on_accumulated_gradients_is_warned_of(tmp_path):
    job = linear()
    job.model[0].bias.register_post_accumulate_grad_hook(
        lambda p: p.grad.clamp_(-1, 1) is None or None
    )
    with pytest.warns(UserWarning, match="'0.bias' has a post-accumulate-grad hook"):
        run_loop(job, job.run(tmp_path), 1)


@pytest.mark.parametrize("shape", [lambda x: x, lambda x: x.tolist(), lambda x: np.c_[x, x]])
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_evaluating_a_value_for_each_row_is_warned_of(tmp_path, shape, micro_batch_size):
    loader = sr.Loader(range(12), global_batch_size=4, micro_batch_size=micro_batch_size)
    with pytest.warns(UserWarning, match="a value for each row as 'pred'\\."):
        linear().run(tmp_path).evaluate(loader, lambda ids: {"pred": shape(ids), "n": len(ids)})


@pytest.mark.parametrize("rows", [12, 14])
def test_counts_by_class_are_not_though_the_classes_are_as_many_as_the_rows(tmp_path, rows):
    def counts(ids):
        return {"by class": np.bincount(ids % 3, minlength=4), "pair": [ids.sum(), 1]}

    totals = linear().run(tmp_path).evaluate(sr.Loader(range(rows), global_batch_size=4), counts)
    assert totals["by class"].tolist() == np.bincount(np.arange(rows) % 3, minlength=4).tolist()


def test_a_sum_that_keeps_its_axis_is_not_though_a_batch_has_one_row(tmp_path):
    loader = sr.Loader(np.arange(4.0), global_batch_size=1)
    totals = linear().run(tmp_path).evaluate(loader, lambda x: {"sum": x.sum(0, keepdims=True)})
    assert totals["sum"].tolist() == [6.0]


def test_a_failed_first_call_leaves_no_gradient(tmp_path):
    job, calls = linear(), []
    run = job.run(tmp_path)

    def interrupted(batch):
        calls.append(batch)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return job.loss_fn(batch)

    with pytest.raises(KeyboardInterrupt):
        run.backward(job.loader.step(0), interrupted)
    assert set(gradients(job.model).values()) == {None}


def test_a_collective_in_a_gradient_hook_is_warned_of(tmp_path):
    def rank_main(rank):
        run = (job := gradient_of_one()).run(tmp_path)
        job.model.weight.register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
        return warned(lambda: run_loop(job, run, 2))

    for [message] in forked.values(2, rank_main):
        assert "gradient hook or a custom backward function calls a collective" in message


@pytest.mark.parametrize("is_mended", [False, True])
def test_noise_that_the_loop_draws_after_two_calls_is_warned_of(tmp_path, is_mended):
    run, are_equal = (job := gradient_of_one()).run(tmp_path), set()

    def train():
        for step in run.steps(3):
            run.backward(step, job.loss_fn)
            if is_mended:
                sr.seed_all(step.seed + 1)
            first = torch.randn(4)
            run.backward(step, job.loss_fn)
            are_equal.add(first.equal(torch.randn(4)))

    messages = warned(train)
    assert are_equal == {not is_mended}
    assert ["as with phase=1" in message for message in messages] == [True] * (not is_mended)


def test_a_checkpoint_with_nan_in_accumulated_gradients_is_not_the_one_that_stays(tmp_path):
    job = diverging()
    job.max_norm, run = None, job.run(tmp_path, checkpoint_every=3, keep_checkpoints=1)

    def train():
        for step in run.steps(12):
            job.before(step)
            run.backward(step, job.loss_fn)
            if step.number % 4 == 3:
                job.update(step)

    assert len(warned(train)) == 1
    assert checkpoints(tmp_path) == ["step-00000003", "step-00000012"]


def test_a_model_that_has_diverged_before_keeps_its_last_finite_checkpoint_again(tmp_path):
    job = diverging()
    for _ in range(2):
        run = job.run(tmp_path, checkpoint_every=3, keep_checkpoints=1)
        warned(lambda: run_loop(job, run, 12))  # noqa: B023
        assert checkpoints(tmp_path) == ["step-00000003", "step-00000012"]
        shutil.rmtree(tmp_path / "checkpoints/step-00000012")
