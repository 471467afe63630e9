"""The recipe below the public classes, and the ways of reading it, which must all agree."""

import pickle

import numpy as np
import pytest

import samerun as sr
from samerun._dataset.dataset import recipe_of
from samerun._dataset.mix import blend_of
from samerun._dataset.recipe.nodes import locate
from samerun._dataset.recipe.reader import Reader, read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.seeding import Context
from samerun._samples.global_rng import GeneratorGuard

from reading import plain

NUMBERS = sr.Dataset(np.arange(10, 20))
CHAINS = {
    "an array": NUMBERS,
    "a selection": NUMBERS.select([9, 3, 3, 0, 5]).select(range(4, -1, -1)),
    "a union": sr.concat([NUMBERS.select([1, 2]), np.arange(3), [7]]),
    "a random map": sr.Dataset(list(range(5))).map(lambda x: x + np.random.randint(100)),
    "batches": NUMBERS.map_batches(np.negative).select(range(2, 9)).map(abs).map_batches(np.square),
}


def batch_of(reader, ids):
    with GeneratorGuard() as guard:
        return reader.batch(ids, Context(seed=0, epoch=0, micro_batch_seed=None, guard=guard))


@pytest.mark.parametrize("name", CHAINS)
def test_indexing_scans_and_loaders_read_the_same_samples(name):
    data, ids = CHAINS[name], np.array([4, 0, 2, 2])
    expected, reader = [data[i] for i in ids], Reader(recipe_of(data), None)
    assert read_samples(recipe_of(data), ids) == expected
    assert batch_of(reader, ids).tolist() == expected
    assert reader.direct is None or reader.direct(ids).tolist() == expected


def test_a_mix_of_files_reads_directly_what_the_interpreter_reads(tmp_path):
    for name, count in ("a", 3), ("b", 5):
        sr.Dataset([{"n": i, "s": name} for i in range(count)]).save(tmp_path / name)
    sources = {"a": sr.read(tmp_path / "a"), "b": sr.read(tmp_path / "b").select([4, 1])}
    reader = Reader(Recipe(blend_of(sr.Mix(sources, weights={"a": 1, "b": 1}))), None)
    codes = np.array([3, 0, 8, 1])
    expected = {"n": [1, 0, 1, 4], "s": ["b", "a", "a", "b"]}
    assert plain(reader.direct(codes)) == plain(batch_of(reader, codes)) == expected


def test_a_sample_is_located_through_every_kind_of_node():
    data = sr.concat([range(3), NUMBERS.select([7, 4]).map_batches(abs).map(abs)])
    [(source, rows, ids)] = locate(recipe_of(data).node, np.array([4, 3]))
    assert [source] == recipe_of(NUMBERS).node.sources()
    assert (rows.tolist(), ids.tolist()) == ([0, 1], [4, 7])


def test_indexing_lets_a_transforms_error_pass_unchanged():
    with pytest.raises(ZeroDivisionError):
        sr.Dataset([0]).map(lambda x: 1 / x).map_batches(abs)[0]


class Labelled(sr.Dataset):
    def __init__(self, source, label):
        super().__init__(source)
        self.label = label


def test_a_subclass_pickles_and_loads_like_any_data_set():
    data = pickle.loads(pickle.dumps(Labelled(NUMBERS.map_batches(np.negative), "mine")))
    assert (data.label, data[1]) == ("mine", -11)
    assert sr.Loader(data.select([1, 0]), global_batch_size=2).step(0).batch.tolist() == [-11, -10]


class FirstFourDoubled(sr.Dataset):
    def __len__(self):
        return 4

    def map(self, fn):
        return super().map(lambda sample: fn(2 * sample))


def test_operations_respect_a_subclasss_length_and_map(tmp_path):
    data = FirstFourDoubled(range(10))
    assert list(data.filter(lambda x: x > 2)) == [2, 3]
    assert list(data.split({"all": 1})["all"]) == [0, 1, 2, 3]
    data.save(tmp_path / "saved")
    assert [row["value"] for row in sr.read(tmp_path / "saved")] == [0, 1, 2, 3]
