"""Read the settings that families share, and account for those that a family did not read.

A setting counts as followed once the family has read it. `check_unread` then refuses or reports the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from loadstone.chat.model.pretrained import Pretrained, Section
from loadstone.errors import FormatError, warn
from loadstone.media.pixels import Normalization
from loadstone.media.steps import Filter

CLIP = Normalization((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
HALVES = Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))

_FILTERS: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}

# These name classes and files, or say where and in what container transformers works.
_WITHOUT_EFFECT = {
    *("processor_class", "image_processor_type", "video_processor_type", "feature_extractor_type"),
    *("image_processor", "video_processor", "feature_extractor", "audio_processor"),
    *("chat_template", "auto_map", "transformers_version"),
    *("device", "data_format", "input_data_format", "return_tensors", "return_metadata", "video_metadata"),
    *("disable_grouping", "default_to_square", "model_valid_processing_keys", "_valid_kwargs_names"),
    *("_processor_class", "vision_token_id"),
    "do_convert_rgb",  # It only decides whether pictures that no model takes are an error.
}
# Every processor of transformers follows these. Each has the value at which it does nothing, or None.
_ALWAYS_MATTER: dict[str, object] = {
    "do_resize": True,
    **dict.fromkeys(("do_rescale", "do_normalize", "image_mean", "image_std", "rescale_factor", "resample")),
    **dict.fromkeys(("do_sample_frames", "num_frames", "fps")),
}


@dataclass(frozen=True)
class _Watched(Section):
    seen: set[str] = field(default_factory=set)

    def get(self, key: str) -> Any:
        self.seen.add(key)
        return super().get(key)


def watched(model: Pretrained) -> Pretrained:
    """`model`, remembering which of its processor's settings are read."""
    processor, image, video = (
        _Watched(s.where, s.values) for s in (model.processor, model.image, model.video)
    )
    return replace(
        model, processor=processor, image=image, video=image if model.video is model.image else video
    )


def check_unread(model: Pretrained, family: str) -> None:
    """Refuse a setting of a watched model that would change the inputs, and warn of an unknown one."""
    sections = {id(section): section for section in (model.processor, model.image, model.video)}
    for section in sections.values():
        # A family that takes no video, or takes it as images, has no use for the video's settings.
        if not isinstance(section, _Watched) or (section is not model.processor and not section.seen):
            continue
        unread = {
            key: value
            for key, value in section.values.items()
            if value is not None and key not in section.seen and key not in _WITHOUT_EFFECT
        }
        for key, value in unread.items():
            if _ALWAYS_MATTER.get(key, value) != value:
                raise unsupported(section, key)
        unknown = [key for key, value in unread.items() if value is not False and key not in _ALWAYS_MATTER]
        if unknown:
            warn(
                f"{section.where}: the {family} family has no setting {', '.join(map(ascii, unknown))}, and "
                'goes on without. If the model needs it, pass family="transformers".'
            )


def unsupported(section: Section, key: str) -> FormatError:
    return FormatError(
        f"{section.where}: {key} is {section.get(key)!r:.80}, which this family does not follow. "
        'Take it out, or pass family="transformers".'
    )


def require(section: Section, **only: object) -> None:
    """Refuse each of these settings unless it is absent, or has the one value that the family follows."""
    for key, value in only.items():
        if section.get(key) not in (None, value):
            raise unsupported(section, key)


def without_effect(section: Section, *keys: str) -> None:
    """Accept settings that the model's processor in transformers saves, and never uses."""
    for key in keys:
        section.get(key)


def read_normalization(section: Section, default: Normalization, *, normalizes: bool = True) -> Normalization:
    without_effect(section, "rescale_factor", "image_mean", "image_std")
    rescale = section.number("rescale_factor", 1 / 255) if section.flag("do_rescale", True) else 1.0
    if not section.flag("do_normalize", normalizes):
        return Normalization((0.0, 0.0, 0.0), (1.0, 1.0, 1.0), rescale, do_normalize=False)
    mean, std = _channels(section, "image_mean", default.mean), _channels(section, "image_std", default.std)
    if 0 in std:
        raise section.wrong("image_std", "three numbers other than 0")
    return Normalization(mean, std, rescale)


def read_filter(section: Section, default: int) -> Filter:
    number = section.integer("resample", default, least=0)
    if number not in _FILTERS:
        known = ", ".join(f"{number} ({name})" for number, name in _FILTERS.items())
        raise section.wrong("resample", f"one of the supported filters: {known}")
    return _FILTERS[number]


def _channels(section: Section, key: str, default: Sequence[float]) -> tuple[float, float, float]:
    value = section.get(key)
    values = default if value is None else value if isinstance(value, list) else [value]
    if len(values) not in (1, 3) or not all(isinstance(v, int | float) and math.isfinite(v) for v in values):
        raise section.wrong(key, "three numbers")
    red, green, blue = map(float, list(values) * (3 // len(values)))
    return red, green, blue
