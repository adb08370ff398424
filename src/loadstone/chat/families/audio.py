"""What the families share that take Whisper's features: their settings, and the arrays of a sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadstone.chat.families import settings
from loadstone.chat.families.layout import AudioInput
from loadstone.chat.families.outputs import Concatenate, Output
from loadstone.chat.families.protocol import Sample
from loadstone.chat.model.pretrained import Pretrained, Section
from loadstone.media.audio.features import MelSpectrogram, centred_log_mel
from loadstone.tensors.frameworks import Array

FEATURES, FRAME_MASK = "input_features", "feature_attention_mask"
_SETTINGS = (
    *("feature_size", "sampling_rate", "hop_length", "n_fft", "chunk_length", "n_samples", "nb_max_frames"),
    *("dither", "padding_side", "padding_value", "return_attention_mask"),
)


def audio_settings(model: Pretrained) -> Section:
    """Older folders keep them in one file with the image settings, and saving copies them into those."""
    for section in (model.image, model.video):
        settings.without_effect(section, *_SETTINGS)
    nested = model.processor.section("feature_extractor") or model.processor.section("audio_processor")
    return nested or model.image


@dataclass(frozen=True)
class WhisperFeatures:
    spectrogram: MelSpectrogram
    chunk: int | None
    """The samples that a clip is padded to with zeros, and may not exceed. With None, its end is mirrored."""
    keeps_padding: bool = False
    """Whether the model reads the frames of that padding."""

    @classmethod
    def read(
        cls, section: Section, *, chunked: bool = True, keeps_padding: bool = False
    ) -> "WhisperFeatures":
        settings.require(section, dither=0, padding_side="right", padding_value=0)
        rate, window = section.integer("sampling_rate", 16_000), section.integer("n_fft", 400)
        hop, bins = section.integer("hop_length", 160), section.integer("feature_size", 128)
        spectrogram = MelSpectrogram(rate=rate, window=window, hop=hop, fft=window, bins=bins, scale="slaney")
        return cls(
            spectrogram, section.integer("chunk_length", 30) * rate if chunked else None, keeps_padding
        )

    def input_for(self, token: str, *, in_video: bool = False) -> AudioInput:
        padded = Concatenate(pad=True)
        return AudioInput(
            token=token,
            fields={FEATURES: Output(np.float32, padded), FRAME_MASK: Output(np.int32, padded)},
            sampling_rate=self.spectrogram.rate,
            most_samples=self.chunk,
            in_video=in_video,
        )

    def frames(self, samples: int) -> int:
        if self.chunk:
            return -(-samples // self.spectrogram.hop)
        return samples // self.spectrogram.hop if samples > self.spectrogram.window // 2 else 0

    def __call__(self, clips: Sequence[Array]) -> Sample:
        frames = np.array([self.frames(len(clip)) for clip in clips])
        widths = [self.frames(self.chunk or 0)] * len(clips) if self.keeps_padding else frames
        features = np.empty((len(clips), self.spectrogram.bins, max(widths)), np.float32)
        for clip, width, out in zip(clips, widths, features, strict=True):
            centred_log_mel(self.spectrogram, clip, self.chunk or len(clip), out[:, :width])
            out[:, width:] = 0
        return {FEATURES: features, FRAME_MASK: (np.arange(max(widths)) < frames[:, None]).astype(np.int32)}

    def describe(self) -> dict[str, Any]:
        own = self.spectrogram
        return {"rate": own.rate, "n_fft": own.fft, "hop": own.hop, "bins": own.bins, "chunk": self.chunk}
