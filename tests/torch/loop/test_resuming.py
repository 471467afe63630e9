"""A resume under another script, on another file system, or with state that was not saved."""

import importlib
import os
import shutil
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from samerun._run_folder import manifest

import forked
from harness import TESTS
from workloads import checkpoints, convnet, linear, plain_loop, run_loop, weights

SCHEDULERS = {
    "none": lambda optimizer: None,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2)),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 100),
}


def scripted(scheduler=SCHEDULERS["none"], **settings):
    job = linear()
    job.optimizer = torch.optim.AdamW(job.model.parameters(), **{"lr": 0.125, **settings})
    if (made := scheduler(job.optimizer)) is not None:
        job.extras = {"scheduler": made}
    return job


def rates(job, run, until):
    seen = []
    job.before = lambda step: seen.append(job.optimizer.param_groups[0]["lr"])
    run_loop(job, run, until)
    return seen


def follow_the_advice(job, new):
    for group in job.optimizer.param_groups:
        if "scheduler" in job.extras:
            group["lr"] *= new / group["initial_lr"]
            group["initial_lr"] = new
            job.extras["scheduler"].base_lrs = [new] * len(job.optimizer.param_groups)
        else:
            group["lr"] = new


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_changed_learning_rate_is_named_until_the_advice_is_followed(tmp_path, scheduler):
    job = scripted(SCHEDULERS[scheduler])
    run_loop(job, job.run(tmp_path), 3)
    for until, advised in [(4, False), (7, True)]:
        job = scripted(SCHEDULERS[scheduler], lr=0.5)
        with pytest.warns(UserWarning, match=r"\['lr'\] was 0.125 and is 0.5\..*learning rate"):
            run = job.run(tmp_path)
        if advised:
            follow_the_advice(job, 0.5)
        assert set(rates(job, run, until)) == {0.5 if advised else 0.125}
    job = scripted(SCHEDULERS[scheduler], lr=0.5)
    run = job.run(tmp_path)
    follow_the_advice(job, 0.5)
    assert rates(job, run, 9) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (scripted, lambda: scripted(weight_decay=0.5), r"\['weight_decay'\] was 0.01 and is 0.5"),
        (scripted, lambda: scripted(betas=(0.9, 0.95)), r"was \[0.9, 0.999\] and is \[0.9, 0.95\]"),
        (
            lambda: scripted(lambda o: lr_scheduler.CosineAnnealingLR(o, 10)),
            lambda: scripted(lambda o: lr_scheduler.CosineAnnealingLR(o, 20)),
            r"extras\['scheduler'\]\['T_max'\] was 10 and is 20",
        ),
        (
            lambda: scripted(lambda o: lr_scheduler.MultiStepLR(o, [5])),
            lambda: scripted(lambda o: lr_scheduler.MultiStepLR(o, [6])),
            "milestones",
        ),
    ],
)
def test_any_other_setting_that_a_resume_overwrites_is_named(tmp_path, before, after, message):
    job = before()
    run_loop(job, job.run(tmp_path), 2)
    with pytest.warns(UserWarning, match=message):
        after().run(tmp_path)


