"""What every kind of data file offers: its rows in order, and any one of them again."""

import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from loadstone.errors import FormatError, MismatchError, UsageError
from loadstone.io.locations import Location
from loadstone.limits import Limits, past_limit

Address = tuple[int, int]
"""An offset and a size, which mean something to the file that gave them."""


class RowError(FormatError, UsageError):
    """One row cannot be used. It may come from a file, or from the caller."""


class Hints(NamedTuple):
    """What the caller knows of the columns, for formats that have no types."""

    known: frozenset[str]
    """Names that a header may spell in another case."""
    nested: frozenset[str]
    """Columns whose cells may hold a list or an object, and whose outer spaces mean nothing."""
    kind_named: Callable[[str], str | None]
    """The kind of medium that a file's name ends like, if any."""


class Span(NamedTuple):
    """A row that is not parsed yet, so that a worker can do it."""

    line: int
    offset: int
    content: Any
    """Bytes, or the dict of a row that comes as one."""


class Decoder(NamedTuple):
    """What a worker needs to know of a file. Unlike the file, it holds no rows."""

    parse: Callable[[Any], Any]
    identify: Callable[[Any], bytes] = bytes
    """What a digest takes of a row's content. Saved loader states and prepared folders depend on it."""


def _remove(path: str, owner: int) -> None:
    # A forked DataLoader worker inherits this finalizer, and the file must outlive it.
    if os.getpid() == owner:
        with suppress(OSError):
            os.unlink(path)


class Spool:
    """Rows that cannot be read in place. Those that do not fit in `memory` bytes go to a temporary file."""

    def __init__(self, memory: int = 0) -> None:
        self._memory, self._head, self._size = memory, bytearray(), 0
        self._location: Location | None = None
        self._file: IO[bytes] | None = None

    def add(self, content: bytes) -> Address:
        offset, self._size = self._size, self._size + len(content)
        if self._size <= self._memory:
            self._head += content
            return offset, len(content)
        if self._file is None or self._location is None:
            descriptor, path = tempfile.mkstemp(prefix="loadstone-rows-")
            weakref.finalize(self, _remove, path, os.getpid())
            self._location, self._file = Location.of(path), open(descriptor, "wb")  # noqa: SIM115
        with self._location.errors("write"):
            self._file.write(content)
        return offset, len(content)

    def finish(self) -> None:
        if self._file and self._location:
            with self._location.errors("write"):
                self._file.close()
        self._file = None

    def read(self, offset: int, size: int) -> bytes:
        if self._location is None or offset < len(self._head):
            return bytes(self._head[offset : offset + size])
        return read_range(self._location, offset - len(self._head), size)


def read_range(location: Location, offset: int, size: int) -> bytes:
    with location.open() as file, location.errors():
        file.seek(offset)
        return file.read(size)


class RowFile(ABC):
    name: str
    decoder: Decoder
    column_names: list[str] | None = None
    """Where all rows have the same."""

    @abstractmethod
    def spans(self) -> Iterator[Span]: ...

    def count(self) -> int:
        return sum(1 for _ in self.spans())

    @abstractmethod
    def index(self, spools: "Spools") -> Iterator[tuple[Span, Address]]:
        """As `spans`, and with each row what `load` needs to find it again."""

    @abstractmethod
    def load(self, line: int, address: Address, spools: "Spools") -> Any:
        """The content of one row."""


class Spools(NamedTuple):
    copies: Spool
    """Whole rows of text files."""
    outlines: Spool
    """Rows of tables, less their media."""


class StoredRows(RowFile):
    """Rows in a file, which must not change while it is in use."""

    def __init__(self, location: Location, limits: Limits) -> None:
        self.location, self.limits, self.name = location, limits, location.name
        self.stamp = location.stamp()

    def check_unchanged(self) -> None:
        now, then = self.location.stamp() or (-1, 0), self.stamp or (-1, 0)
        # A store may give no time of change, as the hub's listings do not.
        if now[0] != then[0] or (now[1] and then[1] and now[1] != then[1]):
            raise MismatchError(
                f"{self.name}: the file has changed since it was opened. Open the dataset again."
            )

    def check_size(self, line: int, size: int) -> None:
        if size > (limit := self.limits.max_row_bytes):
            raise past_limit(f"{self.name}:{line}", "the row has too many bytes", "max_row_bytes", limit)


class ByteRows(StoredRows):
    """Each row is some bytes."""

    in_place: bool
    """Whether they are worth reading from the file itself, where they lie at the span's offset."""

    def index(self, spools: Spools) -> Iterator[tuple[Span, Address]]:
        for span in self.spans():
            yield span, (span.offset, len(span.content)) if self.in_place else spools.copies.add(span.content)

    def load(self, line: int, address: Address, spools: Spools) -> bytes:
        if not self.in_place:
            return spools.copies.read(*address)
        content = read_range(self.location, *address)
        self.check_unchanged()
        return content
