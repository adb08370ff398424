"""EXIF orientation: finding the tag, and turning pixels by it."""

import re
import struct

from loadstone.media.steps import Size
from loadstone.tensors.frameworks import Array

TAG = 0x0112
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}
_IN_XMP = re.compile(rb"""tiff:Orientation(?:=["']|>)([1-8])""")


def find_orientation(exif: bytes, xmp: bytes = b"") -> int:
    """The orientation, 1 to 8. Damaged metadata counts as upright, as it does in viewers."""
    value = _tag_in(exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0"))
    if value is None and (found := _IN_XMP.search(xmp)):
        value = int(found[1])
    return checked_orientation(value)


def checked_orientation(value: object) -> int:
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def turned_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation > 4 else size


def turn_upright(pixels: Array, orientation: int) -> Array:
    """A view, so that the turn is paid for only when the kernel reads it."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _tag_in(tiff: bytes) -> int | None:
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None:
        return None
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == TAG and kind in _INTEGER_TYPES:
                return int(struct.unpack_from(order + _INTEGER_TYPES[kind], tiff, entry + 8)[0])
    except struct.error:
        return None
    return None
