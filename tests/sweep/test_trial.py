"""A `Run` inside a trial: where it writes, and when it pauses."""

import json
import os

import pytest
import torch

import samerun as sr
from samerun import _trial
from samerun._run_folder.metric import read_metric
from samerun.torch import Run, predict

import forked


def grant(tmp_path, steps, metric="val"):
    given = _trial.Grant(str(tmp_path / "trial"), "trial-7", metric, steps, None)
    os.environ[_trial.VARIABLE] = json.dumps(given)


class Script:
    def __init__(self, folder, **options):
        sr.seed_all(0)
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.rows = torch.arange(16.0)[:, None] / 16
        loader = sr.Loader(self.rows, global_batch_size=4, micro_batch_size=2, shuffle=True)
        self.run = Run(folder, model=self.model, optimizer=self.optimizer, loader=loader, **options)

    def train(self, until=None, log_every=None):
        for step in self.run.steps(until):
            self.run.backward(step, lambda batch: self.model(batch).square().mean())
            if log_every and (step.number + 1) % log_every == 0:
                self.log()  # The rest of this step must still run.
            self.optimizer.step()
            self.optimizer.zero_grad()

    def log(self):
        self.run.log({"val": self.model.weight})


def one_loop(script):
    script.train(12, log_every=3)


def a_loop_for_each_epoch(script):
    for epoch in range(3):
        script.train(4 * (epoch + 1))
        script.log()


def logs_only_at_its_end(script):
    script.train(4)
    script.log()


def logs_on_its_way_out(script):
    try:
        script.train(12, log_every=3)
    finally:
        script.log()


def attempt(tmp_path, steps, body, ranks=1, metric="val", **options):
    """Return the digest at the script's end, or None if it has paused."""

    def main(_):
        grant(tmp_path, steps, metric)
        try:
            body(script := Script(tmp_path / "named", **options))
        except SystemExit as request:
            return request.code or None
        return script.run.digest()

    (outcome,) = set(forked.values(ranks, main))
    return outcome


def stops(tmp_path):
    events = read_metric(tmp_path / "trial", "val").events
    return [event.at_step for event in events if event.name == "stop"]


@pytest.mark.parametrize(
    ("body", "pauses"),
    [(one_loop, [6, 9]), (a_loop_for_each_epoch, [4, 8]), (logs_on_its_way_out, [6, 9])],
)
def test_a_trial_pauses_at_the_first_log_after_its_grant_and_keeps_the_bits(tmp_path, body, pauses):
    body(alone := Script(tmp_path / "alone"))
    assert attempt(tmp_path, 4, body, ranks=2) is None
    assert attempt(tmp_path, 4, body) is None  # as after a kill between its checkpoint and its exit
    assert attempt(tmp_path, 8, body) is None
    assert stops(tmp_path) == [pauses[0], *pauses]
    assert attempt(tmp_path, 12, body) == alone.run.digest()
    assert sr.history(tmp_path / "trial") == sr.history(tmp_path / "alone")
    assert not (tmp_path / "named").exists()


def test_a_value_from_before_the_loop_pauses_no_trial_before_its_first_step(tmp_path):
    def body(script):
        script.log()
        script.train(3, log_every=1)

    body(Script(tmp_path / "alone"))
    assert attempt(tmp_path, 1, body) is None
    assert sr.history(tmp_path / "trial") == sr.history(tmp_path / "alone").slice(0, 1)


def test_a_branch_counts_its_own_steps_and_the_loss_can_be_the_metric(tmp_path):
    Script(tmp_path / "parent").train(5)
    assert attempt(tmp_path, 2, one_loop, metric="loss", start_from=tmp_path / "parent") is None
    assert stops(tmp_path) == [7]
    assert read_metric(tmp_path / "trial", "loss").metric.steps.tolist() == [1, 2]


def test_a_finished_epoch_that_is_started_again_takes_no_more_steps(tmp_path):
    def one_epoch(script):
        script.train()
        script.log()

    assert attempt(tmp_path, None, one_epoch) == attempt(tmp_path, None, one_epoch)
    assert sr.history(tmp_path / "trial").num_rows == 4


def test_the_mirror_the_history_and_exports_are_the_trials_own(tmp_path):
    def body(script):
        script.train(2)
        script.run.export(tmp_path / "named/best.safetensors")
        assert sr.history(tmp_path / "named").num_rows == 2
        one_loop(script)

    attempt(tmp_path, 3, body, mirror=tmp_path / "mirror")
    assert (tmp_path / "trial/best.safetensors").exists()
    assert [path.name for path in (tmp_path / "mirror").iterdir()] == ["trial-7"]
    assert (tmp_path / "mirror/trial-7/checkpoints/step-00000003").is_dir()


def test_what_a_sweep_could_not_repeat_is_refused_or_warned_of(tmp_path):
    def main(_):
        grant(tmp_path, None)
        Script(tmp_path / "named").train()
        script = Script(tmp_path / "named" / ".." / "named")
        script.train(6)
        with pytest.warns(UserWarning, match="several loops over steps.. without until="):
            script.train()
        with pytest.raises(ValueError, match=r"second Run, on .*other, after one on .*named"):
            Script(tmp_path / "other")

    forked.values(1, main)


def test_a_script_that_would_repeat_its_loops_asks_to_keep_its_width(tmp_path):
    def main(_):
        pytest.MonkeyPatch().setattr("samerun.torch._loop.trial._REPORT_EVERY_S", 0)
        grant(tmp_path, None)
        (script := Script(tmp_path / "named")).train()
        assert _trial.read_progress(tmp_path / "trial").most_ranks == 2
        with pytest.warns(UserWarning, match="several loops"):
            script.train()
        assert _trial.read_progress(tmp_path / "trial").most_ranks == 0

    forked.values(1, main)


def test_a_metric_that_depends_on_the_ranks_is_refused_on_several(tmp_path):
    def main(_):
        grant(tmp_path, None)
        script = Script(tmp_path / "named")
        whole = sr.Loader(script.rows, global_batch_size=8)
        for cause, call in {
            "loops over a Loader": lambda: iter(whole),
            "by itself": whole.steps,
            "evaluate": lambda: script.run.evaluate(whole, lambda batch: {"sum": batch.sum()}),
            "predict": lambda: predict(script.model, whole, script.model),
        }.items():
            with pytest.raises(_trial.OneRankError, match=cause):
                call()

    forked.values(2, main)


@pytest.mark.parametrize("body", [one_loop, logs_only_at_its_end])
@pytest.mark.parametrize(
    ("ranks_that_log", "cause"), [((0, 1), "different values of 'val'"), ((0,), "Run.log of 'val'")]
)
def test_a_ranks_own_value_never_reaches_the_journal(tmp_path, body, ranks_that_log, cause):
    def main(rank):
        grant(tmp_path, None)
        script = Script(tmp_path / "named", checkpoint_every=1)
        script.log = lambda: rank in ranks_that_log and script.run.log({"val": rank})
        body(script)

    assert cause in str(forked.endings(2, main)[0].error)
    assert "val" not in sr.history(tmp_path / "trial").column_names
