"""Resized samples as rows of a Parquet file."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import numpy as np

from loadstone.chat.data.identity import RowKeys
from loadstone.chat.data.prepared.index import (
    RowSizes,
    build_index,
    checksum,
    column_sizes,
    token_checksum,
)
from loadstone.chat.data.prepared.manifest import FORMAT, REPAIR
from loadstone.chat.resized import Resized
from loadstone.errors import LimitError
from loadstone.extras import require
from loadstone.io.locations import Location
from loadstone.limits import MIB
from loadstone.rows.tables import parquet_errors
from loadstone.tensors.frameworks import Array

# Other readers of Parquet take a whole row group for one row.
_GROUP_BYTES = MIB // 4
_MAX_ROW_BYTES = 2000 * MIB  # a Parquet page counts its bytes in 31 bits


def arrow_module(module: str = "pyarrow") -> Any:
    return require(module, "A prepared dataset")


@cache
def shard_schema() -> Any:
    arrow = arrow_module()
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
    arrow, kinds = arrow_module(), [shard_schema().field(name).type]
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
        else arrow_module().nulls(len(rows), shard_schema().field("labels").type),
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
    return arrow_module().Table.from_arrays(columns, schema=shard_schema())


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


def write_shard(file: IO[bytes], rows: Iterable[StoredRow], fingerprint: str) -> tuple[int, int]:
    """Write rows as they come, so that memory holds one row group at a time.

    Gives the shard's size, and where its index starts.
    """
    schema = shard_schema().with_metadata(
        {"format": FORMAT.name, "version": str(FORMAT.version), "fingerprint": fingerprint}
    )
    # Values are left raw and on one page, so that the index can point at them. Photos barely shrink anyway.
    options = {
        "compression": "none",
        "use_dictionary": False,
        "write_statistics": False,
        "data_page_size": 2**31 - 1,
    }
    sink, footers, sizes = _Sink(file), list[Any](), []
    with arrow_module("pyarrow.parquet").ParquetWriter(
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


def read_column(location: Location, name: str) -> Iterator[Any]:
    with parquet_errors(location, REPAIR), location.open() as file:
        for batch in arrow_module("pyarrow.parquet").ParquetFile(file).iter_batches(64, columns=[name]):
            yield from batch.column(0).to_pylist()
