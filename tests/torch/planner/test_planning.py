"""What `plan_memory` chooses and says, and what it and `Run` refuse."""

import errno
import random
import re
import resource

import numpy as np
import pytest
import torch
from torch import nn

import samerun as sr
from samerun._demo.gpt import Gpt
from samerun.torch import plan_memory
from samerun.torch._planner.plan import basis_of

import forked
from references.planned import GPT, NET, ROWS, Case, Net
from workloads import checkpoints, loader_of, run_loop, weights

SPEEDS = {"compute": 1e11, "memory": 1e10, "pages": 2e9, "network": 1e9, "disk": 1e9}


def large(memory, *, rows=16, width=2048, **options):
    """It has 200 million parameters."""
    return plan_memory(
        lambda: Gpt(width=width, layers=4, context=256),
        make_optimizer=torch.optim.AdamW,
        loss_fn=nn.Module.__call__,
        batch=torch.zeros(rows, 257, dtype=torch.long),
        memory=memory,
        **{"bandwidths": SPEEDS, **options},
    )


def test_a_plan_fits_exactly_when_its_peak_is_at_most_the_memory():
    roomy = large("1TB", ranks=4)
    assert basis_of(large(roomy.peak_bytes, ranks=4)).choice == basis_of(roomy).choice
    assert large(roomy.peak_bytes - 1, ranks=4).peak_bytes < roomy.peak_bytes


def test_the_printed_parts_add_up_and_follow_from_the_models_size():
    plan = large("1TB", ranks=2, bandwidths=SPEEDS | {"network": "1MB/s"})
    basis = basis_of(plan)
    parts = basis.costs.parts(basis.choice)
    with torch.device("meta"):
        size = sum(p.nbytes for p in Gpt(width=2048, layers=4, context=256).parameters())
    assert sum(parts.values()) == plan.peak_bytes
    assert parts["weights"] == size
    assert 3 * size <= parts["gradients"] + parts["buckets and sums"] < 3.01 * size
    assert 2 * size <= parts["optimizer state"] < 2.001 * size
    assert parts["a checkpoint's copy"] == size + parts["optimizer state"]
    assert re.findall(r"^  (\D+?) +\d", str(plan), re.MULTILINE) == [n for n in parts if parts[n]]


def test_spare_memory_goes_where_the_bandwidths_make_it_worth_most():
    slow_disk, slow_device = (
        basis_of(large("4.5GB", bandwidths=SPEEDS | speeds)).choice
        for speeds in ({"disk": 1e5}, {"disk": 1e13, "compute": 1e8})
    )
    assert slow_disk.offloaded < slow_device.offloaded
    assert len(slow_disk.recomputed) > len(slow_device.recomputed)


def test_each_way_out_of_the_error_fits_and_is_the_nearest():
    memory = 2_950_000_000
    with pytest.raises(ValueError, match=r"No plan fits in 3\.0 GB on 1 rank") as error:
        large(memory)
    pattern = r'memory="(\w+)" \(([\d,]+) bytes.* with (\d+) ranks.* of (\d+) rows'
    text, least, ranks, rows = re.search(pattern, str(error.value)).groups()
    least, ranks, rows = int(least.replace(",", "")), int(ranks), int(rows)
    assert large(least).peak_bytes == least <= large(text).peak_bytes
    assert large(memory, ranks=ranks).peak_bytes <= memory
    assert large(memory, rows=rows).peak_bytes <= memory
    for nearer in ({"memory": least - 1}, {"ranks": ranks - 1}, {"rows": rows + 1}):
        with pytest.raises(ValueError, match="No plan fits"):
            large(**{"memory": memory, **nearer})


