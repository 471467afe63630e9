"""Promise 5 on GPUs. Ranks share the first GPU where there are not enough to go round.

Without a GPU, most of these run on the CPU, so that the tests themselves stay in working order.
"""

import functools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.parametrizations import spectral_norm

import samerun as sr
from samerun.torch._comm.stopwatch import Stopwatch
from samerun.torch._tensors.digests import of_tensors

import forked
from references import planned
from references import replicas as reference
from workloads import bits, convnet, gpt, journal, loader_of, pairwise_loop, plain_loop, run_loop

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
pytestmark = [pytest.mark.slow] if DEVICE == "cpu" else []
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

JOBS = {
    "gpt": gpt,
    "gpt-bf16-recomputed": functools.partial(gpt, autocast=True, recompute=True),
    "convnet": convnet,
}


def join(rank, world_size):
    if DEVICE == "cpu" or world_size <= torch.cuda.device_count():
        return sr.torch.init()
    # NCCL lets two ranks share a GPU only if it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", 0)
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    return sr.torch.init()


def train(make, folder, world_size, until):
    """Return each step's record, and the digest at the end."""

    def rank_main(rank):
        job = make(device=join(rank, world_size))
        run = job.run(folder)
        result = run_loop(job, run, until), run.digest()
        torch.distributed.destroy_process_group()
        return result

    first, *others = forked.values(world_size, rank_main)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_resumed_run_on_gpus_has_the_plain_loops_bits(tmp_path, job, world_size):
    make = JOBS[job]

    def plain(rank):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        return plain_loop(make(device=DEVICE), 6, device=DEVICE)

    head, _ = train(make, tmp_path, 1, 3)
    tail, _ = train(make, tmp_path, world_size, 6)
    assert [head + tail] == forked.values(1, plain)


@pytest.mark.parametrize("job", JOBS)
def test_the_pairwise_sum_on_a_gpu_has_its_plain_loops_bits(tmp_path, job):
    def rank_main(rank):
        ours, plain = (JOBS[job](device=sr.torch.init()) for _ in range(2))
        trace = run_loop(ours, ours.run(tmp_path, summation="pairwise"), 3)
        assert trace == pairwise_loop(plain, 3, device=DEVICE)

    forked.values(1, rank_main)


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_seed_all_seeds_the_gpu_as_torch_does(seed):
    def numbers_after(seed_with):
        def numbers():
            seed_with(seed)
            return torch.rand(4, device=DEVICE).tolist(), torch.rand(4).tolist()

        return forked.values(1, lambda rank: (numbers(), numbers()))  # before and after CUDA starts

    assert numbers_after(sr.seed_all) == numbers_after(torch.manual_seed)


def test_batch_norm_statistics_on_gpus_ignore_the_number_of_ranks(tmp_path):
    assert train(convnet, tmp_path / "one", 1, 5) == train(convnet, tmp_path / "two", 2, 5)


@pytest.mark.parametrize("world_size", [1, 2])
def test_fsdp_on_gpus_has_the_unsharded_runs_bits(tmp_path, world_size):
    def sharded(rank):
        job = gpt(device=join(rank, world_size))
        mesh = init_device_mesh(DEVICE, (world_size,), mesh_dim_names=("dp",))
        for module in (*job.model.blocks, job.model):
            fully_shard(module, mesh=mesh)
        job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
        run = job.run(tmp_path / "sharded", mesh=mesh)
        result = run_loop(job, run, 6), run.digest()
        dist.destroy_process_group()
        return result

    train(gpt, tmp_path / "sharded", 1, 2)
    trace, digest = train(gpt, tmp_path / "whole", 1, 6)
    assert forked.values(world_size, sharded) == [(trace[2:], digest)] * world_size


@pytest.mark.parametrize("summation", ["ordered", "pairwise"])
def test_every_layout_on_gpus_has_the_one_rank_runs_bits(tmp_path, summation):
    def trained(rank, world_size, shape=None):
        job, mesh = gpt(device=join(rank, world_size)), None
        if shape is not None:
            names = ("replicate", "shard") if len(shape) == 2 else ("dp",)
            mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=names)
            for module in (*job.model.blocks, job.model):
                fully_shard(module, mesh=mesh)
            job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
        run = job.run(tmp_path / f"{world_size}-{shape}", mesh=mesh, summation=summation)
        trace = run_loop(job, run, 3)
        dist.destroy_process_group()
        return trace

    one = forked.values(1, lambda rank: trained(rank, 1))
    for size, shape in ((3, None), (2, (2,)), (4, (2, 2))):
        assert forked.values(size, lambda rank, n=size, s=shape: trained(rank, n, s)) == one * size


