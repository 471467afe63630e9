"""Opening a run's folder: a journal of a million steps, and a checkpoint of 5,000 tensors.

`show` and `diff` are timed as commands, from their start to their exit. Their peer is a loop that
only parses each line with `json.loads`. Each run has ten starts and a checkpoint every 1,000 steps,
and the two that are compared differ in their times and their numbers of ranks.

A resume is the call `Run(...)` in a new process, on a folder with one checkpoint. That includes the
modules that it imports, but not `import torch` or building the model. Its peer is `dcp.load` of the
model and the optimizer from the same checkpoint, afterwards, which verifies nothing.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Figure

STEPS = int(1_000_000 * float(os.environ.get("BENCH_SCALE", 1)))
TENSORS = 5_000


def figures():
    with tempfile.TemporaryDirectory() as scratch:
        for name, is_logged in (("a million steps", False), ("the same, 2 values logged", True)):
            a, b = (write_journal(Path(scratch, str(n)), n, is_logged) for n in (2, 4))
            peer_s = plain_parse_s(a / "journal.jsonl")
            for words, target in ((("show", a), 4.75), (("diff", a, b), 13)):
                start = time.perf_counter()
                samerun(*words)
                elapsed_s = time.perf_counter() - start
                peer = f"json.loads of each line: {peer_s * (len(words) - 1):.1f} s"
                yield Figure(f"{words[0]}: {name}", elapsed_s, "s", at_most=target, detail=peer)
    for ranks, kind, target in ((1, "plain", 3.5), (2, "FSDP2", 3.5), (1, "AdamW", None)):
        with tempfile.TemporaryDirectory() as folder:
            for _ in ("train", "resume"):
                output = samerun("launch", "-n", ranks, __file__, folder, kind)
        ours_s, peer_s = json.loads(output.splitlines()[-1])
        what = "parameters with AdamW's state" if kind == "AdamW" else f"tensors, {kind}"
        work, peer = f"resume on {ranks}: 5,000 {what}", f"dcp.load: {peer_s:.1f} s"
        yield Figure(work, ours_s, "s", at_most=target, detail=peer)


def samerun(*words):
    return subprocess.check_output([sys.executable, "-m", "samerun", *map(str, words)])


def write_journal(folder, ranks, is_logged):
    """Write the lines that `Run` would, but faster."""
    folder.mkdir(exist_ok=True)
    draw, clock = random.Random(0), time.time()
    with (folder / "journal.jsonl").open("w") as file:
        for step in range(STEPS):
            end = f'"time": {clock + step / 7:.3f}}}\n'
            if step % (STEPS // 10) == 0:
                file.write(f'{{"event": "start", "format": 1, "at_step": {step}, {end}')
            digests = f"{draw.getrandbits(192):048x}"
            loss, norm = 2 + 9 / (step + 1) ** 0.2 + draw.random(), draw.random()
            file.write(
                f'{{"step": {step}, "epoch": {step // 50_000}, "loss": {loss}, '
                f'"world_size": {ranks}, "samples": "{digests[:16]}", "data": "{digests[16:32]}", '
                f'"gradient": "{digests[32:]}", "learning_rate": {1e-3 * (1 - step / STEPS)}, '
                f'"gradient_norm": {norm}, {end}'
            )
            if is_logged:
                values = f'{{"accuracy": {draw.random()}, "tokens": {step * 4096.0}}}'
                file.write(f'{{"step": {step}, "event": "log", "values": {values}, {end}')
            if step % 1000 == 999:
                file.write(f'{{"event": "checkpoint", "at_step": {step + 1}, {end}')
    return folder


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
