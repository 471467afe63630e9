"""A host and a port, as in `--rendezvous node1:29400`."""

from __future__ import annotations

from typing import NamedTuple

from samerun._network import is_loopback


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
