"""`start_from`: a branch has its parent's bits, apart from the settings that it changes."""

import os
import shutil
import signal

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler as schedules

import samerun as sr
from samerun.torch import init
from samerun.torch._loop import finding

import forked
from harness import TESTS
from workloads import checkpoints, gpt, journal, linear, plain_loop, run_loop

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.8's SequentialLR

AT, END = 4, 7


def warmup(optimizer):
    return schedules.LinearLR(optimizer, 0.1, total_iters=2)


SCHEDULERS = {
    "LambdaLR": lambda o, x: schedules.LambdaLR(o, lambda step: x / (1 + step)),
    "StepLR": lambda o, x: schedules.StepLR(o, 3, x),
    "CosineAnnealingLR": lambda o, x: schedules.CosineAnnealingLR(o, 9, x / 1000),
    "WarmRestarts": lambda o, x: schedules.CosineAnnealingWarmRestarts(o, int(10 * x)),
    "ExponentialLR": lambda o, x: schedules.ExponentialLR(o, x),
    "LinearLR": lambda o, x: schedules.LinearLR(o, x, total_iters=6),
    "SequentialLR": lambda o, x: schedules.SequentialLR(
        o, [warmup(o), schedules.ExponentialLR(o, x)], [2]
    ),
    "nested LambdaLR": lambda o, x: schedules.SequentialLR(
        o, [warmup(o), SCHEDULERS["LambdaLR"](o, x), SCHEDULERS["LambdaLR"](o, 0.1)], [2, 6]
    ),
    "ChainedScheduler": lambda o, x: schedules.ChainedScheduler(
        [warmup(o), schedules.ExponentialLR(o, x)]
    ),
    "OneCycleLR": lambda o, x: schedules.OneCycleLR(
        o, [group["lr"] for group in o.param_groups], 12, base_momentum=x
    ),
}


def scripted(scheduler=None, x=0.7, **settings):
    """Two groups, of which only the first takes the settings."""
    job = linear()
    first, second = ({"params": layer.parameters()} for layer in job.model[::2])
    job.optimizer = torch.optim.AdamW([first | settings, second], lr=0.03)
    if scheduler is not None:
        job.extras["scheduler"] = SCHEDULERS.get(scheduler, scheduler)(job.optimizer, x)
    return job


def train(job, folder, until=END, **options):
    return run_loop(job, job.run(folder, **options), until)


def plain_branch(parent, child):
    """Define a branch: the child's schedule, stepped as often, on the parent's trained state."""
    plain_loop(parent, AT)
    for _ in child.loader.steps(AT):
        child.update(None)  # With no gradients, only the scheduler moves.
    child.model.load_state_dict(parent.model.state_dict())
    for new, old in zip(child.model.parameters(), parent.model.parameters(), strict=True):
        child.optimizer.state[new] = parent.optimizer.state[old]
    return plain_loop(child, END)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("scheduler", [None, *SCHEDULERS])
def test_changed_settings_win_and_the_schedule_keeps_its_place(tmp_path, scheduler):
    train(scripted(scheduler), tmp_path / "a", AT)
    changes = [{"lr": 0.011}, {"x": 0.3}, {"weight_decay": 0.2, "betas": (0.8, 0.9)}]
    for number, change in enumerate(changes):
        expected = plain_branch(scripted(scheduler), scripted(scheduler, **change))
        folder, start = tmp_path / str(number), {"start_from": tmp_path / "a"}
        scripted(scheduler, **change).run(folder, **start)  # It resumes from its own checkpoint.
        assert train(scripted(scheduler, **change), folder, **start) == expected


def test_another_kind_of_scheduler_wins(tmp_path):
    train(scripted("StepLR"), tmp_path / "a", AT)
    expected = plain_branch(scripted("StepLR"), scripted("ExponentialLR"))
    assert train(scripted("ExponentialLR"), tmp_path / "b", start_from=tmp_path / "a") == expected


