"""Blobs for which each read has a price: a request, or a seek in the caller's own stream."""

import bz2
import gzip
import lzma
import mmap
import threading
import zipfile
from collections.abc import Hashable, Iterator
from typing import Any

from loadstone.errors import UsageError, file_error
from loadstone.io.blob import Blob, Bytes, collect, cut_off
from loadstone.io.cache import MemoryCache
from loadstone.limits import MIB

_KEPT_READS = 8
_MOST_EXTRA = 8 * MIB
_COPY_PIECE = 16 * MIB
_MAX_REWINDS = 12
_recent = MemoryCache(64 * MIB)


class RangeBlob(Blob):
    """`read` is for headers, and fetches a little more to keep. `read_into` fetches exactly its bytes."""

    prefers_order = True

    def __init__(self, name: str, size: int, key: Hashable = None) -> None:
        """Blobs of the same `key` share what they keep."""
        self.name = name
        self.size = size
        self._key = key or object()
        self._copy: Blob | None = None
        self._is_closed = False
        self._run = (0, 0)
        """Where the reads that have followed each other began, and how far they are fetched."""

    def _fetch(self, offset: int, target: memoryview) -> None:
        raise NotImplementedError

    def _expects_whole(self) -> bool:
        """Whether reads are served from larger ones anyway."""
        return False

    def keep(self, offset: int, content: bytes | bytearray) -> None:
        """Beside the file's start and the last few small reads."""
        earlier = [each for each in _recent.get(self._key) or () if len(each[1]) <= MIB // 4]
        kept = [(offset, content), *sorted(earlier, key=lambda each: each[0] > 0)[:_KEPT_READS]]
        _recent.put(self._key, kept, sum(len(each[1]) + 200 for each in kept))

    def _take_known(self, offset: int, target: memoryview) -> tuple[int, memoryview]:
        """Fill what is kept of the start of `target`, and give the rest."""
        self.check(offset, len(target))
        if self._is_closed:
            raise self._closed()
        for start, content in _recent.get(self._key) or ():
            if start <= offset:
                known = memoryview(content)[offset - start :][: len(target)]
                target[: len(known)] = known
                offset, target = offset + len(known), target[len(known) :]
        return offset, target

    def read(self, offset: int, count: int) -> bytes:
        self.check(offset, count)
        # Small records follow each other, so a header's neighbours come with it.
        self._read_around(offset, content := memoryview(bytearray(count)), 16 << 10, 0)
        return bytes(content)

    def read_on(self, offset: int, target: memoryview) -> None:
        # Passing over a photo in a tar costs less than a request for the next header.
        self._read_around(offset, target, 4096, MIB // 2)

    def _read_around(self, offset: int, target: memoryview, least: int, gap: int) -> None:
        """Fetch as much more as the reads before this one have covered, so at most half is in vain."""
        offset, target = self._take_known(offset, target)
        if not target or self._copy or self._expects_whole():
            return self.read_into(offset, target)
        start = self._run[0] if self._run[0] <= offset <= self._run[1] + gap else offset
        extra = min(max(least, offset - start), _MOST_EXTRA, self.size - offset - len(target))
        self._fetch(offset, memoryview(content := bytearray(len(target) + extra)))
        self._run = start, offset + len(content)
        target[:] = memoryview(content)[: len(target)]
        used = len(target) if len(target) > MIB // 8 else 0
        self.keep(offset + used, content[used:] if used else content)

    def read_into(self, offset: int, target: memoryview) -> None:
        offset, target = self._take_known(offset, target)
        if target:
            (self._copy.read_into if self._copy else self._fetch)(offset, target)

    def copy(self) -> Blob:
        """Fetch everything, into memory or a temporary file. Later reads come from there."""
        if self._copy is None:
            self._copy = collect(self.name, self._pieces())
        return self._copy

    def _pieces(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _COPY_PIECE):
            piece = bytearray(min(_COPY_PIECE, self.size - offset))
            self.read_into(offset, memoryview(piece))
            yield bytes(piece)

    def content(self) -> Bytes:
        return self.copy().content()

    def private_map(self) -> mmap.mmap | None:
        return self._copy.private_map() if self._copy else None

    def close(self) -> None:
        self._is_closed = True
        if self._copy:
            self._copy.close()


class StreamBlob(RangeBlob):
    """Part of a seekable file object, which its owner must keep open."""

    def __init__(self, name: str, stream: Any, start: int, size: int) -> None:
        super().__init__(name, size)
        self._stream = stream
        self._start = start
        self._seeking = threading.RLock()
        # These go back by reading again from their start, so many jumps would take quadratic time.
        rereads = isinstance(stream, zipfile.ZipExtFile | gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile)
        self._rewinds_left = _MAX_REWINDS if rereads else -1

    def _fetch(self, offset: int, target: memoryview) -> None:
        try:
            with self._seeking:
                if self._copy is None and self._start + offset < self._stream.tell():
                    self._rewinds_left -= 1
                    if self._rewinds_left == 0:
                        self.copy()
                if self._copy:
                    return self._copy.read_into(offset, target)
                self._stream.seek(self._start + offset)
                while target:
                    if not (chunk := self._stream.read(min(len(target), MIB))):
                        raise cut_off(self.name, "it shrank while it was read")
                    target[: len(chunk)] = chunk
                    target = target[len(chunk) :]
        except OSError as error:
            raise file_error(self.name, error) from error
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"{self.name}: cannot read it ({error}). Keep the file open until its tensors are read."
            ) from error
