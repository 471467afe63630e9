import json
import os
import signal
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from samerun._world import World
from samerun.torch import init, world

from harness import free_port, run_python, run_ranks, start_ranks

JOIN = """
import json, os, psutil, torch, torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from samerun._world import World
from samerun.torch import init, world

def total():
    value = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(value)
    return value.item()

def refusal(mesh):
    try:
        return repr(world(mesh))
    except ValueError as error:
        return str(error)

del os.environ["GLOO_SOCKET_IFNAME"]
seen = {"device": str(init()), "total": total(), "interface": os.environ["GLOO_SOCKET_IFNAME"]}
first = dist.group.WORLD
seen["same group"] = init() == torch.device("cpu") and dist.group.WORLD is first
seen["group"] = refusal(first)
del first
mesh = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("dp", "tp"))
seen |= {"dp": refusal(mesh["dp"]), "tp": refusal(mesh["tp"]), "whole": refusal(mesh)}
seen["subgroup"] = refusal(dist.new_group([1]))
sockets = psutil.Process().net_connections()
seen["listening"] = sorted({s.laddr.ip for s in sockets if s.status == "LISTEN"})
dist.destroy_process_group()
init()
seen["total after joining again"] = total()
os.environ["RANK"] = "nonsense"
seen["detected"] = repr(World.detect())
print(json.dumps(seen))
"""


def test_two_ranks_join_on_loopback_and_know_their_places():
    for rank, (code, output) in enumerate(run_ranks(2, "-c", JOIN)):
        assert code == 0, output
        seen = json.loads(output)
        assert "2 dimensions" in (whole := seen.pop("whole"))
        assert "('dp', 'tp')" in whole
        assert seen.pop("subgroup").startswith(["Rank 0 is not a member", repr(World(0, 1))][rank])
        assert seen == {
            "device": "cpu",
            "total": 3,
            "interface": "lo",
            "same group": True,
            "group": repr(World(rank, 2)),
            "dp": repr(World(rank, 2)),
            "tp": repr(World(0, 1)),
            "listening": ["127.0.0.1"],
            "total after joining again": 3,
            "detected": repr(World(rank, 2)),
        }


ALONE = """
import atexit, os, psutil, torch.distributed as dist
from samerun.torch import init

atexit.register(lambda: print("at exit", dist.is_initialized()))
print(init(), dist.is_initialized(), psutil.Process().net_connections())
os.environ.update(RANK="0", WORLD_SIZE="1")
print(init(), dist.get_world_size())
"""


def test_only_a_launched_process_gets_a_group_and_it_ends_at_exit():
    assert run_python("-c", ALONE) == (0, "cpu False []\ncpu 1\nat exit False\n")


def test_the_users_own_group_is_adopted(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        own = dist.group.WORLD
        assert init() == torch.device("cpu")
        assert dist.group.WORLD is own
        assert World.detect() == World(0, 1)
    finally:
        dist.destroy_process_group()


CRASH = """
import os, signal, torch, torch.distributed as dist
from samerun.torch import init

init()
if dist.get_rank() == 0:
    dist.recv(torch.zeros(1), src=1)
    signal.pause()
if dist.get_rank() == 1:
    dist.send(torch.zeros(1), dst=0)
    pending = dist.all_reduce(torch.ones(9), async_op=True)
    raise KeyError("the user's bug")
dist.recv(torch.zeros(1), src=0)
"""


@pytest.mark.slow
def test_a_rank_exits_with_its_own_error_whether_its_peer_is_stuck_or_dead():
    with start_ranks(3, "-c", CRASH) as (stuck, failing, waiting):
        code, output = failing.wait(60)
        assert (code, "the user's bug" in output) == (1, True), output
        os.kill(stuck.pid, signal.SIGKILL)
        code, output = waiting.wait(60)
        assert (code, "RuntimeError" in output) == (1, True), output


def test_world_refuses_what_is_not_a_mesh():
    with pytest.raises(TypeError, match=r"mesh='dp' .* world\(mesh\['dp'\]\)"):
        world("dp")


IMPATIENT = """
import os, sys, time, torch, torch.distributed as dist
from samerun.torch import init
from samerun.torch._comm.communicator import Communicator
how = sys.argv[1]
if how == "adopted":
    dist.init_process_group("gloo")
    os.environ["SAMERUN_TIMEOUT_S"] = "1.5"
init(timeout_s=300 if how == "again" else None)
if how == "adopted":
    group = None
elif how == "variable":
    os.environ["SAMERUN_TIMEOUT_S"] = "1.5"
    group = Communicator.of_all_ranks(own_group=True).group_for(torch.device("cpu"))
else:
    group = init(timeout_s=1.5) and None
if dist.get_rank():
    time.sleep(100)
dist.all_reduce(torch.zeros(1), group=group)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["again", "variable", "adopted"])
def test_a_collective_gives_up_after_the_timeout_that_was_set(how):
    if how != "variable" and not hasattr(dist.ProcessGroup, "set_timeout"):
        pytest.skip("this torch cannot change a group's timeout")
    with start_ranks(2, "-c", IMPATIENT, how) as (first, _):
        code, output = first.wait()
    assert (code, "Timed out waiting 1500ms" in output) == (1, True), output


@pytest.mark.parametrize("is_variable", [False, True])
def test_the_timeout_holds_for_joining_and_for_the_group(monkeypatch, is_variable):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in (variables | ({"SAMERUN_TIMEOUT_S": 0.2} if is_variable else {})).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("samerun.torch._comm.init._timeout_s", None)
    with pytest.raises(TimeoutError, match=r"gave up after 0 s .* larger timeout_s"):
        init(timeout_s=None if is_variable else 0.2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setattr(dist, "init_process_group", spy := Mock(wraps=dist.init_process_group))
    init()
    try:
        assert spy.call_args.kwargs["timeout"].total_seconds() == 0.2
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("value", [0, -1, float("nan"), True, "2h"])
def test_a_timeout_that_is_no_duration_is_refused(monkeypatch, value):
    with pytest.raises(ValueError, match=r"timeout_s=.* is no duration"):
        init(timeout_s=value)
    monkeypatch.setenv("SAMERUN_TIMEOUT_S", str(value))
    with pytest.raises(ValueError, match=r"SAMERUN_TIMEOUT_S=.* is no duration"):
        init()
