"""The options of `samerun.read`, checked."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from samerun._errors import check_choice, check_int, show
from samerun._storage.limits import NO_LIMITS, Limits
from samerun._storage.paths import absolute, as_text, is_url


@dataclass(frozen=True, kw_only=True)
class Options:
    columns: tuple[str, ...] | None = None
    fill: Mapping[str, object] = field(default_factory=dict)
    images: str = "array"
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    text_columns: tuple[str, ...] | None = None
    index: str | None = None
    limits: Limits = field(default_factory=Limits)
    split: str | None = field(default=None, repr=False)
    image_columns: tuple[str, ...] | None = field(default=None, repr=False)

    @classmethod
    def checked(cls, *, check_limits: bool = True, **given: Any) -> Options:
        check_choice("check_limits", check_limits, (True, False))
        check_choice("images", given.get("images", "array"), ("array", "bytes", "pil"))
        check_choice("decimal", given.get("decimal"), (".", ",", None))
        check_choice("header", given.get("header"), (True, False, None))
        options = {name: _checked(name, each) for name, each in given.items() if each is not None}
        return cls(**options, limits=Limits() if check_limits else NO_LIMITS)

    def version(self) -> object:
        """Return a value whose `repr` differs between options that give different samples."""
        # Pickled, because the `repr` of a long array leaves out its middle.
        fill = cloudpickle.dumps(self.fill) if self.fill else None
        version = replace(self, index=None, fill={}), fill
        # These two are included only if set, so that cache keys of earlier releases stay valid.
        later = self.split, self.image_columns
        return (*version, later) if any(later) else version

    def narrowed(self, names: Sequence[str]) -> Options:
        fill = {name: value for name, value in self.fill.items() if name in names}
        images = tuple(name for name in self.image_columns or () if name in names)
        return replace(self, columns=tuple(names), fill=fill, image_columns=images or None)

    def wants(self, column: str) -> bool:
        return self.columns is None or column in self.columns


def _checked(option: str, value: Any) -> Any:
    """Return an option's value as `Options` holds it, or raise an error that says what to pass."""
    shown = f"{option}={show(value)}"
    match option:
        case "columns" | "text_columns" | "image_columns":
            return _names(option, value)
        case "skip_lines":
            return check_int(option, value, minimum=0)
        case "index":
            text = as_text(value)
            return text if is_url(text) else absolute(os.path.expanduser(text))
        case "fill":
            if not isinstance(value, Mapping):
                raise TypeError(f"{shown} is not a dict. Give it by column, like {{'age': -1}}.")
            return dict(value)
        case "encoding":
            try:
                "a".encode(value)
                return codecs.lookup(value).name
            except (LookupError, TypeError, ValueError):
                way_out = "Pass one like 'utf-8' or 'cp1252'."
                raise ValueError(f"{shown} is not a text encoding. {way_out}") from None
        case "delimiter":
            if not isinstance(value, str) or not re.fullmatch(r'(?!["\r\n])[\x01-\x7f]', value):
                raise ValueError(
                    f"{shown} cannot separate fields. Pass one ASCII character, like ';'."
                )
        case "split" if not isinstance(value, str) or not value:
            raise TypeError(f"{shown} is not the name of a split. Pass one, like 'train'.")
    return value


def _names(option: str, value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option}={show(value)} is not a list of names. Pass one, like ['text'].")
    if not names and option == "columns":
        raise ValueError("columns=[] reads nothing. Name a column, or leave it out to read all.")
    if len(set(names)) < len(names):
        raise ValueError(f"{option}={show(value)} names a column twice. Name each once.")
    return tuple(sorted(names)) if isinstance(value, set | frozenset) else names
