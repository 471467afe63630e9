"""What cannot be exact is an error, on every rank, that names the cause."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun as sr
from samerun.torch import Run
from samerun.torch._loop import resume

import forked
from workloads import Job, checkpoints, gradients, linear, loader_of, plain_loop, run_loop


class Unpicklable:
    def state_dict(self):
        return {"function": lambda: None}

    def load_state_dict(self, state):
        raise AssertionError


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"model": "gpt"}, TypeError, "model='gpt' is not a torch.nn.Module"),
        ({"optimizer": None}, TypeError, "optimizer=None is not"),
        ({"loader": [1]}, TypeError, r"loader=\[1\] is not a samerun.Loader"),
        ({"loader": loader_of(range(20), micro_batch_size=None)}, ValueError, "micro_batch_size="),
        ({"loader": loader_of(range(20), world=sr.World(1, 2))}, ValueError, "world_size=2"),
        ({"extras": [1]}, TypeError, "not a dict by name"),
        ({"extras": {"best": 0.5}}, TypeError, r"extras\['best'\] is 0.5.*state_dict"),
        ({"extras": {"odd": Unpicklable()}}, TypeError, r"extras\['odd'\] cannot go into a"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every=0"),
        ({"keep_checkpoints": 0}, ValueError, "keep_checkpoints=0"),
        ({"threads": 1.5}, TypeError, "threads=1.5"),
        ({"mesh": "dp"}, ValueError, "mesh='dp' is not supported"),
        ({"model": nn.Linear(1, 1)}, ValueError, "holds none of the model's parameters"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        linear().run(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_wrong_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="file is a file"):
        linear().run(tmp_path / "file")
    with pytest.raises(OSError, match=r"Cannot use .*file/run as the run's folder"):
        linear().run(tmp_path / "file/run")
    with pytest.raises(ValueError, match="is the URL s3://bucket/run"):
        linear().run("s3://bucket/run")
    with pytest.raises(TypeError, match="folder is None"):
        linear().run(None)


def test_wrong_arguments_to_the_methods_are_named(tmp_path):
    job = linear()
    run = job.run(tmp_path)
    step = job.loader.step(0)
    for call, message in [
        (lambda: run.steps(-1), "until=-1"),
        (lambda: run.backward(step.batch, job.loss_fn), "takes a Step"),
        (lambda: run.backward(linear(micro_batch_size=7).loader.step(0), job.loss_fn), "unedited"),
        (lambda: run.backward(step, 0.5), "loss_fn must be a function"),
        (lambda: run.backward(step, lambda batch: None), "returned None"),
        (lambda: run.backward(step, lambda batch: job.model(batch[:, :4])), r"shape \(2, 1\)"),
        (lambda: run.backward(step, lambda batch: (job.loss_fn(batch)[0], "2")), "count is '2'"),
        (lambda: run.backward(step, lambda batch: (job.loss_fn(batch)[0], -1)), "count is -1"),
        (lambda: run.clip_grad_norm(0), "max_norm=0"),
        (lambda: run.evaluate([], job.loss_fn), "not a samerun.Loader"),
        (lambda: run.evaluate(job.loader, lambda batch: 1.0), "Return a dict of sums"),
        (lambda: run.evaluate(job.loader, lambda batch: {"a": "b"}), "gave 'b' for 'a'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert run_loop(job, run, 2) == plain_loop(linear(), 2)


def test_padding_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="count twice"):
        linear(last_batch="pad").run(tmp_path)


def job_of(model, forward=None):
    def loss_fn(batch):
        return (forward or model)(batch).sum(), len(batch)

    data = np.random.RandomState(0).randn(20, 4).astype(np.float32)
    return Job(model, torch.optim.SGD(model.parameters(), lr=0.1), loader_of(data), loss_fn)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.SyncBatchNorm(4)), "module '0' is a SyncBatchNorm"),
        (nn.Embedding(4, 4, sparse=True), "sparse gradients"),
        (nn.DataParallel(nn.Linear(4, 4)), "wrapped in DataParallel"),
        (nn.LazyLinear(4), "'weight' has no values yet"),
    ],
)
def test_a_model_that_cannot_be_exact_is_refused_at_the_start(tmp_path, model, message):
    with pytest.raises(ValueError, match=message):
        job_of(model).run(tmp_path)


def test_a_ddp_model_is_refused(tmp_path):
    def rank_main(rank):
        sr.torch.init()
        job_of(nn.parallel.DistributedDataParallel(nn.Linear(4, 4))).run(tmp_path)

    for error in forked.errors(2, rank_main):
        assert "wrapped in DistributedDataParallel" in str(error)


def sparse_gradient():
    model = nn.Linear(4, 4)
    ids = torch.tensor([1])
    return job_of(model, lambda batch: nn.functional.embedding(ids, model.weight, sparse=True))


def reentrant_over_shared_weights():
    model = nn.Linear(4, 4)
    return job_of(model, lambda batch: checkpoint(model, model(batch), use_reentrant=True))


class Counting(nn.Linear):
    def __init__(self, persistent=True):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(4), persistent=persistent)

    def forward(self, x):
        self.seen.data += x.sum(0)  # Through .data, which autograd's version counter misses.
        return super().forward(x)


class UncountedNorm(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, None, True
        )


class ReassigningNorm(nn.BatchNorm1d):
    def forward(self, x):
        self.running_mean = self.running_mean.clone()
        return super().forward(x)


def training_an_extra_without_its_optimizer():
    model, extra = nn.Linear(4, 4), nn.Linear(4, 4)
    job = job_of(model, lambda batch: extra(model(batch)))
    job.extras = {"head": extra}
    return job


def renormalising():
    model = nn.Embedding(4, 4, max_norm=0.1)
    return job_of(model, lambda batch: model(torch.tensor([1])))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (sparse_gradient, "'weight' has a sparse gradient"),
        (reentrant_over_shared_weights, "use_reentrant=False"),
        (lambda: job_of(nn.Sequential(Counting())), "buffer '0.seen' changed in a forward pass"),
        (lambda: job_of(UncountedNorm(4)), "(UncountedNorm) does not update its statistics"),
        (lambda: job_of(ReassigningNorm(4)), "(ReassigningNorm) does not update its statistics"),
        (training_an_extra_without_its_optimizer, "'extras.head.weight' has a gradient"),
        (renormalising, "parameter 'weight' changed inside the loss function"),
    ],
)
def test_a_step_that_cannot_be_exact_is_refused_on_any_world(tmp_path, world_size, make, message):
    def rank_main(rank):
        job = make()
        run_loop(job, job.run(tmp_path), 1)

    for error in forked.errors(world_size, rank_main):
        assert isinstance(error, ValueError)
        assert message in str(error)


def test_a_changing_buffer_that_is_not_saved_is_warned_of(tmp_path):
    job = job_of(Counting(persistent=False))
    with pytest.warns(UserWarning, match="non-persistent buffer 'seen'"):
        run_loop(job, job.run(tmp_path), 1)


def test_models_that_drift_apart_are_not_saved(tmp_path):
    def rank_main(rank):
        job = linear()
        job.before = lambda step: step.number == 3 and job.model[2].bias.detach().add_(rank)
        run_loop(job, job.run(tmp_path, checkpoint_every=2), 6)

    for error in forked.errors(2, rank_main):
        assert "drifted apart" in str(error)
        assert "2.bias" in str(error)
    assert checkpoints(tmp_path) == ["step-00000002"]

    def mended(rank):  # Its step 3 differs from the journal's, and gets no warning.
        job = linear()
        return run_loop(job, job.run(tmp_path), 6)

    [expected] = forked.values(1, lambda rank: plain_loop(linear(), 6))
    assert forked.values(1, mended) == [expected[2:]]


def with_data(data, **options):
    job = linear()
    job.loader = loader_of(data, **options)
    return job


def with_model_edit(edit):
    job = linear()
    edit(job)
    return job


DISAGREEMENTS = {
    "the seed is 0 on rank 0 and 1 on rank 1": lambda rank: with_data(range(30), seed=rank),
    "length is 30 on rank 0 and 31 on rank 1": lambda rank: linear(rows=30 + rank),
    "micro_batch_size is 2 on rank 0 and 3": lambda rank: linear(micro_batch_size=2 + rank),
    "other contents on rank 1": lambda rank: with_data(np.arange(30) + rank),
    "0.weight is torch.float32 of shape (3, 4) on rank 0": lambda rank: linear(width=3 + rank),
    "0.bias is frozen on rank 0 and trainable": lambda rank: with_model_edit(
        lambda job: job.model[0].bias.requires_grad_(rank == 1)
    ),
    "lr in group 0 is 0 on rank 0 and 1": lambda rank: with_model_edit(
        lambda job: job.optimizer.param_groups[0].update(lr=rank)
    ),
    "Dropout(p=0.0, inplace=False) on rank 0": lambda rank: with_model_edit(
        lambda job: job.model.append(nn.Dropout(rank / 2))
    ),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_ranks_that_disagree_are_all_told_at_the_start(tmp_path, message):
    make = DISAGREEMENTS[message]
    for error in forked.errors(2, lambda rank: make(rank).run(tmp_path)):
        assert isinstance(error, ValueError)
        assert message in str(error)


def test_ranks_with_different_folders_are_told(tmp_path):
    def rank_main(rank):
        resume.VISIBLE_WITHIN_S = 0
        linear().run(tmp_path / str(rank))

    for error in forked.errors(2, rank_main):
        assert "disagree on the run's folder" in str(error)


def test_ranks_with_different_ends_are_told(tmp_path):
    for error in forked.errors(2, lambda rank: next(linear().run(tmp_path).steps(5 + rank))):
        assert "until is 5 on rank 0 and 6 on rank 1" in str(error)


def test_evaluating_on_one_rank_only_is_an_error_and_no_hang(tmp_path):
    def rank_main(rank):
        job = linear()
        run = job.run(tmp_path)
        run_loop(job, run, 5, lambda step: rank == 0 and run.evaluate(job.loader, dict))

    first, second = forked.errors(2, rank_main)
    assert "Rank 0 is in Run.evaluate, but rank 1 is in Run.steps" in str(first)
    assert "rank 0 is in Run.evaluate" in str(second)


def test_a_loss_function_that_fails_on_one_rank_fails_on_all_and_leaves_nothing(tmp_path):
    def rank_main(rank):
        job = linear()
        run = job.run(tmp_path)

        def failing(batch):
            return job.loss_fn(batch) if rank != 1 else {}["label"]

        with pytest.raises(KeyError if rank == 1 else RuntimeError, match="'label'"):
            run.backward(job.loader.step(0), failing)
        assert set(gradients(job.model).values()) == {None}
        return run_loop(job, run, 2)

    assert forked.values(3, rank_main) == [plain_loop(linear(), 2)] * 3


def test_a_sample_that_fails_on_one_rank_is_named_on_all(tmp_path):
    def rank_main(rank):
        data = sr.Dataset(range(30)).map(lambda i: np.full(5, 1 / (i - 17), np.float32))
        job = with_data(data, shuffle=False)
        run_loop(job, job.run(tmp_path), 3)

    for error in forked.errors(2, rank_main):
        assert isinstance(error, sr.SampleError)
        assert "sample 17: ZeroDivisionError" in str(error)


def test_a_compiled_wrapper_has_its_models_digest(tmp_path):
    job = linear()
    compiled = torch.compile(job.model, backend="eager")
    run = Run(tmp_path / "a", model=compiled, optimizer=job.optimizer, loader=job.loader)
    assert run.digest() == linear().run(tmp_path / "b").digest()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.*` is deprecated")
def test_torchscript_is_refused(tmp_path):
    with pytest.raises(ValueError, match="The model is TorchScript"):
        job_of(torch.jit.script(nn.Linear(4, 4))).run(tmp_path)


def test_skipping_backward_on_one_rank_is_an_error_and_no_hang(tmp_path):
    def rank_main(rank):
        job = linear()
        run = job.run(tmp_path)
        for step in run.steps(5):
            if (rank, step.number) != (1, 1):
                run.backward(step, job.loss_fn)

    first, second = forked.errors(2, rank_main)
    assert "Rank 0 is in Run.backward of step 1, but rank 1 is in Run.steps" in str(first)
    assert "rank 0 is in Run.backward of step 1" in str(second)


def test_freezing_on_one_rank_in_the_middle_is_an_error(tmp_path):
    def rank_main(rank):
        job = linear()
        job.before = lambda step: job.model[0].requires_grad_((rank, step.number) != (1, 2))
        run_loop(job, job.run(tmp_path), 5)

    for error in forked.errors(2, rank_main):
        assert "ranks train different parameters in step 2" in str(error)
