"""Orders and states of blends, streams and changed data. Never regenerate the file."""

import json
import random

import numpy as np
import pytest

import samerun as sr

from harness import TESTS
from playing import play

GOLDEN = TESTS / "golden/changes-v2.json"


def with_random_numbers(item):
    return np.array([item, random.getrandbits(32)])


def mix(weights, length=70_000):
    sources = {"web": range(length), "code": range(9), "café": range(300)}
    return sr.Mix(
        {name: sr.Dataset(sources[name]).map(with_random_numbers) for name in weights},
        weights=weights,
    )


def stream():
    return sr.Stream(lambda: (random.getrandbits(32) for _ in range(21))).map(with_random_numbers)


# The data before and after step 5, the options, and `on_change`.
CASES = {
    "mix": (mix({"web": 5, "code": 2, "café": 0.7}),) * 2 + ({"shuffle": True}, "raise"),
    "mix in blocks": (mix({"web": 1, "café": 1}),) * 2 + ({"shuffle": "blocks"}, "raise"),
    "mix extended": (
        mix({"web": 1, "code": 1}, 50),
        mix({"web": 3, "café": 1}, 80),
        {"shuffle": True},
        "extend",
    ),
    "extended": (range(100), range(150), {"shuffle": True}, "extend"),
    "extended in blocks": (range(45), range(700), {"shuffle": "blocks"}, "extend"),
    "next epoch": (range(100), range(30), {"shuffle": True}, "next_epoch"),
    "stream": (stream(), stream(), {"skip_steps": range(1, 3)}, "raise"),
}


def outcome(name, state=None):
    before, after, options, on_change = CASES[name]
    options = {"global_batch_size": 8, "seed": 7, **options}
    if state is None:
        _, state = play(
            after, 6, state=play(before, 5, **options)[1], on_change=on_change, **options
        )
    rows, _ = play(after, 8, state=state, **options)
    return {"state": state, "next": [list(row) for row in rows]}


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_is_written_and_resumed_as_it_was(name):
    expected = json.loads(GOLDEN.read_text(encoding="utf-8"))[name]
    assert outcome(name) == outcome(name, expected["state"]) == expected
