"""What every remote store shares: reads held to one version, which retry and resume, and clear errors."""

import math
import os
import re
import shutil
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from loadstone.errors import (
    AccessError,
    DownloadError,
    LoadstoneError,
    MissingFileError,
    OutageError,
    UsageError,
    file_error,
    warn,
)
from loadstone.io.blob import Blob
from loadstone.io.cache import DiskCache
from loadstone.io.remote.blob import RemoteBlob
from loadstone.io.retries import TransferError, retrying
from loadstone.io.store import Reading, Store
from loadstone.io.temporary import Scratch
from loadstone.io.urls import without_secrets
from loadstone.io.versions import Stat, replaced
from loadstone.limits import MIB

FIRST_BYTES = 64 << 10
"""What the request that opens a file asks for. Most headers lie within it."""
LARGE_COPY = 32 * MIB
UNKNOWN = -1

_SECRET_OPTION = re.compile(r"key|secret|token|password|auth|credential|headers|cookie", re.IGNORECASE)


class MissingRootError(Exception):
    """What all paths lie in is missing. It is no `FileNotFoundError`, which would mean an empty folder."""


class Answer(NamedTuple):
    stat: Stat
    """Its size can be `UNKNOWN`."""
    start: int | None
    """The offset of the first chunk, or None if the whole file comes, whatever was asked for."""
    chunks: Iterator[bytes]


class Clients:
    """One for each process. A forked worker keeps its parent's unused, since closing it would close both."""

    def __init__(self) -> None:
        self._clients: dict[int, Any] = {}
        self._locks: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Clients, ()

    def own(self, connect: Callable[[], Any]) -> Any:
        with self._locks.setdefault(process := os.getpid(), threading.Lock()):
            if process not in self._clients:
                self._clients[process] = connect()
        return self._clients[process]


