"""DiLoCo beside `Run` and DDP on slow links, and the bytes that `bits=` saves. It needs root.

Two ranks, on the links of `links.py`, train a small GPT on Shakespeare. Every loop takes the same
steps with the same tokens a step, clipping and AdamW, and they take turns every LOCAL_STEPS steps.
Bytes are those that the busier interface sent, with TCP's headers.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from links import MICRO, RATE, on_links

from replicating.common import SEEDS, mean_and_each

from measure import Figure

TEXT = Path(os.environ.get("SAMERUN_SAMPLE_FILES", ""), "text/tinyshakespeare.txt")
ROUNDS, LOCAL_STEPS, CONTEXT, HELD_OUT = 10, 100, 64, 1000
FLOAT_BITS = 32
SMALL_MESSAGES = 1.02  # A round's other messages and its scales do not shrink with the bits.


def figures():
    if os.geteuid() or not TEXT.exists():
        print(f"diloco needs root, and text/{TEXT.name} in SAMERUN_SAMPLE_FILES.", file=sys.stderr)
        return
    yield from bits_figures()
    yield from training_figures()


def on_ranks(ranks, rate, function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        python = "env", f"PYTHONPATH={Path(__file__).parents[1]}", sys.executable
        command = [*python, __file__, function.__name__, json.dumps([folder, *arguments])]
        return json.loads(on_links(ranks, rate, command).splitlines()[-1])


def bits_figures():
    for ranks, replicas in (2, 2), (2, 8), (4, 4):
        floats, *rounded = on_ranks(ranks, None, bytes_of_a_round, replicas)
        for bits, sent in zip((16, 8), rounded, strict=True):
            work = f"bytes, floats / {bits} bits: {replicas} replicas, {ranks} ranks"
            detail = f"{floats / 1e6:.2f} against {sent / 1e6:.2f} MB"
            least = round(FLOAT_BITS / bits / SMALL_MESSAGES, 2)
            yield Figure(work, floats / sent, "x", at_least=least, detail=detail)


def training_figures():
    runs = [on_ranks(2, RATE, train, seed) for seed in SEEDS]
    for name in runs[0]:
        seconds, sent, losses = zip(*(run[name] for run in runs), strict=True)
        detail = f"{mean_and_each(seconds, '.1f')} s, {statistics.mean(sent) / 1e6:.2f} MB"
        detail += f", loss {mean_and_each(losses)}"
        yield Figure(f"held-out loss, {name}", statistics.mean(losses), "", detail=detail)
    for peer in ("Run", "DDP"):
        fewer = min(run[peer][1] / run["DiLoCo"][1] for run in runs)
        yield Figure(f"bytes, {peer} / DiLoCo", fewer, "x", at_least=50)


def cost_of(work):
    """Return the seconds that `work()` takes on all ranks, and the most bytes that one sends."""
    import torch
    import torch.distributed as dist

    def finished():
        dist.all_reduce(torch.zeros(1))
        sent = Path("/proc/net/dev").read_text().partition("wire:")[2].split()[8]
        return torch.tensor([time.perf_counter(), int(sent)], dtype=torch.float64)

    start = finished()
    work()
    dist.all_reduce(cost := finished() - start, dist.ReduceOp.MAX)
    return cost


def diloco(folder, model, loaders, steps, before_update=None, bits=None):
    """Take a round for each `next`."""
    import torch

    from samerun.torch import Replicas

    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    options = {"model": model, "optimizer": outer, "local_optimizer": torch.optim.AdamW}
    options |= {"keep_local_state": True, "weighting": "equal", "checkpoint_every": None}
    replicas = Replicas(f"{folder}/diloco-{bits}", loaders=loaders, bits=bits, **options)
    yield
    for round in replicas.rounds(until=10**6):
        replicas.train(round, model, steps=steps, before_update=before_update)
        outer.step()
        yield outer.zero_grad()


def bytes_of_a_round(folder, replicas):
    import samerun as sr
    from samerun._demo.gpt import Gpt

    data = sr.tokens(TEXT, length=CONTEXT + 1, dtype="uint8")
    order = {"global_batch_size": 1, "shuffle": True, "output": "torch"}
    loaders = {str(n): sr.Loader(data, seed=n, **order) for n in range(replicas)}
    sent = []
    for bits in (None, 16, 8):
        sr.seed_all(0)
        loop = diloco(folder, Gpt(width=256, layers=2, context=CONTEXT), loaders, 1, bits=bits)
        next(loop)
        sent.append(statistics.median(float(cost_of(loop.__next__)[1]) for _ in range(3)))
        loop.close()
    return sent


def train(folder, seed):
    """Return the seconds, the bytes and the held-out loss of each loop."""
    import torch

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run

    data = sr.tokens(TEXT, length=CONTEXT + 1, dtype="uint8")
    rows = range(len(data) - HELD_OUT)
    order = {"shuffle": True, "seed": seed, "last_batch": "drop", "output": "torch"}

    def set_rate(optimizer, step):
        share = min((step + 1) / 20, 1 - step / (ROUNDS * LOCAL_STEPS))
        optimizer.param_groups[0]["lr"] = 3e-3 * share

    def parts(model):
        sizes = {"global_batch_size": 2 * MICRO, "micro_batch_size": MICRO}
        return torch.optim.AdamW(model.parameters()), sr.Loader(data.select(rows), **sizes, **order)

    def with_ddp(model):
        optimizer, loader = parts(model)
        ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        yield
        for step in loader.steps(until=10**6):
            [micro] = step.micro_batches
            sr.seed_all(micro.seed)
            total, tokens = ddp(micro.batch)
            (total / tokens).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            set_rate(optimizer, step.number)
            optimizer.step()
            optimizer.zero_grad()
            if (step.number + 1) % LOCAL_STEPS == 0:
                yield

    def with_run(model):
        optimizer, loader = parts(model)
        options = {"optimizer": optimizer, "loader": loader, "checkpoint_every": None}
        run = Run(f"{folder}/run", model=model, **options)
        yield
        for step in run.steps(until=10**6):
            run.backward(step, model)
            run.clip_grad_norm(1.0)
            set_rate(optimizer, step.number)
            optimizer.step()
            optimizer.zero_grad()
            if (step.number + 1) % LOCAL_STEPS == 0:
                yield

    def with_diloco(model, bits=None):
        def before_update(local):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            set_rate(local.optimizer, local.number)

        halves = {str(n): data.select(rows[n::2]) for n in range(2)}
        loaders = {
            n: sr.Loader(half, global_batch_size=MICRO, **order) for n, half in halves.items()
        }
        return diloco(folder, model, loaders, LOCAL_STEPS, before_update, bits)

    makers = {"DDP": with_ddp, "Run": with_run, "DiLoCo": with_diloco}
    makers["DiLoCo, 8 bits"] = lambda model: with_diloco(model, bits=8)
    models, loops, costs = {}, {}, dict.fromkeys(makers, 0)
    for name, make in makers.items():
        sr.seed_all(seed)
        models[name] = Gpt(width=64, layers=2, context=CONTEXT)
        loops[name] = make(models[name])
        next(loops[name])  # Each loop first yields once it is built, off the clock.
    for _ in range(ROUNDS):
        for name, loop in loops.items():
            costs[name] += cost_of(loop.__next__)

    held_out = torch.stack([torch.tensor(data[row]) for row in range(len(rows), len(data))])
    results = {}
    for name, model in models.items():
        loops[name].close()
        with torch.no_grad():
            total, tokens = model.eval()(held_out)
        results[name] = *costs[name].tolist(), float(total) / tokens
    return results


if __name__ == "__main__":
    from samerun.torch import init

    init()
    function = {"train": train, "bytes_of_a_round": bytes_of_a_round}[sys.argv[1]]
    print(json.dumps(function(*json.loads(sys.argv[2]))), flush=True)
