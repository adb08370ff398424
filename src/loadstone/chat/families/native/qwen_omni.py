"""The thinkers of Qwen2.5-Omni and Qwen3-Omni: Qwen2-VL's pixels, and sound that can lie within a video."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loadstone.chat.families import grids, settings
from loadstone.chat.families.audio import WhisperFeatures, audio_settings
from loadstone.chat.families.layout import Layout, MediumShape, Overrides, ResizedShape
from loadstone.chat.families.native import qwen2
from loadstone.chat.families.outputs import Output
from loadstone.chat.families.protocol import Registration, Sample, TokenIds
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import UsageError
from loadstone.media.pixels import Normalization
from loadstone.tensors.frameworks import Array

_SECONDS = "video_second_per_grid"


@dataclass(frozen=True, kw_only=True)
class Omni(qwen2.Qwen2):
    outputs: Mapping[str, Output] = field(default_factory=dict)
    features: WhisperFeatures
    positions_per_second: float
    position_dtype: type
    mark_step: int
    """How far apart the two marks lie that stand at each end of a video with sound."""

    def audio_tokens(self, samples: int) -> int:
        raise NotImplementedError

    def turns(self, video: Array, audio: Array) -> tuple[Array, Array]:
        """From the time of each token, in positions, the turn in which it comes. Video leads in a turn."""
        raise NotImplementedError

    def lay_out_audio(self, samples: int) -> Layout:
        return Layout.of_audio(self.placeholders.audio, self.audio_tokens(samples))

    def lay_out(self, medium: MediumShape) -> Layout:
        layout = super().lay_out(medium)
        if medium.times is None or not medium.samples:
            return layout
        tokens, frames, heard = self.placeholders, len(medium.times), self.audio_tokens(medium.samples)
        steps = math.ceil(frames / self.input_of(VIDEO).arrangement.temporal)
        times = np.arange(steps) * self._seconds_a_step(medium.seconds, frames) * self.positions_per_second
        turns = self.turns(times.repeat(layout.tokens // steps), np.arange(heard))
        is_audio = np.argsort(np.concatenate(turns), kind="stable") >= layout.tokens
        starts = np.flatnonzero(np.diff(is_audio, prepend=not is_audio[0]))
        text = "".join(tokens.audio if own else tokens.video for own in is_audio[starts])
        runs = tuple(np.diff(starts, append=len(is_audio)).tolist())
        return replace(layout, text=text.join(tokens.audio_wrapper), runs=runs, audio_tokens=heard)

    def _seconds_a_step(self, seconds: float, frames: int) -> float:
        return self.input_of(VIDEO).arrangement.temporal * seconds / frames

    def medium_fields(self, medium: ResizedShape) -> Mapping[str, ArrayLike]:
        fields = dict(super().medium_fields(medium))
        if medium.modality is VIDEO:
            fields[_SECONDS] = [self._seconds_a_step(medium.seconds, medium.frames)]
        return fields

    def audio_fields(self, clips: Sequence[Array]) -> Sample:
        return self.features(clips)

    def batch_flags(self, samples: Sequence[Sample], ids: TokenIds) -> dict[str, Any]:
        return {"use_audio_in_video": True} if True in self._with_sound(samples, ids) else {}

    def needs_positions(self, samples: Sequence[Sample], ids: TokenIds) -> bool:
        """The model takes all videos of a batch to have their sound, or none."""
        return len(self._with_sound(samples, ids)) > 1

    def _with_sound(self, samples: Sequence[Sample], ids: TokenIds) -> set[bool]:
        tokens = self.placeholders
        rows = (sample["input_ids"] for sample in samples if "video_grid_thw" in sample)
        opened = {int(own) for row in rows for own in row[1:][row[:-1] == ids[tokens.video_wrapper[0]]]}
        return {
            own != ids[tokens.video] for own in opened & {ids[tokens.video], ids[tokens.audio_wrapper[0]]}
        }

    def positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        """Text and lone clips count up. A video's sound counts from the position of its first frame."""
        row, tokens = sample["input_ids"], self.placeholders
        types = self.token_types(row, ids)
        positions: Array = np.empty((3, len(row)), self.position_dtype)
        shapes = {
            1: grids.token_grids(sample, "image_grid_thw", self.input_of(IMAGE)),
            2: self.video_grids(sample),
        }
        seconds, slots = iter(sample.get(_SECONDS, ())), np.flatnonzero(types)
        done, used, following = 0, 0, np.float32(0)
        while used < len(slots):
            start = int(slots[used])
            steps, down, across, _ = next(shapes[int(types[start])], (0, 0, 0, 0))
            own = slots[used : used + (count := steps * down * across)]
            if not count or np.count_nonzero(types[own] == types[start]) != count:
                raise UsageError(
                    "The sample's image tokens do not match its grids. Do not cut or edit input_ids."
                )
            block = np.indices((steps, down, across)).reshape(3, -1).astype(np.float32)
            if types[start] == 2:
                block[0] = block[0] * np.float32(next(seconds, 0)) * np.float32(self.positions_per_second)
            has_sound = start > 1 and row[start - 1] == ids[tokens.audio_wrapper[0]]
            end = (
                start + int(np.argmax(row[start:] == ids[tokens.audio_wrapper[1]]))
                if has_sound
                else own[-1] + 1
            )
            before = start - 2 * has_sound
            positions[:, done:before] = following + np.arange(before - done, dtype=np.float32)
            following += np.float32(before - done)
            if has_sound:
                following = self._write_marks(positions, before, following)
                heard = start + np.flatnonzero(types[start:end] == 0)
                positions[:, heard] = following + np.arange(len(heard), dtype=np.float32)
            positions[:, own] = block.astype(self.position_dtype).astype(np.float32) + following
            done, used, following = end, used + count, np.float32(positions[:, end - 1].max() + 1)
            if has_sound:
                done, following = end + 2, self._write_marks(positions, end, following)
        positions[:, done:] = following + np.arange(len(row) - done, dtype=np.float32)
        return positions

    def _write_marks(self, positions: Array, at: int, following: np.float32) -> np.float32:
        positions[:, at : at + 2] = following + np.array([0, self.mark_step], np.float32)
        return np.float32(positions[0, at + 1] + 1)

    def packed_positions(self, sample: Mapping[str, Array], ids: TokenIds) -> Array:
        return super().packed_positions(sample, ids).astype(self.position_dtype)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "audio_token": self.placeholders.audio,
            "features": self.features.describe(),
            "positions_per_second": self.positions_per_second,
        }


