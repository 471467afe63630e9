"""A rendezvous of one host with itself. torch's own would listen on every interface."""

from __future__ import annotations

import socket
import uuid

from torch._C._distributed_c10d import TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

_HOST = "127.0.0.1"


class LoopbackRendezvous(RendezvousHandler):
    """Gives each attempt a new TCPStore, so that no rank can read a dead peer's address."""

    def __init__(self) -> None:
        self._run_id = uuid.uuid4().hex
        self._store: TCPStore | None = None

    @property
    def use_agent_store(self) -> bool:
        return True  # Otherwise rank 0 would open a store of its own, on every interface.

    def next_rendezvous(self) -> RendezvousInfo:
        # The store takes over a bound socket: it cannot widen it, nor lose a race for the port.
        listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return RendezvousInfo(self._store, 0, 1, RendezvousStoreInfo(_HOST, port))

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
