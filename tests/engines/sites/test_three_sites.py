"""Replicas whose sites share nothing but a network, under `samerun launch --nodes`."""

import itertools
import re
import shutil
import sys

import numpy as np
import pytest

from samerun import _cli, _journal

from harness import TESTS, run_python

pytestmark = pytest.mark.engines
SCRIPTS, NAMES = TESTS / "engines/sites", ["basel", "cleveland", "zurich"]


def test_a_site_is_killed_and_rejoins_and_no_row_crosses_the_link(sandbox, tmp_path):
    tables = {}
    for seed, name in enumerate(NAMES):
        tables[name] = np.random.default_rng(seed).normal(size=(40 + seed, 5)).astype(np.float32)
        (tmp_path / "sites" / name).mkdir(parents=True)
        np.save(tmp_path / "sites" / name / f"{name}.npy", tables[name])
    script = SCRIPTS / "three_sites.py"
    sandbox.start(sys.executable, script, env={"PYTHONPATH": str(TESTS)}, cwd=tmp_path)(550)

    logs = {name: (tmp_path / f"{name}.log").read_text() for name in NAMES}
    for name, log in logs.items():
        assert set(re.findall("sees (.*)", log)) == {f"['{name}.npy']"}
    assert "was behind, and has got round" in logs["basel"]
    folders = [tmp_path / "sites" / name / "run" for name in NAMES]
    states = [{file.name for file in folder.rglob("replica-*")} for folder in folders]
    assert all(states)
    assert len(set().union(*states)) == sum(map(len, states))

    def rows_in(recording):
        packets = (tmp_path / recording).read_bytes()
        rows = itertools.chain(*tables.values())
        return sum(row[:2].tobytes() in packets for row in rows)

    assert b"Replicas.train of round" in (tmp_path / "traffic").read_bytes()
    assert (rows_in("traffic"), rows_in("control")) == (0, len(tables["basel"]))

    rounds = _journal.read_rounds(folders[0] / "journal.jsonl")
    assert [names for names, _ in itertools.groupby(rounds.values())] == [NAMES, NAMES[1:], NAMES]
    for file in tmp_path.glob("sites/*/*.npy"):
        shutil.copy(file, tmp_path / "here")
    code, output = run_python(SCRIPTS / "hospital.py", folders[0], len(rounds), cwd=tmp_path)
    assert code == 0, output
    [ending] = re.findall("ends on .*", output)
    assert [re.findall("ends on .*", log) for log in logs.values()] == [[ending]] * 3
    assert [_cli.main(["diff", str(own), str(tmp_path / "here/run")]) for own in folders] == [0] * 3
