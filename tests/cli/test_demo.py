import re
import zipfile

import pytest

from samerun._cli import demo, main

from harness import ROOT, run_python


@pytest.mark.slow
def test_the_demo_runs_from_a_built_wheel_and_leaves_nothing(tmp_path):
    built = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.code == 0, built.output
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/samerun/py.typed").exists()
    (work := tmp_path / "work").mkdir()
    place = {"cwd": work, "env": {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(work)}}

    code, output = run_python("-m", "samerun", "demo", "--steps", 10, **place)

    assert code == 0, output
    assert "killed by SIGKILL at step 5" in output
    plain, exact, ddp = re.findall("[0-9a-f]{64}", output)
    assert plain == exact != ddp
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[9] < losses[0]
    assert [path.name for path in work.iterdir() if "torchinductor" not in path.name] == []


def test_the_demo_fails_if_the_weights_differ(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_three_ways", lambda trainer: ("aa", "ab", "aa"))
    assert main(["demo"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "absent.txt: No such file"),
        (["--text", "."], ".: Is a directory"),
        (["--text", "short.txt"], "short.txt has 5 bytes, less than the 1,560 of one batch"),
        (["--steps", "3"], "--steps 3 is too few"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("to be")
    assert main(["demo", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
