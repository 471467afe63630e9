"""The parts of a reducer, and a summation of one's own plugged into all reducers."""

import gc
import weakref

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samerun.torch import init
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients import backward
from samerun.torch._gradients.buckets import BucketReducer
from samerun.torch._gradients.ordered_sum import LeftFold
from samerun.torch._gradients.reducer import Exchange, Summation

import forked
from workloads import Job, bits, loader_of

ORDERED = backward.SUMMATIONS["ordered"]
TERMS = [torch.tensor([value, -0.0]) for value in (1e8, 1.0, -1e8, 1.0)]


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("first_call", [1, 2, 4])
def test_the_left_fold_has_the_same_bits_however_its_terms_arrive(has_out, first_call):
    terms, out = [term.clone() for term in TERMS], torch.empty(2) if has_out else None
    fold = LeftFold(out)
    fold.add(*terms[:first_call])
    fold.add(*terms[first_call:])
    assert bits(fold.finish()) == bits(torch.tensor([1.0, -0.0]))
    assert fold.finish() is (out if has_out else terms[0])


def test_the_left_fold_adds_narrow_terms_in_the_dtype_of_its_output():
    fold = LeftFold(torch.empty(1))
    fold.add(torch.tensor([256.0]).bfloat16(), torch.tensor([1.0]).bfloat16())
    assert fold.finish().item() == 257


def test_a_bucket_reducer_is_freed_at_once_and_takes_its_hooks_along():
    parameter = torch.nn.Parameter(torch.ones(3))
    gc.disable()
    try:
        reducer = BucketReducer({"p": parameter}, ORDERED, Communicator.alone(), None)
        alive = weakref.ref(reducer)
        del reducer
        assert alive() is None
    finally:
        gc.enable()
    parameter.sum().backward()
    assert parameter.grad.tolist() == [1, 1, 1]


def test_a_step_can_be_abandoned_after_its_transfer_has_failed():
    class LostContact(Communicator):
        def wait(self, *_):
            raise ZeroDivisionError

    class Broken(Exchange):
        def scatter(self, outgoing, incoming, senders):
            self._in_flight, self._arriving = [(None, "cpu")], [incoming]

    parameter, summation = torch.nn.Parameter(torch.ones(3)), ORDERED._replace(make_exchange=Broken)
    reducer = BucketReducer({"p": parameter}, summation, LostContact.alone(), None)
    with reducer.round(senders=1):
        pass
    with pytest.raises(ZeroDivisionError), reducer.round(senders=1):
        pass
    reducer.finish_step(present=0)
    assert parameter.grad is None


class RightFold:
    """An accumulator that computes `g0 + (g1 + (g2 + ...))`."""

    def __init__(self, out):
        self.out, self.terms = out, []

    def add(self, *terms):
        self.terms += [term.clone() for term in terms]

    def finish(self):
        total = sum(reversed(self.terms))
        return total if self.out is None else self.out.copy_(total)


@pytest.mark.parametrize("world_size", [1, 2])
def test_another_summation_needs_only_its_line_in_the_table(tmp_path, world_size):
    def gradient(name, mesh=None):
        model = torch.nn.Linear(1, 2, bias=False)
        if mesh is not None:
            fully_shard(model, mesh=mesh)
        rows = torch.tensor([[1.0], [1.0], [1e8], [-1e8]])  # From the left, the ones are lost.
        loader = loader_of(rows, global_batch_size=4, micro_batch_size=1, shuffle=False)
        job = Job(model, torch.optim.SGD(model.parameters()), loader, lambda x: model(x).sum())
        job.run(tmp_path / name, mesh=mesh).backward(loader.step(0), job.loss_fn)
        return bits(model.weight.grad)

    def rank_main(rank):
        init()
        mesh = init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",))
        left = [gradient("left"), gradient("left-fsdp", mesh)]
        backward.SUMMATIONS["ordered"] = Summation(RightFold)
        return left, [gradient("right"), gradient("right-fsdp", mesh)]

    expected = [bits(torch.zeros(2, 1))] * 2, [bits(torch.full((2, 1), 0.5))] * 2
    assert forked.values(world_size, rank_main) == [expected] * world_size
