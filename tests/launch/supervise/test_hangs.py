"""Which ranks count as hung: first on a made-up clock, then in a real run."""

import json
import os
import signal
import subprocess
import types

import pytest

from samerun import _heartbeat
from samerun._heartbeat import Heartbeat
from samerun._launch.supervise import hangs
from samerun._launch.supervise.rank import HEARTBEAT_FILE
from samerun.torch._comm.communicator import Communicator

from harness import run_python, wait_until

WAITING = Heartbeat("training", "Run.backward")


@pytest.fixture
def hung_after(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(hangs, "time", clock)

    def watch_for(
        seconds, heartbeats, *, timeout_s=100, stopped=False, every_s=1, others_wait=False
    ):
        for rank, heartbeat in enumerate(heartbeats):
            if heartbeat:
                (tmp_path / str(rank)).mkdir(exist_ok=True)
                (tmp_path / str(rank) / HEARTBEAT_FILE).write_text(json.dumps(heartbeat))
        seen, paths = set(), [tmp_path / str(n) for n in range(len(heartbeats))]
        with subprocess.Popen(["sleep", "100"]) as last:
            if stopped:
                last.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, last.pid, os.WSTOPPED | os.WNOWAIT)
            pids = [os.getpid()] * (len(heartbeats) - 1) + [last.pid]
            clock.now = 0
            watches = [
                hangs.HangWatch(pid, str(path), timeout_s, seen)
                for pid, path in zip(pids, paths, strict=True)
            ]
            for clock.now in range(0, seconds + 1, every_s):
                for watch in watches:
                    watch.look(is_running=True)
            last.kill()
        others_wait = others_wait or any(watch.is_kept_waiting() for watch in watches)
        return [n for n, watch in enumerate(watches) if watch.evidence(others_wait=others_wait)]

    return watch_for


def test_a_rank_is_hung_once_it_has_kept_another_waiting_for_the_timeout(hung_after):
    assert hung_after(100, [WAITING, Heartbeat("training")]) == []
    assert hung_after(101, [WAITING, Heartbeat("training")]) == [1]
    assert hung_after(101, [Heartbeat("training")], others_wait=True) == [0]
    assert hung_after(101, [WAITING, Heartbeat("training")], timeout_s=0) == []


@pytest.mark.parametrize(
    "slow", [None, Heartbeat("outside"), Heartbeat("starting"), Heartbeat("saving")]
)
def test_a_slow_start_or_checkpoint_is_no_hang(hung_after, slow):
    assert hung_after(200, [WAITING, slow]) == []


def test_work_that_keeps_nobody_waiting_gets_ten_timeouts(hung_after):
    assert hung_after(1000, [Heartbeat("training"), Heartbeat("training")]) == []
    assert hung_after(1001, [Heartbeat("training"), Heartbeat("training")]) == [0, 1]
    assert hung_after(1001, [Heartbeat("training")], timeout_s=0) == []
    assert (
        hung_after(1001, [Heartbeat("saving"), Heartbeat("starting"), Heartbeat("outside")]) == []
    )


def test_a_suspended_job_is_no_hang(hung_after):
    assert hung_after(5000, [WAITING, Heartbeat("training")], every_s=1000) == []


def test_a_stopped_rank_is_hung_only_in_a_job_with_a_run(hung_after):
    assert hung_after(200, [None, None], stopped=True) == []
    assert hung_after(61, [Heartbeat("saving"), Heartbeat("saving")], stopped=True) == [1]


SCRIPT = """
import os, time, torch, samerun as sr
from samerun.torch import Run
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
rank = int(os.environ["RANK"])

def slow_checkpoint(event, values):
    if event == "open" and str(values[0]).endswith("manifest.json") and is_first:
        time.sleep(5)

def loss(batch):
    if rank == 1 and not is_first:
        raise KeyError("the cause")
    return model(torch.as_tensor(batch).float()[:, None]).sum(), len(batch)

os.sys.addaudithook(slow_checkpoint)
model = torch.nn.Linear(1, 1)
loader = sr.Loader(range(64), global_batch_size=2, micro_batch_size=1)
run = Run("run", model=model, optimizer=torch.optim.SGD(model.parameters()), loader=loader)
for until in (1, 3):
    for step in run.steps(until):
        run.backward(step, loss)
        if rank == 1 and step.number == 1:
            print("stuck")
            time.sleep(1000)
"""


