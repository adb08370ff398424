"""Where an index keeps rows that cannot be read in place."""

from collections.abc import Iterable, Iterator
from typing import IO

from loadstone.io.locations import Location
from loadstone.io.temporary import Scratch
from loadstone.limits import MIB

Address = tuple[int, int]
"""An offset and a size, which mean something to the file that gave them."""

_IN_MEMORY = 8 * MIB


class Spool:
    """Bytes that are added once, and then read at random. The first are in memory, the rest in a file."""

    def __init__(self) -> None:
        self.size, self._head = 0, bytearray()
        self._scratch: Scratch | None = None
        self._file: IO[bytes] | None = None
        self._room = float("inf")

    @property
    def has_room(self) -> bool:
        """Whether to add what would only make reading faster. That takes half of the free disk at most."""
        return self.size < self._room

    @property
    def _location(self) -> Location:
        self._scratch = self._scratch or Scratch()
        return Location.of(self._scratch.path / "rows")

    def add(self, content: bytes | memoryview) -> Address:
        offset, self.size = self.size, self.size + len(content)
        if self.size <= _IN_MEMORY:
            self._head += content
            return offset, len(content)
        try:
            if self._file is None:
                self._file = open(self._location.path, "wb", MIB)  # noqa: SIM115
                self._room = (self._location.parent.free_bytes() or self._room) / 2
            self._file.write(content)
        except OSError:
            with self._location.errors("write"):
                raise
        return offset, len(content)

    def fill(self, chunks: Iterable[bytes]) -> None:
        """Take over what `chunks` gave of another spool."""
        for chunk in chunks:
            self.add(chunk)
        self.finish()

    def finish(self) -> None:
        file, self._file = self._file, None
        if file:
            with self._location.errors("write"):
                file.close()

    def read(self, offset: int, size: int) -> bytes:
        known = bytes(self._head[offset : offset + size])
        if len(known) == size:
            return known
        return known + self._location.read_range(offset + len(known) - len(self._head), size - len(known))

    def chunks(self) -> Iterator[bytes]:
        yield bytes(self._head)
        if self._scratch:
            yield from self._location.chunks()
