import pytest
import torch
from torch import nn

import samerun as sr
from samerun.torch import Replicas, Run
from samerun.torch._replicas import exchange

import forked
from references.replicas import (
    ROWS,
    bits_of,
    loss_of,
    make_loader,
    make_model,
    make_replicas,
    real_run,
)

SGD = torch.optim.SGD


def one_round(folder, model=None, loss_fn=None, steps=1, **options):
    model = model or make_model()
    options = {
        "optimizer": SGD(model.parameters(), lr=1),
        "loaders": {"a": make_loader("basel"), "b": make_loader("zurich")},
        "local_optimizer": lambda parameters: SGD(parameters, lr=0.1),
        **options,
    }
    replicas = Replicas(folder, model=model, **options)
    for round in replicas.rounds(until=1):
        replicas.train(round, loss_fn or loss_of(model), steps=steps)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loaders": {}}, "names no replica"),
        ({"loaders": {0: None}}, "Name each replica by a string"),
        ({"loaders": {"\udcff": None}}, "printable characters"),
        ({"loaders": {"a": [1, 2]}}, "Pass a samerun.Loader"),
        ({"loaders": {"a": None}}, "No rank has ever hosted the replica 'a'"),
        ({"loaders": {"a": make_loader("basel", world=sr.World(1, 2))}}, "was given world="),
        ({"loaders": {"a": make_loader("basel", skip_steps=range(3))}}, "'a' has no rows"),
        ({"loaders": {"a": sr.Loader(sr.Stream(list), global_batch_size=1)}}, "is empty"),
        ({"per_round": 3}, "more than the 2 replicas"),
        ({"bits": 4}, "bits=4"),
        ({"lost_share": 10}, "lost_share=10"),
        ({"staleness": -1}, "staleness=-1"),
        ({"weighting": "size"}, "weighting='size'"),
        ({"steps": 0}, "steps=0"),
        ({"steps": {"a": 1}}, "no number for the replica 'b'"),
        ({"extras": {"scaler": torch.amp.GradScaler("cpu")}}, "cannot use a GradScaler"),
        ({"local_optimizer": lambda p: (SGD(p), None)}, "before_update="),
        ({"local_optimizer": lambda _: SGD(make_model().parameters())}, "does not hold"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, words, tmp_path):
    with pytest.raises((TypeError, ValueError, sr.SampleError), match=words):
        one_round(tmp_path, **options)


def test_one_optimizer_for_all_replicas_is_refused(tmp_path):
    model = make_model()
    shared = SGD(model.parameters())
    with pytest.raises(ValueError, match="exists already"):
        one_round(tmp_path, model, local_optimizer=lambda _: shared)


def test_a_turn_that_changes_what_is_not_averaged_is_refused(tmp_path):
    def edit_frozen(rows):
        model[0].bias.add_(1)
        return loss_of(model)(rows)

    def grow_buffer(rows):
        model.seen = torch.cat([model.seen, rows[:, 0]])
        return loss_of(model)(rows)

    model = make_model()
    model[0].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=r"changed the untrained parameter '0\.bias'"):
        one_round(tmp_path / "frozen", model, edit_frozen)
    model.register_buffer("seen", torch.zeros(0))
    with pytest.raises(ValueError, match="'seen' got another shape"):
        one_round(tmp_path / "buffer", model, grow_buffer)
    assert model.seen.shape == (0,)
    with pytest.raises(ValueError, match="gave no parameter of model= a gradient"):
        one_round(tmp_path / "copy", model, loss_of(make_model()))


def test_a_turn_may_not_step_an_extra_or_evaluate(tmp_path):
    loader = make_loader("basel")
    for words, call in [
        (r"extras\['rows'\] has changed", lambda _: next(loader.steps())),
        ("only one runs a replica's turn", lambda _: replicas.evaluate(loader, dict)),  # noqa: B023
        ("only one runs a replica's turn", lambda _: replicas.export()),  # noqa: B023
    ]:
        replicas, model, _ = make_replicas(tmp_path, extras={"rows": loader})
        with pytest.raises((UserWarning, RuntimeError), match=words):  # noqa: PT012
            for round in replicas.rounds(until=1):
                replicas.train(round, loss_of(model), steps=1, before_update=call)


def test_replicas_with_the_same_batches_are_pointed_out(tmp_path, caplog):
    one_round(tmp_path / "different")
    assert "same batches" not in caplog.text
    one_round(tmp_path / "same", loaders=dict.fromkeys("ab", make_loader("basel")))
    assert "two replicas have trained on the same batches" in caplog.text


def test_with_staleness_a_save_on_one_rank_is_an_error_on_all(tmp_path):
    def work(rank):
        exchange._QUEUED_BYTES = 0  # noqa: SLF001 - as with a large model
        replicas, model, _ = make_replicas(tmp_path, staleness=7, per_round=1)
        for round in replicas.rounds(until=9):
            replicas.train(round, loss_of(model), steps=1)
            if rank == 0:
                replicas.save()

    assert all("staleness needs it of all" in str(error) for error in forked.errors(2, work))


