import json
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr

from playing import play, seeded, values
from reading import reference_module


def noise(item):
    return np.array([item, np.random.rand(), sr.rng().random()])


@seeded(60)
@given(st.data(), st.integers(1, 30), st.integers(1, 9))
def test_a_stream_is_the_data_set_of_its_items(data, length, size):
    last_batch = data.draw(st.sampled_from(["keep", "pad", "drop"][: 2 + (length >= size)]))
    options = {"global_batch_size": size, "last_batch": last_batch, "seed": 5}
    stream = sr.Stream(lambda: iter(range(length))).map(noise)
    head, state = play(stream, data.draw(st.integers(0, 12)), ranks=3, **options)
    micro = data.draw(st.integers(1, size))
    tail, _ = play(stream, 12, ranks=2, micro_batch_size=micro, state=state, **options)
    assert head + tail == play(sr.Dataset(range(length)).map(noise), 12, **options)[0]


def test_a_rank_transforms_only_its_share_and_goes_on_without_rereading():
    read, transformed = [], []
    stream = sr.Stream(lambda: (read.append(i) or i for i in count()))
    stream = stream.map(lambda x: transformed.append(x) or x)
    loader = sr.Loader(stream, global_batch_size=4, world=sr.World(1, 2))
    list(loader.steps(1))
    next(loader.steps())
    assert loader.step(0).ids.tolist() == [2, 3]
    list(loader.steps(3))
    assert transformed == [2, 3, 6, 7, 2, 3, 10, 11]
    assert read == [*range(9), *range(5), *range(9, 13)]


def random_items():
    items = list(range(10 + random.randrange(8)))
    np.random.shuffle(items)
    for item in items:
        yield item + torch.rand(()).item()


def test_the_factorys_random_numbers_are_seeded_by_epoch_and_leave_the_callers_alone():
    sr.seed_all(1)
    whole, _ = play(sr.Stream(random_items), 15, global_batch_size=4)
    assert random.random() == random.Random(1).random()
    head, state = play(sr.Stream(random_items), 6, ranks=2, global_batch_size=4)
    assert (
        head + play(sr.Stream(random_items), 15, ranks=3, state=state, global_batch_size=4)[0]
        == whole
    )
    assert len(set(values(whole))) == len(whole)
    assert sr.Loader(sr.Stream(random_items), global_batch_size=4).step(14).batch.tolist() == [
        row.value for row in whole if row.step == 14
    ]


class ByWorker(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        numbers = range(10)[worker.id :: worker.num_workers] if worker else range(10)
        return (torch.tensor([number]) for number in numbers)


@pytest.mark.slow
def test_an_iterable_that_shards_by_worker_is_read_whole():
    loader = sr.Loader(sr.Stream(ByWorker()).map(lambda x: -x), global_batch_size=4, workers=2)
    for epoch in (1, 2):
        assert torch.cat(list(loader))[:, 0].tolist() == [-number for number in range(10)]
        assert loader.epoch == epoch


def test_the_last_batch_commits_the_epoch_and_set_epoch_picks_another():
    loader = sr.Loader(sr.Stream(random_items), global_batch_size=100)
    first, second = next(iter(loader)), next(iter(loader))
    assert (loader.epoch, first.tolist() != second.tolist()) == (2, True)
    loader.set_epoch(1)
    resumed = sr.Loader(sr.Stream(random_items), global_batch_size=100)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert next(iter(loader)).tolist() == next(iter(resumed)).tolist() == second.tolist()


@pytest.mark.parametrize("rank", range(3))
def test_all_ranks_refuse_a_last_batch_that_leaves_one_empty(rank):
    batches = iter(sr.Loader(sr.Stream(range(7)), global_batch_size=6, world=sr.World(rank, 3)))
    assert len(next(batches)) == 2
    with pytest.raises(ValueError, match=r"last batch has 1 rows.*last_batch='pad'"):
        next(batches)


def test_a_cached_stream_is_a_data_set_that_shuffles():
    data = sr.Stream(lambda: iter(range(700))).map(lambda x: 2 * x).cache()
    rows, _ = play(data, None, global_batch_size=64, shuffle=True)
    assert values(rows) != sorted(values(rows)) == list(range(0, 1400, 2))


def test_misuse_is_named():
    used_once = iter(range(3))

    def failing():
        yield from range(5)
        raise OSError("connection lost")

    def epochs(factory, state=None, **options):
        return play(sr.Stream(factory), 9, state=state, global_batch_size=4, **options)

    with pytest.raises(TypeError, match="uncalled"):
        sr.Stream(failing())
    with pytest.raises(ValueError, match=r"\.cache\(\)"):
        epochs(range(3), shuffle=True)
    with pytest.raises(TypeError, match="length is unknown"):
        len(sr.Loader(sr.Stream(range(3)), global_batch_size=4))
    with pytest.raises(ValueError, match=r"empty in epoch 1.*used up"):
        epochs(lambda: used_once)
    with pytest.raises(ValueError, match="leaves no step"):
        epochs(range(3), last_batch="drop")
    with pytest.raises(TypeError, match="returned 5, which is not iterable"):
        epochs(lambda: 5)
    with pytest.raises(sr.SampleError, match="item 5 of epoch 0: OSError: connection lost"):
        epochs(failing)
    with pytest.raises(sr.ResumeError, match="ends after 10 items"):
        epochs(range(10), state=play(sr.Stream(range(99)), 5, global_batch_size=4)[1])


@pytest.mark.engines
def test_a_tf_data_pipeline_and_a_hugging_face_stream_are_streams():
    tf, datasets = reference_module("tensorflow"), reference_module("datasets")
    pipeline = tf.data.Dataset.range(10).map(lambda x: {"x": x})
    table = datasets.Dataset.from_dict({"x": range(10)}).to_iterable_dataset(num_shards=2)
    for stream in (sr.Stream(pipeline), sr.Stream(lambda: table)):
        rows, _ = play(stream, None, ranks=3, global_batch_size=4)
        assert values(rows) == [{"x": x} for x in range(10)]
    split = reference_module("datasets.distributed").split_dataset_by_node(table, 0, 2)
    with pytest.raises(ValueError, match="sharded twice"):
        list(islice(sr.Loader(sr.Stream(split), global_batch_size=4), 1))


def test_a_generator_may_fill_one_buffer_again_for_each_item():
    def refilling():
        item = {"x": np.zeros((), int)}
        for item["x"][...] in range(6):
            yield item

    stream = sr.Stream(refilling)
    batches = [batch["x"].tolist() for batch in sr.Loader(stream, global_batch_size=4)]
    assert batches == [[0, 1, 2, 3], [4, 5]]
    assert [item["x"] for item in stream.cache()] == list(range(6))


def test_a_generator_that_was_peeked_at_is_refused_and_does_not_lose_items():
    generator = (number for number in range(20))
    loader = sr.Loader(sr.Stream(lambda: generator), global_batch_size=4)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"read before.*Make a new one"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_steps_before_a_streams_failure_are_delivered(workers):
    def failing():
        yield from range(17)
        raise ConnectionError

    loader, numbers = sr.Loader(sr.Stream(failing), global_batch_size=4, workers=workers), []
    with pytest.raises(sr.SampleError, match="failed at item 17"):
        numbers.extend(step.number for step in loader.steps())
    assert numbers == [0, 1, 2, 3]
