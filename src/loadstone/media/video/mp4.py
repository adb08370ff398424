"""The boxes of an mp4 or mov file: whether all are there, and how each track is turned."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from loadstone.media.video.file import VideoFile
from loadstone.media.video.orientation import orientation_of

TOP_LEVEL = frozenset(b"ftyp styp moov mdat moof mfra sidx free skip wide pnot uuid".split())


class Box(NamedTuple):
    kind: bytes
    start: int
    """Where the content starts, after the header."""
    end: int


def check(file: VideoFile, raw: BinaryIO, size: int) -> list[int]:
    """Raise unless the file is whole, and give the orientation of each video track."""
    top = list(_boxes(file, raw, Box(b"", 0, size)))
    last = top[-1] if top else Box(b"", 0, 0)
    # Cameras append data of their own after the last box, so only known boxes must fit.
    if last.end > size and last.kind in TOP_LEVEL:
        raise file.ends_early(size, f"its {last.kind.decode()} box", last.end)
    movie = next((box for box in top if box.kind == b"moov"), None)
    if movie is None:
        raise file.cut_off("its index, the moov box, is missing, as when a recording or download stops early")
    try:
        _check_fragments(file, raw, top, size)
        return list(_orientations(file, raw, movie, size))
    except (struct.error, IndexError) as error:
        raise file.damaged("a box in its index is too short") from error


def _boxes(file: VideoFile, raw: BinaryIO, parent: Box) -> Iterator[Box]:
    position = parent.start
    while position + 8 <= parent.end:
        file.check_deadline()
        raw.seek(position)
        head = raw.read(16)
        length, header = int.from_bytes(head[:4]), 8
        if length == 1:
            length, header = int.from_bytes(head[8:].ljust(8, b"\xff")), 16
        length = length or parent.end - position
        if length < header or len(head) < 8:
            return
        yield Box(head[4:8], position + header, position + length)
        position += length


def _read(raw: BinaryIO, box: Box, most: int) -> bytes:
    raw.seek(box.start)
    return raw.read(min(most, box.end - box.start))


def _find(file: VideoFile, raw: BinaryIO, box: Box, *path: bytes) -> bytes:
    """The first bytes of the box that `path` leads to, or none."""
    if not path:
        return _read(raw, box, 128)
    child = next((child for child in _boxes(file, raw, box) if child.kind == path[0]), None)
    return _find(file, raw, child, *path[1:]) if child else b""


def _check_fragments(file: VideoFile, raw: BinaryIO, top: list[Box], size: int) -> None:
    """A fragmented file has no one table of its frames, so FFmpeg just stops where it breaks."""
    kinds = [box.kind for box in top]
    if b"moof" in kinds:
        unreadable = top[-1].end != size or not top[-1].kind.isalnum()
        if unreadable or [kind for kind in kinds if kind in (b"moof", b"mdat")][-1] == b"moof":
            raise file.cut_off("its last readable fragment is followed by an incomplete or damaged one")
        for box in top:
            if not box.kind.strip().isalnum():
                raise file.damaged(f"there is no valid box at byte {box.start - 8:,}")
    for box in top:
        if box.kind == b"sidx":
            content = _read(raw, box, 1 << 20)
            layout = ">20xQ2xH" if content[0] else ">16xI2xH"
            offset, count = struct.unpack_from(layout, content)
            entries = struct.unpack_from(f">{3 * count}I", content, struct.calcsize(layout))
            end = box.end + offset + sum(length & 0x7FFFFFFF for length in entries[::3])
            if end > size:
                raise file.ends_early(size, "its list of fragments", end)


def _orientations(file: VideoFile, raw: BinaryIO, movie: Box, size: int) -> Iterator[int]:
    for track in _boxes(file, raw, movie):
        if track.kind != b"trak":
            continue
        # FFmpeg builds a table of this many samples before anything can interrupt it.
        samples = int.from_bytes(_find(file, raw, track, b"mdia", b"minf", b"stbl", b"stsz")[8:12])
        if samples > size:
            raise file.cut_off(f"its index lists {samples:,} samples in a file of {size:,} bytes")
        if _find(file, raw, track, b"mdia", b"hdlr")[8:12] == b"vide":
            of_track = _matrix(_find(file, raw, track, b"tkhd"), 40)
            of_movie = _matrix(_find(file, raw, movie, b"mvhd"), 36)
            yield orientation_of(*(of_track @ of_movie).ravel().tolist())


def _matrix(header: bytes, offset: int) -> np.ndarray:
    """The turning part of a header's matrix. Version 1 has 12 more bytes before it."""
    a, b, _, c, d = struct.unpack_from(">5i", header, offset + (12 if header[0] else 0))
    return np.array([[a, b], [c, d]], float)
