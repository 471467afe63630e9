"""On a slow link, a step sends the documented bytes, and `Run` says when it could send fewer."""

import json
import sys

import pytest

from harness import ROOT, TESTS, rank_variables

pytestmark = pytest.mark.engines

SCRIPT, ENV = TESTS / "engines/launch/slow_link.py", {"PYTHONPATH": str(ROOT / "benchmarks")}


def test_run_says_once_that_traffic_holds_it_up_and_only_if_pairwise_would_help(sandbox, tmp_path):
    sandbox.require(programs=["tc"])
    output = sandbox.run(sys.executable, SCRIPT, tmp_path, env=ENV)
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


def test_it_says_so_on_a_slow_loopback_too(sandbox, tmp_path):
    sandbox.require(programs=["tc"])
    sandbox.run("sh", "-c", "tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 200ms")
    command = sys.executable, SCRIPT, tmp_path
    ranks = [sandbox.start(*command, env=ENV | variables) for variables in rank_variables(2)]
    output, _ = (rank() for rank in ranks)
    results = json.loads(output.strip().splitlines()[-1])
    said = {name: len(each["notices"]) for name, each in results.items() if each["notices"]}
    assert said == dict.fromkeys(["ordered", "sharded", "two a round"], 1)
