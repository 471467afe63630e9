"""Handles of the local engine, on real processes. tests/engines has those of Slurm and Ray."""

import json
import os
import signal

import pytest

from samerun._cli import main
from samerun._launch.job import Handle, Job, Nodes
from samerun._launch.local.engine import LocalEngine, LocalOptions
from samerun._network import Endpoint

from harness import free_port, is_running, wait_until

# Each rank marks its start and its save, as FOLDER/EVENT-RANK-of-SIZE, and finishes when told to.
SCRIPT = """
import json, os, pathlib, signal, sys, time
folder, who = pathlib.Path(sys.argv[1]), "{RANK}-of-{WORLD_SIZE}".format(**os.environ)
def mark(event):
    facts = [os.getpid(), os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ.get("NAME")]
    (folder / f".{who}").write_text(json.dumps(facts))
    (folder / f".{who}").rename(folder / f"{event}-{who}")
signal.signal(signal.SIGTERM, lambda *_: (mark("saved"), sys.exit(143)))
mark("up")
while not (folder / "finish").exists():
    time.sleep(0.01)
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def make(name, **settings):
        (tmp_path / name).mkdir(exist_ok=True)
        script, variables = str(tmp_path / "train.py"), {**os.environ, "NAME": name}
        return Job((script, str(tmp_path / name)), max_restarts=0, variables=variables, **settings)

    return make


def marks(folder, event, size):
    paths = [folder / f"{event}-{rank}-of-{size}" for rank in range(size)]
    wait_until(lambda: all(path.exists() for path in paths), f"{size} ranks to be {event}")
    return [json.loads(path.read_text()) for path in paths]


def test_jobs_side_by_side_are_resized_and_stopped_apart(job, tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    with LocalEngine(LocalOptions()) as engine:
        a, b = engine.submit(job("a", ranks=1)), engine.submit(job("b", ranks=2))
        assert [name for _, _, name in marks(tmp_path / "a", "up", 1)] == ["a"]
        assert [name for _, _, name in marks(tmp_path / "b", "up", 2)] == ["b", "b"]
        assert (a.poll(), b.poll(), "NAME" in os.environ) == (None, None, False)
        assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == handlers

        a.resize(3)
        assert [restarts for _, restarts, _ in marks(tmp_path / "a", "up", 3)] == ["0"] * 3
        assert (tmp_path / "a/saved-0-of-1").exists()
        wait_until(lambda: (a.ranks, b.ranks) == (3, 2), "the handles to count the ranks")

        b.stop()
        with pytest.raises(RuntimeError, match="cannot be resized"):
            b.resize(1)
        assert (b.wait(), b.ranks, a.poll()) == (143, 0, None)
        assert len(list(tmp_path.glob("b/saved-*"))) == 2
        (tmp_path / "a/finish").touch()
        assert (a.wait(), a.poll()) == (0, 0)


def test_closing_the_engine_ends_its_ranks(job, tmp_path):
    with LocalEngine(LocalOptions()) as engine:
        handle = engine.submit(job("a", ranks=1))
        [(pid, _, _)] = marks(tmp_path / "a", "up", 1)
        with pytest.raises(ValueError, match="ranks"):
            handle.resize(0)
    assert (handle.poll(), is_running(pid)) == (130, False)


@pytest.mark.slow
def test_one_elastic_node_resizes_and_the_other_follows(job, tmp_path):
    with LocalEngine(LocalOptions(Endpoint("127.0.0.1", free_port()), "a job")) as engine:
        nodes = [engine.submit(job("a", ranks=1, nodes=Nodes(2, 2))) for _ in range(2)]
        marks(tmp_path / "a", "up", 2)
        nodes[1].resize(2)
        assert [restarts for _, restarts, _ in marks(tmp_path / "a", "up", 3)] == ["0"] * 3
        assert len(list(tmp_path.glob("a/saved-*-of-2"))) == 2
        (tmp_path / "a/finish").touch()
        assert [node.wait() for node in nodes] == [0, 0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_the_command_submits_leaves_no_rank(job, tmp_path, monkeypatch, number):
    submit = LocalEngine.submit

    def submit_and_signal(engine, job):
        submit(engine, job)
        marks(tmp_path / "a", "up", 1)
        signal.raise_signal(number)

    monkeypatch.setattr(LocalEngine, "submit", submit_and_signal)
    with pytest.raises(SystemExit, match=str(128 + number)):
        main(["launch", "-n1", *job("a").command])
    [(pid, _, _)] = marks(tmp_path / "a", "up", 1)
    assert not is_running(pid)


def test_an_engines_error_is_raised_by_the_handle():
    def supervise(control):
        raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        Handle(1, supervise).wait()
