"""The rows that GRPO reads. It tokenizes them itself, so each is first held against loadstone's own plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from loadstone.chat.data import ChatDataset, View
from loadstone.chat.plan import Plan
from loadstone.errors import MismatchError, UsageError
from loadstone.media.images import ImageInfo, decode_image
from loadstone.media.pixels import transform

_REMEMBERED_ROWS = 64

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
class Prompts:
    dataset: ChatDataset | View
    processing_class: Any
    template_variables: Mapping[str, Any]
    _recent: dict[int, dict[str, Any]] = field(default_factory=dict)
    """GRPO asks for a row once for each of its completions."""

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index not in self._recent:
            if len(self._recent) == _REMEMBERED_ROWS:
                self._recent.clear()
            self._recent[index] = self._row(index)
        return dict(self._recent[index])

    def _row(self, index: int) -> dict[str, Any]:
        turns, plan = self.dataset.chat(index)["messages"], self.dataset.plan(index)
        if any(medium.kind != "image" for medium in plan.media):
            raise UsageError(
                f"Row {index} has a video, and TRL's GRPOTrainer takes only images. Filter it out."
            )
        takes_images = hasattr(self.processing_class, "image_processor")
        prompt = [_for_trl(turn, takes_images) for turn in turns]
        example = self.dataset.example(index)
        row = example.kept | {"prompt": prompt, "reference": example.reference}
        decoded = [decode_image(m._source) for m in plan.media if isinstance(m._source, ImageInfo)]
        # TRL's processor does not know of max_pixels and its like. Where those bite, it gets resized images.
        for is_resized in (False, True):
            steps = (medium.steps if is_resized else () for medium in plan.media)
            images = [Image.fromarray(transform(*pair)) for pair in zip(decoded, steps, strict=True)]
            if self._agrees(prompt, images, plan):
                return row | ({"images": images} if takes_images else {})
        raise MismatchError(
            f"Row {index}: TRL's processor makes other tokens of this prompt than loadstone does. The usual "
            "causes are a special token in its text, its own tools or template variables, a cut to "
            "max_length, or an option that only the Processor has. Mend the row, or make the two alike."
        )

    def _agrees(self, prompt: list[Turn], images: list[Image.Image], plan: Plan) -> bool:
        from trl.data_utils import prepare_multimodal_messages

        if hasattr(self.processing_class, "image_processor"):
            prompt = prepare_multimodal_messages(prompt, images=images)
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        for variables in (self.template_variables, {}) if self.template_variables else ({},):
            ids = self.processing_class.apply_chat_template([prompt], **options, **variables)["input_ids"][0]
            if np.array_equal(ids, plan.input_ids):
                return True
        return False
