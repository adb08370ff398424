"""Waste less on padding: pack several samples into a row, or batch samples of like length."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from loadstone.arguments import flag, whole_number
from loadstone.chat.data.indexing import Sample, digest_of, position_of
from loadstone.chat.data.packing.binpack import deal, plan_slots, rows_for_any_draw, split_rows
from loadstone.chat.data.packing.rows import packed_batch, packed_collator, packed_length, past_max_length
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.examples import Example
from loadstone.chat.messages.rows import SAMPLE
from loadstone.errors import LimitError, MismatchError, UsageError
from loadstone.loading import permutation
from loadstone.tensors.frameworks import Array, Framework, check_framework

_GROUPS_IN_A_WINDOW = 64


def _check_dataset(dataset: object) -> None:
    if not (hasattr(dataset, "processor") and hasattr(type(dataset), "lengths")):
        raise UsageError(
            f"Expected a ChatDataset or a PreparedDataset, or a view of one, not {type(dataset).__name__}."
        )


def _order(length: int, seed: int, epoch: int, shuffle: bool) -> Array:
    return permutation(length, seed=seed, epoch=epoch) if shuffle else np.arange(length)


class _Slots(NamedTuple):
    lengths: Array
    sizes: Array
    starts: Array


class _Deal(NamedTuple):
    lengths: Array
    starts: Array
    members: Array
    rows: Array


class _Wrapper:
    """Passes on to its dataset what a loader or a trainer tells it."""

    dataset: BaseChatDataset

    def in_epoch(self, epoch: int, *, seed: int = 0) -> Self:
        """As the dataset's own."""
        if not getattr(self.dataset, "draws", None):
            return self
        changed = copy.copy(self)
        changed.dataset = self.dataset.in_epoch(epoch, seed=seed)
        return changed

    def set_epoch(self, epoch: int, *, seed: int | None = None) -> None:
        """As the dataset's own."""
        if getattr(self.dataset, "draws", None):
            self.dataset.set_epoch(epoch, seed=seed)

    def finish_on_device(self, batch: Any) -> Any:
        """As the dataset's own."""
        return self.dataset.finish_on_device(batch)


