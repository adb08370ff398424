"""A file or folder, on this machine or behind a URI."""

import errno
import io
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from loadstone.errors import UsageError, file_error
from loadstone.io.atomic import StrPath, sync_folder
from loadstone.io.blob import Blob
from loadstone.io.cache import DiskCache
from loadstone.io.local import LocalStore, open_file
from loadstone.io.store import ANY, FOLDER, LINKED_FOLDER, ConflictError, Listing, Reading, Store
from loadstone.io.threads import each
from loadstone.io.urls import path_of_file_url, scheme_of, without_secrets
from loadstone.io.versions import Stat, version_of

StorageOptions = Mapping[str, Any]
"""Settings and credentials for the service behind a URI, named as fsspec names them."""

# pathlib turns "s3://bucket" into "s3:/bucket", which would be a local folder called "s3:".
_COLLAPSED_URI = re.compile(r"(s3a?|gc?s|hf|https?|hdfs|az|abfss?):[/\\](?![/\\])", re.IGNORECASE)


def _text_of(given: StrPath) -> str:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"Expected a path or a URI, not {type(given).__name__}.")
    text = os.fspath(given)
    if collapsed := _COLLAPSED_URI.match(text):
        return f"{collapsed[1]}://{text[collapsed.end() :]}".replace(os.sep, "/")
    return text


def local_path(given: StrPath, what: str) -> Path:
    """`given` as a path. A URI is refused, since `what` (such as "A run") must be on a file system."""
    text = _text_of(given)
    if (scheme := scheme_of(text)) in (None, "data"):
        return Path(text).expanduser()
    if scheme == "file":
        return Path(path_of_file_url(text))
    raise UsageError(
        f"{without_secrets(text)}: {what[:1].lower()}{what[1:]} must be on a local or mounted file system, "
        "not behind a URI. Give a path, and copy the result there afterwards."
    )


