"""Two ranks on a link of 200 Mbit/s. Rank 0 prints what each of several runs gave and said.

Run it inside a sandbox, with the benchmarks on the path. Started as a rank, it makes no links.
"""

import json
import logging.handlers
import os
import sys
import time
from pathlib import Path

from links import RATE, on_links

if "RANK" not in os.environ:
    print(on_links(2, RATE, [sys.executable, *sys.argv]))
    sys.exit()

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samerun as sr
from samerun.torch import Run, init

init()
mesh, said = init_device_mesh("cpu", (2,)), logging.handlers.BufferingHandler(100)
logging.getLogger("samerun").addHandler(said)


def bytes_sent():
    dist.all_reduce(torch.zeros(1))
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    return int(Path("/proc/net/dev").read_text().partition(f"{interface}:")[2].split()[8])


def train(name, count=4, width=512, per_round=1, slow=(), is_sharded=False, **options):
    """Each rank has `count` micro-batches. Those whose index is in `slow` take 40 ms longer."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in "ab"))
    if is_sharded:
        fully_shard(model, mesh=mesh)
        model.set_reshard_after_backward(False)
        options["mesh"] = mesh
    rows = torch.arange(2.0 * count).repeat(width, 1).T.repeat(6, 1)
    sizes = {"global_batch_size": 2 * count, "micro_batch_size": 1}
    loader = sr.Loader(rows, **sizes, micro_batches_per_round=per_round, shuffle=False)
    options |= {"optimizer": torch.optim.SGD(model.parameters(), lr=0.0), "loader": loader}
    run = Run(Path(sys.argv[1], name), model=model, checkpoint_every=None, **options)

    def loss(batch):
        time.sleep(0.04 * (int(batch[0, 0]) in slow))
        return model(torch.as_tensor(batch)).mean()

    for step in run.steps(6):
        before = bytes_sent()
        run.backward(step, loss)
        gradients = (bytes_sent() - before) / (8 * width**2)
        options["optimizer"].step()
        options["optimizer"].zero_grad()
    notices = [record.getMessage() for record in said.buffer]
    said.flush()
    assert not notices or dist.get_rank() == 0
    return name, {"notices": notices, "gradients": gradients}


results = [
    train("ordered"),
    # Its one wait a step is for half the gradients, and must stay above 20 ms on busy cores too.
    train("sharded", count=2, width=1024, is_sharded=True),
    train("two a round", per_round=2),
    train("one round", count=1),
    train("pairwise", summation="pairwise"),
    train("pairwise in two rounds", count=3, summation="pairwise"),
    train("a slow rank", width=8, slow=(1, 3, 5)),
    train("ranks slow in turn", width=8, slow=(0, 3, 4)),
]
print(json.dumps(dict(results)))
