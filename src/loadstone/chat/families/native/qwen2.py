"""Qwen2-VL and Qwen2.5-VL: rows of patches at a size near the image's own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, grids
from loadstone.chat.families.frames import FrameSettings, bounded_count, stretch_starts
from loadstone.chat.families.grounding import BoxFormat
from loadstone.chat.families.layout import (
    Bounds,
    Layout,
    MediumShape,
    Overrides,
    ResizedShape,
    Sampling,
    VisionInput,
)
from loadstone.chat.families.outputs import Output
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Registration
from loadstone.chat.families.settings import CLIP, without_effect
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.media.pixels import Normalization
from loadstone.media.steps import Resize, View
from loadstone.media.video import sample
from loadstone.tensors.frameworks import Array

IMAGE_RANGE = 56 * 56, 1280 * 28 * 28
PACKED_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
WRAPPER = "<|vision_start|>", "<|vision_end|>"
_BOXES = BoxFormat(
    scale=1000,
    name_tokens=("<|object_ref_start|>", "<|object_ref_end|>"),
    box_tokens=("<|box_start|>", "<|box_end|>"),
    box="({},{}),({},{})",
    point="({},{})",
)
JSON_BOXES = replace(_BOXES, json_keys=("bbox_2d", "point_2d"))
_VIDEO_RANGE = 128 * 28 * 28, 768 * 28 * 28
_SECONDS = "second_per_grid_ts"


@dataclass(frozen=True)
class FrameRate:
    """How many frames to take of a video."""

    asked: FrameSettings
    least: int
    most: int

    @classmethod
    def read(cls, video: Section, asked: FrameSettings) -> "FrameRate":
        if asked.num_frames and video.get("fps") is None:
            asked = replace(asked, fps=None)
        return cls(asked, video.integer("min_frames", 4), video.integer("max_frames", 768))

    def count(self, sampling: Sampling, multiple: int) -> int:
        (fps, count), total = self.asked.wanted(sampling), len(sampling.window)
        if count:
            return bounded_count(max(round(count / multiple), 1) * multiple, sampling)
        if not (fps or self.asked.samples):
            return bounded_count(total, sampling)
        least = math.ceil((sampling.min_frames or self.least) / multiple) * multiple
        wanted = max(sampling.seconds * fps if fps else total, least)
        most = sampling.max_frames or max(self.most, least if sampling.min_frames else 1)
        return max(int(min(wanted, most, total) // multiple) * multiple, 1)

    def describe(self) -> dict[str, Any]:
        usual = self.asked.samples and self.asked.fps
        return {"fps": self.asked.fps, "least": self.least, "most": self.most} | (
            {} if usual else self.asked.describe()
        )


@dataclass(frozen=True, kw_only=True)
class Qwen2(grids.MRopeFamily):
    image_range: tuple[int, int]
    video_range: tuple[int, int]
    video_tokens: int | None
    """The model's context, of which one video may take nine tenths. None for no such bound."""
    rate: FrameRate
    as_transformers: bool
    """Whether frames are chosen as its sampler does, and not as qwen-vl-utils does."""

    def lay_out(self, medium: MediumShape) -> Layout:
        if medium.times is None:
            return lay_out_still(medium, self.input_of(IMAGE), self.image_range)
        video, frames, bounds = self.input_of(VIDEO), len(medium.times), medium.bounds
        unit, temporal = video.unit, video.arrangement.temporal
        low, high = bounds.within(*self.video_range)
        share = high
        if bounds.total_pixels:
            share = min(high, max(bounds.total_pixels * temporal // frames, 1))
        elif self.video_tokens:
            total = int(self.video_tokens * unit * unit * 0.9) * temporal
            share = max(min(high, total // frames), int(low * 1.05))
        size = geometry.unresized(medium, video) or (
            geometry.fit_area(medium.size, unit, low, share)
            if bounds.is_plain(*self.video_range)
            else geometry.fit_under(medium.size, unit, min(low, share), min(high, share))
        )
        tokens = math.ceil(frames / temporal) * geometry.tokens_of(size, video)
        return Layout((View((Resize(*size, video.filter),)),), video.token, (tokens,))

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        count = self.rate.count(sampling, self.input_of(VIDEO).arrangement.temporal)
        return (stretch_starts if self.as_transformers else sample)(sampling.window, count)

    def video_grids(self, sample: Mapping[str, Array]) -> Iterator[grids.TokenGrid]:
        return grids.token_grids(sample, "video_grid_thw", self.input_of(VIDEO))

    def bounds_settings(self, bounds: Bounds) -> Settings:
        return {
            "image": range_settings(bounds, self.image_range),
            "video": range_settings(bounds, self.video_range),
        }

    def override_settings(self) -> Mapping[str, Settings]:
        return patch_settings(self)

    def settings(self) -> dict[str, Any]:
        return {
            "image_range": self.image_range,
            "video_range": self.video_range,
            "video_tokens": self.video_tokens,
            "rate": self.rate.describe() | ({"sampler": "transformers"} if self.as_transformers else {}),
        }


@dataclass(frozen=True, kw_only=True)
class Qwen2_5(Qwen2):
    """A video's positions in time follow its seconds."""

    tokens_per_second: float

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        seconds = self.input_of(VIDEO).arrangement.temporal * medium.seconds / medium.frames
        return {
            **super().medium_fields(medium),
            **({_SECONDS: [seconds]} if medium.modality is VIDEO else {}),
        }

    def video_grids(self, sample: Mapping[str, Array]) -> Iterator[grids.TokenGrid]:
        for at, (steps, down, across, interval) in enumerate(super().video_grids(sample)):
            if _SECONDS in sample:
                interval = np.float32(self.tokens_per_second) * np.float32(sample[_SECONDS][at])
            yield steps, down, across, interval

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"tokens_per_second": self.tokens_per_second}


def lay_out_still(medium: MediumShape, image: VisionInput, own_range: tuple[int, int]) -> Layout:
    fit = geometry.fit_area if medium.bounds.is_plain(*own_range) else geometry.fit_under
    size = geometry.unresized(medium, image) or fit(
        medium.size, image.unit, *medium.bounds.within(*own_range)
    )
    return Layout((View((Resize(*size, image.filter),)),), image.token, (geometry.tokens_of(size, image),))


def read_tokens(model: Pretrained, overrides: Overrides) -> MediaTokens:
    stock = model.token("image_token") or "<|image_pad|>"
    return MediaTokens(
        image=overrides.image_token or stock,
        video=model.token("video_token") or "<|video_pad|>",
        stock_image=stock,
        image_wrapper=WRAPPER,
        video_wrapper=WRAPPER,
        videos="video",
        control=WRAPPER,
    )


def read_inputs(
    model: Pretrained, overrides: Overrides, normalization: Normalization, patch: int
) -> dict[str, Any]:
    """The fields `placeholders`, `image` and `video` of a family."""
    tokens = read_tokens(model, overrides)
    image, video = (
        grids.read_input(model, overrides, token, modality, normalization=normalization, patch=patch)
        for token, modality in ((tokens.image, IMAGE), (tokens.video, VIDEO))
    )
    return {"placeholders": tokens, "image": image, "video": video}


def read_range(section: Section, default: tuple[int, int]) -> tuple[int, int]:
    """The least and the most area, which have three spellings. The top-level one wins."""
    size = section.section("size")

    def bound(name: str, edge: str, fallback: int, least: int) -> int:
        inner = size.integer(edge, size.integer(name, fallback, least=least), least=least)
        return section.integer(name, inner, least=least)

    return bound("min_pixels", "shortest_edge", default[0], 0), bound(
        "max_pixels", "longest_edge", default[1], 1
    )


def range_settings(bounds: Bounds, own: tuple[int, int]) -> dict[str, Any]:
    """In both spellings, since the versions of transformers and vLLM differ in which one wins."""
    low, high = bounds.within(*own)
    low = max(low, 1)  # transformers takes 0 for no setting.
    return {"size": {"shortest_edge": low, "longest_edge": high}, "min_pixels": low, "max_pixels": high}


def patch_settings(family: grids.GridFamily) -> dict[str, Settings]:
    patches = family.input_of(IMAGE).arrangement
    values = {
        "patch_size": patches.patch,
        "merge_size": patches.merge,
        "temporal_patch_size": patches.temporal,
    }
    settings: dict[str, Settings] = {
        key: {"image": {key: own}, "video": {key: own}} for key, own in values.items()
    }
    return settings | {"image_token": {"tokenizer": {"image_token": family.placeholders.image}}}


def read_settings(
    model: Pretrained, overrides: Overrides, normalization: Normalization = CLIP, patch: int = 14
) -> dict[str, Any]:
    video, asked = model.video, FrameSettings.read(model.video, samples=False)
    as_transformers = asked.samples
    if as_transformers:
        asked = replace(asked, samples=bool(asked.fps or asked.num_frames))
    else:
        # transformers saves its default, off, since qwen-vl-utils has already chosen the frames.
        asked = FrameSettings(True, asked.fps or 2.0, asked.num_frames)
    without_effect(video, "max_video_tokens")
    capped = video.flag("cap_pixels_per_frame", True)
    return read_inputs(model, overrides, normalization, patch) | {
        "packing": BY_POSITIONS,
        "image_range": read_range(model.image, IMAGE_RANGE),
        "video_range": read_range(video, _VIDEO_RANGE),
        "video_tokens": video.integer("max_video_tokens", 128_000) if capped else None,
        "rate": FrameRate.read(video, asked),
        "as_transformers": as_transformers,
    }


def load_qwen2(model: Pretrained, overrides: Overrides) -> Qwen2:
    return Qwen2(name="qwen2-vl", box_format=_BOXES, **read_settings(model, overrides))


def load_qwen2_5(model: Pretrained, overrides: Overrides) -> Qwen2:
    shared = read_settings(model, overrides)
    video = shared.pop("video")
    return Qwen2_5(
        name="qwen2.5-vl",
        box_format=replace(JSON_BOXES, scale=None),
        video=replace(video, fields={**video.fields, _SECONDS: Output(np.float32, required=False)}),
        assumed_fps=shared["rate"].asked.fps or 2.0,
        # A config without the setting gets transformers' default. The published models all have 2.
        tokens_per_second=model.vision.number("tokens_per_second", 4.0 if model.config else 2.0),
        **shared,
    )


_SHARED: dict[str, Any] = {"overrides": grids.PATCH_OVERRIDES, "also_packs": PACKED_TYPES}
FAMILIES = [
    Registration("qwen2-vl", load_qwen2, ("qwen2_vl",), models="Qwen2-VL", **_SHARED),
    Registration(
        "qwen2.5-vl", load_qwen2_5, ("qwen2_5_vl",), models="Qwen2.5-VL", processors=("Qwen2VL",), **_SHARED
    ),
]

SPELLINGS = Spellings(
    tags={
        IMAGE: (
            r"<\|vision_start\|>(?:<\|image_pad\|>|<image>)+<\|vision_end\|>|(?:<\|image_pad\|>)+",
            r"<\|vision_bos\|><\|IMAGE\|><\|vision_eos\|>|<\|IMAGE\|>",
        ),
        VIDEO: (
            r"<\|vision_start\|>(?:<\|video_pad\|>|<video>)+<\|vision_end\|>|(?:<\|video_pad\|>)+",
            r"<\|vision_bos\|><\|VIDEO\|><\|vision_eos\|>|<\|VIDEO\|>",
        ),
        AUDIO: (
            r"<\|audio_bos\|>(?:<\|AUDIO\|>|<audio>)+<\|audio_eos\|>|(?:<\|AUDIO\|>)+",
            r"<\|audio_start\|>(?:<\|audio_pad\|>|<audio>)+<\|audio_end\|>|(?:<\|audio_pad\|>)+",
        ),
    },
    marks=(r"<\|(?:vision|audio)_(?:start|end|bos|eos)\|>",),
    inline_paths=(r"<\|vision_start\|>([^<>\n]+)<\|vision_end\|>",),
)
