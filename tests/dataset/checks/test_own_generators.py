"""A generator that samerun cannot seed gets a warning, and one that is used soundly gets none."""

import functools
import random
import warnings

import numpy as np
import pytest
import torch

import samerun as sr

SHARED = np.random.default_rng(0)


class Noise:
    def __init__(self, generator, draw=lambda generator: generator.random()):
        self.rng, self.draw = generator, draw

    def __call__(self, sample):
        return self.draw(self.rng)


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, sample):
        return self.rng.random()


class Lazy:
    rng = None

    def __call__(self, sample):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, sample):
        return functools.reduce(lambda value, step: step(value), self.steps, sample)


def closed_over():
    dice = random.Random(0)
    return lambda sample: dice.random()


def memoised():
    @functools.cache
    def dice():
        return random.Random(0)

    return lambda sample: dice().random()


def from_a_global(sample):
    return SHARED.random()


def torch_draw(generator):
    return torch.rand((), generator=generator).item()


OWNERS = {
    r"Noise\.rng \(a numpy\.random\.Generator": lambda: Noise(np.random.default_rng()),
    r"Noise\.rng \(a numpy\.random\.RandomState": lambda: Noise(np.random.RandomState(0)),
    r"Noise\.rng \(a random\.Random": lambda: Compose(abs, Noise(random.Random(0))),
    r"Noise\.rng \(a torch\.Generator": lambda: Noise(torch.Generator(), torch_draw),
    r"Slotted\.rng": Slotted,
    r"Lazy\.rng": Lazy,
    r"dice in <lambda>": closed_over,
    r"dice in": memoised,
    r"SHARED in from_a_global": lambda: from_a_global,
    r"\(a random\.Random": lambda: functools.partial(random.Random(0).uniform, 0),
    r"makes with no seed": lambda: lambda _: np.random.default_rng().random(),
}


def epoch(data, **options):
    loader = sr.Loader(data, global_batch_size=4, **options)
    try:
        return [value for batch in loader for value in batch.tolist()]
    finally:
        loader.close()


@pytest.mark.parametrize("name", OWNERS)
def test_a_loader_names_the_generator_and_the_fix_once(name):
    with pytest.warns(UserWarning, match=rf"{name}.*samerun\.rng\(\)") as caught:
        epoch(sr.Dataset(range(1, 13)).map(OWNERS[name]()))
    assert len(caught) == 1


def test_what_workers_find_is_said_once_in_the_training_process():
    rng = np.random.default_rng()
    with pytest.warns(UserWarning, match="rng in <lambda>") as caught:
        epoch(sr.Dataset(range(16)).map(lambda _: rng.random()), workers=2)
    assert len(caught) == 1


def test_the_check_leaves_the_random_numbers_as_they_were():
    with pytest.warns(UserWarning, match="Noise.rng"):
        values = epoch(sr.Dataset(range(12)).map(Noise(np.random.default_rng(5))))
    assert values == np.random.default_rng(5).random(12).tolist()


def test_a_data_set_that_draws_only_late_is_found():
    class Rows:
        rng = random.Random(0)

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return self.rng.random() if index > 600 else 0.0

    with pytest.warns(UserWarning, match="Rows.rng"):
        epoch(Rows())


def test_a_coin_that_is_tossed_for_a_single_row_is_found():
    with pytest.warns(UserWarning, match="Noise.rng"):
        epoch(sr.Dataset([0]).map(Noise(random.Random(0), lambda rng: rng.random() < 0.2)))


def test_a_batch_function_is_watched_too():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="rng in <lambda>"):
        epoch(range(8), collate=lambda rows: rng.permutation(rows))


SCANS = {
    "cache": lambda data, _: data.cache(),
    "cache in workers": lambda data, _: data.cache(workers=1),
    "filter": lambda data, _: data.filter(lambda row: row["ids"][0] > 4),
    "pack": lambda data, _: data.pack(length=4),
    "split": lambda data, _: data.map(lambda r: {"k": r["ids"][0]}).split({"a": 1.0}, key="k"),
    "save": lambda data, folder: data.save(folder / "saved"),
}