def test_buffers_that_do_not_change_keep_their_bits_and_replaced_ones_are_averaged(tmp_path):
    def count(rows):
        model.rows = model.rows + len(rows)
        return loss_of(model)(rows)

    model = make_model()
    model.register_buffer("mask", torch.tensor([0.1, -torch.inf, torch.nan]).expand(2, 3))
    model.register_buffer("rows", torch.tensor(100))
    mask = model.mask.numpy().tobytes()
    one_round(tmp_path, model, count, steps=2, weighting="equal")
    assert (model.mask.numpy().tobytes(), model.rows) == (mask, 100 + (10 + 16) // 2)


def test_bfloat16_changes_are_added_in_float32(tmp_path):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.zeros_(model.weight)
    loaders = dict.fromkeys(map(str, range(300)), sr.Loader(range(1), global_batch_size=1))
    one_round(tmp_path, model, lambda _: 10 * model.weight.sum(), loaders=loaders)
    assert model.weight.grad == 1  # In bfloat16, a sum of ones stops at 256.


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_change_that_is_not_finite_stops_all_ranks_and_reaches_no_weight(staleness, tmp_path):
    def work(_):
        replicas, model, outer = make_replicas(tmp_path, staleness=staleness, per_round=2)
        with pytest.raises(ValueError, match=r"in round 1 is not finite: that of '0\.weight'"):  # noqa: PT012
            for round in replicas.rounds(until=9):

                def spoil(local, round=round):
                    if (round.number, local.name) == (1, round.replicas[0]):
                        model[0].weight.grad[0] = torch.nan

                before = bits_of(model)
                replicas.train(round, loss_of(model), steps=1, before_update=spoil)
                outer.step()
        with pytest.raises(RuntimeError, match="make new Replicas"):
            replicas.save()
        return round.number, bits_of(model) == before

    assert forked.values(3, work) == [(1 + staleness, True)] * 3


def test_ranks_that_disagree_all_raise(tmp_path):
    def work(rank):
        rows = torch.full((4, 5), float(rank))
        for folder, words, options in [
            ("bits", "bits is 8 on rank 0", {"bits": 8 + 8 * rank}),
            ("steps", "Pass the same steps=", {"steps": 1 + rank}),
            ("data", "other contents", {"loaders": {"a": sr.Loader(rows, global_batch_size=2)}}),
        ]:
            with pytest.raises(ValueError, match=words):
                one_round(tmp_path / folder, **options)
        replicas, *_ = make_replicas(tmp_path / "evaluate")
        with pytest.raises(ValueError, match="other contents"):
            replicas.evaluate({"a": sr.Loader(rows, global_batch_size=2)}, dict)
        with pytest.raises(ValueError, match="on the replica 'b'"):
            one_round(
                tmp_path / "loss", loss_fn=lambda _: int("x"), loaders={"b": make_loader("basel")}
            )
        return True

    assert forked.values(2, work) == [True, True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"per_round": 2}, "per_round is 5 in the checkpoint and 2 now"),
        ({"seed": 1}, "seed is 0"),
        ({"staleness": 1}, "staleness is 0"),
        ({"bits": 8}, "bits is None"),
        ({"lost_share": 0.1}, "lost_share is 0"),
        ({"weighting": "equal"}, "weighting is rows"),
        ({"keep_local_state": True}, "keep_local_state is False"),
        ({"loaders": {"basel": make_loader("basel")}}, "loaders is"),
        ({"loaders": dict.fromkeys(ROWS, make_loader("basel"))}, "'budapest' cannot go on"),
        ({"loaders": {n: make_loader(n, micro_batch_size=4) for n in ROWS}}, "was None and is 4"),
    ],
)
def test_other_options_on_resume_are_refused(options, words, tmp_path):
    real_run(tmp_path, 1, steps=1)
    with pytest.raises(sr.ResumeError, match=words):
        make_replicas(tmp_path, **options)


def test_a_run_does_not_go_on_from_replicas(tmp_path):
    real_run(tmp_path, 1)
    model, loader = make_model(), make_loader("basel", micro_batch_size=4)
    with pytest.raises(sr.ResumeError, match="which Replicas saved"):
        Run(tmp_path, model=model, optimizer=SGD(model.parameters()), loader=loader)


def test_a_round_is_trained_once(tmp_path):
    replicas, model, _ = make_replicas(tmp_path)
    for round in replicas.rounds(until=1):
        replicas.train(round, loss_of(model), steps=1)
        with pytest.raises(ValueError, match="once in each pass"):
            replicas.train(round, loss_of(model), steps=1)


def test_a_loop_that_is_left_before_the_outer_step_is_not_continued(tmp_path):
    replicas, model, _ = make_replicas(tmp_path)
    for round in replicas.rounds(until=2):
        replicas.train(round, loss_of(model), steps=1)
        break
    with pytest.raises(RuntimeError, match="only half done"):
        next(replicas.rounds(until=2))


def test_a_replay_that_differs_or_runs_out_says_so(tmp_path):
    real_run(tmp_path / "first", 2)
    with pytest.warns(UserWarning, match="Round 0 has another change"):
        real_run(tmp_path / "other", 2, replay=tmp_path / "first", steps=2)
    with pytest.raises(ValueError, match="who took part in round 2"):
        real_run(tmp_path / "longer", 3, replay=tmp_path / "first")
