"""The rules of `run.sums`, `optimizer=`, `phase=` and `global_loss=`, and their errors."""

import itertools
import json
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.checkpoint import checkpoint

import samerun as sr
from samerun._compat.torch.core import post_accumulate_grad_hooks
from samerun.torch import Run, init
from samerun.torch._gradients import buckets
from samerun.torch._gradients.exchange import Exchange

import forked
from harness import TESTS
from workloads import bits, loader_of

ROWS = torch.arange(24.0).view(6, 4).sin()


class Pair:
    """Two networks, each with its optimizer. The second is not part of the model."""

    def __init__(self, folder, shard=lambda module: module, mesh=None, data=ROWS, **options):
        torch.manual_seed(0)
        self.g, self.d = shard(nn.Linear(4, 4)), shard(spectral_norm(nn.Linear(4, 300)))
        self.g_opt = torch.optim.SGD(self.g.parameters(), 0.1)
        self.d_opt = torch.optim.SGD(self.d.parameters(), 0.1)
        self.loader = loader_of(data, **{"global_batch_size": 4, "shuffle": False, **options})
        extras = {"d": self.d, "d_opt": self.d_opt}
        self.run = Run(
            folder, model=self.g, optimizer=self.g_opt, loader=self.loader, extras=extras, mesh=mesh
        )

    def encode(self, x):
        return self.d(self.g(x)).tanh()

    def loss(self, x):
        return self.encode(x).sum(), len(x), {"rows": len(x)}

    def with_sums(self, make):
        return lambda x: (self.encode(x).sum(), len(x), make(x))

    def state(self):
        parameters = *self.g.parameters(), *self.d.parameters()
        return [bits(p.grad) for p in parameters] + [bits(b) for b in self.d.buffers()]


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def is_second(x):
    return torch.equal(x, ROWS[2:4])


def contrast(rows):
    return cross_entropy(rows @ rows.T, torch.arange(len(rows)))


def test_a_phase_has_the_seeds_that_were_released(tmp_path):
    pair, seeds = Pair(tmp_path), []
    loss_fn = pair.with_sums(lambda x: seeds.append(torch.initial_seed()) or {})
    for phase, released in json.loads((TESTS / "golden/phases-v1.json").read_text()).items():
        seeds.clear()
        pair.run.backward(pair.loader.step(0), loss_fn, phase=int(phase))
        assert [*seeds, torch.initial_seed()] == released


def test_sums_are_those_of_this_steps_last_call(tmp_path):
    pair = Pair(tmp_path)
    for step in pair.run.steps():
        assert pair.run.sums == {}
        pair.run.backward(step, pair.with_sums(lambda x: {"other": 1}))
        pair.run.backward(step, pair.loss)
        assert pair.run.sums == {"rows": step.size}
    assert pair.run.sums == {"rows": 2}


def test_the_gradients_of_a_module_in_extras_are_left_as_they_were(tmp_path):
    pair = Pair(tmp_path)
    pair.run.backward(pair.loader.step(0), pair.loss)
    before, gradient = pair.state(), pair.d.bias.grad
    pair.run.backward(pair.loader.step(1), pair.loss, optimizer=pair.g_opt)
    assert pair.d.bias.grad is gradient
    assert [a == b for a, b in zip(before, pair.state(), strict=True)][:4] == [0, 0, 1, 1]


def test_the_global_loss_agrees_with_one_pass_over_the_whole_batch(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8)
    ).double()
    loader = loader_of(ROWS.double(), global_batch_size=6)
    step, rows = loader.step(0), []

    def fn(rows):
        return contrast(model[3](rows.mul_(0.5)))

    for micro in step.micro_batches:
        sr.seed_all(micro.seed)
        rows.append(model(micro.batch))
    loss = fn(torch.cat(rows))
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    run = Run(tmp_path, model=model, optimizer=torch.optim.SGD(model.parameters()), loader=loader)
    assert run.backward(step, model, global_loss=fn) == loss.item()
    found = tuple(p.grad for p in model.parameters())
    torch.testing.assert_close(found, gradients, rtol=0, atol=1e-13)
    assert model[1].num_batches_tracked == 3 + 3


