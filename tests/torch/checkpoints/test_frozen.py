"""Checkpoints share frozen weights, and any module of the run can be exported."""

import copy
import os
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import samerun as sr
from samerun.torch import init

import forked
from workloads import Job, bits, loader_of, plain_loop, run_loop, weights

TABLE_BYTES = 1024 * 64 * 4


class Adapted(nn.Module):
    """A frozen table with a tied head and a frozen block, around a small adapter that trains."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1024, 64), nn.Linear(64, 1024, bias=False)
        self.head.weight = self.table.weight
        self.up, self.down = nn.Linear(64, 32), nn.Linear(32, 64)
        self.requires_grad_(False)
        self.adapter = nn.Linear(64, 1)

    def forward(self, tokens):
        x = self.down(self.up(self.table(tokens)))
        return self.head(x * self.adapter(x))


def adapted(seed=0, shard=lambda model: None):
    sr.seed_all(seed)
    model = Adapted()
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = loader_of(np.arange(40) * 7, global_batch_size=4)
    return Job(model, optimizer, loader, lambda batch: model(batch).square().mean(), max_norm=None)


def train(folder, until, job=None, **options):
    job = job or adapted()
    run = job.run(folder, **{"checkpoint_every": 1, "keep_checkpoints": 9, **options})
    return run_loop(job, run, until)


def frozen_files(folder, step=""):
    return list(folder.glob(f"checkpoints/step-*{step}/frozen-*"))


def inodes(folder, step=""):
    return {file.stat().st_ino for file in frozen_files(folder, step)}


def state_bits(state):
    return {name: bits(value) for name, value in state.items()}


def read_by_torch(checkpoint):
    state = {"model": Adapted().state_dict()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, checkpoint_id=checkpoint)
    return state_bits(state["model"])


def test_frozen_weights_are_written_once_and_each_checkpoint_opens_alone(tmp_path):
    folder, job = tmp_path / "run", adapted(seed=1)
    assert train(folder, 2) + train(folder, 4, job) == plain_loop(adapted(), 4)
    assert (len(frozen_files(folder)), len(inodes(folder))) == (4, 1)
    sizes = {file.stat().st_ino: file.stat().st_size for file in folder.glob("checkpoints/*/*")}
    assert TABLE_BYTES < sum(sizes.values()) < 2 * TABLE_BYTES
    alone = (folder / "checkpoints/step-00000004").rename(tmp_path / "alone")
    shutil.rmtree(folder)
    dcp_to_torch_save(alone, tmp_path / "whole.pt")
    converted = state_bits(torch.load(tmp_path / "whole.pt")["model"])
    assert read_by_torch(alone) == converted == state_bits(job.model.state_dict())


def test_where_links_fail_the_files_are_copied(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert train(tmp_path, 2) + train(tmp_path, 3, adapted(1)) == plain_loop(adapted(), 3)
    assert len(inodes(tmp_path)) == 3


def test_a_frozen_weight_that_changes_is_written_again(tmp_path):
    def make(seed=0):
        job = adapted(seed)
        ema, teacher = copy.deepcopy(job.model).requires_grad_(False), Adapted()
        job.extras = {"ema": ema, "teacher": teacher}

        def before(step):
            ema.table.weight.data.add_(job.model.adapter.bias.data)
            if step.number == 1:
                job.model.table.weight.data[500, 3] += 1
            if step.number == 2:
                job.model.up.requires_grad_(True)

        job.before = before
        return job

    plain, trace = make(), []
    for until in range(1, 6):
        trace += train(tmp_path, until, job := make(seed=until - 1))
    assert trace == plain_loop(plain, 5)
    assert [*map(weights, job.extras.values())] == [*map(weights, plain.extras.values())]
    shared = [len(inodes(tmp_path, step) & inodes(tmp_path, step + 1)) for step in range(1, 5)]
    assert shared == [1, 1, 2, 2]  # the teacher's file, and then also the model's


def test_a_cast_that_keeps_the_bytes_is_written_again(tmp_path):
    job = adapted()
    job.extras = {"teacher": (teacher := nn.Embedding(1024, 64).half().requires_grad_(False))}
    run = job.run(tmp_path)
    run_loop(job, run, 1)
    job.before = lambda step: setattr(teacher.weight, "data", teacher.weight.view(torch.bfloat16))
    run_loop(job, run, 2)
    dcp_to_torch_save(tmp_path / "checkpoints/step-00000002", tmp_path / "whole.pt")
    assert bits(torch.load(tmp_path / "whole.pt")["extras"]["teacher.weight"]) == bits(
        teacher.weight
    )


@pytest.mark.parametrize("pattern", ["frozen-*", ".metadata", "manifest.json"])
def test_damage_is_not_handed_on_to_the_next_checkpoint(tmp_path, caplog, pattern):
    job = adapted()
    run = job.run(tmp_path)
    run_loop(job, run, 1, lambda step: run.save("best"))
    best = read_by_torch(tmp_path / "checkpoints/best")
    [file] = tmp_path.glob(f"checkpoints/step-*/{pattern}")
    file.write_bytes(file.read_bytes()[::-1])
    run_loop(job, run, 2)
    assert train(tmp_path, 3, adapted(1)) == plain_loop(adapted(), 3)[2:]
    if pattern == "frozen-*":
        assert "has been repaired" in caplog.text
        assert read_by_torch(tmp_path / "checkpoints/best") == best


def test_a_fallback_tells_of_a_named_checkpoint_that_shares_the_damage(tmp_path, caplog):
    job = adapted()
    run = job.run(tmp_path)
    run_loop(job, run, 2, lambda step: run.save(f"after-{step.number}"))
    os.truncate(tmp_path / "checkpoints/step-00000002/__0_0.distcp", 100)
    with pytest.warns(UserWarning, match="falls back"):
        train(tmp_path, 2)
    assert "after-1 is damaged too" in caplog.text
    assert "after-0" not in caplog.text


def sharded(kind, seed=0):
    """Return a job, and the options of its run."""
    if kind == "zero1":
        return adapted(seed), {"shard_optimizer": True}
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(kind,))
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}

    def shard(model):
        fully_shard(model, mesh=mesh) if kind == "dp" else parallelize_module(model, mesh, plan)

    return adapted(seed, shard), {"mesh": mesh}


def test_every_layout_shares_across_a_restart(tmp_path):
    def rank_main(rank):
        init()
        ends = {}
        for kind in ("zero1", "dp", "tp"):
            for until in (2, 3):
                job, options = sharded(kind, seed=until - 2)
                train(tmp_path / kind, until, job, **options)
            ends[kind] = state_bits(job.model.state_dict())
        return ends

    for kind, state in forked.values(2, rank_main)[0].items():
        assert inodes(tmp_path / kind) == inodes(tmp_path / kind, 1) != set()
        assert read_by_torch(tmp_path / kind / "checkpoints/step-00000003") == state
    assert train(tmp_path / "dp", 4, adapted(1)) == plain_loop(adapted(), 4)[3:]


class Averager:
    def __init__(self, module):
        self.module = module
        self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict


def test_any_module_of_the_run_is_exported_and_no_other(tmp_path):
    job = adapted()
    ema, own = torch.optim.swa_utils.AveragedModel(Adapted()), Averager(Adapted())
    run = job.run(tmp_path, extras={"ema": ema, "own": own})
    modules = {
        "model.up": job.model.up,
        "extras.ema": ema,
        "extras.ema.module": ema.module,
        "extras.own.module": own.module,
    }
    for name, module in modules.items():
        assert (path := run.export(module=module)) == tmp_path / f"{name}.safetensors"
        assert state_bits(load_file(path)) == state_bits(module.state_dict())
    with pytest.raises(ValueError, match="The Adapted to export is not part of this run"):
        run.export(tmp_path / "other", module=copy.deepcopy(job.model))
    with pytest.raises(TypeError, match=r"Pass a torch\.nn\.Module"):
        run.export(tmp_path / "other", module="ema")
    assert not (tmp_path / "other").exists()


def test_sharded_and_whole_modules_are_exported_from_a_sharded_run(tmp_path):
    def rank_main(rank):
        init()
        job, options = sharded("dp")
        modules = {"ema": Adapted(), "whole": Adapted()}
        expected = {name: state_bits(module.state_dict()) for name, module in modules.items()}
        expected["up"] = state_bits(modules["ema"].up.state_dict())
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        fully_shard(modules["ema"], mesh=options["mesh"], mp_policy=policy)
        run = job.run(tmp_path, extras=modules, **options)
        with torch.no_grad():
            modules["ema"](torch.arange(2))  # This leaves its parameters gathered, in bf16.
        for name, module in {"up": modules["ema"].up, **modules}.items():
            run.export(tmp_path / name, module=module)
        with pytest.raises(RuntimeError, match=r"is in Run\.export of extras\.whole"):
            run.export(tmp_path / "mixed", module=list(modules.values())[rank])
        return expected

    for name, state in forked.values(2, rank_main)[0].items():
        assert state_bits(load_file(tmp_path / name)) == state
