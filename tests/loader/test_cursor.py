"""The rules by which a position moves, in the loader's own loops and for adapters."""

import copy

import pytest

import samerun as sr
from samerun._loader.loader import core_of

SKIPS = [(), range(1, 2), range(2, 4), range(4), range(3, 6)]


def make(skip_steps=(), data=range(8)):
    return sr.Loader(data, global_batch_size=2, skip_steps=skip_steps)


def position(loader):
    cursor = core_of(loader).cursor
    return cursor.committed, cursor.delivered


def test_a_loop_over_batches_commits_only_with_the_last_one():
    loader = make()
    assert [position(loader) for _ in loader] == [(0, 1), (0, 2), (0, 3), (4, 4)]


def test_a_loop_over_steps_commits_each():
    loader = make()
    assert [position(loader) for _ in loader.steps(until=3)] == [(1, 1), (2, 2), (3, 3)]


def test_reading_ahead_does_not_move():
    loader = make()
    assert [step.number for step in core_of(loader).read_ahead()] == [0, 1, 2, 3]
    assert position(loader) == (0, 0)


@pytest.mark.parametrize("skips", SKIPS)
@pytest.mark.parametrize(
    "data", [range(8), sr.Stream(lambda: iter(range(8)))], ids=["set", "stream"]
)
def test_delivering_each_step_of_a_pass_moves_as_a_loop_over_batches_does(skips, data):
    own, told = make(skips, data), make(skips, data)
    for _ in range(2):
        seen = []
        for step in core_of(told).cursor.epoch_pass_ahead(core_of(told).read_ahead()):
            core_of(told).cursor.deliver(step.number)
            seen.append(position(told))
        assert seen == [position(own) for _ in own]
        assert told.state_dict() == own.state_dict()


def test_consuming_an_epochs_last_step_also_passes_the_skipped_ones_after_it():
    loader, seen = make([range(1), range(3, 4)]), []
    for _ in range(3):
        core_of(loader).cursor.consume()
        seen.append(position(loader))
    assert seen == [(2, 2), (4, 4), (5, 5)]


@pytest.mark.parametrize(("until", "expected"), [(None, 4), (3, 3), (6, 0)])
def test_only_steps_that_are_all_skipped_are_passed(until, expected):
    loader = make(range(5))
    assert not list(core_of(loader).cursor.step_pass_ahead(iter(()), until))
    assert position(loader) == (expected, expected)


def test_a_jump_is_noticed_and_a_commit_is_not():
    cursor = core_of(make()).cursor
    jumps = cursor.jumps
    cursor.consume()
    cursor.check_unmoved(jumps)
    cursor.jump(1)
    with pytest.raises(RuntimeError, match="moved the loader in the middle of a loop"):
        cursor.check_unmoved(jumps)


def test_a_shallow_copy_of_a_loader_has_its_own_position():
    loader = make()
    other = copy.copy(loader)
    other.set_epoch(2)
    assert (loader.epoch, other.epoch) == (0, 2)


def test_a_shallow_copy_of_a_subclass_shares_its_attributes_and_slots():
    class Tagged(sr.Loader):
        __slots__ = ("tags",)

    loader = Tagged(range(8), global_batch_size=4)
    loader.tags, loader.notes = ["a"], ["b"]
    other = copy.copy(loader)
    assert (other.tags is loader.tags, other.notes is loader.notes) == (True, True)
    assert [batch.tolist() for batch in other] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (loader.epoch, other.epoch) == (0, 1)
