import pytest
from engines.conftest import open_sandbox
from engines.trainers import trainer_cases as cases
from engines.trainers.trainer_launches import TORCHRUN, example, reports

pytestmark = pytest.mark.engines

# The loader's kind, and the batches in each of the optimizer's steps: an epoch's end forces one.
RUNS = {
    "bare": ("rows", [1] * 10),
    "bare stream": ("stream", [1] * 10),
    "rows": ("rows", [1] * 10),
    "accumulating": ("rows", [2, 2, 1] * 2),
    "mix": ("mix", [2] * 5),
    "stream": ("stream", [2, 2, 1] * 2),
    "skips": ("skips", [2, 1, 2, 2]),
}


@pytest.fixture(scope="module")
def report():
    with open_sandbox() as sandbox:
        return reports(sandbox, "accelerate", TORCHRUN)


def updates(name):
    kind, windows = RUNS[name]
    batches = iter(cases.expected(kind))
    return [[next(batches) for _ in range(window)] for window in windows]


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_train_on_the_batches_of_one(report, name):
    assert report["whole"][name]["updates"] == updates(name)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_after_any_batch_resumes_on_one_process(report, name):
    resumed = [run["updates"] for run in report["resumed"][name].values()]
    assert resumed == [updates(name)] * sum(RUNS[name][1])


@pytest.mark.parametrize("name", ["rows", "accumulating"])
def test_a_prepared_scheduler_counts_the_steps_of_the_optimizer(report, name):
    runs = [report["whole"][name], *report["resumed"][name].values()]
    assert {run["scheduled"] for run in runs} == {len(RUNS[name][1])}


def test_a_run_killed_while_accumulating_resumes(report):
    assert report["killed"]["updates"] == updates("accumulating")


def test_gathering_gives_each_sample_once_in_order(report):
    assert report["gathered"] == [list(range(cases.HELD_OUT))] * 8


def test_a_rank_without_rows_is_refused_on_all_ranks(report):
    assert ["last_batch='pad'" in message for message in report["empty rank"]] == [True, True]


def test_changed_data_is_refused_unless_it_is_accepted(report):
    assert report["changed"].startswith("ResumeError")
    batches = [batch for [batch] in report["extend"]["updates"]]
    assert batches == cases.expected_after_change("grown", "extend", at=7, until=12)


def test_the_example_runs(sandbox):
    assert "epoch 2: loss 0.0000 on " in example(sandbox, "accelerate")
