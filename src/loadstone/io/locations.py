"""A file or folder, on this machine or behind a URI."""

import io
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from loadstone.errors import FileError, UsageError, file_error
from loadstone.io.atomic import StrPath, atomic_file
from loadstone.io.blob import Blob, Window
from loadstone.io.urls import path_of_file_url, scheme_of, without_secrets

if TYPE_CHECKING:
    from loadstone.io.remote.store import Entry, Store

StorageOptions = Mapping[str, Any]
"""Settings and credentials for the service behind a URI, named as fsspec names them."""

# pathlib turns "s3://bucket" into "s3:/bucket", which would be a local folder called "s3:".
_COLLAPSED_URI = re.compile(r"(s3a?|gc?s|hf|https?|hdfs|az|abfss?):[/\\](?![/\\])", re.IGNORECASE)
_REMOTE_BUFFER = 256 << 10
_MAX_DEPTH = 32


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


@dataclass(frozen=True)
class Location:
    name: str = field(compare=False)
    """For messages."""
    path: str
    store: "Store | None" = None
    """None for this machine's files, which are used directly."""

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
            return Location(name, store.given_path().rstrip("/"), store)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Location":
        join = os.path.join if self.is_local else posixpath.join
        return Location(join(self.name, child), join(self.path, child), self.store)

    @property
    def is_local(self) -> bool:
        return self.store is None

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if self.is_local else None

    @property
    def parent(self) -> "Location":
        if self.store:
            return Location(posixpath.dirname(self.name), posixpath.dirname(self.path), self.store)
        folder, name = os.path.split(self.name.rstrip(os.sep))
        path = os.path.dirname(self.path)
        return Location(folder if name == self.base_name else path, path)

    @property
    def base_name(self) -> str:
        return os.path.basename(self.path)

    @contextmanager
    def errors(self, doing: str = "read") -> Iterator[None]:
        """Name this location in any error of the operating system."""
        try:
            yield
        except OSError as error:
            raise file_error(self, error, doing=doing) from error

    def _entry(self, store: "Store") -> "Entry | None":
        with store.errors(self.name):
            return store.entry(self.path)

    def _listing(self, store: "Store") -> dict[str, "Entry"]:
        with store.errors(self.name):
            found = store.listing(self.path)
        return {name: found[name] for name in sorted(found) if name not in ("", ".", "..")}

    def is_file(self) -> bool:
        return self.stamp() is not None if self.store else os.path.isfile(self.path)

    def is_same(self, other: "Location") -> bool:
        """Whether both name one file or folder, also through links."""
        with suppress(OSError, ValueError):
            if not (self.store or other.store):
                return os.path.samefile(self.path, other.path)
        return self == other

    def is_folder(self) -> bool:
        if self.store:
            return (entry := self._entry(self.store)) is not None and entry.is_folder
        return os.path.isdir(self.path)

    def stamp(self) -> tuple[int, int] | None:
        """The size and time of change in nanoseconds, or None if there is no such file."""
        if self.store:
            entry = self._entry(self.store)
            return None if entry is None or entry.is_folder else (entry.size or 0, entry.changed_ns)
        try:
            status = os.stat(self.path)
        except (OSError, ValueError):
            return None
        return status.st_size, status.st_mtime_ns

    def names(self) -> list[str]:
        """What the folder holds. A missing folder holds nothing."""
        if self.store:
            return list(self._listing(self.store))
        with self.errors():
            return sorted(os.listdir(self.path)) if os.path.lexists(self.path) else []

    def sizes(self) -> dict[str, int]:
        """The size of each file in the folder. An object store gives them all in one request."""
        return self._contents()[0]

    def walk(self, depth: int = _MAX_DEPTH) -> dict[str, int]:
        """The size of each file under the folder, by its relative path. Linked folders are not entered."""
        sizes, folders = self._contents()
        if folders and not depth:
            raise FileError(f"{self}: its folders nest over {_MAX_DEPTH} deep. Give a folder further down.")
        for folder in folders:
            sizes |= {f"{folder}/{path}": size for path, size in (self / folder).walk(depth - 1).items()}
        return dict(sorted(sizes.items()))

    def _contents(self) -> tuple[dict[str, int], list[str]]:
        sizes: dict[str, int | None]
        if self.store:
            listing = self._listing(self.store)
            folders = [name for name, entry in listing.items() if entry.is_folder]
            sizes = {name: entry.size for name, entry in listing.items() if not entry.is_folder}
        else:
            paths = {name: os.path.join(self.path, name) for name in self.names()}
            folders = [
                name for name, path in paths.items() if os.path.isdir(path) and not os.path.islink(path)
            ]
            sizes = {name: None for name, path in paths.items() if os.path.isfile(path)}
        for name, size in sizes.items():
            if size is None and (stamp := (self / name).stamp()):
                sizes[name] = stamp[0]
        return {name: size for name, size in sizes.items() if size is not None}, folders

    def remote_blob(self) -> Blob:
        """For `open_source`, which opens local files too."""
        from loadstone.io.remote.blob import RemoteBlob

        store = cast("Store", self.store)
        with store.errors(self.name):
            file = store.open(self.path, self.name)
        return file if isinstance(file, Blob) else RemoteBlob(self.name, store, file)

    def open(self) -> BinaryIO:
        """A regular file, to read and seek in."""
        if self.store:
            blob = self.remote_blob()
            return io.BufferedReader(Window(blob, 0, blob.size), _REMOTE_BUFFER)
        try:
            # Opening a named pipe would wait for ever.
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise FileError(f"{self}: this is a folder, pipe or device. Give the path of a file.")
            return open(self.path, "rb")
        except OSError as error:
            raise file_error(self, error) from error
        except ValueError as error:
            raise FileError(f"{self}: no file can have this name ({error}). Check the path.") from error

    def read(self) -> bytes:
        if self.store:
            with closing(self.remote_blob()) as blob:
                return blob.read(0, blob.size)
        with self.open() as file, self.errors():
            return file.read()

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        """Write a file that appears whole or not at all."""
        if not self.store:
            with atomic_file(self.path) as file:
                yield file
            return
        with self.store.errors(self.name, "write"), self.store.create(self.path) as file:
            yield file

    def write(self, content: bytes) -> None:
        with self.create() as file:
            file.write(content)

    def write_new(self, content: bytes) -> bool:
        """Write a small file unless it exists, and say whether it was written."""
        if self.is_file():  # not every store can refuse to overwrite
            return False
        with self.store.errors(self.name, "write") if self.store else self.errors("write"):
            try:
                with (
                    self.store.create(self.path, exclusive=True)
                    if self.store
                    else open(self.path, "xb") as file
                ):
                    file.write(content)
            except FileExistsError:
                return False
        return True

    def remove(self) -> None:
        """Delete this file or empty folder, if it is there."""
        if self.store:
            with self.store.errors(self.name, "delete"), suppress(FileNotFoundError):
                self.store.remove(self.path)
            return
        with self.errors("delete"), suppress(FileNotFoundError):
            (os.rmdir if self.is_folder() and not os.path.islink(self.path) else os.unlink)(self.path)
