"""A run of bytes that tensors view. Nothing is read until it is asked for."""

import heapq
import math
import mmap
import threading
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, Protocol

import numpy as np
from isal.isal_zlib import crc32, crc32_combine

from loadstone.errors import FormatError
from loadstone.limits import MIB
from loadstone.tensors.boxes import Box, boxes_between, shape_of
from loadstone.tensors.dtypes import DType
from loadstone.tensors.frameworks import Array

# Small enough to be checksummed while it is in the processor's cache. Smaller ones queue for the GIL.
_CACHED_CHUNK = 2 * MIB
STREAM_CHUNK = 4 * MIB
_PAGE = 4096
_MAX_PADDING = 64 * 1024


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


def _checksums_of(source: ByteSource) -> str:
    return getattr(getattr(source, "whole", source), "checksums", "whole")


class _RunningChecksum:
    """The CRC-32 of a storage that is read in parts and in any order, so that no part is read twice."""

    creating = threading.Lock()

    def __init__(self, before: int) -> None:
        self.lock = threading.Lock()
        self.end = 0
        self.value = before
        self.ahead: list[tuple[int, int, int]] = []
        """A heap of the start, length and CRC of parts that lie past `end`."""

    def read_up_to(self, stop: int, source: ByteSource, offset: int) -> None:
        buffer = np.empty(min(stop - self.end, STREAM_CHUNK), np.uint8).data
        while self.end < stop:
            part = buffer[: stop - self.end]
            source.read_into(offset + self.end, part)
            self.value, self.end = crc32(part, self.value), self.end + len(part)


