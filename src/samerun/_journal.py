"""Writing and reading a run's `journal.jsonl`, a stored format (docs/reference/journal.md).

Each line is one strict JSON object: a step, logged values or an event. The first line is a "start"
event, which names the format, and step numbers never go down. A line costs one `write`, so a kill
can tear only the last one. Nothing here holds the whole file in memory.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypedDict, TypeVar, Unpack, cast, get_args

from samerun._compat import exists
from samerun._errors import show
from samerun._storage.atomic import replacing

T = TypeVar("T")

FORMAT = 1
FILE_NAME = "journal.jsonl"
MAX_NAME_LENGTH = 1000

_MAX_LINE_BYTES = 1 << 20
_VALUES_PER_LINE = 64  # They fit even if each character of each name takes 12 bytes of JSON.
_MOST_DROPPED_RETURNED = 250
_OPENING = b'{"event": "start"'
_STEP_NUMBER = re.compile(rb'\{"step": (\d{1,30}),')
_TYPE_NAMES = {int: "a whole number", str: "a string", dict: "an object", list: "a list"}
_EVENT_TYPES: dict[str, type] = {
    "until": int,
    "world_size": int,
    "conditions": dict,
    "changed": dict,
    "script": str,
    "arguments": list,
    "start_from": str,
    "skipped": list,
    "reason": str,
}

EventName = Literal["start", "continue", "checkpoint", "fallback", "change", "skip", "stop", "end"]


class StepLine(NamedTuple):
    """One call of `backward`. `samples`, `data` and `gradient` are digests."""

    step: int
    epoch: int
    loss: float
    world_size: int
    samples: str
    data: str
    gradient: str
    time: float | None = None
    learning_rate: float | None = None
    gradient_norm: float | None = None


class LogLine(NamedTuple):
    """Numbers that belong to a step, by name. Unlike step lines, these can be out of order."""

    step: int
    values: dict[str, float]
    time: float | None = None


class EventFields(TypedDict, total=False):
    """The fields of events. All have `at_step`; docs/reference/journal.md lists the others."""

    at_step: int
    until: int | None
    world_size: int
    conditions: dict[str, object]
    changed: dict[str, list[object]]
    """The old and the new value of each condition that differs from the checkpoint's."""
    script: str
    arguments: list[str]
    start_from: str
    skipped: list[str]
    on_change: str
    reason: str


class Event(NamedTuple):
    """Something that happened between steps. `fields` is the whole line."""

    name: EventName
    at_step: int
    time: float | None
    fields: EventFields


class _DamageError(Exception):
    """Says what is wrong with one line."""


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
            fields[key] = encode_loss(fields[key])
        if rates and sum(map(len, rates.values())) > 1:
            fields["learning_rates"] = {
                name: [rate and encode_loss(rate) for rate in each] for name, each in rates.items()
            }
        self._append(fields)

    def log(self, line: LogLine) -> None:
        """Append values, on as many lines as they need."""
        items = ((name, encode_loss(value)) for name, value in line.values.items())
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
                if len(dropped) < _MOST_DROPPED_RETURNED and size < _MAX_LINE_BYTES:
                    with contextlib.suppress(_DamageError):
                        line = _parse(os.pread(file.fileno(), size, offset), self.path)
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
                    for start in range(offset, offset + size, _MAX_LINE_BYTES):
                        count = min(_MAX_LINE_BYTES, offset + size - start)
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


def encode_loss(loss: float) -> float | str:
    """Return a loss, or another float, as strict JSON can hold it.

    >>> encode_loss(2.5), encode_loss(-math.inf)
    (2.5, '-inf')
    """
    loss = float(loss)
    return loss if math.isfinite(loss) else repr(loss)


def find(path: Path) -> Path:
    """Return the journal that `path` names: itself, or the one in that run folder."""
    if path.is_dir():
        if not (path / FILE_NAME).exists():
            raise ValueError(f"{path} holds no {FILE_NAME}. Pass the folder that was given to Run.")
        return path / FILE_NAME
    if not exists(path):
        raise ValueError(f"{path} does not exist. Pass a run's folder or its {FILE_NAME}.")
    return path


def read(path: Path) -> Iterator[StepLine | Event]:
    """Yield what `read_all` does, but for logged values."""
    return (entry for entry in read_all(path) if not isinstance(entry, LogLine))


def read_all(path: Path) -> Iterator[StepLine | LogLine | Event]:
    """Yield a journal's steps, logged values and known events, leaving out a torn last line.

    Raises ValueError, naming the file and the line, at any other damage.
    """
    started, last_step = False, 0
    with path.open("rb") as file:
        for number, (_, line) in enumerate(_lines(file), 1):
            if line.isspace():
                continue
            try:
                entry = _parse(line, path)
                if not started and not _is_start(entry):
                    raise _DamageError('is not a "start" event')
            except _DamageError as damage:
                if _is_torn(line, started=started):
                    return
                problem = f"line {number} {damage}"
                if started:
                    raise ValueError(f"{path}, {problem}. Repair or delete that line.") from None
                advice = f"Pass a run's folder or its {FILE_NAME}."
                raise ValueError(f"{path} is not a samerun journal: {problem}. {advice}") from None
            started = True
            if isinstance(entry, StepLine):
                if entry.step < last_step:
                    raise ValueError(
                        f"{path}, line {number} has step {entry.step} after step {last_step}. "
                        "A journal holds one run, in order: restore the file as the run wrote it."
                    )
                last_step = entry.step
            if entry is not None:
                yield entry


