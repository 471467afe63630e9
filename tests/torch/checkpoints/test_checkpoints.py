import errno
import json
import os
import resource
import shutil
import signal
import sys
import types
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import samerun as sr
from samerun.torch._checkpoints import format as checkpoint_format

import forked
from harness import TESTS
from workloads import checkpoints, gpt, journal, linear, plain_loop, run_loop, weights


def train(folder, until, make=linear, **options):
    job = make()
    return run_loop(job, job.run(folder, **{"checkpoint_every": 2, **options}), until)


def step_numbers(folder):
    return [line["step"] for line in journal(folder) if "step" in line]


def events(folder, name):
    return [line for line in journal(folder) if line.get("event") == name]


def test_the_last_few_are_kept_and_one_is_made_at_the_end(tmp_path):
    train(tmp_path, 9)
    assert checkpoints(tmp_path) == ["step-00000006", "step-00000008", "step-00000009"]
    train(tmp_path, 12, checkpoint_every=None, keep_checkpoints=1)
    assert checkpoints(tmp_path) == ["step-00000012"]


def test_a_restart_at_every_step_gives_the_unbroken_run(tmp_path):
    trace = [record for until in range(1, 8) for record in train(tmp_path, until)]
    assert trace == plain_loop(linear(), 7)
    assert step_numbers(tmp_path) == list(range(7))


def test_a_finished_run_has_its_weights_and_writes_nothing(tmp_path):
    [*_, last] = train(tmp_path, 5)
    before = journal(tmp_path)
    job = linear(seed=1)
    run = job.run(tmp_path)
    assert weights(job.model) == last["weights"]
    assert list(run.steps(5)) == list(run.steps(3)) == []
    assert journal(tmp_path) == before


def test_loops_by_epoch_continue_one_run(tmp_path):
    job = linear()
    run = job.run(tmp_path)
    assert run_loop(job, run, None) + run_loop(job, run, None) == plain_loop(linear(), 6)


def test_a_step_that_was_left_before_backward_comes_again(tmp_path):
    job = linear()
    run = job.run(tmp_path)
    assert next(run.steps(5)).number == 0
    step = next(run.steps(5))
    run.backward(step, job.loss_fn)
    assert (step.number, next(run.steps(5)).number) == (0, 1)


def test_a_change_between_loops_is_warned_of(tmp_path):
    job = gpt()
    run = job.run(tmp_path)
    run_loop(job, run, 1)
    job.extras["scheduler"].step()
    with pytest.warns(UserWarning, match=r"between two loops.*extras\['scheduler'\]"):
        run_loop(job, run, 2)


def test_moving_the_loader_under_a_resumed_run_is_refused(tmp_path):
    train(tmp_path, 4)
    job = linear()
    run = job.run(tmp_path)
    job.loader.set_epoch(0)
    with pytest.raises(RuntimeError, match="at step 4, but its loader was moved to step 0"):
        next(run.steps())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", ["manifest.json", ".metadata", "__0_0.distcp", "structure.pickle"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, file, damage):
    train(tmp_path, 4)
    DAMAGES[damage](tmp_path / "checkpoints/step-00000004" / file)
    with pytest.warns(UserWarning, match=f"step-00000004, {file}.*falls back to .*step-00000002"):
        tail = train(tmp_path, 6)
    assert tail == plain_loop(linear(), 6)[2:]
    assert step_numbers(tmp_path) == list(range(6))
    assert events(tmp_path, "fallback")[0]["skipped"] == ["step-00000004"]
    assert checkpoints(tmp_path)[0].startswith("damaged-step-00000004")


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(tmp_path):
    train(tmp_path, 2)
    flip_a_bit(tmp_path / "checkpoints/step-00000002/__0_0.distcp")
    with pytest.raises(sr.ResumeError, match=r"Every checkpoint .* is damaged"):
        train(tmp_path, 4)
    assert checkpoints(tmp_path) == ["step-00000002"]
    assert step_numbers(tmp_path) == [0, 1]


