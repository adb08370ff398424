"""Write a conversation's boxes and points into its text, once its images have their sizes."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from loadstone.chat.errors import locate
from loadstone.chat.families.grounding import BoxFormat
from loadstone.chat.messages.conversation import Message, Objects, Region
from loadstone.chat.messages.objects import ALL, BOX, NAME, TAG, texts_in
from loadstone.chat.plan import Box, MediumPlan
from loadstone.chat.text.tokenizer import Tokenizer
from loadstone.errors import LoadstoneError, UsageError
from loadstone.media.steps import Size

_BOX_IN_JSON = re.compile(rf'"\s*:\s*\[?\s*{BOX}')
_OVERHANG = 0.05
"""The share of a side by which labelling tools may overshoot. That much is clipped."""


@dataclass(frozen=True)
class BoxWriter:
    images: Mapping[int, MediumPlan]
    """By their number in the whole conversation. Overflow drops none that a message points at."""
    form: BoxFormat
    tokenizer: Tokenizer

    def written(self, message: Message) -> Message:
        """The message with the model's own text in place of each tag."""
        if message.objects is None:
            return message
        try:
            fill = self._tag_replacer(
                message.objects, in_json=any(map(_BOX_IN_JSON.search, texts_in(message)))
            )
        except LoadstoneError as error:
            locate(error, message.where)
            raise
        reasoning = fill(message.reasoning)
        parts = tuple(fill(part) if isinstance(part, str) else part for part in message.parts)
        return replace(message, parts=parts, reasoning=reasoning, objects=None)

    def _tag_replacer(self, objects: Objects, *, in_json: bool) -> Callable[[str], str]:
        """A model writes no tokens within JSON."""
        form, found = self.form, [(region.label, self._numbers_of(region)) for region in objects.regions]
        if in_json:
            names = (json.dumps(name, ensure_ascii=False)[1:-1] for name in objects.names)
            boxes = (json.dumps(numbers) for _, numbers in found)
        else:
            names = (form.write_name(name, self._token) for name in objects.names)
            boxes = (form.write_box(numbers, self._token) for _, numbers in found)
        following = {NAME: names, BOX: boxes}

        def text_of(tag: re.Match[str]) -> str:
            return form.write_all(found, self._token) if tag[0] == ALL else next(following[tag[0]])

        return lambda text: TAG.sub(text_of, text)

    def _numbers_of(self, region: Region) -> list[int]:
        plan = self.images[region.image]
        source = box_of(region, plan.source_size).coordinates
        # The part of a box that lies outside its image must not reach into padding.
        sides = zip(source, plan.source_size * 2, strict=False)
        resized = plan.to_resized([min(max(value, 0), side) for value, side in sides]).tolist()
        if _touches(source, plan.source_size) and not _touches(resized, plan.size):
            raise UsageError(
                f"the crop of {plan.where} leaves out all of {list(source)}, so the model cannot see it. "
                "Pass pad=True in place of crop."
            )
        return self.form.to_model(tuple(resized), plan.size)

    def _token(self, token: str) -> str:
        if token and self.tokenizer.id_of(token) is None:
            raise UsageError(f"The tokenizer has no token {token}, with which this family writes boxes.")
        return self.tokenizer.name_of(token) or token


def box_of(region: Region, size: Size) -> Box:
    sides = size * 2 if region.relative else (1,) * 4
    numbers = tuple(value * side for value, side in zip(region.coordinates, sides, strict=False))
    edges = zip(numbers, size * 2, strict=False)
    is_far = any(max(-value, value - side) > max(_OVERHANG * side, 2) for value, side in edges)
    if is_far or (len(numbers) == 4 and not _touches(numbers, size)):
        raise UsageError(
            f"{list(numbers)} lies outside image {region.image}, which is {size[0]}x{size[1]}. "
            'Give boxes in the pixels of the upright image, or from 0 to 1 with "bbox_type": "norm1".'
        )
    return Box(region.label, numbers)


def _touches(numbers: Sequence[float], size: Size) -> bool:
    """Half a pixel is allowed for rounding."""
    return all(min(numbers[at::2]) <= size[at] + 0.5 and max(numbers[at::2]) >= -0.5 for at in (0, 1))