def bad_calls(pair, rank):
    """Yield the error, its text, the function and the options. Most go wrong on one rank only."""
    loss, encode, sums, noise = pair.loss, pair.encode, pair.with_sums, itertools.count()
    stranger, is_last = (
        torch.optim.SGD(pair.g.parameters()),
        rank == sr.World.detect().world_size - 1,
    )

    def unfreezing(x):
        pair.g.bias.requires_grad_(True)
        return loss(x)

    def failing(rows):
        raise RuntimeError("no negatives")

    yield TypeError, r"'x' for run.sums\['a'\]", sums(lambda x: {"a": is_second(x) and "x"}), {}
    yield TypeError, "cannot be added up", sums(lambda x: {"a": x.to_sparse()}), {}
    yield TypeError, "Return a dict", sums(lambda x: 0.5), {}
    yield TypeError, "have the key", sums(lambda x: {x[0, 0]: 1}), {}
    yield (
        ValueError,
        r"\(1, 4\), and then \(2, 4\)",
        sums(lambda x: {"a": x[: 1 + is_second(x)]}),
        {},
    )
    yield ValueError, "does not know", loss, {"optimizer": stranger if is_last else None}
    yield TypeError, "not a torch optimizer", loss, {"optimizer": "d_opt"}
    yield ValueError, "phase=-1 is too small", loss, {"phase": -is_last}
    yield TypeError, "not an integer", loss, {"phase": "generator"}
    yield TypeError, "global_loss must be a function", encode, {"global_loss": 1}
    options = {"global_loss": contrast}
    yield TypeError, "dense tensor or a tuple", lambda x: {"z": encode(x)}, options
    yield ValueError, r"\(1, 300\) for 2 samples", lambda x: encode(x)[is_second(x) :], options
    yield ValueError, "cannot be joined", lambda x: encode(x)[:, is_second(x) :], options
    yield ValueError, "encoded twice", lambda x: encode(x) + is_second(x) * next(noise), options
    yield TypeError, r"the shape \(4,\)", encode, {"global_loss": lambda rows: rows.sum(1)}
    yield TypeError, "takes no count", encode, {"global_loss": lambda rows: (rows.sum(), 4)}
    yield ValueError, "has no gradient", lambda x: encode(x).detach(), options
    yield RuntimeError, "no negatives", encode, {"global_loss": failing if is_last else contrast}
    if sr.World.detect().world_size > 1:
        yield ValueError, "rank 1 passes .*phase=1", loss, {"phase": rank}
        yield ValueError, "rank 1 passes .*d_opt", loss, {"optimizer": (None, pair.d_opt)[rank]}
        yield ValueError, "rank 1 passes .*global", encode, {"global_loss": (None, contrast)[rank]}
        yield ValueError, "different losses", encode, {"global_loss": lambda z: z[rank].sum()}
        pair.g.bias.requires_grad_(False)
        yield ValueError, "'bias' was frozen", unfreezing, {}
        pair.g.bias.requires_grad_(True)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_bad_call_raises_on_every_rank_and_changes_nothing(tmp_path, world_size):
    def rank_main(rank):
        pair, unbroken = Pair(tmp_path / "a"), Pair(tmp_path / "b")
        step = pair.loader.step(0)
        for each in (pair, unbroken):
            each.run.backward(step, each.loss)
        for error, text, fn, options in bad_calls(pair, rank):
            with pytest.raises(error, match=text):
                pair.run.backward(step, fn, **options)
            assert (pair.state(), pair.run.sums) == (unbroken.state(), {}), text
        with pytest.raises(ValueError, match="does not know"):
            pair.run.clip_grad_norm(1.0, optimizer=unbroken.d_opt if rank == 0 else pair.d_opt)
        if world_size > 1:
            with pytest.raises(ValueError, match="different optimizers"):
                pair.run.clip_grad_norm(1.0, optimizer=(pair.g_opt, pair.d_opt)[rank])
        for each in (pair, unbroken):
            each.run.backward(step, each.encode, global_loss=contrast)
        is_unchanged = pair.state() == unbroken.state()
        if world_size > 1:
            if rank == 0:
                pair.d(ROWS)
            with pytest.raises(ValueError, match="vectors differ between the ranks"):
                pair.run.backward(step, pair.loss)
        return is_unchanged

    assert all(forked.values(world_size, rank_main))