class Cooling:
    """A tracker that a `LambdaLR` can read or call."""

    def __init__(self, **settings):
        self.factor, self.count = 1.0, 0
        vars(self).update(settings)

    def __call__(self, step):
        return self.factor / (1 + step)

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("is_extra", [True, False])
def test_a_function_that_reads_saved_state_is_no_change(tmp_path, is_extra):
    def make():
        def cool(step):
            job.optimizer.zero_grad()
            cooling.factor *= 0.7  # after the scheduler's step

        cooling = Cooling()
        function = (lambda step: cooling(step)) if is_extra else cooling
        job = scripted(lambda optimizer, _: schedules.LambdaLR(optimizer, function))
        job.extras |= {"cooling": cooling} if is_extra else {}
        job.zero_grad = cool
        return job

    train(make(), tmp_path / "a", AT)
    assert train(make(), tmp_path / "b", start_from=tmp_path / "a") == plain_loop(make(), END)[AT:]


def test_an_extras_settings_win_in_a_branch_and_its_progress_is_no_change(tmp_path):
    def make(**settings):
        job = linear()
        job.extras["tracker"] = Cooling(**{"mode": "min", "limits": {"patience": 2}} | settings)
        return job, job.extras["tracker"]

    def progress(step):
        tracker.factor, tracker.count = tracker.factor / 2, step.number
        if step.number == 0:
            run.save("best")

    job, tracker = make()
    run_loop(job, run := job.run(tmp_path / "a"), 3, progress)
    best = {"start_from": tmp_path / "a/checkpoints/best"}
    job.run(tmp_path / "same objects", **best)
    assert (tracker.factor, tracker.count) == (0.5, 0)

    changes = {"mode": "max", "limits": {"patience": 5}}
    train(make(**changes, factor=3)[0], tmp_path / "a", 4)  # A resume ignores them, in silence.
    job, tracker = make(**changes, factor=3)
    with pytest.warns(UserWarning, match=r"\['factor'\] was 1 and is 3.*has made it 0.125"):
        job.run(tmp_path / "b", start_from=tmp_path / "a")
    assert vars(tracker) == changes | {"factor": 0.125, "count": 2}


def test_a_branch_outlives_its_parent_and_leaves_it_alone(tmp_path):
    whole, job = plain_loop(gpt(), END), gpt()
    run = job.run(tmp_path / "a")
    run_loop(
        job, run, END, lambda s: {1: lambda: run.save("best"), 3: run.stop}.get(s.number, int)()
    )
    before, best = files(tmp_path / "a"), tmp_path / "a/checkpoints/best"
    assert train(gpt(seed=1), tmp_path / "newest", start_from=str(tmp_path / "a")) == whole[4:]

    run = (job := gpt(seed=1)).run(tmp_path / "b", start_from=best)
    assert files(tmp_path / "a") == before
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(ZeroDivisionError):
        run_loop(job, run, END, lambda step: 1 / (step.number - 3))
    assert checkpoints(tmp_path / "b") == ["step-00000002"]
    assert train(gpt(seed=2), tmp_path / "b", 5, start_from=best) == whole[2:5]
    assert train(gpt(seed=3), tmp_path / "c", start_from=tmp_path / "b") == whole[5:]
    lines = journal(tmp_path / "b")
    assert (lines[0]["at_step"], lines[0]["start_from"]) == (2, str(best))
    assert [line["step"] for line in lines if "loss" in line] == [2, 3, 4]


def test_a_branchs_first_checkpoint_holds_its_parents_flags_and_generators(tmp_path):
    def make():
        def before(step):
            job.optimizer.param_groups[0]["lr"] = torch.rand(()).item() / 10
            if step.number == 1:
                job.model[0].requires_grad_(False)

        job = linear()
        job.before = before
        return job

    train(make(), tmp_path / "a", AT)
    make().run(tmp_path / "b", start_from=tmp_path / "a")
    assert train(make(), tmp_path / "b") == plain_loop(make(), END)[AT:]


