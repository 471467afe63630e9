"""`Run` against DDP and stock FSDP2 on slow links: a step's time, and the bytes that a rank sends.

Each rank has a network namespace of its own, on a bridge, and `tc` limits its link in both
directions. The loops train the 1.7M-parameter GPT, and take turns step by step. A timed step is a
batch from `steps()`, its passes, the sum and AdamW's update, until the slowest rank is done. DDP
uses `no_sync`. Bytes are those of the busiest rank's interface, with TCP's headers. It needs root.

To time one case, give its ranks, micro-batches a rank, steps and loops:

    python benchmarks/links.py 2 4 5 DDP pairwise
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Figure

RATE, MICRO = "200mbit", 8
# Each loop of `Run`, with its peer.
PEERS = dict.fromkeys(["ordered", "pairwise", "4 a round"], "DDP")
PEERS |= dict.fromkeys(["sharded ordered", "sharded pairwise"], "FSDP2")
# The micro-batches of a rank, and the steps that each loop takes after a first.
TIMED = [
    (1, {"DDP": 21, "ordered": 21, "FSDP2": 2, "sharded ordered": 2}),
    (4, {"DDP": 11, "ordered": 1, "pairwise": 11}),
    (16, {"DDP": 5, "pairwise": 5}),
]
TIMED_ON_TWO = [
    (16, {"DDP": 1, "ordered": 1}),
    (4, {"FSDP2": 1, "sharded ordered": 1, "sharded pairwise": 1}),
]
COUNTED = [(count, {"DDP": 1, "pairwise": 1}) for count in (3, 15)]
COUNTED += [(6, {"DDP": 1, "pairwise": 1, "ordered": 1, "4 a round": 1})]
DDP_BYTES = 1.01  # The step's small messages and the buckets' padding come on top of the gradient.


def figures():
    if os.geteuid():
        print("links: left out, since network namespaces need root.")
        return
    for ranks in (2, 3, 4):
        yield from timed(ranks, TIMED + TIMED_ON_TWO * (ranks == 2))
    yield from counted(3, 5, 7)


def counted(*sizes):
    for ranks in sizes:
        for count, name, (_, sent), (_, theirs) in compare(ranks, COUNTED, rate=None):
            limit = round((math.log2(count) + 2) / 2, 2) if name == "pairwise" else None
            figure = bytes_figure(f"{name} / DDP: {ranks} ranks x {count}", sent, theirs, limit)
            rounds = {"ordered": count, "4 a round": -(-count // 4), "pairwise": count.bit_count()}
            yield figure._replace(detail=f"{figure.detail}, modelled {(rounds[name] + 1) / 2} x")


def timed(ranks, cases):
    for count, name, ours, theirs in compare(ranks, cases, RATE):
        work = f"{name} / {PEERS[name]}: {ranks} ranks x {count}"
        has_target = name == "pairwise" or (name == "ordered" and count == 1)
        detail = f"{ours[0]:.3f} against {theirs[0]:.3f} s at {RATE}"
        limit = 1.0 if has_target else None
        yield Figure(f"time, {work}", ours[0] / theirs[0], "x", at_most=limit, detail=detail)
        yield bytes_figure(work, ours[1], theirs[1], DDP_BYTES if has_target else None)


def bytes_figure(work, sent, theirs, limit):
    detail = f"{sent / 1e6:.2f} against {theirs / 1e6:.2f} MB"
    return Figure(f"bytes, {work}", sent / theirs, "x", at_most=limit, detail=detail)


def compare(ranks, cases, rate):
    """Yield the seconds and bytes of each loop of `Run`, and those of its peer."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--rank", folder, json.dumps([cases, bool(rate)])]
        results = json.loads(on_links(ranks, rate, command).splitlines()[-1])
    for (count, _), costs in zip(cases, results, strict=True):
        for name in filter(PEERS.__contains__, costs):
            yield count, name, costs[name], costs[PEERS[name]]


