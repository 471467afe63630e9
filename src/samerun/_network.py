"""Addresses, and which interface reaches the other hosts, on Linux with IPv4. Nothing is sent.

Gloo must be told the interface: by itself it listens on the address of its host's name, which many
hosts resolve to loopback.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_SIOCGIFADDR = 0x8915  # The ioctl that gives an interface's IPv4 address.
PORTS = range(20000, 29000)
"""For a job's store: below the ports of outgoing connections, and torch's default of 29500."""


def port_of(job: str) -> int:
    return PORTS[zlib.crc32(job.encode()) % len(PORTS)]


class Endpoint(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> Endpoint:
        host, _, port = text.rpartition(":")
        if not (host.strip("[]") and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f"pass a host and a port, like node1:29400, not {text!r}")
        return Endpoint(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        """Whether it is written as one. Many hosts resolve their own name to loopback."""
        return self.host == "localhost" or is_loopback(self.host)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(address: str) -> bool:
    """Say whether `address` is a numeric loopback address. A name is not resolved."""
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def host_identity() -> tuple[str, int]:
    """Return a value that processes share if they meet on loopback, which containers do not."""
    namespace = 0
    with contextlib.suppress(OSError):  # Only Linux has network namespaces.
        namespace = os.stat("/proc/self/ns/net").st_ino
    return socket.gethostname(), namespace


def resolve(name: str) -> str | None:
    """Return a name's first address."""
    try:
        return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return None


def has_reachable_name() -> bool:
    """Say whether this host's name stands for one of its addresses other than loopback."""
    address = resolve(socket.gethostname())
    if address is None or is_loopback(address):
        return False
    with contextlib.suppress(OSError):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family) as probe:
            probe.bind((address, 0))
        return True
    return False


def interface_for(own_host: str, hosts: Iterable[str]) -> str | None:
    """Return the interface that has the address `own_host`, or else one that reaches `hosts`."""
    interfaces = _interfaces()
    if own_host in interfaces:
        return interfaces[own_host]
    for host in sorted(set(hosts) - {own_host}):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # This picks a route and sends nothing.
            return interfaces.get(probe.getsockname()[0])
    return None


def main_interface() -> str | None:
    """Return the interface of the default route, or else the only one besides loopback."""
    with contextlib.suppress(OSError):
        routes = Path("/proc/net/route").read_text().splitlines()
        for name, destination, *_ in map(str.split, routes):
            if destination == "00000000":
                return name
    names = [name for address, name in _interfaces().items() if not is_loopback(address)]
    return names[0] if len(names) == 1 else None


def _interfaces() -> dict[str, str]:
    """Return the interfaces' names by their addresses."""
    found = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                found[socket.inet_ntoa(answer[20:24])] = name
    return found
