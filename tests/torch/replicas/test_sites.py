"""Sites that each have their own data and folder, and that go down and come back."""

import os
import shutil
import signal
import warnings

import pytest
import safetensors.torch

import samerun as sr
from samerun import _cli
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.manifest import read_manifest

import forked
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

SITES = {
    "north": ("basel", "zurich"),
    "east": ("budapest",),
    "west": ("cleveland", "long beach"),
    "no data": (),
}
ALL = ["north", "east", "west"]
KEPT = {"keep_local_state": True}
EVERY_OPTION = {**KEPT, "lost_share": 0.3, "staleness": 2, "per_round": 2, "bits": 8, "seed": 3}


def on_sites(up, work, collect=forked.values):
    """Run `work(site)` with a rank for each site that is up, in that order."""
    return collect(len(up), lambda rank: work(up[rank]))


def train(root, site, until, **options):
    return real_run(root / site, until, hosted=SITES[site], **options)


def down(site, start, stop):
    return lambda round: SITES[site] if start <= round < stop else ()


def steps_in(folder):
    return CheckpointDirectory(folder).steps()


def local_states(folder):
    return {path.name for path in folder.rglob("replica-*.pt")}


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and "lock" not in path.name)
    return {path: path.read_bytes() for path in files}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def rejoined(tmp_path_factory):
    """Runs that north misses from round 4 to 7, and then rejoins as rank 0."""
    root, states = tmp_path_factory.mktemp("rejoined"), {site: set() for site in ALL}

    def until(end):
        def work(site):
            def note(replicas, round):
                replicas.log({"number": round.number})
                if round.number in (5, 8) and site == "west":
                    replicas.save(f"after {round.number}")

            options = {"checkpoint_every": 3, **EVERY_OPTION}
            return {
                "own": train(root, site, end, after_round=note, **options),
                "shared": real_run(root / "shared", end, hosted=SITES[site], **options),
            }

        return work

    stages = []
    for up, end in [(ALL[::-1], 4), (["east", "west"], 7), (ALL, 12)]:
        stages.append(on_sites(up, until(end)))
        for site in ALL:
            states[site] |= local_states(root / site)
    return root, stages, states


@pytest.fixture(scope="module")
def expected():
    return plain_run(12, absent=down("north", 4, 7), **EVERY_OPTION)


@pytest.mark.parametrize("folders", ["own", "shared"])
def test_a_site_misses_the_rounds_in_which_it_is_down(rejoined, expected, folders):
    first, second, third = ([each[folders] for each in stage] for stage in rejoined[1])
    for bits, losses in third:
        assert (bits, first[0][1] + second[0][1] + losses) == expected
    assert expected[0] != plain_run(12, **EVERY_OPTION)[0]


def test_no_folder_gets_the_local_state_of_another_site(rejoined):
    states = rejoined[2].values()
    assert all(states)
    assert len(set().union(*states)) == sum(map(len, states))


def test_each_journal_replays_on_one_machine(rejoined, expected, tmp_path, capsys):
    root = rejoined[0]
    for site in [*ALL, "shared"]:
        assert real_run(tmp_path / site, 12, replay=root / site, **EVERY_OPTION) == expected
        assert _cli.main(["diff", str(root / site), str(tmp_path / site)]) == 0, capsys.readouterr()
    real_run(tmp_path / "all up", 12, **EVERY_OPTION)
    assert _cli.main(["diff", str(root / "north"), str(tmp_path / "all up")]) == 1


def test_each_folder_has_the_history_and_the_names_saved_while_its_site_was_up(rejoined):
    for site in ALL:
        folder = rejoined[0] / site
        assert sr.history(folder)["number"].to_pylist() == list(range(12))
        missed = {} if site == "north" else {"after 5": 6}
        assert CheckpointDirectory(folder).named() == {**missed, "after 8": 9}
        assert steps_in(folder) == [7, 9, 12]


@pytest.mark.slow
def test_each_option_holds_while_sites_take_turns_to_be_down(tmp_path):
    cases = {
        "plain": {},
        "kept": {**KEPT, "weighting": "equal"},
        "lost": {"lost_share": 0.4},
        "stale": {"staleness": 2},
        "one at a time": {"per_round": 1, "staleness": 3},
    }

    def until(end):
        return lambda site: [train(tmp_path / n, site, end, **each)[0] for n, each in cases.items()]

    # Each group has one member of the group before. The last has a rank that only adds.
    for up, end in [(ALL, 2), (["west", "east"], 5), (["north", "west"], 9)]:
        on_sites(up, until(end))
    ends = on_sites(["no data", "east", "west", "north"], until(13))

    def absent(round):
        return down("north", 2, 5)(round) + down("east", 5, 9)(round)

    assert ends == [[plain_run(13, absent=absent, **each)[0] for each in cases.values()]] * 4


