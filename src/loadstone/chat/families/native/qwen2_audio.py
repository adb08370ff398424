"""Qwen2-Audio: each clip is padded to 30 seconds of Whisper's features, and has a token for each 40 ms."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loadstone.chat.families.audio import WhisperFeatures, audio_settings
from loadstone.chat.families.layout import Layout, Overrides
from loadstone.chat.families.packing import BY_POSITIONS
from loadstone.chat.families.protocol import Family, Registration, Sample
from loadstone.chat.modalities import AUDIO
from loadstone.chat.modalities.tokens import MediaTokens
from loadstone.chat.model.pretrained import Pretrained
from loadstone.errors import FormatError
from loadstone.tensors.frameworks import Array

# The published folder has a template for text alone. This one writes what transformers' processor does.
_TEMPLATE = (
    "{% set clips = namespace(seen=0) %}"
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n"
    "{% for part in ([{'text': message.content}] if message.content is string else message.content) %}"
    "{% if part.type == 'audio' or 'audio' in part or 'audio_url' in part %}"
    "{% set clips.seen = clips.seen + 1 %}"
    "Audio {{ clips.seen }}: <|audio_bos|><|AUDIO|><|audio_eos|>\n"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Qwen2Audio(Family):
    features: WhisperFeatures

    def lay_out_audio(self, samples: int) -> Layout:
        return Layout.of_audio(self.placeholders.audio, (self.features.frames(samples) + 1) // 4)

    def audio_fields(self, clips: Sequence[Array]) -> Sample:
        return self.features(clips)

    def settings(self) -> dict[str, Any]:
        return {"audio_token": self.placeholders.audio, "features": self.features.describe()}


def load(model: Pretrained, overrides: Overrides) -> Qwen2Audio:
    token, start, end = (
        model.token(role) or model.processor.text(role) or usual
        for role, usual in (
            ("audio_token", "<|AUDIO|>"),
            ("audio_bos_token", "<|audio_bos|>"),
            ("audio_eos_token", "<|audio_eos|>"),
        )
    )
    template = _TEMPLATE
    with suppress(FormatError):
        template = "" if token in model.chat_template() else template
    features = WhisperFeatures.read(audio_settings(model), keeps_padding=True)
    return Qwen2Audio(
        name="qwen2-audio",
        placeholders=MediaTokens(
            audio=token, audio_wrapper=(start, end), control=(start, end), template=template
        ),
        packing=BY_POSITIONS,
        audio=features.input_for(token),
        features=features,
    )


FAMILIES = [
    Registration(
        "qwen2-audio", load, ("qwen2_audio",), models="Qwen2-Audio", takes=(AUDIO,), processors=("Whisper",)
    )
]
