"""A sweep while it runs: a line for each result, and on a terminal a table of the open trials.

The cursor waits on an empty line above the table, and only what is below it is ever erased. So
neither a resized window nor another writer can make the table erase earlier text.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Self, TextIO

from samerun._cli.show import table
from samerun._cli.show.table import Column
from samerun._cli.terminal import printable
from samerun._errors import counted
from samerun._notices import logger
from samerun._sweep.runner import Task
from samerun._sweep.state import State, Trial

_REFRESH_S = 0.25
_ERASE_BELOW, _NO_WRAP, _WRAP, _UP = "\x1b[J", "\x1b[?7l", "\x1b[?7h", "\x1b[A"
_HEADS = "Trial", "Now", "Steps", "Last value", "Parameters"


class LiveTable(logging.Handler):
    """While it is entered, it also prints the notices, which may come from any thread."""

    def __init__(self, state: State) -> None:
        super().__init__()
        is_off = os.environ.get("TERM") == "dumb" or os.environ.get("SAMERUN_PROGRESS") == "0"
        self._state, self._due = state, 0.0
        self._erase = _ERASE_BELOW if sys.stdout and sys.stdout.isatty() and not is_off else ""

    def __enter__(self) -> Self:
        logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logger.removeHandler(self)
        self._replace_table(sys.stdout, "")

    def emit(self, record: logging.LogRecord) -> None:
        self._replace_table(sys.stderr, printable(record.getMessage()) + "\n")

    def add_result(self, trial: Trial) -> None:
        assert trial.last is not None
        state, (steps, value, _, error) = self._state, trial.last
        what = f"{state.options.metric} {value:.6g} after {counted(steps, 'step')}"
        line = f"trial {trial.number} ({_params(trial)}) {state.status(trial)}: {error or what}"
        self._replace_table(sys.stdout, printable(line) + "\n")

    def update(self, tasks: list[Task]) -> None:
        if not self._erase or time.monotonic() < self._due:
            return
        width = height = 0
        with contextlib.suppress(OSError):
            width, height = os.get_terminal_size(sys.stdout.fileno())
        lines, room = list(self._lines(tasks)), (height or 24) - 1
        if len(lines) > room > 2:
            lines[room - 1 :] = [f"and {len(lines) - room + 1} more"]
        # Wide characters can still reach the edge, where the terminal then cuts them.
        rows = ["\n" + line[: width or 80] for line in lines[:room]]
        self._replace_table(sys.stdout, f"{_NO_WRAP}{''.join(rows)}{_WRAP}\r{_UP * len(rows)}")
        self._due = time.monotonic() + _REFRESH_S

    def _lines(self, tasks: list[Task]) -> Iterator[str]:
        state, best = self._state, "no result yet"
        if (leader := state.best) and leader.last:
            best = f"best: trial {leader.number}, {state.options.metric} {leader.last.value:.6g}"
        yield printable(
            f"{len(state.trials)} of {counted(state.budgets[-1], 'trial')} started; {best}"
        )
        rows = [_row(task) for task in sorted(tasks, key=lambda task: task.trial.number)]
        columns = [
            Column(head, [printable(row[i]) for row in rows]) for i, head in enumerate(_HEADS)
        ]
        yield from table.lines(columns, sys.maxsize)

    def _replace_table(self, stream: TextIO, text: str) -> None:
        assert self.lock is not None
        with self.lock:
            if stream is sys.stdout:
                _write(stream, self._erase + text)
            else:
                _write(sys.stdout, self._erase)
                _write(stream, text)
            self._due = 0


def _row(task: Task) -> tuple[str, ...]:
    last, attempt = task.result or task.trial.last, task.attempt
    done, granted = last.steps if last else 0, task.grant.steps
    if attempt is None:
        now = "done, waits for its turn" if task.result else "waits for a device"
    elif attempt.start_s is None and not attempt.progress.steps:
        now = "starting"
    else:
        done = attempt.progress.steps
        now = f"training on {counted(attempt.ranks, 'device')}"
        now = f"moving to {counted(task.next_ranks, 'device')}" if task.next_ranks else now
    steps = f"{done:,}/{granted:,}" if granted else f"{done:,}"
    return (
        str(task.trial.number),
        now,
        steps,
        f"{last.value:.6g}" if last else "-",
        _params(task.trial),
    )


def _params(trial: Trial) -> str:
    return " ".join(f"{name}={value}" for name, value in trial.params.items())


def _write(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:  # Nobody reads any more. The sweep goes on, and so must its later prints.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
