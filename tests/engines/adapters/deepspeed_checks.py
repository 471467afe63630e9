"""`deepspeed_checks.py CHECK...`: checks that every rank of a DeepSpeed job runs.

The model has one weight for each sample, and a step adds a whole number to those of its rows. So
the weights tell exactly which step trained on which sample, whatever the order of the sums.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param

import samerun as sr
from samerun.deepspeed import attach

ALONE = sr.World(rank=0, world_size=1)
ROWS, BATCH, MICRO = 19, 8, 2


def noisy(i):
    return torch.eye(32)[i] * int(sr.rng().integers(1, 100))


DATA = sr.Dataset(range(ROWS)).map(noisy)


def make(data=DATA, **options):
    sizes = {"global_batch_size": BATCH, "micro_batch_size": MICRO}
    return sr.Loader(data, **{**sizes, "shuffle": True, "last_batch": "pad", **options})


def start(stage=1, micro=MICRO, optimizer=torch.optim.SGD, **config):
    model = torch.nn.Linear(32, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    # The default buckets take gigabytes.
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config |= {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    optimizer = optimizer(model.parameters(), lr=BATCH)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def learn(engine, rows, factor):
    engine.backward(-(engine(rows)[:, 0] * torch.as_tensor(factor)).mean())
    engine.step()


def train(engine, batches, until, after=lambda step: None):
    for step in batches.steps(until=until):
        for micro in step.micro_batches:
            learn(engine, micro.batch, micro.mask * (step.number + 1))
        after(step)


def check_weights(engine, steps):
    weights = engine.module.weight
    found = safe_get_full_fp32_param(weights) if engine.zero_optimization() else weights
    expected = sum(step.batch[step.mask].sum(0) * (step.number + 1) for step in steps)
    assert found[0].tolist() == expected.tolist()


def reference(until, data=DATA, **options):
    return list(make(data, world=ALONE, **options).steps(until=until))


def every_stage_resumes_from_the_engines_checkpoints():
    for stage in (1, 2, 3):
        engine, folder = start(stage), f"zero{stage}"
        batches = attach(engine, make())
        assert engine.load_checkpoint(folder) == (None, None)

        def save(step, engine=engine, folder=folder):
            engine.save_checkpoint(folder, step.number, {"mine": step.number})

        train(engine, batches, 3, save)
        engine.save_checkpoint(folder, tag="after")
        train(engine, batches, 7)
        check_weights(engine, reference(7))
        for tag, done in (("0", 1), ("2", 3), ("after", 3)):
            engine, loader = start(stage), make()
            batches = attach(engine, loader)
            _, state = engine.load_checkpoint(folder, tag)
            assert state.get("mine", "after") == (tag if tag == "after" else int(tag))
            assert loader.state_dict()["step"] == done
            train(engine, batches, 7)
            check_weights(engine, reference(7))


def the_position_follows_the_engine_through_peeks_and_prefetching():
    for micro, options in ((MICRO, {}), (4, {"micro_batch_size": None})):
        engine, loader = start(micro=micro), make(last_batch="drop", **options)
        batches, rounds = attach(engine, loader), engine.gradient_accumulation_steps()
        for _ in range(2):
            next(iter(batches))
            fetched = list(batches)
            assert len(fetched) == len(batches) == 2 * rounds
            for rows in fetched:
                learn(engine, rows, engine.global_steps + 1)
                assert loader.state_dict()["step"] == engine.global_steps
        check_weights(engine, reference(4, last_batch="drop"))


def blends_streams_skips_and_workers_resume():
    mix = sr.Mix({"a": DATA, "b": DATA.select(range(5))}, weights={"a": 2, "b": 1})
    stream = sr.Stream(lambda: iter(range(ROWS))).map(noisy)
    for data, options in [
        (mix, {}),
        (stream, {"shuffle": False}),
        (DATA, {"skip_steps": [range(1, 2), range(3, 6)]}),
    ]:
        engine = start(2)
        train(engine, attach(engine, make(data, **options)), 3)
        engine.save_checkpoint("other", "latest-step")
        engine = start(2)
        batches = attach(engine, make(data, **options))
        engine.load_checkpoint("other")
        train(engine, batches, 8)
        check_weights(engine, reference(8, data, **options))
    engine = start()
    train(engine, attach(engine, EARLY), 4)
    check_weights(engine, reference(4))


def changed_data_needs_on_change():
    grown, engine = sr.Dataset(range(30)).map(noisy), start()
    attach(engine, make(grown))
    with pytest.raises(sr.ResumeError, match="extend"):
        engine.load_checkpoint("zero1", "0")
    batches = attach(engine, make(grown), on_change="extend")
    engine.load_checkpoint("zero1", "0")
    seen = [None, None]
    dist.all_gather_object(seen, [i for s in batches.steps() for i in s.ids[s.mask].tolist()])
    assert sorted(seen[0] + seen[1] + reference(1)[0].ids.tolist()) == list(range(30))


def a_checkpoint_and_a_loader_never_part_in_silence():
    engine = start()
    engine.save_checkpoint("bare")
    batches = attach(engine, make())
    with pytest.raises(sr.ResumeError, match="no loader attached"):
        engine.load_checkpoint("bare")
    for method in (engine.save_checkpoint, engine.load_checkpoint):
        with pytest.raises(ValueError, match="must be a local path, but s3://b/run is a URL"):
            method("s3://b/run")
    assert not Path("s3:").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(engine, "loaded_checkpoint_dp_world_size")
        with pytest.raises(RuntimeError, match=r"lacks DeepSpeedEngine\.loaded_checkpoint_dp"):
            attach(engine, make())
    engine.load_checkpoint("zero1", load_module_only=True)
    assert next(batches.steps()).number == 0
    engine = start()
    engine.load_checkpoint("zero1")
    with pytest.warns(UserWarning, match=r"attach\(\) before load_checkpoint"):
        attach(engine, make())


def what_would_leave_ranks_out_of_step_is_refused_on_all():
    engine = start()
    for options, words in [
        ({"global_batch_size": 16}, "global_batch_size=8 and micro_batch_size=2,"),
        ({"global_batch_size": {0: 8, 5: 16}}, "one batch size for all steps"),
        ({"micro_batch_size": 4}, "2 ranks x 2 accumulation steps"),
        ({"micro_batch_size": None}, "micro_batch_size=None"),
        ({"last_batch": "keep"}, "last batch has 3 rows"),
        ({"last_batch": "drop", "on_error": "skip"}, "a micro-batch short"),
        ({"world": sr.World(rank=0, world_size=2)}, "Leave world= out"),
        ({"seed": dist.get_rank()}, "ranks 0 and 1 differ"),
    ]:
        with pytest.raises(ValueError, match=words):
            attach(engine, make(**options))
    with pytest.raises(TypeError, match="not a DeepSpeed engine"):
        attach(engine.module, make())
    almost_full = attach(engine, make(DATA.select(range(15)), last_batch="keep"))
    assert [len(rows) for rows in almost_full] == [2, 2, 2, 2 - dist.get_rank()]
    stream = sr.Stream(lambda: iter(range(ROWS)))
    with pytest.raises(ValueError, match="last batch has 3 rows"):
        list(attach(engine, make(stream, shuffle=False, last_batch="keep")))
    with pytest.raises(RuntimeError, match="latest attach"):
        iter(almost_full)
    batches = attach(engine, make())
    with pytest.raises(RuntimeError, match="unfinished step"):
        [learn(engine, step.batch, 1) for step in batches.steps()]
    with pytest.raises(RuntimeError, match="unfinished step"):
        iter(batches)


def the_stored_position_is_a_loader_state_under_its_key():
    loader = make()
    list(loader.steps(until=2))
    stored = torch.load("killed/global_step2/mp_rank_00_model_states.pt", weights_only=False)
    assert stored["samerun"] == loader.state_dict()


def a_bare_loader_is_no_training_data():
    with pytest.raises(ValueError, match="must be a torch Dataset"):
        deepspeed.initialize(
            model=torch.nn.Linear(1, 1), training_data=make(), config={"train_batch_size": BATCH}
        )


def killed():
    for stage in (2, 3):  # DeepSpeed can convert only Adam's state for another number of ranks.
        engine = start(stage, optimizer=torch.optim.Adam)
        train(engine, attach(engine, make()), 2)
        engine.save_checkpoint(f"adam{stage}", "saved")
    engine = start(0)
    batches = attach(engine, make())
    train(engine, batches, 2)
    micro = next(batches.steps()).micro_batches[0]
    learn(engine, micro.batch, 1)
    engine.save_checkpoint("killed")  # in the middle of a step, which is then done again
    Path(f"saved-{dist.get_rank()}").touch()
    while len(list(Path().glob("saved-*"))) < 2:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def a_killed_job_resumes_on_another_process_count():
    engine = start(0)
    batches = attach(engine, make())
    engine.load_checkpoint("killed")
    train(engine, batches, 7)
    check_weights(engine, reference(7))


def zero_resumes_on_another_process_count_once_converted():
    for stage in (2, 3):
        folder = f"adam{stage}"
        sys.argv[1:] = [f"--input_folder={folder}/saved", f"--output_folder={folder}/universal"]
        sys.argv += ["--inject_missing_state", "--num_extract_workers=1", "--num_merge_workers=1"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
        engine = start(stage, optimizer=torch.optim.Adam, checkpoint={"load_universal": True})
        batches, seen = attach(engine, make()), []
        engine.load_checkpoint(folder, "universal")
        train(engine, batches, 5, seen.append)
        assert [s.batch.tolist() for s in seen] == [s.batch.tolist() for s in reference(5)[2:]]


def example():
    sys.argv = [os.environ["EXAMPLE"]]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    # DeepSpeed would spend a minute compiling this op, which only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    EARLY = make(workers=1)
    deepspeed.init_distributed("gloo")
    for name in sys.argv[1:]:
        globals()[name]()
        print("passed:", name, flush=True)
