"""What is known of a run, from one pass over its journal and a look at its checkpoints' names."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from samerun import _journal
from samerun._journal import Batch, Event
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.history import Curve, curves_of

_STATES = {"end": "finished", "stop": "stopped"}


class Summary:
    """docs/reference/cli.md describes the attributes that `as_json` returns."""

    def __init__(self, name: str) -> None:
        self.name, self.state, self.at_step = name, "unfinished", 0
        self.is_stopped_by_script = self.has_rounds = False
        self.until: int | None = None
        self.epoch: int | None = None
        self.time: float | None = None
        self.starts: list[int] = []  # the step of each
        self.world_sizes: list[dict[str, int]] = []
        self.conditions: dict[str, object] = {}
        self.command: list[str] = []  # the script and its arguments, if the journal has them
        self.start_from: str | None = None
        self.checkpoints: list[int] | None = None
        self.named_checkpoints: dict[str, int] = {}
        self.notes: list[dict[str, object]] = []
        self.curves: dict[str, Curve] = {}  # the columns of `samerun.history`
        self._has_diverged = False

    @property
    def restarts(self) -> list[int]:
        return self.starts[1:]

    def as_json(self) -> dict[str, object]:
        metrics = {
            name: {"step": int(curve.steps[-1]), "value": _journal.encode_float(curve.values[-1])}
            for name, curve in self.curves.items()
        }
        loss = metrics.pop("loss", {}).get("value")
        optional = {
            "metrics": metrics,
            "command": self.command,
            "start_from": self.start_from,
            "named_checkpoints": self.named_checkpoints,
        }
        return {
            "state": self.state,
            "at_step": self.at_step,
            "until": self.until,
            "epoch": self.epoch,
            "loss": loss,
            "time": self.time,
            "restarts": len(self.restarts),
            "world_sizes": self.world_sizes,
            "conditions": self.conditions,
            "checkpoints": self.checkpoints,
            "notes": self.notes,
            **{key: value for key, value in optional.items() if value},
        }

    def follow(self, journal: Path) -> Iterator[Batch]:
        """Yield the journal's batches, and take note of each."""
        for batch in _journal.read_batches(journal):
            for row in sorted([*_telling_steps(batch), *batch.events.items()]):
                if isinstance(row[1], Event):
                    self.time = row[1].time
                    self._add_event(row[1])
                else:
                    self._add_step(*row[1:])
            for line, _, time in batch.times[-1:].tolist():
                if line > max(batch.events, default=-1):
                    self.time = None if math.isnan(time) else time
            yield batch

    def _add_step(self, step: int, epoch: int, world_size: int, loss: float) -> None:
        self.state, self.at_step, self.epoch = "unfinished", step + 1, epoch
        if not self.world_sizes or self.world_sizes[-1]["world_size"] != world_size:
            self.world_sizes.append({"world_size": world_size, "first_step": step})
        self.world_sizes[-1]["last_step"] = step
        if not self._has_diverged and not math.isfinite(loss):
            self._has_diverged = True
            self._note(step, "loss", f"first loss that is not finite: {loss}")

    def _add_event(self, event: Event) -> None:
        fields = event.fields
        if event.name == "checkpoint":  # It is written while later steps run.
            self.at_step = max(self.at_step, event.at_step)
        else:
            self.is_stopped_by_script = fields.get("reason") == "run.stop()"
            state = _STATES.get("end" if self.is_stopped_by_script else event.name, "unfinished")
            self.at_step, self.state = event.at_step, state
        if event.name in ("start", "continue"):
            self.until = fields.get("until")
        if event.name == "start":
            self._add_start(event)
        elif event.name == "fallback":
            skipped = ", ".join(map(str, fields.get("skipped") or []))
            self._note(event.at_step, "fallback", f"fell back past damaged checkpoints: {skipped}")
        elif event.name == "change":
            self._note(event.at_step, "data", f"{fields.get('on_change')}: {fields.get('reason')}")
        elif event.name == "skip":
            self._note(event.at_step, "skip", f"skipped to step {fields.get('until')}")
        elif event.name == "stop":
            self._note(event.at_step, "stop", f"stopped by {fields.get('reason') or 'request'}")

    def _add_start(self, event: Event) -> None:
        step, fields = event.at_step, event.fields
        self.starts.append(step)
        self.conditions = dict(sorted((fields.get("conditions") or {}).items()))
        for name, (old, new) in sorted((fields.get("changed") or {}).items()):
            self._note(step, "changed", f"{name} changed from {old} to {new}")
        if (parent := fields.get("start_from")) and parent != self.start_from:
            self.start_from = parent
            self._note(step, "branch", f"branched from {parent}")
        if (arguments := fields.get("arguments")) is not None:
            before, self.command = self.command, [fields.get("script") or "", *map(str, arguments)]
            if before and before[1:] != self.command[1:]:
                was = shlex.join(before[1:]) or "none"
                self._note(step, "arguments", f"the arguments changed; they were {was}")

    def _note(self, at_step: int, kind: str, text: str) -> None:
        self.notes.append({"at_step": at_step, "kind": kind, "text": text})


def _telling_steps(batch: Batch) -> list[Any]:
    """Return the step lines that can leave a trace in a summary, as tuples.

    They are those beside an event, a change of size or a batch's end, and the first to diverge.
    """
    steps = batch.steps
    resized = np.flatnonzero(np.diff(steps["world_size"])) + 1
    cuts = np.concatenate([[0, len(steps)], resized, steps["line"].searchsorted([*batch.events])])
    diverged = np.flatnonzero(~np.isfinite(steps["loss"]))[:1]
    places = {*cuts.tolist(), *(cuts - 1).tolist(), *diverged.tolist()} - {-1, len(steps)}
    return list(steps[list(places)].tolist())


def summarise(path: Path) -> Summary:
    """Read the run in a folder or a journal. Raises ValueError or OSError if there is none."""
    journal, summary = _journal.find(path), Summary(str(path))
    _, summary.curves = curves_of(summary.follow(journal))
    if not summary.starts:
        raise ValueError(f"{journal} has no complete line. Try again once the run has started.")
    if _journal.read_rounds(journal, last=0):  # Each replica has its own epochs and batches.
        summary.has_rounds, summary.epoch = True, None
        summary.conditions.pop("micro_batch_size", None)
    # A journal under another name is a copy: the checkpoints beside it may be another run's.
    if journal.name.lower() == _journal.FILE_NAME:
        directory = CheckpointDirectory(journal.parent)
        summary.checkpoints, summary.named_checkpoints = directory.steps(), directory.named()
    return summary
