"""Ranks on hosts that resolve their own names to loopback, as Debian and Ubuntu do."""

import sys

import pytest

from harness import TESTS

pytestmark = pytest.mark.engines

TWO_HOSTS = [sys.executable, TESTS / "engines/launch/two_hosts.py"]


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "mpirun", "ray"])
def test_the_ranks_reach_each_other(sandbox, job, launcher):
    sandbox.run(*TWO_HOSTS, launcher, *job.arguments(), env={"SAMERUN_TIMEOUT_S": "200"})
    job.check(3)


BESIDE_NCCL = """
import os, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from samerun.torch import init
if os.environ["SLURM_NODEID"] == "0":
    os.system("ip route replace default dev wire")
os.environ["MASTER_ADDR"] = "first"
# This backend stands for NCCL: it has made a group without gloo.
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=3)
init()
assert os.environ["GLOO_SOCKET_IFNAME"] == "wire"
"""


def test_a_group_without_gloo_is_given_an_interface_for_runs_own(sandbox):
    sandbox.run(*TWO_HOSTS, "srun", "-c", BESIDE_NCCL)
