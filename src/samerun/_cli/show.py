"""`samerun show RUN`: a run's progress, history and loss curve, from its journal and folder."""

from __future__ import annotations

import argparse
import array
import dataclasses
import itertools
import math
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from samerun import _journal
from samerun._cli.terminal import print_json, print_lines, step_range
from samerun._errors import counted
from samerun._journal import Event, StepLine
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._storage.paths import local_path

_LABELS = {"tf32": "reduced float32 precision:", "warn_only": "nondeterministic kernels only warn:"}
_STATES = {"end": "finished", "stop": "stopped"}
_PLOT_ROWS = 12
_BRAILLE_BLANK = 0x2800
_BRAILLE_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_LABEL_WIDTH = len("-1.234e+100")


@dataclasses.dataclass
class _RunSummary:
    """The report. Its fields are those of `--json`."""

    state: str = "unfinished"
    at_step: int = 0
    until: int | None = None
    epoch: int | None = None
    loss: float | str | None = None
    time: float | None = None
    restarts: int = 0
    world_sizes: list[dict[str, int]] = dataclasses.field(default_factory=list)
    conditions: dict[str, object] = dataclasses.field(default_factory=dict)
    checkpoints: list[int] | None = None
    notes: list[dict[str, object]] = dataclasses.field(default_factory=list)

    def add_step(self, line: StepLine) -> None:
        self.state, self.at_step = "unfinished", line.step + 1
        self.epoch, self.loss = line.epoch, _journal.encode_loss(line.loss)
        if not self.world_sizes or self.world_sizes[-1]["world_size"] != line.world_size:
            self.world_sizes.append({"world_size": line.world_size, "first_step": line.step})
        self.world_sizes[-1]["last_step"] = line.step

    def add_event(self, event: Event) -> None:
        fields = event.fields
        if event.name == "checkpoint":  # It is written while later steps run.
            self.at_step = max(self.at_step, event.at_step)
        else:
            self.at_step, self.state = event.at_step, _STATES.get(event.name, "unfinished")
        if event.name in ("start", "continue"):
            self.until = fields.get("until")
        if event.name == "start":
            self.conditions = dict(sorted((fields.get("conditions") or {}).items()))
            for name, (old, new) in sorted((fields.get("changed") or {}).items()):
                self.note(event.at_step, "changed", f"{name} changed from {old} to {new}")
        elif event.name == "fallback":
            skipped = ", ".join(map(str, fields.get("skipped") or []))
            self.note(event.at_step, "fallback", f"fell back past damaged checkpoints: {skipped}")
        elif event.name == "change":
            self.note(event.at_step, "data", f"{fields.get('on_change')}: {fields.get('reason')}")
        elif event.name == "skip":
            self.note(event.at_step, "skip", f"skipped to step {fields.get('until')}")
        elif event.name == "stop":
            self.note(event.at_step, "stop", f"stopped by {fields.get('reason') or 'request'}")

    def note(self, at_step: int, kind: str, text: str) -> None:
        self.notes.append({"at_step": at_step, "kind": kind, "text": text})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", help="a run's folder, or its journal")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, no plot")


def run(args: argparse.Namespace) -> int:
    path = local_path(args.path, "RUN")
    summary, steps, losses = _summarise(_journal.find(path))
    if args.json:
        print_json(dataclasses.asdict(summary))
        return 0
    print_lines(f"{label:13}{text}" for label, text in _rows(path, summary))
    width, encoding = shutil.get_terminal_size().columns, getattr(sys.stdout, "encoding", None)
    if curve := plot(steps, losses, width=width, encoding=encoding or "ascii"):
        print_lines(["", *curve])
    return 0


def _summarise(path: Path) -> tuple[_RunSummary, list[int], array.array[float]]:
    summary, steps, losses = _RunSummary(), [], array.array("d")
    starts, diverged = 0, False
    for entry in _journal.read(path):
        summary.time = entry.time
        if isinstance(entry, Event):
            if entry.name == "start":
                starts += 1
            summary.add_event(entry)
            continue
        summary.add_step(entry)
        steps.append(entry.step)
        losses.append(entry.loss)
        if not diverged and not math.isfinite(entry.loss):
            diverged = True
            summary.note(entry.step, "loss", f"first loss that is not finite: {entry.loss}")
    if not starts:
        raise ValueError(f"{path} has no complete line. Try again once the run has started.")
    summary.restarts = starts - 1
    # A journal under another name is a copy: the checkpoints beside it may be another run's.
    if path.name.lower() == _journal.FILE_NAME:
        summary.checkpoints = CheckpointDirectory(path.parent).steps()
    return summary, steps, losses


