"""JPEGs through simplejpeg, which gives the same pixels as Pillow faster, and finds more damage."""

from __future__ import annotations

import re
import struct
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from samerun._sources.files.format import BadRecordError

# libjpeg's warnings that it has made up pixels. Pillow lets most of them pass.
_LOST_PIXELS = re.compile("premature end|bad huffman code|bad arithmetic code|instead of rst", re.I)
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_APP1, _START_OF_SCAN, _ORIENTATION = 0xE1, 0xDA, 0x0112
_INTEGERS = {3: "H", 4: "I", 8: "h", 9: "i"}


def decode(
    simplejpeg: ModuleType, data: bytes | memoryview, most_pixels: int
) -> NDArray[np.uint8] | None:
    """Return the stored pixels as RGB, or None to leave the file to Pillow."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width > most_pixels:
            return None
        if colours not in ("CMYK", "YCCK"):
            return simplejpeg.decode_jpeg(data)  # type: ignore[no-any-return]
        # It converts CMYK to RGB differently from Pillow, so this only looks for damage.
        simplejpeg.decode_jpeg(data, "CMYK")
    except (ValueError, KeyError) as error:  # KeyError: a subsampling that it has no name for
        if _LOST_PIXELS.search(str(error)):
            raise BadRecordError(f"the JPEG image is damaged or cut off ({error})") from None
    return None


def orientation(data: bytes | memoryview) -> int:
    """Return the orientation in EXIF, or else in XMP, or else 1. Damaged metadata has none."""
    exif, xmp, at = b"", b"", 2
    while at + 4 <= len(data):
        marker = data[at + 1]
        if data[at] != 0xFF or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xD9:
            at += 1  # Padding between segments, or a marker without a length.
            continue
        if marker == _START_OF_SCAN:
            break
        stop = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _APP1:
            segment = bytes(data[at + 4 : stop])
            if segment.startswith(_EXIF):
                exif = exif or segment[len(_EXIF) :]
            elif segment.startswith(_XMP):
                xmp = segment
        at = stop
    if exif and (found := _exif_orientation(exif.removeprefix(_EXIF))) is not None:
        return found
    return int(match[1]) if xmp and (match := _XMP_ORIENTATION.search(xmp)) else 1


def _exif_orientation(tiff: bytes) -> int | None:
    if (order := {b"II": "<", b"MM": ">"}.get(tiff[:2])) is None:
        return None
    try:
        [start] = struct.unpack_from(f"{order}I", tiff, 4)
        [count] = struct.unpack_from(f"{order}H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind, values = struct.unpack_from(f"{order}HHI", tiff, at)
            if tag == _ORIENTATION and values and kind in _INTEGERS:
                return int(struct.unpack_from(order + _INTEGERS[kind], tiff, at + 8)[0])
    except struct.error:
        pass
    return None
