"""Rows that the caller holds: a list of dicts, a `datasets.Dataset`, or a table of pyarrow or pandas."""

import hashlib
import marshal
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from loadstone.errors import UsageError
from loadstone.rows.row_file import Decoder, RowFile, Run, Span, runs_of
from loadstone.rows.spool import Address, Spool
from loadstone.rows.tables import (
    MARSHAL_VERSION,
    TABLE_DECODER,
    batch_rows,
    features_of,
    rows_between,
    rows_of,
)


def _plain(value: Any) -> Any:
    """Values that marshal takes, and that are the same in any process."""
    value = getattr(value, "_hf_encoded", value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == object
    ):
        return [_plain(item) for item in value]
    if type(value) in (str, bytes, int, float, bool, type(None)):
        return value
    if getattr(value, "filename", None):  # a PIL image that need not be decoded for this
        return str(value.filename), getattr(value, "size", None)
    if hasattr(value, "getbands") or hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, hashlib.sha256(array.tobytes()).digest()
    if hasattr(value, "getvalue"):
        return value.getvalue()
    is_described = isinstance(value, os.PathLike) or " at 0x" not in str(value)
    return str(value) if is_described else type(value).__name__


def _identify(row: Any) -> bytes:
    return marshal.dumps(_plain(row), MARSHAL_VERSION)


def _as_given(row: Any) -> Any:
    return {"messages": row} if isinstance(row, list | tuple) else row


class _Numbered(RowFile):
    def __init__(self, rows: Any, name: str) -> None:
        self.rows, self.name = rows, name

    def count(self) -> int:
        return len(self.rows)

    @abstractmethod
    def _spans(self, rows: range) -> Iterator[Span]: ...

    def spans(self) -> Iterator[Span]:
        return self._spans(range(len(self.rows)))

    def index(self, spool: Spool) -> Iterator[Run]:
        return runs_of(((span, (0, 0)) for span in self.spans()), 16)

    def load(self, line: int, address: Address, spool: Spool) -> Any:
        return next(self._spans(range(line - 1, line))).content

    def snap(self, place: float) -> float:
        return place

    def share(self, start: float, stop: float, first: int) -> Iterator[tuple[Span, float]]:
        count = len(self.rows)
        return ((span, span.id / count) for span in self._spans(rows_between(start, stop, first, count)))


class ListRows(_Numbered):
    decoder = Decoder(_as_given, _identify)

    def _spans(self, rows: range) -> Iterator[Span]:
        return (Span(at + 1, at + 1, self.rows[at]) for at in rows)


class TableRows(_Numbered):
    """Anything whose slices are Arrow tables. Its media stay encoded, so that planning decodes nothing."""

    decoder = TABLE_DECODER

    def __init__(self, rows: Any, name: str) -> None:
        super().__init__(rows, name)
        self.column_names = list(rows.column_names)

    def features(self) -> Any:
        return features_of(self.rows)

    def _spans(self, rows: range) -> Iterator[Span]:
        first, step = rows.start, 1
        while first < rows.stop:
            batch = self.rows[first : min(first + step, rows.stop)]
            for line, row in enumerate(rows_of(batch), start=first + 1):
                yield Span(line, line, row)
            first, step = first + step, batch_rows(step, batch.nbytes)


class _Transformed(NamedTuple):
    stored: Any
    row: Any


def _stored(content: _Transformed) -> bytes:
    return _identify(content.stored)


class TransformedRows(TableRows):
    """A `Dataset` with a transform. That may be random, so the stored rows say which dataset it is."""

    decoder = Decoder(itemgetter(1), _stored)
    is_repeatable = False

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data.with_format("arrow"), name)
        self._data, self.column_names = data, None

    def _spans(self, rows: range) -> Iterator[Span]:
        for span in super()._spans(rows):
            yield span._replace(content=_Transformed(span.content, self._data[span.line - 1]))


