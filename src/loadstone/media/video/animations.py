"""Animated PNG and WebP. Their chunks give the times, and Pillow paints each frame over the last."""

import io
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from PIL import Image

from loadstone.media import image_files, png
from loadstone.media.colors import on_white, rgb_of_pillow, rgba_of
from loadstone.media.file import MediaFile
from loadstone.media.orientation import turn_upright, turned_size
from loadstone.media.video.clip import Deliver, Video
from loadstone.tensors.frameworks import Array

_USUAL_DELAY = 0.1
"""What browsers make of a delay of zero, as in a GIF."""


def _png_delays(data: bytes) -> Iterator[float]:
    for kind, content in png.chunks(data):
        if kind == b"fcTL":
            numerator, denominator = struct.unpack_from(">HH", content, 20)
            yield numerator / (denominator or 100)


def _webp_delays(data: bytes) -> Iterator[float]:
    position = 12
    while position + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, position)
        if kind == b"ANMF":
            yield int.from_bytes(data[position + 20 : position + 23], "little") / 1000
        position += 8 + length + length % 2


@dataclass(frozen=True)
class _AnimationReader:
    file: MediaFile
    size: tuple[int, int]
    orientation: int

    def __call__(self, indices: Sequence[int], deliver: Deliver, threads: int) -> None:
        file = replace(self.file, deadline=time.monotonic() + self.file.limits.max_video_seconds)
        wanted = set(indices)
        with image_files.pillow_errors(file.name):
            image = image_files.open_image(io.BytesIO(file.source.read()), file.name)
        if image.size != self.size:
            raise file.changed()
        poster = bool(image.info.get("default_image"))  # shown only by viewers that cannot animate
        for index in range(indices[-1] + 1):
            file.check_deadline()
            with image_files.pillow_errors(file.name):
                image.seek(index + poster)
                image.load()
            if index in wanted:
                deliver(index, turn_upright(_rgb(image, file.name), self.orientation))


def _rgb(frame: Image.Image, name: str) -> Array:
    """Unlike a still, one frame may be blank."""
    return on_white(rgba_of(frame)) if frame.has_transparency_data else rgb_of_pillow(frame, name)


def probe_animation(file: MediaFile) -> Video | None:
    """None unless the file is an animated PNG or WebP."""
    with file.open() as raw:
        head = raw.read(12)
        is_png = head.startswith(png.SIGNATURE)
        if not (is_png or (head.startswith(b"RIFF") and head.endswith(b"WEBP"))):
            return None
        data = head + raw.read()
    with image_files.pillow_errors(file.name):
        delays = [delay or _USUAL_DELAY for delay in (_png_delays if is_png else _webp_delays)(data)]
        if not delays:
            return None
        size, orientation = image_files.probe(file.source, None, file.limits.max_image_pixels)
        file.check_size(*size)
        image = image_files.open_image(io.BytesIO(data), file.name)
    listed = getattr(image, "n_frames", 1) - bool(image.info.get("default_image"))
    if len(delays) != listed:
        raise file.cut_off(f"it holds {len(delays):,} of its {listed:,} frames")
    *times, duration = (round(moment, 9) for moment in accumulate(delays, initial=0.0))
    width, height = turned_size(size, orientation)
    return Video(
        name=file.name,
        width=width,
        height=height,
        times=tuple(times),
        duration=duration,
        fps=len(times) / duration,
        keyframes=(0,),
        reader=_AnimationReader(file, size, orientation),
    )
