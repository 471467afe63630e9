"""One metric of a trial, read from its journal. The trial and its driver go by the same reading."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from samerun._compat import exists
from samerun._journal import FILE_NAME, Batch, Event, read_batches
from samerun._run_folder.history import Curve, curves_of
from samerun._storage.network_fs import revalidate


@dataclasses.dataclass
class MetricRecord:
    events: list[Event]
    curves: dict[str, Curve]
    metric: Curve
    """Its steps count those done since the trial's first, which is not step 0 in a branch."""

    @property
    def stop_reason(self) -> str:
        """The reason of the "stop" event after which no loop has begun, or ""."""
        events = [event for event in self.events if event.name != "checkpoint"]
        return events[-1].fields.get("reason", "") if events and events[-1].name == "stop" else ""

    def first_after(self, steps: int) -> tuple[int, float] | None:
        """Return the first value that was logged once `steps` steps were done, and when."""
        at = int(self.metric.steps.searchsorted(steps))
        if at == len(self.metric.steps):
            return None
        return int(self.metric.steps[at]), float(self.metric.values[at])


def read_metric(folder: Path, name: str) -> MetricRecord:
    """Read a run's journal. A folder that has none gives an empty record."""
    revalidate(folder / FILE_NAME)  # Another host may have written it.
    events: list[Event] = []

    def batches() -> Iterator[Batch]:
        if exists(folder / FILE_NAME):
            for batch in read_batches(folder / FILE_NAME):
                events.extend(batch.events.values())
                yield batch

    _, curves = curves_of(batches())
    curve, first_step = curves.get(name, Curve()), events[0].at_step if events else 0
    return MetricRecord(events, curves, Curve(curve.steps + 1 - first_step, curve.values))
