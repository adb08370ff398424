"""Rows of Arrow tables, as the plain values that the same rows have in JSON."""

import json
import marshal
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from loadstone.errors import FormatError, LoadstoneError
from loadstone.extras import require
from loadstone.limits import MIB, past_limit
from loadstone.rows.row_file import Content, Decoder, Run, Span, StoredRows, extremes
from loadstone.rows.spool import Address, Spool
from loadstone.tensors.frameworks import Array

MARSHAL_VERSION = 2  # the last that gives equal bytes for equal values
ADVICE = "Download or copy the file again."
_ROWS_AT_ONCE = 256
_SMALL_ROW, _KEPT_TOGETHER = 4 << 10, 64 << 10
_REPEATED_TEXT = 16 << 10
_DEEPEST = 32

Convert = Callable[[Any], Any]


def arrow(module: str = "pyarrow") -> Any:
    return require(module, "Reading Parquet or Arrow")


@contextmanager
def parquet_errors(name: object, advice: str, kind: str = "Parquet") -> Iterator[None]:
    try:
        yield
    except LoadstoneError:
        raise
    except (OSError, ValueError, arrow().ArrowException) as error:
        cause = " ".join(str(error).split())
        raise FormatError(f"{name}: the {kind} data is damaged or cut off ({cause}). {advice}") from error


def _scalar(value: Any) -> Any:
    return value if isinstance(value, str | bytes | int | float | None) else str(value)


@lru_cache(maxsize=256)
def _converter(kind: Any) -> Convert:
    """A function for values of the Arrow type `kind`. It drops the null keys that Arrow adds."""
    types = arrow().types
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
    return list(map(_converter(arrow().struct(batch.schema)), batch.to_pylist()))


def features_of(table: Any) -> Any:
    """Those of a dataset, or those that datasets has left in the metadata of an Arrow schema."""
    if hasattr(getattr(table, "features", None), "to_dict"):
        return table.features.to_dict()
    try:
        return json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
    except (AttributeError, TypeError, KeyError, ValueError, RecursionError):
        return None


def class_names(features: Any, depth: int = 0) -> dict[str, tuple[str, ...]]:
    """The names of each ClassLabel, by its column. One within a record is named as in "meta.label"."""
    found: dict[str, tuple[str, ...]] = {}
    for column, feature in features.items() if isinstance(features, dict) and depth < _DEEPEST else ():
        kind = feature.get("_type") if isinstance(feature, dict) else None
        if kind == "ClassLabel" and isinstance(feature.get("names"), list):
            found[column] = tuple(map(str, feature["names"]))
        elif not isinstance(kind, str):
            found |= {f"{column}.{key}": names for key, names in class_names(feature, depth + 1).items()}
    return found


def size_of(value: Any) -> int:
    """About the bytes of a row."""
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 8))


def _marshalled(row: dict[str, Any]) -> bytes:
    return marshal.dumps(row, MARSHAL_VERSION)


TABLE_DECODER = Decoder(dict, _marshalled)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    return [mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def rows_between(start: float, stop: float, first: int, count: int) -> range:
    """The numbers, from 0, of a share of `count` rows whose ids are their numbers from 1."""
    return range(max(round(start * count), first - 1), round(stop * count))


def batch_rows(rows: int, size: int, most: int = _ROWS_AT_ONCE) -> int:
    """How many to turn into Python's values at once, of rows that take `size` bytes in all."""
    return max(1, min(most, MIB * rows // max(size, 1)))


def _sizes(column: Any) -> Iterator[Array]:
    """Of each value, and of each field of a struct. pyarrow's own kernels take longer to import than this."""
    types, (valid, *buffers) = arrow().types, column.buffers()
    own = slice(column.offset, column.offset + len(column))
    sizes = np.ones(len(column), np.int64)
    for kinds, dtype in (
        (("string", "binary", "list"), np.int32),
        (("large_string", "large_binary", "large_list"), np.int64),
    ):
        if any(getattr(types, f"is_{kind}")(column.type) for kind in kinds):
            sizes = np.diff(np.frombuffer(buffers[0], dtype, own.stop + 1)[own.start :])
    yield (
        sizes
        if valid is None
        else sizes * np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[own]
    )
    for field in column.flatten() if types.is_struct(column.type) else ():
        yield from _sizes(field)


class TableFile(StoredRows):
    """An index keeps a row's outline: its text, and where its media lie in the file.

    Small rows it keeps as they are, a few to a batch. Their place in it is the upper half of their size.
    """

    decoder = TABLE_DECODER
    schema: Any

    def __init__(self, content: Content) -> None:
        super().__init__(content)
        self._ranges: dict[int, tuple[float, float]] = {}
        """The least and the greatest size so far in each column."""

    def features(self) -> Any:
        return features_of(self)

    def is_small(self, batch: Any) -> bool:
        """Rows behind a request never are, since they must be hashed while they are at hand."""
        is_plain = "dictionary<" not in str(batch.schema)  # a batch does not hold its dictionaries
        return (
            is_plain
            and not self.has_latency
            and 0 < batch.nbytes <= min(_SMALL_ROW * batch.num_rows, self.limits.max_row_bytes)
        )

    def spooled(self, batch: Any, line: int, spool: Spool) -> Run:
        """Keep a batch that `is_small`. `line` is that of its first row."""
        step = max(_KEPT_TOGETHER * batch.num_rows // batch.nbytes, 1)
        parts = [batch.slice(first, step).serialize() for first in range(0, batch.num_rows, step)]
        rows, addresses = np.arange(batch.num_rows), np.array([spool.add(memoryview(part)) for part in parts])
        offsets, sizes = addresses[rows // step].T
        return self.run_of(batch, line, offsets, sizes + (1 + rows % step << 32))

    def run_of(self, batch: Any, line: int, *address: Array) -> Run:
        lines = line + np.arange(batch.num_rows)
        notable = []
        for number, sizes in enumerate(chain.from_iterable(map(_sizes, batch.columns))):
            for at in extremes(sizes):
                low, high = self._ranges.get(number, (math.inf, 0))
                if not low <= (size := int(sizes[at])) <= high:
                    self._ranges[number] = min(low, size), max(high, size)
                    notable.append(at)
        return Run(
            np.column_stack([lines, lines, *address]), lambda at: rows_of(batch.slice(at, 1))[0], notable
        )

    def from_spool(self, address: Address, spool: Spool, value: Convert) -> Any:
        """`value` reads what an outline leaves out."""
        (place, size), offset = divmod(address[1], 1 << 32), address[0]
        if not place:
            return mapped(marshal.loads(spool.read(offset, size)), value)
        batch = arrow().ipc.read_record_batch(spool.read(offset, size), self.schema)
        return rows_of(batch.slice(place - 1, 1))[0]

    def check_unpacked(self, size: int, rows: int = 0) -> None:
        most = self.limits.decompressed_bytes_for(self.content.size)
        if not self.limits.max_decompressed_bytes:  # a table stores once the text that all its rows repeat
            most += min(rows, self.content.size) * _REPEATED_TEXT
        if size > most:
            raise past_limit(self.name, "it unpacks to too many bytes", "max_decompressed_bytes", most)

    def spans_of(self, batch: Any, line: int) -> Iterator[Span]:
        """`line` is that of the batch's first row."""
        step = batch_rows(batch.num_rows, batch.nbytes)
        for first in range(0, batch.num_rows, step):
            part = batch.slice(first, step)
            may_be_large = part.nbytes > self.limits.max_row_bytes
            for number, row in enumerate(rows_of(part), start=line + first):
                if may_be_large:
                    self.check_size(number, size_of(row))
                yield Span(number, number, row)