def _rows(path: Path, summary: _RunSummary) -> Iterator[tuple[str, str]]:
    yield "Run", str(path)
    done = counted(summary.at_step, "step")
    if summary.until:
        percent = 100 * summary.at_step // summary.until
        done = f"{summary.at_step:,} of {counted(summary.until, 'step')} ({percent}%)"
    state = "running or killed" if summary.state == "unfinished" else summary.state
    yield "Progress", f"{done}, {state}"
    if summary.loss is not None:
        yield "Last loss", f"{float(summary.loss):.6g}, in epoch {summary.epoch}"
    if summary.time is not None:
        yield "Last write", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(summary.time))
    yield "Restarts", str(summary.restarts)
    for index, span in enumerate(summary.world_sizes):
        steps = step_range(span["first_step"], span["last_step"])
        yield "" if index else "World size", f"{span['world_size']} at {steps}"
    if summary.conditions:
        named = [f"{_LABELS.get(key, key)} {value}" for key, value in summary.conditions.items()]
        yield "Conditions", "; ".join(named)
    if summary.checkpoints is not None:
        yield "Checkpoints", ", ".join(map(str, summary.checkpoints)) or "none"
    for index, note in enumerate(summary.notes):
        yield "" if index else "Notes", f"step {note['at_step']}: {note['text']}"


def plot(steps: Sequence[int], losses: Sequence[float], *, width: int, encoding: str) -> list[str]:
    """Plot `losses` against ascending `steps`, in lines of at most `width` characters.

    The grid has 2 by 4 dots to a character in Braille, or one in ASCII. Steps that fall in one
    column of dots are averaged. A `!` on the axis marks losses that are NaN or infinite.
    """
    braille = bool(chr(_BRAILLE_BLANK).encode(encoding, "ignore"))
    across, down = (2, 4) if braille else (1, 1)
    columns = width - _LABEL_WIDTH - 2
    if not steps or columns < 2:
        return []
    means, not_finite = _average(steps, losses, columns * across)
    if not means:
        return []
    low, high = min(means.values()), max(means.values())
    span = high / 2 - low / 2  # Halved, since the difference of two floats can overflow.
    rows = _PLOT_ROWS if span else 1
    points = [
        (x, round((high / 2 - mean / 2) / span * (rows * down - 1)) if span else 0)
        for x, mean in means.items()
    ]
    cells = [[0] * columns for _ in range(rows)]
    for x, y in _join(points, not_finite):
        cells[y // down][x // across] |= _BRAILLE_BITS[x % across][y % down]

    labels = {0: f"{high:.4g}", rows - 1: f"{low:.4g}"}
    lines = []
    for row in range(rows):
        dots = [chr(_BRAILLE_BLANK + cell) if braille else "*" for cell in cells[row]]
        text = "".join(dot if cell else " " for dot, cell in zip(dots, cells[row], strict=True))
        lines.append(f"{labels.get(row, ''):>{_LABEL_WIDTH}} |{text.rstrip()}")
    marked = {x // across for x in not_finite}
    axis = "".join("!" if column in marked else "-" for column in range(columns))
    lines.append(f"{'':{_LABEL_WIDTH}} +{axis}")
    first, last = str(steps[0]), str(steps[-1])
    ticks = first if first == last else f"{first} {last:>{max(0, columns - len(first) - 1)}}"
    lines.append(f"{'step':>{_LABEL_WIDTH}}  {ticks if len(ticks) <= columns else ''}")
    return lines


def _average(
    steps: Sequence[int], losses: Sequence[float], dots: int
) -> tuple[dict[int, float], set[int]]:
    """Return each column's mean finite loss, and the columns with a loss that is not finite."""
    first, span = steps[0], max(1, steps[-1] - steps[0])
    means, not_finite = {}, set()
    pairs = zip(steps, losses, strict=True)
    for x, group in itertools.groupby(pairs, lambda pair: (pair[0] - first) * (dots - 1) // span):
        values = [loss for _, loss in group]
        finite = [loss for loss in values if math.isfinite(loss)]
        if finite:
            # Clamped, so that rounding cannot give a flat curve a shape.
            mean = sum(loss / len(finite) for loss in finite)
            means[x] = min(max(mean, min(finite)), max(finite))
        if len(finite) < len(values):
            not_finite.add(x)
    return means, not_finite


def _join(points: list[tuple[int, int]], not_finite: set[int]) -> Iterator[tuple[int, int]]:
    """Yield the points and the lines between them, except across a loss that is not finite."""
    yield from points
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        if not_finite.isdisjoint(range(x0 + 1, x1)):
            length = max(x1 - x0, abs(y1 - y0))
            for i in range(1, length):
                yield x0 + round((x1 - x0) * i / length), y0 + round((y1 - y0) * i / length)
