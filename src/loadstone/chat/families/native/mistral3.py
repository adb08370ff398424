"""Mistral 3 and Pixtral: a picture keeps its size up to a longest edge, and a token ends each of its rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, settings, tiling
from loadstone.chat.families.layout import Layout, MediumShape, Overrides, ResizedShape, VisionInput
from loadstone.chat.families.outputs import Concatenate, Output, Shape
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained
from loadstone.media.arrangement import PLANES
from loadstone.media.steps import Resize, Size, View

_SIZES = "image_sizes"


@dataclass(frozen=True, kw_only=True)
class Mistral3(Family):
    largest: Size
    row_end: str
    image_end: str

    def lay_out(self, medium: MediumShape) -> Layout:
        image = self.input_of(IMAGE)
        size = geometry.unresized(medium, image) or self._fit(medium, image.unit)
        columns, rows = size[0] // image.unit, size[1] // image.unit
        text = self.row_end.join([image.token] * rows) + self.image_end
        return Layout((View((Resize(*size, image.filter),)),), text, (columns,) * rows)

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        return {_SIZES: [medium.tiles[0].size[::-1]]}

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        return [(3, height, width) for height, width in batch[_SIZES].tolist()]

    def settings(self) -> dict[str, Any]:
        return {"largest": self.largest, "row_end": self.row_end, "image_end": self.image_end}

    def _fit(self, medium: MediumShape, unit: int) -> Size:
        size, ceiling = geometry.grown_to(medium.size, medium.bounds.min_pixels), medium.bounds.ceiling()
        excess = max(size[0] / self.largest[0], size[1] / self.largest[1], 1)
        width, height = (math.ceil(max(math.floor(side / excess), 1) / unit) * unit for side in size)
        if ceiling and width * height > ceiling:
            return geometry.round_down((width, height), unit, ceiling)
        return width, height


def load_mistral3(model: Pretrained, overrides: Overrides) -> Mistral3:
    image, processor = model.image, model.processor
    token = processor.text("image_token") or "[IMG]"
    ends = (
        processor.text("image_break_token") or "[IMG_BREAK]",
        processor.text("image_end_token") or "[IMG_END]",
    )
    patch = processor.integer("patch_size", model.vision.integer("patch_size", 16))
    merge = processor.integer("spatial_merge_size", model.config.integer("spatial_merge_size", 1))
    settings.require(image, do_pad=True, do_center_crop=False)
    settings.without_effect(image, "patch_size", "crop_size")  # The processor's patch_size wins.
    edge = (
        image.section("size").integer("longest_edge", None) if isinstance(image.get("size"), dict) else None
    )
    return Mistral3(
        name="mistral3",
        placeholders=MediaTokens(image=token, control=ends),
        packing=BY_POSITIONS,
        image=VisionInput(
            token=token,
            arrangement=PLANES,
            normalization=settings.read_normalization(image, settings.CLIP),
            filter=settings.read_filter(image, 3),
            unit=patch * merge,
            resizes=image.flag("do_resize", True),
            join=Concatenate(pad=True),
            fields={_SIZES: Output(np.int64, row=(2,))},
        ),
        largest=(edge, edge) if edge else tiling.read_sides(image, 1024),
        row_end=ends[0],
        image_end=ends[1],
    )


def _is_pixtral(model: Pretrained, has_family: bool) -> bool:
    """Pixtral is saved as a LLaVA model with a tower of its own."""
    return model.config.text("model_type") == "llava" and model.vision.text("model_type") == "pixtral"


FAMILIES = [
    Registration(
        "mistral3",
        load_mistral3,
        ("mistral3",),
        other_names=("pixtral",),
        also_packs=("llava",),
        claims=_is_pixtral,
        declines=lambda model: model.processor_class not in ("", "PixtralProcessor"),
        models="Mistral 3 and Pixtral",
        takes=(IMAGE,),
    )
]

SPELLINGS = Spellings(tags={IMAGE: (r"\[IMG\](?![^\n]{0,2000}\[/IMG\])",)})
