"""Rows that occur twice, and media that an evaluation set has too."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from loadstone.chat.data.sources import Record, RecordReader
from loadstone.chat.messages.conversation import Message, media_of
from loadstone.chat.plan import Plan
from loadstone.errors import LoadstoneError
from loadstone.io.locations import Location
from loadstone.io.urls import scheme_of
from loadstone.limits import MIB
from loadstone.media.sources import resolve_source
from loadstone.tensors.frameworks import Array

_BLOCK = 1 << 16
_SHARE_BITS = 4


@lru_cache(maxsize=4096)
def _file_digest(path: str, _stamp: object) -> int:
    digest, location = xxhash.xxh3_64(), Location.of(path)
    with location.open() as file, location.errors():
        while chunk := file.read(MIB):
            digest.update(chunk)
    return digest.intdigest()


def _digest(source: Any, by_content: bool) -> int:
    if isinstance(source, list | tuple):
        return xxhash.xxh3_64_intdigest(ascii([_digest(frame, by_content) for frame in source]).encode())
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if not by_content or scheme_of(name) in ("http", "https"):
            return xxhash.xxh3_64_intdigest(os.fsencode(name if scheme_of(name) else os.path.normpath(name)))
        if scheme_of(name) != "data":
            return _file_digest(name, Location.of(name).stamp())
    elif not (isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")):
        return xxhash.xxh3_64_intdigest(np.asarray(getattr(source, "frames", source)).tobytes())
    return xxhash.xxh3_64_intdigest(resolve_source(source).read())


def media_digests(turns: list[Message], *, by_content: bool) -> list[int]:
    """One for each medium. Without `by_content` no file is read, and its path stands for it."""
    return [_digest(medium.source, by_content) for medium in media_of(turns)]


def row_digest(plans: Iterable[Plan], media: list[int]) -> int:
    """Equal for rows that give the model the same input, however they are written."""
    digest = xxhash.xxh3_64(ascii(media).encode())
    for plan in plans:
        digest.update(plan.input_ids.tobytes())
        digest.update(b"" if plan.labels is None else plan.labels.tobytes())
        digest.update(ascii([medium.indices for medium in plan.media]).encode())
    return digest.intdigest() or 1


def _repeated_values(digests: Array) -> Array:
    """In order. One share of the digests is sorted at a time, since a copy of all would double the memory."""
    blocks = np.split(digests, range(_BLOCK, len(digests), _BLOCK))
    found = []
    for share in range(1 << _SHARE_BITS):
        ordered = np.concatenate([block[block >> (64 - _SHARE_BITS) == share] for block in blocks])
        ordered.sort()
        found.append(np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)]))
    return np.concatenate(found)


def repeated_rows(digests: Array) -> Iterator[tuple[int, int]]:
    """Each row that repeats an earlier one, with the first of its kind. A digest of 0 marks a bad row."""
    repeated = _repeated_values(digests)
    firsts = np.full(len(repeated), -1)
    for start in range(0, len(digests) if len(repeated) else 0, _BLOCK):
        part = digests[start : start + _BLOCK]
        kinds = repeated.searchsorted(part) % len(repeated)
        for at in np.flatnonzero(repeated[kinds] == part).tolist():
            if firsts[kinds[at]] < 0:
                firsts[kinds[at]] = start + at
            else:
                yield start + at, int(firsts[kinds[at]])


def media_of_rows(reader: RecordReader, batch: list[Record]) -> dict[int, str]:
    """The first row that has each medium. A row that cannot be read raises, since it could hide a leak."""
    found: dict[int, str] = {}
    for record in batch:
        try:
            for digest in media_digests(reader.conversation(record).messages, by_content=True):
                found.setdefault(digest, reader.where(record))
        except LoadstoneError as error:
            raise type(error)(
                f"The evaluation set cannot be compared: {reader.problem(record, error)}"
            ) from error
    return found
