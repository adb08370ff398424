"""Which frames to take: arithmetic on indices and times, with no decoding."""

import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import numpy as np

from loadstone.arguments import check_choice, flag, positive_number, seconds, whole_number
from loadstone.errors import UsageError
from loadstone.media.video.clip import Video, as_list, checked_indices

Sampler = Literal["even", "middle", "random"]

_MOST_REPEATED = 100_000
"""A request for more frames than this, and than the video has, is a slip that would fill the memory."""


def choose_frames(
    video: Video,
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
) -> list[int]:
    """The indices that these options of `read_video` select."""
    ways = {"num_frames": num_frames, "fps": fps, "indices": indices, "times": times}
    used = [option for option, value in ways.items() if value is not None]
    if len(used) > 1:
        raise UsageError(f"{video.name}: {' and '.join(used)} each choose the frames. Pass only one of them.")
    check_choice(f"{video.name}: sampler", sampler, get_args(Sampler))
    if sampler != "even" and num_frames is None and fps is None:
        raise UsageError(
            f"{video.name}: sampler={sampler!r} has no effect without num_frames or fps. Pass one."
        )
    seed = whole_number(f"{video.name}: seed", seed, least=0)
    window = frames_between(video, start, end)
    if num_frames is not None:
        count = whole_number(f"{video.name}: num_frames", num_frames)
        _check_count(video, count)
        chosen = sample(window, count, sampler, seed)
    elif fps is not None:
        chosen = _at_rate(video, window, end, positive_number(f"{video.name}: fps", fps), sampler, seed)
    elif indices is not None:
        chosen = checked_indices(video, indices)
        _check_within(video, chosen, window)
    elif times is not None:
        chosen = _frames_at(video, times)
        # The frame that is on screen at `start` may have appeared before it.
        first = _on_screen(video, start) if start is not None else 0
        _check_within(video, chosen, range(min(first, window.start), window.stop))
    else:
        chosen = list(window)
    return nearest_keyframes(video, chosen, window) if flag(f"{video.name}: keyframes", keyframes) else chosen


def frames_between(video: Video, start: float | None = None, end: float | None = None) -> range:
    """The frames that appear from `start` until before `end`, or else the one on screen at `start`."""
    first = min(video.times[0], 0) if start is None else seconds(f"{video.name}: start", start)
    last = math.inf if end is None else seconds(f"{video.name}: end", end, endless=True)
    if last <= first:
        raise UsageError(f"{video.name}: end ({last:g} s) must come after start ({first:g} s).")
    if first >= video.duration or last <= video.times[0]:
        raise UsageError(f"{video.name}: start and end select nothing. {_extent(video)}")
    slack = _slack(video)
    window = range(bisect_left(video.times, first - slack), bisect_left(video.times, last - slack))
    shown = _on_screen(video, first)
    return window or range(shown, shown + 1)


def _frames_at(video: Video, times: Iterable[float]) -> list[int]:
    """The frame on screen at each time."""
    moments = [seconds(f"{video.name}: each of times", time) for time in as_list(video.name, "times", times)]
    if max(moments) > video.duration + _slack(video):
        raise UsageError(f"{video.name}: there is no frame at {max(moments):g} s. {_extent(video)}")
    return [_on_screen(video, moment) for moment in moments]


def sample(window: range, count: int, sampler: Sampler = "even", seed: int = 0) -> list[int]:
    """Exactly `count` ascending indices from `window`, with repeats if it has fewer."""
    size = len(window)
    if sampler == "even":
        steps = np.linspace(0, size - 1, count).round().astype(int).tolist()
    elif sampler == "middle":
        steps = [(2 * segment + 1) * size // (2 * count) for segment in range(count)]
    else:
        # Python promises the same sequence in every version only for `random()`.
        draw = random.Random(seed).random
        edges = [segment * size // count for segment in range(count + 1)]
        steps = [edges[i] + int(draw() * (edges[i + 1] - edges[i])) for i in range(count)]
    return [window[step] for step in steps]


def nearest_keyframes(video: Video, indices: Sequence[int], window: range) -> list[int]:
    """A keyframe of its own near each distinct index, or `indices` if `window` has too few."""
    keys = [index for index in video.keyframes if index in window]
    distinct = sorted(set(indices))
    if len(keys) < len(distinct):
        return list(indices)
    key_times = [video.times[key] for key in keys]
    taken: dict[int, int] = {}
    lowest = 0
    for done, index in enumerate(distinct):
        time = video.times[index]
        after = min(bisect_left(key_times, time), len(keys) - 1)
        before = max(after - 1, 0)
        nearest = before if time - key_times[before] <= key_times[after] - time else after
        highest = len(keys) - len(distinct) + done  # leaves one for each later index
        place = min(max(nearest, lowest), highest)
        taken[index], lowest = keys[place], place + 1
    return [taken[index] for index in indices]


def _at_rate(
    video: Video, window: range, end: float | None, fps: float, sampler: Sampler, seed: int
) -> list[int]:
    """One frame from each period of 1/fps seconds. The last period may be shorter."""
    first = video.times[window.start]
    last = video.duration if end is None else min(float(end), video.duration)
    periods = (last - first - 2 * _slack(video)) * fps
    _check_count(video, periods)
    draw = random.Random(seed).random
    chosen = []
    for period in range(max(math.ceil(periods), 1)):
        opens = first + period / fps
        share = {"even": 0.0, "middle": 0.5, "random": draw()}[sampler]
        chosen.append(min(_on_screen(video, opens + share * min(1 / fps, last - opens)), window[-1]))
    return chosen


def _on_screen(video: Video, time: float) -> int:
    return max(bisect_right(video.times, time + _slack(video)) - 1, 0)


def _slack(video: Video) -> float:
    """Matroska rounds times to milliseconds, so frame 2 of 30 a second appears just after 2/30 s."""
    return min(0.000501, 0.25 / video.fps)


def _extent(video: Video) -> str:
    return f"The video runs from {video.times[0]:g} to {video.duration:g} s, so choose within that."


def _check_count(video: Video, count: float) -> None:
    if count > max(video.count + 1, _MOST_REPEATED):
        raise UsageError(
            f"{video.name}: that asks for {count:,.0f} frames of a video with {video.count:,}. "
            "Lower num_frames or fps."
        )


def _check_within(video: Video, chosen: Sequence[int], window: range) -> None:
    for index in chosen:
        if index not in window:
            raise UsageError(
                f"{video.name}: frame {index} at {video.times[index]:g} s is outside start and end, "
                f"which hold frames {window[0]} to {window[-1]}. "
                "Count indices and times from the beginning of the video."
            )
