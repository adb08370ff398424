"""A sample whose media are decoded and resized but not normalised: the small form to store."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loadstone.chat.families.layout import ResizedShape, Tiles
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO
from loadstone.errors import FormatError
from loadstone.tensors.frameworks import Array

__all__ = ["Resized"]

_VERSION = 3

Pictures = list[Array]
"""One medium's pixels: for each of its `tiles`, uint8 of (pictures, height, width, 3).

Its sound, if it has `samples`, comes last, as one row of int16 or float32.
"""


@dataclass(frozen=True, eq=False)
class Resized:
    """What `Processor.resize` returns, and `Processor.finish` and `Processor.collate` take."""

    input_ids: Array
    """As in the sample."""
    labels: Array | None
    """As in the sample, or None for a prompt."""
    pixels: tuple[Array, ...]
    """For each medium, uint8 of (frames or tiles, height, width, 3), or one such array for each size that
    its pictures have. Sound follows as the bytes of its samples. They may be given back flat."""
    description: str
    """JSON that holds the shapes and the times."""


def describe_media(media: Sequence[ResizedShape]) -> str:
    """Prepared shards hold this text. It has the lowest version that can say everything."""
    if not media:
        return '{"version":1,"media":[]}'
    rows: list[list[object]]
    if all(
        len(m.tiles) == 1
        and not m.samples
        and not m.notes
        and not (m.modality is VIDEO and m.tiles[0].number > 1)
        for m in media
    ):
        rows = [
            [m.modality is VIDEO, m.taken * m.tiles[0].number, *m.tiles[0].size, m.copies, m.seconds]
            for m in media
        ]
        return json.dumps({"version": 1, "media": rows}, separators=(",", ":"))
    rows = [
        [
            m.modality is VIDEO,
            m.taken,
            [[number, *size] for number, size in m.tiles],
            m.copies,
            m.seconds,
            m.notes,
        ]
        for m in media
    ]
    if has_sound := any(m.samples for m in media):
        rows = [[*row, m.samples] for row, m in zip(rows, media, strict=True)]
    return json.dumps({"version": 3 if has_sound else 2, "media": rows}, separators=(",", ":"))


def read_media(resized: Resized) -> tuple[list[ResizedShape], list[Pictures]]:
    """The media that the description names, and their pictures in shape."""
    try:
        description = json.loads(resized.description)
        if description["version"] not in range(1, _VERSION + 1):
            raise FormatError(
                f"The resized sample has version {description['version']!r}, and this loadstone reads "
                f"up to version {_VERSION}. Upgrade loadstone."
            )
        read = _from_version_1 if description["version"] == 1 else _from_row
        media = [read(*values) for values in description["media"]]
        if sum(len(medium.tiles) + bool(medium.samples) for medium in media) != len(resized.pixels):
            raise ValueError("it has another number of arrays")
        arrays = iter(resized.pixels)
        pictures = [_in_shape(medium, arrays) for medium in media]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(
            f"The resized sample does not fit its description ({error}). Make it again."
        ) from error
    return media, pictures


def sound_bytes(samples: Array) -> Array:
    """(samples, bytes of each), so that whatever stores pixels can store sound."""
    return np.array(samples, samples.dtype.newbyteorder("<")).view(np.uint8).reshape(len(samples), -1)


def _in_shape(medium: ResizedShape, arrays: Iterator[Array]) -> Pictures:
    own = [np.asarray(next(arrays)).reshape(medium.taken * n, h, w, 3) for n, (w, h) in medium.tiles]
    if medium.samples:
        sound = np.ascontiguousarray(next(arrays), np.uint8).reshape(medium.samples, -1)
        own.append(sound.view({2: "<i2", 4: "<f4"}[sound.shape[1]])[:, 0])
    return own


def _from_version_1(timed: Any, pictures: Any, width: Any, height: Any, *timing: Any) -> ResizedShape:
    taken, number = (pictures, 1) if timed else (1, pictures)
    copies, seconds = timing
    return _from_row(timed, taken, [[number, width, height]], copies, seconds, [])


def _from_row(
    timed: Any, taken: Any, tiles: Any, copies: Any, seconds: Any, notes: Any, samples: Any = 0
) -> ResizedShape:
    counts = [taken, samples or len(tiles), *(count for own in tiles for count in own)]
    if (
        min(counts) < 1
        or copies not in (1, 2)
        or not 0 <= seconds < np.inf
        or not all(map(math.isfinite, notes))
    ):
        raise ValueError("a count or a time is out of range")
    sized = tuple(Tiles(number, (width, height)) for number, width, height in tiles)
    return ResizedShape(
        VIDEO if timed else IMAGE if sized else AUDIO, sized, taken, copies, seconds, tuple(notes), samples
    )
