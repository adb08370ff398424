"""Cut CSV and TSV text into rows, as spreadsheets and pandas save it."""

import ast
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from loadstone.errors import FormatError
from loadstone.limits import past_limit
from loadstone.rows.row_file import Hints, RowError, Span

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 20  # rows: a sheet may have a title and notes above its table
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

    def identify(self, content: bytes) -> bytes:
        return json.dumps(self.names).encode() + content

    def parse_row(self, content: bytes) -> dict[str, Any]:
        cells = json.loads(content)
        width = max(at for at, name in enumerate(self.names, start=1) if name)
        if len(cells) < width or any(cell.strip() for cell in cells[len(self.names) :]):
            raise RowError(
                f"the row has {len(cells)} cells, and the header {len(self.names)}. "
                f"Fill in the missing ones, or put a cell that holds {self.separator!r} in double quotes."
            )
        if any(map(_NOT_UTF8.search, cells)):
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
            raise RowError(f'the list under "{name}" is not valid JSON. Mend the row.')
    return bare if is_nested else cell


def _names(cells: list[str], known: Collection[str]) -> tuple[str, ...]:
    """A known name in another case, or with spaces, is that name."""
    spelled = {name.lower().replace(" ", "_"): name for name in known}
    names = (cell.lstrip("\ufeff").strip() for cell in cells)
    return tuple(
        name if name in known else spelled.get(name.lower().replace(" ", "_"), name) for name in names
    )


def find_header(start: str, hints: Hints, name: object) -> Header | None:
    """The first row with two known names, or else the first of the widest, by any separator."""
    known = hints.known
    found, lines = [], list(io.StringIO(start, newline=None))
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in islice(reader, _HEADER_WITHIN):
                names = _names(cells, known)
                if any(names) and not names[0].lower().startswith("sep="):
                    line = lines[reader.line_num - 1]
                    is_spaced = line.count(separator) == line.count(f"{separator} ")
                    count = sum(each in known for each in names)
                    found.append(Header(names, separator, reader.line_num, count, is_spaced, hints.nested))
    if not found:
        return None
    header = min((each for each in found if each.known >= 2), key=lambda each: each.line, default=None)
    if header is None:
        # With one known name or none, a later row that has it may as well be data.
        tables = [each for each in found if sum(map(bool, each.names)) > 1]
        alone = [each for each in found if each.known and each.line == found[0].line]
        header = min(alone or tables or found, key=lambda each: (each.line, -len(each.names)))
    if twice := [each for each in header.names if each and header.names.count(each) > 1]:
        raise FormatError(f'{name}:{header.line}: two columns are called "{twice[0]:.40}". Rename one.')
    return header


def _lines(chunks: Iterator[bytes], name: object, max_row_bytes: int) -> Iterator[str]:
    pending: list[bytes] = []
    for chunk in chain(chunks, [None]):
        if chunk is not None and not (b"\n" in chunk or b"\r" in chunk):
            pending.append(chunk)
            if sum(map(len, pending)) > max_row_bytes:
                raise past_limit(name, "a row has too many bytes", "max_row_bytes", max_row_bytes)
            continue
        lines = b"".join([*pending, chunk or b""]).splitlines(keepends=True)
        # The last line may go on in the next chunk, if only by the LF of a CRLF.
        pending = [] if chunk is None else [lines.pop()]
        for line in lines:
            yield line.rstrip(b"\r\n").decode("utf-8-sig", "surrogateescape") + "\n"


def split_rows(chunks: Iterator[bytes], header: Header, name: object, max_row_bytes: int) -> Iterator[Span]:
    """The cells of each row under the header, as a JSON list."""
    csv.field_size_limit(max(csv.field_size_limit(), min(int(max_row_bytes), 2**31 - 1)))
    lines = islice(_lines(chunks, name, max_row_bytes), header.line, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    line, names = header.line + 1, [each.lower() for each in header.names]
    try:
        for cells in reader:
            is_header = [cell.strip().lower() for cell in cells] == names  # as in files joined with `cat`
            if any(cell.strip() for cell in cells) and not is_header:
                yield Span(line, 0, json.dumps(cells).encode())
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(
            f"{name}:{line}: the quotes of this row do not match, or the file is cut off ({error}). "
            'Put a cell that holds " in double quotes, and write each " within it twice.'
        ) from error
