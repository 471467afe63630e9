"""The two checksums of a record, checked for many records at once.

A *frame* is a length of 8 bytes, its masked CRC-32C, the data, and the data's masked CRC-32C.
"""

from __future__ import annotations

import functools
import struct
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import import_extra
from samerun._sources.formats.tfrecord.wire import Bytes, Ints, at_every_byte

HEADER = struct.Struct("<QI")
FOOTER_BYTES = 4
FRAME_BYTES = HEADER.size + FOOTER_BYTES

_POLYNOMIAL, _ONES, _MASK_DELTA = 0x82F63B78, 0xFFFFFFFF, 0xA282EAD8
_WORTH_A_CALL = 2048  # bytes in a record, past which a call costs less than a copy


def crc(data: bytes | memoryview | Bytes, before: int = 0) -> int:
    return int(_library().crc32c(data, before))


def unmask(stored: Any) -> Any:
    """Return the CRC from the masked value in a file. Takes an int or an array of uint32."""
    rotated = (stored - _MASK_DELTA) & _ONES
    return (rotated >> 17 | rotated << 15) & _ONES


def framed(record: bytes) -> tuple[bytes, ...]:
    """Return the parts of a record's frame, for writing."""
    length = len(record).to_bytes(8, "little")
    return length, _masked_crc(length), record, _masked_crc(record)


def _masked_crc(data: bytes) -> bytes:
    value = crc(data)
    return (((value >> 15 | value << 17) + _MASK_DELTA) & _ONES).to_bytes(4, "little")


def is_header(head: bytes) -> bool:
    """Return whether bytes start with a length and its checksum. It works without crc32c."""
    if len(head) < HEADER.size:
        return False
    length, stored = HEADER.unpack_from(head)
    return bool(_advance(length ^ _ONES) ^ _ONES == unmask(stored))


def length_with(stored: int) -> int:
    """Return the only length below 4 GiB that has this checksum."""
    return _rewind(unmask(stored) ^ _ONES, 64) ^ _ONES


def check_headers(data: Bytes, starts: Ints) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """Return the length in each of these headers, and whether it matches its checksum."""
    lengths = at_every_byte(data, "<u8")[starts]
    found = np.full(len(starts), _advance(_ONES) ^ _ONES, np.uint32)
    for position in range((int(lengths.max(initial=0)).bit_length() + 7) // 8):
        found ^= _length_tables()[position].take(lengths.view(np.uint8)[position::8])
    return lengths, found == unmask(at_every_byte(data, "<u4")[starts + 8])


def find_damage(data: Bytes, offsets: Ints) -> dict[int, str]:
    """Return what is wrong with each damaged frame of those that `data` holds end to end."""
    sizes = np.diff(offsets)
    rows = np.flatnonzero(sizes >= FRAME_BYTES)
    bad = dict.fromkeys(np.flatnonzero(sizes < FRAME_BYTES).tolist(), "the file ends inside it")
    if not len(rows):
        return bad
    lengths, is_valid = check_headers(data, offsets[rows])
    is_whole = lengths == (sizes[rows] - FRAME_BYTES).astype(np.uint64)
    bad |= dict.fromkeys(rows[~is_whole].tolist(), "the file ends inside it")
    bad |= dict.fromkeys(rows[~is_valid].tolist(), "its length does not match its checksum")
    if not bad and len(data) < _WORTH_A_CALL * len(rows) and all_data_matches(data, offsets):
        return bad
    view, checksum = data.data, _library().crc32c
    for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
        end = stop - FOOTER_BYTES
        stored = unmask(int.from_bytes(view[end:stop], "little"))
        if row not in bad and checksum(view[start + HEADER.size : end]) != stored:
            bad[row] = "its data does not match its checksum"
    return bad


def all_data_matches(data: Bytes, offsets: Ints) -> bool:
    """Check every frame's data in one call, which misses damage as rarely as a call for each.

    Four bytes that equal a CRC's register clear it. So in a copy, each footer becomes what the
    register should hold there, and each header what takes a clear register to its starting value.
    The register then ends clear if every record is valid, and an error is carried to the end.
    """
    # Arrow's allocator reuses its pages. Fresh ones would cost more than the checksum.
    copy = np.frombuffer(pa.allocate_buffer(len(data)), np.uint8)
    copy[:] = data
    words, footers = at_every_byte(copy, "<u4"), offsets[1:] - FOOTER_BYTES
    words[footers] = ~unmask(words[footers])
    at_every_byte(copy, "<u8")[offsets[:-1]] = 0
    words[offsets[:-1] + 8] = _rewind(_ONES, 32)
    return crc(copy, _ONES) == _ONES  # The library inverts the register, both ways.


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
