"""Gemma 3: the picture stretched to a square, and with pan-and-scan, strips of it too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, settings, tiling
from loadstone.chat.families.layout import Layout, MediumShape, Overrides, VisionInput
from loadstone.chat.families.outputs import Output, PerToken
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration, TokenIds
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Settings
from loadstone.errors import UsageError
from loadstone.media.arrangement import PLANES
from loadstone.media.steps import Crop, Resize, Size, View
from loadstone.tensors.frameworks import Array

_LEAST_SIDE, _MOST_STRIPS, _LEAST_ASPECT = 256, 4, 1.2
# transformers' processor puts these in place of the saved ones.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": _LEAST_SIDE,
    "pan_and_scan_max_num_crops": _MOST_STRIPS,
    "pan_and_scan_min_ratio_to_activate": _LEAST_ASPECT,
}


@dataclass(frozen=True, kw_only=True)
class Gemma3(Family):
    size: Size
    tokens: int
    block: str
    """The text for one picture."""
    split: bool

    def lay_out(self, medium: MediumShape) -> Layout:
        stretch = Resize(*self.size, self.input_of(IMAGE).filter)
        _, most = tiling.tile_range((1, _MOST_STRIPS), medium.bounds, self.size)
        strips = _strips(medium.size, most) if self.split else []
        first = geometry.downscale(medium.size, medium.bounds, self.size[0] * self.size[1])
        views = View((*first, stretch)), *(View((strip, stretch)) for strip in strips)
        text, crops = self.block, " ".join([self.block] * len(strips))
        if strips:  # The model was trained on these very words.
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return Layout(views, text, (self.tokens,) * len(views))

    def token_fields(self, input_ids: Array, ids: TokenIds) -> Mapping[str, ArrayLike]:
        return {"token_type_ids": input_ids == ids[self.input_of(IMAGE).token]}

    def row_positions(self, row: Mapping[str, Array], boundaries: Array) -> Array:
        return positions_for_blocks(row["position_ids"], row["token_type_ids"], boundaries)

    def override_settings(self) -> Mapping[str, Settings]:
        """transformers turns pan-and-scan on only for an argument of the call."""
        return {} if self.split else {"split_images": {"image": {"do_pan_and_scan": False}}}

    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "tokens": self.tokens, "block": self.block, "split": self.split}


def positions_for_blocks(restarting: Array, types: Array, boundaries: Array) -> Array:
    """Positions for a packed row in which the tokens of each image attend both ways.

    In sliding layers, transformers takes a token's position as its index into `types`. Restarts would give
    every sample the blocks of the first, and let text see its future. So each token gets its own index,
    counted from the row's start and from its end by turns. The jumps still divide the samples, and rotary
    attention depends only on distances.
    """
    if np.array_equal(types[0, restarting[0]], types[0]):
        return restarting
    from_end = (np.arange(len(boundaries) - 1) % 2).repeat(np.diff(boundaries))
    positions: Array = np.arange(len(from_end)) - len(from_end) * from_end
    return positions[None]


def _strips(size: Size, most: int) -> list[Crop]:
    """Nearly square pieces along the longer side. The last may be a little shorter."""
    longer, shorter = max(size), min(size)
    count = min(max(min(math.floor(longer / shorter + 0.5), longer // _LEAST_SIDE), 2), most)
    length = math.ceil(longer / count)
    if count < 2 or longer / shorter < _LEAST_ASPECT or min(length, shorter) < _LEAST_SIDE:
        return []
    spans = [(start, min(length, longer - start)) for start in range(0, longer, length)]
    if size[0] >= size[1]:
        return [Crop(start, 0, span, shorter) for start, span in spans]
    return [Crop(0, start, shorter, span) for start, span in spans]


def load_gemma3(model: Pretrained, overrides: Overrides) -> Gemma3:
    image = model.image
    if image.flag("do_pan_and_scan", False) and overrides.split_images is None:
        raise UsageError(
            f"{image.where}: do_pan_and_scan is true, but transformers follows it only as an argument "
            "of each call. Pass split_images=True for pan-and-scan, or split_images=False."
        )
    settings.require(image, do_resize=True, **(_PAN_AND_SCAN if overrides.split_images else {}))
    settings.without_effect(image, "image_seq_length", *_PAN_AND_SCAN)
    start, end = model.token("boi_token") or "<start_of_image>", model.token("eoi_token") or "<end_of_image>"
    token = model.token("image_token") or "<image_soft_token>"
    return Gemma3(
        name="gemma3",
        placeholders=MediaTokens(image=start, slots=(token,), control=(end,)),
        packing=BY_POSITIONS,
        image=VisionInput(
            token=token,
            arrangement=PLANES,
            normalization=settings.read_normalization(image, settings.HALVES),
            filter=settings.read_filter(image, 2),
        ),
        outputs={"token_type_ids": Output(np.int64, PerToken())},
        size=tiling.read_sides(image, model.vision.integer("image_size", 224)),
        tokens=model.processor.integer("image_seq_length", model.config.integer("mm_tokens_per_image", 256)),
        block=f"\n\n{start}{token}{end}\n\n",
        split=bool(overrides.split_images),
    )


FAMILIES = [
    Registration(
        "gemma3", load_gemma3, ("gemma3",), overrides=("split_images",), models="Gemma 3", takes=(IMAGE,)
    )
]

SPELLINGS = Spellings(
    tags={IMAGE: (r"<start_of_image>(?:(?:<image_soft_token>)*<end_of_image>)?|(?:<image_soft_token>)+",)},
    marks=("<end_of_image>",),
)
