"""The parameters of a sweep. A tuner sees each range as [0, 1], and the script sees text."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Params = dict[str, str]
"""Each parameter's value, exactly as the script gets it."""
Points = NDArray[np.float64]
"""A column for each parameter, with numbers from 0 to 1."""

_NAME = re.compile(r"\+{0,2}[^\W\d][\w./@-]*")  # Hydra adds a key with `+`.
_COMMA = re.compile(r",(?![^\[\]]*\])")  # outside square brackets
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_FORMS = (
    "Write lr=log:1e-5:1e-2, dropout=0:0.3, layers=int:2:8, width=logint:32:512 or act=relu,gelu"
)
_DIGITS = 4


@dataclasses.dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]

    def values(self) -> Sequence[object]:
        return self.texts

    def text(self, place: float) -> str:
        return self.texts[min(int(place * len(self.texts)), len(self.texts) - 1)]

    def place(self, text: str) -> float:
        return (self.texts.index(text) + 0.5) / len(self.texts)


@dataclasses.dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    is_log: bool
    is_integer: bool

    def values(self) -> Sequence[object]:
        """Return all values, or none if they are not whole numbers."""
        return range(int(self.low), int(self.high) + 1) if self.is_integer else ()

    def text(self, place: float) -> str:
        """Return a value with about four digits of the range, which is short enough to read."""
        start, stop = self._ends()
        value = start * (1 - place) + stop * place
        value = math.exp(value) if self.is_log else value
        if self.is_integer:
            return str(int(min(max(round(value), self.low), self.high)))
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        rounded = float(f"{value:.{_DIGITS + int(math.log10(max(narrowness, 1)))}g}")
        return repr(min(max(rounded, self.low), self.high))

    def place(self, text: str) -> float:
        start, stop = self._ends()
        return ((math.log(float(text)) if self.is_log else float(text)) - start) / (stop - start)

    def _ends(self) -> tuple[float, float]:
        margin = 0.5 if self.is_integer else 0  # So the ends get their share of the draws.
        low, high = self.low - margin, self.high + margin
        return (math.log(low), math.log(high)) if self.is_log else (low, high)


Range = Choices | Interval


class Space:
    """Parses each `--param NAME=RANGE`, or raises ValueError.

    >>> Space(["lr=log:1e-4:1", "layers=int:1:4", "sizes=[8,8],[16]"]).params([0.5, 0.99, 0])
    {'lr': '0.01', 'layers': '4', 'sizes': '[8,8]'}
    """

    def __init__(self, params: Sequence[str]) -> None:
        self.ranges: dict[str, Range] = {}
        for param in params:
            name, _, text = param.partition("=")
            try:
                if not _NAME.fullmatch(name) or not text:
                    raise ValueError(f"is not a name, then `=`, then a range. {_FORMS}")
                if name in self.ranges:
                    raise ValueError(f"repeats the name {name!r}. Give each parameter one range")
                self.ranges[name] = _range(text)
            except ValueError as error:
                raise ValueError(f"--param {param!r} {error}.") from None

    @property
    def size(self) -> int | None:
        """The number of different settings, or None if a range has fractions."""
        return math.prod(len(each.values()) for each in self.ranges.values()) or None

    def setting(self, number: int) -> Params:
        """Return one of `size` settings. The last parameter changes fastest."""
        params = dict.fromkeys(self.ranges, "")
        for name, each in reversed(self.ranges.items()):
            number, index = divmod(number, len(each.values()))
            params[name] = str(each.values()[index])
        return params

    def params(self, point: Sequence[float] | Points) -> Params:
        pairs = zip(self.ranges.items(), point, strict=True)
        return {name: each.text(float(place)) for (name, each), place in pairs}

    def points(self, settings: Sequence[Params]) -> Points:
        places = [[each.place(one[name]) for name, each in self.ranges.items()] for one in settings]
        return np.array(places, np.float64).reshape(len(settings), len(self.ranges))


def typed(text: str) -> int | float | str:
    """Return a value as a number, if JSON would read it as one.

    >>> [typed(text) for text in ("64", "1e-3", "007", "relu")]
    [64, 0.001, '007', 'relu']
    """
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _range(text: str) -> Range:
    kind, _, rest = text.partition(":")
    is_named = kind in ("log", "int", "logint") and bool(rest)
    if is_named or (":" in text and "," not in text):
        return _interval(kind if is_named else "", rest if is_named else text)
    texts = _COMMA.split(text.removesuffix(","))
    if "" in texts:
        raise ValueError("has an empty value. Remove the extra comma")
    if len(set(texts)) < len(texts):
        raise ValueError("lists a value twice, and both trials would be the same run. Remove one")
    return Choices(tuple(texts))


def _interval(kind: str, ends: str) -> Interval:
    is_log, is_integer = "log" in kind, "int" in kind
    try:
        low, high = map(int if is_integer else float, ends.split(":"))
    except ValueError:
        numbers = "whole numbers" if is_integer else "numbers"
        raise ValueError(
            f"is not a range between two {numbers}. {_FORMS}. End a lone text with a comma"
        ) from None
    if not -1e300 < low < high < 1e300 or (is_integer and max(-low, high) > 1 << 52):
        raise ValueError(
            "needs two finite ends, the lower one first. For one value, pass only that"
        )
    if is_log and low <= 0:
        raise ValueError("is logarithmic, so it must start above 0")
    return Interval(low, high, is_log, is_integer)
