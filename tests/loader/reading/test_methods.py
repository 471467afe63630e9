"""Every read method gives the batches of the general one, in both loops."""

import contextlib
import copy
import dataclasses
import hashlib
import pickle
import random
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import Subset

import samerun as sr

ROWS = 90
ARRAY = np.arange(ROWS * 3, dtype=np.float32).reshape(ROWS, 3)


class Own:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return ARRAY[index]


def table(folder):
    columns = {"x": ARRAY[:, 0], "text": [str(row) for row in range(ROWS)]}
    pq.write_table(pa.table(columns), folder / "rows.parquet", row_group_size=20)
    return sr.read(folder / "rows.parquet")


DATA = {
    "direct": lambda folder: sr.Dataset(ARRAY),
    "by address": lambda folder: sr.concat([ARRAY[:40], ARRAY[40:].copy()]),
    "many steps": table,
    "short cut": lambda folder: sr.Dataset(Own()),
    "list": lambda folder: sr.Dataset(list(ARRAY)),
}


def described(batch):
    if isinstance(batch, dict):
        return {name: described(column) for name, column in batch.items()}
    return (batch.dtype, batch.shape, batch.tolist()) if isinstance(batch, np.ndarray) else batch


def micro_batches(loader):
    return [
        (described(step.batch), [(m.index, described(m.batch)) for m in step.micro_batches])
        for step in loader.steps(until=20)
    ]


@pytest.mark.parametrize("method", DATA)
@pytest.mark.parametrize(("micro", "rank"), [(None, 0), (3, 1), (4, 2)])
def test_a_fast_method_gives_the_steps_of_the_general_one(tmp_path, method, micro, rank):
    data = DATA[method](tmp_path)
    options = {"global_batch_size": 14, "micro_batch_size": micro, "shuffle": True}
    options |= {"world": sr.World(rank, 3), "skip_steps": range(2, 4)}
    general = data.map(lambda sample: sample)
    assert micro_batches(sr.Loader(data, **options)) == micro_batches(sr.Loader(general, **options))


@pytest.mark.parametrize("method", DATA)
def test_both_loops_give_the_same_batches(tmp_path, method):
    data = DATA[method](tmp_path)
    one, other = (sr.Loader(data, global_batch_size=8, micro_batch_size=3) for _ in range(2))
    assert [described(batch) for batch in one] == [described(step.batch) for step in other.steps()]


def test_micro_batches_that_were_read_together_have_their_own_memory(tmp_path):
    loader = sr.Loader(table(tmp_path), global_batch_size=8, micro_batch_size=3)
    columns = [micro.batch["x"] for step in loader.steps() for micro in step.micro_batches]
    assert all(column.flags.owndata for column in columns)


def seed_of(*parts):
    text = ":".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.shake_128(text).digest(4), "little")


@pytest.mark.parametrize("output", [None, "torch"])
@pytest.mark.parametrize(("dtype", "width"), [("<i2", 32), ("<i2", 3), (">i2", 32), ("<f4", 16)])
def test_steps_built_together_are_right_and_share_nothing(output, dtype, width):
    rows = np.arange(599 * width).reshape(599, width).astype(dtype)
    sizes = {"global_batch_size": 6, "micro_batch_size": 2, "last_batch": "pad"}
    loader, seen = sr.Loader(rows, seed=9, output=output, **sizes), 0
    for seen, step in enumerate(loader.steps(until=130), 1):
        epoch, index = divmod(seen - 1, 100)
        size = min(6, 599 - 6 * index)
        ids = [6 * index + slot % size for slot in range(6)]
        assert (step.number, step.epoch, step.size) == (seen - 1, epoch, size)
        assert step.seed == seed_of("step", 9, epoch, index)
        assert (step.ids.tolist(), step.slots.tolist()) == (ids, list(range(6)))
        assert step.mask.tolist() == [slot < size for slot in range(6)]
        assert [micro.index for micro in step.micro_batches] == [0, 1, 2]
        for micro in step.micro_batches:
            cut = slice(2 * micro.index, 2 * micro.index + 2)
            assert micro.seed == seed_of("micro", 9, epoch, index, micro.index)
            assert micro.ids.tolist() == ids[cut]
            assert micro.mask.tolist() == [slot < size for slot in range(6)][cut]
            assert micro.batch.tolist() == rows[ids[cut]].tolist()
            if output:
                assert micro.batch.untyped_storage().nbytes() == micro.batch.nbytes
                assert not (micro.batch.is_floating_point() and micro.batch.data_ptr() % 64)
            else:
                assert micro.batch.ctypes.data % 16 == 0
            micro.batch[:] = micro.ids[:] = micro.mask[:] = 0
        step.slots[:] = 0
    assert seen == 130


