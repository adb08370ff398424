"""Numbers that tell which rows are the same, and which share a medium, with nothing decoded."""

import os
from array import array
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from loadstone.chat.messages.rows import Conversation
from loadstone.io.urls import scheme_of
from loadstone.tensors.frameworks import Array

_SAMPLED = 16 << 10  # bytes, of each end of a file


class RowKeys(NamedTuple):
    likeness: int
    """Equal for equal rows. Rows whose large media differ only in the middle have it in common too."""
    proof: int
    """Rows that have both numbers in common are equal."""
    media: tuple[int, ...]
    """Equal for equal media, whatever their names."""


class Keys(NamedTuple):
    """The `RowKeys` of many rows. Row i has the next `counts[i]` of `media`."""

    likeness: Array
    proof: Array
    counts: Array
    media: Array

    @staticmethod
    def of(rows: Iterable[RowKeys]) -> "Keys":
        columns = [array("Q") for _ in range(4)]
        for row in rows:
            for column, values in zip(
                columns, ([row.likeness], [row.proof], [len(row.media)], row.media), strict=True
            ):
                column.extend(values)
        likeness, proof, counts, media = (np.array(column, np.uint64) for column in columns)
        return Keys(likeness, proof, counts.astype(np.int64), media)

    @staticmethod
    def joined(parts: Iterable["Keys"]) -> "Keys":
        return Keys(*map(np.concatenate, zip(Keys.of([]), *parts, strict=True)))

    def at(self, rows: Array) -> "Keys":
        counts = self.counts[rows]
        shifts = (np.cumsum(self.counts) - self.counts)[rows] - (np.cumsum(counts) - counts)
        media = self.media[np.repeat(shifts, counts) + np.arange(counts.sum())]
        return Keys(self.likeness[rows], self.proof[rows], counts, media)


def key_of(value: object) -> int:
    """For bytes, and for plain values whose `repr` is the same everywhere."""
    return xxh3_64_intdigest(value if isinstance(value, bytes) else ascii(value).encode())


def _sampled(size: int, head: bytes, tail: bytes) -> int:
    return xxh3_64_intdigest(head + tail, seed=size)


@lru_cache(maxsize=4096)
def _file_keys(path: str, size: int, _changed: int) -> tuple[int, int]:
    with open(path, "rb", buffering=0) as file:
        head = file.read(_SAMPLED)
        file.seek(max(size - _SAMPLED, 0))
        likeness = _sampled(size, head, file.read(_SAMPLED))
    return likeness, likeness if size <= 2 * _SAMPLED else key_of(os.path.realpath(path))


def _medium_keys(source: Any) -> tuple[int, int]:
    """A medium's likeness and proof. Only the ends of a file are read."""
    source = getattr(source, "filename", None) or source
    if isinstance(source, str) and not scheme_of(source):
        try:
            status = os.stat(source)
            if os.path.isfile(source):
                return _file_keys(source, status.st_size, status.st_mtime_ns)
        except (OSError, ValueError):
            pass  # the row is a bad one, and is known by the name
    if hasattr(source, "getvalue"):
        source = source.getvalue()
    elif not isinstance(source, str | bytes):
        source = np.asarray(getattr(source, "frames", source)).tobytes()
    if isinstance(source, str):
        return key_of(source), key_of(source)
    likeness = _sampled(len(source), source[:_SAMPLED], source[-_SAMPLED:])
    return likeness, likeness if len(source) <= 2 * _SAMPLED else key_of(source)


def keys_of(conversation: Conversation) -> RowKeys:
    """What the model sees decides, and neither the row's format nor its ignored and kept columns."""
    said: list[Any] = [conversation.tools, sorted(conversation.options.items()), conversation.reference]
    media = []
    for side, turns in conversation.sides.items():
        for turn in turns:
            said += (side, turn.role, int(turn.learn), turn.tool_calls or None, turn.reasoning or None)
            for part in turn.parts:
                if isinstance(part, str):
                    said.append(part)
                    continue
                source = part.source
                own = [_medium_keys(each) for each in (source if isinstance(source, list) else [source])]
                options = sorted({"type": part.kind, **part.options}.items())
                said.append(([likeness for likeness, _ in own], options))
                media += own
    likeness = key_of(said)
    return RowKeys(
        likeness, key_of([proof for _, proof in media]), tuple(dict.fromkeys(key for key, _ in media))
    )


def first_with_the_same(keys: Array) -> Array:
    """For each key, the position of the first that equals it."""
    order = np.argsort(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(keys)])
    first = np.empty(len(keys), np.int64)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(keys)))
    return first


def groups_of(keys: Keys) -> Array:
    """For each row, the first of those that a chain of shared media or equal rows joins it to."""
    rows = np.arange(len(keys.likeness))
    owners = np.repeat(rows, keys.counts)
    textual = np.flatnonzero(keys.counts == 0)  # equal rows with media share those
    one = np.concatenate([owners, textual])
    other = one[first_with_the_same(np.concatenate([keys.media, keys.likeness[textual]]))]
    group = rows.copy()
    while (apart := group[one] != group[other]).any():
        one, other = one[apart], other[apart]
        ends = group[one], group[other]
        np.minimum.at(group, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(roots := group[group], group):
            group = roots
    return group
