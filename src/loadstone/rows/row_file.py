"""What every kind of data file offers: its rows in order, a share of them, and any one of them again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from loadstone.errors import FormatError, UsageError
from loadstone.io.compression import decompress_chunks
from loadstone.io.locations import Location
from loadstone.io.sniff import COMPRESSIONS, HEAD_BYTES, sniff
from loadstone.limits import MIB, Limits, past_limit
from loadstone.rows.spool import Address, Spool
from loadstone.tensors.frameworks import Array

BLOCK = 4 * MIB
"""What a stream asks for at once. A longer request would stay open while the job trains."""

_WORTH_A_REQUEST = 8 << 10
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly over any interval


class RowError(FormatError, UsageError):
    """One row cannot be used. It may come from a file, or from the caller."""


class Hints(NamedTuple):
    """What the caller knows of the rows, for formats that do not say it."""

    known: frozenset[str]
    """Names that a header may spell in another case."""
    nested: frozenset[str]
    """Columns whose cells may hold a list or an object, and whose outer spaces mean nothing."""
    kind_named: Callable[[str], str | None]
    """The kind of medium that a file's name ends like, if any."""


class Span(NamedTuple):
    """A row that is not parsed yet, so that a worker can do it."""

    line: int
    """From 1, or 0 where reading began in the middle of the file."""
    id: int
    """It grows through the file, wherever reading began: the row's byte offset, or else its line."""
    content: Any
    """Bytes, or the dict of a row that comes as one."""
    offset: int = 0
    """Where the content lies."""


class Run(NamedTuple):
    """Rows that follow each other, as an index takes them."""

    entries: Any
    """The line, the id and the address of each, as (rows, 4) integers."""
    content: Callable[[int], Any]
    notable: Sequence[int] | None = None
    """Set where the rows were found without parsing them: those with a column's longest or shortest value."""


def runs_of(rows: Iterable[tuple[Span, Address]], most: int) -> Iterator[Run]:
    """A run ends after `most` rows, or soon where they are large."""
    entries, contents, size = list[tuple[int, ...]](), list[Any](), 0
    for span, address in rows:
        entries.append((span.line, span.id, *address))
        contents.append(span.content)
        size += len(span.content) if isinstance(span.content, bytes) else 0
        if len(contents) == most or size > BLOCK:
            yield Run(entries, contents.__getitem__)
            entries, contents, size = [], [], 0
    if entries:
        yield Run(entries, contents.__getitem__)


def extremes(sizes: Array) -> list[int]:
    """Where the largest size is, and the smallest above 0."""
    filled = np.flatnonzero(sizes > 0)
    return [int(filled[sizes[filled].argmax()]), int(filled[sizes[filled].argmin()])] if len(filled) else []


class Decoder(NamedTuple):
    """What a worker needs to know of a file. Unlike the file, it holds no rows."""

    parse: Callable[[Any], Any]
    identify: Callable[[Any], bytes] = bytes
    """What a fingerprint takes of a row's content. Saved loader states depend on it."""


class RowFile(ABC):
    name: str
    decoder: Decoder
    column_names: list[str] | None = None
    """Where all rows have the same."""
    version = ""
    has_latency = False
    """Whether reading the rows again costs requests."""
    is_repeatable = True
    """Whether a row is sure to be the same each time."""

    @abstractmethod
    def spans(self) -> Iterator[Span]: ...

    def features(self) -> Any:
        """What Hugging Face's datasets says of the columns, as JSON data, or None."""
        return None

    def count(self) -> int:
        return sum(1 for _ in self.spans())

    @abstractmethod
    def index(self, spool: Spool) -> Iterator[Run]:
        """The rows of `spans`, and with each row what `load` needs to find it again."""

    @abstractmethod
    def load(self, line: int, address: Address, spool: Spool) -> Any:
        """The content of one row."""

    def snap(self, place: float) -> float:
        """The first place from there on where reading can begin. Places run from 0 to 1 through the file."""
        return float(place > 0)

    def share(self, start: float, stop: float, first: int) -> Iterator[tuple[Span, float]]:
        """The rows from one place up to another, with ids from `first` on, and a place just past each start.

        Shares that meet have each row once. A file that can only be read from its start is read whole, and
        its rows are dealt out evenly.
        """
        for number, span in enumerate(self.spans()):
            if span.id >= first and start <= number * _GOLDEN_RATIO % 1 < stop:
                yield span, 0


