"""The pixels of a PNG file, several times sooner than Pillow has them. Damage raises an error.

isal inflates them and the kernel undoes their filters. Both release the GIL, so that a loader's threads work.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from isal.igzip_lib import DECOMP_ZLIB, IgzipDecompressor
from isal.isal_zlib import crc32
from PIL import Image

from loadstone.media import kernel
from loadstone.tensors.frameworks import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
END = b"IEND\xaeB`\x82"
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_PASSES = (0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)
"""The first column and row of each pass of an interlaced file, and its steps across and down."""
_BAND_BYTES = 1 << 18


def chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The kind and content of each whole chunk. Those with pixels are held against their checksum."""
    view, position = memoryview(data), len(SIGNATURE)
    while position + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        end = position + 8 + length
        if kind == b"IEND" or end + 4 > len(data):
            return
        stored = int.from_bytes(view[end : end + 4])
        if kind in (b"IDAT", b"fdAT") and crc32(view[position + 4 : end]) != stored:
            raise ValueError(f"the pixels at byte {position:,} fail their checksum")
        yield kind, view[position + 8 : end]
        position = end + 4


def check_end(file: BinaryIO, size: int) -> None:
    """Find a cut within the pixels, from the lengths of the chunks alone."""
    position = file.seek(len(SIGNATURE))
    while len(start := file.read(8)) == 8 and start[4:] != b"IEND":
        position = file.seek(position + 12 + int.from_bytes(start[:4]))
        if start[4:] == b"IDAT" and position > size:
            raise ValueError(f"its pixels run to byte {position:,} of {size:,}")


def check(data: bytes) -> None:
    """For a file that Pillow decodes, since it leaves the rows that are missing black."""
    width, height, bits, is_interlaced = _header(data)
    passes = _PASSES if is_interlaced else [(0, 0, 1, 1)]
    sizes = ((len(range(x, width, across)), len(range(y, height, down))) for x, y, across, down in passes)
    total = sum(rows * (1 + -(-columns * bits // 8)) for columns, rows in sizes if columns)
    for _ in _inflate(data, total, _BAND_BYTES):
        pass


def read_rows(data: bytes) -> Array | None:
    """The bytes of each row, or None for a file that is sound and is left to Pillow."""
    width, height, bits, is_interlaced = _header(data)
    if is_interlaced or kernel.kernel_path() == "numpy":
        check(data)
        return None
    length = -(-width * bits // 8)
    rows, band = np.empty((1 + height, length), np.uint8), max(_BAND_BYTES // length, 1)
    rows[0] = 0
    for at, filtered in enumerate(_inflate(data, height * (1 + length), band * (1 + length))):
        kernel.unfilter(filtered, rows[at * band :], max(bits // 8, 1))
    return rows[1:]


def with_rows(opened: Any, rows: Array) -> Image.Image:
    """What loading the `opened` image would give."""
    image = Image.frombytes(opened.mode, opened.size, rows, "raw", opened.tile[0].args)
    image.info = opened.info
    if opened.palette:
        image.putpalette(opened.palette)
    return image


def _header(data: bytes) -> tuple[int, int, int, bool]:
    """The size, the bits of a pixel, and whether it is interlaced. Pillow has checked them."""
    header = next((content for kind, content in chunks(data) if kind == b"IHDR"), b"")
    width, height, depth, color, _, _, interlacing = struct.unpack_from(">IIBBBBB", header)
    return width, height, depth * _CHANNELS[color], bool(interlacing)


def _inflate(data: bytes, total: int, band: int) -> Iterator[bytes]:
    """The first `total` bytes, in bands that stay in the cache."""
    stream = b"".join(content for kind, content in chunks(data) if kind == b"IDAT")
    inflater = IgzipDecompressor(DECOMP_ZLIB)
    for done in range(0, total, band):
        wanted = min(band, total - done)
        piece = b"" if inflater.eof else inflater.decompress(b"" if done else stream, wanted)
        if len(piece) < wanted:
            raise ValueError(f"its pixels end after {done + len(piece):,} of {total:,} bytes")
        yield piece
    if not inflater.eof:
        inflater.decompress(b"", 1)  # It reaches the checksum.
