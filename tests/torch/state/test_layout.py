"""Every layout answers a run's questions alike, and together its ranks write each element once."""

from collections import Counter

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samerun.torch import init
from samerun.torch._comm.topology import Topology
from samerun.torch._state.sharded_layouts import choose_layout
from samerun.torch._state.training_state import TrainingState

import forked
from workloads import linear

KINDS = ["replicated", "zero1", "sharded"]


def answers_of(kind):
    job, mesh = linear(), None
    if kind == "sharded":
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        fully_shard(job.model, mesh=mesh)
        job.optimizer.param_groups[0]["params"] = list(job.model.parameters())
    state = TrainingState(job.model, job.optimizer, {})
    layout = choose_layout(state, Topology(mesh), shard_optimizer=kind == "zero1")
    layout.synchronize(is_resumed=False)
    for parameter in job.model.parameters():
        parameter.grad = parameter.detach() * 2
    norm = layout.clip_grad_norm(list(job.model.parameters()), 0.1)
    gradient = layout.gradient_digest([parameter.grad for parameter in job.model.parameters()])
    job.optimizer.step()
    snapshot = layout.snapshot("a test", copy=True)
    assert (snapshot is not None) == layout.has_checkpoint_part
    pieces = snapshot.pieces if snapshot else {}
    written = Counter({name: piece.data.numel() for name, piece in pieces.items()})
    return (norm, gradient(), layout.model_digest()), written


def test_the_layouts_differ_only_in_who_writes_what():
    def rank_main(rank):
        init()
        return [answers_of(kind) for kind in KINDS]

    first, second = forked.values(2, rank_main)
    assert len({answers for answers, _ in first}) == 1
    assert [bool(written) for _, written in second] == [False, True, True]
    totals = [ours + theirs for (_, ours), (_, theirs) in zip(first, second, strict=True)]
    assert totals == [totals[0]] * len(KINDS)
