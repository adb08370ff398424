"""Mix to mono and change the rate with FFmpeg's resampler, as torchcodec does."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from loadstone.extras import require
from loadstone.tensors.frameworks import Array

_CHUNK = 1 << 20
_MOST_MIXED = 8  # FFmpeg has no usual layout for more channels.


def as_float(samples: Array) -> Array:
    """PCM of any width as float32 from -1 to 1."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    full = 2 ** (8 * samples.itemsize - 1)
    scaled: Array = np.multiply(samples, np.float32(1 / full), dtype=np.float32)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def filter_length(rate: int, target: int) -> int:
    """How many samples of the source go into one of the result."""
    taps = math.ceil(32 / min(0.97 * target / rate, 1.0))
    return taps + taps % 2


def resampled_length(count: int, rate: int, target: int) -> int:
    """FFmpeg's count, which is no plain rounding: at the end it mirrors half of what it still holds."""
    if rate == target:
        return count
    taps = filter_length(rate, target)
    padded = count + (taps - 1) // 2

    def outputs(available: int) -> int:
        return max(-((taps - 1 - available) * target // rate), 0)

    held = padded - outputs(padded) * rate // target
    return outputs(padded + (min(held, taps) + 1) // 2)


def resample_array(samples: Array, rate: int, target: int) -> Array:
    """`samples` has the shape (samples, channels). Mono int16 at the right rate stays as it is."""
    if samples.shape[1] == 1 and rate == target:
        return samples[:, 0] if samples.dtype == np.int16 else as_float(samples[:, 0])
    chunks = (samples[at : at + _CHUNK] for at in range(0, len(samples), _CHUNK))
    return resample_frames((_frame_of(chunk, rate) for chunk in chunks), target)


def _resampler(layout: str | None = None, rate: int | None = None) -> Any:
    # With threads, a forked worker that collects it as garbage would wait for them for ever.
    return require("av", "Resampling audio").AudioResampler("flt", layout, rate, threads=1)


def resample_frames(frames: Iterable[Any], target: int) -> Array:
    resampler = _resampler("mono", target)
    mixable = (_mixable(frame) for frame in frames)
    parts = [out.to_ndarray()[0] for frame in chain(mixable, [None]) for out in resampler.resample(frame)]
    return np.concatenate(parts) if parts else np.empty(0, np.float32)


def in_chunks(frames: Iterable[Any], skip: int, count: int | None) -> Iterator[Any]:
    """`count` samples after the first `skip`, in long frames. The resampler is slow on short ones."""
    queue = require("av", "Reading audio").AudioFifo()
    left = math.inf if count is None else count
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        if skip and (dropped := min(skip, queue.samples)):
            queue.read(dropped)
            skip -= dropped
        if queue.samples >= left:
            break
        if queue.samples >= _CHUNK:
            left -= queue.samples
            yield queue.read()
    if rest := min(queue.samples, left):
        yield queue.read(rest)


def _frame_of(samples: Array, rate: int) -> Any:
    channels = samples.shape[1]
    if channels > _MOST_MIXED:
        # Equal power, which is the rule for stereo too.
        samples, channels = as_float(samples).sum(1, keepdims=True) / np.float32(math.sqrt(channels)), 1
    is_short = samples.dtype == np.int16
    packed = np.ascontiguousarray(samples if is_short else as_float(samples)).reshape(1, -1)
    kind = require("av", "Resampling audio").AudioFrame
    frame = kind.from_ndarray(packed, "s16" if is_short else "flt", f"{channels}c")
    frame.sample_rate = rate
    return frame


def _mixable(frame: Any) -> Any:
    channels = frame.layout.nb_channels
    if channels <= _MOST_MIXED:
        return frame
    [packed] = _resampler().resample(frame)
    return _frame_of(packed.to_ndarray().reshape(-1, channels), frame.sample_rate)