def test_one_rank_may_unfreeze_in_the_loss_function_with_a_warning(tmp_path):
    late, early = Pair(tmp_path / "late"), Pair(tmp_path / "early")
    early.run.backward(early.loader.step(0), early.loss)
    late.g.requires_grad_(False)
    with pytest.warns(UserWarning, match="'weight' was frozen .* several ranks"):
        late.run.backward(late.loader.step(0), lambda x: late.g.requires_grad_() and late.loss(x))
    assert late.state() == early.state()


@pytest.mark.parametrize("normed", [spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_in_a_module_that_the_run_was_not_given_is_refused(tmp_path, normed):
    g, d = nn.Linear(4, 4), normed(nn.Linear(4, 1))
    g_opt, d_opt = torch.optim.SGD(g.parameters()), torch.optim.SGD(d.parameters())
    loader = loader_of(ROWS)
    run = Run(tmp_path, model=g, optimizer=g_opt, loader=loader, extras={"d_opt": d_opt})
    with pytest.raises(ValueError, match="Pass the module in extras"):
        run.backward(loader.step(0), lambda x: d(g(x)).mean(), optimizer=d_opt)
    d.eval()
    run.backward(loader.step(0), lambda x: d(g(x)).mean(), optimizer=d_opt)
    assert d.bias.grad == 1


def test_padding_is_no_row_of_a_global_loss(tmp_path):
    short = Pair(tmp_path / "short", global_batch_size=8, data=ROWS[:5])
    with pytest.warns(UserWarning, match="last_batch='pad'"):
        padded = Pair(tmp_path / "padded", global_batch_size=8, data=ROWS[:5], last_batch="pad")

    def found(pair):
        def fn(rows):
            return contrast(rows), {"rows": len(rows)}

        loss = pair.run.backward(pair.loader.step(0), lambda x: x * pair.g.bias, global_loss=fn)
        return loss, pair.run.sums, pair.state()

    assert found(padded) == found(short)


def test_ever_new_phases_and_frozen_parameters_keep_few_reducers(tmp_path):
    model, loader = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))), loader_of(ROWS)
    run = Run(tmp_path, model=model, optimizer=torch.optim.SGD(model.parameters()), loader=loader)
    for step in run.steps(8):
        run.backward(step, lambda x: model(x).mean(), phase=step.number)
        model[step.number].requires_grad_(False)
    assert len(post_accumulate_grad_hooks(model[-1].bias)) == 4  # One for each reducer.


def test_phases_keep_their_buckets_and_send_only_their_own_gradients(tmp_path):
    def rank_main(rank):
        built, sent = [], []
        build, scatter = buckets.Bucket.__init__, Exchange.scatter
        buckets.Bucket.__init__ = lambda *arguments: built.append(1) or build(*arguments)
        Exchange.scatter = lambda self, out, *rest: (
            sent.append(len(out)) or scatter(self, out, *rest)
        )
        init()
        mesh, found = mesh_of(2), []
        for name, options in (("whole", ()), ("fsdp", (lambda m: fully_shard(m, mesh=mesh), mesh))):
            pair = Pair(tmp_path / name, *options, data=ROWS[:4])
            for step in pair.run.steps(3):
                for phase, optimizer in enumerate([pair.d_opt, pair.d_opt, pair.g_opt]):
                    pair.g.requires_grad_(step.number != 1 or optimizer is pair.g_opt)
                    pair.run.backward(step, pair.loss, optimizer=optimizer, phase=phase)
            found.append((len(built), [size >= 1500 for size in sent]))
            built.clear(), sent.clear()
        return found

    is_large = [True, True, False] * 3  # The second network has 1,500 parameters, the first 20.
    assert forked.values(2, rank_main) == [[(2, is_large), (0, is_large)]] * 2