def fields_of(each):
    values = {field.name: getattr(each, field.name) for field in dataclasses.fields(each)}
    parts = [fields_of(micro) for micro in values.pop("micro_batches", ())]
    return described(values), parts


@pytest.mark.parametrize(
    "copied",
    [dataclasses.replace, copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))],
)
@pytest.mark.parametrize("pick", [lambda step: step, lambda step: step.micro_batches[1]])
def test_a_copy_has_the_fields_that_were_never_read(copied, pick):
    loader = sr.Loader(ARRAY, global_batch_size=8, micro_batch_size=4, shuffle=True)
    duplicate, original = copied(pick(loader.step(3))), pick(loader.step(3))
    assert list(vars(duplicate)) == [field.name for field in dataclasses.fields(original)]
    assert repr(duplicate) == repr(original)
    assert fields_of(duplicate) == fields_of(original)


def test_a_micro_batch_that_is_read_late_has_the_values_of_its_own_step():
    loader = sr.Loader(ARRAY, global_batch_size=8, micro_batch_size=4, seed=2)
    step, *_ = loader.steps(until=30)
    micro, alive = step.micro_batches[1], weakref.ref(step)
    step.epoch = step.ids = step.mask = micro.index = None
    del step
    assert alive() is None
    assert micro.seed == seed_of("micro", 2, 0, 0, 1)
    assert (micro.ids.tolist(), micro.mask.tolist()) == ([4, 5, 6, 7], [True] * 4)
    micro.seed = 5
    assert dataclasses.asdict(micro)["seed"] == 5
    with pytest.raises(TypeError, match="'seed', 'ids', and 'mask'"):
        sr.MicroBatch(index=0, batch=None)


def test_a_list_that_shrinks_names_the_sample_that_is_gone():
    rows = list(range(900))
    batches = iter(sr.Loader(rows, global_batch_size=4))
    assert next(batches).tolist() == [0, 1, 2, 3]
    del rows[801:]
    with pytest.raises(sr.SampleError, match=r"sample 801: IndexError"):
        list(batches)


class Drawing:
    """Long enough to outlast the first checks, and to begin using a generator after them."""

    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def __len__(self):
        return 500

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError("no such row")
        late = random.random() if index == 450 else 0
        return np.array([index, torch.rand(1).item(), sr.rng().random(), late])


@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_size": 7}, {"micro_batch_size": 7, "weights": range(499)}]
)
def test_the_short_cut_draws_what_the_general_method_does(options):
    data, before = Subset(Drawing(), [*range(1, 499), 0]), torch.get_rng_state()
    short, general = (
        micro_batches(sr.Loader(each, global_batch_size=32, **options))
        for each in (data, sr.Dataset(data).map(lambda sample: sample))
    )
    assert short == general
    assert torch.get_rng_state().equal(before)


def test_the_short_cut_names_the_sample_that_failed():
    data = Subset(Drawing(fails_at=480), list(range(20, 500)))
    with pytest.raises(sr.SampleError, match=r"sample 460: KeyError"):
        list(sr.Loader(data, global_batch_size=32, micro_batch_size=7).steps())


@pytest.mark.parametrize("until", [None, 10])
def test_a_file_that_is_gone_fails_the_first_step_that_needs_it(tmp_path, until):
    for number, rows in enumerate([range(10), range(10, 40)]):
        pq.write_table(pa.table({"x": list(rows)}), tmp_path / f"{number}.parquet")
    loader, seen = sr.Loader(sr.read(tmp_path / "*.parquet"), global_batch_size=1), []
    (tmp_path / "1.parquet").unlink()
    with contextlib.nullcontext() if until else pytest.raises(Exception, match=r"1\.parquet"):
        seen.extend(step.batch["x"].item() for step in loader.steps(until))
    assert seen == list(range(10))
