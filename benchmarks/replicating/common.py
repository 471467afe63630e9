"""What these suites share: seeds, Fashion-MNIST, and ranks that wait for their turn."""

import contextlib
import gzip
import multiprocessing
import os
import socket
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

SEEDS = 0, 1, 2
FASHION = Path("/usr/share/datasets/fashion-mnist")
SPAWN = multiprocessing.get_context("spawn")


def has_fashion():
    if not FASHION.exists():
        print("This suite needs Debian's dataset-fashion-mnist.", file=sys.stderr)
    return FASHION.exists()


def fashion(part):
    """Return the flat images and the labels of "train" or "t10k"."""
    import torch

    def read(name, header):
        content = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return read("images-idx3", 16).reshape(-1, 784) / 255, read("labels-idx1", 8).long()


def mean_and_each(values, form=".4f"):
    return f"{statistics.mean(values):{form}} ({', '.join(f'{v:{form}}' for v in values)})"


def for_each_seed(function, cases, processes=2):
    """Return `function(seed, case)` for each seed, by case, computed in new processes."""
    with ProcessPoolExecutor(processes, SPAWN) as pool:
        jobs = {case: [pool.submit(function, seed, case) for seed in SEEDS] for case in cases}
        return {case: [job.result() for job in each] for case, each in jobs.items()}


@contextlib.contextmanager
def new_ranks(count):
    """Yield a function that runs a call on that many new ranks, and returns rank 0's result."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(count)):
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}
            ranks.append(stack.enter_context(ProcessPoolExecutor(1, SPAWN, _enter, (variables,))))

        def call(function, *arguments):
            jobs = [rank.submit(function, *arguments) for rank in ranks]
            first, *_ = [job.result() for job in jobs]
            return first

        yield call


def _enter(variables):
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
