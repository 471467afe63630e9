"""`plan_memory`: its predictions against measured memory, and its picks against all other plans.

Tensors are counted by `counting.c`, and the process by its peak of resident memory, from before
planning. Every run clips its gradients and writes checkpoints. A plan counts a checkpoint's copy
beside the peak of a pass, which it meets only if the write lasts that long. So such a plan runs
twice: with each write held up for 3 s, and with this disk as it is.

The exhaustive search times, on 2 ranks, each choice that fits a budget with the least offload that
lets it. The least of many noisy times is too low, so its three fastest and the planner's pick are
then timed again, in turns.
"""

import statistics
import subprocess
import tempfile
from pathlib import Path

from planning.ranks import choices_at, launch, memory_of, sizing, times_of

from measure import Figure

MODELS = "GPT", "convnet", "Llama"
TRIMS_HEAP = 4  # The place of that field in a choice.


def figures():
    seconds, peak = launch(1, sizing)
    yield Figure("sizing a Llama of 7B: time", seconds, "s", at_most=60)
    yield Figure("sizing a Llama of 7B: the process's peak", peak / 1e9, "GB", at_most=2)
    with tempfile.TemporaryDirectory() as folder:
        counter = f"{folder}/counting.so"
        source = Path(__file__).with_name("counting.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", counter], check=True)
        for model in MODELS:
            yield from memory(model, counter)
    for model in MODELS:
        yield from speed(model)


def memory(model, counter):
    errors, uses, on_fast_disk = [], [], []

    def error_of(ranks, **options):
        found = launch(ranks, memory_of, preload=counter, model=model, **options)
        uses.append(found["growth"] / found["peak"])
        return 100 * (found["predicted"] / found["tensors"] - 1)

    for ranks in (1, 2):
        for budget, *_ in launch(ranks, choices_at, model=model):
            errors.append(error_of(ranks, memory=budget))
        errors.append(error_of(ranks, memory="1TB", write_s=3))
        on_fast_disk.append(error_of(ranks, memory="1TB", steps=20))
    detail = f"{min(errors):+.1f} to {max(errors):+.1f}, in {len(errors)} plans"
    worst = max(map(abs, errors))
    yield Figure(f"{model}: error of the tensors' peak", worst, "%", at_most=5, detail=detail)
    work = f"{model}: the same, if checkpoints end early"
    yield Figure(work, max(on_fast_disk, key=abs), "%", at_most=5)
    detail = f"{min(uses):.2f} at the least"
    yield Figure(f"{model}: memory taken / peak_bytes", max(uses), "x", at_most=1, detail=detail)


def speed(model):
    budgets = launch(2, choices_at, model=model)
    first = timed(model, [choice for *_, fitting in budgets for choice in fitting], steps=1)
    for budget, picked, fitting in budgets:
        finalists = [picked, *sorted(fitting, key=lambda choice: first[str(choice)])[:3]]
        rounds = [timed(model, finalists, steps=3) for _ in range(3)]
        times = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        ours, best = times[str(picked)], min(times.values())
        kinds = f"{describe(picked)}; best {describe(min(finalists, key=lambda c: times[str(c)]))}"
        detail = f"{ours * 1e3:.0f} against {best * 1e3:.0f} ms, of {len(fitting)}: {kinds}"
        work = f"{model} in {budget / 1e6:.0f} MB: step / the best plan's"
        yield Figure(work, ours / best, "x", at_most=1.1, detail=detail)


def timed(model, choices, steps):
    times = {}
    for trims_heap in (False, True):
        alike = {str(choice): choice for choice in choices if choice[TRIMS_HEAP] == trims_heap}
        if alike:
            found = launch(2, times_of, model=model, choices=list(alike.values()), steps=steps)
            times.update(zip(alike, found, strict=True))
    return times


def describe(choice):
    sharding, recomputed, gathered, offloaded, *_ = choice
    return f"{sharding} r{len(recomputed)} g{len(gathered)} o{offloaded}"