@pytest.mark.slow
def test_two_ranks_of_a_site_share_its_folder(tmp_path):
    folders = {"north": "first", "east": "second", "west": "second"}

    def until(end):
        return lambda site: real_run(tmp_path / folders[site], end, hosted=SITES[site], **KEPT)[0]

    on_sites(ALL, until(2))
    until(4)("north")
    expected = plain_run(6, absent=lambda r: down("east", 2, 4)(r) + down("west", 2, 4)(r), **KEPT)
    assert on_sites(ALL, until(6)) == [expected[0]] * 3


@pytest.mark.slow
def test_a_site_that_dies_before_the_first_periodic_checkpoint_rejoins(tmp_path):
    def work(site):
        def after_round(_, round):
            if (site, round.number) == ("north", 2):
                die()

        train(tmp_path, site, 9, after_round=after_round, **KEPT)

    assert on_sites(ALL, work, forked.endings)[0].code == -signal.SIGKILL
    assert [steps_in(tmp_path / site) for site in ALL] == [[0]] * 3
    on_sites(["east", "west"], lambda site: train(tmp_path, site, 4, **KEPT))
    ends = on_sites(ALL, lambda site: train(tmp_path, site, 7, **KEPT)[0])
    assert ends == [plain_run(7, absent=down("north", 0, 4), **KEPT)[0]] * 3


def kill_while_publishing(root, dying, step, **options):
    """Train on all sites until the `dying` ones are about to publish the checkpoint at `step`."""

    def work(site):
        publish = CheckpointDirectory.publish

        def publish_or_die(directory, draft, at, *rest):
            if site in dying and at == step:
                die()
            publish(directory, draft, at, *rest)

        CheckpointDirectory.publish = publish_or_die
        train(root, site, 20, checkpoint_every=2, **options)

    on_sites(ALL, work, forked.endings)
    newest = [steps_in(root / site)[-1] for site in ALL]
    assert newest == [step - 2 if site in dying else step for site in ALL]


