"""How large the prepared data will be, from the plans of some rows."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from loadstone.chat.data.identity import key_of
from loadstone.chat.data.prepared.manifest import shard_sizes
from loadstone.chat.data.prepared.output_folder import media_sizes
from loadstone.chat.data.prepared.shard_job import ShardJob
from loadstone.chat.data.records import Record
from loadstone.chat.data.sources import RowSample
from loadstone.chat.examples import plans_of
from loadstone.chat.messages.conversation import media_of
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.plan import Plan
from loadstone.errors import FileError, LoadstoneError
from loadstone.limits import MIB
from loadstone.rows.tables import size_of

_FIRST_ROWS = 16
_ROW_BYTES = 200  # its entry in the index, its keys, and its share of Parquet's own
_WANTED_SHARDS = 128  # enough to keep many cores busy, and to lose little to a kill
_SHARD_BYTES = (16 * MIB, 256 * MIB)
_MAX_SHARD_ROWS = 4096


def _planned(job: ShardJob, records: Iterable[Record]) -> Iterator[tuple[Conversation, list[Plan]]]:
    for record in records:
        with suppress(LoadstoneError):
            conversation = job.reader.conversation(record)
            yield conversation, list(plans_of(conversation, job.processor).values())


def _pixel_bytes(plans: list[Plan]) -> int:
    tokens = sum((4 if plan.labels is None else 8) * plan.length for plan in plans)
    shapes = [medium._shape for medium in plans[0].media]
    return tokens + sum(
        3 * s.taken * number * width * height for s in shapes for number, (width, height) in s.tiles
    )


def choose_shard_rows(job: ShardJob, rows: RowSample) -> int:
    """From the data alone, so that the shards are the same on any number of workers."""
    sizes = [_pixel_bytes(plans) for _, plans in _planned(job, rows.records[:_FIRST_ROWS])]
    row_bytes = np.mean(sizes or [MIB])
    shard_bytes = np.clip(row_bytes * rows.total / _WANTED_SHARDS, *_SHARD_BYTES)
    return int(np.clip(shard_bytes // row_bytes, 1, _MAX_SHARD_ROWS))


def _source_bytes(source: Any) -> tuple[object, int]:
    if isinstance(source, str) and os.path.isfile(source):
        return source, os.path.getsize(source)
    return key_of(source) if isinstance(source, bytes) else id(source), size_of(source)


def expected_bytes(job: ShardJob, rows: RowSample) -> int:
    own, media = 0, dict[object, list[int]]()
    for conversation, plans in _planned(job, rows.records):
        own += _ROW_BYTES + (_pixel_bytes(plans) if job.store == "pixels" else 0)
        for turns in conversation.sides.values() if job.store == "source" else ():
            own += sum(size_of(turn.as_dict()) + 32 for turn in turns)
            own -= size_of([medium.source for medium in media_of(turns)])
        for medium in media_of(conversation.messages) if job.store == "source" else ():
            sources = medium.source
            for key, size in map(_source_bytes, sources if isinstance(sources, list) else [sources]):
                media.setdefault(key, []).append(size)
    # A medium is stored once, and one that so few rows repeat is one that many rows share.
    shared = sum(sizes[0] for sizes in media.values() if len(sizes) > 1)
    own += sum(sizes[0] for sizes in media.values() if len(sizes) == 1)
    return own * rows.total // len(rows.records) + shared


def check_room(job: ShardJob, expected: int) -> None:
    if (free := job.folder.free_bytes()) is None or expected <= free:
        return
    # What an earlier run has left is kept or written over.
    left = sum(shard_sizes(job.results).values()) + sum(media_sizes(job.folder).values())
    if (needed := expected - left) > free:
        raise FileError(
            f"{job.folder}: the prepared data needs about {needed / 1e6:,.0f} MB, and the disk has "
            f"{free / 1e6:,.0f} MB free. Choose another disk, lower max_pixels, or pass --store source "
            '(store="source").'
        )
