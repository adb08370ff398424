"""What a worker does with one batch of rows: write its shard, unless an earlier run already has."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain

import msgspec

from loadstone.chat.data.identity import keys_of, text_key
from loadstone.chat.data.prepared import source_store
from loadstone.chat.data.prepared.manifest import RULES, SHARDS, UNFINISHED, Store, shard_name
from loadstone.chat.data.prepared.shards import StoredRow, write_shard
from loadstone.chat.data.prepared.stored_rows import as_json, joined, notes_on
from loadstone.chat.data.problems import Problem, cause_of
from loadstone.chat.data.records import Record, RecordReader, versions_of
from loadstone.chat.errors import RowError
from loadstone.chat.examples import plans_of, resize_example
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.processor import Processor
from loadstone.errors import LimitError, LoadstoneError, MissingFileError
from loadstone.io.locations import Location
from loadstone.io.versions import Stat

NumberedBatch = tuple[int, list[Record]]


@dataclass
class Receipt:
    """What became of a batch. It is written after the shard, and so shows that the shard is whole."""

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


def receipt_name(number: int) -> str:
    return f"{number:06}.json"


class _Stop(Exception):
    """Ends a shard's writer at a bad row, so that it leaves no file."""


class _Stamp:
    """Changes with the rules, a row of the batch, how it is read, or the size or time of a file it names."""

    def __init__(self, reader: RecordReader) -> None:
        self._reader, self._digest = reader, hashlib.sha256(b"%d" % RULES)

    def add(self, record: Record) -> Conversation | None:
        """Gives the row as it is written, if it can be parsed."""
        written = None
        try:
            written, files = self._reader.with_media_files(record)
            kept = as_json(written.kept) if written.kept else ""
            read: object = text_key(written), kept, versions_of(files)
        except LoadstoneError as error:
            read = cause_of(error)
        self._digest.update(self._reader.identity(record) + ascii((record.row, read)).encode())
        return written

    def __str__(self) -> str:
        return self._digest.hexdigest()[:32]


def stamp_of(reader: RecordReader, batch: list[Record]) -> str:
    stamp = _Stamp(reader)
    for record in batch:
        stamp.add(record)
    return str(stamp)


@dataclass(frozen=True)
class ShardJob:
    reader: RecordReader
    processor: Processor
    folder: Location
    skip_bad: bool
    store: Store
    by_pixels: bool
    is_replacing: bool = False
    """Whether the folder holds a result, which must stay whole until this one is."""

    @property
    def results(self) -> Location:
        return self.folder / UNFINISHED if self.is_replacing else self.folder

    def __call__(self, numbered: NumberedBatch) -> Receipt:
        number, batch = numbered
        shard, stored = (
            self.results / SHARDS / shard_name(number),
            self.folder / UNFINISHED / receipt_name(number),
        )
        receipt, earlier = Receipt("", first_row=batch[0].row), self._read(stored, shard)
        if earlier and earlier.stamp == stamp_of(self.reader, batch) and self._still_holds(earlier, batch):
            return replace(earlier, reused=True, first_row=receipt.first_row)
        stored.remove()
        try:
            self._write(shard, batch, receipt)
        except _Stop:
            return receipt
        stored.write(json.dumps(vars(receipt), default=asdict).encode())
        return replace(receipt, reused=bool(earlier and earlier.checksums == receipt.checksums))

    def _read(self, stored: Location, shard: Location) -> Receipt | None:
        """The receipt of an earlier run, if all that it lists is there."""
        try:
            receipt = msgspec.convert(json.loads(stored.read()), Receipt)
        except (MissingFileError, ValueError, msgspec.ValidationError):
            return None
        is_there = receipt.bytes == (shard.stat() or Stat(0)).size
        return receipt if is_there and not source_store.first_missing(self.folder, receipt.media) else None

    def _still_holds(self, receipt: Receipt, batch: list[Record]) -> bool:
        """A reject may be good by now, as with a higher limit."""
        rejected = {problem.row for problem in receipt.problems}
        outcomes = (self._process(record, None, Receipt("")) for record in batch if record.row in rejected)
        return all(self.skip_bad and isinstance(outcome, Problem) for outcome in outcomes)

    def _process(self, record: Record, written: Conversation | None, receipt: Receipt) -> StoredRow | Problem:
        """A good row is entered in the receipt. `written` spares parsing it again."""
        try:
            schema = self.reader.origins[record.file].schema
            conversation = schema.read(written or self.reader.row(record))
            plans = plans_of(conversation, self.processor)
            # Also where only the source is stored, so that damage is found now and not in training.
            example = resize_example(conversation, plans, self.processor)
            resized, media = joined(example), list[str]()
            keys = keys_of(conversation, by_pixels=self.by_pixels)
        except LoadstoneError as error:
            return self.reader.problem(record, error)
        try:
            if self.store == "source":
                filled = replace(conversation, reference=example.reference)
                store = partial(
                    source_store.store_medium, self.folder, self.processor.limits, verify=self.is_replacing
                )
                resized, media = source_store.store_row(filled, plans, store)
            notes = notes_on(plans) if self.store == "pixels" else b""
            stored = StoredRow.of(record.row, resized, notes, keys)
        except (RowError, LimitError) as error:  # a full disk is no fault of the row
            return self.reader.problem(record, error)
        receipt.lengths.append(max(plan.length for plan in plans.values()))
        receipt.checksums.append(stored.sizes.crc)
        receipt.media += media
        return stored

    def _rows(self, batch: list[Record], receipt: Receipt) -> Iterator[StoredRow]:
        stamp = _Stamp(self.reader)
        for record in batch:
            if isinstance(outcome := self._process(record, stamp.add(record), receipt), StoredRow):
                yield outcome
                continue
            receipt.problems.append(outcome)
            if not self.skip_bad:
                raise _Stop
        receipt.stamp = str(stamp)

    def _write(self, shard: Location, batch: list[Record], receipt: Receipt) -> None:
        rows = self._rows(batch, receipt)
        first = next(rows, None)
        if first is None:
            shard.remove()
            return
        with shard.create() as file:
            receipt.bytes, receipt.index = write_shard(file, chain([first], rows), self.processor.fingerprint)
        receipt.media = sorted(set(receipt.media))
