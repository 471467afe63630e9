"""The handshake: the ranks register in a store before they form a process group.

`init_process_group` waits in silence, cannot be interrupted, and hangs if two processes claim one
rank. So each rank first registers in torch's store, and rank 0 posts an outcome that all of them
read. Every attempt has a key space of its own, because an elastic agent's store outlives a restart
and still holds the addresses of dead ranks. The cost is a few round trips a rank.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import time
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError

from samerun import _heartbeat
from samerun._compat.torch.distributed import PrefixStore, Store, TCPStore
from samerun._network import Endpoint, is_loopback
from samerun._notices import Wait

TIMEOUT_S = 1800.0
FIRST_NOTICE_S = 15.0


class Registration(NamedTuple):
    """What one rank tells rank 0."""

    rank: int
    world_size: int
    is_local: bool
    """Whether this rank is known to be on the store's host."""
    gpu: str | None
    route: tuple[str, str] | None = None
    """This rank's IP address and the store's IP address. None if they connect over loopback."""


class Handshake(NamedTuple):
    store: Store
    """An empty key space, for `init_process_group`."""
    on_one_host: bool
    route: tuple[str, str] | None = None
    """The IP address at which other hosts reach this host, and the IP address of one such host."""


def shake_hands(
    address: Endpoint, me: Registration, timeout_s: float | None = None, job: str = ""
) -> Handshake:
    """Wait for all ranks. If they cannot form a group, every one of them raises the reason."""
    wait = _JoinWait(me, timeout_s or TIMEOUT_S)
    opened, route = _open_store(address, me, wait)
    opened.set_timeout(timedelta(seconds=wait.timeout_s))
    store, me = PrefixStore(f"samerun/{job}", opened), me._replace(route=route)
    attempt = _lead(store, me, wait) if me.rank == 0 else _follow(store, me, wait)
    _heartbeat.wait_in(None)
    conflict, on_one_host, remote_route = json.loads(attempt.get("outcome"))
    if conflict:
        attempt.add("informed", 1)
        # The store may exit with rank 0, so rank 0 gives the others time to read the outcome.
        deadline = time.monotonic() + 5
        with contextlib.suppress(DistError):
            while me.rank == 0 and time.monotonic() < deadline:
                if attempt.add("informed", 0) >= attempt.add("registered", 0):
                    break
                time.sleep(0.02)
        raise ValueError(conflict)
    if route is None and remote_route:  # This is the store's host: reverse another host's route.
        route = remote_route[1], remote_route[0]
    return Handshake(PrefixStore("group", attempt), on_one_host, route)


class _JoinWait(Wait):
    """A wait for other ranks that shows in the heartbeat, and raises after `timeout_s`."""

    def __init__(self, me: Registration, timeout_s: float) -> None:
        super().__init__(FIRST_NOTICE_S)
        self.timeout_s = timeout_s
        self._who = f"Rank {me.rank} of {me.world_size}"

    def pause(self, what: str) -> None:
        if self.elapsed_s > self.timeout_s:
            raise TimeoutError(
                f"{self._who} gave up after {self.elapsed_s:.0f} s of waiting for {what}. Check "
                "that every rank was started, with the same MASTER_ADDR and MASTER_PORT. To wait "
                "longer, pass init() a larger timeout_s."
            )
        if self.elapsed_s > 1:
            _heartbeat.wait_in("the handshake")
        self.remind(self._who, what)
        time.sleep(min(0.005 + self.elapsed_s / 50, 0.5))  # Back off: all ranks poll one store.


def _open_store(
    address: Endpoint, me: Registration, wait: _JoinWait
) -> tuple[Store, tuple[str, str] | None]:
    """Host the store or connect to it. Return it with this rank's `Registration.route`."""
    timeout = timedelta(seconds=wait.timeout_s)
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if me.rank == 0 and not agent_hosts:
        return host_store(address), None
    while True:
        try:
            with socket.create_connection((address.host, address.port), timeout=5) as probe:
                own, host = probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            owner = "the launcher" if agent_hosts else "rank 0"
            wait.pause(f"{owner} to listen on {address} ({error.strerror or error})")
        else:
            store = TCPStore(host, address.port, timeout=timeout, wait_for_workers=False)
            return store, None if is_loopback(host) else (own, host)


