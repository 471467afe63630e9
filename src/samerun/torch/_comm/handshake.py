"""Gather the ranks in a store before they form a process group.

`init_process_group` waits in silence, cannot be interrupted, and hangs if two processes claim one
rank. So each rank first signs a roll in torch's store, and rank 0 posts a verdict that all of them
read. Every attempt has a roll and a key space of its own, because an elastic agent's store outlives
a restart and still holds the addresses of dead ranks. The cost is a few round trips a rank.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import sys
import time
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError

from samerun import _heartbeat
from samerun._compat.torch import PrefixStore, Store, TCPStore
from samerun._network import is_loopback
from samerun.torch._comm.address import Address

TIMEOUT_S = 1800.0
FIRST_NOTICE_S = 15.0


class Entry(NamedTuple):
    """One rank's line in the roll."""

    rank: int
    world_size: int
    is_local: bool
    """This rank knows that it shares a host with the store."""
    gpu: str | None
    route: tuple[str, str] | None = None
    """This rank's address and the store's, unless it reaches the store over loopback."""


class Meeting(NamedTuple):
    store: Store
    on_one_host: bool
    route: tuple[str, str] | None = None
    """This host's address as other hosts know it, and the address of one of them."""


def meet(address: Address, me: Entry, timeout_s: float | None = None) -> Meeting:
    """Wait for all ranks. If they cannot form a group, every one of them raises the reason."""
    wait = _Wait(me, timeout_s or TIMEOUT_S)
    opened, route = _open_store(address, me, wait)
    opened.set_timeout(timedelta(seconds=wait.timeout_s))
    store, me = PrefixStore(f"samerun/{address.job}", opened), me._replace(route=route)
    attempt = _call_roll(store, me, wait) if me.rank == 0 else _answer_roll(store, me, wait)
    _heartbeat.wait_in(None)
    fault, on_one_host, theirs = json.loads(attempt.get("verdict"))
    if fault:
        # Rank 0 may host the store, which must stay up until the others have read the verdict.
        attempt.add("told", 1)
        deadline = time.monotonic() + 5
        with contextlib.suppress(DistError):
            while me.rank == 0 and attempt.add("told", 0) < attempt.add("signed", 0):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)
        raise ValueError(fault)
    if route is None and theirs:  # This is the store's host, so another's route, turned round.
        route = theirs[1], theirs[0]
    return Meeting(PrefixStore("group", attempt), on_one_host, route)


class _Wait:
    """Paces a polling loop, says now and then what it waits for, and gives up in the end."""

    def __init__(self, me: Entry, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._who = f"Rank {me.rank} of {me.world_size}"
        self._start = time.monotonic()
        self._next_notice_s = FIRST_NOTICE_S

    def pause(self, what: str) -> None:
        waited_s = time.monotonic() - self._start
        if waited_s > self.timeout_s:
            raise TimeoutError(
                f"{self._who} gave up after {waited_s:.0f} s of waiting for {what}. Check that "
                "every rank was started, with the same MASTER_ADDR and MASTER_PORT. To wait "
                "longer, pass init() a larger timeout_s."
            )
        if waited_s > 1:
            _heartbeat.wait_in("the roll call")
        if waited_s > self._next_notice_s:
            self._next_notice_s = 2 * waited_s
            notice = f"samerun: {self._who} has waited {waited_s:.0f} s for {what}."
            print(notice, file=sys.stderr, flush=True)
        time.sleep(min(0.005 + waited_s / 50, 0.5))


def _open_store(address: Address, me: Entry, wait: _Wait) -> tuple[Store, tuple[str, str] | None]:
    timeout = timedelta(seconds=wait.timeout_s)
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if me.rank == 0 and not agent_hosts:
        return _host_store(address), None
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
def _host_store(address: Address) -> Store:
    """Start the store, once: a rank that joins again must not find one that is about to close."""
    # Left to itself, the store listens on every interface, whatever its host name.
    listener = _listen(address)
    return TCPStore(
        listener.getsockname()[0] if address.is_loopback else "localhost",
        address.port,
        is_master=True,
        timeout=timedelta(seconds=TIMEOUT_S),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _listen(address: Address) -> socket.socket:
    try:
        if address.is_loopback:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            return socket.create_server((address.host, address.port), family=family)
        if socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", address.port), family=socket.AF_INET6, dualstack_ipv6=True
            )
        return socket.create_server(("", address.port))
    except OSError as error:
        raise OSError(
            error.errno,
            f"Rank 0 cannot listen on {address}: {os.strerror(error.errno or 0)}. "
            "Set MASTER_PORT to a free port, and check that only one process has rank 0.",
        ) from None


def _call_roll(store: Store, me: Entry, wait: _Wait) -> Store:
    attempt = PrefixStore(str(store.add("attempt", 1)), store)
    _sign(attempt, me)
    roll: list[Entry] = []
    while True:
        keys = [f"entry/{line + 1}" for line in range(len(roll), attempt.add("signed", 0))]
        if keys:
            roll += [Entry(*json.loads(entry)) for entry in attempt.multi_get(keys)]
        if len(roll) >= me.world_size or any(entry.world_size != me.world_size for entry in roll):
            route = next((entry.route for entry in roll if entry.route), None)
            verdict = fault(roll), all(entry.is_local for entry in roll), route
            attempt.set("verdict", json.dumps(verdict))
            return attempt
        absent = sorted(set(range(me.world_size)) - {entry.rank for entry in roll})
        what = f"{_name_ranks(absent)} to join"
        attempt.set("absent", what)
        wait.pause(what)


def _answer_roll(store: Store, me: Entry, wait: _Wait) -> Store:
    signed = 0
    try:
        while True:
            number = store.add("attempt", 0)
            attempt = PrefixStore(str(number), store)
            # A roll that closed before this rank signed belongs to an earlier attempt.
            if attempt.check(["verdict"]):
                if signed == number:
                    return attempt
            elif signed != number:
                _sign(attempt, me)
                signed = number
            is_open = signed == number and attempt.check(["absent"])
            wait.pause(attempt.get("absent").decode() if is_open else "rank 0 to join")
    except DistError as error:
        raise ConnectionError(
            f"Rank {me.rank} lost the store while the ranks were joining. "
            "Rank 0 or its launcher has ended: its output says why."
        ) from error


def _sign(attempt: Store, me: Entry) -> None:
    attempt.set(f"entry/{attempt.add('signed', 1)}", json.dumps(me))


def fault(roll: list[Entry]) -> str | None:
    """Say why these ranks cannot form a group, if they cannot."""
    first = roll[0]
    ranks: set[int] = set()
    gpus: dict[str, int] = {}
    for entry in roll:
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
        if entry.gpu and (owner := gpus.setdefault(entry.gpu, entry.rank)) != entry.rank:
            return (
                f"Ranks {owner} and {entry.rank} would share one GPU ({entry.gpu}). Start at most "
                "one rank per GPU and set LOCAL_RANK, or set CUDA_VISIBLE_DEVICES='' to train on "
                "the CPU."
            )
    return None


def _name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16:,} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
