"""What the disk, buckets, the Hub and the web all offer."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from loadstone.errors import FileError
from loadstone.io.blob import Blob
from loadstone.io.versions import Stat

ANY, ABSENT = "<any>", "<absent>"
"""What a write can expect to replace, besides a version."""
FOLDER, LINKED_FOLDER = Stat(0, version="<folder>"), Stat(0, version="<linked folder>")
Listing = dict[str, Stat | None]
"""None for a file of which a listing gives only the name."""
Reading = Generator[Any, None, None]
"""The file's `Stat`, and then its bytes in chunks."""

_MAX_DEPTH = 32


class ConflictError(FileError):
    """The file is not the one that a write expected."""


class Store(ABC):
    """It can be pickled. Call its methods inside `errors`, which turns their failures into ours."""

    paths: Any = posixpath
    address: object = None
    """Equal for two stores in which a path names the same file."""
    query = ""
    """Of a URL. It is mostly a token, but may also choose the file."""
    is_remote = True
    """Whether each question is a request."""
    is_conditional = False
    """Whether `put` checks the version and writes in one atomic step."""

    def __init__(self) -> None:
        self.first_seen: dict[str, Stat] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self.address == other.address

    def __hash__(self) -> int:
        return hash(self.address)

    @abstractmethod
    def errors(self, name: str, doing: str = "read") -> AbstractContextManager[None]: ...

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """None unless it is a file. A refused request is an error."""

    @abstractmethod
    def list(self, path: str) -> Listing:
        """What a folder holds, by name. A missing folder holds nothing."""

    def connect_as(self, other: "Store") -> None:  # noqa: B027
        """Use the connections of an equal store, if it has the same settings."""

    def resolve(self, path: str) -> str:
        return path and posixpath.normpath(path)

    def is_folder(self, path: str) -> bool:
        return bool(self.list(path))

    def walk(self, path: str, depth: int = _MAX_DEPTH) -> Listing:
        """The files at any depth, by relative path. Linked folders are not entered."""
        if not depth:
            raise OSError(f"its folders nest over {_MAX_DEPTH} deep")
        found: Listing = {}
        for name, stat in self.list(path).items():
            if stat is FOLDER:
                inside = self.walk(self.paths.join(path, name), depth - 1)
                found |= {f"{name}/{inner}": each for inner, each in inside.items()}
            elif stat is not LINKED_FOLDER:
                found[name] = stat
        return found

    @abstractmethod
    def read(self, path: str, name: str, offset: int, count: int | None, pin: Stat | None) -> Reading:
        """Bytes of one version, which is `pin` if that is given. They stop at the end of the file."""

    @abstractmethod
    def open(self, path: str, name: str, pin: Stat | None) -> Blob: ...

    @abstractmethod
    def create(self, path: str, size: int | None) -> AbstractContextManager[BinaryIO]:
        """Write a file that appears whole or not at all. `size` is the most that it may have."""

    def put(self, path: str, content: bytes, expect: str) -> str:
        """Gives the new version, or raises FileExistsError if the file is not as expected."""
        if expect != ANY and expect != (found.version if (found := self.stat(path)) else ABSENT):
            raise FileExistsError
        with self.create(path, len(content)) as file:
            file.write(content)
        return (self.stat(path) or Stat(0)).version

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Files and empty folders, if they are there."""

    def delete_tree(self, path: str) -> None:
        self.delete([f"{path}/{name}" for name in self.walk(path)])

    def move(self, path: str, name: str, target: str) -> None:
        chunks = self.read(path, name, 0, None, None)
        with self.create(target, next(chunks).size) as file:
            file.writelines(chunks)
        self.delete([path])
