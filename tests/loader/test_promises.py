"""Promises 1 to 4, with every rank played in this process and compared with a plain list."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._loader.loader import core_of

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
world_sizes = st.integers(1, 7)


@st.composite
def orders(draw):
    """A number of samples, and the options that decide the global batches."""
    n = draw(st.integers(1, 40))
    size = draw(st.integers(1, 16))
    return n, {
        "global_batch_size": size,
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**64 - 1)),
        "last_batch": draw(st.sampled_from(["keep", "pad", "drop"][: 2 + (n >= size)])),
    }


@st.composite
def topologies(draw, options):
    micro = draw(st.none() | st.integers(1, options["global_batch_size"]))
    return {"ranks": draw(world_sizes), "micro_batch_size": micro}


def loaders(data, *, ranks, **options):
    return [sr.Loader(data, world=sr.World(rank, ranks), **options) for rank in range(ranks)]


def model(n, epochs, *, global_batch_size, shuffle, seed, last_batch):
    """Return each step's real ids: the epoch's order as a list, cut into batches."""
    whole = sr.Loader(range(n), global_batch_size=n, shuffle=True, seed=seed)
    batches = []
    for epoch in range(epochs):
        ids = whole.step(epoch).batch.tolist() if shuffle else list(range(n))
        assert sorted(ids) == list(range(n))
        stop = n - n % global_batch_size if last_batch == "drop" else n
        batches += [ids[i : i + global_batch_size] for i in range(0, stop, global_batch_size)]
    return batches


def global_batches(ranks, until):
    """Run all ranks in step, and return the real rows of each global batch in slot order."""
    batches = []
    for shares in zip(*(loader.steps(until) for loader in ranks), strict=True):
        rows = [
            (slot, row)
            for share in shares
            for slot, row, real in zip(share.slots, share.batch.tolist(), share.mask, strict=True)
            if real
        ]
        assert sorted(slot for slot, _ in rows) == list(range(shares[0].size))
        batches.append([row for _, row in sorted(rows)])
    return batches


def augment(sample):
    # Each generator is used by some samples only, so that ranks find out at different times.
    generators = [sr.rng().random, random.random, np.random.rand, float, float]
    return np.array([sample, generators[sample % 5]()])


@seeded
@given(orders(), st.data())
def test_any_topology_gives_the_batches_of_the_list_and_every_sample_once(order, more):
    n, options = order
    expected = model(n, 2, **options)
    ranks = loaders(range(n), **options, **more.draw(topologies(options)))
    assert {len(loader) for loader in ranks} == {len(expected) // 2}
    assert global_batches(ranks, len(expected)) == expected


@seeded
@given(orders(), st.data())
def test_each_rank_gets_the_rows_that_the_rules_give_it(order, more):
    n, options = order
    topology = more.draw(topologies(options))
    micro, ranks = topology["micro_batch_size"], topology["ranks"]
    expected = model(n, 2, **options)
    number = more.draw(st.sampled_from([0, len(expected) - 1]))
    real = expected[number]
    rows = options["global_batch_size"] if options["last_batch"] == "pad" else len(real)
    shares = [loader.step(number) for loader in loaders(range(n), **options, **topology)]

    heads = {(step.number, step.epoch, step.size, step.seed) for step in shares}
    assert heads == {(number, 2 * number // len(expected), len(real), shares[0].seed)}
    for step in shares:
        ids = [(real * rows)[slot] for slot in step.slots]
        assert step.ids.tolist() == step.batch.tolist() == ids
        assert step.mask.tolist() == [slot < len(real) for slot in step.slots]
        assert [i for part in step.micro_batches for i in part.batch.tolist()] == ids
    if micro is None:
        assert [slot for step in shares for slot in step.slots] == list(range(rows))
        assert {len(step.slots) for step in shares} <= {rows // ranks, -(-rows // ranks)}
        return
    parts = [list(range(rows))[i : i + micro] for i in range(0, rows, micro)]
    [alone] = loaders(range(n), ranks=1, micro_batch_size=micro, **options)
    seeds = [part.seed for part in alone.step(number).micro_batches]
    for rank, step in enumerate(shares):
        assert step.slots.tolist() == [slot for part in parts[rank::ranks] for slot in part]
        found = [(part.index, part.seed, len(part.ids)) for part in step.micro_batches]
        assert found == [(m, seeds[m], len(parts[m])) for m in range(rank, len(parts), ranks)]


@seeded
@given(orders(), st.data())
def test_a_plain_loop_gives_the_batches_of_steps_or_is_refused_on_all_ranks(order, more):
    n, options = order
    ranks = loaders(range(n), **options, **more.draw(topologies(options)))
    expected = [[loader.step(k).batch.tolist() for k in range(len(loader))] for loader in ranks]
    for loader, batches in zip(ranks, expected, strict=True):
        if any([] in shares for shares in expected):
            with pytest.raises(ValueError, match=r"ranks with none.*loader.steps\(\)"):
                iter(loader)
        else:
            assert [batch.tolist() for batch in loader] == batches


@settings(seeded, max_examples=60)
@given(orders(), st.data())
def test_a_run_resumed_on_other_topologies_has_the_same_batches_and_random_numbers(order, more):
    n, options = order
    data, ids = sr.Dataset(range(n)).map(augment), model(n, 2, **options)
    by_epoch = sr.Loader(data, global_batch_size=n, seed=options["seed"]).steps(until=2)
    samples = [step.batch.tolist() for step in by_epoch]
    expected = [[samples[2 * k // len(ids)][i] for i in batch] for k, batch in enumerate(ids)]

    stops = sorted(more.draw(st.lists(st.integers(0, len(ids)), min_size=1, max_size=3)))
    found, saved = [], None
    for stop in [*stops, len(ids)]:
        ranks = loaders(data, **options, **more.draw(topologies(options)))
        for loader in ranks if saved else ():
            loader.load_state_dict(json.loads(saved))
        found += global_batches(ranks, stop)
        [saved] = {json.dumps(loader.state_dict()) for loader in ranks}
    assert found == expected


@pytest.mark.parametrize("micro", [None, 5])
def test_long_epochs_equal_the_list_too(micro):
    options = {"global_batch_size": 1001, "shuffle": True, "seed": 3, "last_batch": "keep"}
    expected = model(66_067, 1, **options)
    ranks = loaders(range(66_067), ranks=2, micro_batch_size=micro, **options)
    assert global_batches(ranks, None) == expected


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_five_samples_make_two_steps_on_both_ranks(last_batch):
    ranks = loaders(range(5), ranks=2, global_batch_size=4, last_batch=last_batch)
    assert global_batches(ranks, None) == [[0, 1, 2, 3], [4]]


def test_five_steps_on_four_ranks_then_three_then_one_are_the_unbroken_run():
    options = {"global_batch_size": 12, "shuffle": True, "seed": 7, "last_batch": "keep"}
    found, state = [], None
    for world_size, until in [(4, 5), (3, 10), (1, 18)]:
        ranks = loaders(range(100), ranks=world_size, **options)
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        found += global_batches(ranks, until)
        state = ranks[-1].state_dict()
    assert found == model(100, 2, **options)


def test_a_resume_reads_only_what_it_delivers():
    reads = []
    data = sr.Dataset(range(10**7)).map(lambda i: reads.append(i) or i)
    before, after = (sr.Loader(data, global_batch_size=8, shuffle=True) for _ in range(2))
    after.load_state_dict(core_of(before).cursor.state_at(660_000))
    step = next(after.steps())
    assert (step.number, reads) == (660_000, step.ids.tolist())


@pytest.mark.parametrize("n", [10**10, 10**12, 2**63 - 1])
def test_a_huge_data_set_needs_little_memory_and_a_small_state(n):
    tracemalloc.start()
    try:
        loader = sr.Loader(range(n), global_batch_size=256, shuffle=True, seed=2**64 - 1)
        loader.set_epoch(10**6)
        first, last = next(iter(loader)), loader.step(len(loader) - 1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(set(first.tolist())), len(last.batch)) == (256, n % 256 or 256)
    assert peak < 5_000_000
    assert len(json.dumps(loader.state_dict())) < 1000
