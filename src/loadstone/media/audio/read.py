"""Probe and decode audio of any input kind. The probe gives the exact length that the decode has."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from loadstone.arguments import check_limits, seconds, whole_number
from loadstone.errors import FormatError, UsageError
from loadstone.limits import Limits, past_limit
from loadstone.media.audio.formats import Format, identify
from loadstone.media.audio.resampling import (
    as_float,
    filter_length,
    in_chunks,
    resample_array,
    resample_frames,
    resampled_length,
)
from loadstone.media.audio.track import open_track
from loadstone.media.audio.wav import Pcm, encode
from loadstone.media.file import MediaFile
from loadstone.media.sources import EncodedMedia, resolve_source
from loadstone.tensors.frameworks import Array, is_torch_tensor, to_numpy

_RATES = range(1_000, 1_536_001)
_NEVER = 1e9
_MOST_CHANNELS = 64
"""An array with more is a spectrogram."""
_SILENT, _AUDIBLE = 0.001, 0.03
_LOUDEST = 16
"""Gain and mixing leave floats above 1. Far above it, they are integers that were never scaled."""


@dataclass(frozen=True)
class Recording:
    """A span of audio before it is decoded."""

    name: str
    source_rate: int
    channels: int
    source_end: int
    """How many samples the source has, counted no further than a little past the span."""
    rate: int
    span: range
    """Which samples of the whole, at `rate`. Those before 0 are the silence before a video's sound begins."""
    content: Array | tuple[EncodedMedia, Pcm | Format] = field(compare=False, repr=False)
    """An array has the shape (samples, channels)."""

    @property
    def seconds(self) -> float:
        return len(self.span) / self.rate


def read_audio(
    source: object,
    *,
    sampling_rate: int = 16_000,
    start: float | None = None,
    end: float | None = None,
    allow_urls: bool = False,
    limits: Limits = Limits(),
) -> Array:
    """Return `source` as a new array of mono float32 samples, `sampling_rate` a second.

    It is a path, bytes, a binary file or a data URL of a recording or a video, an http(s) URL if `allow_urls`
    is set, a value of an Audio column of datasets, or {"array": samples, "sampling_rate": rate}. `start` and
    `end` choose a span, in seconds. Channels are mixed as torchcodec mixes them.

    Raises `FormatError` if it is damaged or has no sound, `UsageError` for an array without its rate,
    `LimitError` if it is past `limits`, and `FileError` or `DownloadError` if it cannot be read or fetched.
    """
    check_limits(limits)
    found = probe_audio(
        source, _rate(sampling_rate), start=start, end=end, allow_urls=allow_urls, limits=limits
    )
    samples = as_float(decode_audio(found))
    return samples.copy() if isinstance(found.content, np.ndarray) else samples


def probe_audio(
    source: Any,
    rate: int,
    *,
    start: float | None = None,
    end: float | None = None,
    sampling_rate: int | None = None,
    allow_urls: bool = False,
    limits: Limits = Limits(),
) -> Recording:
    """`sampling_rate` is that of an array. A file has its own."""
    start = 0.0 if start is None else min(seconds("start", start), _NEVER)
    end = None if end in (None, math.inf) else min(seconds("end", end), _NEVER)
    if end is not None and end <= start:
        raise UsageError(f"end is {end:g}, which is not after the start at {start:g}. Change one.")
    source, sampling_rate = _unwrapped(source, sampling_rate)
    content: Array | tuple[EncodedMedia, Pcm | Format]
    delay = 0.0
    if is_array(source):
        name, content = _checked_array(source, sampling_rate)
        own, channels, count = _rate(sampling_rate), content.shape[1], len(content)
    else:
        media = resolve_source(source, allow_urls=allow_urls, limits=limits)
        file = _file(media, limits)
        form = identify(file)
        name, content = media.name, (media, form)
        if isinstance(form, Pcm):
            own, channels, count = form.rate, form.channels, form.count
        else:
            with open_track(file, form) as track:
                own, channels, delay = track.rate, track.channels, track.delay
                # A second more, so that a span that ends inside the track is not taken for its end.
                until = min(end or _NEVER, start + limits.max_audio_seconds) + 1
                count = track.count(*(int(max(at - delay, 0) * own) for at in (start, until)))
        if own not in _RATES:
            raise file.damaged(f"its rate is given as {own:,} samples a second")
    total, late = resampled_length(count, own, rate), round(delay * rate)
    span = range(round(start * rate) - late, total if end is None else min(round(end * rate) - late, total))
    if not span:
        if start or end:
            raise UsageError(
                f"{name}: it has no samples from {start:g} s on. Check start and end, in seconds."
            )
        raise FormatError(f"{name}: the audio has no samples. Give a recording that has.")
    if len(span) > limits.max_audio_seconds * rate:
        raise past_limit(
            name, "the audio has too many seconds", "max_audio_seconds", limits.max_audio_seconds
        )
    return Recording(name, own, channels, count, rate, span, content)


