"""The rows that GRPO reads. It tokenizes them itself, so each is first held against loadstone's own plan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset

from loadstone.chat.data import ChatDataset, ChatStream, View
from loadstone.chat.messages.rows import SAMPLE
from loadstone.errors import MismatchError
from loadstone.interop.trl.batches import with_float_pixels
from loadstone.media.images import ImageInfo, decode_image
from loadstone.media.pixels import transform

_REMEMBERED_ROWS = 64
_PIXEL_TOLERANCE = (
    0.05  # the mean, after normalising. Another JPEG decoder stays below it, and a crop does not
)

RESIZED, BEYOND_TRL = "loadstone_sample", "loadstone_has_video_or_audio"
"""Keys of a row that `MediaRollouts` takes out before TRL sees it."""

Turn = dict[str, Any]


def _for_trl(turn: Turn, as_parts: bool) -> Turn:
    """Without sources, which TRL takes from the column of images. A tokenizer's template reads strings."""
    content = turn["content"]
    if isinstance(content, list) and not as_parts:
        content = "".join(part.get("text", "") for part in content)
    elif isinstance(content, list):
        content = [part if part["type"] == "text" else {"type": part["type"]} for part in content]
    return {key: value for key, value in turn.items() if key != "weight"} | {"content": content}


@dataclass(frozen=True)
class PromptReader:
    processing_class: Any
    template_variables: Sequence[Mapping[str, Any]]
    """With one of these, TRL's processor must give loadstone's tokens."""

    def __call__(self, dataset: Any, index: int, name: str = "A row") -> dict[str, Any]:
        turns, plan = dataset.chat(index)["messages"], dataset.plan(index)
        takes_images = hasattr(self.processing_class, "image_processor")
        beyond_trl = any(medium.kind != "image" for medium in plan.media)
        prompt = [_for_trl(turn, takes_images or beyond_trl) for turn in turns]
        example, processor = dataset.example(index), dataset.processor
        row: dict[str, Any] = example.kept | {"prompt": prompt, "reference": example.reference}
        row |= {RESIZED: example.sides[SAMPLE], BEYOND_TRL: beyond_trl}
        if beyond_trl:
            return row
        ours = with_float_pixels(processor, processor.collate([example.sides[SAMPLE]], framework="torch"))
        decoded = [decode_image(m._source) for m in plan.media if isinstance(m._source, ImageInfo)]
        # TRL's processor cannot crop or pad, or follow one image's own size. Those steps are then done here.
        for count in range(1 + max((len(medium.steps) for medium in plan.media), default=0)):
            steps = (medium.steps[:count] for medium in plan.media)
            images = [Image.fromarray(transform(*pair)) for pair in zip(decoded, steps, strict=True)]
            if self._agrees(prompt, images, ours):
                return row | ({"images": images} if takes_images else {})
        raise MismatchError(
            f"{name}: TRL's processor makes other tokens or pixels of this prompt than loadstone does. "
            "The usual causes are a special token in its text, its own tools or template variables, a cut to "
            "max_length, or a processing_class that lacks the Processor's options. Fix the row, or leave "
            "out processing_class."
        )

    def _agrees(self, prompt: list[Turn], images: list[Image.Image], ours: Mapping[str, Any]) -> bool:
        from trl.data_utils import prepare_multimodal_messages

        if hasattr(self.processing_class, "image_processor"):
            prompt = prepare_multimodal_messages(prompt, images=images)
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        for variables in self.template_variables:
            theirs = self.processing_class.apply_chat_template([prompt], **options, **variables)
            if np.array_equal(theirs["input_ids"], ours["input_ids"]):
                return not images or _same_pixels(theirs["pixel_values"], ours["pixel_values"])
        return False


def _same_pixels(theirs: Any, ours: Any) -> bool:
    first, second = np.asarray(theirs, np.float32).ravel(), ours.float().numpy().ravel()
    return first.size == second.size and bool(np.abs(first - second).mean() < _PIXEL_TOLERANCE)


@dataclass(frozen=True)
class Prompts:
    dataset: ChatDataset | View
    read: PromptReader
    _recent: dict[tuple[object, int], dict[str, Any]] = field(default_factory=dict)
    """GRPO asks for a row once for each of its completions."""

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (key := (repr(self.dataset.draws), index)) not in self._recent:
            if len(self._recent) == _REMEMBERED_ROWS:
                self._recent.clear()
            self._recent[key] = self.read(self.dataset, index, f"Row {index}")
        return dict(self._recent[key])


@dataclass(frozen=True, eq=False)
class StreamedPrompts(IterableDataset):  # type: ignore[misc]
    """A stream's prompts in the order of TRL's `RepeatSampler`, which accelerate then deals to the ranks."""

    dataset: ChatStream
    read: PromptReader
    completions: int
    """Of each prompt."""
    group_size: int = 1
    """The prompts that are generated together. As in TRL, a last group that is not full is left out."""
    uses: int = 1
    """How many times a group is asked for."""

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = iter(self.dataset.with_items(self.read))
        while len(group := list(islice(rows, self.group_size))) == self.group_size:
            yield from (dict(row) for row in group * self.uses for _ in range(self.completions))
