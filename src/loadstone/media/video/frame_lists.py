"""Videos that come as separate frames: arrays, PIL images, image files or a folder of them."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from loadstone.arguments import positive_number, seconds
from loadstone.errors import FileError, UsageError, file_error
from loadstone.limits import Limits
from loadstone.media.image_files import IMAGE_SUFFIXES
from loadstone.media.images import ImageInfo, decode_image, probe_image
from loadstone.media.video.clip import Clip, Deliver, Video, as_list
from loadstone.tensors.frameworks import is_torch_tensor


@dataclass(frozen=True)
class _ListReader:
    images: tuple[ImageInfo, ...]

    def __call__(self, indices: Sequence[int], deliver: Deliver, threads: int) -> None:
        def work(index: int) -> None:
            deliver(index, decode_image(self.images[index]))

        if threads == 1:
            for index in indices:
                work(index)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, indices))


def is_frame_list(source: object) -> bool:
    return (
        isinstance(source, list | tuple | np.ndarray | Clip) or is_torch_tensor(source) or _is_folder(source)
    )


def _is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))


def frame_names(names: Iterable[str], folder: object) -> list[str]:
    """The images among a folder's `names`, by their numbers: 1, 2, 10."""

    def by_number(name: str) -> list[Any]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.casefold()))]

    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")]
    if not images:
        raise FileError(f"{folder}: this folder holds no images. Give a video file, or a folder of frames.")
    return sorted(sorted(images), key=by_number)


def probe_frames(
    source: Any,
    *,
    fps: float | None,
    times: Iterable[float] | None,
    allow_urls: bool,
    limits: Limits,
) -> Video:
    name = None
    if _is_folder(source):
        name = os.path.expanduser(source)
        try:
            source = [os.path.join(name, frame) for frame in frame_names(os.listdir(name), name)]
        except OSError as error:
            raise file_error(name, error) from error
    if isinstance(source, Clip):
        source, times = source.frames, source.times if times is None and fps is None else times
    if getattr(source, "ndim", 4) not in (1, 4):
        raise UsageError(
            f"An array of shape {tuple(source.shape)} is not a video. "
            "Give (frames, height, width, 3), (frames, 3, height, width) or a list of images."
        )
    name = name or f"<{len(source):,} frames>"
    if not len(source):
        raise UsageError(f"{name}: the list of frames is empty. Give at least one.")
    moments, rate = _timing(name, len(source), fps, times)
    images = tuple(probe_image(frame, allow_urls=allow_urls, limits=limits) for frame in source)
    width, height = images[0].width, images[0].height
    for number, image in enumerate(images):
        if (image.width, image.height) != (width, height):
            raise UsageError(
                f"{name}: frame {number} ({image.name}) is {image.width}x{image.height}, but frame 0 is "
                f"{width}x{height}. Give frames of one size."
            )
    return Video(
        name=name,
        width=width,
        height=height,
        times=moments,
        duration=moments[-1] + 1 / rate,
        fps=rate,
        keyframes=tuple(range(len(images))),
        given=True,
        timed=fps is not None or times is not None,
        reader=_ListReader(images),
    )


def _timing(
    name: str, count: int, fps: float | None, times: Iterable[float] | None
) -> tuple[tuple[float, ...], float]:
    if times is None:
        rate = 1.0 if fps is None else positive_number(f"{name}: fps", fps)
        return tuple(number / rate for number in range(count)), rate
    if fps is not None:
        raise UsageError(f"{name}: fps and times both say when the frames were taken. Pass only one of them.")
    moments = tuple(seconds(f"{name}: each of times", time) for time in as_list(name, "times", times))
    if len(moments) != count:
        raise UsageError(f"{name}: times has {len(moments):,} values. Give one for each frame.")
    for earlier, later in pairwise(moments):
        if later < earlier:
            raise UsageError(
                f"{name}: times go back from {earlier:g} to {later:g} s. Give the frames in order."
            )
    span = moments[-1] - moments[0]
    return moments, (count - 1) / span if span else 1.0
