"""Random access to the bytes of a file or a buffer, with every range checked."""

import io
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

from loadstone.errors import FormatError, UsageError, file_error
from loadstone.io.versions import Stat, check_version, replaced, version_of

Bytes = bytes | mmap.mmap

_MAX_COLLECTED_IN_MEMORY = 64 << 20
_POOLED_FILES = 16


def cut_off(name: object, detail: str) -> FormatError:
    return FormatError(
        f"{name}: the file is truncated, as after a cut-off download or save ({detail}). "
        "Download or copy it again."
    )


class Blob:
    """Bytes in memory."""

    location: Any = None
    """The `Location` that the bytes came from, if any, to find the files beside them."""
    is_remote = False
    read_gap = 4096
    """The bytes between two ranges that cost less to read than a second read does."""
    prefers_order = False
    """Whether reads are much faster one after another than from several places at once."""
    stored_size: int | None = None
    """The size of the compressed file that these bytes came from, if they did."""
    file_checksum: Any = None
    """The `FileChecksum` that is kept elsewhere for all of these bytes, as for a member of a zip file."""
    defers_checksums = False
    """Whether a pass is under way that compares the checksums of partly read storages at its end."""
    checksums: Literal["never", "whole", "slices"] = "whole"
    """Which reads of its tensors compare checksums. For a slice, that costs a read of all that one covers."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        self.size = len(content)
        self._content: Bytes | None = content

    def check(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise cut_off(self.name, f"it has {self.size:,} bytes and needs {offset + count:,}")

    def content(self) -> Bytes:
        """All the bytes, to index and slice."""
        if self._content is None:
            raise self._closed()
        return self._content

    def read(self, offset: int, count: int) -> bytes:
        self.check(offset, count)
        return self.content()[offset : offset + count]

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size))

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check(offset, len(target))
        target[:] = memoryview(self.content())[offset : offset + len(target)]

    def private_map(self) -> mmap.mmap | None:
        """A writable map whose changes never reach the file, where there is a file."""
        return None

    def stream(self) -> BinaryIO:
        """All the bytes, as a binary file."""
        return cast(BinaryIO, Window(self, 0, self.size))

    def buffered(self) -> BinaryIO:
        """As `stream`, for reads of any size. Closing the file closes the blob."""
        return io.BufferedReader(_File(self, 0, self.size), 4096)

    def read_on(self, offset: int, target: memoryview) -> None:
        """As `read_into`, where what follows is likely to be read next."""
        self.read_into(offset, target)

    def section(self, offset: int, count: int) -> "Blob":
        """A range of the bytes, as a blob of its own. Closing it leaves this one open."""
        self.check(offset, count)
        return _Section(self, offset, count)

    @property
    def whole(self) -> "Blob":
        """The blob that this is a section of, or else itself."""
        return self

    @property
    def has_latency(self) -> bool:
        """Whether a second read of the same bytes is worth avoiding."""
        return self.is_remote

    def keep_open(self) -> None:
        """Never give up the file's descriptor, so that it can be read after it is renamed or deleted."""

    def close(self) -> None:
        self._content = None

    def _closed(self) -> UsageError:
        return UsageError(f"{self.name}: the checkpoint is closed. Read its tensors inside the `with` block.")


class _Section(Blob):
    def __init__(self, outer: Blob, offset: int, count: int) -> None:
        self.name = outer.name
        self.size = count
        self.is_remote = outer.is_remote
        self.read_gap = outer.read_gap
        self.file_checksum = outer.file_checksum
        self._outer = outer
        self._offset = offset
        self._content = None

    @property
    def whole(self) -> Blob:
        return self._outer.whole

    def content(self) -> Bytes:
        if self._content is None:
            self._content = self.read(0, self.size)
        return self._content

    def read(self, offset: int, count: int) -> bytes:
        self.check(offset, count)
        return self._outer.read(self._offset + offset, count)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check(offset, len(target))
        self._outer.read_into(self._offset + offset, target)


class _OpenFile:
    """Closes its file once nobody holds it, so that a read on another thread can finish."""

    def __init__(self, file: io.FileIO) -> None:
        self.file = file

    def __del__(self) -> None:
        self.file.close()