def _plan_rewind(file: BinaryIO, path: Path, step: int) -> Iterator[tuple[int, int, bool]]:
    """Yield each line's offset, its size, and whether a rewind to `step` keeps it."""
    file.seek(0)
    offset, is_journal, has_content = 0, False, False
    for size, line in _lines(file):
        # The regex is ten times faster than parsing JSON, and a resume waits for this scan.
        if is_journal and line.endswith(b"}\n") and (match := _STEP_NUMBER.match(line)):
            keep = int(match[1]) < step
        else:
            try:
                entry = _parse(line, path)
            except _DamageError:
                keep = not _is_torn(line, started=is_journal)
            else:
                keep = not isinstance(entry, StepLine | LogLine) or entry.step < step
                is_journal |= isinstance(entry, StepLine) or _is_start(entry)
            has_content |= keep and not line.isspace()
        yield offset, size, keep
        offset += size
    if has_content and not is_journal:
        raise ValueError(
            f"{path} is not a samerun journal, and the run would write to it. "
            "Move it away, or give the run another folder."
        )


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line's size and bytes. An overlong line is truncated, but keeps its newline."""
    while line := file.readline(_MAX_LINE_BYTES):
        size, rest = len(line), line
        while len(rest) == _MAX_LINE_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(_MAX_LINE_BYTES)
            size += len(rest)
        if size > len(line) and rest.endswith(b"\n"):
            line += b"\n"
        yield size, line.removeprefix(codecs.BOM_UTF8)


def _is_start(entry: object) -> bool:
    return isinstance(entry, Event) and entry.name == "start"


def _is_torn(line: bytes, *, started: bool) -> bool:
    """Say whether a line that does not parse is what an interrupted write leaves."""
    if line.endswith(b"\n") or b"\r" in line:
        return False
    written = line.rstrip(b"\0")  # A power cut can leave zeros where the data never arrived.
    return started or _OPENING.startswith(written[: len(_OPENING)])


def _parse(line: bytes, path: Path) -> StepLine | LogLine | Event | None:
    """Return what a line holds, or None for an event that this version does not know."""
    try:
        fields = json.loads(line.decode())
    except UnicodeDecodeError:
        raise _DamageError("is not UTF-8 text") from None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        text = line.decode().strip()
        if "}\r{" in text:
            raise _DamageError("holds several objects parted by CR, where each must end in LF")
        raise _DamageError(f"is not one JSON object: {show(text)}")
    if fields.get("event") == "log":
        logged = _typed(fields, "values", dict)
        values = {name: _number(logged, name) for name in logged}
        return LogLine(_typed(fields, "step", int), values, _time(fields))
    if "event" in fields:
        return _parse_event(fields, path)
    if "step" not in fields:
        raise _DamageError('has neither "event" nor "step"')
    step, epoch = _typed(fields, "step", int), _typed(fields, "epoch", int)
    loss, world_size = _number(fields, "loss"), _typed(fields, "world_size", int)
    samples, data, gradient = (_typed(fields, key, str) for key in ("samples", "data", "gradient"))
    rate = _number(fields, "learning_rate") if "learning_rate" in fields else None
    norm = _number(fields, "gradient_norm") if "gradient_norm" in fields else None
    return StepLine(
        step, epoch, loss, world_size, samples, data, gradient, _time(fields), rate, norm
    )


def _parse_event(fields: dict[str, object], path: Path) -> Event | None:
    name = _typed(fields, "event", str)
    if name not in get_args(EventName):
        return None
    if name == "start" and _typed(fields, "format", int) > FORMAT:
        raise ValueError(
            f"{path} has journal format {fields['format']}, but this version of samerun reads "
            f"up to format {FORMAT}. Upgrade samerun."
        )
    for key, kind in _EVENT_TYPES.items():
        if fields.get(key) is not None:
            _typed(fields, key, kind)
    checked = cast(EventFields, fields)
    for change in (checked.get("changed") or {}).values():
        if not isinstance(change, list) or len(change) != 2:
            raise _wrong(fields, "changed", "[old, new] pairs")
    return Event(cast(EventName, name), _typed(fields, "at_step", int), _time(fields), checked)


def _wrong(fields: dict[str, object], key: str, expected: str) -> _DamageError:
    if key not in fields:
        return _DamageError(f'has no "{key}"')
    return _DamageError(f'has {show(fields[key])} for "{key}" in place of {expected}')


def _typed(fields: dict[str, object], key: str, kind: type[T]) -> T:
    value = fields.get(key)
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise _wrong(fields, key, _TYPE_NAMES[kind])
    return value


def _number(fields: dict[str, object], key: str) -> float:
    value = fields.get(key)
    if type(value) is float or (type(value) is str and value in ("nan", "inf", "-inf")):
        return float(value)
    if type(value) is int and abs(value) < 1e308:  # Tools such as jq rewrite 2.0 as 2.
        return float(value)
    raise _wrong(fields, key, 'a number, "nan", "inf" or "-inf"')


def _time(fields: dict[str, object]) -> float | None:
    # No result depends on the time, so a line whose time was removed or reworded is still good.
    value = fields.get("time")
    if (type(value) is int or type(value) is float) and 0 <= value < 1e11:
        return float(value)
    return None
