"""Reading a journal, and telling a torn last line from damage."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from samerun._compat import exists
from samerun._journal.lines import (
    FILE_NAME,
    MAX_LINE_BYTES,
    NAMES_PER_LINE,
    DamageError,
    Event,
    LogLine,
    StepLine,
    parse,
    parse_round,
)

_OPENING = b'{"event": "start"'
_TAIL_BYTES = 1 << 14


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


def read_all(path: Path) -> Iterator[StepLine | LogLine | Event]:
    """Yield a journal's steps, logged values and known events, leaving out a torn last line.

    Raises ValueError, naming the file and the line, at any other damage.
    """
    started, last_step = False, 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: read_line(file), b""), 1):
            entry = entry_of(line, number, path, started=started)
            if isinstance(entry, StepLine):
                if entry.step < last_step:
                    raise out_of_order(path, number, entry.step, last_step)
                last_step = entry.step
            if entry is not None:
                started = True
                yield entry
            if not line.endswith(b"\n"):  # The run may be about to write the rest of it.
                return


def read_rounds(path: Path, last: int = sys.maxsize) -> dict[int, list[str]]:
    """Return who took part in each whole round up to `last`. It raises as `read_all` does."""
    rounds, names, started = dict[int, list[str]](), list[str](), False
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: read_line(file), b""), 1):
            entry, line = entry_of(line, number, path, started=started), cleaned(line)
            started |= entry is not None
            if isinstance(entry, StepLine) and (entry.step >= last or not rounds):
                break  # A round's lines come before its step's, and a `Run` has none.
            try:
                found = None if entry or line.isspace() else parse_round(line, len(names))
            except DamageError as damage:
                if is_torn(line, started=started):
                    break
                raise ValueError(f"{path}, line {number} {damage}. Repair the file.") from None
            if found is not None:
                step, more = found
                names += map(sys.intern, more)  # A long run has each name very many times.
                if len(more) != NAMES_PER_LINE:
                    rounds[step], names = names, []
    return rounds


def last_steps(path: Path) -> list[StepLine]:
    """Return the step lines near the end of a journal, passing over any that is damaged."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = file.read().split(b"\n")[1:-1]  # The first may be cut, and the last torn.
    entries = []
    for line in lines:
        with contextlib.suppress(DamageError, ValueError):
            entries.append(parse(line, path))
    return [entry for entry in entries if isinstance(entry, StepLine)]


def entry_of(
    line: bytes, number: int, path: Path, *, started: bool
) -> StepLine | LogLine | Event | None:
    """Return what a line holds, or None if it is blank, torn or unknown. Raise if it is damaged."""
    if (line := cleaned(line)).isspace():
        return None
    try:
        entry = parse(line, path)
        if not started and not is_start(entry):
            raise DamageError('is not a "start" event')
    except DamageError as damage:
        if is_torn(line, started=started):
            return None
        problem = f"line {number} {damage}"
        if started:
            raise ValueError(f"{path}, {problem}. Repair or delete that line.") from None
        advice = f"Pass a run's folder or its {FILE_NAME}."
        raise ValueError(f"{path} is not a samerun journal: {problem}. {advice}") from None
    return entry


def out_of_order(path: Path, number: int, step: int, last_step: int) -> ValueError:
    return ValueError(
        f"{path}, line {number} has step {step} after step {last_step}. "
        "A journal holds one run, in order: restore the file as the run wrote it."
    )


def read_line(file: BinaryIO) -> bytes:
    """Read to the end of a line. Of an overlong one, return only the start and the newline."""
    line = rest = file.readline(MAX_LINE_BYTES)
    while len(rest) == MAX_LINE_BYTES and not rest.endswith(b"\n"):
        rest = file.readline(MAX_LINE_BYTES)
    return line + b"\n" if rest.endswith(b"\n") and not line.endswith(b"\n") else line


def cleaned(line: bytes) -> bytes:
    """Return a line without a byte-order mark, and shortened as by `read_line`."""
    if len(line) > MAX_LINE_BYTES:
        line = line[:MAX_LINE_BYTES] + b"\n" * line.endswith(b"\n")
    return line.removeprefix(codecs.BOM_UTF8)


def is_start(entry: object) -> bool:
    return isinstance(entry, Event) and entry.name == "start"


def is_torn(line: bytes, *, started: bool) -> bool:
    """Say whether a line that does not parse is what an interrupted write leaves."""
    if line.endswith(b"\n") or b"\r" in line:
        return False
    written = line.rstrip(b"\0")  # A power cut can leave zeros where the data never arrived.
    return started or _OPENING.startswith(written[: len(_OPENING)])