@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_warns(scan, tmp_path):
    rng = random.Random(0)
    data = sr.Dataset(range(6)).map(lambda _: {"ids": [rng.randrange(9)]})
    with pytest.warns(UserWarning, match="rng in <lambda>") as caught:
        SCANS[scan](data, tmp_path)
    assert len(caught) == 1


def test_a_stream_that_shuffles_with_its_own_generator_warns():
    rng = np.random.default_rng()
    with pytest.warns(UserWarning, match="other items.*draws from rng in <lambda>"):
        epoch(sr.Stream(lambda: rng.permutation(8)))


def forked_draw(sample, seed=None):
    with torch.random.fork_rng():
        if seed is not None:
            torch.manual_seed(seed)
        return torch.randint(1000, ()).item()


def replayed_draw(sample):
    state = torch.get_rng_state()
    first = torch.rand(())
    torch.set_rng_state(state)
    return (first + torch.rand(())).item()


UNMOVING = {
    "fork_rng": forked_draw,
    "initial_seed": lambda i: int(np.random.default_rng(torch.initial_seed() + i).integers(1000)),
}


@pytest.mark.parametrize("name", UNMOVING)
@pytest.mark.parametrize("read", [epoch, sr.Dataset.cache], ids=["loader", "cache"])
def test_code_that_leaves_torchs_generator_unmoved_is_warned_of(name, read):
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match=r"without moving it.*samerun\.rng\(\)") as caught:
        read(sr.Dataset(range(12)).map(UNMOVING[name]))
    assert len(caught) == 1
    assert torch.equal(torch.get_rng_state(), before)


def test_a_generator_of_its_own_is_named_even_beside_fork_rng():
    noise = Noise(random.Random(0))
    with pytest.warns(UserWarning, match="Noise.rng"):
        epoch(sr.Dataset(range(12)).map(lambda i: forked_draw(i, seed=i) + noise(i)))


def test_a_seeded_fork_is_cached_with_no_warning():
    data = sr.Dataset(range(12)).map(lambda i: forked_draw(i, seed=i))
    with warnings.catch_warnings(action="error"):
        assert list(data.cache()) == [forked_draw(i, seed=i) for i in range(12)]


def reseeded(generator):
    generator.seed(int(sr.rng().integers(2**32)))
    return generator.random()


class Replaced:
    def __call__(self, sample):
        self.rng = np.random.default_rng(sr.rng().integers(2**32))
        return self.rng.random()


SOUND = {
    "unused": lambda: Noise(np.random.default_rng(), lambda _: 1.0),
    "seeded in place": lambda: Noise(random.Random(), reseeded),
    "torch, seeded in place": lambda: Noise(
        torch.Generator(),
        lambda generator: torch_draw(generator.manual_seed(random.getrandbits(9))),
    ),
    "deciding nothing": lambda: Noise(random.Random(), lambda generator: generator.random() < 1),
    "replaced": Replaced,
    "made from the sample": lambda: lambda sample: np.random.default_rng(sample).random(),
    "a seeded fork": lambda: lambda sample: forked_draw(sample, seed=sample),
    "replayed for a mask": lambda: replayed_draw,
    "the global one": lambda: Noise(np.random.random.__self__),
    "torch's global one": lambda: Noise(torch.default_generator, torch_draw),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_generator_that_is_used_soundly_gets_no_warning(name):
    data = sr.Dataset(range(80)).map(SOUND[name]())
    with warnings.catch_warnings(action="error"):
        assert epoch(data) == list(data)


def test_a_generator_that_only_the_training_loop_draws_from_gets_no_warning():
    noise = Noise(random.Random(0), lambda _: 1.0)
    loader = sr.Loader(sr.Dataset(range(12)).map(noise), global_batch_size=4)
    expected = random.Random(0)
    assert [noise.rng.random() for _ in loader] == [expected.random() for _ in range(3)]
