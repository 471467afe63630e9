import copy
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import samerun as sr

DRAWS = {
    "random": lambda: random.random(),
    "random.gauss": lambda: random.gauss(0, 1),
    "numpy.random": lambda: np.random.rand(),
    "numpy.random.randn": lambda: np.random.randn(),
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
    "torch.randn": lambda: torch.randn((), dtype=torch.float64).item(),
    "samerun.rng": lambda: sr.rng().random(),
}
every_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def draw_all(_=None):
    return np.array([draw() for draw in DRAWS.values()])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return draw_all()


def by_id(data, *, ranks=1, epoch=0, size=4, **options):
    """Return one epoch's samples in the order of their ids."""
    found = {}
    for rank in range(ranks):
        loader = sr.Loader(data, global_batch_size=size, world=sr.World(rank, ranks), **options)
        loader.set_epoch(epoch)
        for step in loader.steps():
            for micro in step.micro_batches:
                found.update(zip(micro.ids.tolist(), micro.batch.tolist(), strict=True))
    return [found[i] for i in range(len(data))]


def fail_to_read(data):
    with pytest.raises(sr.SampleError):
        by_id(data)


@pytest.fixture
def frequent_thread_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def global_draws():
    return [draw() for name, draw in DRAWS.items() if name != "samerun.rng" for _ in range(3)]


@every_draw
def test_draws_depend_on_the_seed_the_epoch_and_the_sample_alone(draw):
    data = sr.Dataset(range(12)).map(lambda _: draw())
    expected = by_id(data)
    assert by_id(data, ranks=3, size=5, shuffle=True, last_batch="pad") == expected
    assert by_id(data, ranks=2, size=7, micro_batch_size=2) == expected
    assert list(data) == expected
    assert len({*expected, *by_id(data, epoch=1), *by_id(data, seed=1)}) == 36


def test_the_generators_do_not_echo_each_other():
    data = sr.Dataset(range(50)).map(
        lambda _: np.array(
            [random.getrandbits(31), np.random.randint(2**31), torch.randint(2**31, ()).item()]
        )
    )
    assert len(set(np.ravel(by_id(data)))) == 150


@every_draw
def test_a_rare_draw_is_seeded_like_a_constant_one(draw):
    always = by_id(sr.Dataset(range(12)).map(lambda _: draw()))
    rare = sr.Dataset(range(12)).map(lambda i: draw() if i in (6, 11) else 0.0)
    assert by_id(rare) == [value if i in (6, 11) else 0.0 for i, value in enumerate(always)]


def test_replaying_a_generator_for_an_image_and_its_mask_works():
    def both(_):
        state, image = torch.get_rng_state(), torch.rand(())
        torch.set_rng_state(state)
        return torch.stack([image, torch.rand(())])

    data = sr.Dataset(range(12))
    assert by_id(data.map(both), ranks=2) == by_id(data.map(lambda _: torch.rand(()).repeat(2)))


def test_a_failure_that_came_from_an_unseeded_draw_is_not_reported():
    seeded = by_id(sr.Dataset(range(4)).map(lambda _: random.random()))
    data = sr.Dataset(range(4)).map(lambda i: seeded.index(random.random()) if i == 2 else i)
    assert by_id(data) == [0, 1, 2, 3]


def test_a_transform_that_draws_from_the_start_or_never_runs_once_a_sample():
    for draw in (draw_all, int):
        calls = []
        by_id(sr.Dataset(range(12)).map(lambda i, c=calls, d=draw: c.append(i) or d()))
        assert calls == list(range(12))


def test_draws_do_not_depend_on_how_the_chain_is_spelled():
    source = sr.Dataset(range(12))
    expected = by_id(source.map(lambda _: draw_all() - draw_all()))
    assert 0 not in np.ravel(expected)
    assert by_id(source.map(draw_all).map(lambda x: x - draw_all())) == expected
    assert by_id(sr.Dataset(Noisy()).map(lambda x: x - draw_all())) == expected


def test_a_sample_that_is_in_the_data_twice_gets_two_draws():
    data = sr.Dataset(range(2)).map(draw_all)
    expected = by_id(sr.Dataset(range(4)).map(draw_all))
    assert by_id(sr.concat([data, data])) == by_id(data.select([1, 1, 0, 0])) == expected


def test_getitems_that_draws_is_read_sample_by_sample():
    assert by_id(Subset(Noisy(), range(12)), ranks=3, shuffle=True) == by_id(Noisy())


def test_a_data_set_read_inside_another_follows_the_epoch():
    inner = sr.Dataset(range(12)).map(draw_all)
    assert by_id(Subset(inner, range(12)), epoch=3) == by_id(inner, epoch=3)


@pytest.mark.parametrize(
    "read",
    [
        lambda data: by_id(data),
        lambda data: data[3],
        lambda data: by_id(data.map_batches(lambda b: b + draw_all()), micro_batch_size=2),
        lambda data: by_id(Subset(data, range(12))),
        lambda data: fail_to_read(data.map(lambda x: x.missing)),
        lambda data: fail_to_read(data.map_batches(draw_all)),
    ],
)
def test_the_generators_of_the_caller_stay_as_they_were(read):
    # An odd number of normal draws leaves a spare one waiting in each generator.
    sr.seed_all(5)
    expected = [global_draws() for _ in range(3)]
    sr.seed_all(5)
    for draws in expected:
        assert global_draws() == draws
        read(sr.Dataset(Noisy()))


