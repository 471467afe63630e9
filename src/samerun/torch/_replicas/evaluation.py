"""Totals for each of several loaders, each computed on one rank that has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from samerun._errors import check_callable
from samerun._loader.loader import Loader, core_of
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._evaluate import Metrics, check_has_totals, evaluate
from samerun.torch._replicas.roster import Roster, ranks_by_name, require_same_data, whole_loaders
from samerun.torch._state.layout import Layout

_CALL = "Replicas.evaluate"


def evaluate_each(
    layout: Layout,
    roster: Roster,
    loaders: Mapping[str, Loader | None],
    fn: Metrics,
    own_weights: Callable[[str], AbstractContextManager[None]] | None,
) -> dict[str, dict[Any, Any]]:
    """`own_weights`, if given, puts a replica's own weights into the model, at its home."""
    comm, alone = layout.topology.comm, Layout(layout.state, Topology(None, Communicator.alone()))
    copies: dict[str, Loader] = {}

    def list_own() -> list[str]:
        check_callable("fn", fn)
        copies.update(whole_loaders(loaders))
        return list(copies)

    def evaluate_own() -> dict[str, dict[Any, Any]]:
        if unknown := [name for name in loaders if name not in ranks and name not in roster.down]:
            raise ValueError(f"evaluate() got None for {unknown[0]!r} on all ranks. Pass a Loader.")
        totals = {}
        for number, (name, able) in enumerate(ranks.items()):
            if 1 < len(able) < comm.size:
                raise ValueError(
                    f"evaluate() got a loader for {name!r} on the ranks {able}. Pass it on one "
                    "rank, or the same on all."
                )
            is_at_home = roster.homes.get(name) in able
            if own_weights and not is_at_home:
                raise ValueError(
                    f"own_weights=True cannot score {name!r}. Name each loader after a replica, "
                    "and pass it on the rank that trains that replica."
                )
            if comm.rank == (roster.homes[name] if is_at_home else able[number % len(able)]):
                check_has_totals(core_of(copies[name]))
                with own_weights(name) if own_weights else nullcontext():
                    totals[name] = evaluate(alone, copies[name], fn)
        return totals

    ranks = ranks_by_name(comm.on_all(_CALL, list_own))
    everywhere = {n: core_of(copies[n]) for n, able in ranks.items() if len(able) == comm.size}
    require_same_data(comm, _CALL, everywhere)
    totals = {name: each for own in comm.on_all(_CALL, evaluate_own) for name, each in own.items()}
    return dict(sorted(totals.items()))