@needs_gpu
def test_the_stopwatch_times_a_gpus_work_without_waiting_for_it():
    def rank_main(rank):
        stopwatch = Stopwatch()
        with stopwatch.timing("cuda"):
            torch.cuda._sleep(1 << 30)  # noqa: SLF001
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert stopwatch.total_ms() > 100  # A billion cycles, at under 10 GHz.

    forked.values(1, rank_main)


def several_losses(folder, rank, world_size, is_sharded):
    """Train with sums, two optimizers, spectral norm and a global loss. Return what they give."""
    device, mesh = join(rank, world_size), None
    torch.manual_seed(0)
    g = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4), nn.Tanh()).to(device)
    d = nn.Sequential(spectral_norm(nn.Linear(4, 6)), nn.Tanh()).to(device)
    if is_sharded:
        mesh = init_device_mesh(device.type, (world_size,), mesh_dim_names=("dp",))
        for module in (g[0], g, d):
            fully_shard(module, mesh=mesh)
    g_opt, d_opt = torch.optim.SGD(g.parameters(), 0.1), torch.optim.SGD(d.parameters(), 0.1)
    loader, extras = loader_of(torch.randn(10, 4), global_batch_size=6), {"d": d, "d_opt": d_opt}
    run = sr.torch.Run(folder, model=g, optimizer=g_opt, loader=loader, extras=extras, mesh=mesh)

    def loss_fn(x):
        scores = d(g(x))
        sums = {"small": scores.sum(0), "large": scores.repeat(1 << 13, 1)}
        return scores.sum(), len(x), {**sums, "on the host": torch.ones(1 << 16)}

    def contrast(rows):
        return (rows @ d(rows)[:, :4].T).logsumexp(1).mean()

    trace = []
    for step in run.steps(3):
        trace += [run.backward(step, loss_fn, optimizer=d_opt), *map(bits, run.sums.values())]
        assert [each.device.type for each in run.sums.values()] == [device.type] * 2 + ["cpu"]
        trace += [run.clip_grad_norm(0.1, optimizer=d_opt)]
        trace += [run.backward(step, g, global_loss=contrast, phase=1)]
        for optimizer in (g_opt, d_opt):
            optimizer.step()
            optimizer.zero_grad()
    trace += [bits(value) for module in (g, d) for value in module.state_dict().values()]
    dist.destroy_process_group()
    return trace


def test_several_losses_on_gpus_ignore_the_ranks_and_the_sharding(tmp_path):
    one = forked.values(1, lambda rank: several_losses(tmp_path / "one", rank, 1, False))
    two = forked.values(2, lambda rank: several_losses(tmp_path / "two", rank, 2, False))
    sharded = forked.values(2, lambda rank: several_losses(tmp_path / "fsdp", rank, 2, True))
    assert two == sharded == one * 2


def test_the_checks_of_a_loss_see_the_gpus_generator_collectives_and_gradients(tmp_path):
    def rank_main(rank):
        job = gpt(device=join(rank, 2), global_batch_size=4)
        run = job.run(tmp_path)

        def faulty(batch):
            total, count = job.loss_fn(batch)
            dist.all_reduce(total.detach().clone())
            return total * float("nan"), count

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in run.steps(1):
                run.backward(step, job.loss_fn)
                run.backward(step, faulty)
        dist.destroy_process_group()
        return " ".join(str(each.message) for each in caught)

    for told in forked.values(2, rank_main):
        assert "calls a collective" in told
        assert "both draw random numbers" in told
        assert "not finite in step 0" in told


