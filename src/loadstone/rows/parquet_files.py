"""Parquet files."""

import io
import marshal
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from loadstone.io.locations import Location
from loadstone.limits import MIB
from loadstone.rows import parquet_pages
from loadstone.rows.parquet_pages import Extent
from loadstone.rows.row_file import BLOCK, Content, Run, Span, runs_of
from loadstone.rows.spool import Address, Spool
from loadstone.rows.tables import (
    ADVICE,
    Convert,
    TableFile,
    arrow,
    batch_rows,
    mapped,
    parquet_errors,
    rows_between,
    rows_of,
)

_HELD_FOR_AN_INDEX = 512 * MIB
_SUSPECT_RATIO = 100
_MOST_ROWS = 2048
_FOOTER_READ = 64 << 10  # what pyarrow reads of the end, which the last row group then need not fetch

Batches = Iterator[tuple[Any, int]]
"""Each with the line of its first row."""


class _File(io.RawIOBase):
    """It can hold a row group, so that its columns cost one request, however often they are read."""

    def __init__(self, content: Content) -> None:
        self._content, self._at, self._held = content, 0, (0, b"")

    def hold(self, start: int, stop: int) -> None:
        self._held = 0, b""
        self._held = start, b"".join(self._content.chunks(start, stop))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._content.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        (base, held), start = self._held, self._at
        stop = self._at = self._content.size if size < 0 else min(start + size, self._content.size)
        if base <= start and stop <= base + len(held):
            return held[start - base : stop - base]
        return b"".join(self._content.chunks(start, stop))


def _open(file: Any, footer: Any = None) -> Any:
    options = {"buffer_size": MIB, "pre_buffer": False, "page_checksum_verification": True}
    return arrow("pyarrow.parquet").ParquetFile(file, metadata=footer, **options)


@lru_cache(maxsize=2)
def _row_group(location: Location, group: int) -> Any:
    with location.open() as file:
        return _open(file).read_row_group(group, use_threads=False)


class ParquetRows(TableFile):
    """A row's address is that of its outline, or else (-1 - row group, row within it)."""

    def __init__(self, content: Content) -> None:
        super().__init__(content)
        if self.has_latency:
            content.tail = b"".join(content.chunks(max(content.size - _FOOTER_READ, 0)))
        with parquet_errors(self.name, ADVICE):
            table = _open(_File(content))
        self.schema, self.column_names = table.schema_arrow, table.schema_arrow.names
        groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self.check_unpacked(sum(group.total_byte_size for group in groups), self.count())
        # A footer can take megabytes, which an index of many files should not keep.
        self._footer = table.metadata if content.is_streamed else None

    def count(self) -> int:
        return self._starts[-1]

    def _groups(self, rows: range, held: int) -> Iterator[tuple[int, Any, _File, Batches]]:
        """The row groups that have some of `rows`. A remote one of up to `held` bytes is fetched at once."""
        file, unpacked = _File(self.content), 0
        table = _open(file, self._footer)

        def batches(number: int, group: Any, packed: int) -> Batches:
            nonlocal unpacked
            size, at = group.total_byte_size, self._starts[number]
            # One value of a dictionary can be nearly the whole group, and stand in every row.
            step = batch_rows(group.num_rows, size, most=_MOST_ROWS)
            is_suspect = size > max(MIB, _SUSPECT_RATIO * packed)
            for batch in table.iter_batches(1 if is_suspect else step, [number], use_threads=False):
                self.check_unpacked(unpacked := unpacked + batch.nbytes, self.count())
                skipped = min(max(rows.start - at, 0), batch.num_rows)
                yield batch.slice(skipped, max(rows.stop - at - skipped, 0)), at + skipped + 1
                if (at := at + batch.num_rows) >= rows.stop:
                    break

        for number, (start, stop) in enumerate(zip(self._starts, self._starts[1:], strict=False)):
            if max(start, rows.start) < min(stop, rows.stop):
                group = table.metadata.row_group(number)
                ranges = [parquet_pages.range_of(group.column(at)) for at in range(group.num_columns)]
                low, high = min(each.start for each in ranges), max(each.stop for each in ranges)
                if self.has_latency and high - low <= held:
                    file.hold(low, high)
                yield number, table, file, batches(number, group, high - low)

    def _spans(self, rows: range) -> Iterator[Span]:
        with parquet_errors(self.name, ADVICE):
            for *_, batches in self._groups(rows, 2 * BLOCK):
                for batch, line in batches:
                    yield from self.spans_of(batch, line)

    def spans(self) -> Iterator[Span]:
        return self._spans(range(self.count()))

    def snap(self, place: float) -> float:
        count = self.count()
        return self._starts[bisect_left(self._starts, round(place * count))] / count if count else place

    def share(self, start: float, stop: float, first: int) -> Iterator[tuple[Span, float]]:
        count = self.count()
        return ((span, span.id / count) for span in self._spans(rows_between(start, stop, first, count)))

    def _outlined(self, extents: Mapping[tuple[int, int], Extent], spool: Spool, value: Any) -> Any:
        """A large value's place in the file, as a tuple, which no value of a row is."""
        is_text = isinstance(value, str) and len(value) >= parquet_pages.LEAST_TEXT
        if not (is_text or (isinstance(value, bytes) and len(value) >= parquet_pages.LEAST_BYTES)):
            return value
        extent = extents.get(parquet_pages.key_of(value.encode(errors="surrogatepass") if is_text else value))
        # A value that lies deep in a compressed page is cheaper to keep than to unpack again.
        spare = 0 if self.has_latency else 2 * parquet_pages.SNAPPY_BLOCK
        is_cheap = extent and extent.unpacked_size <= 2 * extent.length + spare
        if not is_cheap and (is_text or spool.has_room):
            return value
        if extent is None:
            raise KeyError
        return (*extent, is_text)

    def _address(self, span: Span, group: int, outlined: Convert, spool: Spool) -> Address:
        try:
            return spool.add(marshal.dumps(mapped(span.content, outlined)))
        except KeyError:
            return -1 - group, span.line - 1 - self._starts[group]

    def index(self, spool: Spool) -> Iterator[Run]:
        with parquet_errors(self.name, ADVICE):
            for group, table, file, batches in self._groups(range(self.count()), _HELD_FOR_AN_INDEX):
                outlined = None
                for batch, line in batches:
                    if self.is_small(batch):
                        yield self.spooled(batch, line, spool)
                        continue
                    outlined = outlined or partial(
                        self._outlined, parquet_pages.locate_values(file, table, group), spool
                    )
                    spans = self.spans_of(batch, line)
                    yield from runs_of(((s, self._address(s, group, outlined, spool)) for s in spans), 16)
        self.content.tail = b""

    def _value(self, value: Any) -> Any:
        if not isinstance(value, tuple):
            return value
        content = parquet_pages.read_value(self.location, Extent(*value[:-1]))
        return content.decode() if value[-1] else content

    def load(self, line: int, address: Address, spool: Spool) -> Any:
        with parquet_errors(self.name, ADVICE):
            if address[0] >= 0:
                return self.from_spool(address, spool, self._value)
            return rows_of(_row_group(self.location, -1 - address[0]).slice(address[1], 1))[0]
