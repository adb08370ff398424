"""Resized samples as rows of a Parquet file."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import IO, Any

import numpy as np

from loadstone.chat.data.identity import RowKeys
from loadstone.chat.data.prepared.index import (
    LENGTH_BYTES,
    RowSizes,
    build_index,
    checksum,
    column_sizes,
    token_checksum,
)
from loadstone.chat.data.prepared.manifest import FORMAT, REPAIR
from loadstone.chat.resized import Resized
from loadstone.errors import FormatError, LimitError
from loadstone.extras import require
from loadstone.io.locations import Location
from loadstone.limits import MIB
from loadstone.rows.tables import parquet_errors
from loadstone.tensors.frameworks import Array

# Other readers of Parquet take a whole row group for one row.
_GROUP_BYTES = MIB // 4
_KEPT_GROUPS = 2048  # a footer takes 5 KB of memory for each
_MAX_ROW_BYTES = 2000 * MIB  # a Parquet page counts its bytes in 31 bits


def _arrow(module: str = "pyarrow") -> Any:
    return require(module, "A prepared dataset")


@cache
def _schema() -> Any:
    arrow = _arrow()
    return arrow.schema(
        {
            "row": arrow.int64(),
            "input_ids": arrow.list_(arrow.int32()),
            "labels": arrow.list_(arrow.int32()),
            "pixels": arrow.list_(arrow.large_binary()),
            "pixel_shapes": arrow.list_(arrow.list_(arrow.int32())),
            "description": arrow.string(),
            "crc32": arrow.uint32(),
        }
    )


@dataclass(frozen=True)
class StoredRow:
    row: int
    resized: Resized
    sizes: RowSizes

    @staticmethod
    def of(row: int, resized: Resized, notes: bytes, keys: RowKeys) -> "StoredRow":
        columns = column_sizes(resized)
        if sum(columns) > _MAX_ROW_BYTES:
            raise LimitError(
                f"its pixels take {sum(columns):,} bytes, more than Parquet holds in a row. "
                "Lower max_pixels or the frames."
            )
        token_crc = token_checksum(resized)
        return StoredRow(
            row, resized, RowSizes(columns, token_crc, checksum(resized, token_crc), notes, keys)
        )


def _column(name: str, values: Sequence[Array], *levels: Sequence[int]) -> Any:
    """The Arrow column of `values` laid end to end. `levels` has the item counts, from the innermost.

    pyarrow's own converters import pandas wherever it is installed, which doubles a worker's start-up.
    """
    arrow, kinds = _arrow(), [_schema().field(name).type]
    while hasattr(kinds[0], "value_type"):
        kinds.insert(0, kinds[0].value_type)
    joined = values[0] if len(values) == 1 else np.concatenate(values or [np.empty(0, np.uint8)])
    content, counts = arrow.py_buffer(joined), list(levels)

    def offsets(kind: Any, sizes: Sequence[int]) -> Any:
        return arrow.py_buffer(
            np.cumsum([0, *sizes], dtype=np.int64 if kind == arrow.large_binary() else np.int32)
        )

    if arrow.types.is_integer(kinds[0]):
        column = arrow.Array.from_buffers(kinds[0], len(joined), [None, content])
    else:
        sizes = counts.pop(0)
        column = arrow.Array.from_buffers(kinds[0], len(sizes), [None, offsets(kinds[0], sizes), content])
    for kind, sizes in zip(kinds[1:], counts, strict=True):
        column = arrow.Array.from_buffers(kind, len(sizes), [None, offsets(kind, sizes)], children=[column])
    return column


def _table(rows: list[StoredRow]) -> Any:
    samples = [stored.resized for stored in rows]
    lengths, media_counts = [len(s.input_ids) for s in samples], [len(s.pixels) for s in samples]
    media = [pixels for sample in samples for pixels in sample.pixels]
    labels = [sample.labels.astype(np.int32) for sample in samples if sample.labels is not None]
    texts = [np.frombuffer(sample.description.encode(), np.uint8) for sample in samples]
    columns = [
        _column("row", [np.array([stored.row for stored in rows], np.int64)]),
        _column("input_ids", [sample.input_ids.astype(np.int32) for sample in samples], lengths),
        _column("labels", labels, lengths)
        if labels
        else _arrow().nulls(len(rows), _schema().field("labels").type),
        _column("pixels", [m.reshape(-1) for m in media], [m.size for m in media], media_counts),
        _column(
            "pixel_shapes",
            [np.array(m.shape, np.int32) for m in media],
            [m.ndim for m in media],
            media_counts,
        ),
        _column("description", texts, list(map(len, texts))),
        _column("crc32", [np.array([stored.sizes.crc for stored in rows], np.uint32)]),
    ]
    return _arrow().Table.from_arrays(columns, schema=_schema())


class _Sink(io.RawIOBase):
    """Passes bytes on to a file, until it is told to hold them back."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.written = file, 0
        self.held: list[bytes] | None = None

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        if self.held is None:
            self.file.write(content)
        else:
            self.held.append(bytes(content))
        self.written += len(content)
        return len(content)


