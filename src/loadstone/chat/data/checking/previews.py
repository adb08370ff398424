"""Small copies of a medium as the model sees or hears it, for a page."""

import base64
import io
import wave
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from loadstone.chat.plan import MediumPlan, SampledVideo
from loadstone.media.audio import Recording, as_float, decode_audio
from loadstone.media.images import decode_image
from loadstone.media.pixels import transform
from loadstone.media.video import sample
from loadstone.tensors.frameworks import Array

HEARD_SECONDS = 15
_IMAGE_SIDE, _FRAME_SIDE = 448, 224
_MOST_FRAMES = 8


class Picture(NamedTuple):
    base64: str
    """A JPEG."""
    seconds: float | None = None


def pictures_of(medium: MediumPlan) -> list[Picture]:
    """The image, or a spread of the frames, after every resize, crop and pad, and shrunk to fit a page."""

    def encoded(pixels: Array, side: int) -> str:
        picture, file = Image.fromarray(transform(pixels, medium.steps)), io.BytesIO()
        picture.thumbnail((side, side))
        picture.save(file, "JPEG", quality=85)
        return base64.b64encode(file.getvalue()).decode()

    source = medium._source
    if isinstance(source, Recording):
        return []
    if not isinstance(source, SampledVideo):
        return [Picture(encoded(decode_image(source), _IMAGE_SIDE))]
    shown = [source.indices[at] for at in sample(range(medium.frames), min(medium.frames, _MOST_FRAMES))]
    return source.video.decode(
        shown, lambda at, frame: Picture(encoded(frame, _FRAME_SIDE), source.video.times[at])
    )


def sound_of(medium: MediumPlan) -> str:
    """The start of the medium's sound, as a WAV file in base64, or "" if the model hears none."""
    if (recording := medium._sound) is None:
        return ""
    samples = as_float(
        decode_audio(replace(recording, span=recording.span[: HEARD_SECONDS * recording.rate]))
    )
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, recording.rate, 0, "NONE", ""))
        writer.writeframes(np.clip(samples * 32768, -32768, 32767).astype("<i2").tobytes())
    return base64.b64encode(file.getvalue()).decode()
