"""What `run.sums` and `run.log` add to a step of the `training` suite's small GPT.

They sum three numbers and log five, whose cost does not depend on the rows' length. A whole step
varies by more than that cost. So one run takes short steps, with a context of two tokens, with and
without them in turn, and swaps the order in every pair. The figure is the pairs' median difference,
with its 95% interval, over the time of a whole step with one micro-batch for each rank.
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

PAIRS, WHOLE_STEPS = 120, 15


def figures():
    for ranks in 1, 2:
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "samerun", "launch", "-n", str(ranks), __file__, folder]
            output = subprocess.check_output(launch, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        times = json.loads(output.splitlines()[-1])
        step_s = statistics.median(times["whole"])
        pairs = zip(times["plain"], times["logged"], strict=True)
        added = sorted(100 * (logged - plain) / step_s for plain, logged in pairs)
        # The ranks of the order statistics that enclose the median, by the binomial distribution.
        margin = math.ceil(0.98 * math.sqrt(PAIRS))
        low, high = added[PAIRS // 2 - margin], added[PAIRS // 2 + margin]
        detail = f"{low:.2f} to {high:.2f}% of {step_s * 1e3:.1f} ms"
        work = f"added by sums and log: {ranks} x cpu"
        yield Figure(work, statistics.median(added), "%", at_most=1, detail=detail)


def main(folder):
    whole = step_times(f"{folder}/whole", MODELS["1.7M"], [False] * (WARM_UP + WHOLE_STEPS))
    turns = [False, True] * WARM_UP + [False, True, True, False] * (PAIRS // 2)
    short = step_times(f"{folder}/short", MODELS["1.7M"] | {"context": 2}, turns)
    if os.environ["RANK"] == "0":
        print(json.dumps({"whole": whole[False], "plain": short[False], "logged": short[True]}))


def step_times(folder, shape, logs_by_step):
    """Return the times of the steps that do not log, and of those that do."""
    import numpy as np
    import torch

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run, init

    init()
    sr.seed_all(0)
    model, ranks = Gpt(**shape), torch.distributed.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = np.random.default_rng(0).integers(256, size=(1 << 14, shape["context"] + 1))
    sizes = {"global_batch_size": ranks * MICRO, "micro_batch_size": MICRO}
    loader = sr.Loader(data.astype(np.uint8), **sizes, shuffle=True, output="torch")
    run = Run(folder, model=model, optimizer=optimizer, loader=loader, checkpoint_every=None)

    def with_sums(batch):
        total, count = model(batch)
        return total, count, {"total": total.detach(), "tokens": count, "rows": len(batch)}

    times, start = {False: [], True: []}, time.perf_counter()
    for step in run.steps(until=len(logs_by_step)):
        logs = logs_by_step[step.number]
        loss = run.backward(step, with_sums if logs else model)
        norm = run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if logs:
            run.log({**run.sums, "perplexity": math.exp(loss), "clipped": norm > 1})
        torch.distributed.all_reduce(torch.zeros(1))  # A step lasts until its slowest rank is done.
        times[logs].append(time.perf_counter() - start)
        start = time.perf_counter()
    return {logs: each[WARM_UP:] for logs, each in times.items()}


if __name__ == "__main__":
    main(sys.argv[1])
