import sys

import pytest
from test_public_names import ADAPTERS

from harness import TESTS

pytestmark = pytest.mark.engines

PROGRAM = """
import importlib, pathlib
from test_public_names import ADAPTERS, public_lines

modules = [importlib.import_module(f"samerun.{name}") for name in ADAPTERS]
pathlib.Path("names.txt").write_text("".join(f"{line}\\n" for line in public_lines(*modules)))
"""


def test_the_public_names_of_the_adapters_are_the_listed_ones(sandbox):
    """A line there may gain an argument with a default. It may never go or change otherwise."""
    sandbox.require(modules=ADAPTERS)
    env = {"PYTHONPATH": str(TESTS), "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
    sandbox.run(sys.executable, "-c", PROGRAM, env=env)
    listed = (TESTS / "golden/api-adapters.txt").read_text().splitlines()
    assert (sandbox.folder / "names.txt").read_text().splitlines() == listed
