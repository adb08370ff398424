"""Random access to the chats of data files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from loadstone.arguments import check_choice
from loadstone.chat.data.identity import Keys, RowKeys, key_of, keys_of
from loadstone.chat.data.indexing import Sample, digest_of, position_of
from loadstone.chat.data.problems import Problem, cause_of
from loadstone.chat.data.sources import Data, DataFiles, Record, RowIndex
from loadstone.chat.data.views import Examples, one_or_both
from loadstone.chat.errors import locate
from loadstone.chat.examples import Example, as_item, plans_of, reference_of, resize_example
from loadstone.chat.messages.errors import RowError
from loadstone.chat.messages.rows import SAMPLE, Conversation, Task
from loadstone.chat.processor import Processor
from loadstone.errors import LoadstoneError, UsageError
from loadstone.io.atomic import StrPath
from loadstone.progress import progress
from loadstone.tensors.frameworks import Array


class _Survey:
    """The lengths and keys of the rows that have been looked at, so that no view plans a row twice."""

    def __init__(self, rows: int) -> None:
        self.lengths = np.zeros(rows, np.int32)
        """0 where it is not known."""
        self.positions = np.zeros(rows, np.int64)
        """Where a row lies in `keys`, counted from 1."""
        self.keys = Keys.of([])

    def add_keys(self, rows: Array, keys: Keys) -> None:
        self.positions[rows] = len(self.keys.likeness) + 1 + np.arange(len(rows))
        self.keys = Keys.joined([self.keys, keys])


class ChatDataset(Examples):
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
        plain_text: bool = False,
        media_root: StrPath | None = None,
        confine_media: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(skip_bad, bool):
            check_choice("skip_bad", skip_bad, ("decode",))
        files = DataFiles(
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
        self._reader, self._index = files.reader, RowIndex(files)
        self._survey = _Survey(len(self._index))
        self._good: Array | None = None
        """The rows that `skip_bad` has left, if it took any away."""
        self.problems: list[Problem] = []
        """The rows that `skip_bad` has left out, each with its cause."""
        if skip_bad:
            self._look_at(np.arange(len(self._index)), plan=True, decode=skip_bad == "decode", skip_bad=True)
        if self.problems:
            self._good = np.flatnonzero(self._survey.lengths)
            if not len(self._good):
                raise RowError(f"Every row is bad. The first is {self.problems[0]}")

    @property
    def skipped(self) -> int:
        """How many rows `skip_bad` has left out."""
        return len(self.problems)

    def __len__(self) -> int:
        return len(self._index if self._good is None else self._good)

    def _record(self, index: int) -> Record:
        row = position_of(index, len(self))
        return self._index[row if self._good is None else self._good[row]]

    @contextmanager
    def _located(self, record: Record) -> Iterator[None]:
        try:
            yield
        except LoadstoneError as error:
            locate(error, self._reader.where(record))
            raise

    @contextmanager
    def _conversation(self, index: int) -> Iterator[Conversation]:
        """An error in the block is given the row's file and line."""
        with self._located(record := self._record(index)):
            yield self._reader.conversation(record)

    def row(self, index: int) -> Any:
        with self._located(record := self._record(index)):
            return self._reader.row(record)

    def chat(self, index: int) -> Any:
        """Return the processor's arguments for row `index`: "messages", and any "tools" and options.

        A preference row gives a dict with those of each side. Raises a `LoadstoneError` for a bad row.
        """
        with self._conversation(index) as conversation:
            return one_or_both({side: conversation.arguments_of(side) for side in conversation.sides})

    def plan(self, index: int) -> Any:
        with self._conversation(index) as conversation:
            return one_or_both(plans_of(conversation, self.processor))

    def reference(self, index: int) -> Any:
        if self.task != "prompt":
            raise UsageError('No answer is held back. Open the dataset with task="prompt".')
        with self._conversation(index) as conversation:
            return reference_of(conversation, self.processor)

    def example(self, index: int) -> Example:
        with self._conversation(index) as conversation:
            return resize_example(conversation, plans_of(conversation, self.processor), self.processor)

    def __getitem__(self, index: int) -> Sample:
        if self.task == "preference":
            return super().__getitem__(index)
        with self._conversation(index) as conversation:
            sample = self.processor.build(plans_of(conversation, self.processor)[SAMPLE])
            return as_item({SAMPLE: sample}, conversation.kept)

    def _look_at(self, rows: Array, *, plan: bool, decode: bool = False, skip_bad: bool = False) -> None:
        """Add rows of the files to the survey. Without `plan`, a bad row is like no other."""
        lengths = np.zeros(len(rows), np.int32)

        def keys(at: int, record: Record) -> RowKeys:
            try:
                conversation = self._reader.conversation(record)
                if plan:
                    plans = plans_of(conversation, self.processor)
                    if decode:
                        resize_example(conversation, plans, self.processor)
                    lengths[at] = max(each.length for each in plans.values())
                return keys_of(conversation)
            except LoadstoneError as error:
                cause_of(error)  # raises what is no row's fault
                if skip_bad:
                    self.problems.append(self._reader.problem(record, error))
                elif plan:
                    locate(error, self._reader.where(record))
                    raise
                return RowKeys(key_of(self._reader.identity(record)), 0, ())
            finally:
                advance(1)

        with progress("Planning" if plan else "Comparing", len(rows)) as advance:
            found = Keys.of(keys(at, self._index[row]) for at, row in enumerate(rows))
        self._survey.lengths[rows] = lengths
        self._survey.add_keys(rows, found)

    def _surveyed(self, rows: Array, known: Array, *, plan: bool) -> Array:
        rows = rows if self._good is None else self._good[rows]
        if len(missing := rows[known[rows] == 0]):
            self._look_at(np.unique(missing), plan=plan)
        return rows

    def lengths_at(self, rows: Array) -> Array:
        lengths = self._survey.lengths
        return np.asarray(lengths[self._surveyed(rows, lengths, plan=True)], np.int64)

    def keys_at(self, rows: Array) -> Keys:
        positions = self._survey.positions
        rows = self._surveyed(rows, positions, plan=False)
        return self._survey.keys.at(positions[rows] - 1)

    @property
    def fingerprint(self) -> str:
        skipped = [[problem.row for problem in self.problems]] if self.problems else []
        return digest_of(self._index.digest, self.processor.fingerprint, self.train, *skipped)
