import pytest
from engines.conftest import open_sandbox
from engines.trainers import trainer_cases as cases
from engines.trainers.trainer_launches import example, python, reports

pytestmark = pytest.mark.engines

BARE = ["bare", "bare, by steps", "bare, validating often", "bare, limited", "bare, estimating"]
OF_ROWS = [*BARE, "rows", "by steps", "validating often", "accumulating", "limited", "estimating"]
KINDS = {**dict.fromkeys(OF_ROWS, "rows"), "mix": "mix", "stream": "stream", "skips": "skips"}


@pytest.fixture(scope="module")
def report():
    with open_sandbox() as sandbox:
        return reports(sandbox, "lightning")


@pytest.mark.parametrize("name", KINDS)
def test_two_processes_train_on_the_batches_of_one(report, name):
    assert report["whole"][name] == cases.expected(KINDS[name])


@pytest.mark.parametrize("name", KINDS)
def test_every_checkpoint_resumes_on_one_process(report, name):
    resumed = report["resumed"][name]
    assert len(resumed) >= 7
    assert resumed == dict.fromkeys(resumed, cases.expected(KINDS[name]))


@pytest.mark.parametrize("name", ["bare", "bare, by steps", "rows", "by steps", "mix", "stream"])
def test_a_run_that_reached_max_steps_goes_on_where_it_stopped(report, name):
    assert report["stopped"][name] == [cases.expected(KINDS[name])] * 2


def test_a_killed_run_resumes(report):
    assert report["killed"] == cases.expected("rows")


def test_a_checkpoint_holds_a_loader_state_and_one_without_it_warns(report):
    loader = cases.loader("rows")
    list(loader.steps(until=7))
    assert report["stored"] == loader.state_dict()
    (warning,) = report["warned"]
    assert "foreign.ckpt" in warning


def test_a_resume_in_mid_epoch_warns_only_if_accumulated_batches_are_lost(report):
    assert report["after a step"] == []
    (warning,) = report["between steps"]
    assert "its last 1 batch will never reach the weights" in warning


def test_validation_counts_each_sample_once(report):
    assert report["validated"] == list(range(cases.HELD_OUT))
    assert report["mean"] == 6


def test_changed_data_is_refused_unless_it_is_accepted(report):
    assert report["changed"].startswith("ResumeError")
    assert report["bare, changed"].startswith("ResumeError")
    assert report["extend"] == cases.expected_after_change("grown", "extend", at=7, until=12)
    after = cases.expected_after_change("reseeded", "next_epoch", at=2, until=7)
    assert report["next_epoch"] == after


@pytest.mark.parametrize(
    ("name", "way_out"),
    [("bare mix", "DataModule"), ("short stream", "cache()")],
)
def test_what_cannot_be_kept_is_refused(report, name, way_out):
    assert way_out in report[name]


def test_the_example_makes_its_loaders_before_the_second_process_starts(sandbox):
    assert "Stopped before step 25, in epoch 1." in example(sandbox, "lightning", 2)


OLDER_PACKAGE = """
import pytorch_lightning as pl, samerun as sr
from samerun.lightning import DataModule

class Model(pl.LightningModule):
    def predict_step(self, batch):
        return batch.tolist()

data = DataModule(predict=sr.Loader(range(5), global_batch_size=3))
print(pl.Trainer(accelerator="cpu", logger=False).predict(Model(), data))
"""


def test_the_package_of_the_older_name_works_too(sandbox):
    sandbox.require(modules=["pytorch_lightning"])
    assert "[[0, 1, 2], [3, 4]]" in sandbox.run(*python(sandbox), "-c", OLDER_PACKAGE)
