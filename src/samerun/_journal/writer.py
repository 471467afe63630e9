"""Appending to a journal, and rewinding it for a resume."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Unpack

from samerun._compat import exists
from samerun._journal.lines import (
    FILE_NAME,
    FORMAT,
    MAX_LINE_BYTES,
    DamageError,
    EventFields,
    EventName,
    LogLine,
    StepLine,
    encode_float,
    parse,
)
from samerun._journal.reader import is_start, is_torn, sized_lines
from samerun._storage.atomic import replacing

_VALUES_PER_LINE = 64  # They fit even if each character of each name takes 12 bytes of JSON.
_MOST_DROPPED_RETURNED = 250
_STEP_NUMBER = re.compile(rb'\{"step": (\d{1,30}),')


class Journal:
    """Appends to the journal of one run folder. Only one process may write at a time."""

    def __init__(self, folder: Path) -> None:
        self.path = Path(folder) / FILE_NAME
        self._file: io.FileIO | None = None

    def step(self, line: StepLine, rates: Mapping[str, list[float | None]] | None = None) -> None:
        """Append a step line, with the present time. On OSError the journal is as it was.

        `rates` has the learning rate of each parameter group, by optimizer.
        """
        given = line._replace(time=None)._asdict()
        fields = {key: value for key, value in given.items() if value is not None}
        for key in fields.keys() & ("loss", "learning_rate", "gradient_norm"):
            fields[key] = encode_float(fields[key])
        if rates and sum(map(len, rates.values())) > 1:
            fields["learning_rates"] = {
                name: [None if rate is None else encode_float(rate) for rate in groups]
                for name, groups in rates.items()
            }
        self._append(fields)

    def log(self, line: LogLine) -> None:
        """Append values, on as many lines as they need."""
        items = ((name, encode_float(value)) for name, value in line.values.items())
        while values := dict(itertools.islice(items, _VALUES_PER_LINE)):
            # A release that does not know this event ignores it when reading. But since "step"
            # comes first, its rewind drops the line with that step, as ours does.
            self._append({"step": line.step, "event": "log", "values": values})

    def event(self, name: EventName, **fields: Unpack[EventFields]) -> None:
        """Append an event. On OSError the journal is as it was."""
        version = {"format": FORMAT} if name == "start" else {}
        self._append({"event": name, **version, **fields})

    def sync(self) -> None:
        """Wait until the lines appended so far are on the disk."""
        if self._file is not None:
            os.fsync(self._file.fileno())
        elif exists(self.path):
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        """Release the file. A later write opens it again."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def rewind(self, step: int) -> list[StepLine]:
        """Drop the step lines and logged values from `step` on, and a torn last line.

        Returns the first 250 dropped steps. Events stay, and so do damaged lines. A kill or a full
        disk leaves the old journal or the new one. Raises ValueError, with the file unchanged, if
        it has a newer format or is not a journal.
        """
        self.close()
        if not exists(self.path):
            return []
        dropped: list[StepLine] = []
        with self.path.open("rb") as file:
            cut, keeps_later_lines = None, False  # `cut` is where the first dropped line starts.
            for offset, size, keep in _plan_rewind(file, self.path, step):
                if keep:
                    keeps_later_lines = cut is not None
                    continue
                if cut is None:
                    cut = offset
                if len(dropped) < _MOST_DROPPED_RETURNED and size < MAX_LINE_BYTES:
                    with contextlib.suppress(DamageError):
                        line = parse(os.pread(file.fileno(), size, offset), self.path)
                        if isinstance(line, StepLine):
                            dropped.append(line)
            if keeps_later_lines:
                self._rewrite(file, step)
            elif cut is not None:
                os.truncate(self.path, cut)  # The usual case, and it needs no free space.
        return dropped

    def _rewrite(self, file: BinaryIO, step: int) -> None:
        draft = self.path.with_name(f".{FILE_NAME}.rewind")
        with replacing(self.path, draft=draft), draft.open("wb") as copy:
            for offset, size, keep in _plan_rewind(file, self.path, step):
                if keep:
                    for start in range(offset, offset + size, MAX_LINE_BYTES):
                        count = min(MAX_LINE_BYTES, offset + size - start)
                        copy.write(os.pread(file.fileno(), count, start))
            with contextlib.suppress(OSError):  # Some shared file systems refuse chmod.
                shutil.copymode(self.path, draft)

    def _append(self, fields: dict[str, object]) -> None:
        fields["time"] = round(time.time(), 3)
        line = json.dumps(fields, allow_nan=False).encode() + b"\n"
        if (file := self._file) is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self._file = io.FileIO(self.path, "a+")
            size = file.seek(0, os.SEEK_END)
            if size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\n" + line  # The last line lacks its newline.
        written = 0
        try:
            while written < len(line):
                written += os.write(file.fileno(), line[written:])
        except OSError as error:
            # Half a line would become damage in the middle once there is room again.
            with contextlib.suppress(OSError):
                file.truncate(file.seek(0, os.SEEK_END) - written)
            self.close()
            error.filename = str(self.path)
            raise


def _plan_rewind(file: BinaryIO, path: Path, step: int) -> Iterator[tuple[int, int, bool]]:
    """Yield each line's offset, its size, and whether a rewind to `step` keeps it."""
    file.seek(0)
    offset, is_journal, has_content = 0, False, False
    for size, line in sized_lines(file):
        # The regex is ten times faster than parsing JSON, and a resume waits for this scan.
        if is_journal and line.endswith(b"}\n") and (match := _STEP_NUMBER.match(line)):
            keep = int(match[1]) < step
        else:
            try:
                entry = parse(line, path)
            except DamageError:
                keep = not is_torn(line, started=is_journal)
            else:
                keep = not isinstance(entry, StepLine | LogLine) or entry.step < step
                is_journal |= isinstance(entry, StepLine) or is_start(entry)
            has_content |= keep and not line.isspace()
        yield offset, size, keep
        offset += size
    if has_content and not is_journal:
        raise ValueError(
            f"{path} is not a samerun journal, and the run would write to it. "
            "Move it away, or give the run another folder."
        )
