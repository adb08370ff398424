"""The items and batches that TRL's supervised and preference losses read."""

from dataclasses import dataclass
from typing import Any

import torch

from loadstone.chat.data import PackedDataset
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.errors import TooLongError
from loadstone.chat.messages.row_formats.preferences import SIDES
from loadstone.chat.messages.rows import SAMPLE
from loadstone.chat.processor import Processor
from loadstone.chat.resized import Resized
from loadstone.chat.text.prompt import IGNORED
from loadstone.errors import UsageError

Sides = dict[str, Resized]

TOKENS = "num_tokens"
"""In a packed batch, which has no mask to tell: how many of its tokens are those of samples."""


def with_float_pixels(processor: Processor, batch: dict[str, Any], dtype: Any = "float32") -> dict[str, Any]:
    """With `pixel_dtype="uint8"`, a model would take the raw values for normalised ones."""
    is_raw = any(key.startswith("pixel_values") and batch[key].dtype == torch.uint8 for key in batch)
    return processor.finish_pixels(batch, dtype=dtype) if is_raw else batch


@dataclass(frozen=True)
class Items:
    """A dataset's rows with their pixels in uint8. An item of a packed one is a list of them."""

    dataset: BaseChatDataset | PackedDataset
    max_length: int | None
    """TRL's own setting, at which it would cut a row, even inside an image."""

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    @property
    def lengths(self) -> list[int]:
        """As planned, so nothing is decoded."""
        dataset = self.dataset
        if isinstance(dataset, PackedDataset):
            return [int(dataset.dataset.lengths[dataset.indices(row)].sum()) for row in range(len(self))]
        return list(dataset.lengths.tolist())

    def check_lengths(self) -> None:
        """Now, and not hours into the job. A transform would have to be run on every row for it."""
        dataset, limit = self.dataset, self.max_length
        if isinstance(dataset, PackedDataset) or limit is None or dataset.draws:
            return
        if (dataset.processor.max_length or limit + 1) > limit and len(dataset):
            row = int(dataset.lengths.argmax())
            _check_length(f"Row {row}", int(dataset.lengths[row]), limit)

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __getitem__(self, index: int) -> Sides | list[Sides]:
        if isinstance(self.dataset, PackedDataset):
            return [example.sides for example in self.dataset.examples([index])]
        return sides_of(self.dataset, index, self.max_length, f"Row {index}")


def is_packed(items: Any) -> bool:
    """`items` is a trainer's dataset."""
    if isinstance(items, Items):
        return isinstance(items.dataset, PackedDataset)
    return bool(items is not None and items.max_length)


def sides_of(dataset: BaseChatDataset, index: int, max_length: int | None, name: str = "A row") -> Sides:
    sides = dataset.example(index).sides
    _check_length(name, max(len(side.input_ids) for side in sides.values()), max_length)
    return sides


def _check_length(name: str, length: int, max_length: int | None) -> None:
    if max_length is not None and length > max_length:
        raise TooLongError(
            f"{name} has {length:,} tokens, and the trainer's max_length is {max_length:,}. "
            "Set that to None, or give the Processor this max_length and an overflow.",
            length,
            max_length,
        )


@dataclass(frozen=True)
class Collator:
    processor: Processor
    pad_to_multiple_of: int | None
    padding_free: bool
    dummy_image: bool
    separate_rows: bool = False
    """Whether packed rows stand side by side. Else they are joined into one, as flash attention needs."""

    def _padded(self, samples: list[Resized]) -> dict[str, Any]:
        return self.processor.collate(
            samples,
            framework="torch",
            pad_to_multiple_of=self.pad_to_multiple_of,
            dummy_image=self.dummy_image,
        )

    def supervised(self, items: list[Any]) -> dict[str, Any]:
        has_packs = isinstance(items[0], list)
        rows = [[sides[SAMPLE] for sides in (item if has_packs else [item])] for item in items]
        samples = [sample for row in rows for sample in row]
        if not (has_packs or self.padding_free):
            return self._padded(samples)
        rows = rows if self.separate_rows and not self.padding_free else [samples]
        batch = self.processor._pack_rows(rows, "torch", self.pad_to_multiple_of, self.dummy_image)
        return batch | {TOKENS: torch.tensor(sum(len(sample.input_ids) for sample in samples), device="cpu")}

    def preference(self, items: list[Sides]) -> dict[str, Any]:
        """All the chosen answers, then all the rejected ones."""
        if any(len(sides) != len(SIDES) for sides in items):
            raise UsageError(
                "A row has one answer and a label, as for KTO. DPO needs a chosen and a rejected one."
            )
        batch = self._padded([sides[side] for side in ("chosen", "rejected") for sides in items])
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return batch
