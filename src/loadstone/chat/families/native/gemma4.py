"""Gemma 4: every picture is scaled to one area, and its patches are padded to one length.

The small models also hear clips of up to 30 seconds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import geometry, grids, settings
from loadstone.chat.families.audio import FEATURES, audio_settings
from loadstone.chat.families.frames import FrameSettings
from loadstone.chat.families.grounding import BoxFormat
from loadstone.chat.families.layout import (
    AudioInput,
    Bounds,
    Layout,
    MediumShape,
    Overrides,
    ResizedShape,
    Sampling,
    VisionInput,
)
from loadstone.chat.families.native.gemma3 import positions_for_blocks
from loadstone.chat.families.outputs import Concatenate, Output, Shape
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration, Sample, TokenIds
from loadstone.chat.families.spellings import Spellings
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO, Modality
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained, Section, Settings
from loadstone.errors import FormatError, UsageError
from loadstone.media.arrangement import Arrangement
from loadstone.media.audio.features import MelSpectrogram
from loadstone.media.pixels import Normalization
from loadstone.media.steps import Resize, Size, View
from loadstone.tensors.frameworks import Array

_POSITIONS = {"pixel_values": "image_position_ids", "pixel_values_videos": "video_position_ids"}
_FRAMES = "num_frames_per_video"
_VIDEO_TOKEN = "<|video|>"
_MASK = "input_features_mask"
_MOST_SAMPLES = 480_000
_SPECTROGRAM = MelSpectrogram(rate=16_000, window=320, hop=160, fft=512, bins=128, scale="htk")
_MEL_FLOOR = 0.001
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True, kw_only=True)
class Gemma4(Family):
    start: str
    end: str
    frames: FrameSettings
    has_blocks: bool
    """Whether the tokens of an image attend both ways."""
    audio_marks: tuple[str, ...] = ()

    def lay_out(self, medium: MediumShape) -> Layout:
        vision = self.input_of(medium.modality)
        most = vision.pad_to[1] * vision.arrangement.patch**2
        ceiling = medium.bounds.ceiling(steps=len(medium.times or ()))
        size = geometry.unresized(medium, vision) or _fill(
            medium.size, vision.unit, min(most, ceiling or most)
        )
        if size[0] * size[1] > most:
            raise UsageError(
                f"the model's settings turn do_resize off, and {size[0]}x{size[1]} is more than "
                "max_soft_tokens allows. Resize it, or turn do_resize on."
            )
        views, tokens = (View((Resize(*size, vision.filter),)),), geometry.tokens_of(size, vision)
        block = f"{self.start}{vision.token}{self.end}"
        if medium.times is None:
            return Layout(views, block, (tokens,))
        text = " ".join(f"{int(at // 60):02d}:{int(at % 60):02d} {block}" for at in medium.times)
        return Layout(views, text, (tokens,) * len(medium.times))

    def lay_out_audio(self, samples: int) -> Layout:
        return Layout.of_audio(self.placeholders.audio.join(self.audio_marks), -(-_frames_of(samples) // 4))

    def audio_fields(self, clips: Sequence[Array]) -> Sample:
        frames = np.array([_frames_of(len(clip)) for clip in clips])
        features = np.zeros((len(clips), frames.max(), _SPECTROGRAM.bins), np.float32)
        for clip, count, out in zip(clips, frames, features, strict=True):
            mel = out[:count]
            _SPECTROGRAM(np.concatenate([np.zeros(_SPECTROGRAM.window // 2, np.float32), clip]), mel)
            np.log(np.add(mel, np.float32(_MEL_FLOOR), out=mel), out=mel)
        return {FEATURES: features, _MASK: np.arange(frames.max()) < frames[:, None]}

    def choose_frames(self, sampling: Sampling) -> Sequence[int]:
        return self.frames.choose(sampling)

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        vision = self.input_of(medium.modality)
        across, down = (side // vision.arrangement.patch for side in medium.tiles[0].size)
        positions = np.full((medium.frames, vision.pad_to[1], 2), -1, np.int64)
        real = positions[:, : across * down]
        real[..., 1], real[..., 0] = np.divmod(np.arange(across * down), across)
        return {
            _POSITIONS[vision.key]: positions,
            **({_FRAMES: [medium.frames]} if medium.modality is VIDEO else {}),
        }

    def token_fields(self, input_ids: Array, ids: TokenIds) -> Mapping[str, ArrayLike]:
        image, video = (input_ids == ids[vision.token] for vision in self.inputs)
        audio = input_ids == ids[self.audio.token] if self.audio else 0
        return dict.fromkeys(grids.TOKEN_TYPES, image + 2 * video + 3 * audio)

    def row_positions(self, row: Mapping[str, Array], boundaries: Array) -> Array:
        blocks = np.isin(row["mm_token_type_ids"], (1, 2)) & self.has_blocks
        return positions_for_blocks(row["position_ids"], blocks, boundaries)

    def pixel_extents(self, key: str, batch: Mapping[str, Any]) -> Sequence[Shape] | None:
        return [(patches,) for patches in (batch[_POSITIONS[key]][..., 0] >= 0).sum(-1).tolist()]

    def bounds_settings(self, bounds: Bounds) -> Settings:
        def budget(vision: VisionInput) -> int:
            most = min(vision.pad_to[1] * vision.arrangement.patch**2, bounds.max_pixels or math.inf)
            return max((n for n in _TOKEN_BUDGETS if n * vision.unit**2 <= most), default=_TOKEN_BUDGETS[0])

        return {
            modality.name: {"max_soft_tokens": budget(vision)} for modality, vision in self.vision.items()
        }

    def settings(self) -> dict[str, Any]:
        """The audio settings have one value each, and so are no part of the fingerprint."""
        return {"start": self.start, "end": self.end, "frames": self.frames.describe()}


def _frames_of(samples: int) -> int:
    """Those that end before the last sample does."""
    return max((samples - _SPECTROGRAM.window // 2 - 1) // _SPECTROGRAM.hop + 1, 0)


def _fill(size: Size, unit: int, area: int) -> Size:
    """The multiples of `unit` with the aspect of `size` that come closest to `area` from below."""
    scale = math.sqrt(area / (size[0] * size[1]))
    across, down = (math.floor(scale * side / unit) for side in size)
    if across and down:
        return across * unit, down * unit
    length = max(min(max(size) // min(size), area // unit**2), 1) * unit
    return (length, unit) if size[0] > size[1] else (unit, length)


def load_gemma4(model: Pretrained, overrides: Overrides) -> Gemma4:
    start, end = model.token("boi_token") or "<|image>", model.token("eoi_token") or "<image|>"
    token, text = model.token("image_token") or "<|image|>", model.config.section("text_config")
    # The number of tokens follows from max_soft_tokens.
    unused = "image_seq_length", "audio_seq_length", "audio_ms_per_token", "feature_extractor"
    settings.without_effect(model.processor, *unused)
    family = Gemma4(
        name="gemma4",
        box_format=BoxFormat(scale=1000, y_first=True, json_keys=("box_2d", "point")),
        placeholders=MediaTokens(image=token, video=_VIDEO_TOKEN, control=(start, end), videos="video"),
        packing=BY_POSITIONS,
        image=_read_input(model.image, token, IMAGE),
        video=_read_input(model.video, _VIDEO_TOKEN, VIDEO),
        outputs=grids.TOKEN_TYPES,
        assumed_fps=24.0,
        start=start,
        end=end,
        frames=FrameSettings.read(model.video, num_frames=32),
        has_blocks=not text or text.get("use_bidirectional_attention") == "vision",
    )
    return _with_audio(family, model)


def _with_audio(family: Gemma4, model: Pretrained) -> Gemma4:
    token, *marks = (model.token(f"{role}_token") for role in ("audio", "boa", "eoa"))
    if not all((token, *marks)) or (model.config and not model.config.section("audio_config")):
        return replace(family, audio_refusal="It has no audio tower.")
    try:
        settings.require(
            audio_settings(model),
            sampling_rate=16_000,
            feature_size=128,
            frame_length_ms=20,
            hop_length_ms=10,
            min_frequency=0,
            max_frequency=8000,
            mel_floor=_MEL_FLOOR,
            input_scale_factor=1,
            **dict.fromkeys(("preemphasis", "dither", "fft_overdrive", "padding_value"), 0),
            **dict.fromkeys(("per_bin_mean", "per_bin_stddev")),
            padding_side="right",
        )
    except FormatError as error:  # Images and text still work.
        return replace(family, audio_refusal=str(error))
    fields = {
        FEATURES: Output(np.float32, Concatenate(pad=True)),
        _MASK: Output(np.bool_, Concatenate(pad=True)),
    }
    return replace(
        family,
        placeholders=replace(
            family.placeholders, audio=token, control=(*family.placeholders.control, *marks)
        ),
        audio=AudioInput(token=token, fields=fields, most_samples=_MOST_SAMPLES),
        audio_marks=tuple(marks),
    )


def _read_input(section: Section, token: str, modality: Modality) -> VisionInput:
    patch, pool = section.integer("patch_size", 16), section.integer("pooling_kernel_size", 3)
    tokens = section.integer("max_soft_tokens", 70 if modality is VIDEO else 280)
    if tokens not in _TOKEN_BUDGETS:
        raise section.wrong("max_soft_tokens", f"one of {_TOKEN_BUDGETS}")
    settings.without_effect(section, "image_seq_length")
    key, unchanged = (
        "pixel_values_videos" if modality is VIDEO else "pixel_values",
        Normalization((0, 0, 0), (1, 1, 1)),
    )
    fields = {_POSITIONS[key]: Output(np.int64, row=(tokens * pool**2, 2))}
    return VisionInput(
        token=token,
        key=key,
        arrangement=Arrangement("n (h w) (y x c)", patch),
        normalization=settings.read_normalization(section, unchanged, normalizes=modality is VIDEO),
        filter=settings.read_filter(section, 3),
        unit=patch * pool,
        resizes=section.flag("do_resize", True),
        pad_to=(0, tokens * pool**2),
        fields=fields | ({_FRAMES: Output(np.int64)} if modality is VIDEO else {}),
    )


FAMILIES = [
    Registration(
        "gemma4",
        load_gemma4,
        ("gemma4",),
        models="Gemma 4. Its small models also hear",
        takes=(IMAGE, VIDEO, AUDIO),
    )
]

SPELLINGS = Spellings(
    tags={IMAGE: (r"<\|image>(?:<\|image\|>)+<image\|>",), AUDIO: (r"<\|audio>(?:<\|audio\|>)+<audio\|>",)},
    marks=(r"<\|(?:image|audio)>",),
)
