"""Kimi K2.5: pictures keep their size up to a limit, and are padded to whole tokens."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, grids, settings
from loadstone.chat.families.frames import FrameSettings
from loadstone.chat.families.layout import (
    Bounds,
    Layout,
    MediumShape,
    Overrides,
    ResizedShape,
    Sampling,
    VisionInput,
)
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Registration
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.media.steps import Pad, Resize, Size, Step, View, size_after

_BEGIN, _CONTENT, _END = "<|media_begin|>", "<|media_content|>", "<|media_end|>"


@dataclass(frozen=True, kw_only=True)
class KimiK25(grids.GridFamily):
    image_limits: tuple[int, int]
    video_limits: tuple[int, int]
    """The most patches of a picture, in all and along a side."""
    chunk: int
    """How many frames the model pools into the tokens of one."""
    frames: FrameSettings

    def lay_out(self, medium: MediumShape) -> Layout:
        vision = self.input_of(medium.modality)
        steps = () if geometry.unresized(medium, vision) else self._steps(medium, vision)
        tokens = geometry.tokens_of(size_after(medium.size, steps), vision)
        if medium.times is None:
            return Layout((View(steps),), vision.token, (tokens,))
        starts = medium.times[:: self.chunk]
        text = "".join(f"{_stamp(start)}{_BEGIN}video{_CONTENT}{vision.token}{_END}" for start in starts)
        return Layout((View(steps),), text, (tokens,) * len(starts))

    def _steps(self, medium: MediumShape, vision: VisionInput) -> tuple[Step, ...]:
        (most, longest), patch = (
            self.video_limits if medium.times else self.image_limits,
            vision.arrangement.patch,
        )
        width, height = geometry.grown_to(medium.size, medium.bounds.min_pixels)
        patches, side = max(width // patch, 1) * max(height // patch, 1), longest * patch
        scale = min(1.0, math.sqrt(most / patches), side / height, side / width)
        size = min(max(int(width * scale), 1), side), min(max(int(height * scale), 1), side)
        ceiling = medium.bounds.ceiling(steps=math.ceil(len(medium.times or ()) / self.chunk))
        if ceiling and math.prod(_whole_units(size, vision.unit)) > ceiling:
            size = geometry.round_down(size, vision.unit, min(ceiling, math.prod(size)))
        return Resize(*size, vision.filter), Pad(0, 0, *_whole_units(size, vision.unit))

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        return self.frames.choose(sampling)

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        if medium.modality is IMAGE:
            return super().medium_fields(medium)
        frames, down, across = self.grid_of(medium)
        chunks = range(0, frames, self.chunk)
        return {"video_grid_thw": [(min(self.chunk, frames - start), down, across) for start in chunks]}

    def bounds_settings(self, bounds: Bounds) -> Settings:
        if not bounds.max_pixels:
            return {}
        patches = max(bounds.max_pixels // self.input_of(IMAGE).arrangement.patch ** 2, 1)
        limits = {"image": self.image_limits, "video": self.video_limits}
        return {section: {"max_patches": min(patches, most)} for section, (most, _) in limits.items()}

    def settings(self) -> dict[str, Any]:
        limits = {"image_limits": self.image_limits, "video_limits": self.video_limits}
        return limits | {"temporal_patch_size": self.chunk} | self.frames.describe()


def _whole_units(size: Size, unit: int) -> Size:
    return size[0] + -size[0] % unit, size[1] + -size[1] % unit


def _stamp(seconds: float) -> str:
    return f"{time.strftime('%H:%M:%S', time.gmtime(seconds))}.{int(seconds % 1 * 1000):03d}"


def _read_limits(section: Section, most: int) -> tuple[int, int]:
    size = section.section("size")
    if size.get("max_height") != size.get("max_width") or (size and size.get("max_height") is None):
        raise section.wrong("size", "an object with equal max_height and max_width")
    return section.integer("max_patches", most), size.integer("max_height", 512)


def load(model: Pretrained, overrides: Overrides) -> KimiK25:
    tokens = MediaTokens(
        image=model.token("image_token") or "<|media_pad|>",
        video=model.token("video_token") or "<|kimi_k25_video_placeholder|>",
        image_wrapper=(f"{_BEGIN}image{_CONTENT}", _END),
        videos="video",
        control=(_BEGIN, _CONTENT, _END),
    )
    shared: dict[str, Any] = {"normalization": settings.HALVES, "pattern": "(n h w) c y x"}
    frames = FrameSettings.read(model.video, fps=2.0)
    return KimiK25(
        name="kimi-k2.5",
        placeholders=tokens,
        packing=BY_POSITIONS,
        image=grids.read_input(model, overrides, tokens.image, IMAGE, **shared),
        video=grids.read_input(model, overrides, tokens.video, VIDEO, **shared),
        assumed_fps=frames.fps or 2.0,
        image_limits=_read_limits(model.image, 16_384),
        video_limits=_read_limits(model.video, 4096),
        chunk=model.video.integer("temporal_patch_size", 4),
        frames=frames,
    )


FAMILIES = [Registration("kimi-k2.5", load, ("kimi_k25",), models="Kimi K2.5", is_published_with_code=True)]

SPELLINGS = Spellings(
    tags={
        IMAGE: (r"<\|media_(?:start|begin)\|>image<\|media_content\|>(?:<\|media_pad\|>)+<\|media_end\|>",),
        VIDEO: (r"<\|kimi_k25_video_placeholder\|>",),
    },
    marks=(r"<\|media_(?:start|begin|end|pad)\|>",),
)
