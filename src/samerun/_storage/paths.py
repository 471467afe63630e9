"""Checking the paths that users pass, and telling local ones from URLs and hidden names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from samerun._errors import show

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

WILDCARD = re.compile(r"[*?\[]")

# Cameras start a name with an underscore to mark its colour space.
_PHOTO = re.compile(r".*\.(jpe?g|png|tiff?|webp|bmp)", re.IGNORECASE)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# `Path` leaves one slash of a URL's two, and fsspec chains schemes with `::`.
_URL_AS_PATH = re.compile(r"((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+):(?:/+|$)(.*)", re.DOTALL)
_URL_MADE_ABSOLUTE = re.compile(r"(.*?/(s3a?|gc?s|hf|https?|az|abfss?|hdfs):)/+(.*)", re.DOTALL)


def as_texts(paths: Paths) -> list[str]:
    """Return one path or several as a list of text."""
    if isinstance(paths, str | bytes | bytearray) or not isinstance(paths, Iterable):
        return [as_text(paths)]
    if not (texts := list(map(as_text, paths))):
        raise ValueError("The list of paths is empty. Pass a file, a folder or a glob.")
    return texts


def as_text(path: object) -> str:
    """Return a path or a URL as text. A `file://` URL becomes a path."""
    if isinstance(path, bytes | bytearray):
        raise TypeError(f"{show(path)} is bytes. Pass a str or a Path; os.fsdecode makes a str.")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{show(path)} is not a path. Pass a file, a folder or a glob.")
    if not (text := os.fsdecode(path)):
        raise ValueError("The path is an empty string. Pass a file, a folder or a glob.")
    if _URL_AS_PATH.fullmatch(text) and not os.path.lexists(text):
        text = url_in(text) or text
    return unquote(text.removeprefix("file://")) if text.startswith("file://") else text


def url_in(path: PathLike) -> str | None:
    """Return the URL that a path stands for, even if `Path` or `abspath` has mangled it.

    >>> url_in(Path("s3://b/x")), url_in("/no/such/gs:/b/x"), url_in("runs/12:30/x")
    ('s3://b/x', 'gs://b/x', None)
    """
    # A cloud library's path object shows its URL, but gives `os.fspath` a local copy.
    text = str(path) if is_url(str(path)) else os.fsdecode(path)
    if is_url(text):
        return text
    if found := _URL_AS_PATH.fullmatch(text):
        return f"file:///{found[2]}" if found[1] == "file" else f"{found[1]}://{found[2]}"
    if (found := _URL_MADE_ABSOLUTE.fullmatch(text)) and not os.path.isdir(found[1]):
        return f"{found[2]}://{found[3]}"
    return None


def local_path(value: PathLike, what: str) -> Path:
    """Return a path on this host, and refuse a URL. `what` names the argument in the error.

    >>> str(local_path("file:///runs/a%20b", "The run's folder"))
    '/runs/a b'
    """
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be a str or a Path, not {show(value)}.")
    if (url := url_in(value)) is None:
        return Path(os.fsdecode(value))
    if url.startswith("file://"):
        return Path(unquote(re.sub(r"^file://(localhost(?=/))?", "", url)))
    # The user, the password and the query of a URL may be secrets.
    shown = re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0]
    raise ValueError(
        f"{what} must be a local path, but {shown} is a URL. Pass a path on a disk or a mounted "
        "file system, and copy to or from the URL with the store's own tool."
    )


def absolute(path: str) -> str:
    """Return an absolute path that keeps its links, except where `..` steps back over one."""
    before, dots, after = f"{path}/".rpartition("../")
    if dots and before[-1:] in ("", "/"):
        path = os.path.join(os.path.realpath(before + dots), after)
    return os.path.abspath(path)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_hidden(name: str, pattern: str = "") -> bool:
    """Say whether a relative path has a part that starts with `.` or `_`, as tools' own files do.

    Hive partitions and photos may start with `_`. A glob `pattern` asks for hidden names by
    spelling out their first character.

    >>> [is_hidden(name) for name in ("_SUCCESS", "a/.b.crc", "_temporary/0", "_day=1/a")]
    [True, True, True, False]
    >>> is_hidden("_a.csv", "data/_*.csv"), is_hidden("_DSC0001.JPG")
    (False, False)
    """
    asked_for = {part[:1] for part in split_glob(pattern)[1].split("/")}
    for part in name.split("/"):
        if part in ("", ".") or part[0] in asked_for:
            continue
        if part[0] == "." or (part[0] == "_" and "=" not in part and not _PHOTO.fullmatch(part)):
            return True
    return False


def split_glob(pattern: str) -> tuple[str, str]:
    """Split a glob after the last folder that comes before any wildcard.

    >>> split_glob("data/2024/*/a.csv")
    ('data/2024/', '*/a.csv')
    """
    end = WILDCARD.split(pattern, 1)[0].rfind("/") + 1
    return pattern[:end], pattern[end:]
