"""Orders and states of weights, lengths, sizes and shuffled steps. Never regenerate the file."""

import json
import random

import numpy as np
import pytest

import samerun as sr

from harness import TESTS
from playing import play

GOLDEN = TESTS / "golden/sampling-v3.json"
SIZES = {0: 4, 3: 9, 6: 5}


def with_random_numbers(item):
    return np.array([item, random.getrandbits(32)])


def data(length):
    return sr.Dataset(range(length)).map(with_random_numbers)


def mix(**options):
    return sr.Mix({"web": data(300), "code": data(9)}, weights={"web": 5, "code": 2}, **options)


CASES = {
    "weights": (data(33), {"weights": np.arange(33) % 5 / 7}),
    "many weights": (data(2**23 + 1), {"weights": np.resize(np.uint8([1, 200]), 2**23 + 1)}),
    "lengths": (data(33), {"lengths": np.arange(33) % 5, "shuffle": True, "last_batch": "pad"}),
    "lengths of a mix": (mix(), {"lengths": {"web": np.arange(300) % 5, "code": [2.5] * 9}}),
    "within a step": (mix(shuffle_within_step=True), {"shuffle": True}),
    "sizes": (data(40), {"global_batch_size": SIZES, "shuffle": True, "last_batch": "drop"}),
    "sizes in blocks": (data(40), {"global_batch_size": SIZES, "shuffle": "blocks"}),
    "sizes of a mix": (mix(), {"global_batch_size": SIZES, "shuffle": True}),
    "sizes of a stream": (sr.Stream(lambda: range(40)), {"global_batch_size": SIZES}),
}


def outcome(name, state):
    """Return the state at step 5, or that which a given one loads as, and the next rows."""
    source, options = CASES[name]
    loader = sr.Loader(source, **{"global_batch_size": 6, "seed": 7, **options})
    if state is None:
        list(loader.steps(5))
    else:
        loader.load_state_dict(state)
    return {
        "state": loader.state_dict(),
        "next": [[step.epoch, step.seed, step.batch.tolist()] for step in loader.steps(8)],
    }


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_is_still_written_and_goes_on_with_the_same_rows(name):
    golden = json.loads(GOLDEN.read_text())[name]
    assert golden["state"]["version"] == 3
    assert outcome(name, None) == golden
    assert outcome(name, golden["state"]) == golden


def test_a_state_of_version_2_takes_a_schedule_that_agrees_with_it():
    state = json.loads((TESTS / "golden/changes-v2.json").read_text())["extended"]["state"]
    options = {"state": state, "seed": 7, "shuffle": True}
    rows, _ = play(range(150), 7, on_change="extend", global_batch_size={0: 8, 6: 3}, **options)
    assert rows == play(range(150), 7, global_batch_size=8, **options)[0][:3]
