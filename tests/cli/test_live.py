"""The live table of `samerun sweep`, on a real terminal device and in a pipe."""

import contextlib
import math
import os
import re
import sys
import termios
from types import SimpleNamespace

import pytest

from samerun._cli.live import LiveTable
from samerun._notices import notify
from samerun._sweep.options import Options
from samerun._sweep.runner import Task
from samerun._sweep.state import Decision, Result, State
from samerun._trial import Grant, Progress

KEPT = [
    "trial 0 (a=0) paused: val 0.25 after 10 steps",
    "samerun: a notice \\x1b[2J",
    "trial 1 (a=1) failed: Bad\\nvalue",
]


def play(live, state):
    """Leave four trials open, with a table drawn after each line of `KEPT`."""
    texts = ["0", "1", "2", "3", "\x1b[H"]
    for number, text in enumerate(texts):
        state.issue(Decision(number, 0, {"a": text}))
    tasks = [Task(trial, Grant("", "", "val", 10, None)) for trial in state.trials]
    live.update(tasks)
    state.tell(Result(10, 0.25))
    live.add_result(state.trials[0])
    live.update(tasks)
    notify("a notice \x1b[2J")
    live.update(tasks)
    state.tell(Result(0, math.nan, True, "Bad\nvalue"))
    live.add_result(state.trials[1])
    state.issue(Decision(0, 1, {"a": "0"}))
    tasks[0].grant = Grant("", "", "val", 30, None)
    tasks[0].attempt = SimpleNamespace(ranks=2, start_s=3.0, progress=Progress(steps=17))
    tasks[2].attempt = SimpleNamespace(ranks=1, start_s=None, progress=Progress())
    tasks[3].result = Result(10, 0.5)
    live.update([*tasks[2:], tasks[0]])


@pytest.fixture
def state():
    return State(Options(("a=0,1,2,3,\x1b[H",), "val", False, "asha", 9, 10, 30))


@contextlib.contextmanager
def writing_to(descriptor):
    with (
        open(descriptor, "w") as out,
        open(os.dup(descriptor), "w") as err,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        yield


class Terminal:
    """A pty, and a screen that follows the few codes of a VT100 that it is sent."""

    def __init__(self, height, width):
        self._reader, self.writer = os.openpty()
        termios.tcsetwinsize(self.writer, (height, width))
        self._height, self._width, self.sent = height, width, ""

    def lines(self):
        """Return the lines that have scrolled away, and then those on the screen."""
        os.write(self.writer, b"\0")
        while not self.sent.endswith("\0"):
            self.sent += os.read(self._reader, 1 << 16).decode()
        self.sent = self.sent[:-1]
        lines, row, column = [""], 0, 0
        for code in re.findall(r"\x1b\[\??\d*\w|.", self.sent, re.DOTALL):
            if code == "\n":
                row += 1
                lines += [""] * (row == len(lines))
            elif code == "\r":
                column = 0
            elif code == "\x1b[A":
                row = max(row - 1, len(lines) - self._height)
            elif code == "\x1b[J":
                lines[row:] = [lines[row][:column]]
            elif code not in ("\x1b[?7l", "\x1b[?7h"):
                assert code.isprintable()
                assert column < self._width
                lines[row] = lines[row][:column].ljust(column) + code + lines[row][column + 1 :]
                column += 1
        return lines

    def close(self):
        os.close(self._reader)


@pytest.fixture(autouse=True)
def _ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("SAMERUN_PROGRESS", raising=False)


TABLE = [
    "5 of 9 trials started; best: trial 0, val 0.25",
    "Trial  Now                       Steps  Last value  Parameters",
    "0      training on 2 devices     17/30  0.25        a=0",
    "2      starting                  0/10   -           a=2",
    "3      done, waits for its turn  10/10  0.5         a=3",
    "4      waits for a device        0/10   -           a=\\x1b[H",
]


@pytest.mark.parametrize(
    ("height", "width", "table"),
    [(24, 80, TABLE), (5, 50, [*(line[:50] for line in TABLE[:3]), "and 3 more"]), (1, 50, [])],
)
def test_the_table_fits_and_leaves_only_results_and_notices(state, height, width, table):
    with contextlib.closing(Terminal(height, width)) as terminal, writing_to(terminal.writer):
        with LiveTable(state) as live:
            play(live, state)
            assert terminal.lines() == [*KEPT, "", *table]
            print("a library's line", file=sys.stderr, flush=True)
        assert terminal.lines() == [*KEPT, "a library's line", ""]


@pytest.mark.parametrize("variable", [("TERM", "dumb"), ("SAMERUN_PROGRESS", "0")])
def test_the_table_can_be_turned_off(state, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    with contextlib.closing(Terminal(24, 80)) as terminal, writing_to(terminal.writer):
        with LiveTable(state) as live:
            play(live, state)
        assert (terminal.lines(), "\x1b" in terminal.sent) == ([*KEPT, ""], False)


def test_a_pipe_gets_each_line_at_once(state):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with open(reader, "rb") as pipe, writing_to(writer), LiveTable(state) as live:
        play(live, state)
        assert pipe.read().decode() == "\n".join([*KEPT, ""])


@pytest.mark.parametrize("opened", [os.pipe, os.openpty])
def test_a_closed_pipe_or_terminal_stops_nothing(state, opened):
    reader, writer = opened()
    with writing_to(writer):
        with LiveTable(state) as live:
            os.close(reader)
            play(live, state)
        print("the final report", flush=True)
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))
