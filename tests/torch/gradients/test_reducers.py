"""The parts of a reducer, and a summation of one's own plugged into all reducers."""

import gc
import weakref

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samerun._order.schedule import Round
from samerun.torch import init
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients import backward, buckets
from samerun.torch._gradients.buckets import BucketReducer
from samerun.torch._gradients.exchange import Exchange
from samerun.torch._gradients.summation import SUMMATIONS, Accumulator, Summation

import forked
from workloads import Job, bits, loader_of

ORDERED = SUMMATIONS["ordered"]
TERMS = [torch.tensor([value, -0.0]) for value in (1e8, 1.0, -1e8, 1.0)]


@pytest.mark.parametrize(("summation", "total"), [("ordered", 1.0), ("pairwise", 0.0)])
@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("first_call", [1, 2, 3, 4])
def test_a_sum_has_the_same_bits_however_its_terms_arrive(summation, total, has_out, first_call):
    terms, out = [term.clone() for term in TERMS], torch.empty(2) if has_out else None
    accumulator = Accumulator(SUMMATIONS[summation], out)
    accumulator.add(terms[:first_call], range(first_call))
    if has_out:
        assert list(map(bits, terms)) == list(map(bits, TERMS))
        for term in terms[:first_call]:
            term.fill_(5)  # As the next transfer would.
    accumulator.add(terms[first_call:], range(first_call, 4))
    result = accumulator.finish()
    assert bits(result) == bits(torch.tensor([total, -0.0]))
    assert result is (out if has_out else terms[0])


@pytest.mark.parametrize("summation", SUMMATIONS)
def test_narrow_terms_are_added_in_the_dtype_of_the_output(summation):
    accumulator = Accumulator(SUMMATIONS[summation], torch.empty(1))
    accumulator.add(torch.tensor([[256.0], [1.0]] * 2).bfloat16().unbind(), range(4))
    assert accumulator.finish().item() == 514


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


def test_a_step_can_be_abandoned_after_its_transfer_has_failed(monkeypatch):
    class LostContact(Communicator):
        def wait(self, *_):
            raise ZeroDivisionError

    class Broken(Exchange):
        def scatter(self, outgoing, incoming, senders):
            self._in_flight, self._arriving = [(None, "cpu")], [incoming]

    monkeypatch.setattr(buckets, "Exchange", Broken)
    parameter = torch.nn.Parameter(torch.ones(3))
    reducer = BucketReducer({"p": parameter}, ORDERED, LostContact.alone(), None)
    with reducer.round(Round(0, 1, 1)):
        pass
    with pytest.raises(ZeroDivisionError), reducer.round(Round(1, 2, 1)):
        pass
    reducer.finish_step(present=0)
    assert parameter.grad is None


@pytest.mark.parametrize("world_size", [1, 2])
def test_another_summation_needs_only_its_line_in_the_table(tmp_path, world_size):
    def gradient(name, mesh=None, **options):
        model = torch.nn.Linear(1, 2, bias=False)
        if mesh is not None:
            fully_shard(model, mesh=mesh)
        rows = torch.tensor([[1.0], [1.0], [1e8], [-1e8]])  # From the left, the ones are lost.
        loader = loader_of(rows, global_batch_size=4, micro_batch_size=1, shuffle=False)
        job = Job(model, torch.optim.SGD(model.parameters()), loader, lambda x: model(x).sum())
        job.run(tmp_path / name, mesh=mesh, **options).backward(loader.step(0), job.loss_fn)
        return bits(model.weight.grad)

    def rank_main(rank):
        init()
        mesh = init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",))
        left = [gradient("left"), gradient("left-fsdp", mesh)]
        backward.SUMMATIONS["right"] = Summation(is_due=lambda *places: False)
        return left, [
            gradient(name, each, summation="right") for name, each in (("a", None), ("b", mesh))
        ]

    expected = [bits(torch.zeros(2, 1))] * 2, [bits(torch.full((2, 1), 0.5))] * 2
    assert forked.values(world_size, rank_main) == [expected] * world_size
