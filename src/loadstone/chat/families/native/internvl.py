"""InternVL: a picture is stretched to a grid of tiles, with a thumbnail last. A frame is one tile."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadstone.chat.families import geometry, settings, tiling
from loadstone.chat.families.frames import FrameSettings, bounded_count
from loadstone.chat.families.grounding import BoxFormat
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, Overrides, Sampling, VisionInput
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.errors import UsageError
from loadstone.media.arrangement import PLANES
from loadstone.media.steps import Resize, Size, View


@dataclass(frozen=True, kw_only=True)
class InternVL(Family):
    tile: Size
    tile_tokens: int
    tiles: tuple[int, int]
    """The fewest and the most of an image."""
    block: str
    """The text for one image or frame."""
    frame_size: Size
    frames: FrameSettings
    first_frame: float | None
    """The setting initial_shift. None stands for the middle of the first stretch."""

    def lay_out(self, medium: MediumShape) -> Layout:
        tile, filter = self.tile, self.input_of(medium.modality).filter
        whole = View(
            (*geometry.downscale(medium.size, medium.bounds, math.prod(tile)), Resize(*tile, filter))
        )
        if medium.times is not None:
            if self.frame_size != tile:
                raise UsageError(
                    f"the model's video settings have the size {self.frame_size}, but its tiles have {tile}. "
                    "Make the two equal."
                )
            text = "\n".join(f"Frame{number + 1}: {self.block}" for number in range(len(medium.times)))
            return Layout((whole,), text, (self.tile_tokens,) * len(medium.times))
        grids = tiling.grids_of(*tiling.tile_range(self.tiles, medium.bounds, tile))
        columns, rows = tiling.closest_grid(medium.size, tile, grids)
        if columns == rows == 1:
            return Layout((whole,), self.block, (self.tile_tokens,))
        tiled = View((Resize(columns * tile[0], rows * tile[1], filter),), tile)
        return Layout((tiled, whole), self.block, (self.tile_tokens * (columns * rows + 1),))

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        (fps, count), total = self.frames.wanted(sampling), len(sampling.window)
        count = max(int(sampling.seconds * fps), 1) if fps else count or total
        step = total / min(bounded_count(count, sampling), total)
        first = step / 2 if self.first_frame is None or not self.frames.samples else self.first_frame
        # transformers counts in float32, which rounds a place just below a whole number up to it.
        places = (first + step * np.arange(math.ceil((total - first) / step))).astype(np.float32)
        return [sampling.window[int(at)] for at in places if at < total] or [sampling.window[-1]]

    def bounds_settings(self, bounds: Bounds) -> Settings:
        least, most = tiling.tile_range(self.tiles, bounds, self.tile)
        return {"image": {"min_patches": least, "max_patches": most}}

    def override_settings(self) -> Mapping[str, Settings]:
        return {"split_images": self.bounds_settings(Bounds())}

    def settings(self) -> dict[str, Any]:
        return {
            "tile": self.tile,
            "tile_tokens": self.tile_tokens,
            "tiles": self.tiles,
            "block": self.block,
            "frames": self.frames.describe(),
            "initial_shift": self.first_frame,
        }


def load_internvl(model: Pretrained, overrides: Overrides) -> InternVL:
    image, video = model.image, model.video
    start, end = model.token("start_image_token") or "<img>", model.token("end_image_token") or "</img>"
    token = model.token("context_image_token") or "<IMG_CONTEXT>"
    side = tiling.read_size(model.vision, "image_size") or 384
    tiles = tiling.read_tile_range(image, ("min_patches", "max_patches"), (1, 12))
    # transformers' processor always tiles, and tiles need no further resize.
    settings.without_effect(image, "crop_to_patches", "do_resize")
    settings.require(video, do_resize=True, do_center_crop=False)
    shift = video.read("initial_shift", bool | float, "true, false or a number", True)
    if shift < 0:
        raise video.wrong("initial_shift", "true, false or a number of frames")
    return InternVL(
        name="internvl",
        placeholders=MediaTokens(
            image=token,
            video=model.token("video_token") or "<video>",
            slots=(token,),
            control=(start, end),
            videos="video",
        ),
        packing=BY_POSITIONS,
        box_format=BoxFormat(
            scale=1000,
            name_tokens=("<ref>", "</ref>"),
            box_tokens=("<box>", "</box>"),
            box="[[{}, {}, {}, {}]]",
            point="[[{}, {}]]",
        ),
        image=_read_input(image, token),
        video=_read_input(video, token),
        tile=tiling.read_sides(image, side),
        tile_tokens=model.processor.integer(
            "image_seq_length", model.config.integer("image_seq_length", 256)
        ),
        tiles=(1, 1) if overrides.split_images is False else tiles,
        block=f"{start}{token}{end}",
        frame_size=tiling.read_sides(video, side),
        frames=FrameSettings.read(video, samples=False),
        first_frame=None if shift is True else float(shift),
    )


def _read_input(section: Section, token: str) -> VisionInput:
    normalization, filter = (
        settings.read_normalization(section, settings.CLIP),
        settings.read_filter(section, 3),
    )
    return VisionInput(token=token, arrangement=PLANES, normalization=normalization, filter=filter)


FAMILIES = [
    Registration(
        "internvl",
        load_internvl,
        ("internvl",),
        overrides=("split_images",),
        models="InternVL, in its transformers form",
        processors=("GotOcr2",),
    )
]

SPELLINGS = Spellings(
    tags={
        IMAGE: (r"<img>(?:<IMG_CONTEXT>|<image>)*</img>|(?:<IMG_CONTEXT>)+",),
        VIDEO: (r"(?:<VIDEO_CONTEXT>)+",),
    },
)
