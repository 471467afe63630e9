import pytest

from samerun._world import placement
from samerun.torch._comm.address import store_address

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2"
MPIRUN = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=99"


def address_for(variables):
    with pytest.MonkeyPatch.context() as patch:
        for assignment in variables.split():
            patch.setenv(*assignment.split("="))
        return store_address(placement())


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", "127.0.0.1"),
        (f"{SRUN} SLURM_STEP_NODELIST=127.0.0.[2-3]", "127.0.0.2"),
        (f"{SRUN} MASTER_ADDR=head", "head"),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2", "127.0.0.1"),
        ('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2', "algo-1"),
    ],
)
def test_an_address_is_worked_out_where_that_is_sound(variables, host):
    assert address_for(variables).host == host
    assert address_for(f"{variables} MASTER_PORT=1234")[:2] == (host, 1234)


def test_the_ranks_of_a_step_share_a_port_and_other_steps_get_others():
    step = f"{SRUN} SLURM_STEP_NUM_NODES=1"
    assert address_for(step) == address_for(f"{step} SLURM_PROCID=1")
    others = ["", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8"]
    assert len({address_for(f"{step} {other}").port for other in others}) == 3


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0 WORLD_SIZE=2", "Set MASTER_ADDR .* and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", "Set MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=70000", "MASTER_PORT='70000'"),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=1", "Open MPI.* Set MASTER_ADDR"),
        (f"{SRUN} SLURM_STEP_NODELIST=127.0.0.[2-3] SLURM_NODEID=1", "Set MASTER_ADDR"),
    ],
)
def test_an_address_that_cannot_be_known_names_the_variables_to_set(variables, message):
    with pytest.raises(ValueError, match=message):
        address_for(variables)
