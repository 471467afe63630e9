import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from samerun._world import Placement, World, placement
from samerun.torch._comm import handshake
from samerun.torch._comm import init as _group
from samerun.torch._comm.address import Address, store_address
from samerun.torch._comm.handshake import Entry, meet
from samerun.torch._comm.init import gpu_index, init, world

from harness import free_port, run_python, run_ranks, start_ranks, wait_until

JOIN = """
import json, os, psutil, torch, torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from samerun._world import World
from samerun.torch._comm.init import init, world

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
from samerun.torch._comm.init import init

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
from samerun.torch._comm.init import init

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


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_S", 20.0)
    yield Address("127.0.0.1", free_port())
    handshake._host_store.cache_clear()


def entry(rank, world_size, *, is_local=True, gpu=None):
    return Entry(rank, world_size, is_local, gpu)


def gather(address, entries):
    """Play one rank a thread. The result holds each one's future."""
    with ThreadPoolExecutor(len(entries)) as pool:
        return [pool.submit(meet, address, me) for me in entries]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([entry(0, 3), entry(1, 3), entry(1, 3)], "both claim rank 1"),
        ([entry(0, 3), entry(1, 2)], "Rank 0 expects 3 ranks, but rank 1 expects 2"),
        ([entry(0, 2, gpu="A"), entry(1, 2, gpu="A")], "Ranks 0 and 1 would share one GPU"),
    ],
)
def test_ranks_that_cannot_form_a_group_are_all_told_why(address, entries, message):
    for future in gather(address, entries):
        with pytest.raises(ValueError, match=message):
            future.result()


@pytest.mark.parametrize("is_local", [True, False])
def test_one_remote_rank_keeps_all_of_them_off_loopback(address, is_local):
    futures = gather(address, [entry(0, 2, gpu="A"), entry(1, 2, is_local=is_local, gpu="B")])
    assert [future.result().on_one_host for future in futures] == [is_local, is_local]


def test_a_restart_on_the_agents_store_sees_nothing_of_earlier_attempts(address, monkeypatch):
    agent = handshake._host_store(address)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    gather(address, [entry(0, 2), entry(1, 2)])[0].result().store.set("address", "stale")
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "TIMEOUT_S", 0.05)
        with pytest.raises(TimeoutError):
            meet(address, entry(0, 2))
    keys = agent.num_keys()
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(meet, address, entry(1, 2))
        wait_until(lambda: agent.num_keys() > keys, "rank 1 to sign the abandoned roll")
        meet(address, entry(0, 2)).store.set("fresh", "yes")
    assert early.result().store.get("fresh") == b"yes"
    assert not early.result().store.check(["address"])


def test_a_long_wait_says_what_it_is_for(address, monkeypatch, capsys):
    monkeypatch.setattr(handshake, "FIRST_NOTICE_S", 0.01)
    monkeypatch.setattr(handshake, "TIMEOUT_S", 0.1)
    with pytest.raises(TimeoutError, match=f"for rank 0 to listen on {address}"):
        meet(address, entry(2, 4))
    monkeypatch.setattr(handshake, "TIMEOUT_S", 1.0)
    for future in gather(address, [entry(0, 4), entry(2, 4)]):
        with pytest.raises(TimeoutError, match="for ranks 1, 3 to join"):
            future.result()
    notices = capsys.readouterr().err
    assert "Rank 2 of 4 has waited 0 s for rank 0 to listen" in notices
    assert "Rank 0 of 4 has waited" in notices


def test_a_taken_port_is_an_error_at_once(address):
    with socket.create_server((address.host, address.port)):
        start = time.monotonic()
        with pytest.raises(OSError, match=f"cannot listen on {address}.*MASTER_PORT"):
            meet(address, entry(0, 2))
    assert time.monotonic() - start < 10


SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2"
MPIRUN = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=99"