def sequential(optimizer):
    parts = [SCHEDULERS["lambda"](optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 10)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.8's SequentialLR
@pytest.mark.parametrize(
    "scheduler", [sequential, lambda o: lr_scheduler.OneCycleLR(o, 0.5, 10), SCHEDULERS["none"]]
)
def test_an_unchanged_script_is_not_warned_even_with_objects_that_have_trained(tmp_path, scheduler):
    def by_hand(step):
        if not job.extras:
            job.optimizer.param_groups[0]["lr"] = 1 / (step.number + 9)
        if step.number == 5:
            raise KeyboardInterrupt

    job = scripted(scheduler)
    job.before = by_hand
    with pytest.raises(KeyboardInterrupt):
        run_loop(job, job.run(tmp_path, checkpoint_every=3), 8)
    assert len(run_loop(job, job.run(tmp_path), 4)) == 1
    job = scripted(scheduler)
    assert len(run_loop(job, job.run(tmp_path), 6)) == 2


def test_a_changed_setting_of_a_scheduler_written_by_hand_is_warned_of(tmp_path):
    class WarmUp:
        def __init__(self, optimizer, peak):
            self.optimizer, self.peak, self.count = optimizer, peak, 0

        def step(self):
            self.count += 1
            self.optimizer.param_groups[0]["lr"] = self.peak * min(1, self.count / 3)

        def state_dict(self):
            return {"peak": self.peak, "count": self.count}

        def load_state_dict(self, state):
            vars(self).update(state)

    def train(peak, until):
        job = scripted(lambda optimizer: WarmUp(optimizer, peak))
        run_loop(job, job.run(tmp_path), until)

    train(0.1, 2)
    train(0.1, 4)
    with pytest.warns(UserWarning, match=r"\['scheduler'\]\['peak'\] was 0.1 and is 0.001"):
        train(0.001, 6)


def test_a_trainers_state_is_not_taken_for_a_schedulers_settings(tmp_path):
    for started in (1, 2):
        job = linear()
        job.extras["trainer"] = trainer = types.SimpleNamespace(optimizer=job.optimizer, step=0)
        trainer.state_dict = {"started": started}.copy
        trainer.load_state_dict = vars(trainer).update
        run_loop(job, job.run(tmp_path), started)
    assert trainer.started == 1


def test_a_rate_set_after_run_is_warned_of_only_if_the_scheduler_overwrites_it(tmp_path):
    def resumed(name):
        job = scripted(SCHEDULERS[name])
        run_loop(job, job.run(tmp_path / name), 3)
        job = scripted(SCHEDULERS[name])
        run = job.run(tmp_path / name)
        job.optimizer.param_groups[0]["lr"] = 0.001
        return rates(job, run, 6)

    with pytest.warns(UserWarning, match="set to 0.001 after Run.*LambdaLR.*sets 0.125.*base_lrs"):
        assert resumed("lambda") == [0.001, 0.125, 0.125]
    assert resumed("step") == resumed("none") == [0.001] * 3


def test_a_scheduler_that_is_not_in_extras_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="scheduler that is not in extras"):
        scripted(SCHEDULERS["step"]).run(tmp_path, extras={})


SWITCHES = {
    "tf32 was .* and is tf32 in cuda_matmul": lambda: torch.set_float32_matmul_precision("high"),
    "tf32 was tf32 in cudnn_conv and is off": lambda: setattr(
        importlib.import_module("torch.backends.cudnn"), "allow_tf32", False
    ),
    "warn_only was False and is True": lambda: torch.use_deterministic_algorithms(
        True, warn_only=True
    ),
}


@pytest.mark.parametrize("when", ["before Run", "after Run"])
@pytest.mark.parametrize("message", SWITCHES)
def test_a_switch_that_changes_the_bits_is_a_condition(tmp_path, message, when):
    def train(until, switch=SWITCHES[message]):
        job = linear()
        switch() if when == "before Run" else None
        run = job.run(tmp_path)
        switch() if when == "after Run" else None
        run_loop(job, run, until)

    def changing(rank):
        with pytest.warns(UserWarning, match=f"other conditions: {message}") as caught:
            train(2)
        return len(caught)

    train(1, switch=lambda: None)
    assert forked.values(1, changing) == [1]
    forked.values(1, lambda rank: train(3))


def test_another_cuda_is_a_condition(tmp_path, monkeypatch):
    job = linear()
    run_loop(job, job.run(tmp_path), 1)
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.warns(UserWarning, match=r"cuda was .* and is 99\.0"):
        linear().run(tmp_path)


