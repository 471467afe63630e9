import pytest

pytestmark = pytest.mark.engines


# Ray starts a dozen Python processes, which takes minutes on two busy cores.
@pytest.mark.timeout(600)
def test_ray_train_workers_split_the_data_with_and_without_a_torch_group(sandbox, job, tmp_path):
    sandbox.require(modules=["ray"])
    finish = sandbox.start(*job.command("ray"))
    finish(timeout_s=540)
    job.folder = tmp_path / "with_torch"
    job.check(2)
    job.folder = tmp_path / "alone"
    job.check(2, collective=False)
