import contextlib
import itertools

import pytest

from samerun._cli import main
from samerun._journal import Journal, StepLine


@pytest.fixture
def cli(capsys):
    """Run a command line in this process, and return its exit code, stdout and stderr."""
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


@pytest.fixture
def make_run(tmp_path):
    """Write a run folder. `edits` maps a step's number to the fields that are special there."""
    numbers = itertools.count()

    def make(steps, edits=None, *, start=0, end=None, world_size=2, **conditions):
        folder = tmp_path / f"run {next(numbers)}"
        with contextlib.closing(Journal(folder)) as journal:
            conditions = {"threads": 1, **conditions}
            journal.event("start", at_step=start, until=10, conditions=conditions)
            for step in steps:
                digests = dict.fromkeys(("samples", "data", "gradient"), f"{step:x}")
                fields = {"epoch": 0, "loss": 1 / (step + 1), "world_size": world_size, **digests}
                journal.step(StepLine(step=step, **fields | (edits or {}).get(step, {})))
            if end is not None:
                journal.event("end", at_step=end)
        return folder

    return make
