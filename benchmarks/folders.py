"""Opening a run's folder: a journal of a million steps, and a checkpoint of 5,000 tensors.

`show` and `diff` are timed as commands, from their start to their exit. Their peer is a loop that
only parses each line with `json.loads`. Each run has ten starts and a checkpoint every 1,000 steps,
and the two that are compared differ in their times and their numbers of ranks.

A resume is the call `Run(...)` in a new process, on a folder with one checkpoint. That includes the
modules that it imports, but not `import torch` or building the model. Its peer is `dcp.load` of the
model and the optimizer from the same checkpoint, afterwards, which verifies nothing.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from measure import Figure
from pipelines.workloads import scaled, scratch_folder

STEPS = scaled(1_000_000)
TENSORS = 5_000


def figures():
    yield from journal_figures()
    for ranks, kind in ((1, "plain"), (2, "FSDP2"), (1, "AdamW")):
        yield resume_figure(ranks, kind)


def journal_figures():
    with scratch_folder() as scratch:
        a, b = Path(scratch, "a.jsonl"), Path(scratch, "b.jsonl")
        for name, is_logged in (("a million steps", False), ("the same, 2 values logged", True)):
            write_journals(a, b, is_logged)
            peer_s = plain_parse_s(a)
            for words, target in ((("show", a), 4.75), (("diff", a, b), 13)):
                start = time.perf_counter()
                samerun(*words)
                elapsed_s = time.perf_counter() - start
                peer = f"json.loads of each line: {peer_s * (len(words) - 1):.1f} s"
                yield Figure(f"{words[0]}: {name}", elapsed_s, "s", at_most=target, detail=peer)


def resume_figure(ranks, kind):
    with scratch_folder() as folder:
        for _ in ("train", "resume"):
            output = samerun("launch", "-n", ranks, __file__, folder, kind)
    ours_s, peer_s = json.loads(output.splitlines()[-1])
    what = "parameters and AdamW's state" if kind == "AdamW" else f"tensors, {kind}"
    work, peer = f"resume on {ranks}: 5,000 {what}", f"dcp.load: {peer_s:.1f} s"
    return Figure(work, ours_s, "s", at_most=3.5, detail=peer)


def samerun(*words):
    return subprocess.check_output([sys.executable, "-m", "samerun", *map(str, words)])


def write_journals(a, b, is_logged):
    lines = made_up_lines(is_logged)
    with a.open("w") as first, b.open("w") as second:
        while text := "".join(itertools.islice(lines, 10_000)):
            first.write(text)
            text = text.replace('"world_size": 2', '"world_size": 16')
            second.write(text.replace('"time": 17', '"time": 18'))


def made_up_lines(is_logged):
    """Yield the lines that `Run` would write, but faster."""
    draw = random.Random(0)
    for step in range(STEPS):
        end = f'"time": {1.79e9 + step / 7:.3f}}}\n'
        if step % (STEPS // 10) == 0:
            yield f'{{"event": "start", "format": 1, "at_step": {step}, {end}'
        digests = f"{draw.getrandbits(192):048x}"
        loss, norm = 2 + 9 / (step + 1) ** 0.2 + draw.random(), draw.random()
        yield (
            f'{{"step": {step}, "epoch": {step // 50_000}, "loss": {loss}, '
            f'"world_size": 2, "samples": "{digests[:16]}", "data": "{digests[16:32]}", '
            f'"gradient": "{digests[32:]}", "learning_rate": {1e-3 * (1 - step / STEPS)}, '
            f'"gradient_norm": {norm}, {end}'
        )
        if is_logged:
            values = f'{{"accuracy": {draw.random()}, "tokens": {step * 4096.0}}}'
            yield f'{{"step": {step}, "event": "log", "values": {values}, {end}'
        if step % 1000 == 999:
            yield f'{{"event": "checkpoint", "at_step": {step + 1}, {end}'


def plain_parse_s(path):
    start = time.perf_counter()
    with path.open() as file:
        for line in file:
            json.loads(line)
    return time.perf_counter() - start


def build(kind):
    import torch
    import torch.distributed as dist
    from torch import nn

    import samerun as sr
    from samerun.torch import init

    device, objects = init(), {}
    blocks = [nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))) for _ in range(TENSORS // 100)]
    model = nn.Sequential(*blocks).to(device)
    if kind == "FSDP2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",))
        objects["mesh"] = mesh
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh)
    optimizer = (torch.optim.AdamW if kind == "AdamW" else torch.optim.SGD)(model.parameters())
    loader = sr.Loader(torch.ones(64, 8), global_batch_size=2, micro_batch_size=1)
    return objects | {"model": model, "optimizer": optimizer, "loader": loader}


def main(folder, kind):
    """Train for a step in a new folder. In a used one, time the resume."""
    from samerun.torch import Run

    objects = build(kind)
    model, optimizer = objects["model"], objects["optimizer"]
    checkpoints = list(Path(folder).glob("checkpoints/step-*"))
    start = time.perf_counter()
    run = Run(folder, **objects)
    ours_s = time.perf_counter() - start
    for step in run.steps(until=1):
        run.backward(step, lambda batch: model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if checkpoints:
        import torch.distributed.checkpoint as dcp

        start = time.perf_counter()
        moments = {"state": optimizer.state_dict()["state"]}
        state = {"model": model.state_dict(), "optimizer": moments}
        dcp.load(state, checkpoint_id=checkpoints[0])
        if os.environ["RANK"] == "0":
            print(json.dumps([ours_s, time.perf_counter() - start]))


if __name__ == "__main__":
    main(*sys.argv[1:])
