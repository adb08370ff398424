"""Parquet and Arrow files, as the plain values that the same rows have in JSON."""

import json
import marshal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from loadstone.errors import FormatError, LoadstoneError
from loadstone.extras import require
from loadstone.io.locations import Location
from loadstone.limits import MIB, Limits
from loadstone.rows import parquet_pages
from loadstone.rows.row_file import Address, Decoder, Span, Spools, StoredRows

ROWS_AT_ONCE = 16  # a row can embed a whole video
MARSHAL_VERSION = 2  # the last that gives equal bytes for equal values
_ADVICE = "Download or copy the file again."

Convert = Callable[[Any], Any]


def _arrow(module: str = "pyarrow") -> Any:
    return require(module, "Reading Parquet or Arrow")


@contextmanager
def parquet_errors(name: object, advice: str, kind: str = "Parquet") -> Iterator[None]:
    try:
        yield
    except LoadstoneError:
        raise
    except (OSError, ValueError, _arrow().ArrowException) as error:
        cause = " ".join(str(error).split())
        raise FormatError(f"{name}: the {kind} data is damaged or cut off ({cause}). {advice}") from error


def _scalar(value: Any) -> Any:
    return value if isinstance(value, str | bytes | int | float | None) else str(value)


@lru_cache(maxsize=256)
def _converter(kind: Any) -> Convert:
    """A function for values of the Arrow type `kind`. It drops the null keys that Arrow adds."""
    types = _arrow().types
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and json.loads(text)
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda row: row and {key: fields[key](item) for key, item in row.items() if item is not None}
    if types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: pairs and {str(key): convert(item) for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        convert = _converter(kind.value_type)
        return lambda items: items and [convert(item) for item in items]
    return _scalar


def rows_of(batch: Any) -> list[dict[str, Any]]:
    """The rows of a record batch or a table."""
    return list(map(_converter(_arrow().struct(batch.schema)), batch.to_pylist()))


def size_of(value: Any) -> int:
    """About the bytes of a row."""
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 8))


def _marshalled(row: dict[str, Any]) -> bytes:
    return marshal.dumps(row, MARSHAL_VERSION)


TABLE_DECODER = Decoder(dict, _marshalled)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def _outlined(extents: Mapping[tuple[int, int], parquet_pages.Extent], value: Any) -> Any:
    """A large value's place in the file, as a tuple, which no value of a row is."""
    if isinstance(value, bytes) and len(value) >= parquet_pages.LEAST_BYTES:
        return (*extents[parquet_pages.key_of(value)], False)
    if isinstance(value, str) and len(value) >= parquet_pages.LEAST_TEXT:
        extent = extents.get(parquet_pages.key_of(value.encode(errors="surrogatepass")))
        # Prose packs well, and so has no place to start unpacking from. It is cheaper to hold.
        return (*extent, True) if extent and extent.unpacked_size <= extent.length + MIB else value
    return value


@contextmanager
def _parquet_file(location: Location) -> Iterator[Any]:
    with location.open() as file, parquet_errors(location, _ADVICE):
        options = {"buffer_size": MIB, "pre_buffer": False, "page_checksum_verification": True}
        yield _arrow("pyarrow.parquet").ParquetFile(file, **options)


@lru_cache(maxsize=2)
def _row_group(location: Location, _stamp: object, group: int) -> Any:
    with _parquet_file(location) as table:
        return table.read_row_group(group, use_threads=False)


