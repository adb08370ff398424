"""Arrow files and streams, as Feather and `save_to_disk` write them."""

import io
import marshal
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from loadstone.errors import FormatError, warn
from loadstone.io.locations import Location
from loadstone.rows.parquet_pages import LEAST_TEXT
from loadstone.rows.row_file import Content, Run, Span, runs_of
from loadstone.rows.spool import Address, Spool
from loadstone.rows.tables import ADVICE, TableFile, arrow, mapped, parquet_errors, rows_of

_FILE_START = b"ARROW1"
_ZSTD_FRAME, _LZ4_FRAME = 0xFD2FB528, 0x184D2204
_MOST_ROWS = 2048
_LARGEST_BUFFER = 1 << 44


def _unpacked_size(data: bytes) -> int:
    """What the compressed buffers in a batch declare. Each is an aligned size and a frame."""
    words = np.frombuffer(data, "<u4", len(data) // 4)
    starts = words[2::2]
    before = np.flatnonzero((starts == _ZSTD_FRAME) | (starts == _LZ4_FRAME))
    sizes = np.frombuffer(data, "<u8", len(data) // 8)[before]
    return int(sizes[sizes < _LARGEST_BUFFER].sum())


class _Watched(io.RawIOBase):
    """Sees the bytes of a batch before pyarrow unpacks them, and remembers where they lie."""

    def __init__(self, file: Any, rows: "ArrowRows") -> None:
        self._file, self._rows, self._unpacked = file, rows, 0
        self.forget()

    def forget(self) -> None:
        self._start, self._data, self._searched = 0, b"", 0
        self.is_compressed = self.has_ended = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        data: bytes = self._file.read(min(size, self._rows.content.size))
        self.has_ended = bool(size) and not data
        if unpacked := _unpacked_size(data):
            self.is_compressed, self._unpacked = True, self._unpacked + unpacked
            self._rows.check_unpacked(self._unpacked)
        if len(data) > len(self._data):
            self._start, self._data = start, data
        return data

    def outlined(self, value: Any) -> Any:
        """A large value's offset and size, as a tuple, which no value of a row is."""
        if self.is_compressed or not isinstance(value, bytes) or len(value) < LEAST_TEXT:
            return value
        for start in (self._searched, 0):
            if (at := self._data.find(value, start)) >= 0:
                self._searched = at
                return self._start + at, len(value)
        return value


def _reader(source: Any, is_stream: bool) -> Any:
    ipc = arrow().ipc
    options = ipc.IpcReadOptions(use_threads=False)
    return (ipc.open_stream if is_stream else ipc.open_file)(source, options=options)


@lru_cache(maxsize=64)
def _mapped_batch(location: Location, is_stream: bool, where: int) -> Any:
    source = arrow().memory_map(location.path)
    reader = _reader(source, is_stream)
    if not is_stream:
        return reader.get_batch(where)
    source.seek(where)
    return reader.read_next_batch()


class ArrowRows(TableFile):
    """A row's address is that of its outline. In a batch that can be mapped, it is (-1 - batch, row)."""

    def __init__(self, content: Content) -> None:
        super().__init__(content)
        self._is_stream = not content.head.startswith(_FILE_START)
        with self.location.open() as file, parquet_errors(self.name, ADVICE, "Arrow"):
            schema = _reader(file, self._is_stream).schema
        self.schema, self.column_names = schema, schema.names
        # A dictionary is built up from the start of the file.
        self._is_mappable = not self.has_latency and "dictionary<" not in str(schema)

    def _check_end(self, file: _Watched) -> None:
        if file.has_ended:
            cause = f"{self.name}: the Arrow stream has no end mark, so it may be cut off. {ADVICE}"
            if self.content.is_streamed:
                raise FormatError(cause)
            warn(cause)
        elif file.tell() < self.content.size:
            raise FormatError(f"{self.name}: the Arrow data is damaged (bytes follow an end mark). {ADVICE}")

    def _batches(self) -> Iterator[tuple[int, _Watched, Any, int]]:
        """Each batch, between its number in a file or its offset in a stream, and its first line."""
        with self.location.open() as opened, parquet_errors(self.name, ADVICE, "Arrow"):
            file, line = _Watched(opened, self), 1
            reader = _reader(file, self._is_stream)
            batches = (
                iter(reader) if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))
            )
            offset = file.tell()
            for number, batch in enumerate(batches):
                batch.validate(full=True)  # pyarrow itself trusts the offsets in the file
                yield offset if self._is_stream else number, file, batch, line
                offset, line = file.tell(), line + batch.num_rows
                file.forget()
            if self._is_stream:
                self._check_end(file)

    def spans(self) -> Iterator[Span]:
        return (span for _, _, batch, line in self._batches() for span in self.spans_of(batch, line))

    def index(self, spool: Spool) -> Iterator[Run]:
        for where, file, whole, line in self._batches():
            is_mapped = self._is_mappable and not file.is_compressed
            for first in range(0, whole.num_rows, _MOST_ROWS):
                batch = whole.slice(first, _MOST_ROWS)
                spans = self.spans_of(batch, line + first)
                if is_mapped and self.is_small(batch):
                    rows = first + np.arange(batch.num_rows)
                    yield self.run_of(batch, line + first, np.full(len(rows), -1 - where), rows)
                elif is_mapped:
                    yield from runs_of(((span, (-1 - where, span.line - line)) for span in spans), 16)
                elif self.is_small(batch):
                    yield self.spooled(batch, line + first, spool)
                else:
                    outlines = ((span, marshal.dumps(mapped(span.content, file.outlined))) for span in spans)
                    yield from runs_of(((span, spool.add(outline)) for span, outline in outlines), 16)

    def _value(self, value: Any) -> Any:
        return self.location.read_range(*value) if isinstance(value, tuple) else value

    def load(self, line: int, address: Address, spool: Spool) -> Any:
        if address[0] >= 0:
            return self.from_spool(address, spool, self._value)
        self.location.read_range(0, 1)  # raises if the file was replaced, which a map would not
        with parquet_errors(self.name, ADVICE, "Arrow"):
            return rows_of(
                _mapped_batch(self.location, self._is_stream, -1 - address[0]).slice(address[1], 1)
            )[0]
