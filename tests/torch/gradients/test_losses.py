"""Sums, phases, spectral norm and global losses, each against its own plain one-process loop.

A case takes `shard`, which is `fully_shard` or does nothing, and returns a `Case`. Its body is
written once, against `Run` or against `Plain`, which has the loops of the manual and no code of
`samerun.torch`. Starting ranks costs more than training, so one launch runs all the cases.
"""

import functools
import hashlib
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.checkpoint import checkpoint

import samerun as sr
from samerun.torch import Run, init

import forked
from workloads import bits, loader_of, tree

STEPS = 4  # An epoch has three, and its last is short.


@dataclass
class Case:
    model: nn.Module
    optimizers: list
    body: Callable  # Takes a Run or a Plain, and a step. Returns what to compare.
    loader: dict = field(default_factory=dict)
    extras: dict = field(default_factory=dict)
    summation: str = "ordered"

    def make_loader(self):
        rows = torch.randn(23, 4, generator=torch.Generator().manual_seed(1))
        data = [{"x": x, "y": number % 3} for number, x in enumerate(rows)]
        return loader_of(data, global_batch_size=10, **self.loader)

    def take(self, run, step):
        seen = self.body(run, step), torch.rand(()).item()
        state = self.model.state_dict().items()  # BatchNorm's statistics agree only to rounding.
        return seen, {name: bits(value) for name, value in state if "running_" not in name}


def keyed(seed, phase):
    digest = hashlib.shake_128(f"phase:{seed}:{phase}".encode()).digest(4)
    return int.from_bytes(digest, "little") if phase else seed


class Plain:
    def __init__(self, case):
        self.model, self.per_round = case.model, case.loader.get("micro_batches_per_round", 1)
        self.vectors = [b for n, b in case.model.named_buffers() if n.endswith(("_u", "_v"))]
        self.add_up = self.pairwise if case.summation == "pairwise" else self.in_rounds

    def held(self, optimizer):
        groups = optimizer.param_groups if optimizer else [{"params": self.model.parameters()}]
        held = {p for group in groups for p in group["params"]}
        return [p for p in self.model.parameters() if p in held]

    def clip_grad_norm(self, max_norm, optimizer=None):
        return nn.utils.clip_grad_norm_(self.held(optimizer), max_norm, foreach=False).item()

    def backward(self, step, fn, optimizer=None, phase=0, global_loss=None):
        earlier = {p: p.grad for p in self.model.parameters()}
        self.model.zero_grad()
        self.sums, self.start, self.first = {}, [v.clone() for v in self.vectors], None
        if global_loss is None:
            loss, gradients = self.mean_loss(step, fn, phase)
        else:
            loss, gradients = self.whole_loss(step, fn, global_loss, phase)
        self.set_vectors(self.first)
        held = set(self.held(optimizer))
        for p, old in earlier.items():
            new = gradients.get(p) if p in held else None
            p.grad = old if new is None else new if old is None else old + new
        sr.seed_all(keyed(step.seed, phase))
        return loss

    def set_vectors(self, values):
        for vector, value in zip(self.vectors, values, strict=True):
            vector.copy_(value)

    def call(self, fn, micro, phase):
        self.set_vectors(self.start)
        sr.seed_all(keyed(micro.seed, phase))
        result = fn({key: value.clone() for key, value in micro.batch.items()})
        self.first = self.first or [v.clone() for v in self.vectors]
        return result

    def in_rounds(self, step, one_pass):
        totals = {}
        for first in range(0, len(step.micro_batches), self.per_round):
            for micro in step.micro_batches[first : first + self.per_round]:
                one_pass(micro)
            self.move_gradients(totals)
        return totals

    def pairwise(self, step, one_pass):
        terms = []
        for micro in step.micro_batches:
            one_pass(micro)
            terms.append(self.move_gradients({}))
        return {p: tree([term.get(p) for term in terms]) for p in set().union(*terms)}

    def move_gradients(self, totals):
        for p in self.model.parameters():
            if p.grad is not None:
                totals[p], p.grad = totals[p] + p.grad if p in totals else p.grad, None
        return totals

    def add_sums(self, sums):
        for key, value in sums.items():
            value = value.detach() if torch.is_tensor(value) else value
            self.sums[key] = self.sums.get(key, 0) + value

    def mean_loss(self, step, fn, phase):
        loss = count = 0

        def one_pass(micro):
            nonlocal loss, count
            total, n, *sums = self.call(fn, micro, phase)
            total.backward()
            loss, count = loss + total.item(), count + n
            self.add_sums(*sums or [{}])

        totals = self.add_up(step, one_pass)
        return loss / count, {p: total.mul_(1.0 / count) for p, total in totals.items()}

    def whole_loss(self, step, encode, fn, phase):
        buffers = [(b, b.clone()) for b in self.model.buffers()]
        parts = {micro: self.call(encode, micro, phase) for micro in step.micro_batches}
        for buffer, value in buffers:
            buffer.copy_(value)
        leaves = {
            micro: [each.detach().requires_grad_(each.requires_grad) for each in outputs]
            for micro, outputs in parts.items()
        }
        sr.seed_all(keyed(step.seed, phase))
        loss, sums = fn(*map(torch.cat, zip(*leaves.values(), strict=True)))
        loss.backward()
        self.add_sums(sums)
        own = self.move_gradients({})
        by_fn = [v.clone() for v in self.vectors]
        pairs = zip(self.first, by_fn, self.start, strict=True)
        self.first = [late if torch.equal(early, was) else early for early, late, was in pairs]

        def one_pass(micro):
            outputs = zip(self.call(encode, micro, phase), leaves[micro], strict=True)
            pairs = [(output, leaf.grad) for output, leaf in outputs if leaf.grad is not None]
            torch.autograd.backward(*zip(*pairs, strict=True))

        totals = self.add_up(step, one_pass)
        for p, gradient in own.items():
            totals[p] = totals[p] + gradient if p in totals else gradient
        return loss.item(), totals


