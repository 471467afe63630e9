"""Which encoding a text file has. Formats only ever see UTF-8.

A byte-order mark decides, then `encoding=`, then `detect_encoding`. The rules are frozen, since
rows depend on them. Two detector libraries that were tried read slightly damaged UTF-8 as cp1252.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from samerun._sources.files.columns import as_binary
from samerun._sources.files.format import HEAD_BYTES, Indexing
from samerun._storage.content import CHUNK_BYTES, Content

NOT_UTF8 = "it is not valid UTF-8. If the file has another encoding, pass encoding="
"""Why a row with damaged bytes is a bad record."""

# UTF-32 comes first, because its little-endian byte-order mark starts with that of UTF-16.
_WIDE = {"utf-32-le": "<u4", "utf-32-be": ">u4", "utf-16-le": "<u2", "utf-16-be": ">u2"}
_MARKS = {"\ufeff".encode(name): name for name in (*_WIDE, "utf-8")}
# Control bytes that text lacks. White space, escape, and some tools' delimiters are not among them.
_CONTROLS = bytes([0, *range(2, 8), *range(14, 26)])
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid \S+\s+size \d+\s*")
_WINDOWS = "samerun_cp1252"
_LOCAL_CHUNK_BYTES = 2 << 20  # Small enough to stay in the processor's cache.


def detect_encoding(chunks: Callable[[], Iterable[bytes]], *, allow_damage: bool = True) -> str:
    """Return "utf-8" or "cp1252" for text without a byte-order mark. Valid UTF-8 is read once.

    With `allow_damage`, text counts as UTF-8 if most of its non-ASCII bytes form UTF-8 characters,
    which rarely happens by chance in other encodings.
    """
    if _is_utf8(chunks()):
        return "utf-8"
    decoder, valid, past_ascii = codecs.getincrementaldecoder("utf-8")("ignore"), 0, 0
    for chunk in chunks():
        count = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) >= 0x80))
        valid += len(decoder.decode(chunk).encode()) - (len(chunk) - count)
        past_ascii += count
    # A cut-off character counts as UTF-8, unless it could be a word's last letter, as in "café".
    unfinished = decoder.getstate()[0]
    if len(unfinished) > 1 or unfinished in (b"\xc2", b"\xc3", b"\xe2", b"\xf0"):
        valid += len(unfinished)
    return "utf-8" if allow_damage and 2 * valid > past_ascii else "cp1252"


def _is_utf8(chunks: Iterable[bytes]) -> bool:
    unfinished = b""  # the start of a character that goes on in the next chunk
    for chunk in chunks:
        chunk = unfinished + chunk
        if chunk.isascii():
            continue
        unfinished = chunk[-3:][codecs.utf_8_decode(chunk[-3:], "ignore")[1] :]
        offsets = np.array([0, len(chunk) - len(unfinished)], np.int64)
        try:  # Arrow builds no string, so it is faster than `decode`.
            as_binary(chunk, offsets, pa.large_string()).validate(full=True)
        except pa.ArrowInvalid:
            return False
    return not unfinished


def prepare_text(file: Indexing, encoding: str | None) -> int:
    """Convert `file.content` to UTF-8, and return the text's offset, past any byte-order mark.

    A few bytes may still be invalid. Rows that hold them are bad records, with reason `NOT_UTF8`.
    """
    head = file.content.read(0, HEAD_BYTES)
    if _LFS_POINTER.fullmatch(head):
        raise ValueError(
            f"{file.location} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`."
        )
    encoding = marked_encoding(head) or encoding or _detect_or_refuse(file, head)
    if encoding not in ("utf-8", "utf-8-sig"):
        file.transcode(_WINDOWS if encoding == "cp1252" else encoding)
    return 3 if file.content.read(0, 3) == codecs.BOM_UTF8 else 0


def head_text(head: bytes) -> str | None:
    """Return a file's first bytes as text, good enough to tell its format, or None if binary."""
    encoding = marked_encoding(head) or _wide_encoding(head)
    if encoding is None and _is_binary(head):
        return None
    return head.decode(encoding or "utf-8", "replace").removeprefix("\ufeff")


def chunk_bytes(content: Content) -> int:
    """Return how much to read at a time in a pass over a whole file."""
    return _LOCAL_CHUNK_BYTES if content.file.is_local else CHUNK_BYTES


def marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def _detect_or_refuse(file: Indexing, head: bytes) -> str:
    if wide := _wide_encoding(head):
        raise ValueError(
            f"{file.location} looks like {wide[:6].upper()} text, but has no byte-order mark to "
            f"say so. If it is, pass encoding={wide!r}."
        )
    if not _is_binary(head):
        if detect_encoding(lambda: file.content.chunks(size=chunk_bytes(file.content))) == "utf-8":
            return "utf-8"
        if b"\0" not in head:
            file.warnings.append(
                "is not UTF-8, so it is read as cp1252 (Windows, Western Europe). Pass encoding= "
                "to confirm that or to name another."
            )
            return "cp1252"
    raise ValueError(
        f"{file.location} holds binary data, not text: it starts with {head[:12]!r}. Pass its "
        "format=, or unpack it if it is compressed with other than gzip or zstd. If it is text "
        "after all, pass its encoding=."
    )


def _wide_encoding(head: bytes) -> str | None:
    """Recognise UTF-16 and UTF-32 by the zero bytes of their ASCII characters."""
    if b"\0" not in head:
        return None
    for name, unit in _WIDE.items():
        units = np.frombuffer(head, unit, len(head) // np.dtype(unit).itemsize)
        is_ascii = (units < 127) & ((units >= 32) | np.isin(units, (9, 10, 13)))
        if len(units) > 1 and units.all() and 3 * np.count_nonzero(is_ascii) > len(units):
            return name
    return None


def _is_binary(head: bytes) -> bool:
    if len(head.translate(None, _CONTROLS)) == len(head):
        return False
    # Count runs: a crash can leave one run of zeros in text, but binary data has many short ones.
    marks = np.isin(np.frombuffer(head, np.uint8), list(_CONTROLS))
    runs = np.count_nonzero(marks[1:] & ~marks[:-1])
    return bool(runs > 2 + len(head) // 64 or 2 * np.count_nonzero(marks) > len(head))


class _WindowsDecoder(codecs.IncrementalDecoder):
    """As in Windows itself, the five bytes that Python's cp1252 lacks are control characters."""

    table = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))

    def decode(self, input: Any, final: bool = False) -> str:
        return codecs.charmap_decode(input, "strict", self.table)[0]


# Indexes and cache keys hold this codec's name, and worker processes look it up.
_CP1252 = codecs.lookup("cp1252")
_CODEC = codecs.CodecInfo(_CP1252.encode, _CP1252.decode, incrementaldecoder=_WindowsDecoder)
codecs.register({_WINDOWS: _CODEC}.get)
