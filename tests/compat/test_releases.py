"""A release that is too old, or that lacks a name, is refused at the start and by name."""

import re
import tomllib

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samerun import _compat
from samerun._compat import TORCH, Library, UnsupportedReleaseError
from samerun.torch import init

import forked
from harness import ROOT, run_python
from workloads import linear, plain_loop, run_loop

NEWER = "3.4.0"


def test_the_packages_lower_bounds_are_those_that_are_checked():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    libraries = [each for each in vars(_compat).values() if isinstance(each, Library)]
    checked = {each.package: each.oldest for each in libraries if each.package in extras}
    bounds = {
        name: re.search(rf"\b{name}\S*>=([\d.]+)", " ".join(extras[name])) for name in checked
    }
    assert {name: found[1] for name, found in bounds.items()} == checked
    assert len(checked) == 9


@pytest.mark.parametrize("version", ["2.8.0a0+5228986c39.nv25.05", "2.10.0+cu128", "3.0.0.dev1"])
def test_vendors_builds_and_newer_releases_are_tried(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert TORCH.is_at_least(TORCH.oldest)


def test_an_older_torch_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+cu126")
    with pytest.raises(UnsupportedReleaseError) as caught:
        linear().run(tmp_path / "run")
    assert str(caught.value) == (
        "Run cannot run on torch 2.7.1+cu126, which is older than 2.8. This samerun is tested on "
        "torch 2.8 to 2.14: pip install 'torch>=2.8,<2.15'"
    )
    assert not (tmp_path / "run").exists()


def test_a_missing_name_is_refused_with_the_release_and_the_feature(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", NEWER)
    monkeypatch.delattr(torch, "_foreach_copy_")
    with pytest.raises(
        RuntimeError, match=r"Run .* torch 3\.4\.0, which lacks torch\._foreach_copy_"
    ):
        linear().run(tmp_path)


def test_what_a_checkpoint_would_lack_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.delattr("torch.distributed.checkpoint.planner.TensorWriteData")
    with pytest.raises(RuntimeError, match=r"Run's checkpoint .* lacks \S+TensorWriteData"):
        linear().run(tmp_path)


def test_checkpoints_that_cannot_be_looked_at_are_not_taken_for_none(tmp_path):
    """`Path.exists` would hide the error on Python 3.14, and the run would start over."""
    (tmp_path / "checkpoints").symlink_to("x" * 300)
    with pytest.raises(OSError, match="too long"):
        linear().run(tmp_path)


def sharded_job():
    init()
    job, mesh = linear(), init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))
    fully_shard(job.model[0], mesh=mesh)
    job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
    return job, mesh


@pytest.mark.parametrize("name", ["post_backward", "unsharded_param", "unsharded_grad_data"])
def test_fsdp_without_a_name_is_refused_but_a_plain_model_still_trains(tmp_path, name):
    def rank_main(rank):
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group as insides

        job, mesh = sharded_job()
        delattr(insides.FSDPParamGroup if name == "post_backward" else insides.FSDPParam, name)
        with pytest.raises(RuntimeError, match=rf"fully_shard .* lacks FSDP\w+\.{name}\."):
            job.run(tmp_path, mesh=mesh)
        job = linear()
        return run_loop(job, job.run(tmp_path), 2) == plain_loop(linear(), 2)

    assert forked.values(1, rank_main) == [True]


def test_an_fsdp_that_goes_around_the_hook_is_named(tmp_path):
    def rank_main(rank):
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        job, mesh = sharded_job()
        own = FSDPParamGroup.post_backward
        FSDPParamGroup.post_backward = property(own.__get__, lambda *_: None, lambda _: None)
        run_loop(job, job.run(tmp_path, mesh=mesh), 1)

    [error] = forked.errors(1, rank_main)
    assert f"torch {torch.__version__}, which does not call post_backward" in str(error)


def test_the_audit_names_what_a_data_loader_lacks(tmp_path):
    def rank_main(rank):
        from samerun._audit.recording.probe import Probe

        pytest.MonkeyPatch().delattr("torch.utils.data._utils.fetch._MapDatasetFetcher")
        Probe(tmp_path / "draws")

    [error] = forked.errors(1, rank_main)
    assert re.match(r"The audit of a DataLoader .* lacks \S+_MapDatasetFetcher", str(error))


AGENT = "import torch.distributed.elastic.agent.server.api as api, torch.distributed.elastic"
NODES = ["--rendezvous", "127.0.0.1:1", "--run-id", "a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "flags", "problem"),
    [
        ("torch.__version__ = '2.6.0'", [], "torch 2.6.0, which is older than 2.8"),
        ("del api.SimpleElasticAgent._construct_event", [], "LocalElasticAgent._construct_event"),
        (
            "del torch.distributed.elastic.rendezvous.dynamic_rendezvous._RendezvousJoinOp",
            NODES,
            "dynamic_rendezvous._RendezvousJoinOp",
        ),
    ],
    ids=["old", "agent", "rendezvous"],
)
def test_the_launcher_refuses_before_it_starts_a_rank(tmp_path, change, flags, problem):
    (script := tmp_path / "train.py").write_text("print('a rank started')")
    program = f"{AGENT}; {change}; import sys, samerun._cli; sys.exit(samerun._cli.main())"
    code, output = run_python("-c", program, "launch", "-n", "1", *flags, script)
    [line] = output.splitlines()
    assert (code, problem in line) == (2, True)


@pytest.mark.slow
def test_importing_samerun_torch_refuses_an_older_torch():
    _, output = run_python("-c", "import torch; torch.__version__ = '2.1.2'; import samerun.torch")
    assert "samerun.torch cannot run on torch 2.1.2, which is older than 2.8" in output
