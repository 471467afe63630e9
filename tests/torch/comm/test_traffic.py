"""Which waits set off the notice about traffic. tests/engines tries it on real slow links."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from samerun._order.schedule import Dealing
from samerun.torch._comm import traffic

SLOW, FAST, ONE_STALL = [0, 90, 80, 90], [0, 0, 1, 0], [0, 2, 900, 3]


@pytest.mark.parametrize(
    ("spans_hosts", "gradient_bytes", "waits_ms", "notices"),
    [
        (True, 100, [FAST] * 9 + [ONE_STALL] * 9, 1),
        (True, 100, [SLOW, FAST, FAST] * 9, 0),
        (False, 2_000_000, [SLOW, SLOW, FAST] + [SLOW] * 9, 1),
        (False, 2_000_000, [ONE_STALL] * 9, 0),
        (False, 2_000_000, [FAST] * 7 + [SLOW] * 9, 0),
        (False, 20_000_000, [SLOW] * 9, 0),
        (False, 100, [SLOW] * 9, 0),
    ],
)
def test_only_waits_that_a_link_explains_give_the_notice(
    monkeypatch, caplog, spans_hosts, gradient_bytes, waits_ms, notices
):
    monkeypatch.setattr(traffic, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    comm = SimpleNamespace(rank=0, size=2, spans_hosts=lambda call: spans_hosts)
    topology = SimpleNamespace(comm=comm, dp=comm, shards=comm, replicas=comm)
    parameter = torch.empty(gradient_bytes // 4, requires_grad=True)
    watch = traffic.TrafficWatch(topology, [parameter], Dealing(), Dealing(4, is_pairwise=True))
    for waits in waits_ms:
        watch.start_call(micro_batch_count=8)
        for _ in waits:
            with watch.round():
                pass
        watch.end_call([waits[: len(watch.waits_ms())], [1000] * 4])
    assert caplog.text.count("once a step and not 4 times") == notices
