import io
import sys
import threading

import pytest

from samerun._storage import progress

from harness import run_python, wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "rank"), [(io.StringIO, "0"), (Terminal, "1")])
def test_nothing_is_shown_in_a_log_or_on_other_ranks(monkeypatch, stream, rank):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    before = set(threading.enumerate())
    with progress.progress_line(lambda: "indexing"):
        assert set(threading.enumerate()) <= before


def test_the_line_follows_the_work_and_is_erased(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "DELAY_S", 0)
    counts = iter(range(1000))
    with progress.progress_line(lambda: f"{next(counts)} of {{9}} files"):
        wait_until(lambda: "\rsamerun: 1 of {9} files, " in terminal.getvalue(), "an update")
    assert terminal.getvalue().split("\r")[-2].isspace()
    assert "\n" not in terminal.getvalue()


PROGRAM = """
import io, multiprocessing, sys, threading, time
from samerun._storage import progress

class Terminal(io.StringIO):
    isatty = lambda self: True

sys.stderr = Terminal()
with progress.progress_line(str):
    pass
print("tqdm" in sys.modules)
progress.DELAY_S = 0
with progress.progress_line(str):
    while not sys.stderr.getvalue():
        time.sleep(0.01)
print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
"""


def test_tqdm_is_imported_late_and_leaves_no_thread_or_start_method():
    assert run_python("-c", PROGRAM) == (0, "False\n1 None\n")


WATCHED = """
import io, sys, time
from samerun._storage import progress
from samerun._storage.cache import inputs

class Terminal(io.StringIO):
    isatty = lambda self: True

sys.stderr, progress.DELAY_S = Terminal(), 0
with inputs.watching() as seen, progress.progress_line(str):
    while not sys.stderr.getvalue():
        time.sleep(0.01)
print(seen.opened)
"""


def test_what_tqdm_reads_on_import_is_no_input_of_a_cached_result():
    assert run_python("-c", WATCHED) == (0, "{}\n")
