"""What each checkpoint of a small adapter on a large frozen model costs."""

import statistics
import tempfile
import time
from pathlib import Path

from measure import Figure

STEPS = 8


def figures():
    import torch
    from torch import nn

    import samerun as sr
    from samerun.torch import Run

    # As in a language model, the table is tied to the head: 136 MB, or 244 MB counted by name.
    table, head = nn.Embedding(52_736, 512), nn.Linear(512, 52_736, bias=False)
    head.weight = table.weight
    blocks = [nn.Linear(512, 512) for _ in range(27)]
    frozen = nn.Sequential(table, *blocks, head).requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(512, 20, bias=False), nn.Linear(20, 512, bias=False))
    model, optimizer = nn.ModuleList([frozen, adapter]), torch.optim.AdamW(adapter.parameters())
    loader = sr.Loader(torch.arange(64), global_batch_size=2, micro_batch_size=2)
    sizes, times, plain_times = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        objects = {"model": model, "optimizer": optimizer, "loader": loader}
        run = Run(folder, **objects, keep_checkpoints=STEPS)
        for until in range(1, STEPS + 1):
            for step in run.steps(until):  # The end of a loop waits for its checkpoint.
                run.backward(step, lambda batch: adapter(table(batch)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                start = time.perf_counter()
            times.append(time.perf_counter() - start)
            files = [path.stat() for path in Path(folder).glob("checkpoints/*/*")]
            sizes.append(sum({file.st_ino: file.st_size for file in files}.values()) / 1e6)
            plain_times.append(plain_save_s(model, optimizer, Path(folder) / f"{until}.pt"))
    yield Figure("frozen model, first checkpoint", sizes[0], "MB", at_most=140)
    later = (sizes[-1] - sizes[0]) / (STEPS - 1)
    yield Figure("frozen model, each later checkpoint", later, "MB", at_most=1)
    peer = f"the first: {times[0]:.2f} s; torch.save: {statistics.median(plain_times):.2f} s"
    later_s = statistics.median(times[1:])
    yield Figure("frozen model, time of a later checkpoint", later_s, "s", detail=peer)


def plain_save_s(model, optimizer, path):
    import torch

    from samerun._storage.atomic import sync

    start = time.perf_counter()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    sync(path)
    elapsed_s = time.perf_counter() - start
    path.unlink()
    return elapsed_s
