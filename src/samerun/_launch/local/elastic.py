"""The agent of one node among several, which may come and go.

The job is a series of rounds. In each, the nodes that torch's rendezvous has seated run their
ranks, pass on any reason to stop, and post a report. The first to see all reports posts the
verdict, so every node restarts, or exits, for the same reason.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import time
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samerun import _heartbeat
from samerun._compat.torch import Rendezvous, TCPStore
from samerun._launch.job import Job
from samerun._launch.local.agent import Agent
from samerun._launch.local.link import Endpoint, host_store, interface_for
from samerun._launch.local.loopback import LoopbackRendezvous
from samerun._launch.local.membership import POLL_S
from samerun._launch.local.rendezvous import Meeting, OverError, Round, RoundBrokenError
from samerun._launch.policy import Report, Tally, Verdict, decide
from samerun._launch.supervise.attempt import say


class _Hello(NamedTuple):
    tally: Tally
    store_port: int
    time_ns: int


class _Seated(LoopbackRendezvous):
    """Hands torch's agent the round that this node has joined."""

    info: RendezvousInfo

    def next_rendezvous(self) -> RendezvousInfo:
        return self.info


class ElasticAgent(Agent):
    def __init__(
        self, job: Job, at: Endpoint, run_id: str, join_timeout_s: float, scratch_folder: str
    ) -> None:
        Rendezvous.check()
        self._seated = _Seated(run_id)
        super().__init__(job, self._seated, scratch_folder)
        self._meeting = Meeting(at, run_id, job.nodes, join_timeout_s, lambda: self.request)
        self._key = hashlib.sha256(os.fsencode(f"{at} {run_id}")).hexdigest()[:16]
        self._tally = Tally()
        self._ranks_store: TCPStore | None = None
        self._picks_interface = not os.environ.get("GLOO_SOCKET_IFNAME")

    def run(self) -> None:
        try:
            while True:
                try:
                    self._take_part(self._meeting.next_round())
                except RoundBrokenError:
                    pass
                except RendezvousConnectionError as error:
                    self._meeting.drop(error)
        except OverError as over:
            self.exit_code = over.exit_code
            if over.message:
                say(over.message)
        finally:
            self.end_ranks()
            self._meeting.close(self._job.stop_timeout_s)

    def _take_part(self, round: Round) -> None:
        self._begin(round)
        try:
            report = self._supervise(round)
        except RendezvousConnectionError:
            # The others will go on without these ranks, which must not write beside theirs.
            if not self.request:
                self._attempt.abort(at_once=True)
            while not self._poll(self.request):
                time.sleep(POLL_S)
            self._leave_if_asked()
            raise
        finally:
            self.end_ranks()
        try:
            round.post("report", report)
        finally:
            self._leave_if_asked()
        verdict = self._await_verdict(round)
        self._tally = verdict.tally
        if verdict.exit_code is not None:
            self._meeting.end(verdict.exit_code, verdict.message)
        say(verdict.message)

    def _begin(self, round: Round) -> None:
        seat, own_host = round.seat, round.seat.hosts[round.seat.node]
        # A new store each round, so that no rank can read a dead peer's address.
        self._ranks_store = host_store(Endpoint(own_host, 0)) if seat.node == 0 else None
        port = self._ranks_store.port if self._ranks_store else 0
        round.post("hello", _Hello(self._tally, port, time.time_ns()))
        keys = [f"hello/{index}" for index in range(len(seat.hosts))]
        hellos = [_Hello(*json.loads(each)) for each in round.multi_get(keys)]
        self._tally = max(Tally(*hello.tally) for hello in hellos)
        self.restarts_left = self._job.max_restarts - self._tally.failures
        os.environ[_heartbeat.ATTEMPT_VARIABLE] = f"{self._key} {hellos[0].time_ns}"
        # Gloo would go by the host's name, which often resolves to loopback.
        if self._picks_interface and (interface := interface_for(own_host, seat.hosts)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        store: Any = round
        address = RendezvousStoreInfo(seat.hosts[0], hellos[0].store_port)
        self._seated.info = RendezvousInfo(store, seat.node, len(seat.hosts), address)
        self.start_ranks()
        workers = self.group.workers
        first, last = workers[0].global_rank, workers[-1].global_rank
        ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
        say(f"node {seat.node} of {len(seat.hosts)} runs {ranks} of {workers[0].world_size}.")

    def _supervise(self, round: Round) -> Report:
        """Run this node's ranks to their end, in step with the other nodes."""
        attempt, resize, loss, others_wait = self._attempt, "", "", False
        while not self._poll(self.request, others_wait=others_wait):
            if attempt.first_failure():
                round.announce("abort")
            elif attempt.stopping:
                round.announce("stop")
            news = round.news(is_kept_waiting=self._watch.is_kept_waiting())
            others_wait = news.others_wait
            if news.lost:
                loss = loss or round.describe_loss(news.lost[0])
                round.announce("abort")
                attempt.abort(at_once=True)
            elif news.abort:
                attempt.abort(at_once=False)
            elif news.stop:
                attempt.stop()
            elif news.resize and not attempt.stopping and not attempt.first_failure():
                resize = news.resize
                attempt.stop()
            time.sleep(POLL_S)
        if self.request:
            resize = f"{round.name(round.seat.node)} is leaving"
        report = self._report(resize, loss)
        if report.ending != "done":
            round.announce("abort" if report.ending == "failed" else "stop")
        return report

    def _report(self, resize: str, loss: str) -> Report:
        attempt, checkpoint = self._attempt, _newest_checkpoint(self._watch.folders)
        if (first := attempt.first_failure()) is None:
            return Report(
                "done" if attempt.has_succeeded() else "stopped", resize, loss, checkpoint
            )
        return Report(
            "failed",
            resize,
            loss,
            checkpoint,
            is_consequence=attempt.is_consequence(first),
            failed_at=time.time() - (time.monotonic() - first.time),
            failure=f"rank {first.rank} failed first ({first.describe()})",
            error=first.report,
        )

    def _leave_if_asked(self) -> None:
        if self.request is None:
            return
        first = self._attempt.first_failure()
        if first and self.request != signal.SIGINT and not self._attempt.is_consequence(first):
            self._give_up(first, "This node was stopping, so it is not restarted.")
            raise OverError(1)
        raise OverError(128 + self.request)

    def _await_verdict(self, round: Round) -> Verdict:
        while (posted := round.posted_verdict()) is None:
            self._leave_if_asked()
            if (reports := round.reports()) is None:
                time.sleep(POLL_S)
            else:
                round.post_verdict(decide(reports, self._tally, self._job.max_restarts))
        return posted


def _newest_checkpoint(folders: set[str]) -> int:
    steps = [-1]
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            steps += [int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*")]
    return max(steps)
