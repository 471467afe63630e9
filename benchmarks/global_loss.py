"""A rank's peak memory and work with `global_loss=`, beside one pass over the whole batch.

Two towers of convolutions embed 1,024 images of 3 x 96 x 96, in micro-batches of 16. Memory is the
growth of the peak resident size after the model is built. Work is the CPU time of the thread that
trains, so it does not depend on how many cores the ranks share.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time

from measure import Figure

BATCH, MICRO, STEPS = 1024, 16, 2


def figures():
    whole = launch(1, "whole")
    for ranks in (1, 2, 4):
        ours = launch(ranks, "samerun")
        for name, unit in (("memory", "MB"), ("work", "s")):
            work = f"{name} of a rank of {ranks} / whole-batch loop"
            detail = f"{ours[name]:.4g} against {whole[name]:.4g} {unit}"
            yield Figure(work, ours[name] / whole[name], "x", detail=detail)


def launch(ranks, mode):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "samerun", "launch", "-n", str(ranks), __file__]
        return json.loads(subprocess.check_output([*command, folder, mode]).splitlines()[-1])


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(folder, mode):
    import torch
    from torch import nn

    import samerun as sr
    from samerun.torch import Run, init

    def tower():
        layers = nn.Conv2d(3, 16, 3, 2), nn.GELU(), nn.Conv2d(16, 32, 3, 2), nn.GELU()
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())

    def encode(images):
        return model[0](images), model[1](images.flip(3))

    def contrast(left, right):
        return nn.functional.cross_entropy(left @ right.T, torch.arange(len(left)))

    init()
    model = nn.ModuleList([tower(), tower()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = sr.Dataset(torch.arange(BATCH * STEPS)).map(lambda _: torch.rand(3, 96, 96))
    micro = BATCH if mode == "whole" else MICRO
    loader = sr.Loader(data, global_batch_size=BATCH, micro_batch_size=micro, output="torch")
    run = Run(folder, model=model, optimizer=optimizer, loader=loader)
    memory_before, start = peak_mb(), time.thread_time()
    for step in loader.steps(STEPS) if mode == "whole" else run.steps(STEPS):
        if mode == "whole":
            contrast(*encode(step.batch)).backward()
        else:
            run.backward(step, encode, global_loss=contrast)
        optimizer.step()
        optimizer.zero_grad()
        used = {"memory": peak_mb() - memory_before, "work": (time.thread_time() - start) / STEPS}
    if torch.distributed.get_rank() == 0:
        print(json.dumps(used))


if __name__ == "__main__":
    main(*sys.argv[1:])
