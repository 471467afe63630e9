"""Finding a file's records, and checking their checksums, many records at once.

A *frame* is an 8-byte length, its masked CRC-32C, the data, and the data's masked CRC-32C. Only the
length says where the next frame starts. So a file with a damaged length is refused, unless the
checksum of the record's data proves where the record ends.
"""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import import_extra
from samerun._sources.files.format import BadRecordError
from samerun._sources.formats.tfrecord.wire import Bytes, Ints, at_every_byte
from samerun._storage.content import Content, compression_of
from samerun._storage.limits import LimitError, Limits
from samerun._storage.sizes import show_size

RUN_BYTES = 2 << 20  # Smaller runs pay for more NumPy calls, and larger ones for fresh memory.
HEADER = struct.Struct("<QI")
FOOTER_BYTES = 4
FRAME_BYTES = HEADER.size + FOOTER_BYTES
_POLYNOMIAL, _ONES, _MASK_DELTA = 0x82F63B78, 0xFFFFFFFF, 0xA282EAD8
_SMALL_RECORD_BYTES = 2048  # Above this record size, one CRC call each beats copying all records.


class FrameRun(NamedTuple):
    """Consecutive frames, which are parsed together."""

    offsets: Ints
    """Where each starts in the file, and where the last stops."""
    data: Bytes | None
    """None for one record that is too large to read."""


def compression(head: bytes) -> str | None:
    if is_header(head):
        return None  # A length can look like any codec's magic.
    if codec := compression_of(head):
        return codec
    try:
        zlib.decompressobj().decompress(head, 1)
    except zlib.error:
        return None
    return "zlib" if len(head) > 2 else None


def find_runs(content: Content, limits: Limits) -> Iterator[FrameRun]:
    """Yield all frames of a file. A cut-off tail counts as its last record."""
    at = row = 0
    while at < content.size:
        header, most = content.read(at, at + HEADER.size), min(RUN_BYTES, content.size - at)
        if is_header(header) and HEADER.unpack(header)[0] + FRAME_BYTES <= most:
            chunk = content.view(at, at + RUN_BYTES)
            offsets = valid_offsets(chunk)
            run = FrameRun(offsets + at, np.frombuffer(chunk, np.uint8, offsets[-1]))
        else:
            stop = _stop_of_lone_frame(content, at, row, limits)
            run = _read(content, np.array([at, stop]), limits)
        yield run
        at, row = int(run.offsets[-1]), row + len(run.offsets) - 1


def read_runs(content: Content, offsets: Ints, limits: Limits) -> Iterator[FrameRun]:
    """Yield frames whose offsets are known."""
    while len(offsets) > 1:
        count = max(int(offsets.searchsorted(offsets[0] + RUN_BYTES, "right")) - 1, 1)
        yield _read(content, offsets[: count + 1], limits)
        offsets = offsets[count:]


def _read(content: Content, offsets: Ints, limits: Limits) -> FrameRun:
    if len(offsets) == 2 and offsets[1] - offsets[0] > limits.record_bytes:
        return FrameRun(offsets, None)
    data = content.view(int(offsets[0]), int(offsets[-1]))
    return FrameRun(offsets, np.frombuffer(data, np.uint8))


def valid_offsets(chunk: memoryview) -> Ints:
    """Return the frames at the start of a chunk that are whole and have a valid length."""
    length_at, last = struct.Struct("<Q").unpack_from, len(chunk) - HEADER.size
    at, starts = 0, []
    while at <= last:
        starts.append(at)
        at += length_at(chunk, at)[0] + FRAME_BYTES
    offsets = np.array([*starts, min(at, len(chunk))], np.int64)
    _, is_valid = _check_headers(np.frombuffer(chunk, np.uint8), offsets[:-1])
    is_valid[-1] &= at <= len(chunk)
    return offsets if is_valid.all() else offsets[: is_valid.argmin() + 1]


def _stop_of_lone_frame(content: Content, at: int, row: int, limits: Limits) -> int:
    header, location = content.read(at, at + HEADER.size), content.file.location
    if len(header) < HEADER.size:
        return content.size
    length, stored = HEADER.unpack(header)
    if is_header(header):
        stop: int = at + length + FRAME_BYTES
        if stop > content.size and length > limits.record_bytes:
            raise LimitError(
                f"Row {row} (counting from 0) of {location} claims {length:,} bytes, more than the "
                f"file has and past the limit of {show_size(limits.record_bytes)}, so the rows "
                "cannot be counted. Copy the file again, or leave it out."
            )
        return min(stop, content.size)
    # Either the length or its checksum may have survived.
    implied = _rewind(_unmask(stored) ^ _ONES, 64) ^ _ONES  # the only such length below 4 GiB
    for size in (length + FRAME_BYTES, implied + FRAME_BYTES):
        if size <= min(content.size - at, limits.record_bytes):
            found, end = 0, at + size - FOOTER_BYTES
            for start in range(at + HEADER.size, end, RUN_BYTES):
                found = _library().crc32c(content.view(start, min(start + RUN_BYTES, end)), found)
            if found == _unmask(int.from_bytes(content.read(end, at + size), "little")):
                return int(at + size)
    if not row:
        raise ValueError(
            f"{location} is not a TFRecord file, or row 0 is damaged: it does not start with a "
            "length and its checksum. Copy it again, leave it out, or pass its format=."
        )
    raise ValueError(
        f"The length of row {row} (counting from 0) of {location}, at byte {at:,}, does not match "
        "its checksum, so the later rows cannot be counted. Copy the file again, or leave it out."
    )


