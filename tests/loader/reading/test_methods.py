"""Every read method gives the batches of the general one, in both loops."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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


@pytest.mark.parametrize("until", [None, 10])
def test_a_file_that_is_gone_fails_the_first_step_that_needs_it(tmp_path, until):
    for number, rows in enumerate([range(10), range(10, 40)]):
        pq.write_table(pa.table({"x": list(rows)}), tmp_path / f"{number}.parquet")
    loader, seen = sr.Loader(sr.read(tmp_path / "*.parquet"), global_batch_size=1), []
    (tmp_path / "1.parquet").unlink()
    with contextlib.nullcontext() if until else pytest.raises(Exception, match=r"1\.parquet"):
        seen.extend(step.batch["x"].item() for step in loader.steps(until))
    assert seen == list(range(10))