class Assorted(nn.Module):
    """Has small and large parameters, one with other strides, and layers that some steps skip."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(33, 33) for _ in range(6))
        self.turned = nn.Parameter(torch.randn(33, 1031).T)
        self.large = nn.Parameter(torch.randn(300, 1031) / 30)
        self.skipped = None

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = x if number == self.skipped else layer(x).tanh()
        count = torch.ones(len(x), dtype=torch.int64, device=x.device).sum()
        return (x @ self.turned.T @ self.large.T).square().sum(), count, {"x": x.sum()}


def assorted_run(folder, **options):
    torch.manual_seed(0)
    model, loader = Assorted().to(sr.torch.init()), loader_of(torch.randn(28, 33))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    objects = {"model": model, "optimizer": optimizer, "loader": loader}
    return model, optimizer, sr.torch.Run(folder, **objects, **options)


def test_norms_and_digests_on_a_gpu_are_those_of_each_tensor_alone(tmp_path):
    def rank_main(rank):
        model, optimizer, run = assorted_run(tmp_path)
        expected = []
        for step in run.steps(16):
            model.skipped = step.number % 7
            run.backward(step, model)
            found = [p.grad for p in model.parameters()]
            expected.append(of_tensors([g if g is None else g.cpu() for g in found]))
            if step.number % 3:
                twins = [torch.zeros_like(g) for g in found if g is not None]
                for twin, gradient in zip(twins, (g for g in found if g is not None), strict=True):
                    twin.grad = gradient.clone()
                norm = nn.utils.clip_grad_norm_(twins, 0.1, foreach=False).item()
                assert run.clip_grad_norm(0.1) == norm
                assert [bits(g) for g in found if g is not None] == [bits(t.grad) for t in twins]
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)  # Before the digest has been read.
            optimizer.zero_grad()
        return expected

    [expected] = forked.values(1, rank_main)
    assert [line["gradient"] for line in journal(tmp_path) if "gradient" in line] == expected


@needs_gpu
@pytest.mark.parametrize("summation", ["ordered", "pairwise"])
def test_backward_returns_its_loss_while_the_gpu_still_works(tmp_path, summation):
    def rank_main(rank):
        model, _, run = assorted_run(tmp_path, summation=summation)
        for step in run.steps(2):
            loss, sums = run.backward(step, model), bits(run.sums["x"])
            calls = iter(range(1, len(step.micro_batches) + 1))

            def slow_down_the_last(gradient, calls=calls, step=step):
                if next(calls) == len(step.micro_batches):
                    torch.cuda._sleep(1 << 30)  # noqa: SLF001

            with model.large.register_hook(slow_down_the_last):
                assert run.backward(step, model) == loss
            assert not torch.cuda.current_stream().query()
            assert bits(run.sums["x"]) == sums

    forked.values(1, rank_main)


@pytest.mark.parametrize("ending", ["clip", "end", "break", "no loop"])
def test_a_nan_on_a_gpu_is_warned_of_within_its_step(tmp_path, ending):
    def rank_main(rank):
        model, optimizer, run = assorted_run(tmp_path)
        model.turned.register_hook(lambda gradient: gradient * 0 + 1e30)  # Huge, but finite.
        model.layers[3].bias.register_hook(lambda gradient: gradient * float("nan"))
        with warnings.catch_warnings(record=True, action="always") as caught:
            steps = loader_of(torch.randn(28, 33)).steps(1) if ending == "no loop" else run.steps(1)
            for step in steps:
                run.backward(step, model)
                if ending == "clip":
                    run.clip_grad_norm(1.0)
                    assert caught
                optimizer.zero_grad()
                if ending == "break":
                    break
            steps.close()
        assert "not finite in step 0: that of 'layers.3.bias'" in str(caught[0].message)

    forked.values(1, rank_main)


def test_replicas_have_the_same_bits_through_a_resize(tmp_path):
    def digest_after(folder, world_size, until):
        def rank_main(rank):
            device = join(rank, world_size)
            model = reference.make_model().to(device)
            outer = reference.outer_optimizer(model)
            options = {"keep_local_state": True, "staleness": 1, "bits": 8, "lost_share": 0.2}
            replicas = sr.torch.Replicas(
                tmp_path / folder,
                model=model,
                optimizer=outer,
                loaders={n: reference.make_loader(n, micro_batch_size=4) for n in reference.ROWS},
                local_optimizer=reference.local_optimizer,
                **options,
            )
            for round in replicas.rounds(until=until):
                replicas.train(round, reference.loss_of(model), steps=2)
                outer.step()
            return replicas.digest()

        return forked.values(world_size, rank_main)[0]

    assert digest_after("broken", 2, 3) != digest_after("broken", 1, 5)
    assert digest_after("broken", 1, 5) == digest_after("whole", 1, 5)


@pytest.mark.parametrize(
    ("ranks", "sharding", "host_memory"),
    [(1, "replicated", "1GB"), (2, "ZeRO-1", 0), (2, "FSDP2", 9000)],
)
def test_a_memory_plan_keeps_the_bits_through_a_resume(tmp_path, ranks, sharding, host_memory):
    def train_until(until):
        def rank_main(rank):
            join(rank, ranks)
            options = {"recomputed": 2, "offloaded": 12, "host_memory": host_memory}
            plan = planned.GPT.forced(sharding, **options)
            job = planned.GPT.job(plan)
            trace = run_loop(job, job.run(tmp_path, plan=plan), until)
            torch.distributed.destroy_process_group()
            return trace

        return forked.values(ranks, rank_main)[0]

    def plain(rank):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        return plain_loop(planned.GPT.job(device=DEVICE), 4, device=DEVICE)

    assert [train_until(2) + train_until(4)] == forked.values(1, plain)
