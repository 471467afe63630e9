"""Appending to a journal, and rewinding it for a resume."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Unpack

from samerun._compat import exists
from samerun._journal.lines import (
    FILE_NAME,
    FORMAT,
    MAX_LINE_BYTES,
    NAMES_PER_LINE,
    OWN_NAMES,
    DamageError,
    EventFields,
    EventName,
    LogLine,
    StepLine,
    encode_float,
    parse,
)
from samerun._journal.reader import cleaned, is_start, is_torn, read_line
from samerun._storage.atomic import replacing

_MOST_DROPPED_RETURNED = 250
_BLOCK_BYTES = 8 << 10
_STEP_NUMBER = re.compile(rb'\{"step": (\d{1,30}),')


class Journal:
    """Appends to the journal of one run folder. Only one process may write at a time.

    `require_lock` is called before each change, and raises if this is no longer that process.
    """

    def __init__(self, folder: Path, require_lock: Callable[[], None] = lambda: None) -> None:
        self.path, self._require_lock = Path(folder) / FILE_NAME, require_lock
        self._file: io.FileIO | None = None

    def step(self, line: StepLine, rates: Mapping[str, list[float | None]] | None = None) -> None:
        """Append a step line, with the present time. On OSError the journal is as it was.

        `rates` has the learning rate of each parameter group, by optimizer.
        """
        given = line._replace(time=None)._asdict()
        fields = {key: value for key, value in given.items() if value is not None}
        for key in fields.keys() & OWN_NAMES:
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
        while values := dict(itertools.islice(items, NAMES_PER_LINE)):
            # A release that does not know this event ignores it when reading. But since "step"
            # comes first, its rewind drops the line with that step, as ours does.
            self._append({"step": line.step, "event": "log", "values": values})

    def round(self, step: int, replicas: Sequence[str]) -> None:
        """Append who took part in a round of `Replicas`. Only its last line is not full."""
        for first in range(0, len(replicas) + 1, NAMES_PER_LINE):
            names = replicas[first : first + NAMES_PER_LINE]
            self._append({"step": step, "event": "round", "first": first, "replicas": names})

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
        kept = [[0, sys.maxsize]]  # stretches of the file
        with self.path.open("rb") as file:
            for start, stop, line in _dropped_lines(file, self.path, step):
                if kept[-1][0] == start:
                    kept[-1][0] = stop
                else:
                    kept[-1:] = [kept[-1][0], start], [stop, sys.maxsize]
                if len(dropped) < _MOST_DROPPED_RETURNED and stop - start < MAX_LINE_BYTES:
                    with contextlib.suppress(DamageError):
                        if isinstance(entry := parse(line, self.path), StepLine):
                            dropped.append(entry)
            size = kept[-1][1] = file.tell()
            kept = [[start, stop] for start, stop in kept if start < stop] or [[0, 0]]
            self._require_lock()
            if len(kept) > 1 or kept[0][0] > 0:
                self._rewrite(file, kept)
            elif kept[0][1] < size:
                os.truncate(self.path, kept[0][1])  # The usual case, and it needs no free space.
        return dropped

    def _rewrite(self, file: BinaryIO, kept: list[list[int]]) -> None:
        draft = self.path.with_name(f".{FILE_NAME}.rewind")
        with replacing(self.path, draft=draft), draft.open("wb") as copy:
            for start, stop in kept:
                for offset in range(start, stop, _BLOCK_BYTES):
                    copy.write(os.pread(file.fileno(), min(_BLOCK_BYTES, stop - offset), offset))
            with contextlib.suppress(OSError):  # Some shared file systems refuse chmod.
                shutil.copymode(self.path, draft)

    def _append(self, fields: dict[str, object]) -> None:
        self._require_lock()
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


def _dropped_lines(file: BinaryIO, path: Path, step: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start, the end and the bytes of each line that a rewind to `step` drops."""
    start, is_journal, has_content = 0, False, False
    while line := read_line(file):
        stop = start + len(line) if len(line) < MAX_LINE_BYTES else file.tell()
        line = cleaned(line)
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
        if not keep:
            yield start, stop, line
        start = stop
    if has_content and not is_journal:
        raise ValueError(
            f"{path} is not a samerun journal, and the run would write to it. "
            "Move it away, or give the run another folder."
        )
