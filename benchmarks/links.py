"""The ordered sum against DDP on a slow link: a step's time, and the bytes that a rank sends.

Two ranks, each in a network namespace of its own, share a veth pair that `tc` limits in both
directions. They train the 1.7M-parameter GPT under DDP with `no_sync`, under `Run`, and under
`Run` with all of a rank's micro-batches in one round, taking turns step by step. It needs root.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Figure

RATE, MICRO = "200mbit", 8
STEPS = {1: 8, 4: 5, 16: 3}  # by the micro-batches of a rank
_SET_UP = """
ip link set lo up
until ip link show wire >/dev/null 2>&1; do sleep 0.05; done
ip address add "10.0.0.$((RANK + 1))/24" dev wire
ip link set wire up
tc qdisc add dev wire root tbf rate "$RATE" burst 128kb latency 200ms
exec "$@"
"""


def figures():
    if os.geteuid():
        print("links: left out, since network namespaces need root.")
        return
    for count, results in launch().items():
        seconds, sent = results["DDP"]
        for name in [name for name in results if name != "DDP"]:
            work, (own_seconds, own_sent) = f"{name}, {count} a rank / DDP", results[name]
            detail = f"{own_seconds:.2f} against {seconds:.2f} s at {RATE}"
            yield Figure(f"time: {work}", own_seconds / seconds, "x", detail=detail)
            detail = f"{own_sent / 1e6:.1f} against {sent / 1e6:.1f} MB"
            yield Figure(f"bytes: {work}", own_sent / sent, "x", detail=detail)


def launch():
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "RATE": RATE}
    shared |= {"GLOO_SOCKET_IFNAME": "wire", "CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "0"}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = ["unshare", "--net", "sh", "-ec", _SET_UP, "sh", sys.executable, __file__, folder]
        ranks = []
        for rank in "01":
            variables = os.environ | shared | {"RANK": rank}
            process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
            while os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                time.sleep(0.01)
        pair = ["name", "wire", "type", "veth", "peer", "name", "wire", "netns", str(ranks[1].pid)]
        subprocess.check_call(
            ["nsenter", f"--target={ranks[0].pid}", "--net", "ip", "link", "add", *pair]
        )
        return json.loads(ranks[0].communicate()[0].splitlines()[-1])


def main(folder):
    import numpy as np
    import torch
    import torch.distributed as dist

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run

    dist.init_process_group("gloo")

    def build(count, per_round=1):
        sr.seed_all(0)
        model = Gpt(width=256, layers=2, context=64)
        data = np.random.default_rng(0).integers(256, size=(1 << 14, 65), dtype=np.uint8)
        sizes = {"global_batch_size": 2 * count * MICRO, "micro_batch_size": MICRO}
        loader = sr.Loader(data, **sizes, micro_batches_per_round=per_round, output="torch")
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4), loader

    def with_run(count, per_round):
        model, optimizer, loader = build(count, per_round)
        objects = {"model": model, "optimizer": optimizer, "loader": loader}
        run = Run(f"{folder}/{count}-{per_round}", **objects, checkpoint_every=None)
        for step in run.steps(until=10**6):
            run.backward(step, model)
            optimizer.step()
            yield optimizer.zero_grad()

    def with_ddp(count):
        model, optimizer, loader = build(count)
        ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        for step in loader.steps(until=10**6):
            for micro in step.micro_batches:
                with contextlib.nullcontext() if micro is step.micro_batches[-1] else ddp.no_sync():
                    total, terms = ddp(micro.batch)
                    (total / (terms * count)).backward()
            optimizer.step()
            yield optimizer.zero_grad()

    def finished():
        dist.all_reduce(torch.zeros(1))
        [line] = [
            each for each in Path("/proc/net/dev").read_text().splitlines() if "wire:" in each
        ]
        return np.array([time.perf_counter(), int(line.partition(":")[2].split()[8])])

    results = {}
    for count, steps in STEPS.items():
        loops = {"DDP": with_ddp(count), "a round each": with_run(count, 1)}
        if count > 1:
            loops["one round"] = with_run(count, count)
        costs = {name: [] for name in loops}
        for _ in range(1 + steps):
            for name, loop in loops.items():
                start = finished()
                next(loop)
                costs[name].append(finished() - start)
        results[count] = {
            name: list(map(statistics.median, zip(*each[1:], strict=True)))
            for name, each in costs.items()
        }
        for loop in loops.values():
            loop.close()
    print(json.dumps(results), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
