import pytest

from samerun.torch import init
from samerun.torch._comm.communicator import Communicator

import forked


def test_messages_of_any_size_and_failures_reach_every_rank():
    def rank_main(rank):
        init()
        comm = Communicator.of_all_ranks(own_group=False)
        for size in (0, 900, 1000, 5000):
            assert comm.on_all("a call", lambda size=size: "x" * size * rank) == ["", "x" * size]
        assert comm.on_first("a call", lambda: None) is None
        with pytest.raises(ValueError, match="invalid literal") as raised:
            comm.on_all("a call", lambda: int("01x"[2 * rank]))
        assert hasattr(raised.value, "caused_by_another_rank") == (rank == 0)
        with pytest.raises(RuntimeError, match=f"Rank {rank} is in call {rank}, but rank"):
            comm.all_gather(f"call {rank}", None)

    forked.values(2, rank_main)
