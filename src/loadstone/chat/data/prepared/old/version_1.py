"""Shards of version 1 that have no index."""

import io
import json
import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from loadstone.chat.data.prepared.index import LENGTH_BYTES, checksum, token_checksum
from loadstone.chat.data.prepared.manifest import REPAIR, SHARDS, Manifest
from loadstone.chat.data.prepared.shards import arrow_module, read_column, shard_schema
from loadstone.chat.families.released import corrected_frames
from loadstone.chat.resized import Resized
from loadstone.errors import FormatError, MismatchError
from loadstone.io.locations import Location
from loadstone.rows.tables import parquet_errors
from loadstone.tensors.frameworks import Array

_KEPT_GROUPS = 2048  # a footer takes 5 KB of memory for each


def refuse_wrong_frames(folder: Location, manifest: Manifest) -> None:
    """Raise if it holds videos whose frames were chosen by a rule that has been corrected."""
    if not (budget := corrected_frames(manifest.config.family)):
        return
    for shard in (shard for shard in manifest.shards if not shard.index):
        for description in read_column(folder / SHARDS / shard.name, "description"):
            frames = [taken for is_video, taken, *_ in json.loads(description)["media"] if is_video]
            if frames and max(frames) >= budget // len(frames):
                raise MismatchError(
                    f"{folder}: loadstone 0.1.0 prepared its videos, with other frames than this model's own "
                    "reader takes. Run `loadstone prepare` again with --force (force=True)."
                )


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
        with parquet_errors(location, REPAIR), location.open() as file:
            shard = arrow_module("pyarrow.parquet").ParquetFile(file)
            self._footer, schema = shard.metadata, shard.schema_arrow
            groups = (self._footer.row_group(at).num_rows for at in range(self._footer.num_row_groups))
            self._starts = np.array([0, *accumulate(groups)])
        made_by = (schema.metadata or {}).get(b"fingerprint")
        if self._starts[-1] != rows or made_by != fingerprint.encode() or schema != shard_schema():
            raise FormatError(f"{location}: this is not the shard that the manifest lists. {REPAIR}")

    def __len__(self) -> int:
        """Its row groups."""
        return len(self._starts) - 1

    def _row(self, file: Any, group: int, at: int, pixel_column: str) -> dict[str, Any]:
        columns = ["input_ids", "labels", "description", "crc32", pixel_column]
        parquet = arrow_module("pyarrow.parquet")
        shard = parquet.ParquetFile(file, metadata=self._footer, pre_buffer=False)
        table = shard.read_row_group(group, columns=columns, use_threads=False)
        if at >= len(table):
            raise ValueError("a row group is too short")
        return {name: table[name][at] for name in columns}

    def read(self, index: int) -> Resized:
        group = int(np.searchsorted(self._starts, index, side="right")) - 1
        at = index - int(self._starts[group])
        with parquet_errors(self._location, REPAIR), self._location.open() as file:
            # pyarrow's own reading copies the pixels twice more, which takes as long as normalising them.
            if self._starts[group + 1] - self._starts[group] == 1:
                row = self._row(file, group, at, "pixel_shapes")
                chunk = self._footer.row_group(group).column(shard_schema().get_field_index("pixels"))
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
    """They are read through their footers, of which a bounded amount is kept."""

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
