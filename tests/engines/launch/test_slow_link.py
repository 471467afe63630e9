"""On a slow link, a step sends the documented bytes, and `Run` says when it could send fewer."""

import json
import sys

import pytest

from harness import ROOT, TESTS

pytestmark = pytest.mark.engines


def test_run_says_once_that_traffic_holds_it_up_and_only_if_pairwise_would_help(sandbox, tmp_path):
    sandbox.require(programs=["tc"])
    script, env = TESTS / "engines/launch/slow_link.py", {"PYTHONPATH": str(ROOT / "benchmarks")}
    output = sandbox.run(sys.executable, script, tmp_path, env=env)
    results = json.loads(output.strip().splitlines()[-1])
    said = {name: each["notices"] for name, each in results.items() if each["notices"]}
    assert {name: len(each) for name, each in said.items()} == dict.fromkeys(
        ["ordered", "sharded", "two a round"], 1
    )
    assert 'Run(summation="pairwise") would send less' in said["ordered"][0]
    assert "once a step and not 4 times" in said["ordered"][0]
    assert "changes the bits" in said["ordered"][0]
    assert "in place of micro_batches_per_round" in said["two a round"][0]

    exchanges = {"ordered": 4, "two a round": 2, "one round": 1, "pairwise": 1}
    for name, count in (exchanges | {"pairwise in two rounds": 2}).items():
        assert 1 <= results[name]["gradients"] / ((count + 1) / 2) < 1.1, name  # TCP has headers.
