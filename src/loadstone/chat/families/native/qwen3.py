"""Qwen3-VL: images as in Qwen2-VL, and videos as a series of timestamped steps that share one area."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.chat.families import geometry, grids
from loadstone.chat.families.frames import FrameSettings
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, Overrides, Sampling
from loadstone.chat.families.native import qwen2
from loadstone.chat.families.packing import BY_POSITIONS, Packing
from loadstone.chat.families.protocol import Registration
from loadstone.chat.families.settings import HALVES, without_effect
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.media.steps import Resize, View
from loadstone.media.video import sample

_VIDEO_RANGE = 128 * 32 * 32, 768 * 32 * 32
_IMAGE_TOKEN_ID = "151655"


@dataclass(frozen=True, kw_only=True)
class Qwen3(grids.MRopeFamily):
    image_range: tuple[int, int]
    video_range: tuple[int, int]
    """For the area of all frames together."""
    frame_tokens: int | None
    """The most tokens of one time step, where the settings ask for cap_pixels_per_frame."""
    rate: qwen2.FrameRate

    def lay_out(self, medium: MediumShape) -> Layout:
        if medium.times is None:
            return qwen2.lay_out_still(medium, self.input_of(IMAGE), self.image_range)
        video, frames, (low, high) = self.input_of(VIDEO), len(medium.times), self.video_range
        if self.frame_tokens:
            high = frames * max(min(self.frame_tokens * video.unit**2, high // frames), int(low * 1.05))
        size = geometry.unresized(medium, video) or grids.fit_together(medium, video, frames, low, high)
        temporal, block = video.arrangement.temporal, video.token.join(qwen2.WRAPPER)
        times = [*medium.times, *[medium.times[-1]] * (-frames % temporal)]
        starts = range(0, len(times), temporal)
        text = "".join(f"<{(times[at] + times[at + temporal - 1]) / 2:.1f} seconds>{block}" for at in starts)
        runs = (geometry.tokens_of(size, video),) * len(starts)
        return Layout((View((Resize(*size, video.filter),)),), text, runs, wrapped=True)

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        return sample(sampling.window, self.rate.count(sampling, 1))

    def bounds_settings(self, bounds: Bounds) -> Settings:
        settings = {"image": qwen2.range_settings(bounds, self.image_range)}
        if bounds.max_pixels:
            tokens = max(bounds.max_pixels // self.input_of(VIDEO).unit ** 2, 1)
            settings["video"] = {
                "cap_pixels_per_frame": True,
                "max_video_tokens": min(tokens, self.frame_tokens or tokens),
            }
        return settings

    def override_settings(self) -> Mapping[str, Settings]:
        return qwen2.patch_settings(self)

    def settings(self) -> dict[str, Any]:
        return {
            "image_range": self.image_range,
            "video_range": self.video_range,
            "frame_tokens": self.frame_tokens,
            "rate": self.rate.describe(),
        }


def read_qwen3(model: Pretrained, overrides: Overrides, name: str, packing: Packing) -> Qwen3:
    video = model.video
    rate = qwen2.FrameRate.read(video, FrameSettings.read(video, fps=2.0))
    # A top-level range is for single frames, so transformers reads the whole video's from the size alone.
    sized = Section(video.where, {"size": video.get("size")})
    without_effect(video, "min_pixels", "max_pixels", "max_video_tokens", "max_image_size", "max_duration")
    capped = video.flag("cap_pixels_per_frame", False)
    return Qwen3(
        name=name,
        **qwen2.read_inputs(model, overrides, HALVES, 16),
        packing=packing,
        box_format=qwen2.JSON_BOXES,
        assumed_fps=rate.asked.fps or 2.0,
        image_range=qwen2.read_range(model.image, qwen2.IMAGE_RANGE),
        video_range=qwen2.read_range(sized, _VIDEO_RANGE),
        frame_tokens=video.integer("max_video_tokens", 768) if capped else None,
        rate=rate,
    )


def load_qwen3(model: Pretrained, overrides: Overrides) -> Qwen3:
    # Qwen3.5 saves the same processor class, so without config.json only the vocabulary tells them apart.
    is_known = model.config.text("model_type") or model.tokenizer.section("added_tokens_decoder").get(
        _IMAGE_TOKEN_ID
    )
    unknown = Packing(
        refusal="the folder has no config.json to show that the model has only attention layers"
    )
    return read_qwen3(model, overrides, "qwen3-vl", BY_POSITIONS if is_known else unknown)


FAMILIES = [
    Registration(
        "qwen3-vl",
        load_qwen3,
        ("qwen3_vl", "qwen3_vl_moe"),
        overrides=grids.PATCH_OVERRIDES,
        also_packs=qwen2.PACKED_TYPES,
        models="Qwen3-VL, dense and MoE",
        processors=("Qwen2VL",),
    )
]
