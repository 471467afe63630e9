"""The whole of `samerun audit` on 100,000 small samples, with 2 ranks of 2 workers."""

import subprocess
import sys
import time

SAMPLES = 100_000


def figures():
    from measure import Figure

    for function in ("torch_batches", "single_samples"):
        start = time.perf_counter()
        command = [sys.executable, "-m", "samerun", "audit", f"{__file__}:{function}"]
        output = subprocess.check_output(command, text=True)
        seconds = time.perf_counter() - start
        if not output.endswith("No findings.\n"):
            raise RuntimeError(f"The audit did not run to its end:\n{output}")
        work = f"audit of {SAMPLES:,} samples, {function.replace('_', ' ')}"
        yield Figure(work, seconds, "s", at_most=60)


def torch_batches(workers):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    ids = torch.arange(SAMPLES)
    data = TensorDataset(ids[:, None] + torch.linspace(0, 1, 8), ids % 10)
    sampler = DistributedSampler(data)
    return DataLoader(data, 256 // sampler.num_replicas, sampler=sampler, num_workers=workers)


def single_samples(workers):
    import samerun as sr

    world = sr.World.detect()
    return [{"id": i, "text": f"row {i}"} for i in range(world.rank, SAMPLES, world.world_size)]