class IterableRows(RowFile):
    """One shard of a `datasets.IterableDataset`."""

    decoder = Decoder(_as_given, _identify)

    def __init__(self, data: Any, shard: int, shards: int) -> None:
        self._data, self._shards = data, shards
        self.shard, self.name = shard, f"<shard {shard} of {type(data).__name__}>"

    @staticmethod
    def shards_of(data: Any) -> list["IterableRows"]:
        if getattr(data, "_distributed", None):
            raise UsageError(
                "The IterableDataset is split by node already, and the stream would split it again. "
                "Leave out split_dataset_by_node."
            )
        shards = data.num_shards if _is_row_by_row(getattr(data, "_ex_iterable", None)) else 1
        return [IterableRows(data, shard, shards) for shard in range(shards)]

    def features(self) -> Any:
        return features_of(self._data)

    def spans(self) -> Iterator[Span]:
        data = self._data.shard(self._shards, self.shard) if self._shards > 1 else self._data
        # In batches, because its own iterator would shard it again among a DataLoader's workers.
        batches = (data.decode(False) if data.features else data).iter(1)
        for line, batch in enumerate(batches, start=1):
            yield Span(line, line, {key: values[0] for key, values in batch.items()})

    def index(self, spool: Spool) -> Iterator[Run]:
        raise _streamed(self._data)

    def load(self, line: int, address: Address, spool: Spool) -> Any:
        raise _streamed(self._data)


def _is_row_by_row(step: Any) -> bool:
    """Whether the shards together give the rows of the whole. After `take` or `skip` they give others."""
    kind = type(step).__name__.removesuffix("Iterable").removesuffix("Examples")
    if kind in ("", "Arrow"):
        return True
    keeps_rows = "RebatchedArrow SelectColumns Formatted Mapped Filtered BufferShuffled InterleavedShards"
    is_kept = kind in keeps_rows.split() and not getattr(step, "with_indices", False)
    return is_kept and _is_row_by_row(getattr(step, "ex_iterable", None))


def is_iterable_dataset(data: Any) -> bool:
    return all(hasattr(data, name) for name in ("num_shards", "shard", "iter")) and not hasattr(
        data, "__len__"
    )


def _streamed(data: Any) -> UsageError:
    return UsageError(
        f"The data is a {type(data).__name__}. Give a path, a URI, a list of dicts or a datasets.Dataset "
        "that is not streamed. A ChatStream also takes a datasets.IterableDataset."
    )


def open_rows(data: Any) -> RowFile:
    """Neither datasets nor pandas is imported: each is known by what it offers."""
    name = f"<{type(data).__name__}>"
    if isinstance(data, Mapping):
        keys = ", ".join(map(repr, list(data)[:8]))
        raise UsageError(
            f"The data is a {name[1:-1]} with the keys {keys}. Choose one split, or give a list of rows."
        )
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, bytes):
        raise _streamed(data)
    if hasattr(data, "with_format"):
        return (
            TransformedRows(data, name)
            if data.format["type"] == "custom"
            else TableRows(data.with_format("arrow"), name)
        )
    if hasattr(data, "to_pylist") and hasattr(data, "schema"):
        return TableRows(data, name)
    if hasattr(data, "iloc"):
        return ListRows(data.to_dict("records"), name)
    return ListRows(list(data) if isinstance(data, list) else data, name)


def _has_picture(value: Any) -> bool:
    if isinstance(value, str | bytes | int | float | None):
        return False
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_picture, value.values() if isinstance(value, Mapping) else value))
    if getattr(value, "dtype", None) == np.dtype(object):  # a list in a cell of pandas
        return any(map(_has_picture, np.ravel(value)))
    return hasattr(value, "getbands") or getattr(value, "ndim", 0) >= 2


def holds_pixels(file: RowFile) -> bool:
    """Whether a row has a decoded picture: a PIL image, an array or a tensor."""
    if isinstance(file, TransformedRows):
        return any(_has_picture(span.content.row) for span in islice(file.spans(), 16))
    return isinstance(file, ListRows) and any(_has_picture(span.content) for span in file.spans())
