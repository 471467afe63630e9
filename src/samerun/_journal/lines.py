"""What the lines of a journal hold, and parsing one of them."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict, TypeVar, cast, get_args

import orjson

from samerun._errors import show

T = TypeVar("T")

FORMAT = 1
FILE_NAME = "journal.jsonl"
MAX_NAME_LENGTH = 1000
MAX_LINE_BYTES = 1 << 20
NAMES_PER_LINE = 64  # They fit even if each character of each name takes 12 bytes of JSON.
OWN_NAMES = ("loss", "learning_rate", "gradient_norm")
"""What a run records by itself. These are fields of `StepLine`."""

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


class DamageError(Exception):
    """Says what is wrong with one line."""


def encode_float(value: float) -> float | str:
    """Return a float as strict JSON can hold it.

    >>> encode_float(2.5), encode_float(-math.inf)
    (2.5, '-inf')
    """
    value = float(value)
    return value if math.isfinite(value) else repr(value)


def parse(line: bytes, path: Path) -> StepLine | LogLine | Event | None:
    """Return what a line holds, or None for an event that this version does not know."""
    fields = _fields(line)
    if fields.get("event") == "log":
        logged = _typed(fields, "values", dict)
        values = {name: _number(logged, name) for name in logged}
        return LogLine(_int64(fields, "step"), values, _time(fields))
    if "event" in fields:
        return _parse_event(fields, path)
    if "step" not in fields:
        raise DamageError('has neither "event" nor "step"')
    step, epoch = _int64(fields, "step"), _int64(fields, "epoch")
    loss, world_size = _number(fields, "loss"), _int64(fields, "world_size")
    samples, data = _typed(fields, "samples", str), _typed(fields, "data", str)
    gradient = _typed(fields, "gradient", str)
    rate = _number(fields, "learning_rate") if "learning_rate" in fields else None
    norm = _number(fields, "gradient_norm") if "gradient_norm" in fields else None
    return StepLine(
        step, epoch, loss, world_size, samples, data, gradient, _time(fields), rate, norm
    )


def parse_round(line: bytes, names_above: int) -> tuple[int, list[str]] | None:
    """Return a "round" line's step and replicas, given how many that round has had so far."""
    fields = _fields(line)
    if fields.get("event") != "round":
        return None
    if not all(type(name) is str for name in _typed(fields, "replicas", list)):
        raise _wrong(fields, "replicas", "a list of names")
    if _int64(fields, "first") != names_above:
        raise _wrong(fields, "first", f"{names_above}, so a line above it may be missing")
    return _int64(fields, "step"), _typed(fields, "replicas", list)


def _fields(line: bytes) -> dict[str, object]:
    try:
        # orjson is five times faster. But it refuses the surrogates that an event's path may hold.
        fields = orjson.loads(line) if line.startswith(b'{"step"') else json.loads(line.decode())
    except UnicodeDecodeError:
        raise DamageError("is not UTF-8 text") from None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        text = line.decode(errors="backslashreplace").strip()
        if "}\r{" in text:
            raise DamageError("holds several objects parted by CR, where each must end in LF")
        raise DamageError(f"is not one JSON object: {show(text)}")
    return fields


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


def _wrong(fields: dict[str, object], key: str, expected: str) -> DamageError:
    if key not in fields:
        return DamageError(f'has no "{key}"')
    return DamageError(f'has {show(fields[key])} for "{key}" in place of {expected}')


def _typed(fields: dict[str, object], key: str, kind: type[T]) -> T:
    value = fields.get(key)
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise _wrong(fields, key, _TYPE_NAMES[kind])
    return value


def _int64(fields: dict[str, object], key: str) -> int:
    value = fields.get(key)
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise _wrong(fields, key, _TYPE_NAMES[int])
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