@dataclass(frozen=True, kw_only=True)
class Omni2_5(Omni):
    """Video and sound take turns of two seconds."""

    position_dtype: type = np.int64
    mark_step: int = 0
    seconds_per_chunk: float

    def audio_tokens(self, samples: int) -> int:
        return (self.features.frames(samples) + 1) // 4

    def turns(self, video: Array, audio: Array) -> tuple[Array, Array]:
        chunk = int(self.positions_per_second * self.seconds_per_chunk)
        # Where frames lie further apart than a turn, transformers catches up by one turn for each token.
        places = np.arange(len(video))
        return np.minimum.accumulate(video // chunk - places) + places, audio // chunk

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"seconds_per_chunk": self.seconds_per_chunk}


@dataclass(frozen=True, kw_only=True)
class Omni3(Omni):
    """Video and sound are merged token by token, and times are not rounded to whole positions."""

    position_dtype: type = np.float32
    mark_step: int = 1
    window: int
    """The frames that the audio tower takes together. They give 13 tokens."""

    def audio_tokens(self, samples: int) -> int:
        windows, rest = divmod(self.features.frames(samples), self.window)
        return 13 * windows + -(-rest // 8)

    def turns(self, video: Array, audio: Array) -> tuple[Array, Array]:
        return video, audio

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"window": self.window}


def _read(
    model: Pretrained, overrides: Overrides, normalization: Normalization, patch: int, *, chunked: bool
) -> dict[str, Any]:
    def token(role: str) -> str:
        if found := model.token(f"{role}_token"):
            return found
        raise UsageError(f"{model.name}: the tokenizer names no {role}_token. Use the model's own tokenizer.")

    vision, audio = ((token(f"{kind}_bos"), token(f"{kind}_eos")) for kind in ("vision", "audio"))
    shared = qwen2.read_settings(model, overrides, normalization, patch)
    tokens: MediaTokens = replace(
        shared["placeholders"],
        audio=token("audio"),
        image_wrapper=vision,
        video_wrapper=vision,
        audio_wrapper=audio,
        control=(*vision, *audio),
    )
    features, video = WhisperFeatures.read(audio_settings(model), chunked=chunked), shared["video"]
    settings.without_effect(model.processor, "seconds_per_chunk", "position_id_per_seconds", "n_window")
    return shared | {
        "placeholders": tokens,
        "video": replace(video, fields={**video.fields, _SECONDS: Output(np.float32)}),
        "audio": features.input_for(tokens.audio, in_video=True),
        "features": features,
        # The processor passes this range with each call, whatever the files say.
        "video_range": (128 * (2 * patch) ** 2, 768 * (2 * patch) ** 2),
        "assumed_fps": shared["rate"].asked.fps or 2.0,
    }


def _thinker(model: Pretrained) -> Pretrained:
    return replace(model, config=model.config.section("thinker_config") or model.config)


def load_2_5(model: Pretrained, overrides: Overrides) -> Omni:
    model = _thinker(model)
    return Omni2_5(
        name="qwen2.5-omni",
        box_format=replace(qwen2.JSON_BOXES, scale=None, name_tokens=("", ""), box_tokens=("", "")),
        positions_per_second=model.config.number("position_id_per_seconds", 25.0),
        seconds_per_chunk=model.config.number("seconds_per_chunk", 2.0),
        **_read(model, overrides, settings.CLIP, 14, chunked=True),
    )


def load_3(model: Pretrained, overrides: Overrides) -> Omni:
    model = _thinker(model)
    return Omni3(
        name="qwen3-omni",
        box_format=qwen2.JSON_BOXES,
        positions_per_second=model.config.number("position_id_per_seconds", 13.0),
        window=2 * model.config.section("audio_config").integer("n_window", 50),
        **_read(model, overrides, settings.HALVES, 16, chunked=False),
    )


FAMILIES = [
    Registration(
        "qwen2.5-omni",
        load_2_5,
        ("qwen2_5_omni", "qwen2_5_omni_thinker"),
        models="The thinker of Qwen2.5-Omni",
        takes=(IMAGE, VIDEO, AUDIO),
        processors=("Qwen2VL", "Whisper"),
    ),
    Registration(
        "qwen3-omni",
        load_3,
        ("qwen3_omni_moe", "qwen3_omni_moe_thinker"),
        models="The thinker of Qwen3-Omni",
        takes=(IMAGE, VIDEO, AUDIO),
        processors=("Qwen2VL", "Whisper"),
    ),
]
