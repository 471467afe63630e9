import sys

import pytest

pytestmark = pytest.mark.engines

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.mark.parametrize("own_store", ["0", "1"], ids=["the agent's store", "rank 0's store"])
def test_ranks_join_again_after_a_crash(sandbox, job, own_store):
    sandbox.run(
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node=2",
        "--max-restarts=1",
        *job.arguments("crash"),
        env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": own_store},
    )
    assert (sandbox.folder / "crashed").exists()
    job.check(2)


def test_eight_ranks_read_as_two_in_contiguous_and_strided_meshes(sandbox, job):
    sandbox.run(*TORCHRUN, "--standalone", "--nproc-per-node=8", *job.arguments("meshes"))
    reports = job.check(8)
    first, second = reports[0]["contiguous"], reports[7]["contiguous"]
    assert sorted(first + second) == list(range(48))
    assert [report["contiguous"] for report in reports] == [first] * 4 + [second] * 4
    assert [report["strided"] for report in reports] == [first, second] * 4
