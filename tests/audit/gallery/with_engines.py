"""tf.data, Hugging Face datasets and WebDataset, which share their launches."""

import atexit
import os
import shutil
import tempfile

import datasets
import tensorflow as tf
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from torch.utils import data

from case import *

numbers = tf.data.Dataset.range(N)
table = datasets.Dataset.from_dict({"id": range(N), "text": [f"row {i}" for i in range(N)]})


@finds(DUPLICATE, says="dataset.shard")
def tf_unsharded(workers):
    return numbers.batch(B)


@finds()
def tf_sharded(workers):
    return numbers.shuffle(N, seed=1).shard(RANKS, RANK).batch(B)


@finds(DUPLICATE, MISSING, IRREPRODUCIBLE)
def tf_unseeded_shuffle_before_shard(workers):
    return numbers.shuffle(N).shard(RANKS, RANK).batch(B)


@finds(SAME_ORDER, says="reshuffle_each_iteration")
def tf_shuffled_once(workers):
    return numbers.shuffle(N, seed=1, reshuffle_each_iteration=False).shard(RANKS, RANK).batch(B)


@finds()
def tf_padded(workers):
    rows = numbers.map(lambda i: {"tokens": tf.fill([i % 5 + 1], i + 1), "text": tf.as_string(i)})
    return rows.shard(RANKS, RANK).padded_batch(B)


@finds(DUPLICATE, says="split_dataset_by_node")
def hf_unsharded(workers):
    return data.DataLoader(table.to_iterable_dataset(num_shards=4), B, num_workers=workers)


@finds(TOPOLOGY)
def hf_split_by_shard(workers):
    stream = split_dataset_by_node(table.to_iterable_dataset(num_shards=4), RANK, RANKS)
    return data.DataLoader(stream, B, num_workers=workers)


@finds(SAME_ORDER)
def hf_shuffled_once(workers):
    rows = table.shuffle(seed=0)
    return data.DataLoader(rows, B, sampler=data.DistributedSampler(rows, shuffle=False))


@finds()
def hf_sampled(workers):
    return data.DataLoader(table, B, sampler=data.DistributedSampler(table), num_workers=workers)


def tars(sizes, workers, **options):
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    paths = [os.path.join(folder, f"{number}.tar") for number in range(len(sizes))]
    for number, path in enumerate(paths):
        with wds.TarWriter(path) as writer:
            for row in range(sum(sizes[:number]), sum(sizes[: number + 1])):
                writer.write({"__key__": f"{row:04}", "cls": row % 3})
    samples = wds.WebDataset(paths, shardshuffle=False, **options).decode()
    return wds.WebLoader(samples.to_tuple("__key__", "cls"), batch_size=B, num_workers=workers)


@finds(DUPLICATE, says="split_by_node")
def wds_not_split_by_node(workers):
    return tars([12] * 4, workers, nodesplitter=None)


@finds(UNEVEN, TOPOLOGY)
def wds_unequal_shards(workers):
    return tars([4, 20, 4, 20], workers, nodesplitter=wds.split_by_node)


@finds()
def wds_a_shard_for_each_batch(workers):
    return tars([4] * 12, workers, nodesplitter=wds.split_by_node)
