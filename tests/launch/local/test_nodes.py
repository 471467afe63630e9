"""Several agents on this host, as elastic nodes. Their scripts need no torch."""

import contextlib
import ipaddress
import os
import signal
import textwrap
import time

import psutil
import pytest

from samerun._cli import main
from samerun._heartbeat import ATTEMPT_VARIABLE
from samerun._launch.job import Nodes
from samerun._launch.local.rendezvous import Link, Membership, host_store
from samerun._network import Endpoint
from samerun._run_folder.lock import FolderLock, require_held

from harness import Python, free_port, wait_until

PRELUDE = """\
import os, signal, sys, time
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""
UNTIL_TOLD = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    print(f"up on {size}")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


@pytest.fixture
def node(tmp_path):
    port = free_port()
    with contextlib.ExitStack() as stack:

        def start(nodes, body, *options):
            script = tmp_path / f"{time.monotonic_ns()}.py"
            script.write_text(PRELUDE + textwrap.dedent(body))
            flags = "--nodes", nodes, "--rendezvous", f"127.0.0.1:{port}", "--run-id", "a/b $c"
            env = {"TMPDIR": str(tmp_path), "RES_OPTIONS": "attempts:0"}
            command = "-m", "samerun", "launch", *flags, *options, script
            return stack.enter_context(Python(*command, cwd=tmp_path, env=env))

        yield start


def says(agent, words, times=1):
    def has_said():
        has_ended, is_there = agent.process.poll() is not None, agent.output.count(words) >= times
        assert is_there or not has_ended, agent.output
        return is_there

    wait_until(has_said, repr(words))


@pytest.mark.slow
def test_nodes_wait_join_and_take_over_the_store_with_no_restart(node, tmp_path):
    def start():
        return node("2:2", UNTIL_TOLD, "--max-restarts", 0)

    host = start()
    says(host, "1 of at least 2 joined")
    second = start()
    says(second, "up on 2")
    spare, other = start(), node("1:2", UNTIL_TOLD)
    says(spare, "waits as a spare")
    code, output = other.wait()
    assert (code, "has --nodes 2:2" in output) == (2, True)
    links = [link for a in (host, second) for link in psutil.Process(a.pid).net_connections()]
    listening = [ipaddress.ip_address(link.laddr.ip) for link in links if link.status == "LISTEN"]
    assert [address.is_loopback for address in listening] == [True, True]

    host.process.kill()
    says(spare, "up on 2")
    late = start()
    says(late, "waits as a spare")
    (tmp_path / "go").touch()
    assert [agent.wait().code for agent in (second, spare, late)] == [0, 0, 0]
    assert "up on" not in late.output


def test_the_host_never_loses_sight_of_a_spare_that_moves_up():
    """Else it closes the store before the spare has read that the job is over."""
    at, seen = Endpoint("127.0.0.1", free_port()), []

    class Watched(Link):
        def compare_set(self, *arguments):
            value = self.__getattr__("compare_set")(*arguments)
            if seen:
                seen.append(host.others())
            return value

    def leave_once(alive, is_spare):
        if not seen:
            assert is_spare
            host.leave()
            seen.append(host.others())

    with contextlib.ExitStack() as stack:
        stack.callback(lambda store: None, host_store(at))  # It serves while it is referred to.
        links = [kind(at, 30, lambda: False) for kind in (Link, Watched)]
        for link in links:
            stack.callback(link.close)
        host = Membership(links[0], "job", Nodes(1, 1), node_id=0)
        spare = Membership(links[1], "job", Nodes(1, 1), node_id=1)
        host.join(lambda *_: None)
        spare.join(leave_once)
        stack.callback(spare.leave)
        assert len(seen) > 1
        assert set(seen) == {1}


@pytest.mark.slow
def test_a_script_that_always_fails_ends_on_every_node_with_its_traceback(node):
    body = """
        if rank == 2:
            print("try", os.environ["TORCHELASTIC_RESTART_COUNT"])
            raise KeyError("the cause")
        time.sleep(100)
    """
    results = [a.wait() for a in [node("2", body, "-n", n, "--max-restarts", 1) for n in (1, 2)]]
    for code, output in results:
        assert "rank 2 failed first (exit code 1). No restarts are left" in output
        assert (code, output.splitlines()[-1]) == (1, "KeyError: 'the cause'")
    lines = "".join(output for _, output in results).splitlines()
    assert [line for line in lines if line.startswith("try")] == ["try 0", "try 1"]


@pytest.mark.slow
def test_below_the_minimum_a_node_gives_up(node):
    code, output = node("2:3", UNTIL_TOLD, "--join-timeout-s", 1).wait()
    assert (code, "gave up after 1 s (--join-timeout-s)" in output) == (1, True)


@pytest.mark.slow
def test_a_frozen_host_of_the_store_hangs_nobody(node):
    host = node("2", UNTIL_TOLD)
    says(host, "hosts the store")
    other = node("2", UNTIL_TOLD)
    says(other, "up on 2")
    host.process.send_signal(signal.SIGSTOP)
    says(other, "lost the store")
    assert not psutil.Process(other.pid).children()
    other.process.terminate()
    assert other.wait().code == 143


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--nodes 3:2", "MIN must not exceed MAX"),
        ("--nodes 1:2", "Pass --rendezvous"),
        ("--nodes 1:2 --rendezvous 127.0.0.1:1", "--run-id ID"),
        ("--nodes 1:2 --rendezvous 127.0.0.1 --run-id a", "a host and a port"),
        ("--on slurm --run-id a", "--run-id is an option of --on local"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, complaint, capsys):
    assert main(["launch", *flags.split(), __file__]) == 2
    assert complaint in capsys.readouterr().err


def test_only_a_later_attempt_of_the_job_takes_over_a_held_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("samerun._run_folder.lock._TAKE_OVER_AFTER_S", 0)
    monkeypatch.setattr("samerun._run_folder.lock._CHECK_EVERY_S", 0)
    (tmp_path / "run").mkdir()
    os.symlink("run", tmp_path / "alias")  # So that the two locks meet only in the kernel.
    old, new = FolderLock(tmp_path / "run"), FolderLock(tmp_path / "alias")
    with contextlib.ExitStack() as stack:
        stack.callback(old.release)
        stack.callback(new.release)
        monkeypatch.setenv(ATTEMPT_VARIABLE, "job 5")
        old.acquire()
        for attempt in ("job 4", "job 5", "other 6", ""):
            monkeypatch.setenv(ATTEMPT_VARIABLE, attempt)
            with pytest.raises(RuntimeError, match="is locked"):
                new.acquire()
        require_held()
        monkeypatch.setenv(ATTEMPT_VARIABLE, "job 6")
        new.acquire()
        new.require_held()
        with pytest.raises(RuntimeError, match="has taken over"):
            require_held()