def test_draws_between_batches_and_draws_in_them_do_not_meet():
    sr.seed_all(5)
    expected = [global_draws() for _ in range(3)]
    sr.seed_all(5)
    both = [(batch.tolist(), global_draws()) for batch in sr.Loader(Noisy(), global_batch_size=4)]
    assert [row for batch, _ in both for row in batch] == by_id(Noisy())
    assert [draws for _, draws in both] == expected


def test_loaders_in_several_threads_do_not_share_draws(frequent_thread_switches):
    data = sr.Dataset(range(200)).map(draw_all)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(by_id, [data] * 4))
    assert found == [by_id(data)] * 4


def test_a_transform_sees_one_torch_thread_as_in_a_worker():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert by_id(sr.Dataset(range(2)).map(lambda _: torch.get_num_threads())) == [1, 1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_loader_goes_on_with_the_same_draws(clone):
    loader = sr.Loader(sr.Dataset(range(12)).map(draw_all), global_batch_size=4, shuffle=True)
    next(loader.steps())
    assert [batch.tolist() for batch in clone(loader)] == [batch.tolist() for batch in loader]


@every_draw
def test_batch_functions_draw_by_micro_batch(draw):
    def noise(rows):
        return np.full(len(rows), draw())

    data = sr.Dataset(range(12))
    expected = by_id(data.map_batches(noise), micro_batch_size=2)
    assert by_id(data.map_batches(noise), micro_batch_size=2, ranks=3) == expected
    assert by_id(data, collate=noise, micro_batch_size=2, ranks=2) == expected
    loader = sr.Loader(data.map_batches(noise), global_batch_size=4, micro_batch_size=2)
    assert np.concatenate(list(loader)).tolist() == expected
    assert len({*expected, *by_id(data.map_batches(noise), micro_batch_size=2, epoch=1)}) == 12


def test_the_stages_of_a_chain_do_not_repeat_each_others_draws():
    def per_sample(row):
        return np.append(row, draw_all())

    def per_batch(rows):
        return np.hstack([rows, [draw_all() for _ in rows]])

    data = sr.Dataset(np.zeros((4, 0))).map(per_sample).map_batches(per_batch)
    rows = by_id(data.map(per_sample).map_batches(per_batch), micro_batch_size=2)
    assert len(set(np.ravel(rows))) == 4 * 4 * len(DRAWS)


def test_the_draws_of_a_batch_function_are_not_those_of_the_model():
    data = sr.Dataset(range(2)).map_batches(lambda _: torch.rand(2))
    [micro] = sr.Loader(data, global_batch_size=2, micro_batch_size=2).step(0).micro_batches
    sr.seed_all(micro.seed)
    assert micro.batch.tolist() != torch.rand(2).tolist()


@pytest.mark.parametrize("name", ["random", "numpy.random", "torch", "samerun.rng"])
def test_a_batch_function_may_not_draw_without_micro_batches(name):
    def noise(rows):
        return np.add(rows, DRAWS[name]())

    message = rf"drew from {name}\W.*micro_batch_size="
    with pytest.raises(sr.SampleError, match=message):
        by_id(sr.Dataset(range(4)).map_batches(noise))
    with pytest.raises(sr.SampleError, match=message):
        by_id(range(4), collate=noise)


def test_a_pytorch_data_set_and_its_collate_fn_move_over_unchanged():
    class Sentences(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            noise = random.random() + np.random.rand() + torch.rand(1)
            return torch.arange(index + 1), index % 3, noise

    def collate_fn(samples):
        words, labels, noise = zip(*samples, strict=True)
        padded = torch.nn.utils.rnn.pad_sequence(words, batch_first=True)
        return {"words": padded, "labels": torch.tensor(labels), "noise": torch.cat(noise)}

    def column(batches, name):
        return [batch[name].tolist() for batch in batches]

    theirs = list(DataLoader(Sentences(), batch_size=4, collate_fn=collate_fn))
    loader = sr.Loader(Sentences(), global_batch_size=4, collate=collate_fn)
    first, second = list(loader), list(loader)
    again = list(sr.Loader(Sentences(), global_batch_size=4, collate=collate_fn))
    assert column(first, "words") == column(theirs, "words")
    assert column(first, "labels") == column(theirs, "labels")
    assert column(again, "noise") == column(first, "noise") != column(second, "noise")


def test_rng_outside_a_transform_says_what_to_use():
    by_id(Noisy())
    with pytest.raises(RuntimeError, match=r"outside a transform.*default_rng"):
        sr.rng()


@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1, 2**32, 2**64 - 1])
def test_seed_all_equals_seeding_each_library(seed):
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, seed // 2**32])
    torch.manual_seed(seed)
    expected = global_draws()
    sr.seed_all(seed)
    assert (global_draws(), torch.initial_seed()) == (expected, seed)


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (1.5, TypeError), (None, TypeError)]
)
def test_seed_all_names_a_bad_seed(seed, error):
    with pytest.raises(error, match=rf"seed={seed} .*Pass a whole number"):
        sr.seed_all(seed)
