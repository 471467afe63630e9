import gc
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from samerun import _network
from samerun.torch import init
from samerun.torch._comm import communicator
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.exchange import Exchange

import forked

WIDTH = 2_000_000  # More than a socket's buffer holds.


def numbers(rank, salt, width=WIDTH):
    return torch.arange(3 * width, dtype=torch.int32) + 10 * rank + salt


def scattering(comm, senders, salt, width=WIDTH):
    exchange, outgoing = Exchange(comm), numbers(comm.rank, salt, width * (comm.rank in senders))
    exchange.scatter(outgoing, outgoing.new_zeros(len(senders) * width), senders)
    return exchange


def check_slices(exchange, rank, senders, salt, width=WIDTH):
    for sender, arrived in zip(senders, exchange.wait(), strict=True):
        assert torch.equal(arrived, numbers(sender, salt, width).view(3, width)[rank])


def test_exchanges_in_flight_keep_apart_and_outlast_one_that_is_dropped():
    def rank_main(rank):
        init()
        comm, users = Communicator.of_all_ranks(own_group=False), torch.zeros(1)
        receiving = dist.irecv(users, (rank - 1) % 3)
        time.sleep(0.1 * (rank == 1))
        scattering(comm, [0, 1, 2], salt=9)
        gc.collect(0)
        cases = [([0, 1, 2], 0, WIDTH), ([2], 1, WIDTH), ([0, 2], 2, 5), ([0, 1], 3, 0)]
        exchanges = [scattering(comm, *case) for case in cases]
        full = torch.full((6,), complex(rank, -rank))
        gathering = Exchange(comm)
        gathering.gather(full)
        assert not gathering.wait()
        assert full.tolist() == [0, 0, 1 - 1j, 1 - 1j, 2 - 2j, 2 - 2j]
        for exchange, case in reversed(list(zip(exchanges, cases, strict=True))):
            check_slices(exchange, rank, *case)
        dist.send(torch.tensor([rank + 0.5]), (rank + 1) % 3)
        receiving.wait()
        return users.item()

    assert forked.values(3, rank_main) == [2.5, 0.5, 1.5]


def test_a_wait_for_an_exchange_reports_that_it_is_late_and_ends_on_ctrl_c_or_a_lost_rank():
    def rank_main(rank):
        vars(communicator).update(_POLL=timedelta(milliseconds=10), _LONG_WAIT_S=0.02)
        init()
        comm, other = Communicator.of_all_ranks(own_group=False), dist.new_group()
        late = []

        def release_the_others_at_last(waited_s):
            late.append(waited_s)
            if len(late) == 3:
                dist.barrier(other)

        if rank:
            dist.barrier(other)
        with comm.if_message_is_late(release_the_others_at_last if rank == 0 else lambda _: None):
            check_slices(scattering(comm, [0, 1, 2], 0, 5), rank, [0, 1, 2], 0, 5)
        if rank:
            dist.barrier(other)
            return os._exit(0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted, cut = (scattering(comm, [0, 1, 2], 0, 5) for _ in range(2))
        ctrl_c = comm.if_message_is_late(lambda _: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt), ctrl_c:
            interrupted.wait()
        dist.barrier(other, async_op=True)
        with pytest.raises(RuntimeError, match="lost contact with another rank in Run"):
            cut.wait()
        started_too_late = scattering(comm, [0, 1, 2], 0, 5)
        with pytest.raises(RuntimeError, match="lost contact with another rank in Run"):
            started_too_late.wait()
        return "done"

    first, *_ = forked.endings(3, rank_main)
    assert (first.code, first.value) == (0, "done"), first.trace


def test_across_hosts_uneven_parts_reach_every_rank_in_waves():
    def rank_main(rank):
        _network.host_identity = lambda: rank
        init()
        comm, counts = Communicator.of_all_ranks(own_group=False), []
        for sizes in (
            [(0, 70_001), (2, 3), (0, 0), (0, 1), (2, 32_768), (0, 40_000)],
            [(1, 10**6)],
        ):
            expected = [
                (owner, numbers(owner, n, size)[:size]) for n, (owner, size) in enumerate(sizes)
            ]
            parts = [(owner, each * (owner == rank)) for owner, each in expected]
            counts.append(
                len([comm.wait("a call", t) for t in comm.start_sharing("a call", parts)])
            )
            assert all(torch.equal(a[1], b[1]) for a, b in zip(parts, expected, strict=True))
        return counts

    assert forked.values(3, rank_main) == [[4, 16]] * 3
