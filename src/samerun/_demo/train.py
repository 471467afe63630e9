"""One training, trained in one of three ways. Rank 0 reports on stdout, in lines of JSON."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import math
import os
import signal
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import samerun as sr
from samerun._demo import GLOBAL_BATCH_SIZE, MICRO_BATCH_SIZE, WINDOW
from samerun._demo.gpt import Gpt
from samerun.torch import Run, init

Losses = Iterator[tuple[int, float]]


class Training:
    def __init__(self, args: argparse.Namespace) -> None:
        torch.set_num_threads(1)
        sr.seed_all(0)
        self.args = args
        self.model = Gpt(width=64, layers=2, context=WINDOW - 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=6e-3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer,
            lambda step: min(1, (step + 1) / 10) * (1 + math.cos(math.pi * step / args.steps)) / 2,
        )
        self.loader = sr.Loader(
            sr.tokens(args.text, length=WINDOW, dtype="uint8"),
            global_batch_size=GLOBAL_BATCH_SIZE,
            micro_batch_size=MICRO_BATCH_SIZE,
            shuffle=True,
            seed=7,
            last_batch="drop",  # DDP would hang on a short batch.
            output="torch",
            world=sr.World(rank=0, world_size=1) if args.way == "plain" else None,
        )

    def update(self) -> None:
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def scale_and_clip(self, factor: float) -> None:
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        clip_grad_norm_(self.model.parameters(), 1.0, foreach=False)


def plain(training: Training) -> Losses:
    """The reference: one process, with gradient accumulation."""
    for step in training.loader.steps(until=training.args.steps):
        loss, count = 0.0, 0
        for micro in step.micro_batches:
            sr.seed_all(micro.seed)
            total, n = training.model(micro.batch)
            total.backward()
            loss, count = loss + total.item(), count + n
        training.scale_and_clip(1.0 / count)
        training.update()
        yield step.number, loss / count


def exact(training: Training) -> Losses:
    """samerun, on however many ranks were started, from wherever the folder's run stands."""
    run = Run(
        training.args.folder,
        model=training.model,
        optimizer=training.optimizer,
        loader=training.loader,
        extras={"scheduler": training.scheduler},
        checkpoint_every=max(1, training.args.steps // 5),
    )
    for step in run.steps(until=training.args.steps):
        if step.number == training.args.kill_at and training.loader.world.rank == 1:
            report(killed=step.number, pid=os.getpid())
            os.kill(os.getpid(), signal.SIGKILL)
        loss = run.backward(step, training.model)
        run.clip_grad_norm(1.0)
        training.update()
        yield step.number, loss


def ddp(training: Training) -> Losses:
    """Stock DDP, given the same batches and dropout, so that only its sums differ."""
    init()
    model = DistributedDataParallel(training.model)
    for step in training.loader.steps(until=training.args.steps):
        sums = torch.zeros(2, dtype=torch.float64)
        for micro in step.micro_batches:
            sr.seed_all(micro.seed)
            with contextlib.nullcontext() if micro is step.micro_batches[-1] else model.no_sync():
                total, n = model(micro.batch)
                total.backward()
            sums += torch.tensor([total.item(), n], dtype=torch.float64)
        dist.all_reduce(sums)
        loss, count = sums.tolist()
        training.scale_and_clip(dist.get_world_size() / count)  # DDP has averaged over the ranks.
        training.update()
        yield step.number, loss / count


def digest(model: torch.nn.Module) -> str:
    """Hash the weights without samerun's help, in the same way for all three runs."""
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()


def report(**fields: object) -> None:
    os.write(1, json.dumps(fields).encode() + b"\n")  # One write: two ranks share the pipe.


def main() -> None:
    ways = {"plain": plain, "exact": exact, "ddp": ddp}
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=ways)
    parser.add_argument("text")
    parser.add_argument("folder")
    parser.add_argument("steps", type=int)
    parser.add_argument("--kill-at", type=int)
    training = Training(parser.parse_args())
    is_first = training.loader.world.rank == 0
    for number, loss in ways[training.args.way](training):
        if is_first:
            report(step=number, loss=loss)
    if is_first:
        report(digest=digest(training.model))


if __name__ == "__main__":
    main()