@pytest.mark.parametrize("recomputed", [0, 2, 4])
def test_the_activations_are_those_that_torchs_allocator_reports(recomputed):
    def make_model():
        return nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 512) for _ in range(4)))

    batch = torch.randn(64, 32, 64)
    plan = Case(make_model).forced("replicated", recomputed=recomputed, batch=batch)
    model, basis = plan.build(), basis_of(plan)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        model(batch.clone()).square().mean().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    peak = max(np.cumsum([each.nbytes() for each in events if each.name() == "[memory]"]))
    assert basis.costs.activation_bytes(basis.choice) == pytest.approx(peak, rel=0.02)


def test_a_model_is_sized_in_training_mode_and_left_in_its_own():
    model = Net().eval()
    assert Case(lambda: model).plan().peak_bytes == NET.plan().peak_bytes
    assert not any(module.training for module in model.modules())


def test_a_pass_that_changes_a_parameter_is_not_sharded_where_run_could_not_refuse_it():
    case = Case(lambda: nn.Sequential(nn.Embedding(50, 8, max_norm=1)), data=GPT.data)
    assert "a pass changes a parameter" in str(case.plan(ranks=2))


def test_a_model_of_terabytes_is_planned_without_its_memory():
    assert large("100TB", width=2**18).peak_bytes > 4 * 4 * 12 * 4 * 2**36


def reads_a_value(model, batch):
    return model(batch).square().sum(), int((batch[:, 0] > -9).sum().item())


@pytest.mark.parametrize("loss_fn", [NET.loss_fn, reads_a_value])
def test_planning_changes_no_generator_no_batch_and_no_model(loss_fn, caplog):
    def edits(model, batch):
        return loss_fn(model, batch.mul_(2))

    def states():
        return (
            random.random(),
            np.random.rand(),
            torch.rand(1).item(),
            weights(model),
            batch.tolist(),
        )

    model, batch = Net(), ROWS[:2].clone()
    sr.seed_all(1)
    expected = states()
    sr.seed_all(1)
    for make_model in (Net, lambda: model):
        plan = Case(make_model, edits).plan(batch=batch)
    assert states() == expected
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    is_real = loss_fn is reads_a_value
    assert ("cannot be traced without data" in caplog.text) == is_real
    assert ("depends on its data" in str(plan)) == is_real


def test_a_real_micro_batch_gives_the_sizes_that_tracing_without_data_gives():
    fake = Case(Net, lambda model, batch: (model(batch).square().sum(), 2)).plan()
    assert Case(Net, reads_a_value).plan().peak_bytes == fake.peak_bytes


def test_a_loss_that_fails_with_data_too_raises_its_own_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied") as error:
        NET.plan(batch=torch.zeros(2, 5))
    assert "could not trace the model without data" in error.value.__notes__[0]


