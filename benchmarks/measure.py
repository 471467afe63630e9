"""Taking turns, and holding figures against their targets."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import NamedTuple


class Figure(NamedTuple):
    work: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def is_met(self):
        too_low = self.at_least is not None and self.value < self.at_least
        return not too_low and (self.at_most is None or self.value <= self.at_most)

    def __str__(self):
        target = f">= {self.at_least}" if self.at_least else f"<= {self.at_most}"
        verdict = "met" if self.is_met else "MISSED"
        if self.at_least is None and self.at_most is None:
            target, verdict = "", ""
        figure = f"{self.value:{'.3g' if self.value < 999 else ',.0f'}} {self.unit}"
        return f"{self.work:<52} {figure:>9}  {target:<8} {verdict:<7} {self.detail}"


def batch_rates(contenders, *, windows=15, window_s=0.25):
    """Return each endless iterator's batches a second, over windows taken in turn."""
    counts, seconds = dict.fromkeys(contenders, 0), dict.fromkeys(contenders, 0.0)
    for window in range(windows + 1):
        for name, batches in contenders.items():
            time.sleep(0.05)  # The last contender's workers fill their queues and go quiet.
            for _ in islice(batches, 64):  # What was loaded ahead, off the clock, does not count.
                pass
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < window_s:
                for _ in islice(batches, 16):
                    count += 1
            if window:  # The first is a warm-up.
                counts[name] += count
                seconds[name] += elapsed
    return {name: counts[name] / seconds[name] for name in contenders}


def endless(loader):
    while True:
        yield from loader


def new_process():
    """Return an executor with one new process, which has imported nothing of its caller's."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_environment)


def _set_environment():
    os.environ.pop("OMP_NUM_THREADS", None)  # It would hold a peer's pyarrow to one thread.
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", TF_CPP_MIN_LOG_LEVEL="3")
    multiprocessing.set_start_method("fork", force=True)  # what a user's DataLoader gets


def slices_touched(ids, rows):
    """Return how many of 100 slices of the data each 240 consecutive samples touch."""
    import numpy as np

    slices = np.sort(ids[: len(ids) // 240 * 240].reshape(-1, 240) * 100 // rows)
    return 1 + np.count_nonzero(np.diff(slices), axis=1)
