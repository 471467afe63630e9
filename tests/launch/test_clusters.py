"""What `--on slurm` and `--on ray` do before they reach an engine. tests/engines has the rest."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from samerun._cli import main
from samerun._launch.ray.engine import private_variables
from samerun._launch.slurm import task, verdict


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def run(*options):
        return main(["launch", *options, "train.py"]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ([], ["--nodes=1", "--ntasks-per-node=1", "--signal=B:USR1@130", "--requeue"]),
        (
            ["--nodes=2:8", "-n4", "--time=2-0"],
            ["--nodes=2-8", "--mincpus=4", "--signal=B:USR1@610"],
        ),
        (["--time=4", "--partition=gpu"], ["--time=4", "--partition=gpu", "--signal=B:USR1@70"]),
        (["--sbatch", "gres=gpu:h100:8"], ["--gres=gpu:h100:8", "--ntasks-per-node=8"]),
        (["--nodes=1:2", "-n2", "--sbatch=tres-per-task=cpu=4"], ["--mincpus=8"]),
        (["--sbatch=--exclusive", "--sbatch=job-name=a b"], ["--exclusive", '--job-name="a b"']),
    ],
)
def test_a_dry_run_prints_a_batch_script_and_writes_nothing(launch, options, lines):
    code, script, errors = launch("--on=slurm", "--dry-run", *options)
    assert (code, errors) == (0, "")
    assert {f"#SBATCH {line}" for line in lines} <= set(script.splitlines())
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--on=slurm"], "sbatch is not on the PATH"),
        (["--on=slurm", "--time=soon"], "is not a time limit"),
        (["--on=slurm", "--partition=a\n#SBATCH --hold"], "has a line break"),
        (["--on=slurm", "--sbatch=out=x"], "Pass --log"),
        (["--on=slurm", "--sbatch=-N2"], "is not a long option"),
        (["--on=slurm", "--nodes=1:2", "--sbatch=tres-per-task=gres/gpu=1"], "a range of nodes"),
        (["--on=slurm", "--log=s3://b/x.log"], "s3://b/x.log is a URL"),
        (["--on=ray"], "pip install 'samerun[ray]'"),
        (["--on=ray", "--address=ray://127.0.0.1:1"], "on a node of the cluster"),
        (["--on=ray", "--env=NO_SUCH_VARIABLE"], "names no variable"),
        (["--on=ray", "--resource=CPU"], "a name and an amount"),
    ],
)
def test_misuse_and_a_missing_engine_get_one_line(launch, monkeypatch, options, message):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ray", None)
    code, output, errors = launch("-n1", *options)
    assert (code, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_a_local_ray_gets_no_usage_statistics_and_a_home_of_its_own(tmp_path):
    variables = private_variables(str(tmp_path))
    assert (variables["HOME"], variables["RAY_USAGE_STATS_ENABLED"]) == (str(tmp_path), "0")
    assert os.listdir(tmp_path) == ["ray_bootstrap_config.yaml"]


@pytest.fixture
def later_slurm(tmp_path, monkeypatch):
    """Install an sbatch and an squeue that print what releases after 22.05, or wrappers, print."""
    (tools := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")

    def install(squeue, sbatch="echo 7", log="output"):
        scripts = {
            "squeue": squeue,
            "sbatch": f"env >variables; echo '{log}' >samerun-7.log; {sbatch}",
        }
        for name, script in scripts.items():
            (tools / name).write_text(f"#!/bin/bash\n{script}\n")
            (tools / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("COMPLETED|0:0|None|", 0),
        ("COMPLETED||None|", 0),
        ("CLUSTER: a\nCOMPLETED|0:0|None|", 0),
        ("FAILED|143:0|NonZeroExitCode|", 143),
        ("FAILED|36608|NonZeroExitCode|", 143),
        ("FAILED|1:0|NonZeroExitCode|", 1),
        ("FAILED|0:9|RaisedSignal:9(Killed)|", 1),
        ("FAILED|N/A|a reason | with a bar|", 1),
        ("CANCELLED||None|", 143),
        ("TIMEOUT|0:15|TimeLimit|", 143),
        ("OUT_OF_MEMORY|0:125|OutOfMemory|", 1),
    ],
)
def test_the_outcome_is_read_in_the_form_of_any_release(launch, later_slurm, answer, code):
    later_slurm(f"echo '{answer}'")
    assert launch("--on=slurm")[:2] == (code, "output\n")


@pytest.mark.parametrize("first", ["PENDING||Priority|", "EXPEDITING|0:0|None|", "what?"])
def test_a_job_is_followed_past_any_answer(launch, later_slurm, monkeypatch, first):
    monkeypatch.setattr("time.sleep", lambda _: None)
    count = "echo >>asked; (($(wc -l <asked) < 5))"
    later_slurm(f"{count} && echo '{first}' || echo 'FAILED|143:0|None|'")
    assert launch("--on=slurm")[0] == 143


@pytest.mark.parametrize(
    ("squeue", "log", "code"),
    [
        ("[[ $* == *=%T ]] && echo COMPLETED", "", 0),
        ("echo '{}'", "samerun launch: job 7 finished.", 0),
        ("echo 'FAILED||None|'", "samerun launch: no requeues are left", 143),
        ("echo 'Invalid job id specified' >&2; false", "", 1),
    ],
)
def test_the_state_or_the_log_stands_in_for_the_rest(launch, later_slurm, squeue, log, code):
    later_slurm(squeue, log=log)
    assert launch("--on=slurm")[0] == code


@pytest.mark.parametrize("printed", ["7;east", "Hello\n7\n12 hours left", "Submitted batch job 7"])
def test_the_job_id_is_found_among_a_sites_own_lines(launch, later_slurm, printed):
    later_slurm("[[ $* == *--jobs=7\\ * ]] && echo 'COMPLETED|0:0|None|'", f"echo '{printed}'")
    assert launch("--on=slurm")[:2] == (0, "output\n")


def test_a_job_launched_inside_another_does_not_get_its_resources(
    launch, later_slurm, monkeypatch, tmp_path
):
    later_slurm("echo 'COMPLETED|0:0|None|'")
    for name in "SLURM_JOB_ID", "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CONF":
        monkeypatch.setenv(name, "1")
    assert launch("--on=slurm")[0] == 0
    passed = (tmp_path / "variables").read_text()
    assert ("SLURM_CONF=1" in passed, "_PER_TASK=" in passed) == (True, False)


def test_ranks_meet_on_the_node_of_rank_0_though_it_is_not_the_first(
    later_slurm, tmp_path, monkeypatch
):
    later_slurm("")
    (scontrol := tmp_path / "bin" / "scontrol").write_text('#!/bin/sh\necho "  NodeAddr=$3-ib N=1"')
    scontrol.chmod(0o755)
    for rank, node in enumerate(["n2", "n1"]):
        monkeypatch.setenv("SLURM_PROCID", str(rank))
        monkeypatch.setenv("SLURMD_NODENAME", node)
        assert task.address_of_rank_0(str(tmp_path), "n1-ib", bool) == "n2-ib"


FAILURE, STOP = [1.0, 1, 1, "a traceback"], [1.0, 0, 143, ""]


@pytest.mark.parametrize(
    ("exits", "arguments", "code", "words"),
    [
        ([], ("0", "0", "3", ""), 0, ""),
        ([], ("0", "0", "3", "yes"), 0, ""),
        ([STOP], ("0", "0", "3", ""), 143, ""),
        ([STOP, FAILURE], ("1", "2", "3", ""), 75, "(restart 3 of 3)"),
        ([FAILURE], ("1", "3", "3", ""), 76, "No restarts are left"),
        ([FAILURE], ("1", "0", "3", "yes"), 143, "The job was stopping"),
        ([], ("9", "0", "1", ""), 75, "srun failed with exit code 9"),
        ([], ("9", "1", "1", ""), 76, "(try 2 of 2)"),
        ([], ("9", "0", "1", "yes"), 143, ""),
    ],
)
def test_the_batch_script_is_told_what_follows_an_attempt(
    tmp_path, capsys, exits, arguments, code, words
):
    for end in exits:
        (tmp_path / f"{end[1]}.json").write_text(json.dumps(end))
    assert verdict.main(str(tmp_path), *arguments) == code
    said = capsys.readouterr().err
    assert words in said
    assert bool(said) == bool(words)


def test_a_batch_script_still_restarts_if_the_policy_crashes(launch, later_slurm, tmp_path):
    later_slurm("")
    (srun := tmp_path / "bin" / "srun").write_text("#!/bin/sh\necho attempt; exit 1")
    srun.chmod(0o755)
    script = launch("--on=slurm", "--dry-run", "--max-restarts=1")[1]
    script = script.replace(f"python={shlex.quote(sys.executable)}", "python=false")
    variables = {**os.environ, "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    ended = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, timeout=30)
    assert (ended.returncode, ended.stdout) == (1, b"attempt\n" * 2)
