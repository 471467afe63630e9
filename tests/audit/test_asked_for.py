"""The audit finds no fault with a loader that repeats, sorts or resizes because it was asked to."""

import pytest

import samerun

SOURCE = """
import numpy as np, samerun as sr
def augment(i):
    return {"id": i, "noise": sr.rng().random()}
def make(workers):
    options = {"global_batch_size": {0: 16, 5: 32}, "micro_batch_size": 4, "shuffle": True}
    lengths, options["workers"] = np.arange(400), workers
    return sr.Loader(sr.Dataset(range(400)).map(augment), lengths=lengths, weights=%s, **options)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("weights", ["None", "lengths ** 4"])
def test_there_are_no_findings(tmp_path, weights):
    (tmp_path / "mine.py").write_text(SOURCE % weights)
    report = samerun.audit(f"{tmp_path}/mine.py:make", key="id")
    assert not report.findings, report