def test_a_released_checkpoint_gets_none_of_these_warnings(tmp_path):
    folder = shutil.copytree(TESTS / "golden/checkpoint-v1/run", tmp_path / "run")

    def rank_main(rank):
        torch.set_float32_matmul_precision("high")
        job = scripted(SCHEDULERS["step"])
        model = torch.compile(job.model, backend="eager")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run_loop(job, job.run(folder, model=model), 7)
        return " ".join(str(each.message) for each in caught)

    [told] = forked.values(1, rank_main)
    # The fixture's own conditions differ on another kind of CPU, or another torch.
    assert not told or told.count("The run continues") == told.count("bits.") == 1
    assert not any(word in told for word in ("tf32", "compiled", "lr", "restart"))


def killed_at(step_number, job, folder):
    def stop(step):
        if step.number == step_number:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_loop(job, job.run(folder, checkpoint_every=2), 9, after=stop)


def test_state_that_was_not_saved_shows_when_steps_are_computed_again(tmp_path):
    def make():
        job, own = linear(), torch.Generator().manual_seed(0)
        inner = job.loss_fn
        job.loss_fn = lambda batch: inner(batch * torch.rand((), generator=own))
        return job

    killed_at(3, make(), tmp_path)
    job = make()
    with pytest.warns(UserWarning, match="Step 2 has another loss.*pass it in extras") as caught:
        run_loop(job, job.run(tmp_path), 6)
    assert len(caught) == 1


def test_what_the_loop_has_frozen_or_put_in_eval_mode_stays_so_after_a_resume(tmp_path):
    def make():
        def before(step):
            if step.number == 1:
                job.model[0].requires_grad_(True)
                job.model[3].requires_grad_(False)
                job.model[6].eval()

        job = convnet()
        job.model[0].requires_grad_(False)
        job.before = before
        return job

    trace = []
    for until in (2, 4):
        job = make()
        trace += run_loop(job, job.run(tmp_path), until)
    job = make()

    def rank_main(rank):
        job = make()
        return run_loop(job, job.run(tmp_path), 6)

    assert trace + forked.values(2, rank_main)[1] == plain_loop(job, 6)


def test_a_second_optimizer_in_extras_is_summed_and_saved(tmp_path):
    def make():
        job, head = linear(), nn.Linear(5, 5)
        inner, own = job.loss_fn, torch.optim.Adam(head.parameters(), lr=0.05)
        update = job.update
        job.loss_fn, job.max_norm = lambda batch: inner(head(batch)), None
        job.update = lambda step: (update(step), own.step(), own.zero_grad())
        job.extras = {"head": head, "its optimizer": own}
        return job

    def part(ranks, until):
        def rank_main(rank):
            job = make()
            run_loop(job, job.run(tmp_path), until)
            return weights(nn.ModuleList([job.model, job.extras["head"]]))

        return forked.values(ranks, rank_main)

    part(2, 3)
    plain = make()
    model = plain.model = nn.ModuleList([plain.model, plain.extras["head"]])
    assert part(3, 6) == [plain_loop(plain, 6)[-1]["weights"]] * 3
    assert weights(model[1]) != weights(make().extras["head"])


def test_the_ranks_share_the_checking_of_a_checkpoint(tmp_path):
    def save(rank):
        job = linear()
        run_loop(job, job.run(tmp_path, shard_optimizer=True, checkpoint_every=2), 4)

    def resume(rank):
        read, record_of = [], manifest.record_of
        manifest.record_of = lambda path: (read.append(path.name), record_of(path))[1]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            linear().run(tmp_path)
        return read, [str(each.message) for each in caught]

    forked.values(3, save)
    shares = [read for read, _ in forked.values(3, resume)]
    files = set(os.listdir(tmp_path / "checkpoints/step-00000004")) - {"manifest.json"}
    assert sorted(name for share in shares for name in share) == sorted(files)
    assert all(shares)
    damaged = tmp_path / "checkpoints/step-00000004" / shares[2][0]
    damaged.write_bytes(damaged.read_bytes()[::-1])
    [message] = forked.values(3, resume)[0][1]
    assert f"{damaged.name} does not match its checksum" in message