def on_links(ranks, rate, command):
    """Run a command as each rank, on links of that rate, if any. Return rank 0's output."""
    with contextlib.ExitStack() as stack:

        def start(*words, **options):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(words, **pipes, **options))
            stack.callback(process.kill)
            return process

        def new_namespace():
            holder = start("unshare", "--net", "sh", "-c", "echo; exec cat")
            holder.stdout.readline()
            return holder.pid, ["nsenter", f"--target={holder.pid}", "--net"]

        def run(inside, *lines):
            subprocess.run([*inside, "sh", "-ec", "\n".join(lines)], check=True)

        limit = f"tc qdisc add dev {{}} root tbf rate {rate} burst 128kb latency 200ms"
        limit = limit if rate else ""
        _, switch = new_namespace()
        run(switch, "ip link add switch type bridge", "ip link set switch up")
        variables = os.environ | {"WORLD_SIZE": str(ranks), "LOCAL_RANK": "0"}
        variables |= {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1"}
        variables |= {"GLOO_SOCKET_IFNAME": "wire", "CUDA_VISIBLE_DEVICES": ""}
        processes = []
        for rank in range(ranks):
            (pid, node), port = new_namespace(), f"port{rank}"
            cable = f"ip link add {port} type veth peer name wire netns {pid}"
            run(switch, cable, f"ip link set {port} master switch up", limit.format(port))
            address = f"ip address add 10.0.0.{rank + 1}/24 dev wire"
            run(node, address, "ip link set lo up", "ip link set wire up", limit.format("wire"))
            processes.append(start(*node, *command, env=variables | {"RANK": str(rank)}))
        outputs = [process.communicate()[0] for process in processes]
        if failed := [rank for rank, process in enumerate(processes) if process.returncode]:
            raise RuntimeError(f"The ranks {failed} have failed.")
        return outputs[0]


def rank_main(folder, cases, is_timed):
    import numpy as np
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import samerun as sr
    from samerun._demo.gpt import Gpt
    from samerun.torch import Run, init

    init()
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",))
    micro, context = (MICRO, 64) if is_timed else (1, 2)  # Bytes do not depend on the rows.

    def build(count, is_sharded, per_round=1):
        sr.seed_all(0)
        model = Gpt(width=256, layers=2, context=context)
        for part in (*model.blocks, model) * is_sharded:
            fully_shard(part, mesh=mesh)
        data = np.random.default_rng(0).integers(256, size=(1 << 14, context + 1), dtype=np.uint8)
        sizes = {"global_batch_size": ranks * count * micro, "micro_batch_size": micro}
        loader = sr.Loader(data, **sizes, micro_batches_per_round=per_round, output="torch")
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4), loader

    def with_run(name, count):
        is_sharded = name.startswith("sharded")
        model, optimizer, loader = build(count, is_sharded, 4 if name == "4 a round" else 1)
        options = {"model": model, "optimizer": optimizer, "loader": loader}
        options |= {"mesh": mesh} if is_sharded else {}
        options |= {"summation": "pairwise"} if name.endswith("pairwise") else {}
        run = Run(f"{folder}/{name}-{count}", **options, checkpoint_every=None)
        for step in run.steps(until=10**6):
            run.backward(step, model)
            optimizer.step()
            yield optimizer.zero_grad()

    def with_peer(name, count):
        model, optimizer, loader = build(count, is_sharded=name == "FSDP2")
        if name == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        for step in loader.steps(until=10**6):
            for each in step.micro_batches:
                sends = name == "FSDP2" or each is step.micro_batches[-1]
                with contextlib.nullcontext() if sends else model.no_sync():
                    total, terms = model(each.batch)
                    (total / (terms * count)).backward()
            optimizer.step()
            yield optimizer.zero_grad()

    def finished():
        dist.all_reduce(torch.zeros(1))
        lines = Path("/proc/net/dev").read_text().splitlines()
        [sent] = [line.partition(":")[2].split()[8] for line in lines if "wire:" in line]
        return np.array([time.perf_counter(), int(sent)])

    def measure(count, steps):
        loops = {name: (with_run if name in PEERS else with_peer)(name, count) for name in steps}
        costs = {name: [] for name in loops}
        next(loops.get("DDP", iter([None])))  # DDP makes its buckets anew in its second step.
        for number in range(1 + max(steps.values())):
            for name in [name for name in loops if number <= steps[name]]:
                start = finished()
                next(loops[name])
                costs[name].append(finished() - start)
        medians = {}
        for name, loop in loops.items():
            loop.close()
            seconds, sent = map(statistics.median, zip(*costs[name][1:], strict=True))
            dist.all_reduce(busiest := torch.tensor(sent), dist.ReduceOp.MAX)
            medians[name] = seconds, float(busiest)
        return medians

    print(json.dumps([measure(*case) for case in cases]), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        rank_main(sys.argv[2], *json.loads(sys.argv[3]))
    else:
        ranks, count, steps = map(int, sys.argv[1:4])
        print(*timed(ranks, [(count, dict.fromkeys(sys.argv[4:], steps))]), sep="\n")
