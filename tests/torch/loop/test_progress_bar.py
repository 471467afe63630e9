"""The progress bar, on a real terminal."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios
import warnings

import pytest
from tqdm import tqdm

import forked
from harness import TESTS
from workloads import linear, run_loop

WIDTH = 70
BAR = r"100%\|.*\| 6/6 \[.*(step/s|s/step), loss {:.4g}\]"


def screen(output):
    """Return the lines that a terminal shows once it has got `output`."""
    lines, column = [""], 0
    for token in re.findall(r"\x1b\[K|.", output, re.DOTALL):
        if token == "\r":
            column = 0
        elif token == "\n":
            lines.append("")
        elif token == "\x1b[K":
            lines[-1] = lines[-1][:column]
        else:
            if column == WIDTH:
                lines.append("")
                column = 0
            lines[-1] = lines[-1][:column].ljust(column) + token + lines[-1][column + 1 :]
            column += 1
    return [line.rstrip() for line in lines]


def on_terminal(use):
    """Call `use` with the path of a terminal. Return its result, and what the terminal got."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, WIDTH))
    try:
        result = use(os.ttyname(theirs))
    finally:
        os.close(theirs)
    output = b""
    with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):  # EIO marks the end.
        while chunk := terminal.read(4096):
            output += chunk
    return result, output.decode()


def train_on_terminal(folder, until, ranks=1, after=lambda step: None):
    def use(path):
        def script(rank):
            os.dup2(os.open(path, os.O_WRONLY | os.O_NOCTTY), 2)
            sys.stdout = sys.stderr = stream = open(2, "w", 1, "utf-8")  # noqa: SIM115
            warnings.simplefilter("always")
            job = linear()
            trace = run_loop(job, job.run(folder), until, after)
            assert (sys.stdout, sys.stderr) == (stream, stream)
            return trace[-1]["loss"]

        return forked.values(ranks, script)[0]

    return on_terminal(use)


def test_rank_0_shows_one_bar_from_the_resumed_step(tmp_path):
    job = linear()
    run_loop(job, job.run(tmp_path), 3)
    loss, output = train_on_terminal(tmp_path, 6, ranks=2)
    assert re.findall(r"(\d+)/6", output)[0] == "3"
    bar, rest = screen(output)
    assert re.fullmatch(BAR.format(loss), bar)
    assert rest == ""


def test_prints_and_warnings_keep_their_lines(tmp_path):
    def after(step):
        if step.number == 0:
            print("a", 1)
            print("b", end="", flush=True)
        elif step.number == 1:
            print("c")
            warnings.warn_explicit("d", UserWarning, "e.py", 1)
            tqdm(total=9, leave=False).close()
        elif step.number == 2:
            os.write(2, b"from another process\n")

    _, output = train_on_terminal(tmp_path, 4, after=after)
    *printed, left_behind, foreign, bar, _ = screen(output)
    assert printed == ["a 1", "bc", "e.py:1: UserWarning: d"]
    assert ("2/4" in left_behind, foreign, "4/4" in bar) == (True, "from another process", True)


def test_there_is_no_bar_without_a_terminal_or_when_it_is_turned_off(tmp_path, capfd, monkeypatch):
    def train(folder):
        job = linear()
        run_loop(job, job.run(folder), 2)

    def use(path):
        with open(path, "w") as terminal, contextlib.redirect_stderr(terminal):
            train(tmp_path / "off")

    train(tmp_path / "piped")
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("SAMERUN_PROGRESS", "0")
    assert on_terminal(use) == (None, "")


@pytest.mark.slow
def test_the_launcher_passes_its_terminal_on(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import workloads as w\nj = w.linear()\nw.run_loop(j, j.run('run'), 5)\n")

    def use(path):
        command = [sys.executable, "-m", "samerun", "launch", "-n", "2", script]
        environment = os.environ | {"PYTHONPATH": str(TESTS)}
        with open(path, "w") as terminal:
            subprocess.run(
                command, stderr=terminal, cwd=tmp_path, env=environment, timeout=200, check=True
            )

    [bar] = [line for line in screen(on_terminal(use)[1]) if "%|" in line]
    assert " 5/5 " in bar
