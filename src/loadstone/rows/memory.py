"""Rows that the caller holds: a list of dicts, a `datasets.Dataset`, or a table of pyarrow or pandas."""

import hashlib
import marshal
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from loadstone.errors import UsageError
from loadstone.rows.row_file import Address, Decoder, RowFile, Span, Spools
from loadstone.rows.tables import MARSHAL_VERSION, ROWS_AT_ONCE, TABLE_DECODER, rows_of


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
    return row


class _Numbered(RowFile):
    def __init__(self, rows: Any, name: str) -> None:
        self.rows, self.name = rows, name

    def count(self) -> int:
        return len(self.rows)

    def index(self, spools: Spools) -> Iterator[tuple[Span, Address]]:
        return ((span, (0, 0)) for span in self.spans())


class ListRows(_Numbered):
    decoder = Decoder(_as_given, _identify)

    def spans(self) -> Iterator[Span]:
        return (Span(at + 1, 0, self.rows[at]) for at in range(len(self.rows)))

    def load(self, line: int, address: Address, spools: Spools) -> Any:
        return self.rows[line - 1]


class TableRows(_Numbered):
    """Anything whose slices are Arrow tables. Its media stay encoded, so that planning decodes nothing."""

    def __init__(self, rows: Any, name: str) -> None:
        super().__init__(rows, name)
        self.column_names = list(rows.column_names)
        self.decoder = TABLE_DECODER

    def spans(self) -> Iterator[Span]:
        for first in range(0, len(self.rows), ROWS_AT_ONCE):
            for line, row in enumerate(rows_of(self.rows[first : first + ROWS_AT_ONCE]), start=first + 1):
                yield Span(line, 0, row)

    def load(self, line: int, address: Address, spools: Spools) -> Any:
        return rows_of(self.rows[line - 1 : line])[0]


def open_rows(data: Any) -> RowFile:
    """Neither datasets nor pandas is imported: each is known by what it offers."""
    kind = type(data).__name__
    if isinstance(data, Mapping):
        keys = ", ".join(map(repr, list(data)[:8]))
        raise UsageError(
            f"The data is a {kind} with the keys {keys}. Choose one split, or give a list of rows."
        )
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, bytes):
        raise UsageError(
            f"The data is a {kind}. Give a path, a URI, a list of dicts "
            "or a datasets.Dataset that is not streamed."
        )
    if hasattr(data, "with_format") and data.format["type"] != "custom":  # with_transform makes other rows
        return TableRows(data.with_format("arrow"), f"<{kind}>")
    if hasattr(data, "to_pylist") and hasattr(data, "schema"):
        return TableRows(data, f"<{kind}>")
    if hasattr(data, "iloc"):
        return ListRows(data.to_dict("records"), f"<{kind}>")
    return ListRows(list(data) if isinstance(data, list) else data, f"<{kind}>")