_pool: deque["weakref.ref[FileBlob]"] = deque()
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class FileBlob(Blob):
    """One version of a regular file. It is safe to read from several threads.

    A checkpoint can have more files than a process can have open. So of those that are `pooled`, only the
    latest few keep a descriptor, and the others open their path again when they are read.
    """

    def __init__(
        self, name: str, file: io.FileIO, path: Path | None, *, pooled: bool = False, pin: Stat | None = None
    ) -> None:
        self.name = name
        self._path = path
        self._open: _OpenFile | None = _OpenFile(file)
        self.version = pin or version_of(file.fileno())
        self.size = self.version.size
        self._content = None
        self._private: mmap.mmap | None = None
        self._seeking = threading.Lock()
        self._is_closed = False
        self._is_pooled = pooled
        self._join_pool()

    def _join_pool(self) -> None:
        if self._is_pooled:
            _pool.append(weakref.ref(self))
            if len(_pool) > _POOLED_FILES and (oldest := _pool.popleft()()) and oldest._is_pooled:
                oldest._open = oldest._content = None  # a map holds a descriptor too

    def _opened(self) -> _OpenFile:
        if self._is_closed:
            raise self._closed()
        if (opened := self._open) is None:
            try:
                opened = self._open = _OpenFile(io.FileIO(cast(Path, self._path)))
            except FileNotFoundError:
                raise replaced(self.name) from None
            self._join_pool()
        return opened

    def _check_version(self, opened: _OpenFile) -> None:
        """After each read, since a file can be overwritten in place."""
        check_version(opened.file.fileno(), self.version, self.name)

    def keep_open(self) -> None:
        self._is_pooled = False

    def _map(self, access: int) -> mmap.mmap:
        try:
            self._check_version(opened := self._opened())
            if sys.version_info >= (3, 13) and sys.platform != "win32":
                return mmap.mmap(opened.file.fileno(), self.size, access=access, trackfd=False)
            mapped = mmap.mmap(opened.file.fileno(), self.size, access=access)
        except UsageError:
            raise
        except ValueError as error:
            raise replaced(self.name) from error
        except OSError as error:
            raise file_error(self.name, error) from error
        _maps.add(mapped)
        return mapped

    def content(self) -> Bytes:
        if (content := self._content) is None:
            content = self._content = self._map(mmap.ACCESS_READ) if self.size else b""
        elif opened := self._open:
            self._check_version(opened)
        return content

    def private_map(self) -> mmap.mmap | None:
        if self._private is None and self.size and not (self._is_pooled and _descriptors_run_short()):
            self._private = self._map(mmap.ACCESS_COPY)
        return self._private

    def read(self, offset: int, count: int) -> bytes:
        self.check(offset, count)
        if hasattr(os, "pread"):
            with suppress(OSError):
                opened = self._opened()
                if len(content := os.pread(opened.file.fileno(), count, offset)) == count:
                    self._check_version(opened)
                    return content
        # One call gives at most 2 GiB. `read_into` also raises any error as ours.
        target = bytearray(count)
        self.read_into(offset, memoryview(target))
        return bytes(target)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.check(offset, len(target))
        if self._is_closed:
            raise self._closed()
        while target:
            try:
                count = self._read_some(opened := self._opened(), offset, target)
                self._check_version(opened)
            except OSError as error:
                raise file_error(self.name, error) from error
            if not count:
                raise replaced(self.name)
            offset += count
            target = target[count:]

    def _read_some(self, opened: _OpenFile, offset: int, target: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(opened.file.fileno(), [target[: 1 << 30]], offset)
        with self._seeking:
            opened.file.seek(offset)
            return opened.file.readinto(target) or 0

    def close(self) -> None:
        # Arrays may still use the maps, which close when the last of them goes.
        self._is_closed = True
        self._content = self._private = self._open = None


def _descriptors_run_short() -> bool:
    """Before Python 3.13, each map holds a descriptor for as long as an array uses it."""
    return hasattr(os, "sysconf") and 0 < os.sysconf("SC_OPEN_MAX") // 2 < len(_maps)


def collect(name: str, chunks: Iterator[bytes], max_in_memory: int | None = None) -> Blob:
    """Join `chunks` in memory, or in a nameless temporary file once they are large."""
    kept = []
    size = 0
    for chunk in chunks:
        kept.append(chunk)
        if (size := size + len(chunk)) > (max_in_memory or _MAX_COLLECTED_IN_MEMORY):
            break
    else:
        return Blob(name, b"".join(kept))
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(kept)
            kept.clear()
            file.writelines(chunks)
            file.flush()
            return FileBlob(name, io.FileIO(os.dup(file.fileno())), None)
    except OSError as error:
        raise file_error(tempfile.tempdir or "The temporary folder", error, doing="write") from error


class Window(io.RawIOBase):
    """A range of a blob as a binary file."""

    def __init__(self, blob: Blob, offset: int, count: int) -> None:
        blob.check(offset, count)
        self._blob = blob
        self._start = offset
        self._count = count
        self._position = 0

    def _fill(self, offset: int, target: memoryview) -> None:
        self._blob.read_into(offset, target)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._count)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._count - self._position)]
        if target:
            self._fill(self._start + self._position, target)
        self._position += len(target)
        return len(target)

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._count - self._position)
        size = left if size < 0 else min(size, left)
        self._position += size
        return self._blob.read(self._start + self._position - size, size) if size else b""

    def readall(self) -> bytes:
        return self.read()


class _File(Window):
    def _fill(self, offset: int, target: memoryview) -> None:
        self._blob.read_on(offset, target)

    def close(self) -> None:
        self._blob.close()
        super().close()
