"""Small pictures of a medium as the model sees it, for a page."""

import io
from dataclasses import dataclass

from PIL import Image

from loadstone.chat.plan import MediumPlan, SampledVideo
from loadstone.media.audio import Recording
from loadstone.media.images import decode_image
from loadstone.media.pixels import transform
from loadstone.media.video import sample
from loadstone.tensors.frameworks import Array

_IMAGE_SIDE, _FRAME_SIDE = 448, 224
_MOST_FRAMES = 8


@dataclass(frozen=True)
class Preview:
    jpeg: bytes
    seconds: float | None = None


def previews_of(medium: MediumPlan) -> list[Preview]:
    """The image, or a spread of the frames, after every resize, crop and pad, and shrunk to fit a page."""

    def encoded(pixels: Array, side: int) -> bytes:
        picture, file = Image.fromarray(transform(pixels, medium.steps)), io.BytesIO()
        picture.thumbnail((side, side))
        picture.save(file, "JPEG", quality=85)
        return file.getvalue()

    source = medium._source
    if isinstance(source, Recording):
        return []
    if not isinstance(source, SampledVideo):
        return [Preview(encoded(decode_image(source), _IMAGE_SIDE))]
    shown = [source.indices[at] for at in sample(range(medium.frames), min(medium.frames, _MOST_FRAMES))]
    return source.video.decode(
        shown, lambda at, frame: Preview(encoded(frame, _FRAME_SIDE), source.video.times[at])
    )