def shown(sums):
    def show(value):
        if torch.is_tensor(value):
            return value.dtype, value.shape, value.requires_grad, bits(value)
        return type(value), np.asarray(value).dtype, np.asarray(value).tolist()

    return [(key, show(value)) for key, value in sums.items()]


def sgd(module):  # Run tries an optimizer out on slices, which takes far longer with Adam.
    return torch.optim.SGD(module.parameters(), 0.05, momentum=0.9)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def codebook(shard, **loader):
    model = nn.ModuleDict({"encoder": nn.Linear(4, 3), "decoder": nn.Linear(3, 4)})
    model.register_buffer("codes", torch.randn(5, 3))
    model.register_buffer("uses", torch.ones(5))
    shard(model.encoder), shard(model.decoder)
    optimizer, scratch = sgd(model), torch.zeros(2)

    def loss_fn(batch):
        z = model.encoder(batch["x"] + torch.randn_like(batch["x"]))
        chosen = functional.one_hot(torch.cdist(z, model.codes).argmin(1), 5).float()
        error = model.decoder(z + (chosen @ model.codes - z).detach()) - batch["x"]
        sums = {
            "uses": chosen.sum(0),
            "z": chosen.T @ z,
            "int": 2**70,
            "float": error.sum().item(),
            "bool": True,
            "bools": z[0] > 0,
            "narrow": z.sum().bfloat16(),
            "complex": torch.complex(z[0, 0], z[0, 1]).conj(),
            "empty": z[:0],
            ("large", int(batch["y"][0]) > 0): z[0].repeat(1 << 15, 1).T,  # It travels on its own.
            "reused": scratch.copy_(z.detach()[0, :2]),
            "numpy": np.float32(z[0, 0].item()),
            "array": z.detach().numpy()[0],
            ("class", int(batch["y"][0])): 1,
        }
        return error.square().sum(), len(z), sums

    def body(run, step):
        loss = run.backward(step, loss_fn)
        update(optimizer)
        model.uses.lerp_(run.sums["uses"], 0.1)
        model.codes.lerp_(run.sums["z"] / model.uses[:, None], 0.1)
        return loss, shown(run.sums)

    return Case(model, [optimizer], body, loader)


