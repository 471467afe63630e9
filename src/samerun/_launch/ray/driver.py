"""Runs a job's attempts, each one a `fit` of Ray Train, and decides what follows each.

Ray's own retries would restart a job that is stopping, and report every rank's error alike.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samerun._launch.job import Job
from samerun._launch.ray import worker
from samerun._launch.ray.board import Board, News
from samerun._launch.supervise.attempt import STOPPED, Exit, say
from samerun._launch.supervise.rank_process import blame, first_failure, noting_signals

_FIRST_NOTICE_S = 30.0
_START_TIMEOUT_S = 1800.0
_NEVER_S = 1e9


class _Lost(Exit):
    """A rank whose worker or node is gone, so that only Ray can tell of it."""

    def describe(self) -> str:
        return "its Ray worker was lost"


class Driver:
    """Runs a job on the Ray that this process is connected to."""

    def __init__(
        self,
        job: Job,
        sizes: tuple[int, int],
        resources: dict[str, float],
        variables: dict[str, str],
        scratch_folder: str,
    ) -> None:
        self._job, self._sizes, self._variables = job, sizes, variables
        self._scratch_folder = scratch_folder
        gpu = {"GPU": 1.0} if ray.cluster_resources().get("GPU") else {}
        self._resources = {name: amount for name, amount in (gpu | resources).items() if amount}
        if "GPU" not in self._resources:  # Ray would leave other jobs' GPUs in sight.
            self._variables = variables | {"CUDA_VISIBLE_DEVICES": ""}
        self._signals: list[int] = []

    def run(self, *, is_local: bool) -> int:
        """Return the job's exit code."""
        if is_local and (shortage := self._shortage()):
            raise ValueError(f"This host is too small: {shortage}. Lower -n or --resource.")
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        with noting_signals() as self._signals:
            restarts = 0
            while (code := self._exit_code(self._attempt(restarts), restarts)) is None:
                restarts += 1
        return code

    def _exit_code(self, exits: list[Exit] | None, restarts: int) -> int | None:
        """Return what the job ends on after this attempt, or None if it is to be restarted."""
        if signal.SIGINT in self._signals:
            return 128 + signal.SIGINT
        stopped = 128 + self._signals[0] if self._signals else STOPPED
        if exits is None:
            return stopped if self._signals else 1
        if not (failure := first_failure(exits)):
            return stopped if any(end.code for end in exits) else 0
        is_stopping = bool(self._signals) or any(end.code == STOPPED for end in exits)
        say(blame(failure, restarts, self._job.max_restarts, is_stopping=is_stopping))
        return 1 if is_stopping or restarts == self._job.max_restarts else None

    def _attempt(self, restarts: int) -> list[Exit] | None:
        """Return how the ranks ended, or None if the attempt was given up before they did."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        board = ray.remote(Board).options(num_cpus=0, scheduling_strategy=here).remote()
        orders = worker.Orders(self._job, os.getcwd(), self._variables, restarts, board)
        fit = _in_background(self._trainer(orders))
        began, notice_s, is_told = time.monotonic(), _FIRST_NOTICE_S, False
        while True:
            is_done = bool(concurrent.futures.wait([fit], timeout=0.1).done)
            news: News = ray.get(board.read.remote(bool(self._signals)))
            _show(news)
            if is_done:
                return _with_lost_workers(news.exits, fit.exception())
            if signal.SIGINT in self._signals or (self._signals and not news.has_started):
                return None
            if self._signals and not is_told:
                name, is_told = signal.Signals(self._signals[0]).name, True
                say(f"got {name}. Ranks have {self._job.stop_timeout_s} s to save and exit.")
            if not news.has_started and (waited_s := time.monotonic() - began) > notice_s:
                notice_s = min(2 * waited_s, _START_TIMEOUT_S)
                why = self._shortage() or "they are starting, or other jobs hold what they need"
                say(f"waited {waited_s:.0f} s for Ray's workers: {why}.")
                if waited_s > _START_TIMEOUT_S:
                    say("giving up. Free or add nodes, or lower --nodes, -n or --resource.")
                    return None

    def _trainer(self, orders: worker.Orders) -> Any:
        fewest, most = self._sizes
        return DataParallelTrainer(
            # Not train_loop_config, which Ray exports as text: the orders hold the environment.
            lambda: worker.work(orders),
            backend_config=worker.NoGroup(),
            scaling_config=ScalingConfig(
                num_workers=self._sizes if fewest < most else most,
                use_gpu="GPU" in self._resources,
                resources_per_worker={"CPU": 0} | self._resources,
                # Ray resizes by killing the workers, which would lose steps.
                elastic_resize_monitor_interval_s=_NEVER_S,
            ),
            run_config=RunConfig(
                name=f"samerun-{orders.restarts}",
                storage_path=self._scratch_folder,
                failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),
            ),
        )

    def _shortage(self) -> str | None:
        totals = ray.cluster_resources()
        for name, amount in self._resources.items():
            if (needed := amount * self._sizes[0]) > (total := totals.get(name, 0)):
                return f"{self._sizes[0]} rank(s) need {needed:g} {name}, and Ray has {total:g}"
        return None


def _in_background(trainer: Any) -> concurrent.futures.Future[None]:
    """Fit on a daemon thread: Ray then leaves the signals alone, and an exit need not wait."""
    future: concurrent.futures.Future[None] = concurrent.futures.Future()

    def fit() -> None:
        try:
            trainer.fit()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=fit, daemon=True).start()
    return future


def _show(news: News) -> None:
    for number, data in news.output:
        stream = sys.stdout if number == 1 else sys.stderr
        with contextlib.suppress(OSError):  # A terminal that has gone must not prevent a save.
            stream.buffer.write(data)
            stream.buffer.flush()


def _with_lost_workers(exits: list[Exit], error: BaseException | None) -> list[Exit]:
    """Add the failures that no worker could report. They come first: the rest follow from them."""
    if error is None:
        return exits
    reported = {end.rank for end in exits}
    failures = getattr(error, "worker_failures", {})
    lost = [_Lost(0.0, rank, 1, str(failures[rank])) for rank in failures if rank not in reported]
    if not lost and not first_failure(exits):  # Ray itself has failed, or a node was reclaimed.
        lost = [_Lost(0.0, 0, 1, str(error))]
    return [*exits, *lost]