def test_rates_that_follow_no_formula_keep_the_factor_that_they_have_reached(tmp_path):
    def make(lr, other_lr, patience, interval):
        job = scripted(lr=lr)
        other = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], other_lr)
        job.extras = {
            "plateau": schedules.ReduceLROnPlateau(job.optimizer, factor=0.5, patience=patience),
            "other": other,
            "scaler": torch.amp.GradScaler("cpu", growth_interval=interval),
        }
        return job

    def decay(step):
        job.extras["plateau"].step(1.0)
        job.extras["other"].param_groups[0]["lr"] *= 0.5

    job = make(0.1, 1.0, 0, 10)
    run_loop(job, job.run(tmp_path / "a"), 3, decay)
    (job := make(0.7, 3.0, 5, 20)).run(tmp_path / "b", start_from=tmp_path / "a")
    plateau, other, scaler = job.extras.values()
    assert [group["lr"] for group in job.optimizer.param_groups] == [0.7 / 4, 0.03 / 4]
    assert (plateau.patience, plateau.best, plateau.last_epoch) == (5, 1.0, 3)
    assert (other.param_groups[0]["lr"], scaler.get_growth_interval()) == (3.0 / 8, 20)


class HandWritten:
    def __init__(self, optimizer, x):
        self.optimizer, self.x = optimizer, x

    def step(self):
        self.optimizer.param_groups[0]["lr"] *= self.x

    def state_dict(self):
        return {"x": self.x}

    def load_state_dict(self, state):
        self.x = state["x"]


def test_a_change_that_cannot_win_is_refused_by_name(tmp_path):
    def twice(**settings):
        job = scripted("StepLR", **settings)
        job.extras["warmup"] = warmup(job.optimizer)
        return job

    train(scripted(HandWritten), tmp_path / "a", 2)
    train(twice(), tmp_path / "twice", 2)
    for job, parent, message in [
        (scripted(HandWritten, amsgrad=True), "a", r"\['amsgrad'\] was False and is True"),
        (scripted(HandWritten, lr=1), "a", r"\['lr'\] was 0.03 and is 1.*not an LRScheduler"),
        (scripted(HandWritten, x=1), "a", r"\['x'\] was 0.7 and is 1"),
        (twice(lr=1), "twice", r"\['lr'\] was 0.03 and is 1.*has 2 schedulers"),
    ]:
        with pytest.raises(sr.ResumeError, match=message):
            job.run(tmp_path / "b", start_from=tmp_path / parent)
    assert not (tmp_path / "b/checkpoints").exists()


def test_the_loader_changes_as_in_a_resume(tmp_path):
    train(linear(), tmp_path / "a", AT)
    start, skips = {"start_from": tmp_path / "a"}, {"skip_steps": [range(4, 6)]}
    assert train(linear(**skips), tmp_path / "b", **start) == plain_loop(linear(**skips), END)[AT:]
    with pytest.raises(sr.ResumeError, match="skip_steps"):
        linear(skip_steps=[range(1, 2)]).run(tmp_path / "c", **start)
    with pytest.raises(sr.ResumeError, match=r"had 30 samples and has 40.*on_change"):
        linear(rows=40).run(tmp_path / "c", **start)
    shutil.copytree(tmp_path / "a", tmp_path / "resumed")
    expected = train(linear(rows=40), tmp_path / "resumed", on_change="next_epoch")
    linear(rows=40).run(tmp_path / "c", **start, on_change="next_epoch")
    assert train(linear(rows=40), tmp_path / "c", **start) == expected


@pytest.mark.filterwarnings("ignore:The run continues from.*under other conditions")
def test_a_checkpoint_with_no_record_keeps_its_settings_and_warns(tmp_path):
    job = linear()
    job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.123)
    job.extras["scheduler"] = schedules.StepLR(job.optimizer, 100)
    with pytest.warns(UserWarning, match="does not record the settings"):
        job.run(tmp_path, start_from=TESTS / "golden/checkpoint-v1/run")
    assert job.optimizer.param_groups[0]["initial_lr"] != 0.123
    assert checkpoints(tmp_path) == ["step-00000004"]


@pytest.mark.parametrize("source", ["a", "a/checkpoints/best"])
def test_a_checkpoint_that_the_parent_replaces_meanwhile_is_read_again(
    tmp_path, monkeypatch, source
):
    parent = linear()
    run = parent.run(tmp_path / "a", keep_checkpoints=1)
    run_loop(parent, run, 2, lambda step: run.save("best"))
    reader = finding.CheckpointReader

    def read_after_the_parents_next_save(path):
        monkeypatch.undo()
        run_loop(parent, run, 3, lambda step: run.save("best"))
        return reader(path)

    monkeypatch.setattr(finding, "CheckpointReader", read_after_the_parents_next_save)
    branch = train(linear(), tmp_path / "b", start_from=tmp_path / source)
    assert branch == plain_loop(linear(), END)[3:]


