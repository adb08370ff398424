"""The items and batches that TRL's supervised and preference losses read."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Items:
    """A dataset's rows with their pixels in uint8. An item of a packed one is a list of them."""

    dataset: BaseChatDataset | PackedDataset
    max_length: int | None
    """TRL's own setting, at which it would cut a row, even inside an image."""

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sides | list[Sides]:
        if isinstance(self.dataset, PackedDataset):
            return [self.dataset.dataset.example(member).sides for member in self.dataset.indices(index)]
        sides = self.dataset.example(index).sides
        length = max(len(side.input_ids) for side in sides.values())
        if self.max_length is not None and length > self.max_length:
            raise TooLongError(
                f"Row {index} has {length:,} tokens, and the trainer's max_length is {self.max_length:,}. "
                "Set that to None, or give the Processor this max_length and an overflow.",
                length,
                self.max_length,
            )
        return sides


@dataclass(frozen=True)
class Collator:
    processor: Processor
    pad_to_multiple_of: int | None
    padding_free: bool
    dummy_image: bool

    def _padded(self, samples: list[Resized]) -> dict[str, Any]:
        return self.processor.collate(
            samples,
            framework="torch",
            pad_to_multiple_of=self.pad_to_multiple_of,
            dummy_image=self.dummy_image,
        )

    def supervised(self, items: list[Any]) -> dict[str, Any]:
        is_packed = isinstance(items[0], list)
        samples = [sides[SAMPLE] for item in items for sides in (item if is_packed else [item])]
        if is_packed or self.padding_free:
            return self.processor.pack(samples, framework="torch", dummy_image=self.dummy_image)
        return self._padded(samples)

    def preference(self, items: list[Sides]) -> dict[str, Any]:
        """All the chosen answers, then all the rejected ones."""
        if any(len(sides) != len(SIDES) for sides in items):
            raise UsageError(
                "A row has one answer and a label, as for KTO. DPO needs a chosen and a rejected one."
            )
        batch = self._padded([sides[side] for side in ("chosen", "rejected") for sides in items])
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return batch
