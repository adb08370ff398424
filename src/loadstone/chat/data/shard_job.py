"""What a worker does with one batch of rows: write its shard, unless an earlier run already has."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain

from loadstone.chat.data.indexing import digest_of
from loadstone.chat.data.manifest import SHARDS, UNFINISHED, shard_name
from loadstone.chat.data.places import Place
from loadstone.chat.data.problems import Problem, cause_of
from loadstone.chat.data.shards import StoredRow, write_shard
from loadstone.chat.data.source import Record, Source
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError

NumberedBatch = tuple[int, list[Record]]


@dataclass
class Receipt:
    """What became of a batch. It is written after the shard, and so proves that the shard is whole."""

    stamp: str
    bytes: int = 0
    lengths: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    reused: bool = False


class _Stop(Exception):
    """Carries a bad row's problem through the shard's writer, which then leaves no file."""


def stamp_of(source: Source, batch: list[Record]) -> str:
    """Changes when a row of the batch does, or the size or time of a file that it names."""
    digest = hashlib.sha256()
    for record in batch:
        try:
            media: object = [place.stamp() for place in source.media_files(record)]
        except LoadstoneError as error:
            media = cause_of(error)
        digest.update(record.content)
        digest.update(digest_of(record.row, source.files[record.file].renames, media).encode())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class ShardJob:
    source: Source
    processor: Processor
    folder: Place
    train: bool
    skip_bad: bool

    def __call__(self, numbered: NumberedBatch) -> Receipt:
        number, batch = numbered
        shard = self.folder / SHARDS / shard_name(number)
        proof = self.folder / UNFINISHED / f"{number:06}.json"
        receipt = Receipt(stamp_of(self.source, batch))
        if earlier := self._earlier(proof, shard, receipt.stamp):
            return earlier
        proof.remove()
        try:
            self._write(shard, batch, receipt)
        except _Stop:
            return receipt
        proof.write(json.dumps(asdict(receipt)).encode())
        return receipt

    def _earlier(self, proof: Place, shard: Place, stamp: str) -> Receipt | None:
        if not proof.is_file():
            return None
        try:
            receipt = Receipt(**json.loads(proof.read()) | {"reused": True})
            receipt.problems = [Problem(**problem) for problem in receipt.problems]  # type: ignore[arg-type]
        except (ValueError, TypeError):
            return None
        size, _ = shard.stamp() or (0, 0)
        is_current = receipt.stamp == stamp and receipt.bytes == size
        return receipt if is_current and (self.skip_bad or not receipt.problems) else None

    def _rows(self, batch: list[Record], receipt: Receipt) -> Iterator[StoredRow]:
        for record in batch:
            try:
                plan = self.processor.plan(**self.source.chat(record), train=self.train)
                stored = StoredRow.of(record.row, self.processor.resize(plan))
            except LoadstoneError as error:
                receipt.problems.append(self.source.problem(record, error))
                if not self.skip_bad:
                    raise _Stop from None
                continue
            receipt.lengths.append(plan.length)
            receipt.checksums.append(stored.crc32)
            yield stored

    def _write(self, shard: Place, batch: list[Record], receipt: Receipt) -> None:
        rows = self._rows(batch, receipt)
        first = next(rows, None)
        if first is None:
            shard.remove()
            return
        with shard.create() as file:
            write_shard(file, chain([first], rows), self.processor.fingerprint)
            receipt.bytes = file.tell()