def address_for(variables):
    with pytest.MonkeyPatch.context() as patch:
        for assignment in variables.split():
            patch.setenv(*assignment.split("="))
        return store_address(placement())


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", "127.0.0.1"),
        (f"{SRUN} SLURM_STEP_NODELIST=127.0.0.[2-3]", "127.0.0.2"),
        (f"{SRUN} MASTER_ADDR=head", "head"),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2", "127.0.0.1"),
        ('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2', "algo-1"),
    ],
)
def test_an_address_is_worked_out_where_that_is_sound(variables, host):
    assert address_for(variables).host == host
    assert address_for(f"{variables} MASTER_PORT=1234")[:2] == (host, 1234)


def test_the_ranks_of_a_step_share_a_port_and_other_steps_get_others():
    step = f"{SRUN} SLURM_STEP_NUM_NODES=1"
    assert address_for(step) == address_for(f"{step} SLURM_PROCID=1")
    others = ["", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8"]
    assert len({address_for(f"{step} {other}").port for other in others}) == 3


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0 WORLD_SIZE=2", "Set MASTER_ADDR .* and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", "Set MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=70000", "MASTER_PORT='70000'"),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=1", "Open MPI.* Set MASTER_ADDR"),
        (f"{SRUN} SLURM_STEP_NODELIST=127.0.0.[2-3] SLURM_NODEID=1", "Set MASTER_ADDR"),
    ],
)
def test_an_address_that_cannot_be_known_names_the_variables_to_set(variables, message):
    with pytest.raises(ValueError, match=message):
        address_for(variables)


@pytest.mark.parametrize(("visible", "index"), [(4, 2), (8, 2), (1, 0)])
def test_a_rank_takes_the_gpu_of_its_local_rank_or_the_only_one_it_sees(visible, index):
    assert gpu_index(Placement("Slurm", World(6, 8), 2, 4), visible) == index


@pytest.mark.parametrize(
    ("local_rank", "local_size", "message"),
    [
        (0, 4, "4 ranks or more, but they see only 2 GPUs"),
        (2, None, "3 ranks or more, but they see only 2 GPUs"),
        (None, None, "Set LOCAL_RANK"),
    ],
)
def test_a_rank_without_a_gpu_of_its_own_is_refused(local_rank, local_size, message):
    with pytest.raises(ValueError, match=message):
        gpu_index(Placement("RANK", World(0, 8), local_rank, local_size), 2)


IMPATIENT = """
import os, sys, time, torch, torch.distributed as dist
from samerun.torch._comm.init import group_timeout, init
how = sys.argv[1]
if how == "adopted":
    dist.init_process_group("gloo")
    os.environ["SAMERUN_TIMEOUT_S"] = "1.5"
init(timeout_s=300 if how == "again" else None)
if how == "adopted":
    group = None
elif how == "variable":
    os.environ["SAMERUN_TIMEOUT_S"] = "1.5"
    group = dist.new_group(backend="gloo", timeout=group_timeout())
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
    monkeypatch.setattr(_group, "_timeout_s", None)
    with pytest.raises(TimeoutError, match=r"gave up after 0 s .* larger timeout_s"):
        init(timeout_s=None if is_variable else 0.2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    init()
    try:
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert backend.options._timeout.total_seconds() == 0.2
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("value", [0, -1, float("nan"), True, "2h"])
def test_a_timeout_that_is_no_duration_is_refused(monkeypatch, value):
    with pytest.raises(ValueError, match=r"timeout_s=.* is no duration"):
        init(timeout_s=value)
    monkeypatch.setenv("SAMERUN_TIMEOUT_S", str(value))
    with pytest.raises(ValueError, match=r"SAMERUN_TIMEOUT_S=.* is no duration"):
        init()


def test_gpus_that_slurm_hides_from_their_peers_get_a_warning(monkeypatch):
    second = Placement("Slurm", World(1, 2), local_rank=1)
    _group._warn_of_hidden_peers(second, visible=1)
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "cpu=4,gres/gpu=1")
    _group._warn_of_hidden_peers(second, visible=2)
    with pytest.warns(UserWarning, match="--gpu-bind=none"):
        _group._warn_of_hidden_peers(second, visible=1)
