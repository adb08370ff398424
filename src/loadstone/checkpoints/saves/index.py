"""`NAME.pieces.json`: which file holds each piece of an object's tensors."""

from typing import Any

import msgspec

from loadstone.io.stored_formats import Count


class StoredPiece(msgspec.Struct, array_like=True, frozen=True):
    file: str
    key: str
    offsets: tuple[Count, ...]
    hash: str = ""
    """Of its dtype, shape and bytes. It tells a later save that the piece is stored already."""


class StoredTensor(msgspec.Struct):
    shape: tuple[Count, ...]
    pieces: list[StoredPiece]


Index = dict[str, StoredTensor]


def index_file(name: str) -> str:
    return f"{name}.pieces.json"


def parse_index(stored: Any) -> Index:
    return msgspec.convert(stored, Index)
