"""A script to sweep whose work is sleep, so that two cores can play four devices.

Its start is padded to `START_S`, so that ranks that import torch on one core take no longer.
"""

import argparse
import time

MICRO_BATCHES = 4
START_S = 10


def loss(x, steps):
    return (x - 0.3) ** 2 + 1 / steps


def micro_batch_s(x):
    return 0.1 + 0.1 * x


def main():
    ready_at = time.monotonic() + START_S
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    x = parser.parse_args().x
    import numpy as np
    import torch

    import samerun as sr
    from samerun.torch import Run

    sr.seed_all(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = np.ones((64, 4), np.float32)
    loader = sr.Loader(data, global_batch_size=MICRO_BATCHES, micro_batch_size=1)
    run = Run("sleeping", model=model, optimizer=optimizer, loader=loader)
    time.sleep(max(ready_at - time.monotonic(), 0))

    def sleep(batch):
        time.sleep(micro_batch_s(x))
        return model(torch.as_tensor(batch)).square().sum(), len(batch)

    for step in run.steps(until=1000):
        run.backward(step, sleep)
        optimizer.step()
        optimizer.zero_grad()
        run.log({"score": loss(x, step.number + 1)})


if __name__ == "__main__":
    main()
