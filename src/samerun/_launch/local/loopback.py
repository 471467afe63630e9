"""A rendezvous of one host with itself. torch's own would listen on every interface."""

from __future__ import annotations

import urllib.parse
import uuid

from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samerun._compat.torch import TCPStore
from samerun._launch.local.link import Endpoint, host_store

_HOST = "127.0.0.1"


class LoopbackRendezvous(RendezvousHandler):
    """Gives each attempt a new TCPStore, so that no rank can read a dead peer's address."""

    def __init__(self, run_id: str | None = None) -> None:
        # The agent names a folder after it.
        self._run_id = urllib.parse.quote(run_id or uuid.uuid4().hex, "", errors="replace")[:200]
        self._store: TCPStore | None = None

    @property
    def use_agent_store(self) -> bool:
        return True  # Otherwise rank 0 would open a store of its own, on every interface.

    def next_rendezvous(self) -> RendezvousInfo:
        self._store = host_store(Endpoint(_HOST, 0))
        return RendezvousInfo(self._store, 0, 1, RendezvousStoreInfo(_HOST, self._store.port))

    def get_backend(self) -> str:
        return "static"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return self._store is None

    def set_closed(self) -> None:
        self._store = None

    def shutdown(self) -> bool:
        self.set_closed()
        return True