def skipping(folder, *options):
    """Train on rows of which the first micro-batch, one more row and a whole step are bad."""
    pair = Pair(folder, *options, data=sr.read(folder.parent / "rows.jsonl"), **SKIPPING)
    trace = []
    with pytest.warns(UserWarning) as caught:  # noqa: PT030, PT031
        for step in pair.run.steps():
            pair.run.backward(step, lambda batch: pair.loss(batch["x"].float()))
            trace.append((pair.run.sums, pair.state()))
            fn, encode = lambda z: (contrast(z), {"rows": len(z)}), pair.encode
            pair.run.backward(step, lambda batch: encode(batch["x"].float()), global_loss=fn)  # noqa: B023
            trace.append((pair.run.sums, pair.state()))
    assert any("add up to 0" in str(each.message) for each in caught)
    return trace


SKIPPING = {"global_batch_size": 6, "on_error": "skip", "max_skipped_share": 1}


@pytest.mark.slow
def test_skipped_rows_are_left_out_on_any_ranks(tmp_path):
    good = [json.dumps({"x": row.tolist()}) for row in ROWS]
    lines = ["{bad", "{bad", good[0], "{bad", *good[1:3], *["{bad"] * 6, *good]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))

    def rank_main(rank):
        init()
        mesh = mesh_of(3)
        sharded = skipping(tmp_path / "fsdp", lambda m: fully_shard(m, mesh=mesh), mesh)
        return skipping(tmp_path / "whole"), sharded

    alone = skipping(tmp_path / "alone")
    assert [sums.get("rows") for sums, _ in alone] == [3, 3, None, None, 6, 6]
    assert forked.values(3, rank_main) == [(alone, alone)] * 3
    unused = Pair(tmp_path / "unused")
    unused.d(ROWS)  # One power iteration: that of the first micro-batch that has rows.
    assert alone[0][1][4:] == unused.state()[4:]


