"""The elements of an mkv or WebM file: whether all are there, and how each track is turned.

FFmpeg skips to the next cluster after damage and stops quietly at a cut, so both are found here.
"""

import math
import struct
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from isal.isal_zlib import crc32

from loadstone.media.file import MediaFile
from loadstone.media.video.containers.tracks import UPRIGHT, Track, orientation_of

_SEGMENT, _CLUSTER, _TRACKS, _CRC = 0x18538067, 0x1F43B675, 0x1654AE6B, 0xBF
_SIMPLE_BLOCK, _BLOCK_GROUP, _BLOCK = 0xA3, 0xA0, 0xA1
_TRACK, _TRACK_NUMBER, _TRACK_TYPE, _VIDEO, _PROJECTION = 0xAE, 0xD7, 0x83, 0xE0, 0x7670
_PROJECTION_TYPE, _YAW, _PITCH, _ROLL = 0x7671, 0x7673, 0x7674, 0x7675
_IN_SEGMENT = {0x1A45DFA3, 0x114D9B74, 0x1549A966, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, 0xEC}
_IN_CLUSTER = {0xE7, 0x5854, 0xA7, 0xAB, 0xAF, _SIMPLE_BLOCK, _BLOCK_GROUP, _CRC}
_KNOWN = {_SEGMENT, _CLUSTER, _TRACKS, *_IN_SEGMENT, *_IN_CLUSTER}


class Element(NamedTuple):
    id: int
    start: int
    """Where the content starts, after the header."""
    end: int
    """The same as `start` for an element of unknown size, which live recordings have."""


def check(file: MediaFile, raw: BinaryIO, size: int) -> list[Track]:
    """Raise unless the file is whole, and describe its video tracks."""
    entries: list[dict[int, Element]] = []
    blocks: Counter[int] = Counter()
    cluster = None
    for position, element in _walk(file, raw, size):
        if element.id == _SIMPLE_BLOCK:
            blocks[_track_of(raw, element)] += 1
        elif element.id == _BLOCK_GROUP:
            blocks[_track_of(raw, _fields(file, raw, element).get(_BLOCK))] += 1
        elif element.id == _CLUSTER:
            cluster = element
        elif element.id == _CRC and cluster and cluster.start == position < cluster.end:
            _check_crc(file, raw, element, cluster.end)
        elif element.id == _TRACKS and not entries:
            entries = [
                _fields(file, raw, child) for child in _children(file, raw, element) if child.id == _TRACK
            ]
    numbers = [_integer(raw, entry.get(_TRACK_NUMBER)) for entry in entries]
    if blocks.keys() - numbers:
        raise file.damaged("it has data that belongs to no track")
    return [
        Track(_orientation(file, raw, entry), blocks[number])
        for number, entry in zip(numbers, entries, strict=True)
        if _integer(raw, entry.get(_TRACK_TYPE)) == 1
    ]


def _walk(file: MediaFile, raw: BinaryIO, size: int) -> Iterator[tuple[int, Element]]:
    """The elements of the segment and of its clusters, with their positions."""
    position, stop = 0, size
    while position < stop:
        element = _element(file, raw, position)
        if element.id not in _KNOWN:
            raise file.damaged(f"there is no valid element at byte {position:,}")
        if element.end > size:
            raise file.ends_early(size, "its content", element.end)
        if element.id == _SEGMENT and element.end > element.start:
            stop = element.end
        yield position, element
        position = element.start if element.id in (_SEGMENT, _CLUSTER) else element.end


def _element(file: MediaFile, raw: BinaryIO, position: int) -> Element:
    file.check_deadline()
    raw.seek(position)
    head = raw.read(12)
    # The leading zero bits of an id, and of a size, tell how many more bytes it has.
    padded = head + b"\xff" * 10
    id_bytes = 9 - padded[0].bit_length()
    size_bytes = 9 - padded[id_bytes].bit_length()
    if id_bytes > 4 or size_bytes > 8:
        raise file.damaged(f"there is no valid element at byte {position:,}")
    if id_bytes + size_bytes > len(head):
        raise file.cut_off(f"it ends within the element at byte {position:,}")
    unknown = (1 << 7 * size_bytes) - 1
    length = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & unknown
    start = position + id_bytes + size_bytes
    return Element(int.from_bytes(head[:id_bytes]), start, start if length == unknown else start + length)


def _check_crc(file: MediaFile, raw: BinaryIO, stored: Element, end: int) -> None:
    expected = int.from_bytes(_read(raw, stored), "little")
    found = 0
    for position in range(stored.end, end, 1 << 20):
        file.check_deadline()
        found = crc32(raw.read(min(1 << 20, end - position)), found)
    if found != expected:
        raise file.damaged(f"bytes {stored.end:,} to {end:,} do not match their checksum")


def _children(file: MediaFile, raw: BinaryIO, parent: Element | None) -> Iterator[Element]:
    position, end = (parent.start, parent.end) if parent else (0, 0)
    while position < end:
        child = _element(file, raw, position)
        yield child
        position = child.end


def _read(raw: BinaryIO, element: Element | None) -> bytes:
    """The bytes of a number."""
    if element is None:
        return b""
    raw.seek(element.start)
    return raw.read(min(element.end - element.start, 8))


def _integer(raw: BinaryIO, element: Element | None) -> int:
    return int.from_bytes(_read(raw, element))


def _fields(file: MediaFile, raw: BinaryIO, parent: Element | None) -> dict[int, Element]:
    return {child.id: child for child in _children(file, raw, parent)}


def _track_of(raw: BinaryIO, block: Element | None) -> int:
    head = _read(raw, block) or b"\0"
    length = 9 - head[0].bit_length()
    return int.from_bytes(head[:length]) & (1 << 7 * length) - 1


def _orientation(file: MediaFile, raw: BinaryIO, track: dict[int, Element]) -> int:
    pose = _fields(file, raw, _fields(file, raw, track.get(_VIDEO)).get(_PROJECTION))
    yaw, pitch, roll = (_float(_read(raw, pose.get(angle))) for angle in (_YAW, _PITCH, _ROLL))
    is_flat = _integer(raw, pose.get(_PROJECTION_TYPE)) == 0 and pitch == 0 and abs(yaw) in (0, 180)
    if not (is_flat and math.isfinite(roll)):
        return UPRIGHT
    mirror = -1 if yaw else 1
    cos, sin = math.cos(math.radians(roll * mirror)), math.sin(math.radians(roll * mirror))
    return orientation_of(cos * mirror, -sin, sin * mirror, cos)


def _float(stored: bytes) -> float:
    layout = {4: ">f", 8: ">d"}.get(len(stored))
    return struct.unpack(layout, stored)[0] if layout else 0.0
