"""Tarsier and Tarsier2: frames are fitted to a range of areas, and then go to the tower's own processor.

Videos go through the image tensors and the image token.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, grids, settings
from loadstone.chat.families.layout import Layout, MediumShape, Overrides, ResizedShape, Sampling, VisionInput
from loadstone.chat.families.native import llava, qwen2
from loadstone.chat.families.outputs import Output, PerToken, Stack
from loadstone.chat.families.packing import Packing
from loadstone.chat.families.protocol import Family, Registration, TokenIds
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import IMAGE, VIDEO, Medium
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained
from loadstone.chat.options import USUAL_PIXEL_BUDGET
from loadstone.errors import UsageError
from loadstone.media.steps import Resize, View
from loadstone.media.video import Video, sample
from loadstone.tensors.frameworks import Array

_RANGE = 0, 460_800
_FRAMES_PER_SAMPLE = 16
_MOST_FRAMES = 256
_SOURCE_KEYS = "video_file", "image_file"
_COUNT = "num_images"
_COUNTED = {"indices", "times", "num_frames", "fps"}


@dataclass(frozen=True, kw_only=True)
class _Tarsier(Family):
    """Frames are chosen as Tarsier's own loader does."""

    def part_options(self, media: Sequence[Medium]) -> Sequence[Mapping[str, Any]]:
        """In Tarsier's own rows, videos take turns at the frames that images and named frames leave."""
        options = [dict(medium.options) for medium in media]
        open_ended = [
            own
            for medium, own in zip(media, options, strict=True)
            if medium.kind == "video" and own.get("written_for") == "tarsier" and not own.keys() & _COUNTED
        ]
        taken = sum(map(_frames_named, media))
        for turn, own in enumerate(open_ended):
            share = len(range(turn, _FRAMES_PER_SAMPLE - taken, len(open_ended)))
            own["num_frames"] = min(
                max(own.get("min_frames", 0) + share, 1), own.get("max_frames", _MOST_FRAMES)
            )
        return options

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        window, least, most = sampling.window, sampling.min_frames or 1, sampling.max_frames or _MOST_FRAMES
        wanted = min(_FRAMES_PER_SAMPLE // sampling.videos, len(window))
        if sampling.fps:
            step = round(sampling.source_fps / sampling.fps)
            wanted = len(window[::step]) if step else int(sampling.seconds * sampling.fps)
            if step and least <= wanted <= most:
                return window[::step]
        return sample(window, min(max(wanted, least), most))

    def frames_between(self, video: Video, start: float | None, end: float | None) -> range:
        super().frames_between(video, start, end)  # for its checks
        first = 0 if start is None else _nearest(video, start)
        return range(first, video.count if end is None else _nearest(video, end) + 1)

    def frames_at(self, video: Video, times: Sequence[float]) -> Sequence[int]:
        return [_nearest(video, time) for time in times]

    def frame_count(self, asked: int, available: int) -> int:
        return min(asked, available)

    def dummy_side(self) -> int:
        return 336

    def sample_fields(self, media: Sequence[ResizedShape]) -> Mapping[str, ArrayLike]:
        still = self.input_of(IMAGE).arrangement.temporal
        return {_COUNT: sum(medium.frames if medium.modality is VIDEO else still for medium in media)}

    def _fit(self, medium: MediumShape, *, shrinking: bool) -> Resize:
        bounds, temporal = medium.bounds, self.input_of(IMAGE).arrangement.temporal
        low, high = bounds.within(*_RANGE, shrinking=shrinking)
        if medium.times and bounds.total_pixels:
            high = min(high, max(bounds.total_pixels * temporal // len(medium.times), 1))
        return Resize(*geometry.fit_area(medium.size, 1, min(low, high), high), "pillow-bicubic")


@dataclass(frozen=True, kw_only=True)
class Tarsier2(_Tarsier, grids.MRopeFamily):
    """The Qwen2-VL tower."""

    tower_range: tuple[int, int]

    def lay_out(self, medium: MediumShape) -> Layout:
        image, fitted = self.input_of(IMAGE), self._fit(medium, shrinking=True)
        still = qwen2.lay_out_still(MediumShape((fitted.width, fitted.height)), image, self.tower_range)
        steps = math.ceil(len(medium.times) / image.arrangement.temporal) if medium.times else 1
        return Layout((View((fitted, *still.views[0].steps)),), still.text, (steps * still.tokens,))

    def positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        return np.moveaxis(super().positions(sample, ids), 1, self.position_rule.axis)

    def settings(self) -> dict[str, Any]:
        return {"tower_range": self.tower_range}


@dataclass(frozen=True, kw_only=True)
class Tarsier(_Tarsier):
    """The CLIP-style tower. The model fills a slot after each row, and one after each frame."""

    fixed: llava.FixedSize

    def lay_out(self, medium: MediumShape) -> Layout:
        fitted, (across, down) = self._fit(medium, shrinking=False), self.fixed.tokens
        tokens = (down * (across + 1) + 1) * (len(medium.times) if medium.times else 1)
        view = View((fitted, *self.fixed.steps((fitted.width, fitted.height))))
        return Layout((view,), self.placeholders.image, (tokens,))

    def settings(self) -> dict[str, Any]:
        return {"fixed": self.fixed.describe()}


def _frames_named(medium: Medium) -> int:
    own = medium.options
    listed = own.get("indices", own.get("times"))
    if medium.kind == "image" or listed is not None:
        return len(listed) if isinstance(listed, Sized) else 1
    return int(own.get("num_frames", own.get("min_frames", 0)))


def _nearest(video: Video, time: float) -> int:
    """Of two frames that are as near, the even one, as rounding an index gives."""
    time = min(float(time), video.times[-1])
    after = bisect_left(video.times, time)
    return min((max(after - 1, 0), after), key=lambda at: (round(abs(video.times[at] - time), 6), at % 2))


def _for_its_own_model(tokens: MediaTokens, vision: VisionInput, **options: bool) -> dict[str, Any]:
    return {
        "placeholders": replace(tokens, video=tokens.image, videos="image"),
        "packing": Packing(refusal="its model makes its own positions"),
        "image": vision,
        "video": vision,
        "outputs": {_COUNT: Output(np.int64, Stack())},
        "training_side": "left",
        "default_options": {"pixel_budget": USUAL_PIXEL_BUDGET, **options},
    }


def load_tarsier2(model: Pretrained, overrides: Overrides) -> Tarsier2:
    tokens = qwen2.read_tokens(model, overrides)
    vision = grids.read_input(model, overrides, tokens.image, IMAGE, normalization=settings.CLIP)
    # These repeat the settings of the tower.
    settings.without_effect(model.processor, *grids.PATCH_OVERRIDES)
    family = Tarsier2(
        name="tarsier2",
        **_for_its_own_model(tokens, vision, double_frames=True),
        position_rule=PerToken(fill=1),
        tower_range=qwen2.read_range(model.image, qwen2.IMAGE_RANGE),
    )
    if model.config.text("model_type") != "qwen2_vl":
        return family
    stock = {**grids.TOKEN_TYPES, _COUNT: Output(np.int64, None)}
    return replace(family, outputs=stock, position_rule=PerToken(axis=1), training_side="right")


def load_tarsier(model: Pretrained, overrides: Overrides) -> Tarsier:
    tokens = llava.read_tokens(model, overrides)
    vision, fixed = llava.read_fixed_size(model, overrides, tokens.image)
    settings.without_effect(model.processor, "num_additional_image_tokens", "vision_feature_select_strategy")
    settings.require(model.processor, temporal_patch_size=1)
    return Tarsier(name="tarsier", **_for_its_own_model(tokens, vision), fixed=fixed)


def _tower_of(model: Pretrained) -> str | None:
    """None for a model that is no Tarsier. Its config has the type of LLaVA."""
    config = model.config
    if (
        "Tarsier" not in f"{config.get('architectures')} {model.processor_class}"
        and config.get("image_newline_idx") is None
    ):
        return None
    names = model.vision.text("model_type") + model.image.text("image_processor_type")
    return "qwen" if "qwen2vl" in names.lower().replace("_", "") else "clip"


def _implied_options(kind: str, keys: dict[str, Any]) -> dict[str, Any]:
    """What "video_file" and "image_file" mean in Tarsier's own rows."""
    if kind == "video":
        return keys if keys.keys().isdisjoint(_SOURCE_KEYS) else keys | {"written_for": "tarsier"}
    if kind != "image" or not keys.get("video_file") or keys.get("image_file"):
        return keys
    frames = np.ravel(np.array(keys.get("frame_indices"), object)).tolist()
    if len(frames) != 1 or frames[0] is None:
        raise UsageError('an image is taken from a "video_file". Give its one frame under "frame_indices".')
    return {key: value for key, value in keys.items() if key != "frame_indices"} | {"video_frame": frames[0]}


FAMILIES = [
    Registration(
        "tarsier2",
        load_tarsier2,
        (),
        overrides=grids.PATCH_OVERRIDES,
        claims=lambda model, _: _tower_of(model) == "qwen",
        models="Tarsier2",
        processors=("Tarsier", "Qwen2VL", "Llava"),
        is_published_with_code=True,
    ),
    Registration(
        "tarsier",
        load_tarsier,
        (),
        overrides=grids.PATCH_OVERRIDES,
        claims=lambda model, _: _tower_of(model) == "clip",
        models="Tarsier",
        processors=("CLIP", "Siglip", "Llava"),
        is_published_with_code=True,
    ),
]

SPELLINGS = Spellings(
    source_keys=_SOURCE_KEYS,
    part_rules=(_implied_options,),
    row_settings={
        "image_processing_config": {
            "do_crop": "crop",
            "do_padding": "pad",
            "do_resize": "stretch",
            "max_pixels": "max_pixels",
            "min_pixels": "min_pixels",
            "max_pixels_per_sample": "pixel_budget",
        }
    },
)
