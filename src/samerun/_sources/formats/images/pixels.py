"""From an image file's bytes to upright RGB pixels.

The pixels equal Pillow's `ImageOps.exif_transpose(image).convert("RGB")`, except that grey of over
8 bits is scaled where Pillow would clip it. The content decides the format, never the file name.
JPEGs go through simplejpeg, which gives the same pixels faster, and detects more damage.
"""

from __future__ import annotations

import functools
import io
import os
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import import_extra
from samerun._samples.types import Sample
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.options import Options
from samerun._sources.files.schema import LABEL
from samerun._storage.limits import WAY_OUT
from samerun._storage.threads import thread_count

Pixels = NDArray[np.uint8]

# The groups are Pillow's names for plugins. No others are loaded: the one for EPS runs a program.
_SIGNATURES = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<Gif>GIF8[79]a)"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Bmp>BM.{12}[^\0]\0\0\0)"
    rb"|(?P<Ppm>P[1-6]\s+(?:#[^\r\n]*+\s+)*+\d+\s+[\d#])",
    re.DOTALL,
)
_PURPOSE = "Decoding images (unless you pass images='bytes')"
_ORIENTATION, _BITS_PER_SAMPLE = 0x0112, 0x0102
# By EXIF orientation, the slice steps for rows and columns. From 5 on, the axes are swapped first.
_FLIPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
# Smaller images spend their time in Python, where threads only contend for the GIL.
_THREADED_BYTES, _THREADED_BYTES_EACH = 128 << 10, 4 << 10
# libjpeg's warnings that it has made up pixels. Pillow lets most of them pass.
_LOST_PIXELS = re.compile("premature end|bad huffman code|bad arithmetic code|instead of rst", re.I)
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_INTEGERS = {3: "H", 4: "I", 8: "h", 9: "i"}


def image_field(name: str) -> pa.Field:
    return pa.field(name, pa.large_binary(), False, {LABEL: "image"})


def is_image(head: bytes) -> bool:
    return _SIGNATURES.match(head) is not None


class ImageDecoder:
    """Decodes an image to what `images=` asks for: an array, a PIL image, or its bytes."""

    def __init__(self, options: Options) -> None:
        self._output, self._most_pixels = options.images, options.limits.image_pixels
        self._creator_pid = os.getpid()

    def check_installed(self) -> None:
        if self._output != "bytes":
            for name in "PIL.Image", "simplejpeg":
                import_extra(name, "images", _PURPOSE)

    def threads(self, sizes: Sequence[int]) -> int:
        """Return how many threads should share images of these stored sizes."""
        # Any process but the creating one is a worker, and the workers already share the cores.
        if self._output == "bytes" or os.getpid() != self._creator_pid:
            return 1
        is_large = sum(sizes) >= max(_THREADED_BYTES, _THREADED_BYTES_EACH * len(sizes))
        return thread_count(is_local=True) if is_large else 1

    def decode(self, data: bytes | memoryview) -> Sample:
        if self._output == "bytes":
            return bytes(data)
        _keep_freed_memory()
        if (match := _SIGNATURES.match(data)) is None:
            what = "not a JPEG, PNG, GIF, WebP, TIFF, BMP or PNM file" if len(data) else "empty"
            raise BadRecordError(f"the image is {what}")
        kind, most = str(match.lastgroup), self._most_pixels
        if kind == "Jpeg" and (pixels := by_simplejpeg(data, most)) is not None:
            pixels = _upright(pixels, _jpeg_orientation(data))
        else:
            pixels = _upright(*_by_pillow(kind, data, most))
        return pixels if self._output == "array" else _library("PIL.Image").fromarray(pixels)


@functools.cache
def _library(name: str) -> Any:
    return import_extra(name, "images", _PURPOSE)


@functools.cache
def _keep_freed_memory() -> None:
    """Make glibc keep the memory of one batch's images for the next batch.

    glibc returns free memory to the kernel once it holds twice the largest block (up to 32 MiB)
    that was ever freed. Faulting it in again for each batch costs half as much as decoding. So free
    one large, untouched block. A program that has set glibc's thresholds itself is not affected.
    """
    np.empty(31 << 20, np.uint8)


def _by_pillow(kind: str, data: bytes | memoryview, most_pixels: int) -> tuple[Pixels, object]:
    """Return the stored pixels, and the orientation."""
    # Not `Image.open`, whose limit on pixels is a global that belongs to the user.
    opener = getattr(_library(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")
    pixels = None
    try:
        if kind == "Png":
            opener(io.BytesIO(data)).verify()  # Decoding does not look at the pixels' checksums.
        with opener(io.BytesIO(data)) as image:
            if image.width * image.height > most_pixels:
                raise BadRecordError(
                    f"the image has {image.width:,} x {image.height:,} pixels, past the limit of "
                    f"{most_pixels:,}. {WAY_OUT}"
                )
            image.load()
            pixels, is_jpeg = _rgb(image), kind == "Jpeg"
            return pixels, _jpeg_orientation(data) if is_jpeg else image.getexif().get(_ORIENTATION)
    except (BadRecordError, MemoryError, Warning):  # The last two say nothing about the file.
        raise
    except _library("PIL.Image").DecompressionBombError as error:
        raise BadRecordError(
            f"the image is past Pillow's own limit on pixels, PIL.Image.MAX_IMAGE_PIXELS ({error})"
        ) from None
    except Exception as error:  # Pillow's parsers raise a dozen kinds.
        if pixels is not None:  # Only the metadata is damaged, which does not spoil the pixels.
            return pixels, None
        cause = str(error) or type(error).__name__
        raise BadRecordError(f"the {kind.upper()} image is damaged or cut off ({cause})") from None


def _rgb(image: Any) -> Pixels:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits = image.tag_v2[_BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
        # Keep the top eight bits, as Pillow does for 16-bit colour.
        grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
        return np.stack([grey] * 3, axis=-1)
    if image.mode in ("I", "F"):
        raise BadRecordError(
            "the image holds signed, 32-bit or floating-point values, which have no fixed white. "
            "Pass images='bytes' and scale them in map()"
        )
    image.info.pop("transparency", None)  # It changes no colour, and converting would warn of it.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _upright(pixels: Pixels, orientation: Any) -> Pixels:
    if orientation not in _FLIPS:
        return pixels
    down, across = _FLIPS[orientation]
    view = (pixels.swapaxes(0, 1) if orientation >= 5 else pixels)[::down, ::across]
    turned = np.empty(view.shape, np.uint8)
    for channel in range(3):  # All at once, NumPy would loop over pixels, at four times the cost.
        turned[:, :, channel] = view[:, :, channel]
    return turned


def by_simplejpeg(data: bytes | memoryview, most_pixels: int) -> Pixels | None:
    """Return the stored pixels as RGB, or None to leave the file to Pillow."""
    simplejpeg = _library("simplejpeg")
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width > most_pixels:
            return None
        if colours not in ("CMYK", "YCCK"):
            return simplejpeg.decode_jpeg(data)  # type: ignore[no-any-return]
        # simplejpeg converts CMYK to RGB differently from Pillow, so decode only to detect damage.
        simplejpeg.decode_jpeg(data, "CMYK")
    except (ValueError, KeyError) as error:  # KeyError: a subsampling that it has no name for
        if _LOST_PIXELS.search(str(error)):
            raise BadRecordError(f"the JPEG image is damaged or cut off ({error})") from None
    return None


def _jpeg_orientation(data: bytes | memoryview) -> int:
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