def decode_audio(recording: Recording) -> Array:
    """Exactly the samples of the span: int16 where the source has them so, and float32 otherwise.

    They may be the caller's own memory.
    """
    own, rate, span = recording.source_rate, recording.rate, recording.span
    if span.start < 0:
        heard = (
            decode_audio(replace(recording, span=range(span.stop))) if span.stop > 0 else np.empty(0, "f4")
        )
        return np.pad(heard, (len(span) - len(heard), 0))
    # With a margin, and from a sample that both rates share, a span equals that stretch of the whole.
    margin, step = 0 if own == rate else filter_length(own, rate), own // math.gcd(own, rate)
    first = max(span.start * own // rate - margin, 0) // step * step
    count = min(-(-span.stop * own // rate) + margin, recording.source_end) - first
    if (stored := _stored(recording, first, count)) is not None:
        samples = resample_array(stored, own, rate)
    else:
        with _decoded(recording, first, count) as frames:
            samples = resample_frames(frames, rate)
    peak = _peak(samples)
    samples = samples[span.start - first * rate // own :][: len(span)]
    missing = len(span) - len(samples)
    # A decoder may give a few samples fewer than the packets promise.
    if missing > rate // 20:
        raise FormatError(
            f"{recording.name}: the audio is damaged, or has changed ({missing / rate:.2f} of "
            f"{recording.seconds:.2f} seconds do not decode). Download or copy it again."
        )
    if not math.isfinite(peak):
        raise FormatError(f"{recording.name}: some samples are not numbers. Make the recording again.")
    if recording.channels > 1 and peak < _SILENT and _source_peak(recording, first, count) > _AUDIBLE:
        raise UsageError(
            f"{recording.name}: its channels cancel each other, so mixing them would erase the sound. "
            'Keep one, with `ffmpeg -i FILE -af "pan=mono|c0=c0" audio.flac`.'
        )
    return np.pad(samples, (0, missing)) if missing else samples


def stored_samples(recording: Recording) -> Array | None:
    """The span in the source's own rate and channels, or None where that takes a decoder."""
    own = recording.source_rate
    first, end = (at * own // recording.rate for at in (recording.span.start, recording.span.stop))
    return _stored(recording, first, max(min(end, recording.source_end) - first, 1))


def _stored(recording: Recording, first: int, count: int) -> Array | None:
    if isinstance(content := recording.content, np.ndarray):
        return content[first : first + count]
    return content[1].read(_file(content[0]), first, count) if isinstance(content[1], Pcm) else None


@contextmanager
def _decoded(recording: Recording, first: int, count: int) -> Iterator[Iterator[Any]]:
    """Those samples of a compressed track, as PyAV's frames."""
    media, form = recording.content
    with open_track(_file(media), cast(Format, form)) as track:
        at, frames = track.frames(first)
        if at > first:
            seconds = first / recording.source_rate
            raise FormatError(f"{recording.name}: its index misses {seconds:g} s. Convert it to FLAC.")
        yield in_chunks(frames, first - at, count)


def _source_peak(recording: Recording, first: int, count: int) -> float:
    if (stored := _stored(recording, first, count)) is not None:
        return _peak(stored)
    with _decoded(recording, first, count) as frames:
        return max((_peak(frame.to_ndarray()) for frame in frames), default=0)


def _peak(samples: Array) -> float:
    ends = np.array([samples.min(), samples.max()]) if samples.size else np.zeros(1)
    return float(np.abs(as_float(ends)).max())


def is_array(source: object) -> bool:
    """Whether `source` is samples in memory. That includes a decoder of torchcodec."""
    in_memory = isinstance(source, np.ndarray | list | tuple) or is_torch_tensor(source)
    return in_memory or hasattr(source, "get_all_samples")


def as_wav(source: Any, sampling_rate: int | None) -> bytes:
    """Samples in memory as a WAV file that decodes to the same values."""
    source, sampling_rate = _unwrapped(source, sampling_rate)
    samples = _checked_array(source, sampling_rate)[1]
    return encode(samples if samples.dtype == np.int16 else as_float(samples), _rate(sampling_rate))


def _file(media: EncodedMedia, limits: Limits = Limits()) -> MediaFile:
    return MediaFile(media, limits, math.inf, "audio")


def _unwrapped(source: Any, rate: int | None) -> tuple[Any, int | None]:
    """Hugging Face datasets gives a decoder or a dict. Its decoder remembers what it was made of."""
    source = getattr(source, "_hf_encoded", source)
    if hasattr(source, "get_all_samples"):
        decoded = source.get_all_samples()
        return decoded.data, decoded.sample_rate
    if not isinstance(source, Mapping):
        return source, rate
    if source.get("array") is not None:
        return source["array"], source.get("sampling_rate") or source.get("sample_rate") or rate
    return source.get("bytes") or source.get("path") or source, rate


def _checked_array(source: Any, rate: int | None) -> tuple[str, Array]:
    try:
        samples = to_numpy(source) if is_torch_tensor(source) else np.asarray(source)
    except ValueError:
        samples = np.empty((), object)
    name = f"<array of shape {samples.shape}>"
    if rate is None:
        raise UsageError(
            f'{name}: samples need their rate. Give {{"array": samples, "sampling_rate": rate}}, or a file.'
        )
    has_shape = samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS)
    if not has_shape or (samples.dtype.kind not in "fiu" and samples.dtype.name != "bfloat16"):
        raise UsageError(f"{name}: these are not samples. Give numbers, in one row for each channel.")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.dtype not in (np.int16, np.int32, np.uint8):
        samples = samples.astype(np.float32, copy=False)
    # int32 that never leaves 16 bits was widened, and would be silence at its own scale.
    low, high = float(samples.min(initial=0)), float(samples.max(initial=0))
    peak = max(-low, high)
    if not peak <= _LOUDEST if samples.dtype.kind == "f" else samples.itemsize == 4 and 0 < peak <= 2**15:
        raise UsageError(
            f"{name}: its values run from {low:g} to {high:g}. Give floats from -1 to 1, or int16."
        )
    return name, samples


def _rate(rate: Any) -> int:
    rate = whole_number("sampling_rate", rate)
    if rate not in _RATES:
        raise UsageError(f"sampling_rate is {rate:,}. Give the samples in a second, such as 16000.")
    return int(rate)
