"""The files of a chat dataset, as a stream of unparsed rows that any process can turn into conversations."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from loadstone.arguments import flag
from loadstone.chat.data.dataset_info import DatasetInfos
from loadstone.chat.data.indexing import check_processor, position_of
from loadstone.chat.data.problems import Problem, cause_of, row_label
from loadstone.chat.data.table_hash import table_decoder
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.row_formats.columns import STANDARD_NAME, Columns
from loadstone.chat.messages.row_formats.unknown_rows import mapping_advice
from loadstone.chat.messages.rows import (
    Conversation,
    RowReader,
    Task,
    checked_keep,
    has_labels,
)
from loadstone.chat.modalities import kind_named
from loadstone.chat.processor import Processor
from loadstone.errors import FormatError, LoadstoneError, MismatchError, MissingFileError, UsageError
from loadstone.io.archives import Member
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.limits import MIB
from loadstone.rows.formats import open_file
from loadstone.rows.memory import open_rows
from loadstone.rows.paths import find_files
from loadstone.rows.row_file import Decoder, Hints, RowFile, Spool, Spools
from loadstone.rows.tables import TABLE_DECODER, size_of

Data = Any
"""A path, URI, folder or pattern, a list of dicts, a `datasets.Dataset`, or a list of any of those."""

_BATCH_BYTES = 32 * MIB
_OUTLINES_IN_MEMORY = 32 * MIB
_TEXT_COLUMNS = ("prompt", "input", "response", "reasoning", "system")


class ReadOptions(TypedDict):
    """How rows are read. `ChatDataset` describes each."""

    task: Task
    train: bool
    columns: Mapping[str, str | None] | None
    keep: Iterable[str]
    plain_text: bool
    media_root: StrPath | None
    confine_media: bool
    storage_options: Mapping[str, Any] | None


class Record(NamedTuple):
    row: int
    file: int
    line: int
    content: Any


class _Origin(NamedTuple):
    name: str
    decoder: Decoder
    reader: RowReader


@dataclass(frozen=True)
class RecordReader:
    """It holds no rows, so it is cheap to send to a worker."""

    origins: list[_Origin]
    choices: str
    """The caller's options that change the samples, for digests. It is empty for the defaults."""

    def conversation(self, record: Record) -> Conversation:
        """With its media ready for the processor."""
        _, decoder, reader = self.origins[record.file]
        return reader.read(decoder.parse(record.content))

    def row(self, record: Record) -> Any:
        """As the file has it."""
        return self.origins[record.file].decoder.parse(record.content)

    def with_media_files(self, record: Record) -> tuple[Conversation, list[Location | Member]]:
        """The conversation as written, and the files that it names. None of them is read."""
        _, decoder, reader = self.origins[record.file]
        conversation = reader.parse(decoder.parse(record.content))
        named = conversation.named_media()
        found = (reader.root.files(name, modality) for name, modality in named)
        lists = (each if isinstance(each, list) else [each] for each in found)
        return conversation, [file for files in lists for file in files if file]

    def identity(self, record: Record) -> bytes:
        return self.origins[record.file].decoder.identify(record.content)

    def columns(self, record: Record) -> Columns:
        return self.origins[record.file].reader.columns

    def where(self, record: Record) -> str:
        return row_label(self.origins[record.file].name, record.line, record.row)

    def problem(self, record: Record, error: LoadstoneError) -> Problem:
        return Problem(self.origins[record.file].name, record.line, record.row, cause_of(error), str(error))


def _hints(reader: RowReader) -> Hints:
    standard = STANDARD_NAME | {own: STANDARD_NAME[name] for own, name in reader.columns.names.items()}
    nested = {"file_name", *(own for own, name in standard.items() if name not in _TEXT_COLUMNS)}
    return Hints(
        frozenset({*standard, *nested, *reader.columns.dismissed, *reader.keep}),
        frozenset(nested),
        kind_named,
    )


def _check_columns(file: RowFile, reader: RowReader) -> None:
    """Where all rows have the same columns, say once that they hold no chat."""
    if file.column_names is None or reader.could_read(file.column_names):
        return
    row = dict.fromkeys(file.column_names, "")
    with suppress(LoadstoneError), closing(file.spans()) as spans:  # type: ignore[type-var]
        row = next((file.decoder.parse(span.content) for span in spans), row)
    raise FormatError(
        f"{file.name}: no column holds a chat (it has {', '.join(file.column_names):.400}). "
        f"{mapping_advice(row)}"
    )


def _is_name(data: Data) -> bool:
    return isinstance(data, str | os.PathLike | Location)


def _items(data: Data) -> list[Data]:
    if not isinstance(data, list | tuple):
        return [data]
    if not data:
        raise UsageError("No data file or row was given. Give at least one.")
    return [data] if any(isinstance(item, Mapping) for item in data[:100]) else list(data)


