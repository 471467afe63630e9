"""Every kind of plan has the bits of the plain loop, and a run may resume under another."""

import copy
import random
import re
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.parametrizations import spectral_norm

import samerun as sr
from samerun.torch import init
from samerun.torch._planner.plan import basis_of
from samerun.torch._tensors.mapped import is_mapped

import forked
from references.planned import CONVNET, GPT, NET, ROWS, Block, Case, Net
from workloads import bits, pairwise_loop, run_loop, weights

KINDS = {
    "recomputed": (1, "replicated", {"recomputed": 2}),
    "in files": (1, "replicated", {"offloaded": 16}),
    "in all three places": (1, "replicated", {"offloaded": 10, "host_memory": 30_000}),
    "replicas": (2, "replicated", {"recomputed": 1}),
    "ZeRO-1": (3, "ZeRO-1", {"recomputed": 2, "offloaded": 12}),
    "FSDP2": (2, "FSDP2", {}),
    "FSDP2 with all": (3, "FSDP2", {"recomputed": 2, "gathered": 1, "offloaded": 16}),
}


def under(kind):
    _, sharding, options = KINDS[kind]
    return lambda case: case.forced(sharding, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "case", [GPT, pytest.param(NET, marks=pytest.mark.slow)], ids=["gpt", "net"]
)
def test_each_kind_of_plan_has_the_plain_loops_bits(tmp_path, case, kind):
    trace, _ = case.train(tmp_path, KINDS[kind][0], 5, under(kind))
    assert trace == case.plain(5)


def test_recomputing_leaves_batch_norms_statistics_as_they_are_without_a_plan(tmp_path):
    trace, digest = CONVNET.train(tmp_path / "planned", 3, 3, under("FSDP2 with all"))
    assert trace == CONVNET.plain(3)
    assert digest == CONVNET.train(tmp_path / "plain", 1, 3)[1]


@pytest.mark.slow
def test_a_run_resumes_under_each_kind_of_plan_in_turn_and_under_none(tmp_path):
    trace = []
    for number, kind in enumerate(["FSDP2 with all", *KINDS, "in files"]):
        trace += GPT.train(tmp_path, KINDS[kind][0], number + 1, under(kind))[0]
    trace += GPT.train(tmp_path, 2, 11)[0]
    assert trace == GPT.plain(11)


@pytest.mark.slow
def test_a_script_that_plans_at_its_start_shrinks_from_8_ranks_to_2(tmp_path):
    def tightest(case):
        with pytest.raises(ValueError, match="No plan fits") as error:
            case.plan(memory=1)
        return case.plan(re.search(r'memory="(\w+)"', str(error.value))[1])

    wide = Case(lambda: Net(block=lambda: nn.Sequential(nn.Linear(64, 9000), nn.Linear(9000, 64))))
    trace = wide.train(tmp_path, 8, 2, tightest)[0] + wide.train(tmp_path, 2, 4, tightest)[0]
    assert trace == wide.plain(4)


def test_offloaded_state_is_in_files_after_a_step_a_resume_and_a_branch(tmp_path):
    def in_files(job):
        moments = [each[key] for each in job.optimizer.state.values() for key in each]
        return [is_mapped(each) for each in moments if each.nbytes >= 4096]

    def rank_main(rank):
        plan = NET.forced("replicated", offloaded=16, offload_folder=tmp_path / "files")
        job, resumed, branch = (NET.job(plan) for _ in range(3))
        run_loop(job, job.run(tmp_path / "a", plan=plan), 2)
        resumed.run(tmp_path / "a", plan=plan)
        run = branch.run(tmp_path / "b", plan=plan, start_from=tmp_path / "a")
        return [in_files(each) for each in (job, resumed, branch)], run_loop(branch, run, 4)

    [(places, trace)] = forked.values(1, rank_main)
    assert places == [[True] * 14] * 3
    assert trace == NET.plain(4)[2:]
    assert list((tmp_path / "files").iterdir()) == []


