"""What datasets and streams share: the way from a record to a sample."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loadstone.chat.data.indexing import Sample
from loadstone.chat.data.records import Record, RecordReader
from loadstone.chat.data.transforms import chat_of
from loadstone.chat.data.views import BaseChatDataset, one_or_both
from loadstone.chat.examples import Example, as_item, plans_of, reference_of, resize_example
from loadstone.chat.messages.rows import SAMPLE, Conversation
from loadstone.chat.plan import Plan
from loadstone.errors import UsageError

Plans = dict[str, Plan]


class ParsedDataset(BaseChatDataset):
    """Rows that are parsed when they are asked for."""

    @abstractmethod
    def _record(self, index: int) -> tuple[RecordReader, Record]: ...

    @abstractmethod
    def _parsed(self, index: int, record: Record) -> tuple[Conversation, Plans | None]:
        """After any transform, and with its plans if they have been made."""

    @contextmanager
    def _conversation(self, index: int) -> Iterator[tuple[Conversation, Plans | None]]:
        """An error in the block is given the row's file and line."""
        reader, record = self._record(index)
        with reader.located(record):
            yield self._parsed(index, record)

    @contextmanager
    def conversation(self, index: int) -> Iterator[Conversation]:
        with self._conversation(index) as (conversation, _):
            yield conversation

    def row(self, index: int) -> Any:
        reader, record = self._record(index)
        with reader.located(record):
            return reader.row(record)

    def chat(self, index: int) -> Any:
        """Return the processor's arguments for row `index`: "messages", and any "tools" and options.

        A preference row gives a dict with those of each side. Raises a `LoadstoneError` for a bad row.
        """
        with self._conversation(index) as (conversation, _):
            return chat_of(conversation)

    def plan(self, index: int) -> Any:
        with self._conversation(index) as (conversation, plans):
            return one_or_both(plans or plans_of(conversation, self.processor))

    def reference(self, index: int) -> Any:
        if self.task != "prompt":
            raise UsageError(
                'No answer is held back. Open the dataset with task="prompt", or call prompts().'
            )
        with self._conversation(index) as (conversation, _):
            return reference_of(conversation, self.processor)

    def example(self, index: int) -> Example:
        with self._conversation(index) as (conversation, plans):
            return resize_example(
                conversation, plans or plans_of(conversation, self.processor), self.processor
            )

    def __getitem__(self, index: int) -> Sample:
        if self.task == "preference":
            return super().__getitem__(index)
        with self._conversation(index) as (conversation, plans):
            sample = self.processor.build((plans or plans_of(conversation, self.processor))[SAMPLE])
            return as_item({SAMPLE: sample}, conversation.kept)