def gan(shard, *, toggles=False, penalty=False, recomputes=False, **loader):
    g = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 4))
    first, last = spectral_norm(nn.Linear(4, 6)), parametrizations.spectral_norm(nn.Linear(6, 1))
    d = nn.Sequential(first, nn.Softplus(), nn.Linear(6, 6), nn.Tanh(), last, nn.Tanh())
    for part in (g[0], g, d[0], d[2], d):
        shard(part)
    g_opt, d_opt = sgd(g), sgd(d)

    def generate(batch):
        noise = torch.randn(len(batch["x"]), 2, requires_grad=recomputes)
        return checkpoint(g, noise, use_reentrant=True) if recomputes else g(noise)

    def d_loss(batch):
        x = batch["x"].requires_grad_(penalty)
        fake, real = d(generate(batch)), d(x)  # Not detached: the generator is left out anyway.
        total = (fake - real).sum()
        if penalty:
            (slope,) = torch.autograd.grad(real.sum(), x, create_graph=True)
            total = total + slope.square().sum()
        return total, len(x), {"real": real.sum()}

    def g_loss(batch):
        return -d(generate(batch)).sum(), len(batch["x"])

    def body(run, step):
        seen = []
        for phase, (loss_fn, optimizer) in enumerate([(d_loss, d_opt), (g_loss, g_opt)]):
            if toggles:
                d.requires_grad_(optimizer is d_opt), g.requires_grad_(optimizer is g_opt)
            optimizer.zero_grad()  # So the other optimizer's gradients are still there.
            seen += [run.backward(step, loss_fn, optimizer=optimizer, phase=phase), shown(run.sums)]
            seen += [run.clip_grad_norm(0.05, optimizer=optimizer), torch.rand(()).item()]
            seen += [bits(p.grad) for p in (*g.parameters(), *d.parameters())]
            optimizer.step()
        return seen

    return Case(nn.ModuleDict({"g": g, "d": d}), [g_opt, d_opt], body, loader)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.stem = nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 8)), nn.Dropout(0.2))
        self.norm = nn.BatchNorm1d(2)
        # In eval mode and without gradients, this takes a fast path that has other bits.
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
        self.shared = nn.Linear(8, 8)
        self.head = spectral_norm(nn.Linear(8, 3))

    def forward(self, x):
        x = self.attention(self.norm(self.stem(x).view(-1, 2, 4)))
        return self.shared(x.flatten(1)).tanh()


def contrastive(shard, *, autocast=False, only_stem=False, **loader):
    model = Towers()
    for part in (model.stem, model.shared, model.head, model):
        shard(part)
    optimizer = sgd(model)
    stem_opt = torch.optim.SGD([*model.stem.parameters(), model.scale], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=autocast)
    options = {"optimizer": stem_opt, "phase": 3} if only_stem else {}

    def encode(batch):
        with torch.autocast("cpu", enabled=autocast):
            x = batch["x"].mul_(2)
            a = model(x)
            return a, model(x.flip(1)), batch["y"], a.detach().float(), a * 2

    def fn(a, b, labels, target, unused):
        a, b = model.shared(functional.dropout(a.float(), 0.1)), b.float()
        logits = a @ b.T * model.scale.exp()
        loss = functional.cross_entropy(logits, torch.arange(len(a))) + (b * target).mean()
        loss = loss + functional.cross_entropy(model.head(a), labels)
        return scaler.scale(loss), {"labels": labels, "rows": len(a), "best": logits.argmax(1)}

    def body(run, step):
        loss = run.backward(step, encode, global_loss=fn, **options)
        seen = loss, shown(run.sums), [bits(p.grad) for p in model.parameters()]
        scaler.step(stem_opt if only_stem else optimizer)
        scaler.update()
        model.zero_grad()
        return seen

    return Case(model, [optimizer, stem_opt], body, loader, {"scaler": scaler})


