import numpy as np

from samerun._order.seeds import SampleSeeds, seed_at, seed_pattern


def test_no_two_samples_of_an_epoch_share_a_seed():
    # Hashed 32-bit seeds would collide about ten times here.
    for stream in SampleSeeds("sample", 7, 0, 0).narrow(np.arange(300_000)):
        assert len(set(stream)) == 300_000


def test_each_generator_gets_another_seed():
    streams = SampleSeeds("sample", 7, 0, 0).narrow(np.arange(1000))
    assert {len(set(seeds)) for seeds in zip(*streams, strict=True)} == {3}


def test_ids_that_differ_only_above_32_bits_get_other_seeds():
    seeds, ids = SampleSeeds("sample", 7, 0, 0), 5 + (np.arange(1000) << 32)
    assert [len(set(stream)) for stream in seeds.narrow(ids)] == [1000] * 3
    assert len({seeds.wide(i) for i in ids.tolist()}) == 1000


def test_steps_and_micro_batches_get_unrelated_32_bit_seeds():
    patterns = [seed_pattern(*key, micro) for key in np.ndindex(4, 4) for micro in (None, 0, 1, 2)]
    seeds = [seed_at(pattern, index) for pattern in patterns for index in range(12)]
    assert len(set(seeds)) == len(seeds)
    assert {seed >> 32 for seed in seeds} == {0}
