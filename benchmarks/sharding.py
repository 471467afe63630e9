"""A GPT under FSDP2, trained by `Run` and by a stock loop: time on 2 ranks, and memory on 4.

For time, the two take turns step by step in the same processes. A step is the backward passes and
the optimizer's update. Clipping is timed apart: once with a limit that the norm stays below, and
once with one that it passes. Hybrid sharding has 2 replicas of 2 ranks, and its stock loop
all-reduces once a step.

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

MICRO, CONTEXT, WARM_UP = 8, 64, 3
MODELS = {"6M": {"width": 256, "layers": 8}, "50M": {"width": 512, "layers": 16}}


def figures():
    for rounds, steps, max_norm, norm in ((1, 30, 1e3, "below"), (4, 10, 1e-3, "above")):
        times = launch(2, "time", "6M", rounds, steps, max_norm)
        noun = "round" if rounds == 1 else "rounds"
        yield ratio(f"step / stock FSDP2: 6M, {rounds} {noun}", times, "step", 1.10)
        yield ratio(f"clipping / stock FSDP2: 6M, norm {norm} the limit", times, "clipping", 1.5)
    times = launch(4, "hybrid", "6M", 1, 10, 1e-3)
    yield ratio("step / stock hybrid sharding: 6M, 2 x 2 ranks", times, "step", 1.10)
    yield ratio("clipping / stock hybrid sharding: 6M, 2 x 2 ranks", times, "clipping", 1.5)
    ours, theirs = (launch(4, name, "50M", 1, 4, 1.0) for name in ("samerun", "stock"))
    detail = f"{ours:.0f} against {theirs:.0f} MB, on the fullest rank"
    yield Figure("peak memory / stock FSDP2: 50M", ours / theirs, "x", at_most=1.25, detail=detail)


def ratio(work, times, part, target):
    ours, theirs = (statistics.median(times[name][part]) for name in ("samerun", "stock"))
    detail = f"{ours * 1e3:.1f} against {theirs * 1e3:.1f} ms"
    return Figure(work, ours / theirs, "x", at_most=target, detail=detail)


def launch(ranks, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "samerun", "launch", "-n", ranks, __file__, folder]
        output = subprocess.check_output(list(map(str, [*command, *arguments])))
    return json.loads(output.splitlines()[-1])


def main(folder, mode, size, rounds, steps, max_norm):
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
    is_timed = mode in ("time", "hybrid")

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
            yield run.clip_grad_norm(max_norm)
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
            yield torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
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
        result = {name: {"step": [], "clipping": []} for name in loops}
        for number in range(WARM_UP + steps):
            for name, loop in loops.items():
                backward, clipping, update = timed(loop), timed(loop), timed(loop)
                if number >= WARM_UP:
                    result[name]["step"].append(backward + update)
                    result[name]["clipping"].append(clipping)
        loops["samerun"].close()
    else:
        list(loops[mode])
        peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        result = float(peak)
    if dist.get_rank() == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:6]), float(sys.argv[6]))