@pytest.mark.slow
def test_a_site_that_dies_before_it_has_published_a_checkpoint_keeps_its_local_state(tmp_path):
    options = {**KEPT, "lost_share": 0.3, "staleness": 1, "keep_checkpoints": 1}
    kill_while_publishing(tmp_path, ["north"], 4, **options)
    on_sites(["east", "west"], lambda site: train(tmp_path, site, 7, **options))
    train(tmp_path, "north", 2, **options)  # It only looks at its own model.
    ends = on_sites(ALL, lambda site: train(tmp_path, site, 9, **options)[0])
    assert ends == [plain_run(9, absent=down("north", 4, 7), **options)[0]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("others_reach", [3, 7])
def test_a_site_gives_up_a_checkpoint_that_the_others_never_published(tmp_path, others_reach):
    kill_while_publishing(tmp_path, ["east", "west"], 4, **KEPT)
    on_sites(["east", "west"], lambda site: train(tmp_path, site, others_reach, **KEPT))

    def work(site):
        with warnings.catch_warnings(record=True, action="always") as caught:
            return train(tmp_path, site, 9, **KEPT)[0], [str(each.message) for each in caught]

    ends, (told, *others) = zip(*on_sites(ALL, work), strict=True)
    assert ends == (plain_run(9, absent=down("north", 2, others_reach), **KEPT)[0],) * 3
    assert (len(told), others) == (1, [[], []])
    assert "step-00000004 is set aside" in told[0]


@pytest.fixture(scope="module")
def four_rounds(tmp_path_factory):
    root = tmp_path_factory.mktemp("four-rounds")
    on_sites(ALL, lambda site: train(root, site, 4, checkpoint_every=2, **KEPT))
    return root


@pytest.fixture
def root(four_rounds, tmp_path):
    return shutil.copytree(four_rounds, tmp_path / "sites")


def refusals(root, until=9, **options):
    errors = on_sites(ALL, lambda site: train(root, site, until, **options), forked.errors)
    assert [type(error) for error in errors] == [sr.ResumeError] * 3
    return list(map(str, errors))


@pytest.mark.slow
def test_a_site_that_has_lost_its_local_state_is_told_which_file_to_restore(root, four_rounds):
    shutil.rmtree(root / "east")
    messages = refusals(root, **KEPT)
    [file] = (four_rounds / "east/checkpoints/step-00000004").glob("replica-*")
    assert all("'budapest'" in each and file.name in each for each in messages)
    shutil.copy(file, root / "east/replicas")
    ends = on_sites(ALL, lambda site: train(root, site, 6, **KEPT)[0])
    assert ends == [plain_run(6, **KEPT)[0]] * 3


@pytest.mark.slow
def test_a_damaged_checkpoint_is_replaced_by_that_of_another_site(root):
    (root / "north/checkpoints/step-00000004/manifest.json").write_text("{")

    def work(site):
        with warnings.catch_warnings(record=True, action="always") as caught:
            return train(root, site, 6, **KEPT), len(caught)

    bits, losses = plain_run(6, **KEPT)
    assert on_sites(ALL, work) == [((bits, losses[4:]), warned) for warned in (1, 0, 0)]


@pytest.mark.slow
def test_sites_that_have_trained_apart_are_refused_until_one_side_is_chosen(root):
    train(root, "north", 8, **KEPT)
    on_sites(["east", "west"], lambda site: train(root, site, 6, **KEPT))
    before = contents(root)
    for message in refusals(root, **KEPT):
        assert "trained apart from round 4 on" in message
        assert "move the checkpoints after round 4" in message
    assert contents(root) == before
    shutil.move(root / "north/checkpoints/step-00000008", root)
    ends = on_sites(ALL, lambda site: train(root, site, 9, **KEPT)[0])
    assert ends == [plain_run(9, absent=down("north", 4, 6), **KEPT)[0]] * 3


@pytest.mark.slow
def test_the_folder_of_another_run_is_refused_and_spreads_nowhere(root, tmp_path):
    shutil.rmtree(root / "east")
    real_run(root / "east", 6, steps=1, **KEPT)
    real_run(tmp_path / "new/east", 2, bits=8)
    before = contents(tmp_path)
    assert all("two runs" in message for message in refusals(root, **KEPT))
    assert all("other options" in message for message in refusals(tmp_path / "new"))
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_site_learns_of_a_stop_that_came_right_after_it_went_down(root, caplog):
    replicas, _, _ = make_replicas(root / "west", SITES["west"], **KEPT)
    assert "no rank hosts ['basel', 'budapest', 'zurich']" in caplog.text
    for _ in replicas.rounds(until=4):
        pytest.fail("The run is at round 4 already.")
    replicas.stop()
    on_sites(ALL, lambda site: train(root, site, 4, **KEPT))
    manifests = [read_manifest(root / site / "checkpoints/step-00000004") for site in ALL]
    assert [manifest["stops"] for manifest in manifests] == [[[4, 4]]] * 3


@pytest.mark.slow
def test_a_replica_with_no_site_or_with_two_is_refused_on_every_rank(tmp_path):
    def work(site):
        with pytest.raises(ValueError, match="No rank has ever hosted the replica 'budapest'"):
            train(tmp_path, site, 1)
        with pytest.raises(ValueError, match="ranks 0 and 1 both claim the replica 'budapest'"):
            real_run(tmp_path / site, 1, hosted=[*SITES[site], "budapest"])
        with pytest.raises(ValueError, match="replay= needs every replica's loader"):
            train(tmp_path, site, 1, replay=tmp_path)
        assert steps_in(tmp_path / site) == []
        return real_run(tmp_path / site, 2, hosted=SITES[site] + ("budapest",) * (site == "west"))

    assert on_sites(["north", "west"], work) == [plain_run(2)] * 2


@pytest.mark.slow
def test_evaluate_stop_and_export_while_a_site_is_down(root):
    def score(model):
        return lambda rows: {"loss": loss_of(model)(rows)[0], "rows": len(rows)}

    def work(site):
        replicas, model, outer = make_replicas(root / site, SITES[site], **KEPT)
        for round in replicas.rounds(until=20):
            replicas.train(round, loss_of(model), steps=dict.fromkeys(SITES[site], 3))
            outer.step()
            if (site, round.number) == ("west", 5):
                replicas.stop()
        loaders = {name: whole(name) if name in SITES[site] else None for name in ROWS}
        with pytest.raises(ValueError, match="pass a dict by name"):
            replicas.evaluate(loaders[SITES[site][0]], score(model))
        replicas.export(root / "same path.safetensors")
        return bits_of(model), replicas.evaluate(loaders, score(model)), replicas.export()

    def whole(name):
        return make_loader(name, global_batch_size=64, shuffle=False)

    bits, _ = plain_run(6, absent=down("north", 4, 6), **KEPT)
    # The second time, north returns to a run that has stopped.
    for up in (["east", "west"], ALL):
        for site, (own_bits, totals, file) in zip(up, on_sites(up, work), strict=True):
            assert file == root / site / "model.safetensors"
            model = make_model().eval()
            safetensors.torch.load_model(model, file)
            assert own_bits == bits_of(model) == bits
            assert file.read_bytes() == (root / "same path.safetensors").read_bytes()
            assert list(totals) == sorted(name for each in up for name in SITES[each])
            for name, total in totals.items():
                [rows] = whole(name)
                assert total == {"loss": loss_of(model)(rows)[0].item(), "rows": 2 * ROWS[name]}
