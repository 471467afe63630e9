"""How one start of a trial is judged, when its process ends in an odd way."""

import pytest

from samerun._launch.job import Device
from samerun._launch.local.engine import LocalEngine
from samerun._run_folder.metric import read_metric
from samerun._sweep.attempt import Attempt
from samerun._sweep.results import STOPPED, Kind
from samerun._sweep.state import Result
from samerun._trial import Grant

from harness import wait_until

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, signal, sys, time, torch, samerun as sr
from samerun.torch import Run

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
sr.seed_all(0)
model = torch.nn.Linear(1, 1)
loader = sr.Loader(torch.ones(4, 1), global_batch_size=2, micro_batch_size=2)
run = Run("run", model=model, optimizer=torch.optim.SGD(model.parameters()), loader=loader)
try:
    for epoch in 1, 2, 3:
        for step in run.steps(until=2 * epoch):
            run.backward(step, lambda batch: model(batch).mean())
        run.log({"val": epoch})
        if epoch == 2:
            pathlib.Path(__file__).with_name("waits").touch()
            time.sleep(600)
finally:
    if "--raises-on-its-way-out" in sys.argv:
        raise ValueError
"""


@pytest.fixture
def judge(tmp_path):
    def judge(source, *arguments, steps=2, stops=False):
        (script := tmp_path / "train.py").write_text(source)
        command, grant = (
            (str(script), *arguments),
            Grant(str(tmp_path / "t"), "", "val", steps, None),
        )
        with LocalEngine(LocalEngine.Options()) as engine:
            attempt = Attempt(engine, command, grant, [Device()], tmp_path / "log")
            if stops:
                wait_until((tmp_path / "waits").exists, "the second epoch's end")
                attempt.stop()
            attempt.handle.wait()
        attempt.look()
        return attempt.outcome(read_metric(tmp_path / "t", "val"))

    return judge


def test_a_script_that_answers_a_resize_with_code_0_has_not_ended(judge):
    assert judge(SCRIPT, steps=6, stops=True) == STOPPED


def test_a_pause_counts_however_the_script_then_ends(judge):
    assert judge(SCRIPT, "--raises-on-its-way-out") == Result(2, 1.0)
    assert "in place of going on from its pause" in judge("", steps=6).cause


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("raise KeyboardInterrupt", *STOPPED),
        ("import signal; signal.raise_signal(signal.SIGTERM)", *STOPPED),
        ("raise SystemExit('too wide')", Kind.REFUSAL, "it exited with code 1: too wide"),
        ("1 +", Kind.SETUP, "SyntaxError: invalid syntax"),
        ("1 / 0", Kind.PARAMETERS, "ZeroDivisionError: division by zero"),
    ],
)
def test_a_failure_is_put_down_to_its_cause(judge, source, kind, cause):
    assert judge(source) == (kind, cause)
