"""A whole training step on 2 ranks, under `Run` and under DDP, taking turns step by step.

Both load a batch with `steps()`, run a GPT of 1.7M parameters on micro-batches of 8 x 64 tokens,
clip and step AdamW. `Run` also returns the global loss and writes its journal. DDP does neither,
uses `no_sync`, and keeps its gradients in its buckets. On a GPU a GPT of 86M parameters on 8 x
1,024 tokens follows, in float32 and under bfloat16 autocast. A host with one GPU runs one rank.
"""

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time

from measure import Figure

MICRO, WARM_UP = 8, 5
MODELS = {
    "1.7M": {"width": 256, "layers": 2, "context": 64},
    "86M": {"width": 768, "layers": 12, "context": 1024},
    "86M in bfloat16": {"width": 768, "layers": 12, "context": 1024},
}


def figures():
    import torch

    gpus = torch.cuda.device_count()
    ranks = min(gpus or 2, 2)
    steps_by_size = {"1.7M": 600, "86M": 20, "86M in bfloat16": 40} if gpus else {"1.7M": 200}
    for size, steps in steps_by_size.items():
        yield compare(ranks, size, 1, steps)
        yield compare(ranks, size, 4, steps // 2)


def compare(ranks, size, rounds, steps):
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "samerun", "launch", "-n", str(ranks), __file__]
        output = subprocess.check_output([*launch, folder, size, str(rounds), str(steps)])
    times = json.loads(output.splitlines()[-1])
    ours, theirs = (statistics.median(times[name]) for name in ("samerun", "DDP"))
    means = statistics.mean(times["samerun"]) / statistics.mean(times["DDP"])
    detail = f"{ours * 1e3:.1f} against {theirs * 1e3:.1f} ms; by the means, {means:.3f} x"
    noun = "round" if rounds == 1 else "rounds"
    work = f"step / DDP: {size}, {rounds} {noun}, {ranks} x {times['device']}"
    return Figure(
        work, ours / theirs, "x", at_most=1.02 if times["device"] == "cpu" else 1.03, detail=detail
    )


def main(folder, size, rounds, steps):
    import numpy as np
    import torch

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run, init

    device, shape = init(), MODELS[size]
    ranks, window = torch.distributed.get_world_size(), shape["context"] + 1

    def build():
        sr.seed_all(0)
        model = Gpt(**shape).to(device)
        data = np.random.default_rng(0).integers(256, size=(1 << 14, window), dtype=np.uint8)
        sizes = {"global_batch_size": ranks * rounds * MICRO, "micro_batch_size": MICRO}
        loader = sr.Loader(data, **sizes, shuffle=True, output="torch")
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4), loader

    def loss_of(model, batch):
        with torch.autocast(device.type, torch.bfloat16, enabled="bfloat16" in size):
            return model(batch)

    def with_run():
        model, optimizer, loader = build()
        run = Run(folder, model=model, optimizer=optimizer, loader=loader, checkpoint_every=None)
        for step in run.steps(until=10**6):
            run.backward(step, functools.partial(loss_of, model))
            run.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield

    def with_ddp():
        model, optimizer, loader = build()
        ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        for step in loader.steps(until=10**6):
            for micro in step.micro_batches:
                with contextlib.nullcontext() if micro is step.micro_batches[-1] else ddp.no_sync():
                    total, count = loss_of(ddp, micro.batch.to(device))
                    (total / (count * rounds)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield

    def finished():
        if device.type == "cuda":
            torch.cuda.synchronize()
        torch.distributed.all_reduce(torch.zeros(1))  # A step lasts until its slowest rank is done.
        return time.perf_counter()

    loops = {"samerun": with_run(), "DDP": with_ddp()}
    times = {name: [] for name in loops}
    for _ in range(WARM_UP + steps):
        for name, loop in loops.items():
            start = finished()
            next(loop)
            times[name].append(finished() - start)
    loops["samerun"].close()
    if torch.distributed.get_rank() == 0:
        print(json.dumps({"device": device.type, **{k: v[WARM_UP:] for k, v in times.items()}}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