class Counting(torch.optim.Optimizer):
    """It counts its steps in its groups, and replaces its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            stepped = [p for p in group["params"] if p.grad is not None]
            group["count"] += bool(stepped)
            for p in stepped:
                self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad
                p.sub_(self.state[p]["sum"] * (group["lr"] / group["count"]))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        Counting,
        torch.optim.Adagrad,
        torch.optim.NAdam,
        torch.optim.Adafactor,
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.Adam(parameters, amsgrad=True, foreach=True),
        lambda parameters: torch.optim.RMSprop([{"params": p} for p in parameters], momentum=0.5),
    ],
)
def test_offload_keeps_the_bits_of_other_optimizers_and_their_hooks_run_once(
    tmp_path, make_optimizer
):
    case, calls = NET._replace(make_optimizer=make_optimizer), []
    plan, trace = case.forced("replicated", offloaded=16), []
    for until in (2, 4):
        job = case.job(plan)
        job.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        run = job.run(tmp_path, plan=plan)
        job.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        trace += run_loop(job, run, until)
    assert trace == case.plain(4)
    assert calls == ["before", "after"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["in files", "ZeRO-1", "FSDP2 with all"])
def test_stochastic_rounding_and_the_pairwise_sum_keep_their_bits(tmp_path, kind):
    case = GPT._replace(make_model=lambda: GPT.make_model().to(torch.bfloat16))
    ranks, sharding, options = KINDS[kind]

    def make_plan(case):
        return case.forced(sharding, rounding="stochastic", **options)

    rounded = [
        case.train(tmp_path / "a", ranks, until, make_plan, rounding="stochastic")[1]
        for until in (2, 4)
    ]
    assert rounded[1] == case.train(tmp_path / "b", 1, 4, rounding="stochastic")[1]
    trace, _ = GPT.train(tmp_path / "c", ranks, 3, under(kind), summation="pairwise")
    assert trace == pairwise_loop(GPT.job(), 3)


def test_a_sharded_build_gives_rank_0s_weights_however_they_are_initialised():
    def make_model():
        model = Net()
        for block in reversed(model.blocks):
            nn.init.orthogonal_(block.first.weight)
            nn.init.trunc_normal_(block.second.weight, std=block.first.weight.std().item())
            block.first.weight.no_decay = True
        model.blocks[2] = copy.deepcopy(model.blocks[1])
        return model.double()

    def rank_main(rank):
        plan = Case(make_model, data=ROWS.double()).forced("FSDP2")
        sr.seed_all(rank)
        model = plan.build()
        sharded = [isinstance(each, FSDPModule) for each in (model, *model.blocks)]
        return weights(model), bits(torch.rand(3)), sharded, model.blocks[0].first.weight.no_decay

    sr.seed_all(0)
    expected = weights(make_model()), bits(torch.rand(3)), [True] * 4, True
    assert forked.values(3, rank_main) == [expected] * 3


class WithSideLoss(Block):
    def forward(self, x):
        self.side = self.first(x).square().mean()
        return super().forward(x)


class WithCache(Block):
    def forward(self, x, cache):
        cache.items.append(self.first(x).mean())
        return super().forward(x) * len(cache.items)


class Cache:
    def __init__(self):
        self.items = []


def tied():
    model = Net()
    model.blocks[1].first.weight = model.blocks[0].first.weight
    model.scale = nn.Parameter(torch.tensor(2.0))
    return model


def with_spectral_norm():
    model = Net()
    spectral_norm(model.blocks[0].first)
    return model


def with_side_losses(model, batch):
    return model(batch).square().mean() + sum(block.side for block in model.blocks)


class Scaled(Block):
    scale = 1.0

    def forward(self, x):
        return (self.scale * super().forward(x)).tanh()


def at_two_scales(model, batch):
    total = 0
    for scale in (0.5, 2.0):
        model.blocks[0].scale = scale * len(batch)
        total += model(batch).square().mean()
    return total


class Shallow(Net):
    def forward(self, x):
        depth, x = self.through(x), self.stem(x)
        for block in self.blocks[:depth]:
            x = block(x)
        return x


ALL, ROOT = ["blocks.0", "blocks.1", "blocks.2"], [""]
# Each with the modules that may be units, and the blocks that may be recomputed.
AWKWARD = {
    "bypassed": (Case(lambda: Net(lambda block, x: x * x + block(x))), ROOT, ALL),
    "side loss": (Case(lambda: Net(block=WithSideLoss), with_side_losses), [], []),
    "tied": (Case(tied, lambda m, x: m.scale * m(x).square().mean()), ALL[2:] + ROOT, ALL),
    "parts": (Case(Net, lambda m, x: m.blocks[0](m.stem(x)).square().mean()), ALL[:1], ALL[:1]),
    "penalty": (
        Case(Net, lambda m, x: m(x).mean() + m.stem.weight.square().sum()),
        ALL + ROOT,
        ALL,
    ),
    "twice": (Case(Net, lambda m, x: (m(x) - m(2 * x)).square().mean()), ALL + ROOT, ALL),
    "cache": (Case(lambda: Net(lambda b, x: b(x, Cache()), WithCache)), ALL + ROOT, ALL),
    "spectral norm": (Case(with_spectral_norm), ALL + ROOT, ALL[1:]),
    "in eval mode": (Case(lambda: with_spectral_norm().eval()), ALL + ROOT, ALL[1:]),
    "attribute": (Case(lambda: Net(block=Scaled), at_two_scales), ALL + ROOT, ALL[1:]),
    "random depth": (Case(lambda: Shallow(lambda x: random.randint(2, 3))), ROOT, ALL),
    "branches": (Case(lambda: Net(lambda b, x: b(x) if x[0, 0] > -0.9 else x)), ROOT, ALL),
    "drops no layer": (
        Case(lambda: Net(lambda b, x: x if torch.rand([]) < 0.0 else b(x))),
        ALL + ROOT,
        ALL,
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_only_closed_blocks_are_units_and_only_repeatable_ones_are_recomputed(name):
    case, units, recomputable = AWKWARD[name]
    passes = basis_of(case.plan(ranks=2)).profile.passes
    assert (list(passes.units), passes.recomputable) == (units, recomputable)


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_all_that_the_planner_allows_of_an_awkward_model_keeps_its_bits(tmp_path, name):
    case, units, recomputable = AWKWARD[name]

    def make_plan(case):
        return case.forced(
            "FSDP2" if units else "ZeRO-1", recomputed=len(recomputable), offloaded=8
        )

    assert case.train(tmp_path / "a", 2, 3, make_plan) == case.train(tmp_path / "b", 1, 3)


def test_a_pass_of_ones_own_leaves_no_stale_weights_gathered(tmp_path):
    def rank_main(rank):
        init()
        plan, outputs = GPT.forced("FSDP2", gathered=2), []
        for job, options in ((GPT.job(plan), {"plan": plan}), (GPT.job(), {})):
            run = job.run(tmp_path / str(len(outputs)), **options)
            for step in run.steps(1):
                run.backward(step, job.loss_fn)
                with torch.no_grad():
                    job.loss_fn(GPT.data)
                    job.update(step)
                    outputs.append(bits(job.loss_fn(GPT.data)[0]))
        return outputs

    for planned, plain in forked.values(2, rank_main):
        assert planned == plain


@pytest.mark.slow
def test_a_micro_batch_that_skips_a_unit_is_an_error_and_no_hang(tmp_path):
    case = Case(lambda: Shallow(lambda x: 3 if x[0, 0] > -1 else 2))

    def rank_main(rank):
        plan = case.forced("FSDP2", gathered=1, batch=ROWS[:2].abs())
        job = case.job(plan)
        run_loop(job, job.run(tmp_path, plan=plan), 5)

    assert any("skips 'blocks.2'" in str(error) for error in forked.errors(2, rank_main))


def test_what_gives_other_bits_only_on_shards_gets_a_warning(tmp_path):
    def rank_main(rank):
        plan = NET.forced("FSDP2")
        job = NET.job(plan)
        job.model.stem.weight.data.add_(1)
        with pytest.warns(UserWarning, match="changed since plan.build"):
            run = job.run(tmp_path, plan=plan)
        for step in run.steps(1):  # Each of these is harmless.
            run.backward(step, job.loss_fn)
            torch.distributed.barrier()
            run.clip_grad_norm(1e-3)
            job.update(step)
        for step in run.steps(2):
            run.backward(step, job.loss_fn)
            nn.utils.clip_grad_norm_(job.model.parameters(), 1e-3)
            with pytest.warns(UserWarning, match=r"Call run\.clip_grad_norm"):
                job.update(step)

    forked.values(2, rank_main)


@pytest.mark.slow
def test_compiling_after_the_plan_has_cut_the_graph_warns(tmp_path):
    def rank_main(rank):
        plan = GPT.forced("replicated", recomputed=1)
        job = GPT.job(plan)
        job.loss_fn = torch.compile(job.loss_fn, backend="aot_eager")
        with warnings.catch_warnings(record=True, action="always") as caught:
            run_loop(job, job.run(tmp_path, plan=plan), 1)
        return [str(each.message) for each in caught]

    assert any(
        "another plan may give other bits" in each for each in forked.values(1, rank_main)[0]
    )
