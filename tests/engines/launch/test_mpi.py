import sys

import pytest

pytestmark = pytest.mark.engines

MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo"]


def test_open_mpi_ranks_meet_with_no_address_given(sandbox, job):
    sandbox.require(programs=["mpirun.openmpi"])
    sandbox.run(*MPIRUN, "-n", "3", *job.command())
    job.check(3)


def test_a_run_under_mpirun_ends_on_the_digest_of_one_process(sandbox, training):
    sandbox.require(programs=["mpirun.openmpi"])
    training.check(sandbox.run(*MPIRUN, "-n", "2", *training.command()), world_size=2)


def test_torchrun_inside_mpirun_numbers_the_ranks(sandbox, job):
    sandbox.require(programs=["mpirun.openmpi"])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    sandbox.run(*MPIRUN, "-n", "1", *torchrun, *job.arguments())
    job.check(2)


def test_mpich_ranks_meet_given_a_port(sandbox, job):
    sandbox.require(programs=["mpiexec.hydra"])
    sandbox.run("mpiexec.hydra", "-n", "2", *job.command(), env={"MASTER_PORT": "7000"})
    job.check(2)
