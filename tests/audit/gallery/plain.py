"""Lists, generators and samerun's own loader."""

import itertools
import random

import numpy as np
import samerun as sr

from case import *


def cut(rows, size=B):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class Shuffled:
    def __init__(self, collate, rows=range(N)):
        self.collate, self.rows = collate, list(rows)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rows = random.Random(self.epoch).sample(self.rows, len(self.rows))
        return map(self.collate, cut(rows[RANK::RANKS]))


def padded(ids, left=False):
    width = max(i % 7 for i in ids) + 1
    rows = [[i + 1] * (i % 7 + 1) + [0] * (width - i % 7 - 1) for i in ids]
    tokens = np.array(rows)[:, :: -1 if left else 1]
    return {"tokens": tokens, "mask": (tokens > 0).astype(int)}


@finds(DUPLICATE, says="between rank 0 and rank 1 (48)")
def unsharded(workers):
    return cut(list(range(N)))


@finds(says="only once")
def generator(workers):
    yield from cut(np.arange(N)[RANK::RANKS])


@finds()
def single_samples(workers):
    return [{"id": i, "x": np.full(3, i)} for i in range(N)[RANK::RANKS]]


@finds()
def repeats_in_the_data(workers):
    return Shuffled(list, [f"text {i % 5}" for i in range(N)])


@finds()
def rows_of_tuples(workers):
    return Shuffled(lambda ids: [(i, i % 3) for i in ids])


@finds(says="set_epoch")
def rows_of_arrays(workers):
    return Shuffled(lambda ids: [np.arange(i, i + 5) for i in ids])


@finds()
def columns_beside_a_total(workers):
    return Shuffled(lambda ids: {"x": np.array(ids), "y": np.array(ids) % 2, "total": sum(ids)})


@finds()
def zipped_as_for_detection(workers):
    def sample(i):
        return np.full((3, 2 + i % 3), i), {"boxes": np.ones((i % 3, 4)), "id": i}

    return Shuffled(lambda ids: tuple(zip(*map(sample, ids), strict=True)))


@finds()
def time_major(workers):
    return Shuffled(lambda ids: np.stack([np.arange(5) + 10 * i for i in ids], axis=1))


@finds(says="cut short")
def time_major_and_endless(workers):
    for step in itertools.count():
        yield np.arange(5)[:, None] + 10 * np.arange(step * G + RANK, (step + 1) * G, RANKS)


@finds(says="only once")
def spent_after_one_epoch(workers):
    class Spent:
        batches = iter(cut(range(N)[RANK::RANKS]))

        def __len__(self):
            return N // G

        def __iter__(self):
            return self.batches

    return Spent()


@finds()
def padded_right(workers):
    return Shuffled(padded)


@finds(DUPLICATE)
def padded_left_and_unsharded(workers):
    return [padded(ids, left=True) for ids in cut(range(N), 3 * RANKS)]


@finds(MISSING, says="24 of the 48")
def sharded_twice(workers):
    return cut(list(range(N))[RANK::RANKS][RANK::RANKS])


@finds(UNEVEN, TOPOLOGY, says="rank 0 takes 2 and rank 1 takes 13")
def unequal_files(workers):
    files = [range(1), range(1, 51), range(51, 58)]
    return cut([row for file in files[RANK::RANKS] for row in file], 4)


@finds(SAME_ORDER)
def shuffled_once(workers):
    return cut(random.Random(0).sample(range(N), N)[RANK::RANKS])


@finds()
def features_in_no_order(workers):
    return cut(np.random.default_rng(0).random((N, 3))[RANK::RANKS])


@finds(says="--key id")
def augmented_without_a_key(workers):
    loader = Shuffled(lambda ids: {"id": ids, "x": [draw(loader.epoch, i) for i in ids]})
    return loader


@finds(key="id")
def rare_flips(workers):
    loader = Shuffled(lambda ids: {"id": ids, "flip": [draw(loader.epoch, i) < 0.1 for i in ids]})
    return loader


@finds(IRREPRODUCIBLE, key="0", says="both launches have 0=")
def unseeded_draws(workers):
    return Shuffled(lambda ids: (np.array(ids), np.random.default_rng().random(len(ids))))


@finds(RANDOMNESS, key="id", says="different ranks")
def one_seed_for_all_ranks(workers):
    generator = np.random.default_rng(0)
    return Shuffled(lambda ids: {"id": ids, "x": generator.random(len(ids))})


@finds(DUPLICATE, says="cut short")
def endless_and_unsharded(workers):
    return itertools.cycle(cut(list(range(N))))


@finds(says="cut short")
def endless(workers):
    return itertools.cycle(cut(list(range(N))[RANK::RANKS]))


def augment(i):
    return {"id": i, "x": np.random.rand()}


@finds(key="id")
def ours_padded(workers):
    data = sr.Dataset(range(N + 1)).map(augment)
    options = {"micro_batch_size": 2, "last_batch": "pad", "workers": workers}
    return sr.Loader(data, global_batch_size=G, shuffle=True, **options)


@finds()
def ours_dropping(workers):
    return sr.Loader(range(N + 5), global_batch_size=G, shuffle=True, last_batch="drop")


@finds(says="`for batch in loader` would be refused")
def ours_with_an_empty_share(workers):
    return sr.Loader(range(5), global_batch_size=4)


@finds(says="cut short")
def ours_mixed(workers):
    mix = sr.Mix({"a": range(10), "b": range(100, 190)}, weights={"a": 1, "b": 1})
    return sr.Loader(mix, global_batch_size=G, shuffle=True)


@finds()
def ours_streamed(workers):
    return sr.Loader(sr.Stream(lambda: iter(range(N + 2))).map(augment), global_batch_size=G)
