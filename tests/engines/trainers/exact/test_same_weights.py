"""Both exact trainers on real processes. `exact_cases` says what the scripts do."""

import functools
import json
from pathlib import Path

import pytest
from engines.conftest import open_sandbox
from engines.trainers.exact import exact_cases as cases
from engines.trainers.trainer_launches import OFFLINE, TORCHRUN, python

from harness import TESTS

pytestmark = pytest.mark.engines

ENV = OFFLINE | {"PYTHONPATH": str(TESTS)}
BOTH = ["tokens", "rows", "bf16", "pairwise", "mix", "stream"]
LIKE_A_RUN = [("lightning", name) for name in BOTH]
LIKE_A_RUN += [("transformers", name) for name in (*BOTH, "sft, tokenized")]
ALL = [*LIKE_A_RUN, ("transformers", "steered"), ("transformers", "sft")]
ALL += [("lightning", "steered by epoch"), ("lightning", "steered by step")]
FRAMEWORKS = ["lightning", "transformers"]


@functools.cache
def report_of(framework):
    script = Path(__file__).with_name(f"in_{framework}.py")
    with open_sandbox() as sandbox:
        sandbox.require(modules=["lightning"] if framework == "lightning" else ["trl", "peft"])
        failing = ["sh", "-c", '! "$@"', "sh", *python(sandbox)]
        launcher = TORCHRUN if framework == "transformers" else []
        output = sandbox.run(*failing, *launcher, script, "two", env=ENV)
        assert (sandbox.folder / "killed").exists(), output
        launch = ["-m", "samerun", "launch", "-n", "3", "--max-restarts", "0"]
        sandbox.run(*python(sandbox), *launch, script, "three", env=ENV)
        sandbox.run(*python(sandbox), script, "one", env=ENV)
        parts = (json.loads(path.read_text()) for path in sandbox.folder.glob("*.json"))
        return {name: value for part in parts for name, value in part.items()}


@pytest.mark.parametrize(("framework", "name"), ALL)
def test_one_two_and_three_ranks_have_the_same_weights_and_history(framework, name):
    report = report_of(framework)
    assert report["one"][name] == report["two"][name] == report["three"][name]
    assert report["one"][name]["history"]["step"] == list(range(report["one"][name]["steps"]))


@pytest.mark.parametrize(("framework", "name"), LIKE_A_RUN)
def test_they_are_the_weights_of_a_run(framework, name):
    report = report_of(framework)
    ours, runs = report["one"][name], report["run"][name]
    assert ours["weights"] == runs["weights"]
    for column in ("learning_rate", "gradient_norm"):
        assert ours["history"][column] == runs["history"][column]
    assert len({each["weights"] for each in report["run"].values()}) >= 5


@pytest.mark.parametrize(("framework", "name"), ALL)
def test_every_checkpoint_of_two_ranks_resumes_on_one(framework, name):
    report = report_of(framework)
    whole, resumed = report["two"][name], report["resumed"][name]
    assert len(resumed) >= whole["steps"]
    for checkpoint, outcome in resumed.items():
        for each in (whole, outcome):  # TRL counts them from the last resume.
            each["history"].pop("num_tokens", None)
            each["history"].pop("eval_num_tokens", None)
        assert outcome == whole, checkpoint


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_killed_on_two_ranks_ends_alike_on_three(framework):
    report = report_of(framework)
    for part in ("weights", "history"):
        assert report["killed"][part] == report["one"]["tokens"][part]


@pytest.mark.parametrize(
    ("framework", "name", "most_steps"),
    [("transformers", "steered", 27), ("lightning", "steered by epoch", 36)],
)
def test_the_steered_runs_lower_their_rate_and_stop_early(framework, name, most_steps):
    outcome = report_of(framework)["one"][name]
    assert len(set(outcome["history"]["learning_rate"])) > 1
    assert outcome["steps"] < most_steps


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_sound_scripts_get_no_warning(framework):
    assert report_of(framework)["warned"] == []


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_what_cannot_be_exact_is_refused_by_name(framework):
    refused = report_of(framework)["refused"]
    assert len(refused) == 7
    assert {words: text for words, text in refused.items() if words not in text} == {}


