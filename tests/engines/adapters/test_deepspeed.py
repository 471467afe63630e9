import re
import sys
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = pytest.mark.engines

CHECKS = [sys.executable, Path(__file__).with_name("deepspeed_checks.py")]
# The command after it must end by SIGKILL.
KILLED = ["sh", "-c", '"$@"; test $? = 137', "sh"]


def place(rank, world_size):
    return {
        "DS_ACCELERATOR": "cpu",
        "EXAMPLE": str(ROOT / "examples/frameworks/train_deepspeed.py"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(7000 + world_size),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
    }


def test_two_ranks_train_on_the_global_batches_and_one_resumes_them(sandbox):
    sandbox.require(modules=["deepspeed"])
    checks = [
        "every_stage_resumes_from_the_engines_checkpoints",
        "the_position_follows_the_engine_through_peeks_and_prefetching",
        "blends_streams_skips_and_workers_resume",
        "changed_data_needs_on_change",
        "a_checkpoint_and_a_loader_never_part_in_silence",
        "what_would_leave_ranks_out_of_step_is_refused_on_all",
    ]
    command = [*KILLED, *CHECKS, *checks, "killed"]
    for finish in [sandbox.start(*command, env=place(rank, 2)) for rank in range(2)]:
        assert finish().count("passed:") == len(checks)

    alone = [
        "a_killed_job_resumes_on_another_process_count",
        "zero_resumes_on_another_process_count_once_converted",
        "the_stored_position_is_a_loader_state_under_its_key",
        "a_bare_loader_is_no_training_data",
        "example",
    ]
    output = sandbox.run(*CHECKS, *alone, env=place(0, 1))
    assert output.count("passed:") == len(alone)
    losses = dict(re.findall(r"step (\d+): loss (\S+)", output))
    assert list(losses) == ["20", "40", "60"]
    assert float(losses["60"]) < 0.1
