"""Find the rows of a regular CSV or JSON file, a block at a time and without parsing each.

Each scanner gives None at the first block of which it is not sure. The row by row readers go on from there.
"""

import re
from collections.abc import Callable, Iterator
from operator import methodcaller

import msgspec
import numpy as np

from loadstone.limits import MIB
from loadstone.rows.csv_files import Header, cells_of
from loadstone.rows.row_file import Run, extremes
from loadstone.tensors.frameworks import Array

Read = Callable[[int, int], bytes]

_BLOCK = 2 * MIB
_MOST_COLUMNS = 200
_LF, _CR, _QUOTE = b'\n\r"'
_ARRAY_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\[(?=\s*\{\s*("\w+"))')
_BETWEEN_ROWS = re.compile(rb"\}\s*(,)\s*\{\s*\Z")
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_lines = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines
_columns = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def _run(
    data: bytes, base: int, lines: Array, ids: Array, starts: Array, ends: Array, notable: list[int]
) -> Run:
    entries = np.column_stack([lines, ids, -1 - base - starts, ends - starts])
    return Run(entries, lambda at: data[starts[at] : ends[at]], notable)


def _notable(rows: list[dict[str, msgspec.Raw]]) -> list[int]:
    keys = sorted(set[str]().union(*rows))[:_MOST_COLUMNS]
    sizes = (np.fromiter(map(len, map(methodcaller("get", key, b""), rows)), np.int64) for key in keys)
    return [at for each in sizes for at in extremes(each)]


def line_runs(read: Read, size: int, max_row_bytes: int) -> Iterator[Run | None]:
    base, line = 0, 1
    while base < size:
        data = read(base, _BLOCK)
        data += b"\n" if base + len(data) >= size and not data.endswith(b"\n") else b""
        text = np.frombuffer(data, np.uint8)
        breaks = np.flatnonzero(text == _LF)
        starts = np.concatenate([[0], breaks + 1])
        end, starts, has_cr = int(starts[-1]), starts[:-1], text[breaks - 1] == _CR
        ends = breaks - has_cr
        try:
            rows = _lines(memoryview(data)[:end])
        except (ValueError, RecursionError):
            rows = []
        if not (
            0 < len(rows) == len(breaks)
            and (text[starts] == ord("{")).all()
            and (text[ends - 1] == ord("}")).all()
            and (b"\r" not in data or data.count(b"\r", 0, end) == has_cr.sum())
            and (ends - starts).max() <= max_row_bytes
        ):
            yield None
            return
        yield _run(data, base, line + np.arange(len(rows)), base + starts, starts, ends, _notable(rows))
        base, line = base + end, line + len(rows)


def _last_comma(data: bytes, key: bytes) -> int:
    """The last that looks as if it stood between two rows, of which the second starts with `key`."""
    at = len(data)
    while (at := data.rfind(key, 0, at)) > 0:
        if found := _BETWEEN_ROWS.search(data, max(at - 256, 0), at):
            return found.start(1)
    return 0


def array_runs(read: Read, size: int, max_row_bytes: int) -> Iterator[Run | None]:
    if not (opening := _ARRAY_START.match(read(0, 4096))):
        yield None
        return
    # Each block starts with the bracket or the comma before its first row.
    base, line = opening.end() - 1, 1 + opening[0].count(b"\n")
    while True:
        data = read(base, _BLOCK)
        is_last = base + len(data) >= size
        end = len(data) if is_last else _last_comma(data, opening[1])
        # The block parses only if that comma is between two rows.
        block = b"".join([b"[", memoryview(data)[1:end], b"" if is_last else b"]"])
        try:
            sizes, rows = list(map(len, _items(block))), _columns(block)
        except (ValueError, RecursionError):
            sizes = []
        breaks = np.flatnonzero(np.frombuffer(block, np.uint8) == _LF)
        if not sizes or max(sizes) > max_row_bytes or (not len(breaks) and b"\r" in block):
            yield None
            return
        at, found = 0, []
        for each in sizes:
            found.append(at := block.index(b"{", at))
            at += each
        starts, notable = np.array(found), _notable(rows)
        yield _run(
            block, base, line + breaks.searchsorted(starts), base + starts, starts, starts + sizes, notable
        )
        if is_last:
            return
        base, line = base + end, line + len(breaks)


def _byte_set(members: bytes) -> Array:
    table = np.zeros(256, bool)
    table[list(members)] = True
    return table


def _outside(places: Array, quotes: Array) -> Array:
    """Whether each lies outside quoted cells."""
    return np.asarray(quotes.searchsorted(places) & 1 == 0)


def csv_runs(read: Read, size: int, header: Header, max_row_bytes: int) -> Iterator[Run | None]:
    separator, first = ord(header.separator), header.names[0][:1].encode()
    beside_quotes = _byte_set(bytes([separator, _LF, _CR, _QUOTE]))
    # What a blank row or a repeated header can start with. The last bytes begin wide spaces and the BOM.
    doubtful = _byte_set(
        bytes([*range(33), separator, _QUOTE, *first.lower(), *first.upper()]) + b"\xc2\xe1\xe2\xe3\xef"
    )
    head = read(0, _BLOCK).splitlines(keepends=True)
    base, line = sum(map(len, head[: header.line])), header.line + 1
    if header.is_spaced or not header.has_quoting or len(head) <= header.line:
        yield None
        return
    while base < size:
        data = read(base, _BLOCK)
        data += b"\n" if base + len(data) >= size and not data.endswith(b"\n") else b""
        text = np.frombuffer(data, np.uint8)
        quotes, breaks = np.flatnonzero(text == _QUOTE), np.flatnonzero(text == _LF)
        closing = np.flatnonzero(_outside(breaks, quotes))
        ends = breaks[closing]
        end = int(ends[-1]) + 1 if len(ends) else 0
        quotes, starts = quotes[quotes < end], np.concatenate([[0], ends[:-1] + 1])
        openers = quotes[::2][quotes[::2] > 0]
        if not (
            end
            and beside_quotes[text[openers - 1]].all()
            and beside_quotes[text[quotes[1::2] + 1]].all()
            and (b"\r" not in data or (text[np.flatnonzero(text[:end] == _CR) + 1] == _LF).all())
            and (ends - starts).max() <= max_row_bytes
        ):
            yield None
            return
        lines, is_row = line + np.concatenate([[0], closing[:-1] + 1]), np.ones(len(ends), bool)
        ends = ends - ((text[ends - 1] == _CR) & (ends > starts))
        leading = text[starts + (text[starts] == _QUOTE)]
        for at in np.flatnonzero(doubtful[leading]).tolist():
            row = data[starts[at] : ends[at]]
            is_row[at] = header.is_surely_row(row) or header.is_row(cells_of(row, header))
        starts, ends, lines = starts[is_row], ends[is_row], lines[is_row]
        cuts = np.flatnonzero(text[:end] == separator)
        cuts = np.append(cuts[_outside(cuts, quotes)], end)
        notable, cell, first_cut = list[int](), starts, cuts.searchsorted(starts)
        for column in range(min(len(header.names), _MOST_COLUMNS)):
            stop = np.minimum(cuts[np.minimum(first_cut + column, len(cuts) - 1)], ends)
            notable, cell = notable + extremes(stop - cell), stop + 1
        if len(starts):
            yield _run(data, base, lines, lines, starts, ends, notable)
        base, line = base + end, line + int(closing[-1]) + 1
