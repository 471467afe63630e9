"""Reading a journal, and telling a torn last line from damage."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from samerun._compat import exists
from samerun._journal.lines import (
    FILE_NAME,
    MAX_LINE_BYTES,
    DamageError,
    Event,
    LogLine,
    StepLine,
    parse,
)

_OPENING = b'{"event": "start"'


def find(path: Path) -> Path:
    """Return the journal that `path` names: itself, or the one in that run folder."""
    if path.is_dir():
        if not (path / FILE_NAME).exists():
            raise ValueError(f"{path} holds no {FILE_NAME}. Pass the folder that was given to Run.")
        path = path / FILE_NAME
    elif not exists(path):
        raise ValueError(f"{path} does not exist. Pass a run's folder or its {FILE_NAME}.")
    if exists(path.with_name(f"{path.name}.000001")):
        raise ValueError(
            f"{path.parent} is a mirror, which holds a long journal in parts. To get it back, pass "
            "the mirror as mirror= to a Run with an empty folder. Or join the parts in another "
            f"folder, as in `cat MIRROR/{path.name}* > {path.name}`, and pass that file."
        )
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
        for number, (_, line) in enumerate(sized_lines(file), 1):
            if line.isspace():
                continue
            try:
                entry = parse(line, path)
                if not started and not is_start(entry):
                    raise DamageError('is not a "start" event')
            except DamageError as damage:
                if is_torn(line, started=started):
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


def sized_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line's size and bytes. An overlong line is truncated, but keeps its newline."""
    while line := file.readline(MAX_LINE_BYTES):
        size, rest = len(line), line
        while len(rest) == MAX_LINE_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(MAX_LINE_BYTES)
            size += len(rest)
        if size > len(line) and rest.endswith(b"\n"):
            line += b"\n"
        yield size, line.removeprefix(codecs.BOM_UTF8)


def is_start(entry: object) -> bool:
    return isinstance(entry, Event) and entry.name == "start"


def is_torn(line: bytes, *, started: bool) -> bool:
    """Say whether a line that does not parse is what an interrupted write leaves."""
    if line.endswith(b"\n") or b"\r" in line:
        return False
    written = line.rstrip(b"\0")  # A power cut can leave zeros where the data never arrived.
    return started or _OPENING.startswith(written[: len(_OPENING)])
