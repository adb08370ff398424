"""Containers that are a row of parts, each with its own length. A whole file ends where a part does."""

import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from loadstone.limits import MIB
from loadstone.media.file import MediaFile

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ASF_DATA = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")


def _walk(file: MediaFile, raw: BinaryIO, size: int, start: int, length_of: Callable[[bytes], int]) -> None:
    """`length_of` takes the first bytes of a part. It gives 0 for no valid part, and -1 to stop."""
    position = start
    while position < size:
        file.check_deadline()
        raw.seek(position)
        length = length_of(raw.read(32).ljust(32, b"\0"))
        if length < 0:
            return
        if not length:
            raise file.damaged(f"there is no valid part at byte {position:,}")
        if (position := position + length) > size:
            raise file.ends_early(size, "its content", position)


def check_avi(file: MediaFile, raw: BinaryIO, size: int) -> None:
    def length_of(head: bytes) -> int:
        length = 8 + int.from_bytes(head[4:8], "little")
        # Some writers leave out the byte that pads the last part to an even length.
        padding = 0 if size % 2 else length % 2
        return length + padding if head.startswith(b"RIFF") else -1

    _walk(file, raw, size, 0, length_of)


def check_flv(file: MediaFile, raw: BinaryIO, size: int) -> None:
    raw.seek(5)
    start = int.from_bytes(raw.read(4)) + 4
    _walk(file, raw, size, start, lambda head: 15 + int.from_bytes(head[1:4]) if head[0] & 31 else 0)


def check_asf(file: MediaFile, raw: BinaryIO, size: int) -> None:
    is_past_data = False

    def length_of(head: bytes) -> int:
        nonlocal is_past_data
        length = int.from_bytes(head[16:24], "little")
        if is_past_data or (head.startswith(_ASF_DATA) and length <= 50):  # a live stream has no length
            return -1
        is_past_data = head.startswith(_ASF_DATA)
        return length if length >= 24 else 0

    _walk(file, raw, size, 0, length_of)


def check_program_stream(file: MediaFile, raw: BinaryIO, size: int) -> None:
    def length_of(head: bytes) -> int:
        if head.startswith(bytes(20) + b"\0\0\1") or not any(head):  # a Video CD pads its sectors with 20
            return 20 if any(head) or raw.tell() == size else 0
        if not head.startswith(b"\0\0\1") or head[3] < 0xB9:
            return 0
        if head[3] == 0xB9:
            return 4
        if head[3] == 0xBA:
            return 14 + (head[13] & 7) if head[4] >> 6 == 1 else 12
        return 6 + int.from_bytes(head[4:6])

    _walk(file, raw, size, 0, length_of)


def check_transport_stream(file: MediaFile, raw: BinaryIO, size: int) -> None:
    raw.seek(0)
    head = raw.read(377)
    # Camcorders and Blu-ray put four bytes of time before each packet.
    stride, mark = (188, 0) if head[::188] == b"GGG" else (192, 4)
    if size % stride:
        raise file.ends_early(size, "its last packet", size + stride - size % stride)
    raw.seek(0)
    while block := raw.read(MIB // stride * stride):
        file.check_deadline()
        if len(lost := np.flatnonzero(np.frombuffer(block, np.uint8)[mark::stride] != ord("G"))):
            raise file.damaged(f"there is no packet at byte {raw.tell() - len(block) + lost[0] * stride:,}")


def check_ogg(file: MediaFile, raw: BinaryIO, size: int) -> None:
    """FFmpeg passes over a page that fails its checksum, and decodes the frames that rest on it."""
    next_page: dict[int, int] = {}
    raw.seek(0)
    while head := raw.read(27):
        file.check_deadline()
        start = raw.tell() - len(head)
        lengths = raw.read(head[-1])
        page = head + lengths + raw.read(sum(lengths))
        if len(page) < 27 + head[-1] + sum(lengths):
            raise file.cut_off(f"the page at byte {start:,} is incomplete")
        flags, stream, number, checksum = struct.unpack_from("<B8xIII", head, 5)
        # Ogg's CRC-32 is zlib's with the bits of every byte reversed.
        found = ~zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF)
        found = int(f"{found & 0xFFFFFFFF:032b}"[::-1], 2)
        if start and flags & 2 and not next_page and found == checksum:
            raise file.joined(f"a new stream begins at byte {start:,}")
        if not head.startswith(b"OggS") or found != checksum or next_page.pop(stream, number) != number:
            raise file.damaged(f"the page at byte {start:,} is not the one that was written")
        if not flags & 4:
            next_page[stream] = number + 1
    if next_page:
        raise file.cut_off("it ends before its last page")