CASES = {
    "codebook": codebook,
    "codebook in rounds": functools.partial(codebook, micro_batches_per_round=2),
    "gan": gan,
    "gan that toggles": functools.partial(gan, toggles=True, micro_batches_per_round=2),
    "gan with a penalty": functools.partial(gan, penalty=True),
    "gan that recomputes": functools.partial(gan, recomputes=True),
    "contrastive": contrastive,
    "contrastive in bf16": functools.partial(contrastive, autocast=True),
    "contrastive in part": functools.partial(
        contrastive, only_stem=True, micro_batches_per_round=2
    ),
    "pairwise codebook": lambda shard: replace(codebook(shard), summation="pairwise"),
    "pairwise gan": lambda shard: replace(gan(shard, penalty=True), summation="pairwise"),
    "pairwise contrastive": lambda shard: replace(contrastive(shard), summation="pairwise"),
}


def built(name, shard=lambda module: None):
    torch.manual_seed(0)
    return CASES[name](shard)


@functools.cache
def expected(name):
    case = built(name)
    plain = Plain(case)
    return {step.number: case.take(plain, step) for step in case.make_loader().steps(STEPS)}


def trained(name, folder, layout, until, world_size):
    mesh, shard = None, lambda module: None
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",))
        shard = functools.partial(fully_shard, mesh=mesh)
    case = built(name, shard)
    run = Run(
        folder / name,
        model=case.model,
        optimizer=case.optimizers[0],
        loader=case.make_loader(),
        extras={f"optimizer {n}": o for n, o in enumerate(case.optimizers[1:])} | case.extras,
        checkpoint_every=2,
        mesh=mesh,
        shard_optimizer=layout == "zero",
        summation=case.summation,
    )
    trace = {}
    for step in run.steps(STEPS):
        trace[step.number] = case.take(run, step)
        if step.number + 1 == until < STEPS:
            break  # It saves nothing, so the next launch repeats a step, and checks the journal.
    return trace


@pytest.mark.parametrize("name", CASES)
def test_one_rank_has_the_bits_of_the_plain_loop(tmp_path, name):
    assert trained(name, tmp_path, "whole", STEPS, 1) == expected(name)


@pytest.mark.parametrize(
    "legs",
    [
        pytest.param([("whole", 2), ("fsdp", 3)], marks=pytest.mark.slow),
        pytest.param([("fsdp", 2), ("zero", 3)], marks=pytest.mark.slow),
        pytest.param([("fsdp", 1), ("whole", 1)], marks=pytest.mark.slow),
    ],
)
def test_any_ranks_have_the_bits_of_the_plain_loop_through_a_kill(tmp_path, legs):
    def rank_main(rank, layout, world_size, until):
        init()
        traces = {name: trained(name, tmp_path, layout, until, world_size) for name in CASES}
        if until == STEPS:
            return traces
        torch.save(traces, tmp_path / f"rank-{rank}")
        if world_size > 1:
            torch.distributed.barrier()
        return os.kill(os.getpid(), signal.SIGKILL)

    (layout, before), (later_layout, after) = legs
    ended = forked.endings(before, lambda rank: rank_main(rank, layout, before, 3))
    assert [each.trace for each in ended if each.code != -signal.SIGKILL] == []
    heads = [torch.load(tmp_path / f"rank-{n}", weights_only=False) for n in range(before)]
    tails = forked.values(after, lambda rank: rank_main(rank, later_layout, after, STEPS))
    for name in CASES:
        for head in heads:
            assert head[name] == {n: expected(name)[n] for n in range(3)}, name
        for tail in tails:
            assert tail[name] == {n: expected(name)[n] for n in range(2, STEPS)}, name
