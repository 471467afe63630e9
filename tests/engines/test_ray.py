import pytest

pytestmark = pytest.mark.engines


def test_ray_train_workers_split_the_data_with_and_without_a_torch_group(sandbox, job, tmp_path):
    sandbox.require(modules=["ray"])
    sandbox.run(*job.command("ray"))
    job.folder = tmp_path / "with_torch"
    job.check(2)
    job.folder = tmp_path / "alone"
    job.check(2, collective=False)
