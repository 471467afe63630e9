import sys
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = pytest.mark.engines

CHECKS = [sys.executable, Path(__file__).with_name("jax_checks.py")]
EXAMPLE = [sys.executable, ROOT / "examples/frameworks/train_jax.py"]
# The command after it must end by SIGKILL.
KILLED = ["sh", "-c", '"$@"; test $? = 137', "sh"]


def test_a_jax_group_splits_the_data(sandbox, job):
    sandbox.require(modules=["jax"])
    for finish in [sandbox.start(*job.command("jax"), env={"PROCESS": rank}) for rank in "01"]:
        finish()
    job.check(2)


def test_two_processes_hold_the_global_batches_and_one_resumes_them(sandbox):
    sandbox.require(modules=["jax"])
    checks = [
        "rows_are_the_global_batch_on_any_mesh",
        "a_process_reads_only_the_rows_of_its_devices",
        "validation_counts_each_sample_once_and_compiles_once",
        "the_position_is_the_last_step_delivered",
        "a_loader_made_before_the_group_serves_with_workers",
        "a_custom_collate_fills_a_process_without_rows",
        "a_bare_loader_suits_only_a_mesh_in_process_order",
        "damaged_rows_are_masked_and_move_no_other",
        "numbers_that_do_not_fit_are_refused",
        "what_cannot_be_placed_is_refused",
    ]
    command = [*KILLED, *CHECKS, *checks, "killed"]
    for finish in [sandbox.start(*command, env={"PROCESS": process}) for process in "01"]:
        assert finish().count("passed:") == len(checks)
    alone = [
        "a_killed_job_resumes_on_another_process_count",
        "tensors_keep_their_type",
        "processes_that_jax_does_not_know_of_are_refused",
    ]
    assert sandbox.run(*CHECKS, *alone).count("passed:") == len(alone)


def test_the_example_starts_on_two_processes_and_ends_on_one(sandbox):
    sandbox.require(modules=["jax"])
    command = [*EXAMPLE, "--until=30", "--coordinator=127.0.0.1:7000"]
    for finish in [sandbox.start(*command, env={"RANK": r, "WORLD_SIZE": "2"}) for r in "01"]:
        finish()
    lines = [line for line in sandbox.run(*EXAMPLE).splitlines() if line.startswith("step")]
    assert lines == [f"step {step}: weights 1.0 -2.0 3.0" for step in range(40, 101, 10)]
