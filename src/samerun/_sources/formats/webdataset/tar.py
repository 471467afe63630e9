"""The members of ustar, GNU and PAX archives: their names, and where their bytes lie.

Python's tarfile takes ten times as long over a header, and stops silently at a damaged one or where
two archives are joined. Here every byte must belong to a header, a member, or zero padding.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Literal

from samerun._sources.files.format import BadRecordError

Read = Callable[[int, int], bytes]
Kind = Literal["file", "link", "partial", "other", "end"]
Member = tuple[Kind, bytes, int, int, int]
"""Its kind and name, where its first header starts, and where its bytes start and stop."""

BLOCK = 512

_MOST_HEADER_BYTES = 16 << 20
_ZEROS = bytes(BLOCK)
_ADLER_MODULUS = 65521
# "partial": sparse, or continued from another volume, so that the stored bytes are not the file.
_KINDS: dict[int, Kind] = {
    **dict.fromkeys(b"0\x007", "file"),
    **dict.fromkeys(b"12", "link"),
    **dict.fromkeys(b"3456DNV", "other"),
}
_WITHOUT_BYTES = b"123456"
_EXTENSIONS = b"xXgLK"
_LONG_NAME, _OLD_SPARSE = b"LS"


def is_header(block: bytes) -> bool:
    try:
        stated = int(block[148:156].partition(b"\0")[0], 8)
    except ValueError:
        return False
    # The checksum adds up the bytes, with spaces for its own. So does Adler-32's lower half, in C.
    blanked = block[:148] + b"        " + block[156:]
    if (zlib.adler32(blanked, 0) & 0xFFFF) == stated % _ADLER_MODULUS:
        return len(block) == BLOCK
    return len(block) == BLOCK and stated == sum(memoryview(blanked).cast("b"))  # old Unixes


def members(read: Read, size: int, are_checked: bool = False) -> Iterator[Member]:
    """Yield the members, and an "end" for each archive's closing zeros.

    With `are_checked`, these bytes were checked at indexing and have no "end", so skip checksums.
    """
    at = first = 0
    extended: dict[bytes, bytes] = {}
    while at < size:
        header = read(at, at + BLOCK)
        if not (len(header) == BLOCK if are_checked else is_header(header)):
            if at != first or header != _ZEROS:
                problem = "is cut off" if len(header) < BLOCK else "has no valid tar header"
                raise BadRecordError(f"it {problem} at byte {at:,}")
            at = first = _after_zeros(read, at, size)
            yield "end", b"", at, at, at
            continue
        flag, start = header[156], at + BLOCK
        if flag == _OLD_SPARSE:
            start = _after_sparse_map(read, header, start)
        is_extension = flag in _EXTENSIONS
        length = _length(header, None if is_extension else extended.get(b"size"), at)
        if (stop := start + length) > size:
            raise BadRecordError(f"it is cut off inside the member at byte {first:,}")
        after = stop + -stop % BLOCK
        if is_extension:
            if length > _MOST_HEADER_BYTES:
                raise BadRecordError(f"it has a header of {length:,} bytes at byte {at:,}")
            if flag == _LONG_NAME:
                extended[b"path"] = read(start, stop).partition(b"\0")[0]
            elif flag in b"xX":
                _add_pax(extended, read(start, stop), at)
            at = after
            continue
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(header)
        kind = "partial" if b"sparse" in extended else _KINDS.get(flag, "partial")
        yield "other" if name.endswith(b"/") else kind, name, first, start, stop
        at = first = after
        extended = {}


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU keeps times where the prefix would be.
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _length(header: bytes, from_pax: bytes | None, at: int) -> int:
    if header[156] in _WITHOUT_BYTES:
        return 0
    if not from_pax and header[124] == 0x80:
        return int.from_bytes(header[125:136], "big")
    digits = from_pax or header[124:136].partition(b"\0")[0].strip() or b"0"
    try:
        if digits.isdigit():
            return int(digits, 10 if from_pax else 8)
    except ValueError:
        pass
    raise BadRecordError(f"the tar header at byte {at:,} has no valid size")


def _add_pax(extended: dict[bytes, bytes], text: bytes, at: int) -> None:
    """Add the path, size and sparseness from lines like `19 path=a/long.jpg` (19 bytes long)."""
    if b" path=" not in text and b" size=" not in text and b" GNU.sparse." not in text:
        return  # Most hold only times.
    start = 0
    while start < len(text) and text[start]:
        digits = text[start : start + 12].partition(b" ")[0]
        stop = start + int(digits) if digits.isdigit() else start
        key, equals, value = text[start + len(digits) + 1 : stop].partition(b"=")
        if not equals or stop > len(text) or not value.endswith(b"\n"):
            raise BadRecordError(f"the PAX header at byte {at:,} is damaged")
        if key in (b"path", b"size", b"GNU.sparse.name"):
            extended[key] = value[:-1]
        if key.startswith(b"GNU.sparse."):
            extended[b"sparse"] = b""
        start = stop


def _after_sparse_map(read: Read, header: bytes, at: int) -> int:
    goes_on = header[482:483]
    while goes_on.strip(b"\0"):
        goes_on, at = read(at, at + BLOCK)[504:505], at + BLOCK
    return at


def _after_zeros(read: Read, start: int, size: int) -> int:
    """Return where the next archive starts, or else `size`."""
    for at in range(start, size, 32 * BLOCK):
        chunk = read(at, at + 32 * BLOCK)
        if rest := chunk.lstrip(b"\0"):
            found = (at + len(chunk) - len(rest)) // BLOCK * BLOCK
            if found < start + 2 * BLOCK:  # An archive ends with two blocks, so this one was wiped.
                raise BadRecordError(f"it has no valid tar header at byte {start:,}")
            return found
    return size
