"""Finding a file's records. Only a record's length says where the next one starts.

So rows are counted only as far as they are certain: past a damaged length, the file is refused
unless the checksum of the record's data proves where it ends.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samerun._sources.formats.tfrecord import checksums
from samerun._sources.formats.tfrecord.checksums import FOOTER_BYTES, FRAME_BYTES, HEADER
from samerun._sources.formats.tfrecord.wire import Bytes, Ints
from samerun._storage.content import Content, compression_of
from samerun._storage.limits import LimitError, Limits
from samerun._storage.sizes import show_size

RUN_BYTES = 2 << 20  # Smaller runs pay for more NumPy calls, and larger ones for fresh memory.


class FrameRun(NamedTuple):
    """Consecutive frames, which are parsed together."""

    offsets: Ints
    """Where each starts in the file, and where the last stops."""
    data: Bytes | None
    """None for one record that is too large to read."""


def compression(head: bytes) -> str | None:
    """Return the codec in which a whole file is wrapped."""
    if checksums.is_header(head):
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
        if checksums.is_header(header) and HEADER.unpack(header)[0] + FRAME_BYTES <= most:
            chunk = content.view(at, at + RUN_BYTES)
            offsets = _valid_offsets(chunk)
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


def _valid_offsets(chunk: memoryview) -> Ints:
    """Return the frames at the start of a chunk that are whole and have a valid length."""
    length_at, last = struct.Struct("<Q").unpack_from, len(chunk) - HEADER.size
    at, starts = 0, []
    while at <= last:
        starts.append(at)
        at += length_at(chunk, at)[0] + FRAME_BYTES
    offsets = np.array([*starts, min(at, len(chunk))], np.int64)
    _, is_valid = checksums.check_headers(np.frombuffer(chunk, np.uint8), offsets[:-1])
    is_valid[-1] &= at <= len(chunk)
    return offsets if is_valid.all() else offsets[: is_valid.argmin() + 1]


def _stop_of_lone_frame(content: Content, at: int, row: int, limits: Limits) -> int:
    header, location = content.read(at, at + HEADER.size), content.file.location
    if len(header) < HEADER.size:
        return content.size
    length, stored = HEADER.unpack(header)
    if checksums.is_header(header):
        stop: int = at + length + FRAME_BYTES
        if stop > content.size and length > limits.record_bytes:
            raise LimitError(
                f"Row {row} (counting from 0) of {location} claims {length:,} bytes, more than the "
                f"file has and past the limit of {show_size(limits.record_bytes)}, so the rows "
                "cannot be counted. Copy the file again, or leave it out."
            )
        return min(stop, content.size)
    # Either the length or its checksum may have survived.
    for size in (length + FRAME_BYTES, checksums.length_with(stored) + FRAME_BYTES):
        if size <= min(content.size - at, limits.record_bytes) and _ends(content, at, at + size):
            return int(at + size)
    if not row:
        raise ValueError(
            f"{location} is not a TFRecord file, or row 0 is damaged: it does not start with a "
            "length and its checksum. Copy it again, leave it out, or pass its format=."
        )
    raise ValueError(
        f"The length of row {row} (counting from 0) of {location}, at byte {at:,}, does not match "
        "its checksum, so the rows from there on cannot be counted. Copy the file again, or leave "
        "it out."
    )


def _ends(content: Content, start: int, stop: int) -> bool:
    """Return whether the frame that starts here has its data's checksum just before `stop`."""
    found, end = 0, stop - FOOTER_BYTES
    for at in range(start + HEADER.size, end, RUN_BYTES):
        found = checksums.crc(content.view(at, min(at + RUN_BYTES, end)), found)
    return bool(found == checksums.unmask(int.from_bytes(content.read(end, stop), "little")))
