import dataclasses
import json
import os
import pickle
import shlex
import subprocess
import sys

import numpy as np
import pytest

from samerun._world import World, placement

from harness import run_python

PREFIXES = ("SLURM_", "OMPI_", "PMI", "MPI_", "HOROVOD_", "SM_", "TF_CONFIG", "TORCHELASTIC_")
NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")

BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0"
SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4"
PTY = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40000"
MPIRUN = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6"
SAGEMAKER = """SM_HOSTS='["algo-1","algo-2"]' SM_CURRENT_HOST=algo-2"""
TORCHRUN = "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4"


def tf_config(role, index, **counts):
    cluster = {name: [f"{name}{i}:2222" for i in range(count)] for name, count in counts.items()}
    config = {"cluster": cluster, "task": {"type": role, "index": index}}
    return f"TF_CONFIG={shlex.quote(json.dumps(config))}"


@pytest.fixture(autouse=True)
def export(monkeypatch):
    """Start with no launcher's variables, and set those of a shell-style line."""
    for name in list(os.environ):
        if name in NAMES or name.startswith(PREFIXES):
            monkeypatch.delenv(name)

    def export(line):
        for assignment in shlex.split(line):
            monkeypatch.setenv(*assignment.split("=", 1))

    return export


def test_a_world_is_a_frozen_value_of_two_plain_integers():
    world = World(rank=np.int64(1), world_size=np.int32(4))
    assert json.dumps(dataclasses.asdict(world)) == '{"rank": 1, "world_size": 4}'
    assert {world, pickle.loads(pickle.dumps(world)), World(1, 4)} == {World(rank=1, world_size=4)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        world.rank = 2


@pytest.mark.parametrize(
    ("rank", "world_size", "error", "message"),
    [
        (4, 4, ValueError, "rank=4 .* world_size=4.* at most 3"),
        (-1, 4, ValueError, "rank=-1"),
        (0, 0, ValueError, "world_size=0"),
        ("1", 4, TypeError, "rank='1'"),
        (True, 4, TypeError, "rank=True"),
        (0, 2.0, TypeError, "world_size=2.0"),
    ],
)
def test_an_impossible_world_is_refused(rank, world_size, error, message):
    with pytest.raises(error, match=message):
        World(rank=rank, world_size=world_size)


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        ("", 0, 1),
        ("LOCAL_RANK=-1 MASTER_ADDR=localhost TF_CONFIG=", 0, 1),
        ("NODE_RANK=0 LOCAL_WORLD_SIZE=1", 0, 1),
        ("RANK=1 WORLD_SIZE=2", 1, 2),
        ("RANK=5 WORLD_SIZE=8 NODE_RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", 5, 8),
        (MPIRUN, 5, 6),
        ("PMI_RANK=1 PMI_SIZE=3", 1, 3),
        ("HOROVOD_RANK=2 HOROVOD_SIZE=3", 2, 3),
        (SAGEMAKER, 1, 2),
        (SRUN, 2, 4),
        ("SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2", 1, 2),
        (f"{SRUN} SLURM_NTASKS=16", 2, 4),
        (BATCH_SCRIPT, 0, 1),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=4", 0, 1),
        (f"{BATCH_SCRIPT} SLURM_STEP_ID=4294967290", 0, 1),
        (f"{BATCH_SCRIPT} SLURM_STEP_ID=-6", 0, 1),
        (f"{PTY} SLURM_STEP_NUM_TASKS=1", 0, 1),
        (f"{PTY} SLURM_PROCID=3", 3, 4),
        (tf_config("worker", 1, worker=3), 1, 3),
        (tf_config("chief", 0, worker=2, chief=1, ps=4, evaluator=1), 0, 3),
        (tf_config("worker", 1, worker=2, chief=1, ps=4, evaluator=1), 2, 3),
        (tf_config("worker", 0, worker=1, master=1), 1, 2),
        (tf_config("evaluator", 0, worker=2, evaluator=1), 0, 1),
        (tf_config("evaluator", 0, worker=2), 0, 1),
        (tf_config("chief", 0), 0, 1),
        ("TF_CONFIG={}", 0, 1),
    ],
)
def test_each_launcher_is_understood(export, variables, rank, world_size):
    export(variables)
    assert World.detect() == World(rank, world_size)


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=1 RANK=3 WORLD_SIZE=4", 3, 4),
        (f"{SRUN} {TORCHRUN}", 3, 4),
        (f"{SRUN} {TORCHRUN} RANK=0 WORLD_SIZE=1", 0, 1),
        (f"{SRUN} RANK=9 WORLD_SIZE=16", 9, 16),
        (f"{SRUN} RANK=2 WORLD_SIZE=4", 2, 4),
        (f"{SRUN} WORLD_SIZE=4", 2, 4),
        (f"{MPIRUN} {TORCHRUN}", 3, 4),
        (f"{SAGEMAKER} {TORCHRUN}", 3, 4),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_RANK=5 {TORCHRUN} RANK=0 WORLD_SIZE=1", 0, 1),
        (f"{SAGEMAKER} RANK=1 WORLD_SIZE=2", 1, 2),
        (f"{SAGEMAKER} RANK=9 WORLD_SIZE=16", 9, 16),
        (f"{tf_config('worker', 1, worker=2)} RANK=1 WORLD_SIZE=2", 1, 2),
        (f"{SAGEMAKER} {MPIRUN}", 5, 6),
        (f"{SRUN} {MPIRUN}", 5, 6),
        (f"{BATCH_SCRIPT} {MPIRUN}", 5, 6),
        (f"{SRUN} PMI_RANK=7 PMI_SIZE=8 MPI_LOCALRANKID=1", 7, 8),
        (f"{SRUN} PMI_RANK=2 PMI_SIZE=4", 2, 4),
        (f"{SRUN} PMIX_RANK=2", 2, 4),
        (f"{SRUN} HOROVOD_RANK=0 HOROVOD_SIZE=8", 0, 8),
        (f"{SRUN} {tf_config('worker', 0, worker=2, ps=2)}", 0, 2),
        (f"{MPIRUN} {tf_config('worker', 0, worker=2)}", 5, 6),
    ],
)
def test_the_innermost_launcher_wins(export, variables, rank, world_size):
    export(variables)
    assert World.detect() == World(rank, world_size)


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ("RANK=1", "RANK=1 WORLD_SIZE"),
        ("WORLD_SIZE=4", "WORLD_SIZE=4 RANK"),
        (f"{BATCH_SCRIPT} WORLD_SIZE=4", "WORLD_SIZE=4 RANK"),
        (f"{SRUN} WORLD_SIZE=8", "WORLD_SIZE=8 RANK"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 WORLD_SIZE"),
        ("PMIX_RANK=0", "PMIX_RANK=0"),
        ("RANK= WORLD_SIZE=", "RANK=''"),
        ("RANK=one WORLD_SIZE=2", "RANK='one'"),
        ("RANK=-1 WORLD_SIZE=2", "RANK='-1'"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE=0"),
        ("RANK=4 WORLD_SIZE=4", "RANK=4 WORLD_SIZE=4"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=3", "WORLD_SIZE=1 LOCAL_RANK=3"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=8", "WORLD_SIZE=2 LOCAL_WORLD_SIZE=8"),
        (f"{SRUN} RANK=0 WORLD_SIZE=4", "RANK=0 SLURM_PROCID=2"),
        (f"{MPIRUN} RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 OMPI_COMM_WORLD_SIZE=6"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE"),
        (f"{MPIRUN} RANK=0 WORLD_SIZE=2", "WORLD_SIZE=2 OMPI_COMM_WORLD_SIZE=6"),
        (f"{SRUN} RANK=1 WORLD_SIZE=2", "WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=4"),
        (f"{SRUN} PMI_SIZE=9 RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 SLURM_PROCID=2"),
        (f"{tf_config('worker', 1, worker=2)} RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 TF_CONFIG="),
        (f"{SAGEMAKER} RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 SM_HOSTS="),
        (f"{SAGEMAKER} RANK=0 WORLD_SIZE=2", "RANK=0 SM_CURRENT_HOST='algo-2'"),
        (f"{SAGEMAKER} LOCAL_RANK=3", "LOCAL_RANK=3 SM_HOSTS="),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1", "OMPI_COMM_WORLD_LOCAL_RANK=1 WORLD_SIZE"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", "OMPI_COMM_WORLD_LOCAL_SIZE=2"),
        ("HOROVOD_LOCAL_RANK=0", "HOROVOD_LOCAL_RANK=0"),
        ("MPI_LOCALRANKID=1", "MPI_LOCALRANKID=1"),
        ("SLURM_LOCALID=1", "SLURM_LOCALID=1 SLURM_STEP_ID"),
        ("GROUP_RANK=1", "GROUP_RANK=1"),
        ("LOCAL_WORLD_SIZE=4 NODE_RANK=1 MASTER_ADDR=localhost", "LOCAL_WORLD_SIZE=4 NODE_RANK=1"),
        ("RANK=0 WORLD_SIZE=1 NODE_RANK=1", "NODE_RANK=1 WORLD_SIZE=1"),
        (f"{BATCH_SCRIPT} SLURM_STEP_ID=-6 LOCAL_RANK=1", "LOCAL_RANK=1"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 LOCAL_RANK=1", "LOCAL_RANK=1 Slurm"),
        ("PMI_SIZE=2", "PMI_SIZE=2 PMI_RANK"),
        ("HOROVOD_RANK=1", "HOROVOD_RANK=1 HOROVOD_SIZE"),
        ("SLURM_PROCID=2 SLURM_NTASKS=4", "SLURM_PROCID=2 SLURM_STEP_ID"),
        ("SLURM_STEP_ID=0", "SLURM_STEP_ID=0 SLURM_PROCID"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=1", "SLURM_PROCID=1 SLURM_NTASKS"),
        (PTY, "SLURM_PTY_PORT=40000 SLURM_STEP_ID=0"),
        ("SM_CURRENT_HOST=algo-1", "SM_CURRENT_HOST='algo-1' SM_HOSTS"),
        (f"{SAGEMAKER} SM_CURRENT_HOST=algo-3", "SM_CURRENT_HOST='algo-3' SM_HOSTS"),
        (f"{SAGEMAKER} SM_HOSTS=algo-1,algo-2", "SM_HOSTS JSON"),
        ("TF_CONFIG={", "TF_CONFIG JSON"),
        ("TF_CONFIG=[]", "TF_CONFIG='[]'"),
        ("""TF_CONFIG='{"cluster": {"worker": ["a:1", "b:1"]}}'""", "TF_CONFIG task"),
        (tf_config("worker", 1), "TF_CONFIG task"),
        (tf_config("worker", 2, worker=2), "TF_CONFIG task"),
        (tf_config("chief", 0, worker=2), "TF_CONFIG task"),
        (tf_config("ps", 0, worker=2, ps=1), "TF_CONFIG parameter"),
    ],
)
def test_broken_variables_are_named_and_never_mean_a_world_of_one(export, variables, named):
    export(variables)
    with pytest.raises(ValueError, match=named.split()[0].partition("=")[0]) as caught:
        World.detect()
    assert [word for word in named.split() if word not in str(caught.value)] == []


def test_a_rank_copied_from_the_launcher_keeps_its_local_rank(export):
    export(f"{SRUN} SLURM_LOCALID=1 RANK=2 WORLD_SIZE=4")
    assert placement().local_rank == 1


@pytest.mark.parametrize(("typed", "world_size"), [(True, 1), (False, 4)])
def test_a_command_typed_into_an_srun_shell_runs_alone(export, typed, world_size):
    export(f"{PTY} PMI_RANK=0 PMI_SIZE=4")
    code = "from samerun._world import World; print(World.detect().world_size)"
    line = f"SLURM_TASK_PID=$$ {shlex.join([sys.executable, '-c', code])}; exit"
    shell = ["bash"] if typed else ["bash", "-c", line]
    done = subprocess.run(shell, input=line, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == (f"{world_size}\n", "")


def test_detection_loads_no_framework():
    code = """
import sys
from samerun._world import World
World.detect()
print(sorted({"torch", "jax", "ray", "tensorflow"} & set(sys.modules)))
"""
    assert run_python("-c", code) == (0, "[]\n")
