"""Small training jobs, and the plain one-process loop that `Run` must equal."""

import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import samerun as sr
from samerun.torch import Run


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loader: sr.Loader
    loss_fn: Callable
    extras: dict = field(default_factory=dict)
    max_norm: float | None = 0.5
    before: Callable = lambda step: None
    zero_grad: Callable | None = None

    def update(self, step):
        self.optimizer.step()
        if "scheduler" in self.extras:
            self.extras["scheduler"].step()
        if self.zero_grad is None:
            self.optimizer.zero_grad()
        else:
            self.zero_grad(step)

    def run(self, folder, **options):
        objects = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}
        return Run(folder, **{**objects, "extras": self.extras, **options})


def whole(tensor):
    """As `full_tensor()`, but without the two faults of torch in docs/reference/run.md."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    placements = list(enumerate(tensor.placements))
    if any(placement.is_partial() for _, placement in placements):
        return tensor.full_tensor()
    joined = tensor.detach().to_local().cpu()
    # The last sharding is undone first. A strided one was made last, though it is listed first.
    if not any(hasattr(each, "split_factor") for each in tensor.placements):
        placements.reverse()
    for axis, placement in placements:
        if not placement.is_replicate():
            shards = [None] * tensor.device_mesh.size(axis)
            torch.distributed.all_gather_object(shards, joined, tensor.device_mesh.get_group(axis))
            joined = torch.cat(shards, placement.dim)
    assert joined.shape == tensor.shape
    return joined


def bits(tensor):
    if tensor is None:
        return None
    dense = whole(tensor).detach().cpu().contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return hashlib.sha256(raw.numpy().tobytes()).hexdigest()[:16]


def weights(model):
    return {name: bits(parameter) for name, parameter in model.named_parameters()}


def gradients(model):
    return {name: bits(parameter.grad) for name, parameter in model.named_parameters()}


def take_gradients(model):
    earlier = {p: p.grad for p in model.parameters() if p.grad is not None}
    model.zero_grad()
    return earlier


def add_gradients(earlier):
    for parameter, gradient in earlier.items():
        parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad


def on_device(batch, device):
    if isinstance(batch, dict):
        return {key: on_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return type(batch)(on_device(value, device) for value in batch)
    return batch.to(device)


def tree(terms):
    """The pairwise sum, where None is an absent gradient."""
    if len(terms) <= 1:
        return terms[0] if terms else None
    half = 1
    while 2 * half < len(terms):
        half *= 2
    left, right = tree(terms[:half]), tree(terms[half:])
    return right if left is None else left if right is None else left + right


def pairwise_loop(job, until, device="cpu"):
    return plain_loop(job, until, device, is_pairwise=True)


def plain_loop(job, until, device="cpu", is_pairwise=False):
    """Train by the definition, with no code of `samerun.torch`. Return each step's record."""
    trace = []
    for step in job.loader.steps(until):
        job.before(step)
        count, totals, earlier = 0, 0.0, take_gradients(job.model)
        terms = {}
        for micro in step.micro_batches:
            sr.seed_all(micro.seed)
            result = job.loss_fn(on_device(micro.batch, device))
            rows = len(micro.ids)
            total, n = (result * rows, rows) if torch.is_tensor(result) else result
            total.backward()
            count += n
            totals += total.item()
            if is_pairwise:
                terms[micro.index] = {p: g.clone() for p, g in take_gradients(job.model).items()}
        for parameter in job.model.parameters():
            if terms:
                places = range(max(terms) + 1)
                parameter.grad = tree([terms.get(index, {}).get(parameter) for index in places])
            if parameter.grad is not None:
                parameter.grad.mul_(1.0 / count)
        add_gradients(earlier)
        sr.seed_all(step.seed)
        record = {"loss": totals / float(count), "gradients": gradients(job.model)}
        if job.max_norm:
            norm = nn.utils.clip_grad_norm_(job.model.parameters(), job.max_norm, foreach=False)
            record["norm"] = norm.item()
        job.update(step)
        trace.append({**record, "weights": weights(job.model)})
    return trace


def run_loop(job, run, until, after=lambda step: None):
    """Train with `run`. Return each step's record."""
    trace = []
    for step in run.steps(until):
        job.before(step)
        record = {"loss": run.backward(step, job.loss_fn), "gradients": gradients(job.model)}
        if job.max_norm:
            record["norm"] = run.clip_grad_norm(job.max_norm)
        job.update(step)
        trace.append({**record, "weights": weights(job.model)})
        after(step)
    return trace


def journal(folder):
    return [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def loader_of(data, **options):
    defaults = {"global_batch_size": 14, "micro_batch_size": 2, "shuffle": True, "seed": 7}
    return sr.Loader(data, output="torch", **{**defaults, **options})


class Gpt(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute
        self.embedding = nn.Embedding(50, 32)
        self.positions = nn.Parameter(torch.randn(8, 32) / 10)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            if self.recompute:
                x = checkpoint(block, x, self.mask, use_reentrant=False)
            else:
                x = block(x, self.mask)
        return self.head(x)


def gpt(*, seed=0, recompute=False, autocast=False, device="cpu", **loader_options):
    """Dropout, tied weights, AdamW and a schedule. An epoch ends on a batch of 3 rows."""
    sr.seed_all(seed)
    model = Gpt(recompute).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 4))

    def loss_fn(batch):
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
            logits = model(batch[:, :-1])
        targets = batch[:, 1:].flatten()
        total = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
        return total, targets.numel()

    data = np.random.RandomState(0).randint(50, size=(45, 9))
    loader = loader_of(data, **loader_options)
    return Job(model, optimizer, loader, loss_fn, {"scheduler": scheduler})


class Pictures(torch.utils.data.Dataset):
    def __init__(self):
        self.pixels = torch.from_numpy(np.random.RandomState(0).randn(44, 3, 8, 8)).float()

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        image = self.pixels[index] * np.random.uniform(0.5, 1.5) + torch.randn(3, 8, 8) / 10
        return image.flip(2) if random.random() < 0.5 else image, index % 4


def convnet(*, seed=0, momentum=0.1, device="cpu", memory_format=torch.contiguous_format):
    """Augmentation, BatchNorm, dropout, SGD with momentum, and a loss that is a bare mean."""
    sr.seed_all(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6, momentum=momentum),
        nn.ReLU(),
        nn.Conv2d(6, 5, 3),
        nn.BatchNorm2d(5, momentum=0.3),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(80, 4),
    ).to(device, memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-3)

    def loss_fn(batch):
        images, labels = batch
        return functional.cross_entropy(model(images), labels)

    return Job(model, optimizer, loader_of(Pictures()), loss_fn)


def linear(*, seed=0, rows=30, width=3, dtype=torch.float32, **loader_options):
    """The least that trains."""
    sr.seed_all(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    data = np.random.RandomState(0).randn(rows, 5).astype(np.float32)

    def loss_fn(batch):
        batch = batch.to(dtype)
        return (model(batch[:, :4]) - batch[:, 4:]).abs().square().sum(), len(batch)

    return Job(model, optimizer, loader_of(data, **loader_options), loss_fn)
