import sys

import numpy as np
import pytest

import samerun as sr


def make(**options):
    """Four steps an epoch."""
    return sr.Loader(range(15), **{"global_batch_size": 4, "shuffle": True, "seed": 1, **options})


RUN = [step.batch.tolist() for step in make().steps(until=16)]


def take(batches, count=99):
    return [batch.tolist() for _, batch in zip(range(count), batches, strict=False)]


def numbers(steps):
    return [step.number for step in steps]


def resumed(loader):
    other = make()
    other.load_state_dict(loader.state_dict())
    return other


def test_each_pass_is_the_next_epoch():
    loader = make()
    assert [(loader.epoch, take(loader)) for _ in range(2)] == [(0, RUN[:4]), (1, RUN[4:8])]
    assert RUN[:4] != RUN[4:8]


def test_a_peek_changes_nothing():
    loader = make()
    iter(loader)
    assert take(loader, 1) == take(loader, 1) == RUN[:1]
    assert take(loader) == RUN[:4]


def test_a_shuffled_pass_left_early_starts_over_and_warns_once():
    loader = make()
    take(loader, 2)
    with pytest.warns(UserWarning, match=r"left after 2 steps.*loader.steps") as caught:
        assert take(loader, 3) == RUN[:3]
    assert caught[0].filename == __file__
    assert take(loader) == RUN[:4]


def test_an_unshuffled_pass_starts_over_quietly():
    loader = make(shuffle=False)
    assert take(loader, 3) == take(loader, 3)


def test_delivering_the_last_batch_commits_even_if_the_loop_breaks_there():
    loader = make()
    take(loader, 4)
    assert (loader.epoch, take(loader)) == (1, RUN[4:8])


def test_each_step_commits_and_a_plain_loop_goes_on_from_there():
    loader = make()
    assert [next(loader.steps()).number for _ in range(2)] == [0, 1]
    assert take(loader, 1) == RUN[2:3]
    assert take(loader) == RUN[2:4]


def test_steps_run_to_the_end_of_the_epoch_or_up_to_until():
    loader = make()
    assert numbers(loader.steps(until=0)) == []
    assert numbers(loader.steps()) == [0, 1, 2, 3]
    assert [(step.number, step.epoch) for step in loader.steps(9)][-2:] == [(7, 1), (8, 2)]
    assert numbers(loader.steps(until=3)) == []
    assert numbers(loader.steps()) == [9, 10, 11]


def test_an_iterator_starts_where_the_loader_is_when_it_is_first_used():
    loader = make()
    steps, batches = loader.steps(), iter(loader)
    loader.set_epoch(2)
    assert (numbers(steps), take(batches)) == ([8, 9, 10, 11], RUN[12:])


def test_any_step_can_be_read_without_moving():
    loader = make()
    state = loader.state_dict()
    assert [loader.step(k).batch.tolist() for k in (9, 0, 3)] == [RUN[9], RUN[0], RUN[3]]
    assert loader.state_dict() == state


def test_set_epoch_goes_to_the_start_of_another_epoch():
    loader = make()
    for epoch in (2, 0, 1, 1):
        loader.set_epoch(epoch)
        assert take(resumed(loader)) == take(loader) == RUN[4 * epoch : 4 * epoch + 4]


def test_set_epoch_with_the_current_epoch_does_not_undo_a_resume():
    loader = make()
    list(loader.steps(until=6))
    loader = resumed(loader)
    loader.set_epoch(1)
    assert take(loader) == RUN[6:8]


