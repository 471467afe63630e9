"""What the planner's suites run on each rank. Rank 0 prints the result as JSON."""

import ctypes
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PASSES = 3


def launch(ranks, function, *, preload="", may_fail=False, **arguments):
    """Return what `function` returns, or with `may_fail` None if a rank fails."""
    command = [sys.executable, "-m", "samerun", "launch", "-n", str(ranks), "--max-restarts=0"]
    ended = subprocess.run(
        [*command, __file__, function.__name__, json.dumps(arguments)],
        env=os.environ | {"LD_PRELOAD": preload, "HF_HUB_OFFLINE": "1"},
        text=True,
        capture_output=True,
    )
    if ended.returncode and not (may_fail and re.search("allocate memory|bad_alloc", ended.stderr)):
        raise RuntimeError(ended.stderr)
    return None if ended.returncode else json.loads(ended.stdout.splitlines()[-1])


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def of_all_ranks(value):
    import torch.distributed as dist

    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def planned(model, sizes, memory, **options):
    import torch.distributed as dist
    from models import MODELS

    import samerun as sr
    from samerun.torch import plan_memory

    sr.seed_all(0)
    model = MODELS[model](**sizes)
    options = {"micro_batches": PASSES * dist.get_world_size(), **options}
    return model, plan_memory(**model._asdict(), memory=memory, **options)


def with_choice(model, plan, choice):
    """Return a plan for a choice that the planner has not made."""
    from samerun.torch._planner.costs import Choice
    from samerun.torch._planner.plan import Basis, Plan, basis_of

    old = basis_of(plan)
    choice = Choice(*(tuple(each) if isinstance(each, list) else each for each in choice))
    return Plan(model.make_model, Basis(old.folder, old.profile, old.machine, choice, old.memory))


def loader_for(model):
    import torch.distributed as dist

    import samerun as sr

    rows = len(model.batch)
    count = PASSES * dist.get_world_size()
    data = model.batch.repeat(count, *[1] * (model.batch.ndim - 1))
    return sr.Loader(data, global_batch_size=count * rows, micro_batch_size=rows)


def train(model, plan, steps, folder, **options):
    """Yield each step's seconds, as the slowest rank has them."""
    from samerun.torch import Run

    net = plan.build()
    optimizer = model.make_optimizer(net.parameters())
    run = Run(
        folder, model=net, optimizer=optimizer, loader=loader_for(model), plan=plan, **options
    )
    for step in run.steps(steps):
        start = time.perf_counter()
        run.backward(step, lambda batch: model.loss_fn(net, batch))
        run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield max(of_all_ranks(time.perf_counter() - start))
    run.digest()


def memory_of(model, memory, folder, steps=5, write_s=0, **sizes):
    """Train, with checkpoints, and return the predictions beside what the fullest rank took."""
    from models import MODELS

    from samerun.torch._checkpoints import format as checkpoint_format
    from samerun.torch._planner.plan import basis_of

    write = checkpoint_format.write_pieces
    checkpoint_format.write_pieces = lambda *arguments: (time.sleep(write_s), write(*arguments))
    MODELS[model](**sizes)  # Importing the model's library is no part of a plan.
    Path("/proc/self/clear_refs").write_text("5")  # The peak of resident memory starts anew.
    resident = status("VmRSS")
    model, plan = planned(model, sizes, memory)
    counts = [ctypes.c_size_t(), ctypes.c_size_t()]
    if os.environ["LD_PRELOAD"]:
        counts = [
            ctypes.c_size_t.in_dll(ctypes.CDLL(None), f"counted_{n}") for n in ("now", "peak")
        ]
    tensors = counts[1].value = counts[0].value
    list(train(model, plan, steps, folder, checkpoint_every=2))
    basis = basis_of(plan)
    return {
        "choice": basis.choice,
        "peak": plan.peak_bytes,
        "predicted": plan.peak_bytes - basis.costs.parts(basis.choice)["margin"],
        "tensors": max(of_all_ranks(counts[1].value - tensors)),
        "growth": max(of_all_ranks(status("VmHWM") - resident)),
    }


def choices_at(model, folder):
    """Return three budgets, each with the planner's choice and all that fit with least offload.

    They lie between the least memory and what the fastest plan takes with a trimmed heap.
    """
    from samerun.torch._planner import search
    from samerun.torch._planner.plan import basis_of

    roomy = basis_of(planned(model, {}, "1TB")[1])
    least = search.least_memory(roomy.profile, roomy.machine)
    most = roomy.costs.peak(roomy.choice._replace(saves_in_background=False, trims_heap=True))
    found = []
    for memory in (int(least + share * (most - least)) for share in (0.1, 0.5, 1.0)):
        fitting = []
        for costs, choice, shares in search.candidates(roomy.profile, roomy.machine):
            offloading = (choice._replace(offloaded=share) for share in shares)
            fitting += [each for each in offloading if costs.peak(each) <= memory][:1]
        picked = search.fastest(roomy.profile, roomy.machine, memory)
        found.append((memory, picked._replace(saves_in_background=False), fitting))
    return found


def times_of(model, choices, steps, folder):
    """Return the median step of each choice. They must agree in `trims_heap`, which is for good."""
    model, plan = planned(model, {}, "1TB")
    medians = []
    for number, choice in enumerate(choices):
        loop = train(model, with_choice(model, plan, choice), steps + 2, f"{folder}/{number}")
        medians.append(statistics.median([next(loop) for _ in range(steps + 1)][1:]))
        loop.close()
    return medians


def sizing(folder):
    start = time.perf_counter()
    sizes = {"width": 4096, "layers": 32, "rows": 1, "context": 2048, "vocabulary": 32000}
    planned("Llama", sizes, "24GB", ranks=8, micro_batches=None)
    return time.perf_counter() - start, status("VmHWM")


def capped(system, layers, memory, folder):
    """Train two steps, where a rank cannot add more than `memory` to what its imports took."""
    import peers

    work = getattr(peers, system)(layers, memory, folder)
    next(work)
    limit = status("VmData") + memory
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return next(work)


if __name__ == "__main__":
    import torch.distributed as dist

    from samerun.torch import init

    init()
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as own:
        result = globals()[sys.argv[1]](folder=of_all_ranks(own)[0], **json.loads(sys.argv[2]))
        of_all_ranks(None)
    if dist.get_rank() == 0:
        print(json.dumps(result))
