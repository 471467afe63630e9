import os
import shlex
import signal
import sys

import pytest

pytestmark = pytest.mark.engines

MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo"]


@pytest.fixture(autouse=True)
def _free_the_nodes(slurm):
    """Keep a job that hangs in one test from holding up the others."""
    yield
    slurm.run("scancel", "--user=root")


@pytest.mark.parametrize(
    "options",
    ["--nodes=1", "--nodes=2 --gpus-per-task=1", "--nodes=2 --mpi=pmi2"],
)
def test_srun_tasks_meet_with_no_address_given(slurm, job, options):
    slurm.run("srun", "--ntasks=3", *options.split(), *job.command())
    job.check(3)


def test_bare_srun_dies_of_usr1_saves_on_term_and_ends_on_the_digest(slurm, training):
    training.order(pause_at=6)
    killed = slurm.start("srun", "--job-name=bare", *training.command())
    killed.wait_for("paused at 6")
    slurm.run("scancel", "--name=bare", "--signal=USR1")
    assert "continue at step" not in killed(code=128 + signal.SIGUSR1)

    training.order(pause_at=9)
    uneven = slurm.start("srun", "--job-name=bare", "--nodes=2", "--ntasks=3", *training.command())
    uneven.wait_for("of 3 paused at 9", times=3)
    slurm.run("scancel", "--name=bare", "--signal=TERM")
    assert "continue at step 10" in uneven(code=143)

    training.check(slurm.run("srun", *training.command()), world_size=1)


def run_batch_script(slurm, line):
    log = slurm.folder / "batch.out"
    submit = shlex.join(["sbatch", "--wait", "--ntasks=4", f"--output={log}", f"--wrap={line}"])
    slurm.run("sh", "-c", f"{submit} || {{ cat {log}; false; }}")


def test_a_batch_script_is_one_process_and_gets_no_group(slurm, job):
    run_batch_script(slurm, shlex.join(job.command()))
    assert job.check(1, collective=False)[0]["gathered"] is None


def test_a_step_smaller_than_its_allocation_is_the_world(slurm, job):
    run_batch_script(slurm, f"srun --ntasks=2 {shlex.join(job.command('alone'))}")
    job.check(2, collective=False)


def test_a_rank_exported_by_the_batch_script_is_refused(slurm, job):
    line = f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS srun {shlex.join(job.command('alone'))}"
    with pytest.raises(AssertionError, match="RANK=0 and WORLD_SIZE=4 contradict Slurm"):
        run_batch_script(slurm, line)


def test_torchrun_under_srun_numbers_the_ranks(slurm, job):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    line = f"{shlex.join(torchrun)} --node-rank=$SLURM_NODEID {shlex.join(job.arguments())}"
    slurm.run("srun", "--nodes=2", "--ntasks=2", "sh", "-c", line)
    job.check(4)


def test_mpirun_inside_a_step_numbers_the_ranks(slurm, job):
    slurm.require(programs=["mpirun.openmpi"])
    # The node's name is not the host's, so mpirun would wait for a second step to reach it.
    stay_here = ["--mca", "ras", "^slurm"]
    slurm.run("srun", "--ntasks=1", *MPIRUN, *stay_here, "-n", "2", *job.command())
    job.check(2)


def test_mpirun_in_a_batch_script_numbers_the_ranks(slurm, job):
    slurm.require(programs=["mpirun.openmpi"])
    run_batch_script(slurm, shlex.join([*MPIRUN, "-n", "2", *job.command("alone")]))
    job.check(2, collective=False)


@pytest.mark.parametrize(
    ("opener", "prefix", "world_size"),
    [
        ("srun --ntasks=4 --pty bash", "", 1),
        ("srun --ntasks=4 --mpi=pmi2 --pty bash", "", 1),
        ("srun --ntasks=4 --pty bash", "srun --overlap --ntasks=2", 2),
        ("salloc --ntasks=4", "", 1),
        ("salloc --ntasks=4", "srun", 4),
    ],
)
def test_a_command_typed_into_a_shell_is_alone_unless_srun_starts_it(
    slurm, job, opener, prefix, world_size
):
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, f"{prefix} {shlex.join(job.command('alone'))}; exit\n".encode())
        # srun disregards --pty unless its output is the terminal too.
        shell = ["setsid", "--ctty", "--wait", "sh", "-c", f"{opener} >&0"]
        slurm.run(*shell, stdin=terminal, env={"SHELL": "/bin/bash"})
    finally:
        os.close(keyboard)
        os.close(terminal)
    job.check(world_size, collective=False)
