"""Finding the fastest choice that fits, or else what would fit.

Blocks are recomputed in the order of the bytes that they free for each second, and units stay
gathered from the last one backward. The search tries every count of each under every sharding, with
the least offload that then fits. So spare memory goes to whichever saves most time.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from samerun._errors import counted
from samerun._samples.batches import map_leaves
from samerun._storage.sizes import show_size
from samerun.torch._planner.bandwidths import Bandwidths
from samerun.torch._planner.blocks import ROOT
from samerun.torch._planner.costs import SHARES, Choice, Costs, Machine, Sharding
from samerun.torch._planner.profile import Profile, Profiler, arrays_in

_MOST_COUNTS, _MOST_RANKS = 32, 4096
# The model of time is rough, so a plan that is harder to work with must be clearly faster.
_HANDICAPS: dict[Sharding, float] = {"replicated": 1.0, "ZeRO-1": 1.02, "FSDP2": 1.05}


def candidates(profile: Profile, machine: Machine) -> Iterator[tuple[Costs, Choice, range]]:
    """Yield each choice that keeps the bits, with the shares of state that it may offload."""
    takes_parts = "some tensors" not in profile.refusals
    shardings: list[Sharding] = ["replicated"]
    if machine.ranks > 1 and takes_parts:
        shardings.append("ZeRO-1")
        if "slices" not in profile.refusals and any(profile.passes.units.values()):
            shardings.append("FSDP2")
    recomputed = _first_few(_worth_recomputing(profile))
    is_cpu = machine.device_type == "cpu"
    for sharding in shardings:
        costs = Costs(profile, machine, sharding)
        gathered = _first_few([unit for unit in reversed(costs.units) if unit != ROOT])
        # Replicas do not offload: ZeRO-1 has the same conditions, and less to move.
        may_offload = takes_parts and (machine.ranks == 1 or sharding != "replicated")
        shares = range(SHARES + 1 if may_offload and costs.movable else 1)
        for blocks, units in itertools.product(recomputed, gathered):
            yield costs, Choice(sharding, blocks, units, trims_heap=is_cpu), shares
        if is_cpu:  # A heap that is left alone has holes, which nothing but room makes safe.
            yield costs, Choice(sharding, gathered=gathered[-1]), range(1)


def _first_few(names: Sequence[str]) -> list[tuple[str, ...]]:
    counts = {round(len(names) * each / _MOST_COUNTS) for each in range(_MOST_COUNTS + 1)}
    return [tuple(names[:count]) for count in sorted(counts)]


def _worth_recomputing(profile: Profile) -> list[str]:
    """Among equals, the earlier block is better: the last one is needed again at once."""
    # With measured rates, what fits could differ between two calls.
    passes, rates = profile.passes, Bandwidths()
    freed, seconds = Counter[str | None](), dict.fromkeys(passes.recomputable, 1e-9)
    for stored, again in zip(passes.stored, passes.recomputed, strict=True):
        if stored.event == "forward" and stored.name in seconds:
            freed[stored.name] += stored.change - again.change
            seconds[stored.name] += stored.flops / rates.compute + stored.moved / rates.memory
    useful = [name for name in seconds if freed[name] > 0]
    return sorted(useful, key=lambda name: -round(math.log2(freed[name] / seconds[name])))


def fastest(profile: Profile, machine: Machine, memory: int) -> Choice | None:
    best: tuple[float, Costs, Choice] | None = None
    for costs, choice, shares in candidates(profile, machine):
        handicap = _HANDICAPS[choice.sharding]
        if best and handicap * costs.seconds(choice) >= best[0]:
            continue
        offloading = (choice._replace(offloaded=share) for share in shares)
        if min(_ends(costs, choice, shares)) <= memory:
            choice = next(each for each in offloading if costs.peak(each) <= memory)
            seconds = handicap * costs.seconds(choice)
            best = (seconds, costs, choice) if not best or seconds < best[0] else best
    if best is None:
        return None
    _, costs, choice = best
    in_background = choice._replace(saves_in_background=True)
    has_room = machine.device_type == "cpu" or costs.checkpoint_bytes <= machine.host_memory
    if has_room and not choice.offloaded and costs.peak(in_background) <= memory:
        return in_background
    return choice


def _ends(costs: Costs, choice: Choice, shares: range) -> tuple[int, int]:
    """Return the peaks with no offload and with all. One of them is the least."""
    return costs.peak(choice), costs.peak(choice._replace(offloaded=shares[-1]))


def least_memory(profile: Profile, machine: Machine) -> int:
    found = candidates(profile, machine)
    return min(min(_ends(*each)) for each in found if not each[1].gathered)


def nothing_fits(profiler: Profiler, machine: Machine, memory: int, batch: object) -> ValueError:
    profile = profiler.profile
    least = least_memory(profile, machine)
    ways = [f'memory="{-(-least // 1_000_000)}MB" ({least:,} bytes is the least)']

    def fits_on(ranks: int) -> bool:
        return least_memory(profile, machine._replace(ranks=ranks)) <= memory

    # Two ranks may need more than one, but from there on each takes some of the load.
    more = range(machine.ranks + 1, _MOST_RANKS + 1)
    if more and fits_on(more[-1]):
        ways.append(f"{more[bisect.bisect_left(more, True, key=fits_on)]} ranks")
    elif machine.ranks > 1 and fits_on(1):
        ways.append("1 rank")
    with contextlib.suppress(Exception):  # The loss function may insist on this batch's size.
        if rows := _most_rows(profiler, machine, memory, batch):
            ways.append(f"a micro-batch of {counted(rows, 'row')} (which changes the bits)")
    return ValueError(
        f"No plan fits in {show_size(memory)} on {counted(machine.ranks, 'rank')}. One would with "
        f"{', or with '.join(ways)}. {' '.join(limits_of(profile, machine))}".strip()
    )


def _most_rows(profiler: Profiler, machine: Machine, memory: int, batch: object) -> int:
    arrays = arrays_in(batch)
    rows = len(arrays[0])

    def is_too_large(count: int) -> bool:
        cut = {id(array): array[:count] for array in arrays if len(array) == rows}
        passes = profiler.passes_of(map_leaves(lambda leaf: cut.get(id(leaf), leaf), batch))
        return least_memory(dataclasses.replace(profiler.profile, passes=passes), machine) > memory

    first = min(2, rows - 1)  # BatchNorm may refuse a single row.
    if first and not is_too_large(first):
        return first + bisect.bisect_left(range(first + 1, rows), True, key=is_too_large)
    return int(first == 2 and not is_too_large(1))


def limits_of(profile: Profile, machine: Machine) -> list[str]:
    """Say what the search leaves out to keep the bits."""
    lines = []
    if reason := profile.refusals.get("some tensors"):
        lines.append(f"Nothing is sharded or offloaded: {profile.optimizer} {reason}.")
    elif (reason := profile.refusals.get("slices")) and machine.ranks > 1:
        lines.append(f"FSDP2 is ruled out: {profile.optimizer} {reason}.")
    for verb, reasons in profile.passes.limits.items():
        if verb == "recomputed" or (machine.ranks > 1 and not profile.refusals):
            for reason, count in Counter(reasons.values()).items():
                name = next(name for name in sorted(reasons) if reasons[name] == reason)
                subject = repr(name) if name else "The model's root"
                subject += f", like {count - 1} more," if count > 1 else ""
                lines.append(f"{subject} cannot be {verb} by itself: {reason}.")
    return lines
