import pytest

pytestmark = pytest.mark.engines


def test_a_jax_group_splits_the_data(sandbox, job):
    sandbox.require(modules=["jax"])
    for finish in [sandbox.start(*job.command("jax"), env={"PROCESS": rank}) for rank in "01"]:
        finish()
    job.check(2)