@functools.cache
def host_store(address: Endpoint) -> Store:
    """Start the store. Cached, so a rank that joins again never meets a store that is closing."""
    # Open the socket here: TCPStore would listen on every interface, whatever its host name.
    host = address.host if address.is_loopback else ""
    is_dual = not address.is_loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, address.port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Rank 0 cannot listen on {address}: {os.strerror(error.errno or 0)}. "
            "Set MASTER_PORT to a free port, and check that only one process has rank 0.",
        ) from None
    return TCPStore(
        listener.getsockname()[0] if address.is_loopback else "localhost",
        address.port,
        is_master=True,
        timeout=timedelta(seconds=TIMEOUT_S),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _lead(store: Store, me: Registration, wait: _JoinWait) -> Store:
    """On rank 0: begin an attempt, wait for the registrations, and post the outcome."""
    attempt = PrefixStore(str(store.add("attempt", 1)), store)
    _register(attempt, me)
    seen: list[Registration] = []
    while True:
        keys = [f"registration/{n + 1}" for n in range(len(seen), attempt.add("registered", 0))]
        if keys:
            seen += [Registration(*json.loads(text)) for text in attempt.multi_get(keys)]
        if len(seen) >= me.world_size or any(each.world_size != me.world_size for each in seen):
            route = next((each.route for each in seen if each.route), None)
            outcome = _conflict(seen), all(each.is_local for each in seen), route
            attempt.set("outcome", json.dumps(outcome))
            return attempt
        absent = sorted(set(range(me.world_size)) - {each.rank for each in seen})
        noun = "ranks" if len(absent) > 1 else "rank"
        more = f" and {len(absent) - 16:,} more" if len(absent) > 16 else ""
        what = f"{noun} {', '.join(map(str, absent[:16]))}{more} to join"
        attempt.set("absent", what)
        wait.pause(what)


def _follow(store: Store, me: Registration, wait: _JoinWait) -> Store:
    """On the other ranks: register in the newest attempt, and wait for its outcome."""
    registered_in = 0
    try:
        while True:
            number = store.add("attempt", 0)
            attempt = PrefixStore(str(number), store)
            # An outcome that was posted before this rank registered is an earlier attempt's.
            if attempt.check(["outcome"]):
                if registered_in == number:
                    return attempt
            elif registered_in != number:
                _register(attempt, me)
                registered_in = number
            is_open = registered_in == number and attempt.check(["absent"])
            wait.pause(attempt.get("absent").decode() if is_open else "rank 0 to join")
    except DistError as error:
        raise ConnectionError(
            f"Rank {me.rank} lost the store while the ranks were joining. "
            "Rank 0 or its launcher has ended: its output says why."
        ) from error


def _register(attempt: Store, me: Registration) -> None:
    attempt.set(f"registration/{attempt.add('registered', 1)}", json.dumps(me))


def _conflict(registrations: list[Registration]) -> str | None:
    """Return why these ranks cannot form a group, or None if they can."""
    first = registrations[0]
    ranks: set[int] = set()
    gpus: dict[str, int] = {}
    for entry in registrations:
        if entry.world_size != first.world_size:
            return (
                f"Rank {first.rank} expects {first.world_size} ranks, but rank {entry.rank} "
                f"expects {entry.world_size}. Give every rank the same WORLD_SIZE, and every job "
                "its own MASTER_PORT."
            )
        if entry.rank in ranks:
            return (
                f"Two processes both claim rank {entry.rank} of {entry.world_size}. "
                "Give every process its own RANK, and every job its own MASTER_PORT."
            )
        ranks.add(entry.rank)
        if entry.gpu and gpus.setdefault(entry.gpu, entry.rank) != entry.rank:
            return (
                f"Ranks {gpus[entry.gpu]} and {entry.rank} would share one GPU ({entry.gpu}). "
                "Start at most one rank per GPU and set LOCAL_RANK, or set "
                "CUDA_VISIBLE_DEVICES='' to train on the CPU."
            )
    return None
