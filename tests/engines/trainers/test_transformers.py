import pytest
from engines.conftest import open_sandbox
from engines.trainers import trainer_cases as cases
from engines.trainers.trainer_launches import TORCHRUN, example, reports

pytestmark = pytest.mark.engines

# The loader's kind, and the number of checkpoints.
RUNS = {
    "rows": ("rows", 10),
    "accumulating": ("rows", 6),
    "by epochs": ("rows", 2),
    "mix": ("mix", 5),
    "stream": ("stream", 5),
    "skips": ("skips", 4),
}


@pytest.fixture(scope="module")
def report():
    with open_sandbox() as sandbox:
        return reports(sandbox, "transformers", TORCHRUN)


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_train_on_the_batches_of_one(report, name):
    assert report["whole"][name] == cases.expected(RUNS[name][0])


@pytest.mark.parametrize("name", RUNS)
def test_every_checkpoint_resumes_on_one_process(report, name):
    kind, count = RUNS[name]
    assert list(report["resumed"][name].values()) == [cases.expected(kind)] * count


def test_a_run_killed_while_accumulating_resumes(report):
    assert report["killed"] == cases.expected("rows")


def test_neither_evaluating_nor_an_earlier_run_changes_the_batches(report):
    assert [report["evaluating"], *report["again"]] == [cases.expected("rows")] * 3


def test_evaluate_and_predict_give_each_sample_once_in_order(report):
    everyone = list(range(cases.HELD_OUT))
    assert report["metrics"]["eval_rows_ids"] == everyone
    assert report["metrics"]["eval_rows_loss"] == 6
    assert report["predicted"] == [everyone] * 3


def test_changed_data_is_refused_unless_it_is_accepted(report):
    assert report["changed"].startswith("ResumeError")
    assert report["extend"] == cases.expected_after_change("grown", "extend", at=7, until=12)
    after = cases.expected_after_change("reseeded", "next_epoch", at=2, until=7)
    assert report["next_epoch"] == after


def test_a_checkpoint_holds_a_loader_state(report):
    loader = cases.loader("rows")
    list(loader.steps(until=7))
    assert report["stored"] == loader.state_dict()


def test_a_checkpoint_without_a_position_is_refused(report):
    assert "ignore_data_skip=True" in report["foreign"]


def test_the_plain_trainer_does_not_shard_a_loader_again(report):
    assert report["bare"].startswith("TypeError")


def test_the_example_runs(sandbox):
    assert "Held-out loss after 57 steps: 0." in example(sandbox, "transformers")
