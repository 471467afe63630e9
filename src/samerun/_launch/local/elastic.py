"""Runs a job as one node among several, which may come and go.

The job is a series of rounds, each with one attempt. The nodes that torch's rendezvous has admitted
run their ranks, tell each other of any reason to stop, and post their outcomes to the store. The
first node to see all outcomes posts the restart decision, so all restart or exit for one reason.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast

from torch.distributed.elastic import rendezvous

from samerun import _heartbeat
from samerun._compat.torch.distributed import Store, TCPStore
from samerun._compat.torch.elastic import RendezvousNode
from samerun._launch.job import POLL_S, say
from samerun._launch.local.agent import Agent
from samerun._launch.local.rendezvous import (
    CLOSING_KEY,
    JobOverError,
    Membership,
    Rendezvous,
    host_store,
)
from samerun._launch.policy import AttemptOutcome, RestartCounts, RestartDecision, decide
from samerun._launch.supervise.attempt import Attempt
from samerun._network import Endpoint, interface_for
from samerun._run_folder.checkpoints import CheckpointDirectory


class _RoundBrokenError(Exception):
    """A node went away before the round's ranks had started."""


class _Round:
    """One round's keys in the store. torch's agent assigns ranks with its get and set."""

    def __init__(self, membership: Membership) -> None:
        self.node, self.hosts = membership.index, membership.hosts
        self.nodes = range(len(self.hosts))
        self._link, self._membership = membership.link, membership
        self._prefix = f"{membership.prefix}/{membership.round}/"
        self._announced: set[str] = set()

    def set(self, key: str, value: str | bytes) -> None:
        self._link.set(self._prefix + key, value)

    def multi_set(self, keys: Sequence[str], values: Sequence[str]) -> None:
        self._link.multi_set([self._prefix + key for key in keys], values)

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        while not self._has(*keys):
            gone, _ = self._membership.changes()
            if gone:
                raise _RoundBrokenError
            time.sleep(POLL_S / 5)
        return list(self._link.multi_get([self._prefix + key for key in keys]))

    def name(self, node: int) -> str:
        return f"node {node} ({self.hosts[node]})"

    def announce(self, flag: Literal["abort", "stop"]) -> None:
        """Tell all nodes to end their ranks: "abort" after a failure, "stop" with time to save."""
        if flag not in self._announced:
            self._announced.add(flag)
            self.set(flag, "1")

    def supervise(self, attempt: Attempt) -> str:
        """Watch this node's ranks until they end. Return a message naming any lost node, or ""."""
        loss, waits, earlier_waits = "", 0, 0
        while not attempt.poll(others_wait=waits > earlier_waits):
            if attempt.first_failure():
                self.announce("abort")
            elif attempt.is_stopping:
                self.announce("stop")
            gone, has_newcomer = self._membership.changes()
            if lost := self._without_outcome(gone):
                loss = loss or f"{self.name(lost[0])} was lost"
                self.announce("abort")
                attempt.abort(at_once=True)
            elif self._has("abort"):
                attempt.abort(at_once=False)
            elif self._has("stop"):
                attempt.stop()
            elif self._link.check([CLOSING_KEY]):
                attempt.stop_for_resize("the store's host is leaving")
            elif has_newcomer and len(self._without_outcome(self.nodes)) == len(self.nodes):
                attempt.stop_for_resize("a node has joined")
            # This counter rises while a rank on any node waits for its peers. A flag would stick.
            earlier_waits = waits
            waits = self._link.add(self._prefix + "complaints", int(attempt.is_kept_waiting()))
            time.sleep(POLL_S)
        return loss

    def decision(self, counts: RestartCounts, max_restarts: int) -> RestartDecision | None:
        """Return what follows the round, once each node has posted its outcome or is lost."""
        if not self._has("verdict"):
            gone, _ = self._membership.changes()
            lost = self._without_outcome(gone)
            keys = [f"report/{node}" for node in self.nodes if node not in lost]
            if not self._has(*keys):
                return None
            outcomes = [AttemptOutcome(*json.loads(each)) for each in self.multi_get(keys)]
            outcomes += [AttemptOutcome("stopped", loss=f"{self.name(n)} was lost") for n in lost]
            ours = json.dumps(decide(outcomes, counts, max_restarts))
            self._link.compare_set(self._prefix + "verdict", "", ours)  # The first writer wins.
        exit_code, message, new_counts = json.loads(self.get("verdict"))
        return RestartDecision(exit_code, message, RestartCounts(*new_counts))

    def _without_outcome(self, nodes: Sequence[int]) -> list[int]:
        return [node for node in nodes if not self._has(f"report/{node}")]

    def _has(self, *keys: str) -> bool:
        return bool(self._link.check([self._prefix + key for key in keys]))