def _media_folder(given: StrPath, storage_options: Mapping[str, Any] | None) -> Location:
    folder = Location.of(given, storage_options)
    is_archive = Member.at(folder / "") is not None
    if not (is_archive or folder.name.startswith(("http://", "https://")) or folder.is_folder()):
        raise MissingFileError(f"{folder}: the media root is not a folder, a zip or a tar. Check the path.")
    return folder


class DataFiles:
    def __init__(self, data: Data, processor: Processor, **options: Unpack[ReadOptions]) -> None:
        check_processor(processor)
        limits, storage, given = processor.limits, options["storage_options"], options["columns"]
        root = None if options["media_root"] is None else _media_folder(options["media_root"], storage)
        plain_text = flag("plain_text", options["plain_text"])
        shared = RowReader(
            keep=checked_keep(options["keep"]),
            task=options["task"],
            train=has_labels(options["task"], options["train"]),
            plain_text=plain_text,
            template=processor.chat_template,
            template_variables=processor.options["template_variables"],
        )

        def reader_at(columns: Columns, folder: Location) -> RowReader:
            media = MediaRoot(root or folder, options["confine_media"], limits)
            return replace(shared, columns=columns.changed(given), root=media)

        self.files: list[RowFile] = []
        origins, infos = [], DatasetInfos()
        for item in _items(data):
            for location in find_files(item, storage) if _is_name(item) else [None]:
                reader = (
                    reader_at(*infos.find(location)) if location else reader_at(Columns(), Location.of(""))
                )
                file = open_file(location, limits, _hints(reader)) if location else open_rows(item)
                _check_columns(file, reader)
                self.files.append(file)
                is_table = file.decoder is TABLE_DECODER
                decoder = table_decoder(file.column_names or [], reader) if is_table else file.decoder
                origins.append(_Origin(file.name, decoder, reader))
        if not self.files:
            raise MissingFileError(f"{data}: it names no data file. Check it.")
        choices = ascii((list((given or {}).items()), plain_text)) if given or plain_text else ""
        self.task, self.train = shared.task, shared.train
        self.reader = RecordReader(origins, choices + ("" if self.task == "sft" else self.task))

    def __str__(self) -> str:
        others = len(self.files) - 1
        return self.files[0].name + (f" and {others} more" if others else "")

    def no_rows(self) -> FormatError:
        return FormatError(f"{self}: there are no rows. Check that this is the right file.")

    def records(self) -> Iterator[Record]:
        row = 0
        for number, file in enumerate(self.files):
            for span in file.spans():
                yield Record(row, number, span.line, span.content)
                row += 1
        if not row:
            raise self.no_rows()

    def count(self) -> int:
        """The number of rows. A file that cannot be cut into rows fails here, before any long work."""
        if total := sum(file.count() for file in self.files):
            return total
        raise self.no_rows()

    def batches(self, rows: int) -> Iterator[list[Record]]:
        """Runs of at most `rows` records, shorter where embedded media make them large."""
        batch: list[Record] = []
        size = 0
        for record in self.records():
            batch.append(record)
            size += size_of(record.content)
            if len(batch) == rows or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def out_of_order(self, wanted: int, got: int) -> MismatchError:
        return MismatchError(
            f"{self}: the engine left out or repeated rows: after {wanted:,}, it went on at row {got:,}. "
            "Run this again."
        )

    def check_all_done(self, counted: int, done: int) -> None:
        """Refuse a result that does not cover the rows that were counted at the start."""
        if done == counted:
            return
        if (now := sum(file.count() for file in self.files)) != counted:
            raise MismatchError(
                f"{self}: the data has changed while it was read, from {counted:,} rows to {now:,}. "
                "Run this again."
            )
        raise MismatchError(
            f"{self}: the engine gave results for {done:,} of {counted:,} rows. Run this again."
        )


class RowIndex:
    """Any row by its number, in 32 bytes for each. Making it reads every row once."""

    def __init__(self, data: DataFiles) -> None:
        self._files, self._spools = data.files, Spools(Spool(), Spool(_OUTLINES_IN_MEMORY))
        entries, digest = array("q"), hashlib.sha256()
        try:
            for number, file in enumerate(data.files):
                for span, address in file.index(self._spools):
                    entries.extend((number, span.line, *address))
                    digest.update(data.reader.origins[number].decoder.identify(span.content))
        finally:
            for spool in self._spools:
                spool.finish()
        if not entries:
            raise data.no_rows()
        digest.update(data.reader.choices.encode())
        self._entries, self.digest = np.frombuffer(entries, np.int64).reshape(-1, 4), digest.hexdigest()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Record:
        row = position_of(index, len(self))
        number, line, offset, size = self._entries[row].tolist()
        return Record(row, number, line, self._files[number].load(line, (offset, size), self._spools))
