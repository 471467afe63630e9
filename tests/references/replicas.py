"""The definition of `Replicas` as a plain loop, which uses nothing of samerun but its loaders."""

import hashlib
import math

import numpy as np
import torch
from torch import nn

import samerun as sr
from samerun.torch import Replicas

ALONE = sr.World(rank=0, world_size=1)
ROWS = {"zurich": 23, "cleveland": 9, "budapest": 30, "long beach": 14, "basel": 5}


def key(purpose, name, *numbers):
    text = ":".join([f"replica-{purpose}", name.encode().hex(), *map(str, numbers)])
    return hashlib.shake_128(text.encode()).digest(8)


def uniform(key, count):
    def mix(words):
        words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
        words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
        return words ^ words >> 16

    first, second = np.frombuffer(key, "<u4")
    words = mix(mix(np.arange(count, dtype=np.uint32) ^ first) + second)
    return torch.from_numpy((words % 2**24 / 2**24).astype(np.float32))


def rounded(flat, sizes, bits, key):
    levels, parts = 2 ** (bits - 1) - 1, []
    for values, draws in zip(flat.split(sizes), uniform(key, len(flat)).split(sizes), strict=True):
        largest = values.abs().max()
        scaled = values / (largest or 1) * levels
        integers = scaled.floor() + (draws < scaled - scaled.floor())
        parts.append(integers * (largest.item() / levels))
    return torch.cat(parts)


def lost(key, blocks, size, share):
    mask = torch.zeros(size, dtype=torch.bool)
    for block, draw in enumerate(uniform(key, blocks)):
        mask[block * size // blocks : (block + 1) * size // blocks] = draw < share
    return mask


def make_model():
    torch.manual_seed(0)
    layers = nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 1)
    return nn.Sequential(*layers)


def make_loader(name, **options):
    rows = np.random.default_rng(ROWS[name]).normal(size=(ROWS[name] * 2, 5)).astype(np.float32)
    options = {"global_batch_size": 8, "shuffle": True, "output": "torch", **options}
    return sr.Loader(rows, **options)


def loss_of(model):
    return lambda rows: (
        ((model(rows[:, :4]) - rows[:, 4:]) ** 2).sum(),
        len(rows),
        {"n": len(rows)},
    )


def local_optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=0.02)


def outer_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)


def bits_of(model):
    return {name: value.numpy().tobytes() for name, value in model.state_dict().items()}


def plain_run(until, *, steps=3, absent=lambda round: (), before_update=None, **options):
    """Return the model's bits, and the loss that each round has given."""
    names, seed, share = sorted(ROWS), options.get("seed", 0), options.get("lost_share", 0)
    model, bits = make_model(), options.get("bits")
    outer, parameters = outer_optimizer(model), list(model.parameters())
    sizes, loaders = (
        [p.numel() for p in parameters],
        {n: make_loader(n, world=ALONE) for n in names},
    )
    position, optimizers, own, waiting, losses = dict.fromkeys(names, 0), {}, {}, [], []

    def flat():
        return torch.cat([p.detach().flatten() for p in parameters])

    def put(weights, buffers):
        tensors = [*parameters, *model.buffers()]
        for tensor, values in zip(tensors, [*weights.split(sizes), *buffers], strict=True):
            tensor.detach().copy_(values.view_as(tensor))

    for round in range(until):
        drawn = sorted(names, key=lambda name: key("sample", name, seed, round))
        x, buffers = flat(), [b.clone() for b in model.buffers()]
        total, arrived = torch.zeros_like(x), torch.zeros(len(x), dtype=torch.double)
        wide = [b if b.is_floating_point() else b.double() for b in buffers]
        buffer_totals, weight, loss, count = [0] * len(buffers), 0, 0.0, 0
        for name in sorted(set(drawn[: options.get("per_round")]) - set(absent(round))):
            put(torch.where(*own[name], x) if name in own else x, buffers)
            if name not in optimizers or not options.get("keep_local_state"):
                optimizers[name] = local_optimizer(parameters)
            n, own_loss = 0, 0.0
            for _ in range(steps[name] if isinstance(steps, dict) else steps):
                step = loaders[name].step(position[name])
                model.zero_grad()
                [micro] = step.micro_batches
                sr.seed_all(int.from_bytes(key("seed", name, micro.seed)[:4], "little"))
                summed, rows, _ = loss_of(model)(micro.batch)
                summed.backward()
                for p in parameters:
                    p.grad.mul_(1.0 / rows)
                if before_update:
                    before_update(model, x.split(sizes), step.number, optimizers[name])
                optimizers[name].step()
                position[name], n, own_loss = position[name] + 1, n + rows, own_loss + summed.item()
            loss, count = loss + own_loss, count + n
            n = 1 if options.get("weighting") == "equal" else n
            change = x - flat()
            if bits:
                change = rounded(change, sizes, bits, key("change", name, seed, round))
            arrives = ~lost(key("up", name, seed, round), len(names), len(x), share)
            own[name] = lost(key("down", name, seed, round), len(names), len(x), share), flat()
            total[arrives] += (n * change)[arrives]
            arrived[arrives] += n
            for number, buffer in enumerate(model.buffers()):
                buffer_totals[number] += n * (wide[number] - buffer)
            weight += n
        model.zero_grad()
        waiting.append(None)
        if weight:
            mean = total * (1 / arrived.clamp(min=1)).float()
            mean = rounded(mean, sizes, bits, key("mean", "", seed, round)) if bits else mean
            means = [b - t * (1 / weight) for b, t in zip(wide, buffer_totals, strict=True)]
            waiting[-1] = mean, [*means[:-1], means[-1].round()], loss / count
        due = waiting.pop(0) if len(waiting) > options.get("staleness", 0) else None
        put(x, due[1] if due else buffers)
        if due:
            for p, change in zip(parameters, due[0].split(sizes), strict=True):
                p.grad = change.view_as(p).clone()
        outer.step()
        losses.append(repr(due[2] if due else math.nan))
    return bits_of(model), losses


def make_replicas(folder, hosted=ROWS, **options):
    model = make_model()
    outer = outer_optimizer(model)
    loaders = {name: make_loader(name) if name in hosted else None for name in ROWS}
    options = {"loaders": loaders, "local_optimizer": local_optimizer, **options}
    return Replicas(folder, model=model, optimizer=outer, **options), model, outer


def real_run(folder, until, *, steps=3, after_round=lambda replicas, round: None, **options):
    replicas, model, outer = make_replicas(folder, **options)
    losses = []
    for round in replicas.rounds(until=until):
        losses.append(repr(replicas.train(round, loss_of(model), steps=steps)))
        outer.step()
        outer.zero_grad()
        after_round(replicas, round)
    return bits_of(model), losses
