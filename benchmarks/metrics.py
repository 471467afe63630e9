"""What `run.sums` and `run.log` add to a step of the `training` suite's small GPT.

One run takes steps with and without them in turn, and swaps the order in every pair. The figure is
the median of the pairs' ratios, with its 95% interval. A step has one micro-batch for each rank,
which makes it as short as it can be. It sums three numbers and logs five.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

from training import MICRO, MODELS, WARM_UP

from measure import Figure

PAIRS = 160


def figures():
    for ranks in 1, 2:
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "samerun", "launch", "-n", str(ranks), __file__, folder]
            output = subprocess.check_output(launch, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        pairs = json.loads(output.splitlines()[-1])
        added = sorted(100 * (logged / plain - 1) for plain, logged in pairs)
        # The ranks of the order statistics that enclose the median, by the binomial distribution.
        margin = math.ceil(0.98 * math.sqrt(PAIRS))
        low, high = added[PAIRS // 2 - margin], added[PAIRS // 2 + margin]
        step_ms = 1e3 * statistics.median(plain for plain, _ in pairs)
        detail = f"{low:.2f} to {high:.2f}% of {step_ms:.1f} ms"
        work = f"added by sums and log: {ranks} x cpu"
        yield Figure(work, statistics.median(added), "%", at_most=1, detail=detail)


def main(folder):
    import numpy as np
    import torch

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run, init

    init()
    sr.seed_all(0)
    shape, world = MODELS["1.7M"], sr.World.detect()
    model = Gpt(**shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = np.random.default_rng(0).integers(256, size=(1 << 14, shape["context"] + 1))
    sizes = {"global_batch_size": world.world_size * MICRO, "micro_batch_size": MICRO}
    loader = sr.Loader(data.astype(np.uint8), **sizes, shuffle=True, output="torch")
    run = Run(folder, model=model, optimizer=optimizer, loader=loader, checkpoint_every=None)

    def with_sums(batch):
        total, count = model(batch)
        return total, count, {"total": total.detach(), "tokens": count, "rows": len(batch)}

    times, start = {False: [], True: []}, time.perf_counter()
    for step in run.steps(until=2 * (WARM_UP + PAIRS)):
        is_logged = step.number % 4 in (1, 2)
        loss = run.backward(step, with_sums if is_logged else model)
        norm = run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_logged:
            run.log({**run.sums, "perplexity": math.exp(loss), "clipped": norm > 1})
        if world.world_size > 1:  # A step lasts until its slowest rank is done.
            torch.distributed.all_reduce(torch.zeros(1))
        times[is_logged].append(time.perf_counter() - start)
        start = time.perf_counter()
    if world.rank == 0:
        print(json.dumps(list(zip(times[False], times[True], strict=True))[WARM_UP:]))


if __name__ == "__main__":
    main(sys.argv[1])
