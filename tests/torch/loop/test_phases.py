"""The phases that a loop reports to its launcher, which takes only a training rank for hung."""

import itertools

from samerun import _heartbeat

from workloads import linear


def test_the_heartbeat_names_each_phase_of_a_loop(tmp_path, monkeypatch):
    monkeypatch.setenv(_heartbeat.PATH_VARIABLE, path := str(tmp_path / "heartbeat"))
    seen = []

    class Probe:
        """An extra that notes the phase whenever the run asks for its state."""

        def state_dict(self):
            seen.append((_heartbeat.read(path) or _heartbeat.Heartbeat()).phase)
            return {}

        def load_state_dict(self, state):
            pass

    run = linear().run(tmp_path / "run", extras={"probe": Probe()}, checkpoint_every=1)
    for _ in run.steps(2):
        seen.append(f"a step in {_heartbeat.read(path).phase}")
    phases = [phase for phase, _ in itertools.groupby(seen)]
    assert phases[-5:] == ["a step in training", "saving"] * 2 + ["outside"]
