"""What `--on slurm` and `--on ray` do before they reach an engine. tests/engines has the rest."""

import os
import subprocess
import sys

import pytest

from samerun._cli import main
from samerun._launch.ray.cluster import private_variables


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
