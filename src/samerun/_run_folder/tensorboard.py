"""A run's history as a TensorBoard event file.

The journal is the truth. Whenever the file could disagree with it, as after a restart, a new file
is written from the journal and the old one is deleted. So the folder holds each point once, and no
reader has to discard any. That takes a time in proportion to the run's length.
"""

from __future__ import annotations

import contextlib
import math
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from samerun._errors import import_extra
from samerun._journal import FILE_NAME, read_batches
from samerun._notices import notify
from samerun._run_folder.history import Curve, curves_of
from samerun._sources.formats.tfrecord.framing import framed

_NAME = "events.out.tfevents.{}.samerun"  # TensorBoard reads a folder's files in order of name.
_STEPS_AT_ONCE = 2048
_FLOAT32_MAX = 3.4028234663852886e38


def check_installed() -> None:
    import_extra("crc32c", "tfrecord", "tensorboard=True")


class EventFile:
    """The event file in one run's folder. If it cannot be written, training goes on without it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._file: BinaryIO | None = None
        self._step, self._row = -1, dict[str, float]()  # the last row in the file
        self._has_failed = False

    def begin_loop(self, step: int) -> None:
        """Make the file hold the journal's steps before `step`, and no others."""
        if not self._has_failed and (self._path is None or self._step >= step):
            with self._giving_up_on_errors():
                self._rewrite(step)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Add values that the journal has just got."""
        if self._has_failed:
            return
        row = self._row if step == self._step else {}
        # Compared as text, so that NaN equals itself.
        replaces = any(row[name].hex() != values[name].hex() for name in row.keys() & values)
        with self._giving_up_on_errors():
            if replaces or step < self._step or self._path is None:
                self._rewrite(step + 1)
            elif new := {name: value for name, value in values.items() if name not in row}:
                self._write(step, time.time(), _summary(new))
                self._step, self._row = step, row | new

    def close(self) -> None:
        """Release the file. A later write opens it again."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _rewrite(self, stop: int) -> None:
        journal = self._folder / FILE_NAME
        times, curves = curves_of(read_batches(journal) if journal.exists() else [])
        self.close()
        for old in self._folder.glob(_NAME.format("*")):
            old.unlink()
        self._path = self._folder / _NAME.format(time.time_ns())
        # A server that has read the old file forgets its points at this SessionLog.START.
        start = (times.values.min() if len(times.values) else 0) or time.time()
        self._write(0, start, _field(3, b"brain.Event:2"))
        self._write(0, start, _field(7, b"\x08\x01"))
        self._step, self._row = -1, {}
        for step, wall_time, row in _rows(times, curves):
            if step < stop:
                self._write(step, wall_time, _summary(row))
                self._step, self._row = step, row

    def _write(self, step: int, wall_time: float, content: bytes) -> None:
        """Append an `Event`, whose fields 1 and 2 are the time and the step."""
        assert self._path is not None
        if self._file is None:
            self._file = self._path.open("ab")
        event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + content
        self._file.writelines(framed(event))

    @contextlib.contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
            if self._file is not None:
                self._file.flush()
        except (OSError, ValueError) as error:
            self._has_failed = True
            with contextlib.suppress(OSError):
                self.close()
            notify(f"TensorBoard's event file is not kept up until the run starts again. {error}")


def _rows(times: Curve, curves: dict[str, Curve]) -> Iterator[tuple[int, float, dict[str, float]]]:
    """Yield each step with its time and its values."""
    for start in range(0, len(times.steps), _STEPS_AT_ONCE):
        steps = times.steps[start : start + _STEPS_AT_ONCE]
        columns = {name: curve.at(steps).to_pylist() for name, curve in curves.items()}
        for i, step in enumerate(steps.tolist()):
            row = {name: value for name, each in columns.items() if (value := each[i]) is not None}
            yield step, times.values[start + i], row


def _summary(values: Mapping[str, float]) -> bytes:
    """Encode `Event.summary`: a `Value` for each name, with a `tag` and a float `simple_value`."""
    parts = []
    for name, value in values.items():
        number = value * math.inf if abs(value) > _FLOAT32_MAX else value
        parts.append(_field(1, _field(1, name.encode()) + b"\x15" + struct.pack("<f", number)))
    return _field(5, b"".join(parts))


def _field(number: int, content: bytes) -> bytes:
    """Encode a protobuf field that holds a string or a message."""
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
