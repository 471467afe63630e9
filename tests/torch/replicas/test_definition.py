import json
import os
import shutil
import signal
import warnings

import pytest
import torch

import samerun as sr
from samerun import _heartbeat
from samerun.torch import Replicas, Run
from samerun.torch._replicas import store

import forked
from harness import TESTS, wait_until
from references.replicas import (
    ROWS,
    bits_of,
    loss_of,
    make_loader,
    make_model,
    make_replicas,
    plain_run,
    real_run,
)

EPOCH = {name: -(-rows * 2 // 8) for name, rows in ROWS.items()}
OPTIONS = {
    "plain": {},
    "local epochs": {"steps": EPOCH},
    "per_round": {"per_round": 2, "seed": 5},
    "DiLoCo": {"keep_local_state": True, "weighting": "equal"},
    "staleness": {"staleness": 2},
    "Hogwild": {"staleness": 3, "per_round": 1},
    "8 bits": {"bits": 8},
    "16 bits": {"bits": 16},
    "lost_share": {"lost_share": 0.4},
    "all": {
        "per_round": 2,
        "seed": 3,
        "keep_local_state": True,
        "staleness": 2,
        "bits": 8,
        "lost_share": 0.3,
        "steps": EPOCH,
    },
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option_gives_the_plain_loops_bits_through_a_resume(options, tmp_path):
    _, first = real_run(tmp_path, 3, **options)
    bits, rest = real_run(tmp_path, 6, **options)
    assert (bits, first + rest) == plain_run(6, **options)


def test_local_state_that_spills_to_the_disk_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_HELD_WEIGHT_BYTES", 0)
    options = {"keep_local_state": True, "lost_share": 0.3}
    real_run(tmp_path, 3, checkpoint_every=2, **options)
    assert real_run(tmp_path, 12, checkpoint_every=2, **options)[0] == plain_run(12, **options)[0]
    assert len(list((tmp_path / "replicas").iterdir())) == 2 * len(ROWS)


@pytest.mark.slow
def test_every_option_keeps_its_bits_on_three_ranks_and_then_on_two(tmp_path):
    def run_all(until):
        return lambda _: [real_run(tmp_path / n, until, **each) for n, each in OPTIONS.items()]

    heads, tails = forked.values(3, run_all(5)), forked.values(2, run_all(9))
    for number, options in enumerate(OPTIONS.values()):
        expected = plain_run(9, **options)
        for head, tail in zip(heads, tails * 2, strict=False):
            assert (tail[number][0], head[number][1] + tail[number][1]) == expected, options


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all", "Hogwild"])
def test_a_run_that_is_killed_and_resized_ends_on_the_same_bits(name, tmp_path):
    def until_signal(number, at):
        def send(rank, round):
            if (rank, round.number) == (1, at):
                os.kill(os.getpid(), number)

        return lambda rank: real_run(
            tmp_path,
            30,
            checkpoint_every=4,
            after_round=lambda _, r: send(rank, r),
            **OPTIONS[name],
        )

    assert forked.endings(8, until_signal(signal.SIGKILL, 6))[1].code == -signal.SIGKILL
    assert [each.code for each in forked.endings(3, until_signal(signal.SIGTERM, 13))] == [143] * 3
    bits, losses = real_run(tmp_path, 30, **OPTIONS[name])
    expected = plain_run(30, **OPTIONS[name])
    assert 14 <= len(losses) <= 16
    assert (bits, losses) == (expected[0], expected[1][-len(losses) :])


def test_clipping_a_schedule_and_fedprox_go_in_before_update(tmp_path):
    def edit(model, start, number, optimizer):
        for p, x in zip(model.parameters(), start, strict=True):
            p.grad += 0.5 * (p.detach() - x.view_as(p))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)

    replicas, model, outer = make_replicas(tmp_path, keep_local_state=True)
    for round in replicas.rounds(until=3):
        start = [p.detach().clone() for p in model.parameters()]

        def before_update(local, start=start):
            edit(model, start, local.number, local.optimizer)

        replicas.train(round, loss_of(model), steps=3, before_update=before_update)
        outer.step()
        assert replicas.sums["n"] > 3 * len(ROWS)
    assert bits_of(model) == plain_run(3, keep_local_state=True, before_update=edit)[0]
    assert bits_of(model) != plain_run(3, keep_local_state=True)[0]


def test_a_rate_that_local_optimizer_changes_wins_over_the_kept_one(tmp_path):
    rates, seen = [0.1], []
    replicas, model, _ = make_replicas(
        tmp_path, keep_local_state=True, local_optimizer=lambda p: torch.optim.Adam(p, lr=rates[-1])
    )

    def note(local):
        if local.name == "basel":
            steps_done = local.optimizer.state[model[0].weight].get("step", 0)
            seen.append((local.optimizer.param_groups[0]["lr"], int(steps_done)))

    for round in replicas.rounds(until=2):
        replicas.train(round, loss_of(model), steps=1, before_update=note)
        rates.append(0.05)
    assert seen == [(0.1, 0), (0.05, 1)]


def test_a_turn_over_several_micro_batches_is_that_of_a_run(tmp_path):
    def build():
        model = make_model()
        model[3].p = 0
        torch.nn.utils.parametrizations.spectral_norm(model[0])
        return model, make_loader("zurich", micro_batch_size=2)

    model, loader = build()
    x = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = Run(tmp_path / "run", model=model, optimizer=optimizer, loader=loader)
    for step in run.steps(until=4):
        run.backward(step, loss_of(model))
        optimizer.step()
        optimizer.zero_grad()
    changes = {name: x[name] - y for name, y in model.state_dict().items()}

    model, loader = build()
    replicas = Replicas(
        tmp_path / "replicas",
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        loaders={"only": loader},
        local_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        weighting="equal",
    )
    for round in replicas.rounds(until=1):
        replicas.train(round, loss_of(model), steps=4)
    assert all(torch.equal(p.grad, changes[name]) for name, p in model.named_parameters())
    assert all(torch.equal(b, x[name] - changes[name]) for name, b in model.named_buffers())


def test_rounding_to_8_bits_has_no_bias(tmp_path):
    model = torch.nn.Linear(3, 1, bias=False)
    gradient = torch.tensor([[1.0, 0.001, -0.3]])
    replicas = Replicas(
        tmp_path,
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        loaders={"only": sr.Loader(range(1), global_batch_size=1)},
        local_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1),
        bits=8,
        checkpoint_every=None,
    )
    seen = []
    for round in replicas.rounds(until=300):
        replicas.train(round, lambda _: (model.weight * gradient).sum(), steps=1)
        seen.append(model.weight.grad * 127)
    seen = torch.cat(seen)
    assert set(seen[:, 1].round().tolist()) == {0, 1}
    assert (seen.mean(0) - gradient * 127).abs().max() < 0.06  # three standard errors


def test_stale_rounds_run_side_by_side(tmp_path):
    """Each rank's turn waits for the other's to begin, so rounds taken in turn would not end."""

    def work(rank):
        replicas, model, outer = make_replicas(tmp_path / "run", per_round=1, staleness=1)
        trained = []
        for round in replicas.rounds(until=4):

            def meet(_, number=round.number):
                (tmp_path / str(number)).touch()
                wait_until((tmp_path / str(number ^ 1)).exists, "the other round", timeout_s=30)
                trained.append(number)

            replicas.train(round, loss_of(model), steps=1, before_update=meet)
            outer.step()
        return trained

    assert forked.values(2, work) == [[0, 2], [1, 3]]


def test_streams_and_mixes_go_on_where_they_were(tmp_path):
    def run(folder, until):
        rows = torch.arange(50.0).view(10, 5) / 50
        mix = sr.Mix({"low": rows[:4], "high": rows[4:]}, weights={"low": 1, "high": 2})
        loaders = {
            "stream": sr.Loader(sr.Stream(lambda: iter(rows)), global_batch_size=4),
            "mix": sr.Loader(mix, global_batch_size=4, shuffle=True),
        }
        return real_run(folder, until, loaders=loaders, steps=2)[0]

    forked.values(2, lambda _: run(tmp_path / "broken", 2))
    assert run(tmp_path / "broken", 4) == run(tmp_path / "whole", 4)


def test_evaluate_scores_each_loader_with_the_models_or_the_replicas_own_weights(tmp_path):
    def work(_):
        replicas, model, outer = make_replicas(tmp_path, lost_share=0.5)
        for round in replicas.rounds(until=2):
            replicas.train(round, loss_of(model), steps=2)
            outer.step()

        def fn(rows):
            return {"rows": len(rows), "weights": flat(model) * len(rows) / 2}

        loaders, starts = {name: make_loader(name, global_batch_size=2) for name in ROWS}, {}
        shared = replicas.evaluate(loaders, fn)
        own = replicas.evaluate(loaders, fn, own_weights=True)
        x = flat(model)
        for round in replicas.rounds(until=3):
            note = lambda local: starts.update({local.name: flat(model)})  # noqa: E731
            replicas.train(round, loss_of(model), steps=1, before_update=note)
        for name, start in starts.items():
            assert shared[name]["rows"] == 2 * ROWS[name]
            assert shared[name]["weights"].tolist() == (x.double() * ROWS[name]).tolist()
            assert own[name]["weights"].tolist() == (start.double() * ROWS[name]).tolist()
        return [name for name, start in starts.items() if not torch.equal(start, x)]

    def flat(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    assert all(forked.values(2, work)), "no replica of some rank has missed a block"


def test_a_checkpoint_of_version_4_goes_on_as_it_was_saved(tmp_path):
    shutil.copytree(TESTS / "golden/checkpoint-v4", tmp_path / "run")
    saved = json.loads((tmp_path / "run/expected.json").read_text())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*under other conditions")
        replicas, model, _ = make_replicas(tmp_path / "run", **saved["options"])
    assert replicas.digest() == saved["digest"]
    seen = []

    def note(local):
        seen.append([local.name, local.number, int(local.optimizer.state[model[0].bias]["step"])])

    for round in replicas.rounds(until=saved["round"] + 1):
        loss = replicas.train(round, loss_of(model), steps=1, before_update=note)
    assert (loss, seen) == (saved["stale_loss"], saved["local_steps"])
    assert model[0].bias.grad.tolist() == saved["stale_change"]


def test_a_turn_may_assign_to_data_and_set_flags(tmp_path):
    def edit(model, start, number, _):
        model[0].weight.data = model[0].weight.data.clamp(-0.2, 0.2)
        is_last = number % 3 == 2  # The plain loop puts no flags back, so it must not get these.
        if is_last and start is None:
            model.eval()
            model[4].requires_grad_(False)

    replicas, model, outer = make_replicas(tmp_path)
    for round in replicas.rounds(until=2):
        hook = lambda local: edit(model, None, local.number, None)  # noqa: E731
        replicas.train(round, loss_of(model), steps=3, before_update=hook)
        outer.step()
    assert bits_of(model) == plain_run(2, before_update=edit)[0]


def test_autocast_around_train_is_autocast_in_the_loss_function(tmp_path):
    autocast = torch.autocast("cpu", torch.bfloat16)
    replicas, inside, outer = make_replicas(tmp_path / "inside")
    for round in replicas.rounds(until=1):
        replicas.train(round, autocast(loss_of(inside)), steps=3)
        outer.step()
    replicas, around, outer = make_replicas(tmp_path / "around")
    for round in replicas.rounds(until=1):
        autocast(replicas.train)(round, loss_of(around), steps=3)
        outer.step()
    assert bits_of(inside) == bits_of(around)


def test_a_rank_that_waits_for_anothers_turn_tells_its_launcher(tmp_path):
    def work(rank):
        os.environ[_heartbeat.PATH_VARIABLE] = str(tmp_path / f"pulse-{rank}")
        replicas, model, _ = make_replicas(tmp_path / "run", per_round=1)

        def hold(_):
            wait_until(lambda: waits_in(1 - rank) == "Replicas.train", "its report", timeout_s=30)
            seen.append(waits_in(rank))

        seen = []
        for round in replicas.rounds(until=1):
            replicas.train(round, loss_of(model), steps=1, before_update=hold)
        return seen

    def waits_in(rank):
        return (_heartbeat.read(tmp_path / f"pulse-{rank}") or _heartbeat.Heartbeat()).waits_in

    assert forked.values(2, work) == [[None], []]