class Chunks(Iterator[bytes]):
    """A range of a file, in order. `stat` says which version it comes from."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self.close = reading, reading.close
        self.stat: Stat = next(reading)

    def __next__(self) -> bytes:
        return cast(bytes, next(self._reading))


@dataclass(frozen=True)
class Location:
    name: str = field(compare=False)
    """For messages."""
    path: str
    store: Store = field(default_factory=LocalStore, repr=False)
    pin: Stat | None = None
    """The version that every read gives, in any process, or else raises `ReplacedError`."""

    @staticmethod
    def of(given: "StrPath | Location", storage_options: StorageOptions | None = None) -> "Location":
        """A local path is made absolute, so that it means the same in a worker."""
        if isinstance(given, Location):
            return given
        if not isinstance(storage_options, Mapping | None):
            raise UsageError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
        text = _text_of(given)
        scheme = scheme_of(text)
        if scheme is None or scheme in ("data", "file"):
            path = path_of_file_url(text) if scheme == "file" else os.path.expanduser(text)
            # After a link, ".." leads elsewhere than the text says.
            if ".." in path and (real := os.path.realpath(path)) != os.path.realpath(os.path.abspath(path)):
                path = real
            return Location(text, os.path.abspath(path))
        from loadstone.io.remote.schemes import store_for

        name = without_secrets(text).rstrip("/")
        try:
            store = store_for(text, scheme, storage_options or {})
        except UsageError:
            raise
        except ValueError:
            raise UsageError(f"{name}: this is not a valid URL. Check it.") from None
        with store.errors(name):
            return Location(name, store.given_path(), store)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Location":
        join = self.store.paths.join
        return Location(join(self.name, child), join(self.path, child), self.store)

    @property
    def is_local(self) -> bool:
        return not self.store.is_remote

    @property
    def has_latency(self) -> bool:
        """Whether each read waits for a request, so that few long ones are better than many short ones."""
        return self.store.is_remote

    @property
    def cache_key(self) -> str | None:
        """Stands for the pinned content, in any process. None where a change could keep the version."""
        if not (self.pin and self.pin.version):
            return None
        # A file system's clock is coarse, so a write right after the last may leave the time as it is.
        is_fresh = self.pin.sample and 0 <= time.time_ns() - self.pin.changed_ns < 2 * 10**9
        where = self.store.address, self.path, self.store.query
        return None if is_fresh else ascii((where, self.pin, self.pin.sample))

    @property
    def local_path(self) -> Path | None:
        """For a library that maps or opens a file itself."""
        return None if self.store.is_remote else Path(self.path)

    @property
    def parent(self) -> "Location":
        folder, name = self.store.paths.split(self.name.rstrip(self.store.paths.sep))
        path = self.store.paths.dirname(self.path)
        return Location(folder if name == self.base_name or self.store.is_remote else path, path, self.store)

    @property
    def base_name(self) -> str:
        return os.path.basename(self.path)

    def resolved(self) -> "Location":
        """With links followed, and without "..", so that two names of one file are equal."""
        return Location(self.name, self.store.resolve(self.path), self.store)

    def contains(self, other: "Location") -> bool:
        """Whether `other` lies under this folder, once links are followed."""
        paths = self.store.paths
        root, path = (paths.normcase(each.resolved().path) for each in (self, other))
        return self.store == other.store and path.startswith(paths.join(root, ""))

    def is_same(self, other: "Location") -> bool:
        """Whether both name one file or folder, also through links."""
        with suppress(OSError, ValueError):
            if self.local_path and other.local_path:
                return os.path.samefile(self.path, other.path)
        return self.resolved() == other.resolved()

    @contextmanager
    def errors(self, doing: str = "read") -> Iterator[None]:
        """Name this location in any error of the operating system."""
        try:
            yield
        except OSError as error:
            raise file_error(self, error, doing=doing) from error

    def stat(self) -> Stat | None:
        """Of the file as it is now, or None if there is none."""
        with self.store.errors(self.name):
            return self.store.stat(self.path)

    def pinned(self, stat: Stat | None = None) -> "Location":
        """Held to the version `stat`, which costs no request, or else to the one that is there now."""
        if not (stat := stat or self.pin) and self.local_path:
            with open_file(self.path, self.name) as file, self.errors():
                stat = version_of(file.fileno())
        if not (stat := stat or self.stat()):
            raise file_error(self, FileNotFoundError(errno.ENOENT, ""))
        return replace(self, pin=stat)

    @property
    def version(self) -> Stat:
        """The pin, or else the file as it is now."""
        return self.pin or cast(Stat, self.pinned().pin)

    def is_file(self) -> bool:
        return self.stat() is not None

    def is_pipe_or_device(self) -> bool:
        return bool((path := self.local_path) and path.exists() and not (path.is_file() or path.is_dir()))

    def is_folder(self) -> bool:
        with self.store.errors(self.name):
            return self.store.is_folder(self.path)

    def listing(self, recursive: bool = False) -> Listing:
        with self.store.errors(self.name):
            found = (self.store.walk if recursive else self.store.list)(self.path)
        # A bucket's keys are any text, and none may lead out of the folder.
        return {name: found[name] for name in sorted(found) if {"", ".", ".."}.isdisjoint(name.split("/"))}

    def names(self) -> list[str]:
        """What the folder holds. A missing folder holds nothing."""
        return list(self.listing())

    def folders(self) -> list[str]:
        return [name for name, stat in self.listing().items() if stat is FOLDER or stat is LINKED_FOLDER]

    def files(self, *, recursive: bool = False) -> dict[str, Stat]:
        """The files in the folder, by relative path. Linked folders are not entered."""
        return self.contents(recursive=recursive)[0]

    def contents(self, *, recursive: bool = False) -> tuple[dict[str, Stat], list[str]]:
        """`files` and `folders`, from one listing."""
        found = self.listing(recursive)
        folders = [name for name, stat in found.items() if stat is FOLDER or stat is LINKED_FOLDER]
        found |= self.stats_of([name for name in found if not found[name]]) | dict.fromkeys(folders)
        return {name: stat for name, stat in found.items() if stat}, folders

    def stats_of(self, names: list[str]) -> Listing:
        stats = each(lambda name: (self / name).stat(), names, at_once=16 if self.has_latency else 1)
        return dict(zip(names, stats, strict=True))

    def blob(self) -> Blob:
        with self.store.errors(self.name):
            return self.store.open(self.path, self.name, self.pin)

    def open(self) -> BinaryIO:
        """A regular file, to read and seek in. One on a disk that is not pinned may grow meanwhile."""
        if self.pin or self.store.is_remote:
            return self.blob().buffered()
        return io.BufferedReader(open_file(self.path, self.name))

    def chunks(self, offset: int = 0, count: int | None = None) -> Chunks:
        """A range of any length in one request, which goes on from where it was cut off."""

        def reading() -> Reading:
            with self.store.errors(self.name):
                yield from self.store.read(self.path, self.name, offset, count, self.pin)

        return Chunks(reading())

    def read_range(self, offset: int, count: int) -> bytes:
        """Fewer bytes at the end of the file."""
        return b"".join(self.chunks(offset, count))

    def read_cached(
        self, cache: DiskCache, key: str, offset: int, count: int, *, fresh: bool = False
    ) -> bytes:
        """As `read_range`, with what took a request kept in `cache`. `key` stands for the file's content."""
        if self.store.is_remote and cache.max_bytes:
            return cache.read(self.read_range, key, offset, count, fresh)
        return self.read_range(offset, count)

    def read(self) -> bytes:
        if self.pin or self.store.is_remote:
            return b"".join(self.chunks())
        with open_file(self.path, self.name) as file, self.errors():
            return file.readall()

    @contextmanager
    def create(self, *, size: int | None = None) -> Iterator[BinaryIO]:
        """Write a file that appears whole or not at all. In a bucket, one over 150 GiB needs its `size`."""
        with self.store.errors(self.name, "write"), self.store.create(self.path, size) as file:
            yield file

    def write(self, content: bytes, *, expect: str = ANY) -> str:
        """Gives the new version. `expect` is `ABSENT` or a version, and anything else a `ConflictError`."""
        with self.store.errors(self.name, "write"):
            try:
                return self.store.put(self.path, content, expect)
            except FileExistsError:
                if expect == ANY:
                    raise
        raise ConflictError(f"{self}: another process has written it meanwhile. Wait for that one to end.")

    def move(self, target: "Location") -> None:
        """Give a file another name in the same store."""
        with self.store.errors(target.name, "write"):
            self.store.move(self.path, self.name, target.path)

    def link(self, target: "Location") -> bool:
        """Give a file a second name, if the store can without a copy."""
        with suppress(OSError):
            if self.local_path and target.local_path:
                os.link(self.path, target.path)
                sync_folder(target.parent.path)
                return True
        return False

    def remove(self) -> None:
        """Delete this file or empty folder, if it is there."""
        with self.store.errors(self.name, "delete"):
            self.store.delete([self.path])

    def remove_all(self, names: Iterable[str]) -> None:
        """Delete these files of the folder, in any order."""
        with self.store.errors(self.name, "delete"):
            self.store.delete([(self / name).path for name in names])

    def remove_tree(self) -> None:
        with self.store.errors(self.name, "delete"):
            self.store.delete_tree(self.path)

    def free_bytes(self) -> int | None:
        """The room in this folder, or None where there is no known end to it."""
        if not (path := self.local_path):
            return None
        disk = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists()))
        return disk.free if disk.total else None  # some network file systems report a size of 0