def test_a_state_saved_in_or_after_a_loop_gives_no_empty_or_skipped_epoch():
    loader, done = make(), 0
    for _ in range(2):
        for _ in loader:
            done += 1
            assert take(resumed(loader)) == RUN[done : done // 4 * 4 + 4]
        assert take(resumed(loader)) == RUN[done : done + 4]
    assert done == 8


def test_a_resumed_pass_left_early_starts_over_at_the_resumed_position():
    loader = make()
    take(loader, 2)
    loader = resumed(loader)
    assert (take(loader, 1), take(loader)) == (RUN[2:3], RUN[2:4])


@pytest.mark.parametrize("loop", [iter, sr.Loader.steps])
def test_moving_the_loader_under_a_loop_is_an_error(loop):
    loader = make()
    running = loop(loader)
    next(running)
    loader.set_epoch(2)
    with pytest.raises(RuntimeError, match=r"middle of a loop.*start another"):
        next(running)
    assert take(loader) == RUN[8:12]


def test_a_step_that_fails_is_not_committed():
    loader = sr.Loader(sr.Dataset([1, 1, 0]).map(lambda x: 1 / x), global_batch_size=1)
    with pytest.raises(sr.SampleError):
        list(loader.steps())
    assert loader.state_dict()["step"] == 2


def test_editing_a_step_does_not_change_later_ones():
    found = []
    for step in make().steps(until=8):
        found.append((step.batch.tolist(), step.slots.tolist(), step.mask.all()))
        step.ids[:] = step.slots[:] = step.mask[:] = step.batch[:] = 0
    assert found == [(batch, list(range(len(batch))), True) for batch in RUN[:8]]


def test_a_rank_without_rows_gets_empty_columns():
    samples = [{"x": np.float32([1, 2]), "y": (3, "a")}]
    step = sr.Loader(samples, global_batch_size=2, world=sr.World(0, 2)).step(0)
    x, (number, text) = step.batch["x"], step.batch["y"]
    assert (x.shape, x.dtype, number.shape, text) == ((0, 2), np.float32, (0,), [])
    assert (step.size, len(step.ids), step.micro_batches) == (1, 0, [])


def test_collate_never_sees_an_empty_list():
    seen = []
    loader = sr.Loader(range(3), global_batch_size=2, collate=seen.append, world=sr.World(0, 2))
    assert ([len(step.ids) for step in loader.steps()], seen) == ([1, 0], [[0]])


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (9, {"global_batch_size": 4}, r"last batch has 1 rows.*'pad' or last_batch='drop', or"),
        (2, {"global_batch_size": 4}, r"last batch has 2 rows.*last_batch='pad', or use"),
        (8, {"global_batch_size": 2}, r"global batch has 2 rows.*Raise global_batch_size"),
        (8, {"global_batch_size": 4, "micro_batch_size": 2}, r"lower micro_batch_size"),
    ],
)
def test_a_plain_loop_names_the_ways_out_of_an_empty_share(n, options, message):
    with pytest.raises(ValueError, match=message):
        iter(sr.Loader(range(n), world=sr.World(2, 3), **options))


def test_the_world_is_detected_by_default(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert take(make(), 1) == [RUN[0][2:]]


@pytest.mark.parametrize(
    ("option", "value", "error", "way_out"),
    [
        ("global_batch_size", 0, ValueError, "1 or more"),
        ("global_batch_size", 2**63, ValueError, r"below 2\*\*63"),
        ("global_batch_size", 4.0, TypeError, "whole number"),
        ("global_batch_size", True, TypeError, "whole number"),
        ("global_batch_size", None, TypeError, "whole number"),
        ("micro_batch_size", 0, ValueError, "1 or more"),
        ("micro_batch_size", "2", TypeError, "whole number"),
        ("micro_batch_size", 5, ValueError, "global_batch_size=4.*lower it"),
        ("shuffle", "yes", ValueError, "True or False"),
        ("shuffle", 1, ValueError, "True or False"),
        ("seed", -1, ValueError, "0 or more"),
        ("seed", 2**64, ValueError, r"below 2\*\*64"),
        ("seed", None, TypeError, "whole number"),
        ("last_batch", True, ValueError, "'keep' or 'pad' or 'drop'"),
        ("workers", -1, ValueError, "0 or more"),
        ("workers", "auto", TypeError, "whole number"),
        ("output", "pt", ValueError, "'numpy' or 'torch'"),
        ("on_error", "ignore", ValueError, "'raise'"),
        ("world", 2, TypeError, r"World\(rank=, world_size=\)"),
    ],
)
def test_a_wrong_option_is_named_with_a_way_out(option, value, error, way_out):
    with pytest.raises(error, match=rf"{option}={value!r} .*{way_out}"):
        make(**{option: value})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sr.Loader([], global_batch_size=1), ValueError, r"empty.*at least one"),
        (lambda: make(global_batch_size=16, last_batch="drop"), ValueError, r"15 .*=16.*'keep'"),
        (lambda: make(collate="pad"), TypeError, r"collate must be a function, not 'pad'"),
        (lambda: make().steps(until=-1), ValueError, r"until=-1 .*0 or more"),
        (lambda: make().steps(until=1e4), TypeError, r"until=10000.0 .*whole number"),
        (lambda: make().step(-1), ValueError, r"number=-1 .*0 or more"),
        (lambda: make().set_epoch(0.5), TypeError, r"epoch=0.5 .*whole number"),
        (lambda: make().load_state_dict({}, on_change="x"), ValueError, r"on_change='x'.*'raise'"),
    ],
)
def test_a_wrong_call_is_named_with_a_way_out(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_torch_output_without_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"output='torch' needs PyTorch.*output='numpy'"):
        make(output="torch")
