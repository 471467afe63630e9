import importlib.metadata
import os
import subprocess
import sys

import pytest

from harness import TESTS, run_python

GOLDEN = TESTS / "golden" / "journal-v1" / "journal.jsonl"
HIDE_TORCH = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)
sys.meta_path.insert(0, Absent())
from samerun._cli import main
sys.exit(main())
"""


def test_python_dash_m_prints_the_version():
    expected = f"samerun {importlib.metadata.version('samerun')}\n"
    assert run_python("-m", "samerun", "--version") == (0, expected)


def test_help_lists_every_command(cli):
    code, out, _ = cli("--help")
    assert code == 0
    names = ("demo", "launch", "diff", "show", "inspect", "audit", "cache")
    assert all(name in out for name in names)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a command"),
        (["dif"], "invalid choice: 'dif'"),
        (["--json"], "unrecognized"),
        (["diff", GOLDEN], "required: B"),
        (["show", GOLDEN, "--js"], "unrecognized"),
        (["show", "no\nsuch"], "no\\nsuch does not exist"),
        (["show", "x" * 5000], "too long"),
        (["show", TESTS], "holds no journal.jsonl"),
        (["show", __file__], "not a samerun journal"),
        (["audit", __file__], "FILE.py:FUNCTION"),
        (["audit", "absent.py:make"], "does not exist"),
        (["audit", f"{__file__}:make", "--ranks", "0"], "ranks"),
        (["audit", f"{__file__}:make", "--timeout", "nan"], "no duration"),
        (["audit", f"{__file__}:make", "--html", TESTS], "cannot be written"),
        (["launch", __file__], "required: -n"),
        (["launch", "-n", "0", __file__], "1 or more, not '0'"),
        (["launch", "-n", "two", __file__], "1 or more, not 'two'"),
        (["launch", "-n", "2", "--max-restarts", "-1", __file__], "0 or more, not '-1'"),
        (["launch", "-n", "2", "--stop-timeout-s", "nan", __file__], "0 or more, not 'nan'"),
        (["launch", "-n", "2"], "No script"),
        (["launch", "-n", "2", "python", __file__], "'python' does not exist"),
        (["launch", "-n", "2", "--", TESTS], "is not a file"),
    ],
)
def test_misuse_is_one_line_and_exit_code_2(cli, words, complaint):
    code, out, err = cli(*words)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert complaint in err


@pytest.mark.parametrize("words", [["show", GOLDEN], ["diff", GOLDEN, GOLDEN], ["launch", "-h"]])
def test_reports_and_help_need_no_torch(words):
    assert run_python("-c", HIDE_TORCH, *words).code == 0


def test_launch_without_torch_says_how_to_install_it():
    code, output = run_python("-c", HIDE_TORCH, "launch", "-n", 1, __file__)
    assert (code, output.count("\n")) == (2, 1)
    assert output.endswith(": pip install torch safetensors\n")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        command = [sys.executable, "-m", "samerun", "show", GOLDEN]
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, timeout=60)
    assert (result.returncode, result.stderr) == (141, b"")


def test_ctrl_c_is_quiet(cli, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("samerun._journal.read_batches", interrupt)
    assert cli("show", GOLDEN) == (130, "", "")


@pytest.mark.parametrize(
    "words",
    ["show {}", "diff . {}", "demo --text {}", "audit a.py:make --html {}", "launch -n1 {}"],
)
def test_a_url_for_a_local_path_is_refused_by_name(cli, words):
    code, out, err = cli(*words.format("s3://b/x").split())
    assert (code, out) == (2, "")
    assert "must be a local path, but s3://b/x is a URL" in err
