"""The index in a shard, by which a row is read with neither Parquet's footer nor its decoder.

It lies between the last row group and the footer, where readers of Parquet do not look.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from loadstone.chat.data.identity import Keys, RowKeys
from loadstone.chat.data.prepared.manifest import Shard
from loadstone.chat.resized import Resized

Read = Callable[[int, int], Any]
"""Gives the bytes at an offset of the shard."""

LENGTH_BYTES = 4  # before each plain value of bytes or text
_ENTRY = struct.Struct("<5Q7I")
_COLUMNS = ("input_ids", "labels", "description", "pixels")


class DamageError(Exception):
    """What was read does not fit its checksum."""


class RowSizes(NamedTuple):
    """What the writer remembers of a row."""

    columns: tuple[int, ...]
    """Its bytes in each of `_COLUMNS`."""
    token_crc: int
    crc: int
    notes: bytes
    keys: RowKeys


def token_checksum(row: Resized) -> int:
    crc = isal_zlib.crc32(row.description.encode())
    for tokens in (row.input_ids, row.labels):
        crc = crc if tokens is None else isal_zlib.crc32(np.asarray(tokens, "<i4").data, crc)
    return int(crc)


def checksum(row: Resized, crc: int) -> int:
    """`crc` is the row's `token_checksum`."""
    for pixels in row.pixels:
        crc = isal_zlib.crc32(pixels.data, crc)
    return crc


def column_sizes(row: Resized) -> tuple[int, ...]:
    tokens, text = 4 * len(row.input_ids), LENGTH_BYTES + len(row.description.encode())
    return tokens, 0 if row.labels is None else tokens, text, sum(LENGTH_BYTES + p.nbytes for p in row.pixels)


def shard_checksum(crcs: Sequence[int]) -> int:
    return int(isal_zlib.crc32(np.asarray(crcs, "<u4").tobytes()))


def build_index(rows: Sequence[RowSizes], footer: Any, start: int) -> bytes:
    """An entry for each row, then the notes, then the keys. `start` is where it will lie."""
    offsets: list[list[int]] = []
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        chunks = {
            chunk.path_in_schema.partition(".")[0]: chunk
            for chunk in map(group.column, range(group.num_columns))
        }
        ends = np.array(
            [chunks[name].data_page_offset + chunks[name].total_compressed_size for name in _COLUMNS]
        )
        sizes = np.array(
            [row.columns for row in rows[len(offsets) : len(offsets) + group.num_rows]], np.int64
        )
        # Plain, uncompressed values end their column chunk.
        offsets += (ends - sizes[::-1].cumsum(0)[::-1]).tolist()
    seed, entries, notes_at = shard_checksum([row.crc for row in rows]), [], start + len(rows) * _ENTRY.size
    for number, (row, own) in enumerate(zip(rows, offsets, strict=True)):
        tokens, labels, text, pixels = row.columns
        places = (own[0], own[1] if labels else 0, own[2], own[3], notes_at)
        entry = _ENTRY.pack(*places, tokens, text, pixels, len(row.notes), row.token_crc, row.crc, 0)[:-4]
        entries.append(entry + _seal(entry + row.notes, seed + number))
        notes_at += len(row.notes)
    keys = Keys.of(row.keys for row in rows)
    packed = b"".join(column.astype("<u8").tobytes() for column in keys)
    return b"".join([*entries, *(row.notes for row in rows), packed, _seal(packed, seed)])


def _seal(content: bytes, seed: int) -> bytes:
    """The seed ties it to its place in the shard that the manifest lists."""
    return int(isal_zlib.crc32(content, seed & 0xFFFFFFFF)).to_bytes(4, "little")


def _entry(read: Read, shard: Shard, number: int) -> tuple[tuple[int, ...], bytes]:
    packed = bytes(read(shard.index + number * _ENTRY.size, _ENTRY.size))
    if len(packed) != _ENTRY.size or (entry := _ENTRY.unpack(packed))[4] + entry[8] > shard.bytes:
        raise DamageError
    notes = bytes(read(entry[4], entry[8])) if entry[8] else b""
    if _seal(packed[:-4] + notes, shard.checksum + number) != packed[-4:]:
        raise DamageError
    if max(entry[:5]) > shard.bytes or max(entry[5:8]) > shard.bytes:
        raise DamageError
    return entry, notes


def read_row(read: Read, shard: Shard, number: int, *, pixels: bool) -> tuple[Resized, bytes]:
    """The row, with its pixels flat or left out, and its notes."""
    entry, notes = _entry(read, shard, number)
    ids_at, labels_at, text_at, pixels_at, _, token_bytes, text_bytes, pixel_bytes, _, token_crc, crc, _ = (
        entry
    )
    arrays, at = [], 0
    values = np.frombuffer(read(pixels_at, pixel_bytes) if pixels and pixel_bytes else b"", np.uint8)
    while at < len(values):
        start = at + LENGTH_BYTES
        arrays.append(values[start : (at := start + int.from_bytes(values[at:start].tobytes(), "little"))])
    try:
        ids, labels = (
            np.frombuffer(read(at, token_bytes), "<i4") if at else None for at in (ids_at, labels_at)
        )
        text = bytes(read(text_at + LENGTH_BYTES, text_bytes - LENGTH_BYTES)).decode()
    except ValueError as error:
        raise DamageError from error
    row = Resized(np.empty(0, np.int32) if ids is None else ids, labels, tuple(arrays), text)
    if token_checksum(row) != token_crc or (pixels and checksum(row, token_crc) != crc):
        raise DamageError
    return row, notes


def read_keys(read: Read, shard: Shard) -> Keys:
    last, _ = _entry(read, shard, shard.rows - 1)
    start, fixed = last[4] + last[8], 3 * 8 * shard.rows
    head = bytes(read(start, fixed))
    media = sum(np.frombuffer(head, "<u8")[2 * shard.rows :].tolist()) if len(head) == fixed else -1
    if not 0 <= 8 * media <= shard.bytes:
        raise DamageError
    packed = head + bytes(read(start + fixed, 8 * media + 4))
    if _seal(packed[:-4], shard.checksum) != packed[-4:]:
        raise DamageError
    rows, prompts, counts, rest = np.split(np.frombuffer(packed[:-4], "<u8"), np.arange(1, 4) * shard.rows)
    return Keys(rows, prompts, counts.astype(np.int64), rest)
