"""`predict`: the rows of a plain loop, on any number of ranks and under any sharding."""

import collections
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import samerun as sr
from samerun.torch import init, predict

import forked
from workloads import linear, plain_loop, run_loop

Pair = collections.namedtuple("Pair", "first second")


def network():
    """Whole numbers add up to the same bits in any order, so also under tensor parallel."""
    sr.seed_all(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 4))
    for parameter in model.parameters():
        parameter.detach().copy_(torch.randint(-3, 4, parameter.shape))
    return model


def loader_of(rows=11, **options):
    data = sr.Dataset(range(rows)).map(
        lambda i: {"id": i, "x": np.float32([i, random.randrange(9)])}
    )
    defaults = {"global_batch_size": 5, "micro_batch_size": 2, "shuffle": True, "output": "torch"}
    return sr.Loader(data, **defaults | options)


def sampling(model):
    def fn(batch):
        scores = model(batch["x"])
        drawn = torch.multinomial((scores / 50).softmax(1), 3, replacement=True)
        text = [f"{row} {random.random()}" for row in drawn.tolist()]
        return {"id": batch["id"].numpy(), "scores": scores, "more": (drawn, text)}

    return fn


def by_definition(rows=11):
    """Return `rows_of(predict(...))` by a plain loop in one process."""
    model, found = network().eval(), []
    for step in loader_of(rows, world=sr.World(0, 1)).steps():
        for micro in step.micro_batches:
            sr.seed_all(micro.seed)
            with torch.no_grad():
                found += rows_of(sampling(model)(micro.batch))
    return found


def rows_of(result):
    columns = result["id"], result["scores"], *result["more"]
    assert list(map(type, columns)) == [np.ndarray, torch.Tensor, torch.Tensor, list]
    return list(zip(*(each.tolist() for each in columns[:3]), columns[3], strict=True))


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("world_size", [1, 3])
def test_rows_are_those_of_the_plain_loop_and_nothing_is_left_changed(world_size):
    def rank_main(rank):
        model = network()
        model[2].eval()
        for rows, options in [
            (11, {}),
            (11, {"last_batch": "pad"}),
            (11, {"last_batch": "drop", "skip_steps": range(1, 2)}),
            (11, {"micro_batches_per_round": 2}),
            (11, {"lengths": np.arange(11) % 3}),
            (1, {}),
        ]:
            expected, loader = by_definition(rows), loader_of(rows, **options)
            before = generators(), loader.state_dict()
            assert rows_of(predict(model, loader, sampling(model))) == expected, options
            assert (generators(), loader.state_dict()) == before
            assert [each.training for each in model] == [True, True, False]
        stream = sr.Loader(sr.Stream(lambda: iter("abcdefg")), global_batch_size=2)
        assert predict(nn.Identity(), stream, list) == list("abcdefg")
        if rank == 0:  # A loader for one rank needs no other.
            alone = loader_of(world=sr.World(0, 1))
            assert rows_of(predict(model, alone, sampling(model))) == by_definition()

    forked.values(world_size, rank_main)


def test_one_process_needs_no_group_and_keeps_each_structure():
    loader = sr.Loader(range(5), global_batch_size=2, output="torch")

    def run(fn):
        return predict(nn.Identity(), loader, fn)

    pair = run(lambda ids: Pair(ids.bfloat16(), [{"a": each} for each in ids]))
    assert (pair.first.dtype, pair.first.tolist()) == (torch.bfloat16, [0, 1, 2, 3, 4])
    assert pair.second == [{"a": number} for number in range(5)]
    assert run(lambda ids: torch.eye(5)[ids].max(1)).indices.tolist() == [0, 1, 2, 3, 4]
    assert run(lambda ids: tuple(map(str, ids.tolist()))) == list("01234")
    assert type(run(lambda ids: collections.OrderedDict(a=ids))) is collections.OrderedDict
    square = predict(nn.Identity(), sr.Loader(range(4), global_batch_size=2), lambda x: [x, [0, 0]])
    assert list(map(list, square)) == [[0, 1], [0, 0], [2, 3], [0, 0]]  # A list always holds rows.
    buffer = np.zeros(2)
    assert run(lambda ids: np.add(ids.numpy(), 1, buffer[: len(ids)])).tolist() == [1, 2, 3, 4, 5]
    ragged = run(lambda ids: ids[:, None].repeat(1, int(ids[0]) // 2))
    assert [row.tolist() for row in ragged] == [[], [], [2], [3], [4, 4]]
    assert run(lambda ids: [torch.is_grad_enabled()] * len(ids)) == [False] * 5
    assert not dist.is_initialized()


def test_the_threads_of_the_process_do_not_change_the_bits():
    def rank_main(rank):
        sr.seed_all(0)
        loader = sr.Loader(torch.randn(4, 1_000_000), global_batch_size=1)

        def fn(batch):
            return batch.sum()[None], [torch.get_num_threads()]

        torch.set_num_threads(1)
        expected = [batch.sum().item() for batch in loader]
        torch.set_num_threads(3)
        sums, threads = predict(nn.Identity(), loader, fn)
        assert (sums.tolist(), threads) == (expected, [1] * 4)
        assert predict(nn.Identity(), loader, fn, threads=2)[1] == [2] * 4
        assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (3, False)

    forked.values(1, rank_main)


def test_a_row_that_the_loader_skips_is_left_out(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 0}\n{"a": \n{"a": 2}\n{"a": 3}\n{"a": 4}\n')
    options = {"global_batch_size": 2, "on_error": "skip", "last_batch": "pad"}
    loader = sr.Loader(sr.read(tmp_path / "a.jsonl"), **options)
    assert predict(nn.Identity(), loader, lambda batch: batch["a"]).tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda ids: ids.sum(), r"returned, a batch of 2 rows holds tensor"),
        (lambda ids: {"a": (ids, ids[:1])}, r"a batch of 2 rows holds shape \(1,\)"),
        (lambda ids: ["a"], r"a batch of 2 rows holds \['a'\]"),
        (lambda ids: "ab", "holds 'ab'"),
        (lambda ids: None, "holds None"),
        (lambda ids: {int(ids[0]): ids}, "different structures for different batches"),
    ],
)
def test_a_result_that_is_not_by_row_is_refused(fn, message):
    model = nn.Dropout()
    with pytest.raises(ValueError, match=message):
        predict(model, sr.Loader(range(4), global_batch_size=2, output="torch"), fn)
    assert model.training