def test_a_bad_start_is_an_error_on_every_rank(tmp_path):
    run = (job := linear()).run(tmp_path / "a")
    run_loop(job, run, 2, lambda step: run.save("best"))
    torn = shutil.copytree(tmp_path / "a/checkpoints/best", tmp_path / "torn")
    (torn / "structure.pickle").write_bytes(b"torn")
    exported = run.export()

    def rank_main(rank):
        for job, start_from, kind, message in [
            (linear(width=5), tmp_path / "a", sr.ResumeError, r"another model.*0\.weight"),
            (linear(), tmp_path / "none", sr.ResumeError, "does not exist"),
            (linear(), torn, sr.ResumeError, "damaged.*structure.pickle has 4 bytes"),
            (linear(), exported, sr.ResumeError, "is a file.*safetensors"),
            (linear(), "s3://bucket/a" if rank else torn, ValueError, "is a URL.* mirror= to"),
            (linear(), 3, TypeError, "start_from must be a str or a Path"),
            (linear(), tmp_path / "a" if rank else None, ValueError, "disagree.*start_from"),
        ]:
            with pytest.raises(kind, match=message):
                job.run(tmp_path / "b", start_from=start_from)

    forked.values(2, rank_main)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["replicated", "ZeRO-1", "FSDP2"])
def test_a_steered_branch_has_the_same_bits_through_a_kill_on_any_layout(tmp_path, layout):
    train(scripted("OneCycleLR"), tmp_path / "a", AT)
    expected = plain_branch(scripted("OneCycleLR"), scripted("OneCycleLR", lr=0.011))

    def rank_main(rank, is_killed=False):
        init()
        job, options = linear(), {"shard_optimizer": layout == "ZeRO-1"}
        if layout == "FSDP2":
            options["mesh"] = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
            fully_shard(job.model, mesh=options["mesh"])
        first, second = ({"params": job.model[n].parameters()} for n in (0, 2))
        job.optimizer = torch.optim.AdamW([first | {"lr": 0.011}, second], lr=0.03)
        job.extras["scheduler"] = SCHEDULERS["OneCycleLR"](job.optimizer, 0.7)
        run = job.run(tmp_path / "b", start_from=tmp_path / "a", **options)

        def steer(step):
            if step.number == 5 and is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            if step.number == 5 and rank == 0:
                run.save("best")
            if step.number == END - 1 and rank == 1:
                run.stop()

        trace = run_loop(job, run, 10, steer)
        run.save("final")
        return trace

    assert -signal.SIGKILL in [
        each.code for each in forked.endings(2, lambda r: rank_main(r, True))
    ]
    shutil.rmtree(tmp_path / "a")
    assert forked.values(3, rank_main) == [expected] * 3
    for name, rest in ("best", expected[-1:]), ("final", []):
        job, start_from = scripted("OneCycleLR", lr=0.011), tmp_path / "b/checkpoints" / name
        assert train(job, tmp_path / name, start_from=start_from) == rest


@pytest.mark.parametrize("scheduler", ["LambdaLR", "nested LambdaLR"])
def test_a_resume_warns_of_a_changed_function_and_of_no_other(tmp_path, scheduler):
    for until in range(1, AT + 1):
        train(scripted(scheduler), tmp_path, until)
    with pytest.warns(UserWarning, match=r"extras\['scheduler'\] has another function"):
        train(scripted(scheduler, 0.3), tmp_path, AT + 1)
    train(scripted(scheduler, 0.3), tmp_path)


def test_a_resume_does_not_warn_of_a_function_that_reads_what_has_trained(tmp_path):
    for until in (2, 4):
        job = scripted()
        bias = job.model[0].bias
        job.extras["scheduler"] = schedules.LambdaLR(
            job.optimizer, lambda _, bias=bias: abs(bias[0].item())
        )
        assert len(train(job, tmp_path, until)) == 2
