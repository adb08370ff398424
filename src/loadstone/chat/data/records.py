"""A row that is not parsed yet, and what any process needs to turn it into a conversation."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from loadstone.chat.data.identity import RowKeys, key_of, keys_of
from loadstone.chat.data.problems import Problem, cause_of, row_label
from loadstone.chat.errors import locate
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.messages.schema import Schema
from loadstone.errors import LoadstoneError
from loadstone.io.archives import Member
from loadstone.io.locations import Location
from loadstone.io.urls import scheme_of
from loadstone.rows.row_file import Decoder


class Record(NamedTuple):
    row: int
    file: int
    line: int
    id: int
    """Within its file. A dataset and a stream agree on it."""
    content: Any
    written: Conversation | None = None
    """Set by `RecordReader.parsed`, so that several steps share one parse."""


def versions_of(files: list[Location | Member]) -> list[object]:
    """The size and time of each."""
    stats = (file.archive.version if isinstance(file, Member) else file.stat() for file in files)
    return [stat and (stat.size, stat.changed_ns, stat.version) for stat in stats]


class Origin(NamedTuple):
    name: str
    decoder: Decoder
    schema: Schema


def _for_prompts(schema: Schema) -> Schema:
    return replace(schema, task="prompt", train=False)


@dataclass(frozen=True)
class RecordReader:
    """It holds no rows, so it is cheap to send to a worker."""

    origins: Mapping[int, Origin]
    """By the number of the file."""

    def row(self, record: Record) -> Any:
        """As the file has it."""
        return self.origins[record.file].decoder.parse(record.content)

    def parsed(self, record: Record) -> Record:
        """A bad row comes back as it is, and raises when it is used."""
        try:
            return record._replace(written=self.origins[record.file].schema.parse(self.row(record)))
        except LoadstoneError:
            return record

    def conversation(self, record: Record) -> Conversation:
        """With its media ready for the processor."""
        _, decoder, schema = self.origins[record.file]
        return schema.read(record.written or decoder.parse(record.content))

    def with_media_files(self, record: Record) -> tuple[Conversation, list[Location | Member]]:
        """The conversation as written, and the files that it names. None of them is read."""
        _, decoder, schema = self.origins[record.file]
        conversation = record.written or schema.parse(decoder.parse(record.content))
        found = (schema.root.files(name, modality) for name, modality in conversation.named_media())
        lists = (each if isinstance(each, list) else [each] for each in found)
        return conversation, [file for files in lists for file in files if file]

    def media_stamp(self, record: Record) -> int:
        """A hash of the versions of the row's files, or 0 if it names none. A URL's is never the same."""
        try:
            conversation, files = self.with_media_files(record)
            if not any(scheme_of(name) in ("http", "https") for name, _ in conversation.named_media()):
                return key_of(versions_of(files)) if files else 0
        except LoadstoneError as error:
            cause_of(error)  # raises what is no row's fault
        return key_of(os.urandom(8))

    def prompts(self) -> "RecordReader":
        return RecordReader({at: o._replace(schema=_for_prompts(o.schema)) for at, o in self.origins.items()})

    def keys(self, record: Record, *, by_pixels: bool) -> RowKeys:
        """A row that this task refuses may be a good prompt, and then lies where that does in a split."""
        _, decoder, schema = self.origins[record.file]
        for each in (schema, _for_prompts(schema)):
            try:
                return keys_of(
                    each.read(record.written or decoder.parse(record.content)), by_pixels=by_pixels
                )
            except LoadstoneError as error:
                cause_of(error)
        alone = key_of(self.identity(record))
        return RowKeys(alone, alone, ())

    def identity(self, record: Record) -> bytes:
        return self.origins[record.file].decoder.identify(record.content)

    def where(self, record: Record) -> str:
        name = self.origins[record.file].name
        return row_label(name if record.line else f"{name}, at byte {record.id}", record.line, record.row)

    @contextmanager
    def located(self, record: Record) -> Iterator[None]:
        """An error in the block is given the row's file and line."""
        try:
            yield
        except LoadstoneError as error:
            locate(error, self.where(record))
            raise

    def problem(self, record: Record, error: LoadstoneError) -> Problem:
        return Problem(self.origins[record.file].name, record.line, record.row, cause_of(error), str(error))

    def shareable(self, problem: Problem) -> Problem:
        """For a file that is passed on: without credentials, and with paths from the data's own folders."""
        return problem.shareable(self.folders)

    @cached_property
    def folders(self) -> tuple[str, ...]:
        """The local folder that holds all the data files, and any media root outside it."""
        names = [origin.name for origin in self.origins.values()]
        parents = {
            os.path.dirname(os.path.abspath(name)) for name in names if not scheme_of(name) and name[0] != "<"
        }
        roots = {
            os.path.abspath(path) for o in self.origins.values() if (path := o.schema.root.folder.local_path)
        }
        data = [os.path.commonpath(parents)] if parents else []
        others = [root for root in roots if not any(Path(root).is_relative_to(own) for own in data)]
        return tuple(sorted({*data, *others} - {os.sep}, key=len, reverse=True))