@pytest.mark.parametrize(
    "memory", ["lots", "", "-1GB", "0GB", 0, -5, None, True, float("nan"), [1]]
)
def test_a_bad_size_of_memory_is_refused(memory):
    with pytest.raises(ValueError, match=r"memory=.* is not a size"):
        NET.plan(memory)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (NET, {"ranks": 0}, "ranks"),
        (NET, {"bandwidths": {"nic": 1}}, "some of the keys"),
        (NET, {"bandwidths": {"disk": 0}}, "is no rate"),
        (Case(nn.Identity()), {}, "make_model is a model"),
        (Case(lambda: nn.Embedding(3, 3, sparse=True)), {}, "sparse=False"),
        (Case(dict), {}, "Return a torch.nn.Module"),
        (Case(lambda: nn.LazyLinear(3)), {}, "lazy module"),
        (Case(lambda: Net().requires_grad_(False)), {}, "no parameter to train"),
        (NET._replace(make_optimizer=list), {}, "Return an optimizer"),
        (NET._replace(make_optimizer=torch.optim.LBFGS), {}, "could not step the optimizer"),
        (NET._replace(loss_fn=nn.Module.__call__), {}, "one element"),
    ],
)
def test_bad_arguments_are_refused(case, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        case.plan(**options)


def test_an_optimizer_on_whole_tensors_rules_out_fsdp_and_the_plan_says_so():
    plan = NET._replace(make_optimizer=torch.optim.Adafactor).plan(ranks=64)
    assert "FSDP2 is ruled out: Adafactor" in str(plan)


def test_all_ranks_get_rank_0s_plan_or_its_error():
    def rank_main(rank):
        with pytest.raises(ValueError, match="No plan fits"):
            NET.plan("1TB" if rank else "1MB")
        return str(large("1TB" if rank else "4GB", bandwidths=None))

    first, second = forked.values(2, rank_main)
    assert first == second
    assert "of 4.0 GB" in first


def test_a_run_refuses_what_is_not_its_plans(tmp_path):
    plan = NET.forced("replicated", offloaded=16)
    for job, options, message in [
        (NET.job(), {"plan": plan}, "not one that this plan has built"),
        (NET.job(plan), {"plan": "24GB"}, "is not a plan"),
        (NET.job(plan), {"plan": plan, "shard_optimizer": True}, "The plan decides"),
        (NET.job(plan), {"plan": plan, "rounding": "stochastic"}, "another rounding"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            job.run(tmp_path, **options)
    with pytest.raises(ValueError, match="The plan is for 8 ranks, but this job has 1"):
        NET.plan(ranks=8).build()
    job = NET.job(plan)
    job.run(tmp_path, plan=plan)
    with pytest.raises(ValueError, match="cannot take a closure"):
        job.optimizer.step(lambda: 0)


def test_a_run_warns_of_a_model_whose_plan_it_was_not_given(tmp_path):
    with pytest.warns(UserWarning, match="Pass plan="):
        NET.job(NET.forced("replicated", offloaded=16)).run(tmp_path)


@pytest.mark.parametrize("cause", ["extras", "a larger micro-batch"])
def test_a_run_warns_of_memory_that_the_plan_has_not_counted(tmp_path, cause):
    case = NET._replace(data=ROWS.repeat(100, 1))
    plan = case.plan(case.plan().peak_bytes)
    job = case.job(plan)
    if cause == "extras":
        job.extras["teacher"] = nn.Linear(1000, 1000).requires_grad_(False)
    else:
        job.loader = loader_of(case.data, global_batch_size=4000, micro_batch_size=4000)
    with pytest.warns(UserWarning, match=f"does not count {cause}"):
        run_loop(job, job.run(tmp_path, plan=plan), 1)


def test_a_reserve_is_part_of_the_peak_and_covers_the_extras(tmp_path):
    memory = NET.plan().peak_bytes + 5_000_000
    plan = NET.plan(memory, reserve="5MB")
    job = NET.job(plan)
    job.extras["teacher"] = nn.Linear(1000, 1000).requires_grad_(False)
    assert plan.peak_bytes == memory
    assert run_loop(job, job.run(tmp_path, plan=plan), 1) == NET.plain(1)


def test_a_full_disk_is_an_error_on_all_ranks_and_loses_nothing(tmp_path):
    def make_plan(case):
        return case.forced("ZeRO-1", offloaded=16)

    def rank_main(rank):
        plan = make_plan(GPT)
        job = GPT.job(plan)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        job.run(tmp_path, plan=plan)

    trace, _ = GPT.train(tmp_path, 2, 2, make_plan)
    before, errors = checkpoints(tmp_path), forked.errors(2, rank_main)
    assert all(isinstance(each, OSError) and "offload_folder=" in str(each) for each in errors)
    assert (errors[1].errno, checkpoints(tmp_path)) == (errno.EFBIG, before)
    assert trace + GPT.train(tmp_path, 2, 4, make_plan)[0] == GPT.plain(4)


def test_a_folder_that_is_itself_in_memory_gets_a_warning():
    with pytest.warns(UserWarning, match="tmpfs"):
        NET.forced("replicated", offloaded=16, offload_folder="/dev/shm").build()