@pytest.mark.slow
def test_a_stuck_rank_is_named_and_restarted_but_a_slow_checkpoint_is_not(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = ["-n", 2, "--hang-timeout-s", 2, "--max-restarts", 1]
    code, output = run_python("-m", "samerun", "launch", *options, "train.py", cwd=tmp_path)
    assert output.index("stuck\n") < output.index("is hung")
    assert "rank 1 is hung: it has kept the other ranks waiting for 2 s" in output
    assert "rank 1 failed first (hung). Restarting all ranks" in output
    # Run raises rank 1's error on both ranks at once.
    assert "rank 1 failed first (exit code 1). No restarts are left" in output
    assert (code, output.splitlines()[-1]) == (1, "KeyError: 'the cause'")


STUCK_IN_A_PASS = """
import os, time, torch, samerun as sr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from samerun.torch import Run, init
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

class Stuck(torch.nn.Module):
    def forward(self, x):
        if rank == size - 1 and step.number == 2:
            print("stuck")
            time.sleep(1000)
        return x

def loss(batch):
    return model(torch.as_tensor(batch).float()[:, None]).sum(), len(batch)

init()
model, mesh = torch.nn.Sequential(torch.nn.Linear(1, 2), Stuck(), torch.nn.Linear(2, 2)), None
if size > 1:
    mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
    for module in (model[2], model):
        fully_shard(module, mesh=mesh)
loader = sr.Loader(range(64), global_batch_size=2, micro_batch_size=1)
optimizer = torch.optim.SGD(model.parameters())
run = Run("run", model=model, optimizer=optimizer, loader=loader, mesh=mesh)
for step in run.steps(3):
    run.backward(step, loss)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "timeout_s", "evidence"),
    [(1, 1, "been in one step for 10 s"), (2, 3, "kept the other ranks waiting for 3 s")],
)
def test_a_stuck_rank_is_found_alone_and_under_fsdp(tmp_path, ranks, timeout_s, evidence):
    (tmp_path / "train.py").write_text(STUCK_IN_A_PASS)
    options = ["-n", ranks, "--hang-timeout-s", timeout_s, "--max-restarts", 0]
    code, output = run_python("-m", "samerun", "launch", *options, "train.py", cwd=tmp_path)
    assert (code, output.count("is hung")) == (1, 1), output
    assert f"rank {ranks - 1} failed first (hung)" in output
    assert f'{evidence}, at "{tmp_path}/train.py", line 12 in forward' in output


def test_a_shorter_heartbeat_leaves_nothing_of_the_one_before(tmp_path, monkeypatch):
    monkeypatch.setenv(_heartbeat.PATH_VARIABLE, path := str(tmp_path / "heartbeat"))
    for call in ("Run.backward of step 1000000", "Run()", None):
        _heartbeat.wait_in(call)
        assert _heartbeat.read(path).waits_in == call


def test_a_loop_that_gets_on_keeps_changing_its_heartbeat(tmp_path, monkeypatch):
    path = str(tmp_path / "heartbeat")
    monkeypatch.setenv(_heartbeat.PATH_VARIABLE, path)
    _heartbeat.enter("training")
    before = _heartbeat.read(path).changes

    def has_beaten_twice():
        Communicator.alone().all_gather("a call", None)
        return _heartbeat.read(path).changes >= before + 2

    try:
        wait_until(has_beaten_twice, "two beats")
        assert _heartbeat.read(path).phase == "training"
    finally:
        _heartbeat.enter("outside")
