"""Rows that occur twice, and what an evaluation set has too."""

from collections.abc import Iterator

import numpy as np

from loadstone.chat.data.identity import RowKeys, keys_of
from loadstone.chat.data.records import Record, RecordReader
from loadstone.errors import LoadstoneError
from loadstone.tensors.frameworks import Array

_BLOCK = 1 << 16
_SHARE_BITS = 4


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


def links(keys: RowKeys) -> tuple[int, ...]:
    """What a row must not share with the evaluation set: a medium, or without one, its prompt."""
    return keys.media or (keys.prompt,)


def links_of_rows(reader: RecordReader, by_pixels: bool, batch: list[Record]) -> dict[int, str]:
    """The first row that has each link. A row that cannot be read raises, since it could hide a leak."""
    found: dict[int, str] = {}
    for record in batch:
        try:
            for link in links(keys_of(reader.conversation(record), by_pixels=by_pixels)):
                found.setdefault(link, reader.where(record))
        except LoadstoneError as error:
            raise type(error)(
                f"The evaluation set cannot be compared: {reader.problem(record, error)}"
            ) from error
    return found
