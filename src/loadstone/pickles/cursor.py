"""Reads a pickle or a header of unknown length, without touching the data that it steps over."""

import struct
from typing import Any

from loadstone.io.blob import Blob
from loadstone.limits import MIB

_FIRST_READ = 4096
_LARGEST_READ = 4 * MIB
_LARGEST_BUFFERED = 64 << 10


class Cursor:
    def __init__(self, blob: Blob, position: int = 0) -> None:
        self.blob = blob
        self.position = position
        self.buffer = b""
        self.buffer_start = position

    def take(self, count: int) -> int:
        """Step over `count` bytes, and give their offset."""
        self.blob.check(self.position, count)
        self.position += count
        return self.position - count

    def fill(self, count: int) -> int:
        """Have `buffer` hold the next `count` bytes, or all that are left. Gives their index in it."""
        index = self.position - self.buffer_start
        left = self.blob.size - self.position
        if index + min(count, left) <= len(self.buffer):
            return index
        # Reads grow while they follow each other, so that a long remote header takes few requests.
        ahead = min(8 * len(self.buffer), _LARGEST_READ) if index <= len(self.buffer) else 0
        self.buffer = self.blob.read(self.position, min(max(count, ahead, _FIRST_READ), left))
        self.buffer_start = self.position
        return 0

    def read(self, count: int) -> bytes:
        self.blob.check(self.position, count)
        if count > _LARGEST_READ:
            return self.blob.read(self.take(count), count)
        index = self.fill(count)
        self.position += count
        return self.buffer[index : index + count]

    def read_writable(self, count: int) -> bytearray:
        """As `read`. A large array of protocol 5 is then copied only once."""
        if count <= (_LARGEST_READ if self.blob.has_latency else _LARGEST_BUFFERED):
            return bytearray(self.read(count))
        offset, content = self.take(count), bytearray(count)
        self.blob.read_into(offset, memoryview(content))
        return content

    def number(self, layout: str) -> Any:
        """One value, in the notation of `struct`."""
        return struct.unpack(layout, self.read(struct.calcsize(layout)))[0]