@dataclass
class Content:
    """The bytes of one version of a file. Those that were read to tell its format are not fetched again."""

    location: Location
    limits: Limits
    head: bytes
    is_streamed: bool
    tail: bytes = b""

    @staticmethod
    def of(location: Location, limits: Limits, *, head_bytes: int, is_streamed: bool) -> "Content":
        with closing(location.chunks(0, head_bytes)) as chunks:
            return Content(location.pinned(chunks.stat), limits, b"".join(chunks), is_streamed)

    @property
    def size(self) -> int:
        return self.location.pin.size if self.location.pin else 0

    @property
    def compression(self) -> str | None:
        kind = sniff(self.head[:HEAD_BYTES])
        return kind if kind in COMPRESSIONS else None

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        stop = self.size if stop is None else min(stop, self.size)
        if known := self.head[start:stop]:
            yield known
        start, step = start + len(known), BLOCK if self.is_streamed else self.size
        tail_at, end = self.size - len(self.tail), stop
        stop = min(stop, tail_at)
        for at in range(start, stop, step or 1):
            if self.is_streamed:
                yield self.location.read_range(at, min(step, stop - at))
                continue
            with closing(self.location.chunks(at, stop - at)) as chunks:
                yield from chunks
        if end > max(start, tail_at):
            yield self.tail[max(start - tail_at, 0) : end - tail_at]

    def growing_chunks(self, start: int) -> Iterator[bytes]:
        """For a search that will most likely end soon."""
        count = MIB // 16
        while start < self.size:
            yield b"".join(self.chunks(start, start + count))
            start, count = start + count, min(2 * count, BLOCK)

    def unpacked(self, *, briefly: bool = False) -> Iterator[bytes]:
        """With `briefly`, only the start is wanted."""
        chunks = self.growing_chunks(0) if briefly else self.chunks()
        if not (kind := self.compression):
            return chunks
        most = self.limits.decompressed_bytes_for(self.size)
        return decompress_chunks(_Readable(chunks), kind, name=self.location, max_bytes=most)

    def start(self, count: int) -> bytes:
        """About `count` bytes of what the file unpacks to."""
        if not self.compression:
            self.head = self.head if len(self.head) >= count else b"".join(self.chunks(0, count))
            return self.head[:count]
        start = b""
        for chunk in self.unpacked(briefly=True):
            if len(start := start + chunk) >= count:
                break
        return start[:count]


class _Readable(NamedTuple):
    chunks: Iterator[bytes]

    def read(self, size: int, /) -> bytes:
        return next(self.chunks, b"")


class StoredRows(RowFile):
    """Rows in a file. Every read gives the version that was opened, or raises."""

    def __init__(self, content: Content) -> None:
        self.content, self.location, self.limits = content, content.location, content.limits
        self.name, self.has_latency = self.location.name, self.location.has_latency
        self.version = self.location.pin.version if self.location.pin else ""

    def check_size(self, line: int, size: int) -> None:
        if size > (limit := self.limits.max_row_bytes):
            raise past_limit(f"{self.name}:{line}", "the row has too many bytes", "max_row_bytes", limit)


class ByteRows(StoredRows):
    """Each row is some bytes. Its address is in the spool, or is (-1 - offset, size) in the file."""

    in_place: bool
    """Whether they are worth reading from the file itself, where they lie at the span's offset."""

    def _address(self, span: Span, spool: Spool) -> Address:
        if self.in_place and not (self.has_latency and len(span.content) < _WORTH_A_REQUEST):
            return -1 - span.offset, len(span.content)
        return spool.add(span.content)

    def _regular_runs(self) -> Iterator[Run | None]:
        """The rows of a file that is `in_place`, many at a time. None ends them where it is not regular."""
        yield None

    def index(self, spool: Spool) -> Iterator[Run]:
        done = 0
        for run in self._regular_runs() if self.in_place else [None]:
            if run is None:
                rest = islice(self.spans(), done, None)
                yield from runs_of(((span, self._address(span, spool)) for span in rest), 1024)
                return
            done += len(run.entries)
            yield run

    def load(self, line: int, address: Address, spool: Spool) -> bytes:
        offset, size = address
        return self.location.read_range(-1 - offset, size) if offset < 0 else spool.read(offset, size)
