"""`samerun launch` on real processes. Only scripts that need a process group import torch."""

import ipaddress
import json
import os
import signal
import textwrap
import time

import psutil
import pytest

from harness import Python, is_running, wait_until

PRELUDE = """\
import json, os, pathlib, signal, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def mark(name, value=None):
    pathlib.Path(f"draft{rank}").write_text(json.dumps(value))
    os.rename(f"draft{rank}", f"{name}-{rank}")
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


class Launch(Python):
    """A launcher with a folder of its own, in which ranks leave marks."""

    def __init__(self, folder, body, *arguments, options=(), ranks=2, env=None):
        self.folder, self.ranks = folder, ranks
        (folder / "tmp").mkdir(parents=True)
        (folder / "my $script.py").write_text(PRELUDE + textwrap.dedent(body))
        command = "-m", "samerun", "launch", "-n", ranks, *options, "my $script.py", *arguments
        # torch's store asks DNS for the name of 127.0.0.1. With no attempts, glibc sends nothing.
        ours = {"TMPDIR": str(folder / "tmp"), "RES_OPTIONS": "attempts:0"}
        super().__init__(*command, cwd=folder, env=ours | (env or {}))

    def marks(self, name):
        paths = [self.folder / f"{name}-{rank}" for rank in range(self.ranks)]

        def are_there():
            ended = self.process.poll() is not None
            found = all(path.exists() for path in paths)
            assert found or not ended, self.output
            return found

        wait_until(are_there, f"the {name} marks")
        return [json.loads(path.read_text()) for path in paths]


def test_a_script_runs_as_under_python_with_torchruns_variables(tmp_path):
    arguments = ["a b", "'\"", "$HOME", "$$", "${local_rank}", "x\ny", "", "--", "-n", "--help"]
    arguments += ["--max-restarts=x", "é", os.fsdecode(b"\xff")]
    outer = {
        "RANK": "7",
        "WORLD_SIZE": "9",
        "LOCAL_RANK": "3",
        "MASTER_ADDR": "outer.invalid",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": "1",
        "SLURM_NTASKS": "2",
        "OMPI_COMM_WORLD_RANK": "1",
        "OMPI_COMM_WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_ENABLE_FILE_TIMER": "1",
        "GLOO_SOCKET_IFNAME": "absent0",
        "OMP_NUM_THREADS": "",
        "TORCH_CPP_LOG_LEVEL": "INFO",
    }
    body = """
        import atexit, pickle
        loaded = [name for name in ("numpy", "torch", "samerun") if name in sys.modules]
        from samerun._world import World
        class Model: pass
        atexit.register(lambda: mark("pickled", bool(pickle.dumps(Model()))))
        mark("script", [__name__, __file__, sys.path[0], sys.argv, loaded])
        mark("world", [World.detect().rank, World.detect().world_size])
        mark("env", dict(os.environ))
    """
    with Launch(tmp_path, body, *arguments, env=outer) as job:
        assert job.wait() == (0, "")
        script = "my $script.py"
        expected = ["__main__", str(tmp_path / script), str(tmp_path), [script, *arguments], []]
        assert job.marks("script") == [expected, expected]
        assert job.marks("world") == [[0, 2], [1, 2]]
        assert job.marks("pickled") == [True, True]
        env = job.marks("env")[1]
    names = "LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR GLOO_SOCKET_IFNAME OMP_NUM_THREADS"
    assert [env[name] for name in names.split()] == ["1", "2", "0", "127.0.0.1", "lo", "1"]
    assert (env["TORCHELASTIC_MAX_RESTARTS"], env["TORCH_CPP_LOG_LEVEL"]) == ("3", "INFO")
    assert not list((tmp_path / "tmp").glob("samerun*"))


@pytest.mark.slow
def test_two_launches_at_once_have_their_own_stores_and_thread_counts(tmp_path):
    body = """
        mark("up", [os.environ["MASTER_PORT"], os.environ["OMP_NUM_THREADS"]])
        wait_for("../go")
    """
    with (
        Launch(tmp_path / "a", body, ranks=1, env={"OMP_NUM_THREADS": ""}) as a,
        Launch(tmp_path / "b", body, ranks=1, env={"OMP_NUM_THREADS": "2"}) as b,
    ):
        [(port_a, threads_a)], [(port_b, threads_b)] = a.marks("up"), b.marks("up")
        (tmp_path / "go").touch()
        assert [a.wait(), b.wait()] == [(0, ""), (0, "")]
    assert port_a != port_b
    assert (threads_a, threads_b) == ("1", "2")


@pytest.mark.slow
def test_a_group_forms_again_on_loopback_after_a_kill_with_one_rank_late(tmp_path):
    body = """
        import torch, torch.distributed as dist
        if attempt == 1 and rank == 1:
            time.sleep(3)
        dist.init_process_group("gloo")
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        if attempt == 0:
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
        mark("sum", total.item())
        wait_for("go")
        dist.destroy_process_group()
    """
    with Launch(tmp_path, body) as job:
        assert job.marks("sum") == [3, 3]
        launcher = psutil.Process(job.pid)
        listening = [
            [link.laddr.ip for link in process.net_connections() if link.status == "LISTEN"]
            for process in (launcher, *launcher.children(recursive=True))
        ]
        (tmp_path / "go").touch()
        code, output = job.wait()
    assert [len(addresses) for addresses in listening] == [1, 1, 1]  # The store, and gloo twice.
    assert all(ipaddress.ip_address(address).is_loopback for [address] in listening)
    assert code == 0
    assert (
        "rank 1 failed first (killed by SIGKILL). Restarting all ranks (restart 1 of 3)" in output
    )


def test_a_script_that_always_fails_ends_with_the_first_failure_not_the_first_exit(tmp_path):
    body = """
        import atexit
        def linger():
            mark(f"failed{attempt}")
            time.sleep(60)
        if rank == 1:
            atexit.register(linger)
            raise KeyError("the cause")
        wait_for(f"failed{attempt}-1")
        raise ConnectionError("a consequence")
    """
    with Launch(tmp_path, body, options=["--max-restarts", 2]) as job:
        code, output = job.wait()
    assert code == 1
    assert output.count("rank 1 failed first (exit code 1). Restarting") == 2
    assert output.count("ConnectionError: a consequence\n") == 3
    summary = output.rpartition("samerun launch: ")[2]
    assert summary.startswith("rank 1 failed first (exit code 1). No restarts are left")
    assert summary.endswith("KeyError: 'the cause'\n")
    assert summary.count('File "') == 1
    assert not list((tmp_path / "tmp").glob("samerun*"))


def test_a_failed_ranks_children_do_not_survive_it(tmp_path):
    body = """
        import subprocess
        mark("child", subprocess.Popen(["sleep", "100"]).pid)
        os._exit(7)
    """
    with Launch(tmp_path, body, ranks=1, options=["--max-restarts", 0]) as job:
        code, output = job.wait()
        [child] = job.marks("child")
    wait_until(lambda: not is_running(child), "the child to die", timeout_s=20)
    assert code == 1
    assert "rank 0 failed first (exit code 7)" in output


def test_sigterm_twice_lets_every_rank_finish_its_save(tmp_path):
    body = """
        import subprocess
        worker, signals = subprocess.Popen(["cat"], stdin=subprocess.PIPE), []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        mark("up")
        while not signals:
            time.sleep(0.01)
        mark("saving")
        wait_for("go")
        time.sleep(0.5 * rank)
        mark("saved", [attempt, len(signals), worker.poll()])
        sys.exit(143)
    """
    with Launch(tmp_path, body) as job:
        job.marks("up")
        job.process.terminate()
        job.marks("saving")
        job.process.terminate()
        (tmp_path / "go").touch()
        code, output = job.wait()
        assert job.marks("saved") == [[0, 1, None]] * 2
    assert code == 143
    assert output == "samerun launch: got SIGTERM. Ranks have 600 s to save and exit.\n"
    assert not list((tmp_path / "tmp").glob("samerun*"))


def test_ranks_that_exit_143_are_not_restarted_or_hurried(tmp_path):
    with Launch(tmp_path, "time.sleep(0.5 * rank); mark('saved', attempt); sys.exit(143)") as job:
        assert job.wait() == (143, "")
        assert job.marks("saved") == [0, 0]


@pytest.mark.slow
def test_a_save_that_fails_is_reported_and_not_restarted(tmp_path):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("the disk is full" if rank else 143))
        mark("up")
        time.sleep(100)
    """
    with Launch(tmp_path, body) as job:
        job.marks("up")
        job.process.terminate()
        code, output = job.wait()
    assert code == 1
    assert "rank 1 failed first (exit code 1). The job was stopping" in output
    assert output.endswith("Its error was:\nthe disk is full\n")


# Rank 1 ignores every request to stop.
STUBBORN = """
    if rank == 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    mark("up", os.getpid())
    time.sleep(100)
"""


@pytest.mark.parametrize(
    ("number", "expected_code", "last_words"),
    [
        (signal.SIGTERM, 143, ["killing rank 1: not stopped in 1 s (--stop-timeout-s)."]),
        (signal.SIGINT, 130, []),
        (signal.SIGKILL, -9, []),
    ],
    ids=["SIGTERM", "SIGINT", "SIGKILL"],
)
@pytest.mark.slow
def test_no_rank_outlives_the_launcher(tmp_path, number, expected_code, last_words):
    options = ["--stop-timeout-s", 1] if number == signal.SIGTERM else []
    with Launch(tmp_path, STUBBORN, options=options) as job:
        pids = job.marks("up")
        began = time.monotonic()
        job.process.send_signal(number)
        code, output = job.wait()
        wait_until(lambda: not any(map(is_running, pids)), "the ranks to die", timeout_s=20)
    assert time.monotonic() - began < 20
    assert code == expected_code
    assert [line.removeprefix("samerun launch: ") for line in output.splitlines()][
        -1:
    ] == last_words
