"""Cut a stream of JSON text into rows without parsing them, so that one bad row spoils no other."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from loadstone.errors import FormatError
from loadstone.limits import past_limit
from loadstone.rows.row_file import RowError, Span

_BETWEEN_ROWS = re.compile(rb"(?:[\s,]+|\xef\xbb\xbf)*")
# A string that the buffer cuts short matches up to the buffer's end, and so is never taken for structure.
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)'
_STRUCTURE = re.compile(_STRING + rb"|([{\[])|([}\]])", re.DOTALL)
_SCALAR = re.compile(_STRING + rb"|.[^\s,\]]*", re.DOTALL)
# JSON Lines has a whole row on its first line. An array, or a first line left open, needs the scanner.
_SPREAD_OUT = re.compile(rb"(?:\s|\xef\xbb\xbf)*(?:\[|\{[ \t]*[\r\n])")


def _line_ends(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


class _Window:
    """The part of a stream that is not yet consumed, and where it lies."""

    def __init__(self, chunks: Iterator[bytes], name: object, max_row_bytes: int) -> None:
        self.chunks, self.name, self.max_row_bytes = chunks, name, max_row_bytes
        self.text = b""
        self.at = self.base = 0
        self.line = 1

    def check_size(self, size: int) -> None:
        if size > self.max_row_bytes:
            where = f"{self.name}:{self.line}"
            raise past_limit(where, "the row has too many bytes", "max_row_bytes", self.max_row_bytes)

    def grow(self) -> bool:
        """At least double what is unconsumed, so that rescanning a long row stays linear."""
        pieces = [self.text[self.at :]]
        self.check_size(len(pieces[0]))
        added = 0
        while added <= len(pieces[0]) and (chunk := next(self.chunks, None)) is not None:
            pieces.append(chunk)
            added += len(chunk)
        self.text, self.base, self.at = b"".join(pieces), self.base + self.at, 0
        return added > 0

    def take(self, end: int) -> Span:
        span = Span(self.line, self.base + self.at, self.text[self.at : end])
        self.line += _line_ends(span.content)
        self.at = end
        return span


def _lines(window: _Window) -> Iterator[Span]:
    more = True
    while more:
        more = window.grow()
        lines = window.text.splitlines(keepends=True)
        # The last line may go on in the next chunk, if only by the LF of a CRLF.
        for line in lines[:-1] if more else lines:
            # Files joined with `cat` keep a byte order mark at each seam.
            row = line.removeprefix(codecs.BOM_UTF8).lstrip()
            if content := row.rstrip():
                window.check_size(len(content))
                yield Span(window.line, window.base + window.at + len(line) - len(row), content)
            window.line += 1
            window.at += len(line)


def _end_of_value(text: bytes, start: int) -> int | None:
    if text[start] not in b"{[":
        scalar = _SCALAR.match(text, start)
        return scalar.end() if scalar and scalar.end() < len(text) else None
    depth = 0
    for token in _STRUCTURE.finditer(text, start):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if not depth:
                return token.end()
    return None


def _skip_to_value(window: _Window) -> bool:
    while True:
        gap = _BETWEEN_ROWS.match(window.text, window.at)
        end = gap.end() if gap else window.at
        if end + len(codecs.BOM_UTF8) <= len(window.text):
            window.take(end)
            return True
        length = end - window.at
        if not window.grow():
            window.take(length)
            return length < len(window.text)


def _cut_off(window: _Window) -> FormatError:
    return FormatError(
        f"{window.name}:{window.line}: the JSON that is open here never ends. The file is cut off, or a "
        "quote or bracket is missing. Mend it or copy it again."
    )


def _values(window: _Window) -> Iterator[Span]:
    """The items of top-level arrays, and top-level objects."""
    in_array = False
    while _skip_to_value(window):
        if window.text[window.at] == ord("]" if in_array else "["):
            in_array = not in_array
            window.take(window.at + 1)
            continue
        while (end := _end_of_value(window.text, window.at)) is None:
            if not window.grow():
                raise _cut_off(window)
        window.check_size(end - window.at)
        yield window.take(end)
    if in_array:
        raise _cut_off(window)


def split_rows(chunks: Iterator[bytes], name: object, max_row_bytes: int) -> Iterator[Span]:
    """The rows of UTF-8 text that holds JSON Lines, a JSON array, or indented objects one after another."""
    head = b""
    while len(head.split(maxsplit=2)) < 3 and len(head) < 4096 and (chunk := next(chunks, None)) is not None:
        head += chunk
    window = _Window(chain([head], chunks), name, max_row_bytes)
    return _values(window) if _SPREAD_OUT.match(head) else _lines(window)


def parse_row(content: bytes) -> Any:
    try:
        return json.loads(content.decode().removesuffix(","))
    except UnicodeDecodeError as error:
        raise RowError(f"byte {error.start} of the row is not UTF-8. Save the file as UTF-8.") from error
    except RecursionError as error:
        raise RowError("the row is nested too deeply. Mend or remove it.") from error
    except ValueError as error:
        detail = (
            f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise RowError(f"not valid JSON ({detail}). Mend or remove the row.") from error
