"""A GPT under FSDP2, trained by `Run` and by a stock loop: time on 2 ranks, and memory on 4.

For time, the two take turns step by step in the same processes. A step is the backward passes and
the optimizer's update. Clipping is timed apart, and its limit alternates between one that the norm
stays below and one that it passes. Hybrid sharding has 2 replicas of 2 ranks, and one micro-batch a
rank.

For memory, each has processes of its own, and builds its model without ever holding the whole.
There `Run` also writes a checkpoint in the background and takes a digest; the stock loop does
neither.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from measure import Figure

MICRO, CONTEXT, WARM_UP = 8, 64, 2
LIMITS = {"clipping, norm below the limit": 1e3, "clipping, norm above the limit": 1e-3}
MODELS = {"6M": {"width": 256, "layers": 8}, "50M": {"width": 512, "layers": 16}}


def figures():
    times = launch(2, "time", "6M", 1, 60)
    yield ratio(times, "step", "stock FSDP2: 6M, 1 round", 1.10)
    for part in LIMITS:
        yield ratio(times, part, "stock FSDP2: 6M", 1.5)
    yield ratio(launch(2, "time", "6M", 4, 6), "step", "stock FSDP2: 6M, 4 rounds", 1.10)
    times = launch(4, "hybrid", "6M", 1, 8)
    yield ratio(times, "step", "stock hybrid sharding: 6M, 2 x 2 ranks", 1.10)
    ours, theirs = (launch(4, name, "50M", 1, 4) for name in ("samerun", "stock"))
    detail = f"{ours:.0f} against {theirs:.0f} MB, on the fullest rank"
    yield Figure("peak memory / stock FSDP2: 50M", ours / theirs, "x", at_most=1.25, detail=detail)


def ratio(times, part, peer, target):
    ours, theirs = (statistics.median(times[name][part]) for name in ("samerun", "stock"))
    detail = f"{ours * 1e3:.1f} against {theirs * 1e3:.1f} ms"
    return Figure(f"{part} / {peer}", ours / theirs, "x", at_most=target, detail=detail)


def launch(ranks, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "samerun", "launch", "-n", ranks, __file__, folder]
        output = subprocess.check_output(list(map(str, [*command, *arguments])))
    return json.loads(output.splitlines()[-1])


def main(folder, mode, size, rounds, steps):
    import numpy as np
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run, init

    device = init()
    sizes = {"replicate": 2, "shard": 2} if mode == "hybrid" else {"dp": dist.get_world_size()}
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    is_timed, limits = mode in ("time", "hybrid"), list(LIMITS.values())

    def build():
        with torch.device("meta"):
            model = Gpt(context=CONTEXT, **MODELS[size])
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        for parameter in model.to_empty(device=device).parameters():
            parameter.detach().to_local().normal_(std=0.02)
        data = np.random.default_rng(0).integers(256, size=(4096, CONTEXT + 1), dtype=np.uint8)
        sizes = {"global_batch_size": mesh.size() * rounds * MICRO, "micro_batch_size": MICRO}
        loader = sr.Loader(data, **sizes, shuffle=True, output="torch")
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4), loader

    # Each loop yields after its backward pass, after clipping, and after its update.

    def with_run():
        model, optimizer, loader = build()
        objects = {"model": model, "optimizer": optimizer, "loader": loader, "mesh": mesh}
        run = Run(folder, **objects, checkpoint_every=None if is_timed else 2)
        for step in run.steps(until=10**6 if is_timed else steps):
            yield run.backward(step, model)
            yield run.clip_grad_norm(limits[step.number % 2])
            optimizer.step()
            yield optimizer.zero_grad()
        run.digest()

    def stock():
        model, optimizer, loader = build()
        for step in loader.steps(until=10**6 if is_timed else steps):
            for micro in step.micro_batches:
                total, count = model(micro.batch.to(device))
                (total / (count * rounds)).backward()
            yield
            yield torch.nn.utils.clip_grad_norm_(model.parameters(), limits[step.number % 2])
            optimizer.step()
            yield optimizer.zero_grad()

    def finished():
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))  # A step lasts until its slowest rank is done.
        return time.perf_counter()

    def timed(loop):
        start = finished()
        next(loop)
        return finished() - start

    loops = {"samerun": with_run(), "stock": stock()}
    if is_timed:
        result = {name: {part: [] for part in ("step", *LIMITS)} for name in loops}
        for number in range(WARM_UP + steps):
            for name, loop in loops.items():
                backward, clipping, update = timed(loop), timed(loop), timed(loop)
                if number >= WARM_UP:
                    result[name]["step"].append(backward + update)
                    result[name][list(LIMITS)[number % 2]].append(clipping)
        loops["samerun"].close()
    else:
        list(loops[mode])
        peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        result = float(peak)
    if dist.get_rank() == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
