"""Muse Glimmer: rows of patches in reading order, on the grid that keeps the picture's aspect best."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from loadstone.chat.families import geometry, grids, settings
from loadstone.chat.families.frames import FrameSettings, bounded
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, Overrides, Sampling
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Registration
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Settings
from loadstone.media.steps import Resize, Size, View

_IMAGE, _IMAGE_START, _IMAGE_END = "<|patch|>", "<|image_start|>", "<|image_end|>"
_VIDEO, _VIDEO_START, _VIDEO_END = "<|video|>", "<|vid_start|>", "<|vid_end|>"
_SEPARATOR = "<|vid_frame_separator|>"
# str.format would follow attributes, and a token in the text would reach the prompt.
_PLAIN_FORMAT = re.compile(r"[^{}<>]*(\{timestamp(:0?\d{0,2}(\.\d)?[fg]?)?\}[^{}<>]*)?")


@dataclass(frozen=True, kw_only=True)
class MuseGlimmer(grids.GridFamily):
    image_tokens: int
    frame_tokens: int
    """The most tokens of an image, and of a time step."""
    frames: FrameSettings
    """num_frames is the most that are taken at the rate."""
    stamp_format: str

    def lay_out(self, medium: MediumShape) -> Layout:
        vision = self.input_of(medium.modality)
        most = self.frame_tokens if medium.times else self.image_tokens
        low, high = geometry.area_range(medium, vision, most * vision.unit**2)
        size = geometry.unresized(medium, vision) or _closest_grid(
            geometry.grown_to(medium.size, low), vision.unit, max(high // vision.unit**2, 1)
        )
        views, tokens = (View((Resize(*size, vision.filter),)),), geometry.tokens_of(size, vision)
        if medium.times is None:
            return Layout(views, _IMAGE_START + _IMAGE + _IMAGE_END, (tokens,))
        times = medium.times[:: vision.arrangement.temporal]
        steps = (self.stamp_format.format(timestamp=float(time)) + _VIDEO for time in times)
        return Layout(views, _VIDEO_START + _SEPARATOR.join(steps) + _VIDEO_END, (tokens,) * len(times))

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        window, temporal = sampling.window, self.input_of(VIDEO).arrangement.temporal
        fps = sampling.fps or self.frames.fps
        if not (sampling.fps or self.frames.samples):
            return bounded(window, sampling)
        at_rate = int(len(window) * fps / sampling.source_fps) if fps else len(window)
        count = min(at_rate, sampling.max_frames or self.frames.num_frames or at_rate, len(window))
        count = min(max(count // temporal * temporal, temporal), len(window))
        return bounded([window[at] for at in _even_steps(len(window) - 1, count)], sampling)

    def bounds_settings(self, bounds: Bounds) -> Settings:
        if not bounds.max_pixels:
            return {}
        tokens = max(bounds.max_pixels // self.input_of(IMAGE).unit ** 2, 1)
        return {"image": {"max_image_tokens": tokens}, "video": {"max_video_frame_tokens": tokens}}

    def settings(self) -> dict[str, Any]:
        return self.frames.describe() | {
            "max_image_tokens": self.image_tokens,
            "max_video_frame_tokens": self.frame_tokens,
            "frame_timestamp_format": self.stamp_format,
        }


def _closest_grid(size: Size, unit: int, most: int) -> Size:
    across, down = size[0] / unit, size[1] / unit
    if across * down > most:
        ratio = across / down
        down = (most / ratio) ** 0.5
        across = down * ratio
    # A tie goes to the grid that comes first in a set of (down, across), as it does in transformers.
    near = set(product((math.floor(down), math.ceil(down)), (math.floor(across), math.ceil(across))))
    fitting = [grid for grid in near if min(grid) >= 1 and grid[0] * grid[1] <= most]
    fallback = max(round(down), 1), max(round(across), 1)
    rows, columns = min(
        fitting, key=lambda grid: abs(grid[0] / grid[1] - size[1] / size[0]), default=fallback
    )
    return columns * unit, rows * unit


def _even_steps(last: int, count: int) -> list[int]:
    """torch.linspace, truncated. It works in float32, from each end to the middle, and rounds once."""
    step, at = float(np.float32(last) / np.float32(max(count - 1, 1))), np.arange(count)
    values = np.where((at < count // 2) | (count == 1), step * at, last - step * (count - 1 - at))
    return list(values.astype(np.float32).astype(int).tolist())


def load(model: Pretrained, overrides: Overrides) -> MuseGlimmer:
    stamp_format = model.video.text("frame_timestamp_format") or "Time: {timestamp:.1f}s"
    if not _PLAIN_FORMAT.fullmatch(stamp_format):
        raise settings.unsupported(model.video, "frame_timestamp_format")
    shared: dict[str, Any] = {"normalization": settings.HALVES, "pattern": "(n h w) (t c y x)", "resample": 1}
    frames = FrameSettings.read(model.video, fps=2.0, num_frames=96)
    return MuseGlimmer(
        name="muse-glimmer",
        placeholders=MediaTokens(
            image=_IMAGE,
            video=_VIDEO,
            videos="video",
            control=(_IMAGE_START, _IMAGE_END, _VIDEO_START, _VIDEO_END, _SEPARATOR),
        ),
        packing=BY_POSITIONS,
        image=grids.read_input(model, overrides, _IMAGE, IMAGE, **shared),
        video=grids.read_input(model, overrides, _VIDEO, VIDEO, **shared),
        assumed_fps=frames.fps or 2.0,
        image_tokens=model.image.integer("max_image_tokens", 4096),
        frame_tokens=model.video.integer("max_video_frame_tokens", 144),
        frames=frames,
        stamp_format=stamp_format,
    )


FAMILIES = [Registration("muse-glimmer", load, ("muse_glimmer",), models="Muse Glimmer")]

SPELLINGS = Spellings(
    tags={IMAGE: (r"<\|image_start\|>(?:<\|patch\|>|<image>)+<\|image_end\|>|(?:<\|patch\|>)+",)},
    marks=(r"<\|(?:image|vid)_(?:start|begin|end)\|>",),
)