def test_starting_over_after_the_checkpoints_were_deleted_is_warned_of(tmp_path):
    train(tmp_path, 4)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(UserWarning, match="checkpoint at step 4.*starts over"):
        assert train(tmp_path, 2) == plain_loop(linear(), 2)


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    train(tmp_path, 4)
    path = tmp_path / "checkpoints/step-00000004/manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    with pytest.raises(sr.ResumeError, match=r"version 2.*Upgrade"):
        train(tmp_path, 6)


def with_sgd():
    job = linear()
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1)
    return job


def with_reversed_parameters():
    job = linear()
    job.optimizer = torch.optim.AdamW(list(job.model.parameters())[::-1])
    return job


def with_an_extra():
    job = linear()
    job.extras = {"average": nn.Linear(1, 1)}
    return job


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear(rows=31), "had 30 samples and has 31"),
        (lambda: linear(global_batch_size=6), "global_batch_size was 14 and is 6"),
        (lambda: linear(width=5), r"0.weight is .* \(3, 4\) in the checkpoint and .* \(5, 4\) now"),
        (lambda: linear(dtype=torch.float64), "float32 .* in the checkpoint and torch.float64"),
        (with_sgd, "the optimizer is AdamW in the checkpoint and SGD now"),
        (with_reversed_parameters, "parameter 0 .* is 0.weight in the checkpoint and 2.bias now"),
        (with_an_extra, r"extras\['average'\] is absent in the checkpoint"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_nothing_changes(tmp_path, make, message):
    train(tmp_path, 2)
    job = make()
    before = weights(job.model)
    with pytest.raises(sr.ResumeError, match=message):
        job.run(tmp_path)
    assert weights(job.model) == before
    assert train(tmp_path, 4) == plain_loop(linear(), 4)[2:]


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def save_with_a_module_that_then_goes(folder, name):
    module = types.ModuleType("samerun._gone")
    setattr(module, name, type(name, (), {"__module__": module.__name__}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        train(folder, 2, extras={"holder": Holder(getattr(module, name))})


def test_a_checkpoint_with_the_inside_of_another_release_is_refused_and_kept(tmp_path):
    save_with_a_module_that_then_goes(tmp_path, "Node")
    before = checkpoints(tmp_path)
    with pytest.raises(sr.ResumeError, match=r"another release pickled \(samerun._gone.Node\)"):
        train(tmp_path, 4, extras={"holder": Holder()})
    assert checkpoints(tmp_path) == before


def test_a_public_function_in_a_checkpoint_is_found_after_its_module_has_moved(tmp_path):
    save_with_a_module_that_then_goes(tmp_path, "seed_all")
    train(tmp_path, 4, extras={"holder": (holder := Holder())})
    assert holder.value is sr.seed_all


def test_a_refused_checkpoint_is_an_error_on_every_rank(tmp_path):
    train(tmp_path, 2)
    for error in forked.errors(2, lambda rank: linear(rows=31).run(tmp_path)):
        assert isinstance(error, sr.ResumeError)
        assert "had 30 samples and has 31" in str(error)


def test_other_conditions_are_named_and_journaled(tmp_path):
    train(tmp_path, 2)

    def rank_main(rank):
        with pytest.warns(UserWarning, match="threads was 1 and is 2; micro_batch_size was 2 and"):
            train(tmp_path, 4, lambda: linear(micro_batch_size=7), threads=2)
        return torch.get_num_threads()

    assert forked.values(1, rank_main) == [2]
    changed = events(tmp_path, "start")[1]["changed"]
    assert changed == {"threads": [1, 2], "micro_batch_size": [2, 7]}


def test_optimizer_state_keeps_a_type_that_is_not_its_parameters(tmp_path):
    def make():
        job = linear(dtype=torch.bfloat16)
        job.optimizer = torch.optim.NAdam(job.model.parameters(), lr=0.05)
        return job

    train(tmp_path, 3, make)
    job = make()
    job.run(tmp_path)
    assert {state["mu_product"].dtype for state in job.optimizer.state.values()} == {torch.float32}


def test_a_kill_in_the_middle_of_a_save_loses_only_that_checkpoint(tmp_path):
    def rank_main(rank):
        write_manifest = checkpoint_format.write_manifest

        def die_in_the_second_save(*arguments):
            if (tmp_path / "checkpoints/step-00000002").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            write_manifest(*arguments)

        checkpoint_format.write_manifest = die_in_the_second_save
        train(tmp_path, 6)

    killed, other = forked.endings(2, rank_main)
    assert killed.code == -signal.SIGKILL
    assert "lost contact with another rank" in str(other.error)
    assert train(tmp_path, 6) == plain_loop(linear(), 6)[2:]
    assert checkpoints(tmp_path) == ["step-00000002", "step-00000004", "step-00000006"]
    assert step_numbers(tmp_path) == list(range(6))


@pytest.mark.parametrize(("file", "room"), [("checkpoint", 4000), ("journal", 10)])
def test_a_write_that_finds_no_room_stops_every_rank_and_loses_nothing(tmp_path, file, room):
    train(tmp_path, 2, keep_checkpoints=1)

    def rank_main(rank):
        job = linear()
        job.before = lambda step: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        run_loop(job, job.run(tmp_path, checkpoint_every=2, keep_checkpoints=1), 6)

    first, second = forked.errors(2, rank_main)
    assert first.errno == errno.EFBIG
    for error in (first, second):
        assert isinstance(error, OSError)
        assert f"/{file}" in str(error)
        assert "Make room" in str(error)
    assert checkpoints(tmp_path) == ["step-00000002"]
    assert train(tmp_path, 6) == plain_loop(linear(), 6)[2:]


def test_torchs_own_reader_opens_a_checkpoint(tmp_path):
    [*_, last] = train(tmp_path, 2, gpt)
    model = gpt(seed=1).model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(
            {"model": model.state_dict()}, checkpoint_id=tmp_path / "checkpoints/step-00000002"
        )
    assert weights(model) == last["weights"]


def test_export_writes_tied_weights_under_each_name(tmp_path):
    job = gpt()
    run = job.run(tmp_path)
    [*_, last] = run_loop(job, run, 2)
    assert run.export() == tmp_path / "model.safetensors"
    model = gpt(seed=1).model
    model.load_state_dict(load_file(run.export(tmp_path / "new/weights.safetensors")))
    assert weights(model) == last["weights"]


def test_the_digest_covers_every_bit_of_parameters_and_buffers(tmp_path):
    job = gpt()
    run = job.run(tmp_path)
    digests = [run.digest(), run.digest()]
    job.model.mask[1, 0] = -0.0
    digests.append(run.digest())
    job.model.positions.detach().view(torch.int32)[3, 3] ^= 1
    assert digests[0] == digests[1]
    assert len({*digests, run.digest()}) == 3


def test_a_version_1_checkpoint_opens_whole(tmp_path):
    golden = TESTS / "golden/checkpoint-v1"
    expected = json.loads((golden / "expected.json").read_text())
    folder = shutil.copytree(golden / "run", tmp_path / "run")
    job = linear(seed=1)
    job.extras = {"scheduler": torch.optim.lr_scheduler.StepLR(job.optimizer, 2)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*under other conditions")  # on another kind of CPU
        run = job.run(folder)
    steps = run.steps(5)
    step = next(steps)
    state = job.optimizer.state[job.model[2].bias]
    assert {
        "digest": run.digest(),
        "step": step.number,
        "ids": step.ids.tolist(),
        "draw": torch.randint(2**31, ()).item(),
        "moments": {name: value.item() for name, value in state.items()},
        "lr": job.optimizer.param_groups[0]["lr"],
        "scheduler_steps": job.extras["scheduler"].last_epoch,
    } == expected
