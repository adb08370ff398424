"""Cut CSV and TSV text into rows, as spreadsheets and pandas save it."""

import ast
import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from statistics import mode
from typing import Any

from loadstone.errors import FormatError
from loadstone.limits import past_limit
from loadstone.rows.json_files import whole_lines
from loadstone.rows.row_file import Hints, RowError, Span

_SEPARATORS = ",\t;|"
_RECORDS_LOOKED_AT = 64
_TURNS = re.compile(r"""\[\s*\{\s*["'](?:role|from|content|value|type)["']""")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_LONGEST_LITERAL = 1 << 20


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    separator: str
    line: int
    """The last line that it takes."""
    known: int
    """How many of the names are known ones."""
    is_spaced: bool
    """Whether a space follows each separator, as people type it. It is then no part of a cell."""
    nested: frozenset[str]
    has_quoting: bool = True
    """Many TSV files have none, and a double quote is then text."""

    def identify(self, content: bytes) -> bytes:
        return (json.dumps(self.names) + json.dumps(cells_of(content, self))).encode()

    def is_row(self, cells: list[str]) -> bool:
        """It is not blank, and not the header again, as in files that were joined with `cat`."""
        is_header = len(cells) == len(self.names) and all(map(_is_name, cells, self.names))
        return any(map(str.strip, cells)) and not is_header

    @cached_property
    def is_surely_row(self) -> Callable[[bytes], object]:
        """A quick test for most rows: they have a word that the header lacks."""
        words = {
            word
            for name in self.names
            for word in re.findall(rb"[a-z0-9]+", name.lower().encode(errors="replace"))
        }
        return re.compile(
            rb"(?i)(?<![a-z0-9])(?!(?:%b)(?![a-z0-9]))[a-z0-9]" % b"|".join(words or [b"_"])
        ).search

    def parse_row(self, content: bytes) -> dict[str, Any]:
        cells, width = cells_of(content, self), _filled(self.names)
        if len(cells) < width or any(cell.strip() for cell in cells[len(self.names) :]):
            raise RowError(
                f"the row has {len(cells)} cells, and the header {len(self.names)}. "
                f"Fill in the missing ones, or put a cell that holds {self.separator!r} in double quotes."
            )
        if b"\0" in content:
            raise RowError("the row holds zero bytes, as a damaged file does. Copy the file again.")
        if not content.isascii() and any(map(_NOT_UTF8.search, cells)):
            raise RowError('the row is not UTF-8. Save the file as "CSV UTF-8".')
        names = (name or f"column {at}" for at, name in enumerate(self.names, start=1))
        return {
            name: _value(name, cell, name in self.nested)
            for name, cell in zip(names, cells, strict=False)
            if cell.strip()
        }


def _value(name: str, cell: str, is_nested: bool) -> Any:
    """A cell is text, unless it holds a list or an object as JSON, or as pandas writes one."""
    bare = cell.strip()
    if _TURNS.match(bare) or (is_nested and bare[0] in "[{"):
        with suppress(ValueError, RecursionError):
            return json.loads(bare)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if len(bare) <= _LONGEST_LITERAL:
                return ast.literal_eval(bare)
        if _TURNS.match(bare):
            raise RowError(f'the list under "{name}" is not valid JSON. Fix the row.')
    return bare if is_nested else cell


def _names(cells: list[str], known: Collection[str]) -> tuple[str, ...]:
    """A known name in another case, or with spaces, is that name."""
    spelled = {name.lower().replace(" ", "_"): name for name in known}
    names = (cell.lstrip("\ufeff").strip() for cell in cells)
    return tuple(
        name if name in known else spelled.get(name.lower().replace(" ", "_"), name) for name in names
    )


def _filled(cells: tuple[str, ...]) -> int:
    """A spreadsheet fills every row up with empty cells."""
    return max((at for at, cell in enumerate(cells, start=1) if cell), default=0)