class ParquetRows(StoredRows):
    """A row's address is that of its outline: its text, and where its media lie in the file.

    If that is not known, it is (-1 - row group, row within it).
    """

    decoder = TABLE_DECODER

    def __init__(self, location: Location, limits: Limits) -> None:
        super().__init__(location, limits)
        with _parquet_file(location) as table:
            self.column_names, self._count = table.schema_arrow.names, int(table.metadata.num_rows)

    def count(self) -> int:
        return self._count

    def _groups(self, table: Any) -> Iterator[tuple[int, Iterator[Span]]]:
        def spans(group: int, line: int) -> Iterator[Span]:
            for batch in table.iter_batches(ROWS_AT_ONCE, [group], use_threads=False):
                for row in rows_of(batch):
                    if batch.nbytes > self.limits.max_row_bytes:
                        self.check_size(line, size_of(row))
                    yield Span(line, 0, row)
                    line += 1

        line = 1
        for group in range(table.num_row_groups):
            yield group, spans(group, line)
            line += table.metadata.row_group(group).num_rows

    def spans(self) -> Iterator[Span]:
        with _parquet_file(self.location) as table:
            for _, spans in self._groups(table):
                yield from spans

    def index(self, spools: Spools) -> Iterator[tuple[Span, Address]]:
        with _parquet_file(self.location) as table, self.location.open() as file:
            for group, spans in self._groups(table):
                outlined = partial(_outlined, parquet_pages.locate_values(file, table, group))
                for within, span in enumerate(spans):
                    try:
                        outline = marshal.dumps(_mapped(span.content, outlined))
                    except KeyError:
                        yield span, (-1 - group, within)
                    else:
                        yield span, spools.outlines.add(outline)

    def _value(self, value: Any) -> Any:
        if not isinstance(value, tuple):
            return value
        content = parquet_pages.read_value(self.location, self.stamp, parquet_pages.Extent(*value[:-1]))
        return content.decode() if value[-1] else content

    def load(self, line: int, address: Address, spools: Spools) -> Any:
        self.check_unchanged()
        with parquet_errors(self.name, _ADVICE):
            if address[0] >= 0:
                return _mapped(marshal.loads(spools.outlines.read(*address)), self._value)
            return rows_of(_row_group(self.location, self.stamp, -1 - address[0]).slice(address[1], 1))[0]


@contextmanager
def _arrow_file(location: Location) -> Iterator[tuple[Any, Any]]:
    """The open file, and a reader of its batches. A local file is mapped, so that nothing is copied."""
    arrow = _arrow()
    with location.open() as file, parquet_errors(location, _ADVICE, "Arrow"):
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        source = arrow.memory_map(location.path) if location.is_local else file
        yield source, (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(source)


def _arrow_batches(source: Any, reader: Any) -> Iterator[tuple[int, Any]]:
    """Each batch, after its number in a file or its offset in a stream."""
    if hasattr(reader, "get_batch"):
        yield from ((number, reader.get_batch(number)) for number in range(reader.num_record_batches))
        return
    offset = source.tell()
    for batch in reader:
        yield offset, batch
        offset = source.tell()


@lru_cache(maxsize=4)
def _arrow_batch(location: Location, _stamp: object, wanted: int) -> Any:
    with _arrow_file(location) as (source, reader):
        if hasattr(reader, "get_batch"):
            return reader.get_batch(wanted)
        if "dictionary<" not in str(reader.schema):  # a dictionary is built up from the stream's start
            source.seek(wanted)
        return next(batch for offset, batch in _arrow_batches(source, reader) if offset == wanted)


class ArrowRows(StoredRows):
    """An Arrow file or stream, as `save_to_disk` writes. A row's address is (batch, row within it)."""

    decoder = TABLE_DECODER

    def __init__(self, location: Location, limits: Limits) -> None:
        super().__init__(location, limits)
        with _arrow_file(location) as (_, batches):
            self.column_names = batches.schema.names

    def count(self) -> int:
        with _arrow_file(self.location) as opened:
            return sum(batch.num_rows for _, batch in _arrow_batches(*opened))

    def spans(self) -> Iterator[Span]:
        return (span for span, _ in self.index(None))

    def index(self, spools: Spools | None) -> Iterator[tuple[Span, Address]]:
        line = 0
        with _arrow_file(self.location) as opened:
            for where, batch in _arrow_batches(*opened):
                batch.validate(full=True)  # pyarrow itself trusts the offsets in the file
                for first in range(0, batch.num_rows, ROWS_AT_ONCE):
                    for within, row in enumerate(rows_of(batch.slice(first, ROWS_AT_ONCE)), start=first):
                        self.check_size(line := line + 1, size_of(row))
                        yield Span(line, 0, row), (where, within)

    def load(self, line: int, address: Address, spools: Spools) -> Any:
        self.check_unchanged()
        return rows_of(_arrow_batch(self.location, self.stamp, address[0]).slice(address[1], 1))[0]
