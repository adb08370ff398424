"""The boxes of an mp4 or mov file: whether all are there, and how each track is turned."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from loadstone.media.file import MediaFile
from loadstone.media.video.containers.tracks import Track, orientation_of
from loadstone.tensors.frameworks import Array

TOP_LEVEL = frozenset(b"ftyp styp moov mdat moof mfra sidx free skip wide pnot uuid".split())


class Box(NamedTuple):
    kind: bytes
    start: int
    """Where the content starts, after the header."""
    end: int


def check(file: MediaFile, raw: BinaryIO, size: int) -> list[Track]:
    """Raise unless the file is whole, and describe its video tracks."""
    top = list(_boxes(file, raw, Box(b"", 0, size)))
    last = top[-1] if top else Box(b"", 0, 0)
    # Cameras append data of their own after the last box, so only known boxes must fit.
    if last.end > size and last.kind in TOP_LEVEL:
        raise file.ends_early(size, f"its {last.kind.decode()} box", last.end)
    movie = next((box for box in top if box.kind == b"moov"), None)
    if movie is None:
        raise file.cut_off("its index, the moov box, is missing, as when a recording or download stops early")
    try:
        _check_fragments(file, raw, top, movie, size)
        return list(_video_tracks(file, raw, movie, size))
    except (struct.error, IndexError, ValueError) as error:
        raise file.damaged("a box in its index is missing or too short") from error


def _boxes(file: MediaFile, raw: BinaryIO, parent: Box) -> Iterator[Box]:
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


def _read(raw: BinaryIO, box: Box, most: int = 128) -> bytes:
    raw.seek(box.start)
    return raw.read(min(most, box.end - box.start))


def _find(file: MediaFile, raw: BinaryIO, box: Box, *path: bytes) -> Box:
    """The box that `path` leads to, or an empty one."""
    for kind in path:
        inside = (child for child in _boxes(file, raw, box) if child.kind == kind and child.end <= box.end)
        box = next(inside, Box(kind, 0, 0))
    return box


def _check_fragments(file: MediaFile, raw: BinaryIO, top: list[Box], movie: Box, size: int) -> None:
    """A fragmented file has no one table of its frames, so FFmpeg just leaves out what is broken."""
    for box in top:
        if box.kind == b"sidx" and (end := _end_of_fragments(raw, box)) > size:
            raise file.ends_early(size, "its list of fragments", end)
    parts = [box.kind for box in top if box.kind in (b"moof", b"mdat")]
    if b"moof" not in parts:
        return
    if parts[-1] == b"moof" or top[-1].end != size:
        raise file.cut_off("its last fragment is incomplete")
    headers = (
        _read(raw, _find(file, raw, box, b"tkhd")) for box in _boxes(file, raw, movie) if box.kind == b"trak"
    )
    track_ids = {header[20:24] if header[0] else header[12:16] for header in headers}
    for fragment in _sound_children(file, raw, Box(b"", 0, size)):
        if fragment.kind != b"moof":
            continue
        for part in [box for box in _sound_children(file, raw, fragment) if box.kind == b"traf"] or [
            fragment
        ]:
            ids = [_read(raw, box)[4:8] for box in _sound_children(file, raw, part) if box.kind == b"tfhd"]
            if not track_ids.intersection(ids):
                raise file.damaged(f"the fragment at byte {fragment.start - 8:,} belongs to no track")


def _sound_children(file: MediaFile, raw: BinaryIO, parent: Box) -> list[Box]:
    children = list(_boxes(file, raw, parent))
    if not (
        children and children[-1].end == parent.end and all(box.kind.strip().isalnum() for box in children)
    ):
        raise file.damaged(f"the boxes between bytes {parent.start:,} and {parent.end:,} are not valid")
    return children


def _end_of_fragments(raw: BinaryIO, sidx: Box) -> int:
    content = _read(raw, sidx, 1 << 20)
    layout = ">20xQ2xH" if content[0] else ">16xI2xH"
    offset, count = struct.unpack_from(layout, content)
    entries = struct.unpack_from(f">{3 * count}I", content, struct.calcsize(layout))
    return int(sidx.end + offset + sum(length & 0x7FFFFFFF for length in entries[::3]))


def _video_tracks(file: MediaFile, raw: BinaryIO, movie: Box, size: int) -> Iterator[Track]:
    for track in _boxes(file, raw, movie):
        if track.kind != b"trak":
            continue
        tables = _find(file, raw, track, b"mdia", b"minf", b"stbl")
        samples = int.from_bytes(_read(raw, _find(file, raw, tables, b"stsz"))[8:12])
        # FFmpeg builds a table of this many samples before anything can interrupt it.
        if samples > size:
            raise file.cut_off(f"its index lists {samples:,} samples in a file of {size:,} bytes")
        if _read(raw, _find(file, raw, track, b"mdia", b"hdlr"))[8:12] == b"vide":
            if samples and not _tables_agree(file, raw, tables, samples):
                raise file.damaged("the tables of its frames contradict each other")
            of_track = _matrix(_read(raw, _find(file, raw, track, b"tkhd")), 40)
            of_movie = _matrix(_read(raw, _find(file, raw, movie, b"mvhd")), 36)
            yield Track(orientation_of(*(of_track @ of_movie).ravel().tolist()))


def _tables_agree(file: MediaFile, raw: BinaryIO, tables: Box, samples: int) -> bool:
    """FFmpeg quietly leaves out frames that have no place in the file, or a time far outside it."""

    def table(kind: bytes, columns: int) -> Array:
        box = _find(file, raw, tables, kind)
        content = _read(raw, box, box.end - box.start)
        cells = np.frombuffer(content[8:], ">i4", int.from_bytes(content[4:8]) * columns)
        return cells.reshape(-1, columns).T.astype(float)

    counts, durations = table(b"stts", 2)
    delayed, delays = table(b"ctts", 2)
    first_chunks, per_chunk, _ = table(b"stsc", 3)
    chunks = table(b"stco", 1).shape[1] + table(b"co64", 2).shape[1]
    places = np.diff(first_chunks, append=chunks + 1) @ per_chunk
    # Writers are often out by a few samples, and by more in the last delays.
    return bool(
        places >= samples
        and abs(np.abs(counts).sum() - samples) <= 2 + samples / 10
        and np.abs(delayed).sum() <= 2 + samples * 1.1
        and np.abs(delays[:-2]).max(initial=0) <= 2**20 + counts @ np.abs(durations)
    )


def _matrix(header: bytes, offset: int) -> Array:
    """The turning part of a header's matrix. Version 1 has 12 more bytes before it."""
    a, b, _, c, d = struct.unpack_from(">5i", header, offset + (12 if header[0] else 0))
    return np.array([[a, b], [c, d]], float)
