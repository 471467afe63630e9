"""Runs a job's attempts, each one a `fit` of Ray Train, and asks the restart policy after each.

Ray's own retries would restart a job that is stopping, and report every rank's error alike.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import signal
import sys
import time
import uuid
from concurrent.futures import Future, wait
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samerun._launch.job import Job, JobControl, in_background, say
from samerun._launch.policy import AttemptOutcome
from samerun._launch.ray import worker
from samerun._launch.supervise.rank_process import Exit

_FIRST_NOTICE_S = 30.0
_START_TIMEOUT_S = 1800.0
_NEVER_S = 1e9


class _NoRoomError(Exception):
    """Ray has not started an attempt's workers in time."""


class RayDriver:
    """Runs a job on the Ray that this process is connected to."""

    def __init__(self, job: Job, resources: dict[str, float], scratch_folder: str) -> None:
        gpu = {"GPU": 1.0} if ray.cluster_resources().get("GPU") else {}
        self._resources = {name: amount for name, amount in (gpu | resources).items() if amount}
        if "GPU" not in self._resources:  # Ray would leave other jobs' GPUs in sight.
            job = dataclasses.replace(job, variables={**job.variables, "CUDA_VISIBLE_DEVICES": ""})
        self._job, self._cwd, self._scratch_folder = job, os.getcwd(), scratch_folder
        logging.getLogger("ray.train").setLevel(logging.ERROR)

    def shortage(self, ranks: int) -> str | None:
        """Say what Ray lacks, even when idle, for this many ranks on the job's fewest nodes."""
        totals, fewest = ray.cluster_resources(), self._job.nodes.min * ranks
        for name, amount in self._resources.items():
            needed, total = amount * fewest, totals.get(name, 0)
            if needed > total:
                return f"{fewest} rank(s) need {needed:g} {name}, and Ray has {total:g}"
        return None

    def run(self, control: JobControl) -> int:
        try:
            return control.run_attempts(partial(self._attempt, control), self._job.max_restarts)
        except _NoRoomError:
            say("giving up. Free or add nodes, or lower --nodes, -n or --resource.")
            return 1

    def _attempt(self, control: JobControl, restarts: int) -> list[AttemptOutcome]:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        board = ray.remote(worker.Board).options(num_cpus=0, scheduling_strategy=here).remote()
        ranks = control.wanted_ranks
        trainer = self._trainer(worker.WorkOrder(self._job, self._cwd, restarts, board), ranks)
        try:
            # Off the main thread, Ray leaves the signals alone.
            return self._follow(in_background(trainer.fit), board, ranks, control)
        finally:
            # A fit cannot be cancelled. Workers that run, or start later, fail without the board.
            ray.kill(board)
            control.running_ranks = 0

    def _follow(
        self, fit: Future[object], board: ActorHandle, ranks: int, control: JobControl
    ) -> list[AttemptOutcome]:
        began, notice_s = time.monotonic(), _FIRST_NOTICE_S
        resize, has_said_stop = "", False
        while True:
            is_done = bool(wait([fit], timeout=0.1).done)
            must_stop = bool(control.stop_signal or resize)
            output, exits, has_started = ray.get(board.read.remote(must_stop))
            for number, data in output:
                stream = sys.stdout if number == 1 else sys.stderr
                with contextlib.suppress(OSError):  # A closed terminal must not prevent a save.
                    stream.buffer.write(data)
                    stream.buffer.flush()
            if is_done:
                return [each._replace(resize=resize) for each in _outcomes(exits, fit.exception())]
            if control.stop_signal == signal.SIGINT or (must_stop and not has_started):
                return [AttemptOutcome("stopped", resize)]
            if not any(end.code for end in exits):  # Otherwise it is ending by itself.
                resize = resize or control.resize_reason(ranks)
            if has_started:
                control.running_ranks = ranks
                if control.stop_signal and not has_said_stop:
                    say(control.stop_notice(self._job.stop_timeout_s))
                    has_said_stop = True
            elif (waited_s := time.monotonic() - began) > notice_s:
                notice_s = min(2 * waited_s, _START_TIMEOUT_S)
                why = self.shortage(ranks) or "they are starting, or other jobs hold what they need"
                say(f"waited {waited_s:.0f} s for Ray's workers: {why}.")
                if waited_s > _START_TIMEOUT_S:
                    raise _NoRoomError

    def _trainer(self, order: worker.WorkOrder, ranks: int) -> DataParallelTrainer:
        fewest, most = self._job.nodes.min * ranks, self._job.nodes.max * ranks
        return DataParallelTrainer(
            # Not train_loop_config, which Ray exports as text: the order holds the environment.
            lambda: worker.work(order),
            backend_config=worker.NoGroup(),
            scaling_config=ScalingConfig(
                num_workers=(fewest, most) if fewest < most else most,
                use_gpu="GPU" in self._resources,
                resources_per_worker={"CPU": 0} | self._resources,
                # Ray resizes by killing the workers, which would lose steps.
                elastic_resize_monitor_interval_s=_NEVER_S,
            ),
            run_config=RunConfig(
                name=f"samerun-{uuid.uuid4().hex}",
                storage_path=self._scratch_folder,
                failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),
            ),
        )


def _outcomes(exits: list[Exit], error: BaseException | None) -> list[AttemptOutcome]:
    """Join the exits that workers reported with the failures of which only Ray can tell."""
    outcomes = [end.outcome() for end in sorted(exits)]
    if error is None:
        return outcomes
    failures: dict[int, object] = getattr(error, "worker_failures", {})
    lost = {rank: failures[rank] for rank in failures.keys() - {end.rank for end in exits}}
    if not lost and not any(end.is_failure for end in exits):
        lost = {0: error}  # Ray itself has failed, or a node was reclaimed.
    # With no time of failure, they count as the first: the other failures follow from them.
    for rank in sorted(lost):
        failure = f"rank {rank} failed first (its Ray worker was lost)"
        outcomes.append(AttemptOutcome("failed", failure=failure, error=str(lost[rank])))
    return outcomes
