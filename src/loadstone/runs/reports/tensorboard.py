"""Curves as TensorBoard's event files: protocol buffers, each framed by its length and checksums.

Three small messages are needed, so they are spelt out here, and exporting needs no package.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache, reduce
from pathlib import Path

from loadstone.io.atomic import atomic_file
from loadstone.runs.folder import Folder
from loadstone.runs.metrics.history import history_of
from loadstone.runs.reports.entry import Entry, splits_of

EVENTS_FILE = "events.out.tfevents.0.loadstone"

_CASTAGNOLI = [reduce(lambda c, _: c >> 1 ^ (0x82F63B78 if c & 1 else 0), range(8), b) for b in range(256)]
# A field's number times 8, plus its wire type.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = b"\x09", b"\x10", b"\x1a", b"\x2a"  # of Event
_VALUE = b"\x0a"  # of Summary
_TAG, _SIMPLE_VALUE = b"\x0a", b"\x15"  # of Summary.Value


def export(entry: Entry, folder: Path) -> int:
    """Write a run's curves, in place of an earlier export, and return the number of values."""
    created = 0.0
    with suppress(ValueError):  # rows carry no time of their own
        if isinstance(entry.folder, Folder):
            created = datetime.fromisoformat(entry.folder.manifest.created).timestamp()
    wall_time, count = _WALL_TIME + struct.pack("<d", created), 0
    with atomic_file(folder / EVENTS_FILE) as file:
        file.write(_record(wall_time + _field(_FILE_VERSION, b"brain.Event:2")))
        for tag, steps, values in _curves(entry):
            named = _field(_TAG, tag.encode(errors="backslashreplace")) + _SIMPLE_VALUE
            summary = _field(_SUMMARY, _field(_VALUE, named + bytes(4)))[:-4]
            for step, value in zip(steps, values, strict=True):
                file.write(_record(wall_time + _STEP + _varint(step % 2**64) + summary + _float32(value)))
            count += len(steps)
    return count


def _curves(entry: Entry) -> Iterator[tuple[str, list[int], list[float]]]:
    for split in splits_of(entry):
        history = None
        with entry.noting_problems():
            history = history_of(entry.folder.series(split)) if entry.folder else None
        if history:
            yield from ((f"{split}/{name}", history.steps(name), values) for name, values in history.items())


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except (OverflowError, struct.error):
        return struct.pack("<f", math.inf if value > 0 else -math.inf)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(key: bytes, content: bytes) -> bytes:
    return key + _varint(len(content)) + content


def _checksum(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CASTAGNOLI[crc & 255 ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)


@cache
def _header(length: int) -> bytes:
    return (packed := struct.pack("<Q", length)) + _checksum(packed)


def _record(event: bytes) -> bytes:
    return _header(len(event)) + event + _checksum(event)
