"""Find where the large values of a Parquet file lie, so that one image can be read without its row group.

pyarrow reads a column from the start of a row group, which in a shuffled epoch is hundreds of images for each
one that is wanted. A value is found here by its content, so a page that is not understood costs only time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from loadstone.extras import require
from loadstone.io.locations import Location

LEAST_BYTES = 64
LEAST_TEXT = 4096
"""Shorter values are not worth a read of their own. Longer text may be an image in base64."""

_CODECS = {
    "UNCOMPRESSED": "",
    "SNAPPY": "snappy",
    "ZSTD": "zstd",
    "GZIP": "gzip",
    "BROTLI": "brotli",
    "LZ4": "lz4_raw",
}
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
SNAPPY_BLOCK = 1 << 16
_TAGS_IN_A_BLOCK = 1024  # on average. More is text, where walking the tags would cost more than it saves


class Extent(NamedTuple):
    """A stretch of the file, and where a value lies in what that unpacks to."""

    start: int
    size: int
    codec: str
    unpacked_size: int
    skip: int
    length: int


def key_of(value: bytes) -> tuple[int, int]:
    return len(value), hash(value)


def _varint(file: Any) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte: int = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("the number never ends")


def _struct(file: Any) -> dict[int, Any]:
    """The fields of a struct in Thrift's compact protocol, as far as page headers use it."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        number, kind = number + (byte >> 4) if byte >> 4 else _varint(file) >> 1, byte & 15
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _varint(file) >> 1  # none that is read here is negative
        elif kind == 8:
            file.seek(_varint(file), 1)
        elif kind == 12:
            fields[number] = _struct(file)
        else:
            raise ValueError("the field is of an unexpected type")
    return fields


def _snappy_restarts(packed: bytes, unpacked_size: int) -> list[tuple[int, int]]:
    """Pairs of a packed and an unpacked offset from which unpacking can start, and then the two ends.

    Snappy's own compressor starts afresh every 64 KiB. Each copy is checked, since others need not.
    """
    at = next(at for at, byte in enumerate(packed[:5], start=1) if byte < 0x80)
    restarts, done, block = [(at, 0)], 0, 0
    for _ in range(_TAGS_IN_A_BLOCK * (unpacked_size // SNAPPY_BLOCK + 1)):
        if at >= len(packed):
            return [*restarts, (len(packed), unpacked_size)]
        if done > block and not done % SNAPPY_BLOCK:
            restarts.append((at, block := done))
        tag = packed[at]
        kind, length = tag & 3, tag >> 2
        extra = max(length - 59, 0) if kind == 0 else (1, 2, 4)[kind - 1]
        number = int.from_bytes(packed[at + 1 : at + 1 + extra], "little")
        at += 1 + extra
        if kind == 0:
            length = (number if extra else length) + 1
            at += length
        else:
            length, back = ((length & 7) + 4, tag >> 5 << 8 | number) if kind == 1 else (length + 1, number)
            if back > done - block:
                break
        done += length
    return [restarts[0], (len(packed), unpacked_size)]


def _unpack(packed: bytes, codec: str, size: int) -> bytes:
    arrow = require("pyarrow", "Reading Parquet")
    return arrow.Codec(codec).decompress(packed, size, asbytes=True) if codec else packed


def range_of(chunk: Any) -> range:
    start = (chunk.has_dictionary_page and chunk.dictionary_page_offset) or chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def _plain_pages(file: Any, chunk: Any, column: Any) -> Iterator[tuple[Extent, bytes, bytes]]:
    """Each page whose values lie one after another, packed and unpacked. `skip` is where they begin."""
    start, end = range_of(chunk).start, range_of(chunk).stop
    while start < end:
        file.seek(start)
        header = _struct(file)
        kind, unpacked_size, size, codec = header[1], header[2], header[3], _CODECS[chunk.compression]
        at, start, prefixed = file.tell(), file.tell() + size, 0
        if kind == _DATA_PAGE and header[5][2] == _PLAIN:
            prefixed = bool(column.max_repetition_level) + bool(column.max_definition_level)
        elif kind == _DATA_PAGE_V2 and header[8][4] == _PLAIN:
            levels, codec = header[8][5] + header[8][6], codec if header[8].get(7, True) else ""
            at, size, unpacked_size = file.seek(levels, 1), size - levels, unpacked_size - levels
        elif kind != _DICTIONARY_PAGE:
            continue
        packed = file.read(size)
        page, skip = _unpack(packed, codec, unpacked_size), 0
        for _ in range(prefixed):
            skip += 4 + int.from_bytes(page[skip : skip + 4], "little")
        yield Extent(at, size, codec, unpacked_size, skip, 0), packed, page


def _values(whole: Extent, packed: bytes, page: bytes, least: int) -> Iterator[tuple[bytes, Extent]]:
    restarts: list[tuple[int, int]] = []
    end = whole.skip
    while end < len(page):
        at, length = end + 4, int.from_bytes(page[end : end + 4], "little")
        end = at + length
        if length < least:
            continue
        if whole.codec == "snappy":
            restarts = restarts or _snappy_restarts(packed, len(page))
            first = restarts[bisect_right(restarts, at, key=lambda pair: pair[1]) - 1]
            last = restarts[bisect_left(restarts, end, key=lambda pair: pair[1])]
            extent = Extent(
                whole.start + first[0],
                last[0] - first[0],
                "snappy",
                last[1] - first[1],
                at - first[1],
                length,
            )
        elif whole.codec:
            extent = whole._replace(skip=at, length=length)
        else:
            extent = Extent(whole.start + at, length, "", length, 0, length)
        yield page[at:end], extent


def locate_values(file: Any, table: Any, group: int) -> dict[tuple[int, int], Extent]:
    """The large values in a row group of a `ParquetFile`, by `key_of` their bytes."""
    found: dict[tuple[int, int], Extent] = {}
    chunks = table.metadata.row_group(group)
    for number in range(chunks.num_columns):
        chunk, column = chunks.column(number), table.schema.column(number)
        least = LEAST_BYTES if column.logical_type.type == "NONE" else LEAST_TEXT
        if column.physical_type == "BYTE_ARRAY" and chunk.total_uncompressed_size >= least:
            with suppress(LookupError, ValueError, TypeError, OSError, RuntimeError, OverflowError):
                for page in _plain_pages(file, chunk, column):
                    found |= {key_of(value): extent for value, extent in _values(*page, least)}
    return found


@lru_cache(maxsize=4)
def _whole_page(location: Location, start: int, size: int, codec: str, unpacked_size: int) -> bytes:
    return _unpack(location.read_range(start, size), codec, unpacked_size)


def read_value(location: Location, extent: Extent) -> bytes:
    if extent.codec in ("", "snappy"):
        packed, size, prefix = (
            location.read_range(extent.start, extent.size),
            extent.unpacked_size,
            bytearray(),
        )
        while extent.codec and size:  # a Snappy stream starts with its size
            prefix.append(size & 0x7F | (0x80 if size >> 7 else 0))
            size >>= 7
        page = _unpack(bytes(prefix) + packed, extent.codec, extent.unpacked_size)
    else:
        page = _whole_page(location, *extent[:4])
    return page[extent.skip : extent.skip + extent.length]