def test_a_loader_without_a_row_for_each_sample_is_refused():
    mix = sr.Loader(sr.Mix({"a": range(4)}, weights={"a": 1}), global_batch_size=2)
    with pytest.raises(ValueError, match="A Mix is endless"):
        predict(nn.Identity(), mix, list)
    with pytest.raises(ValueError, match=r"predict\(\) takes each sample once"):
        predict(nn.Identity(), sr.Loader(range(2), global_batch_size=2, weights=[1, 2]), list)


def test_every_rank_hears_of_a_failure_and_of_what_depends_on_the_ranks():
    def rank_main(rank):
        model, shares = network(), sr.Loader(range(7), global_batch_size=4)
        with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
            predict(model, shares, lambda ids: [1 / int(each - 6) for each in ids])
        with pytest.raises(TypeError, match="cannot be sent to other ranks"):
            predict(model, shares, lambda ids: [(lambda: 0) if rank else 0] * len(ids))
        with pytest.raises(ValueError, match="the seed is 0 on rank 0 and 1 on rank 1"):
            predict(model, loader_of(seed=rank), list)
        with pytest.raises(ValueError, match="threads is 1 on rank 0 and 2 on rank 1"):
            predict(model, shares, list, threads=1 + rank)
        with pytest.raises(ValueError, match="wrapped in DistributedDataParallel"):
            predict(nn.parallel.DistributedDataParallel(network()), shares, list)
        with pytest.warns(UserWarning, match="Give the loader a micro_batch_size"):
            predict(
                model, shares, lambda ids: torch.rand(len(ids)) if rank else torch.ones(len(ids))
            )
        model[0].bias.detach().add_(rank)
        with pytest.warns(UserWarning, match="different models .* 0.bias"):
            predict(model, shares, list)
        # Each rank sends this in several messages.
        wide = predict(network(), shares, lambda ids: ids.repeat(2**20).reshape(len(ids), -1))
        assert (wide == np.arange(7)[:, None]).all()

    forked.values(2, rank_main)


@pytest.mark.parametrize("shards", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_predicting_in_a_run_changes_nothing_and_one_rank_cannot_do_it(tmp_path, shards):
    def rank_main(rank):
        init()
        job, options = linear(), {}
        if shards:
            options["mesh"] = init_device_mesh("cpu", (2,))
            fully_shard(job.model, mesh=options["mesh"])
            job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.05)
        run = job.run(tmp_path, **options)

        def after(step):
            return predict(job.model, job.loader, lambda batch: job.model(batch[:, :4]))

        trace = run_loop(job, run, 4, after)
        with pytest.raises(RuntimeError, match="Every rank must make the same calls"):
            run.evaluate(job.loader, dict) if rank else after(None)
        return trace

    assert forked.values(2, rank_main) == [plain_loop(linear(), 4)] * 2


def sharded(shape, tp, fsdp):
    """`tp` and `fsdp` name dimensions of a mesh of this shape."""
    init()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    model = network()
    if tp:
        plan = {"2": ColwiseParallel(use_local_output=False)}
        parallelize_module(model, mesh[tp], plan)
        model.register_forward_hook(lambda module, inputs, output: output.full_tensor())
    if fsdp:
        fully_shard(model[0], mesh=mesh[fsdp])
        fully_shard(model, mesh=mesh[fsdp])
    return model


@pytest.mark.slow
def test_a_sharded_model_gives_the_same_rows_with_idle_ranks_too():
    layouts = [((4,), None, "a"), ((4,), "a", None), ((2, 2), "b", "a"), ((2, 2), None, ("a", "b"))]
    if torch.__version__ >= "2.13":  # torch 2.8 allows tensor parallel only on the last dimension.
        layouts.append(((2, 2), "a", None))

    def rank_main(rank):
        for layout in layouts:
            model = sharded(*layout)
            for rows in 11, 1:
                loader = loader_of(rows)
                assert rows_of(predict(model, loader, sampling(model))) == by_definition(rows)
                assert loader.world == sr.World(rank, 4)

    forked.values(4, rank_main)


def test_under_fsdp_unequal_passes_and_a_failure_raise_on_all_ranks():
    def rank_main(rank):
        model = sharded((2,), None, "a")
        with pytest.raises(ValueError, match="more often on some ranks"):
            predict(model, loader_of(), lambda b: sum(map(model, [b["x"]] * (rank + 1))))
        assert rows_of(predict(model, loader_of(), sampling(model))) == by_definition()
        predict(model, loader_of(), lambda batch: model(batch["y" if rank else "x"]))

    first, second = forked.errors(2, rank_main)
    assert "Rank 1 failed in predict(). KeyError: 'y'" in str(first)
    assert isinstance(second, KeyError)
