"""LLaVA-OneVision: a lone image is tiled as in LLaVA-NeXT. One of several, or a frame, is a single tile."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, settings, tiling
from loadstone.chat.families.frames import FrameSettings
from loadstone.chat.families.layout import Layout, MediumShape, Overrides, ResizedShape, Sampling, VisionInput
from loadstone.chat.families.native import llava_next
from loadstone.chat.families.outputs import Output, Shape
from loadstone.chat.families.protocol import Registration
from loadstone.chat.modalities import IMAGE
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section
from loadstone.errors import UsageError
from loadstone.media.steps import Pad, Resize, Size, View, pad_to_square, size_after

_COUNTS = "batch_num_images"
_GRIDS = [(columns, rows) for rows, columns in product(range(1, 7), repeat=2)]


@dataclass(frozen=True, kw_only=True)
class LlavaOnevision(llava_next.LlavaNext):
    most_tiles: int
    """The model shrinks the grid of tokens to about so many tiles' worth."""
    pad_color: tuple[int, int, int]
    frame_size: Size
    frames: FrameSettings

    def lay_out(self, medium: MediumShape) -> Layout:
        if medium.times is None and medium.count == 1:
            return super().lay_out(medium)
        vision = self.input_of(medium.modality)
        first = geometry.downscale(medium.size, medium.bounds, self.tile**2)
        if medium.times is not None:
            tokens = len(medium.times) * math.ceil(self.patches / 2) ** 2 + 1
            return Layout((View((*first, Resize(*self.frame_size, vision.filter))),), vision.token, (tokens,))
        square = pad_to_square(*size_after(medium.size, first))
        pad = Pad(square.left, square.top, square.width, square.height, self.pad_color)
        view = View((*first, pad, Resize(self.tile, self.tile, vision.filter)))
        return Layout((view,), vision.token, (self.overview_tokens + 1,), notes=medium.size)

    def lay_out_all(self, media: Sequence[MediumShape]) -> Iterator[Layout]:
        counts = [len(medium.times) for medium in media if medium.times is not None]
        for medium in media:
            if medium.times is not None and len(medium.times) != counts[0]:
                raise UsageError(
                    f"it has {len(medium.times)} frames and the first video has {counts[0]}, but the model "
                    "takes videos of one length. Give them the same num_frames."
                )
            yield self.lay_out(medium)

    def token_grid(self, size: Size, canvas: Size) -> Size:
        columns, rows = super().token_grid(size, canvas)
        excess = math.sqrt(rows * columns / (self.most_tiles * self.patches**2))
        return (int(columns // excess), int(rows // excess)) if excess > 1.1 else (columns, rows)

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        return self.frames.choose(sampling)

    def sample_fields(self, media: Sequence[ResizedShape]) -> Mapping[str, ArrayLike]:
        images = sum(medium.modality is IMAGE for medium in media)
        return {_COUNTS: [images]} if images else {}

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        if key != self.input_of(IMAGE).key:
            return None
        lone = [count == 1 for count in batch[_COUNTS].tolist() for _ in range(count)]
        tiled = super().pixel_extents(key, batch) or ()
        return [extent if is_lone else (1,) for extent, is_lone in zip(tiled, lone, strict=True)]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "most_tiles": self.most_tiles,
            "pad_color": self.pad_color,
            "frame_size": self.frame_size,
            "frames": self.frames.describe(),
        }


def load_llava_onevision(model: Pretrained, overrides: Overrides) -> LlavaOnevision:
    image, video, processor = model.image, model.video, model.processor
    token = llava_next.read_token(model, "image_token", "<image>")
    video_token = llava_next.read_token(model, "video_token", "<video>")
    shared = llava_next.read_tiling(model, token, 384, _GRIDS)
    settings.require(image, do_resize=True, do_pad=True)
    settings.require(video, do_resize=True, do_center_crop=False, do_pad=True)
    tokens = processor.integer(
        "num_image_tokens", (shared["tile"] // model.vision.integer("patch_size", 14)) ** 2
    )
    # The mean is the colour of the padding, also where the pixels are not normalised.
    mean = settings.read_normalization(
        Section(image.where, {"image_mean": image.get("image_mean")}), settings.CLIP
    ).mean
    red, green, blue = (int(value * 255) for value in mean)
    return LlavaOnevision(
        name="llava-onevision",
        placeholders=MediaTokens(image=token, video=video_token, videos="video"),
        **shared,
        video=VisionInput(
            token=video_token,
            key="pixel_values_videos",
            arrangement=llava_next.ENTRY,
            normalization=settings.read_normalization(video, settings.CLIP),
            filter=settings.read_filter(video, 3),
        ),
        outputs={_COUNTS: Output(np.int64)},
        patches=math.isqrt(tokens),
        overview_tokens=tokens - llava_next.drops_class_token(model),
        most_tiles=_read_most_tiles(model),
        pad_color=(red, green, blue),
        frame_size=tiling.read_sides(video, shared["tile"]),
        frames=FrameSettings.read(video, samples=False),
    )


def _read_most_tiles(model: Pretrained) -> int:
    key = "vision_aspect_ratio"
    section = model.processor if model.processor.text(key) else model.config
    found = re.fullmatch(r"anyres_max_([1-9]\d{0,3})", section.text(key) or "anyres_max_9")
    if not found:
        raise section.wrong(key, "anyres_max_ and a number")
    return int(found[1])


FAMILIES = [
    Registration("llava-onevision", load_llava_onevision, ("llava_onevision",), models="LLaVA-OneVision")
]
