"""GLM-V: Qwen2-VL's patches, with a video as a series of images that are each followed by their time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadstone.chat.families import geometry, grids, settings
from loadstone.chat.families.frames import bounded
from loadstone.chat.families.grounding import BoxFormat
from loadstone.chat.families.layout import Bounds, Layout, MediumShape, Overrides, Sampling, with_room
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Registration, TokenIds
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.media.steps import Resize, View
from loadstone.tensors.frameworks import Array

_IMAGE_WRAPPER = "<|begin_of_image|>", "<|end_of_image|>"
_VIDEO_WRAPPER = "<|begin_of_video|>", "<|end_of_video|>"
_BOXES = BoxFormat(
    scale=1000,
    box_tokens=("<|begin_of_box|>", "<|end_of_box|>"),
    box="[[{},{},{},{}]]",
    point="[[{},{}]]",
    json_keys=("bbox_2d", "point_2d"),
)
_TYPES = ("glm4v", "glm4v_moe", "glm46v")


@dataclass(frozen=True, kw_only=True)
class Glm4v(grids.MRopeFamily):
    """GLM-4.1V and GLM-4.5V."""

    image_range: tuple[int, int]
    video_range: tuple[int, int]
    """Both bound the area of all frames together, and a still fills a time step."""
    samples: bool
    fps: float
    max_duration: float

    def lay_out(self, medium: MediumShape) -> Layout:
        vision = self.input_of(medium.modality)
        frames = len(medium.times) if medium.times else vision.arrangement.temporal
        own_range = self.video_range if medium.times else self.image_range
        size = geometry.unresized(medium, vision) or grids.fit_together(medium, vision, frames, *own_range)
        views, tokens = (View((Resize(*size, vision.filter),)),), geometry.tokens_of(size, vision)
        if medium.times is None:
            return Layout(views, vision.token, (tokens,))
        # Every second time is written, however many frames a step holds.
        steps, times = math.ceil(frames / vision.arrangement.temporal), medium.times[::2]
        stamps = (self.stamp(times[min(step, len(times) - 1)]) for step in range(steps))
        return Layout(
            views, "".join(vision.token.join(_IMAGE_WRAPPER) + s for s in stamps), (tokens,) * steps
        )

    def stamp(self, seconds: float) -> str:
        return str(int(seconds))

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        if not (self.samples or sampling.fps):
            return bounded(sampling.window, sampling)
        places = list(dict.fromkeys(self.frame_places(sampling)))
        return bounded([sampling.window[at] for at in places + places[-1:] * (len(places) % 2)], sampling)

    def frame_places(self, sampling: Sampling) -> Sequence[int]:
        fps, total, seconds = sampling.fps or self.fps, len(sampling.window), sampling.seconds
        if fps > sampling.source_fps and seconds <= self.max_duration:
            return range(total)
        if seconds <= self.max_duration:
            places = [at * sampling.source_fps / fps for at in range(max(int(seconds * fps), 1))]
        elif int(self.max_duration * fps) >= total:
            return range(total)
        else:
            times = np.linspace(0, seconds, max(int(self.max_duration * fps), 1))
            places = (times * sampling.source_fps).tolist()
        return [min(total - 1, math.ceil(place)) for place in places]

    def token_types(self, input_ids: Array, ids: TokenIds) -> Array:
        """A video is made of image tokens, so only the tokens around it tell it apart."""
        opened, closed = (np.cumsum(input_ids == ids[token]) for token in _VIDEO_WRAPPER)
        types: Array = (input_ids == ids[self.placeholders.image]) * (1 + (opened > closed))
        return types

    def bounds_settings(self, bounds: Bounds) -> Settings:
        frames, (low, high) = self.input_of(IMAGE).arrangement.temporal, self.image_range
        low = low if bounds.min_pixels is None else max(bounds.min_pixels * frames, 1)
        high = min(with_room(low, high), (bounds.max_pixels or 2**62) * frames)
        return {"image": {"size": {"shortest_edge": min(low, high), "longest_edge": high}}}

    def settings(self) -> dict[str, Any]:
        return {
            "image_range": self.image_range,
            "video_range": self.video_range,
            "do_sample_frames": self.samples,
            "fps": self.fps,
            "max_duration": self.max_duration,
        }


@dataclass(frozen=True, kw_only=True)
class Glm46v(Glm4v):
    """GLM-4.6V, which writes its times in another way, and takes fewer frames a second of a longer video."""

    def stamp(self, seconds: float) -> str:
        return f"{seconds:.1f} seconds"

    def frame_places(self, sampling: Sampling) -> Sequence[int]:
        if sampling.fps:
            return super().frame_places(sampling)
        total, seconds = len(sampling.window), min(sampling.seconds, 2400)
        rate = (3 if seconds <= 30 else 1 if seconds <= 300 else 0.5) * self.input_of(
            VIDEO
        ).arrangement.temporal
        count = max(min(int(seconds * rate), 640), 1)
        places, due, period = list[int](), 0.0, 1 / sampling.source_fps
        for at in range(total if total >= count else 0):
            if at * period >= due:
                due += 1 / rate
                places.append(at)
                if due >= int(sampling.seconds):
                    break
        last = places[-1] if 0 < len(places) < count else total - 1
        return places if len(places) == count else np.linspace(0, last, count, dtype=int).tolist()


def _read_range(section: Section, most: int) -> tuple[int, int]:
    size = section.section("size")
    return size.integer("shortest_edge", 112 * 112), size.integer("longest_edge", most)


def _load(model: Pretrained, overrides: Overrides, kind: type[Glm4v], name: str) -> Glm4v:
    token, video = model.token("image_token") or "<|image|>", model.video
    settings.without_effect(video, "num_frames", "max_image_size")
    return kind(
        name=name,
        placeholders=MediaTokens(
            image=token,
            video=model.token("video_token") or "<|video|>",
            slots=(token,),
            image_wrapper=_IMAGE_WRAPPER,
            video_wrapper=_VIDEO_WRAPPER,
            videos="video",
            control=(*_IMAGE_WRAPPER, *_VIDEO_WRAPPER),
        ),
        packing=BY_POSITIONS,
        box_format=_BOXES,
        image=grids.read_input(model, overrides, token, IMAGE, normalization=settings.CLIP),
        video=grids.read_input(model, overrides, token, VIDEO, normalization=settings.CLIP),
        assumed_fps=2.0,
        image_range=_read_range(model.image, 28 * 28 * 15_000),
        video_range=_read_range(video, 28 * 28 * 60_000),
        samples=video.flag("do_sample_frames", True),
        fps=video.number("fps", 2.0),
        max_duration=video.number("max_duration", 300.0),
    )


FAMILIES = [
    Registration(
        "glm4v",
        lambda model, overrides: _load(model, overrides, Glm4v, "glm4v"),
        ("glm4v", "glm4v_moe"),
        other_names=("glm-v", "glm-4.1v", "glm-4.5v"),
        models="GLM-4.1V and GLM-4.5V",
    ),
    Registration(
        "glm4.6v",
        lambda model, overrides: _load(model, overrides, Glm46v, "glm4.6v"),
        ("glm46v",),
        also_packs=_TYPES,
        # Its folders may have the model type of the earlier ones.
        claims=lambda model, _: (
            model.processor_class == "Glm46VProcessor" and model.config.text("model_type") in _TYPES
        ),
        models="GLM-4.6V",
        processors=("Glm4v",),
    ),
]

SPELLINGS = Spellings(
    tags={
        IMAGE: (r"<\|begin_of_image\|><\|image\|><\|end_of_image\|>",),
        VIDEO: (r"<\|begin_of_video\|><\|video\|><\|end_of_video\|>",),
    },
    marks=(r"<\|(?:begin|end)_of_(?:image|video)\|>",),
)