def _unmask(stored: Any) -> Any:
    """Return the CRC from the masked value in a file. Takes an int or an array of uint32."""
    rotated = (stored - _MASK_DELTA) & _ONES
    return (rotated >> 17 | rotated << 15) & _ONES


def framed(record: bytes) -> tuple[bytes, ...]:
    """Return the parts of a record's frame, for writing."""
    length = len(record).to_bytes(8, "little")
    return length, _masked_crc(length), record, _masked_crc(record)


def _masked_crc(data: bytes) -> bytes:
    value = _library().crc32c(data)
    return struct.pack("<I", ((value >> 15 | value << 17) + _MASK_DELTA) & _ONES)


def is_header(head: bytes) -> bool:
    """Return whether bytes start with a length and its checksum. It works without crc32c."""
    if len(head) < HEADER.size:
        return False
    length, stored = HEADER.unpack_from(head)
    return bool(_advance(length ^ _ONES) ^ _ONES == _unmask(stored))


def _check_headers(data: Bytes, starts: Ints) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """Return the length in each of these headers, and whether it matches its checksum."""
    lengths = at_every_byte(data, "<u8")[starts]
    found = np.full(len(starts), _advance(_ONES) ^ _ONES, np.uint32)
    for position in range((int(lengths.max(initial=0)).bit_length() + 7) // 8):
        found ^= _length_tables()[position].take(lengths.view(np.uint8)[position::8])
    return lengths, found == _unmask(at_every_byte(data, "<u4")[starts + 8])


def find_damage(data: Bytes, offsets: Ints) -> dict[int, str]:
    """Return what is wrong with each damaged frame of those that `data` holds end to end."""
    sizes = np.diff(offsets)
    rows = np.flatnonzero(sizes >= FRAME_BYTES)
    bad = dict.fromkeys(np.flatnonzero(sizes < FRAME_BYTES).tolist(), "the file ends inside it")
    if not len(rows):
        return bad
    lengths, is_valid = _check_headers(data, offsets[rows])
    is_whole = lengths == (sizes[rows] - FRAME_BYTES).astype(np.uint64)
    bad |= dict.fromkeys(rows[~is_whole].tolist(), "the file ends inside it")
    bad |= dict.fromkeys(rows[~is_valid].tolist(), "its length does not match its checksum")
    if not bad and len(data) < _SMALL_RECORD_BYTES * len(rows) and all_data_matches(data, offsets):
        return bad
    view, checksum = data.data, _library().crc32c
    for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
        end = stop - FOOTER_BYTES
        stored = _unmask(int.from_bytes(view[end:stop], "little"))
        if row not in bad and checksum(view[start + HEADER.size : end]) != stored:
            bad[row] = "its data does not match its checksum"
    return bad


def raise_first(bad: dict[int, str]) -> None:
    if bad:
        raise BadRecordError(bad[min(bad)])


def all_data_matches(data: Bytes, offsets: Ints) -> bool:
    """Check every frame's data in one call, which misses damage as rarely as a call for each.

    Feeding a CRC the four bytes in its register zeroes the register. So in a copy, each footer is
    replaced by the register expected there, and each header by bytes that turn 0 into the initial
    value. The register ends at zero if every record is valid, and any error carries to the end.
    """
    # Arrow's allocator reuses its pages. Fresh ones would cost more than the checksum.
    copy = np.frombuffer(pa.allocate_buffer(len(data)), np.uint8)
    copy[:] = data
    words, footers = at_every_byte(copy, "<u4"), offsets[1:] - FOOTER_BYTES
    words[footers] = ~_unmask(words[footers])
    at_every_byte(copy, "<u8")[offsets[:-1]] = 0
    words[offsets[:-1] + 8] = _rewind(_ONES, 32)
    return bool(_library().crc32c(copy, _ONES) == _ONES)  # It inverts the register, both ways.


def _library() -> Any:
    return import_extra("crc32c", "tfrecord", "Reading TFRecord files")


def _advance(register: Any) -> Any:
    """Return a CRC's register after it has processed the 8 bytes that were XORed into it."""
    for _ in range(64):
        register = register >> 1 ^ (register & 1) * _POLYNOMIAL
    return register


def _rewind(register: int, bits: int) -> int:
    for _ in range(bits):
        register = (register ^ _POLYNOMIAL) << 1 | 1 if register >> 31 else register << 1
    return register


@functools.cache
def _length_tables() -> Any:
    """Return what each value of each byte of a length adds to its CRC, which is linear."""
    shifts = np.arange(0, 64, 8, dtype=np.uint64)[:, None]
    return _advance(np.arange(256, dtype=np.uint64) << shifts).astype(np.uint32)
