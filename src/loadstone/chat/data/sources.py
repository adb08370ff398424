"""The files of a chat dataset, as a stream of unparsed rows that any process can turn into conversations."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, replace
from functools import cached_property
from importlib import metadata
from itertools import chain, islice
from itertools import count as count_from
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np

from loadstone.chat.data.dataset_info import DatasetInfos
from loadstone.chat.data.indexing import check_processor, digest_of
from loadstone.chat.data.records import Origin, Record, RecordReader
from loadstone.chat.data.schema import Survey
from loadstone.chat.data.table_hash import table_decoder
from loadstone.chat.data.view_rows import ViewRows
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.errors import RowError
from loadstone.chat.messages.media_root import MediaRoot
from loadstone.chat.messages.row_formats.columns import STANDARD_NAME, Columns
from loadstone.chat.messages.rows import Task
from loadstone.chat.messages.schema import Decisions, Schema
from loadstone.chat.modalities import kind_named
from loadstone.chat.processor import Processor
from loadstone.errors import FormatError, LoadstoneError, MismatchError, MissingFileError, UsageError
from loadstone.io.archives import Member
from loadstone.io.atomic import StrPath
from loadstone.io.locations import Location
from loadstone.io.store import Store
from loadstone.io.threads import each
from loadstone.limits import MIB
from loadstone.rows.formats import open_file
from loadstone.rows.json_files import is_turn
from loadstone.rows.memory import IterableRows, holds_pixels, is_iterable_dataset, open_rows
from loadstone.rows.paths import find_files
from loadstone.rows.row_file import Hints, RowFile, StoredRows
from loadstone.rows.tables import TABLE_DECODER, class_names, size_of

T = TypeVar("T")
Data = Any
"""A path, URI, folder or pattern, a list of dicts, a `datasets.Dataset`, or a list of any of those."""

_BATCH_BYTES = 32 * MIB
_WORTH_CACHING = 16 * MIB
_READ_TWICE = 1024 * MIB
_FIRST_ROWS, _FIRST_BYTES = 500, 2 * MIB
_SAMPLED = 64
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


def _hints(schema: Schema) -> Hints:
    standard = STANDARD_NAME | {
        own: STANDARD_NAME.get(name, name) for own, name in schema.columns.names.items()
    }
    nested = {"file_name", *(own for own, name in standard.items() if name not in _TEXT_COLUMNS)}
    return Hints(
        frozenset({*standard, *nested, *schema.columns.dismissed, *schema.keep}),
        frozenset(nested),
        kind_named,
    )


def _described(columns: Columns) -> object:
    """Its sets are sorted, since their order differs between processes."""
    return [sorted(value) if isinstance(value, frozenset) else value for value in astuple(columns)]


def _is_name(data: Data) -> bool:
    return isinstance(data, str | os.PathLike | Location)


def _items(data: Data) -> list[Data]:
    if not isinstance(data, list | tuple):
        return [data]
    if not data:
        raise UsageError("No data file or row was given. Give at least one.")
    is_rows = any(isinstance(item, Mapping) or _is_chat(item) for item in data[:100])
    return [data] if is_rows else list(data)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and is_turn(item[0])


def _media_folder(given: StrPath, storage_options: Mapping[str, Any] | None) -> Location:
    folder = Location.of(given, storage_options)
    is_archive = Member.at(folder / "") is not None
    if not (is_archive or folder.name.startswith(("http://", "https://")) or folder.is_folder()):
        raise MissingFileError(f"{folder}: the media root is not a folder, a zip or a tar. Check the path.")
    return folder


class RowSample(NamedTuple):
    records: list[Record]
    total: int
    """The rows of the source, or a guess."""


class DataFiles:
    """Making one lists the files, and opens none."""

    def __init__(
        self, data: Data, processor: Processor, *, is_streamed: bool = False, **options: Unpack[ReadOptions]
    ) -> None:
        check_processor(processor)
        processor.load_tokenizer()
        limits, storage, given = processor.limits, options["storage_options"], options["columns"]
        root = None if options["media_root"] is None else _media_folder(options["media_root"], storage)
        shared = Schema.of(
            processor,
            task=options["task"],
            train=options["train"],
            columns=given,
            keep=options["keep"],
            plain_text=options["plain_text"],
        )
        plain_text = shared.plain_text
        made: list[tuple[Columns, Location, Schema]] = []

        def schema_at(columns: Columns, folder: Location) -> Schema:
            if not made or made[-1][:2] != (columns, folder):
                media = MediaRoot(root or folder, options["confine_media"], limits, folder.local_path is None)
                made.append((columns, folder, replace(shared, columns=columns.changed(given), root=media)))
            return made[-1][2]

        self.sources: list[Location | RowFile] = []
        self._schemas: list[Schema] = []
        infos, stores = DatasetInfos(), dict[Store, Store]()
        for item in _items(data):
            if _is_name(item):
                locations = find_files(item, storage, limits)
                for store in (location.store for location in locations):
                    store.connect_as(stores.setdefault(store, store))
                self.sources += locations
                self._schemas += (schema_at(*infos.find(location)) for location in locations)
                continue
            if isinstance(item, BaseChatDataset):
                self.sources.append(ViewRows(item, shared))
                self._schemas.append(schema_at(Columns(), Location.of("")))
                continue
            is_sharded = is_streamed and is_iterable_dataset(item)
            files = IterableRows.shards_of(item) if is_sharded else [open_rows(item)]
            self.sources += files
            self._schemas += [schema_at(Columns(), Location.of(""))] * len(files)
        if not self.sources:
            raise MissingFileError(f"{data}: it names no data file. Check it.")
        self.task, self.train = shared.task, shared.train
        choices = ascii((list((given or {}).items()), plain_text)) if given or plain_text else ""
        self.choices = choices + ("" if self.task == "sft" else self.task)
        """The caller's options that change the samples, for hashes. It is empty for the defaults."""
        self.has_latency = any(source.has_latency for source in self.sources)
        self.processor, self._is_streamed = processor, is_streamed
        self._read: int | None = None
        self._ahead: tuple[list[Record], Iterator[Record]] | None = None
        self.count: int | None = None
        """The number of rows, once they have all been read."""
        self.decisions: Decisions | None = None
        self.refusal: LoadstoneError | None = None
        """What a lenient survey has not raised."""

    def __str__(self) -> str:
        others = len(self.sources) - 1
        return self.sources[0].name + (f" and {others} more" if others else "")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ahead": None}

    def no_rows(self) -> FormatError:
        return FormatError(f"{self}: there are no rows. Check that this is the right file.")

    def open(self, number: int, *, whole: bool = False) -> RowFile:
        source, schema = self.sources[number], self._schemas[number]
        if isinstance(source, Location):
            limits = self.processor.limits
            source = open_file(source, limits, _hints(schema), is_streamed=self._is_streamed, whole=whole)
        return source

    def origin(self, number: int, file: RowFile) -> Origin:
        schema, is_table = self._schemas[number], file.decoder is TABLE_DECODER
        if names := class_names(file.features()):
            schema = replace(schema, columns=schema.columns.with_classes(names))
        return Origin(
            file.name, table_decoder(file.column_names or [], schema) if is_table else file.decoder, schema
        )

    @cached_property
    def files(self) -> list[RowFile]:
        return each(self.open, range(len(self.sources)), at_once=16 if self.has_latency else 1)

    @cached_property
    def reader(self) -> RecordReader:
        return RecordReader({number: self.origin(number, file) for number, file in enumerate(self.files)})

    @cached_property
    def holds_pixels(self) -> bool:
        return any(isinstance(source, RowFile) and holds_pixels(source) for source in self.sources)

    @property
    def _size(self) -> int:
        return sum(file.content.size for file in self.files if isinstance(file, StoredRows))

    @property
    def version(self) -> str | None:
        """Stands for the rows and for how they are read, where they are worth caching and have a version."""
        stored = [file.location for file in self.files if isinstance(file, StoredRows)]
        if len(stored) < len(self.files) or not (self.has_latency or self._size > _WORTH_CACHING):
            return None
        if not all(keys := [location.cache_key for location in stored]):
            return None
        schemas = {id(schema): schema for schema in self._schemas}.values()
        reading = [
            (_described(each.columns), each.keep, each.root.folder.name, each.root.confine)
            for each in schemas
        ]
        processor = self.processor
        made_by = processor.fingerprint, processor.unhashed_settings, processor.limits
        return digest_of(metadata.version("loadstone"), keys, reading, self.choices, self.train, *made_by)

    def surveyed(self, records: Iterable[Record], *, is_lenient: bool = False) -> Iterator[Record]:
        """Pass on all the records, and raise at their end if the rows are not fit to be read."""
        count = 0
        for count, record in enumerate(self.deciding(records, self.reader, is_lenient), start=1):  # noqa: B007
            yield record
        if not count:
            raise self.no_rows()
        self.count = count

    def deciding(
        self, records: Iterable[Record], reader: RecordReader, is_lenient: bool = False
    ) -> Iterator[Record]:
        """Pass on the records, and decide the schema at their end.

        If it `is_lenient`, the rows that hold unread content are left to be bad rows.
        """
        survey = Survey(self.processor)
        for record in records:
            show(survey, reader, record)
            yield record
        self.decide(survey, is_lenient)

    def decide(self, survey: Survey, is_lenient: bool = False) -> None:
        survey.check_format()
        try:
            survey.check()
        except RowError as error:
            if not is_lenient:
                raise
            self.refusal = error
        self.adopt(survey.decisions)

    def adopt(self, decisions: Decisions) -> None:
        decided = {id(schema): schema for schema in self._schemas}
        decided = {key: replace(schema, decisions=decisions) for key, schema in decided.items()}
        self._schemas, self.decisions = [decided[id(schema)] for schema in self._schemas], decisions
        if "reader" in vars(self):
            origins = self.reader.origins.items()
            self.reader = RecordReader(
                {at: each._replace(schema=self._with_columns(at, each.schema)) for at, each in origins}
            )

    def _with_columns(self, number: int, opened: Schema) -> Schema:
        """The file's schema, with what opening the file has told of its columns."""
        schema = self._schemas[number]
        return schema if opened.columns is schema.columns else replace(schema, columns=opened.columns)

    def _records(self) -> Iterator[Record]:
        rows = count_from()
        for number, file in enumerate(self.files):
            for span in file.spans():
                yield Record(next(rows), number, span.line, span.id, span.content)

    def records(self) -> Iterator[Record]:
        (first, rest), self._ahead = self._ahead or ([], self._records()), None
        count = 0
        for count, record in enumerate(chain(first, rest), start=1):  # noqa: B007
            yield record
        self._read = count

    def survey(self, *, is_lenient: bool = False) -> None:
        """Fail before any long work. A source that is costly to read twice shows only its start."""
        if not (self.has_latency or self._size > _READ_TWICE):
            deque(self.surveyed(self._records(), is_lenient=is_lenient), maxlen=0)
            return
        rest = self._records()
        first = list(self.surveyed(first_rows(rest, lambda record: record.content), is_lenient=is_lenient))
        self._ahead, self.count = (first, rest), None

    def sample(self) -> RowSample:
        """After `survey`: rows from all over the source, since it is often sorted, or else its first."""
        if self.count is None:
            first = self._ahead[0] if self._ahead else list(islice(self._records(), _SAMPLED))
            row_bytes = max(sum(size_of(record.content) for record in first) // len(first), 1)
            return RowSample(first[:_SAMPLED], max(self._size // row_bytes, len(first)))
        drawn = np.random.RandomState(0).randint(self.count, size=_SAMPLED).tolist()
        wanted = set(drawn if self.count > _SAMPLED else range(self.count))
        return RowSample(
            [each for each in islice(self._records(), max(wanted) + 1) if each.row in wanted], self.count
        )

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

    def check_all_done(self, done: int) -> None:
        """Refuse a result that does not cover the rows."""
        if self._read is not None and self.count not in (None, self._read):
            raise MismatchError(
                f"{self}: the data has changed while it was read, from {self.count:,} rows to "
                f"{self._read:,}. Run this again."
            )
        if done != self._read:
            total = self.count or self._read
            raise MismatchError(
                f"{self}: the engine gave results for {done:,}{f' of {total:,}' if total else ''} rows. "
                "Run this again."
            )


def show(survey: Survey, reader: RecordReader, record: Record, *, parse: bool = False) -> None:
    """`parse` is for the few rows that stand for many."""
    origin = reader.origins[record.file]
    try:
        if survey.wants(origin.name, reader.row(record) if parse else record.content):
            survey.add(origin.schema, reader.row(record), origin.name, reader.where(record))
    except FormatError:
        return


def first_rows(rows: Iterator[T], content_of: Callable[[T], Any]) -> Iterator[T]:
    """Enough to tell what the columns hold."""
    size = 0
    for row in islice(rows, _FIRST_ROWS):
        yield row
        if (size := size + size_of(content_of(row))) > _FIRST_BYTES:
            return
