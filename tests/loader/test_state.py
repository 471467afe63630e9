import json

import numpy as np
import pytest

import samerun as sr

OPTIONS = {"global_batch_size": 4, "shuffle": True, "seed": 1}


def make(data=range(10), **options):
    return sr.Loader(data, **{**OPTIONS, **options})


def saved():
    loader = make()
    list(loader.steps(until=4))
    return loader.state_dict()


def refusal(loader, state):
    before = loader.state_dict()
    with pytest.raises(sr.ResumeError) as caught:
        loader.load_state_dict(state)
    assert loader.state_dict() == before
    return str(caught.value)


def test_a_state_is_json_even_if_the_options_were_numpy_integers():
    loader = make(global_batch_size=np.int32(4), seed=np.uint8(1))
    list(loader.steps(until=np.int64(4)))
    assert json.loads(json.dumps(loader.state_dict())) == saved()


def test_the_order_of_keys_and_keys_of_other_tools_do_not_matter():
    loader = make()
    loader.load_state_dict({"note": "mine", **dict(reversed(saved().items()))})
    assert loader.state_dict() == saved()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"data": range(11)}, ["had 10 samples and has 11"]),
        ({"data": sr.Dataset(range(10), fingerprint="v2")}, ["fingerprint was"]),
        ({"seed": 2}, ["seed was 1 and is 2"]),
        ({"shuffle": False}, ["shuffle was True and is False"]),
        ({"global_batch_size": 5}, ["global_batch_size was 4 and is 5"]),
        ({"last_batch": "pad", "seed": 0}, ["last_batch was 'keep' and is 'pad'", "seed was 1"]),
    ],
)
def test_other_data_or_order_options_are_refused_by_name(changes, expected):
    message = refusal(make(**changes), saved())
    assert [text for text in expected if text in message] == expected
    assert message.count(";") == len(expected) - 1
    assert "Restore what differs" in message


@pytest.mark.parametrize("key", saved())
def test_damage_to_any_value_is_refused(key):
    value = saved()[key]
    edited = {bool: False, int: 3, str: "x"}[type(value)]
    without = {name: kept for name, kept in saved().items() if name != key}
    for state in (without, {**without, key: None}, {**without, key: edited}):
        assert refusal(make(), state).endswith(("whole and unedited.", "Upgrade samerun."))


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (None, "None is not the state of a samerun Loader"),
        ({}, "{} is not the state of a samerun Loader"),
        ({"_num_yielded": 3}, "{'_num_yielded': 3} is not the state"),
        (json.dumps(saved()), "json.loads() it first"),
        ({**saved(), "step": "4"}, "'step' is '4'"),
        ({**saved(), "step": -1}, "step=-1"),
        ({"format": "samerun.loader", "version": 4}, "version 4, which is newer"),
        ({**saved(), "algorithm": "samerun-9"}, "the algorithm 'samerun-9'"),
    ],
)
def test_a_foreign_damaged_or_newer_state_is_named(state, expected):
    assert expected in refusal(make(), state)
