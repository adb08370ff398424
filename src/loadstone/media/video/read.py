"""The two ways in: describe a video, or read frames from it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from loadstone.arguments import check_limits, whole_number
from loadstone.errors import LimitError, UsageError
from loadstone.limits import Limits
from loadstone.media.file import MediaFile
from loadstone.media.pixels import transform
from loadstone.media.sources import resolve_source
from loadstone.media.steps import Resize
from loadstone.media.video.animations import probe_animation
from loadstone.media.video.clip import Clip, Video
from loadstone.media.video.containers.detect import check_container
from loadstone.media.video.decoder import FileReader
from loadstone.media.video.demuxer import Demuxer
from loadstone.media.video.frame_lists import is_frame_list, probe_frames
from loadstone.media.video.index import build_index
from loadstone.media.video.sampling import Sampler, choose_frames
from loadstone.tensors.frameworks import Array, Framework, check_framework, to_framework


def read_video(
    source: object,
    *,
    num_frames: int | None = None,
    fps: float | None = None,
    indices: Iterable[int] | None = None,
    times: Iterable[float] | None = None,
    start: float | None = None,
    end: float | None = None,
    sampler: Sampler = "even",
    seed: int = 0,
    keyframes: bool = False,
    size: tuple[int, int] | None = None,
    max_pixels: int | None = None,
    threads: int = 1,
    framework: Framework = "numpy",
    allow_urls: bool = False,
    limits: Limits = Limits(),
) -> Clip:
    """Read chosen frames of a video as upright uint8 RGB, with the times at which they appear.

    One of `num_frames`, `fps`, `indices` and `times` chooses the frames. With none, all are read. For a list
    or folder of frames, `fps` or `times` instead says when they were taken.

    Args:
        source: A path, bytes, a binary file, a list of frames or image files, or a folder of numbered images.
        num_frames: Exactly so many. A shorter video repeats frames.
        fps: So many a second.
        indices: These frames, counted from the video's first.
        times: The frames on screen at these seconds.
        start: Choose from this second on.
        end: Choose until just before this second.
        sampler: "even" (both ends included), "middle" (of each segment) or "random" (within each).
        seed: Of the random sampler.
        keyframes: Take the nearest keyframes, if there are enough of them, which is faster.
        size: Resize each frame to this (width, height) as it is decoded.
        max_pixels: Shrink each frame to this area, in proportion.
        threads: How many decode at once. The result is the same.
        framework: "numpy" or "torch".
        allow_urls: Fetch a source that is an http(s) URL.
        limits: Bounds on the work that the input can cause.

    Returns:
        The frames, their times and their indices.

    Raises:
        FormatError: The file is damaged, cut off or no video.
        LimitError: A frame is too large, or reading takes too long.
        FileError: It is missing or cannot be read.
        DownloadError: It cannot be fetched.
    """
    check_framework(framework)
    check_limits(limits)
    if is_frame_list(source):
        video = probe_video(source, fps=fps, times=times, allow_urls=allow_urls, limits=limits)
        if not video.timed:
            raise UsageError(f"{video.name}: a list of frames has no times of its own. Pass fps or times.")
        fps = times = None
    else:
        video = probe_video(source, allow_urls=allow_urls, limits=limits)
    chosen = choose_frames(
        video,
        num_frames=num_frames,
        fps=fps,
        indices=indices,
        times=times,
        start=start,
        end=end,
        sampler=sampler,
        seed=seed,
        keyframes=keyframes,
    )
    frames = _read_frames(video, chosen, _output_size(video, size, max_pixels), threads)
    return Clip(
        frames=to_framework(frames, framework),
        times=to_framework(np.array([video.times[index] for index in chosen]), framework),
        indices=to_framework(np.array(chosen, np.int64), framework),
        source_frames=video.count,
        source_fps=video.fps,
        duration=video.duration,
    )


def probe_video(
    source: object,
    *,
    fps: float | None = None,
    times: Iterable[float] | None = None,
    allow_urls: bool = False,
    limits: Limits = Limits(),
) -> Video:
    """Describe a video from its headers and packets. `fps` or `times` go with a list of frames."""
    if is_frame_list(source):
        return probe_frames(source, fps=fps, times=times, allow_urls=allow_urls, limits=limits)
    found = resolve_source(source, allow_urls=allow_urls, limits=limits)
    if fps is not None or times is not None:
        raise UsageError(f"{found.name}: a video file has its own times. Leave out fps and times.")
    file = MediaFile(found, limits, time.monotonic() + limits.max_video_seconds)
    if animation := probe_animation(file):
        return animation
    container = check_container(file)
    with Demuxer(file, container) as stream:
        index = build_index(stream)
    return Video(
        name=file.name,
        width=index.size[0],
        height=index.size[1],
        times=tuple(index.times.tolist()),
        duration=index.duration,
        fps=index.fps,
        keyframes=tuple(np.flatnonzero(index.packets["is_key"][index.packet_of_frame]).tolist()),
        reader=FileReader(file, container, index, file.seconds_left()),
    )


def _output_size(video: Video, size: object, max_pixels: object) -> tuple[int, int]:
    if size is not None and max_pixels is not None:
        raise UsageError(
            f"{video.name}: size and max_pixels both set the frames' size. Pass only one of them."
        )
    if size is not None:
        sides = list(size) if isinstance(size, tuple | list) else []
        if len(sides) != 2:
            raise UsageError(f"{video.name}: size must be (width, height), not {size!r}.")
        width, height = (whole_number(f"{video.name}: each side of size", side) for side in sides)
        return width, height
    area = video.width * video.height
    most = area if max_pixels is None else min(whole_number(f"{video.name}: max_pixels", max_pixels), area)
    width = min(max(math.isqrt(most * video.width // video.height), 1), most)
    return width, min(max(math.isqrt(most * video.height // video.width), 1), most // width)


def _read_frames(video: Video, chosen: Sequence[int], size: tuple[int, int], threads: int) -> Array:
    shape = (len(chosen), size[1], size[0], 3)
    try:
        frames = np.empty(shape, np.uint8)
    except (MemoryError, ValueError) as error:
        raise LimitError(
            f"{video.name}: {len(chosen):,} frames of {size[0]}x{size[1]} need more memory than there is "
            f"({math.prod(shape) / 1e9:,.1f} GB). Choose fewer with num_frames or fps, or pass max_pixels."
        ) from error
    places = defaultdict(list)
    for place, index in enumerate(chosen):
        places[index].append(place)

    def store(index: int, frame: Array) -> None:
        first, *repeats = places[index]
        transform(frame, [Resize(*size)], out=frames[first])
        for place in repeats:
            frames[place] = frames[first]

    video.decode(chosen, store, threads=threads)
    return frames
