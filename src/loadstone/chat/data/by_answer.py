"""The view `dataset.by_answer()`: a sample for each answer, with the turns that came before it."""

import copy
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from loadstone.chat.data.identity import Keys, key_of, text_key
from loadstone.chat.data.indexing import digest_of, position_of
from loadstone.chat.data.problems import cause_of
from loadstone.chat.examples import Example, plans_of, resize_example
from loadstone.chat.messages.conversation import Message
from loadstone.chat.messages.objects import ALL, texts_in, with_objects
from loadstone.chat.messages.rows import SAMPLE, Conversation
from loadstone.errors import LoadstoneError, UsageError, warn
from loadstone.progress import progress
from loadstone.tensors.frameworks import Array


class AnswerSamples:
    """The samples of `AnswerView`, which adds what every dataset offers. `dataset` is any of those."""

    def __init__(self, dataset: Any) -> None:
        if dataset.task != "sft" or not dataset.train:
            raise UsageError(
                'by_answer needs answers to learn. Open the data with task="sft" and train=True.'
            )
        self.processor, self.task, self.train = dataset.processor, dataset.task, dataset.train
        counts = array("q")
        with progress("Finding answers", len(dataset)) as advance:
            for row in range(len(dataset)):
                with dataset.conversation(row) as conversation:
                    counts.append(len(_answers_in(conversation.messages)))
                advance(1)
        self._dataset, self._starts = dataset, np.cumsum([0, *counts])
        self._answers = np.arange(self._starts[-1])
        """Each sample's answer, counted through all rows."""
        self._planned: tuple[object, Array] | None = None
        self.skipped = 0
        """How many answers `skip_bad` has left out."""
        if dataset.skips_bad:
            self._skip_bad()

    def _skip_bad(self) -> None:
        """A row that fits can have an answer that does not, once the template writes its reasoning."""
        lengths, first = np.zeros(len(self), np.int64), ""
        with progress("Planning", len(self)) as advance:
            for index in range(len(self)):
                try:
                    lengths[index] = self.plan(index).length
                except LoadstoneError as error:
                    cause = cause_of(error)
                    first = first or f"{cause}: {error}"
                advance(1)
        self._answers = np.flatnonzero(lengths)
        self._planned, self.skipped = (self.draws, lengths[self._answers]), len(lengths) - len(self)
        if first and not len(self):
            raise UsageError(f"Every answer is bad. The first is {first}")
        if first:
            warn(f"skip_bad leaves out {self.skipped:,} of {len(lengths):,} answers. The first is {first}")

    def __len__(self) -> int:
        return len(self._answers)

    @cached_property
    def fingerprint(self) -> str:
        left_out = [np.setdiff1d(np.arange(self._starts[-1]), self._answers).tolist()] if self.skipped else []
        return digest_of("by answer", self._dataset.fingerprint, len(self), *left_out)

    def _rows_of(self, indices: Any) -> Any:
        return self._starts.searchsorted(self._answers[indices], side="right") - 1

    def origin(self, index: int) -> tuple[Any, int]:
        """Return the dataset that sample `index` comes from, and the number of its row there."""
        return self._dataset, int(self._rows_of(position_of(index, len(self))))

    @contextmanager
    def conversation(self, index: int) -> Iterator[Conversation]:
        _, row = self.origin(index)
        with self._dataset.conversation(row) as whole:
            answers, expected = _answers_in(whole.messages), self._starts[row + 1] - self._starts[row]
            if len(answers) != expected:
                raise UsageError(
                    f"it had {expected} answers to learn when by_answer was called, and now has "
                    f"{len(answers)}. Use a transform that keeps their number."
                )
            yield _ending_at(whole, answers[self._answers[position_of(index, len(self))] - self._starts[row]])

    def row(self, index: int) -> Any:
        return self._dataset.row(self.origin(index)[1])

    def chat(self, index: int) -> Any:
        """As `ChatDataset.chat`. The earlier answers have a weight of 0."""
        with self.conversation(index) as conversation:
            return conversation.arguments_of(SAMPLE)

    def plan(self, index: int) -> Any:
        with self.conversation(index) as conversation:
            return plans_of(conversation, self.processor)[SAMPLE]

    def example(self, index: int) -> Example:
        with self.conversation(index) as conversation:
            return resize_example(conversation, plans_of(conversation, self.processor), self.processor)

    def reference(self, index: int) -> Any:
        raise UsageError("No answer is held back. Call prompts() on the dataset of whole rows.")

    def prompts(self) -> NoReturn:
        raise UsageError(
            "A view by answer gives no prompts. Split the rows first, and call prompts() on those."
        )

    def lengths_at(self, rows: Array) -> Array:
        if self._planned is None or self._planned[0] != self.draws:
            self._planned = self.draws, np.zeros(len(self), np.int64)
        lengths = self._planned[1]
        missing = np.unique(rows[lengths[rows] == 0]).tolist()
        with progress("Planning", len(missing)) as advance:
            for index in missing:
                lengths[index] = self.plan(index).length
                advance(1)
        return np.asarray(lengths[rows])

    def keys_at(self, rows: Array, *, by_pixels: bool) -> Keys:
        """Each answer keeps the prompt and the media of its row, so that a split leaves a row on one side."""
        keys: Keys = self._dataset.keys_at(self._rows_of(rows), by_pixels=by_pixels)
        own = array("Q")
        for index, end, count in zip(rows.tolist(), np.cumsum(keys.counts), keys.counts, strict=True):
            with self.conversation(index) as conversation:
                media = keys.media[end - count : end].tolist() if conversation.media else []
                own.append(key_of((text_key(conversation), media)))
        return keys._replace(rows=np.array(own, np.uint64))

    @property
    def holds_pixels(self) -> bool:
        return bool(self._dataset.holds_pixels)

    @property
    def draws(self) -> object:
        return self._dataset.draws

    def in_epoch(self, epoch: int, *, seed: int = 0) -> Self:
        if not self.draws:
            return self
        view = copy.copy(self)
        view._dataset = self._dataset.in_epoch(epoch, seed=seed)
        return view

    def set_epoch(self, epoch: int, *, seed: int | None = None) -> None:
        self._dataset.set_epoch(epoch, seed=seed)