def _header_by(separator: str, lines: list[str], hints: Hints) -> tuple[tuple[int, ...], Header] | None:
    """The header under this separator, after a measure of how well the rows fit it."""
    reader, records = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):
        for cells in islice(reader, _RECORDS_LOOKED_AT):
            names = _names(cells, hints.known)
            if any(names) and not names[0].lower().startswith("sep="):
                records.append((names, reader.line_num))
    if not records:
        return None
    # From the later half, since a sheet may have many notes above a short table.
    table = [names for names, _ in records[len(records) // 2 :]]
    width = min(mode(map(len, reversed(table))), max(map(_filled, table)))
    for at, (names, end) in enumerate(records):
        known = sum(name in hints.known for name in names)
        # A title is passed over only where it has fewer cells than the table.
        if known >= 2 or _filled(names) >= width:
            line = lines[end - 1]
            is_spaced = line.count(separator) == line.count(f"{separator} ")
            fitting = sum(len(cells) == len(names) for cells, _ in records[at:])
            fit = (
                known if known >= 2 else 0,
                len(names) > 1 and 2 * fitting > len(records),
                fitting,
                len(names),
            )
            return fit, Header(names, separator, end, known, is_spaced, hints.nested)
    return None


def find_header(start: str, hints: Hints, name: object) -> Header | None:
    lines = list(io.StringIO(start, newline=None))
    found = [each for separator in _SEPARATORS if (each := _header_by(separator, lines, hints))]
    if not found:
        return None
    _, header = max(found, key=lambda each: each[0])
    if twice := [each for each in header.names if each and header.names.count(each) > 1]:
        raise FormatError(f'{name}:{header.line}: two columns are called "{twice[0]:.40}". Rename one.')
    return replace(header, has_quoting=False) if _is_unquoted_tsv(lines, header) else header


def _is_unquoted_tsv(lines: list[str], header: Header) -> bool:
    """Each line is a whole row, and reading its quotes as CSV's fails."""
    rows = [line for line in lines[header.line :] if line.endswith("\n") and line.strip()]
    if header.separator != "\t" or any(row.count("\t") != len(header.names) - 1 for row in rows):
        return False
    try:
        return any(len(cells) != len(header.names) for cells in csv.reader(rows, delimiter="\t", strict=True))
    except csv.Error:
        return True


def _reader(lines: Iterable[bytes], header: Header) -> Any:
    texts = (
        line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8).decode("utf-8", "surrogateescape") + "\n"
        for line in lines
    )
    return csv.reader(
        texts,
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_MINIMAL if header.has_quoting else csv.QUOTE_NONE,
        strict=True,
    )


def _allow_cells_of(size: int) -> None:
    if size >= csv.field_size_limit():
        csv.field_size_limit(min(int(size) + 1, 2**31 - 1))


def cells_of(content: bytes, header: Header) -> list[str]:
    _allow_cells_of(len(content))
    return next(_reader(content.splitlines(), header), [])


def split_rows(chunks: Iterator[bytes], header: Header, name: object, max_row_bytes: int) -> Iterator[Span]:
    """The rows under the header."""
    _allow_cells_of(max_row_bytes)
    lines, taken = chain.from_iterable(whole_lines(chunks, name, max_row_bytes)), list[bytes]()
    at, line = sum(map(len, islice(lines, header.line))), header.line + 1

    def noted() -> Iterator[bytes]:
        for each in lines:
            taken.append(each)
            yield each

    try:
        for cells in _reader(noted(), header):
            content = b"".join(taken)
            if header.is_row(cells):
                if len(row := content.rstrip(b"\r\n")) > max_row_bytes:
                    raise past_limit(
                        f"{name}:{line}", "the row has too many bytes", "max_row_bytes", max_row_bytes
                    )
                yield Span(line, line, row, at)
            at, line = at + len(content), line + len(taken)
            taken.clear()
    except csv.Error as error:
        raise FormatError(
            f"{name}:{line}: the quotes of this row do not match, or the file is cut off ({error}). "
            'Put a cell that holds " in double quotes, and write each " within it twice.'
        ) from error


def _is_name(cell: str, name: str) -> bool:
    return cell.strip().lower() == name.lower()