class Storage:
    # A file can have very many storages, so the class holds the defaults.
    crc = 0
    """A CRC-32 that the bytes have yet to be checked against, or 0."""
    crc_before = 0
    """The CRC-32 of a header that `crc` also covers."""
    label = ""
    swap = 0
    """The width of each number when the bytes are big-endian, else 0."""
    location = "cpu"
    """The device that the storage was saved from."""
    is_gathered = False
    """Whether the bytes are computed from scattered ones, so that they are best read in large blocks."""
    _running: _RunningChecksum | None = None

    def __init__(
        self, nbytes: int, locate: Callable[[], tuple[ByteSource, int]], crc: int = 0, label: str = ""
    ) -> None:
        self.nbytes = nbytes
        self._locate = locate
        self.crc = crc
        self.label = label

    @staticmethod
    def at(source: ByteSource, offset: int, nbytes: int) -> "Storage":
        return Span(source, offset, nbytes)

    def locate(self) -> tuple[ByteSource, int]:
        """The source of the bytes, and where in it they start."""
        return self._locate()

    def fill(self, target: Array, *, verify: bool = True) -> None:
        """Read all bytes into a uint8 array."""
        source, offset = self.locate()
        view = target.data
        verify = verify and _checksums_of(source) != "never"
        if verify and self.crc:
            found = self.crc_before
            for start in range(0, self.nbytes, _CACHED_CHUNK):
                piece = view[start : start + _CACHED_CHUNK]
                source.read_into(offset + start, piece)
                found = crc32(piece, found)
            self._compare(found, source)
        else:
            source.read_into(offset, view)
        if verify and (outer := getattr(source, "file_checksum", None)):
            outer.add(source, offset, target)
        self._to_native(target)

    def read(self, start: int, count: int) -> Array:
        """A range of the bytes, verified."""
        target = np.empty(count, np.uint8)
        if count == self.nbytes:
            self.fill(target)
        elif count:
            self.read_part(start, target, True)
            self.verify()
        return target

    def chunks(
        self, start: int, count: int, size: int, buffers: int, reuse: Array | None = None
    ) -> Iterator[Array]:
        """A range of the bytes, verified by the time the last chunk is out. The buffers are used in turn."""
        made = (np.empty(min(count, size), np.uint8) for _ in range(buffers))
        ring = cycle(made if reuse is None else [reuse[:size]])
        for done in range(0, count, size):
            chunk = next(ring)[: count - done]
            self.read_part(start + done, chunk, True)
            if done + size >= count:
                self.verify()
            yield chunk

    def read_part(self, start: int, target: Array, checked: bool) -> None:
        """Fill a uint8 array. The checksum is compared once the `checked` reads have covered the storage.

        Any other read is of a slice. Where the source asks for that, the whole storage is checked first.
        """
        source, offset = self.locate()
        is_whole = checked or len(target) == self.nbytes
        is_checked = _checksums_of(source) in (("whole", "slices") if is_whole else ("slices",))
        if is_checked and not is_whole:
            self.verify()
        source.read_into(offset + start, target.data)
        if is_checked and (outer := getattr(source, "file_checksum", None)):
            outer.add(source, offset + start, target)
        if is_checked and self.crc:
            self._add_to_checksum((start, len(target), crc32(target.data)), source, offset)
        self._to_native(target)

    def read_view(self, start: int, strides: tuple[int, ...], out: Array, checked: bool) -> None:
        """Fill `out` from a view whose strides count bytes, passing over the bytes between its rows."""
        axes = sorted((strides[axis], axis) for axis, length in enumerate(out.shape) if length > 1)
        if out.flags.c_contiguous and all(stride == out.strides[axis] for stride, axis in axes):
            self.read_part(start, out.reshape(-1).view(np.uint8), checked)
            return
        span, widest_gap = out.itemsize, 0
        for stride, axis in axes:
            widest_gap = max(widest_gap, stride - span)
            span += (out.shape[axis] - 1) * stride
        is_dense = widest_gap <= self.read_gap
        if is_dense and span <= max(STREAM_CHUNK, out.itemsize):
            data = np.empty(span, np.uint8)
            self.read_part(start, data, checked)
            out[...] = np.ndarray(out.shape, out.dtype, data, 0, strides)
            return
        stride, axis = axes[-1]
        rows = max(1, min(STREAM_CHUNK // stride, out.shape[axis] // 2)) if is_dense else 1
        for first in range(0, out.shape[axis], rows):
            part = out[(*[slice(None)] * axis, slice(first, first + rows))]
            self.read_view(start + first * stride, strides, part, checked and is_dense)

    @property
    def may_be_refused(self) -> bool:
        """Whether reading it could still end in an error about its values."""
        return bool(self.crc or getattr(self.locate()[0], "file_checksum", None))

    @property
    def read_gap(self) -> int:
        """The bytes between two ranges that cost less to read than a second read does."""
        return getattr(self.locate()[0], "read_gap", _PAGE)

    def mapped(self) -> Array | None:
        """The bytes as a copy-on-write map, where they lie in a file as they are needed."""
        if self.swap > 1 or not self.nbytes:
            return None
        source, offset = self.locate()
        whole = source.private_map()
        return None if whole is None else np.frombuffer(whole, np.uint8, self.nbytes, offset)

    def verify(self) -> None:
        """Compare the checksum, reading whatever has not been read yet."""
        if self.crc and _checksums_of(self.locate()[0]) != "never":
            self._add_to_checksum((self.nbytes, 0, 0), *self.locate(), reach=self.nbytes)

    def verify_after_part(self) -> None:
        """As `verify`, where the source checks slices and no pass is about to read the rest."""
        if self.crc and self._running:
            source = self.locate()[0]
            is_deferred = getattr(getattr(source, "whole", source), "defers_checksums", False)
            if _checksums_of(source) == "slices" and not is_deferred:
                self.verify()

    def _add_to_checksum(
        self, part: tuple[int, int, int], source: ByteSource, offset: int, reach: int = _MAX_PADDING
    ) -> None:
        """Gaps of up to `reach` bytes are read here, since no tensor will ask for padding."""
        with _RunningChecksum.creating:
            running = self._running = self._running or _RunningChecksum(self.crc_before)
        with running.lock:
            heapq.heappush(running.ahead, part)
            while running.ahead and running.ahead[0][0] - running.end <= reach:
                start, count, crc = heapq.heappop(running.ahead)
                if start >= running.end:
                    running.read_up_to(start, source, offset)
                    running.value, running.end = crc32_combine(running.value, crc, count), start + count
            if self.nbytes - running.end <= min(reach, _PAGE):
                running.read_up_to(self.nbytes, source, offset)
                self._compare(running.value, source)

    def _compare(self, found: int, source: ByteSource) -> None:
        if (expected := self.crc) and found != expected:
            raise bad_checksum(source.name, self.label, expected, found)
        self.crc = 0

    def _to_native(self, data: Array) -> None:
        if self.swap > 1:
            data[: len(data) - len(data) % self.swap].view(f"u{self.swap}").byteswap(inplace=True)


class Span(Storage):
    """A storage whose place is known from the start."""

    def __init__(self, source: ByteSource, offset: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._source = source
        self._offset = offset

    def locate(self) -> tuple[ByteSource, int]:
        return self._source, self._offset


class FileChecksum:
    """One CRC for a file of many storages. It is compared when the first of them is read."""

    is_deferred = False
    """While it is set, reads only add to the CRC, so that a pass over the file reads no byte twice."""

    def __init__(self, file: ByteSource, content: Storage) -> None:
        """`content` has the bytes of `file` and their CRC."""
        self._file = file
        self.content = content
        self.bytes_read = 0

    def add(self, source: ByteSource, offset: int, data: Array) -> None:
        if not (self.is_deferred and source is self._file):
            self.content.verify()
        elif self.content.crc:
            self.bytes_read += len(data)
            self.content._add_to_checksum((offset, len(data), crc32(data.data)), *self.content.locate())


FillBox = Callable[[Box, Array, bool], None]
"""Writes the values of an ascending box into an array of its shape. The flag is `read_part`'s `checked`."""


class ComputedStorage(Storage):
    """The bytes of a tensor in C order, made box by box from other tensors: joined, sliced or scaled."""

    def __init__(
        self, shape: tuple[int, ...], element: DType, fill_box: FillBox, verify_inputs: Callable[[], Any]
    ) -> None:
        super().__init__(math.prod(shape) * element.itemsize, _nowhere)
        self.shape = shape
        self.fill_box = fill_box
        self._element = element
        self._verify_inputs = verify_inputs

    def fill(self, target: Array, *, verify: bool = True) -> None:
        self.read_part(0, target, verify)
        if verify:
            self.verify()

    def read_part(self, start: int, target: Array, checked: bool) -> None:
        values = target.view(self._element.numpy)
        first = start // values.itemsize
        for box in boxes_between(self.shape, first, first + len(values)):
            count = math.prod(shape_of(box))
            self.fill_box(box, values[:count].reshape(shape_of(box)), checked)
            values = values[count:]

    @property
    def may_be_refused(self) -> bool:
        return True

    @property
    def read_gap(self) -> int:
        return _MAX_PADDING

    def mapped(self) -> None:
        return None

    def verify(self) -> None:
        self._verify_inputs()


def _nowhere() -> tuple[ByteSource, int]:
    raise TypeError("computed bytes lie in no file")


def bad_checksum(name: str, member: str, expected: int, found: int) -> FormatError:
    return FormatError(
        f"{name}: {member} is damaged: its CRC checksum is {found:08x}, and should be {expected:08x}. "
        "Download or copy the file again."
    )