class ElasticNode:
    def __init__(self, agent: Agent, at: Endpoint, run_id: str, join_timeout_s: float) -> None:
        RendezvousNode.check()
        self._agent, self._job, self._control = agent, agent.job, agent.control
        self._rendezvous = Rendezvous(at, run_id, agent.job.nodes, join_timeout_s, agent.control)
        self._job_key = hashlib.sha256(os.fsencode(f"{at} {run_id}")).hexdigest()[:16]
        self._counts = RestartCounts()  # Kept on each node, to survive the loss of the store.
        self._ranks_store: TCPStore | None = None

    def run(self) -> int:
        """Take part in rounds until the job is over for this node, and return its exit code."""
        try:
            while True:
                try:
                    self._take_part(_Round(self._rendezvous.next_round()))
                except _RoundBrokenError:
                    pass
                except rendezvous.RendezvousConnectionError as error:
                    self._rendezvous.drop(error)
        except JobOverError as over:
            say(over.message)
            return over.exit_code
        finally:
            self._rendezvous.close(self._job.stop_timeout_s)

    def _take_part(self, round: _Round) -> None:
        info = self._prepare(round)
        with self._agent.attempt(info, self._counts.failures) as attempt:
            first, last = attempt.ranks[0].number, attempt.ranks[-1].number
            ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
            world_size = self._agent.group.workers[0].world_size
            say(f"node {round.node} of {len(round.nodes)} runs {ranks} of {world_size}.")
            try:
                self._post_outcome(round, attempt, round.supervise(attempt))
            except rendezvous.RendezvousConnectionError:
                # The other nodes will restart, and these ranks must not write to the same run.
                if not self._control.stop_signal:
                    attempt.abort(at_once=True)
                while not attempt.poll():
                    time.sleep(POLL_S)
                self._leave_if_asked(attempt)
                raise
        self._leave_if_asked(attempt)
        while (decision := round.decision(self._counts, self._job.max_restarts)) is None:
            self._leave_if_asked(attempt)
            time.sleep(POLL_S)
        exit_code, message, self._counts = decision
        if exit_code is not None:
            self._rendezvous.end(exit_code, message)
        say(message)

    def _prepare(self, round: _Round) -> rendezvous.RendezvousInfo:
        """Agree with the other nodes on restart counts and the ranks' store, and set variables."""
        own_host = round.hosts[round.node]
        # A new store each round, so that no rank can read a dead peer's address.
        self._ranks_store = host_store(Endpoint(own_host, 0)) if round.node == 0 else None
        port = self._ranks_store.port if self._ranks_store else 0
        round.set(f"hello/{round.node}", json.dumps([self._counts, port, time.time_ns()]))
        hellos = [json.loads(each) for each in round.multi_get([f"hello/{n}" for n in round.nodes])]
        self._counts = max(RestartCounts(*counts) for counts, _, _ in hellos)
        _, port, started_at = hellos[0]
        variables = self._agent.variables
        variables[_heartbeat.ATTEMPT_VARIABLE] = f"{self._job_key} {started_at}"
        # Gloo would go by the host's name, which often resolves to loopback.
        is_chosen = self._job.variables.get("GLOO_SOCKET_IFNAME")
        if not is_chosen and (interface := interface_for(own_host, round.hosts)):
            variables["GLOO_SOCKET_IFNAME"] = interface
        address = rendezvous.RendezvousStoreInfo(round.hosts[0], port)
        return rendezvous.RendezvousInfo(cast(Store, round), round.node, len(round.nodes), address)

    def _post_outcome(self, round: _Round, attempt: Attempt, loss: str) -> None:
        saved = [-1]
        for folder in filter(None, self._agent.run_folders):
            with contextlib.suppress(OSError):
                saved += CheckpointDirectory(Path(folder)).steps()
        outcome = attempt.outcome()._replace(loss=loss, checkpoint=max(saved))
        if self._control.stop_signal:
            outcome = outcome._replace(resize=f"{round.name(round.node)} is leaving")
        if outcome.ending != "done":
            round.announce("abort" if outcome.ending == "failed" else "stop")
        round.set(f"report/{round.node}", json.dumps(outcome))

    def _leave_if_asked(self, attempt: Attempt) -> None:
        if not self._control.stop_signal:
            return
        outcome = attempt.outcome()
        has_failed = outcome.ending == "failed" and not outcome.is_consequence
        if has_failed and self._control.stop_signal != signal.SIGINT:
            why = "This node was stopping, so it is not restarted."
            raise JobOverError(1, outcome.last_words(why))
        raise JobOverError(self._control.stop_code)