def test_every_file_of_a_checkpoint_is_synced_when_it_is_whole(tmp_path, monkeypatch):
    synced, fsync = {}, os.fsync

    def note(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = status.st_size
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    job = linear()
    run_loop(job, job.run(tmp_path), 1)
    files = [path.stat() for path in (tmp_path / "checkpoints/step-00000001").iterdir()]
    assert [synced.get(file.st_ino) for file in files] == [file.st_size for file in files]


def test_a_folder_that_was_deleted_is_not_called_intact(tmp_path):
    job, folder = linear(), tmp_path / "run"
    job.before = lambda step: step.number == 3 and shutil.rmtree(folder)
    with pytest.raises((OSError, RuntimeError), match="was deleted") as raised:
        run_loop(job, job.run(folder, checkpoint_every=2), 6)
    assert "intact" not in str(raised.value)


def test_a_loop_that_ends_before_the_runs_step_says_so(tmp_path, caplog):
    job = linear()
    run = job.run(tmp_path)
    run_loop(job, run, 8)
    assert list(run.steps(until=5)) == []
    assert "at step 8 already, past until=5" in caplog.text
    assert checkpoints(tmp_path) == ["step-00000008"]


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_refused_and_makes_no_local_folder(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="s3://b/run"):
        linear().run(kind("s3://b/run"))
    with pytest.raises(ValueError, match=r"s3://b/m\.safetensors is a URL"):
        linear().run("run").export(kind("s3://b/m.safetensors"))
    assert os.listdir() == ["run"]


NESTED = {
    "sequential": lambda o, lr: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.25, total_iters=5), lr_scheduler.StepLR(o, 2, 0.5)], [5]
    ),
    "one cycle": lambda o, lr: lr_scheduler.OneCycleLR(o, 4 * lr, 12, div_factor=4),
    "cyclic": lambda o, lr: lr_scheduler.CyclicLR(o, lr, 4 * lr, 4),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.8's SequentialLR
@pytest.mark.parametrize("name", NESTED)
def test_the_advice_for_a_scheduler_with_more_rates_works_and_half_of_it_warns(tmp_path, name):
    def start(folder, lr):
        job = scripted(lambda optimizer: NESTED[name](optimizer, lr), lr=lr)
        return job, job.run(tmp_path / folder)

    def resumed(folder):
        rates(*start(folder, 0.125), 3)
        job, run = start(folder, 0.125)
        [group], scheduler = job.optimizer.param_groups, job.extras["scheduler"]
        factor = 0.5 / group["initial_lr"]
        group["lr"], group["initial_lr"], scheduler.base_lrs = group["lr"] * factor, 0.5, [0.5]
        return job, run, group, scheduler, factor

    with pytest.warns(UserWarning, match="ignores that.*(inside the Seq|max_lr)"):
        rates(*resumed("half")[:2], 9)
    job, run, group, scheduler, factor = resumed("whole")
    for inner in getattr(scheduler, "_schedulers", ()):
        inner.base_lrs = [0.5]
    group.update({key: group[key] * factor for key in ("max_lr", "min_lr") if key in group})
    scheduler.max_lrs = [rate * factor for rate in getattr(scheduler, "max_lrs", ())]
    assert rates(job, run, 9) == rates(*start("from the start", 0.5), 9)[3:]


