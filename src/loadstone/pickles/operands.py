"""Opcodes that only push a literal, other than the few that the machine decodes inline."""

import codecs
import math
import struct
from collections.abc import Callable
from typing import Any

from loadstone.pickles.cursor import Cursor

Reader = Callable[[Cursor], Any]

_LONGEST_WORD = 1 << 16  # so that a search for the end of a name does not fetch a whole remote file


class EndOfData(Exception):
    pass


class CarriageReturn(Exception):
    pass


def exactly(cursor: Cursor, count: int) -> bytes:
    if count < 0:
        raise ValueError("a negative length")
    if cursor.position + count > cursor.blob.size:
        raise EndOfData
    return cursor.read(count)


def _raw_line(cursor: Cursor, longest: float = math.inf) -> bytes:
    start = cursor.fill(1)
    while (end := cursor.buffer.find(b"\n", start)) < 0:
        if cursor.buffer_start + len(cursor.buffer) >= cursor.blob.size:
            raise EndOfData
        if len(cursor.buffer) - start > longest:
            raise ValueError("a name or number has no end")
        start = cursor.fill(2 * (len(cursor.buffer) - start))
    cursor.position += end + 1 - start
    return cursor.buffer[start:end]


def line(cursor: Cursor, longest: float = _LONGEST_WORD) -> bytes:
    if (text := _raw_line(cursor, longest)).endswith(b"\r"):
        raise CarriageReturn
    return text


def fixed(layout: str) -> Reader:
    shape = struct.Struct(layout)
    return lambda cursor: shape.unpack(exactly(cursor, shape.size))[0]


def _counted(layout: str, convert: Callable[[bytes], Any] = bytes) -> Reader:
    read_count = fixed(layout)
    return lambda cursor: convert(exactly(cursor, read_count(cursor)))


def _bytearray(cursor: Cursor) -> bytearray:
    count = int.from_bytes(exactly(cursor, 8), "little")
    if cursor.position + count > cursor.blob.size:
        raise EndOfData
    return cursor.read_writable(count)


def _int_or_bool(text: bytes) -> int:
    return text == b"01" if text in (b"00", b"01") else int(text, 0)


def _signed(content: bytes) -> int:
    return int.from_bytes(content, "little", signed=True)


def _unquoted(text: bytes) -> bytes:
    if len(text) < 2 or text[0] != text[-1] or text[0] not in b"'\"":
        raise ValueError("a string without its quotes")
    content: Any = codecs.escape_decode(text[1:-1])[0]
    return bytes(content)


PLAIN: dict[int, Reader] = {
    ord("F"): lambda cursor: float(line(cursor)),
    # Python 2 left a carriage return in this one unescaped.
    ord("V"): lambda cursor: _raw_line(cursor).decode("raw-unicode-escape"),
    ord("B"): _counted("<I"),
    0x8E: _counted("<Q"),
    0x8D: _counted("<Q", lambda content: content.decode("utf-8", "surrogatepass")),
    0x96: _bytearray,
}
INTEGERS: dict[int, Reader] = {
    ord("I"): lambda cursor: _int_or_bool(line(cursor)),
    ord("L"): lambda cursor: int(line(cursor).removesuffix(b"L"), 0),
    0x8A: _counted("B", _signed),
    0x8B: _counted("<i", _signed),
}
PYTHON2_STRINGS: dict[int, Reader] = {
    ord("S"): lambda cursor: _unquoted(line(cursor, math.inf)),
    ord("T"): _counted("<i"),
    ord("U"): _counted("B"),
}
EXTENSION_CODES: dict[int, Reader] = {0x82: fixed("B"), 0x83: fixed("<H"), 0x84: fixed("<i")}
