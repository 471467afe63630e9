import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._dataset.dataset import recipe_of
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.recipe import Recipe
from samerun._sources.base import BatchSource

from harness import TESTS


class InBlocks(BatchSource):
    """The numbers from 0, in blocks of given sizes."""

    def __init__(self, sizes):
        self._boundaries = np.cumsum([0, *sizes])
        self.length, self.fingerprint = int(self._boundaries[-1]), "numbers"

    def boundaries(self):
        return self._boundaries

    def batch(self, ids):
        return ids.copy()


def in_blocks(sizes):
    return sr.Dataset(Recipe(Leaf(InBlocks(sizes))))


def loaders(data, world_size, **options):
    worlds = [sr.World(rank, world_size) for rank in range(world_size)]
    return [sr.Loader(data, shuffle="blocks", world=world, **options) for world in worlds]


def global_batches(ranks, until=None):
    batches = []
    for steps in zip(*(loader.steps(until) for loader in ranks), strict=True):
        slots, ids = (
            np.concatenate([getattr(s, n)[s.mask] for s in steps]) for n in ("slots", "ids")
        )
        batches.append(ids[slots.argsort()].tolist())
    return batches


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=40).filter(any),
    batch=st.integers(3, 70),
    micro=st.none() | st.integers(1, 3),
    last_batch=st.sampled_from(["keep", "pad"]),
    before=st.integers(1, 5),
    after=st.integers(1, 5),
    fraction=st.floats(0, 1),
)
def test_every_row_once_on_any_ranks_across_a_resume(
    sizes, batch, micro, last_batch, before, after, fraction
):
    data = in_blocks(sizes)
    options = {"global_batch_size": batch, "micro_batch_size": micro, "last_batch": last_batch}
    [alone] = loaders(data, 1, **options)
    whole, steps = global_batches([alone], 2 * len(alone)), len(alone)
    for epoch in whole[:steps], whole[steps:]:
        assert sorted(i for ids in epoch for i in ids) == list(range(len(data)))
    first, second = loaders(data, before, **options), loaders(data, after, **options)
    head = global_batches(first, int(fraction * 2 * steps))
    for loader in second:
        loader.load_state_dict(json.loads(json.dumps(first[-1].state_dict())))
    assert head + global_batches(second, 2 * steps) == whole


@pytest.mark.parametrize("micro", [None, 1, 5, 10, 30, 120, 240])
def test_every_batch_of_sorted_data_touches_40_of_100_slices(micro):
    data = in_blocks([120] * 200)
    for seed in range(3):
        ranks = loaders(data, 1, global_batch_size=240, micro_batch_size=micro, seed=seed)
        touched = [len({i // 240 for i in ids}) for ids in global_batches(ranks)]
        assert min(touched) >= 40


@pytest.mark.parametrize(
    ("blocks", "micro"), [(200, None), (64, None), (200, 10), (48, 10), (16, 30)]
)
def test_ranks_together_need_at_most_one_and_a_half_times_the_blocks(blocks, micro):
    data = in_blocks([97] * blocks)
    for world_size in range(1, 9):
        needed = 0
        for loader in loaders(data, world_size, global_batch_size=240, micro_batch_size=micro):
            needed += len({i // 97 for step in loader.steps() for i in step.ids.tolist()})
        assert needed <= 1.5 * blocks


def test_a_block_is_in_use_for_a_part_of_the_epoch_and_comes_shuffled():
    batches = global_batches(loaders(in_blocks([100] * 640), 1, global_batch_size=320))
    steps = np.repeat(np.arange(200), 320)[np.argsort(np.concatenate(batches))].reshape(640, 100)
    in_use = [((steps.min(1) <= step) & (step <= steps.max(1))).sum() for step in range(200)]
    assert max(in_use) <= 96
    assert abs(np.mean([np.corrcoef(block, np.arange(100))[0, 1] ** 2 for block in steps])) < 0.03


def test_a_step_far_into_a_trillion_rows_needs_no_replay():
    loader = sr.Loader(in_blocks([10**8] * 10**4), global_batch_size=64, shuffle="blocks")
    ids = loader.step(10**10).ids
    assert len(set(ids.tolist())) == 64
    assert 0 <= ids.min() <= ids.max() < 10**12


@pytest.mark.parametrize("ids", [range(3, 95, 7), range(90, 2, -4), [0, 1, 15, 16, 17, 99], [7]])
def test_selections_and_unions_keep_their_sources_blocks(ids):
    data = sr.concat([in_blocks([10] * 10).select(ids).map(int), in_blocks([2, 3])])
    owners = [i // 10 for i in ids] + [-1, -1, -2, -2, -2]
    starts = [row for row in range(len(owners)) if not row or owners[row] != owners[row - 1]]
    assert recipe_of(data).node.boundaries().tolist() == [*starts, len(owners)]


def test_a_state_refuses_another_micro_batch_size_and_other_blocks():
    def make(sizes, **options):
        return sr.Loader(
            in_blocks(sizes), **{"global_batch_size": 4, "shuffle": "blocks", **options}
        )

    state = make([5, 5]).state_dict()
    for other, cause in [
        (make([5, 5], micro_batch_size=2), "micro_batch_size.*was None and is 2"),
        (make([4, 6]), "other blocks"),
        (make([5, 5], shuffle=True), "shuffle was 'blocks' and is True"),
    ]:
        with pytest.raises(sr.ResumeError, match=cause):
            other.load_state_dict(state)
    with pytest.raises(sr.ResumeError, match="shuffle was True and is 'blocks'"):
        make([5, 5]).load_state_dict(make([5, 5], shuffle=True).state_dict())


def test_the_order_and_its_states_are_those_that_were_released():
    for case in json.loads((TESTS / "golden" / "blocks-samerun-1.json").read_text()):
        loader = sr.Loader(in_blocks(case["sizes"]), shuffle="blocks", **case["options"])
        loader.load_state_dict(case["state"])
        assert global_batches([loader], case["state"]["step"] + 2) == case["batches"]


def test_row_groups_are_the_blocks_of_parquet_and_workers_agree(tmp_path):
    pq.write_table(pa.table({"id": range(1000)}), tmp_path / "a.parquet", row_group_size=30)
    options = {"global_batch_size": 50, "shuffle": "blocks", "seed": 3}
    expected = [batch.tolist() for batch in sr.Loader(in_blocks([30] * 33 + [10]), **options)]
    loader = sr.Loader(sr.read(tmp_path), workers=2, **options)
    assert [batch["id"].tolist() for batch in loader] == expected