class RemoteStore(Store):
    """One service, with the caller's settings. Each process connects for itself."""

    access_advice = "Check your credentials and permissions."

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._uri, self._options = uri.strip(), dict(options)
        self._id = os.urandom(8)
        self._scratch: Scratch | None = None
        self._copies: DiskCache | None = None
        """Whole files from a server without ranges."""
        self._clients = Clients()
        self._locks: dict[tuple[int, str], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_locks": {}, "_copies": None}

    def _lock(self, purpose: str) -> Any:
        return self._locks.setdefault((os.getpid(), purpose), threading.Lock())

    @property
    def client(self) -> Any:
        return self._clients.own(self._connect)

    def connect_as(self, other: Store) -> None:
        if type(other) is type(self) and isinstance(other, RemoteStore) and other._options == self._options:
            self._clients = other._clients

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def given_path(self) -> str:
        """The path that the caller's URI names in this store."""

    @abstractmethod
    def _get(self, path: str, offset: int, end: float, pin: Stat | None) -> AbstractContextManager[Answer]:
        """One request. `end` can be infinite. The answer can be shorter, and need not be of `pin`."""

    def read(self, path: str, name: str, offset: int, count: int | None, pin: Stat | None) -> Reading:
        def begin() -> tuple[Stat, bytes, Reading]:
            answer = self._read_once(path, name, offset, end, pin)
            return next(answer), next(answer, b""), answer

        end = math.inf if count is None else offset + count
        if pin:
            yield pin
        while pin is None or offset < min(end, pin.size):
            # A try that brings some bytes costs no retry, so a long range finishes on a poor connection.
            stat, first, rest = retrying(begin)
            with closing(rest):
                if pin is None:
                    yield (pin := stat)
                try:
                    for chunk in filter(None, chain([first], rest)):
                        offset += len(chunk)
                        yield chunk
                except TransferError as error:
                    if not error.passing:
                        raise

    def _read_once(self, path: str, name: str, offset: int, end: float, pin: Stat | None) -> Reading:
        def request() -> AbstractContextManager[Answer]:
            # A file that is not pinned can have a copy too, which a question for its version finds.
            if self._scratch and (now := pin or self.stat(path)):
                with suppress(FileNotFoundError):
                    return _from_copy(open(self._cache().path(f"{path} {now.version}"), "rb"), now, offset)
            return self._get(path, offset, max(end, offset + 1), pin)

        try:
            with request() as answer:
                stat, start, _ = answer
                if pin and (stat.size not in (pin.size, UNKNOWN) or stat.version != pin.version):
                    raise replaced(name)
                if start is None and (offset or end < stat.size or stat.size == UNKNOWN):
                    with _from_copy(self.copy(path, name, answer), stat, offset) as answer:
                        yield from _wanted(answer, offset, end, pin, name)
                else:
                    yield from _wanted(answer, offset, end, pin, name)
        except FileNotFoundError:
            if pin:
                raise replaced(name) from None
            raise

    def _cache(self) -> DiskCache:
        if self._copies is None:
            self._scratch = self._scratch or Scratch()
            self._copies = DiskCache(self._scratch.path, shutil.disk_usage(self._scratch.path).free * 3 // 4)
        return self._copies

    def copy(self, path: str, name: str, answer: Answer) -> BinaryIO:
        """Keep a whole file for as long as this store is in use, within 3/4 of the free space."""
        key, size = f"{path} {answer.stat.version}", answer.stat.size
        with self._lock("copy"):
            copy = self._cache().path(key)
            if not (copy.exists() and copy.stat().st_size == size):  # another thread may have been quicker
                if size > LARGE_COPY:
                    warn(f"{name}: the server has no byte ranges, so {size:,} bytes go to a temporary file.")
                try:
                    self._cache().keep(key, answer.chunks, max(size, 0))
                except OSError as error:
                    raise AccessError(str(file_error(copy.parent, error, doing="write"))) from error
            return open(copy, "rb")

    def open(self, path: str, name: str, pin: Stat | None) -> Blob:
        reading = self.read(path, name, 0, 0 if pin else FIRST_BYTES, pin)
        stat = next(reading)
        blob = RemoteBlob(name, stat.size, (self._id, path, stat), partial(self._fill, path, name, stat))
        if first := b"".join(reading):
            blob.keep(0, first)
        return blob

    def _fill(self, path: str, name: str, pin: Stat, offset: int, target: memoryview) -> None:
        with self.errors(name):
            reading = self.read(path, name, offset, len(target), pin)
            next(reading)
            for chunk in reading:
                target[: len(chunk)] = chunk
                target = target[len(chunk) :]

    def _read_only(self) -> UsageError:
        return UsageError(
            f"{without_secrets(self._uri)}: this kind of location can only be read. "
            "Write to a local path, or to an object store such as s3:// or gs://."
        )

    def create(self, path: str, size: int | None) -> AbstractContextManager[BinaryIO]:
        raise self._read_only()

    def delete(self, paths: Sequence[str]) -> None:
        raise self._read_only()

    @contextmanager
    def errors(self, name: str, doing: str = "read") -> Iterator[None]:
        """Raise a failure as ours, without its cause, since a traceback would print the whole URL."""
        try:
            yield
        except TransferError as error:
            # Such a status is about this one address. Any other failure could hit every file.
            kind = DownloadError if 400 <= error.status < 500 and not error.passing else OutageError
            cause = self._scrubbed(error)
            raise kind(f"{name}: cannot {doing} it: {cause}. Check the address, and try again.") from None
        except MissingRootError as error:
            raise MissingFileError(str(error)) from None
        except (LoadstoneError, MemoryError, Warning):
            raise
        except (FileNotFoundError, IsADirectoryError) as error:
            raise file_error(name, error) from None
        except Exception as error:  # each library has its own kinds
            advice = "Check the address, the storage options and your credentials."
            advice = self.access_advice if isinstance(error, PermissionError) else advice
            ours = AccessError(f"{name}: cannot {doing} it ({self._scrubbed(error)}). {advice}")
            ours.errno = getattr(error, "errno", None)
            raise ours from None

    def _scrubbed(self, error: Exception) -> str:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        text = re.sub(r"\w+://[^\s'\"]+", lambda url: without_secrets(url[0]), text)
        for secret in _secrets_in(self._options):
            text = text.replace(secret, "***")
        return " ".join(text.split())[:400]


@contextmanager
def _from_copy(file: BinaryIO, stat: Stat, offset: int) -> Iterator[Answer]:
    with file:
        size = os.fstat(file.fileno()).st_size
        file.seek(offset)
        yield Answer(replace(stat, size=size), offset, iter(partial(file.read, FIRST_BYTES), b""))


def _wanted(answer: Answer, offset: int, end: float, pin: Stat | None, name: str) -> Reading:
    """The bytes from `offset` to `end`. A server may send others around them, or fewer."""
    if pin and answer.stat != pin:
        raise replaced(name)
    yield answer.stat
    position, end = answer.start or 0, int(min(end, answer.stat.size))
    for chunk in answer.chunks if position <= offset else ():
        yield from filter(None, [chunk[max(offset - position, 0) : max(end - position, 0)]])
        if (position := position + len(chunk)) > end:
            return
    if offset < end and not (answer.start or 0) <= offset < position:
        raise TransferError("the server did not send the byte range that was asked for")


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or bool(_SECRET_OPTION.search(str(key))))
    elif is_secret and isinstance(value, str):
        # Word by word, since a message may show a header's value escaped, or without its "Bearer".
        yield from (word for word in value.split() if len(word) > 3)


def byte_range(offset: int, end: float) -> str:
    return f"bytes={offset}-{'' if end == math.inf else int(end) - 1}"


def served(content_range: str) -> tuple[int, int]:
    """The offset at which a partial answer starts, and the size of the whole file."""
    if not (found := re.fullmatch(r"bytes (\d{1,20})-\d+/(?:(\d{1,20})|\*)", content_range)):
        raise TransferError("the server sent part of the file, and did not say which")
    return int(found[1]), int(found[2] or UNKNOWN)
