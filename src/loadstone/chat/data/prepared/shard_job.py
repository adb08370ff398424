"""What a worker does with one batch of rows: write its shard, unless an earlier run already has."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from xxhash import xxh3_64_intdigest

from loadstone.chat.data.identity import key_of, keys_of
from loadstone.chat.data.prepared import source_store
from loadstone.chat.data.prepared.manifest import SHARDS, UNFINISHED, Recipe, Store, shard_name
from loadstone.chat.data.prepared.shards import StoredRow, write_shard
from loadstone.chat.data.prepared.stored_rows import as_json, joined, notes_on
from loadstone.chat.data.problems import Problem, cause_of
from loadstone.chat.data.sources import Record, RecordReader
from loadstone.chat.examples import plans_of, resize_example
from loadstone.chat.messages.errors import RowError
from loadstone.chat.messages.rows import Task
from loadstone.chat.processor import Processor
from loadstone.errors import LimitError, LoadstoneError
from loadstone.io.locations import Location

NumberedBatch = tuple[int, list[Record]]
_STORED = ("stamp", "bytes", "lengths", "checksums", "index", "media")


@dataclass
class Receipt:
    """What became of a batch. It is written after the shard, and so proves that the shard is whole."""

    stamp: str
    bytes: int = 0
    lengths: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    index: int = 0
    media: list[str] = field(default_factory=list)
    """The names of the stored media that its rows use."""
    problems: list[Problem] = field(default_factory=list)
    reused: bool = False
    first_row: int = 0

    def as_json(self) -> dict[str, Any]:
        stored = {name: getattr(self, name) for name in _STORED}
        return stored | {"problems": [problem.as_json() for problem in self.problems]}


def receipt_name(number: int) -> str:
    return f"{number:06}.json"


class _Stop(Exception):
    """Ends a shard's writer at a bad row, so that it leaves no file."""


def stamp_of(reader: RecordReader, batch: list[Record]) -> str:
    """Changes when a row of the batch does, or the size or time of a file that it names."""
    digest = hashlib.sha256()
    for record in batch:
        try:
            conversation, files = reader.with_media_files(record)
            media: object = [file.stamp() for file in files]
            digest.update(as_json(conversation.kept).encode() if conversation.kept else b"")
        except LoadstoneError as error:
            media = cause_of(error)
        digest.update(reader.identity(record) + reader.choices.encode())
        # A manifest's `source` hashes this very text, so it stays as it is when a class is renamed.
        names = reader.columns(record)
        renames = f"Renames(columns={names.names!a}, turn_keys={names.turn_keys!a}, roles={names.roles!a})"
        text = f"({record.row}, {renames}, {media!a})"
        digest.update(hashlib.sha256(text.encode()).hexdigest()[:32].encode())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class ShardJob:
    reader: RecordReader
    processor: Processor
    folder: Location
    train: bool
    skip_bad: bool
    task: Task
    store: Store

    def recipe(self, shard_rows: int) -> Recipe:
        return Recipe.of(self.processor, self.train, shard_rows, self.task, self.store)

    def __call__(self, numbered: NumberedBatch) -> Receipt:
        number, batch = numbered
        shard = self.folder / SHARDS / shard_name(number)
        proof = self.folder / UNFINISHED / receipt_name(number)
        receipt = Receipt(stamp_of(self.reader, batch), first_row=batch[0].row)
        if earlier := self._earlier(proof, shard, batch, receipt.stamp):
            return earlier
        proof.remove()
        try:
            self._write(shard, batch, receipt)
        except _Stop:
            return receipt
        proof.write(json.dumps(receipt.as_json()).encode())
        return receipt

    def _earlier(self, proof: Location, shard: Location, batch: list[Record], stamp: str) -> Receipt | None:
        if not proof.is_file():
            return None
        try:
            stored = {"index": 0, "media": []} | json.loads(proof.read())  # the first release wrote neither
            rejected = {problem["row"] for problem in stored["problems"]}
            receipt = Receipt(**{name: stored[name] for name in _STORED}, reused=True, first_row=batch[0].row)
        except (ValueError, TypeError, KeyError):
            return None
        size, _ = shard.stamp() or (0, 0)
        if (receipt.stamp, receipt.bytes) != (stamp, size) or source_store.first_missing(
            self.folder, receipt.media
        ):
            return None
        # A reject may be good by now, as after a failed download or with a higher limit.
        for record in (record for record in batch if record.row in rejected):
            outcome = self._process(record, Receipt(stamp))
            if not (isinstance(outcome, Problem) and self.skip_bad):
                return None
            receipt.problems.append(outcome)
        return receipt

    def _process(self, record: Record, receipt: Receipt) -> StoredRow | Problem:
        """A good row is entered in the receipt."""
        try:
            conversation = self.reader.conversation(record)
            plans = plans_of(conversation, self.processor)
            # Also where only the source is stored, so that damage is found now and not in training.
            example = resize_example(conversation, plans, self.processor)
            resized, media = joined(example), list[str]()
        except LoadstoneError as error:
            return self.reader.problem(record, error)
        try:
            if self.store == "source":
                filled = replace(conversation, reference=example.reference)
                resized, media = source_store.store_row(filled, plans, self.folder, self.processor.limits)
            notes = notes_on(plans) if self.store == "pixels" else b""
            # The pixels are the proof, since paths would make a shard depend on where its media lay.
            pixels = [xxh3_64_intdigest(each.data) for side in example.sides.values() for each in side.pixels]
            keys = keys_of(conversation)._replace(proof=key_of(pixels))
            stored = StoredRow.of(record.row, resized, notes, keys)
        except (RowError, LimitError) as error:  # a full disk is no fault of the row
            return self.reader.problem(record, error)
        receipt.lengths.append(max(plan.length for plan in plans.values()))
        receipt.checksums.append(stored.sizes.crc)
        receipt.media += media
        return stored

    def _rows(self, batch: list[Record], receipt: Receipt) -> Iterator[StoredRow]:
        for record in batch:
            if isinstance(outcome := self._process(record, receipt), StoredRow):
                yield outcome
                continue
            receipt.problems.append(outcome)
            if not self.skip_bad:
                raise _Stop

    def _write(self, shard: Location, batch: list[Record], receipt: Receipt) -> None:
        rows = self._rows(batch, receipt)
        first = next(rows, None)
        if first is None:
            shard.remove()
            return
        with shard.create() as file:
            version = self.recipe(len(batch)).version
            receipt.bytes, receipt.index = write_shard(
                file, chain([first], rows), self.processor.fingerprint, version
            )
        receipt.media = sorted(set(receipt.media))
