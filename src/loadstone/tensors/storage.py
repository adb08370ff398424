"""A run of bytes that tensors view. Nothing is read until it is asked for."""

import mmap
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from isal.isal_zlib import crc32

from loadstone.errors import FormatError
from loadstone.limits import MIB
from loadstone.tensors.frameworks import Array

# Small enough to be checksummed while it is in the processor's cache. Smaller ones queue for the GIL.
_CACHED_PIECE = 2 * MIB
STREAM_PIECE = 4 * MIB


class ByteSource(Protocol):
    name: str

    def read_into(self, offset: int, target: memoryview) -> None: ...

    def private_map(self) -> mmap.mmap | None: ...


class ArraySource:
    def __init__(self, array: Array) -> None:
        self.name = "an array"
        self._bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def read_into(self, offset: int, target: memoryview) -> None:
        target[:] = self._bytes.data[offset : offset + len(target)]

    def private_map(self) -> None:
        return None


class Storage:
    __slots__ = ("crc", "crc_before", "label", "locate", "location", "nbytes", "swap")

    def __init__(
        self, nbytes: int, locate: Callable[[], tuple[ByteSource, int]], crc: int = 0, label: str = ""
    ) -> None:
        self.nbytes = nbytes
        self.locate = locate
        self.crc = crc
        """A CRC-32 that the bytes have yet to be held against, or 0."""
        self.crc_before = 0
        """The CRC-32 of a header that `crc` also covers."""
        self.label = label
        self.swap = 0
        """The width of each number when the bytes are big-endian, else 0."""
        self.location = "cpu"
        """The device that the storage was saved from."""

    @classmethod
    def at(cls, source: ByteSource, offset: int, nbytes: int) -> "Storage":
        return cls(nbytes, lambda: (source, offset))

    def fill(self, target: Array, *, verify: bool = True) -> None:
        """Read all bytes into a uint8 array."""
        source, offset = self.locate()
        view = target.data
        if verify and self.crc:
            found = self.crc_before
            for start in range(0, self.nbytes, _CACHED_PIECE):
                piece = view[start : start + _CACHED_PIECE]
                source.read_into(offset + start, piece)
                found = crc32(piece, found)
            self._compare(found, source)
        else:
            source.read_into(offset, view)
        self._to_native(target)

    def read(self, start: int, count: int) -> Array:
        """A range of the bytes, verified."""
        target = np.empty(count, np.uint8)
        if count == self.nbytes:
            self.fill(target)
        elif count:
            self._verify()
            source, offset = self.locate()
            source.read_into(offset + start, target.data)
            self._to_native(target)
        return target

    def pieces(self, start: int, count: int) -> Iterator[Array]:
        """A range of the bytes, verified by the time the last piece is out. Pieces share one buffer."""
        if count != self.nbytes:
            self._verify()
        source, offset = self.locate()
        buffer = np.empty(min(count, STREAM_PIECE), np.uint8)
        found = self.crc_before
        for done in range(0, count, STREAM_PIECE):
            piece = buffer[: count - done]
            source.read_into(offset + start + done, piece.data)
            if self.crc:
                found = crc32(piece.data, found)
            self._to_native(piece)
            yield piece
        if self.crc:
            self._compare(found, source)

    def mapped(self) -> Array | None:
        """The bytes as a copy-on-write map, where they lie in a file as they are needed."""
        if self.swap > 1 or not self.nbytes:
            return None
        source, offset = self.locate()
        whole = source.private_map()
        return None if whole is None else np.frombuffer(whole, np.uint8, self.nbytes, offset)

    def _verify(self) -> None:
        if self.crc:
            for _ in self.pieces(0, self.nbytes):
                pass

    def _compare(self, found: int, source: ByteSource) -> None:
        if self.crc and found != self.crc:
            raise bad_checksum(source.name, self.label, self.crc, found)
        self.crc = 0

    def _to_native(self, data: Array) -> None:
        if self.swap > 1:
            data[: len(data) - len(data) % self.swap].view(f"u{self.swap}").byteswap(inplace=True)


def bad_checksum(name: str, member: str, expected: int, found: int) -> FormatError:
    return FormatError(
        f"{name}: {member} is damaged: its CRC checksum is {found:08x}, and should be {expected:08x}. "
        "Download or copy the file again."
    )