class PackedDataset(_Wrapper):
    """Rows of at most `max_length` tokens, each a list of whole samples of `dataset`.

    `max_length` is the processor's unless given. A shuffling `Loader` packs anew in every epoch.
    `dummy_image` adds one small image to a batch without media, so that the vision tower runs on every rank.

    Raises `UsageError` for a model that cannot be packed, and `LimitError` for a sample past `max_length`.
    """

    def __init__(
        self, dataset: BaseChatDataset, *, max_length: int | None = None, dummy_image: bool = False
    ) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        self.dummy_image = flag("dummy_image", dummy_image)
        self.max_length = packed_length(dataset.processor, getattr(dataset, "task", "sft"), max_length)
        """The most tokens in a row."""
        self._arrangement: tuple[int, int] | None = None
        self._slots: _Slots | None = None
        self._dealt: _Deal | None = None
        self._count: int | None = None
        """The rows of every epoch, for samplers and trainers, which ask a dataset for its length once."""
        rows = len(self._deal().rows)
        if getattr(dataset, "draws", None):
            self._count, self._dealt = rows_for_any_draw(dataset.lengths, rows, self.max_length), None

    def in_epoch(self, epoch: int, *, seed: int = 0) -> Self:
        """As the dataset's own, in as few rows as that epoch needs."""
        changed = super().in_epoch(epoch, seed=seed)
        if changed._count:
            changed._count = changed._dealt = None
        return changed

    def set_epoch(self, epoch: int, *, seed: int | None = None) -> None:
        """As the dataset's own."""
        super().set_epoch(epoch, seed=seed)
        self._deal()  # now, or each of a DataLoader's workers would

    def _deal(self) -> _Deal:
        """Planned again once a transform has changed the lengths."""
        lengths = self.dataset.lengths
        if self._dealt and self._dealt.lengths is lengths:
            return self._dealt
        if not (self._slots and np.array_equal(self._slots.lengths, lengths)):
            if len(too_long := np.flatnonzero(lengths > self.max_length)):
                row = int(too_long[0])
                raise past_max_length(f"Row {row}", int(lengths[row]), self.max_length, len(too_long))
            self._slots = _Slots(lengths, *plan_slots(lengths, self.max_length))
        (seed, epoch), shuffle = self._arrangement or (0, 0), self._arrangement is not None
        members = deal(lengths, self._slots.sizes, _order(len(lengths), seed, epoch, shuffle))
        starts = split_rows(self._slots.starts, self._count or 0)
        if self._count and len(starts) - 1 > self._count:
            raise LimitError(
                f"The transform made this epoch's samples so much longer that they need {len(starts) - 1:,} "
                f"packed rows, and not {self._count:,}. Read them with a Loader, or pack a ChatStream."
            )
        self._dealt = _Deal(lengths, starts, members, _order(len(starts) - 1, seed, -1 - epoch, shuffle))
        return self._dealt

    def arranged(self, *, seed: int = 0, epoch: int = 0, shuffle: bool = True) -> Self:
        """Return the rows of `epoch`, packed by `seed` if `shuffle`."""
        arranged = copy.copy(self)
        arranged._arrangement, arranged._dealt = (seed, epoch) if shuffle else None, None
        return arranged

    @property
    def fill(self) -> float:
        """The share of the rows' room that samples take."""
        return int(self.dataset.lengths.sum()) / (len(self) * self.max_length)

    @property
    def fingerprint(self) -> str:
        return digest_of("packed", self.dataset.fingerprint, self.max_length, self._arrangement)

    def indices(self, index: int) -> list[int]:
        """Return which samples of the dataset row `index` holds."""
        _, starts, members, rows = self._deal()
        row = rows[position_of(index, len(rows))]
        return list(members[starts[row] : starts[row + 1]].tolist())

    def __len__(self) -> int:
        return self._count or len(self._deal().rows)

    def _check_length(self, member: int, input_ids: Array) -> None:
        if len(input_ids) != (planned := self.dataset.lengths[member]):
            raise MismatchError(
                f"Row {member} has {len(input_ids):,} tokens, and had {planned:,} when the rows were packed. "
                "If its file has changed, open the dataset again. To change rows at random, give the "
                "ChatDataset a transform= that draws from its generator."
            )

    def __getitem__(self, index: int) -> list[Sample]:
        samples = []
        for member in self.indices(index):
            samples.append(self.dataset[member])
            if isinstance(samples[-1], dict):
                self._check_length(member, samples[-1]["input_ids"])
        return samples

    def collator(
        self, *, framework: Framework = "torch", dummy_image: bool | None = None
    ) -> Callable[[Sequence[list[Sample]]], dict[str, Any]]:
        """Return a picklable function from rows to a batch, for torch's `DataLoader` and for `Trainer`.

        `framework` is "torch" or "numpy". `dummy_image` is the dataset's unless given.
        """
        check_framework(framework)
        dummy = self.dummy_image if dummy_image is None else flag("dummy_image", dummy_image)
        return packed_collator(self.dataset.processor, framework=framework, dummy_image=dummy)

    def get_batch(self, indices: Array) -> dict[str, Any]:
        """The joined rows. A `Loader` with no `collate` of its own calls this."""
        return packed_batch(self.examples(indices), self.dataset.processor, self.dummy_image)

    def examples(self, indices: Iterable[int]) -> list[Example]:
        """The samples of these rows, with their pixels in uint8."""
        examples = []
        for member in (member for index in indices for member in self.indices(index)):
            examples.append(self.dataset.example(member))
            self._check_length(member, examples[-1].sides[SAMPLE].input_ids)
        return examples


class GroupedDataset(_Wrapper):
    """`dataset` in an order where each run of `group_size` samples is of like length.

    Make `group_size` the batch size times the number of ranks. A shuffling `Loader` groups anew in
    every epoch.
    """

    def __init__(self, dataset: BaseChatDataset, *, group_size: int) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        self.group_size = whole_number("group_size", group_size)
        self._order = self._grouped(0, 0, shuffle=False)
        self._arrangement: tuple[int, int] | None = None

    def _grouped(self, seed: int, epoch: int, shuffle: bool) -> Array:
        size, order = self.group_size, _order(len(self.dataset), seed, epoch, shuffle)
        # Sorting within windows, and not over all, gives a sample other neighbours in each epoch.
        windows = np.arange(len(order)) // (size * _GROUPS_IN_A_WINDOW)
        order = order[np.lexsort((self.dataset.lengths[order], windows))]
        whole = len(order) // size
        groups = order[: whole * size].reshape(whole, size)[_order(whole, seed, -1 - epoch, shuffle)]
        return np.concatenate([groups.reshape(-1), order[whole * size :]])

    def arranged(self, *, seed: int = 0, epoch: int = 0, shuffle: bool = True) -> Self:
        """Return the samples in the order of `epoch`, which `seed` decides if `shuffle`."""
        arranged = copy.copy(self)
        arranged._order = self._grouped(seed, epoch, shuffle)
        arranged._arrangement = (seed, epoch) if shuffle else None
        return arranged

    @property
    def fingerprint(self) -> str:
        return digest_of("grouped", self.dataset.fingerprint, self.group_size, self._arrangement)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[int(self._order[position_of(index, len(self))])]

    def get_batch(self, indices: Array) -> dict[str, Any]:
        """The collated rows. A `Loader` with no `collate` of its own calls this."""
        return self.dataset.get_batch(self._order[indices])
