"""JPEG files: a short way through ordinary ones, and the damage that Pillow makes wrong pixels of.

Damage raises ValueError.
"""

import io
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import simplejpeg

from loadstone.media.colors import canvas
from loadstone.media.orientation import find_orientation
from loadstone.media.steps import Size
from loadstone.tensors.frameworks import Array

SIGNATURE = b"\xff\xd8\xff"
_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_APP1, _SCAN = 0xE1, 0xDA
_SKIPPED = frozenset({0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})
# Half of a 4032-pixel photo is 2016, which should still serve a model that wants 2048.
_LEAST_SHARE = 0.95
_START, END = b"\xff\xd8", b"\xff\xd9"
_PROGRESSIVE = 0xC2, 0xCA
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_LEFTOVER = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_CORRUPT = re.compile("Corrupt JPEG|Premature end|Inconsistent progression")
_FEW_BYTES = 16
_XMP = b"http://ns.adobe.com/xap/1.0/\0"


@dataclass(frozen=True)
class Header:
    size: Size
    components: int
    orientation: int


def read_header(file: BinaryIO) -> Header | None:
    """The header of an 8-bit gray or colour JPEG file, several times sooner than Pillow has it."""
    if file.read(3) != SIGNATURE:
        return None
    file.seek(2)
    frame = exif = xmp = b""
    while len(start := file.read(4)) == 4:
        mark, marker, length = struct.unpack(">BBH", start)
        if mark != 0xFF or length < 2:
            return None
        if marker == _SCAN:
            return _header_of(frame, exif, xmp)
        if marker in _FRAMES and not frame:
            frame = file.read(length - 2)
        elif marker == _APP1:
            segment = file.read(length - 2)
            exif = exif or (segment if segment.startswith(b"Exif\0\0") else b"")
            xmp = segment if segment.startswith(_XMP) else xmp
        elif marker in _SKIPPED:
            file.seek(length - 2, io.SEEK_CUR)
        else:
            return None
    return None


def decode(data: bytes, header: Header, at_least: Size | None) -> Array:
    """Decode in one call, with the pixels that `Image.open` gives. Raises ValueError if it is corrupt.

    Pillow's decoder trusts the size that it is given, so `header` must come from these very bytes.
    """
    scale, is_gray = reduction(header.size, at_least), header.components == 1
    width, height = (-(-side // scale) for side in header.size)
    with suppress(ValueError):
        least = {"min_width": width, "min_height": height} if scale > 1 else {}
        pixels: Array = simplejpeg.decode_jpeg(data, "GRAY" if is_gray else "RGB", strict=True, **least)
        if pixels.shape[:2] == (height, width):
            return np.broadcast_to(pixels, (height, width, 3)) if is_gray else pixels
    # The strict decoder also refuses harmless padding, and rare kinds of subsampling.
    check(data)
    mode, raw_mode = ("L", "L") if is_gray else ("RGBX", "RGB")
    image, pixels = canvas(mode, (width, height))
    image.frombytes(data, "jpeg", raw_mode, "", scale, 0)
    return pixels


def reduction(size: Size, at_least: Size | None) -> int:
    """The largest divisor that the decoder offers and that leaves about `at_least` pixels on each side."""
    if at_least is None:
        return 1
    most = min(size[0] / at_least[0], size[1] / at_least[1]) / _LEAST_SHARE
    return next((scale for scale in (8, 4, 2) if scale <= most), 1)


def _header_of(frame: bytes, exif: bytes, xmp: bytes) -> Header | None:
    if len(frame) < 6:
        return None
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8 or components not in (1, 3) or not (width and height):
        return None
    return Header((width, height), components, find_orientation(exif, xmp))


def split(data: bytes) -> tuple[bytes, bytes]:
    """Its tables, with nothing that the decoder would only warn of, and its scans up to the end marker."""
    tables, position, is_progressive = [_START], len(_START), False
    while found := _SEGMENT.search(data, position):
        marker, position = found[1][0], found.start() + 2 + max(int.from_bytes(found[2]), 2)
        segment, is_progressive = data[found.start() : position], is_progressive or marker in _PROGRESSIVE
        if marker == _SCAN:
            if (end := data.find(END, position)) < 0:
                break
            # Some phones write zeros for the range of coefficients, which a sequential scan does not use.
            tables.append(segment if is_progressive else segment[:-3] + b"\0\x3f\0")
            return b"".join(tables), data[position:end]
        if marker < 0xE0:
            tables.append(segment)
    raise ValueError(
        "it ends in zeros, before its end marker" if data.endswith(bytes(16)) else "it has no end marker"
    )


def check(data: bytes) -> None:
    """libjpeg stops at its first warning, so what is harmless is taken out first."""
    tables, scans = split(data)
    # Zeros decode as pixels. If the picture needs them, they took the place of its end.
    unpadded = scans[: len(scans.rstrip(b"\0")) + 4]
    try:
        simplejpeg.decode_jpeg(tables + unpadded + END, "GRAY", min_width=1, min_height=1, strict=True)
    except ValueError as error:
        leftover = _LEFTOVER.search(str(error))
        if leftover and _is_padding(unpadded, int(leftover[1]), at_end=leftover[2] == "d9"):
            return
        # The other errors are about kinds of JPEG that only Pillow reads.
        if _CORRUPT.search(str(error)):
            raise


def _is_padding(scans: bytes, count: int, *, at_end: bool) -> bool:
    """Cameras pad with a few bytes, or with a pattern. After damage, what is left over is picture data."""
    if bytes(256) in scans[:-count].rstrip(b"\0"):
        return False
    return count <= _FEW_BYTES or (at_end and len(set(scans[-count:])) <= min(count // 2, 32))