@pytest.mark.parametrize(
    ("framework", "steps"), [("lightning", [4, 5]), ("transformers", [4, 5, 6])]
)
def test_a_stored_run_goes_on(framework, steps):
    assert report_of(framework)["golden"] == [steps, True]


def targets_of(loader, until):
    steps = loader.steps(until=until)
    batches = ([micro.batch["labels"] for micro in step.micro_batches] for step in steps)
    return [sum(int((labels[:, 1:] != -100).sum()) for labels in step) for step in batches]


def test_lightning_logs_a_whole_step_and_a_whole_validation():
    report = report_of("lightning")
    history = report["three"]["tokens"]["history"]
    assert history["targets"] == targets_of(cases.loader(collate=cases.padded), until=7)
    assert [value is not None for value in history["val_loss"]] == [0, 1, 0, 0, 1, 0, 0]
    assert report["one"]["validated"] == report["two"]["validated"] == report["three"]["validated"]
    held_out = sum(targets_of(cases.held_out(collate=cases.padded), until=2))
    assert report["one"]["outputs"] == report["three"]["outputs"] == [held_out, held_out]


def test_lightning_goes_on_inside_the_epoch_that_max_steps_broke_off():
    report = report_of("lightning")
    assert report["longer"] == report["one"]["rows"]


def test_lightning_warns_of_what_it_cannot_keep():
    report = report_of("lightning")
    (inexact,), (hooked,) = report["inexact"], report["hooked"]
    assert "may depend on the number of ranks" in inexact
    assert "Module.on_train_epoch_start is not called again" in hooked


def test_lightning_refuses_what_an_idle_rank_would_hang_or_abort():
    report = report_of("lightning")
    assert "calls a collective" in report["collective"]
    assert "needs rows on every rank" in report["idle"]


def test_lightnings_other_calls_leave_the_run_as_it_is():
    report = report_of("lightning")
    habits, rows = report["habits"], report["one"]["rows"]
    assert (habits["rates"], habits["after lr_find"]) == (4, rows["weights"])
    assert habits["after fast_dev_run"] == 6
    assert habits["after validate"] == rows["history"]


def test_lightning_saves_no_step_that_is_half_done():
    (warning,), checkpoints = report_of("lightning")["habits"]["half done"]
    assert "only half done" in warning
    assert checkpoints == 0


def test_the_trainer_evaluates_alike_on_any_ranks():
    report = report_of("transformers")
    for part in ("predicted", "flattened", "sft on loaders"):
        assert report["one"][part] == report["two"][part] == report["three"][part]
    steps = cases.held_out(collate=cases.padded, micro_batch_size=2).steps()
    tokens = sum(micro.batch["labels"].numel() for step in steps for micro in step.micro_batches)
    assert len(report["three"]["flattened"]) == tokens
    assert len(report["three"]["predicted"][0]) == 13
    assert {"eval_loss", "eval_entropy", "num_tokens"} < report["one"]["sft"]["history"].keys()


def test_the_trainer_passes_over_a_torn_checkpoint():
    report = report_of("transformers")
    torn = report["mishaps"]["torn"]
    (warning,) = torn.pop("warned")
    assert "checkpoint-6 was not written to its end" in warning
    assert torn["weights"] == report["one"]["tokens"]["weights"]


def test_the_trainer_resumes_its_own_run_and_not_an_older_one_in_the_folder():
    mishaps = report_of("transformers")["mishaps"]
    assert mishaps["over an older run"] == [0, 1, 2]
    assert "has no whole checkpoint, so training starts over" in mishaps["none of its own"][0]


def test_the_trainer_saves_after_sigterm_in_its_last_step():
    report = report_of("transformers")
    code, resumed = report["mishaps"]["last step"]
    assert (code, resumed["weights"]) == (143, report["one"]["tokens"]["weights"])


def test_a_callback_that_stops_one_rank_of_the_trainer_stops_all():
    assert report_of("transformers")["three"]["stopped"] == 2


def test_the_trainer_warns_of_another_precision_or_base_model():
    mishaps = report_of("transformers")["mishaps"]
    assert "precision was 32-true and is bf16-mixed" in mishaps["precision"]["warned"][0]
    assert "is not the one that was saved" in mishaps["base"][0]
