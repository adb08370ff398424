"""Cut JSON text into rows before any is used, so that one bad row spoils no other."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec

from loadstone.errors import FormatError
from loadstone.limits import past_limit
from loadstone.rows.row_file import RowError, Span

Layout = Literal["lines", "arrays", "values"]
"""A row on each line, rows as the items of arrays, or indented rows one after another."""

_BETWEEN_ROWS = re.compile(r"(?:[ \t\r\n,]+|\xef\xbb\xbf)*")
# A string that the text cuts short matches up to the text's end, and so is never taken for structure.
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)|[\[\]{},]', re.DOTALL)
_TURN_KEYS = ({"role", "content"}, {"from", "value"})
_scan = json.JSONDecoder(strict=False).raw_decode
_decode = msgspec.json.Decoder().decode


def is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and any(keys <= value.keys() for keys in _TURN_KEYS)


def layout_of(start: str) -> Layout:
    """A list of turns is one row, and any other list holds rows."""
    start = start.lstrip("\ufeff \t\r\n")
    if start.startswith("["):
        first = None
        with suppress(ValueError, RecursionError):
            first, _ = _scan(start[1:].lstrip())
        if not is_turn(first):
            return "arrays"
    is_indented = re.match(r"[\[{][ \t]*[\r\n]", start)
    return "values" if is_indented or (start.startswith("[") and _is_open(start)) else "lines"


def _is_open(start: str) -> bool:
    line, *others = start.split("\n", 1)
    return bool(others) and not line.rstrip(" \t\r,").endswith("]")


def _too_long(name: object, line: int, limit: int) -> Exception:
    return past_limit(f"{name}:{line}", "the row has too many bytes", "max_row_bytes", limit)


def whole_lines(chunks: Iterator[bytes], name: object, max_row_bytes: int) -> Iterator[list[bytes]]:
    """Runs of lines, with their ends."""
    pending: list[bytes] = []
    for chunk in chunks:
        if b"\n" in chunk or b"\r" in chunk:
            lines = b"".join([*pending, chunk]).splitlines(keepends=True)
            # The last line may go on in the next chunk, if only by the LF of a CRLF.
            pending = [] if lines[-1].endswith(b"\n") else [lines.pop()]
            yield lines
            continue
        pending.append(chunk)
        if sum(map(len, pending)) > max_row_bytes + len(b"\r\n"):
            raise past_limit(name, "a row has too many bytes", "max_row_bytes", max_row_bytes)
    yield b"".join(pending).splitlines(keepends=True)


def split_lines(
    chunks: Iterator[bytes], name: object, max_row_bytes: int, start: int = 0, stop: float = float("inf")
) -> Iterator[Span]:
    """The lines that start before `stop`, of chunks that begin at the offset `start`."""
    at, number, step = start, 0, 0 if start else 1
    for lines in whole_lines(chunks, name, max_row_bytes) if start < stop else ():
        for line in lines:
            number += step
            # Files joined with `cat` keep a byte order mark at each seam.
            row = line.removeprefix(codecs.BOM_UTF8).lstrip()
            if content := row.rstrip():
                if len(content) > max_row_bytes:
                    raise _too_long(name, number, max_row_bytes)
                yield Span(number, at, content, at + len(line) - len(row))
            if (at := at + len(line)) >= stop:
                return


def _end_of_value(text: str, start: int) -> int | None:
    """None if it may go on past the text."""
    try:
        end = _scan(text, start)[1]
        if text[start] in "{[":
            return end
    except (ValueError, RecursionError):
        pass
    # A damaged row ends where its brackets close, and anything else at the next comma.
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 0 and token[0] in "}]":
            return token.end()
        if depth < 0 or (depth == 0 and token[0] == ","):
            return max(token.start(), start + 1)
    return None


def _split_values(chunks: Iterator[bytes], unwrap: bool, name: object, max_row_bytes: int) -> Iterator[Span]:
    # As Latin-1 the text has a character for each byte, and JSON's structure is the same.
    data, text = b"", ""
    at = base = counted = 0
    line, in_array, has_more = 1, False, True

    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        end = None
        if at + (len(codecs.BOM_UTF8) if has_more else 0) < len(text):
            if unwrap and text[at] == ("]" if in_array else "["):
                in_array, at = not in_array, at + 1
                continue
            end = _end_of_value(text, at)
        if end is not None or not has_more or at < len(text):
            line += data.count(b"\n", counted, at) or data.count(b"\r", counted, at)
            counted = at
        if (end or len(text)) - at > max_row_bytes:
            raise _too_long(name, line, max_row_bytes)
        if end is not None:
            yield Span(line, base + at, data[at:end], base + at)
            at = end
        elif has_more:
            # At least double what is left, so that scanning a long row again stays linear.
            pieces, wanted = [data[counted:]], len(data) - counted
            for chunk in chunks:
                pieces.append(chunk)
                if (wanted := wanted - len(chunk)) < 0:
                    break
            has_more, data = wanted < 0 or len(pieces) > 1, b"".join(pieces)
            text, base, at, counted = data.decode("latin-1"), base + counted, at - counted, 0
        elif in_array or at < len(text):
            raise FormatError(
                f"{name}:{line}: the JSON that is open here never ends. The file is cut off, or a "
                "quote or bracket is missing. Fix it or copy it again."
            )
        else:
            return


def split_rows(chunks: Iterator[bytes], layout: Layout, name: object, max_row_bytes: int) -> Iterator[Span]:
    """The rows of UTF-8 text."""
    if layout == "lines":
        return split_lines(chunks, name, max_row_bytes)
    return _split_values(chunks, layout == "arrays", name, max_row_bytes)


def parse_json(content: bytes) -> Any:
    try:
        with suppress(msgspec.DecodeError):
            return _decode(content)
        # Python writes NaN and lone surrogates, which only its own parser reads.
        return json.loads(content.decode().removesuffix(","))
    except UnicodeDecodeError as error:
        raise RowError(f"byte {error.start} of the row is not UTF-8. Save the file as UTF-8.") from error
    except RecursionError as error:
        raise RowError("the row is nested too deeply. Fix or remove it.") from error
    except ValueError as error:
        detail = (
            f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise RowError(f"not valid JSON ({detail}). Fix or remove the row.") from error


def parse_row(content: bytes) -> Any:
    row = parse_json(content)
    return {"messages": row} if isinstance(row, list) else row
