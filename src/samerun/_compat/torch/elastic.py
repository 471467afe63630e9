"""Private names of torchelastic: its agent and its dynamic rendezvous."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from subprocess import Popen
from typing import TYPE_CHECKING, Any

from samerun._compat import TORCH

if TYPE_CHECKING:
    from torch.distributed.elastic.agent.server.api import WorkerGroup, WorkerSpec
    from torch.distributed.elastic.multiprocessing.api import LogsSpecs
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
        RendezvousBackend,
        RendezvousSettings,
    )

    from samerun._compat.torch.distributed import Store

_RENDEZVOUS = "samerun launch --rendezvous"
_NODE_LISTS = "participants", "wait_list", "redundancy_list"


class LocalAgent:
    """torch's `LocalElasticAgent`, whose subclasses can only override private methods."""

    def __init__(self, spec: WorkerSpec, logs: LogsSpecs) -> None:
        from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
        from torch.distributed.elastic.events.api import Event

        feature, ours = "samerun launch", self
        hooks = "_start_workers", "_construct_event"
        TORCH.require_of(LocalElasticAgent, feature, *hooks, "_initialize_workers", "_shutdown")

        class Hooked(LocalElasticAgent):
            def _start_workers(self, worker_group: WorkerGroup) -> dict[int, object]:
                with ours.while_starting():
                    pids: dict[int, object] = super()._start_workers(worker_group)
                context: Any = self._pcontext
                TORCH.require_of(context, feature, "subprocess_handlers", "error_files")
                processes = {local: h.proc for local, h in context.subprocess_handlers.items()}
                ours.on_start(processes, context.error_files)
                return pids

            def _construct_event(self, state: str, source: Any, *_: object, **__: object) -> Event:
                # Nothing reads torch's events, yet each makes a DNS query about this host.
                return Event(state, source)

        self._agent = Hooked(spec, logs)
        TORCH.require_of(self._agent, feature, "_pcontext", "_remaining_restarts")
        self.group = self._agent.get_worker_group()

    def while_starting(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which torch copies `os.environ` and starts the ranks."""
        return contextlib.nullcontext()

    def on_start(self, processes: dict[int, Popen[bytes]], error_files: dict[int, str]) -> None:
        """Take note of the ranks that have just been started, by local rank."""
        raise NotImplementedError

    def start_ranks(self) -> None:
        self._agent._initialize_workers(self.group)

    def end_ranks(self) -> None:
        self._agent._shutdown()

    @property
    def restarts_left(self) -> int:
        return self._agent._remaining_restarts

    @restarts_left.setter
    def restarts_left(self, count: int) -> None:
        self._agent._remaining_restarts = count


class _WouldBlockError(Exception):
    """Raised to leave torch's rendezvous loop when it would wait for the other nodes."""


class RendezvousNode:
    """One node in torch's dynamic rendezvous, without the blocking of torch's public handler."""

    def __init__(
        self,
        backend: RendezvousBackend,
        store: Store,
        settings: RendezvousSettings,
        host: str,
        *ids: int,
    ) -> None:
        """`ids` are two numbers that tell this node from others on its host."""
        from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic

        self._dynamic, self.node = dynamic, dynamic._NodeDesc(host, *ids)
        self._holder = dynamic._BackendRendezvousStateHolder(backend, settings, cache_duration=0)
        make: Any = dynamic.DynamicRendezvousHandler
        self._handler = make(self.node, settings, backend.name, store, self._holder)
        TORCH.require_of(self._handler, _RENDEZVOUS, "_op_executor.run", "_heartbeat_lock")
        TORCH.require_of(self.state, _RENDEZVOUS, "round", "last_heartbeats", *_NODE_LISTS)
        # Nothing reads torch's events, yet each walks the stack.
        self._handler._record = self._handler._op_executor._record = lambda *_, **__: None
        self.heartbeat_lock = self._handler._heartbeat_lock

    @staticmethod
    def check() -> None:
        actions = ["SYNC", "FINISH", "ADD_TO_WAIT_LIST"]
        actions += [f"REMOVE_FROM_{name.upper()}" for name in _NODE_LISTS]
        names = (
            "_NodeDesc",
            "_BackendRendezvousStateHolder.sync",
            "_RendezvousExitOp",
            "_RendezvousJoinOp",
            *(f"_Action.{action}" for action in actions),
            "DynamicRendezvousHandler._start_heartbeats",
            "DynamicRendezvousHandler._stop_heartbeats",
        )
        module = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
        TORCH.check(_RENDEZVOUS, *(f"{module}:{name}" for name in names))

    @property
    def state(self) -> Any:
        """The rendezvous state that all nodes share, as of the last `sync` or operation."""
        return self._holder.state

    def sync(self) -> None:
        self._holder.sync()

    def start_heartbeats(self) -> None:
        self._handler._start_heartbeats()

    def stop_heartbeats(self) -> None:
        self._handler._stop_heartbeats()

    def exit_round(self) -> None:
        self._try(self._dynamic._RendezvousExitOp())

    def try_to_join(self) -> bool:
        join, actions = self._dynamic._RendezvousJoinOp(), self._dynamic._Action

        def next_action(context: Any, deadline: float) -> object:
            # torch moves a spare node to the wait list in two writes. In between, the node is on no
            # list, so the store's host could think it gone and close. Adding it takes one write.
            action = join(context, deadline)
            is_moving_up = action == actions.REMOVE_FROM_REDUNDANCY_LIST
            return actions.ADD_TO_WAIT_LIST if is_moving_up else action

        return self._try(next_action)

    def withdraw(self) -> None:
        """Take this node off every list, without closing the job for the others."""

        def next_action(context: Any, _: float) -> object:
            for name in _NODE_LISTS:
                if self.node in getattr(context.state, name):
                    return self._dynamic._Action[f"REMOVE_FROM_{name.upper()}"]
            return self._dynamic._Action.FINISH

        self._try(next_action)

    def _try(self, operation: Callable[[Any, float], object]) -> bool:
        """Take an operation as far as it goes without waiting. Return whether it is finished."""

        def step(context: object, deadline: float) -> object:
            action = operation(context, deadline)
            if action == self._dynamic._Action.SYNC:
                raise _WouldBlockError
            return action

        try:
            self._handler._op_executor.run(step, float("inf"))
        except _WouldBlockError:
            return False
        return True
