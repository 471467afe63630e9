"""`training.py FOLDER`: a small `Run` that knows of no launcher, and obeys FOLDER/orders.json.

pause_before_run: wait where no handler for SIGTERM is set yet, while the order stands.
pause_at: wait in that step, until the order changes or SIGTERM has come.
hang_at: as `pause_at`, on rank 1 alone and in the first attempt alone.
"""

import json
import os
import select
import signal
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])


def order(name):
    path = FOLDER / "orders.json"
    return json.loads(path.read_text()).get(name) if path.exists() else None


def pause(name, value, notice):
    if order(name) != value:
        return
    # Python writes to this pipe for each signal that has a handler, whoever set that.
    heard, told = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(told)
    sys.stdout.write(f"{notice}\n")
    sys.stdout.flush()
    (FOLDER / "paused").touch()
    while order(name) == value and not select.select([heard], [], [], 0.05)[0]:
        pass


def main():
    pause("pause_before_run", True, "paused before the run")

    import torch

    import samerun as sr
    from samerun.torch import Run

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    rows = list(torch.randn(50, 4))
    loader = sr.Loader(rows, global_batch_size=12, micro_batch_size=2, shuffle=True)
    run = Run(FOLDER / "run", model=model, optimizer=optimizer, loader=loader, checkpoint_every=4)
    world = sr.World.detect()
    who = f"rank {world.rank} of {world.world_size}"
    for step in run.steps(until=16):
        pause("pause_at", step.number, f"{who} paused at {step.number}")
        if world.rank == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
            pause("hang_at", step.number, f"{who} hangs")
        run.backward(step, lambda batch: (model(batch) - batch.sum(1, True)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    sys.stdout.write(f"{who} ends on {run.digest()}\n")


if __name__ == "__main__":
    main()
