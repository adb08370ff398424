"""Random access to the chats of data files."""

import copy
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np

from loadstone.arguments import check_choice
from loadstone.chat.data.identity import Keys, RowKeys, keys_of
from loadstone.chat.data.index import Column, Lengths, RowIndex, SourceCache
from loadstone.chat.data.indexing import digest_of, position_of
from loadstone.chat.data.parsed import ParsedDataset, Plans
from loadstone.chat.data.problems import Problem
from loadstone.chat.data.records import Record, RecordReader
from loadstone.chat.data.sources import Data, DataFiles
from loadstone.chat.data.transforms import Transform, Transformable, TransformFunction
from loadstone.chat.errors import RowError
from loadstone.chat.examples import plans_of, resize_example
from loadstone.chat.messages.rows import Conversation, Task
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.io.threads import each
from loadstone.progress import progress
from loadstone.rows.tables import size_of
from loadstone.tensors.frameworks import Array

_HAS_MEDIA = 4096  # bytes of a row. The index keeps smaller ones on this machine
_STAMPED_AT_ONCE = 4096


class ChatDataset(Transformable, ParsedDataset):
    """Rows of chats, each processed when it is asked for.

    Args:
        data: A JSON, CSV, Parquet, Arrow or WebDataset file, a folder or pattern of those, a URI, a list of
            dicts, a `datasets.Dataset`, or a list of any of them.
        processor: What turns a row into a sample.
        task: With "sft", an item is a sample. With "preference", it is {"chosen": sample, "rejected":
            sample}, or for a KTO row one of the two and its "label". With "prompt", the last answer is held
            back, and is `reference(i)`.
        train: Without it, rows are prompts and get no labels.
        columns: The data's own names and the standard ones, as in {"ask": "prompt"}. None ignores one.
        keep: Columns that are added to each sample.
        skip_bad: True plans every row now, leaves out the bad ones, and lists them in `problems`. "decode"
            also decodes their media, which finds damage past the header.
        transform: Changes each conversation before it is processed. It gets what `chat(i)` would give and a
            NumPy `Generator`, whose draws follow from the seed, the epoch and the row, and returns the same.
        plain_text: Rows of "text", or of "prompt" and "completion" as strings, take no chat template.
        media_root: Where media paths start. By default the data file's folder.
        confine_media: A row that names anything outside that folder is an error.
        storage_options: The settings and credentials for a URI.

    Raises:
        LoadstoneError: At once for a file that cannot be read, and for a bad row when it is asked for.
    """

    def __init__(
        self,
        data: Data,
        processor: Processor,
        *,
        task: Task = "sft",
        train: bool = True,
        columns: Mapping[str, str | None] | None = None,
        keep: Iterable[str] = (),
        skip_bad: bool | Literal["decode"] = False,
        transform: TransformFunction | None = None,
        plain_text: bool = False,
        media_root: StrPath | None = None,
        confine_media: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(skip_bad, bool):
            check_choice("skip_bad", skip_bad, ("decode",))
        self._transform = None if transform is None else Transform(transform)
        self._files = files = DataFiles(
            data,
            processor,
            task=task,
            train=train,
            columns=columns,
            keep=keep,
            plain_text=plain_text,
            media_root=media_root,
            confine_media=confine_media,
            storage_options=storage_options,
        )
        self.processor, self.task, self.train = processor, files.task, files.train
        self.skips_bad, self._decodes = bool(skip_bad), skip_bad == "decode"
        self._columns: dict[object, Column[Any]] = {}
        self._cache = SourceCache(files.version)
        with self._cache.turn("index"):
            self._build_index()
        self._good: Array | None = None
        """The rows that `skip_bad` has left, if it took any away."""
        self.problems: list[Problem] = []
        """The rows that `skip_bad` has left out, each with its cause."""
        if skip_bad:
            self._planned(np.arange(len(self._index)), skip_bad=True)
        if self.problems:
            self._good = np.setdiff1d(np.arange(len(self._index)), [problem.row for problem in self.problems])
            if not len(self._good):
                raise RowError(f"Every row is bad. The first is {self.problems[0]}")

    def _build_index(self) -> None:
        """Rows that hold their media and are remote are planned on the way, so that they are fetched once."""
        files = self._files
        lengths: dict[int, int] = {}
        keys: dict[int, RowKeys] = {}

        def look_at(record: Record) -> None:
            if files.files[record.file].has_latency and size_of(record.content) > _HAS_MEDIA:
                with suppress(LoadstoneError):
                    written, _ = files.reader.with_media_files(record)
                    if written.media and not any(written.named_media()):
                        keys[record.row] = keys_of(written)
                        lengths[record.row] = 0 if self._transform else self._length(written)

        self._index = RowIndex(files, self._cache, look_at)
        self._reader = files.reader
        for name, known, kind in ((self._lengths_name, lengths, Lengths), ("keys", keys, Keys)):
            if known and name:
                self._columns[name] = column = Column[Any](kind, len(self._index))
                column.add(known, [0] * len(known), kind.of(known.values()))  # type: ignore[arg-type]
                column.save(self._cache, name)

    @property
    def holds_pixels(self) -> bool:  # type: ignore[override]
        return self._files.holds_pixels

    @property
    def skipped(self) -> int:
        """How many rows `skip_bad` has left out."""
        return len(self.problems)

    def __len__(self) -> int:
        return len(self._index if self._good is None else self._good)

    def _record(self, index: int) -> tuple[RecordReader, Record]:
        row = position_of(index, len(self))
        return self._reader, self._index[row if self._good is None else self._good[row]]

    def _transformed(self, record: Record) -> Conversation:
        conversation = self._reader.conversation(record)
        return self._transform(conversation, (record.file, record.id)) if self._transform else conversation

    def _parsed(self, index: int, record: Record) -> tuple[Conversation, Plans | None]:
        return self._transformed(record), None

    def prompts(self) -> "ChatDataset":
        """Return the same rows as task="prompt" gives them, to generate from and to score.

        Raises `UsageError` on prepared rows, whose task is fixed.
        """
        if self.task == "prompt":
            return self
        other = copy.copy(self)
        other.task, other.train, other._reader = "prompt", False, self._reader.prompts()
        other._columns, other._lengths, other._cache = {}, None, SourceCache(None)
        return other

    @property
    def _lengths_name(self) -> str | None:
        """What the cache has them under. It cannot know what a transform does."""
        return None if self._transform else "decoded lengths" if self._decodes else "lengths"

    def _length(self, conversation: Conversation) -> int:
        plans = plans_of(conversation, self.processor)
        if self._decodes:
            resize_example(conversation, plans, self.processor)
        return max(plan.length for plan in plans.values())

    def _stamps(self, rows: list[int]) -> list[int]:
        def stamp(row: int) -> int:
            return self._reader.media_stamp(self._index[row])

        return each(stamp, rows, at_once=16 if self._files.has_latency else 1)

    def _filled(
        self,
        column: Column[Any],
        name: str | None,
        rows: Array,
        doing: str,
        value_of: Callable[[Record], Any],
    ) -> None:
        """Give `column` the values that it lacks of `rows`. A row whose value is None stays unknown."""
        if not len(column.missing(rows)):
            return
        cache = self._cache if name else SourceCache(None)
        with cache.turn(str(name)):
            column.load(cache, str(name), self._stamps)
            missing = column.missing(rows).tolist()
            found, stamps = array("q"), array("Q")

            def values() -> Iterator[Any]:
                for record in self._index.records(missing):
                    stamp = 0
                    if cache.key:
                        record = self._reader.parsed(record)
                        stamp = self._reader.media_stamp(record)
                    if (value := value_of(record)) is not None:
                        found.append(record.row)
                        stamps.append(stamp)
                        yield value
                    advance(1)

            with progress(doing, len(missing)) as advance:
                new = column.kind.of(values())
            column.add(found, stamps, new)
            if found:
                column.save(cache, str(name))

    def _planned(self, rows: Array, *, skip_bad: bool = False) -> Column[Lengths]:
        def length(record: Record) -> int | None:
            with self._reader.located(record):
                try:
                    return self._length(self._transformed(record))
                except LoadstoneError as error:
                    if not skip_bad:
                        raise
                    self.problems.append(self._reader.problem(record, error))
                    return None

        name = self._lengths_name or self.draws
        if name not in self._columns:
            for earlier in [key for key in self._columns if isinstance(key, tuple)]:
                del self._columns[earlier]  # the lengths of another epoch
            self._columns[name] = Column(Lengths, len(self._index))
        column = self._columns[name]
        self._filled(column, self._lengths_name, rows, "Planning", length)
        return column

    def _in_files(self, rows: Array) -> Array:
        return rows if self._good is None else self._good[rows]

    def lengths_at(self, rows: Array) -> Array:
        rows = self._in_files(rows)
        return np.asarray(self._planned(rows).at(rows).values, np.int64)

    def _keys_of(self, record: Record, by_pixels: bool) -> RowKeys:
        keys = self._reader.keys(record, by_pixels=by_pixels)
        if not self._files.files[record.file].is_repeatable and keys != self._reader.keys(
            self._index[record.row], by_pixels=by_pixels
        ):
            raise UsageError(
                f"{self._reader.where(record)}: it is another row each time it is read, and so has no side "
                "in a split. Leave the random change out of with_transform, and give it as transform=."
            )
        return keys

    def keys_at(self, rows: Array, *, by_pixels: bool) -> Keys:
        rows, name = self._in_files(rows), "pixel keys" if by_pixels else "keys"
        if name not in self._columns:
            self._columns[name] = Column(Keys, len(self._index))
        self._filled(
            self._columns[name], name, rows, "Comparing", partial(self._keys_of, by_pixels=by_pixels)
        )
        keys: Keys = self._columns[name].at(rows)
        return keys

    @property
    def fingerprint(self) -> str:
        skipped = [[problem.row for problem in self.problems]] if self.problems else []
        held_back = ["prompts"] if self.task != self._files.task else []
        return digest_of(self._index.digest, self.processor.fingerprint, self.train, *skipped, *held_back)