def test_a_rate_that_the_loop_sets_is_warned_of_only_if_it_ignores_the_scripts(tmp_path):
    def train(folder, lr, until, rate):
        job = scripted(lr=lr)
        [group] = job.optimizer.param_groups
        job.before = lambda step: group.update(lr=rate(step.number, group["lr"]))
        run_loop(job, job.run(tmp_path / folder), until)
        return group["lr"]

    for lr, until in (0.125, 3), (0.5, 4), (0.5, 8):
        assert train("warm-up", lr, until, lambda n, _, lr=lr: lr * (n + 1) / 8) == lr * until / 8
    train("decay", 0.125, 3, lambda n, now: now / (1 + (n == 1)))
    with pytest.warns(UserWarning, match=r"\['lr'\] was 0.125 and is 0.5"):
        assert train("decay", 0.5, 4, lambda n, now: now) == 0.0625
    for lr, until in (0.125, 3), (0.25, 4):  # A floor, and a drop in the first resumed step.
        train("floor", lr, until, lambda n, _, lr=lr: 0.1 + lr / 4)
        train("drop", lr, until, lambda n, _, lr=lr: lr * 0.1**n)
    train("each step", 0.125, 3, lambda n, now: now * 0.99)
    for lr, until in (0.5, 4), (0.1, 5):
        with pytest.warns(UserWarning, match=rf"\['lr'\] was 0.125 and is {lr}"):
            train("each step", lr, until, lambda n, now: now * 0.99)


def test_an_unsaved_scheduler_is_found_beside_other_extras_and_after_run(tmp_path):
    class Stopper:
        state_dict, load_state_dict = dict, dict

    with pytest.warns(UserWarning, match="scheduler that is not in extras"):
        scripted(SCHEDULERS["step"]).run(tmp_path / "a", extras={"stopper": Stopper()})
    run = (job := scripted()).run(tmp_path / "b")
    SCHEDULERS["step"](job.optimizer)
    with pytest.warns(UserWarning, match="scheduler that is not in extras"):
        run_loop(job, run, 1)


def test_flags_that_the_script_sets_between_loops_stay_its_own(tmp_path):
    def train(folder, *stages):
        run = (job := linear()).run(tmp_path / folder)
        for stage in stages:
            job.model[0].requires_grad_(stage % 2 == 0)
            run_loop(job, run, 2 * stage + 2)
        return run.digest()

    train("resumed", 0, 1)
    assert train("resumed", 2, 3) == train("unbroken", 0, 1, 2, 3)


def test_freezing_that_is_lost_in_the_middle_of_a_loop_is_warned_of(tmp_path):
    run = (job := linear()).run(tmp_path, checkpoint_every=2)
    job.model[0].requires_grad_(False)
    for step in run.steps(9):
        if step.number == 2:
            break
        run.backward(step, job.loss_fn)
        job.update(step)
    with pytest.warns(UserWarning, match="requires_grad = False.*between two loops"):
        run_loop(job := linear(), job.run(tmp_path), 9)


@pytest.mark.parametrize("stops", [(2, 3), (1, 2, 3)])
def test_a_layer_that_only_a_skipped_epoch_would_unfreeze_is_warned_of(tmp_path, stops):
    def train(folder, epochs, unfreezes):
        (job := linear()).model[0].requires_grad_(False)
        run = job.run(tmp_path / folder)
        for epoch in range(job.loader.epoch, epochs):
            if unfreezes(epoch):
                job.model[0].requires_grad_(True)
            run_loop(job, run, (epoch + 1) * len(job.loader))
        return run.digest()

    for epochs in stops[:-1]:
        train("once", epochs, lambda epoch: epoch == 1)
    with pytest.warns(UserWarning, match=r"0\.bias\.requires_grad = True and 1 more.*epoch >= 1"):
        train("once", stops[-1], lambda epoch: epoch == 1)
    digests = [train("advised", epochs, lambda epoch: epoch >= 1) for epochs in stops]
    assert digests[-1] == train("unbroken", stops[-1], lambda epoch: epoch == 1)


def test_a_whole_model_that_trains_in_eval_mode_resumes_in_it(tmp_path):
    def train(folder, until):
        run = (job := convnet()).run(tmp_path / folder)
        job.before = lambda step: step.number == 1 and job.model.eval()
        run_loop(job, run, until)
        return run.digest()

    train("resumed", 3)
    assert train("resumed", 5) == train("unbroken", 5)
