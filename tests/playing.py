"""Every rank played in this process, for tests of what a whole run sees."""

import json
from typing import NamedTuple

from hypothesis import HealthCheck, settings

import samerun as sr

from reading import plain


def seeded(examples):
    checks = [HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        suppress_health_check=checks,
    )


class Row(NamedTuple):
    step: int
    epoch: int
    source: str | None
    id: int
    value: object


def play(data, until, *, ranks=1, state=None, on_change="raise", **options):
    """Return the real rows of all ranks up to a step, in global order, and the state there."""
    placed, states = [], []
    for rank in range(ranks):
        world = sr.World(rank=rank, world_size=ranks)
        loader = sr.Loader(data, world=world, **options)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)), on_change=on_change)
        numbers = []
        for step in loader.steps(until):
            numbers.append(step.number)
            values, sources = _values(step.batch), step.sources or [None] * len(step.ids)
            columns = step.slots, step.mask, sources, step.ids.tolist(), values
            for slot, is_real, *row in zip(*columns, strict=True):
                if is_real:
                    placed.append(((step.number, slot), Row(step.number, step.epoch, *row)))
        states.append((numbers, loader.state_dict()))
        loader.close()
    assert states == [states[0]] * ranks
    return [row for _, row in sorted(placed, key=lambda each: each[0])], states[0][1]


def values(rows, source=None):
    return [row.value for row in rows if row.source == source]


def _values(batch):
    if not isinstance(batch, dict):
        return [plain(value) for value in batch]
    columns = map(_values, batch.values())
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
