import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from samerun._network import Endpoint
from samerun.torch._comm import handshake
from samerun.torch._comm.handshake import Registration, shake_hands

from harness import free_port, wait_until


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_S", 20.0)
    yield Endpoint("127.0.0.1", free_port())
    handshake.host_store.cache_clear()


def entry(rank, world_size, *, is_local=True, gpu=None):
    return Registration(rank, world_size, is_local, gpu)


def gather(address, entries):
    """Play one rank a thread. The result holds each one's future."""
    with ThreadPoolExecutor(len(entries)) as pool:
        return [pool.submit(shake_hands, address, me) for me in entries]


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
    agent = handshake.host_store(address)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    gather(address, [entry(0, 2), entry(1, 2)])[0].result().store.set("address", "stale")
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "TIMEOUT_S", 0.05)
        with pytest.raises(TimeoutError):
            shake_hands(address, entry(0, 2))
    keys = agent.num_keys()
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(shake_hands, address, entry(1, 2))
        wait_until(lambda: agent.num_keys() > keys, "rank 1 to register in the abandoned attempt")
        shake_hands(address, entry(0, 2)).store.set("fresh", "yes")
    assert early.result().store.get("fresh") == b"yes"
    assert not early.result().store.check(["address"])


def test_a_long_wait_says_what_it_is_for(address, monkeypatch, caplog):
    monkeypatch.setattr(handshake, "FIRST_NOTICE_S", 0.01)
    monkeypatch.setattr(handshake, "TIMEOUT_S", 0.1)
    with pytest.raises(TimeoutError, match=f"for rank 0 to listen on {address}"):
        shake_hands(address, entry(2, 4))
    monkeypatch.setattr(handshake, "TIMEOUT_S", 1.0)
    for future in gather(address, [entry(0, 4), entry(2, 4)]):
        with pytest.raises(TimeoutError, match="for ranks 1, 3 to join"):
            future.result()
    notices = caplog.text
    assert "Rank 2 of 4 has waited 0 s for rank 0 to listen" in notices
    assert "Rank 0 of 4 has waited" in notices


def test_a_taken_port_is_an_error_at_once(address):
    with socket.create_server((address.host, address.port)):
        start = time.monotonic()
        with pytest.raises(OSError, match=f"cannot listen on {address}.*MASTER_PORT"):
            shake_hands(address, entry(0, 2))
    assert time.monotonic() - start < 10