class Clip(nn.Module):
    """It has no `forward`, so FSDP never gathers its temperature by itself."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.tower = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def clip_gradients(folder, mesh=None, **options):
    torch.manual_seed(0)
    model = Clip()
    if mesh is not None:
        if mesh.ndim == 2:
            parallelize_module(
                model.tower, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
            )
        for part in (model.tower, model):
            fully_shard(part, mesh=mesh["dp"], **options)
    loader = loader_of(ROWS, global_batch_size=6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    run = Run(folder, model=model, optimizer=optimizer, loader=loader, mesh=mesh)

    def with_sums(x):
        rows = model.tower(x)
        return rows.sum(), len(x), {"rows": rows, "large": rows.repeat(1 << 13, 1)}

    for step in run.steps(2):
        optimizer.zero_grad()
        run.backward(
            step,
            model.tower,
            global_loss=lambda z: contrast(model.tower(z) * model.scale),
        )
        run.backward(step, with_sums)
        optimizer.step()
    return [bits(p.grad) for p in model.parameters()] + list(map(bits, run.sums.values()))


@pytest.mark.slow
def test_a_global_loss_uses_sharded_parameters_on_any_mesh(tmp_path):
    def rank_main(rank):
        init()
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        size = sr.World.detect().world_size
        narrow = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": True}
        return [
            clip_gradients(tmp_path / f"fsdp-{size}", mesh_of(size)),
            clip_gradients(tmp_path / f"bf16-{size}", mesh_of(size), **narrow),
            clip_gradients(tmp_path / f"tp-{size}", mesh_of(size // 2, 2)),
        ]

    found = forked.values(2, rank_main) + forked.values(4, rank_main)
    assert found == found[:1] * 6
    assert found[0][0] == clip_gradients(tmp_path / "whole")


@pytest.mark.slow
def test_compiled_spectral_norm_iterates_once_a_step(tmp_path):
    def trained(name, wrap):
        torch.manual_seed(0)
        last = parametrizations.spectral_norm(nn.Linear(30, 30))
        model = nn.Sequential(spectral_norm(nn.Linear(4, 30)), last)
        loader = loader_of(ROWS, global_batch_size=6)
        optimizer, called = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
        run = Run(tmp_path / name, model=model, optimizer=optimizer, loader=loader)
        for step in run.steps(2):
            run.backward(step, called, global_loss=contrast)
            optimizer.step()
        return [bits(buffer) for buffer in model.buffers()]

    def rank_main(rank):
        return trained("compiled", lambda model: torch.compile(model, backend="aot_eager"))

    assert forked.values(1, rank_main) == [trained("eager", lambda model: model)]


def unusual_calls(run, g, d, g_opt, d_opt):
    """Return calls whose graphs FSDP does not expect, each as a function of the step."""

    def slope(x, **options):
        return torch.autograd.grad(d(x).sum(), x, **options)[0]

    def penalty(x):
        total = slope(x.requires_grad_(), create_graph=True).square().sum()
        with torch.no_grad():
            d(x)  # FSDP would free parameters here that the penalty's graph needs.
        return total

    def frozen_for_a_while(x):
        d.requires_grad_(False)
        loss = d(g(x)).mean()
        d.requires_grad_(True)  # Its root group is gathered now.
        return loss

    def only(trained):
        def loss_fn(x):
            g.requires_grad_(trained is g), d.requires_grad_(trained is d)
            return d(g(x)).mean()

        return loss_fn

    def wasserstein(x):
        fake = g(torch.randn_like(x))
        return (d(fake) - d(x)).mean() + penalty(torch.lerp(x, fake, 0.3))

    def adversarial(x):
        return d(x.detach() + slope(x.requires_grad_()).sign()).mean()

    def recomputed(x):
        return checkpoint(d, g(x), use_reentrant=True)

    def failing(step):
        with pytest.raises(TypeError, match="one element"):
            run.backward(step, g, global_loss=d, phase=6)

    return [
        partial(run.backward, loss_fn=wasserstein, optimizer=d_opt),
        partial(run.backward, loss_fn=penalty, optimizer=d_opt, phase=1),
        partial(run.backward, loss_fn=adversarial, phase=2),
        partial(run.backward, loss_fn=recomputed, global_loss=contrast, phase=3),
        failing,
        partial(run.backward, loss_fn=torch.sin, global_loss=lambda z: contrast(d(z)), phase=4),
        partial(run.backward, loss_fn=g, global_loss=lambda z: d(z).sum() + penalty(z), phase=5),
        partial(run.backward, loss_fn=frozen_for_a_while, optimizer=g_opt),
        partial(run.backward, loss_fn=adversarial, optimizer=d_opt),
        partial(run.backward, loss_fn=only(d), optimizer=d_opt),
        partial(run.backward, loss_fn=only(g), optimizer=g_opt),
        lambda step: (g.requires_grad_(), d.requires_grad_()),
    ]


@pytest.mark.slow
def test_penalties_recomputation_and_failures_keep_the_unsharded_bits_under_fsdp(tmp_path):
    def trained(folder, mesh=None):
        torch.manual_seed(0)
        g, d = (nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh()) for _ in "gd")
        for part in (g[0], g, d[0], d) if mesh else ():
            fully_shard(part, mesh=mesh)
        g_opt, d_opt = torch.optim.SGD(g.parameters(), 0.1), torch.optim.SGD(d.parameters(), 0.1)
        model, loader = nn.ModuleList([g, d]), loader_of(ROWS, global_batch_size=6)
        extras = {"d_opt": d_opt}
        run = Run(folder, model=model, optimizer=g_opt, loader=loader, extras=extras, mesh=mesh)
        for step in run.steps(2):
            for call in unusual_calls(run, g, d, g_opt, d_opt):
                call(step)
                g_opt.step(), d_opt.step(), model.zero_grad()
        return run.digest()

    def rank_main(rank):
        init()
        return trained(tmp_path / "fsdp", mesh_of(2)), trained(tmp_path / "whole")

    assert forked.values(2, rank_main) == [(trained(tmp_path / "alone"),) * 2] * 2