def _answers_in(messages: list[Message]) -> list[int]:
    """A row with none to learn counts once, so that it is refused when it is read, as in its dataset."""
    learnt = [at for at, message in enumerate(messages) if message.role == "assistant" and message.learn]
    return learnt or [len(messages) - 1]


def _ending_at(whole: Conversation, answer: int) -> Conversation:
    *earlier, last = whole.messages[: answer + 1]
    messages = [*(replace(own, learn=False) if own.role == "assistant" else own for own in earlier), last]
    if len(messages) == len(whole.messages):
        return replace(whole, sides={SAMPLE: messages})
    options = dict(whole.options)
    if "objects" in options and not any(ALL in text for own in messages for text in texts_in(own)):
        options["objects"] = _objects_of(
            with_objects(whole.messages, options["objects"], train=True)[0][: answer + 1]
        )
    # What the template must write of the row may belong to a later turn. The row's last sample checks it.
    return replace(whole, sides={SAMPLE: messages}, options=options, offered=())


def _objects_of(filled: list[Message]) -> dict[str, Any] | None:
    """The names and boxes that the tags of these messages stand for."""
    found = [message.objects for message in filled if message.objects]
    regions = [region for own in found for region in own.regions]
    objects = {
        "ref": [name for own in found for name in own.names],
        "bbox": [list(region.coordinates) for region in regions],
        "image_id": [region.image for region in regions],
        "bbox_type": "norm1" if any(region.relative for region in regions) else "real",
    }
    return objects if found else None
