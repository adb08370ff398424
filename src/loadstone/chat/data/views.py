"""What every dataset of chats offers, and the views that choose among its rows without copying them."""

import copy
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from loadstone.arguments import whole_number
from loadstone.chat.data.by_answer import AnswerSamples
from loadstone.chat.data.identity import Keys, first_with_the_same, places_of
from loadstone.chat.data.indexing import RowIndexError, Sample, digest_of, position_of
from loadstone.chat.examples import Example, as_item, collate_sides, kept_lists
from loadstone.chat.messages.rows import SAMPLE, Conversation, Task
from loadstone.chat.processor import Processor
from loadstone.errors import UsageError
from loadstone.progress import progress
from loadstone.tensors.frameworks import Array


def one_or_both(sides: Mapping[str, Any]) -> Any:
    """A plain sample's value, or a preference row's dict of them."""
    return sides[SAMPLE] if SAMPLE in sides else dict(sides)


class BaseChatDataset(ABC):
    """The base of `ChatDataset`, `PreparedDataset` and their views."""

    processor: Processor
    """What turns a row into a sample."""
    task: Task
    """"sft", "preference" or "prompt"."""
    train: bool
    holds_pixels = False
    """Whether rows have pictures in memory, beside which all pictures are compared by their pixels."""
    skips_bad = False
    """Whether it was opened with `skip_bad`."""
    _lengths: tuple[object, Array] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells these samples from others, wherever their files lie."""

    @abstractmethod
    def example(self, index: int) -> Example:
        """All that the row gives, with its pixels in uint8."""

    @abstractmethod
    def row(self, index: int) -> Any:
        """Return row `index` as its file has it. Of a prepared one, only the kept columns remain."""

    @abstractmethod
    def plan(self, index: int) -> Any:
        """Return the `Plan` of row `index`, or for a preference row a dict of them. Nothing is decoded.

        Raises a `LoadstoneError` for a bad row.
        """

    @abstractmethod
    def reference(self, index: int) -> Any:
        """Return the answer that task="prompt" holds back from row `index`, or None if it has none."""

    @abstractmethod
    def lengths_at(self, rows: Array) -> Array: ...

    @abstractmethod
    def keys_at(self, rows: Array, *, by_pixels: bool) -> Keys: ...

    def __getitem__(self, index: int) -> Sample:
        example = self.example(index)
        return as_item(
            {name: self.processor.finish(side) for name, side in example.sides.items()}, example.kept
        )

    def resized(self, index: int) -> Any:
        """Return row `index` with its pixels in uint8, which `processor.collate` writes straight to a batch.

        A preference row gives a dict of its sides, which share their pixels. Raises as `plan` does.
        """
        return one_or_both(self.example(index).sides)

    def get_batch(self, indices: Iterable[int]) -> dict[str, Any]:
        """Return the rows at `indices`, collated, and a list for each kept column. Raises as `plan` does.

        A `Loader` with no `collate` calls this.
        """
        examples = [self.example(index) for index in indices]
        batch = collate_sides([example.sides for example in examples], self.processor.collate)
        return kept_lists([example.kept for example in examples]) | batch

    @property
    def lengths(self) -> Array:
        """Each row's length in tokens, or that of its longer side. Rows are planned once, from headers."""
        if self._lengths is None or self._lengths[0] != self.draws:
            self._lengths = self.draws, self.lengths_at(np.arange(len(self)))
        return self._lengths[1]

    def select(self, indices: Iterable[int] | slice) -> "View":
        """Return a view of the rows at `indices`, in that order: row numbers, a slice, or a mask."""
        count = len(self)
        if isinstance(indices, slice):
            indices = range(count)[indices]
        if isinstance(indices, range):
            rows = np.arange(indices.start, indices.stop, indices.step)
        else:
            is_lazy = isinstance(indices, Iterable) and not hasattr(indices, "__getitem__")
            rows = np.array(list(indices) if is_lazy else indices)
        if rows.dtype == bool and rows.shape == (count,):
            rows = np.flatnonzero(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise UsageError(f"select takes row numbers, or {count:,} booleans, not {indices!r:.60}.")
        if len(outside := rows[(rows < -count) | (rows >= count)]):
            raise RowIndexError(f"There is no row {outside[0]}. Choose from 0 to {count - 1}.")
        return self._view(rows.astype(np.int64) % max(count, 1))

    def _view(self, rows: Array) -> "View":
        return View([self], rows)

    def filter(self, predicate: Callable[..., object]) -> "View":
        """Return a view of the rows for which `predicate` is true. Raises as `plan` does.

        It gets `row(i)`, and `plan(i)` if it has a second argument.
        """
        (predicate, wants_plan), chosen = checked_predicate(predicate), np.zeros(len(self), bool)
        with progress("Filtering", len(self)) as advance:
            for index in range(len(self)):
                chosen[index] = bool(predicate(self.row(index), *([self.plan(index)] if wants_plan else [])))
                advance(1)
        return self.select(chosen)

    def _keys(self) -> Keys:
        return self.keys_at(np.arange(len(self)), by_pixels=self.holds_pixels)

    def deduplicate(self) -> "View":
        """Return a view without the rows that repeat an earlier one, in their turns and their media.

        Raises `OutageError` if a medium cannot be fetched now. Bad rows stay.
        """
        return self.select(first_with_the_same(self._keys().rows) == np.arange(len(self)))

    def split(self, fraction: float, *, seed: int = 0) -> "tuple[View, View]":
        """Return two views in this dataset's order, the first with about `fraction` of the rows.

        A row's side follows from its content and `seed`, under any task and in any order. Rows that share a
        medium stay on one side, and so do rows without media that have the same prompt. Raises `UsageError`
        if all are so joined.
        """
        if isinstance(fraction, bool) or not (isinstance(fraction, Real) and 0 < fraction < 1):
            raise UsageError(f"split takes the share of the first part, between 0 and 1, not {fraction!r}.")
        places = places_of(self._keys(), whole_number("seed", seed, least=0))
        if not len(places) or places.min() == places.max():
            raise UsageError(
                f"The {len(self):,} rows cannot be split, since shared media or equal prompts join them all. "
                "To split them anyway, use select."
            )
        # Among very few rows, one group may have to cross so that neither side is empty.
        in_first = (places == places.min()) | ((places < fraction) & (places < places.max()))
        return self.select(in_first), self.select(~in_first)

    def by_answer(self) -> "AnswerView":
        """Return a view with a sample for each answer, as the model saw it when it wrote that answer.

        Each ends with its answer, and only that has labels. So reasoning that the template drops from
        earlier answers is learnt too. Raises `UsageError` for other tasks than "sft", and for stored pixels.
        """
        return AnswerView(self)

    def conversation(self, index: int) -> AbstractContextManager[Conversation]:
        """Row `index` as it is parsed and transformed. An error in the block is given the row's place."""
        raise UsageError(f"A {type(self).__name__} has no conversations. Use a ChatDataset.")

    def prompts(self) -> "BaseChatDataset":
        """Return the same rows as task="prompt" gives them, to generate from and to score.

        Raises `UsageError` for prepared rows, whose task is fixed.
        """
        if self.task == "prompt":
            return self
        raise UsageError(f'A {type(self).__name__} cannot give prompts. Prepare the data with task="prompt".')

    def in_epoch(self, epoch: int, *, seed: int = 0) -> Self:
        """Return the dataset with the draws that its transform has in `epoch`. A `Loader` calls this."""
        return self

    def set_epoch(self, epoch: int, *, seed: int | None = None) -> None:  # noqa: B027
        """Give the transform the draws of `epoch`, in a DataLoader's workers too.

        Until this is called, each pass of a DataLoader is another epoch. Without `seed`, that stays as it is.
        Raises `UsageError` for an epoch under 0.
        """

    @property
    def draws(self) -> object:
        """It changes whenever a transform may have changed the samples."""
        return None

    def finish_on_device(self, batch: Any) -> Any:
        """Normalise the pixels of `batch` if they are uint8. A `Loader` with a device calls this."""
        return finished(batch, self.processor)


def finished(batch: Any, processor: Processor) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    if "input_ids" not in batch:
        return {key: finished(value, processor) for key, value in batch.items()}
    dtypes = (str(getattr(batch.get(name), "dtype", "")) for name in processor.model_input_names)
    return processor.finish_pixels(batch) if any(dtype.endswith("uint8") for dtype in dtypes) else batch


def checked_predicate(predicate: Callable[..., object]) -> tuple[Callable[..., object], bool]:
    """The function, and whether it takes a plan."""
    if not callable(predicate):
        raise UsageError(f"filter takes a function such as lambda row, plan: ..., not {predicate!r:.60}.")
    return predicate, _needs_two_arguments(predicate)


def _needs_two_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in function with no signature
        pass
    return False


class AnswerView(AnswerSamples, BaseChatDataset):  # type: ignore[override]
    """What `by_answer` gives. Each sample ends with its answer, and only that answer has labels."""


class View(BaseChatDataset):
    """Some rows of other datasets, as `select`, `filter`, `deduplicate`, `split` and `mix` give them."""

    def __init__(self, datasets: Sequence[BaseChatDataset], rows: Array) -> None:
        """`rows` count through `datasets`, laid end to end."""
        self._datasets, self._rows = list(datasets), rows
        self._starts = np.cumsum([0, *map(len, datasets)])
        self.processor, self.task, self.train = datasets[0].processor, datasets[0].task, datasets[0].train
        self.skips_bad = all(dataset.skips_bad for dataset in datasets)

    def __len__(self) -> int:
        return len(self._rows)

    def _view(self, rows: Array) -> "View":
        return View(self._datasets, self._rows[rows])

    @property
    def holds_pixels(self) -> bool:  # type: ignore[override]
        return any(dataset.holds_pixels for dataset in self._datasets)

    @property
    def draws(self) -> object:
        return [dataset.draws for dataset in self._datasets if dataset.draws]

    def prompts(self) -> "View":
        return View([dataset.prompts() for dataset in self._datasets], self._rows)

    def in_epoch(self, epoch: int, *, seed: int = 0) -> Self:
        view = copy.copy(self)
        view._datasets = [dataset.in_epoch(epoch, seed=seed) for dataset in self._datasets]
        return view

    def set_epoch(self, epoch: int, *, seed: int | None = None) -> None:
        for dataset in self._datasets:
            dataset.set_epoch(epoch, seed=seed)

    def origin(self, index: int) -> tuple[BaseChatDataset, int]:
        """Return the dataset that row `index` comes from, and its number there."""
        row = int(self._rows[position_of(index, len(self))])
        number = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._datasets[number], row - int(self._starts[number])

    def _ask(self, method: str, index: int) -> Any:
        dataset, row = self.origin(index)
        if not hasattr(dataset, method):
            raise UsageError(f"A {type(dataset).__name__} has no {method}. Use a ChatDataset.")
        return getattr(dataset, method)(row)

    def __getitem__(self, index: int) -> Sample:
        return dict(self._ask("__getitem__", index))

    def example(self, index: int) -> Example:
        dataset, row = self.origin(index)
        return dataset.example(row)

    def conversation(self, index: int) -> AbstractContextManager[Conversation]:
        dataset, row = self.origin(index)
        return dataset.conversation(row)

    def chat(self, index: int) -> Any:
        """As `ChatDataset.chat`."""
        return self._ask("chat", index)

    def row(self, index: int) -> Any:
        return self._ask("row", index)

    def plan(self, index: int) -> Any:
        return self._ask("plan", index)

    def reference(self, index: int) -> Any:
        return self._ask("reference", index)

    def _by_dataset(self, rows: Array) -> Iterator[tuple[BaseChatDataset, Array, Array]]:
        """Each dataset, which of `rows` lie in it, and their numbers there."""
        joined = self._rows[rows]
        for dataset, start in zip(self._datasets, self._starts, strict=False):
            at = np.flatnonzero((joined >= start) & (joined < start + len(dataset)))
            yield dataset, at, joined[at] - start

    def lengths_at(self, rows: Array) -> Array:
        lengths = np.empty(len(rows), np.int64)
        for dataset, at, own in self._by_dataset(rows):
            lengths[at] = dataset.lengths_at(own)
        return lengths

    def keys_at(self, rows: Array, *, by_pixels: bool) -> Keys:
        parts = [
            (at, dataset.keys_at(own, by_pixels=by_pixels)) for dataset, at, own in self._by_dataset(rows)
        ]
        if len(parts) == 1:
            return parts[0][1]
        order = np.empty(len(rows), np.int64)
        order[np.concatenate([at for at, _ in parts])] = np.arange(len(rows))
        return Keys.joined(keys for _, keys in parts).at(order)

    @cached_property
    def fingerprint(self) -> str:
        rows = hashlib.sha256(self._rows.astype("<i8").tobytes()).hexdigest()
        return digest_of("view", [dataset.fingerprint for dataset in self._datasets], rows)
