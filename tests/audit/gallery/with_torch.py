import itertools

import numpy as np
import torch
from torch.utils import data

from case import *


class Samples(data.Dataset):
    def __init__(self, make=lambda self, i: (i, i % 3), count=N):
        self.make, self.count, self.rng = make, count, np.random.default_rng(RANK)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.make(self, i)


class Numbers(data.IterableDataset):
    def __init__(self, by_worker):
        self.by_worker = by_worker

    def __iter__(self):
        info = data.get_worker_info() if self.by_worker else None
        mine = range(N)[RANK::RANKS]
        batches = [mine[start : start + B] for start in range(0, len(mine), B)]
        return itertools.chain(*(batches[info.id :: info.num_workers] if info else batches))


def sampled(dataset, workers, size=B, **options):
    sampler = data.DistributedSampler(dataset)
    return data.DataLoader(dataset, size, sampler=sampler, num_workers=workers, **options)


@finds(IRREPRODUCIBLE, DUPLICATE)
def no_sampler(workers):
    return data.DataLoader(Samples(), B, shuffle=True, num_workers=workers)


@finds(says="loader.sampler")
def distributed_sampler(workers):
    return sampled(Samples(), workers)


@finds(says="8 to a step instead of 4")
def batch_size_for_each_rank(workers):
    return sampled(Samples(lambda _, i: {"text": f"row {i}", "list": [i, 1, 2]}), workers, 4)


@finds()
def dropping_the_last_batch(workers):
    return sampled(Samples(count=N + 4), workers, drop_last=True)


@finds(DUPLICATE, says="padded")
def sampler_pads(workers):
    return sampled(Samples(count=N + 1), workers)


@finds(DUPLICATE, says="between rank 0 worker 0 and rank 0 worker 1")
def iterable_in_every_worker(workers):
    return data.DataLoader(Numbers(by_worker=False), B, num_workers=workers)


@finds()
def iterable_split_by_worker(workers):
    return data.DataLoader(Numbers(by_worker=True), B, num_workers=workers)


@finds(SAME_ORDER)
def sampler_out_of_reach(workers):
    dataset = Samples(lambda _, i: draw(i))
    order = list(data.DistributedSampler(dataset))
    return data.DataLoader(dataset, B, sampler=order, num_workers=workers)


@finds(SAME_ORDER)
def subset_shuffled_once(workers):
    dataset = data.Subset(Samples(), np.random.default_rng(0).permutation(N).tolist())
    return data.DataLoader(dataset, B, sampler=data.DistributedSampler(dataset, shuffle=False))


@finds(RANDOMNESS, says="different workers")
def generator_copied_to_workers(workers):
    return sampled(Samples(lambda self, i: (i, self.rng.random())), workers)


@finds(RANDOMNESS, key="0", says="different ranks:")
def noise_with_one_seed_on_all_ranks(workers):
    torch.manual_seed(0)
    return sampled(Samples(lambda _, i: (i, i + torch.randn(3))), workers)


@finds(RANDOMNESS, says="`generator`")
def generator_in_a_closure(workers):
    generator = np.random.RandomState(0)
    return sampled(Samples(lambda _, i: generator.randint(0, 1000, 3), 16), workers)


@finds(RANDOMNESS, key="id", says="`generator`")
def generator_in_collate(workers):
    generator = np.random.default_rng(0)

    def collate(ids):
        return {"id": np.array(ids), "x": ids + generator.random(len(ids))}

    return sampled(range(N), workers, collate_fn=collate)


@finds(TOPOLOGY, key="0")
def noise_seeded_by_rank(workers):
    torch.manual_seed(RANK)
    return sampled(Samples(lambda _, i: (i, i + torch.randn(3))), workers)


@finds(key="0")
def noise_seeded_by_sample(workers):
    return sampled(Samples(lambda self, i: (i, i + draw(self.epoch, i))), workers)