def write_shard(
    file: IO[bytes], rows: Iterable[StoredRow], fingerprint: str, version: int
) -> tuple[int, int]:
    """Write rows as they come, so that memory holds one row group at a time.

    Gives the shard's size, and where its index starts.
    """
    schema = _schema().with_metadata(
        {"format": FORMAT.name, "version": str(version), "fingerprint": fingerprint}
    )
    # Values are left raw and on one page, so that the index can point at them. Photos barely shrink anyway.
    options = {
        "compression": "none",
        "use_dictionary": False,
        "write_statistics": False,
        "data_page_size": 2**31 - 1,
    }
    sink, footers, sizes = _Sink(file), list[Any](), []
    with _arrow("pyarrow.parquet").ParquetWriter(
        sink, schema, metadata_collector=footers, **options
    ) as writer:
        group: list[StoredRow] = []
        size = 0
        for stored in rows:
            if group and size + sum(stored.sizes.columns) > _GROUP_BYTES:
                writer.write_table(_table(group))
                group, size = [], 0
            group.append(stored)
            sizes.append(stored.sizes)
            size += sum(stored.sizes.columns)
        if group:
            writer.write_table(_table(group))
        sink.held = []
    tail = b"".join(sink.held)
    footer_bytes = int.from_bytes(tail[-8:-4], "little") + 8
    index = build_index(sizes, footers[0], sink.written - footer_bytes)
    file.writelines([tail[:-footer_bytes], index, tail[-footer_bytes:]])
    return sink.written + len(index), sink.written - footer_bytes


def _open(location: Location) -> Any:
    with location.errors():
        return _arrow().OSFile(location.path) if location.is_local else location.open()


def _tokens(scalar: Any) -> Array | None:
    if not scalar.is_valid:
        return None
    values = scalar.values
    return np.frombuffer(values.buffers()[1], np.int32, len(values), 4 * values.offset)


def _resized(row: dict[str, Any], pixels: Iterable[Array]) -> Resized:
    """Damage can turn any value into null, which the checksum then finds."""
    ids = _tokens(row["input_ids"])
    return Resized(
        input_ids=np.empty(0, np.int32) if ids is None else ids,
        labels=_tokens(row["labels"]),
        pixels=tuple(pixels),
        description=row["description"].as_py() or "",
    )


def _raw_pixels(file: Any, chunk: Any, shapes: Any) -> list[Array]:
    """The media of a row that has a row group to itself, in one read and with no copy after it.

    Plain, uncompressed values end their column chunk, each after four bytes that give its length.
    """
    sizes = [math.prod(side or 0 for side in shape or ()) for shape in shapes or ()]
    needed = sum(sizes) + LENGTH_BYTES * len(sizes)
    if not (sizes and min(sizes) > 0 and needed <= chunk.total_compressed_size <= file.seek(0, io.SEEK_END)):
        return []
    file.seek(chunk.data_page_offset + chunk.total_compressed_size - needed)
    values = np.empty(needed, np.uint8)
    file.readinto(values)
    ends = accumulate(size + LENGTH_BYTES for size in sizes)
    return [values[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _checksum(row: Resized) -> int:
    return checksum(row, token_checksum(row))


class _ShardReader:
    """It keeps the footer and no open file, so threads and forked processes can share it."""

    def __init__(self, location: Location, rows: int, fingerprint: str) -> None:
        self._location = location
        with parquet_errors(location, REPAIR), _open(location) as file:
            shard = _arrow("pyarrow.parquet").ParquetFile(file)
            self._footer, schema = shard.metadata, shard.schema_arrow
            groups = (self._footer.row_group(at).num_rows for at in range(self._footer.num_row_groups))
            self._starts = np.array([0, *accumulate(groups)])
        made_by = (schema.metadata or {}).get(b"fingerprint")
        if self._starts[-1] != rows or made_by != fingerprint.encode() or schema != _schema():
            raise FormatError(f"{location}: this is not the shard that the manifest lists. {REPAIR}")

    def __len__(self) -> int:
        """Its row groups."""
        return len(self._starts) - 1

    def _row(self, file: Any, group: int, at: int, pixel_column: str) -> dict[str, Any]:
        columns = ["input_ids", "labels", "description", "crc32", pixel_column]
        parquet = _arrow("pyarrow.parquet")
        shard = parquet.ParquetFile(file, metadata=self._footer, pre_buffer=not self._location.is_local)
        table = shard.read_row_group(group, columns=columns, use_threads=False)
        if at >= len(table):
            raise ValueError("a row group is too short")
        return {name: table[name][at] for name in columns}

    def read(self, index: int) -> Resized:
        group = int(np.searchsorted(self._starts, index, side="right")) - 1
        at = index - int(self._starts[group])
        with parquet_errors(self._location, REPAIR), _open(self._location) as file:
            # pyarrow's own reading copies the pixels twice more, which takes as long as normalising them.
            if self._starts[group + 1] - self._starts[group] == 1:
                row = self._row(file, group, at, "pixel_shapes")
                chunk = self._footer.row_group(group).column(_schema().get_field_index("pixels"))
                resized = _resized(row, _raw_pixels(file, chunk, row["pixel_shapes"].as_py()))
                if _checksum(resized) == row["crc32"].as_py():
                    return resized
            row = self._row(file, group, at, "pixels")
            media = (medium.as_buffer() for medium in row["pixels"].values or () if medium.is_valid)
            resized = _resized(row, (np.frombuffer(buffer, np.uint8) for buffer in media))
        if _checksum(resized) != row["crc32"].as_py():
            raise FormatError(
                f"{self._location}: its row {index} is damaged (the checksum differs). {REPAIR}"
            )
        return resized


class UnindexedShards:
    """Shards of the first release are read through their footers, of which a bounded amount is kept."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._readers: dict[Location, _ShardReader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return UnindexedShards, (self._fingerprint,)

    def read(self, location: Location, rows: int, index: int) -> Resized:
        reader = self._readers.get(location)
        if reader is None:
            reader = _ShardReader(location, rows, self._fingerprint)
            # A new dict, so that threads need no lock.
            readers = {**self._readers, location: reader}
            while len(readers) > 1 and sum(map(len, readers.values())) > _KEPT_GROUPS:
                del readers[next(iter(readers))]
            self._readers = readers
        return reader.read(index)
