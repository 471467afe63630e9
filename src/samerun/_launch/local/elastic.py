"""Runs a job as one node among several, which may come and go.

The job is a series of rounds, each with one attempt. The nodes that torch's rendezvous has admitted
run their ranks, pass on any reason to stop, and post their outcome. The first to see all outcomes
posts the restart policy's decision, so every node restarts, or exits, for the same reason.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import time
from pathlib import Path
from typing import cast

from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samerun import _heartbeat
from samerun._compat.torch.distributed import Store, TCPStore
from samerun._compat.torch.elastic import RendezvousNode
from samerun._launch.local.agent import POLL_S, Agent
from samerun._launch.local.link import host_store
from samerun._launch.local.rendezvous import JobOverError, Rendezvous
from samerun._launch.local.round import Hello, Round, RoundBrokenError
from samerun._launch.output import say
from samerun._launch.policy import AttemptOutcome, RestartCounts, RestartDecision, decide
from samerun._launch.supervise.attempt import Attempt
from samerun._network import Endpoint, interface_for
from samerun._run_folder.checkpoints import CheckpointDirectory


class ElasticNode:
    def __init__(self, agent: Agent, address: Endpoint, run_id: str, join_timeout_s: float) -> None:
        RendezvousNode.check()
        self._agent, self._job, self._control = agent, agent.job, agent.control
        self._rendezvous = Rendezvous(
            address, run_id, self._job.nodes, join_timeout_s, self._control
        )
        self._job_key = hashlib.sha256(os.fsencode(f"{address} {run_id}")).hexdigest()[:16]
        self._counts = RestartCounts()  # Each node keeps a copy, so that they outlive the store.
        self._ranks_store: TCPStore | None = None

    def run(self) -> int:
        """Take part in rounds until the job is over for this node, and return its exit code."""
        try:
            while True:
                try:
                    self._take_part(self._rendezvous.next_round())
                except RoundBrokenError:
                    pass
                except RendezvousConnectionError as error:
                    self._rendezvous.drop(error)
        except JobOverError as over:
            say(over.message)
            return over.exit_code
        finally:
            self._rendezvous.close(self._job.stop_timeout_s)

    def _take_part(self, round: Round) -> None:
        info = self._prepare(round)
        with self._agent.attempt(info, self._counts.failures) as attempt:
            first, last = attempt.ranks[0].number, attempt.ranks[-1].number
            ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
            world_size = self._agent.group.workers[0].world_size
            say(f"node {round.node} of {len(round.hosts)} runs {ranks} of {world_size}.")
            try:
                outcome = self._supervise(attempt, round)
            except RendezvousConnectionError:
                # The others will go on without these ranks, which must not write beside theirs.
                if not self._control.stop_signal:
                    attempt.abort(at_once=True)
                while not attempt.poll():
                    time.sleep(POLL_S)
                self._leave_if_asked(attempt)
                raise
        try:
            round.post_outcome(outcome)
        finally:
            self._leave_if_asked(attempt)
        exit_code, message, self._counts = self._await_decision(attempt, round)
        if exit_code is not None:
            self._rendezvous.end(exit_code, message)
        say(message)

    def _prepare(self, round: Round) -> RendezvousInfo:
        """Agree with the other nodes on the counts and the ranks' store, and set the variables."""
        own_host = round.hosts[round.node]
        # A new store each round, so that no rank can read a dead peer's address.
        self._ranks_store = host_store(Endpoint(own_host, 0)) if round.node == 0 else None
        port = self._ranks_store.port if self._ranks_store else 0
        hellos = round.exchange(Hello(self._counts, port, time.time_ns()))
        self._counts = max(hello.counts for hello in hellos)
        variables = self._agent.variables
        variables[_heartbeat.ATTEMPT_VARIABLE] = f"{self._job_key} {hellos[0].time_ns}"
        # Gloo would go by the host's name, which often resolves to loopback.
        is_chosen = self._job.variables.get("GLOO_SOCKET_IFNAME")
        if not is_chosen and (interface := interface_for(own_host, round.hosts)):
            variables["GLOO_SOCKET_IFNAME"] = interface
        address = RendezvousStoreInfo(round.hosts[0], hellos[0].store_port)
        return RendezvousInfo(cast(Store, round), round.node, len(round.hosts), address)

    def _supervise(self, attempt: Attempt, round: Round) -> AttemptOutcome:
        """Run this node's ranks to their end, in step with the other nodes."""
        others_wait = False
        while not attempt.poll(others_wait=others_wait):
            round.steer(attempt)
            others_wait = round.others_wait(attempt.is_kept_waiting())
            time.sleep(POLL_S)
        outcome = attempt.outcome()._replace(loss=round.loss, checkpoint=self._newest_checkpoint())
        if self._control.stop_signal:
            outcome = outcome._replace(resize=f"{round.name(round.node)} is leaving")
        if outcome.ending != "done":
            round.announce("abort" if outcome.ending == "failed" else "stop")
        return outcome

    def _leave_if_asked(self, attempt: Attempt) -> None:
        if not self._control.stop_signal:
            return
        outcome = attempt.outcome()
        has_failed = outcome.ending == "failed" and not outcome.is_consequence
        if has_failed and self._control.stop_signal != signal.SIGINT:
            why = "This node was stopping, so it is not restarted."
            raise JobOverError(1, outcome.last_words(why))
        raise JobOverError(self._control.stop_code)

    def _await_decision(self, attempt: Attempt, round: Round) -> RestartDecision:
        while (decision := round.posted_decision()) is None:
            self._leave_if_asked(attempt)
            if (outcomes := round.outcomes()) is None:
                time.sleep(POLL_S)
            else:
                round.post_decision(decide(outcomes, self._counts, self._job.max_restarts))
        return decision

    def _newest_checkpoint(self) -> int:
        steps = [-1]
        for folder in self._agent.heartbeats.run_folders:
            with contextlib.suppress(OSError):
                steps += CheckpointDirectory(Path(folder)).steps()
        return max(steps)
